"""Tracks what is going on now in all processes: open streams, reservations, and the last minute's counts.

Everything is kept under a name, which is that of a client, of a user (from `user_name`), or of a vendor's rate. Each
process publishes its own part in the store, as its *presence*. A *round* is one exchange of counts with the store.
"""

import itertools
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from rawproxy.quota.store.base import PROCESS_SUFFIX_CHARS, WINDOW_S, Activity, Presence
from rawproxy.quota.window import Window
from rawproxy.shared_table import SharedTable

REQUESTS = "requests"
TOKENS = "tokens"
COST = "cost"

# Joins the parts of a name. No client's or user's name holds a newline, so a joined name is never taken for one.
SEPARATOR = "\n"
# A process lists this name in its presence to tell the others that its config has a `rate`.
KEEPS_RATES = SEPARATOR + "keeps rates"

# There may be a window for each of 10,000 users, which is too many to tidy at once. So each round with the store tidies
# the windows that were used since the last round, and only this many idle ones.
IDLE_WINDOWS_PER_ROUND = 250

_IDLE = Activity()
# The key in the shared table for the time when each worker began its last successful round with the store.
_READ_AT = ("store read at",)

Amounts = dict[tuple[str, str], int]  # The key is a name and a unit, which is TOKENS or COST.


def user_name(client: str, user: str) -> str:
    return client + SEPARATOR + user


class Others(Struct):
    """The other processes' presences. They may hold thousands of names, so each is added up only when it is needed."""

    at: float = 0
    workers: list[Presence] = field(default_factory=list)  # The other workers of this instance.
    instances: list[Presence] = field(default_factory=list)
    clients: set[str] = field(default_factory=set)  # The clients that any of them names.
    instances_with_rates: int = 0

    def recent(self, presences: list[Presence], name: str, now: float) -> list[Activity]:
        """Returns a name's activity in each presence, leaving out presences so old that their process may have died."""
        if not presences or not Presence.is_recent(self.at, now):
            return []
        return [each.clients.get(name, _IDLE) for each in presences if Presence.is_recent(each.at, self.at)]


class Activities:
    def __init__(self, table: SharedTable) -> None:
        self.others = Others()
        self.own_streams: defaultdict[str, int] = defaultdict(int)
        self.keeps_rates = False
        self._table = table if table.workers > 1 else None
        # The key is a name and a unit. The window that was tidied longest ago is first.
        self._windows: OrderedDict[tuple[str, str], Window] = OrderedDict()
        self._used: dict[tuple[str, str], Window] = {}  # The windows that were used since the last round began.
        self._counts: dict[str, Activity] = {}  # Each name's own counts, as they were when its windows were tidied.
        self._reserved: Amounts = {}
        # Another worker learns of a charge through the store, up to a second after the reservation for it was freed.
        # A budget could be overrun in that gap, so we go on showing the charge to the other workers as reserved.
        self._unseen: Amounts = {}  # All the charges that some worker may not have read yet.
        self._not_sent: list[tuple[tuple[str, str], int]] = []
        self._in_round = 0  # How many of the charges in `_not_sent` the present round is writing to the store.
        # The lists of charges that have reached the store, each with the time when its round ended.
        self._written: deque[tuple[int, list[tuple[tuple[str, str], int]]]] = deque()
        self._round_began_ms = _now_ms()
        if self._table is not None:
            self._table.put(_READ_AT, self._round_began_ms)

    def streams(self, client: str, now: float) -> int:
        streams = self.own_streams.get(client, 0)
        for activity in self.others.recent(self.others.workers + self.others.instances, client, now):
            streams += activity.streams
        return streams

    # The last minute.

    def window(self, name: str, unit: str, span: int = WINDOW_S) -> Window:
        """Returns a name's window of REQUESTS or TOKENS. Do not keep the window, since empty ones are dropped."""
        key = name, unit
        window = self._used.get(key)
        if window is None:
            window = self._windows.get(key) or Window(key, span, self._table)
            self._windows[key] = self._used[key] = window
            window.set_elsewhere(_counts_in(self.others.instances, name, unit))
        return window

    def last_minute(self, name: str, unit: str, now: float) -> int:
        """Returns a name's REQUESTS or TOKENS in the last minute, over all processes.

        The count is only for display: the other workers' part comes from the store, and so may be a second old.
        """
        own = self._windows.get((name, unit))
        counts = [_counts_in(self.others.workers + self.others.instances, name, unit), own.own if own else {}]
        return sum(count for each in counts for second, count in each.items() if 0 <= int(now) - second < WINDOW_S)

    def active_clients(self) -> set[str]:
        names = itertools.chain(self.own_streams, self._counts, (name for name, _ in self._used))
        return self.others.clients | {name for name in names if SEPARATOR not in name}

    # Reservations.

    def reserved(self, name: str, unit: str, now: float) -> int:
        """Returns the TOKENS or COST that running requests have reserved, in all processes."""
        key = name, unit
        reserved = self._reserved.get(key, 0)
        if self._table is not None:
            reserved = max(reserved, self._table.total(key) - self._unseen.get(key, 0))
        for elsewhere in self.others.recent(self.others.instances, name, now):
            reserved += elsewhere.reserved_cost if unit == COST else elsewhere.reserved_tokens
        return reserved

    def reserve(self, name: str, unit: str, amount: int, charged: int = 0) -> None:
        """Adds to what a name has reserved, or frees that much if `amount` is negative.

        `charged` is what the request really spent, and is given when its reservation is freed.
        """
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
        """Drops expired counts, and returns this process's presence as a copy that the store's thread can read."""
        self._round_began_ms = _now_ms()
        # The last round failed. Its charges are merged, so that the list does not grow while the store is down.
        if self._in_round:
            self._not_sent = list(_merged(self._not_sent).items())
        self._in_round = len(self._not_sent)
        self._tidy_windows(now)
        own = dict(self._counts)
        for client, streams in list(self.own_streams.items()):
            if streams:
                own[client] = replace(own.get(client, _IDLE), streams=streams)
            else:
                del self.own_streams[client]
        for (name, unit), amount in self._reserved.items():
            own[name] = replace(own.get(name, _IDLE), **{f"reserved_{unit}": amount})
        if self.keeps_rates:
            own[KEEPS_RATES] = _IDLE
        return Presence(now, own)

    def _tidy_windows(self, now: float) -> None:
        """Drops expired counts and empty windows, from the windows used lately and from some idle ones.

        An expired count in another window does no harm: counts are kept by second, and readers skip old seconds.
        """
        windows = dict(itertools.islice(self._windows.items(), IDLE_WINDOWS_PER_ROUND)) | self._used
        self._used = {}
        for (name, unit), window in windows.items():
            window.forget_old(now)
            if window.own:
                self._windows.move_to_end((name, unit))
            else:
                del self._windows[name, unit]
            # The store's thread may be reading the name's earlier Activity, so we replace it instead of changing it.
            counts = self._counts[name] = replace(self._counts.get(name, _IDLE), **{unit: dict(window.own)})
            if counts == _IDLE:
                del self._counts[name]

    def end_round(self, others: Others) -> None:
        """Takes in the other processes' activity after a successful round.

        All that we charged before the round began is now in the store. Charges that every other worker has since read
        stop being shown to those workers as reserved.
        """
        self.others = others
        for (name, unit), window in self._used.items():
            window.set_elsewhere(_counts_in(others.instances, name, unit))
        if self._table is None:
            return
        self._table.put(_READ_AT, self._round_began_ms)
        if self._in_round:
            self._written.append((_now_ms(), self._not_sent[: self._in_round]))
            del self._not_sent[: self._in_round]
            self._in_round = 0
        # A worker that has ended has a read time of 0. It is left out, since it will never read our charges.
        all_read_at = min(filter(None, self._table.of_other_workers(_READ_AT)), default=_now_ms() + 1)
        while self._written and self._written[0][0] < all_read_at:
            for key, amount in _merged(self._written.popleft()[1]).items():
                _add(self._unseen, key, -amount)
                self._show_reserved(key)


def sort_presences(presences: Mapping[str, Presence], now: float, instance: str) -> Others:
    """Divides the other processes' presences into those of our own workers and those of other instances.

    `presences` is keyed by process id, and our own workers' ids start with `instance`.
    """
    others = Others(now)
    with_rates = set()
    for process, presence in presences.items():
        is_sibling = process.startswith(instance)
        (others.workers if is_sibling else others.instances).append(presence)
        others.clients.update([name for name in presence.clients if SEPARATOR not in name])
        if Presence.is_recent(presence.at, now) and not is_sibling and KEEPS_RATES in presence.clients:
            with_rates.add(process[:-PROCESS_SUFFIX_CHARS])
    others.instances_with_rates = len(with_rates)
    return others


def _counts_in(presences: Iterable[Presence], name: str, unit: str) -> dict[int, int]:
    """Adds up a name's REQUESTS or TOKENS for each second."""
    counts: dict[int, int] = {}
    for presence in presences:
        for second, count in getattr(presence.clients.get(name, _IDLE), unit).items():
            counts[second] = counts.get(second, 0) + count
    return counts


def _add(amounts: Amounts, key: tuple[str, str], amount: int) -> None:
    """Adds to an amount, and removes it at 0, so that `amounts` holds only the names that are in use."""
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
