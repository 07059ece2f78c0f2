"""One socket, plain or TLS, with backpressure both ways and a deadline on every close."""

import asyncio
import contextlib
import socket
import ssl
import time
from enum import Enum, auto

from rawproxy.net.options import reset_on_close
from rawproxy.net.poller import READABLE, WRITABLE
from rawproxy.net.sendqueue import SendQueue
from rawproxy.net.timers import Timed, Timers, Writer
from rawproxy.net.tls import Tls

WRITE_HIGH_BYTES = 64 * 1024
WRITE_LOW_BYTES = 16 * 1024
READ_BYTES = 32 * 1024  # at a time, since the owner may do much for each byte
BULK_BYTES = 256 * 1024  # where it does not
CLOSE_TIMEOUT_S = 60.0  # without progress, where the connection has no send timeout of its own
LINGER_S = 5.0

# Reasons not to read. Each is taken and given back by itself, so that batching cannot undo backpressure.
BACKPRESSURE, BATCHING, PIPELINE, _FIN = 1, 2, 4, 8


class Owner(Timed):
    """Whoever a connection reports to. Nothing more is reported once the owner has closed it."""

    __slots__ = ()

    def on_open(self, connection: "Connection") -> None:
        """The first report of all."""

    def on_secured(self) -> None:
        """The TLS handshake is done."""

    def on_data(self, data: bytes) -> None:
        pass

    def bulk_bytes(self) -> int:
        """How many of the next bytes it will only copy, so that they may come in larger reads."""
        return 0

    def on_eof(self) -> None:
        """The peer will send no more, but may still be reading. See `Connection.cut`."""

    def on_lost(self) -> None:
        """The connection is gone: reset, broken TLS, or a peer that stopped reading. See `Connection.error`."""

    def on_blocked(self, blocked: bool) -> None:
        """The peer has fallen behind in reading, or caught up."""


NOBODY = Owner()


class _Sending(Enum):
    OPEN = auto()
    THEN_EOF = auto()  # what follows once the queue is empty
    THEN_CLOSE = auto()
    GONE = auto()


_OPEN = _Sending.OPEN


class Connection(Writer):
    __slots__ = (
        "_eof",
        "_events",
        "_holds",
        "_queue",
        "_sending",
        "_socket",
        "_timers",
        "_tls",
        "blocked",
        "closed",
        "cut",
        "error",
        "owner",
        "send_timeout",
    )

    def __init__(self, timers: Timers, sock: socket.socket, owner: Owner = NOBODY, tls: Tls | None = None) -> None:
        """The socket must not block."""
        self.owner = owner
        self.send_timeout: float | None = None  # how long the peer may take nothing while we have bytes for it
        self.blocked = False
        self.closed = False
        self.cut = False  # what EOF there was does not prove that the peer meant to stop
        self.error: Exception | None = None
        self._timers = timers
        self._socket = sock
        self._tls = tls
        self._holds = 0
        self._events = 0  # that the reactor watches for
        self._queue: SendQueue | None = None  # only while it holds something
        self._eof = False
        self._sending = _OPEN

    def open(self) -> None:
        try:
            self.owner.on_open(self)
        except Exception as error:
            self.owner.crash(error)
        self._watch()

    @property
    def secure(self) -> bool:
        return self._tls is not None

    @property
    def descriptor(self) -> int:
        return self._socket.fileno()

    @property
    def held(self) -> bool:
        return bool(self._holds)

    @property
    def reusable(self) -> bool:
        """Both directions are open, and all that was written has gone."""
        ended = self._eof or (self._tls is not None and self._tls.peer_closed)  # which the owner hears of last
        return self._sending is _OPEN and not ended and self._queue is None

    def is_quiet(self) -> bool:
        """Nothing has come, not even a close, that the loop has yet to report."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @property
    def unsent_bytes(self) -> int:
        return len(self._queue or ())

    @property
    def over_tcp(self) -> bool:
        return self._socket.family != socket.AF_UNIX

    @property
    def peer_host(self) -> str | None:
        try:
            peer = self._socket.getpeername()
        except OSError:
            return None
        return str(peer[0]) if isinstance(peer, tuple) else None

    def start_tls(self, tls: Tls) -> None:
        """Begins a handshake as the client."""
        self._tls = tls
        self._receive(b"")

    # Writing.

    def write(self, data: bytes) -> None:
        """At once, or with the rest of its batch."""
        batch = self._timers.batch
        if batch is None:
            self.write_now(data)
        else:
            batch[self] = batch[self] + data if self in batch else data

    def write_now(self, data: bytes) -> None:
        """One system call. After a close it does nothing, so neither leg need know of the other's."""
        if self._sending is not _OPEN:
            return
        if self._queue is not None:
            self._defer(data)
            return
        if self._tls is not None:
            data = self._tls.encrypt(data)
        try:
            sent = self._socket.send(data)
        except OSError:
            sent = 0  # it is full, or the error will show when the queue is sent
        if sent < len(data):
            self._enqueue(memoryview(data)[sent:])

    def write_gathered(self, head: bytes, body: memoryview) -> None:
        """As `write(head + body)`, but the body is never copied or encrypted whole: a large one goes by slices."""
        self.write_batched()
        if self._sending is not _OPEN:
            return
        if self._queue is not None or len(body) > BULK_BYTES:
            self._defer(head, body)
        else:
            tls = self._tls
            self._send_raw(*((head, body) if tls is None else tls.records(head) + tls.records(body)))

    def write_batched(self) -> None:
        """For what cannot wait for the batch's end: a close must not overtake what was written before it."""
        if self._timers.batch and self in self._timers.batch:
            self.write_now(self._timers.batch.pop(self))

    def _send_raw(self, *pieces: bytes | memoryview) -> None:
        try:
            sent = 0 if self._queue else self._socket.sendmsg(pieces)
        except OSError:
            sent = 0
        if sent < sum(map(len, pieces)):
            self._enqueue(memoryview(b"".join(pieces))[sent:])

    def _enqueue(self, data: memoryview) -> None:
        self._queue = self._queue or SendQueue(self._tls)
        self._queue.add_raw(data)
        self._note_queued()

    def _defer(self, *pieces: bytes | memoryview) -> None:
        self._queue = self._queue or SendQueue(self._tls)
        self._queue.add(*pieces)
        self._note_queued()

    def _note_queued(self) -> None:
        self._watch()
        if not self.blocked and self.unsent_bytes > WRITE_HIGH_BYTES:
            self._watch_sending()
            self._report_blocked(True)

    def _send_queue(self, queue: SendQueue) -> None:
        try:
            queue.send(self._socket)
        except BlockingIOError:
            return
        except OSError as error:
            self._lose(error)
            return
        if not queue:
            self._queue = None
            if self.closed:
                self._watch_sending()  # only the lingering is left
            self._after_the_queue()
        if self.blocked and len(queue) <= WRITE_LOW_BYTES:
            if not self.closed:
                self._timers.clear_alarm(self)
            self._report_blocked(False)

    def _report_blocked(self, blocked: bool) -> None:
        self.blocked = blocked
        try:
            self.owner.on_blocked(blocked)
        except Exception as error:
            self.owner.crash(error)

    def _watch_sending(self) -> None:
        timeout = self.send_timeout
        if self._queue:
            self._queue.moved = False
        if self.closed:
            timeout = (timeout or CLOSE_TIMEOUT_S) if self._queue else LINGER_S
        if timeout is not None:
            self._timers.set_alarm(self, self._timers.now() + timeout)

    def on_alarm(self, now: float) -> None:
        queue = self._queue
        if queue:
            # The kernel calls a socket writable only once a third of its megabytes have gone, so it has to be tried.
            self._send_queue(queue)
            if self._queue is not queue:  # it has all gone, or the connection has
                return
            if queue.moved:
                if self.blocked or self.closed:
                    self._watch_sending()
                return
            reset_on_close(self._socket)  # bytes are dropped, so what did go must not end as if it were all
        self._fail(TimeoutError("the peer stopped reading"))

    # Reading.

    def hold(self, reason: int, held: bool = True) -> None:
        """Stops or resumes reading. A connection that is not being read does not notice its peer leaving."""
        before, self._holds = self._holds, self._holds | reason if held else self._holds & ~reason
        if self._holds != before:
            self._watch()

    def _watch(self) -> None:
        reads = not self._holds and self._sending not in (_Sending.THEN_CLOSE, _Sending.GONE)
        events = READABLE * reads | WRITABLE * bool(self._queue)
        if events == self._events:
            return
        try:
            if events:
                self._timers.reactor.poller.watch(self._socket.fileno(), self, events)
            else:
                self._timers.reactor.poller.forget(self._socket.fileno())
            self._events = events
        except OSError as error:
            self._fail(error)

    def on_ready(self, events: int, until: float) -> None:
        if self._queue and events != READABLE:
            self._send_queue(self._queue)
        size = READ_BYTES
        while self._events & READABLE and events != WRITABLE:
            try:
                data = self._socket.recv(size)
            except BlockingIOError:
                return
            except OSError as error:
                self._lose(error)
                return
            if not data:
                self.hold(_FIN)
                self._on_eof()
                return
            self._receive(data)
            if len(data) < size or time.monotonic() > until:
                return
            size = min(READ_BYTES + self.owner.bulk_bytes(), BULK_BYTES)

    def poll(self) -> bytes | None:
        """Reads for a batch. None means that something is up which needs a closer look: release the hold."""
        try:
            data = self._socket.recv(READ_BYTES)
            if self._tls is None or not data:
                return data or None
            data = self._tls.decrypt(data)
        except BlockingIOError:
            return b""
        except OSError as error:
            self._fail(error)
            return None
        if self._tls.peer_closed:
            asyncio.get_running_loop().call_soon(self._on_eof)
        return data

    def deliver(self, data: bytes) -> None:
        """Gives the owner bytes that were read earlier, as if they had just come."""
        try:
            self.owner.on_data(data)
        except Exception as error:
            self.owner.crash(error)

    def delay_acks(self, delay: bool) -> bool:
        """Holds back the next ACK, or sends it at once. Returns whether that can be chosen here: on Linux, over TCP."""
        option = getattr(socket, "TCP_QUICKACK", None)
        if option is None or not self.over_tcp:
            return False
        self._socket.setsockopt(socket.IPPROTO_TCP, option, not delay)
        return True

    def _receive(self, data: bytes) -> None:
        try:
            if self._tls is None:
                self.owner.on_data(data)
            elif not self.closed:
                self._receive_encrypted(self._tls, data)
        except Exception as error:
            self.owner.crash(error)

    def _receive_encrypted(self, tls: Tls, data: bytes) -> None:
        established = tls.established
        try:
            data = tls.decrypt(data)
        except ssl.SSLError as error:
            if self._sending is _OPEN and self._queue is None:
                self._send_raw(tls.replies())  # the alert tells the peer why
            self._fail(error)
            return
        if not established and self._sending is _OPEN:
            self._send_raw(tls.replies())
            if tls.established:
                self.owner.on_secured()
        if data:
            self.owner.on_data(data)
        if tls.peer_closed:
            self._on_eof()

    def _on_eof(self) -> None:
        """The owner decides whether half a connection is of use."""
        if self.closed:
            self._stop_sending(_Sending.THEN_CLOSE)
        elif not self._eof:
            self._eof = True
            self.cut = self._tls is not None and not self._tls.peer_closed
            try:
                self.owner.on_eof()
            except Exception as error:
                self.owner.crash(error)

    # The end.

    def write_eof(self) -> None:
        if self._sending is _OPEN:
            self._stop_sending(_Sending.THEN_EOF)

    def close(self, *, linger: bool = False) -> None:
        """Sends what is queued, then closes.

        Closing with unread input resets the connection, which can cost the peer our answer. With `linger`,
        its input is thrown away for a while first.
        """
        if self.closed:
            return
        self.closed, self.owner = True, NOBODY
        if linger and not self._eof:
            self.write_eof()
            self.hold(self._holds, False)
        else:
            self._stop_sending(_Sending.THEN_CLOSE)
        self._watch_sending()

    def abort(self, *, reset: bool = False) -> None:
        """Closes now, dropping what is queued. With `reset` the peer sees an error instead of an end."""
        if reset:
            reset_on_close(self._socket)
        self.closed, self.owner = True, NOBODY
        self.write_batched()
        self._lose(None)

    def crash(self, error: Exception) -> None:
        self.owner.crash(error)

    def _stop_sending(self, then: _Sending) -> None:
        self.write_batched()
        if self._sending is _OPEN and self._tls is not None and self._tls.established:
            if self._queue:
                self._queue.end_tls()
            else:
                self._send_raw(self._tls.close_notify())
        if self._sending is not _Sending.GONE:
            self._sending = then
            self._after_the_queue()

    def _after_the_queue(self) -> None:
        if not self._queue and self._sending is _Sending.THEN_CLOSE:
            self._lose(None)
        elif not self._queue and self._sending is _Sending.THEN_EOF:
            with contextlib.suppress(OSError):  # a read will meet it too
                self._socket.shutdown(socket.SHUT_WR)
        self._watch()

    def _fail(self, error: Exception) -> None:
        self.error = error
        self._lose(error)

    def _lose(self, error: Exception | None) -> None:
        """The owner hears on the loop's next turn, and so never from inside a call of its own."""
        if self._sending is not _Sending.GONE:
            self._sending, self._queue = _Sending.GONE, None
            self._watch()
            asyncio.get_running_loop().call_soon(self._release, error)

    def _release(self, error: Exception | None) -> None:
        if not (self.closed or self.error):
            self._read_last_words()
        owner, self.owner = self.owner, NOBODY
        self.closed, self.error = True, self.error or error
        self._timers.clear_alarm(self)
        try:
            owner.on_lost()
        except Exception as raised:
            owner.crash(raised)
        finally:
            self._socket.close()

    def _read_last_words(self) -> None:
        """A peer may answer and close, as one that refuses an upload does, and our write fail before we have read."""
        with contextlib.suppress(OSError):
            for _ in range(BULK_BYTES // READ_BYTES):
                if data := self._socket.recv(READ_BYTES):
                    self._receive(data)
