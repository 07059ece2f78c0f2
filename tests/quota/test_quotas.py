"""Quotas, in one gateway and between several on one store."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.quota.parts import ANSWER, APP, ENDLESS, WEB, ask, config
from tests.support.redis_server import PASSWORD
from tests.support.vendor import DONE, finish, stream, text, usage, wait_until

shared_stores = pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)


def test_the_minute_slides_and_retry_after_is_true(start, vendor, clock):
    proxy = start("{requests_per_minute: 2}")
    assert ask(proxy)[0] == 200
    clock.now += 20
    assert ask(proxy)[0] == 200
    status, retry_after, event = ask(proxy)
    assert (status, retry_after, event["code"]) == (429, "40", "CLIENT_LIMIT")
    assert "requests_per_minute" in event["content"]
    clock.now += 39
    assert ask(proxy)[:2] == (429, "1")
    clock.now += 1
    assert [ask(proxy)[:2] for _ in range(2)] == [(200, None), (429, "20")]
    assert len(vendor.requests) == 3
    assert ask(proxy, APP)[0] == 200


def test_a_rush_is_counted_exactly(start, vendor):
    proxy = start("{requests_per_minute: 7}")
    with ThreadPoolExecutor(20) as pool:
        statuses = list(pool.map(lambda _: ask(proxy)[0], range(40)))
    assert (statuses.count(200), statuses.count(429), len(vendor.requests)) == (7, 33, 7)


def test_a_clock_that_is_set_back_locks_nobody_out(start, clock):
    proxy = start("{requests_per_minute: 1}")
    ask(proxy)
    clock.now -= 3600
    assert ask(proxy)[0] == 200


def test_tokens_run_out_until_midnight_and_the_longest_wait_is_told(start, clock):
    proxy = start("{tokens_per_day: 60, requests_per_minute: 2}")
    assert [ask(proxy)[:2] for _ in range(3)] == [(200, None), (200, None), (429, "43200")]
    clock.now += 43200
    assert ask(proxy)[0] == 200
    assert (proxy.spending("web")["day"], proxy.spending("web")["tokens_today"]) == ("2030-01-02", 30)


def test_leaving_early_frees_the_slot_and_is_not_free(start, vendor):
    vendor.plays(ENDLESS, ANSWER)
    proxy = start("{streams: 1}")
    running = proxy.stream(headers=WEB)
    assert ask(proxy)[:2] == (429, "1")
    running.close()
    record = proxy.record(2)
    assert proxy.spending("web")["tokens_today"] == record.input_tokens + record.output_tokens > 0
    assert ask(proxy)[0] == 200
    assert (proxy.spending("web")["streams"], proxy.spending("web")["requests_today"]) == (0, 2)


def test_refused_requests_cost_nothing(start):
    proxy = start("{requests_per_minute: 1, streams: 1}")
    assert ask(proxy, model="other")[0] == 403
    assert ask(proxy, messages="none")[0] == 400
    no_target_has_it = {"model": "chat", "messages": [{"role": "user", "content": "x"}]}
    assert proxy.request("POST", "/v1/responses/compact", no_target_has_it, WEB).status >= 400
    assert proxy.request("GET", "/v1/models", headers=WEB).status == 200
    assert ask(proxy)[0] == 200
    assert proxy.spending("web")["requests_today"] == 1


def test_spending_without_a_quota_carries_over_a_reload(start, vendor):
    proxy = start()
    ask(proxy)
    proxy.reload(config(vendor, "{tokens_per_day: 30}"))
    assert ask(proxy)[0] == 429


@shared_stores
def test_two_gateways_share_each_quota(start, store, vendor, clock):
    vendor.plays(ENDLESS, ANSWER)
    one, two = (start("{streams: 1, requests_per_minute: 2}", store) for _ in range(2))
    running = one.stream(headers=WEB)
    wait_until(lambda: two.spending("web")["streams"] == 1)
    assert "quota.streams" in ask(two)[2]["content"]
    running.close()
    wait_until(lambda: two.spending("web")["streams"] == 0)
    assert [ask(two)[:2] for _ in range(2)] == [(200, None), (429, "60")]
    wait_until(lambda: one.spending("web") == two.spending("web"))
    assert one.spending("web")["tokens_today"] > 30


@shared_stores
def test_a_restart_opens_no_gap(start, store):
    first = start("{requests_per_minute: 1}", store)
    ask(first)
    first.close()
    assert ask(start("{requests_per_minute: 1}", store))[:2] == (429, "60")


@shared_stores
@pytest.mark.parametrize("step_s", [10, -3600])
def test_a_silent_processes_slots_expire(start, store, vendor, clock, step_s):
    vendor.plays(ENDLESS, ANSWER)
    one, two = (start("{streams: 1}", store) for _ in range(2))
    with one.stream(headers=WEB):
        wait_until(lambda: two.spending("web")["streams"] == 1)
        one.call(lambda: one.timers.clear_alarm(one.ledger.tally))
        clock.now += step_s
        wait_until(lambda: ask(two)[0] == 200)


@pytest.mark.parametrize("counts", [(-5, 100), (10**15, 100), (7, -1)])
def test_a_senseless_count_is_estimated_and_marked(start, vendor, counts):
    vendor.plays(stream(text("word" * 100), finish(), usage(*counts), DONE))
    proxy = start()
    ask(proxy)
    record = proxy.record()
    assert (record.input_tokens > 0, record.output_tokens, record.usage_estimated) == (True, 100, True)


@shared_stores
def test_absurd_usage_does_not_break_the_store(start, store, vendor):
    vendor.plays(stream(text("Hi"), finish(), usage(2**63 - 1, 2**63 - 1), DONE))
    one, two = start(store=store), start(store=store)
    for _ in range(2):
        ask(one)
    wait_until(lambda: two.spending("web")["requests_today"] == 2 and two.spending("web") == one.spending("web"))


def test_an_empty_redis_gets_back_the_counts_of_an_ended_replica(start, redis_server):
    ended = start(store=redis_server.url)
    ask(ended)
    ended.close()
    start(store=redis_server.url)
    redis_server.client().flushall()
    newcomer = start(store=redis_server.url)
    wait_until(lambda: newcomer.spending("web")["tokens_today"] == 30)


def test_a_redis_that_hangs_stops_no_traffic(start, redis_server):
    one, two = (start("{requests_per_minute: 2}", redis_server.url) for _ in range(2))
    redis_server.process.send_signal(signal.SIGSTOP)
    assert [ask(one)[0] for _ in range(3)] == [200, 200, 429]
    wait_until(lambda: not one.ledger.store_up)
    redis_server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: one.ledger.store_up and two.spending("web")["tokens_today"] == 60)


def test_a_wrong_password_is_an_outage_and_is_not_logged(start, redis_server, caplog):
    proxy = start(store=redis_server.url.replace(PASSWORD, PASSWORD + "x"))
    assert (ask(proxy)[0], proxy.ledger.store_up) == (200, False)
    assert "AuthenticationError" in caplog.text
    assert PASSWORD not in caplog.text
