"""Holds one worker's pump and its open lanes. The docstring of `rawproxy.pump` explains both words."""

from typing import Protocol

from rawproxy.net.heldwrites import HeldWrites
from rawproxy.pump import Lane, Pump


class LaneOwner(Protocol):
    def close_lane(self) -> None:
        """Closes the lane, so that the pump leaves its sockets alone. Called when either connection changes state."""

    def on_unsent(self, data: bytes) -> None:
        """Queues the rest of a write that the client's socket did not take whole."""

    def on_leftover(self, data: bytes | None, problem: Exception | None, now: float) -> None:
        """Handles a read that the pump declined, an error, or a review that is due. `Pump` describes the arguments."""

    def crash(self, error: Exception) -> None: ...


class Lanes:
    def __init__(self, held_writes: HeldWrites) -> None:
        self.count = 0
        self._held_writes = held_writes
        self._by_descriptor: list[Lane | None] = []
        pump = Pump(self._by_descriptor, self._hand_over)
        self.run = pump.run
        self.feed = pump.feed

    def add(self, descriptor: int, lane: Lane) -> None:
        self._by_descriptor += [None] * (descriptor + 1 - len(self._by_descriptor))
        self._by_descriptor[descriptor] = lane
        self.count += 1

    def remove(self, descriptor: int) -> None:
        self._by_descriptor[descriptor] = None
        self.count -= 1

    def _hand_over(
        self,
        unsent: list[tuple[LaneOwner, bytes]],
        leftovers: list[tuple[LaneOwner, bytes | None, Exception | None]],
        now: float,
    ) -> None:
        # The rest of a write is queued first, since dealing with any leftover could write to the same client.
        for owner, rest in unsent:
            owner.on_unsent(rest)
        with self._held_writes:
            for owner, data, problem in leftovers:
                try:
                    owner.on_leftover(data, problem, now)
                except Exception as error:
                    owner.crash(error)
