"""What the checks share: a scripted upstream, a client, and the few pieces of HTTP that they write."""

import asyncio
import contextlib
import json
import os
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import uvloop

from bench.peers import Site, rawproxy_command, rawproxy_config
from bench.processes import LOAD_CORE, Meter, serving

Result = TypeVar("Result")

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
READ_BYTES = 256 * 1024
GONE = (OSError, EOFError)  # These mean that the other side has left.


@dataclass(frozen=True)
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def send(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(data)
        await self.writer.drain()

    async def read_head(self) -> bytes:
        return await self.reader.readuntil(b"\r\n\r\n")

    async def read_body(self, head: bytes) -> AsyncIterator[bytes]:
        """Yields the body piece by piece, and raises EOFError if it is cut."""
        if b"\r\ntransfer-encoding: chunked" not in head.lower():
            length = re.search(rb"\r\ncontent-length: *(\d+)", head.lower())
            async for piece in self._read_exactly(int(length[1]) if length else 0):
                yield piece
            return
        size = 1
        while size:
            size = int(await self.reader.readuntil(b"\r\n"), 16)
            async for piece in self._read_exactly(size):
                yield piece
            if await self.reader.readexactly(2) != b"\r\n":
                raise ValueError("a chunk does not end in CRLF")

    async def read_whole_body(self, head: bytes) -> bytes:
        return b"".join([piece async for piece in self.read_body(head)])

    async def _read_exactly(self, length: int) -> AsyncIterator[bytes]:
        while length:
            if not (piece := await self.reader.read(min(length, READ_BYTES))):
                raise EOFError
            length -= len(piece)
            yield piece

    def abort(self) -> None:
        self.writer.transport.abort()


async def connect(site: Site) -> Connection:
    return Connection(*await asyncio.open_connection("127.0.0.1", site.port, ssl=site.client_tls, limit=READ_BYTES))


@contextlib.asynccontextmanager
async def upstream(
    site: Site, answer: Callable[[Connection, bytes], Awaitable[None]]
) -> AsyncIterator[set[Connection]]:
    """Serves until the block ends, and yields its open connections. `answer` gets each request's head."""
    connections: set[Connection] = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(connection := Connection(reader, writer))
        with contextlib.suppress(*GONE, asyncio.CancelledError):
            while not writer.is_closing():
                await answer(connection, await connection.read_head())
        connections.remove(connection)
        writer.close()

    tls = None
    if site.pem:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(site.pem)
    server = await asyncio.start_server(serve, "127.0.0.1", site.upstream_port, ssl=tls, limit=READ_BYTES)
    try:
        yield connections
    finally:
        server.close()
        for connection in list(connections):
            connection.abort()


@contextlib.contextmanager
def rawproxy_at(site: Site, config: dict[str, Any] | None = None) -> Iterator[Meter]:
    with serving(rawproxy_command(config or rawproxy_config(site), site), site.port, site.folder / "log") as proxy:
        # We send one request first, so that the memory and descriptors which the proxy takes once are not counted
        # later.
        run_load(_ask_for_models(site))
        yield proxy


async def _ask_for_models(site: Site) -> None:
    connection = await connect(site)
    await connection.send(request_head("GET", "/v1/models", 0, "Connection: close\r\n"))
    await connection.read_whole_body(await connection.read_head())
    connection.abort()


def run_load(load: Coroutine[Any, Any, Result]) -> Result:
    """Runs `load`, and keeps this process off the proxy's core meanwhile."""
    os.sched_setaffinity(0, {LOAD_CORE})
    return uvloop.run(load)


def request_head(method: str, path: str, length: int, headers: str = "") -> bytes:
    fields = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n{headers}"
    return f"{method} {path} HTTP/1.1\r\n{fields}\r\n".encode()


def chat_request(path: str, prompt: str, headers: str = "", model: str = "rig") -> bytes:
    document = {"model": model, "stream": True, "max_tokens": 99999, "messages": [{"role": "user", "content": prompt}]}
    body = json.dumps(document).encode()
    return request_head("POST", path, len(body), headers) + body


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def frame(delta: dict[str, Any], finish: str | None = None, **more: Any) -> bytes:
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    document = {
        "id": "chatcmpl-1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "rig",
        "choices": [choice],
    }
    return b"data: %b\n\n" % json.dumps(document | more, ensure_ascii=False, separators=(",", ":")).encode()


OPENING = STREAM_HEAD + chunk(frame({"role": "assistant", "content": ""}))
ENDING = chunk(frame({}, "stop") + b"data: [DONE]\n\n") + LAST_CHUNK
