"""Brings an attempt's answer to the client, as a stream or as one document.

A delivery listens to all of its exchange's attempts. It tells the Forwarder how each turned out, through
`Attempt.outcome`, and it outlives the Forwarder, since it does not hold the prompt.
"""

import asyncio
import io
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from urllib.parse import quote

from msgspec.structs import replace

from rawproxy.config.schema import ModelRoute
from rawproxy.credentials.redactor import without_key
from rawproxy.gateway.endpoints.counting import NOT_COUNTED
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.answer import Answer
from rawproxy.gateway.model.attempt import Attempt, Listener, Pause
from rawproxy.gateway.model.reading import DocumentReading, EventReading
from rawproxy.gateway.model.response_keeper import ResponseKeeper
from rawproxy.gateway.model.resume import Resume
from rawproxy.gateway.model.retry_advice import pass_rate_limits
from rawproxy.gateway.model.usage import Meter
from rawproxy.llm.call import Call
from rawproxy.llm.endpoints.answers import usage_of
from rawproxy.llm.endpoints.counting import reworded
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Failure, Refused
from rawproxy.llm.events import Delta, End, Event, Usage
from rawproxy.llm.formats.common.encode import BlockEncoder
from rawproxy.llm.formats.responses.custom_calls import CUSTOM_CALLS, response_with_custom_calls
from rawproxy.llm.stream import empty
from rawproxy.llm.stream.codec import Encoder
from rawproxy.llm.stream.document import read_document
from rawproxy.llm.text_calls.decoders import TEXT_TOOL_CALLS, completion_with_calls
from rawproxy.observe.record import CANCELLED, OUTPUT_LIMIT, rounded
from rawproxy.routing.repairs import subject_of
from rawproxy.wire.heads import Response

ADAPTED_HEADER = "X-Rawproxy-Adapted"


class Delivery(Listener):
    """The base of all deliveries. It tracks the open attempts, and sets the answer's headers and log fields."""

    __slots__ = (
        "_failover_on",
        "_held_back",
        "_learned_repairs",
        "_passes_rate_limits",
        "_timers",
        "answering",
        "exchange",
        "meter",
        "open_attempts",
        "response_keeper",
    )

    def __init__(self, gateway: Gateway, exchange: Exchange, route: ModelRoute, meter: Meter) -> None:
        self.exchange = exchange
        self.meter = meter
        self.answering: Attempt | None = None  # The attempt whose output is streaming to the client.
        self.open_attempts: list[Attempt] = []  # The attempts that have not been ended: one, or two during a hedge.
        self.response_keeper: ResponseKeeper | None = None  # Only a request to the Responses API can have a keeper.
        # The vendor's rate-limit headers are passed on only if they hold for the whole route. A ticket's holder never
        # gets them, being an end user who is not to learn the limits of the operator's account.
        self._passes_rate_limits = route.has_one_account and not exchange.for_event_source
        self._failover_on = route.failover_on
        # The latest attempt whose answer was empty and led to a failover, and a function that sends that answer after
        # all.
        self._held_back: tuple[Attempt, Callable[[], Awaitable[None]]] | None = None
        self._timers = gateway.timers
        self._learned_repairs = gateway.learned_repairs

    # What the Forwarder asks of it.

    def hold_head(self) -> None:
        """Keeps the response's head back until the next attempt, so that a wait in the queue can end in a 503."""

    def add(self, attempt: Attempt) -> None:
        self.open_attempts.append(attempt)
        self.exchange.record.attempts.append(attempt.record)
        if attempt.adapted or self.exchange.record.adapted:
            # The header is set now, since a heartbeat may send the head before there is any output.
            self._note_adapted(attempt)

    async def outcome(self, attempt: Attempt) -> Failure | None:
        """Waits for the attempt. Returns its failure, or None once the client has its answer or the start of it."""
        return await attempt.outcome

    async def send_held_back(self) -> bool:
        """Sends the answer that had no output, since no target has a better one. Returns False if there is none."""
        if self._held_back is None:
            return False
        attempt, send = self._held_back
        attempt.record.code = attempt.record.reason = None
        self._put_last_in_log(attempt)
        await send()
        return True

    def give_up(self, failure: Failure) -> None:
        """Tells the client that no target has answered."""
        self.exchange.fail(failure)

    def end_attempt(self, attempt: Attempt) -> None:
        """Closes an attempt, completes its record, frees what it holds and charges it. Every attempt ends here."""
        if attempt not in self.open_attempts:
            return
        self.open_attempts.remove(attempt)
        streamed = attempt is self.answering
        if streamed:
            self.answering = None
        attempt.close()
        attempt.complete_record(streamed=streamed)
        record = self.exchange.record
        if streamed and attempt.record.streamed:
            record.longest_gap_s = max(record.longest_gap_s or 0.0, attempt.record.longest_gap_s or 0.0)
        record.events_in += attempt.reading.frames
        attempt.share.close()
        # This call does nothing if the lease has already succeeded or failed.
        attempt.lease.abandoned(self._timers.now())
        self.meter.settle(attempt)

    def cost(self) -> str | None:
        """Returns the exchange's cost in US dollars, if it has one. Call it only once the answer is whole."""
        for attempt in self.open_attempts:
            self.meter.settle(attempt)
        return self.meter.cost()

    def close(self) -> None:
        self._held_back = None
        if self.response_keeper is not None:
            self.response_keeper.close()
        while self.open_attempts:
            self.end_attempt(self.open_attempts[0])

    # What an attempt reports.

    def on_request_dropped(self, size: int) -> None:
        self.exchange.share.give_back(size)

    def on_head(self, attempt: Attempt, response: Response) -> None:
        if self._passes_rate_limits:
            pass_rate_limits(self.exchange.fields, response.headers, attempt.recorder.redactor)

    def crash(self, error: Exception) -> None:
        self.exchange.crash(error)

    def _set_outcome(self, attempt: Attempt, outcome: Failure | None) -> None:
        if not attempt.outcome.done():
            attempt.outcome.set_result(outcome)

    def _note_first_output(self, attempt: Attempt, now: float) -> None:
        attempt.record.first_token_s = rounded(now - attempt.started_at)
        attempt.lease.answered(now)
        if attempt.repairs:
            subject = subject_of(self.exchange.record.client, attempt.selection)
            self._learned_repairs.remember(subject, attempt.repairs, now)

    def _hold_back(
        self, attempt: Attempt, why_empty: Failure | None, send: Callable[[], Awaitable[None]]
    ) -> Failure | None:
        """Notes that an answer has no output, and turns it into a failure if the route's `failover_on` says so."""
        if why_empty is None:
            return None
        if why_empty == empty.OUT_OF_TOKENS:
            attempt.record.empty = OUTPUT_LIMIT
            return None
        attempt.record.empty = why_empty.code.value
        if why_empty.code not in self._failover_on:
            return None
        # An empty answer counts as an answer here, since the target is healthy and will bill for it.
        self._note_first_output(attempt, self._timers.now())
        attempt.lease.succeeded()
        self._held_back = attempt, send
        return attempt.recorder.blame(why_empty)

    def _put_last_in_log(self, attempt: Attempt) -> None:
        """Moves the attempt that answered to the end of the log's list, where readers expect it."""
        self.exchange.record.attempts.sort(key=lambda record: record is attempt.record)

    def _commit(self, attempt: Attempt) -> None:
        """Makes this attempt the one that the response's headers and the log describe."""
        exchange = self.exchange
        self._note_adapted(attempt)
        selection = attempt.selection
        exchange.fields.append(_target_field(selection.target.provider.name, selection.model))
        if (waited_s := attempt.record.first_token_s) is not None:
            exchange.record.first_token_s = rounded(attempt.started_at - exchange.started_at + waited_s)

    def _note_adapted(self, attempt: Attempt) -> None:
        record = self.exchange.record
        fields = self.exchange.fields
        if record.adapted:
            fields[:] = [field for field in fields if field[0] != ADAPTED_HEADER]
        record.adapted = attempt.adapted
        if attempt.adapted:
            fields.append((ADAPTED_HEADER, ", ".join(attempt.adapted)))


@lru_cache(maxsize=256)
def _target_field(provider: str, model: str) -> tuple[str, str]:
    return "X-Rawproxy-Target", quote(f"{provider}/{model}", safe="/:@")


class StreamDelivery(Delivery):
    """Delivers an answer as a stream. The first attempt to give output wins, and any other is cancelled."""

    __slots__ = ("_block_encoder", "answer", "resume")

    def __init__(self, gateway: Gateway, exchange: Exchange, call: Call, route: ModelRoute, meter: Meter) -> None:
        super().__init__(gateway, exchange, route, meter)
        encoder = exchange.make_encoder(call)
        self.answer = Answer(exchange, gateway.timers, gateway.batcher, encoder)
        inner = encoder.unwrapped()
        self._block_encoder = inner if isinstance(inner, BlockEncoder) else None
        if self._block_encoder is not None:
            self._block_encoder.on_growth = self._on_growth
        self.resume: Resume | None = None

    def hold_head(self) -> None:
        if self.exchange.outlet.status is None:
            self.answer.set_heartbeat(None)

    def add(self, attempt: Attempt) -> None:
        super().add(attempt)
        attempt.record.resume = self.resume is not None and self.resume.was_cut
        self.answer.set_heartbeat(attempt.selection.target.settings.heartbeat)

    def close(self) -> None:
        self.resume = None
        self.answer.close()
        if self._block_encoder is not None:
            self._block_encoder.on_growth = None
        self.exchange.record.writes_out = self.answer.writes
        super().close()

    def kept_bytes(self) -> int:
        return self.answer.held_bytes + (self._block_encoder.kept_bytes if self._block_encoder else 0)

    def _on_growth(self) -> None:
        """Counts the encoder's memory on the loop's next turn, since a pause must not interrupt the pump's batch."""
        asyncio.get_running_loop().call_soon(self._count_memory)

    def _count_memory(self) -> None:
        if self.answering is not None:
            self.answering.count_memory()

    def on_output(self, attempt: Attempt, events: list[Event], now: float) -> None:
        if attempt.record.first_token_s is None:
            self._note_first_output(attempt, now)
            self._begin_answer(attempt, events, now)
        else:
            self._add_to_answer(events, now)

    def _add_to_answer(self, events: list[Event], now: float) -> None:
        if self.response_keeper is not None:
            self.response_keeper.watch(events)
        self.answer.add(events, now)

    def on_end(self, attempt: Attempt, preamble: list[Event], now: float) -> None:
        if attempt.record.first_token_s is None and not attempt.record.resume:
            send = partial(self._send_empty, attempt, preamble)
            if failure := self._hold_back(attempt, empty.why_empty(preamble), send):
                self._set_outcome(attempt, failure)
                return
        attempt.lease.succeeded()
        self.on_output(attempt, [*preamble, End()], now)

    async def _send_empty(self, attempt: Attempt, events: list[Event]) -> None:
        self._begin_answer(attempt, [*events, End()], self._timers.now())

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        if attempt.record.first_token_s is None:
            self._set_outcome(attempt, failure)
            return
        now = self._timers.now()
        attempt.lease.failed(failure, now)
        resumed = self.resume is not None and self.resume.take_over(attempt, failure)
        if not resumed and not self.exchange.finished:
            self.answer.add([replace(failure, advice_ignored=self.exchange.ignores_retry_advice)], now)

    def _begin_answer(self, attempt: Attempt, events: list[Event], now: float) -> None:
        selection = attempt.selection
        self.answering = attempt
        if len(self.exchange.record.attempts) > 1:
            self._cancel_others(attempt)
        if self.resume is not None and attempt.record.resume:
            self.resume.join(selection)
        else:
            self._commit(attempt)
            if self.response_keeper is not None:
                encoder = None if attempt.same_dialect else self._block_encoder
                self.answer.before_end = self.response_keeper.begin_stream(selection, encoder)
        if self.answer.is_blocked:
            attempt.pause(Pause.CLIENT, True)
        self.answer.begin(selection.name, attempt.same_dialect, selection.target.settings.flush)
        # The first token is written before anything is made ready for the later ones.
        self._add_to_answer(events, now)
        attempt.stream_to(self.answer)
        self._set_outcome(attempt, None)

    def _cancel_others(self, winner: Attempt) -> None:
        for loser in [attempt for attempt in self.open_attempts if attempt is not winner]:
            loser.record.code = loser.record.code or CANCELLED
            self._set_outcome(loser, None)
            self.end_attempt(loser)
        self._put_last_in_log(winner)


class DocumentDelivery(Delivery):
    """Delivers an answer as one document. Nothing is sent until the end, so any failure can be retried.

    In the client's own dialect, the vendor's document passes as it is. In another dialect the vendor is asked for a
    stream, and an encoder gathers its events into a document.
    """

    __slots__ = ("_call", "_encoder", "_work")

    def __init__(self, gateway: Gateway, exchange: Exchange, call: Call, route: ModelRoute, meter: Meter) -> None:
        super().__init__(gateway, exchange, route, meter)
        self._call = call
        self._work = gateway.work
        self._encoder: Encoder | None = None  # The encoder lasts from an attempt's first output to that attempt's end.

    async def outcome(self, attempt: Attempt) -> Failure | None:
        if (failure := await attempt.outcome) is not None:
            return failure
        if isinstance(attempt.reading, DocumentReading):
            return await self._send_document(attempt, attempt.reading)
        await self._send_gathered(attempt)
        return None

    def end_attempt(self, attempt: Attempt) -> None:
        self._encoder = None
        super().end_attempt(attempt)

    def kept_bytes(self) -> int:
        return self._encoder.kept_bytes if isinstance(self._encoder, BlockEncoder) else 0

    def on_output(self, attempt: Attempt, events: list[Event], now: float) -> None:
        if self._encoder is None:
            if attempt.record.first_token_s is None:
                self._note_first_output(attempt, now)
            self._encoder = self.exchange.make_encoder(self._call)
            self._encoder.begin(attempt.selection.name, attempt.same_dialect)
        try:
            for event in events:
                if isinstance(event, Delta):
                    self._encoder.delta(event)
                else:
                    self._encoder.event(event)
        except Refused as refusal:
            self._refuse_answer(attempt, refusal)

    def on_end(self, attempt: Attempt, preamble: list[Event], now: float) -> None:
        failure = None
        if isinstance(attempt.reading, EventReading):
            if self._encoder is None:
                send = partial(self._send_empty, attempt, preamble)
                failure = self._hold_back(attempt, empty.why_empty(preamble), send)
            if failure is None:
                self.on_output(attempt, preamble, now)
        self._set_outcome(attempt, failure)

    async def _send_empty(self, attempt: Attempt, events: list[Event]) -> None:
        self.on_output(attempt, events, self._timers.now())
        await self._send_gathered(attempt)

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        self._set_outcome(attempt, failure)

    async def _send_document(self, attempt: Attempt, reading: DocumentReading) -> Failure | None:
        endpoint = self.exchange.endpoint
        document = reading.document.getvalue()
        corrected, reading.usage, failure = await self._work.run(
            len(document), inspect, document, endpoint.path, attempt.errors, attempt.secret
        )
        if failure is not None:
            return attempt.recorder.blame(failure)
        if corrected is not None:
            # The reading gets the corrected document too, since missing usage is estimated from its size. The original
            # may have been a stream, which is many times as large.
            document = corrected
            reading.document = io.BytesIO()
            reading.document.write(corrected)
        if "tools" in self._call.fields:
            document = await self._with_text_calls(attempt, document)
            document = await self._with_custom_calls(attempt, document)
        if endpoint.counts and not attempt.same_dialect:
            document = reworded(document, endpoint.api.form)
            if not document:
                return attempt.recorder.blame(NOT_COUNTED)
        # Checking for an empty answer means parsing the document again. So we do that only if the vendor counts no
        # output but reasoning, or if the route fails over on empty answers.
        counts_no_output = reading.usage is not None and reading.usage.output <= reading.usage.reasoning
        if counts_no_output or (self._failover_on and self._failover_on & empty.CODES):
            why = await self._work.run(
                len(document), empty.why_document_is_empty, document, endpoint.path, attempt.errors
            )
            if failure := self._hold_back(attempt, why, partial(self._respond, attempt, document)):
                return failure
        self._note_first_output(attempt, self._timers.now())
        attempt.lease.succeeded()
        await self._respond(attempt, document)
        return None

    async def _with_text_calls(self, attempt: Attempt, document: bytes) -> bytes:
        """Returns the document with real calls in place of any that a chat model wrote as text."""
        selection = attempt.selection
        chat = selection.target.provider.dialects.get("openai")
        if chat is None or not selection.target.settings.adapt:
            return document
        offered = self._call.text_call_tools(chat.profile, selection.model)
        with_calls = await self._work.run(len(document), completion_with_calls, document, offered) if offered else None
        if with_calls is not None:
            attempt.adapted.append(TEXT_TOOL_CALLS)
        return with_calls or document

    async def _with_custom_calls(self, attempt: Attempt, document: bytes) -> bytes:
        """Returns the document with a custom tool's call in place of any that a server made as a function's."""
        selection = attempt.selection
        dialect = selection.target.provider.dialects.get("responses")
        if dialect is None or not selection.target.settings.adapt or b'"function_call"' not in document:
            return document
        names = self._call.custom_tools(dialect.profile, selection.model)
        corrected = await self._work.run(len(document), response_with_custom_calls, document, names) if names else None
        if corrected is not None:
            attempt.adapted.append(CUSTOM_CALLS)
        return corrected or document

    async def _send_gathered(self, attempt: Attempt) -> None:
        assert self._encoder is not None
        attempt.lease.succeeded()
        try:
            await self._respond(attempt, self._encoder.end())
        except Refused as refusal:
            self._refuse_answer(attempt, refusal)

    async def _respond(self, attempt: Attempt, document: bytes) -> None:
        if self.response_keeper is not None:
            await self.response_keeper.keep_document(attempt.selection, document)
        self._commit(attempt)
        self.exchange.record.writes_out = 1
        self.exchange.respond(200, [("Content-Type", "application/json")], document)

    def _refuse_answer(self, attempt: Attempt, refusal: Refused) -> None:
        """Fails the exchange: the vendor has answered, and will bill for it, but the client's API cannot carry that."""
        self._commit(attempt)
        self.exchange.fail(attempt.recorder.blame(refusal.failure))


def inspect(body: bytes, path: str, errors: ErrorTable, key: str) -> tuple[bytes | None, Usage | None, Failure | None]:
    """Reads a vendor's document. Returns a copy if it had to be redacted or corrected, its usage, and any error."""
    read = read_document(without_key(key, body), path, errors)
    if isinstance(read, Failure):
        return None, None, read
    corrected, document = read
    return None if corrected is body else corrected, usage_of(document), errors.find(document)
