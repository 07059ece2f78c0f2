"""What a release stored opens whole, and the last release can share a store with this one."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rawproxy.quota.spent import day_of
from tests.quota.parts import stored
from tests.support.harness import HELLO, events, text_of
from tests.support.process import ROOT
from tests.support.redis_server import RedisServer
from tests.support.release import TODAY
from tests.support.vendor import DONE, finish, stream, text, usage, wait_until

WEB = {"Authorization": "Bearer web-token"}


@pytest.fixture(params=["sqlite", "redis"])
def store(request, cleanup, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "usage.db"
    return cleanup.enter_context(contextlib.closing(RedisServer(tmp_path))).url


@pytest.fixture
def start(cleanup, tmp_path_factory, vendor, store):
    """Each request costs 30 tokens, so the day's quota is four of them."""
    vendor.plays(stream(text("Hello"), finish(), usage(10, 20), DONE))
    config = f"""
        admin: 127.0.0.1:0
        store: "{store}"
        providers: {{mock: {{base_url: "{vendor.url}/v1"}}}}
        routes: [{{model: chat, to: mock/m}}]
        clients: {{web: {{token: web-token, quota: {{tokens_per_day: 120}}}}}}
    """
    return lambda version: cleanup.enter_context(version.serve(tmp_path_factory.mktemp("proxy"), config))


def ask(proxy):
    response = proxy.stream(headers=WEB)
    response.read()
    return response.status


def sees(proxy, requests):
    def counts():
        web = proxy.status()["clients"].get("web", {})
        return [web.get(f"{name}_today") for name in ("requests", "input_tokens", "output_tokens")]

    wait_until(lambda: counts() == [requests, requests * 10, requests * 20], f"{requests} requests in /status")


def test_counts_and_tickets_outlive_an_upgrade(release, start, store):
    old = start(release)
    assert [ask(old) for _ in range(3)] == [200] * 3
    ticket = json.load(old.request("POST", "/v1/tickets", {"model": "chat", "messages": HELLO}, WEB))
    assert old.stop() == 0
    new = start(TODAY)
    assert text_of(events(new.request("GET", ticket["url"]))) == "Hello"
    sees(new, 4)
    assert ask(new) == 429

    def by_user():
        return {names: spent.tokens for names, spent in stored(store, day_of(time.time()), ["client", "user"]).items()}

    wait_until(lambda: by_user() == {("web", ""): 120}, "all of it to be reported with no user")


def test_a_rolling_upgrade_and_a_rollback_count_everything_once(releases, start):
    release = releases["0.2"]
    old = start(release)
    assert ask(old) == 200
    new = start(TODAY)
    assert [ask(new), ask(old)] == [200, 200]
    sees(old, 3)
    sees(new, 3)
    assert [old.stop(), new.stop()] == [0, 0]
    rolled_back = start(release)
    assert [ask(rolled_back), ask(rolled_back)] == [200, 429]
    assert rolled_back.stop() == 0
    upgraded_again = start(TODAY)
    assert ask(upgraded_again) == 429
    sees(upgraded_again, 4)


def test_usage_shows_what_both_versions_counted(releases, start, store, tmp_path):
    def usage():
        (tmp_path / "config.yaml").write_text(f'store: "{store}"')
        rows = json.loads(TODAY.run("usage", "--json", "--by", "client,target", cwd=tmp_path).stdout)
        return [list(row.values()) for row in rows]

    old = start(releases["0.1"])
    assert [ask(old), ask(old), old.stop()] == [200, 200, 0]
    assert usage() == [["web", None, 2, 20, 40, None, 2]]
    assert ask(start(TODAY)) == 200
    wait_until(lambda: usage() == [["web", None, 2, 20, 40, None, 2], ["web", "mock/m", 1, 10, 20, None, 1]])


MIGRATE_ONE_ACCOUNT_AND_DIE = """
import os, signal, sys, time
from rawproxy.quota.migration import Migration
from rawproxy.quota.spent import day_of
from rawproxy.quota.store import open_store

counts = open_store(sys.argv[1]).counts
write = counts.write
counts.write = lambda change: (write(change), os.kill(os.getpid(), signal.SIGKILL))
Migration(counts).run(day_of(time.time()))
"""


@pytest.mark.parametrize("writers", ["0.1 0.1 0.1", "0.2", "0.1 0.2 0.1 0.1"])
def test_after_a_migration_is_killed_two_instances_start_at_once_and_count_all_once(releases, start, store, writers):
    """Each writer serves one request. Release 0.2 takes over what came before it, and leaves nothing of its own."""
    for name in writers.split():
        proxy = start(releases[name])
        assert [ask(proxy), proxy.stop()] == [200, 0]
    killed = subprocess.run([sys.executable, "-c", MIGRATE_ONE_ACCOUNT_AND_DIE, store], cwd=ROOT)
    assert killed.returncode == (0 if writers == "0.2" else -signal.SIGKILL)
    with ThreadPoolExecutor(2) as pool:
        for proxy in pool.map(start, [TODAY, TODAY]):
            sees(proxy, len(writers.split()))
