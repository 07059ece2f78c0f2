"""One connection against a real peer: what is queued arrives whole, and only a peer that takes nothing times out."""

import asyncio
import contextlib
import gc
import socket
import ssl
import weakref

import pytest
import trustme
import uvloop

from rawproxy.net.address import Address, Origin
from rawproxy.net.connection import Connection
from rawproxy.net.dialler import Dialler
from rawproxy.net.options import reset_on_close
from rawproxy.net.protocol import ConnectionProtocol
from rawproxy.net.timers import Timers
from rawproxy.net.tls import Tls
from tests.support.vendor import PATIENCE_S

BLOCK = bytes(range(251)) * 40_000


@pytest.fixture
def pair():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as peer:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * 1024)
        peer.settimeout(PATIENCE_S)
        peer.connect(server.getsockname())
        with server.accept()[0] as ours:
            ours.setblocking(False)
            yield ours, peer


def run(coroutine):
    return uvloop.run(asyncio.wait_for(coroutine, PATIENCE_S))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_a_peer_that_reads_slowly_is_kept_until_it_stops(pair):
    ours, peer = pair

    async def read_a_little_in_each_timeout():
        connection = Connection(Timers(), ours)
        connection.send_timeout = 60
        connection.start()
        connection.write(BLOCK)
        for _ in range(6):
            taken = 0
            while taken < 200_000:  # far less than the kernel holds, so it does not call the socket writable
                taken += len(await asyncio.to_thread(peer.recv, 1 << 16))
            connection.on_alarm(0)
            assert connection.error is None
        for _ in range(6):
            connection.on_alarm(0)
        await until(lambda: ours.fileno() < 0)
        return connection.error

    assert isinstance(run(read_a_little_in_each_timeout()), TimeoutError)


def test_a_reset_ends_a_connection_that_is_held_with_bytes_to_send(pair):
    ours, peer = pair

    async def reset():
        timers = Timers()
        connection = Connection(timers, ours)
        connection.start()
        connection.pause_reading()
        connection.write(BLOCK)
        reset_on_close(peer)
        peer.close()
        await until(lambda: ours.fileno() < 0)
        return timers.reactor.poller.watchers, timers.alarmed, ours.fileno()

    assert run(reset()) == ({}, [], -1)


@pytest.fixture
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_connection_that_was_reset_is_freed_at_once(pair, no_garbage_collector):
    ours, peer = pair

    async def reset():
        tls = Tls(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        state = weakref.ref(tls.ssl_object)
        Connection(Timers(), ours, tls=tls).start()
        del tls
        reset_on_close(peer)
        peer.close()
        await until(lambda: state() is None)

    run(reset())


@pytest.mark.parametrize("ending", ["cancelled", "refused"])
def test_a_dial_that_fails_in_its_handshake_is_freed_at_once(no_garbage_collector, ending):
    states = weakref.WeakSet()

    class Noted(ssl.SSLObject):
        def do_handshake(self):
            states.add(self)
            super().do_handshake()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.sslobject_class = Noted

    async def dial(server):
        origin = Origin(Address(*server.getsockname()), context)
        dialling = asyncio.create_task(Dialler(Timers()).dial(origin, ConnectionProtocol()))
        await until(lambda: states)
        if ending == "cancelled":
            dialling.cancel()
        else:
            server.accept()[0].close()
        await until(dialling.done)
        assert dialling.cancelled() or dialling.exception()
        dialling = None
        await until(lambda: not states)

    with socket.create_server(("127.0.0.1", 0)) as server:
        run(dial(server))


@pytest.mark.parametrize("ending", [Connection.close, Connection.write_eof])
@pytest.mark.parametrize("secure", [False, True])
def test_large_and_small_writes_keep_their_order_up_to_a_proper_end(pair, secure, ending):
    ours, peer = pair
    authority, serving, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("app.test").configure_cert(serving)
    authority.configure_trust(trusting)

    def read_all():
        wrap = trusting.wrap_socket if secure else lambda sock, **_: contextlib.nullcontext(sock)
        with wrap(peer, server_hostname="app.test", suppress_ragged_eofs=False) as reader:
            return b"".join(iter(lambda: reader.recv(1 << 16), b""))

    async def write_all():
        tls = Tls(serving) if secure else None
        connection = Connection(Timers(), ours, tls=tls)
        connection.start()
        reading = asyncio.create_task(asyncio.to_thread(read_all))
        await until(lambda: tls is None or tls.established)
        connection.write(b"a")
        connection.write_gathered(b"b", memoryview(BLOCK))
        connection.write(b"c")
        connection.write_gathered(b"d", memoryview(b"e"))
        ending(connection)
        return await reading

    assert run(write_all()) == b"ab" + BLOCK + b"cde"
