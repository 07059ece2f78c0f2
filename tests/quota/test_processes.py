"""Stores under real processes: replicas, workers, and kill -9."""

import contextlib
import json
import os
import signal
import sqlite3

import pytest

from tests.quota.parts import ANSWER, ENDLESS, WEB, ask, config, post_ticket, ticket_url
from tests.support.harness import events, text_of
from tests.support.process import serve
from tests.support.redis_server import PASSWORD
from tests.support.vendor import DONE, Gate, finish, stream, text, usage, wait_until


@pytest.fixture
def run(cleanup, tmp_path_factory, vendor):
    return lambda *args, **options: cleanup.enter_context(
        serve(tmp_path_factory.mktemp("process"), config(vendor, *args, **options))
    )


def test_replicas_share_a_quota_through_an_outage(run, vendor, redis_server):
    def tokens(replica):
        return replica.status()["clients"]["web"]["tokens_today"]

    gate = Gate()
    vendor.plays(ANSWER, stream(text("Hel"), gate, text("lo"), finish(), usage(10, 20), DONE), ANSWER)
    one, two = replicas = [run("{tokens_per_day: 150}", redis_server.url, "admin: 127.0.0.1:0") for _ in range(2)]
    assert text_of(events(two.request("GET", ticket_url(one)))) == "Hello"
    wait_until(lambda: tokens(one) == 30)
    running = one.stream(headers=WEB)
    redis_server.close()
    for replica in replicas:
        replica.said("the store is down")
    gate.set()
    assert text_of(events(running)) == "Hello"
    assert [ask(replica)[0] for replica in (one, two, two)] == [200] * 3
    redis_server.start()
    wait_until(lambda: tokens(one) == tokens(two) == 150)
    assert [ask(replica)[0] for replica in replicas] == [429, 429]
    assert PASSWORD not in repr([one.out, one.err, one.admin("/status"), one.admin("/metrics")])


def test_counts_and_tickets_outlive_kill_9_and_slots_do_not(run, vendor, tmp_path):
    def stored(query):
        with contextlib.closing(sqlite3.connect(tmp_path / "usage.db")) as db:
            return db.execute(query).fetchall()

    vendor.plays(ANSWER, ENDLESS, ANSWER)
    options = "{tokens_per_day: 90, streams: 1}", tmp_path / "usage.db"
    killed = run(*options)
    ask(killed)
    url = ticket_url(killed)
    with killed.stream(headers=WEB):
        wait_until(
            lambda: (
                stored("SELECT sum(requests) FROM history_v2 WHERE view = 'client' AND length(period) = 10") == [(3,)]
            )
        )
        killed.signal(signal.SIGKILL)
        killed.wait()
    restarted = run(*options)
    wait_until(lambda: ask(restarted)[0] == 200, "the dead process's slot to expire")
    assert text_of(events(restarted.request("GET", url))) == "Hello"
    assert "tokens_per_day" in ask(restarted)[2]["content"]


def test_a_ticket_from_one_worker_is_good_at_the_other(run):
    @contextlib.contextmanager
    def stopped(pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    proxy = run(more="workers: 2\n        admin: 127.0.0.1:0")
    wait_until(lambda: len(proxy.workers()) == 2)
    first, second = proxy.workers()

    def hand_over():
        with stopped(first):
            issued = post_ticket(proxy)
        if issued.status != 201:
            return None
        url = json.load(issued)["url"]
        with stopped(second):
            return text_of(events(proxy.request("GET", url))) == "Hello" and url

    # A worker that happens to be stopped while it holds the file's lock keeps the other out, so one try may fail.
    assert proxy.request("GET", wait_until(hand_over)).status == 204
