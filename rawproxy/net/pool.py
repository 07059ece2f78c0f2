"""Idle upstream connections: a stack for each origin, so that the newest, and likeliest to be alive, is taken."""

from rawproxy.net.address import Origin
from rawproxy.net.connection import BACKPRESSURE, BATCHING, Connection
from rawproxy.net.protocol import NO_PROTOCOL, ConnectionProtocol
from rawproxy.net.timers import Timers
from rawproxy.wire.body import Body

MAX_IDLE = 512  # This is for all origins together.
# We close first. uvicorn and Node close an idle connection after 5 s, and TLS front ends after a minute or more.
IDLE_S = 4.0
IDLE_TLS_S = 30.0
LAST_CHUNK_S = 1.0  # How long we wait for the end of a body whose answer is complete.


class Pool:
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._ready: dict[Origin, dict[_Idle, None]] = {}
        self._all: set[_Idle] = set()

    def take(self, origin: Origin) -> Connection | None:
        while stack := self._ready.get(origin):
            idle = next(reversed(stack))
            self._forget(idle)
            if idle.connection.is_quiet():  # A busy loop learns late of a close, and a POST cannot be sent again.
                return idle.connection
            idle.connection.abort()
        return None

    def give(self, origin: Origin, connection: Connection, body: Body) -> None:
        """Takes a connection whose response has been used. The end of its `body` may be yet to come."""
        if len(self._all) >= MAX_IDLE:
            connection.abort()
            return
        idle = _Idle(self, origin, connection, body)
        self._all.add(idle)
        connection.set_protocol(idle)
        connection.set_paused(BACKPRESSURE | BATCHING, False)
        if body.ended:
            idle.check_body()
        else:
            self._timers.set_alarm(idle, self._timers.now() + LAST_CHUNK_S)

    def drop_tls_connections(self) -> None:
        """Closes the idle TLS connections after a reload. They would only keep the old config's contexts in memory."""
        for idle in [idle for idle in self._all if idle.origin.tls]:
            idle.drop()

    def close(self) -> None:
        for idle in list(self._all):
            idle.drop()

    def _offer(self, idle: "_Idle") -> None:
        self._ready.setdefault(idle.origin, {})[idle] = None
        self._timers.set_alarm(idle, self._timers.now() + (IDLE_TLS_S if idle.origin.tls else IDLE_S))

    def _forget(self, idle: "_Idle") -> None:
        self._all.discard(idle)
        self._timers.clear_alarm(idle)
        idle.connection.set_protocol(NO_PROTOCOL)
        stack = self._ready.get(idle.origin, {})
        stack.pop(idle, None)
        if not stack:
            self._ready.pop(idle.origin, None)


class _Idle(ConnectionProtocol):
    """The protocol of a pooled connection. It reads the end of the last response, and notices the upstream closing."""

    __slots__ = ("_body", "_pool", "connection", "origin")

    def __init__(self, pool: Pool, origin: Origin, connection: Connection, body: Body) -> None:
        self.origin = origin
        self.connection = connection
        self._pool = pool
        self._body = body

    def data_received(self, data: bytes) -> None:
        self._body.feed(data)
        self.check_body()

    def check_body(self) -> None:
        """Offers the connection for reuse once the last response has ended cleanly."""
        body = self._body
        if body.error or body.rest:
            self.drop()  # These bytes would be taken for the next request's answer.
        elif body.ended:
            self._pool._offer(self)

    def drop(self) -> None:
        self._pool._forget(self)
        self.connection.abort()

    def eof_received(self) -> None:
        self.drop()

    def connection_lost(self, error: Exception | None) -> None:
        self.drop()

    def on_alarm(self, now: float) -> None:
        self.drop()
