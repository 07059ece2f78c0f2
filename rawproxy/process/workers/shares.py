"""Spreads clients evenly over the workers.

They all accept on the same sockets, so whichever woke first would take a whole burst, and keep it for as long as
the streams last. Instead each writes its load in shared memory, and leaves a client to one that has fewer.
"""

import mmap
import time
from collections.abc import Callable

from rawproxy.process.workers.counts import Counts, WorkerCounts

STALE_S = 0.25  # a worker that has been silent for longer is stuck or dead, and nobody should wait for it
SLACK = 1 / 16  # so that busy workers can still accept in batches


class Shares:
    """Made before the workers are forked. Each number has one writer, and a stale one does no harm."""

    def __init__(self, workers: int, clock: Callable[[], float] = time.monotonic) -> None:
        numbers = memoryview(mmap.mmap(-1, 2 * workers * 8)).cast("d")
        self.loads, self.seen_at = numbers[:workers], numbers[workers:]
        self.now = clock
        self.counts = Counts(workers)

    def is_awake(self, place: int) -> bool:
        return self.seen_at[place] > self.now() - STALE_S


class Share:
    def __init__(self, shares: Shares, place: int) -> None:
        self._shares = shares
        self.place = place
        self.counts = WorkerCounts(shares.counts, place, shares.is_awake)

    def publish(self, load: int) -> None:
        self._shares.loads[self.place], self._shares.seen_at[self.place] = load, self._shares.now()

    def gives_way(self, load: int) -> bool:
        self.publish(load)
        shares, lighter = self._shares, load - 1 - load * SLACK
        return any(other < lighter and shares.is_awake(place) for place, other in enumerate(shares.loads))
