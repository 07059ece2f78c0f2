"""Tracks what is going on now in all processes: open streams, reservations, and the last minute's counts.

Everything is kept under a name (`names.py`). Each process publishes its own part in the store, as its *presence*. A
*round* is one exchange of counts with the store.
"""

import time
from collections import defaultdict, deque
from typing import Any

import msgspec
from msgspec import Raw

from rawproxy.quota.instance import Instance
from rawproxy.quota.names import COST, REQUESTS, TOKENS, Key, is_user
from rawproxy.quota.others import KEEPS_RATES, Others, counts_at
from rawproxy.quota.store.base import WINDOW_S, Activity, Presence
from rawproxy.quota.windows import Windows

_IDLE = Raw(msgspec.json.encode(Activity()))
# The key in the shared table for the time when each worker began its last successful round with the store.
_READ_AT = ("store read at",)

Amounts = dict[Key, int]  # The unit is TOKENS or COST.


class Activities:
    def __init__(self, instance: Instance) -> None:
        self.others = Others()
        self.own_streams: defaultdict[str, int] = defaultdict(int)
        self.keeps_rates = False
        self._table = instance.table if instance.table.workers > 1 else None
        self.windows = Windows(instance.windows)
        # Our presence. Each name's activity is kept encoded, so that a round encodes only what has changed.
        self._published: dict[str, Raw] = {}
        self._were_running: set[str] = set()  # The names that were published with streams or reservations.
        self._reserved: defaultdict[Key, int] = defaultdict(int)  # Each round drops those that are back at 0.
        # Another worker learns of a charge through the store, up to a second after the reservation for it was freed.
        # A budget could be overrun in that gap, so we go on showing the charge to the other workers as reserved.
        self._unseen: Amounts = {}  # All the charges that some worker may not have read yet.
        self._not_sent: Amounts = {}  # The charges made since the present round began.
        self._in_round: Amounts = {}  # The charges that the present round is writing to the store.
        # The charges that have reached the store, each with the time when their round ended.
        self._written: deque[tuple[int, Amounts]] = deque()
        self._round_began_ms = _now_ms()
        if self._table is not None:
            self._table.put(_READ_AT, self._round_began_ms)

    @property
    def processes(self) -> int:
        """How many processes serve requests: this instance's workers, and those that other instances have shown."""
        return (self._table.workers if self._table else 1) + len(self.others.instances)

    def streams(self, client: str, now: float) -> int:
        streams = self.own_streams.get(client, 0)
        for activity in self.others.recent(self.others.everyone, client, now):
            streams += activity.streams
        return streams

    def last_minute(self, name: str, unit: str, now: float) -> int:
        """Returns a name's REQUESTS or TOKENS in the last minute, over all processes.

        The count is only for display: the other workers' part comes from the store, and so may be a second old.
        """
        key = name, unit
        counts = [counts_at(self.others.everyone, key), self.windows.own_counts(key)]
        return sum(count for each in counts for second, count in each.items() if 0 <= int(now) - second < WINDOW_S)

    def active_clients(self) -> set[str]:
        return self.others.clients | self.own_streams.keys() | self.windows.clients()

    # Reservations.

    def reserved(self, key: Key, now: float) -> int:
        """Returns the TOKENS or COST that a name's running requests have reserved, in all processes."""
        reserved = self._reserved.get(key, 0)
        if self._table is not None:
            reserved = max(reserved, self._table.total(key) - self._unseen.get(key, 0))
        if self.others.instances:
            name, unit = key
            for elsewhere in self.others.recent(self.others.instances, name, now):
                reserved += elsewhere.reserved_cost if unit == COST else elsewhere.reserved_tokens
        return reserved

    def reserve(self, key: Key, amount: int, charged: int = 0) -> None:
        """Adds to what a name has reserved, or frees that much if `amount` is negative.

        `charged` is what the request really spent, and is given when its reservation is freed.
        """
        self._reserved[key] += amount
        if self._table is not None:
            if charged:
                _add(self._unseen, key, charged)
                _add(self._not_sent, key, charged)
            self._show_reserved(key)

    def _show_reserved(self, key: Key) -> None:
        assert self._table is not None
        self._table.put(key, self._reserved.get(key, 0) + self._unseen.get(key, 0), is_user(key[0]))

    # Rounds with the store.

    def begin_round(self, now: float) -> Presence:
        """Drops expired counts, and returns this process's presence as a copy that the store's thread can read."""
        self._round_began_ms = _now_ms()
        for key, amount in self._in_round.items():  # Any that are left are those of a round that failed.
            _add(self._not_sent, key, amount)
        self._in_round, self._not_sent = self._not_sent, {}
        _drop_zeros(self.own_streams)
        _drop_zeros(self._reserved)
        running = self.own_streams.keys() | {name for name, _ in self._reserved}
        for name in self.windows.tidy(now) | running | self._were_running:
            self._publish(name)
        self._were_running = running
        own = dict(self._published)
        if self.keeps_rates:
            own[KEEPS_RATES] = _IDLE
        return Presence(now, own)

    def _publish(self, name: str) -> None:
        activity = Activity(
            streams=self.own_streams.get(name, 0),
            requests=self.windows.own_counts((name, REQUESTS)),
            tokens=self.windows.own_counts((name, TOKENS)),
            reserved_tokens=self._reserved.get((name, TOKENS), 0),
            reserved_cost=self._reserved.get((name, COST), 0),
        )
        encoded = self._published[name] = Raw(msgspec.json.encode(activity))
        if encoded == _IDLE:
            del self._published[name]

    def end_round(self, others: Others) -> None:
        """Takes in the other processes' activity after a successful round.

        All that we charged before the round began is now in the store. Charges that every other worker has since read
        stop being shown to those workers as reserved.
        """
        self.others = others
        self.windows.set_others(others)
        if self._table is None:
            return
        self._table.put(_READ_AT, self._round_began_ms)
        if self._in_round:
            self._written.append((_now_ms(), self._in_round))
            self._in_round = {}
        # A worker that has ended has a read time of 0. It is left out, since it will never read our charges.
        all_read_at = min(filter(None, self._table.of_other_workers(_READ_AT)), default=_now_ms() + 1)
        while self._written and self._written[0][0] < all_read_at:
            for key, amount in self._written.popleft()[1].items():
                _add(self._unseen, key, -amount)
                self._show_reserved(key)


def _add(amounts: Amounts, key: Key, amount: int) -> None:
    """Adds to an amount, and removes it at 0, so that `amounts` holds only the names that are in use."""
    if total := amounts.get(key, 0) + amount:
        amounts[key] = total
    else:
        amounts.pop(key, None)


def _drop_zeros(numbers: dict[Any, int]) -> None:
    for key in [key for key, number in numbers.items() if not number]:
        del numbers[key]


def _now_ms() -> int:
    """Returns the monotonic clock, which is the same in all the workers of an instance."""
    return int(time.monotonic() * 1000)
