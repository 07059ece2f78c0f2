"""Turns a response, given as its head and timed pieces of its body, into a timeline."""

import contextlib
from collections.abc import Collection
from typing import Any

from rawproxy.credentials.redactor import Redactor
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.jsonio import loads
from rawproxy.llm.profile import Profile
from rawproxy.tools.probe import formats
from rawproxy.tools.probe.formats import PLAIN, passes
from rawproxy.tools.probe.timeline import Ending, Read, Timeline
from rawproxy.wire import sse
from rawproxy.wire.gzip import Inflater
from rawproxy.wire.utf8 import BoundaryBuffer

MAX_BODY_BYTES = 32 * 1024 * 1024  # The most of a body that is read, counted after inflating.
MAX_EVENT_BYTES = 4 * 1024 * 1024
MAX_READS = 100_000
MAX_ERROR_BYTES = 64 * 1024

NDJSON_TYPES = ("application/x-ndjson", "application/ndjson", "application/jsonl")
_HEARTBEATS = ("ping", "keepalive", "keep-alive", "heartbeat")
_HEARTBEAT_TESTS = tuple(f"type={name}" for name in _HEARTBEATS)


class Transcript:
    def __init__(self, profile: Profile | None = None, secrets: Collection[str] = ()) -> None:
        self.timeline = Timeline()
        self.answer_over = False  # The answer has ended or failed, although the response may still be open.
        self._errors = profile.errors if profile else ErrorTable()
        self._format = formats.custom(profile.stream) if profile and profile.stream else PLAIN
        self._hide = Redactor(secrets).hide
        self._parser: sse.LineParser = sse.EventParser(MAX_EVENT_BYTES)
        self._inflater: Inflater | None = None
        self._characters = BoundaryBuffer()
        # The start of the body, which is kept in case the body is an error document and not a stream.
        self._opening = b""
        self._body_bytes = 0
        self._comments = 0
        # Some formats repeat all the text so far in each event. This holds the text so far, or None once the stream has
        # shown that it does not repeat.
        self._said: str | None = ""
        self._flowing = False
        self._empty_since_text = 0

    @property
    def full(self) -> bool:
        """Whether a limit has been reached, so that further reads would be ignored."""
        return (
            self._body_bytes >= (MAX_BODY_BYTES if self._succeeded else MAX_ERROR_BYTES)
            or len(self.timeline.reads) >= MAX_READS
            or self.timeline.ending is Ending.UNREADABLE
        )

    @property
    def _succeeded(self) -> bool:
        return (self.timeline.status or 0) < 300

    def head(self, at: float, status: int, headers: dict[str, str]) -> None:
        timeline = self.timeline
        timeline.head_at = at
        timeline.status = status
        # Content-Type is the only header that the report may quote, so only it needs redacting.
        timeline.headers = headers | {"content-type": self._hide(headers.get("content-type", ""))}
        self.answer_over = not self._succeeded
        if timeline.media_type in NDJSON_TYPES:
            self._parser = sse.LineParser(MAX_EVENT_BYTES)
        if timeline.coding in ("gzip", "x-gzip", "deflate"):
            self._inflater = Inflater(MAX_EVENT_BYTES)
        elif timeline.coding:
            self._give_up("its Content-Encoding is neither gzip nor deflate")

    def feed(self, at: float, payload: bytes, ack_delayed: bool | None = None) -> None:
        if self.full:
            return
        read = Read(at, len(payload), ack_delayed=ack_delayed)
        self.timeline.reads.append(read)
        try:
            data = self._inflater.feed(payload) if self._inflater else payload
        except ValueError:
            self._give_up("its compression is corrupt")
            return
        if self._inflater and self._inflater.pending:
            self._give_up("one read inflates to megabytes")
            return
        self._body_bytes += len(data)
        self._opening += data[: MAX_ERROR_BYTES - len(self._opening)]
        if self._succeeded:
            self._read_stream(read, data)

    def close(self, at: float, *, whole: bool, failure: Failure | None = None) -> Timeline:
        """Finishes the timeline and returns it.

        Pass `whole` if the response ended, `failure` if the connection broke, and neither if the probe gave up.
        """
        timeline = self.timeline
        timeline.ended_at = at
        if not self._succeeded:
            self._fail(self._classify(timeline.status or 0, self._opening))
        elif whole and timeline.ending is not Ending.UNREADABLE:
            self._read_end()
        if failure and timeline.ending is Ending.LIMIT:
            self._fail(failure, Ending.BROKEN)
        return timeline

    def _read_stream(self, read: Read, data: bytes) -> None:
        parser = self._parser
        for name, event in parser.feed(data):
            self._read_event(read, name, event)
        if isinstance(parser, sse.EventParser):
            # DashScope puts a comment in each event, so only one that comes without text is a heartbeat.
            read.heartbeats += 0 if read.events else parser.comments - self._comments
            self._comments = parser.comments
        self._characters.feed(data)
        read.ends_in_character = bool(self._characters.held)
        read.ends_in_event = not parser.between_events
        if parser.overflowed:
            self._give_up(f"an event is over {MAX_EVENT_BYTES} bytes")

    def _read_end(self) -> None:
        timeline = self.timeline
        unfinished = False
        for name, event in self._parser.feed(b"\n\n"):
            if name == sse.STRAY or timeline.media_type in NDJSON_TYPES:
                self._read_event(timeline.reads[-1], name, event)
            else:
                unfinished = True  # The last event lacked its blank line, so a client would drop it.
        if timeline.format is None and (failure := self._errors.find(_parse(self._opening))):
            self._fail(failure)
        if timeline.ending is Ending.LIMIT:
            missing = self._format.has_terminator or unfinished
            timeline.ending = Ending.MISSING if missing and timeline.format else Ending.CLOSED

    def _read_event(self, read: Read, name: str, data: bytes) -> None:
        document = _parse(data)
        if name == "error" or self._errors.find(document):
            self._fail(self._classify(200, data))
        elif name in _HEARTBEATS or passes(document, _HEARTBEAT_TESTS):
            read.heartbeats += 1
        elif name != sse.STRAY:
            if self._format is PLAIN:
                self._format = formats.recognise(document) or PLAIN
            self.timeline.format = self._format.name
            self._read_content(read, name, data, document)

    def _read_content(self, read: Read, name: str, data: bytes, document: Any) -> None:
        form = self._format
        terminator = name == form.end_event or data.strip() == form.end_data.encode()
        if passes(document, form.fails):
            self._fail(self._errors.find(document.get("response")) or Failure(Code.UPSTREAM_ERROR, "the answer failed"))
        elif terminator or passes(document, form.ends):
            self.answer_over = True
            if self.timeline.ending is Ending.LIMIT:
                self.timeline.ending = Ending.PROPER
        if terminator or (form.only_if and not passes(document, form.only_if)):
            return
        text = formats.text_in(document, form.text)
        if form is PLAIN and text is None:
            text = data.decode(errors="replace")
        if text := self._new_part(text or ""):
            self._count_text(read, text, data)
        elif self._flowing and not passes(document, form.other):
            self._empty_since_text += 1

    def _new_part(self, text: str) -> str:
        if not (text and self._format.may_repeat) or self._said is None:
            return text
        said = self._said
        self._said = text if text.startswith(said) else None
        return text.removeprefix(said)

    def _count_text(self, read: Read, text: str, data: bytes) -> None:
        read.events += 1
        read.chars += len(text)
        read.text_bytes += len(text.encode(errors="surrogatepass"))
        self.timeline.torn_events += _is_torn(text, data)
        # Opening and closing events have no text either, so an empty event counts only between two texts.
        self.timeline.empty_events += self._empty_since_text
        self._flowing = True
        self._empty_since_text = 0

    def _classify(self, status: int, data: bytes) -> Failure:
        # Secrets are hidden first, because shortening the message could leave half of one.
        data = self._hide(data.decode(errors="replace")).encode()
        document = _parse(data.removeprefix(b"data:"))  # An error's body may be framed as an event.
        if passes(document, ("type=error",)) and document.get("code") in list(Code) and "content" in document:
            return Failure(Code(document["code"]), str(document["content"]))  # It is rawproxy's own error event.
        return (status == 200 and self._errors.find(document)) or self._errors.classify(status, document, data)

    def _fail(self, failure: Failure, ending: Ending = Ending.ERROR) -> None:
        self.answer_over = True
        if self.timeline.failure is None:
            self.timeline.ending = ending
            self.timeline.failure = Failure(failure.code, self._hide(failure.message))

    def _give_up(self, message: str) -> None:
        self._fail(Failure(Code.UPSTREAM_ERROR, message), Ending.UNREADABLE)


def _parse(data: bytes) -> Any:
    with contextlib.suppress(ValueError):
        return loads(data)


def _is_torn(text: str, data: bytes) -> bool:
    """Returns whether the event holds half a surrogate pair, or bytes that are not UTF-8."""
    try:
        data.decode()
        text.encode()
    except UnicodeError:
        return True
    return False
