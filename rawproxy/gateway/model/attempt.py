"""One try at one target: it sends the request, reads the response, and reports what happened. It decides nothing."""

import asyncio
from enum import Enum, Flag, auto

from msgspec.structs import replace

from rawproxy.config.schema import Limits
from rawproxy.gateway.deadlines import FAULT_CODES, Deadline, Deadlines, timed_out
from rawproxy.gateway.memory import SMALL_BYTES, AnswerShare
from rawproxy.gateway.model.answer import Answer
from rawproxy.gateway.model.reading import ErrorBody, EventReading, reading_for
from rawproxy.gateway.model.recorder import Recorder
from rawproxy.http.inflating import Inflating
from rawproxy.http.upstream import Fault, Network, Receiver, Upstream
from rawproxy.llm.errors.failure import Code, Failure, Repair
from rawproxy.llm.events import Event
from rawproxy.llm.outbound import Outbound
from rawproxy.net.connection import Connection
from rawproxy.observe.record import rounded
from rawproxy.routing.lease import Lease
from rawproxy.wire.body import Body
from rawproxy.wire.heads import Response

# We wait only this long for an error's body, since the status has already told us most of what went wrong.
ERROR_BODY_S = 2.0

CHECK_THE_DIALECT = "none of its events was output, so if it never answers, check `dialect`"
CHECK_THE_SCHEME = "if it never answers, check whether `base_url` needs `https` or another port"

_AWAITED = {
    "connect": "no connection",
    "first_byte": "no byte of the answer",
    "first_token": "no output",
    "idle": "no further byte",
    "stall": "no further output",
    "response": "no whole answer",
}


class Phase(Enum):
    CONNECTING = auto()
    WAITING = auto()  # The vendor has the request, or is taking it.
    REFUSED = auto()  # An error's body is coming.
    OUTPUT = auto()
    OVER = auto()


class Pause(Flag):
    """Why the vendor is not being read."""

    NONE = 0
    CLIENT = auto()
    MEMORY = auto()


class Listener:
    """Gets an attempt's reports. Unless the attempt is closed first, `on_end` or `on_failure` is called once."""

    __slots__ = ()

    def on_request_dropped(self, size: int) -> None:
        """Called when the attempt lets go of its request's body, which had `size` bytes."""

    def kept_bytes(self) -> int:
        """Returns how much the listener keeps of the output that it has been given."""
        return 0

    def on_head(self, attempt: "Attempt", response: Response) -> None: ...

    def on_upgrade(self, attempt: "Attempt", response: Response, connection: Connection, early_data: bytes) -> None:
        """Called in place of `on_end` when the vendor accepts a WebSocket. A listener that offers one overrides it."""
        connection.abort()

    def on_output(self, attempt: "Attempt", events: list[Event], now: float) -> None:
        """More of the answer has come. The first call also brings the preamble that was held back."""

    def on_end(self, attempt: "Attempt", preamble: list[Event], now: float) -> None:
        """Called when the answer is whole. `preamble` is empty unless the answer had no output to release it."""

    def on_failure(self, attempt: "Attempt", failure: Failure) -> None: ...
    def crash(self, error: Exception) -> None: ...


class Attempt(Receiver):
    __slots__ = (
        "_deadlines",
        "_ended_at",
        "_error_body",
        "_inflating",
        "_listener",
        "_paused_at",
        "_pauses",
        "_request",
        "_since",
        "_sink",
        "_timers",
        "_unsent",
        "adapted",
        "billable",
        "errors",
        "is_settled",
        "lease",
        "outcome",
        "phase",
        "reading",
        "record",
        "recorder",
        "repairs",
        "same_dialect",
        "secret",
        "selection",
        "share",
        "started_at",
        "upstream",
    )

    def __init__(
        self,
        listener: Listener,
        lease: Lease,
        outbound: Outbound,
        streamed: bool,
        network: Network,
        limits: Limits,
        recorder: Recorder,
        share: AnswerShare,
        secret: str,
        repairs: tuple[Repair, ...],
    ) -> None:
        self.selection = selection = lease.selection
        dialect = selection.dialect(outbound.dialect)
        # `lease`, `repairs` and `outcome` are for the listener's use. The outcome is a failure, or None once some
        # attempt has answered.
        self.lease = lease
        self.repairs = repairs  # The repairs that earlier refusals of this request had led to when it was sent.
        self.outcome: asyncio.Future[Failure | None] = network.timers.loop.create_future()
        self.secret = secret  # The key or token that the vendor is sent, and might echo.
        self.phase = Phase.CONNECTING
        self.billable = False  # True once the vendor has been sent the request.
        self.is_settled = False  # True once the meter has charged this attempt, or found nothing to charge.
        self.same_dialect = outbound.same_dialect
        self.adapted = outbound.adapted
        self.errors = dialect.profile.errors
        self.recorder = recorder
        self.record = recorder.record
        self.share = share  # The answer's part of limits.bodies, which the listener closes.
        self.upstream = Upstream(network, self, dialect.origin, "POST", limits.head)
        self.reading = reading_for(outbound, self.errors, limits, secret, streamed, selection.target.settings.flush)
        self.started_at = network.timers.now()
        self._since = self.started_at  # When the present wait began.
        self._listener = listener
        self._timers = network.timers
        self._deadlines = Deadlines(network.timers, self)
        self._request: tuple[bytes, bytes] | None = None
        self._unsent = 0  # The bytes of the request that had yet to go when we last looked.
        self._error_body: ErrorBody | None = None
        self._inflating: Inflating | None = None
        self._sink: Answer | None = None
        self._pauses = Pause.NONE
        self._paused_at = self._ended_at = 0.0

    def start(self, head: bytes, body: bytes) -> None:
        self._request = head, body
        self._connect(fresh=False)

    def stream_to(self, answer: Answer) -> None:
        """Lets the pump send this attempt's text straight to the client, and not by way of the listener."""
        if (
            self.upstream.connection is not None
            and isinstance(self.reading, EventReading)
            and self.reading.ending is None
        ):
            self._sink = answer
            self.reading.pumpable = self._inflating is None
            self.upstream.batching = answer.open_flow(self.upstream, self.selection.target.settings.flush, self.reading)

    def pause(self, reason: Pause, paused: bool) -> None:
        """Stops or resumes reading. Time spent paused does not count towards the vendor's timeouts."""
        was_paused = bool(self._pauses)
        now = self._timers.now()
        self._pauses = self._pauses | reason if paused else self._pauses & ~reason
        if bool(self._pauses) == was_paused or self.phase is Phase.OVER:
            return
        if was_paused:
            self._since += now - self._paused_at
            self.reading.excuse(now - self._paused_at, now)
        self._paused_at = now
        self._deadlines.paused = not was_paused
        (self._inflating or self.upstream).pause(not was_paused)
        self._deadlines.watch()

    def silence(self, now: float) -> float:
        """Returns the seconds since the vendor's last output."""
        if not isinstance(self.reading, EventReading):
            return 0
        return self.reading.silence(self._paused_at if self._pauses else now)

    @property
    def longest_gap(self) -> float:
        """The longest wait between two outputs so far."""
        return self.reading.stats.longest_gap if isinstance(self.reading, EventReading) else 0

    def complete_record(self, *, streamed: bool) -> None:
        """Fills in a closed attempt's record. `streamed` says whether its output went to the client as it came."""
        record = self.record
        reading = self.reading
        self.recorder.note_end(self._ended_at - self.started_at, reading.usage)
        if streamed and record.first_token_s is not None and isinstance(reading, EventReading):
            record.longest_gap_s = rounded(max(self.longest_gap, self.silence(self._ended_at)))
            record.lump = reading.came_in_a_lump(self.started_at + record.first_token_s)

    def close(self, *, reuse: bool = False) -> None:
        if self.phase is Phase.OVER:
            return
        self.phase = Phase.OVER
        self._ended_at = self._timers.now()
        self._inflating = None
        self._sink = None
        self._deadlines.close()
        self.upstream.close(reuse=reuse)
        self.reading.stop()
        self._drop_request()

    def fail(self, failure: Failure) -> None:
        self.close(reuse=self.upstream.body is not None and self.upstream.body.ended)
        self._listener.on_failure(self, self.recorder.blame(failure))

    def crash(self, error: Exception) -> None:
        self._listener.crash(error)

    # The request.

    def _connect(self, *, fresh: bool) -> None:
        self.upstream.connect(fresh=fresh)
        if self.phase is Phase.CONNECTING:
            self._deadlines.watch()

    def on_connected(self, connection: Connection) -> None:
        assert self._request is not None
        self.phase = Phase.WAITING
        self.billable = True
        connection.write_gathered(self._request[0], memoryview(self._request[1]))
        self._since = self._timers.now()
        if connection.blocked:
            self._unsent = connection.unsent_bytes
        elif not self.upstream.stale:
            # On a pooled connection the request is kept, to be sent again if the connection proves dead.
            self._drop_request()
        self._deadlines.watch()

    def on_blocked(self, blocked: bool) -> None:
        """Restarts the wait for an answer once a large request has been sent in full."""
        if blocked:
            return
        if self.phase is Phase.WAITING:
            self._since = self._timers.now()
            self._unsent = 0
        if not self.upstream.stale:
            self._drop_request()

    def _drop_request(self) -> None:
        if self._request is not None:
            size = len(self._request[1])
            self._request = None
            self._listener.on_request_dropped(size)

    # The response.

    def on_response(self, response: Response) -> None:
        if self._request is not None and not self.upstream.unsent_bytes:
            self._drop_request()
        self.recorder.note_head(response)
        self._listener.on_head(self, response)
        codings = response.tokens("content-encoding") - {"identity"} if "content-encoding" in response.headers else None
        if codings and codings in ({"gzip"}, {"x-gzip"}, {"deflate"}):
            self._inflating = Inflating(self.upstream)
        if response.status >= 300:
            self.phase = Phase.REFUSED
            self._since = self._timers.now()
            self._error_body = ErrorBody(response.status)
            self._deadlines.watch()
        elif codings and self._inflating is None:
            self.fail(Failure(Code.UPSTREAM_ERROR, "answered in a Content-Encoding other than gzip, unasked"))

    def on_upgrade(self, response: Response, connection: Connection, early_data: bytes) -> None:
        self.recorder.note_head(response)
        self.close()
        self._listener.on_upgrade(self, response, connection, early_data)

    def on_batching(self, active: bool, now: float) -> None:
        assert self._sink is not None
        self._sink.set_batched(active, now)

    def on_payload(self, payload: bytes) -> None:
        if self._error_body is not None:
            if not self._error_body.feed(payload):
                self._fail_by_status()
            return
        reading = self.reading
        now = self._timers.now()
        waiting = self.phase is Phase.WAITING
        frames = reading.frames
        events = reading.feed(payload, now)
        if events and reading.ending is not None:
            self._report_in_one_write(events, now)
        elif events or reading.ending is not None:
            self._report(events, now)
        if self.phase is Phase.OVER:
            return
        if (waiting and (events or isinstance(reading, EventReading))) or reading.finished:
            # A stream's next deadline may now be nearer, so the alarm is set again. A document's deadline never
            # changes.
            self._deadlines.watch()
        self.count_memory()
        if reading.frames > frames:
            self.upstream.note_events(now)

    def count_memory(self) -> None:
        """Counts all that is held of the answer against limits.bodies, and stops reading while there is no room."""
        kept = self._listener.kept_bytes()
        size = self.reading.held_bytes + kept
        if self.share.size or size >= SMALL_BYTES:
            # The answer is "ready" if the vendor has finished writing what we hold, as with a document or one large
            # event. It is not if the listener has gathered much output, which grows as the model writes.
            is_ready = kept < SMALL_BYTES
            self.pause(Pause.MEMORY, not self.share.hold(size, is_ready, self._on_room))

    def _on_room(self) -> None:
        self.pause(Pause.MEMORY, False)

    def _report(self, events: list[Event], now: float) -> None:
        if events:
            self.phase = Phase.OUTPUT
            self._listener.on_output(self, events, now)
        ending = self.reading.ending
        if ending is None or self.phase is Phase.OVER:
            return
        if isinstance(ending, Failure):
            # A server that speaks another API seems to send a whole stream of events that mean nothing.
            body = self.upstream.body
            meant_nothing = self.phase is Phase.WAITING and self.reading.frames and body is not None and body.ended
            if ending.code is Code.TRUNCATED and meant_nothing:
                ending = replace(ending, hint=CHECK_THE_DIALECT)
            self.fail(ending)
        else:
            self.close(reuse=True)
            self._listener.on_end(self, self.reading.take_preamble(), now)

    def _report_in_one_write(self, events: list[Event], now: float) -> None:
        with self._timers.held_writes:
            self._report(events, now)

    def _end_reading(self, broken: Failure | None) -> None:
        now = self._timers.now()
        self._report(self.reading.close(broken, now), now)

    def on_complete(self, body: Body) -> None:
        if self.phase is Phase.REFUSED:
            self._fail_by_status(whole=True)
        else:
            self._end_reading(None)

    def on_broken(self, fault: Fault, message: str) -> None:
        if self.upstream.stale:
            self.phase = Phase.CONNECTING
            self._since = self._timers.now()
            self._connect(fresh=True)
        elif self.phase is Phase.REFUSED:
            self._fail_by_status()
        elif self.upstream.body is None:
            # A server that expects TLS hangs up on plain HTTP, or answers with bytes that are no response.
            hung_up_on_plain = (
                fault is Fault.THEIRS and self.phase is Phase.WAITING and self.upstream.origin.tls is None
            )
            hint = CHECK_THE_SCHEME if hung_up_on_plain else None
            self.fail(Failure(FAULT_CODES[fault], message, hint=hint, cools_target=fault is not Fault.OURS))
        else:
            self._end_reading(Failure(FAULT_CODES[fault], message))

    def _fail_by_status(self, *, whole: bool = False) -> None:
        assert self._error_body is not None
        self.fail(self._error_body.failure(self.errors, self.recorder.redactor, whole=whole))

    # The deadlines.

    def deadline(self) -> Deadline:
        timeouts = self.selection.target.settings.timeouts
        if self.phase is Phase.CONNECTING:
            return self._since + timeouts.connect, "connect"
        if self.phase is Phase.REFUSED:
            return self._since + ERROR_BODY_S, ""
        return self.reading.deadline(timeouts, self._since)

    def catch_up(self, now: float) -> None:
        unsent = self.upstream.unsent_bytes
        if self.phase is Phase.WAITING and 0 < unsent < self._unsent:
            # The vendor is still taking the request.
            self._since = now
            self._unsent = unsent
        self.upstream.catch_up()

    def on_timeout(self, setting: str) -> None:
        if self.phase is Phase.REFUSED:
            self._fail_by_status()
        elif self.reading.finished:
            self.upstream.close()
            self._end_reading(None)
        else:
            self.record.timeout = setting
            self.fail(timed_out(_AWAITED[setting], self.selection.target.settings.timeouts, setting))
