"""The counts of the sliding windows, in memory that the workers of one instance share.

Time is cut into blocks of BLOCK_S seconds, and a window has one row for each block in which it counts. So it needs two
or three rows, however many requests it has. A row has a cell for each second and worker, and a worker writes only its
own cells. The counts outlive a worker that dies.
"""

from collections.abc import Iterator

from rawproxy.quota.names import Key, is_user
from rawproxy.shared_table import Rows, SharedTable, shared_memory

BLOCK_S = 64  # No window may be longer, so that only the present block and the two beside it are ever read.
BUCKETS = 2048  # With 35,000 users who all ask in every minute, about one in a hundred finds no row.

_CELL_BYTES = 4
_MAX_CELL = 2**31 - 1


class SharedWindows:
    """A *place* is where the cells of one second of one window begin. It is good for as long as that second lasts."""

    def __init__(self, table: SharedTable) -> None:
        self._table = table
        self._workers = table.workers
        self._rows = Rows(BUCKETS)
        self._blocks = memoryview(shared_memory(self._rows.count)).cast("q")  # The number of each row's block.
        self._row_cells = BLOCK_S * table.workers
        self._cells = memoryview(shared_memory(self._rows.count * self._row_cells, _CELL_BYTES)).cast("i")
        self._empty_row = memoryview(bytes(self._row_cells * _CELL_BYTES)).cast("i")

    def find(self, key: Key, second: int) -> int | None:
        """Returns a second's place, or None if nothing has been counted in its block."""
        row = self._rows.find((*key, second // BLOCK_S))
        return None if row is None else row * self._row_cells + second % BLOCK_S * self._workers

    def make(self, key: Key, second: int, present: int) -> int | None:
        """Returns a second's place, and makes it if need be. Returns None if there is no room."""
        if (place := self.find(key, second)) is not None:
            return place
        block = second // BLOCK_S
        name = *key, block
        # The later bound frees the rows of a clock that was set back. It spares one more block, in case `present` is a
        # minute old.
        in_use = range(present // BLOCK_S - 1, present // BLOCK_S + 3)
        with self._table.locked():
            if self._rows.find(name) is None:
                free = (row for row in self._rows.open_to(name, is_user(key[0])) if self._blocks[row] not in in_use)
                if (row := next(free, None)) is None:
                    return None
                self._cells[row * self._row_cells : (row + 1) * self._row_cells] = self._empty_row
                self._blocks[row] = block
                self._rows.give(row, name)
        return self.find(key, second)

    def add(self, place: int, amount: int) -> None:
        cell = place + self._table.worker
        try:
            self._cells[cell] += amount
        except ValueError:  # A vendor may claim any number of tokens.
            self._cells[cell] = _MAX_CELL if amount > 0 else 0

    def at(self, place: int) -> int:
        """Returns what all workers have counted in one second."""
        return sum(self._cells[place : place + self._workers])

    def total(self, key: Key, seconds: range) -> int:
        return sum([sum(cells) for _, cells in self._stretches(key, seconds)])

    def by_second(self, key: Key, seconds: range) -> dict[int, int]:
        counts: dict[int, int] = {}
        for first, cells in self._stretches(key, seconds):
            of_workers = [cells[worker :: self._workers] for worker in range(self._workers)]
            counts.update(enumerate(map(sum, zip(*of_workers, strict=True)), first))
        return counts

    def _stretches(self, key: Key, seconds: range) -> Iterator[tuple[int, "memoryview[int]"]]:
        """Yields the part of each row that lies in these seconds, as its first second and its cells."""
        first = seconds.start
        while first < seconds.stop:
            end = min(first - first % BLOCK_S + BLOCK_S, seconds.stop)
            if (place := self.find(key, first)) is not None:
                yield first, self._cells[place : place + (end - first) * self._workers]
            first = end
