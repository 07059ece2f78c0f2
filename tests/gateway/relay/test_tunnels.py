"""TCP tunnels and WebSocket upgrades: bytes both ways, half-close and backpressure."""

import contextlib
import random
import socket
import ssl

import pytest

from tests.support.raw import settle
from tests.support.vendor import wait_until

BLOCK = random.Random(3).randbytes(50_000)
UPGRADE = ["Connection: keep-alive, Upgrade", "Upgrade: WebSocket", "Sec-WebSocket-Key: a2V5"]
SWITCHED = (
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: b\r\n\r\n"
)


@pytest.fixture
def start_tunnel(start_proxy, backend):
    def start_tunnel(tls="off", rest=""):
        listen = f"{{address: '127.0.0.1:0', tls: {tls}}}"
        return start_proxy(f"tunnels: [{{listen: {listen}, to: '{backend.address}'}}]\n{rest}")

    return start_tunnel


@pytest.fixture(params=["tunnel", "websocket"])
def pipe(request, start, start_tunnel, backend, dial):
    if request.param == "tunnel":
        proxy = start_tunnel()
        return proxy, dial(proxy.tunnel_addresses[0], small=True), backend.accept()
    proxy = start()
    client = dial(proxy, small=True).ask("GET", "/", *UPGRADE)
    upstream = backend.request()[0].send(SWITCHED)
    assert client.head().status == 101
    return proxy, client, upstream


def is_held(proxy):
    return any(not each.is_reading() for pipe in proxy.tunnels for each in pipe.connections)


def wait_until_empty(proxy):
    wait_until(lambda: not proxy.running and not proxy.connections, "the tunnel to end")


@pytest.mark.parametrize("client_first", [True, False])
def test_one_direction_goes_on_after_the_other_has_ended_and_there_is_no_idle_limit(pipe, client_first):
    proxy, *ends = pipe
    first, second = ends if client_first else ends[::-1]
    first.send(b"\xe4question").socket.shutdown(socket.SHUT_WR)
    assert second.rest() == b"\xe4question"
    proxy.skip(86_400)
    assert proxy.running == 1
    second.send(b"answer").close()
    assert first.rest() == b"answer"
    wait_until_empty(proxy)


@pytest.mark.parametrize("upload", [True, False])
def test_a_slow_reader_slows_the_writer_and_loses_nothing(pipe, upload):
    proxy, *ends = pipe
    writer, reader = ends if upload else ends[::-1]
    sent = writer.fill(BLOCK, lambda: is_held(proxy))
    writer.close()
    assert reader.rest() == (BLOCK * (sent // len(BLOCK) + 1))[:sent]


def test_a_peer_that_never_reads_is_cut_at_send_timeout(pipe):
    proxy, _, upstream = pipe
    upstream.fill(BLOCK, lambda: is_held(proxy))
    wait_until(lambda: proxy.skip(61) and not proxy.running)
    assert upstream.is_dropped()


def test_a_reset_on_one_side_closes_the_other(pipe):
    proxy, client, upstream = pipe
    client.send("unread")
    upstream.socket.recv(1)
    upstream.close()
    assert client.is_dropped()
    wait_until_empty(proxy)


def test_a_shutdown_ends_it(pipe):
    proxy, client, upstream = pipe
    client.send("a")
    upstream.read(1)
    proxy.shut_down()
    assert client.is_dropped()
    assert upstream.is_dropped()


def test_a_client_may_say_all_and_half_close_before_the_upstream_is_reached(start_tunnel, backend, dial):
    proxy = start_tunnel()
    client = proxy.call(lambda: (wire := dial(proxy.tunnel_addresses[0]).send("all")).socket.shutdown(1) or wire)
    upstream = backend.accept()
    upstream.send(upstream.rest().upper()).close()
    assert client.rest() == b"ALL"


def test_an_upstream_that_is_down_closes_the_client_and_is_logged(start_tunnel, backend, dial, caplog):
    proxy = start_tunnel()
    backend.socket.close()
    assert dial(proxy.tunnel_addresses[0]).is_dropped()
    wait_until_empty(proxy)
    assert f"could not connect to {backend.address}" in caplog.text


def test_a_tunnel_counts_against_the_connection_limit(start_tunnel, backend, dial):
    proxy = start_tunnel(rest="limits: {connections: 1}")
    first, upstream = dial(proxy.tunnel_addresses[0]), backend.accept()
    assert dial(proxy.tunnel_addresses[0]).is_dropped()
    first.send("a")
    assert upstream.read(1) == b"a"


class HalfClosingTls:
    """SSLSocket cannot read on after it has sent close_notify."""

    def __init__(self, wire, context):
        self._socket, self._in, self._out = wire.socket, ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._in, self._out, server_hostname="127.0.0.1")
        self.do(self.tls.do_handshake)

    def do(self, step, *arguments):
        while True:
            try:
                return step(*arguments)
            except ssl.SSLWantReadError:
                self._socket.sendall(self._out.read())
                data = self._socket.recv(1 << 16)
                assert data, "closed without close_notify"
                self._in.write(data)
            finally:
                if self._out.pending:
                    self._socket.sendall(self._out.read())

    def half_close(self):
        with contextlib.suppress(ssl.SSLWantReadError):
            self.tls.unwrap()
        self._socket.sendall(self._out.read())

    def rest(self):
        pieces = []
        with contextlib.suppress(ssl.SSLZeroReturnError):
            while piece := self.do(self.tls.read, 1 << 16):
                pieces.append(piece)
        return b"".join(pieces)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("client_first", [True, False])
def test_a_tls_tunnel_keeps_half_close(start_tunnel, authority, backend, dial, version, client_first):
    proxy, context = start_tunnel(authority.pair("127.0.0.1")), authority.client()
    context.maximum_version = version
    client = HalfClosingTls(dial(proxy.tunnel_addresses[0]), context)
    upstream = backend.accept()

    def upload():
        client.do(client.tls.write, BLOCK)
        client.half_close()
        assert upstream.rest() == BLOCK

    def download():
        upstream.send(BLOCK).socket.shutdown(socket.SHUT_WR)
        assert client.rest() == BLOCK

    for step in (upload, download) if client_first else (download, upload):
        step()
    wait_until_empty(proxy)


def test_a_tls_tunnel_dials_only_after_a_handshake_which_has_a_deadline(start_tunnel, authority, backend, dial):
    proxy = start_tunnel(authority.pair("127.0.0.1"))
    client = dial(proxy.tunnel_addresses[0]).send(b"\x16\x03")
    wait_until(lambda: proxy.running)
    proxy.skip(31)
    assert client.is_dropped()
    assert not backend.was_called()


def test_an_upgrade_passes_its_headers_and_the_bytes_that_came_with_them(proxy, backend, dial):
    client = dial(proxy).ask("GET", "/chat", *UPGRADE).send("early")
    upstream, head = backend.request()
    assert [head.get(name) for name in ("connection", "upgrade", "sec-websocket-key")] == [
        "Upgrade",
        "websocket",
        "a2V5",
    ]
    settle(proxy)
    assert upstream.is_quiet()
    upstream.send(SWITCHED + "greeting")
    head = client.head()
    assert [head.get(name) for name in ("connection", "upgrade", "sec-websocket-accept")] == [
        "Upgrade",
        "websocket",
        "b",
    ]
    assert (client.read(8), upstream.read(5)) == (b"greeting", b"early")
    client.close()
    upstream.close()
    assert (proxy.record().status, proxy.record().code) == (101, "OK")


def test_after_a_refused_upgrade_what_follows_is_routed_like_any_request(proxy, backend, dial):
    client = dial(proxy).ask("GET", "/", *UPGRADE).ask("GET", "/../private")
    upstream = backend.request()[0].answer(status="426 Upgrade Required")
    assert [client.message()[0].status for _ in range(2)] == [426, 400]
    assert upstream.is_quiet()


def test_a_switch_to_another_protocol_is_a_502(proxy, backend, dial):
    client = dial(proxy).ask("GET", "/", *UPGRADE)
    upstream = backend.request()[0].send(SWITCHED.replace("websocket", "h2c"))
    assert client.head().status == 502
    assert upstream.is_dropped()
