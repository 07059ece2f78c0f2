"""Users' spending in a SQLite file."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from rawproxy.quota.spent import month_of
from rawproxy.quota.store.base import MAX_USERS, NOBODY, OTHER_USERS, Row, UserBatch
from rawproxy.quota.store.sqlite_file import ADD_COUNTS, COUNT_COLUMNS, SUM_COUNTS, SqliteFile

_COUNTS = ", ".join(COUNT_COLUMNS)
_VALUES = ", ".join("?" * (4 + len(COUNT_COLUMNS)))
_INSERT_TOTAL = f"""INSERT INTO users_v3 VALUES ({_VALUES})
    ON CONFLICT (period, client, user) DO UPDATE SET version = excluded.version"""
_ADD_TO_TOTAL = f"{_INSERT_TOTAL}, {ADD_COUNTS}"
_RAISE_TOTAL = f"""{_INSERT_TOTAL}, {", ".join(f"{name} = excluded.{name}" for name in COUNT_COLUMNS)}
    WHERE excluded.requests > requests"""
_ADD_TO_TARGET = f"""INSERT INTO user_targets_v3 VALUES ({_VALUES})
    ON CONFLICT (day, client, user, target) DO UPDATE SET {ADD_COUNTS}"""
_OF_A_DAY = "FROM users_v3 WHERE period = ? AND client = ?"
_IN_LIST = "IN (SELECT value FROM json_each(?))"
_CHANGED = f"SELECT version, client, user, {_COUNTS} FROM users_v3 WHERE period = ? AND version > ?"
_HISTORY = f"SELECT client, user, '', {SUM_COUNTS} FROM users_v3 WHERE period {_IN_LIST} GROUP BY client, user"
_HISTORY_BY_TARGET = f"""SELECT client, user, target, {SUM_COUNTS} FROM user_targets_v3 WHERE day {_IN_LIST}
    GROUP BY client, user, target"""
_WRITE_BACK = ""  # The process name under which `user_batches_v3` holds the version of the last write-back.


class SqliteUsers:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    def add(self, batch: UserBatch) -> tuple[int, int]:
        with self._file.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            before = _newest_version(db)
            query = "SELECT 1 FROM user_batches_v3 WHERE process = ? AND number >= ?"
            if db.execute(query, (batch.process, batch.number)).fetchall():
                return before, before
            version = _next_version(db, batch.process, batch.number, batch.at)
            rows = batch.rows
            if surplus := _over_the_limit(db, rows):
                rows = [(*row[:2], OTHER_USERS, *row[3:]) if row[:3] in surplus else row for row in rows]
            db.executemany(_ADD_TO_TARGET, rows)
            db.executemany(_ADD_TO_TOTAL, [(*row[:3], version, *row[4:]) for row in rows])
            db.executemany(_ADD_TO_TOTAL, [(month_of(row[0]), row[1], row[2], version, *row[4:]) for row in rows])
            return before, version

    def write_back(self, rows: Sequence[Row], at: float) -> None:
        with self._file.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            version = _next_version(db, _WRITE_BACK, 0, at)
            db.executemany(_RAISE_TOTAL, [(*row[:3], version, *row[3:]) for row in rows])

    def changed(self, period: str, since: int) -> tuple[int, list[Row]]:
        with self._file.connection() as db:
            rows = db.execute(_CHANGED, (period, since)).fetchall()
        return max([since, *[row[0] for row in rows]]), [row[1:] for row in rows]

    def history(self, periods: Sequence[str], by_target: bool) -> list[Row]:
        with self._file.connection() as db:
            query = _HISTORY_BY_TARGET if by_target else _HISTORY
            return db.execute(query, (msgspec.json.encode(periods).decode(),)).fetchall()


def _newest_version(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT coalesce(max(version), 0) FROM user_batches_v3").fetchone()[0])


def _next_version(db: sqlite3.Connection, process: str, number: int, at: float) -> int:
    """Records a write, and returns its version. Versions follow the clock, so they rise even in a new file."""
    version = max(_newest_version(db) + 1, int(at * 1000))
    db.execute("REPLACE INTO user_batches_v3 VALUES (?, ?, ?)", (process, number, version))
    return version


def _over_the_limit(db: sqlite3.Connection, rows: Sequence[Row]) -> set[tuple[str, str, str]]:
    """Returns the day, client and name of each user who is new today, and for whom there is no room."""
    named: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for day, client, user, *_ in rows:
        if user not in (NOBODY, OTHER_USERS):
            named[day, client][user] = None
    surplus = set()
    for key, users in named.items():
        query = f"SELECT count(*) {_OF_A_DAY} AND user NOT IN (?, ?)"
        room = max(MAX_USERS - db.execute(query, (*key, NOBODY, OTHER_USERS)).fetchone()[0], 0)
        if len(users) > room:
            listed = msgspec.json.encode(list(users)).decode()
            known = {user for (user,) in db.execute(f"SELECT user {_OF_A_DAY} AND user {_IN_LIST}", (*key, listed))}
            new = [user for user in users if user not in known]
            surplus |= {(*key, user) for user in new[room:]}
    return surplus
