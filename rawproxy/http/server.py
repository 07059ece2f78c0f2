"""Accepts clients up to the connection limit, and keeps track of which connections are idle."""

import ssl
from collections.abc import Callable

from rawproxy.http.downstream import App, Counted, Downstream, ServerLimits
from rawproxy.net.listener import Acceptor, Socket, descriptor_limit
from rawproxy.net.protocol import ConnectionProtocol
from rawproxy.net.timers import Timers
from rawproxy.net.tls import Tls
from rawproxy.wire.heads import response_head

RESERVED_DESCRIPTORS = 64  # These are for listeners, the store, name lookups and the files that a reload reads.
MAX_SURPLUS = 32  # This many connections past the limit are kept just long enough to be sent a proper 503.

_FULL = response_head(503, [("Retry-After", "1"), ("Connection", "close"), ("Content-Length", "0")])

# Returns the TLS context, if any. It is called for each client, so that a reload takes effect.
TlsSource = Callable[[], ssl.SSLContext | None]


class Server:
    def __init__(self, timers: Timers, limits: ServerLimits) -> None:
        self.timers = timers
        self.limits = limits
        self.draining = False  # While it is set, responses say `Connection: close`.
        self.connections: set[Counted] = set()  # These count against limits.connections.
        self.idle: dict[Downstream, None] = {}  # The connections that are between requests, the oldest first.
        # Returns whether to leave the next client to another worker. Set it before calling `listen`.
        self.gives_way: Callable[[], bool] = lambda: False
        self._acceptors: list[Acceptor] = []

    @property
    def capacity(self) -> int:
        """How many clients there may be. Each needs a second descriptor for its upstream."""
        return min(self.limits.connections, (descriptor_limit() - RESERVED_DESCRIPTORS - MAX_SURPLUS) // 2)

    def has_room(self) -> bool:
        """Whether there is room for one more client. To make room, it closes the one that has been idle longest."""
        capacity = self.capacity
        if len(self.connections) >= capacity and self.idle:
            next(iter(self.idle)).close()
        return len(self.connections) < capacity

    def listen(self, sock: Socket, app: App, tls: TlsSource = lambda: None) -> None:
        self.accept(sock, lambda: self._make_downstream(app), tls, b"" if tls() else _FULL)

    def accept(
        self, sock: Socket, make_protocol: Callable[[], ConnectionProtocol | None], tls: TlsSource, refusal: bytes = b""
    ) -> None:
        """Accepts clients on `sock`. One for which `make_protocol` returns None is sent `refusal` and closed."""

        def protocol_and_tls() -> tuple[ConnectionProtocol, Tls | None] | None:
            protocol = make_protocol()
            if protocol is None:
                return None
            context = tls()
            return protocol, Tls(context) if context else None

        self._acceptors.append(Acceptor(self.timers, sock, protocol_and_tls, refusal, self.gives_way))

    def close(self) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        self._acceptors.clear()
        for downstream in list(self.idle):
            downstream.close()

    def _make_downstream(self, app: App) -> Downstream | None:
        surplus = not self.has_room()
        if surplus and len(self.connections) >= self.capacity + MAX_SURPLUS:
            return None
        return Downstream(self, app, surplus)
