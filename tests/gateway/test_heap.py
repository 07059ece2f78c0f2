"""Free memory goes back to the system once a burst has passed, and not while the load would reuse it."""

import sys

import pytest
import uvloop

from rawproxy.gateway import heap
from rawproxy.gateway.heap import BURST_BYTES, CHECK_S, MIB
from rawproxy.gateway.memory import Memory, Share
from rawproxy.net.timers import Timers


@pytest.mark.parametrize(
    ("peaks", "returns"),
    [
        ([BURST_BYTES - 1, 0, 0], [0, 0, 0]),
        ([8 * MIB, 0, 0], [0, 1, 1]),
        ([8 * MIB, 6 * MIB, 9 * MIB, 5 * MIB, MIB], [0, 0, 0, 0, 1]),
        ([64 * MIB, 16 * MIB, 16 * MIB, 0, 4 * MIB, 0], [0, 1, 1, 2, 2, 3]),
    ],
)
def test_memory_is_returned_when_the_peak_has_halved(monkeypatch, peaks, returns):
    calls = []
    monkeypatch.setattr(heap, "return_free_memory", lambda: calls.append(None))

    async def run():
        clock = [0.0]
        timers = Timers(lambda: clock[0])
        share = Share(Memory(timers, 256 * MIB))
        counts = []
        for peak in peaks:
            share.take(peak)
            share.close()
            clock[0] += CHECK_S + 0.1
            timers.ring()
            counts.append(len(calls))
        return counts, timers.alarmed

    assert uvloop.run(run()) == (returns, [])


def test_a_python_without_ctypes_does_without(monkeypatch):
    monkeypatch.setitem(sys.modules, "ctypes", None)
    assert heap._glibc_function.__wrapped__("malloc_trim")(0) is None
