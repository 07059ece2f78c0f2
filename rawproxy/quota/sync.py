"""One round with the store: we write the accounts that we have newer, and read newer accounts and the totals.

A round is how a process's own counts are written. It is also how a store that has lost its data gets the month back,
including the spending of processes that have since ended. Everything here blocks, so it runs on the store's thread.
"""

from collections.abc import Collection, Mapping

from msgspec import Struct

from rawproxy.quota import history
from rawproxy.quota.accounts import EMPTY, Account, AccountKey
from rawproxy.quota.migration import Migration
from rawproxy.quota.others import Others, sort_presences
from rawproxy.quota.spent import Spent, day_of, month_of
from rawproxy.quota.store.base import PROCESS_SUFFIX_CHARS, Counts, Presence
from rawproxy.quota.users import UserChanges, UserRound

MIGRATION_S = 0.2  # How long a round may spend on earlier months, so that a large old store does not slow a start.
# While nothing changes, here or in the store, a round does nothing. But one is still run in full this often, since a
# process whose presence grows old is taken for dead.
LONGEST_QUIET_S = 2.0

Totals = dict[tuple[str, str], dict[str, Spent]]  # The keys are a view and a period, and then a client or a target.


class Synced(Struct):
    """What a round has learned from the store."""

    others: Others  # What the other processes are doing.
    accounts: dict[AccountKey, Account]
    # The store's totals, which include the accounts that we sent. It is empty if no other process has spent more.
    totals: Totals
    restored: bool  # Whether the store had lost counts, which this round wrote back.
    users: UserChanges | None


class StoreEmptied(Exception):
    """The store has lost counts. The round has written nothing, since it lacks the users' totals that must go first."""


class _FullRound(Struct):
    """What the last full round wrote and read."""

    presence: Presence
    others: Others
    user_versions: dict[str, int] | None


class Sync:
    def __init__(self, store: Counts, process: str) -> None:
        self._store = store
        self._process = process
        self._migration = Migration(store)
        self._stored: dict[AccountKey, Account] = {}  # The accounts as the store last had them.
        # The day, and the other processes' accounts, at the time when the totals were last read.
        self._totalled: tuple[str, dict[AccountKey, Account]] | None = None
        self._restored = False
        self._pruned_on = ""
        self._last: _FullRound | None = None  # It is None if the last round failed.

    def forget_last_round(self) -> None:
        """Has the next round read everything, since what the last one read may not have reached the caller."""
        self._last = self._totalled = None

    def run(self, accounts: Mapping[AccountKey, Account], presence: Presence, users: UserRound | None = None) -> Synced:
        """Runs one round: it writes our counts, exchanges presences, and reads the other processes' counts.

        In that order, a request that ends meanwhile is seen as a reservation or as a charge, and is never missed.
        """
        last, self._last = self._last, None
        if not self._store.has_changed() and last is not None and self._has_no_news(last, accounts, presence, users):
            self._last = last
            return Synced(last.others, accounts={}, totals={}, restored=False, users=None)
        today = day_of(presence.at)
        months = {month_of(today), *(month_of(day) for day, _ in accounts)}
        self._fetch(months)
        if users is not None:
            if self._restored and users.stops_at_a_loss:
                raise StoreEmptied
            # The users go before the accounts, since no process can notice a loss once the accounts are back.
            users.write(self._store.users, self._process)
        self._send(accounts)
        presences = self._store.exchange_presence(self._process, presence)
        self._migration.run(today, MIGRATION_S)
        if self._migration.is_done and today != self._pruned_on:
            self._store.keep_accounts(months)
            self._store.prune(today)
            self._pruned_on = today
        self._fetch(months)
        totals = self._totals(today, accounts)
        user_changes = None if users is None else users.read(self._store.users)
        others = sort_presences(presences, presence.at, self._process[:-PROCESS_SUFFIX_CHARS])
        restored = self._restored
        self._restored = False
        self._last = _FullRound(presence, others, user_changes.versions if user_changes else None)
        return Synced(others, dict(self._stored), totals, restored, user_changes)

    def _has_no_news(
        self, last: _FullRound, accounts: Mapping[AccountKey, Account], presence: Presence, users: UserRound | None
    ) -> bool:
        """Whether this process has nothing to write, and wants to read nothing that the last round did not."""
        if users is not None and (users.batches or users.write_back or users.versions != last.user_versions):
            return False
        return (
            0 <= presence.at - last.presence.at < LONGEST_QUIET_S
            and presence.clients == last.presence.clients
            and self._migration.is_done
            and all(account.revision <= self._stored.get(key, EMPTY).revision for key, account in accounts.items())
        )

    def _fetch(self, months: Collection[str]) -> None:
        """Reads those of these months' accounts that have changed since they were last read."""
        revisions = {key: revision for month in months for key, revision in self._store.revisions(month).items()}
        self._restored |= _lacks_any(revisions, self._stored, months)
        known = {key: account for key, account in self._stored.items() if revisions.get(key) == account.revision}
        self._stored = known | self._store.accounts([key for key in revisions if key not in known])

    def _send(self, accounts: Mapping[AccountKey, Account]) -> None:
        """Writes each account of which we hold a newer revision than the store."""
        for key, account in accounts.items():
            stored = self._stored.get(key, EMPTY)
            if account.revision > stored.revision:
                self._restored |= key[1] != self._process
                if history.write_account(self._store, key, stored, account):
                    self._stored[key] = account

    def _totals(self, today: str, sent: Mapping[AccountKey, Account]) -> Totals:
        """Returns today's and this month's totals, or nothing if only our own charges have changed them."""
        others = {key: account for key, account in self._stored.items() if key[1] != self._process}
        if (today, others) == self._totalled:
            return {}
        month = month_of(today)
        wanted = ("client", today), ("client", month), ("target", today), ("target", month)
        totals = {each: history.totals(self._store, *each) for each in wanted}
        if _lacks_any(self._store.revisions(month), sent, [month]):
            return {}  # The store has lost counts during this round, so its totals would reopen spent quotas.
        self._totalled = today, others
        return totals


def _lacks_any(
    revisions: Mapping[AccountKey, int], held: Mapping[AccountKey, Account], months: Collection[str]
) -> bool:
    """Whether the store, which has these revisions, is behind on any account of these months that we hold."""
    return any(revisions.get(key, 0) < each.revision for key, each in held.items() if month_of(key[0]) in months)
