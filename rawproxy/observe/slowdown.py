"""Notices when a target has become much slower than it usually is, though it still answers."""

from msgspec import Struct

MIN_SAMPLES = 10  # The usual time is not known until this many samples have come.
MEMORY_SAMPLES = 50  # The usual time is a moving average over about this many samples.
SLOW_FACTOR = 3
# A target is slow only after this many slow times in a row. Hard questions are slow too, but they come mixed with easy
# ones.
SLOW_IN_A_ROW = 10
NEW_USUAL_S = 3600  # A slowdown that lasts this long becomes the usual time.


class Slowdown(Struct, gc=False):
    """Follows one of a target's times, such as its wait for the first token."""

    margin_s: float  # A time that is less than this above the usual one is never slow, since nobody would notice.
    usual_s: float = 0
    samples: int = 0
    slow_in_a_row: int = 0
    slow_sum_s: float = 0
    slow_since: float = 0

    @property
    def is_slow(self) -> bool:
        return self.slow_in_a_row >= SLOW_IN_A_ROW

    @property
    def slow_s(self) -> float:
        """The mean of the present run of slow times."""
        return self.slow_sum_s / max(self.slow_in_a_row, 1)

    def add(self, seconds: float, now: float) -> None:
        threshold_s = max(SLOW_FACTOR * self.usual_s, self.usual_s + self.margin_s)
        if self.samples >= MIN_SAMPLES and seconds > threshold_s:
            self._add_slow(seconds, now)
            return
        if self.slow_in_a_row and not self.is_slow:
            # A short run of slow times is normal, so it goes into the average.
            self._learn(self.slow_s, self.slow_in_a_row)
        self._end_run()
        self._learn(seconds, 1)

    def _add_slow(self, seconds: float, now: float) -> None:
        if not self.slow_in_a_row:
            self.slow_since = now
        self.slow_in_a_row += 1
        self.slow_sum_s += seconds
        if self.is_slow and now - self.slow_since >= NEW_USUAL_S:
            self.usual_s = self.slow_s
            self._end_run()

    def _learn(self, mean_s: float, count: int) -> None:
        self.samples = min(self.samples + count, MEMORY_SAMPLES)
        self.usual_s += (mean_s - self.usual_s) * count / self.samples

    def _end_run(self) -> None:
        self.slow_in_a_row = 0
        self.slow_sum_s = 0
