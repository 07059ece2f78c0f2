"""The base class of our protocols. It adds two callbacks to asyncio's: `handshake_started` and `crash`."""

import asyncio

from rawproxy.net.timers import Timed


class ConnectionProtocol(asyncio.Protocol, Timed):
    """A protocol for a `Connection`. If a callback raises, the connection calls `crash`, which may answer the peer."""

    __slots__ = ()

    def handshake_started(self, transport: asyncio.BaseTransport) -> None:
        """A TLS handshake has begun. `connection_made` follows if it succeeds, and `connection_lost` in any case.

        asyncio hides a handshake from the protocol. We need to count a client against our limits from its first byte.
        """


# The protocol of a connection that has no user yet, or whose user has moved on to another connection.
NO_PROTOCOL = ConnectionProtocol()
