"""Copies bytes both ways, with half-close and backpressure, for TCP tunnels and upgraded WebSockets."""

import asyncio
import logging
from collections.abc import Callable

from rawproxy.config.schema import Listener, Tunnel
from rawproxy.gateway.gateway import Gateway
from rawproxy.net.address import Origin
from rawproxy.net.connection import BACKPRESSURE, Connection
from rawproxy.net.dialler import explain
from rawproxy.net.listener import Socket
from rawproxy.net.protocol import ConnectionProtocol

log = logging.getLogger("rawproxy")

Filter = Callable[[bytes], bytes]  # A filter takes what one side has sent, and returns what to send to the other.


def listen_tunnel(gateway: Gateway, sock: Socket, current: Callable[[], tuple[Tunnel, Listener]]) -> None:
    """Serves a tunnel's listener. `current` is called for each client, so that a reload applies to the next one."""

    def make_protocol() -> ConnectionProtocol | None:
        return _NewClient(gateway, current()[0]) if gateway.has_room() else None

    gateway.accept(sock, make_protocol, lambda: current()[1].tls)


class Pipe:
    """Two joined connections. It counts as one of the gateway's connections and tunnels until it is dropped."""

    def __init__(
        self,
        gateway: Gateway,
        on_end: Callable[[], None] = lambda: None,
        on_left_alone: Callable[[Connection], None] = lambda connection: None,
    ) -> None:
        """`on_left_alone` is given a connection whose other side will send no more, while it can still be told why."""
        self.connections: list[Connection] = []  # The client's connection comes first.
        self._gateway = gateway
        self._on_end = on_end
        self._on_left_alone = on_left_alone
        self._open_directions = 2
        gateway.connections.add(self)
        gateway.tunnels.add(self)

    def join(
        self,
        client: Connection,
        upstream: Connection,
        to_client: bytes,
        to_upstream: bytes,
        from_client: Filter | None = None,
        from_upstream: Filter | None = None,
    ) -> None:
        """Takes over both connections, and sends each the bytes that were waiting for it, unfiltered."""
        self.connections = [client, upstream]
        client.set_protocol(_PipeEnd(self, client, upstream, from_client))
        upstream.set_protocol(_PipeEnd(self, upstream, client, from_upstream))
        for connection, other, waiting in ((client, upstream, to_client), (upstream, client, to_upstream)):
            connection.send_timeout = self._gateway.limits.send_timeout
            if waiting:
                connection.write(waiting)
            other.set_paused(BACKPRESSURE, connection.blocked)

    def note_blocked(self, connection: Connection) -> None:
        """Counts what waits for a slow side, which can be much if a filter has gathered a whole message."""
        self._gateway.memory.count_send_buffer(connection)

    def note_left_alone(self, connection: Connection) -> None:
        if self in self._gateway.tunnels:
            self._on_left_alone(connection)

    def close_one_direction(self) -> None:
        self._open_directions -= 1
        if not self._open_directions:
            self.drop()

    def drop(self) -> None:
        """Closes both connections. What one side said before it went still reaches the other."""
        if self not in self._gateway.tunnels:
            return
        self._gateway.tunnels.discard(self)
        self._gateway.connections.discard(self)
        for connection in self.connections:
            connection.close(linger=True)
        self._on_end()
        # The callbacks may refer back to this pipe, and such a cycle is freed only by the garbage collector.
        del self._on_end, self._on_left_alone

    def crash(self, error: Exception) -> None:
        log.error("a tunnel failed", exc_info=error)
        self.drop()


class _PipeEnd(ConnectionProtocol):
    """The protocol of one of a pipe's two connections. It passes whatever happens there to the other."""

    __slots__ = ("_filter", "_other", "_own", "_pipe")

    def __init__(self, pipe: Pipe, own: Connection, other: Connection, data_filter: Filter | None) -> None:
        self._pipe = pipe
        self._own = own
        self._other = other
        self._filter = data_filter

    def data_received(self, data: bytes) -> None:
        if self._filter is None or (data := self._filter(data)):
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()
        self._pipe.note_blocked(self._own)

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def eof_received(self) -> bool:
        self._pipe.note_left_alone(self._other)
        self._other.write_eof()
        self._pipe.close_one_direction()
        return True

    def connection_lost(self, error: Exception | None) -> None:
        self._pipe.note_left_alone(self._other)
        self._pipe.drop()

    def crash(self, error: Exception) -> None:
        self._pipe.crash(error)


class _NewClient(ConnectionProtocol):
    """The protocol of a tunnel's client during its handshake and our dialling, each of which has a deadline."""

    def __init__(self, gateway: Gateway, tunnel: Tunnel) -> None:
        self._gateway = gateway
        self._tunnel = tunnel
        self._pipe = Pipe(gateway, on_end=self._stop_waiting)
        self._dial: asyncio.Task[None] | None = None
        self._early_data = bytearray()
        self._early_eof = False

    def handshake_started(self, transport: asyncio.BaseTransport) -> None:
        self._wait(transport, self._gateway.limits.head_timeout)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wait(transport, self._tunnel.connect_timeout)
        self._dial = asyncio.create_task(self._dial_upstream())

    def data_received(self, data: bytes) -> None:
        self._early_data += data
        self._pipe.connections[0].pause_reading()

    def eof_received(self) -> bool:
        self._early_eof = True
        return True

    def connection_lost(self, error: Exception | None) -> None:
        self._pipe.drop()

    def on_alarm(self, now: float) -> None:
        if self._dial is not None:
            log.warning("a tunnel had no connection to %s in time (timeouts.connect)", self._tunnel.to)
        self._pipe.drop()

    def crash(self, error: Exception) -> None:
        self._pipe.crash(error)

    def _wait(self, transport: asyncio.BaseTransport, seconds: float) -> None:
        assert isinstance(transport, Connection)
        self._pipe.connections = [transport]
        self._gateway.timers.set_alarm(self, self._gateway.timers.now() + seconds)

    def _stop_waiting(self) -> None:
        self._gateway.timers.clear_alarm(self)
        if self._dial is not None:
            self._dial.cancel()

    async def _dial_upstream(self) -> None:
        try:
            await self._gateway.network.dialler.dial(Origin(self._tunnel.to), _NewUpstream(self))
        except OSError as error:
            log.warning("a tunnel could not connect to %s: %s", self._tunnel.to, explain(error))
            self._pipe.drop()

    def join(self, upstream: Connection) -> None:
        client = self._pipe.connections[0]
        self._dial = None
        self._stop_waiting()
        self._pipe.join(client, upstream, b"", bytes(self._early_data))
        self._early_data.clear()
        if self._early_eof:
            client.get_protocol().eof_received()


class _NewUpstream(ConnectionProtocol):
    """Hands the upstream's connection to the pipe as soon as it is made, so that none of its data is missed."""

    def __init__(self, client: _NewClient) -> None:
        self._client = client

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, Connection)
        self._client.join(transport)

    def crash(self, error: Exception) -> None:
        self._client.crash(error)
