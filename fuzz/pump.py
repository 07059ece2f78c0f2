"""What must hold for any bytes at all: the compiled pump, its twin and the slow path give a client the same answer."""

import contextlib
import json
import re
import socket
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import rawproxy.pump
from fuzz.reader import MAX_EVENT_BYTES, PROFILE, REQUEST, gist
from fuzz.wire import splits
from rawproxy.config.schema import Flush, Limits
from rawproxy.flush.flusher import merge_into
from rawproxy.gateway import flow
from rawproxy.gateway.model.reading import EventReading
from rawproxy.http.batching import Batcher
from rawproxy.llm.endpoints.table import ENDPOINTS, GEMINI_ENDPOINTS
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.events import Delta, End, Usage
from rawproxy.llm.stream.reader import Reader
from rawproxy.llm.tags import MARK
from rawproxy.llm.traits import ModelTable
from rawproxy.net import lanes
from rawproxy.net.heldwrites import HeldWrites
from rawproxy.pump import StreamStats, twin
from rawproxy.wire.body import LAST_CHUNK, ChunkedBody, chunk
from rawproxy.wire.sse import EventParser
from rawproxy.wire.template import FrameTemplate, Hole, Maybe, MaybeLine, program_of
from rawproxy.wire.utf8 import BoundaryBuffer

# If the C extension is not built, both of these are the twin.
PUMPS = rawproxy.pump, twin
KEY = "sk-0123456789abcdefghijklmn"
# Each client's endpoint, by the dialect that can read its answers.
CLIENTS = {
    "openai": ENDPOINTS["/v1/chat/completions"],
    "anthropic": ENDPOINTS["/v1/messages"],
    "responses": ENDPOINTS["/v1/responses"],
    "gemini": replace(GEMINI_ENDPOINTS["streamGenerateContent?alt=sse"], model="m"),
}
# No vendor speaks these formats, so their answers are always translated.
OTHER_CLIENTS = {
    "unified": ENDPOINTS["/v1/stream"],
    "gemini array": replace(GEMINI_ENDPOINTS["streamGenerateContent"], model="m"),
}
GEMINI_REQUEST = (
    b'{"contents":[{"parts":[{"text":"Hi"}]}],"generationConfig":{"thinkingConfig":{"includeThoughts":true}}}'
)
TOOLS = {
    "openai": b'{"type":"function","function":{"name":"read"}}',
    "anthropic": b'{"name":"read","input_schema":{"type":"object"}}',
    "responses": b'{"type":"function","name":"read"}',
    "gemini": b'{"functionDeclarations":[{"name":"read"}]}',
}
_RANDOM_ID = re.compile(MARK.encode() + rb"[0-9a-f]{20}")
TEXT_FRAME = b'data: {"id":"a","created":1,"choices":[{"index":0,"delta":{"content":"%b"}}]}\n\n'


class Leg:
    """Stands in for a Connection, on one end of a pair of sockets."""

    may_be_pumped = reusable = True

    def __init__(self, cleanup):
        ours, self.peer = map(cleanup.enter_context, socket.socketpair())
        ours.setblocking(False)
        self.peer.setblocking(False)
        self.descriptor = ours.fileno()
        self.socket_and_tls = ours, None

    def write_held(self):
        pass

    def crash(self, error):
        raise error


class Harness:
    """Stands in for the upstream's leg and the client's around a real flow. With no pump, every read is slow."""

    def __init__(self, pump):
        self.writes = []  # What the client has been sent, without the chunk framing.
        self.pumped = 0  # How many of the writes the pump made.
        self._pump = pump
        self._body = ChunkedBody()
        self._over = False
        self._cleanup = contextlib.ExitStack()
        self.connection = Leg(self._cleanup)
        self._client = Leg(self._cleanup)
        with patch.object(lanes, "Pump", (pump or twin).Pump):
            self.batcher = Batcher(SimpleNamespace(now=float, lanes=lanes.Lanes(HeldWrites())))

    @property
    def between_chunks(self):
        return self._body.between_chunks

    def direct_connection(self):
        return self._client if self._pump and not self._over else None

    def play(self, reads):
        """Feeds the reads to the flow. Every other one goes by a socket, so that both ways into the pump are used."""
        with self._cleanup, patch.object(flow, "Lane", (self._pump or twin).Lane):
            for now, read in enumerate(reads):
                self.now = now
                if self.flow.lane is not None and now % 2 and 0 < len(read) < 20_000:
                    self.connection.peer.sendall(read)
                    assert self.batcher.timers.lanes.run([self.connection.descriptor], now) == []
                else:
                    self.flow.on_read(read, now)
                self._take_write()
            self.flow.close()
        return self

    def _take_write(self):
        with contextlib.suppress(BlockingIOError):
            body = ChunkedBody()
            self.writes.append(body.feed(self._client.peer.recv(1 << 20)))
            self.pumped += 1
            assert body.between_chunks


class Answer(Harness):
    """A model's answer, through a real reading and encoder."""

    def __init__(self, pump, client, dialect, mode="coalesce", limits=Limits(), wrap=lambda encoder: encoder, **traits):  # noqa: B008
        """`traits` are the model's. With any, the request offers a tool named `read`."""
        super().__init__(pump)
        request = GEMINI_REQUEST if "gemini" in client else REQUEST
        profile = PROFILE
        if traits:
            request = b'%b,"tools":[%b]}' % (request[:-1], TOOLS[client])
            profile = replace(PROFILE, models=ModelTable((("*", traits),)))
        call = (CLIENTS | OTHER_CLIENTS)[client].parse(request, {})
        outbound = call.prepare({dialect: profile}, "m", frozenset(), False)
        self.relayed = outbound.same_dialect
        self.reading = EventReading(outbound, PROFILE.errors, limits, KEY, streamed=True)
        self.reading.max_merged = 0 if pump is None else 1 if mode == "off" else 1000
        self.encoder = wrap(call.encoder("request", 1))
        self.writes.append(self.encoder.begin("target", outbound.same_dialect))
        self.flow = flow.DeltaFlow(self.batcher, self, Flush(mode=mode, tick="never"), self.reading, self)
        self._client_dialect = client
        self._merges = mode != "off"

    def direct_connection(self):
        return super().direct_connection() if self.reading.output_at is not None else None

    def read_body(self, data):
        if not self._over:
            self._write(self.reading.feed(self._body.feed(data), self.now))

    def _write(self, events):
        """Merges the deltas of one read, as a real answer does while its reads are batched."""
        merged = []
        for event in sorted(events, key=lambda event: not isinstance(event, Usage)):
            if isinstance(event, Delta) and self._merges:
                merge_into(merged, event)
            else:
                merged.append(event)
        with contextlib.suppress(Refused):
            self._over = True
            for event in merged:
                self.writes.append((self.encoder.delta if isinstance(event, Delta) else self.encoder.event)(event))
            self._over = self.reading.ending is not None or self._body.error is not None
            if isinstance(self.reading.ending, End):
                self.writes.append(self.encoder.end())

    def cannot_carry(self, refusal):
        self._over = True
        self.flow.close_lane()

    def outcome(self):
        """Returns the client's bytes, and all that the gateway has counted."""
        if not self._over:
            self._write(self.reading.close(None, self.reading.byte_at or 0))
        self.reading.stop()
        stats = self.reading.stats
        counts = stats.frames, stats.chars, stats.output_at, stats.longest_gap, getattr(self.encoder, "kept_bytes", 0)
        sent = _RANDOM_ID.sub(b"", b"".join(self.writes))
        return sent, type(self.reading.ending), self.reading.usage, counts

    def meaning(self, sent):
        """Decodes what a client was sent. The slow path rewrites JSON, so its bytes may differ from the pump's."""
        call = ENDPOINTS["/v1/stream"].parse(REQUEST, {})
        decoder = call.prepare({self._client_dialect: PROFILE}, "m", frozenset(), False).decoder
        return gist(Reader(decoder, PROFILE.errors, False, 8 * MAX_EVENT_BYTES).parse(sent))


class Lines(Harness):
    """A path route's event stream."""

    def __init__(self, pump):
        super().__init__(pump)
        self._boundary = BoundaryBuffer()
        self.flow = flow.LineFlow(self.batcher, self, StreamStats(), Flush(mode="off"), self, lines_per_event=2)

    def direct_connection(self):
        return None if self._boundary.held else super().direct_connection()

    def read_body(self, data):
        payload = b"" if self._body.ended else self._body.feed(data)
        self.flow.stats.frames += payload.count(b"\n") // 2
        self.writes.append(self._boundary.feed(payload))


def agrees(client, dialect, reads, mode="coalesce", **options):
    """Checks one answer, and returns how many writes each pump made."""
    slow = Answer(None, client, dialect, mode, **options).play(reads)
    expected, *expected_counts = slow.outcome()
    outputs = set()
    pumped = []
    for each in PUMPS:
        answer = Answer(each, client, dialect, mode, **options).play(reads)
        sent, *counts = answer.outcome()
        assert counts == expected_counts, (each.__name__, client, dialect, reads)
        same = slow.meaning(sent) == slow.meaning(expected) if slow.relayed else sent == expected
        assert same, (each.__name__, client, dialect, reads)
        outputs.add(sent)
        pumped.append(answer.pumped)
    # A template is only made when it is seen a second time, so the first run may have pumped less than the second.
    if len(outputs) > 1:
        again = Answer(PUMPS[0], client, dialect, mode, **options).play(reads).outcome()[0]
        assert again == Answer(PUMPS[1], client, dialect, mode, **options).play(reads).outcome()[0], (client, reads)
    return min(pumped)


def lines_agree(reads):
    """Checks one path route's response, and returns how many writes each pump made."""
    slow, *others = (Lines(each).play(reads) for each in (None, *PUMPS))
    for other in others:
        assert (b"".join(other.writes), other.flow.stats.frames) == (b"".join(slow.writes), slow.flow.stats.frames)
    assert others[0].pumped == others[1].pumped
    return others[0].pumped


def pump(data: bytes) -> None:
    """The input is a vendor's whole stream."""
    frames = re.findall(rb"(?s).+?(?:\n\r?\n|\Z)", data)
    chunks = [*map(chunk, frames), LAST_CHUNK]
    pairs = [b"".join(chunks[at : at + 2]) for at in range(0, len(chunks), 2)]
    for dialect in CLIENTS:
        for reads in chunks, pairs, splits(b"".join(chunks))[1]:
            agrees(dialect, dialect, reads)
        agrees("anthropic" if dialect == "openai" else "openai", dialect, pairs)


def lane(data: bytes) -> None:
    """The input goes straight into open lanes: as a frame's text, as a frame, and as a read with its chunk framing.

    This is hundreds of times quicker than `pump`. Both pumps must do the same, and what they accept must be valid.
    """
    for read in chunk(TEXT_FRAME % data) * 2, chunk(data or b"\n"), data:
        for options in _LANES:
            first, second = (_feed(each, read, options) for each in PUMPS)
            assert first == second, (read, options)
            written, kept, *_ = first
            if not written:
                continue
            body = ChunkedBody()
            payload = body.feed(read)
            assert body.between_chunks
            if "client_program" in options:
                frames = [json.loads(event) for _, event in EventParser(MAX_EVENT_BYTES).feed(payload)]
                assert json.loads(b'"%b"' % kept) == "".join(each["choices"][0]["delta"]["content"] for each in frames)


_TEMPLATE = FrameTemplate(
    (
        *(MaybeLine(b"id:"), b"data:", Maybe(b" "), b'{"id":', Hole.STRING, b',"created":', Hole.NUMBER),
        *(b',"choices":[{"index":0,"delta":{"content":', Hole.TEXT, b"}}]", Hole.BLANKS, b"}"),
        *(Maybe(b"\r"), b"\n") * 2,
    )
)
_CLIENT_PROGRAM = program_of((b"id: ", Hole.OFFSET, b"\ndata: ", Hole.TEXT, b"\n\n"))
_LANES = (
    {"lines_per_event": 2},
    {"template": _TEMPLATE, "merges": True, "keeps_last_frame": True, "forbidden": b"key"},
    {"template": _TEMPLATE, "client_program": _CLIENT_PROGRAM, "room": 1000},
    {"template": _TEMPLATE, "watched": (b"<", rb"{\"")},
)


def _feed(module, read, options):
    """Returns what one pump writes for a read, what it keeps, and its counts."""
    stats = module.StreamStats()
    counter = module.Counter()
    kept = bytearray()
    shared = {"counter": counter, "kept": kept} if "client_program" in options else {}
    shared |= {"unseen": kept} if "watched" in options else {}
    ours, client = socket.socketpair()
    with ours, client:
        lane = module.Lane(None, (ours, None), (ours, None), stats, MAX_EVENT_BYTES, **options, **shared)
        leftovers = []
        forwarded = module.Pump([], lambda *handed: leftovers.append(handed)).feed(lane, read, 1)
        assert not leftovers
        written = client.recv(1 << 16) if forwarded else b""
    return written, kept, counter.value, stats.frames, stats.chars, stats.last_frame
