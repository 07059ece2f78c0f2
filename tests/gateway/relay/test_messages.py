"""HTTP on a path route: bodies, framing, interim responses, pipelining, reuse and replay."""

import random
import threading

import pytest

from tests.support.raw import only_exchange, settle
from tests.support.vendor import LAST_CHUNK, chunk, wait_until

CHUNKED = "Transfer-Encoding: chunked"
BLOCK = random.Random(1).randbytes(50_000)


def test_bodies_stream_both_ways_at_once(proxy, backend, dial):
    client = dial(proxy).ask("POST", "/", CHUNKED)
    upstream, _ = backend.request()
    upstream.send_head("HTTP/1.1 200 OK", CHUNKED)
    assert client.head().status == 200
    for word in (b"one", b"two"):
        client.send(chunk(word))
        upstream.send(chunk(upstream.chunk().upper()))
        assert client.chunk() == word.upper()
    client.send(LAST_CHUNK)
    assert upstream.chunks() == []
    upstream.send(LAST_CHUNK)
    assert client.chunks() == []


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_has_no_size_limit_and_waits_for_a_slow_upstream(start, backend, dial, chunked):
    proxy = start(rest="limits: {body: 1KiB}")
    client = dial(proxy).ask("PUT", "/", CHUNKED if chunked else f"Content-Length: {1 << 40}")
    upstream, _ = backend.request()
    if chunked:
        client.send(b"%x\r\n" % (1 << 40))
    connection = only_exchange(proxy).downstream.connection
    sent = client.fill(BLOCK, lambda: not connection.is_reading())
    proxy.skip(120)  # the wait is the upstream's doing, so it is not held against the client
    got = bytearray()
    while len(got) < sent:
        got += upstream.chunk() if chunked else upstream.read(sent)
    assert got == (BLOCK * (sent // len(BLOCK) + 1))[:sent]


@pytest.mark.parametrize("kind", ["application/octet-stream", "text/plain"])
@pytest.mark.parametrize("tick", ["always", "never"])
def test_a_download_waits_for_a_slow_client(start, backend, dial, kind, tick):
    proxy = start(f"flush: {{tick: {tick}}}, timeouts: {{idle: 5s}}")
    client = dial(proxy, small=True).ask()
    upstream = backend.request()[0].send_head("HTTP/1.1 200 OK", f"Content-Type: {kind}")
    connection = only_exchange(proxy).downstream.connection
    sent = upstream.fill(BLOCK, lambda: connection.blocked)
    assert connection.unsent_bytes < 512 * 1024
    proxy.skip(30)  # nor is this wait held against the upstream
    upstream.close()
    assert client.message()[1] == (BLOCK * (sent // len(BLOCK) + 1))[:sent]


def test_trailers_pass_both_ways_but_for_those_that_could_mislead(proxy, backend, dial):
    ending = b"0\r\nX-Sum: 1\r\nAuthorization: Bearer a\r\nContent-Length: 5\r\nX-Forwarded-For: b\r\n\r\n"
    client = dial(proxy).ask("POST", "/", CHUNKED).send(chunk(b"hi") + ending)
    upstream, _ = backend.request()
    assert upstream.read_until(b"\r\n\r\n") == chunk(b"hi") + b"0\r\nX-Sum: 1\r\n\r\n"
    upstream.send_head("HTTP/1.1 200 OK", CHUNKED).send(ending)
    client.head()
    assert client.read_until(b"\r\n\r\n") == b"0\r\nX-Sum: 1\r\n\r\n"


@pytest.mark.parametrize(
    ("method", "status", "framing", "length"),
    [
        ("HEAD", "200 OK", "Content-Length: 9", "9"),
        ("HEAD", "200 OK", CHUNKED, None),
        ("GET", "204 No Content", "Content-Length: 9", None),
        ("GET", "204 No Content", CHUNKED, None),
        ("GET", "304 Not Modified", "Content-Length: 9", "9"),
    ],
)
def test_a_response_with_no_body_leaves_both_connections_usable(proxy, backend, dial, method, status, framing, length):
    client = dial(proxy).ask(method)
    upstream = backend.request()[0].send_head(f"HTTP/1.1 {status}", framing)
    head = client.head()
    assert (head.get("content-length"), head.get("transfer-encoding")) == (length, None)
    client.ask()
    upstream.head()
    upstream.answer(b"next")
    assert client.message()[1] == b"next"


def test_expect_and_other_interim_responses_are_relayed(proxy, backend, dial):
    client = dial(proxy).ask("POST", "/", "Expect: 100-continue", "Content-Length: 2")
    upstream, head = backend.request()
    assert head.get("expect") == "100-continue"
    assert client.is_quiet()
    upstream.send_head("HTTP/1.1 103 Early Hints", "Link: </a>", "Content-Length: 0").send_head("HTTP/1.1 100 Continue")
    assert client.head().fields == [("Link", "</a>")]
    assert client.head().status == 100
    client.send("hi")
    upstream.answer(upstream.read(2))
    head, body = client.message()
    assert (head.get("connection"), body) == ("keep-alive", b"hi")


def test_an_answer_before_the_end_of_the_request_closes_both_connections(proxy, backend, dial):
    client = dial(proxy).ask("POST", "/", "Content-Length: 100")
    upstream = backend.request()[0].answer(b"no", status="413 Too Large")
    head, body = client.message()
    assert (head.status, head.get("connection"), body) == (413, "close", b"no")
    assert client.is_dropped()
    assert upstream.is_dropped()


def test_an_http_1_0_client_gets_neither_chunks_nor_interim_responses(proxy, backend, dial):
    client = dial(proxy).send_head("GET / HTTP/1.0", "Connection: keep-alive")
    upstream, head = backend.request()
    assert (head.line, head.get("via")) == ("GET / HTTP/1.1", "1.0 rawproxy")
    upstream.send_head("HTTP/1.1 103 Early Hints").send_head("HTTP/1.1 200 OK", CHUNKED).send(chunk(b"hi") + LAST_CHUNK)
    head = client.head()
    assert (head.status, head.get("connection"), head.get("transfer-encoding")) == (200, "close", None)
    assert client.rest() == b"hi"


def test_pipelined_requests_are_answered_in_order_over_one_upstream_connection(proxy, backend, dial):
    requests = [f"POST /{number} HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\n{number}" for number in range(5)]
    client = dial(proxy).send("".join(requests))
    upstream = backend.accept()
    for _ in requests:
        head, body = upstream.message()
        assert upstream.is_quiet()
        upstream.answer(head.line.split()[1].encode() + body)
    assert [client.message()[1] for _ in requests] == [b"/00", b"/11", b"/22", b"/33", b"/44"]


def test_a_long_run_of_pipelined_refusals_is_answered_in_full(proxy, dial):
    client, count = dial(proxy), 3000
    sender = threading.Thread(target=client.send, args=["GET /../%s HTTP/1.1\r\nHost: a\r\n\r\n" % ("a" * 100) * count])
    sender.start()
    assert {client.message()[0].status for _ in range(count)} == {400}
    sender.join()


@pytest.fixture
def pooled(proxy, backend, dial):
    """A client, and an upstream connection that is in the pool."""
    client = dial(proxy).ask()
    upstream = backend.request()[0].answer()
    client.message()
    return client, upstream


@pytest.mark.parametrize(
    ("method", "body", "replayed"), [("GET", "", True), ("DELETE", "", True), ("POST", "", False), ("PUT", "a", False)]
)
def test_only_an_idempotent_request_with_no_body_is_replayed(pooled, backend, method, body, replayed):
    client, upstream = pooled
    client.ask(method, "/again", f"Content-Length: {len(body)}").send(body)
    first = upstream.message()
    upstream.close()
    if replayed:
        second = backend.accept()
        assert second.message() == first
        second.close()  # and only once
    assert client.head().status == 502
    assert not backend.was_called()


def test_a_request_that_was_partly_answered_is_not_replayed(pooled, backend):
    client, upstream = pooled
    client.ask()
    upstream.head()
    upstream.send("HTTP/1.1 2").close()
    assert client.head().status == 502
    assert not backend.was_called()


@pytest.mark.parametrize("phase", ["waiting", "streaming", "uploading"])
def test_the_upstream_is_dropped_when_the_client_leaves(proxy, backend, dial, phase):
    client = dial(proxy).ask("POST", "/", f"Content-Length: {5 if phase == 'uploading' else 0}")
    upstream, _ = backend.request()
    if phase == "streaming":
        upstream.send_head("HTTP/1.1 200 OK", CHUNKED)
        client.head()
    client.close()
    assert upstream.is_dropped()
    assert proxy.record().code == "CANCELLED"
    settle(proxy)
    wait_until(lambda: not proxy.running and not proxy.connections)
