"""A SQLite file: its tables, and a connection that follows the path if the file is deleted or replaced."""

import contextlib
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rawproxy.quota.store.base import StoreError

APPLICATION_ID = 0x52415750  # "RAWP"
USER_VERSION = 1  # Adding a table leaves this as it is. Raise it only for a change that older releases must refuse.
BUSY_MS = 2000
# A larger file is not checked for corruption, which would delay the start. Any damage in it shows as an outage.
MAX_CHECKED_BYTES = 64 * 2**20

COUNT_COLUMNS = (
    "requests",
    "input_tokens",
    "output_tokens",
    "unpriced_requests",
    "estimated_requests",
    "microdollars",
    "picodollars",
)
SUM_COUNTS = ", ".join(f"sum({name})" for name in COUNT_COLUMNS)
ADD_COUNTS = ", ".join(f"{name} = {name} + excluded.{name}" for name in COUNT_COLUMNS)

_COUNT_DEFINITIONS = ", ".join(f"{name} INTEGER NOT NULL" for name in COUNT_COLUMNS)
_ADD_SIZE = """INSERT INTO shelf_sizes_v3 VALUES (new.shelf, new.client, new.size)
    ON CONFLICT (shelf, client) DO UPDATE SET size = size + new.size;"""
_SUBTRACT_SIZE = "UPDATE shelf_sizes_v3 SET size = size - old.size WHERE shelf = old.shelf AND client = old.client;"

# Never change a table that has been released, since older releases may share the file. Add a new table instead.
_TABLES = [
    "CREATE TABLE IF NOT EXISTS presence (process TEXT PRIMARY KEY, at REAL NOT NULL, clients TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS tickets (
        digest TEXT PRIMARY KEY, client TEXT NOT NULL, expires_at REAL NOT NULL, size INTEGER NOT NULL,
        headers TEXT NOT NULL, body BLOB NOT NULL
    )""",
    "CREATE INDEX IF NOT EXISTS tickets_by_expiry ON tickets (expires_at, client, size)",
    """CREATE TABLE IF NOT EXISTS accounts_v2 (
        day TEXT NOT NULL, process TEXT NOT NULL, revision INTEGER NOT NULL, document BLOB NOT NULL,
        PRIMARY KEY (day, process)
    )""",
    """CREATE TABLE IF NOT EXISTS history_v2 (
        view TEXT NOT NULL, period TEXT NOT NULL, client TEXT NOT NULL, target TEXT NOT NULL,
        requests INTEGER NOT NULL, input_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL,
        unpriced_requests INTEGER NOT NULL, estimated_requests INTEGER NOT NULL,
        microdollars INTEGER NOT NULL, picodollars INTEGER NOT NULL,
        PRIMARY KEY (view, period, client, target)
    ) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS shelves_v3 (
        shelf TEXT NOT NULL, key TEXT NOT NULL, client TEXT NOT NULL, expires_at REAL NOT NULL,
        holders INTEGER NOT NULL, size INTEGER NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (shelf, key)
    )""",
    "CREATE INDEX IF NOT EXISTS shelves_v3_by_client ON shelves_v3 (shelf, client, expires_at)",
    "CREATE INDEX IF NOT EXISTS shelves_v3_by_expiry ON shelves_v3 (expires_at)",
    """CREATE TABLE IF NOT EXISTS shelf_sizes_v3 (
        shelf TEXT NOT NULL, client TEXT NOT NULL, size INTEGER NOT NULL, PRIMARY KEY (shelf, client)
    ) WITHOUT ROWID""",
    f"CREATE TRIGGER IF NOT EXISTS shelves_v3_insert AFTER INSERT ON shelves_v3 BEGIN {_ADD_SIZE} END",
    f"CREATE TRIGGER IF NOT EXISTS shelves_v3_delete AFTER DELETE ON shelves_v3 BEGIN {_SUBTRACT_SIZE} END",
    f"""CREATE TRIGGER IF NOT EXISTS shelves_v3_update AFTER UPDATE OF client, size ON shelves_v3
        BEGIN {_SUBTRACT_SIZE} {_ADD_SIZE} END""",
    f"""CREATE TABLE IF NOT EXISTS users_v3 (
        period TEXT NOT NULL, client TEXT NOT NULL, user TEXT NOT NULL, version INTEGER NOT NULL, {_COUNT_DEFINITIONS},
        PRIMARY KEY (period, client, user)
    ) WITHOUT ROWID""",
    "CREATE INDEX IF NOT EXISTS users_v3_by_version ON users_v3 (period, version)",
    f"""CREATE TABLE IF NOT EXISTS user_targets_v3 (
        day TEXT NOT NULL, client TEXT NOT NULL, user TEXT NOT NULL, target TEXT NOT NULL, {_COUNT_DEFINITIONS},
        PRIMARY KEY (day, client, user, target)
    ) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS user_batches_v3 (
        process TEXT PRIMARY KEY, number INTEGER NOT NULL, version INTEGER NOT NULL
    ) WITHOUT ROWID""",
]
_FIX = "move it away, or point `store` at another file"
_FIX_RIGHTS = "it and its folder must be writable by this user"


class SqliteFile:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None

    @contextlib.contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """Lends the connection to one thread at a time, and then commits any transaction that was begun."""
        with self._lock:
            if self._db is None or self._inode != self._inode_at_path():
                self._disconnect()
                self._db = self._open()
            try:
                with self._db:
                    yield self._db
            except (sqlite3.Error, msgspec.DecodeError) as error:
                raise StoreError(f"{self._path}: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def _inode_at_path(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except OSError:
            return None

    def _open(self) -> sqlite3.Connection:
        try:
            self._inode = self._create()
            db = sqlite3.connect(self._path, timeout=BUSY_MS / 1000, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StoreError(f"the store {self._path} cannot be opened: {reason}; {_FIX_RIGHTS}") from None
        try:
            _prepare(db)
        except (StoreError, sqlite3.Error) as error:
            db.close()
            read_only = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN"))
            fix = _FIX_RIGHTS if read_only else _FIX
            raise StoreError(f"the store {self._path} cannot be used: {error}; {fix}") from None
        return db

    def _create(self) -> int:
        """Creates the file if it is missing, and returns its inode.

        We create the file ourselves, because tickets hold prompts and SQLite would let other users read it.
        """
        if not self._path.exists():
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                # All workers notice a deleted file at the same moment, and only one of them may create the new file.
                fcntl.flock(folder, fcntl.LOCK_EX)
                if not self._path.exists():
                    # The deleted file's log must not be applied to the new one.
                    for suffix in ("-wal", "-shm"):
                        Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                    self._path.touch(0o600)
            finally:
                os.close(folder)
        return self._path.stat().st_ino


def delete(db: sqlite3.Connection, table: str, condition: str, value: str | float) -> bool:
    """Deletes rows, and returns whether it deleted any. It looks first, so as not to take the write lock in vain."""
    rows = f"FROM {table} WHERE {condition}"
    found = db.execute(f"SELECT 1 {rows} LIMIT 1", (value,)).fetchall()
    return bool(found and db.execute(f"DELETE {rows}", (value,)).rowcount)


def _prepare(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA secure_delete = ON")  # This zeroes freed pages, which may have held prompts.
    (size,) = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
    if size <= MAX_CHECKED_BYTES and db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
        raise StoreError("it is corrupt")
    with db:
        db.execute("BEGIN IMMEDIATE")  # Workers start together, and only one may create the tables.
        _check_application(db)
        for statement in _TABLES:
            db.execute(statement)
        # These two values are written even if they are unchanged, to prove that the file can be written.
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {USER_VERSION}")
    _enter_wal_mode(db)
    db.execute("PRAGMA synchronous = NORMAL")  # A commit then outlives the process without waiting for the disk.


def _check_application(db: sqlite3.Connection) -> None:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise StoreError("it is another program's database")
    if version > USER_VERSION:
        raise StoreError(f"a newer rawproxy wrote it (format {version}, and this one reads {USER_VERSION})")


def _enter_wal_mode(db: sqlite3.Connection) -> None:
    """Switches to write-ahead logging. We retry, because SQLite does not wait for the lock that the switch needs."""
    deadline = time.monotonic() + BUSY_MS / 1000
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
