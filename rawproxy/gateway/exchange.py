"""One request and its response: its id, its client, its steps, its errors, and the single way in which it ends."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol, Self

from rawproxy.config.schema import Client
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.memory import NO_ROOM, Share
from rawproxy.gateway.upload import Upload, check_size
from rawproxy.http.downstream import Downstream, Handler
from rawproxy.llm.call import Call
from rawproxy.llm.endpoints.table import ENDPOINTS, Endpoint
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.stream.codec import Encoder
from rawproxy.net.connection import Connection
from rawproxy.observe.record import CANCELLED, MAX_LOGGED_CHARS, MAX_REASON_CHARS, OK, Record, rounded
from rawproxy.observe.trace import Trace, parent_of
from rawproxy.quota.admission import Admission
from rawproxy.quota.store.base import WINDOW_S
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request

MAX_LOGGED_METHOD_CHARS = 32
REDEEM_PREFIX = "/v1/stream/"
REDEEM_PATH = REDEEM_PREFIX + "{id}"
TRANSCRIPT_PREFIX = "/v1/tickets/"
TRANSCRIPT_PATH = TRANSCRIPT_PREFIX + "{id}"

_SANE_ID = re.compile(r"[-A-Za-z0-9_.:=+/]{1,128}")
_TICKET = re.compile(f"({REDEEM_PREFIX}|{TRANSCRIPT_PREFIX}).+")
_DEFAULT_ENDPOINT = ENDPOINTS["/v1/chat/completions"]
_STOPPED_READING = "the client stopped reading its answer, so we closed its connection (limits.send_timeout)"

log = logging.getLogger("rawproxy")


def without_ticket(path: str) -> str:
    """Hides a ticket's id wherever it is in the path, since a ticket in a malformed URL can still be redeemed."""
    return _TICKET.sub(r"\1{id}", path) if REDEEM_PREFIX in path or TRANSCRIPT_PREFIX in path else path


class Outlet(Protocol):
    """What a streamed answer is written to: the client's connection, or an answer that outlives its connections."""

    @property
    def status(self) -> int | None: ...
    @property
    def chunked(self) -> bool: ...
    @property
    def connection(self) -> Connection | None: ...
    def head(self, status: int, fields: Fields) -> bytes: ...
    def send(self, payload: bytes, head: bytes = b"") -> None: ...
    def end(self, payload: bytes = b"", head: bytes = b"") -> None: ...


class Exchange(Handler):
    """One request and its response. This class serves those that need no upstream.

    A subclass that holds anything more releases it in `on_finish`.
    """

    __slots__ = (
        "_body_ended",
        "_early_body",
        "_started",
        "_task",
        "_upload",
        "_waits",
        "admission",
        "client",
        "config",
        "downstream",
        "endpoint",
        "fields",
        "finished",
        "for_event_source",
        "gateway",
        "ignores_retry_advice",
        "queued_at",
        "record",
        "share",
        "started_at",
        "trace",
    )

    def __init__(self, gateway: Gateway, downstream: Downstream, request: Request | None) -> None:
        self.gateway = gateway
        self.config = gateway.config  # A running exchange keeps the config that it began with.
        self.downstream = downstream
        self.started_at = gateway.timers.now()
        self.finished = False
        self.endpoint: Endpoint = _DEFAULT_ENDPOINT  # Errors are written in this endpoint's format.
        # Whether the client ignores `x-should-retry`, so that an error's status must say that a retry is futile.
        self.ignores_retry_advice = False
        self.for_event_source = False  # Whether this request is a browser's EventSource opening a ticket's URL.
        self.client: Client | None = None
        self.admission: Admission | None = None
        self.queued_at: float | None = None  # When its present wait in a queue began.
        self._waits = 0  # The number of its waits in a queue. The parts of a batch may wait at the same time.
        self.share = Share(gateway.memory)  # The request's part of limits.bodies.
        self._task: asyncio.Task[None] | None = None
        self._started = False  # Whether the task has begun to run.
        self._early_body = b""  # The body bytes that came before the task began, which are a read or two at most.
        self._body_ended = False
        self._upload: Upload | None = None
        headers = request.headers if request else {}
        request_id = headers.get("x-request-id")
        if request_id and _SANE_ID.fullmatch(request_id):
            # The log and the vendor get a redacted id, in case it holds a secret.
            shown_id = gateway.redactor.hide(request_id)
        else:
            shown_id = request_id = gateway.new_request_id()
        self.record = Record(shown_id, request.method, request.path) if request else Record(shown_id, "", "")
        self.trace: Trace | None = None
        if self.config.tracing is not None or "traceparent" in headers:
            self.join_trace(headers)
        self.fields: Fields = [("X-Request-Id", request_id)]  # These headers go on any response.
        downstream.handler = self
        gateway.exchanges.add(self)

    def join_trace(self, headers: Mapping[str, str]) -> None:
        """Begins a span under the client's trace. The log names that trace even if `tracing` is off."""
        parent = parent_of(headers)
        self.trace = self.gateway.tracer.begin(parent)
        known = self.trace or parent
        self.record.trace_id = known.trace_id if known else None

    # The request.

    def run(self, serve: Callable[[Self, Request], Awaitable[None]], request: Request) -> None:
        """Serves the request in a task. If `serve` raises Refused, the client gets that error.

        The task is cancelled if the exchange ends while it waits, as when the client leaves. So it must shield any
        future that it shares with others.
        """
        self._task = self.gateway.timers.loop.create_task(self._run(serve, request))

    async def _run(self, serve: Callable[[Self, Request], Awaitable[None]], request: Request) -> None:
        self._started = True
        try:
            await serve(self, request)
        except Refused as refusal:
            if not self.finished:
                self.fail(refusal.failure)
        except Exception as error:
            self.crash(error)
        finally:
            self._task = None

    def begin_queueing(self) -> float:
        """Notes that the request waits in a queue. If its memory is needed meanwhile, it is refused.

        Returns the time from which `timeouts.queue` runs, which is for all of the request's waits together.
        """
        self._waits += 1
        if self.queued_at is None:
            self.queued_at = self.gateway.timers.now()
            self.share.mark_waiting(lambda: self.fail(NO_ROOM))
        return self.queued_at - (self.record.queued_s or 0)

    def end_queueing(self) -> None:
        self._waits -= 1
        if not self._waits and self.queued_at is not None:
            self._leave_queue(self.queued_at)

    def _leave_queue(self, queued_at: float) -> None:
        """Adds the wait that began at `queued_at` to the log's record and the trace."""
        self.share.mark_needed()
        now = self.gateway.timers.now()
        self.record.queued_s = rounded((self.record.queued_s or 0) + now - queued_at)
        if self.trace is not None:
            self.trace.queued.append((queued_at, now))
        self.queued_at = None

    def authenticate(self, request: Request) -> None:
        if client := self.gateway.access.admit(request, self.downstream.connection):
            self.set_client(client)
            self.read_user_header(client, request)

    def read_user_header(self, client: Client, request: Request) -> None:
        """Notes the user that a client names in a header. A name in the body is noted when that is parsed."""
        if client.users is not None and client.users.header in request.headers:
            # Heads are read as Latin-1, but applications write names in UTF-8.
            written = request.headers[client.users.header].encode("latin-1").decode(errors="backslashreplace")
            self.record.user = self.gateway.ledger.user_name(client, written)

    def set_client(self, client: Client | None) -> None:
        self.client = client
        self.record.client = client.name if client else None
        self.share.belongs_to(client)

    async def read_body(self, request: Request) -> bytes:
        """Returns the whole body, inflated. Call it before the task's first wait, or the body is dropped."""
        early_body = self._early_body
        self._early_body = b""
        if self._body_ended and "content-encoding" not in request.headers and "expect" not in request.headers:
            # A short body has come with its head, so there is nothing to gather.
            check_size(len(early_body), self.config.limits.body)
            self.share.take(len(early_body))
            return early_body
        self._upload = upload = Upload(request, self.config.limits.body, self.share)
        try:
            if not self._body_ended:
                # The quota is checked first, to spare a client that is past it the upload.
                self.gateway.ledger.check(self.client)
            if "100-continue" in request.tokens("expect"):
                self.downstream.send_interim(100, [])
            upload.add(early_body)
            if not self._body_ended:
                await upload.received
            return await upload.whole(self.gateway.timers.turns)
        finally:
            self._upload = None

    def on_body(self, data: bytes) -> None:
        try:
            if self._upload is not None:
                self._upload.add(data)
            elif not self._started:
                self._early_body += data
        except Refused as refusal:
            self.refuse(refusal.failure)

    def on_body_end(self, trailers: Fields) -> None:
        self._body_ended = True
        if self._upload is not None:
            self._upload.received.set_result(None)

    # The response.

    @property
    def outlet(self) -> Outlet:
        return self.downstream

    def make_encoder(self, call: Call) -> Encoder:
        """Returns a new encoder of an answer in the client's API."""
        call.asked.clock = time.time
        return call.encoder(self.record.request_id, int(time.time()))

    def respond(self, status: int, fields: Fields, body: bytes = b"", code: str = OK) -> None:
        """Sends a whole response, and finishes."""
        self.downstream.respond(status, self.fields + fields, body)
        self.finish(code, status)

    def refuse(self, failure: Failure, status: int | None = None) -> None:
        """Answers with an error. The response's head must not have gone."""
        self.note_failure(failure)
        content_type, body = self.endpoint.error_body(failure)
        fields = [("Content-Type", content_type)]
        if failure.retry_after_s is not None:
            fields.append(("Retry-After", str(math.ceil(failure.retry_after_s))))
        # The client is also told not to retry if a quota's wait is long, as a day's quota's is. An SDK would ignore so
        # long a Retry-After, and retry at once.
        if failure.is_final or (failure.code is Code.CLIENT_LIMIT and (failure.retry_after_s or 0) > WINDOW_S):
            fields.append(("x-should-retry", "false"))
        if failure.code is Code.UNAUTHORIZED:
            fields.append(("WWW-Authenticate", "Bearer"))
        self.respond(status or failure.status, fields, body, failure.code)

    def fail(self, failure: Failure) -> None:
        """Ends the exchange, in whatever phase it is."""
        if self.downstream.status is None:
            self.refuse(failure)
        else:
            self.note_failure(failure)
            self.downstream.cut()
            self.finish(failure.code)

    def note_failure(self, failure: Failure) -> None:
        """Puts the reason in the log's record. Call it before the response is sent, which may close the connection."""
        record = self.record
        if record.reason is None and not self.finished:
            record.reason = self.gateway.redactor.hide(failure.log_message or failure.message)[:MAX_REASON_CHARS]
        had_no_head = not record.method
        if had_no_head or (self.client is None and failure.code in (Code.UNAUTHORIZED, Code.FORBIDDEN)):
            record.peer = self.downstream.connection.peer_host

    def finish(self, code: str, status: int | None = None) -> None:
        if self.finished:
            return  # Both peers can fail in the same turn of the loop.
        self.finished = True
        gateway = self.gateway
        record = self.record
        record.code = str(code)
        record.status = status or record.status
        record.duration_s = rounded(gateway.timers.now() - self.started_at)
        try:
            self._cancel_task()
            if self.queued_at is not None:
                self._leave_queue(self.queued_at)
            self.on_finish()
        finally:
            self.share.close()
            gateway.exchanges.discard(self)
            if self.admission is not None:
                gateway.ledger.release(self.admission, record)
            self._log()

    def _cancel_task(self) -> None:
        """Cancels the request's task, unless that is the caller. Its `finally` blocks run on the loop's next turn."""
        task = self._task
        self._task = None
        if task is not None and task is not asyncio.current_task(task.get_loop()):
            task.cancel()

    def on_finish(self) -> None:
        pass

    def _log(self) -> None:
        """Redacts the fields that the client wrote, since it may have put its token anywhere, and logs the record."""
        record = self.record
        hide = self.gateway.redactor.hide
        record.model = record.model and hide(record.model)
        if record.method != "POST" or record.path not in ENDPOINTS:
            record.method = hide(record.method)[:MAX_LOGGED_METHOD_CHARS]
            record.path = hide(without_ticket(record.path))[:MAX_LOGGED_CHARS]
        self.gateway.observe(record)
        if self.trace is not None:
            self.gateway.tracer.end(self.trace, record, self.started_at)

    def on_bad_body(self, status: int, message: str) -> bool:
        failure = Failure(Code.TIMEOUT if status == 408 else Code.BAD_REQUEST, message)
        if self.downstream.status is None:
            self.refuse(failure, status)
        else:
            self.fail(failure)
        return True

    def on_client_gone(self) -> None:
        if isinstance(self.downstream.connection.error, TimeoutError) and not self.finished:
            self.record.reason = self.record.reason or _STOPPED_READING
        self.finish(CANCELLED)

    def crash(self, error: Exception) -> None:
        log.error("request %s failed", self.record.request_id, exc_info=error)
        try:
            if not self.finished:
                self.fail(Failure(Code.INTERNAL, "rawproxy failed on this request; its log has the details"))
        except Exception:
            log.exception("request %s could not be ended properly", self.record.request_id)
            self.downstream.cut()
            self.finish(Code.INTERNAL)
