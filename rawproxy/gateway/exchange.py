"""One request and its response: its id, its client, its steps, its errors, and the single way in which it ends."""

import logging
import math
import os
import re
from collections.abc import Mapping

from rawproxy.config.schema import Client
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.memory import Share
from rawproxy.gateway.pipeline import Pipeline, Steps
from rawproxy.gateway.upload import Upload
from rawproxy.http.downstream import Downstream, Handler
from rawproxy.llm.endpoints.table import ENDPOINTS, Endpoint
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.observe.record import MAX_LOGGED_CHARS, Record
from rawproxy.observe.trace import parent_of
from rawproxy.quota.ledger import Admission
from rawproxy.quota.store.base import WINDOW_S
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request

OK, CANCELLED = "OK", "CANCELLED"
MAX_LOGGED_METHOD_CHARS = 32
REDEEM_PREFIX = "/v1/stream/"
REDEEM_PATH = REDEEM_PREFIX + "{id}"

_SANE_ID = re.compile(r"[-A-Za-z0-9_.:=+/]{1,128}")
_TICKET = re.compile(f"{REDEEM_PREFIX}.+")
_DEFAULT_ENDPOINT = ENDPOINTS["/v1/chat/completions"]

log = logging.getLogger("rawproxy")


def without_ticket(path: str) -> str:
    """Anywhere in the path, since a URL that was put together wrongly leaves its ticket good."""
    return _TICKET.sub(REDEEM_PATH, path)


class Exchange(Handler):
    """By itself it gives answers that need no upstream. One that has more releases it in `on_finish`."""

    __slots__ = (
        "_upload",
        "admission",
        "client",
        "config",
        "downstream",
        "endpoint",
        "fields",
        "finished",
        "gateway",
        "pipeline",
        "record",
        "share",
        "started_at",
        "trace",
        "unadvised",
    )

    def __init__(self, gateway: Gateway, downstream: Downstream, request: Request | None) -> None:
        self.gateway = gateway
        self.config = gateway.config  # a running exchange keeps the config that it began with
        self.downstream = downstream
        self.started_at = gateway.timers.now()
        self.finished = False
        self.endpoint: Endpoint = _DEFAULT_ENDPOINT  # whose shape errors have
        self.unadvised = False  # the client ignores `x-should-retry`, so its errors must say that another way
        self.client: Client | None = None
        self.admission: Admission | None = None
        self.pipeline = Pipeline(gateway.timers)
        self.share = Share(gateway.memory)  # of limits.bodies, for its request
        self._upload: Upload | None = None
        request_id = request.headers.get("x-request-id", "") if request else ""
        if _SANE_ID.fullmatch(request_id):
            shown_id = gateway.redactor.hide(request_id)  # to the log and the vendor
        else:
            shown_id = request_id = os.urandom(12).hex()
        self.record = Record(shown_id, request.method, request.path) if request else Record(shown_id, "", "")
        self.join_trace(request.headers if request else {})
        self.fields: Fields = [("X-Request-Id", request_id)]  # on every response
        downstream.handler = self
        gateway.exchanges.add(self)

    def join_trace(self, headers: Mapping[str, str]) -> None:
        """Even without `tracing`, the log names the client's trace."""
        parent = parent_of(headers)
        self.trace = self.gateway.tracer.begin(parent)
        known = self.trace or parent
        self.record.trace_id = known.trace_id if known else None

    # The steps.

    def run(self, steps: Steps) -> None:
        """They may raise Refused. If the exchange ends while one waits, as when the client leaves, they are closed."""
        self.pipeline.start(steps, self._on_error)

    def _on_error(self, error: Exception) -> None:
        if not isinstance(error, Refused):
            self.crash(error)
        elif not self.finished:
            self.fail(error.failure)

    def authenticate(self, request: Request) -> None:
        self.set_client(self.gateway.access.admit(request, self.downstream.connection))

    def set_client(self, client: Client | None) -> None:
        self.client = client
        self.record.client = client.name if client else None

    async def read_body(self, request: Request) -> bytes:
        self._upload = Upload(request, self.config.limits.body, self.share)
        try:
            self.gateway.ledger.check(self.client)
            if "100-continue" in request.tokens("expect"):
                self.downstream.send_interim(100, [])
            return await self._upload.whole(self.gateway.timers.turns)
        finally:
            self._upload = None

    def on_body(self, data: bytes) -> None:
        try:
            if self._upload is not None:
                self._upload.add(data)
        except Refused as refusal:
            self.refuse(refusal.failure)

    def on_body_end(self, trailers: Fields) -> None:
        if self._upload is not None:
            self.pipeline.settle(self._upload.received, None)

    # The response.

    def respond(self, status: int, fields: Fields, body: bytes = b"", code: str = OK) -> None:
        """Sends a whole response, and finishes."""
        self.downstream.respond(status, self.fields + fields, body)
        self.finish(code, status)

    def refuse(self, failure: Failure, status: int | None = None) -> None:
        """Answers with an error. The response's head must not have gone."""
        content_type, body = self.endpoint.error_body(failure)
        fields = [("Content-Type", content_type)]
        if failure.retry_after_s is not None:
            fields.append(("Retry-After", str(math.ceil(failure.retry_after_s))))
        # An SDK ignores a wait as long as a day's quota asks for, and would retry at once.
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
            self.downstream.cut()
            self.finish(failure.code)

    def finish(self, code: str, status: int | None = None) -> None:
        if self.finished:
            return  # both peers can fail in the same turn of the loop
        self.finished = True
        gateway, record = self.gateway, self.record
        record.code = str(code)
        record.status = status or record.status
        record.duration_s = round(gateway.timers.now() - self.started_at, 4)
        try:
            self.pipeline.cancel()
            self.on_finish()
        finally:
            self.share.close()
            gateway.exchanges.discard(self)
            if self.admission is not None:
                gateway.ledger.release(self.admission, record)
            self._log()

    def on_finish(self) -> None:
        pass

    def _log(self) -> None:
        """These fields are the client's own words, and a client can put its token anywhere."""
        record, hide = self.record, self.gateway.redactor.hide
        record.model = record.model and hide(record.model)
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
