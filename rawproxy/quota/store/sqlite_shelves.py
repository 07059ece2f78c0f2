"""Shelves in a SQLite file. Triggers keep each client's total, so that no call has to add up a table."""

import sqlite3
from collections.abc import Mapping, Sequence

from rawproxy.quota.store.shelves import ENTRY_OVERHEAD_BYTES, ORDER_STEP_S, Shelf
from rawproxy.quota.store.sqlite_file import SqliteFile, delete

_LIVE = "shelf = ? AND key = ? AND expires_at > ?"
_PUT = """INSERT INTO shelves_v3 VALUES (:shelf, :key, :client, :expires_at, 1, :size, :value)
    ON CONFLICT (shelf, key) DO UPDATE SET client = :client, expires_at = :expires_at, size = :size,
        value = :value, holders = 1 + holders * (expires_at > :now)"""
# With max(), SQLite takes a bare column from the row that has the maximum.
_LARGEST_CLIENT = "SELECT client, max(size), total(size) FROM shelf_sizes_v3 WHERE shelf = ?"
_EVICT_OLDEST = """DELETE FROM shelves_v3 WHERE rowid =
    (SELECT rowid FROM shelves_v3 WHERE shelf = ? AND client = ? ORDER BY expires_at LIMIT 1)"""


class SqliteShelves:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file
        self._has_deleted = False

    def put(self, shelf: Shelf, now: float, client: str, entries: Mapping[str, bytes]) -> None:
        common = {"shelf": shelf.name, "client": client, "now": now}
        with self._file.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            for position, (key, value) in enumerate(entries.items()):
                size = len(value) + ENTRY_OVERHEAD_BYTES
                expires_at = now + shelf.keep_s + position * ORDER_STEP_S
                db.execute(_PUT, common | {"key": key, "value": value, "size": size, "expires_at": expires_at})
            self._evict(db, shelf)

    def get(self, shelf: Shelf, now: float, keys: Sequence[str], renew: bool) -> list[bytes | None]:
        with self._file.connection() as db:
            query = f"SELECT value FROM shelves_v3 WHERE {_LIVE}"
            rows = [db.execute(query, (shelf.name, key, now)).fetchone() for key in keys]
        if renew and any(rows):
            self.renew(shelf, now, keys)
        return [row[0] if row else None for row in rows]

    def renew(self, shelf: Shelf, now: float, keys: Sequence[str]) -> None:
        expires_at = now + shelf.keep_s
        rows = [(expires_at + position * ORDER_STEP_S, shelf.name, key, now) for position, key in enumerate(keys)]
        with self._file.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            db.executemany(f"UPDATE shelves_v3 SET expires_at = ? WHERE {_LIVE}", rows)

    def release(self, shelf: Shelf, now: float, keys: Sequence[str]) -> int:
        rows = [(shelf.name, key, now) for key in keys]
        with self._file.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            db.executemany(f"UPDATE shelves_v3 SET holders = holders - 1 WHERE {_LIVE}", rows)
            deleted = db.executemany(f"DELETE FROM shelves_v3 WHERE {_LIVE} AND holders <= 0", rows).rowcount
            self._has_deleted |= deleted > 0
        return deleted

    def expire(self, db: sqlite3.Connection, now: float) -> bool:
        """Deletes what has expired. Returns whether anything was deleted, in any way, since the last call."""
        has_deleted = delete(db, "shelves_v3", "expires_at <= ?", now) or self._has_deleted
        self._has_deleted = False
        return has_deleted

    def _evict(self, db: sqlite3.Connection, shelf: Shelf) -> None:
        while True:
            largest_client, _, total = db.execute(_LARGEST_CLIENT, (shelf.name,)).fetchone()
            if total <= shelf.max_bytes or not db.execute(_EVICT_OLDEST, (shelf.name, largest_client)).rowcount:
                return
            self._has_deleted = True
