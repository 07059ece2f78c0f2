"""Reads one attempt's response body into events: framing, JSON, errors and the end, for every dialect.

A *frame* is one message of the vendor's stream. On the *slow path* it is parsed and given to the dialect's decoder.
Most frames differ from the one before only in their text, so the reader works out that frame's *shape* (`shape.py`).
Later frames that match it take the *fast path*, on which only the text is cut out.
"""

import functools
import re
from collections.abc import Callable, Iterable
from operator import itemgetter

import msgspec
from msgspec.structs import replace

from rawproxy.llm import sizes
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import ENDINGS, Delta, End, Event, Frame, Usage
from rawproxy.llm.formats.bedrock.unwrapper import Unwrapper
from rawproxy.llm.jsonio import dumps, loads, loads_clean
from rawproxy.llm.stream import framing, shape
from rawproxy.llm.stream.codec import Decoder
from rawproxy.llm.stream.media import parse_around_media
from rawproxy.llm.stream.shape import Shape
from rawproxy.llm.stream.surrogates import SurrogateJoiner
from rawproxy.pump import StreamStats
from rawproxy.wire import sse

# Working out a shape costs as much as parsing three frames. So a stream gets FREE_TRIES tries, and one more for each
# FRAMES_PER_TRY frames that take the fast path.
FREE_TRIES = 12
FRAMES_PER_TRY = 8

# A decoder does not check a frame's structure. It raises one of these if a member is missing or mistyped.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)

_decode_strings = msgspec.json.Decoder(list[str]).decode
_text_of = itemgetter(2)  # It takes the text's JSON string from a frame that has matched a template.
_BEFORE_DOCUMENT = re.compile(rb"\n(?={)")
_BEFORE_EVENT = re.compile(rb"\n\r?\n(?=data:|event:|id:)")


@functools.cache
def _finder_of(watched: tuple[bytes, ...]) -> Callable[[bytes], object]:
    """Returns a search for any of the watched strings.

    A vendor may escape any character, as Go does `<`, so every escape of printable ASCII counts as a match.
    """
    return re.compile(b"|".join([*map(re.escape, watched), rb"\\u00[2-7]"])).search


class Reader:
    __slots__ = (
        "_decoder",
        "_errors",
        "_is_stream",
        "_joiner",
        "_last_delta",
        "_max_event",
        "_parser",
        "_redact",
        "_same_dialect",
        "_shape",
        "_stray",
        "_tries",
        "_unwrapper",
        "ended",
        "slow_frames",
        "stats",
    )

    def __init__(
        self,
        decoder: Decoder,
        errors: ErrorTable,
        same_dialect: bool,
        max_event: int,
        redact: Callable[[bytes], bytes] = bytes,
    ) -> None:
        """`redact` removes our key, which the vendor might echo.

        It must return its argument itself if there is none.
        """
        self.ended = False
        self.stats = StreamStats()
        self.slow_frames = 0  # The number of frames that the decoder has seen.
        self._decoder = decoder
        self._errors = errors
        self._redact = redact
        self._same_dialect = same_dialect
        self._max_event = max_event
        self._parser = (sse.LineParser if decoder.ndjson else framing.LooseEventParser)(max_event)
        self._unwrapper = Unwrapper(max_event) if decoder.binary else None
        self._joiner: SurrogateJoiner | None = None
        self._is_stream = False  # Something has come that belongs to an answer.
        self._stray = b""  # The first byte that was not part of an event. An error message names the body's kind by it.
        self._last_delta: tuple[Frame, list[Event]] | None = None  # The latest text frame, kept for `shape`.
        self._shape: Shape | None = None
        self._tries = 0

    @property
    def frames(self) -> int:
        return self.stats.frames

    @property
    def fast_frames(self) -> int:
        """The number of frames that were matched with a template, here or by the pump."""
        return self.stats.frames - self.slow_frames

    @property
    def finished(self) -> bool:
        """Whether every choice has a finish reason, so that the answer is whole even if nothing more comes."""
        return self._decoder.finished

    @property
    def held_chars(self) -> int:
        return self._decoder.held_chars

    def shape(self) -> Shape | None:
        """Returns the shape that a frame must now match to take the fast path, or None if no frame may take it.

        The shape is worked out here, and not when its frame is decoded, so that the first token is not delayed.
        """
        if self._last_delta is not None:
            self._shape = self._shape_of(*self._last_delta)
            self._last_delta = None
            if self._shape and self._unwrapper:
                self._shape.rechunk = self._unwrapper.rechunk
        return self._shape if self._parser.between_events and not self.ended else None

    def feed(self, data: bytes, max_frames: int = 1) -> list[Event]:
        """Returns the events that `data` completes. An End or a Failure is the last, and nothing follows it.

        After an unusual or partial frame, reading goes back to the fast path. Under overload every read begins with a
        partial frame, and parsing all the rest would make the process slowest when it is furthest behind.
        """
        if self._unwrapper:
            data = self._unwrapper.feed(data)
        if self._redact(data) is not data:
            return self.parse(data)
        self._catch_up()
        events: list[Event] = []
        at = 0
        while at < len(data) and not self.ended:
            known = self.shape()
            frames = self._match(known, data, at, max_frames) if known else []
            end = frames[-1].end() if frames else at
            if known and frames and end - at <= self._max_event and (delta := self._merge(known, frames)):
                events.append(delta)
            else:
                end = self._end_of_slow_part(data, end)
                events += self.parse(data[at:end])
            at = end
        return events

    @staticmethod
    def _match(known: Shape, data: bytes, at: int, max_frames: int) -> list[re.Match[bytes]]:
        """Returns the frames from `at` onwards that may take the fast path."""
        match = known.template.pattern.match
        has_watched = _finder_of(known.watched) if known.watched else None
        frames = []
        for _ in range(max_frames):
            frame = match(data, at)
            if frame is None or (has_watched and has_watched(frame[2])):
                break
            frames.append(frame)
            at = frame.end()
        return frames

    def _merge(self, known: Shape, frames: list[re.Match[bytes]]) -> Delta | None:
        """Joins matched frames into one delta. Returns None if any frame's text is not exactly one JSON string."""
        try:
            texts = _decode_strings(b"[%b]" % b",".join(map(_text_of, frames)))
        except ValueError:
            return None
        if len(texts) != len(frames):
            return None
        self.stats.frames += len(frames)
        sample = known.sample
        last = frames[-1]
        if known.has_usage:
            self.stats.last_frame = last[0]
        envelope = (sample.envelope or (last[1], last[3])) if known.relayed else None
        delta = Delta("".join(texts), sample.channel, sample.block, None, envelope)
        if known.watched:
            self._decoder.catch_up(delta)
        return delta

    def _catch_up(self) -> None:
        """Gives the decoder the text that the pump has sent to the client since the decoder last saw any."""
        if self._shape is not None and (unseen := self._shape.unseen):
            (text,) = _decode_strings(b'["%b"]' % bytes(unseen))
            unseen.clear()
            self._decoder.catch_up(replace(self._shape.sample, text=text))

    def _end_of_slow_part(self, data: bytes, at: int) -> int:
        """Returns where parsing should stop: at the next frame if that might take the fast path, or else at the end."""
        if self._shape is None and not self._may_try():
            return len(data)
        boundary = (_BEFORE_DOCUMENT if self._decoder.ndjson else _BEFORE_EVENT).search(data, at)
        return boundary.end() if boundary else len(data)

    def _may_try(self) -> bool:
        return self._tries < FREE_TRIES + self.fast_frames // FRAMES_PER_TRY

    def late_usage(self) -> Usage | None:
        """Returns the usage in the latest frame that took the fast path, or None. Earlier counts are out of date."""
        skipped = self.stats.last_frame
        if skipped is None:
            return None
        self.stats.last_frame = None
        ((name, data),) = type(self._parser)(self._max_event).feed(skipped)
        return self._decoder.usage_in(self._frame(name, data))

    def parse(self, data: bytes) -> list[Event]:
        """Reads `data` by the slow path: each frame is parsed and decoded."""
        if self.ended:
            return []
        events = self._read_all(self._parser.feed(data))
        if self._parser.overflowed and not self.ended:
            self.ended = True
            events.append(Failure(Code.UPSTREAM_ERROR, f"sent an event of over {self._max_event} bytes (limits.event)"))
        return events

    def close(self) -> list[Event]:
        """Returns the events that the body's end brings. An End or a Failure is among them, unless one came before."""
        events = self.parse(self._unwrapper.close()) if self._unwrapper else []
        if self.ended:
            return events
        events += self._read_all(self._parser.close())
        if not self.ended:
            events.append(self._verdict_at_eof())
        self.ended = True
        return events

    def _verdict_at_eof(self) -> Event:
        if self._decoder.finished:
            return End()
        if self._stray and not self._is_stream:
            kind = {b"<": "HTML", b"{": "other JSON", b"[": "other JSON"}.get(self._stray, "text")
            return Failure(Code.UPSTREAM_ERROR, f"answered 200 with {kind} in place of an answer")
        return Failure(Code.TRUNCATED, "the stream stopped before the answer's end")

    def _read_all(self, raw_events: list[sse.RawEvent]) -> list[Event]:
        events: list[Event] = []
        if self._shape is not None:
            self._catch_up()
        if self.stats.last_frame is not None and (usage := self.late_usage()):
            events.append(usage)
        for name, data in raw_events:
            for event in self._read(name, data):
                events.append(event)
                if type(event) in ENDINGS:
                    self.ended = True
                    return events
        return events

    def _read(self, name: str, data: bytes) -> list[Event]:
        self._shape = self._last_delta = None
        data = self._redact(data)
        try:
            if large := len(data) > sizes.LARGE_EVENT_BYTES:
                sizes.check_large_event(data, self._max_event)
            events = self._read_frame(self._frame(name, data))
            if large:
                sizes.check_large_text(events, self._max_event)
            return events
        except Refused as refusal:
            return [refusal.failure]
        except MALFORMED:
            return [Failure(Code.UPSTREAM_ERROR, "sent a malformed frame")]

    def _read_frame(self, frame: Frame) -> list[Event]:
        if frame.name == "error":
            return [self._errors.classify(200, frame.json, frame.data)]
        if failure := self._errors.find(frame.json):
            return [failure]
        if isinstance(frame.json, dict):
            return self._read_object(frame)
        if frame.data != framing.DONE:
            if frame.name == sse.STRAY:
                self._stray = self._stray or frame.data.strip()[:1]
                return []
            if framing.carries_nothing(frame.name, frame.data):
                return []
            parts = framing.split_frames(frame.data)
            if parts == [frame.data]:
                raise ValueError("the frame's braces match, but it is not JSON")
            if parts:
                return self._read_several(self._read_frame, (self._frame(frame.name, part) for part in parts))
        self._is_stream = True
        return self._decode(frame)

    def _read_object(self, frame: Frame) -> list[Event]:
        """Reads a frame that is a JSON object, which may be a whole answer."""
        is_bare = frame.name == framing.BARE
        if is_bare:
            frame.name = ""
            frame.repaired = b"\n" in frame.data
            self._stray = self._stray or b"{"
        if documents := self._decoder.frames_of(frame.json, is_bare):
            events = self._read_several(self._decode, (Frame("", b"", each, repaired=True) for each in documents))
        else:
            events = self._decode(frame)
        self._is_stream = self._is_stream or not is_bare or any(not isinstance(each, Frame) for each in events)
        return events

    def _read_several(self, read: Callable[[Frame], list[Event]], frames: Iterable[Frame]) -> list[Event]:
        """Reads frames that arrived inside one event. No shape is taken from them, since the next event may differ."""
        events = [event for frame in frames for event in read(frame)]
        self._last_delta = None
        return events

    def _frame(self, name: str, data: bytes) -> Frame:
        """Parses a frame. The quick parser refuses half a surrogate pair, so such a frame is parsed twice."""
        if data == b"[DONE]":  # Most streams end with this frame, so it is spared the two failed parses below.
            return Frame(name, data, None)
        parse = parse_around_media if len(data) > sizes.LARGE_EVENT_BYTES and self._same_dialect else loads_clean
        try:
            return Frame(name, data, parse(data))
        except ValueError:
            pass
        try:
            document = loads(data)
        except ValueError:
            return Frame(name, data.decode(errors="replace").encode(), None)
        self._joiner = self._joiner or SurrogateJoiner()
        document = self._joiner.repair(document)
        return Frame(name, dumps(document), document)

    def _decode(self, frame: Frame) -> list[Event]:
        self.slow_frames += 1
        self.stats.frames += 1
        events = self._decoder.decode(frame)
        delta = events[0] if events else None
        if type(delta) is Delta and delta.path is not None:
            if self._same_dialect and delta.envelope is None:
                delta.envelope = shape.envelope(frame.json, delta.path, frame.name)
            if len(events) == 1 or (len(events) == 2 and isinstance(events[1], Usage)):
                # The delta is copied, since later text may be merged into the original before it is sent.
                self._last_delta = frame, [replace(delta), *events[1:]]
        return events

    def _shape_of(self, frame: Frame, events: list[Event]) -> Shape | None:
        """Returns the frame's shape, or None if it can have none. `events` are its delta, and perhaps its usage."""
        delta = events[0]
        assert isinstance(delta, Delta)
        has_usage = len(events) > 1
        relayed = self._same_dialect
        # If this frame was repaired or holds its text twice, later frames cannot be relayed as they come. Their text is
        # put into this frame's envelope (its bytes around the text) instead.
        fixed = delta.envelope if relayed and (frame.repaired or len(delta.envelope or ()) > 2) else None
        if fixed and has_usage:
            return None  # Reusing the envelope would send the client this frame's usage again and again.
        if self._errors.code and shape.may_be_hole(self._errors.code, delta):
            return None  # A template would let the member with the provider's error code vary, and so hide an error.
        # A relayed frame is copied whole, so its template must not match `id:` lines, which a client must not get.
        has_ids = self._parser.has_ids and not relayed
        template = shape.recent_template(frame, delta, self._decoder.ndjson, has_ids)
        if template is None and self._may_try():
            self._tries += 1
            template = shape.work_out_template(frame, delta, self._decoder.ndjson, has_ids)
        if template is None:
            return None
        sample = Delta("", delta.channel, delta.block, None, fixed)
        watched = self._decoder.watched(delta)
        return Shape(template, sample, relayed, has_usage, watched, bytearray() if watched else None)
