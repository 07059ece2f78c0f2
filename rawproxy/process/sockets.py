"""The listening sockets of a config: bound once at start, shared by the workers, and cleared away at exit."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from rawproxy.config.schema import Config, Listener
from rawproxy.net.listener import Socket, bind, bound_address


class StartError(Exception):
    """Why the process cannot start, in one line."""


@dataclass(frozen=True, slots=True)
class Sockets:
    """The bound sockets. Each list is in the order of the config's listeners or tunnels."""

    http: list[Socket]
    tunnels: list[Socket]
    admin: Socket | None

    def urls(self, config: Config) -> list[str]:
        return [_url(sock, listener) for sock, listener in zip(self.http, config.listeners, strict=True)]

    def describe(self, config: Config) -> Iterator[str]:
        """Yields the start-up lines that say where we listen.

        `listening on` comes last, so that a script which waits for that line has already seen the others.
        """
        if self.admin and config.admin:
            yield f"admin on {_url(self.admin, config.admin)}"
        for sock, tunnel in zip(self.tunnels, config.tunnels, strict=True):
            yield f"tunnel on {bound_address(sock)} to {tunnel.to}"
        yield f"listening on {', '.join(self.urls(config))}"


def bind_all(config: Config, cleanup: contextlib.ExitStack) -> Sockets:
    """Binds every address in the config. Raises StartError."""
    return Sockets(
        [_bind(listener, cleanup) for listener in config.listeners],
        [_bind(listener, cleanup) for tunnel in config.tunnels for listener in tunnel.listeners],
        _bind(config.admin, cleanup) if config.admin else None,
    )


def _bind(listener: Listener, cleanup: contextlib.ExitStack) -> Socket:
    address = listener.address
    try:
        sock = cleanup.enter_context(bind(address))
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise StartError(f"cannot listen on {address}: {reason}") from None
    if address.unix is not None:
        cleanup.callback(_remove_own_file, address.unix, os.stat(address.unix))
    return sock


def _remove_own_file(path: str, made: os.stat_result) -> None:
    """Removes a Unix socket's file, unless a new process has put its own there while this one drained.

    The new file may reuse the old one's inode number, so the times are compared too.
    """
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if (found.st_ino, found.st_mtime_ns) == (made.st_ino, made.st_mtime_ns):
            os.unlink(path)


def _url(sock: Socket, listener: Listener) -> str:
    address = bound_address(sock)
    return str(address) if address.unix else f"{'https' if listener.tls else 'http'}://{address}"
