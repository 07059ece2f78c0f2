"""Named numbers that the workers of one instance share, in memory.

Limits such as `max_streams` and budgets must hold across workers, and a burst of requests is over before the store
could tell one worker what another has done. So the main process makes this table, and the workers inherit it.

A name is a tuple such as `("slots", provider, replica)`. It holds names from the config and never positions in it,
so a reload that adds, removes or reorders things cannot hand one's count to another. Each name has a row, with one
cell for each worker. A worker writes only its own cell, and a name's total is the sum of its row.

Each number stands for something that a worker has now, such as a slot. If the worker dies, its cells are cleared.
"""

import fcntl
import mmap
import os
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO

Name = tuple[str | int, ...]

# A name's hash chooses its bucket, and the name may take any free row there. Memory is taken only as rows are first
# used.
BUCKETS = 4096
ROWS_PER_BUCKET = 64
# Clients choose their users' names, so there may be any number of them. They may take only this many of a bucket's
# rows, which leaves the rest to the names that come from the config.
USERS_ROWS_PER_BUCKET = 48

SILENT_S = 0.25  # A worker that has shown no sign of life for this long is stuck or dead, so nobody waits for it.

SHARED_MEMORY = "/dev/shm"

_NUMBER_BYTES = 8
_BUCKET_BYTES = ROWS_PER_BUCKET * _NUMBER_BYTES  # The size of one bucket's hashes.
_MAX_NUMBER = 2**63 - 1
_NOBODY = -1

_as_bytes = struct.Struct("q").pack


class Rows:
    """Says which row of a table each name has. Any worker may look, but only the lock's holder may give out a row.

    Python's own hash will do, because forked processes share its seed. That seed is random, so a client cannot choose
    user names that collide.
    """

    def __init__(self, buckets: int) -> None:
        self.count = buckets * ROWS_PER_BUCKET
        self._buckets = buckets
        # A bucket's hashes lie together, so that one search covers them. The rows lie the other way, with every
        # bucket's first row together, so that a table with few names touches few pages of memory.
        self._hashes = shared_memory(self.count)

    def find(self, name: Name) -> int | None:
        number = hash(name)
        bucket = number % self._buckets
        start = bucket * _BUCKET_BYTES
        offset = self._hashes.find(_as_bytes(number), start, start + _BUCKET_BYTES)
        return None if offset < 0 else (offset - start) // _NUMBER_BYTES * self._buckets + bucket

    def open_to(self, name: Name, of_user: bool) -> range:
        """Returns the rows that a name may take, if they are free."""
        places = USERS_ROWS_PER_BUCKET if of_user else ROWS_PER_BUCKET
        return range(hash(name) % self._buckets, places * self._buckets, self._buckets)

    def give(self, row: int, name: Name) -> None:
        """Gives a name one of the rows that are open to it. Empty the row first, since others may read it at once."""
        place, bucket = divmod(row, self._buckets)
        at = bucket * _BUCKET_BYTES + place * _NUMBER_BYTES
        self._hashes[at : at + _NUMBER_BYTES] = _as_bytes(hash(name))

    def given(self) -> Iterator[int]:
        """Yields each row that has ever had a name."""
        for position, name_hash in enumerate(memoryview(self._hashes).cast("q")):
            if name_hash:
                bucket, place = divmod(position, ROWS_PER_BUCKET)
                yield place * self._buckets + bucket


class SharedTable:
    """The table in shared memory. Make it before the workers are forked, and use it from one thread of each."""

    def __init__(self, workers: int = 1, clock: Callable[[], float] = time.monotonic) -> None:
        self.workers = workers
        self.worker = 0  # This process's number, from 0. A forked worker sets it once.
        self._now = clock
        self._rows = Rows(BUCKETS)
        self._cells = memoryview(shared_memory(self._rows.count * workers)).cast("q")
        self._alive_at = memoryview(shared_memory(workers)).cast("d")
        self._lock = _Lock(self)

    def locked(self) -> "_Lock":
        """Returns a lock that keeps other workers out of a `with` block, so that a check and a change are one step.

        Blocks may nest. Keep them short and never await in one, since the other workers' loops stand still meanwhile.
        """
        return self._lock

    def total(self, name: Name) -> int:
        """Returns the sum over all workers, or 0 for a name that is not in use."""
        row = self._rows.find(name)
        return 0 if row is None else sum(self._cells_of(row))

    def others(self, name: Name) -> list[int]:
        """Returns the number of each other worker that is alive, zeros included."""
        row = self._rows.find(name)
        silent_since = self._now() - SILENT_S
        return [
            0 if row is None else self._cells[row * self.workers + worker]
            for worker, alive_at in enumerate(self._alive_at)
            if alive_at > silent_since and worker != self.worker
        ]

    def of_other_workers(self, name: Name) -> list[int]:
        """Returns the number of each other worker, even a busy or stuck one. A worker that has ended gives 0."""
        row = self._rows.find(name)
        cells = [0] * self.workers if row is None else self._cells_of(row).tolist()
        return cells[: self.worker] + cells[self.worker + 1 :]

    def add(self, name: Name, amount: int) -> bool:
        """Adds to this worker's number. Returns False, and changes nothing, if the table has no room for the name."""
        row = self._rows.find(name)
        return self.put(name, amount if row is None else self._cells[row * self.workers + self.worker] + amount)

    def put(self, name: Name, value: int, of_user: bool = False) -> bool:
        """Replaces this worker's number. Returns False, and changes nothing, if the table has no room for the name."""
        if abs(value) > _MAX_NUMBER:
            value = _MAX_NUMBER if value > 0 else -_MAX_NUMBER
        row = self._rows.find(name)
        if row is not None and self._cells[cell := row * self.workers + self.worker]:
            # The lock takes two system calls, and is not needed here, since only an empty row is given to another name.
            self._cells[cell] = value
        elif value:
            with self._lock:
                if (row := self._row_for(name, of_user)) is None:
                    return False
                self._cells[row * self.workers + self.worker] = value
        return True

    def take(self, name: Name, most: int) -> bool:
        """Adds one to a number unless its total has reached `most`, and returns whether it did.

        Give the one back with `add(name, -1)`.
        """
        if self.total(name) >= most:
            # This first check is made without the lock, so that a search through many full replicas does not lock for
            # each.
            return False
        with self._lock:
            return self.total(name) < most and self.add(name, 1)

    # Which workers are alive.

    def show_life(self) -> None:
        """Tells the others that this worker's loop is turning. Call it more often than every `SILENT_S`."""
        self._alive_at[self.worker] = self._now()

    def holds_lock(self, worker: int) -> bool:
        return self._lock.holder[0] == worker

    def release_worker(self, worker: int) -> None:
        """Clears a worker's numbers and its hold on the lock. The main process calls this when a worker ends."""
        self._alive_at[worker] = 0
        if self.holds_lock(worker):
            self._lock.holder[0] = _NOBODY
        for row in self._rows.given():
            self._cells_of(row)[worker] = 0

    def _row_for(self, name: Name, of_user: bool) -> int | None:
        """Returns the name's row, and gives it an empty one if it has none. The caller holds the lock."""
        if (row := self._rows.find(name)) is not None:
            return row
        for row in self._rows.open_to(name, of_user):
            if not any(self._cells_of(row)):
                self._rows.give(row, name)
                return row
        return None

    def _cells_of(self, row: int) -> "memoryview[int]":
        return self._cells[row * self.workers : (row + 1) * self.workers]


class _Lock:
    """A lock between workers. It is a file lock, since the kernel frees that kind when a process dies.

    With only one worker, it does nothing.
    """

    def __init__(self, table: SharedTable) -> None:
        self._table = table
        self._file = _nameless_file() if table.workers > 1 else None
        self._depth = 0
        # The number of the worker that holds the lock. The main process kills a stuck worker at once if it is the
        # holder.
        self.holder = memoryview(shared_memory(1)).cast("q")
        self.holder[0] = _NOBODY

    def __enter__(self) -> None:
        if self._file is not None and not self._depth:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            self.holder[0] = self._table.worker
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._file is not None and not self._depth:
            self.holder[0] = _NOBODY
            fcntl.lockf(self._file, fcntl.LOCK_UN)


def shared_memory(count: int, size: int = _NUMBER_BYTES) -> mmap.mmap:
    """Returns zeroed room for `count` numbers of `size` bytes, which processes that are forked later will share."""
    return mmap.mmap(-1, count * size)


def _nameless_file() -> int | IO[bytes]:
    """Opens a file in memory where the system can, since a container may have no folder to write in."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rawproxy")
    # macOS lacks that call, and so do some builds of Python for Linux.
    return tempfile.TemporaryFile(dir=SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None)
