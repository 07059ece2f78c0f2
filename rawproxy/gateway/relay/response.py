"""A path route's response on its way to the client: text is merged, and never cut inside a character."""

from rawproxy.config.schema import Flush
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.relay.heads import EVENT_STREAM, client_fields, is_text_stream, media_type
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timed
from rawproxy.pump import StreamStats
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Response
from rawproxy.wire.utf8 import BoundaryBuffer

MAX_HELD_BYTES = 16 * 1024  # Held text is written at once past this size, since merging more would save nothing.


class ResponseWriter(Timed):
    __slots__ = (
        "_boundary",
        "_downstream",
        "_exchange",
        "_flush",
        "_held",
        "_response",
        "batched",
        "is_text",
        "lines_per_event",
        "stats",
    )

    def __init__(self, exchange: Exchange, response: Response, flush: Flush) -> None:
        self.is_text = is_text_stream(response)
        self.batched = False
        self.stats = StreamStats()
        self._exchange = exchange
        self._downstream = exchange.downstream
        self._flush = flush
        self._response: Response | None = response  # The response is kept only until its head has been sent.
        self.lines_per_event = 2 if media_type(response) == EVENT_STREAM else 1
        self._boundary = BoundaryBuffer()
        self._held = b""  # Whole characters that will be written when the alarm rings.

    def write_head(self) -> None:
        """Sends the head by itself, unless it has already gone in one write with the start of the body."""
        if self._response is not None:
            self._downstream.send(b"", self._head())

    def direct_connection(self) -> Connection | None:
        writes_at_once = self.batched or self._flush.mode == "off"
        holds_nothing = self._response is None and not self._boundary.held
        return self._downstream.connection if writes_at_once and holds_nothing and self._downstream.chunked else None

    def add_text(self, payload: bytes, now: float) -> None:
        """Writes text that the pump did not take, or holds it until the window since the last write has passed."""
        # Events are estimated from line breaks, which is cheap, and close enough to judge the stream's pace.
        self.stats.frames += payload.count(b"\n") // self.lines_per_event
        text = self._boundary.feed(payload)
        due = self.stats.written_at + self._flush.max_wait
        # Text from a batched read is due at once, since it has already waited in the kernel.
        is_due = self.batched or self._flush.mode == "off" or now >= due
        if is_due or len(self._held) + len(text) > MAX_HELD_BYTES:
            self.write(self._take_held() + text, now)
        elif text:
            if not self._held:
                self._exchange.gateway.timers.set_alarm(self, due)
            self._held += text

    def write(self, payload: bytes, now: float) -> None:
        if payload:
            self.stats.written_at = now
            self.stats.writes += 1
            self._downstream.send(payload, self._head())

    def write_held(self, now: float) -> None:
        # The write is dated when it was due, so that a late timer does not push the next window back.
        self.write(self._take_held(), min(now, self.stats.written_at + self._flush.max_wait))

    def on_alarm(self, now: float) -> None:
        self.write_held(now)

    def write_end(self, trailers: Fields) -> None:
        """Sends all that is held, and the end. Half a character at the end is passed on like any invalid UTF-8."""
        payload = self._take_held() + self._boundary.held
        if payload:
            self.stats.writes += 1
        self._downstream.end(payload, self._head(), trailers)

    def _take_held(self) -> bytes:
        if not self._held:
            return b""
        self._exchange.gateway.timers.clear_alarm(self)
        held = self._held
        self._held = b""
        return held

    def _head(self) -> bytes:
        response, self._response = self._response, None
        if response is None:
            return b""
        self._exchange.record.status = response.status
        fields = client_fields(response) + self._exchange.fields
        # The fields are in the head now, and clearing them saves memory for as long as the stream runs.
        self._exchange.fields.clear()
        return self._downstream.head(response.status, fields, response.length, response.reason)

    def crash(self, error: Exception) -> None:
        self._exchange.crash(error)
