"""Listening sockets, and an accept loop that takes clients in batches and survives running out of descriptors."""

import asyncio
import contextlib
import errno
import fcntl
import os
import resource
import socket
import stat
from collections import deque
from collections.abc import Callable

from rawproxy.net.address import Address
from rawproxy.net.connection import Connection
from rawproxy.net.options import tune
from rawproxy.net.poller import READABLE
from rawproxy.net.protocol import ConnectionProtocol
from rawproxy.net.timers import Timed, Timers
from rawproxy.net.tls import Tls

BACKLOG = 4096
# We accept up to this many clients in a turn. The loop's own listener accepts one, which starves clients under load.
ACCEPT_BATCH = 64
BACK_OFF_S = 0.1  # How long we stop accepting after an error.
GIVE_WAY_S = 0.002  # How long we stop accepting so that a less busy worker takes the next client.
MAX_REFUSED = 16  # This many refused clients are kept for a moment, to finish sending and read the refusal.
REFUSED_LINGER_S = 1.0
MAX_DESCRIPTORS = 1 << 20
TABLE_DESCRIPTORS = 1 << 16

Socket = socket.socket
socket_pair = socket.socketpair


def raise_descriptor_limit() -> int:
    """Raises the limit on open files as far as the system allows, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    while wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        except (ValueError, OSError):
            wanted //= 2  # macOS has a ceiling below its hard limit.
    return soft


def grow_descriptor_table() -> None:
    """Grows the kernel's table of descriptors in advance.

    Once there are threads, each later doubling stalls the loop.
    """
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
        os.close(fcntl.fcntl(sock, fcntl.F_DUPFD, min(descriptor_limit(), TABLE_DESCRIPTORS) - 1))


def descriptor_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_DESCRIPTORS if soft == resource.RLIM_INFINITY else soft


def bind(address: Address) -> Socket:
    """Returns a listening socket, which workers can inherit. Raises OSError."""
    if address.unix is not None:
        _remove_stale_socket_file(address.unix)
        return socket.create_server(address.unix, family=socket.AF_UNIX, backlog=BACKLOG)
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    # IPv4 is preferred, as most clients try it.
    family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return socket.create_server(where, family=family, backlog=BACKLOG)


def bound_address(sock: Socket) -> Address:
    """Returns the address that a socket listens on, which differs from the config's if that has port 0."""
    name = sock.getsockname()
    return Address(unix=name) if sock.family == socket.AF_UNIX else Address(name[0], name[1])


def _remove_stale_socket_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


class Acceptor(Timed):
    """Accepts on one socket. `make_protocol` returns each client's protocol and TLS state, or None to refuse it.

    A client that is refused, or that there is no descriptor for, is sent `refusal` and closed.
    While `gives_way` returns true, clients are left for the other processes that share the socket.
    """

    def __init__(
        self,
        timers: Timers,
        sock: Socket,
        make_protocol: Callable[[], tuple[ConnectionProtocol, Tls | None] | None],
        refusal: bytes,
        gives_way: Callable[[], bool] = lambda: False,
    ) -> None:
        self._timers = timers
        self._socket = sock
        self._make_protocol = make_protocol
        self._refusal = refusal
        self._gives_way = gives_way
        self._loop = asyncio.get_running_loop()
        self._refused: deque[Socket] = deque()
        # A descriptor kept in reserve. When we run out, we close it in order to accept a client and refuse it.
        self._spare: int | None = None
        tune(sock)
        self._watch()

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()
        self._free_spare()
        self._timers.clear_alarm(self)
        self._close_refused(keep=0)

    def _watch(self) -> None:
        if self._socket.fileno() >= 0:
            self._take_spare()
            self._loop.add_reader(self._socket, self._accept_batch)

    def _accept_batch(self) -> None:
        for taken in range(ACCEPT_BATCH):
            if self._gives_way():
                self._pause(GIVE_WAY_S)
                return
            try:
                self._accept_one(read=not taken)
            except BlockingIOError:
                return
            except ConnectionError:
                continue  # The client left while it was in the queue.
            except OSError:
                self._pause(BACK_OFF_S)
                return

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.call_later(seconds, self._watch)

    def _accept_one(self, *, read: bool) -> None:
        """Accepts one client, and with `read` also reads its request at once.

        Only the first client of a batch is read, since reading them all would stall the loop.
        """
        try:
            sock, _ = self._socket.accept()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE) or self._spare is None:
                raise
            self._free_spare()
            try:
                self._refuse(self._socket.accept()[0])
                self._close_refused(keep=len(self._refused) - 1)
            finally:
                self._take_spare()
            return
        protocol_and_tls = self._make_protocol()
        if protocol_and_tls is None:
            self._refuse(sock)
            return
        sock.setblocking(False)
        connection = Connection(self._timers, sock, *protocol_and_tls)
        connection.start()
        if read:
            connection.on_ready(READABLE, until=0)

    def _refuse(self, sock: Socket) -> None:
        with contextlib.suppress(OSError):
            sock.setblocking(False)
            sock.send(self._refusal)
            sock.shutdown(socket.SHUT_WR)
        self._refused.append(sock)
        self._close_refused(keep=MAX_REFUSED)
        self._timers.set_alarm(self, self._timers.now() + REFUSED_LINGER_S)

    def _close_refused(self, keep: int) -> None:
        while len(self._refused) > keep:
            with self._refused.popleft() as sock, contextlib.suppress(OSError):
                sock.recv(64 * 1024)  # The input is read first, since closing with unread input would send a reset.

    def on_alarm(self, now: float) -> None:
        self._close_refused(keep=0)

    def _take_spare(self) -> None:
        if self._spare is None:
            with contextlib.suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)

    def _free_spare(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None
