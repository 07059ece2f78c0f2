"""The pump in Python, for where the compiled one is missing. `compiled.pyi` describes the interface.

The per-token path is written flat on purpose: a call costs about as much as the work that it would name.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable
from ssl import SSLZeroReturnError
from typing import Any

import msgspec

from rawproxy.wire.body import whole_chunks
from rawproxy.wire.template import FrameTemplate, Hole

READ_BYTES = 32 * 1024
# A lane declines reads once it has forwarded this much text that the stream's decoder has not seen.
UNSEEN_BYTES = 1024

_decode_string = msgspec.json.Decoder(str).decode
_decode_strings = msgspec.json.Decoder(list[str]).decode
_encode = msgspec.json.Encoder().encode
_NEWLINE = ord("\n")
_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,8})\r\n")

Split = Callable[[bytes], list[bytes]]


class _ChunkSizes(dict[bytes, int]):
    """Maps the framing that stands before a chunk's payload to the payload's size, or raises KeyError."""

    def __init__(self, before_size: bytes) -> None:
        super().__init__({b"%b%x\r\n" % (before_size, size): size for size in range(1, 2048)})
        self._before_size = before_size

    def __missing__(self, framing: bytes) -> int:
        line = _SIZE_LINE.fullmatch(framing, len(self._before_size))
        if line is None or not framing.startswith(self._before_size) or not int(line[1], 16):
            raise KeyError(framing)
        return int(line[1], 16)


_first_chunk_size = _ChunkSizes(b"")
_later_chunk_size = _ChunkSizes(b"\r\n")


class Counter:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


class StreamStats:
    __slots__ = ("byte_at", "chars", "frames", "last_frame", "longest_gap", "output_at", "writes", "written_at")

    def __init__(self) -> None:
        self.frames = self.chars = self.writes = 0
        self.byte_at = self.output_at = self.written_at = -math.inf
        self.longest_gap = 0.0
        self.last_frame: bytes | None = None


class Lane:
    __slots__ = (
        "client",
        "client_tls",
        "forbidden",
        "keeps_last_frame",
        "lead",
        "lines_per_event",
        "max_bytes",
        "merges",
        "owner",
        "review_at",
        "review_frames",
        "source",
        "source_tls",
        "split",
        "stats",
        "template",
        "unseen",
        "unwrap",
        "watched",
        "writer",
    )

    def __init__(
        self,
        owner: object,
        source: tuple[Any, Any],
        client: tuple[Any, Any],
        stats: StreamStats,
        max_bytes: int,
        *,
        lines_per_event: int = 0,
        template: Any = None,
        forbidden: bytes | None = None,
        unwrap: Callable[[bytes], bytes] | None = None,
        merges: bool = False,
        keeps_last_frame: bool = False,
        encode: Callable[[bytes, bytes, bytes], bytes] | None = None,
        client_program: bytes | None = None,
        watched: tuple[bytes, ...] = (),
        unseen: bytearray | None = None,
        **shared_with_encoder: Any,
    ) -> None:
        self.owner = owner
        self.source, self.source_tls = source
        self.client, self.client_tls = client
        self.stats = stats
        self.max_bytes = max_bytes
        self.lines_per_event = lines_per_event
        self.template: FrameTemplate = template
        self.forbidden = forbidden
        self.unwrap = unwrap
        self.merges = merges
        self.keeps_last_frame = keeps_last_frame
        self.watched = watched
        self.unseen = unseen
        self.review_at = math.inf
        self.review_frames = 0
        self.writer: _TemplateWriter | _CallbackWriter | None = None
        if client_program is not None:
            self.writer = _TemplateWriter(client_program, **shared_with_encoder)
        elif encode is not None:
            self.writer = _CallbackWriter(encode)
        # The bytes before the text are the same in every frame of most streams. Once they are known they are
        # compared whole, and `split` skips them. Four of OpenAI's frames then take 1.0 µs to split, and not 2.3 µs.
        self.lead: bytes | None = None
        self.split: Split = _split_nothing

    def split_in_full(self, read: bytes) -> list[bytes]:
        """Splits a read with the full pattern after `split` has failed, and sets `split` for the next read."""
        parts = self.template.pattern.split(read)
        if self.split is _split_nothing and len(parts) > 1:
            self.lead = parts[1]
            self.split = _split_skipping_lead(self.template, parts[1][:3], len(parts[1]))
        else:
            self.lead = None
            self.split = self.template.pattern.split
        return parts

    def pass_unseen(self, text: str, unseen: bytearray) -> bool:
        """Appends text to `unseen`, for the decoder to read later.

        Returns False instead if the decoder must see it now.
        """
        spelled = _encode(text)[1:-1]
        for each in self.watched:
            if spelled.find(each) >= 0:
                return False
        if len(unseen) >= UNSEEN_BYTES:
            return False
        unseen += spelled
        return True


def _split_nothing(read: bytes) -> list[bytes]:
    return [read]


@functools.lru_cache(maxsize=256)
def _split_skipping_lead(template: FrameTemplate, start: bytes, length: int) -> Split:
    return template.pattern_after(rb"%b(?s:.{%d})" % (re.escape(start), length - len(start))).split


class _CallbackWriter:
    """Makes a client's frames by calling its encoder."""

    __slots__ = ("_encode",)
    room = math.inf

    def __init__(self, encode: Callable[[bytes, bytes, bytes], bytes]) -> None:
        self._encode = encode

    def frame(self, before: bytes, text: str, after: bytes) -> bytes:
        return self._encode(before, _encode(text), after)


class _TemplateWriter:
    """Makes a client's frames from a template, and updates the encoder's counters and kept text."""

    __slots__ = ("_chars", "_counter", "_kept", "_kept_bytes", "_literals", "_numbers", "room")

    def __init__(
        self,
        program: bytes,
        counter: Any = None,
        chars: Counter | None = None,
        kept: bytearray | None = None,
        kept_bytes: Counter | None = None,
        room: int = 0,
    ) -> None:
        self.room = math.inf if kept is None else room
        self._counter: Counter = counter
        self._chars = chars
        self._kept = kept
        self._kept_bytes = kept_bytes
        # A frame is `text.join(literals)`. A literal in which a number goes is a format string with `%d`.
        literals = [b""]
        self._numbers: tuple[tuple[int, int], ...] = ()  # Each is a literal's index and the kind of its hole.
        while program:
            end = 3 + int.from_bytes(program[1:3])
            if program[0] == Hole.TEXT:
                literals.append(b"")
            elif program[0] in (Hole.SEQUENCE, Hole.OFFSET):
                self._numbers += ((len(literals) - 1, program[0]),)
                literals[-1] += b"\0"
            else:
                literals[-1] += program[3:end]
            program = program[end:]
        for index, _ in self._numbers:
            literals[index] = literals[index].replace(b"%", b"%%").replace(b"\0", b"%d")
        self._literals = tuple(literals)

    def frame(self, before: bytes, text: str, after: bytes) -> bytes:
        string = _encode(text)
        if self._chars is not None:
            self._chars.value += len(text)
        if self._kept is not None:
            self._kept += string[1:-1]
            self.room -= len(string) - 2
            if self._kept_bytes is not None:
                self._kept_bytes.value += len(string)
        if not self._numbers:
            return string.join(self._literals)
        literals = list(self._literals)
        for index, hole in self._numbers:
            is_offset = hole == _OFFSET
            self._counter.value += len(string) - 2 if is_offset else 1
            literals[index] %= self._counter.value if is_offset else self._counter.value - 1
        return string.join(literals)


_OFFSET = int(Hole.OFFSET)


class Pump:
    def __init__(self, lanes: list[Any], hand_over: Callable[[list[Any], list[Any], float], None]) -> None:
        self._lanes = lanes
        self._hand_over = hand_over

    def run(self, descriptors: Iterable[int], now: float, /) -> list[int]:
        lanes = self._lanes
        others = []
        reads = []
        leftovers: list[Any] = []
        for descriptor in descriptors:
            lane = lanes[descriptor] if descriptor < len(lanes) else None
            if lane is None:
                others.append(descriptor)
                continue
            try:
                read = lane.source.recv(READ_BYTES)
                if not read:
                    raise EOFError
                if lane.source_tls is not None:
                    read = lane.source_tls.decrypt(read)
                    if lane.source_tls.peer_closed:
                        leftovers.append((lane.owner, read, SSLZeroReturnError()))
                        continue
                reads.append((lane, read))
            except BlockingIOError:
                leftovers.append((lane.owner, b"", None))
            except Exception as error:
                leftovers.append((lane.owner, b"", error))
        for lane, read in self._forward(reads, leftovers, now) if reads else ():
            leftovers.append((lane.owner, read, None))
        if leftovers:
            self._hand_over([], leftovers, now)
        return others

    def feed(self, lane: Lane, data: bytes, now: float, /) -> bool:
        leftovers: list[Any] = []
        declined = self._forward([(lane, data)], leftovers, now)
        if leftovers:
            self._hand_over([], leftovers, now)
        return not declined

    def _forward(self, reads: list[tuple[Lane, bytes]], leftovers: list[Any], now: float) -> list[tuple[Lane, bytes]]:
        """Matches every read, and then makes every write. Returns the reads that it declines."""
        declined = []
        writes = []
        for entry in reads:
            lane, read = entry
            stats = lane.stats
            try:
                if len(read) > lane.max_bytes:
                    declined.append(entry)
                    continue

                if lane.lines_per_event:
                    payload = whole_chunks(read) or _chunks_with_crlf_inside(read)
                    # A payload that ends a line cannot end inside a UTF-8 character.
                    if not payload or payload[-1] != _NEWLINE:
                        declined.append(entry)
                        continue
                    stats.frames += payload.count(b"\n") // lane.lines_per_event
                    stats.byte_at = now
                    writes.append((lane, b"%x\r\n%b\r\n" % (len(payload), payload)))
                else:
                    if lane.unwrap is not None:
                        read = lane.unwrap(read)

                    # Each frame gives four parts: the chunk framing, the bytes before its text, its text, and the bytes
                    # after.
                    parts = lane.split(read)
                    frames = len(parts) >> 2
                    lead = lane.lead
                    if not frames or (lead is not None and parts[1::4].count(lead) != frames):
                        parts = lane.split_in_full(read)
                        frames = len(parts) >> 2
                    try:
                        # Each chunk must be filled exactly by whole frames.
                        unfilled = _first_chunk_size[parts[0]] - len(parts[1]) - len(parts[2]) - len(parts[3])
                        if frames == 1:
                            text = _decode_string(parts[2])
                        else:
                            for at in range(4, 4 * frames, 4):
                                if parts[at]:
                                    unfilled = -1 if unfilled else _later_chunk_size[parts[at]]
                                unfilled -= len(parts[at + 1]) + len(parts[at + 2]) + len(parts[at + 3])
                            texts = _decode_strings(b"[%b]" % b",".join(parts[2::4]))
                            text = "".join(texts) if len(texts) == frames else ""
                    except (LookupError, ValueError):
                        text = ""
                    writer = lane.writer
                    if (
                        not text
                        or unfilled
                        or parts[-1] != b"\r\n"
                        or (lane.forbidden is not None and lane.forbidden in read)
                        or (writer is not None and writer.room < len(read) and writer.room < len(_encode(text)) - 2)
                        or (lane.unseen is not None and not lane.pass_unseen(text, lane.unseen))
                    ):
                        declined.append(entry)
                        continue

                    stats.frames += frames
                    stats.chars += len(text)
                    if now - stats.output_at > stats.longest_gap:
                        stats.longest_gap = now - stats.output_at
                    stats.byte_at = stats.output_at = now
                    if lane.keeps_last_frame:
                        stats.last_frame = b"".join(parts[-4:-1])

                    if writer is None:
                        # The merged text goes in the last frame, which has the latest value of any counter.
                        if frames > 1 and lane.merges:
                            payload = parts[-4] + _encode(text) + parts[-2]
                            read = b"%x\r\n%b\r\n" % (len(payload), payload)
                        writes.append((lane, read))
                    elif frames == 1 or lane.merges:
                        if payload := writer.frame(parts[-4], text, parts[-2]):
                            writes.append((lane, b"%x\r\n%b\r\n" % (len(payload), payload)))
                    else:
                        payload = b""
                        try:
                            for frame in map(writer.frame, parts[1::4], texts, parts[3::4]):
                                payload += frame
                        finally:
                            if payload:
                                writes.append((lane, b"%x\r\n%b\r\n" % (len(payload), payload)))

                if now >= lane.review_at and stats.frames >= lane.review_frames:
                    leftovers.append((lane.owner, None, None))
            except Exception as error:
                leftovers.append((lane.owner, None, error))
        self._write(writes, leftovers, now)
        return declined

    def _write(self, writes: list[tuple[Lane, bytes]], leftovers: list[Any], now: float) -> None:
        unsent = []
        for lane, data in writes:
            lane.stats.writes += 1
            lane.stats.written_at = now
            try:
                if lane.client_tls is not None:
                    data = lane.client_tls.encrypt(data)
            except Exception as error:
                leftovers.append((lane.owner, None, error))
                continue
            try:
                sent = lane.client.send(data)
            except OSError:
                sent = 0  # Either the socket is full, or the error will come again when the rest is sent.
            if sent < len(data):
                unsent.append((lane.owner, data[sent:]))
        if unsent:
            self._hand_over(unsent, [], now)


def _chunks_with_crlf_inside(read: bytes) -> bytes:
    """Returns the payload of chunks that `whole_chunks` cannot read, or empty bytes if `read` is not whole chunks."""
    payloads = []
    at = 0
    while at < len(read):
        line = _SIZE_LINE.match(read, at)
        if line is None or not (size := int(line[1], 16)) or not read.startswith(b"\r\n", line.end() + size):
            return b""
        payloads.append(read[line.end() : line.end() + size])
        at = line.end() + size + 2
    return b"".join(payloads)
