"""Sliding windows, which count the requests or the tokens of the last minute over all processes.

A window keeps one count for each second of Unix time. The workers of an instance see each other's counts at once,
through shared memory. Other instances' counts come through the store, and so are up to a second late.
"""

from collections.abc import Mapping
from itertools import repeat

from msgspec import Struct, field

from rawproxy.quota.names import Key
from rawproxy.quota.shared_windows import SharedWindows

# A request's excess over a limit is carried into the next minute, but only up to this share of the limit, so that the
# next minute still admits something.
MOST_CARRIED = 0.9


class Window(Struct, gc=False):
    key: Key
    span: int  # The window's length in seconds.
    _shared: SharedWindows | None  # It is None where the instance has only one worker.
    own: dict[int, int] = field(default_factory=dict)  # This process's counts.
    # Whether the shared memory has had no room for one of our counts. The other workers' counts must then come through
    # the store, like those of other instances.
    is_crowded_out: bool = False
    _elsewhere: Mapping[int, int] | None = None  # The counts that came through the store.
    _second: int = 0  # The second in which `_total` was added up.
    _total: int = 0
    _place: int | None = None  # That second's place in the shared memory, once we have found it.
    _at_place: int = 0  # How much of the count at that place is in `_total`.

    def add(self, second: int, amount: int, shared: bool = True) -> None:
        """Counts an amount in the present second, or corrects an earlier one.

        Pass `shared=False` for a count that no limit applies to, since the other workers need not see it at once.
        """
        self.own[second] = self.own.get(second, 0) + amount
        if 0 <= self._second - second < self.span:
            self._total += amount
        if self._shared is None or not shared:
            return
        if second == self._second:
            self._at_place += amount
            if self._place is not None:
                self._shared.add(self._place, amount)
                return
        self._share(self._shared, second, amount, present=second)

    def _share(self, shared: SharedWindows, second: int, amount: int, present: int) -> None:
        # A correction makes no row. Its second may be long past, and the rows now in use would then seem free.
        place = shared.find(self.key, second) if amount < 0 else shared.make(self.key, second, present)
        if place is not None:
            shared.add(place, amount)
        elif amount > 0:
            self.is_crowded_out = True

    def used(self, second: int) -> int:
        """Returns the total in the present second. Earlier seconds hardly change, so they are added up only once."""
        if second != self._second:
            self._add_up(second)
        if self._shared is not None and not self.is_crowded_out:
            if self._place is None:
                self._place = self._shared.find(self.key, second)
            if self._place is not None:
                count = self._shared.at(self._place)
                self._total += count - self._at_place
                self._at_place = count
        return self._total

    def _add_up(self, second: int) -> None:
        """Adds up the window, except for what the other workers have counted in the present second."""
        self._second = second
        self._place = None
        self._at_place = self.own.get(second, 0)
        self._total = self._here(range(second - self.span + 1, second)) + self._at_place
        if self._elsewhere:
            self._total += _sum_in(self._elsewhere, range(second - self.span + 1, second + 1))

    def total_in(self, seconds: range, only_here: bool = False) -> int:
        """Returns the count of these seconds. With `only_here`, the other instances' counts are left out."""
        return self._here(seconds) + (0 if only_here else _sum_in(self._elsewhere, seconds))

    def _here(self, seconds: range) -> int:
        own = _sum_in(self.own, seconds)
        if self._shared is None or self.is_crowded_out:
            return own
        # Our own counts are among the shared ones, unless no limit applied when we made them.
        return max(own, self._shared.total(self.key, seconds))

    def wait_until_under(self, most: int, now: float) -> float:
        """Returns the seconds until the total falls under `most`, if nothing more is counted. The wait may be 0."""
        present = int(now)
        seconds = range(present - self.span + 1, present + self.span + 1)
        counts = {} if self._shared is None or self.is_crowded_out else self._shared.by_second(self.key, seconds)
        for at, count in self.own.items():
            counts[at] = max(counts.get(at, 0), count)
        for at, count in (self._elsewhere or {}).items():
            counts[at] = counts.get(at, 0) + count
        total = _sum_in(counts, range(seconds.start, present + 1))
        second = present
        while total >= most and second < present + 2 * self.span:
            second += 1
            total += counts.get(second, 0) - counts.get(second - self.span, 0)
        return max(second - now, 0)

    def carry_excess(self, most: int, amount: int, second: int, guessed: int) -> None:
        """If the total is over `most`, counts the excess again in the next minute, but no more than `amount`.

        Requests are admitted before their output is known, so a flood overshoots the limit. If the excess were not
        carried over, the flood would overshoot again in every minute. The `guessed` part of the total may never be
        used, and so is no excess yet.
        """
        if self.used(second) - guessed <= most:
            return
        self._add_up(second)  # Another worker may have corrected an earlier second a moment ago.
        then = second + self.span
        carried = self.total_in(range(second + 1, then + 1))
        excess = min(min(self.used(second) - guessed - most, int(most * MOST_CARRIED)) - carried, amount)
        if excess > 0:
            self.own[then] = self.own.get(then, 0) + excess
            if self._shared is not None:
                self._share(self._shared, then, excess, present=second)

    def set_elsewhere(self, counts: Mapping[int, int]) -> None:
        if counts or self._elsewhere:
            self._elsewhere = counts
            self._second = 0

    def forget_old(self, now: float) -> bool:
        """Drops our counts that have left the window, and any that a clock which was set back has left far ahead.

        Returns whether there were any.
        """
        kept = range(int(now) - self.span + 1, int(now) + self.span + 1)
        before = len(self.own)
        self.own = {at: count for at, count in self.own.items() if count and at in kept}
        return len(self.own) < before


def _sum_in(counts: Mapping[int, int] | None, seconds: range) -> int:
    return sum(map(counts.get, seconds, repeat(0))) if counts else 0
