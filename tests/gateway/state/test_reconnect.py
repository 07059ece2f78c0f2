"""A ticket's answer on a route with `reconnect`, read with a plain HTTP client."""

import gc
import json
import math
import os
import signal

import pytest

from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.state.kept_answer import KeptAnswer
from rawproxy.http import batching
from tests.gateway.state.parts import APP, WEB, Reading, Writer, ask_for_transcript, config, ticket, transcript
from tests.support.process import serve
from tests.support.raw import dial  # noqa: F401
from tests.support.vendor import DONE, error, finish, frame, hang, stream, text, wait_until


@pytest.fixture
def proxy(start_proxy, vendor):
    return start_proxy(config(vendor))


@pytest.fixture(params=["one process", "two instances"])
def pair(request, start_proxy, vendor):
    """The gateway that redeems a ticket, and the one that its browser comes back to."""
    route = "reconnect: 30s, heartbeat: 1s"
    if request.param == "one process":
        return [start_proxy(config(vendor, route))] * 2
    store = f"store: {request.getfixturevalue('redis_server').url}"
    return [start_proxy(config(vendor, route, store)) for _ in range(2)]


def has_no_reader(proxy):
    wait_until(lambda: proxy.call(lambda: all(each.outlet.connection is None for each in proxy.exchanges)))


def calls(proxy):
    """The log's lines for vendors' calls."""
    return [record for record in proxy.records if record.attempts]


def test_a_reader_goes_on_where_it_left_off(pair, vendor, writer):
    owner, other = pair
    url = ticket(other, WEB | {"X-Request-Id": "conv-777"})
    writer.says("你好，", 'a "quote"\n')
    last_id = Reading(owner, url).until('"\n').drop()
    writer.says("🌍", " missed")
    second = Reading(other, url, last_id).until("missed")
    writer.says(" live")
    assert second.until("live").text == "🌍 missed live"

    third = Reading(other, f"{url}?after={second.drop()}")
    writer.says(" end")
    writer.ends()
    assert third.rest() == (" end", "done")
    assert third.response.getheader("X-Request-Id") == "conv-777"
    whole = '你好，a "quote"\n🌍 missed live end'
    assert Reading(other, url).rest() == (whole, "done")
    assert Reading(other, f"{url}?after=0", third.last_id).status == 204
    assert transcript(other, url) == third.last | {"content": whole}

    [call] = calls(owner)
    assert (call.request_id, call.code, call.output_tokens, owner.spending("web")["tokens_today"]) == (
        "conv-777",
        "OK",
        20,
        30,
    )
    assert [request.headers["x-request-id"] for request in vendor.requests] == ["conv-777"]
    assert url.rpartition("/")[2] not in repr(owner.records + other.records)


def test_reasoning_and_calls_are_kept_too(proxy, vendor):
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    vendor.plays(stream(frame({"reasoning_content": "Hm."}), text("So"), frame({"tool_calls": [call]}), finish(), DONE))
    url = ticket(proxy)
    first = list(iter(Reading(proxy, url).next, None))
    for position, event in enumerate(first[:-1]):
        assert list(iter(Reading(proxy, url, event.id).next, None)) == first[position + 1 :]
    kept = transcript(proxy, url)
    assert (kept["content"], kept["reasoning"], kept["tool_calls"]) == ("So", "Hm.", [first[2].data["tool_call"]])


def test_a_new_reader_replaces_the_old_one(pair, writer):
    owner, other = pair
    url = ticket(owner)
    writer.says("one")
    readers = [Reading(proxy, url).until("one") for proxy in (owner, other, other, owner)]
    assert [reader.rest() for reader in readers[:3]] == [("one", None)] * 3
    writer.ends()
    assert readers[3].rest() == ("one", "done")


def test_heartbeats_are_events(pair, writer):
    url = ticket(pair[0])
    for proxy in pair:
        reader = Reading(proxy, url)
        proxy.skip(1.01)
        assert reader.next()[:2] == (None, "ping")


def test_with_no_reader_the_call_is_closed_and_then_forgotten(proxy, vendor, writer):
    url = ticket(proxy)
    writer.says("Half")
    Reading(proxy, url).until("Half").drop()
    has_no_reader(proxy)
    proxy.skip(29)
    assert not calls(proxy)
    proxy.skip(1.1)
    assert vendor.requests[0].peer.closed.wait(10)
    proxy.skip(29)
    assert Reading(proxy, url).rest() == ("Half", "CANCELLED")
    assert [call.code for call in calls(proxy)] == ["CANCELLED"]
    proxy.skip(1.1)
    wait_until(lambda: not proxy.shelved_bytes)
    assert (Reading(proxy, url).status, transcript(proxy, url), proxy.memory_used) == (204, 404, 0)


def test_a_reader_at_another_instance_keeps_the_call_open_until_it_leaves(start_proxy, vendor, writer, redis_server):
    owner, other = (start_proxy(config(vendor, "reconnect: 300ms", f"store: {redis_server.url}")) for _ in range(2))
    url = ticket(owner)
    writer.says("Half")
    Reading(owner, url).until("Half")
    reader = Reading(other, url).until("Half")
    owner.skip(1)
    writer.says(" more")
    reader.until("more").drop()
    assert vendor.requests[0].peer.closed.wait(2)


def test_stop_closes_the_call_and_the_backend_gets_what_was_said(pair, vendor, writer):
    owner, other = pair
    url = ticket(owner)
    waiting = ask_for_transcript(other, url)
    writer.says("Half")
    reader = Reading(owner, url).until("Half")
    assert [other.request("DELETE", url).status for _ in range(2)] == [204, 204]
    assert vendor.requests[0].peer.closed.wait(10)
    assert reader.rest() == ("Half", "CANCELLED")
    assert json.load(waiting.getresponse()) == reader.last | {"content": "Half"}


def test_stop_before_the_first_get_calls_no_vendor(pair, vendor):
    url = ticket(pair[0])
    assert pair[0].request("DELETE", url).status == 204
    assert Reading(pair[1], url).rest() == ("", "CANCELLED")
    assert (transcript(pair[1], url)["code"], vendor.requests) == ("CANCELLED", [])


def test_a_transcript_is_only_its_clients_and_is_no_reader(proxy, writer):
    url = ticket(proxy)
    writer.says("Half")
    Reading(proxy, url).until("Half").drop()
    has_no_reader(proxy)
    assert (transcript(proxy, url, APP), transcript(proxy, url, {})) == (404, 401)
    waiting = ask_for_transcript(proxy, url)
    proxy.skip(31)
    assert json.load(waiting.getresponse())["code"] == "CANCELLED"


def test_a_ticket_without_reconnect_is_as_it_was(start_proxy, vendor):
    proxy = start_proxy(config(vendor, route=""))
    url = ticket(proxy)
    assert (proxy.request("DELETE", url).status, transcript(proxy, url)) == (405, 404)
    assert b"id:" not in proxy.request("GET", url).read()
    assert (proxy.request("GET", url).status, proxy.shelved_bytes) == (204, 0)


@pytest.mark.parametrize("route", ["", "reconnect: 30s"])
@pytest.mark.parametrize("is_late", [False, True])
def test_an_end_user_never_gets_the_vendors_words(start_proxy, vendor, route, is_late):
    words = "Rate limit reached for org-acme: balance $3.20"
    limits = {"x-ratelimit-limit-tokens": "90000"}
    late = stream(text("Half"), frame(None, error={"message": words, "code": "rate_limit_exceeded"}), headers=limits)
    vendor.plays(late if is_late else error(429, words, headers=limits))
    proxy = start_proxy(config(vendor, route))
    response = proxy.request("GET", ticket(proxy, WEB | {"X-Request-Id": "conv-777"}))
    body = response.read().decode()
    assert json.loads(body.rpartition("data: ")[2]) == {
        "type": "error",
        "content": "The service is busy. Please try again in a moment. Request id: conv-777",
        "code": "RATE_LIMIT",
        "request_id": "conv-777",
    }
    assert "acme" not in body
    assert response.getheader("x-ratelimit-limit-tokens") is None
    assert (proxy.record(2).request_id, "Rate limit" in proxy.record(2).reason) == ("conv-777", True)
    assert vendor.requests[0].headers["x-request-id"] == "conv-777"


@pytest.mark.parametrize("after", ["3", "1", "9999", "-1", "1e3", "٣"])
def test_an_id_that_we_never_gave_is_one_error(proxy, writer, after):
    url = ticket(proxy)
    writer.says("你好")
    first = Reading(proxy, url).until("好")
    bad = Reading(proxy, f"{url}?after={''.join(f'%{byte:02x}' for byte in after.encode())}")
    assert bad.rest() == ("", "BAD_REQUEST")
    assert Reading(proxy, url, bad.last_id).status == 204
    writer.ends()
    assert first.rest() == ("你好", "done")


def test_a_reload_keeps_answers_but_not_for_a_removed_client(proxy, vendor, writer):
    url = ticket(proxy)
    writer.says("Half")
    Reading(proxy, url).until("Half").drop()
    proxy.reload(config(vendor, route=""))
    Reading(proxy, url).until("Half").drop()
    proxy.reload(config(vendor, clients="{app: {token: app-token}}"))
    assert (Reading(proxy, url).rest(), len(vendor.requests)) == (("", "FORBIDDEN"), 1)


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_an_unused_ticket_of_a_removed_client_is_unknown(proxy, vendor, method):
    url = ticket(proxy)
    proxy.reload(config(vendor, clients="{app: {token: app-token}}"))
    assert (proxy.request(method, url).status, vendor.requests) == (204, [])


def test_the_end_of_a_drain_is_one_error(pair, writer):
    owner, other = pair
    url = ticket(owner)
    writer.says("Half")
    Reading(owner, url).until("Half")
    reader = Reading(other, url).until("Half")
    owner.shut_down()
    assert reader.rest() == ("Half", "SHUTTING_DOWN")
    if other is not owner:
        owner.close()
        assert Reading(other, url).rest() == ("", "TRUNCATED")


def test_a_drain_waits_for_a_browser_that_is_away(proxy, writer):
    url = ticket(proxy)
    writer.says("Half")
    last_id = Reading(proxy, url).until("Half").drop()
    has_no_reader(proxy)
    writer.ends()
    wait_until(lambda: calls(proxy))
    assert proxy.call(lambda: proxy.running) == 1
    assert Reading(proxy, url, last_id).rest() == ("", "done")
    assert proxy.call(lambda: proxy.running) == 0


def test_an_instance_that_only_passes_an_answer_on_ends_without_an_error(start_proxy, vendor, writer, redis_server):
    owner, other = (start_proxy(config(vendor, more=f"store: {redis_server.url}")) for _ in range(2))
    url = ticket(owner)
    writer.says("Half")
    Reading(owner, url).until("Half")
    reader = Reading(other, url).until("Half")
    other.shut_down()
    assert reader.rest() == ("Half", None)
    writer.ends()
    assert Reading(owner, url, reader.last_id).rest() == ("", "done")


def test_a_store_that_is_down_is_one_error_and_the_owner_goes_on(start_proxy, vendor, writer, redis_server):
    owner, other = (start_proxy(config(vendor, more=f"store: {redis_server.url}")) for _ in range(2))
    url = ticket(owner)
    writer.says("Half")
    Reading(owner, url).until("Half")
    reader = Reading(other, url).until("Half")
    redis_server.close()
    assert reader.rest() == ("Half", "OVERLOADED")
    assert Reading(other, url).rest() == ("", "OVERLOADED")
    writer.ends()
    assert (Reading(owner, url).rest(), len(vendor.requests)) == (("Half", "done"), 1)


def test_an_answer_is_found_again_once_redis_is_back_empty(start_proxy, vendor, writer, redis_server):
    owner, other = (start_proxy(config(vendor, more=f"store: {redis_server.url}")) for _ in range(2))
    url = ticket(owner)
    writer.says("Half")
    reader = Reading(owner, url).until("Half")
    wait_until(lambda: redis_server.client().keys("rawproxy:v2:accounts:*"))
    redis_server.close()
    redis_server.start()
    wait_until(lambda: other.request("DELETE", url) and vendor.requests[0].peer.closed.is_set())
    assert reader.rest() == ("Half", "CANCELLED")


def test_a_stream_that_never_drops_leaves_redis_alone(start_proxy, vendor, writer, redis_server):
    proxy = start_proxy(config(vendor, more=f"store: {redis_server.url}"))
    redis = redis_server.client()
    reader = Reading(proxy, ticket(proxy))
    writer.says(*["PRIVATE "] * 50)
    writer.ends()
    assert reader.rest() == ("PRIVATE " * 50, "done")
    assert "cmdstat_publish" not in redis.info("commandstats")
    assert not any(b"PRIVATE" in (redis.dump(key) or b"") for key in redis.keys("*"))
    proxy.skip(31)
    wait_until(lambda: not redis.keys("rawproxy:v3:owners:*") + redis.keys("rawproxy:v3:issued:*"))


def test_when_memory_is_full_only_a_reader_that_is_away_loses(start_proxy, vendor):
    proxy = start_proxy(config(vendor, more="limits: {body: 1MiB, bodies: 1MiB}"))
    piece = "x" * 10_000
    away, present = Writer(), Writer()
    vendor.plays(away.script, present.script)
    away_url, present_url = ticket(proxy), ticket(proxy)
    away.says("Half")
    last_id = Reading(proxy, away_url).until("Half").drop()
    has_no_reader(proxy)
    away.says(piece)
    wait_until(lambda: proxy.memory_used > len(piece))
    reader = Reading(proxy, present_url)
    for count in range(150):
        present.says(f"{piece}{count}.")
        reader.until(f"{count}.")
        assert proxy.memory_used <= 1 << 19
    present.ends()
    assert (reader.rest()[1], len(reader.text) > 1_500_000) == ("done", True)
    assert vendor.requests[0].peer.closed.wait(10)
    assert Reading(proxy, away_url, last_id).rest() == ("", "OVERLOADED")
    assert (transcript(proxy, away_url), len(vendor.requests)) == (503, 2)


def test_a_reader_that_has_stopped_reading_holds_nothing_up(proxy, vendor):
    piece = "x" * 100_000
    vendor.plays(stream(*[text(piece)] * 100, finish(), DONE))
    url = ticket(proxy)
    stuck = Reading(proxy, url)
    wait_until(lambda: any(each.downstream.connection.blocked for each in proxy.exchanges))
    assert Reading(proxy, url).rest() == (piece * 100, "done")
    stuck.drop()


def test_unread_replays_of_an_answer_do_not_pile_up(pair, vendor, dial):  # noqa: F811
    owner, other = pair
    for proxy in pair:
        proxy.reload(config(vendor, more="limits: {body: 1MiB, bodies: 16MiB}"))
    piece = "x" * 100_000
    vendor.plays(stream(*[text(piece)] * 60, finish(), DONE))
    url = ticket(owner)
    assert Reading(owner, url).rest() == (piece * 60, "done")
    pages = []
    # The kernel takes some of each replay, so the number of pages that it takes to fill the limit varies.
    while not any(record.code == "OVERLOADED" for record in other.records):
        assert len(pages) < 20
        logged = len(other.records)
        pages.append(dial(other, small=True).ask("GET", url))
        other.record(logged + 1)
    assert other.memory_used < 23 << 20
    for page in pages:
        page.close()
    wait_until(lambda: not other.memory_in_send_buffers)
    assert Reading(other, url).rest() == (piece * 60, "done")


def test_a_kept_answer_is_pumped_and_its_reader_can_change(start_proxy, vendor, writer, monkeypatch):
    monkeypatch.setattr(batching, "MAX_EMPTY_READS", math.inf)  # A pause between two words must not end the tick.
    proxy = start_proxy(config(vendor).replace("flush: off", "flush: {tick: always, max_wait: 2ms}"))
    url = ticket(proxy)
    said = ""
    heard = ""
    last_id = None
    for _ in range(3):
        reader = Reading(proxy, url, last_id)
        pumped = []
        for _ in range(12):
            word = f'字{len(said)} "🌍\n'
            writer.says(word)
            said += word
            reader.until(word)
            pumped.append(proxy.call(lambda: proxy.pumped_streams))
        assert any(pumped)
        heard += reader.text
        last_id = reader.last_id
    writer.ends()
    assert (heard, Reading(proxy, url).rest()) == (said, (said, "done"))


def test_nothing_is_left_for_the_collector(proxy, vendor, cleanup):
    vendor.plays(stream(text("Half"), hang))
    gc.collect()
    gc.disable()
    cleanup.callback(gc.enable)
    url = ticket(proxy)
    Reading(proxy, url).until("Half").drop()
    Reading(proxy, url).until("Half").drop()
    wait_until(lambda: len(proxy.exchanges) == 1)
    proxy.skip(31)
    proxy.skip(31)

    def alive():
        objects = gc.get_objects()
        return [it for it in objects if type(it) is KeptAnswer and it.note.owner == proxy.peer_address] + [
            it for it in objects if issubclass(type(it), Exchange) and it.gateway is proxy.gateway
        ]

    wait_until(lambda: not alive())


def test_workers_share_an_answer_until_its_owner_dies(tmp_path, vendor, writer):
    with serve(tmp_path, config(vendor, more="workers: 2\n        admin: 127.0.0.1:0")) as proxy:
        wait_until(lambda: len(proxy.workers()) == 2)
        first, second = proxy.workers()

        def at(worker, request):
            """A worker that is stopped accepts no connection, so the other one takes it."""
            stopped = first if worker == second else second
            os.kill(stopped, signal.SIGSTOP)
            try:
                connection = proxy.send("GET", "/v1/models", headers=WEB)
                connection.getresponse().read()
            finally:
                os.kill(stopped, signal.SIGCONT)
            return request(_Over(connection))

        url = ticket(proxy)
        writer.says("one")
        last_id = at(first, lambda worker: Reading(worker, url)).until("one").drop()
        writer.says(" two")
        reader = at(second, lambda worker: Reading(worker, url, last_id)).until("two")
        writer.says(" three")
        reader.until("three")
        os.kill(first, signal.SIGKILL)
        assert reader.rest() == (" two three", "TRUNCATED")
        assert (Reading(proxy, url).rest(), len(vendor.requests)) == (("", "TRUNCATED"), 1)


class _Over:
    """Stands for a gateway, and sends the next request over a connection that is already open."""

    def __init__(self, connection):
        self._connection = connection

    def send(self, method, path, headers):
        self._connection.request(method, path, headers=headers)
        return self._connection
