"""Sliding windows, which count the requests or the tokens of the last minute over all processes.

A window keeps one count for each second of Unix time. The workers of an instance see each other's counts at once,
through the shared table. Other instances' counts come through the store, and so are up to a second late.
"""

from collections.abc import Mapping

from rawproxy.shared_table import Name, SharedTable

# A request's excess over a limit is carried into the next minute, but only up to this share of the limit, so that the
# next minute still admits something.
MOST_CARRIED = 0.9
# Most users' windows are nearly empty, and looking up each of their seconds in the table would slow every request. So a
# window marks each block of this many seconds in which it counts, and reads only the blocks that others have marked.
BLOCK_S = 16

_NO_COUNTS: Mapping[int, int] = {}


class Window:
    __slots__ = ("_elsewhere", "_marked", "_name", "_second", "_table", "_total", "_workers", "own", "span")

    def __init__(self, name: Name, span: int, table: SharedTable | None) -> None:
        """`table` is None where the instance has only one worker."""
        self.span = span  # The window's length in seconds.
        self.own: dict[int, int] = {}  # This process's counts.
        self._workers: dict[int, int] = {}  # The counts of this instance's other workers.
        self._elsewhere: Mapping[int, int] = _NO_COUNTS  # The other instances' counts.
        # The numbers of the blocks of BLOCK_S seconds that we have marked in the shared table.
        self._marked: tuple[int, ...] = ()
        self._name = name
        self._table = table
        self._second = 0  # The second in which `_workers` and `_total` were worked out.
        self._total = 0

    def add(self, second: int, amount: int, shared: bool = True) -> None:
        """Counts an amount in the given second.

        Pass `shared=False` for a count that no limit applies to, since the other workers need not see it at once.
        """
        self.own[second] = self.own.get(second, 0) + amount
        if second == self._second or self._second - self.span < second < self._second:
            self._total += amount
        if self._table is not None and shared:
            self._share(self._table, second, amount)

    def _share(self, table: SharedTable, second: int, amount: int) -> None:
        table.add((*self._name, second), amount, keep_s=2 * self.span)
        block = second // BLOCK_S
        if block not in self._marked and table.add((*self._name, "block", block), 1, keep_s=3 * self.span):
            # Only the latest marks are remembered. Forgetting one is harmless: at worst we mark its block again, or
            # take the mark for another worker's and read the block needlessly.
            self._marked = (*self._marked[-2 * self.span // BLOCK_S :], block)

    def used(self, second: int) -> int:
        """Returns the total in the present second. Earlier seconds hardly change, so they are added up only once."""
        if second != self._second:
            self._read(second)
        elif self._table is not None:
            before = self._workers.get(second, 0)
            self._workers[second] = max(self._table.total((*self._name, second)) - self.own.get(second, 0), 0)
            self._total += self._workers[second] - before
        return self._total

    def latest(self, seconds: int, only_here: bool = False) -> int:
        """Returns the count of the last few seconds. Call `used` first, which brings the window up to date."""
        counts = (self.own, self._workers) if only_here else (self.own, self._workers, self._elsewhere)
        return sum(each.get(self._second - age, 0) for each in counts for age in range(seconds))

    def wait_until_under(self, most: int, now: float) -> float:
        """Returns the seconds until the total falls under `most`, if nothing more is counted. The wait may be 0."""
        second = int(now)
        total = self.used(second)
        while total >= most and second < self._second + 2 * self.span:
            second += 1
            total += self._count_in(second) - self._count_in(second - self.span)
        return max(second - now, 0)

    def carry_excess(self, most: int, amount: int, second: int) -> None:
        """If the total is over `most`, counts the excess again in the next minute, but no more than `amount`.

        Requests are admitted before their output is known, so a flood overshoots the limit. If the excess were not
        carried over, the flood would overshoot again in every minute.
        """
        if self.used(second) <= most:
            return
        self._read(second)  # Another worker may have carried the same excess a moment ago.
        carried = sum(self._count_in(second + ahead) for ahead in range(1, self.span + 1))
        excess = min(self._total - most, int(most * MOST_CARRIED)) - carried
        if excess > 0:
            self.add(second + self.span, min(excess, amount))

    def set_elsewhere(self, counts: Mapping[int, int]) -> None:
        if counts or self._elsewhere:
            self._elsewhere = counts
            self._add_up()

    def forget_old(self, now: float) -> bool:
        """Drops our counts that have left the window, and any that a clock which was set back has left far ahead.

        Returns whether there were any.
        """
        second = int(now)
        before = len(self.own)
        self.own = {at: count for at, count in self.own.items() if count and -self.span < at - second <= self.span}
        if self._second != second:
            # The other workers' counts are dropped to save memory. `used` reads them again in each new second.
            self._workers.clear()
            self._second = 0
        return len(self.own) < before

    def _count_in(self, second: int) -> int:
        return self.own.get(second, 0) + self._workers.get(second, 0) + self._elsewhere.get(second, 0)

    def _read(self, second: int) -> None:
        self._second = second
        if self._table is not None:
            self._workers.clear()
            for block in range((second - self.span + 1) // BLOCK_S, (second + self.span) // BLOCK_S + 1):
                self._read_block(self._table, block)
        self._add_up()

    def _read_block(self, table: SharedTable, block: int) -> None:
        own_marks = int(block in self._marked)
        if table.total((*self._name, "block", block)) > own_marks:
            for at in range(block * BLOCK_S, (block + 1) * BLOCK_S):
                if (count := table.total((*self._name, at)) - self.own.get(at, 0)) > 0:
                    self._workers[at] = count

    def _add_up(self) -> None:
        first = self._second - self.span + 1
        counts = (*self.own.items(), *self._workers.items(), *self._elsewhere.items())
        self._total = sum([count for at, count in counts if first <= at <= self._second])
