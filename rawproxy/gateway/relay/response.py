"""A path route's response on its way to the client: the boundary buffer and the flush timer."""

import math

from rawproxy.config.schema import Flush
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.pump import Flow
from rawproxy.gateway.relay.heads import EVENT_STREAM, client_fields, is_text_stream, media_type
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timed
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Response
from rawproxy.wire.utf8 import BoundaryBuffer

MAX_HELD_BYTES = 16 * 1024  # past this, merging saves nothing more


class ResponseWriter(Timed):
    __slots__ = (
        "_boundary",
        "_downstream",
        "_exchange",
        "_flush",
        "_held",
        "_response",
        "batched",
        "events",
        "is_text",
        "lines_per_event",
        "writes",
        "written_at",
    )

    def __init__(self, exchange: Exchange, response: Response, flush: Flush) -> None:
        self.is_text = is_text_stream(response)
        self.batched = False
        self.events = self.writes = 0
        self._exchange = exchange
        self._downstream = exchange.downstream
        self._flush = flush
        self._response: Response | None = response  # until its head has gone
        self.lines_per_event = 2 if media_type(response) == EVENT_STREAM else 1
        self._boundary = BoundaryBuffer()
        self._held = bytearray()  # whole characters that wait for the timer
        self.written_at = -math.inf

    def write_head(self) -> None:
        """The head shares a write with the body that came with it, but waits for none."""
        if self._response is not None:
            self._downstream.send(b"", self._head())

    def open_line(self) -> Connection | None:
        is_clear = self.batched and self._response is None and not self._boundary.held
        return self._downstream.connection if is_clear and self._downstream.chunked else None

    def note_pumped(self, flow: Flow, events: int) -> None:
        self.events += events
        self.writes += flow.writes
        self.written_at = max(self.written_at, flow.written_at)

    def write_batch(self, payload: bytes, now: float) -> int:
        """For a batched read that the pump would not take. The text has had its wait, so all of it goes out."""
        events = payload.count(b"\n") // self.lines_per_event
        self.written_at = now
        self.events += events
        self.writes += 1
        self._downstream.send(self._boundary.feed(payload))
        return events

    def add_text(self, payload: bytes, now: float) -> int:
        """The per-token path on arrival. Returns the events, by a cheap guess that tells fast streams from slow."""
        events = payload.count(b"\n") // self.lines_per_event
        self.events += events
        text, held, due = self._boundary.feed(payload), self._held, self.written_at + self._flush.max_wait
        if now >= due or len(held) + len(text) > MAX_HELD_BYTES or self._flush.mode == "off":
            self.write(self._take_held() + text, now)
        elif text:
            if not held:
                self._exchange.gateway.timers.set_alarm(self, due)
            held += text
        return events

    def write(self, payload: bytes, now: float) -> None:
        if payload:
            self.written_at = now
            self.writes += 1
            self._downstream.send(payload, self._head())

    def write_held(self, now: float) -> None:
        # A timer is always a little late, which must not push the next window back.
        self.write(self._take_held(), min(now, self.written_at + self._flush.max_wait))

    on_alarm = write_held

    def write_end(self, trailers: Fields) -> None:
        """A body that ends inside a character is invalid UTF-8, which passes unchanged like any other."""
        payload = self._take_held() + self._boundary.held
        self.writes += bool(payload)
        self._downstream.end(payload, self._head(), trailers)

    def _take_held(self) -> bytes:
        if not self._held:
            return b""
        self._exchange.gateway.timers.clear_alarm(self)
        held = bytes(self._held)
        self._held.clear()
        return held

    def _head(self) -> bytes:
        response, self._response = self._response, None
        if response is None:
            return b""
        self._exchange.record.status = response.status
        fields = client_fields(response) + self._exchange.fields
        return self._downstream.head(response.status, fields, response.length, response.reason)

    def crash(self, error: Exception) -> None:
        self._exchange.crash(error)
