"""Timed waits follow our clock, leave the awaited future alone, and leave no alarm behind."""

import asyncio

import pytest
import uvloop

from rawproxy.gateway.waiting import wait_for
from rawproxy.net.timers import Timers


@pytest.mark.parametrize("ending", ["result", "timeout", "cancel"])
def test_a_wait_ends_cleanly(ending):
    async def run():
        clock = [0.0]
        timers = Timers(lambda: clock[0])
        future = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(wait_for(timers, 5, future))

        async def skip(seconds):
            clock[0] += seconds
            timers.ring()
            for _ in range(3):
                await asyncio.sleep(0)

        await skip(0)
        await skip(4.9)
        assert not task.done()
        if ending == "result":
            future.set_result(None)
        elif ending == "cancel":
            task.cancel()
        await skip(0.2 if ending == "timeout" else 0)
        assert task.cancelled() if ending == "cancel" else task.result() == (ending == "result")
        assert (future.done(), timers.alarmed) == (ending == "result", [])

    uvloop.run(run())
