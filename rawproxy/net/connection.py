"""Our `asyncio.Transport`: one socket, plain or TLS, with backpressure both ways and a deadline on every close.

It differs from the loop's own transports in three ways. A write after a close is ignored, so that neither leg of an
exchange need know that the other has ended. TLS can be half-closed. And a protocol may have its reads made in batches.
"""

import asyncio
import contextlib
import select
import socket
import ssl
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from rawproxy.net.lanes import LaneOwner
from rawproxy.net.options import reset_on_close
from rawproxy.net.poller import READABLE, WRITABLE
from rawproxy.net.protocol import NO_PROTOCOL, ConnectionProtocol
from rawproxy.net.sendqueue import SendQueue
from rawproxy.net.timers import Timed, Timers
from rawproxy.net.tls import Tls

WRITE_HIGH_BYTES = 64 * 1024
WRITE_LOW_BYTES = 16 * 1024
# A smaller body is copied onto its head and sent as one piece, which is cheaper than a gathered write.
SMALL_WRITE_BYTES = 8 * 1024
READ_BYTES = 32 * 1024  # Reads are this small because the protocol may do much work for each byte.
BULK_BYTES = 256 * 1024  # This is the size of a read whose bytes will only be copied.
CLOSE_TIMEOUT_S = 60.0  # How long a closing connection may make no progress, unless it has a `send_timeout`.
LINGER_S = 5.0

# Reasons to pause reading, as bits. Each is set and cleared by itself, so that one cannot undo another.
BACKPRESSURE = 1  # `pause_reading` sets this bit.
BATCHING = 2
PIPELINE = 4
_AT_EOF = 8


class _Sending(Enum):
    OPEN = auto()
    THEN_EOF = auto()  # The queue is sent, and then our direction is shut down.
    THEN_CLOSE = auto()  # The queue is sent, and then the socket is closed.
    GONE = auto()


# These members are copied to globals, since looking one up on the enum is slow enough to matter for each write.
_OPEN = _Sending.OPEN
_THEN_CLOSE = _Sending.THEN_CLOSE
_GONE = _Sending.GONE
_DEFAULT_WRITE_LIMITS = (WRITE_LOW_BYTES, WRITE_HIGH_BYTES)


class Connection(asyncio.Transport, Timed):
    __slots__ = (
        "_closed",
        "_eof",
        "_events",
        "_pauses",
        "_protocol",
        "_queue",
        "_sending",
        "_socket",
        "_timers",
        "_tls",
        "_write_limits",
        "blocked",
        "bulk_bytes",
        "error",
        "lane_owner",
        "send_timeout",
    )

    def __init__(
        self, timers: Timers, sock: socket.socket, protocol: asyncio.Protocol = NO_PROTOCOL, tls: Tls | None = None
    ) -> None:
        """The socket must be non-blocking. Nothing happens until `start`."""
        self.send_timeout: float | None = None  # How long the peer may take nothing while we have bytes for it.
        self.bulk_bytes = 0  # How many of the next bytes the protocol will only copy, so that reads may be larger.
        self.blocked = False  # True from `pause_writing` until `resume_writing`.
        self.error: Exception | None = None
        self.lane_owner: LaneOwner | None = None  # The lane's owner, while the pump reads or writes this socket itself.
        self._timers = timers
        self._socket = sock
        self._protocol = protocol
        self._tls = tls
        self._write_limits = _DEFAULT_WRITE_LIMITS
        self._pauses = 0
        self._events = 0  # The events that the reactor watches for.
        self._queue: SendQueue | None = None  # This is None whenever nothing is waiting to be sent.
        self._eof = False
        # Whether the protocol has closed the connection. After that, its only callback is `connection_lost`.
        self._closed = False
        self._sending = _OPEN

    def start(self) -> None:
        """Calls `connection_made`, at once or after the TLS handshake, and begins to read."""
        if self._tls is None:
            self._tell(self._protocol.connection_made, self)
        else:
            if isinstance(self._protocol, ConnectionProtocol):
                self._tell(self._protocol.handshake_started, self)
            if self._tls.is_client:
                self._receive(b"")  # The client speaks first.
        self._watch()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol  # type: ignore[assignment]  # The other kinds of protocol are not for streams.

    def get_protocol(self) -> asyncio.Protocol:
        return self._protocol

    def crash(self, error: Exception) -> None:
        """Handles an exception from the protocol: a `ConnectionProtocol` is told, and any other is disconnected."""
        if isinstance(self._protocol, ConnectionProtocol):
            self._protocol.crash(error)
        else:
            super().crash(error)
            self._fail(error)

    def _tell(self, callback: Callable[..., object], *arguments: object) -> None:
        try:
            callback(*arguments)
        except Exception as error:
            self.crash(error)

    # The connection's state.

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        with contextlib.suppress(OSError):  # A socket that has been reset has no peer.
            if name == "peername":
                return self._socket.getpeername()
            if name == "sockname":
                return self._socket.getsockname()
        if name == "ssl_object" and self._tls is not None:
            return self._tls.ssl_object
        return self._socket if name == "socket" else default

    @property
    def peer_host(self) -> str | None:
        peer = self.get_extra_info("peername")
        return str(peer[0]) if isinstance(peer, tuple) else None

    @property
    def secure(self) -> bool:
        return self._tls is not None

    @property
    def over_tcp(self) -> bool:
        return self._socket.family != socket.AF_UNIX

    @property
    def descriptor(self) -> int:
        return self._socket.fileno()

    @property
    def ragged_eof(self) -> bool:
        """Whether TLS ended without close_notify, in which case the EOF does not prove that the peer meant to stop."""
        return self._eof and self._tls is not None and not self._tls.peer_closed

    @property
    def reusable(self) -> bool:
        """Whether both directions are open, and all that was written has gone."""
        # A close_notify that came with the last data has not been reported as an EOF yet.
        ended = self._eof or (self._tls is not None and self._tls.peer_closed)
        return self._sending is _OPEN and not ended and self._queue is None

    @property
    def may_be_pumped(self) -> bool:
        """Whether the pump may read this connection: it is open, with nothing queued and no pause but batching."""
        return self.reusable and not self._pauses & ~BATCHING

    @property
    def socket_and_tls(self) -> tuple[socket.socket, Tls | None]:
        """The socket and its TLS state, for the pump to use directly. A caller that opens a lane sets `lane_owner`."""
        return self._socket, self._tls

    def is_quiet(self) -> bool:
        """Returns whether the socket has nothing to read: no data, close or error that the loop has yet to report."""
        # A `recv` that peeks would tell us the same, but raising its BlockingIOError takes longer than the whole poll.
        poll = select.poll()
        poll.register(self._socket, READABLE)
        return not poll.poll(0)

    # Writing.

    @property
    def unsent_bytes(self) -> int:
        return 0 if self._queue is None else len(self._queue)

    def get_write_buffer_size(self) -> int:
        return self.unsent_bytes

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._write_limits

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        if high is None:
            high = WRITE_HIGH_BYTES if low is None else 4 * low
        self._write_limits = (high // 4 if low is None else low, high)

    def write(self, data: bytes) -> None:  # type: ignore[override]  # What is queued is not copied, so it must be bytes.
        """Writes at once, unless small writes are being held (`heldwrites.py`).

        A write that could block the connection is never held, so `blocked` is up to date when this returns.
        """
        held = self._timers.held_writes
        if held.depth:
            data = held.pending.pop(self, b"") + data
            if self._queue is None and len(data) < self._write_limits[0]:
                held.pending[self] = data
                return
        self.write_now(data)

    def write_now(self, data: bytes) -> None:
        """Makes one system call, and queues whatever the socket does not take."""
        if self._sending is not _OPEN:
            return
        if self._queue is not None:
            self._queue_plaintext(data)
            return
        if self._tls is not None:
            data = self._tls.encrypt(data)
        try:
            sent = self._socket.send(data)
        except OSError:
            sent = 0  # Either the socket is full, or the error will come again when the queue is sent.
        if sent < len(data):
            self.queue_unsent(memoryview(data)[sent:])

    def write_gathered(self, head: bytes, body: memoryview) -> None:
        """Does what `write(head + body)` would, but never copies or encrypts a large body all at once."""
        if len(body) < SMALL_WRITE_BYTES:
            self.write(head + body)
            return
        self.write_held()
        if self._sending is not _OPEN:
            return
        if self._queue is not None or len(body) > BULK_BYTES:
            self._queue_plaintext(head, body)
        elif self._tls is None:
            self._send_raw(head, body)
        else:
            self._send_raw(self._tls.encrypt(head), self._tls.encrypt(body))

    def write_held(self) -> None:
        """Makes this connection's held writes now, so that what follows, such as a close, cannot overtake them."""
        pending = self._timers.held_writes.pending
        if self in pending:
            self.write_now(pending.pop(self))

    def _send_raw(self, *pieces: bytes | memoryview) -> None:
        try:
            sent = 0 if self._queue else self._socket.sendmsg(pieces)
        except OSError:
            sent = 0
        if sent < sum(map(len, pieces)):
            self.queue_unsent(memoryview(b"".join(pieces))[sent:])

    def queue_unsent(self, data: bytes | memoryview) -> None:
        """Queues the rest of a write that the socket took only part of. Over TLS, it is encrypted already."""
        if self._sending is _GONE:
            return
        self._queue = self._queue or SendQueue(self._tls)
        self._queue.add_raw(data)
        self._after_queueing()

    def _queue_plaintext(self, *pieces: bytes | memoryview) -> None:
        self._queue = self._queue or SendQueue(self._tls)
        self._queue.add(*pieces)
        self._after_queueing()

    def _after_queueing(self) -> None:
        self._watch()
        if not self.blocked and self.unsent_bytes > self._write_limits[1]:
            self._set_send_deadline()
            self.blocked = True
            if not self._closed:
                self._tell(self._protocol.pause_writing)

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
            if self._closed:
                self._set_send_deadline()  # Everything has been sent, so the deadline changes to `LINGER_S`.
            self._finish_sending()
        if self.blocked and len(queue) <= self._write_limits[0]:
            self.blocked = False
            if not self._closed:
                self._timers.clear_alarm(self)
                self._tell(self._protocol.resume_writing)

    def _set_send_deadline(self) -> None:
        timeout = self.send_timeout
        if self._queue:
            self._queue.made_progress = False
        if self._closed:
            timeout = (timeout or CLOSE_TIMEOUT_S) if self._queue else LINGER_S
        if timeout is not None:
            self._timers.set_alarm(self, self._timers.now() + timeout)

    def on_alarm(self, now: float) -> None:
        """Closes the connection when its deadline for sending or lingering passes, unless the peer is still reading."""
        queue = self._queue
        if queue:
            # The kernel calls a socket writable only once a third of its megabytes of buffer are free. So a slow
            # reader may have made progress that we only learn of by trying to send.
            self._send_queue(queue)
            if self._queue is not queue:  # Either everything has been sent, or the connection is gone.
                return
            if queue.made_progress:
                if self.blocked or self._closed:
                    self._set_send_deadline()
                return
            # Unsent bytes are being dropped, so we reset the connection, and the peer cannot take the close for a
            # proper end.
            reset_on_close(self._socket)
        self._fail(TimeoutError("the peer stopped reading"))

    # Reading.

    def is_reading(self) -> bool:
        return not self._pauses and not self.is_closing()

    def pause_reading(self) -> None:
        self.set_paused(BACKPRESSURE, True)

    def resume_reading(self) -> None:
        self.set_paused(BACKPRESSURE, False)

    def set_paused(self, reasons: int, paused: bool) -> None:
        """Sets or clears some reasons not to read. A connection that is not read does not notice its peer leaving."""
        pauses = self._pauses | reasons if paused else self._pauses & ~reasons
        if pauses != self._pauses:
            self._pauses = pauses
            self._watch()

    def _watch(self) -> None:
        """Has the reactor watch for the events that matter now. Every change of state ends in a call to this."""
        if self.lane_owner is not None:
            self.lane_owner.close_lane()
        events = WRITABLE if self._queue else 0
        if not self._pauses and self._sending is not _THEN_CLOSE and self._sending is not _GONE:
            events |= READABLE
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
        """Sends what is queued, and reads until the socket is empty or `time.monotonic` has passed `until`."""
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
                self.set_paused(_AT_EOF, True)
                self._on_eof()
                return
            self._receive(data)
            if len(data) < size or time.monotonic() > until:
                return
            size = min(READ_BYTES + self.bulk_bytes, BULK_BYTES)

    def read_for_batch(self) -> bytes | None:
        """Reads once, while reading is paused for BATCHING. Returns no bytes if nothing has come.

        None means that the connection has ended. The protocol is told of that in the usual way once reading resumes.
        """
        try:
            data = self._socket.recv(READ_BYTES)
            if self._tls is None or not data:
                return data or None
            data = self._tls.decrypt(data)
        except BlockingIOError:
            return b""
        except OSError as error:
            self.end_reading(error)
            return None
        if self._tls.peer_closed:
            self.end_reading(ssl.SSLZeroReturnError())
        return data

    def end_reading(self, problem: Exception) -> None:
        """Handles an error or an end of input that was found by a batched read or by the pump.

        The protocol is told on the loop's next turn.
        """
        if isinstance(problem, ssl.SSLZeroReturnError) and self._tls is not None:
            self._tls.peer_closed = True
            asyncio.get_running_loop().call_soon(self._on_eof)
        # An EOFError needs no handling here, since the next ordinary read finds the socket's end again.
        elif not isinstance(problem, EOFError):
            self._fail(problem)

    def deliver(self, data: bytes) -> None:
        """Gives the protocol bytes that were read earlier, as if they had just come."""
        self._tell(self._protocol.data_received, data)

    def delay_acks(self, delay: bool) -> bool:
        """Delays the next ACK, or sends it at once. Returns False where that cannot be done: off Linux, or off TCP."""
        option = getattr(socket, "TCP_QUICKACK", None)
        if option is None or not self.over_tcp:
            return False
        self._socket.setsockopt(socket.IPPROTO_TCP, option, not delay)
        return True

    def _receive(self, data: bytes) -> None:
        if self._closed:
            return  # We are lingering, and the input is thrown away.
        try:
            if self._tls is None:
                self._protocol.data_received(data)
            else:
                self._receive_encrypted(self._tls, data)
        except Exception as error:
            self.crash(error)

    def _receive_encrypted(self, tls: Tls, data: bytes) -> None:
        was_established = tls.established
        try:
            data = tls.decrypt(data)
        except ssl.SSLError as error:
            if self._sending is _OPEN and self._queue is None:
                self._send_raw(tls.replies())  # The TLS alert tells the peer why the connection failed.
            self._fail(error)
            return
        if not was_established and self._sending is _OPEN:
            self._send_raw(tls.replies())
            if tls.established:
                self._protocol.connection_made(self)
        if data and not self._closed:
            self._protocol.data_received(data)
        if tls.peer_closed:
            self._on_eof()

    def _on_eof(self) -> None:
        if self._closed:
            self._stop_sending(_THEN_CLOSE)
        elif self._tls is not None and not self._tls.established:
            self._fail(OSError("the connection closed during the TLS handshake"))
        elif not self._eof:
            self._eof = True
            try:
                if not self._protocol.eof_received():
                    self.close()
            except Exception as error:
                self.crash(error)

    # The end.

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if self._sending is _OPEN:
            self._stop_sending(_Sending.THEN_EOF)

    def is_closing(self) -> bool:
        return self._closed or self._sending is _GONE

    def close(self, *, linger: bool = False) -> None:
        """Sends what is queued, then closes.

        Closing with unread input resets the connection, which can cost the peer our answer. With `linger`,
        its input is read and thrown away for a while first.
        """
        if self._closed:
            return
        self._closed = True
        if linger and not self._eof:
            self.write_eof()
            self.set_paused(self._pauses, False)
        else:
            self._stop_sending(_THEN_CLOSE)
        self._set_send_deadline()

    def abort(self, *, reset: bool = False) -> None:
        """Closes now, dropping what is queued. With `reset` the peer sees an error instead of an end."""
        if reset:
            reset_on_close(self._socket)
        self._closed = True
        self.write_held()
        self._lose(None)

    def hang_up(self) -> None:
        """Aborts the connection, and shuts the socket down at once so that the peer knows.

        After `abort` alone, the peer would hear only on the loop's next turn. By then another worker may have taken
        this call's `max_streams` slot, and the vendor would see one call too many.
        """
        if self._sending is not _GONE:
            self.abort()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        self._closed = True

    def _stop_sending(self, then: _Sending) -> None:
        self.write_held()
        if self._sending is _OPEN and self._tls is not None and self._tls.established:
            if self._queue:
                self._queue.end_tls()
            else:
                self._send_raw(self._tls.close_notify())
        if self._sending is not _GONE:
            self._sending = then
            self._finish_sending()

    def _finish_sending(self) -> None:
        """Carries out a pending close or half-close, if the queue is now empty."""
        if not self._queue and self._sending is _THEN_CLOSE:
            self._lose(None)
        elif not self._queue and self._sending is _Sending.THEN_EOF:
            with contextlib.suppress(OSError):  # The next read will meet the same error.
                self._socket.shutdown(socket.SHUT_WR)
        self._watch()

    def _fail(self, error: Exception) -> None:
        """Marks the connection as gone, and records `error` so that `_release` does not read the remaining input."""
        self.error = error
        self._lose(error)

    def _lose(self, error: Exception | None) -> None:
        """Marks the connection as gone. The protocol is told on the loop's next turn, never inside its own call."""
        if error is not None:
            # The traceback's frames refer to this connection. If we kept it, that cycle would hold the TLS state and
            # the last bytes read until the garbage collector's next full pass.
            error.__traceback__ = None
        if self._sending is not _GONE:
            self._sending = _GONE
            self._queue = None
            self._watch()
            asyncio.get_running_loop().call_soon(self._release, error)

    def _release(self, error: Exception | None) -> None:
        if not self._closed and self.error is None:
            self._read_remainder()
        self._closed = True
        self.error = self.error or error
        self._timers.clear_alarm(self)
        try:
            self._tell(self._protocol.connection_lost, self.error)
        finally:
            self._protocol = NO_PROTOCOL
            self._socket.close()

    def _read_remainder(self) -> None:
        """Reads what is left after a failed write. A peer that refuses an upload may have answered before it closed."""
        with contextlib.suppress(OSError):
            for _ in range(BULK_BYTES // READ_BYTES):
                if data := self._socket.recv(READ_BYTES):
                    self._receive(data)
