"""Bytes both ways, with half-close and backpressure: TCP tunnels, and what a WebSocket upgrade becomes."""

import asyncio
import logging
from collections.abc import Callable

from rawproxy.config.schema import Listener, Tunnel
from rawproxy.gateway.gateway import Gateway
from rawproxy.net.address import Origin
from rawproxy.net.connection import BACKPRESSURE, Connection, Owner
from rawproxy.net.dialler import explain
from rawproxy.net.listener import Socket

log = logging.getLogger("rawproxy")


def listen_tunnel(gateway: Gateway, sock: Socket, current: Callable[[], tuple[Tunnel, Listener]]) -> None:
    """`current` is asked for each client, so that a reload applies."""

    def welcome() -> Owner | None:
        return _TunnelPipe(gateway, current()[0]) if gateway.has_room() else None

    gateway.accept(sock, welcome, lambda: current()[1].tls)


class _End(Owner):
    """Owns one of a pipe's two connections, and passes what happens on it to the other."""

    __slots__ = ("_other", "_pipe")

    def __init__(self, pipe: "Pipe", other: Connection) -> None:
        self._pipe = pipe
        self._other = other

    def on_data(self, data: bytes) -> None:
        self._other.write(data)

    def on_blocked(self, blocked: bool) -> None:
        self._other.hold(BACKPRESSURE, blocked)

    def on_eof(self) -> None:
        self._other.write_eof()
        self._pipe.on_half_closed()

    def on_lost(self) -> None:
        self._pipe.on_lost()

    def crash(self, error: Exception) -> None:
        self._pipe.crash(error)


class Pipe(Owner):
    """Counts as one of the gateway's connections and tunnels until `on_lost` ends it."""

    def __init__(self, gateway: Gateway, on_end: Callable[[], None] = lambda: None) -> None:
        self._gateway = gateway
        self._on_end = on_end
        self._connections: list[Connection] = []
        self._open_directions = 2
        gateway.connections.add(self)
        gateway.tunnels.add(self)

    def join(self, client: Connection, upstream: Connection, to_client: bytes, to_upstream: bytes) -> None:
        self._connections = [client, upstream]
        client.owner, upstream.owner = _End(self, upstream), _End(self, client)
        for connection, other, waiting in ((client, upstream, to_client), (upstream, client, to_upstream)):
            connection.send_timeout = self._gateway.limits.send_timeout
            if waiting:
                connection.write(waiting)
            other.hold(BACKPRESSURE, connection.blocked)

    def on_half_closed(self) -> None:
        self._open_directions -= 1
        if not self._open_directions:
            self.on_lost()

    def on_lost(self) -> None:
        gateway = self._gateway
        if self not in gateway.tunnels:
            return
        gateway.tunnels.discard(self)
        gateway.connections.discard(self)
        gateway.timers.clear_alarm(self)
        for connection in self._connections:
            connection.close(linger=True)  # what one side said before it went still reaches the other
        self._on_end()

    def crash(self, error: Exception) -> None:
        log.error("a tunnel failed", exc_info=error)
        self.on_lost()


class _TunnelPipe(Pipe):
    """Owns the client itself through the handshake and the dialling, each of which has a deadline."""

    def __init__(self, gateway: Gateway, tunnel: Tunnel) -> None:
        super().__init__(gateway)
        self._tunnel = tunnel
        self._dial: asyncio.Task[None] | None = None
        self._early = bytearray()
        self._early_eof = False

    def on_open(self, connection: Connection) -> None:
        """Comes twice: for the client, then for the upstream."""
        if self not in self._gateway.tunnels:
            connection.abort()  # a shutdown came between accepting it and now
        elif self._connections:
            self._on_upstream(connection)
        else:
            self._connections.append(connection)
            self._allow(self._gateway.limits.head_timeout)
            if not connection.secure:
                self.on_secured()

    def on_secured(self) -> None:
        self._allow(self._tunnel.connect_timeout)
        self._dial = asyncio.create_task(self._dial_upstream())

    def on_data(self, data: bytes) -> None:
        self._early += data
        self._connections[0].hold(BACKPRESSURE)

    def on_eof(self) -> None:
        self._early_eof = True
        if self._dial is None:
            self.on_lost()  # in the middle of the handshake

    def on_alarm(self, now: float) -> None:
        if self._dial is not None:
            log.warning("a tunnel had no connection to %s in time (timeouts.connect)", self._tunnel.to)
        self.on_lost()

    def on_lost(self) -> None:
        if self._dial is not None:
            self._dial.cancel()
        super().on_lost()

    def _allow(self, seconds: float) -> None:
        self._gateway.timers.set_alarm(self, self._gateway.timers.now() + seconds)

    async def _dial_upstream(self) -> None:
        try:
            await self._gateway.network.dialler.dial(Origin(self._tunnel.to), self)
        except OSError as error:
            log.warning("a tunnel could not connect to %s: %s", self._tunnel.to, explain(error))
            self.on_lost()

    def _on_upstream(self, upstream: Connection) -> None:
        client, self._dial = self._connections[0], None
        self._gateway.timers.clear_alarm(self)
        self.join(client, upstream, b"", bytes(self._early))
        self._early.clear()
        if self._early_eof:
            client.owner.on_eof()
