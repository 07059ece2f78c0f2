"""Reads a request's whole body and inflates it, within limits.body and limits.bodies."""

import asyncio
import io

from rawproxy.gateway.memory import Share
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.net.turns import Turns
from rawproxy.wire.compressed import DECOMPRESSORS, inflate
from rawproxy.wire.heads import Request


class Upload:
    __slots__ = ("_coding", "_gathered", "_max_bytes", "_share", "received")

    def __init__(self, request: Request, max_bytes: int, share: Share) -> None:
        """Raises Refused if the head alone shows that the body is too large, or in an encoding that we lack."""
        self._coding = request.headers.get("content-encoding", "").lower()
        if self._coding not in DECOMPRESSORS and request.tokens("content-encoding") - {"identity"}:
            raise Refused(Code.BAD_REQUEST, "a compressed request's Content-Encoding must be gzip or zstd")
        check_size(request.length or 0, max_bytes)
        self.received: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._gathered = io.BytesIO()  # Unlike a bytearray, BytesIO hands over its bytes without a copy.
        self._max_bytes = max_bytes
        self._share = share

    def add(self, data: bytes) -> None:
        """Keeps the next piece of the body. Raises Refused if there is no room for it."""
        check_size(self._gathered.tell() + len(data), self._max_bytes)
        self._share.take(len(data))
        self._gathered.write(data)

    async def whole(self, turns: Turns) -> bytes:
        """Returns the body, once all of it has come. Raises Refused if it cannot be inflated."""
        if self._coding in DECOMPRESSORS:
            await self._inflate(turns)
        return self._gathered.getvalue()

    async def _inflate(self, turns: Turns) -> None:
        """Inflates the body a piece at a time, and lets other streams run between the pieces."""
        compressed = self._gathered.getvalue()
        self._gathered = io.BytesIO()
        try:
            for step, piece in enumerate(inflate(compressed, self._coding)):
                self.add(piece)
                self._share.take(len(piece))  # Each piece is counted twice, since zstd's window can hold a copy of it.
                if step:
                    await turns.wait()
        except ValueError as error:
            raise Refused(Code.BAD_REQUEST, f"the request's {self._coding} body {error}") from None
        self._share.give_back(len(compressed) + self._gathered.tell())


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise Refused(Code.TOO_LARGE, f"the request's body is over {max_bytes} bytes (limits.body)")
