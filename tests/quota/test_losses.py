"""A store that is lost, and workers that are lost with it, open no spent quota."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from rawproxy.quota.report import read_report
from rawproxy.quota.spent import Spent
from rawproxy.quota.store import open_store
from tests.quota.parts import VERSION_1, ask, config, run_sql, stored
from tests.support.process import ROOT, serve
from tests.support.vendor import wait_until

PRICED = "{chat: {price: {input: 1000, output: 2000}}}"
TWO_WORKERS = "workers: 2\n        admin: 127.0.0.1:0"


@pytest.fixture
def run_workers(cleanup, tmp_path, vendor):
    return lambda store: cleanup.enter_context(
        serve(tmp_path, config(vendor, "{tokens_per_day: 30}", store, TWO_WORKERS))
    )


def spend(proxy):
    assert ask(proxy)[0] == 200
    proxy.record()
    wait_for_snapshots(proxy)


def wait_for_snapshots(proxy):
    """Each worker measures its lag ten times a second, and hands its counts over with every fifth."""
    beats = proxy.metric("rawproxy_loop_lag_seconds_count")
    wait_until(lambda: proxy.metric("rawproxy_loop_lag_seconds_count") > beats + 24)


def replace_workers(proxy):
    old = proxy.workers()
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(set(proxy.workers()) - set(old)) == 2, "new workers")


def assert_written_back(proxy, location):
    proxy.said("written back")
    wait_until(lambda: proxy.metric("rawproxy_store_restores_total") and proxy.status()["store_up"])
    day = proxy.status()["clients"]["web"]["day"]
    wait_until(lambda: stored(location, day) == {("web", "mock/chat"): Spent(1, 10, 20, 1)})
    assert [ask(proxy)[0] for _ in range(4)] == [429] * 4


@pytest.mark.parametrize("pattern", ["usage.db", "usage.db*"])
def test_a_deleted_file_is_written_back(run_workers, tmp_path, pattern):
    proxy = run_workers("usage.db")
    spend(proxy)
    for path in list(tmp_path.glob(pattern)):
        path.unlink()
    assert_written_back(proxy, tmp_path / "usage.db")
    assert (tmp_path / "usage.db").stat().st_mode & 0o777 == 0o600


def test_workers_are_replaced_while_the_file_is_corrupt(run_workers, tmp_path):
    proxy = run_workers("usage.db")
    spend(proxy)
    (tmp_path / "notes").write_text("not a database\n" * 999)
    (tmp_path / "usage.db-wal").unlink()
    (tmp_path / "notes").replace(tmp_path / "usage.db")
    replace_workers(proxy)
    proxy.said("the store is down")
    assert (ask(proxy)[0], proxy.metric("rawproxy_store_up")) == (429, 0)
    (tmp_path / "usage.db").unlink()
    assert_written_back(proxy, tmp_path / "usage.db")


def test_workers_are_replaced_while_redis_is_down(run_workers, redis_server):
    proxy = run_workers(redis_server.url)
    redis_server.close()
    spend(proxy)
    replace_workers(proxy)
    assert ask(proxy)[0] == 429
    redis_server.start()
    assert_written_back(proxy, redis_server.url)


def test_an_emptied_redis_gets_the_month_back(start, redis_server, clock):
    def start_replica():
        return start("{cost_per_month: 0.1}", redis_server.url, models=PRICED)

    for _ in range(2):
        ended = start_replica()
        ask(ended)
        ended.close()
        clock.now += 10 * 86400
    running = start_replica()
    redis_server.client().flushall()
    wait_until(lambda: running.ledger.tally.restores)
    running.close()
    assert "cost_per_month" in ask(start_replica())[2]["content"]
    assert stored(redis_server.url, "2030-01-11") == {("web", "mock/chat"): Spent(1, 10, 20, cost=5 * 10**10)}
    assert all(0 < redis_server.client().ttl(key) <= 401 * 86400 for key in redis_server.client().scan_iter())


# It migrates a copy of the file again and again, in a child that is killed one SQL statement later each time.
KILL_AT_EVERY_STEP = """
import itertools, os, shutil, signal, sqlite3, sys
from rawproxy.quota.store import open_store
from rawproxy.quota.store.base import Presence
from rawproxy.quota.sync import Sync

def before(statement):
    if not statement.startswith("SELECT") and next(steps) == 0:
        os.kill(os.getpid(), signal.SIGKILL)

def connect(*args, connect=sqlite3.connect, **options):
    db = connect(*args, **options)
    db.set_trace_callback(before)
    return db

sqlite3.connect = connect
for step in itertools.count():
    path, steps = shutil.copy(sys.argv[1], f"{sys.argv[1]}.{step}.copy"), itertools.count(-step)
    if not os.fork():
        sync = Sync(open_store(path).counts, "v2-new")
        for _ in range(2):
            sync.run({}, Presence(1893499200, {}))
        os._exit(0)
    if (status := os.wait()[1]) != signal.SIGKILL:
        sys.exit(status != 0)
"""


def test_kill_9_at_any_point_of_the_migration_loses_nothing(tmp_path):
    run_sql(tmp_path / "old.db", VERSION_1)
    subprocess.run([sys.executable, "-c", KILL_AT_EVERY_STEP, tmp_path / "old.db"], cwd=ROOT, check=True)
    copies = list(tmp_path.glob("*.copy"))
    assert len(copies) > 30
    days = ["2029-01-01", "2029-12-31", "2030-01-01"]
    for path in copies:
        with closing(open_store(str(path))) as store:
            found = read_report(store.counts, days, ["day"], days[-1])
        assert list(found.values()) == [Spent(9, 9, 9, 9), Spent(9, 9, 9, 9), Spent(3, 20, 50, 3)], path.name
