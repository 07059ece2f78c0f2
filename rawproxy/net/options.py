"""The socket options that we set."""

import contextlib
import socket
import struct

KEEPALIVE_IDLE_S = 60

_KEEPALIVE_IDLE = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE")  # noqa: B009  # That is macOS's name.
_NO_LINGER = struct.pack("ii", 1, 0)


def tune(sock: socket.socket) -> None:
    """Makes a socket non-blocking, and sets TCP_NODELAY and keep-alive, which accepted sockets then inherit."""
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, _KEEPALIVE_IDLE, KEEPALIVE_IDLE_S)


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
