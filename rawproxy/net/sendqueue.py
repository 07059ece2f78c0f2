"""Queues the bytes that a socket would not take yet. Most connections never have any, and so have no queue."""

import socket
from collections import deque

from rawproxy.net.tls import Tls

READY_BYTES = 64 * 1024  # While fewer bytes than this are ready to send, another slice is made ready.
SLICE_BYTES = 256 * 1024


class SendQueue:
    """One connection's unsent bytes. A large write is copied and encrypted in slices, as the peer takes it."""

    __slots__ = ("_backlog", "_backlog_bytes", "_ending", "_ready", "_tls", "made_progress")

    def __init__(self, tls: Tls | None) -> None:
        self.made_progress = False  # Whether the socket has taken any bytes since this flag was last cleared.
        self._tls = tls
        # The next bytes to send, already encrypted if there is TLS. This buffer is never empty while there is a
        # backlog.
        self._ready = bytearray()
        self._backlog: deque[memoryview] = deque()  # The bytes that follow `_ready`, which are not encrypted yet.
        self._backlog_bytes = 0
        self._ending = False

    def __len__(self) -> int:
        return len(self._ready) + self._backlog_bytes

    def add_raw(self, data: bytes | memoryview) -> None:
        """Adds bytes that are encrypted already, or need not be. There must be no backlog."""
        self._ready += data

    def add(self, *pieces: bytes | memoryview) -> None:
        self._backlog.extend(map(memoryview, filter(None, pieces)))
        self._backlog_bytes += sum(map(len, pieces))
        self._refill()

    def end_tls(self) -> None:
        """Arranges for close_notify to follow all that was added."""
        self._ending = True
        self._refill()

    def send(self, sock: socket.socket) -> None:
        """Sends what the socket takes in one system call. Raises OSError."""
        del self._ready[: sock.send(self._ready)]
        self.made_progress = True
        self._refill()

    def _refill(self) -> None:
        tls = self._tls
        backlog = self._backlog
        while backlog and len(self._ready) < READY_BYTES:
            piece = backlog.popleft()
            if len(piece) > SLICE_BYTES:
                backlog.appendleft(piece[SLICE_BYTES:])
                piece = piece[:SLICE_BYTES]
            self._backlog_bytes -= len(piece)
            self._ready += piece if tls is None else tls.encrypt(piece)
        if self._ending and tls is not None and not backlog:
            self._ending = False
            self._ready += tls.close_notify()
