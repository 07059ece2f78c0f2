"""An account is all that one process has charged in one day, by client and target.

Only that process changes its account, but any process may hold a copy. Of two copies, the one with the higher revision
wins. So an account counts once, even if it is stored twice, or stored again after the store lost it. Copies stay
encoded, because most are held only as a backup.
"""

from collections import defaultdict
from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct, field

from rawproxy.quota.spent import NOTHING, Charges, Spent, days_before, month_of, trusted_day

LATE_DAYS = 7  # How long an account of last month is held, in case the store is down and does not have it yet.

AccountKey = tuple[str, str]  # A day, and the id of a process.


class Account(Struct, frozen=True):
    revision: int
    document: bytes  # A JSON object with an _Entry for each client.


class _Entry(Struct):
    total: Spent = NOTHING
    targets: dict[str, Spent] = field(default_factory=dict)


class _Total(Struct):
    total: Spent


EMPTY = Account(0, b"{}")

_split = msgspec.json.Decoder(dict[str, Raw]).decode
_read_entry = msgspec.json.Decoder(_Entry).decode
_read_totals = msgspec.json.Decoder(dict[str, _Total]).decode
_NO_ENTRY = Raw(b"{}")


def with_charges(document: bytes, charges: Mapping[tuple[str, str], Spent]) -> bytes:
    """Returns an account's document with more charges, given by client and target.

    Only the entries of the clients that are charged are decoded, since there may be thousands of others.
    """
    entries = _split(document)
    changed: dict[str, _Entry] = {}
    for (client, target), spent in charges.items():
        if client not in changed:
            changed[client] = _read_entry(entries.get(client, _NO_ENTRY))
        entry = changed[client]
        entry.total += spent
        entry.targets[target] = entry.targets.get(target, NOTHING) + spent
    return msgspec.json.encode(entries | changed)


def difference(day: str, before: Account, after: Account) -> Charges:
    """Returns the charges that turn one revision of an account into another."""
    old_entries = _split(before.document)
    new_entries = _split(after.document)
    charges = {}
    for client in old_entries.keys() | new_entries.keys():
        if old_entries.get(client) == new_entries.get(client):
            continue
        old = _read_entry(old_entries.get(client, _NO_ENTRY)).targets
        new = _read_entry(new_entries.get(client, _NO_ENTRY)).targets
        for target in old.keys() | new.keys():
            if old.get(target) != new.get(target):
                charges[day, client, target] = new.get(target, NOTHING) - old.get(target, NOTHING)
    return charges


def by_client(account: Account) -> dict[str, Spent]:
    return {client: entry.total for client, entry in _read_totals(account.document).items()}


class Accounts:
    """Holds the newest copy that we have seen of each of this month's accounts."""

    def __init__(self) -> None:
        self.copies: dict[AccountKey, Account] = {}

    def charge(self, process: str, charges: Charges) -> None:
        days: defaultdict[str, dict[tuple[str, str], Spent]] = defaultdict(dict)
        for (day, client, target), spent in charges.items():
            days[day][client, target] = spent
        for day, more in days.items():
            account = self.copies.get((day, process), EMPTY)
            self.copies[day, process] = Account(account.revision + 1, with_charges(account.document, more))

    def merge(self, copies: Mapping[AccountKey, Account]) -> None:
        for key, account in copies.items():
            if account.revision > self.copies.get(key, EMPTY).revision:
                self.copies[key] = account

    def prune(self, today: str) -> None:
        """Forgets the accounts that no quota depends on any more."""
        if day := trusted_day({day for day, _ in self.copies}, today):
            oldest = min(month_of(day), days_before(day, LATE_DAYS))
            self.copies = {key: account for key, account in self.copies.items() if key[0] >= oldest}
