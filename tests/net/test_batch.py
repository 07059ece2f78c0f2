"""Writes in a batch wait for its end, and nothing overtakes them."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest
import uvloop

from rawproxy.config.schema import Limits
from rawproxy.http.downstream import Downstream
from rawproxy.net import reactor
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timers
from tests.support.vendor import PATIENCE_S


def heard_after_one_tick(act):
    """All that a peer reads when `act(connection, peer)` runs in a batch, and a later turn writes `!` and closes."""

    async def run(ours, peer):
        loop, timers = asyncio.get_running_loop(), Timers()
        connection = Connection(timers, ours)
        connection.start()
        with contextlib.suppress(RuntimeError), timers.held_writes:
            act(connection, peer)
        await asyncio.sleep(0)
        connection.write(b"!")
        connection.close()
        heard = b""
        while data := await loop.sock_recv(peer, 1 << 16):
            heard += data
        return heard

    ours, peer = socket.socketpair()
    with peer:
        ours.setblocking(False)
        peer.setblocking(False)
        return uvloop.run(asyncio.wait_for(run(ours, peer), PATIENCE_S))


def test_writes_wait_for_the_slots_end_and_keep_their_order():
    def act(connection, peer):
        connection.write(b"a")
        with pytest.raises(BlockingIOError):
            peer.recv(1)
        connection.write(b"b")

    assert heard_after_one_tick(act) == b"ab!"


def test_a_batch_that_the_socket_cannot_take_stays_ahead_of_later_writes():
    block = bytes(range(256)) * 8192
    assert heard_after_one_tick(lambda connection, _: connection.write(block)) == block + b"!"


@pytest.mark.parametrize("ending", [Connection.close, Connection.write_eof, Connection.abort])
def test_an_ending_on_the_tick_follows_what_was_written_before_it(ending):
    def act(connection, _):
        connection.write(b"a")
        ending(connection)
        connection.write(b"b")

    assert heard_after_one_tick(act) == b"a"


def test_what_was_written_before_an_exception_still_goes():
    def act(connection, _):
        connection.write(b"a")
        raise RuntimeError

    assert heard_after_one_tick(act) == b"a!"


def test_a_response_that_ends_on_the_tick_and_blocks_its_client_admits_no_next_request():
    server = SimpleNamespace(connections=set(), idle={}, limits=Limits(), draining=False, serve=lambda *_: None)

    def act(connection, _):
        server.timers = connection._timers
        downstream = Downstream(server, server, surplus=False)
        connection.set_protocol(downstream)
        downstream.connection_made(connection)
        downstream.data_received(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        downstream.respond(200, [], bytes(1 << 21))
        server.seen = connection.blocked, list(server.idle)

    heard_after_one_tick(act)
    assert server.seen == (True, [])


def test_small_writes_that_add_up_block_the_connection_before_the_batch_ends():
    seen = []

    def act(connection, _):
        while not connection.blocked and len(seen) < 4096:
            connection.write(b"a" * 1024)
            seen.append(connection.blocked)

    assert heard_after_one_tick(act) == b"a" * 1024 * len(seen) + b"!"
    assert seen[-1]


@pytest.mark.parametrize("in_a_task", [False, True])
@pytest.mark.parametrize(("clients", "order"), [(1, "wa"), (3, "wwwaaa")])
def test_sockets_that_are_ready_together_are_answered_together(monkeypatch, clients, order, in_a_task):
    monkeypatch.setattr(reactor, "TURN_S", PATIENCE_S)  # On a busy machine, a real turn can end after any socket.
    steps, tasks = [], []

    class Socket(socket.socket):
        def send(self, data):
            steps.append("a")
            return super().send(data)

    class Echo(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            async def later():
                self.work(data)

            tasks.append(asyncio.create_task(later())) if in_a_task else self.work(data)

        def work(self, data):
            steps.append("w")
            self.transport.write(data)

    async def run(pairs):
        timers = Timers()
        for ours, peer in pairs:
            Connection(timers, ours, Echo()).start()
            peer.send(b"x")
        heard = [await asyncio.get_running_loop().sock_recv(peer, 1) for _, peer in pairs]
        return heard, timers.held_writes.depth

    with contextlib.ExitStack() as stack:
        pairs = [[Socket(fileno=ours.detach()), peer] for ours, peer in (socket.socketpair() for _ in range(clients))]
        for sock in [sock for pair in pairs for sock in pair]:
            stack.enter_context(sock).setblocking(False)
        assert uvloop.run(asyncio.wait_for(run(pairs), PATIENCE_S)) == ([b"x"] * clients, 0)
    assert "".join(steps) == order
