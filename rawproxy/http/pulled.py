"""One request with no body, whose response a task reads piece by piece. It is for calls that need no speed."""

import asyncio

from rawproxy.http.upstream import Fault, Network, Receiver, Upstream
from rawproxy.net.address import Origin
from rawproxy.net.connection import Connection
from rawproxy.wire.body import Body
from rawproxy.wire.heads import Response

PAUSE_AT_BYTES = 64 * 1024


class PulledResponse(Receiver):
    """A response that must be closed after use. `head` and `read` raise ConnectionError, and have no timeout."""

    def __init__(self, network: Network, origin: Origin, method: str, head: bytes, max_head: int) -> None:
        self._head = head
        self._response: Response | None = None
        self._unread = bytearray()
        self._is_complete = False
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._upstream = Upstream(network, self, origin, method, max_head)
        self._upstream.connect()

    async def head(self) -> Response:
        while self._response is None:
            await self._wait()
        return self._response

    async def read(self) -> bytes:
        """Returns more of the body, or empty bytes at its end."""
        while not self._unread and not self._is_complete:
            await self._wait()
        data = bytes(self._unread)
        self._unread.clear()
        self._upstream.pause(False)
        return data

    def close(self) -> None:
        self._upstream.close()

    async def _wait(self) -> None:
        if self._error is not None:
            raise self._error
        self._news.clear()
        await self._news.wait()

    def on_connected(self, connection: Connection) -> None:
        connection.write(self._head)

    def on_response(self, response: Response) -> None:
        self._response = response
        self._news.set()

    def on_payload(self, payload: bytes) -> None:
        self._unread += payload
        self._news.set()
        if len(self._unread) > PAUSE_AT_BYTES:
            self._upstream.pause(True)

    def on_complete(self, body: Body) -> None:
        self._is_complete = True
        self._upstream.pause(False)
        self._upstream.close(reuse=True)
        self._news.set()

    def on_broken(self, fault: Fault, message: str) -> None:
        if self._upstream.stale:
            self._upstream.connect(fresh=True)
        else:
            self.crash(ConnectionError(message))

    def crash(self, error: Exception) -> None:
        self._error = error
        self._news.set()
