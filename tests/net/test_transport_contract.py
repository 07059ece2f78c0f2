"""asyncio's contract between a transport and its protocol, held to our transport and to uvloop's alike."""

import asyncio
import contextlib
import socket
import ssl

import pytest
import trustme
import uvloop

from rawproxy.net.connection import Connection
from rawproxy.net.options import reset_on_close
from rawproxy.net.timers import Timers
from rawproxy.net.tls import Tls
from tests.support.vendor import PATIENCE_S

BLOCK = bytes(range(251)) * 40_000


class Recorder(asyncio.Protocol):
    """A plain protocol, which knows nothing of our transport."""

    def __init__(self):
        self.calls = []
        self.data = b""
        self.stays_open = False

    def connection_made(self, transport):
        self.transport = transport
        self.calls.append("made")

    def data_received(self, data):
        if data == b"raise":
            raise ValueError("as asked")
        self.data += data

    def eof_received(self):
        self.calls.append("eof")
        return self.stays_open

    def connection_lost(self, error):
        self.error = error
        self.calls.append("lost")

    def pause_writing(self):
        self.calls.append("pause")

    def resume_writing(self):
        self.calls.append("resume")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def read_to_the_end(peer):
    return asyncio.to_thread(lambda: b"".join(iter(lambda: peer.recv(1 << 16), b"")))


@pytest.fixture(scope="module")
def contexts():
    authority, serving, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("app.test").configure_cert(serving)
    authority.configure_trust(trusting)
    return serving, trusting


@pytest.fixture(params=["ours", "uvloop"])
def check(request, contexts):
    """Runs `scenario(protocol, peer)` once the protocol is connected. The peer is a blocking socket."""

    async def connect(sock, protocol, context):
        if request.param == "ours":
            Connection(Timers(), sock, protocol, context and Tls(context)).start()
        else:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, sock, ssl=context)

    async def run(scenario, secure):
        with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as cleanup:
            peer = cleanup.enter_context(socket.create_connection(server.getsockname(), PATIENCE_S))
            sock, protocol = server.accept()[0], Recorder()
            sock.setblocking(False)
            connecting = asyncio.create_task(connect(sock, protocol, contexts[0] if secure else None))
            if secure:
                await asyncio.sleep(0)
                assert protocol.calls == []
                peer = await asyncio.to_thread(contexts[1].wrap_socket, peer, server_hostname="app.test")
                cleanup.enter_context(peer)
            await connecting
            await until(lambda: protocol.calls)
            await scenario(protocol, peer)
            protocol.transport.abort()
            await until(lambda: "lost" in protocol.calls)
            await asyncio.sleep(0)
            assert (protocol.calls.count("made"), protocol.calls.count("lost"), protocol.calls[-1]) == (1, 1, "lost")

    return lambda scenario, secure=False: uvloop.run(asyncio.wait_for(run(scenario, secure), PATIENCE_S))


@pytest.mark.parametrize("secure", [False, True])
def test_bytes_go_both_ways_once_the_connection_is_made(check, secure):
    async def scenario(protocol, peer):
        transport = protocol.transport
        assert transport.get_protocol() is protocol
        assert transport.get_extra_info("peername") == peer.getsockname()
        assert transport.get_extra_info("sockname") == peer.getpeername()
        assert (transport.get_extra_info("ssl_object") is not None) == secure
        assert transport.get_extra_info("unknown", 7) == 7
        peer.sendall(b"ping")
        await until(lambda: protocol.data == b"ping")
        transport.writelines([b"po", b"ng"])
        transport.close()
        assert await read_to_the_end(peer) == b"pong"

    check(scenario, secure)


def test_close_sends_what_is_queued_and_connection_lost_comes_later(check):
    async def scenario(protocol, peer):
        protocol.transport.write(BLOCK)
        protocol.transport.close()
        assert protocol.transport.is_closing()
        assert "lost" not in protocol.calls
        assert await read_to_the_end(peer) == BLOCK
        await until(lambda: "lost" in protocol.calls)
        assert protocol.error is None

    check(scenario)


def test_abort_drops_what_is_queued(check):
    async def scenario(protocol, peer):
        protocol.transport.write(BLOCK)
        protocol.transport.abort()
        assert "lost" not in protocol.calls
        await until(lambda: "lost" in protocol.calls)  # Until then, uvloop may go on sending to a peer that reads.
        assert len(await read_to_the_end(peer)) < len(BLOCK)
        assert protocol.error is None

    check(scenario)


@pytest.mark.parametrize("stays_open", [False, True])
def test_eof_closes_unless_the_protocol_says_otherwise(check, stays_open):
    async def scenario(protocol, peer):
        protocol.stays_open = stays_open
        peer.shutdown(socket.SHUT_WR)
        await until(lambda: "eof" in protocol.calls)
        assert protocol.transport.is_closing() != stays_open
        if stays_open:
            protocol.transport.write(b"late")
            protocol.transport.write_eof()
        assert await read_to_the_end(peer) == (b"late" if stays_open else b"")

    check(scenario)


def test_writing_is_paused_and_resumed_at_the_limits(check):
    async def scenario(protocol, peer):
        transport = protocol.transport
        transport.set_write_buffer_limits(high=4000, low=1000)
        assert transport.get_write_buffer_limits() == (1000, 4000)
        transport.write(BLOCK)
        await until(lambda: "pause" in protocol.calls)
        assert transport.get_write_buffer_size() > 4000
        assert transport.can_write_eof()
        transport.write_eof()
        assert await read_to_the_end(peer) == BLOCK
        assert (protocol.calls, transport.get_write_buffer_size()) == (["made", "pause", "resume"], 0)

    check(scenario)


def test_nothing_is_received_while_reading_is_paused_and_a_new_protocol_gets_what_follows(check):
    async def scenario(protocol, peer):
        transport, successor = protocol.transport, Recorder()
        transport.pause_reading()
        peer.sendall(b"held")
        await asyncio.sleep(0.01)
        assert (transport.is_reading(), protocol.data) == (False, b"")
        transport.set_protocol(successor)
        transport.resume_reading()
        await until(lambda: successor.data == b"held")
        assert (transport.is_reading(), protocol.data) == (True, b"")
        transport.set_protocol(protocol)

    check(scenario)


@pytest.mark.parametrize(("cause", "error"), [("reset", ConnectionResetError), ("exception", ValueError)])
def test_connection_lost_is_given_the_error(check, cause, error):
    async def scenario(protocol, peer):
        if cause == "reset":
            reset_on_close(peer)
            peer.close()
        else:
            peer.sendall(b"raise")
        await until(lambda: "lost" in protocol.calls)
        assert isinstance(protocol.error, error)

    check(scenario)
