"""The pump: one flat loop that takes a batch of reads to their clients. Under load, nearly every token goes this way.

The plain path takes a read through the body's decoder, the event parser, the dialect's decoder, a flusher and an
encoder. Once that has shown what a stream's frames look like (llm/shape.py), the pump needs one pattern for a whole
read. It keeps the stream's counts meanwhile, in its Flow. On any doubt it hands the counts back, and the read goes
the plain way, untouched. So errors, endings and limits are all the plain path's business.
"""

from typing import Protocol

import msgspec

from rawproxy.config.schema import Flush
from rawproxy.http.batching import BatchedReads, Batcher
from rawproxy.http.upstream import Upstream
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.stream.codec import Encoder
from rawproxy.llm.stream.shape import Shape
from rawproxy.net.connection import Connection
from rawproxy.wire.body import FIRST_CHUNK_BYTES, NEXT_CHUNK_BYTES, whole_chunks

_decode_string = msgspec.json.Decoder(str).decode
_decode_strings = msgspec.json.Decoder(list[str]).decode
_encode = msgspec.json.Encoder().encode
_NEWLINE = ord("\n")
_next_chunk_bytes = NEXT_CHUNK_BYTES.__getitem__


class Sink(Protocol):
    """The plain path's writing to the client."""

    def open_line(self) -> Connection | None:
        """The client, if chunks may be written straight to it: the head has gone, and nothing is held."""

    def note_pumped(self, flow: "Flow", events: int) -> None: ...


class DeltaSink(Sink, Protocol):
    encoder: Encoder

    def cannot_carry(self, refusal: Refused) -> None: ...


class Source(Protocol):
    """The plain path's reading of a vendor's frames."""

    key_sign: bytes | None

    @property
    def output_at(self) -> float | None: ...
    def shape(self) -> Shape | None: ...
    def note_pumped(self, flow: "Flow", events: int) -> None: ...


class Flow(BatchedReads):
    """One streamed response. Until `carry_deltas` or `carry_lines` is called, it only has its reads batched."""

    __slots__ = (
        "_delta_sink",
        "_events_before",
        "_sink",
        "_source",
        "_upstream",
        "chars",
        "client",
        "encode",
        "key_sign",
        "last_parts",
        "lines_per_event",
        "longest_gap",
        "merges",
        "read_at",
        "shape",
        "writes",
        "written_at",
    )

    def __init__(self, batcher: Batcher["Flow"], upstream: Upstream, flush: Flush) -> None:
        assert upstream.connection is not None
        self.merges = flush.mode != "off"
        super().__init__(batcher, upstream.connection, flush.tick if self.merges else "never", flush.max_wait)
        self._upstream = upstream
        self._source: Source | None = None
        self._sink: Sink | None = None
        self._delta_sink: DeltaSink | None = None
        self.client: Connection | None = None  # while the pump has the stream
        self.lines_per_event = 0

    def carry_deltas(self, source: Source, sink: DeltaSink) -> None:
        self._source, self._sink, self._delta_sink = source, sink, sink

    def carry_lines(self, lines_per_event: int, sink: Sink) -> None:
        """For a path route, whose text passes unread."""
        self.lines_per_event, self._sink = lines_per_event, sink

    def take_over(self) -> bool:
        """Readies the rest of the slots for the pump, if the plain path is between frames and holds nothing."""
        if self._sink is None or not self._upstream.between_chunks or (client := self._sink.open_line()) is None:
            return False
        if self._source is not None and self._delta_sink is not None:
            if (shape := self._source.shape()) is None:
                return False
            self._take_shape(shape, self._delta_sink.encoder)
            self.key_sign = self._source.key_sign
            self.chars, self.read_at, self.longest_gap = 0, self._source.output_at or 0.0, 0.0
        self.client, self._events_before, self.writes, self.written_at = client, self.events, 0, 0.0
        return True

    def _take_shape(self, shape: Shape, encoder: Encoder) -> None:
        self.shape = shape
        own_frames = shape.relayed and shape.sample.envelope is None and encoder.sends_envelopes
        self.encode = None if own_frames else encoder.delta
        self.last_parts: list[bytes] | None = None  # of the latest read, if its frames tell the usage

    def hand_back(self) -> None:
        """Brings the plain path up to date. Call it before looking at that path's counts or times."""
        if self.client is not None:
            self.client, events = None, self.events - self._events_before
            if self._source is not None and events:
                self._source.note_pumped(self, events)
            if self._sink is not None:
                self._sink.note_pumped(self, events)

    def go_plain(self, read: bytes) -> None:
        self.hand_back()
        self._upstream.read_body(read)

    def on_batching(self, active: bool, now: float) -> None:
        self.hand_back()
        self._upstream.receiver.on_batching(active, now)

    def catch_up(self) -> None:
        super().catch_up()
        self.hand_back()

    def stop_batching(self) -> None:
        self.hand_back()
        super().stop_batching()

    def close(self) -> None:
        self.hand_back()
        self._source = self._sink = self._delta_sink = None
        super().close()

    def crash(self, error: Exception) -> None:
        if isinstance(error, Refused) and self._delta_sink is not None:
            self._delta_sink.cannot_carry(error)
        else:
            super().crash(error)


def pump(reads: list[tuple[Flow, bytes]], now: float) -> None:
    """It is written flat on purpose: a call costs about as much as the work that it would name."""
    writes: list[tuple[Connection, bytes]] = []
    doubts: list[tuple[Flow, bytes]] = []
    for entry in reads:
        flow, read = entry
        try:
            if flow.client is None and not flow.take_over():
                doubts.append(entry)
                continue
            client: Connection = flow.client  # type: ignore[assignment]

            if flow.lines_per_event:  # a path route: whole chunks will do, if they end a line and so a character
                event = whole_chunks(read)
                if event and event[-1] == _NEWLINE:
                    flow.events += event.count(b"\n") // flow.lines_per_event
                    flow.writes += 1
                    flow.written_at = now
                    writes.append((client, b"%x\r\n%b\r\n" % (len(event), event)))
                else:
                    doubts.append(entry)
                continue

            shape = flow.shape
            if shape.rechunk is not None:
                read = shape.rechunk(read)
            if flow.key_sign is not None and flow.key_sign in read:
                doubts.append(entry)
                continue

            # For each frame: what precedes it, its bytes before the text, the text's JSON string, and its bytes after.
            # The read must be whole frames, each in a chunk of its own, and each string must be one string.
            parts = shape.split(read)
            frames, lead_hash = len(parts) >> 2, shape.lead_hash
            try:
                if frames == 1:
                    sound = FIRST_CHUNK_BYTES[parts[0]] == len(read)
                    text = _decode_string(parts[2])
                else:
                    size = FIRST_CHUNK_BYTES[parts[0]] + sum(map(_next_chunk_bytes, parts[4:-1:4]))
                    texts = _decode_strings(b"[%b]" % b",".join(parts[2::4]))
                    sound = size == len(read) and len(texts) == frames > 0 and (flow.merges or flow.encode is None)
                    sound = sound and (lead_hash is None or parts[1::4].count(parts[1]) == frames)
                    text = "".join(texts)
            except (KeyError, ValueError):
                sound = False
            if not sound or parts[-1] != b"\r\n" or (lead_hash is not None and hash(parts[1]) != lead_hash):
                doubts.append(entry)
                continue

            flow.events += frames
            flow.chars += len(text)
            if now - flow.read_at > flow.longest_gap:
                flow.longest_gap = now - flow.read_at
            flow.read_at = now
            if shape.counts:
                flow.last_parts = parts

            if flow.encode is not None:
                delta = shape.sample
                if shape.relayed and delta.envelope is None:
                    delta = msgspec.structs.replace(delta, envelope=(parts[-4], parts[-2]))
                delta.text = text
                event = flow.encode(delta)
                if not event:
                    continue  # the encoder is gathering a tool call, and heartbeats must go on
                read = b"%x\r\n%b\r\n" % (len(event), event)
            elif frames > 1 and flow.merges:  # into the last frame, since counters rise
                event = parts[-4] + _encode(text) + parts[-2]
                read = b"%x\r\n%b\r\n" % (len(event), event)
            flow.writes += 1
            flow.written_at = now
            writes.append((client, read))  # which may be just as it came
        except Exception as error:
            flow.crash(error)

    # A write after each read would wake the clients more often, which costs a fifth more CPU on loopback.
    for client, data in writes:
        try:
            client.write_now(data)
        except Exception as error:
            client.crash(error)
    for flow, read in doubts:
        try:
            flow.go_plain(read)
        except Exception as error:
            flow.crash(error)
