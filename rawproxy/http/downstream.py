"""One client's HTTP/1.1 connection: requests in, one at a time, and responses framed on the way out."""

import asyncio
import functools
import logging
import math
import ssl
import time
from email.utils import formatdate
from typing import Protocol

from rawproxy.net.connection import BACKPRESSURE, BULK_BYTES, PIPELINE, Connection
from rawproxy.net.protocol import ConnectionProtocol
from rawproxy.net.timers import Timers
from rawproxy.wire.body import Body, Fields, SizedBody, chunk
from rawproxy.wire.heads import BadHead, HeadSplitter, Request, has_no_body, last_chunk, parse_request, response_head

IDLE_S = 75.0
SURPLUS_S = 2.0  # A client past the connection limit has this long to send the head that we will refuse.
MIN_BODY_BYTES_PER_S = 1024  # A body that comes more slowly uses up limits.head_timeout.

log = logging.getLogger("rawproxy")


class Handler:
    """Receives the events of one request. It gets no more calls once the response has ended or been cut."""

    __slots__ = ()

    def on_body(self, data: bytes) -> None:
        pass

    def on_body_end(self, trailers: Fields) -> None:
        pass

    def on_bad_body(self, status: int, message: str) -> bool:
        """The body is malformed or too slow. Returns whether the handler has dealt with the client."""
        return False

    def on_client_blocked(self, blocked: bool) -> None:
        pass

    def on_client_gone(self) -> None:
        pass

    def crash(self, error: Exception) -> None:
        log.error("a request failed", exc_info=error)


class App(Protocol):
    """The application that serves one listener's requests."""

    def serve(self, downstream: "Downstream", request: Request) -> None:
        """Answers at once, or sets `downstream.handler` and answers later."""

    def refuse(self, downstream: "Downstream", request: Request | None, status: int, message: str) -> None:
        """Answers a request that is not fit to serve, or that there is no room for."""
        downstream.respond(status, [("Content-Type", "text/plain; charset=UTF-8")], f"{message}\n".encode())

    def note_failed_handshake(self, downstream: "Downstream", message: str) -> None:
        """Called when a client's TLS handshake has failed. No response can be sent to such a client."""
        return


class ServerLimits(Protocol):
    @property
    def head(self) -> int: ...
    @property
    def connections(self) -> int: ...
    @property
    def head_timeout(self) -> float: ...
    @property
    def send_timeout(self) -> float: ...


class Counted(Protocol):
    """Something that counts against `limits.connections`: a client's connection, or a tunnel."""

    def drop(self) -> None:
        """Ends the connection or tunnel as if its client had left."""


class Host(Protocol):
    """What a connection shares with the others of its server."""

    timers: Timers
    limits: ServerLimits
    draining: bool
    connections: set[Counted]
    idle: dict["Downstream", None]


_NO_HANDLER = Handler()
_NO_BODY = SizedBody(0)


class Downstream(ConnectionProtocol):
    """The protocol of a client's connection."""

    __slots__ = (
        "_alarm_at",
        "_app",
        "_bodiless",
        "_body",
        "_busy",
        "_can_chunk",
        "_due",
        "_keep_alive",
        "_method",
        "_pipelined",
        "_server",
        "_splitter",
        "_surplus",
        "chunked",
        "connection",
        "handler",
        "status",
    )
    connection: Connection

    def __init__(self, server: Host, app: App, surplus: bool) -> None:
        self.handler = _NO_HANDLER
        self.status: int | None = None  # The response's status, once its head has been made.
        self._server = server
        self._app = app
        self._surplus = surplus  # Whether this client is past the connection limit, and will be refused.
        self._splitter: HeadSplitter | None = None
        self._pipelined = b""
        self._busy = False  # True from when a request's head is parsed until the next request may be read.
        self._body: Body = _NO_BODY
        self._due = math.inf  # The deadline for what we are waiting for: a request, its head or its body.
        # When the alarm rings. That may be before `_due`, since moving the alarm for each request would be costly.
        self._alarm_at = math.inf
        self._method = "GET"
        self._can_chunk = False
        self._keep_alive = False
        self._bodiless = False
        self.chunked = False
        server.connections.add(self)

    # The response.

    def send_interim(self, status: int, fields: Fields) -> None:
        if self._can_chunk:  # An HTTP/1.0 client understands neither chunks nor a 1xx.
            self.connection.write(response_head(status, fields))

    def head(self, status: int, fields: Fields, length: int | None = None, reason: str | None = None) -> bytes:
        """Commits to a response, and returns its head for `send` or `end` to put in the same write as the body."""
        self.status = status
        if length is None or self._due != math.inf:
            # The deadline is cleared, since nothing more is awaited from the client, and a running stream should keep
            # no alarm.
            self._clear_deadline()
        self._bodiless = has_no_body(self._method, status)
        self.chunked = length is None and self._can_chunk and not self._bodiless
        if self._server.draining or not self._body.ended or self._body.error:
            self._keep_alive = False
        framing = [("Connection", "keep-alive" if self._keep_alive else "close")]
        if self.chunked:
            framing.append(("Transfer-Encoding", "chunked"))
        elif length is not None and status != 204:
            framing.append(("Content-Length", str(length)))
        # Only our own responses lack a `reason`. They need a Date, whereas an upstream's has one already.
        if reason is None:
            framing.append(("Date", _http_date(int(time.time()))))
        return response_head(status, fields + framing, reason)

    def send(self, payload: bytes, head: bytes = b"") -> None:
        if len(payload) > BULK_BYTES and not self._bodiless:
            size_line = b"%x\r\n" % len(payload) if self.chunked else b""
            self.connection.write_gathered(head + size_line, memoryview(payload))
            if self.chunked:
                self.connection.write(b"\r\n")
        elif self.chunked and payload:
            self.connection.write(b"%b%x\r\n%b\r\n" % (head, len(payload), payload))
        elif head or payload:
            self.connection.write(head if self._bodiless else head + payload)

    def end(self, payload: bytes = b"", head: bytes = b"", trailers: Fields | None = None) -> None:
        if self.chunked:
            self.connection.write(head + (chunk(payload) if payload else b"") + last_chunk(trailers or []))
        else:
            self.send(payload, head)
        self.handler = _NO_HANDLER
        if not self._keep_alive:
            self.close(linger=True)
        elif self._pipelined or self.connection.blocked:
            # The next request starts on a later turn of the loop. Starting it here would make a run of quick answers
            # recurse, and starve other clients.
            self._body = _NO_BODY
            asyncio.get_running_loop().call_soon(self._await_request)
        else:
            self._await_request()

    def respond(self, status: int, fields: Fields, body: bytes = b"") -> None:
        self.end(body, self.head(status, fields, len(body)))

    def cut(self) -> None:
        """Ends a response so that the client can tell that it is not whole."""
        if self._can_chunk:
            self.close(linger=True)
        else:
            # We reset the connection, since an HTTP/1.0 client may take a plain close for the body's proper end.
            self.connection.abort(reset=True)
            self._forget()

    def pause_body(self, paused: bool) -> None:
        """Pauses or resumes reading the request's body. Time spent paused does not count towards its deadline."""
        self.connection.set_paused(BACKPRESSURE, paused)
        self._time_body(paused=paused)

    def _time_body(self, *, paused: bool) -> None:
        if self._body.ended or self.status is not None:
            return
        if paused:
            self._clear_deadline()
        else:
            self._set_deadline(self._server.limits.head_timeout)

    def _set_deadline(self, seconds: float) -> None:
        self._due = self._server.timers.now() + seconds
        if self._due < self._alarm_at:
            self._set_alarm(self._due)

    def _clear_deadline(self) -> None:
        self._due = math.inf
        self._set_alarm(math.inf)

    def _set_alarm(self, when: float) -> None:
        self._alarm_at = when
        self._server.timers.set_alarm(self, when)

    def detach(self) -> tuple[Connection, bytes]:
        """Gives up the connection after an upgrade. Returns it, and what the client has sent since its request."""
        self._forget()
        self.connection.set_paused(BACKPRESSURE | PIPELINE, False)
        return self.connection, self._pipelined

    def close(self, *, linger: bool = False) -> None:
        self.connection.close(linger=linger)
        self._forget()

    def _forget(self) -> None:
        self.handler = _NO_HANDLER
        self._clear_deadline()
        self._server.connections.discard(self)
        self._server.idle.pop(self, None)

    # The request.

    def _await_request(self) -> None:
        if self.connection.is_closing() or self.connection.blocked or not self._busy or self.handler is not _NO_HANDLER:
            return  # A client that is behind in reading gets no further answer until it catches up.
        self._busy = False
        self.status = None
        self._body = _NO_BODY
        self._server.idle[self] = None
        self._set_deadline(IDLE_S)
        self.connection.set_paused(BACKPRESSURE | PIPELINE, False)
        if self._pipelined:
            data = self._pipelined
            self._pipelined = b""
            self.connection.deliver(data)

    def handshake_started(self, transport: asyncio.BaseTransport) -> None:
        self._attach(transport)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # With TLS, `handshake_started` has attached already, and the handshake and head share one deadline.
        if self._splitter is None:
            self._attach(transport)

    def _attach(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, Connection)
        self.connection = transport
        transport.send_timeout = self._server.limits.send_timeout
        self._begin_head()
        self._time_head()

    def _begin_head(self) -> HeadSplitter:
        self._server.idle.pop(self, None)
        self._method = "GET"
        self._keep_alive = False
        self._splitter = HeadSplitter(self._server.limits.head)
        return self._splitter

    def _time_head(self) -> None:
        self._set_deadline(SURPLUS_S if self._surplus else self._server.limits.head_timeout)

    def data_received(self, data: bytes) -> None:
        if not self._busy:
            self._read_head(data)
        elif not self._body.ended:
            self._pass_body(self._read_body(data))
        else:
            self._keep_for_later(data)

    def _keep_for_later(self, data: bytes) -> None:
        """Keeps bytes of the next request, up to a limit.

        We go on reading during a response to notice a client leave.
        """
        self._pipelined += data
        if len(self._pipelined) > self._server.limits.head:
            self.connection.set_paused(PIPELINE, True)

    def _read_head(self, data: bytes) -> None:
        was_idle = self._splitter is None
        try:
            found = (self._splitter or self._begin_head()).feed(data)
            if found is None:
                if was_idle:
                    self._time_head()
                return
            request = parse_request(found[0])
        except BadHead as error:
            self._refuse(None, error.status, str(error))
            return
        self._splitter = None
        self._busy = True
        self._body = request.body()
        self._method = request.method
        self._can_chunk = request.version == "1.1"
        self._keep_alive = request.keep_alive
        # The body that came with the head is decoded first: if it is malformed, nothing is passed on.
        payload = self._read_body(found[1])
        if self._surplus:
            self._refuse(request, 503, "too many connections (limits.connections, or the descriptor limit)")
        elif self._body.error:
            self._refuse(request, 400, self._body.error)
        else:
            if not self._body.ended:
                self._time_body(paused=False)
            self._app.serve(self, request)
            self._pass_body(payload)

    def _read_body(self, data: bytes) -> bytes:
        payload = self._body.feed(data)
        self.connection.bulk_bytes = self._body.bulk_bytes
        if self._body.ended:
            if self._body.rest:
                self._keep_for_later(self._body.rest)
                self._body.rest = b""
            self._due = math.inf
        elif self._due != math.inf:
            latest = self._server.timers.now() + self._server.limits.head_timeout
            self._due = min(self._due + len(payload) / MIN_BODY_BYTES_PER_S, latest)
        return payload

    def _pass_body(self, payload: bytes) -> None:
        body = self._body
        if payload:
            self.handler.on_body(payload)
        if body.error:
            self._reject_body(400, body.error)
        elif body.ended:
            self._body = _NO_BODY  # A long response need not keep its request's decoder in memory.
            self.handler.on_body_end(body.trailers)

    def _reject_body(self, status: int, message: str) -> None:
        if not self.handler.on_bad_body(status, message):
            self.drop()

    def _refuse(self, request: Request | None, status: int, message: str) -> None:
        self._busy = True
        self._keep_alive = False
        self._app.refuse(self, request, status, message)

    def on_alarm(self, now: float) -> None:
        self._alarm_at = math.inf
        if now < self._due:
            self._set_alarm(self._due)
        elif self._busy:
            self._reject_body(408, "the request's body came too slowly (limits.head_timeout)")
        elif self._splitter is not None and self._splitter.started:
            self._refuse(None, 408, "the request's head came too slowly (limits.head_timeout)")
        else:
            self.close()

    def pause_writing(self) -> None:
        self.handler.on_client_blocked(True)

    def resume_writing(self) -> None:
        if self.handler is not _NO_HANDLER:
            self.handler.on_client_blocked(False)
        elif self.status is not None:
            asyncio.get_running_loop().call_soon(self._await_request)

    def eof_received(self) -> None:
        # As in nginx, a client that stops sending has left: there is no other way to learn of that promptly.
        self.drop()

    def connection_lost(self, error: Exception | None) -> None:
        if error is not None and self._splitter is not None and (why := _why_handshake_failed(self.connection, error)):
            self._app.note_failed_handshake(self, f"the client's TLS handshake failed: {why}")
        self.drop()

    def drop(self) -> None:
        """Closes the connection, and tells the handler, if there still is one, that its client has gone."""
        handler = self.handler
        self._give_up()
        handler.on_client_gone()

    def _give_up(self) -> None:
        if self.handler is not _NO_HANDLER and self.status is not None:
            self.cut()
        else:
            self.close()

    def crash(self, error: Exception) -> None:
        handler = self.handler
        handler.crash(error)
        if self.handler is handler:
            self._give_up()


def _why_handshake_failed(connection: Connection, error: Exception) -> str | None:
    """Returns why a client's TLS handshake failed.

    Returns None if the handshake succeeded, or never began, as when a load balancer only checks the port.
    """
    tls: ssl.SSLObject | None = connection.get_extra_info("ssl_object")
    if tls is None or tls.version() is not None:
        return None
    if isinstance(error, ssl.SSLError):
        reason = error.reason or "no reason was given"
        if reason == "HTTP_REQUEST":
            return "it sent plain HTTP; its URL must start with https://"
        if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
            return f"it does not trust our certificate ({reason})"
        if "CERTIFICATE" in reason:
            return f"it has no certificate that `client_ca` accepts ({reason})"
        return reason
    # A cipher is chosen once the client's first message has come. Some clients then hang up with no alert.
    return "it hung up half-way, as some do if they do not trust our certificate" if tls.cipher() else None


@functools.lru_cache(maxsize=1)
def _http_date(second: int) -> str:
    return formatdate(second, usegmt=True)
