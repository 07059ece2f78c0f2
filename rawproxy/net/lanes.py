"""One worker's pump and its open lanes. `rawproxy.pump` explains both words."""

from typing import Protocol

from rawproxy.net.heldwrites import HeldWrites
from rawproxy.pump import Lane, Pump


class LaneOwner(Protocol):
    def close_lane(self) -> None:
        """One of the lane's two connections has changed, so the pump must leave its socket alone from now on."""

    def on_unsent(self, data: bytes) -> None:
        """The client's socket did not take these bytes."""

    def on_leftover(self, data: bytes | None, problem: Exception | None, now: float) -> None:
        """The pump did not simply forward a read. `Pump` lists the cases."""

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
