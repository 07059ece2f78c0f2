"""Keeps idle upstream connections, in a stack for each origin. The newest is reused, as the likeliest to be alive."""

import math

from msgspec import Struct

from rawproxy.net.address import Origin
from rawproxy.net.connection import BACKPRESSURE, BATCHING, Connection
from rawproxy.net.protocol import NO_PROTOCOL, ConnectionProtocol
from rawproxy.net.timers import Timed, Timers
from rawproxy.wire.body import Body

MAX_IDLE = 512  # The limit is for all origins together.
# We close an idle connection before its server would. uvicorn and Node close one after 5 s, and TLS front ends after a
# minute or more.
IDLE_S = 4.0
IDLE_TLS_S = 30.0
LAST_CHUNK_S = 1.0  # How long we wait for the end of a body whose answer is complete.
MIN_SWEEP_GAP_S = 0.1  # The least time between checks for expired connections. Each check visits every idle connection.


class Pool(Timed):
    """The idle connections. One alarm serves them all, since most are taken again long before they would expire."""

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._ready: dict[Origin, dict[_Idle, None]] = {}
        self._all: set[_Idle] = set()
        self._alarm_at = math.inf

    def take(self, origin: Origin) -> Connection | None:
        """Returns an idle connection to `origin`, or None. The caller must set the connection's protocol at once."""
        while stack := self._ready.get(origin):
            idle, _ = stack.popitem()
            # We ask the kernel whether the connection is still open, since a busy loop learns late of a close, and a
            # POST that is sent on a dead connection cannot safely be sent again.
            if idle.connection.is_quiet():
                self._all.remove(idle)
                if not stack:
                    del self._ready[origin]
                return idle.connection
            idle.drop()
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
            self._keep_for(idle, LAST_CHUNK_S)

    def drop_tls_connections(self) -> None:
        """Closes the idle TLS connections after a reload. They would only keep the old config's contexts in memory."""
        for idle in [idle for idle in self._all if idle.origin.tls]:
            idle.drop()

    def close(self) -> None:
        for idle in list(self._all):
            idle.drop()
        self._set_alarm(math.inf)

    def on_alarm(self, now: float) -> None:
        for idle in [idle for idle in self._all if idle.expires_at <= now]:
            idle.drop()
        soonest = min((idle.expires_at for idle in self._all), default=math.inf)
        self._set_alarm(max(soonest, now + MIN_SWEEP_GAP_S))

    def _set_alarm(self, when: float) -> None:
        self._alarm_at = when
        self._timers.set_alarm(self, when)

    def _keep_for(self, idle: "_Idle", seconds: float) -> None:
        idle.expires_at = self._timers.now() + seconds
        if idle.expires_at < self._alarm_at:
            self._set_alarm(idle.expires_at)

    def _offer(self, idle: "_Idle") -> None:
        self._ready.setdefault(idle.origin, {})[idle] = None
        self._keep_for(idle, IDLE_TLS_S if idle.origin.tls else IDLE_S)

    def _forget(self, idle: "_Idle") -> None:
        self._all.discard(idle)
        idle.connection.set_protocol(NO_PROTOCOL)
        stack = self._ready.get(idle.origin, {})
        stack.pop(idle, None)
        if not stack:
            self._ready.pop(idle.origin, None)


class _Idle(Struct, ConnectionProtocol, eq=False):
    """The protocol of a pooled connection. It reads the end of the last response, and notices the upstream closing."""

    _pool: Pool
    origin: Origin
    connection: Connection
    _body: Body
    expires_at: float = math.inf

    def data_received(self, data: bytes) -> None:
        self._body.feed(data)
        self.check_body()

    def check_body(self) -> None:
        """Offers the connection for reuse once the last response has ended cleanly."""
        body = self._body
        if body.error or body.rest:
            # The body was malformed or had bytes after it, which could be taken for the next request's answer.
            self.drop()
        elif body.ended:
            self._pool._offer(self)

    def drop(self) -> None:
        self._pool._forget(self)
        self.connection.abort()

    def eof_received(self) -> None:
        self.drop()

    def connection_lost(self, error: Exception | None) -> None:
        self.drop()
