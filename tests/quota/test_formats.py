"""What has been stored must open in every later release, and what cannot be used must say why."""

import contextlib
import re
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rawproxy.quota.spent import Spent, day_of
from rawproxy.quota.store import StoreError, open_store
from tests.quota.parts import ACTIVITY, BODY, DIGEST, NOON, VERSION_1, ask, run_sql, stored
from tests.support.harness import events, text_of
from tests.support.process import ROOT
from tests.support.vendor import wait_until


def assert_version_1_was_read(proxy):
    assert (
        proxy.spending("web").items()
        >= {
            "day": "2030-01-01",
            "requests_today": 3,
            "tokens_today": 70,
            "input_tokens_today": 20,
            "output_tokens_today": 50,
            "requests_last_minute": 3,
            "streams": 2,
        }.items()
    )
    assert text_of(events(proxy.request("GET", "/v1/stream/the-id"))) == "Hello"


def test_a_version_1_file_opens(start, tmp_path):
    run_sql(tmp_path / "old.db", VERSION_1)
    assert_version_1_was_read(start(store=tmp_path / "old.db"))


def test_old_days_are_pruned_and_never_migrated_again(start, tmp_path, clock):
    path = tmp_path / "old.db"
    run_sql(path, VERSION_1)
    clock.now += 40 * 86400
    for _ in range(6):
        proxy = start(store=path)
        ask(proxy)
        proxy.close()
        clock.now += 86400
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT min(day) FROM spending").fetchone() == ("2029-12-31",)
    assert stored(path, "2029-01-01", by=["day"]) == {}
    assert stored(path, "2029-12-31") == {("web", ""): Spent(9, 9, 9, 9)}


@pytest.mark.parametrize("store", ["memory", "sqlite", "redis"], indirect=True)
def test_a_clock_that_jumps_far_ahead_loses_nothing(start, store, clock):
    proxy = start("{tokens_per_day: 30}", store)
    for count, days in enumerate([1, 1, 1, 1, 1, 500], 1):
        clock.now += days * 86400
        ask(proxy)
        assert proxy.record(count).status == 200
    if store != "off":
        wait_until(lambda: stored(store, day_of(clock.now)))
    start(store=store).close()  # A process that starts under the wrong clock must be as careful.
    proxy.skip(1)
    clock.now -= 500 * 86400
    assert ask(proxy)[0] == 429
    if store != "off":
        assert [bool(stored(store, f"2030-01-0{day}")) for day in range(2, 7)] == [True] * 5


def test_version_1_keys_in_redis_are_read(start, redis_server):
    redis = redis_server.client()
    spent = '{"revision":7,"clients":{"web":{"requests":3,"input_tokens":20,"output_tokens":50}}}'
    redis.hset("rawproxy:v1:spending:2030-01-01", "a", spent)
    redis.hset("rawproxy:v1:revisions:2030-01-01", "a", 7)
    redis.hset("rawproxy:v1:presence", "a", f'{{"at":1893499199.5,"clients":{ACTIVITY}}}')
    ticket = {"client": "web", "expires_at": NOON + 30, "headers": "{}", "body": BODY}
    redis.hset(f"rawproxy:v1:ticket:{DIGEST}", mapping=ticket)
    assert_version_1_was_read(start(store=redis_server.url))


def damage(path):
    run_sql(path, VERSION_1)
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff"))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: path.write_text("some notes\n" * 99), "not a database"),
        (lambda path: run_sql(path, "CREATE TABLE orders (id)"), "another program's"),
        (lambda path: run_sql(path, VERSION_1 + "PRAGMA user_version = 99"), "newer rawproxy"),
        (damage, "corrupt|malformed"),
    ],
)
def test_an_unusable_file_is_named_and_left_alone(tmp_path, make, complaint):
    path = tmp_path / "usage.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=f"usage.db.*({complaint})"):
        open_store(str(path))
    assert path.read_bytes() == before


def test_a_path_that_cannot_be_a_file_is_an_error(tmp_path):
    for path in [tmp_path, tmp_path / "absent" / "usage.db"]:
        with pytest.raises(StoreError, match=path.name):
            open_store(str(path))


OPEN_UNPRIVILEGED = """
import os, sys
from rawproxy.quota.store import StoreError
from rawproxy.quota.store.sqlite import SqliteStore
if os.geteuid() == 0:  # for whom no file is read-only
    os.setuid(65534)
try:
    SqliteStore(sys.argv[1])
except StoreError as error:
    sys.exit(f"refused: {error}")
"""


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "opens"), [(0o777, 0o666, True), (0o777, 0o444, False), (0o555, 0o666, False)]
)
def test_a_read_only_file_or_folder_is_an_error(cleanup, folder_mode, file_mode, opens):
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))  # tmp_path is closed to other users
    path = folder / "usage.db"
    open_store(str(path)).close()
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(file_mode)
    folder.chmod(folder_mode)
    child = subprocess.run([sys.executable, "-c", OPEN_UNPRIVILEGED, path], cwd=ROOT, capture_output=True, text=True)
    assert re.fullmatch("" if opens else r"refused: .*usage\.db.* must be writable.*\n", child.stderr)


def test_a_bad_redis_url_is_an_error_without_its_password():
    with pytest.raises(StoreError, match="not valid") as caught:
        open_store("redis://:hunter2@127.0.0.1:1/0?no_such_option=1")
    assert "hunter2" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "rawproxy.quota.store.redis", raising=False)
    with pytest.raises(StoreError, match="`redis` extra"):
        open_store("redis://127.0.0.1:1")
