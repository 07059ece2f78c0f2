"""The delivery to a client that wants one document. Nothing is sent until the end, so any failure can be retried."""

import time

from rawproxy.config.schema import ModelRoute
from rawproxy.credentials.redactor import without_key
from rawproxy.gateway.endpoints.counting import NOT_COUNTED
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.delivery import Delivery
from rawproxy.gateway.model.reading import DocumentReading, EventReading
from rawproxy.gateway.model.usage import Meter
from rawproxy.llm.call import Call
from rawproxy.llm.endpoints.answers import usage_of
from rawproxy.llm.endpoints.counting import reworded
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Delta, Event, Usage
from rawproxy.llm.jsonio import outline
from rawproxy.llm.stream.codec import Encoder

MAX_VALUES = 250_000  # past this, only the small members are read: each value parsed takes a hundred bytes


class WholeDelivery(Delivery):
    """In the client's dialect the vendor's document passes. Across dialects it streams, and an encoder gathers one."""

    __slots__ = ("_call", "_encoder")

    def __init__(self, exchange: Exchange, call: Call, route: ModelRoute, meter: Meter) -> None:
        super().__init__(exchange, route, meter)
        self._call = call
        self._encoder: Encoder | None = None  # from an attempt's first output until it is settled

    async def outcome(self, attempt: Attempt) -> Failure | None:
        if (failure := await attempt.outcome) is not None:
            return failure
        if isinstance(attempt.reading, DocumentReading):
            return await self._send_document(attempt, attempt.reading)
        self._send_gathered(attempt)
        return None

    def settle(self, attempt: Attempt) -> None:
        self._encoder = None
        super().settle(attempt)

    def on_output(self, attempt: Attempt, events: list[Event], now: float) -> None:
        if self._encoder is None:
            self._note_first_output(attempt, now)
            self._encoder = self._call.encoder(self.exchange.record.request_id, int(time.time()))
            self._encoder.begin(attempt.pick.name, attempt.same_dialect)
        try:
            for event in events:
                self._encoder.delta(event) if isinstance(event, Delta) else self._encoder.event(event)
        except Refused as refusal:
            self._refuse_answer(attempt, refusal)

    def on_end(self, attempt: Attempt, preamble: list[Event], now: float) -> None:
        if isinstance(attempt.reading, EventReading):
            self.on_output(attempt, preamble, now)
        self._decide(attempt, None)

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        self._decide(attempt, failure)

    async def _send_document(self, attempt: Attempt, reading: DocumentReading) -> Failure | None:
        gateway, endpoint, document = self.exchange.gateway, self.exchange.endpoint, reading.document.getvalue()
        cleaned, reading.usage, failure = await gateway.work.run(
            len(document), inspect, document, attempt.errors, attempt.secret
        )
        if failure is not None:
            return attempt.recorder.blame(failure)
        document = cleaned or document
        if endpoint.counts and not attempt.same_dialect and not (document := reworded(document, endpoint.api.form)):
            return attempt.recorder.blame(NOT_COUNTED)
        self._note_first_output(attempt, gateway.timers.now())
        attempt.lease.succeeded()
        self._respond(attempt, document)
        return None

    def _send_gathered(self, attempt: Attempt) -> None:
        assert self._encoder is not None
        attempt.lease.succeeded()
        try:
            self._respond(attempt, self._encoder.end())
        except Refused as refusal:
            self._refuse_answer(attempt, refusal)

    def _respond(self, attempt: Attempt, document: bytes) -> None:
        self._commit(attempt)
        self.exchange.record.writes_out = 1
        self.exchange.respond(200, [("Content-Type", "application/json")], document)

    def _refuse_answer(self, attempt: Attempt, refusal: Refused) -> None:
        """The vendor has answered, and will bill for it, but the client's API cannot carry that answer."""
        self._commit(attempt)
        self.exchange.fail(attempt.recorder.blame(refusal.failure))


def inspect(body: bytes, errors: ErrorTable, key: str) -> tuple[bytes | None, Usage | None, Failure | None]:
    """Of a vendor's document: itself without our key, if that was there; its usage; and any error inside its 200."""
    cleaned = without_key(key, body)
    try:
        document = outline(cleaned, MAX_VALUES)
    except ValueError:
        if body.lstrip().startswith((b"{", b"[")):
            return None, None, Failure(Code.TRUNCATED, "answered 200 with JSON that is unfinished or malformed")
        return None, None, Failure(Code.UPSTREAM_ERROR, "answered 200 with a body that is not JSON")
    return None if cleaned is body else cleaned, usage_of(document), errors.find(document)
