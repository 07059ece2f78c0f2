"""Tickets, on each kind of store."""

import functools
import gc
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rawproxy.gateway.exchange import Exchange
from rawproxy.quota.store.base import Room, Ticket
from tests.quota.parts import ANSWER, APP, ENDLESS, WEB, ask, config, post_ticket, ticket_url
from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import error, wait_until

ORIGIN = {"Origin": "https://app.example.com"}
every_store = pytest.mark.parametrize("store", ["memory", "sqlite", "redis"], indirect=True)


def codes(response):
    return response.status, [event["code"] for event in events(response)]


@every_store
def test_a_ticket_is_good_once_and_counted_once(start, store, vendor):
    proxy = start("{requests_per_minute: 1}", store)
    url = ticket_url(proxy, WEB | {"traceparent": "00-1-2-01"})
    assert (proxy.request("HEAD", url).status, proxy.request("GET", "/" + url).status) == (405, 404)
    assert not vendor.requests
    assert text_of(events(proxy.request("GET", url))) == "Hello"
    assert proxy.request("GET", url).status == 204
    assert [request.headers["traceparent"] for request in vendor.requests] == ["00-1-2-01"]
    assert (proxy.spending("web")["requests_today"], proxy.spending("web")["tokens_today"]) == (1, 30)
    assert (proxy.record(4).path, proxy.record(4).client) == ("/v1/stream/{id}", "web")
    assert url.rpartition("/")[2] not in repr(proxy.records)
    assert proxy.memory_used == 0


@every_store
def test_a_ticket_lasts_a_minute(start, store, clock):
    proxy = start(store=store)
    first, second = ticket_url(proxy), ticket_url(proxy)
    clock.now += 59
    assert proxy.request("GET", first).status == 200
    clock.now += 1
    assert proxy.request("GET", second).status == 204


@every_store
def test_a_clock_that_is_set_back_keeps_no_ticket_alive(start, store, clock):
    proxy = start(store=store)
    proxy.tickets.for_client = Room(2, 9999)
    first, _ = ticket_url(proxy), ticket_url(proxy)
    clock.now -= 3600
    assert proxy.request("GET", first).status == 204
    ticket_url(proxy)
    wait_until(lambda: post_ticket(proxy).status == 201, "the other's room to be freed")


def test_tickets_in_hand_do_not_outlast_the_days_tokens(start, vendor):
    proxy = start("{tokens_per_day: 30}")
    first, second = ticket_url(proxy), ticket_url(proxy)
    assert text_of(events(proxy.request("GET", first))) == "Hello"
    assert (codes(proxy.request("GET", second)), len(vendor.requests)) == ((200, ["CLIENT_LIMIT"]), 1)


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_of_many_who_ask_two_gateways_one_gets_it(start, store, vendor):
    proxies = [start(store=store), start(store=store)]
    url = ticket_url(proxies[0])
    with ThreadPoolExecutor(10) as pool:
        statuses = sorted(pool.map(lambda proxy: proxy.request("GET", url).status, proxies * 5))
    assert (statuses, len(vendor.requests)) == ([200] + [204] * 9, 1)


def test_the_post_is_checked_and_every_answer_has_cors_headers(start):
    proxy = start("{requests_per_minute: 1}", more="cors: [https://app.example.com]")
    responses = [
        post_ticket(proxy, ORIGIN),
        post_ticket(proxy, WEB | ORIGIN, model="other"),
        post_ticket(proxy, WEB | ORIGIN, n=2),
        post_ticket(proxy, WEB | ORIGIN),
        post_ticket(proxy, WEB | ORIGIN),
        proxy.request("GET", "/v1/stream/unknown", headers=ORIGIN),
    ]
    assert [response.status for response in responses] == [401, 403, 400, 201, 429, 204]
    assert {response.getheader("Access-Control-Allow-Origin") for response in responses} == {ORIGIN["Origin"]}


def test_failures_at_the_get_are_events(start, vendor):
    vendor.plays(error(500), ENDLESS, ANSWER)
    proxy = start("{streams: 1}")
    failing, running, excess = (ticket_url(proxy) for _ in range(3))
    assert codes(proxy.request("GET", failing)) == (200, ["UPSTREAM_ERROR"])
    with proxy.request("GET", running):
        assert codes(proxy.request("GET", excess)) == (200, ["CLIENT_LIMIT"])
    assert len(vendor.requests) == 2


@every_store
@pytest.mark.parametrize("rooms", [(Room(2, 9999), Room(3, 9999)), (Room(99, 200), Room(99, 300))], ids=["n", "bytes"])
def test_one_client_cannot_take_all_the_room(start, store, clock, rooms):
    proxy = start(store=store)
    proxy.tickets.for_client, proxy.tickets.for_all = rooms
    url, _ = ticket_url(proxy), ticket_url(proxy)
    assert codes(post_ticket(proxy)) == (429, ["CLIENT_LIMIT"])
    ticket_url(proxy, APP)
    assert codes(post_ticket(proxy, APP)) == (503, ["OVERLOADED"])
    assert proxy.spending("web")["requests_today"] == 2
    proxy.request("GET", url).read()
    ticket_url(proxy)
    clock.now += 60
    assert [post_ticket(proxy).status for _ in range(3)] == [201, 201, 429]


@every_store
def test_a_removed_client_loses_its_tickets(start, store, vendor):
    proxy = start(store=store)
    lost, lost_for_good, kept = ticket_url(proxy), ticket_url(proxy), ticket_url(proxy, APP)
    proxy.reload(config(vendor, clients="{app: {token: app-token}}"))
    assert proxy.request("GET", lost).status == 204
    proxy.reload(config(vendor))
    assert [proxy.request("GET", url).status for url in (lost_for_good, kept)] == [204, 200]


def test_a_ticket_issued_to_nobody_is_void_once_there_are_clients(start, vendor):
    proxy = start(clients="{}")
    used, void = ticket_url(proxy, {}), ticket_url(proxy, {})
    assert proxy.request("GET", used).status == 200
    proxy.reload(config(vendor))
    assert proxy.request("GET", void).status == 204


@pytest.mark.parametrize("used", [True, False])
def test_the_prompt_leaves_every_sqlite_file(start, tmp_path, clock, used):
    def stored():
        # Through another process: closing a file here would drop this one's SQLite locks.
        return subprocess.run(["cat", *tmp_path.glob("usage.db*")], capture_output=True, check=True).stdout

    proxy = start(store=tmp_path / "usage.db")
    urls = [ticket_url(proxy, messages=[{"role": "user", "content": "PRIVATE " * n}]) for n in (1, 9, 50_000)]
    assert b"PRIVATE" in stored()
    assert not any(url.rpartition("/")[2].encode() in stored() for url in urls)
    for url in urls if used else []:
        proxy.request("GET", url).read()
    clock.now += 0 if used else 60
    wait_until(lambda: b"PRIVATE" not in stored())


def test_redis_keeps_no_id_and_nothing_for_ever(start, redis_server):
    proxy, redis = start(store=redis_server.url), redis_server.client()
    url = ticket_url(proxy)
    (key,) = redis.keys("rawproxy:v1:ticket:*")
    assert url.rpartition("/")[2].encode() not in key
    assert 0 < redis.ttl(key) <= 60
    wait_until(lambda: redis.keys("rawproxy:v2:*"))
    assert all(redis.ttl(key) > 0 for key in redis.keys("*"))
    proxy.request("GET", url).read()
    assert not redis.exists(key)


def test_a_store_that_is_down_is_said_to_be(start, redis_server):
    proxy = start(store=redis_server.url)
    url = ticket_url(proxy)
    redis_server.close()
    assert codes(post_ticket(proxy)) == (503, ["OVERLOADED"])
    assert codes(proxy.request("GET", url)) == (200, ["OVERLOADED"])
    assert (ask(proxy)[0], proxy.spending("web")["requests_today"]) == (200, 2)


def test_no_prompts_pile_up_behind_a_call_that_hangs(start, tmp_path, cleanup):
    proxy = start(store=tmp_path / "usage.db")
    disk = threading.Event()
    cleanup.callback(disk.set)
    proxy.tickets._thread.start(disk.wait)
    connection = proxy.send("POST", "/v1/tickets", {"model": "chat", "messages": HELLO}, WEB)
    wait_until(_prompt_holders)
    connection.close()
    proxy.record()
    wait_until(lambda: not _prompt_holders())


def _prompt_holders():
    """Calls that would store a ticket."""
    calls = (it for it in gc.get_objects() if type(it) is functools.partial)
    return [call for call in calls if any(type(argument) is Ticket for argument in call.args)]


def test_exchanges_are_freed_without_the_collector(start, tmp_path, cleanup):
    proxy = start("{requests_per_minute: 2}", tmp_path / "usage.db")
    gc.collect()
    gc.disable()
    cleanup.callback(gc.enable)
    proxy.request("GET", ticket_url(proxy)).read()
    assert [ask(proxy)[0] for _ in range(2)] == [200, 429]

    def alive():
        return [it for it in gc.get_objects() if issubclass(type(it), Exchange) and it.gateway is proxy.gateway]

    wait_until(lambda: not alive())
