"""Opens connections: name lookup, TCP, an egress proxy's CONNECT, and TLS. The caller sets the deadline."""

import asyncio
import errno
import os
import socket
import ssl

from rawproxy.net.address import Address, EgressProxy, Origin
from rawproxy.net.connection import Connection
from rawproxy.net.dns import Destination, Resolver
from rawproxy.net.options import tune
from rawproxy.net.protocol import ConnectionProtocol
from rawproxy.net.sessions import Sessions
from rawproxy.net.timers import Timers
from rawproxy.wire.heads import BadHead, HeadSplitter, parse_response, request_head

# If an address has not connected after this long, the next is dialled too, as RFC 8305 §5 advises.
NEXT_ADDRESS_S = 0.25
MAX_PROXY_HEAD_BYTES = 16 * 1024
_CERTIFICATE_ALERTS = ("CERTIFICATE_REQUIRED", "UNKNOWN_CA", "BAD_CERTIFICATE", "CERTIFICATE_EXPIRED")
# These are OpenSSL's codes for a certificate whose authority is unknown. `ca_file` cures no other fault.
_UNKNOWN_AUTHORITY = (2, 18, 19, 20, 21)


def explain(error: Exception | None) -> str:
    """Says in a few words why a connection failed."""
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = "; a private authority goes in ca_file" if error.verify_code in _UNKNOWN_AUTHORITY else ""
        return f"its certificate was not trusted ({error.verify_message}){advice}"
    if isinstance(error, ssl.SSLError) and (error.reason or "").endswith(_CERTIFICATE_ALERTS):
        return f"it wants a certificate that it trusts from us ({error.reason}); one goes in client_cert"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error or "the connection closed")


class Dialler:
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._resolver = Resolver(timers)
        self.sessions = Sessions()

    async def dial(self, origin: Origin, protocol: ConnectionProtocol) -> Connection:
        """Connects, or raises OSError. Cancelling it leaves nothing open.

        `protocol` hears nothing unless this succeeds, and then gets `connection_made` before any data.
        """
        sock = await self._connect(origin.proxy.address if origin.proxy else origin.destination)
        tls = self.sessions.begin(origin, self._timers.now()) if origin.tls else None
        opening = _Opening(protocol)
        connection = Connection(self._timers, sock, opening, tls)
        try:
            if origin.proxy:
                await _ask_proxy(sock, origin.proxy, origin.destination)
            connection.start()
            await opening.done
        except BaseException:
            opening.abandon(connection)
            # Both refer to the error, whose traceback holds this frame. That cycle would keep the TLS state in memory.
            del opening, connection
            raise
        if tls is not None:
            self.sessions.note_handshake(origin, tls, self._timers.now())
        return connection

    async def _connect(self, address: Address) -> socket.socket:
        if address.unix is not None:
            return await _connect_to((socket.AF_UNIX, address.unix))
        destinations = await self._resolver.resolve(address.host, address.port)
        return await (_connect_to(destinations[0]) if len(destinations) == 1 else _race(destinations))


async def _connect_to(destination: Destination) -> socket.socket:
    sock = socket.socket(destination[0], socket.SOCK_STREAM)
    try:
        tune(sock)
        # We call `connect_ex` ourselves. The loop's `sock_connect` would look up even an IP address, and so wait behind
        # any slow lookups.
        code = sock.connect_ex(destination[1])
        if code == errno.EINPROGRESS:
            if not _is_connected(sock):  # On loopback it is connected already.
                await _until_writable(sock)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def _is_connected(sock: socket.socket) -> bool:
    try:
        return bool(sock.getpeername())
    except OSError:
        return False


async def _until_writable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    writable = asyncio.Event()
    loop.add_writer(sock, writable.set)
    try:
        await writable.wait()
    finally:
        loop.remove_writer(sock)


async def _race(destinations: list[Destination]) -> socket.socket:
    """Dials each address once the one before has failed or is slow, and returns the first that connects."""
    waiting = destinations[::-1]
    running: set[asyncio.Task[socket.socket]] = set()
    try:
        while True:
            if waiting:
                running.add(asyncio.create_task(_connect_to(waiting.pop())))
            timeout = NEXT_ADDRESS_S if waiting else None
            done, _ = await asyncio.wait(running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                running.remove(task)
                if task.exception() is None or not (waiting or running):
                    return task.result()
    finally:
        for task in running:
            if not task.cancel() and task.exception() is None:
                task.result().close()


async def _ask_proxy(sock: socket.socket, proxy: EgressProxy, to: Address) -> None:
    loop = asyncio.get_running_loop()
    credentials = [("Proxy-Authorization", proxy.authorization)] if proxy.authorization else []
    await loop.sock_sendall(sock, request_head("CONNECT", str(to), [("Host", str(to)), *credentials]))
    splitter = HeadSplitter(MAX_PROXY_HEAD_BYTES)
    try:
        # We speak first through the tunnel, so nothing can follow the proxy's head.
        while data := await loop.sock_recv(sock, MAX_PROXY_HEAD_BYTES):
            if found := splitter.feed(data):
                status = parse_response(found[0]).status
                if status // 100 == 2:
                    return
                raise OSError(f"the proxy answered CONNECT with {status}")
    except BadHead as error:
        raise OSError(f"the proxy sent a bad answer: {error}") from None
    raise OSError("the proxy closed the connection")


class _Opening(ConnectionProtocol):
    """Stands in as a connection's protocol until the connection is ready.

    It then hands over to the real protocol in the same turn of the loop, so no data is missed.
    """

    def __init__(self, successor: ConnectionProtocol) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._successor = successor
        self._handed_over = False
        self._task = asyncio.current_task()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self.done.done() or (self._task and self._task.cancelling()):
            return
        self._handed_over = True
        self.done.set_result(None)
        transport.set_protocol(self._successor)
        self._successor.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.crash(error or OSError("the connection closed"))

    def crash(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)

    def abandon(self, connection: Connection) -> None:
        if not self.done.cancel() and not self.done.cancelled():
            self.done.exception()  # Reading the exception keeps the loop from logging it as never retrieved.
        if not self._handed_over:
            connection.abort()
