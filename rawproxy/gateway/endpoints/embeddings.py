"""Serves embeddings, splitting a batch that is too large for its target.

The first part goes alone, so a request that the vendor refuses costs one call. The other parts then go several at a
time, and each finds its own way through the route. The client gets every vector or an error, never a partial list.
A later part waits out a vendor's rate limit, since the client would otherwise pay for the same vectors again.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from rawproxy.config.schema import ModelRoute
from rawproxy.credentials.redactor import without_key
from rawproxy.gateway.endpoints.call_delivery import CallDelivery
from rawproxy.gateway.endpoints.metering import CallMeter, FirstPartMeter, LaterPartMeter
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.model.reading import DocumentReading
from rawproxy.gateway.model.serve import admit_or_wait, find_answer, parse_call
from rawproxy.gateway.waiting import sleep
from rawproxy.gateway.work import MAX_INLINE_BYTES
from rawproxy.llm.endpoints.batch_size import smaller_batch
from rawproxy.llm.endpoints.embedding_forms import FORMS, with_items_in_order
from rawproxy.llm.endpoints.embeddings import EmbeddingCall, Sent, check_dimensions, write_items
from rawproxy.llm.endpoints.relayed import reported_usage
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Usage
from rawproxy.llm.jsonio import outline
from rawproxy.llm.stream.document import MAX_VALUES
from rawproxy.observe.record import CANCELLED, OK, AttemptRecord
from rawproxy.wire.heads import Request, Response

# This many parts are sent at once. Titan takes one input in each request, so a batch would take minutes one part at a
# time.
PARALLEL_PARTS = 8
MAX_LOGGED_ATTEMPTS = 32
# How long a part waits after each rate limit. It gives up after the last, but starts over whenever another part is
# answered.
RATE_LIMIT_WAITS_S = (0.5, 1, 2, 4)
BEDROCK_TOKENS_HEADER = "x-amzn-bedrock-input-token-count"


async def serve(exchange: ModelExchange, request: Request) -> None:
    gateway = exchange.gateway
    exchange.authenticate(request)
    body = await exchange.read_body(request)
    call, route = await parse_call(gateway, exchange, body, request.headers)
    assert isinstance(call, EmbeddingCall)
    meter = FirstPartMeter(gateway.ledger, await admit_or_wait(gateway, exchange, route), call.estimate, body)
    exchange.delivery = batch = Batch(gateway, exchange, call, route, meter, request.headers)
    await batch.run(len(body))


class Answered(NamedTuple):
    """The result of reading a vendor's answer to one part."""

    output: bytes | None = None  # The part's items for the client's list. None means that the vendor's body passes.
    usage: Usage | None = None
    failure: Failure | None = None
    is_billed: bool = False


class Part(CallDelivery):
    """Gets the vectors of one call, or of as many of its first inputs as the target takes."""

    __slots__ = ("_gateway", "_header_tokens", "_meter", "call", "output", "tokens", "tokens_are_estimated")

    def __init__(
        self, gateway: Gateway, exchange: Exchange, call: EmbeddingCall, route: ModelRoute, meter: CallMeter
    ) -> None:
        super().__init__(gateway, exchange, route, meter)
        self._gateway = gateway
        self.call = call
        self.output = b""
        self.tokens = 0
        self.tokens_are_estimated = False
        self._meter = meter
        self._header_tokens = ""

    @property
    def sent(self) -> Sent:
        assert self.call.sent is not None
        return self.call.sent

    @property
    def is_whole_answer(self) -> bool:
        """Whether the vendor's document is just what the client asked for, so that it can pass unchanged."""
        return False

    def on_answered(self, attempt: Attempt) -> None:
        """Called when an attempt has given the vectors, just before that attempt is ended."""

    def end_attempt(self, attempt: Attempt) -> None:
        self._meter.estimate = self.sent.estimate  # Only the inputs that were sent are charged.
        super().end_attempt(attempt)
        self._meter.estimate = self.call.estimate

    def on_head(self, attempt: Attempt, response: Response) -> None:
        super().on_head(attempt, response)
        self._header_tokens = response.headers.get(BEDROCK_TOKENS_HEADER, "")

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        repair = smaller_batch(failure, attempt.record.status, self.sent.count)
        super().on_failure(attempt, replace(failure, repair=repair))

    async def outcome(self, attempt: Attempt) -> Failure | None:
        if (failure := await attempt.outcome) is not None:
            return failure
        assert isinstance(attempt.reading, DocumentReading)
        document = attempt.reading.document.getvalue()
        answered = await self._gateway.work.run(
            len(document), read_answer, document, self.sent, attempt.errors, attempt.secret, self.is_whole_answer
        )
        usage = attempt.reading.usage = answered.usage or self._usage_in_header()
        if answered.is_billed:
            self._note_first_output(attempt, self._timers.now())
        if answered.failure is not None:
            return attempt.recorder.blame(answered.failure)
        attempt.lease.succeeded()
        self.output = answered.output or document
        self.tokens = (usage and usage.input) or self.sent.estimate.input
        self.tokens_are_estimated = not (usage and usage.input)
        self.on_answered(attempt)
        self.end_attempt(attempt)
        return None

    def _usage_in_header(self) -> Usage | None:
        digits = self._header_tokens
        is_count = digits.isascii() and digits.isdecimal() and len(digits) < 10
        return Usage(int(digits), 0, requests=1) if is_count else None


class LaterPart(Part):
    """A part after the first. If it meets a rate limit, the batch decides whether that is the end."""

    __slots__ = ("rate_limit",)

    def __init__(self, gateway: Gateway, exchange: Exchange, call: EmbeddingCall, route: ModelRoute) -> None:
        assert exchange.admission is not None
        meter = LaterPartMeter(gateway.ledger, exchange.admission, call.estimate)
        super().__init__(gateway, exchange, call, route, meter)
        self.rate_limit: Failure | None = None

    def give_up(self, failure: Failure) -> None:
        if failure.code is Code.RATE_LIMIT:
            self.rate_limit = failure
        else:
            super().give_up(failure)


class Batch(Part):
    """The first part of a request, which also sends the later parts and joins their vectors."""

    __slots__ = ("_all_tokens", "_any_estimated", "_headers", "_items", "_open_parts", "_route", "_waiting")

    def __init__(
        self,
        gateway: Gateway,
        exchange: Exchange,
        call: EmbeddingCall,
        route: ModelRoute,
        meter: CallMeter,
        headers: Mapping[str, str],
    ) -> None:
        super().__init__(gateway, exchange, call, route, meter)
        self._route = route
        self._headers = headers
        self._open_parts: set[Part] = set()
        self._waiting: deque[tuple[EmbeddingCall, int, int]] = deque()  # A call, and a range of its inputs to send.
        self._items: dict[int, bytes] = {}  # Each part's vectors, by the position of its first input.
        self._all_tokens = 0
        self._any_estimated = False

    @property
    def is_whole_answer(self) -> bool:
        return self.sent.is_relayed and not self.sent.later_parts

    def on_answered(self, attempt: Attempt) -> None:
        assert isinstance(self._meter, FirstPartMeter)
        self._meter.keeps_reservation = True
        self._commit(attempt)

    async def run(self, size: int) -> None:
        """Returns once the client has its answer or an error. Raises Refused."""
        exchange = self.exchange
        await self._embed(self, size)
        if self._waiting:
            self._take_memory(len(self.output) * self.call.count // self.sent.count)
            await self._embed_the_rest()
        if exchange.finished:
            return
        fields = [("Content-Type", "application/json")]
        if self.is_whole_answer:
            document = self.output
        else:
            document = await self._join()
            if self._any_estimated:
                fields.append(("X-Rawproxy-Estimated", "true"))
        exchange.record.writes_out = 1
        exchange.respond(200, fields, document)

    async def _embed(self, part: Part, size: int) -> None:
        """Gets one part's vectors, and queues the inputs that did not fit. A failure ends the exchange."""
        await find_answer(self._gateway, part, self._route, part.call, b"", self._headers, size)
        if self.exchange.finished or not part.output:
            return
        self._items[part.sent.first] = part.output
        self._all_tokens += part.tokens
        self._any_estimated |= part.tokens_are_estimated
        self._waiting += [(part.call, start, end) for start, end in part.sent.later_parts]

    def _take_memory(self, size: int) -> None:
        """Makes room for all the vectors before more are paid for. Raises Refused."""
        if size > self.exchange.config.limits.bodies:
            message = f"these vectors would take about {size} bytes (limits.bodies); send fewer inputs at once"
            raise Refused(Code.TOO_LARGE, message)
        self._gateway.memory.check_room_for_answer(size)
        self.exchange.share.take(size)
        # From here on the batch adds only the bodies of the parts that it is sending, so it can always be finished.
        self.exchange.share.is_paid_for = True

    async def _embed_the_rest(self) -> None:
        # No more parts are sent at once than the provider has slots, or they would use up `timeouts.queue` waiting for
        # each other.
        slots = self._gateway.fleet.max_streams(self._route.targets[0][0].provider) or PARALLEL_PARTS
        senders = [asyncio.create_task(self._send_parts()) for _ in range(min(PARALLEL_PARTS, slots))]
        try:
            await asyncio.gather(*senders)
        finally:
            for sender in senders:
                sender.cancel()

    async def _send_parts(self) -> None:
        while self._waiting and not self.exchange.finished:
            whole, start, end = self._waiting.popleft()
            await self._send_part(whole.part(start, end))

    async def _send_part(self, call: EmbeddingCall) -> None:
        """Sends a part until it is answered, or the exchange has ended."""
        exchange = self.exchange
        most_wait_s = self._route.targets[0][0].settings.timeouts.queue
        waits = iter(RATE_LIMIT_WAITS_S)
        while not exchange.finished:
            answered = len(self._items)
            part = LaterPart(self._gateway, exchange, call, self._route)
            self._open_parts.add(part)
            await self._embed(part, call.size)
            if exchange.finished:
                return
            self._open_parts.remove(part)
            self._merge_records()
            if (failure := part.rate_limit) is None:
                return
            usual_wait_s = next(waits, None)
            if usual_wait_s is None or (wait_s := failure.retry_after_s or usual_wait_s) > most_wait_s:
                exchange.fail(failure)
                return
            await sleep(self._timers, wait_s)
            if len(self._items) > answered:
                waits = iter(RATE_LIMIT_WAITS_S)

    async def _join(self) -> bytes:
        before, after = self.call.answer_around(self._all_tokens)
        pieces = [before]
        for first_input in sorted(self._items):
            pieces += self._items.pop(first_input), b","
        pieces[-1] = after
        if sum(map(len, pieces)) <= MAX_INLINE_BYTES:
            return b"".join(pieces)
        # A large join runs in a thread, which helps because `bytes.join` releases the GIL.
        return await asyncio.to_thread(b"".join, pieces)

    def close(self) -> None:
        super().close()
        if not self.output or not self.sent.later_parts:
            return
        record = self.exchange.record
        if record.code != OK:
            # Attempts that were answered, or are still open, are logged as cancelled, since another part caused the
            # failure.
            for attempt in record.attempts:
                attempt.code = attempt.code or CANCELLED
        for part in self._open_parts:
            part.close()
        self._open_parts.clear()
        self._merge_records()
        # The attempts that decided the outcome go last in the log: answered ones after a success, and failed ones
        # otherwise.
        record.attempts.sort(key=lambda attempt: _has_failed(attempt) != (record.code == OK))

    def _merge_records(self) -> None:
        """Merges the attempts that one target has answered into one, to keep the log line and the trace short."""
        record = self.exchange.record
        merged: dict[tuple[str, str | None], AttemptRecord] = {}
        kept: list[AttemptRecord] = []
        for attempt in record.attempts:
            if (
                attempt.duration_s is None
                or _has_failed(attempt)
                or (earlier := merged.setdefault((attempt.target, attempt.replica), attempt)) is attempt
            ):
                kept.append(attempt)
            else:
                earlier.parts = (earlier.parts or 1) + (attempt.parts or 1)
                if attempt.cost is not None:
                    earlier.cost = round((earlier.cost or 0) + attempt.cost, 12)
        failed = [attempt for attempt in kept if _has_failed(attempt)]
        dropped = {id(attempt) for attempt in failed[:-MAX_LOGGED_ATTEMPTS]}
        record.attempts[:] = [attempt for attempt in kept if id(attempt) not in dropped]
        if (trace := self.exchange.trace) is not None:
            logged = {id(attempt) for attempt in record.attempts}
            trace.attempts[:] = [span for span in trace.attempts if id(span.record) in logged]


def _has_failed(attempt: AttemptRecord) -> bool:
    return attempt.code not in (None, CANCELLED)


def read_answer(body: bytes, sent: Sent, errors: ErrorTable, key: str, is_whole_answer: bool) -> Answered:
    """Reads a vendor's answer to one part.

    A whole answer passes as the vendor wrote it, in whatever shape. Its `output` is None, unless it had to be changed.
    """
    cleaned = without_key(key, body)
    passed = None if cleaned is body else cleaned
    try:
        read = FORMS[sent.form].read(cleaned)
    except (ValueError, RecursionError):
        read = None
    if read is None or not read.vectors:
        document = None
        with contextlib.suppress(ValueError):
            document = outline(cleaned, MAX_VALUES)
        if failure := errors.find(document):
            return Answered(failure=failure)
        if document is None or not is_whole_answer:
            return Answered(failure=Failure(Code.UPSTREAM_ERROR, "answered 200 with no list of vectors"))
        return Answered(passed, reported_usage(document, sent.estimate), is_billed=True)

    usage = reported_usage({"usage": read.usage, "model": read.model}, sent.estimate)
    try:
        if not is_whole_answer:
            return Answered(write_items(sent, read.vectors), usage, is_billed=True)
        if len(read.vectors) < sent.count:
            raise ValueError(f"it has {len(read.vectors)} vectors for {sent.count} inputs")
        check_dimensions(sent, read.vectors[0])
        if read.was_reordered:
            passed = with_items_in_order(cleaned)
        return Answered(passed, usage, is_billed=True)
    except Refused as refusal:
        failure = Failure(Code.BAD_REQUEST, refusal.failure.message, field=refusal.failure.field, moves_on=True)
    except ValueError as error:
        failure = Failure(Code.UPSTREAM_ERROR, f"answered with a bad list of vectors: {error}")
    return Answered(None, usage, failure, is_billed=True)
