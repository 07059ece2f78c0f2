"""What is going on now, here and in the other processes: open streams, reservations, and the last minute's counts.

All of it is kept by name. A name is a client's, or a user's as `user_name` gives it, or that of a vendor's rate. Each
process publishes its own part in the store, as its *presence*.
"""

import time
from collections import defaultdict, deque
from collections.abc import Mapping

from msgspec import Struct, field

from rawproxy.quota.store.base import PROCESS_SUFFIX_CHARS, WINDOW_S, Activity, Presence
from rawproxy.quota.window import Window
from rawproxy.shared_table import SharedTable

REQUESTS = "requests"
TOKENS = "tokens"
COST = "cost"

SEPARATOR = "\n"  # No client's or user's name holds this, so names that are joined with it cannot be mistaken for one.
KEEPS_RATES = SEPARATOR + "keeps rates"  # A process whose config has a `rate` always lists this name in its presence.

_IDLE = Activity()
_READ_AT = ("store read at",)  # In the shared table: when each worker began its last good round with the store.

Amounts = dict[tuple[str, str], int]  # The key is a name and a unit, which is TOKENS or COST.


def user_name(client: str, user: str) -> str:
    return client + SEPARATOR + user


class Others(Struct):
    """The sum of the other processes' presences."""

    at: float = 0
    workers: dict[str, Activity] = field(default_factory=dict)  # The other workers of this instance.
    instances: dict[str, Activity] = field(default_factory=dict)
    instances_with_rates: int = 0


class Activities:
    def __init__(self, table: SharedTable) -> None:
        self.others = Others()
        self.own_streams: defaultdict[str, int] = defaultdict(int)
        self.keeps_rates = False
        self._table = table if table.workers > 1 else None
        self._windows: dict[tuple[str, str], Window] = {}  # The key is a name and a unit.
        self._reserved: Amounts = {}
        # Another worker learns of a charge through the store, up to a second after the reservation for it was freed.
        # A budget could be overrun in that gap, so we go on showing the charge to the other workers as reserved.
        self._unseen: Amounts = {}  # All the charges that some worker may not have read yet.
        self._not_sent: list[tuple[tuple[str, str], int]] = []
        self._in_round = 0  # How many of `_not_sent` the present round is writing.
        # Each list is beside the time when it was written.
        self._written: deque[tuple[int, list[tuple[tuple[str, str], int]]]] = deque()
        self._round_began_ms = _now_ms()
        if self._table is not None:
            self._table.put(_READ_AT, self._round_began_ms)

    def streams(self, client: str, now: float) -> int:
        streams = self.own_streams.get(client, 0)
        if Presence.is_recent(self.others.at, now):
            streams += self.others.workers.get(client, _IDLE).streams + self.others.instances.get(client, _IDLE).streams
        return streams

    # The last minute.

    def window(self, name: str, unit: str, span: int = WINDOW_S) -> Window:
        """Returns the window of REQUESTS or TOKENS. Do not keep it, since it is dropped whenever it is empty."""
        window = self._windows.get((name, unit))
        if window is None:
            window = self._windows[name, unit] = Window((name, unit), span, self._table)
            window.set_elsewhere(getattr(self.others.instances.get(name, _IDLE), unit))
        return window

    def last_minute(self, name: str, unit: str, now: float) -> int:
        """Returns a count for display. The other workers' part comes from the store, so it may be a second old."""
        own = self._windows.get((name, unit))
        counts = [getattr(each.get(name, _IDLE), unit) for each in (self.others.workers, self.others.instances)]
        counts.append(own.own if own else {})
        return sum(count for each in counts for second, count in each.items() if 0 <= int(now) - second < WINDOW_S)

    def active_clients(self) -> set[str]:
        names = {*self.own_streams, *(name for name, _ in self._windows), *self.others.workers, *self.others.instances}
        return {name for name in names if SEPARATOR not in name}

    # Reservations.

    def reserved(self, name: str, unit: str, now: float) -> int:
        """Returns the TOKENS or COST that running requests have reserved, in all processes."""
        key = name, unit
        reserved = self._reserved.get(key, 0)
        if self._table is not None:
            reserved = max(reserved, self._table.total(key) - self._unseen.get(key, 0))
        elsewhere = self.others.instances.get(name)
        if elsewhere is not None and Presence.is_recent(self.others.at, now):
            reserved += elsewhere.reserved_cost if unit == COST else elsewhere.reserved_tokens
        return reserved

    def reserve(self, name: str, unit: str, amount: int, charged: int = 0) -> None:
        """Adds to a reservation, or with a negative amount frees it. `charged` has been spent in its place."""
        key = name, unit
        _add(self._reserved, key, amount)
        if self._table is not None:
            if charged:
                _add(self._unseen, key, charged)
                self._not_sent.append((key, charged))
            self._show_reserved(key)

    def _show_reserved(self, key: tuple[str, str]) -> None:
        assert self._table is not None
        self._table.put(key, self._reserved.get(key, 0) + self._unseen.get(key, 0))

    # Rounds with the store.

    def begin_round(self, now: float) -> Presence:
        """Returns our presence, as a copy for the store's thread. What has aged out is dropped on the way."""
        self._round_began_ms = _now_ms()
        if self._in_round:  # The last round failed, and the list must not grow for as long as the store is down.
            self._not_sent = list(_merged(self._not_sent).items())
        self._in_round = len(self._not_sent)
        own: defaultdict[str, Activity] = defaultdict(Activity)
        for client, streams in list(self.own_streams.items()):
            if streams:
                own[client].streams = streams
            else:
                del self.own_streams[client]
        for (name, unit), amount in self._reserved.items():
            setattr(own[name], f"reserved_{unit}", amount)
        for (name, unit), window in list(self._windows.items()):
            window.forget_old(now)
            if window.own:
                setattr(own[name], unit, dict(window.own))
            else:
                del self._windows[name, unit]
        if self.keeps_rates:
            own[KEEPS_RATES] = _IDLE
        return Presence(now, dict(own))

    def end_round(self, others: Others) -> None:
        """Takes what a good round has read. By now, all that was charged before it began is in the store."""
        self.others = others
        for (name, unit), window in self._windows.items():
            window.set_elsewhere(getattr(others.instances.get(name, _IDLE), unit))
        if self._table is None:
            return
        self._table.put(_READ_AT, self._round_began_ms)
        if self._in_round:
            self._written.append((_now_ms(), self._not_sent[: self._in_round]))
            del self._not_sent[: self._in_round]
            self._in_round = 0
        # A worker that has ended has 0 there, and nobody need wait for it.
        all_read_at = min(filter(None, self._table.of_other_workers(_READ_AT)), default=_now_ms() + 1)
        while self._written and self._written[0][0] < all_read_at:
            for key, amount in _merged(self._written.popleft()[1]).items():
                _add(self._unseen, key, -amount)
                self._show_reserved(key)


def add_up(presences: Mapping[str, Presence], now: float, instance: str) -> Others:
    """Adds up other processes' presences, which are given by id. Our own workers' ids start with `instance`."""
    others = Others(now)
    with_rates = set()
    for process, presence in presences.items():
        is_sibling = process.startswith(instance)
        is_recent = Presence.is_recent(presence.at, now)
        sums = others.workers if is_sibling else others.instances
        if is_recent and not is_sibling and KEEPS_RATES in presence.clients:
            with_rates.add(process[:-PROCESS_SUFFIX_CHARS])
        for name, activity in presence.clients.items():
            summed = sums.get(name) or sums.setdefault(name, Activity())
            for counts, more in (summed.requests, activity.requests), (summed.tokens, activity.tokens):
                for second, count in more.items():
                    counts[second] = counts.get(second, 0) + count
            if is_recent:
                summed.streams += activity.streams
                summed.reserved_tokens += activity.reserved_tokens
                summed.reserved_cost += activity.reserved_cost
    others.instances_with_rates = len(with_rates)
    return others


def _add(amounts: Amounts, key: tuple[str, str], amount: int) -> None:
    """Adds to an amount, and removes it at 0, so that the table holds only the names that are in use."""
    if total := amounts.get(key, 0) + amount:
        amounts[key] = total
    else:
        amounts.pop(key, None)


def _merged(charges: list[tuple[tuple[str, str], int]]) -> Amounts:
    merged: Amounts = {}
    for key, amount in charges:
        merged[key] = merged.get(key, 0) + amount
    return merged


def _now_ms() -> int:
    """Returns the monotonic clock, which is the same in all the workers of an instance."""
    return int(time.monotonic() * 1000)
