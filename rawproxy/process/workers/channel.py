"""Messages between the main process and a worker. When either process ends, for any reason, the other reads EOF.

Messages are pickled, because msgpack refuses the lone surrogates that a record may hold. Pickle is safe here, since
both ends are this program.
"""

import asyncio
import contextlib
import pickle
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TypeVar

import msgspec

from rawproxy.config.schema import FileContents
from rawproxy.net.listener import Socket

LENGTH_BYTES = 4
MAX_UNSENT_BYTES = 8 * 1024 * 1024

Message = TypeVar("Message")


class Order(msgspec.Struct):
    """What the main process tells a worker to do."""

    reload: FileContents | None = None  # The files of a config that the main process has accepted.
    drain_s: float | None = None  # Drain, and end within this time.
    revoked_files: frozenset[Path] = frozenset()  # The tokens from these files are no longer valid.


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, sock: Socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=sock))

    def send(self, message: object) -> bool:
        """Sends a message at once. Returns False, having sent nothing, if the peer has gone or is far behind."""
        if self._writer.is_closing() or self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            return False
        self._write(message)
        return True

    def send_regardless(self, message: object) -> None:
        """Sends a rare message that must not be lost, however far behind the peer is."""
        if not self._writer.is_closing():
            self._write(message)

    async def send_when_ready(self, message: object) -> bool:
        """Sends a message once the peer has caught up. Returns False, having sent nothing, if the peer has gone."""
        try:
            await self._writer.drain()
        except ConnectionError:
            return False
        if self._writer.is_closing():
            return False
        self._write(message)
        return True

    def _write(self, message: object) -> None:
        data = pickle.dumps(message)
        self._writer.write(len(data).to_bytes(LENGTH_BYTES) + data)

    async def messages(self, kind: type[Message]) -> AsyncIterator[Message]:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
                message = pickle.loads(await self._reader.readexactly(length))
                assert isinstance(message, kind)
                yield message

    async def close(self, patience_s: float) -> None:
        self._writer.close()
        with contextlib.suppress(OSError):  # TimeoutError is an OSError, so it is suppressed too.
            await asyncio.wait_for(self._writer.wait_closed(), patience_s)
