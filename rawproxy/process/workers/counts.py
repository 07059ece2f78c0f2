"""Numbers that workers keep in shared memory, by name, so that `max_streams` and the queue's order hold across them.

A name has a row, and each worker writes only its own cell of it. So whenever a worker is killed, clearing its column
gives back exactly what it held. The lock is a file's, which the kernel takes back from a dead process.
"""

import contextlib
import fcntl
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from rawproxy.routing.rendezvous import digest

ROWS = 32_768  # only names that have a stream or a waiter take one
PROBES = 16  # the rows that a name may have, from the one that it hashes to


class Counts:
    """Made before the workers are forked."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.names = memoryview(mmap.mmap(-1, (ROWS + PROBES) * 8)).cast("Q")
        self.cells = memoryview(mmap.mmap(-1, (ROWS + PROBES) * workers * 8)).cast("d")
        self._lock_file = _nameless_file()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        fcntl.lockf(self._lock_file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._lock_file, fcntl.LOCK_UN)

    def row(self, at: int) -> "memoryview[float]":
        return self.cells[at * self.workers : (at + 1) * self.workers]

    def find(self, name: str) -> "memoryview[float] | None":
        code = digest(name.encode())
        return next((self.row(at) for at in _probes(code) if self.names[at] == code), None)

    def add(self, name: str) -> "memoryview[float] | None":
        """Under the lock. A row of zeros is nobody's. None if the table is full there."""
        code = digest(name.encode())
        for at in _probes(code):
            if not any(self.row(at)):
                self.names[at] = code
                return self.row(at)
        return None

    def clear(self, place: int) -> None:
        """For a worker that has ended."""
        for at, code in enumerate(self.names):
            if code:
                self.row(at)[place] = 0


def _nameless_file() -> int | IO[bytes]:
    """In memory where that can be had, since a container may have no folder to write in."""
    return os.memfd_create("rawproxy") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _probes(code: int) -> range:
    return range(code % ROWS, code % ROWS + PROBES)


class WorkerCounts:
    """One worker's use of them, as routing's `Workers`."""

    def __init__(self, counts: Counts, place: int, is_awake: Callable[[int], bool]) -> None:
        self._counts = counts
        self._is_awake = is_awake
        self._place = place

    def take(self, name: str, most: int) -> bool:
        if sum(self._counts.find(name) or ()) >= most:
            return False  # a search through full replicas needs no lock
        with self._counts.locked():
            row = self._counts.find(name) or self._counts.add(name)
            if row is None or sum(row) >= most:
                return False
            row[self._place] += 1
            return True

    def give_back(self, name: str) -> None:
        if row := self._counts.find(name):
            row[self._place] -= 1

    def post(self, name: str, rank: float | None) -> None:
        with self._counts.locked():
            if row := self._counts.find(name) or self._counts.add(name):
                row[self._place] = rank or 0

    def best_of_others(self, name: str) -> float:
        """Nobody waits for a worker that is stuck."""
        ranks = enumerate(self._counts.find(name) or ())
        others = (rank for place, rank in ranks if rank and place != self._place and self._is_awake(place))
        return min(others, default=math.inf)
