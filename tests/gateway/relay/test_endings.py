"""Connections that end in the middle: what was whole stays whole, and what was cut looks cut."""

import socket

import pytest

from tests.support.raw import only_exchange, settle
from tests.support.vendor import chunk, head, wait_until

BLOCK = b"a" * 20_000


@pytest.mark.parametrize("read_before", [0, 10, 60])
def test_an_upstream_that_refuses_an_upload_and_closes_is_heard_to_the_end(proxy, backend, dial, read_before):
    body = b"no" * 20_000
    answer = b"HTTP/1.1 413 Too Large\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    client = dial(proxy).ask("POST", "/", "Content-Length: 100").send("unread")
    upstream = backend.accept()
    upstream.socket.recv(1)
    upstream.send(answer[:read_before])
    settle(proxy)
    exchange = only_exchange(proxy)

    def refuse_just_before_two_writes():
        upstream.send(answer[read_before:]).close()
        exchange.on_body(b"more")
        exchange.on_body(b"more")

    proxy.call(refuse_just_before_two_writes)
    response, received = client.message()
    assert (response.status, received, proxy.record().code) == (413, body, "OK")


def test_a_reset_that_a_write_meets_first_is_still_no_proper_end(proxy, backend, dial):
    client = dial(proxy).ask("POST", "/", "Content-Length: 100").send("unread")
    upstream = backend.accept()
    upstream.socket.recv(1)
    upstream.send_head("HTTP/1.1 200 OK")
    client.head()
    exchange = only_exchange(proxy)

    def reset_just_before_a_write():
        upstream.send("half").close()
        exchange.on_body(b"more")

    proxy.call(reset_just_before_a_write)
    assert (client.rest(), proxy.record().code) == (chunk(b"half"), "TRUNCATED")


def test_a_tunnel_passes_on_the_last_words_of_a_peer_that_a_write_finds_gone(start_proxy, backend, dial):
    proxy = start_proxy(f"tunnels: [{{listen: '127.0.0.1:0', to: '{backend.address}'}}]")
    client = dial(proxy.tunnel_addresses[0]).send("unread")
    upstream = backend.accept()
    upstream.socket.recv(1)
    (pipe,) = proxy.tunnels
    proxy.call(lambda: pipe.connections[1].pause_reading())
    upstream.send("goodbye").close()
    assert client.send("more").rest() == b"goodbye"


@pytest.mark.parametrize("cause", ["half-close", "send_timeout"])
def test_an_http_1_0_client_that_is_given_up_on_sees_a_reset(start, backend, dial, cause):
    proxy = start(rest="limits: {send_timeout: 10s}")
    client = dial(proxy, small=True).send_head("GET / HTTP/1.0")
    upstream = backend.request()[0].send(head())
    client.head()
    if cause == "half-close":
        client.socket.shutdown(socket.SHUT_WR)
    else:
        connection = only_exchange(proxy).downstream.connection
        upstream.fill(chunk(BLOCK), lambda: connection.blocked)
        wait_until(lambda: proxy.skip(11) and proxy.records)
    with pytest.raises(ConnectionResetError):
        client.rest()


def test_a_peer_that_takes_less_than_is_added_to_its_queue_is_not_cut(proxy, backend, dial):
    client = dial(proxy, small=True).ask()
    backend.request()[0].send(head())
    client.head()
    connection = only_exchange(proxy).downstream.connection

    def queue_more_than_the_kernel_takes():
        connection._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, len(BLOCK))
        for _ in range(100):
            connection.write(BLOCK)
        return connection.unsent_bytes

    proxy.call(lambda: setattr(connection, "send_timeout", 10))
    queued = proxy.call(queue_more_than_the_kernel_takes)
    client.read(10 * len(BLOCK))
    wait_until(lambda: proxy.call(lambda: connection.unsent_bytes) < queued)
    proxy.skip(11)
    assert len(client.read(90 * len(BLOCK))) == 90 * len(BLOCK)
