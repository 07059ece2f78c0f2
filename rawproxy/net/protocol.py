"""The base of our `asyncio.Protocol`s, with the two things that our transport tells them beyond asyncio's contract."""

import asyncio

from rawproxy.net.timers import Timed


class ConnectionProtocol(asyncio.Protocol, Timed):
    """If one of its callbacks raises, the transport calls its `crash`, which can still answer the peer."""

    __slots__ = ()

    def handshake_started(self, transport: asyncio.BaseTransport) -> None:
        """A TLS handshake has begun. `connection_made` follows if it succeeds, and `connection_lost` in any case.

        asyncio hides a handshake from the protocol. We need to count a client against our limits from its first byte.
        """


# It stands in while a connection has no user, or once its user has moved on to another connection.
NO_PROTOCOL = ConnectionProtocol()
