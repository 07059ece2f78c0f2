"""The store in a SQLite file, which outlives a restart and is shared by the workers of one machine."""

import sqlite3

import msgspec

from rawproxy.quota.store.base import TICKET_HORIZON_S, Put, Room, Ticket
from rawproxy.quota.store.sqlite_counts import SqliteCounts
from rawproxy.quota.store.sqlite_file import BUSY_MS, SqliteFile, delete
from rawproxy.quota.store.sqlite_shelves import SqliteShelves

# How long emptying the write-ahead log may wait for a reader. The wait is short, because it blocks other writers.
SCRUB_BUSY_MS = 50

_TICKETS_HELD = """SELECT total(client = :client), total((client = :client) * size), count(*), total(size) FROM tickets
    WHERE expires_at > :now"""


class SqliteStore:
    def __init__(self, path: str, checked: bool = True) -> None:
        self._file = SqliteFile(path)
        self.counts = SqliteCounts(self._file)
        self.shelves = SqliteShelves(self._file)
        # A process that was killed may have left deleted tickets' prompts in the write-ahead log.
        self._log_has_prompts = True
        if checked:
            with self._file.connection():
                pass

    def put_ticket(self, digest: str, ticket: Ticket, now: float, for_client: Room, for_all: Room) -> Put:
        with self._file.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            held = db.execute(_TICKETS_HELD, {"client": ticket.client, "now": now}).fetchone()
            if not for_client.takes(ticket, *held[:2]):
                return Put.CLIENT_FULL
            if not for_all.takes(ticket, *held[2:]):
                return Put.STORE_FULL
            headers = msgspec.json.encode(ticket.headers).decode()
            row = (digest, ticket.client, ticket.expires_at, ticket.size, headers, ticket.body)
            db.execute("INSERT INTO tickets VALUES (?, ?, ?, ?, ?, ?)", row)
            return Put.KEPT

    def take_ticket(self, digest: str) -> Ticket | None:
        with self._file.connection() as db:
            query = "SELECT client, expires_at, headers, body FROM tickets WHERE digest = ?"
            row = db.execute(query, (digest,)).fetchone()
            if row is None or not self._delete_tickets(db, "digest = ?", digest):
                return None
            client, expires_at, headers, body = row
            return Ticket(client, expires_at, msgspec.json.decode(headers, type=dict[str, str]), body)

    def drop_tickets(self, client: str) -> None:
        with self._file.connection() as db:
            self._delete_tickets(db, "client = ?", client)

    def expire_tickets(self, now: float) -> None:
        with self._file.connection() as db:
            self._delete_tickets(db, "expires_at <= ?", now)
            self._delete_tickets(db, "expires_at > ?", now + TICKET_HORIZON_S)
            self._log_has_prompts |= self.shelves.expire(db, now)
            self._scrub(db)

    def _delete_tickets(self, db: sqlite3.Connection, condition: str, value: str | float) -> bool:
        deleted = delete(db, "tickets", condition, value)
        self._log_has_prompts |= deleted
        return deleted

    def _scrub(self, db: sqlite3.Connection) -> None:
        """Applies and empties the write-ahead log. Until then, a deleted ticket's prompt is still on the disk."""
        if self._log_has_prompts:
            db.execute(f"PRAGMA busy_timeout = {SCRUB_BUSY_MS}")
            try:
                busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            finally:
                db.execute(f"PRAGMA busy_timeout = {BUSY_MS}")
            self._log_has_prompts = bool(busy)

    def close(self) -> None:
        self._file.close()
