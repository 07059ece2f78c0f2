"""Serves the relayed endpoints: audio, images, moderation and reranking.

The vendor's Content-Type says how its answer reaches the client. Audio and streams of events are passed on as they
come, so their first bytes are the point of no return. Anything else is read whole first, and so can still fail over.
"""

from rawproxy.config.schema import Limits, ModelRoute, Timeouts
from rawproxy.credentials.redactor import without_key
from rawproxy.gateway.deadlines import Deadline
from rawproxy.gateway.endpoints.call_delivery import CallDelivery
from rawproxy.gateway.endpoints.metering import CallMeter
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.answer import UNBUFFERED
from rawproxy.gateway.model.attempt import Attempt, Pause
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.model.reading import DocumentReading
from rawproxy.gateway.model.serve import admit_or_wait, find_answer, parse_call
from rawproxy.gateway.relay.heads import EVENT_STREAM, media_type
from rawproxy.llm.endpoints.relayed import RelayedCall, reported_usage
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import End, Event, Frame, Usage
from rawproxy.llm.jsonio import dig, outline
from rawproxy.llm.stream.document import MAX_VALUES
from rawproxy.observe.record import OK
from rawproxy.wire import sse
from rawproxy.wire.heads import Request, Response

_JSON = "application/json"
_NO_CONTENT = Failure(Code.UPSTREAM_ERROR, "answered 200 with no content")
# An event's `type` ends in one of these if more must follow, as in `speech.audio.delta`.
_UNFINISHED = (".delta", ".segment", ".partial_image")
_FINISHED = (".done", ".completed")


async def serve(exchange: ModelExchange, request: Request) -> None:
    gateway = exchange.gateway
    headers = request.headers
    exchange.authenticate(request)
    body = await exchange.read_body(request)
    call, route = await parse_call(gateway, exchange, body, headers)
    assert isinstance(call, RelayedCall)
    json_body = body if call.multipart is None else b""
    meter = CallMeter(gateway.ledger, await admit_or_wait(gateway, exchange, route), call.estimate, json_body)
    exchange.delivery = RelayedDelivery(exchange, call, route, meter)
    await find_answer(gateway, exchange.delivery, route, call, body, headers, len(json_body))
    exchange.share.close()


class AudioReading(DocumentReading):
    """Gives out each piece of the body as it comes, untouched, and holds nothing."""

    __slots__ = ("_has_output", "_read_at")

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._has_output = False
        self._read_at = 0.0

    def feed(self, data: bytes, now: float) -> list[Event]:
        self._has_output = True
        self._read_at = now
        return [Frame("", data, None)]

    def close(self, broken: Failure | None, now: float) -> list[Event]:
        self.ending = broken or (End() if self._has_output else _NO_CONTENT)
        return []

    def deadline(self, timeouts: Timeouts, sent_at: float) -> Deadline:
        """Returns the next deadline: `timeouts.idle` once bytes have come, and `timeouts.response` before that.

        The longer wait comes first because many vendors make all the audio before they send any.
        """
        return (self._read_at + timeouts.idle, "idle") if self._has_output else super().deadline(timeouts, sent_at)

    def excuse(self, seconds: float, now: float) -> None:
        self._read_at = now


class RelayedEventsReading(AudioReading):
    """Gives out whole events, each of which has been searched for an error, for usage and for our key."""

    __slots__ = ("_errors", "_estimate", "_is_unfinished", "_key", "_parser", "_partial_bytes")

    def __init__(self, limits: Limits, errors: ErrorTable, key: str, estimate: Usage) -> None:
        super().__init__(limits)
        self._parser = sse.EventParser(limits.event)
        self._errors = errors
        self._key = key
        self._estimate = estimate
        self._is_unfinished = False
        self._partial_bytes = 0  # The number of bytes that have come since the last whole event.

    @property
    def held_bytes(self) -> int:
        return self._partial_bytes

    def feed(self, data: bytes, now: float) -> list[Event]:
        self._read_at = now
        events = self._parser.feed(data)
        self._partial_bytes = 0 if events or self._parser.between_events else self._partial_bytes + len(data)
        output = self._read(events)
        if self._parser.overflowed and self.ending is None:
            self.ending = Failure(Code.UPSTREAM_ERROR, "sent an event that is too large (limits.event)")
        return output

    def close(self, broken: Failure | None, now: float) -> list[Event]:
        # At a clean end we add the blank line that a vendor may leave out after its last event. After a cut we do not,
        # since that event may be incomplete.
        output = self._read(self._parser.close() if broken else self._parser.feed(b"\n\n"))
        if self.ending is None:
            unfinished = Failure(Code.TRUNCATED, "the stream ended before its last event")
            super().close(broken or (unfinished if self._is_unfinished else None), now)
        return output

    def _read(self, events: list[sse.RawEvent]) -> list[Event]:
        output: list[Event] = []
        for name, data in events:
            data = without_key(self._key, data)
            try:
                document = outline(data, MAX_VALUES)
            except ValueError:
                document = None
            if failure := self._errors.find(document):
                self.ending = failure
                break
            if name == sse.STRAY:
                continue
            kind = str(dig(document, ("type",)))
            if kind.endswith(_UNFINISHED):
                self._is_unfinished = True
            elif kind.endswith(_FINISHED) or data.strip() == b"[DONE]":
                self._is_unfinished = False
            self.usage = reported_usage(document, self._estimate) or self.usage
            self._has_output = True
            output.append(Frame("", sse.event(data, name), None))
        return output


class RelayedDelivery(CallDelivery):
    """Delivers a relayed call's answer.

    It sends no heartbeats, since the content type is unknown until the vendor's head has come.
    """

    __slots__ = ("_answers_with_audio", "_answers_with_text", "_content_type", "_estimate", "_length")

    def __init__(self, exchange: Exchange, call: RelayedCall, route: ModelRoute, meter: CallMeter) -> None:
        super().__init__(exchange.gateway, exchange, route, meter)
        # Only these fields are copied. Keeping the call itself would keep its upload in memory.
        self._estimate = call.estimate
        self._answers_with_audio = call.answers_with_audio
        self._answers_with_text = call.answers_with_text
        self._content_type = ""  # The Content-Type of the latest successful response.
        self._length: int | None = None  # The audio's size in bytes, if the vendor says.

    def on_head(self, attempt: Attempt, response: Response) -> None:
        super().on_head(attempt, response)
        if response.status >= 300:
            return
        kind = media_type(response)
        limits = self.exchange.config.limits
        self._content_type = attempt.recorder.redactor.hide(response.headers.get("content-type", ""))
        self._length = None
        if kind == EVENT_STREAM:
            attempt.reading = RelayedEventsReading(limits, attempt.errors, attempt.secret, self._estimate)
        elif self._answers_with_audio and not (kind.startswith("text/") or kind.endswith("json")):
            attempt.reading = AudioReading(limits)
            if not response.tokens("content-encoding") - {"identity"}:
                self._length = response.length

    # An answer that is passed on as it comes.

    def on_output(self, attempt: Attempt, events: list[Event], now: float) -> None:
        downstream = self.exchange.downstream
        head = b"" if attempt is self.answering else self._begin_answer(attempt, now)
        downstream.send(b"".join(event.data for event in events if isinstance(event, Frame)), head)
        self.exchange.record.writes_out += 1
        attempt.pause(Pause.CLIENT, downstream.connection.blocked)

    def _begin_answer(self, attempt: Attempt, now: float) -> bytes:
        """Commits to this attempt, and returns the response's head."""
        exchange = self.exchange
        self.answering = attempt
        self._note_first_output(attempt, now)
        self._commit(attempt)
        self._set_outcome(attempt, None)
        exchange.record.status = 200
        fields = [*exchange.fields, ("Content-Type", self._content_type or "application/octet-stream"), *UNBUFFERED]
        return exchange.downstream.head(200, fields, self._length)

    def on_end(self, attempt: Attempt, preamble: list[Event], now: float) -> None:
        if attempt is not self.answering:
            super().on_end(attempt, preamble, now)
            return
        attempt.lease.succeeded()
        self.exchange.downstream.end()
        self.exchange.finish(OK)

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        if attempt is not self.answering:
            super().on_failure(attempt, failure)
            return
        attempt.lease.failed(failure, self._timers.now())
        if isinstance(attempt.reading, RelayedEventsReading):
            # An SDK raises this event as an error. The cut that follows is for a client that reads only bytes.
            self.exchange.downstream.send(sse.event(self.exchange.endpoint.error_body(failure)[1]))
        self.exchange.fail(failure)

    # An answer that is read whole.

    async def outcome(self, attempt: Attempt) -> Failure | None:
        failure = await attempt.outcome
        if failure is not None or isinstance(attempt.reading, AudioReading):
            return failure
        assert isinstance(attempt.reading, DocumentReading)
        document = attempt.reading.document.getvalue()
        # HTML is not accepted as a text answer, since it would be a proxy's error page and not a transcript.
        is_text = self._answers_with_text and not self._content_type.lower().startswith("text/html")
        redacted, attempt.reading.usage, failure = await self.exchange.gateway.work.run(
            len(document), inspect, document, attempt.errors, attempt.secret, self._estimate, is_text
        )
        if failure is not None:
            return attempt.recorder.blame(failure)
        self._note_first_output(attempt, self._timers.now())
        attempt.lease.succeeded()
        self._commit(attempt)
        self.exchange.record.writes_out = 1
        content_type = (self._content_type or "text/plain; charset=utf-8") if is_text else _JSON
        self.exchange.respond(200, [("Content-Type", content_type)], redacted or document)
        return None


def inspect(
    body: bytes, errors: ErrorTable, key: str, estimate: Usage, may_be_text: bool
) -> tuple[bytes | None, Usage | None, Failure | None]:
    """Reads a whole answer. Returns a redacted copy if it held our key, its usage, and any error inside it."""
    cleaned = without_key(key, body)
    redacted = None if cleaned is body else cleaned
    try:
        document = outline(cleaned, MAX_VALUES)
    except ValueError:
        if may_be_text:
            return redacted, None, None
        return None, None, Failure(Code.UPSTREAM_ERROR, "answered 200 with a body that is not whole JSON")
    return redacted, reported_usage(document, estimate), errors.find(document)
