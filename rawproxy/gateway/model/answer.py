"""The client's side of a streamed answer: flushing, encoding, the head that is held back, and heartbeats."""

import asyncio
import math
from collections.abc import Callable

from msgspec.structs import replace

from rawproxy.config.schema import Flush
from rawproxy.flush.coalesce import Coalescer
from rawproxy.flush.flusher import Flusher
from rawproxy.flush.smooth import Smoother
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.flow import DeltaFlow, FrameSource
from rawproxy.http.batching import Batcher
from rawproxy.http.upstream import Upstream
from rawproxy.llm.errors.failure import Failure, Refused
from rawproxy.llm.events import Delta, End, Event, Frame, Usage
from rawproxy.llm.stream.codec import Encoder
from rawproxy.llm.stream.shape import HOLE
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timed, Timers
from rawproxy.observe.record import OK
from rawproxy.pump import StreamStats

# A frame larger than this, such as an image, is sent without being copied, since a copy would hold up other streams.
LARGE_BYTES = 1024 * 1024

# These response headers ask caches and proxies on the way not to hold a stream back.
UNBUFFERED = [("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no")]
STREAM_FIELDS = [("Content-Type", Encoder.content_type), *UNBUFFERED]


def _flusher_for(flush: Flush) -> Flusher:
    if flush.mode == "smooth":
        return Smoother(flush.max_chars, flush.max_wait, flush.max_lag)
    return Flusher() if flush.mode == "off" else Coalescer(flush.max_chars, flush.max_wait)


class Answer(Timed):
    __slots__ = (
        "_alarm_at",
        "_batcher",
        "_direct",
        "_exchange",
        "_flow",
        "_flusher",
        "_heartbeat_s",
        "_last_bytes",
        "_mode",
        "_opening",
        "_outlet",
        "_target",
        "_timers",
        "_usage",
        "before_end",
        "encoder",
        "stats",
    )

    def __init__(self, exchange: Exchange, timers: Timers, batcher: Batcher, encoder: Encoder) -> None:
        # Once an attempt streams, `open_flow` replaces these stats with the attempt's, which the pump updates too.
        self.stats = StreamStats()
        self.stats.written_at = timers.now()
        # An optional hook, called with the last bytes of an answer that ends well. They are sent once its future is
        # done.
        self.before_end: Callable[[bytes], asyncio.Future[None]] | None = None
        self._last_bytes: bytes | None = None  # The end of the answer, while it waits for that future.
        self._flow: DeltaFlow | None = None
        self._exchange = exchange
        self._outlet = exchange.outlet
        self._timers = timers
        self._batcher = batcher
        self.encoder = encoder
        self._flusher = Flusher()
        self._mode = "off"
        self._direct = False  # While this is set the flusher holds nothing, so the pump may write past it.
        self._opening = b""
        self._target = ""
        self._usage: Usage | None = None
        self._heartbeat_s = math.inf
        self._alarm_at = math.inf

    @property
    def held_bytes(self) -> int:
        """The size of the text that `smooth` is holding back. The other modes hold only a few characters."""
        return self._flusher.held_bytes if isinstance(self._flusher, Smoother) else 0

    @property
    def writes(self) -> int:
        return self.stats.writes

    @property
    def is_blocked(self) -> bool:
        """Whether the client is behind in reading."""
        connection = self._outlet.connection
        return connection is not None and connection.blocked

    def set_heartbeat(self, seconds: float | None) -> None:
        self._heartbeat_s = seconds or math.inf
        self._wake_by(self.stats.written_at + self._heartbeat_s)

    def begin(self, target: str, same_dialect: bool, flush: Flush) -> None:
        """Starts the answer of the attempt that has won. Its opening events go out with the `add` that must follow."""
        self._flusher = _flusher_for(flush)
        self._mode = flush.mode
        self._target = target
        self._opening = self.encoder.begin(target, same_dialect)

    def set_batched(self, batched: bool, now: float) -> None:
        """Notes whether reads are batched. If so, `coalesce` holds nothing back, as the text has already waited."""
        if isinstance(self._flusher, Smoother):
            self._flusher.ticking = batched
        elif self._mode == "coalesce":
            self._direct = batched
            self._flusher.written_at = max(self._flusher.written_at, self.stats.written_at)
            self._write(self._flusher.drain(now), now)

    def open_flow(self, upstream: Upstream, flush: Flush, source: FrameSource) -> DeltaFlow:
        """Returns a flow through which the pump writes an attempt's deltas. The counts of earlier writes carry over."""
        source.stats.writes = self.stats.writes
        source.stats.written_at = self.stats.written_at
        self.stats = source.stats
        self._flow = DeltaFlow(self._batcher, upstream, flush, source, self)
        return self._flow

    def direct_connection(self) -> Connection | None:
        return self._outlet.connection if self._direct and self._outlet.chunked else None

    def leave_fast_path(self) -> None:
        """Closes the pump's lane.

        Call it when the client's connection changes, so that the next lane uses the new one.
        """
        if self._flow is not None:
            self._flow.close_lane()

    def cannot_carry(self, refusal: Refused) -> None:
        self._end(b"", self._blame(refusal))

    def add(self, events: list[Event], now: float) -> None:
        """Passes events through the flusher to the client. Writing an End or a Failure finishes the exchange."""
        events = self._flusher.push(self._defer_usage(events), now)
        if self._direct:
            events += self._flusher.drain(now)
        self._direct = self._direct or self._mode == "off"
        self._write(events, now)

    def drain(self) -> None:
        """Writes all that is held back of an attempt that has broken off, so that another can continue from there."""
        now = self._timers.now()
        self._usage = None
        self._direct = False
        self._write(self._flusher.drain(now), now)

    def fail(self, failure: Failure) -> None:
        """Sends any text that is held, and then ends the answer with this failure, unless it is already whole."""
        if self._last_bytes is not None:
            self._send_last_bytes()
            return
        now = self._timers.now()
        self._write([*self._flusher.drain(now), failure], now)

    def close(self) -> None:
        self.leave_fast_path()
        self._flow = None
        self._timers.clear_alarm(self)

    def _defer_usage(self, events: list[Event]) -> list[Event]:
        """Moves usage to the end of a run of deltas. Some vendors put it in every frame, which would stop merging."""
        kept: list[Event] = []
        for event in events:
            if type(event) is Usage:
                self._usage = event
                continue
            if self._usage is not None and type(event) is not Delta:
                kept.append(self._usage)
                self._usage = None
            kept.append(event)
        return kept

    def _write(self, events: list[Event], now: float) -> None:
        encoder = self.encoder
        out = [self._opening]
        self._opening = b""
        has_text = False
        try:
            for event in events:
                if type(event) is Delta:
                    out.append(encoder.delta(event))
                    has_text = True
                elif type(event) is End:
                    self._end(b"".join([*out, encoder.end()]), None)
                    return
                elif type(event) is Failure:
                    self._end(b"".join(out), event)
                    return
                elif type(event) is Frame and len(event.data) > LARGE_BYTES:
                    out = [self._send_large(b"".join(out), event, now)]
                else:
                    out.append(encoder.event(event))
        except Refused as refusal:
            if has_text or self._outlet.status is not None:
                self._end(b"".join(out), self._blame(refusal))
            else:
                self._exchange.refuse(self._blame(refusal))
            return
        if payload := b"".join(out):
            self._send(payload, now)
        if self._flusher.due < self._alarm_at:
            self._wake_by(self._flusher.due)

    def _send_large(self, earlier: bytes, frame: Frame, now: float) -> bytes:
        """Sends the frame's data by itself, so that no join copies it. Returns what is left to send."""
        if frame.repaired or b"\n" in frame.data or HOLE in frame.name.encode():
            before = b""
            data = self.encoder.event(frame)
            after = b""
        else:
            before, hole, after = self.encoder.event(replace(frame, data=HOLE)).partition(HOLE)
            data = frame.data if hole else b""
        for payload in filter(None, (earlier + before, data)):
            self._send(payload, now)
        return after

    def _blame(self, refusal: Refused) -> Failure:
        """Adds the target's name to the encoder's reason for not being able to write an answer."""
        return replace(refusal.failure, message=f"{self._target}: {refusal.failure.message}")

    def _head(self) -> bytes:
        if self._outlet.status is not None:
            return b""
        self._exchange.record.status = 200
        fields = [*self._exchange.fields, ("Content-Type", self.encoder.content_type), *UNBUFFERED]
        # The fields are in the head now, and clearing them saves memory for as long as the stream runs.
        self._exchange.fields.clear()
        return self._outlet.head(200, fields)

    def _send(self, payload: bytes, now: float) -> None:
        self._outlet.send(payload, self._head())
        self.stats.written_at = now
        self.stats.writes += 1

    def _end(self, payload: bytes, failure: Failure | None) -> None:
        before_end = self.before_end
        self.before_end = None
        if failure is None and before_end is not None:
            self.set_heartbeat(None)
            stored = before_end(payload)
            self._last_bytes = payload
            stored.add_done_callback(lambda _: self._send_last_bytes())
            return
        if failure is not None:
            self._exchange.note_failure(failure)
            payload += self.encoder.fail(failure)
        self.stats.writes += 1
        self._outlet.end(payload, self._head())
        self._exchange.finish(OK if failure is None else failure.code)

    def _send_last_bytes(self) -> None:
        payload, self._last_bytes = self._last_bytes, None
        if payload is not None and not self._exchange.finished:
            self._end(payload, None)

    def _wake_by(self, when: float) -> None:
        if when < self._alarm_at and not self._exchange.finished:
            self._alarm_at = when
            self._timers.set_alarm(self, when)

    def on_alarm(self, now: float) -> None:
        self._alarm_at = math.inf
        if now >= self._flusher.due:
            self._write(self._flusher.poll(now), now)
        if now >= self.stats.written_at + self._heartbeat_s and not self._exchange.finished:
            if self.is_blocked:
                self.stats.written_at = now  # The client has plenty to read, and needs no heartbeat.
            elif heartbeat := self.encoder.heartbeat():
                self._send(heartbeat, now)
            else:
                # The encoder has no heartbeat, since its readers get theirs from elsewhere.
                self._heartbeat_s = math.inf
        self._wake_by(min(self._flusher.due, self.stats.written_at + self._heartbeat_s))

    def crash(self, error: Exception) -> None:
        self._exchange.crash(error)
