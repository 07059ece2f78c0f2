"""Each of `limits` gives a quick, clear refusal, and clients that trickle or never read are cut at their deadline."""

import json

import pytest

from tests.support.harness import HELLO, events
from tests.support.raw import only_exchange, settle
from tests.support.vendor import DONE, Gate, chunk, finish, hang, head, stream, text, wait_until

CHUNKED = "Transfer-Encoding: chunked"
on_both_routes = pytest.mark.parametrize("path", ["/app", "/v1/stream"])


def prompt(size):
    empty = json.dumps({"model": "chat", "messages": [{"role": "user", "content": "?"}]})
    return empty.replace("?", "a" * (size - len(empty) + 1)).encode()


def assert_refused(client, status, words):
    answer, body = client.message()
    assert answer.status == status
    assert words in body.decode()
    return answer


def connected(proxy, client):
    wait_until(lambda: proxy.connections)
    settle(proxy)
    return client


@pytest.mark.parametrize(("size", "status"), [(1024, 200), (1025, 431)])
def test_head(start, dial, size, status):
    request = "GET /v1/models HTTP/1.1\r\nHost: localhost\r\nA: ?\r\n\r\n"
    client = dial(start("head: 1KiB")).send(request.replace("?", "a" * (size - len(request) + 1)))
    assert_refused(client, status, "limits.head" if status == 431 else "chat")


def test_head_is_enforced_before_the_head_ends(start, dial):
    assert_refused(dial(start("head: 1KiB")).send("GET /" + "a" * 1024), 431, "limits.head")


def test_body_is_refused_by_its_length_alone_and_the_refusal_survives_the_rest_of_it(start, dial):
    proxy = start("body: 1KiB")
    assert proxy.request("POST", "/v1/stream", prompt(1024)).status == 200
    client = dial(proxy).ask("POST", "/v1/stream", "Content-Length: 8000000")
    wait_until(lambda: not client.is_quiet())
    assert_refused(client.send(b"a" * 8_000_000), 413, "limits.body")


def test_body_is_counted_when_chunked(start, dial):
    client = dial(start("body: 1KiB")).ask("POST", "/v1/stream", CHUNKED).send(chunk(b"a" * 1025))
    assert_refused(client, 413, "limits.body")


def test_bodies_bounds_all_buffered_requests_together(start, dial):
    proxy, body = start("body: 1KiB, bodies: 1500"), prompt(1000)
    first = dial(proxy).ask("POST", "/v1/stream", "Content-Length: 1000").send(body[:-1])
    wait_until(lambda: proxy.memory_used == 999)
    second = dial(proxy).ask("POST", "/v1/stream", "Content-Length: 1000").send(body)
    assert assert_refused(second, 503, "limits.bodies").get("retry-after") == "1"
    assert first.send(body[-1:]).message()[0].status == 200
    assert proxy.request("POST", "/v1/stream", body).read().count(b"Hello") == 1
    wait_until(lambda: proxy.memory_used == 0)


def test_event(start, vendor):
    vendor.plays(stream(text("fine"), b"data: " + b"a" * 2000, hang))
    first, last = events(start("event: 1KiB").stream())
    assert (first["content"], last["code"]) == ("fine", "UPSTREAM_ERROR")
    assert "limits.event" in last["content"]


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/chat/completions"])
@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_json_nested_too_deep_in_a_request(proxy, vendor, path, opening):
    nested = opening * 100_000 + "1" + ("]" if opening == "[" else "}") * 100_000
    response = proxy.request("POST", path, f'{{"model":"chat","messages":{json.dumps(HELLO)},"a":{nested}}}')
    assert (response.status, vendor.peers) == (400, [])
    assert b"nested too deep" in response.read()


def test_a_number_that_is_too_long_to_read_is_named(proxy, vendor):
    body = f'{{"model":"chat","messages":{json.dumps(HELLO)},"max_tokens":{"9" * 5000}}}'
    response = proxy.request("POST", "/v1/chat/completions", body)
    message = json.load(response)["error"]["message"]
    assert (response.status, "max_tokens" in message, "too many digits" in message) == (400, True, True)


def test_json_nested_too_deep_from_a_vendor(proxy, vendor):
    vendor.plays(stream(text("fine"), b"data: " + b"[" * 100_000 + b"]" * 100_000 + b"\n\n", finish(), DONE))
    assert [event["code"] for event in events(proxy.stream())] == [None, "UPSTREAM_ERROR"]


def test_a_head_that_trickles_has_one_deadline_in_all(proxy, dial):
    client = connected(proxy, dial(proxy))
    for byte in "GET /":
        assert client.is_quiet()
        client.send(byte)
        proxy.skip(6.1)
    assert_refused(client, 408, "limits.head_timeout")
    assert client.rest() == b""


def test_a_client_that_says_nothing_is_closed(proxy, dial):
    client = connected(proxy, dial(proxy))
    proxy.skip(31)
    assert client.rest() == b""


@pytest.mark.parametrize("after", ["", "\r\n"])
def test_an_idle_connection_is_closed_in_silence(proxy, dial, after):
    client = dial(proxy).ask("GET", "/v1/models")
    client.message()
    proxy.skip(45)
    assert client.ask("GET", "/v1/models").message()[0].status == 200
    client.send(after)
    proxy.skip(76)
    assert client.rest() == b""


@on_both_routes
def test_a_body_that_trickles_is_cut(proxy, dial, path):
    client = dial(proxy).ask("POST", path, "Content-Length: 1000")
    wait_until(lambda: proxy.exchanges)
    for _ in range(5):
        assert client.is_quiet()
        client.send("a")
        proxy.skip(6.1)
    assert_refused(client, 408, "limits.head_timeout")
    assert proxy.record().code == "TIMEOUT"
    assert proxy.memory_used == 0


def test_a_slow_but_steady_body_may_take_as_long_as_it_needs(proxy, dial):
    body = prompt(300_000)
    client = dial(proxy).ask("POST", "/v1/stream", f"Content-Length: {len(body)}")
    for at in range(0, len(body), 30_000):
        wait_until(lambda at=at: proxy.exchanges and proxy.memory_used == at)
        proxy.skip(15)
        client.send(body[at : at + 30_000])
    assert client.message()[0].status == 200


@on_both_routes
def test_a_client_that_never_reads_costs_a_bounded_buffer_until_send_timeout(start, vendor, backend, dial, path):
    def flood(peer):
        while True:
            peer.send(chunk(text("a" * 20_000)))

    proxy, body = start("send_timeout: 1000s"), prompt(100)
    vendor.plays([head(), flood])
    dial(proxy, small=True).ask("POST", path, f"Content-Length: {len(body)}").send(body)
    wait_until(lambda: proxy.exchanges)
    connection = only_exchange(proxy).downstream.connection
    if path == "/app":
        backend.accept().send(head()).fill(chunk(b"a" * 20_000), lambda: connection.blocked)
    wait_until(lambda: connection.blocked)
    proxy.skip(900)
    assert 0 < connection.unsent_bytes < 512 * 1024
    wait_until(lambda: proxy.skip(1001) and proxy.records)
    assert (proxy.record().code, proxy.connections) == ("CANCELLED", [])
    assert "limits.send_timeout" in proxy.record().reason


def test_past_connections_new_clients_get_a_503_and_service_returns_by_itself(start, vendor):
    gate = Gate()
    vendor.plays(stream(text("one"), gate, text("two"), finish(), DONE))
    proxy = start("connections: 2")
    running = [proxy.stream(), proxy.stream()]
    refused = proxy.stream()
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert "limits.connections" in next(events(refused))["content"]
    gate.set()
    assert [[event["type"] for event in events(each)][-1] for each in running] == ["done", "done"]
    assert proxy.stream().status == 200


def test_the_longest_idle_connection_makes_room(start, dial):
    proxy, clients = start("connections: 2"), []
    for _ in range(3):
        clients.append(dial(proxy).ask("GET", "/v1/models"))
        assert clients[-1].message()[0].status == 200
    assert clients[0].rest() == b""
    assert clients[1].is_quiet()


def test_a_crowd_of_silent_clients_past_the_limit_is_bounded_and_soon_gone(start, dial):
    proxy = start("connections: 1, head_timeout: 1h")
    clients = [dial(proxy) for _ in range(50)]
    assert clients[-1].head().status == 503
    assert len(proxy.connections) <= 33
    proxy.skip(3)
    assert len(proxy.connections) == 1
