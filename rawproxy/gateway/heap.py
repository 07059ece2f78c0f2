"""Tunes glibc's allocator, and gives freed memory back to the system. With another libc, nothing here has any effect.

glibc returns only the top of its heap by itself. After many buffers of some kilobytes have been freed, a few small
objects above them would keep the process at its largest size for good.
"""

import functools
from collections.abc import Callable

from rawproxy.net.timers import Timed, Timers

MIB = 1024 * 1024
# A block of this size gets its own mapping, which grows without being copied. In the heap, each growth of a large
# upload or event may copy all of it to new pages, and that holds up every stream for up to 5 ms a MiB.
OWN_MAPPING_BYTES = 2 * MIB
# This much may stay free at the top of the heap. With less, requests would have to fault their buffers in again.
WARM_BYTES = 8 * MIB
BURST_BYTES = 2 * MIB  # A smaller burst leaves too little free memory to be worth returning.
CHECK_S = 0.5

_M_TRIM_THRESHOLD = -1  # These two are from glibc's malloc.h.
_M_MMAP_THRESHOLD = -3


@functools.cache
def _glibc_function(name: str) -> Callable[..., object]:
    """Returns a function of glibc, or one that does nothing."""
    try:
        import ctypes  # Some builds of Python lack it.

        libc = ctypes.CDLL(None)
        if hasattr(libc, "gnu_get_libc_version"):
            return libc[name]
    except (ImportError, OSError):
        pass
    return lambda *arguments: None


def tune_allocator() -> None:
    """Fixes two thresholds. Left alone, glibc would raise both to suit the largest block that was ever freed."""
    _glibc_function("mallopt")(_M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
    _glibc_function("mallopt")(_M_TRIM_THRESHOLD, WARM_BYTES)


def return_free_memory() -> None:
    """Calls `malloc_trim`, which takes a few milliseconds for each 32 MiB."""
    _glibc_function("malloc_trim")(0)


class Trimmer(Timed):
    """Returns free memory once a burst of requests or answers has passed. A steady load keeps what it reuses."""

    def __init__(self, timers: Timers, bytes_in_use: Callable[[], int]) -> None:
        self.peak = 0  # The most bytes in use since the last check. It is brought up to date before any are freed.
        self._timers = timers
        self._bytes_in_use = bytes_in_use
        self._largest = 0  # The highest peak since memory was last returned.

    def note_peak(self, size: int) -> None:
        if self._largest < BURST_BYTES <= size:
            self._timers.set_alarm(self, self._timers.now() + CHECK_S)
        self.peak = size
        self._largest = max(self._largest, size)

    def on_alarm(self, now: float) -> None:
        recent = max(self.peak, self._bytes_in_use())
        self.peak = 0
        if recent <= self._largest / 2:
            self._largest = recent
            return_free_memory()
        if self._largest >= BURST_BYTES:
            self._timers.set_alarm(self, now + CHECK_S)
