"""Replicas, discovery, the queue and hedges, through the gateway."""

import contextlib
import json
import socket

import pytest
import uvloop

from rawproxy.gateway.discovery import PERIOD_S
from rawproxy.gateway.model.hedge import has_server_tools
from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, Gate, Vendor, error, finish, hang, role, stream, text, wait_until

GOOD = stream(text("Hi"), finish(), DONE)
CLIENTS = "clients: {chat: {token: chat-token}, batch: {token: batch-token, priority: -1}}"


def config(vendors, provider="", route="", rest=""):
    urls = ", ".join(f"{vendor.url}/v1" for vendor in vendors)
    return (
        f"providers: {{gpus: {{base_url: [{urls}], {provider}}}}}\nroutes: [{{model: chat, to: gpus, {route}}}]\n{rest}"
    )


def ask(proxy, words="Hello", token="chat-token", **fields):
    body = {"model": "chat", "messages": [{"role": "user", "content": words}], **fields}
    return proxy.send("POST", "/v1/stream", body, {"Authorization": f"Bearer {token}"})


def answer(client):
    return text_of(events(client.getresponse()))


def wait_for_queue(proxy, depth):
    wait_until(lambda: proxy.queued("gpus") == depth, f"a queue of {depth}")


def test_conversations_stay_and_outlive_a_replica(start_proxy, new_vendor):
    vendors = [new_vendor() for _ in range(3)]
    proxy = start_proxy(config(vendors, route="balance: affinity"))

    def homes(turns):
        done = len(proxy.records)
        for number in range(20):
            history = [{"role": "user", "content": f"Job {number}"}, *[{"role": "assistant", "content": "?"}] * turns]
            assert answer(ask(proxy, messages=history)) == "Hello"
        proxy.record(done + 20)
        return [record.attempts[-1].replica for record in proxy.records[done:]]

    before = homes(0)
    assert homes(1) == before
    next(vendor for vendor in vendors if vendor.url.endswith(before[0])).close()
    assert [old != new for old, new in zip(before, homes(2), strict=True)] == [old == before[0] for old in before]


def test_a_hung_replica_cools_though_its_clients_leave_first(start_proxy, vendor, backup):
    proxy = start_proxy(config([vendor.plays([hang]), backup]))
    for count in range(1, 13):
        hung, client = len(vendor.requests), ask(proxy)
        wait_until(lambda count=count: len(vendor.requests) + len(backup.requests) == count)
        if len(vendor.requests) > hung:
            proxy.skip(4)
        else:
            answer(client)
        client.close()
        proxy.record(count)
    assert len(vendor.requests) == 3


@pytest.fixture
def dns(monkeypatch):
    """The addresses of every name. With none, a lookup fails. And the lookups so far."""
    addresses, lookups = [], []

    async def getaddrinfo(loop, host, port, **options):
        lookups.append(host)
        if not addresses:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in addresses]

    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", getaddrinfo)
    return addresses, lookups


def test_dns_is_followed_and_a_failure_keeps_the_last_answer(start_proxy, vendor, dns):
    def served_by():
        for _ in range(2):  # a lookup does not begin until the one before it has been taken in
            lookups.clear()
            wait_until(lambda: proxy.skip(PERIOD_S) and lookups)
        return {answer(ask(proxy)) for _ in range(4)}

    addresses, lookups = dns
    addresses.append("127.0.0.1")
    provider = f"{{base_url: 'http://gpus.test:{vendor.port}/v1', discover: dns}}"
    proxy = start_proxy(f"providers: {{gpus: {provider}}}\nroutes: [{{model: chat, to: gpus, timeouts: {{idle: 9m}}}}]")
    gate = Gate()
    vendor.plays(stream(text("a"), gate, text("b"), finish(), DONE), stream(text("one"), finish(), DONE))
    running = ask(proxy).getresponse()
    with contextlib.closing(Vendor(host="127.0.0.2", port=vendor.port)) as second:
        second.plays(stream(text("two"), finish(), DONE))
        addresses[:] = ["127.0.0.2"]
        assert served_by() == {"two"}
        gate.set()
        assert text_of(events(running)) == "ab"
        addresses.append("127.0.0.1")
        assert served_by() == {"one", "two"}
        addresses.clear()
        assert served_by() == {"one", "two"}
        assert second.requests[0].headers["host"] == f"gpus.test:{vendor.port}"


@pytest.fixture
def busy(start_proxy, vendor):
    """A gateway whose only slot is taken, by the client that comes with it."""
    proxy = start_proxy(
        config([vendor.plays([hang], GOOD)], "max_streams: 1, timeouts: {first_byte: 9m}", rest=CLIENTS)
    )
    holder = ask(proxy)
    vendor.wait_for_request()
    return proxy, holder


def test_chat_goes_before_a_flood_and_a_client_that_leaves_costs_no_call(busy, vendor):
    proxy, holder = busy
    clients = {}
    for words, token in ("b1", "batch"), ("gone", "chat"), ("b2", "batch"), ("chat", "chat"):
        clients[words] = ask(proxy, words, f"{token}-token")
        wait_for_queue(proxy, len(clients))
    clients.pop("gone").close()
    wait_for_queue(proxy, 3)
    holder.close()
    assert [answer(client) for client in clients.values()] == ["Hi"] * 3
    assert [request.json["messages"][0]["content"] for request in vendor.requests[1:]] == ["chat", "b1", "b2"]
    assert proxy.record(5).queued_s > 0


def test_a_wait_in_vain_ends_in_a_real_503(busy):
    proxy, _ = busy
    client = ask(proxy)
    wait_for_queue(proxy, 1)
    proxy.skip(16)  # past a heartbeat
    proxy.skip(15)
    response = client.getresponse()
    (event,) = events(response)
    assert (response.status, event["code"], response.headers["Retry-After"]) == (503, "OVERLOADED", "1")
    assert "timeouts.queue" in event["content"]
    assert "x-should-retry" not in response.headers


def test_a_reload_keeps_the_queue_and_its_limit_applies_at_once(busy, vendor):
    proxy, _ = busy
    client = ask(proxy)
    wait_for_queue(proxy, 1)
    proxy.reload(config([vendor], "max_streams: 1", rest=CLIENTS))
    later = ask(proxy)
    wait_for_queue(proxy, 2)
    proxy.reload(config([vendor], "max_streams: 2", rest=CLIENTS))
    assert (answer(client), answer(later)) == ("Hi", "Hi")


def test_a_limit_that_a_reload_adds_counts_the_streams_that_are_running(start_proxy, vendor):
    proxy = start_proxy(config([vendor.plays([hang], [hang], GOOD)], rest=CLIENTS))
    first, second = ask(proxy), ask(proxy)
    vendor.wait_for_request(2)
    proxy.reload(config([vendor], "max_streams: 1", rest=CLIENTS))
    client = ask(proxy)
    wait_for_queue(proxy, 1)
    first.close()
    proxy.record()
    proxy.skip(1)
    assert len(vendor.requests) == 2
    second.close()
    assert [answer(client), answer(ask(proxy))] == ["Hi", "Hi"]


@pytest.fixture
def hedged(start_proxy, vendor, backup):
    providers = f"{{a: {{base_url: '{vendor.url}'}}, b: {{base_url: '{backup.url}'}}}}"
    route = "{model: chat, to: [a, b], hedge: 1m, heartbeat: off, retries: 0, timeouts: {first_byte: 9m, idle: 9m}}"
    return start_proxy(f"providers: {providers}\nroutes: [{route}]")


def ask_slowly(proxy, vendor, **fields):
    count, client = len(vendor.requests), ask(proxy, **fields)
    vendor.wait_for_request(count + 1)
    proxy.skip(61)
    return client


def outcomes(record):
    return [(attempt.target, attempt.code, attempt.hedge) for attempt in record.attempts]


def test_a_hedge_that_gives_output_first_wins_and_the_other_is_closed(hedged, vendor, backup):
    vendor.plays(stream(role(), hang))
    assert answer(ask_slowly(hedged, vendor)) == "Hello"
    assert vendor.peers[0].closed.wait(10)
    assert outcomes(hedged.record()) == [("a/*", "CANCELLED", False), ("b/*", None, True)]


@pytest.mark.parametrize(("script", "code"), [([hang], "CANCELLED"), (error(400), "BAD_REQUEST")])
def test_the_first_attempt_can_still_win(hedged, vendor, backup, script, code):
    vendor.plays([gate := Gate(), *GOOD])
    backup.plays(script)
    client = ask_slowly(hedged, vendor)
    backup.wait_for_request()
    (exchange,) = hedged.exchanges
    wait_until(lambda: code == "CANCELLED" or exchange.record.attempts[1].code)
    gate.set()
    assert answer(client) == "Hi"
    assert outcomes(hedged.record()) == [("b/*", code, True), ("a/*", None, False)]


def test_the_hedge_goes_on_when_the_first_attempt_fails(hedged, vendor, backup):
    vendor.plays([first := Gate(), *error(500)])
    backup.plays([second := Gate(), *GOOD])
    client = ask_slowly(hedged, vendor)
    backup.wait_for_request()
    first.set()
    wait_until(lambda: not hedged.open_streams["a/*"])
    second.set()
    assert answer(client) == "Hi"


def test_when_all_is_slow_hedges_stay_within_their_budget_and_nothing_is_left_open(hedged, vendor, backup):
    vendor.plays([hang])
    backup.plays([hang])
    for count in range(1, 31):
        ask_slowly(hedged, vendor).close()
        hedged.record(count)
    assert 7 <= sum(len(record.attempts) - 1 for record in hedged.records) <= 5 + 3
    assert list(hedged.open_streams.values()) == [0, 0]


def test_a_request_with_a_server_tool_is_not_hedged(hedged, vendor, backup):
    vendor.plays([gate := Gate(), *GOOD])
    client = ask_slowly(hedged, vendor, web_search_options={})
    gate.set()
    assert (answer(client), len(hedged.record().attempts)) == ("Hi", 1)


@pytest.mark.parametrize(
    ("tool", "runs_at_the_vendor"),
    [
        ({"type": "function", "function": {"name": "f"}}, False),
        ({"name": "f", "input_schema": {}}, False),
        ({"functionDeclarations": []}, False),
        ({"type": "dropped"}, False),
        ({"type": "web_search_20250305", "name": "web_search"}, True),
        ({"type": "mcp", "server_url": "https://example.com"}, True),
        ({"googleSearch": {}}, True),
        ({"functionDeclarations": [], "codeExecution": {}}, True),
        (7, True),
    ],
)
def test_server_tools_are_told_from_the_clients_own(tool, runs_at_the_vendor):
    body = json.dumps({"messages": HELLO, "tools": [tool]}).encode()
    assert has_server_tools(body, frozenset(["dropped"])) is runs_at_the_vendor
