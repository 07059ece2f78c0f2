"""How an attempt reads a response: as a stream of events, as one document, or as an error."""

import contextlib
import io
import math
import sys
from types import MethodType

from rawproxy.config.schema import Flush, Limits, Timeouts
from rawproxy.credentials.redactor import Redactor, sign_of_key, without_key
from rawproxy.gateway.deadlines import Deadline
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Delta, End, Event, Frame, Usage, is_output
from rawproxy.llm.jsonio import loads
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.sizes import CHARS_PER_TOKEN, MAX_BYTES_PER_CHAR
from rawproxy.llm.stream.reader import Reader
from rawproxy.llm.stream.shape import Shape

# We wait this long after a finish reason. Usage or an error may still follow, but some vendors never send an end.
AFTER_FINISH_S = 1.0
# A larger preamble is sent on as if it were output. The limit is high because a Responses preamble repeats the
# request's instructions and tools, twice.
MAX_PREAMBLE_BYTES = 1024 * 1024
EVENT_OVERHEAD_BYTES = 1024  # A parsed frame takes about this much besides its text.
DELTA_OVERHEAD_BYTES = 64  # Each piece of text that an encoder has gathered takes about this much more.
# An answer of at least this length that came within this time was buffered by the vendor, and not really streamed.
LUMP_CHARS = 40
LUMP_S = 0.01
MAX_ERROR_BYTES = 64 * 1024

_TEXT_FIELDS = frozenset(("content", "text", "reasoning", "reasoning_content", "arguments"))
_WORD_BYTES = bytes(range(0x21, 0x7F)).translate(None, b'<>{}"')


class EventReading:
    """Reads a stream. It holds all events back until the first output, so that another target can still take over."""

    __slots__ = (
        "_held_at",
        "_partial_bytes",
        "_preamble",
        "_preamble_bytes",
        "_streamed",
        "ending",
        "key_sign",
        "max_event",
        "max_merged",
        "pumpable",
        "reader",
        "stats",
        "usage",
    )

    def __init__(self, outbound: Outbound, errors: ErrorTable, limits: Limits, key: str, streamed: bool) -> None:
        """`streamed` says whether the client asked for a stream. If not, the events are gathered into a document."""
        assert outbound.decoder is not None
        # MethodType binds the key as `partial` would, in a quarter of the memory.
        redact = MethodType(without_key, key)
        self.reader = Reader(outbound.decoder, errors, outbound.same_dialect, limits.event, redact)
        self.key_sign = sign_of_key(key)
        self.ending: End | Failure | None = None
        self.usage: Usage | None = None
        self.max_merged = sys.maxsize  # The reader may join this many frames into one delta.
        self.max_event = limits.event
        self.pumpable = True  # Whether the pump may read the body. It may not if the body is compressed.
        self.stats = self.reader.stats
        self._held_at = -math.inf  # When the decoder last took output that it is holding back.
        self._streamed = streamed
        self._preamble: tuple[Event, ...] = ()  # Unlike an empty list, an empty tuple costs a running stream nothing.
        self._preamble_bytes = 0
        self._partial_bytes = 0  # The number of bytes that have come since the last whole frame.

    @property
    def frames(self) -> int:
        return self.stats.frames

    @property
    def chars(self) -> int:
        return self.stats.chars

    @property
    def byte_at(self) -> float | None:
        return None if self.stats.byte_at == -math.inf else self.stats.byte_at

    @property
    def output_at(self) -> float | None:
        return None if self.stats.output_at == -math.inf else self.stats.output_at

    @property
    def finished(self) -> bool:
        return self.reader.finished

    @property
    def held_bytes(self) -> int:
        gathered = 0 if self._streamed else MAX_BYTES_PER_CHAR * self.chars + DELTA_OVERHEAD_BYTES * self.frames
        return self._partial_bytes + self._preamble_bytes + MAX_BYTES_PER_CHAR * self.reader.held_chars + gathered

    def estimate_output(self) -> int:
        """Estimates the output's tokens, for when the vendor does not report them."""
        return 0 if self.output_at is None else max(self.chars // CHARS_PER_TOKEN, self.frames)

    def silence(self, now: float) -> float:
        """Returns the seconds since the last output. Our wait for what may follow a finish reason does not count."""
        if self.output_at is None:
            return 0
        return max(((self.finished and self.byte_at) or now) - self.output_at, 0)

    def came_in_a_lump(self, first_output_at: float) -> bool:
        spread_s = (self.output_at or first_output_at) - first_output_at
        return isinstance(self.ending, End) and self.chars >= LUMP_CHARS and spread_s <= LUMP_S

    def shape(self) -> Shape | None:
        """Returns the shape of the next frames for the pump to match, or None if it cannot take them now."""
        shape = self.reader.shape() if self.pumpable else None
        if shape is not None:
            self._partial_bytes = 0
        return shape

    def stop(self) -> None:
        """Takes the usage from the last frame on the fast path, which the decoder has not seen."""
        self.usage = self.reader.late_usage() or self.usage

    def feed(self, data: bytes, now: float) -> list[Event]:
        """Returns the events to pass on. An End or a Failure is not among them, but is put in `ending`."""
        self.stats.byte_at = now
        frames = self.stats.frames
        held_chars = self.reader.held_chars
        events = self.reader.feed(data, self.max_merged)
        self._partial_bytes = self._partial_bytes + len(data) if self.stats.frames == frames else 0
        if self.reader.held_chars > held_chars:
            self._held_at = now
        return self._take(events, now)

    def close(self, broken: Failure | None, now: float) -> list[Event]:
        """Returns the last events, and sets `ending`. `broken` says why, if the connection was cut."""
        events = self.reader.close()
        if broken is not None and isinstance(events[-1], Failure) and events[-1].code is Code.TRUNCATED:
            # The connection's own failure replaces the reader's, since it says how the connection broke.
            events[-1] = broken
        return self._take(events, now)

    def take_preamble(self) -> list[Event]:
        events = list(self._preamble)
        self._preamble = ()
        self._preamble_bytes = 0
        return events

    def _take(self, events: list[Event], now: float) -> list[Event]:
        stats = self.stats
        if events and isinstance(last := events[-1], (End, Failure)):
            self.ending = last
            events.pop()
        for event in events:
            if type(event) is Delta:
                stats.chars += len(event.text)
            elif type(event) is Usage:
                self.usage = event
            elif type(event) is Frame and not event.preamble and len(event.data) > stats.chars:
                # We take the largest such frame and not the sum, since a closing frame may repeat all the text.
                stats.chars = max(stats.chars, _text_chars(event))
        has_output = any(map(is_output, events))
        if stats.output_at == -math.inf:
            self._preamble += tuple(events)
            if not has_output:
                self._preamble_bytes += sum(map(_size, events))
                if self._preamble_bytes <= MAX_PREAMBLE_BYTES:
                    return []
            stats.output_at = now
            return self.take_preamble()
        if has_output:
            stats.longest_gap = max(stats.longest_gap, now - stats.output_at)
            stats.output_at = now
        return events

    def deadline(self, timeouts: Timeouts, sent_at: float) -> Deadline:
        """Returns when the next timeout runs out, and the name of its setting."""
        byte_at = self.byte_at
        if not self._streamed:
            soonest = sent_at + timeouts.response, "response"
        elif byte_at is None:
            soonest = min((sent_at + timeouts.first_byte, "first_byte"), self._output_deadline(timeouts, sent_at))
        else:
            soonest = min((byte_at + timeouts.idle, "idle"), self._output_deadline(timeouts, sent_at))
        return min(soonest, (byte_at + AFTER_FINISH_S, "idle")) if byte_at and self.finished else soonest

    def _output_deadline(self, timeouts: Timeouts, sent_at: float) -> Deadline:
        """Returns the deadline for the next output.

        Text that the decoder is holding back restarts the wait too, since it shows that the model is at work.
        """
        output_at = self.output_at
        if output_at is None:
            return max(sent_at, self._held_at) + timeouts.first_token, "first_token"
        return max(output_at, self._held_at) + timeouts.stall, "stall"

    def excuse(self, seconds: float, now: float) -> None:
        """Moves the deadlines on by a time in which we were not reading."""
        self.stats.byte_at = now
        self.stats.output_at += seconds
        self._held_at += seconds


def _text_chars(frame: Frame) -> int:
    """Counts the characters of text in a frame that is relayed whole, such as one that also has a finish reason."""
    chars = 0
    holders = [frame.json]
    while holders:
        holder = holders.pop()
        if isinstance(holder, list):
            holders += holder
        elif isinstance(holder, dict):
            for name, value in holder.items():
                if not isinstance(value, str):
                    holders.append(value)
                elif name in _TEXT_FIELDS:
                    chars += len(value)
    return chars


def _size(event: Event) -> int:
    return EVENT_OVERHEAD_BYTES + (len(event.data) if isinstance(event, Frame) else 0)


class DocumentReading:
    """Gathers an answer that is relayed as one document. It has the methods of EventReading, but gives no events."""

    __slots__ = ("_max_bytes", "document", "ending", "usage")
    frames = 0
    finished = False

    def __init__(self, limits: Limits) -> None:
        self.document = io.BytesIO()  # Unlike a bytearray, BytesIO hands over its bytes without a copy.
        self.ending: End | Failure | None = None
        self.usage: Usage | None = None
        self._max_bytes = limits.body

    @property
    def held_bytes(self) -> int:
        return self.document.tell()

    def estimate_output(self) -> int:
        return self.held_bytes // CHARS_PER_TOKEN

    def feed(self, data: bytes, now: float) -> list[Event]:
        self.document.write(data)
        if self.held_bytes > self._max_bytes:
            self.ending = Failure(Code.UPSTREAM_ERROR, f"sent an answer of over {self._max_bytes} bytes (limits.body)")
        return []

    def close(self, broken: Failure | None, now: float) -> list[Event]:
        self.ending = broken or End()
        return []

    def stop(self) -> None:
        pass

    def take_preamble(self) -> list[Event]:
        return []

    def deadline(self, timeouts: Timeouts, sent_at: float) -> Deadline:
        return sent_at + timeouts.response, "response"

    def excuse(self, seconds: float, now: float) -> None:
        pass


def reading_for(
    outbound: Outbound, errors: ErrorTable, limits: Limits, key: str, streamed: bool, flush: Flush
) -> EventReading | DocumentReading:
    """Returns what reads the response's body, if that turns out not to be an error."""
    if outbound.decoder is None:
        return DocumentReading(limits)
    reading = EventReading(outbound, errors, limits, key, streamed)
    if flush.mode == "off":
        reading.max_merged = 1
    return reading


class ErrorBody:
    __slots__ = ("_body", "_status")

    def __init__(self, status: int) -> None:
        self._status = status
        self._body = b""

    def feed(self, data: bytes) -> bool:
        """Returns whether more of the body is wanted."""
        self._body += data[:MAX_ERROR_BYTES]
        return len(self._body) < MAX_ERROR_BYTES

    def failure(self, errors: ErrorTable, redactor: Redactor, *, whole: bool) -> Failure:
        # Secrets are hidden before `classify` shortens the message, since shortening could leave half of one.
        body = redactor.hide(self._body.decode(errors="replace")).encode()
        document = None
        with contextlib.suppress(ValueError):
            document = loads(body)
        if not whole:
            # A truncated body may end inside a key, so its last word is dropped.
            body = body.rstrip(_WORD_BYTES)
        return errors.classify(self._status, document, body)
