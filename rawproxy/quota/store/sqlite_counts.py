"""Counts in a SQLite file."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Sequence

import msgspec

from rawproxy.quota.accounts import Account, AccountKey
from rawproxy.quota.spent import Spent, days_before, end_of, month_of, trusted_day
from rawproxy.quota.store.base import (
    KEEP_DAYS,
    PRESENCE_LIFETIME_S,
    Presence,
    Row,
    Write,
    v1_spent,
)
from rawproxy.quota.store.sqlite_file import ADD_COUNTS, COUNT_COLUMNS, SUM_COUNTS, SqliteFile, delete
from rawproxy.quota.store.sqlite_users import SqliteUsers

ACCOUNT_DAYS = 91  # How long accounts are kept.
# A presence that has not changed is not written again this soon. Each write makes every other process run a full round,
# so they would keep each other from ever being quiet.
SAME_PRESENCE_S = 1.0

_HISTORY = f"""SELECT client, target, {SUM_COUNTS} FROM history_v2
    WHERE view = ? AND period IN (SELECT value FROM json_each(?)) GROUP BY client, target"""
_ADD_TO_HISTORY = f"""INSERT INTO history_v2 VALUES (?, ?, ?, ?, {", ".join("?" * len(COUNT_COLUMNS))})
    ON CONFLICT (view, period, client, target) DO UPDATE SET {ADD_COUNTS}"""
_V1_SPENDING = """SELECT process, client, requests, input_tokens, output_tokens FROM spending
    WHERE day = ? AND process NOT IN (SELECT value FROM json_each(?))"""

_split_by_name = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class SqliteCounts:
    def __init__(self, file: SqliteFile) -> None:
        self.users = SqliteUsers(file)
        self._file = file
        self._written = Presence(0, {})  # The last presence that we wrote.
        self._seen: tuple[sqlite3.Connection, int] | None = None  # A connection, and its version of the data.

    def has_changed(self) -> bool:
        before = self._seen
        with self._file.connection() as db:
            # The version changes when any other connection commits. A file that is replaced gets a new connection.
            self._seen = db, db.execute("PRAGMA data_version").fetchall()[0][0]
        return self._seen != before

    def _select(self, query: str, *values: str) -> list[Row]:
        with self._file.connection() as db:
            return db.execute(query, values).fetchall()

    def revisions(self, month: str) -> dict[AccountKey, int]:
        query = "SELECT day, process, revision FROM accounts_v2 WHERE day BETWEEN ? AND ?"
        return {(day, process): revision for day, process, revision in self._select(query, month, f"{month}-31")}

    def accounts(self, keys: Sequence[AccountKey]) -> dict[AccountKey, Account]:
        query = "SELECT revision, document FROM accounts_v2 WHERE day = ? AND process = ?"
        return {key: Account(*row) for key in keys for row in self._select(query, *key)}

    def write(self, write: Write) -> bool:
        key = write.day, write.process
        with self._file.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            stored = db.execute("SELECT total(revision) FROM accounts_v2 WHERE day = ? AND process = ?", key)
            if stored.fetchall() != [(write.replaces,)]:
                return False
            account = *key, write.account.revision, write.account.document
            db.execute("REPLACE INTO accounts_v2 VALUES (?, ?, ?, ?)", account)
            db.executemany(_ADD_TO_HISTORY, (names + row for names, rows in write.sums.items() for row in rows))
            return True

    def history(self, view: str, periods: Sequence[str]) -> list[Row]:
        return self._select(_HISTORY, view, msgspec.json.encode(periods).decode())

    def v1_days(self, today: str) -> list[str]:
        if not self._has_v1_table():
            return []
        return [day for (day,) in self._select("SELECT DISTINCT day FROM spending")]

    def _has_v1_table(self) -> bool:
        return bool(self._select("SELECT 1 FROM sqlite_master WHERE name = 'spending'"))

    def v1_spending(self, day: str, skipped: Collection[str]) -> dict[str, dict[str, Spent]]:
        found: defaultdict[str, dict[str, Spent]] = defaultdict(dict)
        for process, client, *counts in self._select(_V1_SPENDING, day, msgspec.json.encode(skipped).decode()):
            found[process][client] = v1_spent(*counts)
        return found

    def exchange_presence(self, process: str, presence: Presence) -> dict[str, Presence]:
        with self._file.connection() as db:
            if self._is_worth_writing(presence):
                clients = msgspec.json.encode(presence.clients).decode()
                db.execute("REPLACE INTO presence VALUES (?, ?, ?)", (process, presence.at, clients))
                self._written = presence
            delete(db, "presence", "at < ?", presence.at - PRESENCE_LIFETIME_S)
            rows = db.execute("SELECT process, at, clients FROM presence WHERE process != ?", (process,))
            return {other: Presence(at, _split_by_name(clients)) for other, at, clients in rows.fetchall()}

    def _is_worth_writing(self, presence: Presence) -> bool:
        if presence.clients != self._written.clients:
            return True
        return bool(presence.clients) and abs(presence.at - self._written.at) >= SAME_PRESENCE_S

    def keep_accounts(self, months: Collection[str]) -> None:
        """There is nothing to do. Accounts are pruned by the same rule as a process's copies, and much later."""

    def prune(self, today: str) -> None:
        day = trusted_day([day for (day,) in self._select("SELECT DISTINCT day FROM accounts_v2")], today)
        if day is None:
            return
        has_v1_table = self._has_v1_table()
        with self._file.connection() as db:
            if has_v1_table:
                # Release 0.1's counts are deleted before the accounts that were made from them. Otherwise the migration
                # would count them again.
                delete(db, "spending", "day <= ?", days_before(day, ACCOUNT_DAYS))
            delete(db, "accounts_v2", "day < ?", days_before(day, ACCOUNT_DAYS))
            oldest = days_before(day, KEEP_DAYS)
            is_old = f"period < ? AND period != '{month_of(oldest)}'"
            delete(db, "history_v2", f"view IN ('client', 'target', 'both') AND {is_old}", oldest)
            delete(db, "users_v3", is_old, oldest)
            delete(db, "user_targets_v3", "day < ?", oldest)
            delete(db, "user_batches_v3", "version < ?", end_of(days_before(day, ACCOUNT_DAYS)).timestamp() * 1000)
