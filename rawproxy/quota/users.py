"""What each of a client's users has spent: the totals in memory, and their way to and from the store.

A client may have 10,000 users a day, which is too many to keep in accounts, since those are rewritten whole in every
round. So a process sends its users' charges in numbered batches, each of which the store adds once. It then reads back
the totals that have changed.
"""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection

from msgspec import Struct

from rawproxy.quota.history import columns_of, spent_of
from rawproxy.quota.spent import NOTHING, Spent, month_of, periods_to_forget
from rawproxy.quota.store.base import MAX_USERS, NOBODY, OTHER_USERS, UserBatch, UserCounts

MAX_NAME_CHARS = 128
MAX_READ_CHARS = 1024  # Only this much of a user's name is searched for secrets, so the rest is never shown.
DIGEST_CHARS = 12
TOP_USERS = 10

_Totals = dict[tuple[str, str], dict[str, Spent]]  # The keys are a period and a client, and then a user.
_Charges = dict[tuple[str, str, str, str], Spent]  # The key is a day, a client, a user and a target.
_NO_USERS: dict[str, Spent] = {}


def clean_name(written: str, hide: Callable[[str], str]) -> str:
    """Returns a name that is fit for logs, pages and the store: one short printable line, with no secret in it."""
    name = hide(written.strip()[:MAX_READ_CHARS])
    if not name.isprintable():
        name = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in name)
    if len(name) <= MAX_NAME_CHARS:
        return name
    # Long names often begin alike, and the digest keeps their users apart.
    digest = hashlib.sha256(written[: 16 * MAX_READ_CHARS].encode(errors="replace")).hexdigest()[:DIGEST_CHARS]
    return f"{name[: MAX_NAME_CHARS - DIGEST_CHARS - 1]}…{digest}"


class UserRound(Struct):
    """What one round with the store is to do about users."""

    at: float
    batches: dict[int, _Charges]  # The batches of charges to send, by batch number.
    write_back: _Totals  # The totals to restore, without the batches. It is empty unless the store has lost its data.
    versions: dict[str, int]  # For each period that is wanted, the newest version that we have read.
    stops_at_a_loss: bool  # Whether to leave the writing to the next round, if this one finds that the store lost data.

    def write(self, store: UserCounts, process: str) -> None:
        """Sends any totals that the store has lost, and the batches. This blocks, so it runs on the store's thread.

        Each process restores the same totals, of which the store keeps one. The batches differ, and are added to them.
        """
        if self.write_back:
            totals = self.write_back.items()
            rows = [(*names, user, *columns_of(spent)) for names, users in totals for user, spent in users.items()]
            store.write_back(rows, self.at)
        for number, charges in self.batches.items():
            rows = [(*names, *columns_of(spent)) for names, spent in charges.items()]
            before, after = store.add(UserBatch(process, number, self.at, rows))
            # If nobody else has written since we last read, the only change is our own batch. We move on to its
            # version, so as not to read the batch back.
            self.versions = {period: after if read == before else read for period, read in self.versions.items()}

    def read(self, store: UserCounts) -> "UserChanges":
        changes = UserChanges({}, defaultdict(dict))
        for period, since in self.versions.items():
            changes.versions[period], rows = store.changed(period, since)
            for client, user, *columns in rows:
                changes.totals[period, client][user] = spent_of(columns)
        return changes


class UserChanges(Struct):
    versions: dict[str, int]
    totals: _Totals  # Only the totals that have changed since we last read.


class UserTally:
    def __init__(self, has_store: bool) -> None:
        self.is_in_use = False  # Whether any client has `users` in the config.
        self._has_store = has_store
        # The totals of all processes: what the store last gave, plus our own charges since.
        self._totals: _Totals = defaultdict(dict)
        self._unsent: _Charges = {}  # The charges that are in no batch yet.
        self._batches: dict[int, _Charges] = {}  # A batch is sent again until a round succeeds, and never changes.
        self._last_batch = 0
        self._versions: dict[str, int] = {}
        self._must_write_back = False
        # By month and client: the users who spent most when we last looked, and all whose totals have changed since.
        # Ranking only these spares us a pass over every user twice a second.
        self._contenders: defaultdict[tuple[str, str], set[str]] = defaultdict(set)

    def spent(self, period: str, client: str, user: str) -> Spent:
        return self._totals.get((period, client), _NO_USERS).get(user, NOTHING)

    def is_known(self, day: str, client: str, user: str) -> bool:
        return user in self._totals.get((day, client), _NO_USERS)

    def name_to_charge(self, day: str, client: str, user: str) -> str:
        """Returns a new user's own name, or OTHER_USERS if the client has already had its most users today."""
        users = self._totals.get((day, client), _NO_USERS)
        if user == NOBODY or len(users) - (NOBODY in users) - (OTHER_USERS in users) < MAX_USERS:
            return user
        return OTHER_USERS

    def add_user(self, day: str, client: str, user: str) -> None:
        """Counts a new user towards the client's limit for the day."""
        self._totals[day, client].setdefault(user, NOTHING)

    def charge(self, day: str, client: str, user: str, target: str, spent: Spent) -> None:
        month = month_of(day)
        of_day = self._totals[day, client]
        of_day[user] = of_day.get(user, NOTHING) + spent
        of_month = self._totals[month, client]
        of_month[user] = of_month.get(user, NOTHING) + spent
        self._contenders[month, client].add(user)
        if self._has_store:
            key = day, client, user, target
            self._unsent[key] = self._unsent[key] + spent if key in self._unsent else spent

    def clients(self, month: str) -> set[str]:
        """Returns the clients that have had users this month."""
        return {client for period, client in self._contenders if period == month}

    def top(self, month: str, client: str) -> list[str]:
        """Returns those of a client's users who have spent most this month."""
        key = month, client
        if key not in self._contenders:
            return []
        top = _most_spent(self._contenders[key], self._totals.get(key, _NO_USERS))
        self._contenders[key] = set(top)
        return top

    # A *round* is one exchange of counts with the store.

    def begin_round(self, today: str, now: float, is_last: bool) -> UserRound | None:
        """Returns what the round must write and read for users, or None if there is nothing to do.

        `is_last` says that the process is about to end.
        """
        for period in periods_to_forget({period for period, _ in self._totals}, today):
            for key in [key for key in self._totals if key[0] == period]:
                del self._totals[key]
            self._versions.pop(period, None)
        for key in self._contenders.keys() - self._totals.keys():
            del self._contenders[key]
        if not self._has_store or not (self.is_in_use or self._unsent or self._batches):
            return None
        versions = {period: self._versions.get(period, 0) for period in (today, month_of(today))}
        # While the store is down, charges are merged in `_unsent`, so that batches do not pile up.
        if self._unsent and (is_last or not self._batches):
            self._last_batch += 1
            self._batches[self._last_batch] = self._unsent
            self._unsent = {}
        write_back = self._as_stored(versions) if self._must_write_back else {}
        stops_at_a_loss = not (self._must_write_back or is_last)
        return UserRound(now, dict(self._batches), write_back, versions, stops_at_a_loss)

    def _as_stored(self, periods: Collection[str]) -> _Totals:
        """Returns these periods' totals without the charges that are yet to be sent, which would count twice."""
        totals = {key: dict(users) for key, users in self._totals.items() if key[0] in periods}
        for charges in self._unsent, *self._batches.values():
            for (day, client, user, _), spent in charges.items():
                for period in day, month_of(day):
                    if user in totals.get((period, client), _NO_USERS):
                        totals[period, client][user] -= spent
        return totals

    def note_loss(self) -> None:
        """Has the next round write our totals back to a store that has lost its data, and read all of the store's."""
        self._must_write_back = True
        self._versions = {}

    def end_round(self, changes: UserChanges, store_lost_data: bool) -> None:
        self._batches = {}
        self._versions |= changes.versions
        self._must_write_back = False
        if store_lost_data:
            self.note_loss()
        if changes.totals:
            self._take(changes.totals)

    def _take(self, changed: _Totals) -> None:
        for (day, client, user, _), spent in self._unsent.items():
            for period in day, month_of(day):
                if user in changed.get((period, client), _NO_USERS):
                    changed[period, client][user] += spent
        for key, users in changed.items():
            held = self._totals[key]
            for user, spent in users.items():
                # A total with fewer requests than we know of means that the store has lost data. We keep our own total
                # then, so that a spent quota does not reopen.
                if spent.requests >= held.get(user, NOTHING).requests:
                    held[user] = spent
            if key[0] == month_of(key[0]):
                self._contenders[key].update(users)


def _most_spent(names: set[str], totals: dict[str, Spent]) -> list[str]:
    ranked = [(spent.cost, spent.tokens, spent.requests, name) for name in names if (spent := totals.get(name))]
    return [name for *_, name in heapq.nlargest(TOP_USERS, ranked)]
