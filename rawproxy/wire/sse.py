"""Event streams (WHATWG HTML §9.2.6) and newline-delimited JSON, split into events however the bytes were cut."""

import io
from codecs import BOM_UTF8

# The name given to lines that are no part of the format. Vendors put bare JSON errors between events, or send
# one in place of the stream. No real event can have this name.
STRAY = "\n"

RawEvent = tuple[str, bytes]  # An event's name and its data.


def event(data: bytes, name: str = "") -> bytes:
    lead = b"event: %b\n" % name.encode() if name else b""
    return b"%bdata: %b\n\n" % (lead, data.replace(b"\n", b"\ndata: "))


class LineParser:
    """Parses newline-delimited JSON. Each line that is not blank is an event with no name.

    `feed` never raises, so that the events before an oversized one are not lost: check `overflowed`.
    """

    __slots__ = (
        "_after_cr",
        "_at_start",
        "_held_bytes",
        "_max_bytes",
        "_partial",
        "between_events",
        "has_ids",
        "overflowed",
    )

    def __init__(self, max_bytes: int) -> None:
        self.between_events = True  # Whether no partial event is held. Only then may the fast path take the next bytes.
        self.has_ids = False  # Whether the stream has had an `id:` line.
        self.overflowed = False
        self._max_bytes = max_bytes
        self._held_bytes = 0  # The size of the whole lines of an unfinished event.
        self._partial: io.BytesIO | None = None  # An unfinished line. BytesIO gives it back without a copy.
        self._after_cr = False
        self._at_start = True

    def feed(self, data: bytes) -> list[RawEvent]:
        events: list[RawEvent] = []
        for line in self._whole_lines(data):
            self._held_bytes += len(line)
            if self._held_bytes > self._max_bytes:
                break
            if self._at_start:
                self._at_start = False
                line = line.removeprefix(BOM_UTF8)
            self._read_line(line, events)
        self.overflowed = self._held_bytes + (self._partial.tell() if self._partial else 0) > self._max_bytes
        self.between_events = not (self._held_bytes or self._partial or self._after_cr)
        return events

    def close(self) -> list[RawEvent]:
        """Returns the events that the end of the input completes."""
        return self.feed(b"\n")

    def _whole_lines(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()  # On bytes, this splits at CRLF, LF and CR only.
        unfinished = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        if lines and self._partial:
            self._partial.write(lines[0])
            lines[0] = self._partial.getvalue()
            self._partial = None
        if unfinished:
            self._partial = self._partial or io.BytesIO()
            self._partial.write(unfinished)
        return lines

    def _read_line(self, line: bytes, events: list[RawEvent]) -> None:
        self._held_bytes = 0
        if line.strip():
            events.append(("", line))


class EventParser(LineParser):
    __slots__ = ("_data", "_name", "_stray", "comments")

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self.comments = 0
        self._name = ""
        self._data: bytes | bytearray | None = None
        self._stray: bytearray | None = None

    def close(self) -> list[RawEvent]:
        """Returns what is left at the end of the input.

        An event without its closing blank line is discarded, as the standard says. Lines that are not SSE are returned.
        """
        events = self.feed(b"\n") if self._partial else []
        if self._stray is not None:
            events.append((STRAY, bytes(self._stray)))
        return events

    def _read_line(self, line: bytes, events: list[RawEvent]) -> None:
        if not line:
            self._dispatch(events)
            return
        if line.startswith(b"data:") or line == b"data":
            # The value may be a large image, so one slice removes both the field name and the space.
            value = line[6 if line[5:6] == b" " else 5 :]
            self._data = value if self._data is None else _add_line(self._data, value)
            return
        field, _, value = line.partition(b":")
        if field == b"event":
            self._name = value.removeprefix(b" ").decode(errors="replace")
        elif not field:
            self.comments += 1
            # Comments do not count towards the size limit, since a stream may send any number without a blank line.
            self._held_bytes -= len(line)
        elif field == b"id":
            self.has_ids = True
        elif field != b"retry":
            self._stray = bytearray(line) if self._stray is None else _add_line(self._stray, line)

    def _dispatch(self, events: list[RawEvent]) -> None:
        if self._stray is not None:
            events.append((STRAY, bytes(self._stray)))
        if self._data is not None:
            events.append((self._name, bytes(self._data)))
        self._name = ""
        self._data = None
        self._stray = None
        self._held_bytes = 0


def _add_line(text: bytes | bytearray, line: bytes) -> bytearray:
    joined = text if isinstance(text, bytearray) else bytearray(text)
    joined += b"\n" + line
    return joined
