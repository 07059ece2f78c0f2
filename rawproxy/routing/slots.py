"""The lines in which requests wait, and each replica's slots under `max_streams`."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from rawproxy.config.schema import MAX_PRIORITY, Provider, Rate
from rawproxy.routing.rendezvous import digest
from rawproxy.shared_table import SharedTable

MAX_QUEUED = 4096
# One step of priority is worth this much waiting. No timeout is this long, so priority always outweighs age.
PRIORITY_S = 1e6
# Waiters at different workers count as equally old if they arrived within this time. A worker learns of another's freed
# slot only when it next looks, so with exact ages, slots would stand idle while workers took turns.
SAME_AGE_S = 0.05

_arrivals = itertools.count()


class QueuePosition(Struct, frozen=True, order=True, gc=False):
    """A request's place in a queue, where the lowest rank goes first. A request that queues again keeps its place."""

    rank: float
    arrival: int  # A serial number, which breaks ties.
    since: float

    @classmethod
    def of(cls, priority: int, now: float) -> "QueuePosition":
        return cls((MAX_PRIORITY + 1 - priority) * PRIORITY_S + now, next(_arrivals), now)


class Slot(NamedTuple):
    """Says which server a stream counts against."""

    provider: str
    replica: str
    address: str


def slot_at(provider: Provider, replica: str) -> Slot:
    """Returns a replica's slot. Slots are counted by address, since a reload that adds a replica can change names."""
    dialect = provider.dialect_at(replica, next(iter(provider.dialects)))
    host = replica if provider.discover else ""
    # `/v1` is dropped so that all dialects give the same address. Only some have it, and a reload may reorder them.
    path = dialect.path.removesuffix("/v1")
    return Slot(provider.name, replica, f"{host} {dialect.origin.address}{path}")


@dataclass(frozen=True, slots=True)
class _Waiter:
    lines: Collection[str]
    wake: Callable[[], None]


def line_for(provider: str, replica: str = "") -> str:
    """Returns the name of the line for one replica, or with no `replica` for any of the provider's."""
    return f"{provider}/{replica}" if replica else provider


def rate_line_for(provider: Provider, key: str, rate: Rate) -> str:
    """Returns the name of the line for one key's `rate`. The key is a secret, so only a short hash of it is used."""
    return f"{provider.name}/rate {_short_hash(key)} {rate.name}"


@functools.lru_cache(maxsize=256)
def _short_hash(key: str) -> str:
    return f"{digest(key.encode()) % 2**32:x}"


def provider_of(line: str) -> str:
    return line.partition("/")[0]


class Lines:
    """Holds waiting requests in named lines. One request may stand in several lines.

    A slot is never handed to a waiter, whose client might be leaving. The first in line is woken, and takes the slot
    itself.
    """

    def __init__(self, table: SharedTable) -> None:
        self.table = table
        self.lines: dict[str, list[QueuePosition]] = {}  # Each line is sorted, and is removed once it is empty.
        self._waiters: dict[QueuePosition, _Waiter] = {}

    def has_ahead(self, name: str, position: QueuePosition) -> bool:
        """Returns whether a request that waits in this line, at any worker, goes before this position."""
        line = self.lines.get(name)
        if line and line[0] < position:
            return True
        if self.table.workers == 1:
            return False
        clearly_ahead_ms = (position.rank - SAME_AGE_S) * 1000
        return any(0 < rank_ms < clearly_ahead_ms for rank_ms in self.table.others(("first in line", name)))

    def _show_first(self, name: str, line: list[QueuePosition]) -> None:
        """Shows the other workers the rank of our first waiter in this line, or 0 if it is empty."""
        self.table.put(("first in line", name), round(line[0].rank * 1000) if line else 0)

    def join(self, position: QueuePosition, lines: Collection[str], wake: Callable[[], None]) -> None:
        """Queues a request. If that makes too many, the one that stands last is removed and woken, even this one."""
        if position in self._waiters and self._waiters[position].lines == lines:
            return
        self.leave(position)
        self._waiters[position] = _Waiter(lines, wake)
        for name in lines:
            line = self.lines.setdefault(name, [])
            bisect.insort(line, position)
            self._show_first(name, line)
        if len(self._waiters) > MAX_QUEUED:
            last = max(line[-1] for line in self.lines.values())
            self._waiters[last].wake()
            self.leave(last)

    def is_waiting(self, position: QueuePosition) -> bool:
        return position in self._waiters

    def is_first(self, position: QueuePosition) -> bool:
        waiter = self._waiters.get(position)
        return waiter is not None and any(self.lines[name][0] is position for name in waiter.lines)

    def wake_first(self, name: str) -> None:
        if name in self.lines:
            self._waiters[self.lines[name][0]].wake()

    def leave(self, position: QueuePosition) -> None:
        waiter = self._waiters.pop(position, None)
        for name in waiter.lines if waiter else ():
            line = self.lines[name]
            at = bisect.bisect_left(line, position)
            del line[at]
            self._show_first(name, line)
            if not line:
                del self.lines[name]
            elif at == 0:
                self._waiters[line[0]].wake()


class Slots(Lines):
    """The queue for `max_streams` and for `rate`, with the slots that `max_streams` allows."""

    def take(self, slot: Slot, most: int, position: QueuePosition) -> bool:
        """Takes a slot, unless `most` are taken or a request that waits for this replica goes first."""
        provider, replica, address = slot
        if self.has_ahead(provider, position) or (replica and self.has_ahead(line_for(provider, replica), position)):
            return False
        return self.table.take(("slots", provider, address), most)

    def take_regardless(self, slot: Slot) -> bool:
        """Takes a slot for a stream that is already running, ignoring the limit and the queue."""
        return self.table.add(("slots", slot.provider, slot.address), 1)

    def give_back(self, slot: Slot) -> None:
        provider, replica, address = slot
        self.table.add(("slots", provider, address), -1)
        for name in {provider, line_for(provider, replica)} & self.lines.keys():
            self.wake_first(name)
