"""Named numbers that the workers of one instance share, in memory.

Limits such as `max_streams` and budgets must hold across workers, and a burst of requests is over before the store
could tell one worker what another has done. So the main process makes this table, and the workers inherit it.

A name is a tuple such as `("slots", provider, replica)`. It holds names from the config and never positions in it,
so a reload that adds, removes or reorders things cannot hand one's count to another. Each name has a row, with one
cell for each worker. A worker writes only its own cell, and a name's total is the sum of its row.

There are two kinds of number, and a name always has the same kind:

- A *held* number stands for something that a worker has now, such as a slot. If the worker dies, its cells are cleared.
- A *kept* number stands for something that has happened, such as tokens used in this minute. It outlives the worker,
  and is forgotten `keep_s` seconds after it last changed.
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

# A name's hash chooses its bucket, and the name may take any free row there. With 130,000 names in use, about one new
# name in a hundred finds its bucket full. Memory is taken only as rows are first used.
BUCKETS = 4096
ROWS_PER_BUCKET = 64
# Kept numbers may use only this many of a bucket's rows, so that a flood of them leaves room for held numbers.
KEPT_ROWS_PER_BUCKET = 48

SILENT_S = 0.25  # A worker that has shown no sign of life for this long is stuck or dead, so nobody waits for it.

SHARED_MEMORY = "/dev/shm"

_NUMBER_BYTES = 8
_BUCKET_BYTES = ROWS_PER_BUCKET * _NUMBER_BYTES  # The size of one bucket's hashes.
_MAX_NUMBER = 2**63 - 1
_HELD = 0.0  # The expiry time of a row that holds a held number.
_NOBODY = -1

_as_bytes = struct.Struct("q").pack


class SharedTable:
    """The table in shared memory. Make it before the workers are forked, and use it from one thread of each."""

    def __init__(self, workers: int = 1, clock: Callable[[], float] = time.monotonic) -> None:
        rows = BUCKETS * ROWS_PER_BUCKET
        self.workers = workers
        self.worker = 0  # This process's number, from 0. A forked worker sets it once.
        self._now = clock
        self._hashes = _shared_numbers(rows)
        self._expires_at = memoryview(_shared_numbers(rows)).cast("d")
        self._cells = memoryview(_shared_numbers(rows * workers)).cast("q")
        self._alive_at = memoryview(_shared_numbers(workers)).cast("d")
        self._lock = _Lock(self)

    def locked(self) -> "_Lock":
        """Returns a lock that keeps other workers out of a `with` block, so that a check and a change are one step.

        Blocks may nest. Keep them short and never await in one, since the other workers' loops stand still meanwhile.
        """
        return self._lock

    def total(self, name: Name) -> int:
        """Returns the sum over all workers, or 0 for a name that is not in use."""
        row = self._find(name)
        if row is None or self._has_expired(row):
            return 0
        return sum(self._cells_of(row))

    def others(self, name: Name) -> Iterator[int]:
        """Yields the held number of each other worker that is alive, zeros included."""
        row = self._find(name)
        for worker in range(self.workers):
            if worker != self.worker and self._alive_at[worker] > self._now() - SILENT_S:
                yield 0 if row is None else self._cells_of(row)[worker]

    def of_other_workers(self, name: Name) -> list[int]:
        """Returns the held number of each other worker, even a busy or stuck one. A worker that has ended gives 0."""
        row = self._find(name)
        cells = [0] * self.workers if row is None else self._cells_of(row).tolist()
        return cells[: self.worker] + cells[self.worker + 1 :]

    def add(self, name: Name, amount: int, keep_s: float | None = None) -> bool:
        """Adds to this worker's number, which is a kept one if `keep_s` is given.

        Returns False, and changes nothing, if the table has no room for the name.
        """
        row = self._find(name)
        # The lock takes two system calls, and is needed only if another worker might give the row to a new name. That
        # cannot happen while our cell has something in it and the row is far from expiring. The expiry is read before
        # the cell, so that if the row was given away just after `_find`, we see our cell empty and take the lock.
        if row is not None and (keep_s is None or self._expires_at[row] > self._now() + keep_s / 2):
            cell = row * self.workers + self.worker
            if own := self._cells[cell]:
                self._set_cell(cell, own + amount)
                if keep_s is not None:
                    self._expires_at[row] = self._now() + keep_s
                return True
        with self._lock:
            row = self._find(name)
            if row is None:
                row = self._claim_row(name, is_kept=keep_s is not None)
            elif self._has_expired(row):
                self._empty(row)
            if row is None:
                return False
            if keep_s is not None:
                self._expires_at[row] = self._now() + keep_s
            cell = row * self.workers + self.worker
            self._set_cell(cell, self._cells[cell] + amount)
            return True

    def put(self, name: Name, value: int) -> None:
        """Replaces this worker's held number."""
        row = self._find(name)
        if row is not None and self._cells[cell := row * self.workers + self.worker]:
            # No other worker can claim a row in which we hold something, so we can change our cell without the lock.
            self._set_cell(cell, value)
        elif value:
            self.add(name, value)

    def take(self, name: Name, most: int) -> bool:
        """Adds one to a held number unless its total has reached `most`, and returns whether it did.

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
        """Clears a worker's held numbers and its hold on the lock. The main process calls this when a worker ends."""
        self._alive_at[worker] = 0
        if self.holds_lock(worker):
            self._lock.holder[0] = _NOBODY
        for position, name_hash in enumerate(memoryview(self._hashes).cast("q")):
            if name_hash and self._expires_at[row := _row_at(position)] == _HELD:
                self._cells_of(row)[worker] = 0

    # Finding and claiming rows.

    def _find(self, name: Name) -> int | None:
        """Returns the name's row, if it has one.

        Python's own hash will do, because forked processes share its seed. That seed is random, so a client cannot
        choose user names that collide.
        """
        number = hash(name)
        bucket = number % BUCKETS
        start = bucket * _BUCKET_BYTES
        offset = self._hashes.find(_as_bytes(number), start, start + _BUCKET_BYTES)
        return None if offset < 0 else (offset - start) // _NUMBER_BYTES * BUCKETS + bucket

    def _claim_row(self, name: Name, is_kept: bool) -> int | None:
        """Gives the name the first free row of its bucket, or returns None if it is full. The caller holds the lock."""
        number = hash(name)
        bucket = number % BUCKETS
        now = self._now()
        places = KEPT_ROWS_PER_BUCKET if is_kept else ROWS_PER_BUCKET
        for place, expires_at in enumerate(self._expires_at[bucket : places * BUCKETS : BUCKETS]):
            if expires_at > now:
                continue
            row = place * BUCKETS + bucket
            if expires_at != _HELD or not any(self._cells_of(row)):
                # The name's hash is written after the row is emptied, so that nobody reads the old numbers under the
                # new name, even if we are killed in between.
                self._empty(row)
                at = bucket * _BUCKET_BYTES + place * _NUMBER_BYTES
                self._hashes[at : at + _NUMBER_BYTES] = _as_bytes(number)
                return row
        return None

    def _cells_of(self, row: int) -> "memoryview[int]":
        return self._cells[row * self.workers : (row + 1) * self.workers]

    def _set_cell(self, cell: int, value: int) -> None:
        if abs(value) > _MAX_NUMBER:
            value = _MAX_NUMBER if value > 0 else -_MAX_NUMBER
        self._cells[cell] = value

    def _has_expired(self, row: int) -> bool:
        expires_at = self._expires_at[row]
        return expires_at != _HELD and expires_at <= self._now()

    def _empty(self, row: int) -> None:
        cells = self._cells_of(row)
        for worker in range(self.workers):
            cells[worker] = 0
        self._expires_at[row] = _HELD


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
        self.holder = memoryview(_shared_numbers(1)).cast("q")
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


def _row_at(position: int) -> int:
    """Returns the row that belongs to the hash at this position.

    A bucket's hashes lie together, so that one search covers them. The rows lie the other way, with every bucket's
    first row together, so that a table with few names touches few pages of memory.
    """
    bucket, place_in_bucket = divmod(position, ROWS_PER_BUCKET)
    return place_in_bucket * BUCKETS + bucket


def _shared_numbers(count: int) -> mmap.mmap:
    return mmap.mmap(-1, count * _NUMBER_BYTES)


def _nameless_file() -> int | IO[bytes]:
    """Opens a file in memory where the system can, since a container may have no folder to write in."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rawproxy")
    # macOS lacks that call, and so do some builds of Python for Linux.
    return tempfile.TemporaryFile(dir=SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None)
