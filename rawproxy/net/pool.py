"""Idle upstream connections: a stack for each origin, so that the newest, and likeliest to be alive, is taken."""

from rawproxy.net.address import Origin
from rawproxy.net.connection import BACKPRESSURE, BATCHING, NOBODY, Connection, Owner
from rawproxy.net.timers import Timers
from rawproxy.wire.body import Body

MAX_IDLE = 512  # in all
# Below the upstream's own limit: 5 s in uvicorn and Node, and a minute or more in what terminates TLS.
IDLE_S = 4.0
IDLE_TLS_S = 30.0
LAST_CHUNK_S = 1.0


class Pool:
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._ready: dict[Origin, dict[_Idle, None]] = {}
        self._all: set[_Idle] = set()

    def take(self, origin: Origin) -> Connection | None:
        while stack := self._ready.get(origin):
            idle = next(reversed(stack))
            self._forget(idle)
            if idle.connection.is_quiet():  # a busy loop learns late of a close, and a POST cannot be replayed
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
        connection.owner = idle
        connection.hold(BACKPRESSURE | BATCHING, False)
        if body.ended:
            idle.judge()
        else:
            self._timers.set_alarm(idle, self._timers.now() + LAST_CHUNK_S)

    def close(self) -> None:
        for idle in list(self._all):
            idle.on_lost()

    def _offer(self, idle: "_Idle") -> None:
        self._ready.setdefault(idle.origin, {})[idle] = None
        self._timers.set_alarm(idle, self._timers.now() + (IDLE_TLS_S if idle.origin.tls else IDLE_S))

    def _forget(self, idle: "_Idle") -> None:
        self._all.discard(idle)
        self._timers.clear_alarm(idle)
        idle.connection.owner = NOBODY
        stack = self._ready.get(idle.origin, {})
        stack.pop(idle, None)
        if not stack:
            self._ready.pop(idle.origin, None)


class _Idle(Owner):
    __slots__ = ("_body", "_pool", "connection", "origin")

    def __init__(self, pool: Pool, origin: Origin, connection: Connection, body: Body) -> None:
        self.origin = origin
        self.connection = connection
        self._pool = pool
        self._body = body

    def on_data(self, data: bytes) -> None:
        self._body.feed(data)
        self.judge()

    def judge(self) -> None:
        body = self._body
        if body.error or body.rest:
            self.on_lost()  # these bytes would be taken for the next request's answer
        elif body.ended:
            self._pool._offer(self)

    def on_lost(self) -> None:
        self._pool._forget(self)
        self.connection.abort()

    on_eof = on_lost

    def on_alarm(self, now: float) -> None:
        self.on_lost()
