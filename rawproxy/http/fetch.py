"""Makes one small GET request, for the gateway's own needs."""

import asyncio

from rawproxy.http.upstream import Fault, Network, Receiver, Upstream
from rawproxy.net.address import Origin
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timed
from rawproxy.wire.body import Body
from rawproxy.wire.heads import Response

MAX_HEAD_BYTES = 64 * 1024


class Fetch(Receiver, Timed):
    def __init__(self, network: Network, origin: Origin, head: bytes, max_bytes: int, timeout_s: float) -> None:
        """Starts the request. The future `body` gets the body of a 200 response, or None after any failure."""
        self.body: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        self._head = head
        self._max_bytes = max_bytes
        self._received = bytearray()
        self._timers = network.timers
        self._timers.set_alarm(self, self._timers.now() + timeout_s)
        self._upstream = Upstream(network, self, origin, "GET", MAX_HEAD_BYTES)
        self._upstream.connect(fresh=True)

    def on_connected(self, connection: Connection) -> None:
        connection.write(self._head)

    def on_response(self, response: Response) -> None:
        if response.status != 200:
            self._end(None)

    def on_payload(self, payload: bytes) -> None:
        self._received += payload
        if len(self._received) > self._max_bytes:
            self._end(None)

    def on_complete(self, body: Body) -> None:
        self._end(bytes(self._received))

    def on_broken(self, fault: Fault, message: str) -> None:
        self._end(None)

    def on_alarm(self, now: float) -> None:
        self._end(None)

    def _end(self, body: bytes | None) -> None:
        self._timers.clear_alarm(self)
        self._upstream.close()
        self.body.set_result(body)
