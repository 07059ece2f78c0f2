"""A streamed response's way to its client: it opens a lane in the pump whenever the slow path allows that.

A lane is open only while the slow path is between frames and holds nothing. It is closed before the slow path sees a
read, and by either connection when its state changes. Both paths count in the same `StreamStats`.
"""

from abc import abstractmethod
from typing import Any, Protocol

import msgspec

from rawproxy.config.schema import Flush
from rawproxy.http.batching import FULL_READ_BYTES, BatchedReads, Batcher
from rawproxy.http.upstream import Upstream
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.events import Delta
from rawproxy.llm.stream.codec import ClientTemplate, Encoder
from rawproxy.llm.stream.shape import Shape
from rawproxy.net.connection import Connection
from rawproxy.pump import Lane, StreamStats
from rawproxy.wire.template import around_text, program_of

# Once the pump has kept this much text for an encoder, a read takes the slow path, which counts the memory.
KEEPING_STEP_BYTES = 16 * 1024

_decode_string = msgspec.json.Decoder(str).decode


class Sink(Protocol):
    """The part of the slow path that writes to the client."""

    def direct_connection(self) -> Connection | None:
        """Returns the client's connection if chunks may go straight to it: the head is sent, and nothing is held."""


class DeltaSink(Sink, Protocol):
    encoder: Encoder

    def cannot_carry(self, refusal: Refused) -> None: ...


class FrameSource(Protocol):
    """The part of the slow path that reads a vendor's frames."""

    stats: StreamStats
    key_sign: bytes | None
    max_event: int

    def shape(self) -> Shape | None: ...


class Flow(BatchedReads):
    """One stream's batched reads, and its lane in the pump. A subclass says what the lane matches and writes."""

    __slots__ = ("_client", "_merges", "_upstream")

    def __init__(self, batcher: Batcher, upstream: Upstream, stats: StreamStats, flush: Flush) -> None:
        assert upstream.connection is not None
        self._merges = flush.mode != "off"
        super().__init__(batcher, upstream.connection, stats, flush.tick if self._merges else "never", flush.max_wait)
        self._upstream = upstream
        self._client: Connection | None = None  # The connection of the latest lane.

    @abstractmethod
    def _direct_connection(self) -> Connection | None: ...

    @abstractmethod
    def _lane_options(self) -> dict[str, Any] | None:
        """Returns the arguments of a lane for the frames that come next, or None if their form is not known."""

    def on_read(self, data: bytes, now: float) -> None:
        # The lane is opened at the next read and not in advance, so that opening it does not delay the first token.
        lane = self.lane or self._open_lane()
        if lane is None or not self.batcher.timers.lanes.feed(lane, data, now):
            self._read_slowly(data)

    def _read_slowly(self, data: bytes) -> None:
        self.close_lane()
        self._upstream.read_body(data)

    def _open_lane(self) -> Lane | None:
        source = self.connection
        client = self._direct_connection()
        if client is None or not self._upstream.between_chunks:
            return None
        client.write_held()  # Held writes go out first, so that the pump's writes cannot overtake them.
        if not source.may_be_pumped or not client.reusable or (options := self._lane_options()) is None:
            return None
        lane = Lane(self, source.socket_and_tls, client.socket_and_tls, self.stats, **options)
        self._client = client
        self.set_lane(lane)
        source.lane_owner = client.lane_owner = self
        self.batcher.timers.lanes.add(source.descriptor, lane)
        return lane

    def close_lane(self) -> None:
        if self.lane is not None and self._client is not None:
            self.lane = None
            self.connection.lane_owner = self._client.lane_owner = None
            self.batcher.timers.lanes.remove(self.connection.descriptor)

    def on_unsent(self, data: bytes) -> None:
        assert self._client is not None
        self._client.queue_unsent(data)

    def on_leftover(self, data: bytes | None, problem: Exception | None, now: float) -> None:
        if problem is None:
            if data:
                self._read_slowly(data)
            self.after_read(data, now)
        elif data is None:
            self.crash(problem)  # The exception was raised while the pump was forwarding the read.
        else:
            # The connection is told first, so that it is not pooled if these bytes complete the answer.
            self.connection.end_reading(problem)
            self._read_slowly(data)
            self.stop_batching()

    def on_batching(self, active: bool, now: float) -> None:
        self._upstream.receiver.on_batching(active, now)

    def close(self) -> None:
        self.close_lane()
        super().close()


class LineFlow(Flow):
    """The flow of a path route, whose text passes unread."""

    __slots__ = ("_lines_per_event", "_sink")

    def __init__(
        self, batcher: Batcher, upstream: Upstream, stats: StreamStats, flush: Flush, sink: Sink, lines_per_event: int
    ) -> None:
        super().__init__(batcher, upstream, stats, flush)
        self._sink = sink
        self._lines_per_event = lines_per_event

    def _direct_connection(self) -> Connection | None:
        return self._sink.direct_connection()

    def _lane_options(self) -> dict[str, Any]:
        return {"max_bytes": FULL_READ_BYTES, "lines_per_event": self._lines_per_event}


class DeltaFlow(Flow):
    """The flow of a model's answer, in which nearly every frame differs from the last only in its text."""

    __slots__ = ("_shape", "_sink", "_source")

    def __init__(
        self, batcher: Batcher, upstream: Upstream, flush: Flush, source: FrameSource, sink: DeltaSink
    ) -> None:
        super().__init__(batcher, upstream, source.stats, flush)
        self._source = source
        self._sink = sink
        self._shape: Shape | None = None  # The shape of the frames that the latest lane matches.

    def _direct_connection(self) -> Connection | None:
        return self._sink.direct_connection()

    def _lane_options(self) -> dict[str, Any] | None:
        shape = self._shape = self._source.shape()
        if shape is None:
            return None
        return {
            "max_bytes": min(FULL_READ_BYTES, self._source.max_event),
            "template": shape.template,
            "forbidden": self._source.key_sign,
            "unwrap": shape.rechunk,
            "merges": self._merges,
            "keeps_last_frame": shape.has_usage,
            "watched": shape.watched,
            "unseen": shape.unseen,
            **self._writing_options(shape),
        }

    def _writing_options(self, shape: Shape) -> dict[str, Any]:
        encoder = self._sink.encoder
        if not shape.relayed:
            template = encoder.template(shape.sample)
        elif not encoder.sends_envelopes:
            template = None
        elif shape.sample.envelope is None:
            return {}  # No writer is needed, since the pump passes on the vendor's own frames.
        else:
            template = ClientTemplate(around_text(shape.sample.envelope))
        if template is None:
            return {"encode": self._encode}
        return {
            "client_program": program_of(template.parts),
            "counter": template.counter,
            "chars": template.chars,
            "kept": template.kept,
            "kept_bytes": template.kept_bytes,
            "room": min(KEEPING_STEP_BYTES, template.room),
        }

    def _encode(self, before: bytes, text: bytes, after: bytes) -> bytes:
        """Encodes a delta for the pump, if the encoder has no template. It must not write to any connection."""
        assert self._shape is not None
        sample = self._shape.sample
        envelope = (sample.envelope or (before, after)) if self._shape.relayed else None
        return self._sink.encoder.delta(Delta(_decode_string(text), sample.channel, sample.block, None, envelope))

    def crash(self, error: Exception) -> None:
        if isinstance(error, Refused):
            self._sink.cannot_carry(error)
        else:
            super().crash(error)
