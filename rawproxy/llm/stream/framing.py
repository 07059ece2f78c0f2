"""Finds the frames in a body that keeps only loosely to the event-stream format, or is plain JSON instead.

Servers and relays leave out blank lines and `data:` prefixes, double them, put two events on a line, or ignore
`stream` altogether. A frame is nearly always a JSON object, and its braces show where it ends.
"""

import io
import re

from rawproxy.wire import sse

# The name given to JSON that came with no `data:` before it. No real event can have this name.
BARE = "\r"
DONE = b"[DONE]"
LONG_LINE_BYTES = 64 * 1024

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"', re.DOTALL)
_TOKEN = re.compile(rb"%b|[{}]" % _STRING.pattern, re.DOTALL)
_OPENS_OBJECT = re.compile(rb"[\s\[,]*+\{")
_HEARTBEAT = rb"ping|pong|keep.?alive|heartbeat"
_NOTHING = re.compile(rb'\s*+(?:null|""|\[\]|:.*|\W?(?:%b)\W?)?\s*+' % _HEARTBEAT, re.IGNORECASE)
_HEARTBEAT_NAME = re.compile(_HEARTBEAT.decode(), re.IGNORECASE)
_BETWEEN_OBJECTS = re.compile(rb"(?:\[DONE\]|[\s\[\],]|data:|null)*+")
_FIELDS = (b"data:", b"event:")
# One event as nearly all vendors write it. A long one is left out, since splitting lines is quicker for each byte.
_PLAIN_EVENT = re.compile(rb"(?:event: ([!-~]++)\r?\n)?data: (\{[^\r\n]{0,1024}+|\[DONE\])\r?\n\r?\n")


class LooseEventParser(sse.EventParser):
    """An SSE parser that also accepts missing blank lines, missing `data:` prefixes and indented fields."""

    __slots__ = ("_depth", "_lacks_blank_lines", "_prefix_is_cut")

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._depth = 0  # This many braces are open in JSON whose lines have no `data:` before them.
        self._lacks_blank_lines = False
        self._prefix_is_cut = False  # Whether the unfinished line has lost its `data: `, and so is only the value.

    def feed(self, data: bytes) -> list[sse.RawEvent]:
        if self.between_events and len(data) <= self._max_bytes and (plain := _PLAIN_EVENT.fullmatch(data)):
            self._at_start = False
            return [(plain[1].decode() if plain[1] else "", plain[2])]
        events = super().feed(data)
        if self._partial is not None and not self._prefix_is_cut and self._partial.tell() > LONG_LINE_BYTES:
            self._cut_prefix(self._partial)
        return events

    def _cut_prefix(self, line: io.BytesIO) -> None:
        """Cuts `data: ` from a long line before the rest comes. To cut it from a whole image would copy the image."""
        if self._data is None and not self._lacks_blank_lines and bytes(line.getbuffer()[:7]) == b"data: {":
            self._partial = io.BytesIO()
            self._partial.write(line.getbuffer()[6:])
            self._held_bytes += 6
            self._prefix_is_cut = True

    def close(self) -> list[sse.RawEvent]:
        """Returns what is left at the end of the input, including a complete event that lacks its blank line."""
        events = super().close()
        if self._data is not None and _is_whole(self._data):
            events.append((self._name, bytes(self._data)))
        return events

    def _read_line(self, line: bytes, events: list[sse.RawEvent]) -> None:
        if self._prefix_is_cut:
            self._prefix_is_cut = False
            self._data = line
            return
        if self._data is None and not self._lacks_blank_lines and line.startswith(b"data: {"):
            self._data = line[6:]  # Nearly every line is of this kind, so it skips the checks below.
            return
        if line[:1].isspace() and (not self._depth or line.lstrip().startswith(_FIELDS)):
            line = line.lstrip()
        if line.startswith(_FIELDS):
            self._read_field(line, events)
        elif self._depth:
            self._add_bare_line(line, events)
        elif not line or line.startswith((b":", b"id:", b"retry:")):
            super()._read_line(line, events)
        elif self._data is not None and (depth := _open_braces(self._data)) > 0:
            self._depth = depth  # Only the first line of this event's JSON had the prefix.
            self._add_bare_line(line, events)
        else:
            if self._data is not None:
                self._end_event(line, events)
            if _OPENS_OBJECT.match(line):
                self._name = self._name or BARE
                self._add_bare_line(line, events)
            else:
                super()._read_line(line, events)

    def _read_field(self, line: bytes, events: list[sse.RawEvent]) -> None:
        if self._data is not None and (self._depth or self._starts_next_event(line, self._data)):
            self._lacks_blank_lines = True
            self._end_event(line, events)
        super()._read_line(line, events)
        if self._lacks_blank_lines and self._data is not None and _is_whole(self._data):
            self._dispatch(events)  # The event goes out now, since its next line comes only with the next token.

    def _starts_next_event(self, line: bytes, data: bytes | bytearray) -> bool:
        if line.startswith(b"event:"):
            return bool(self._name)
        # Inside JSON, an object can only follow `[`, `,` or `:`. After anything else, it must begin a new event.
        return line[5:16].lstrip().startswith((b"{", DONE)) and not data[-16:].rstrip().endswith((b"[", b",", b":"))

    def _end_event(self, next_line: bytes, events: list[sse.RawEvent]) -> None:
        self._dispatch(events)
        self._depth = 0
        self._held_bytes = len(next_line)

    def _add_bare_line(self, line: bytes, events: list[sse.RawEvent]) -> None:
        super()._read_line(b"data:" + line, events)
        self._depth += _open_braces(line)
        if self._depth <= 0:
            self._end_event(b"", events)


def _open_braces(data: bytes | bytearray) -> int:
    outside_strings = _STRING.sub(b"", data)
    return outside_strings.count(b"{") - outside_strings.count(b"}")


def _is_whole(data: bytes | bytearray) -> bool:
    return data.strip() == DONE or (data.rstrip().endswith(b"}") and _open_braces(data) == 0)


def carries_nothing(name: str, data: bytes) -> bool:
    """Whether an event whose data is no JSON object is only a filler, such as `data: null` or a heartbeat."""
    if not data.strip() or is_heartbeat(name):
        return True
    return name in ("", "message") and bool(_NOTHING.fullmatch(data))


def is_heartbeat(name: object) -> bool:
    """Whether this is the name or type of an event that only keeps the connection open."""
    return isinstance(name, str) and bool(_HEARTBEAT_NAME.fullmatch(name))


def split_frames(data: bytes) -> list[bytes]:
    """Returns the JSON objects in `data`, and a `[DONE]` that follows them. Returns [] if it holds anything else."""
    frames = []
    depth = start = end = 0
    for token in _TOKEN.finditer(data):
        if token[0] == b"{":
            if depth == 0:
                start = token.start()
                if not _BETWEEN_OBJECTS.fullmatch(data, end, start):
                    return []
            depth += 1
        elif token[0] == b"}":
            depth -= 1
            if depth == 0:
                end = token.end()
                frames.append(data[start:end])
    if not _BETWEEN_OBJECTS.fullmatch(data, end):
        return []
    return [*frames, DONE] if DONE in data[end:] else frames
