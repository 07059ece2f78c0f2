"""Upstreams that fail: before the head the client gets an error, and after it a response that looks cut."""

import json
import socket

import pytest

from tests.support.raw import settle
from tests.support.vendor import chunk

CHUNKED = "Transfer-Encoding: chunked"


def error_of(client):
    head, body = client.message()
    return head.status, json.loads(body)["error"]["message"]


def test_an_upstream_that_is_down_is_a_502(proxy, backend, dial):
    backend.socket.close()
    status, message = error_of(dial(proxy).ask())
    assert (status, proxy.record().code) == (502, "UPSTREAM_ERROR")
    assert "refused" in message


@pytest.mark.parametrize(
    "said",
    [
        "",
        "SSH-2.0-OpenSSH\r\n\r\n",
        "HTTP/2.0 200 OK\r\n\r\n",
        f"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n{CHUNKED}\r\n\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n",
        f"HTTP/1.1 200 OK\r\n{CHUNKED}\r\n\r\n0x5\r\n",
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n",
        "HTTP/1.1 100 Continue\r\n\r\n" * 33,
        "HTTP/1.1 200 OK\r\nA: " + "a" * 70_000 + "\r\n\r\n",
    ],
    ids=lambda said: said[-40:],
)
def test_a_bad_response_is_a_502(proxy, backend, dial, said):
    client = dial(proxy).ask()
    backend.request()[0].send(said).close()
    interim = min(said.count("100 Continue"), 32)
    assert [client.head().status for _ in range(interim + 1)] == [100] * interim + [502]


@pytest.mark.parametrize("tick", ["always", "never"])
@pytest.mark.parametrize(("ending", "code"), [(b"", "TRUNCATED"), (b"zz\r\n", "UPSTREAM_ERROR")])
def test_a_cut_stream_gets_its_held_text_and_no_last_chunk(start, backend, dial, tick, ending, code):
    proxy = start(f"flush: {{tick: {tick}}}")
    client = dial(proxy).ask()
    upstream = backend.request()[0].send_head("HTTP/1.1 200 OK", CHUNKED, "Content-Type: text/event-stream")
    upstream.send(chunk(b"data: a\n\n"))
    client.head()
    client.chunk()
    upstream.send(chunk("data: 你好".encode()[:-1]) + ending).close()
    assert client.rest() == chunk("data: 你".encode())
    assert (proxy.record().status, proxy.record().code) == (200, code)


def test_a_cut_body_with_a_length_falls_short_of_it(proxy, backend, dial):
    client = dial(proxy).ask()
    backend.request()[0].send_head("HTTP/1.1 200 OK", "Content-Length: 9").send("half").close()
    assert (client.head().get("content-length"), client.rest()) == ("9", b"half")


def test_to_an_http_1_0_client_a_cut_is_a_reset(proxy, backend, dial):
    client = dial(proxy).send_head("GET / HTTP/1.0")
    backend.request()[0].send_head("HTTP/1.1 200 OK", CHUNKED).send(chunk(b"half")).close()
    with pytest.raises(ConnectionResetError):
        client.rest()


def test_connect_bounds_the_dialling(start_proxy, backend, dial):
    proxy = start_proxy(f"routes: [{{path: /, to: 'https://{backend.address}'}}]")
    client = dial(proxy).ask()
    backend.accept().socket.recv(1, socket.MSG_PEEK)
    proxy.skip(6)
    assert error_of(client) == (504, "the upstream of /: no connection within 5 s (timeouts.connect)")


def test_response_bounds_the_wait_for_the_head_from_the_end_of_the_upload(start, backend, dial):
    proxy = start("timeouts: {response: 100s}", "limits: {head_timeout: 1h}")
    client = dial(proxy).ask("POST", "/", "Content-Length: 3")
    upstream, _ = backend.request()
    for _ in range(3):
        client.send("a")
        upstream.read(1)
        proxy.skip(65)
    assert client.is_quiet()
    proxy.skip(36)
    assert error_of(client) == (504, "the upstream of /: no response within 100 s (timeouts.response)")
    assert upstream.is_dropped()


@pytest.mark.parametrize("tick", ["always", "never"])
def test_idle_bounds_each_silence_but_not_the_stream_and_no_heartbeat_is_added(start, backend, dial, tick):
    proxy = start(f"flush: {{tick: {tick}}}, timeouts: {{idle: 1000s}}")
    client = dial(proxy).ask()
    upstream = backend.request()[0].send_head("HTTP/1.1 200 OK", CHUNKED, "Content-Type: text/event-stream")
    client.head()
    for _ in range(5):
        proxy.skip(900)
        upstream.send(chunk(b"data: a\n\n"))
        assert client.chunk() == b"data: a\n\n"
    proxy.skip(1001)
    assert client.rest() == b""
    assert proxy.record().code == "TIMEOUT"


def test_bytes_that_wait_for_the_tick_are_no_silence(start, backend, dial):
    proxy = start("flush: {tick: always, max_wait: 10s}, timeouts: {idle: 100s}")
    client = dial(proxy).ask()
    upstream = backend.request()[0].send_head("HTTP/1.1 200 OK", CHUNKED, "Content-Type: text/event-stream")
    upstream.send(chunk(b"a"))
    client.head()
    client.chunk()
    proxy.skip(60)
    upstream.send(chunk(b"b"))
    proxy.skip(60)
    assert client.chunk() == b"b"


def test_a_shutdown_cuts_what_is_running(proxy, backend, dial):
    waiting = dial(proxy).ask()
    backend.request()
    streaming = dial(proxy).ask()
    backend.request()[0].send_head("HTTP/1.1 200 OK", CHUNKED)
    streaming.head()
    settle(proxy)
    proxy.shut_down()
    assert (waiting.head().status, streaming.rest()) == (503, b"")
    assert [record.code for record in proxy.records] == ["SHUTTING_DOWN"] * 2
