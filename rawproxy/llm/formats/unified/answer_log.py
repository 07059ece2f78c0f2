"""Keeps a ticket's answer as it is written, so that a browser that reconnects can be sent what it has missed.

The log is one run of bytes, and an event's id is the log's length just after that event. So a token costs only its own
bytes, and what follows any id is found without an index. The log is made of segments. Each starts with a line break,
which JSON text cannot hold, and a letter:

    t  text, as the inside of a JSON string
    r  reasoning, in the same form
    e  one whole event of another kind: a tool call, or the last event
"""

from collections.abc import Iterator

from msgspec import Raw

from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Channel
from rawproxy.llm.formats.common.encode import Asked, Block
from rawproxy.llm.formats.unified.encode import REASONING_EVENT, TEXT_EVENT
from rawproxy.llm.formats.unified.end_user import EndUserEncoder
from rawproxy.llm.jsonio import dumps, loads
from rawproxy.llm.request import Json
from rawproxy.llm.stream.codec import ClientTemplate
from rawproxy.pump import Counter
from rawproxy.wire.template import Hole

TEXT = b"t"
REASONING = b"r"
EVENT = b"e"

_KINDS = {Channel.TEXT: TEXT, Channel.REASONING: REASONING}
_EVENT_FORMS = {TEXT: TEXT_EVENT, REASONING: REASONING_EVENT}


class AnswerLog:
    __slots__ = ("_first_kind", "_last_kind", "data", "start")

    def __init__(self) -> None:
        self.data = bytearray()
        self.start = 0  # This many bytes have been forgotten from the front.
        self._first_kind = EVENT  # The kind of the segment in which `data` begins.
        self._last_kind = EVENT

    @property
    def end(self) -> int:
        """The id of the latest event."""
        return self.start + len(self.data)

    def add_text(self, kind: bytes, text: bytes) -> bytes:
        """Keeps `text`, which is a JSON string, and returns its event."""
        if kind != self._last_kind:
            self._last_kind = kind
            self.data += b"\n" + kind
        self.data += text[1:-1]
        return _with_id(self.end, _EVENT_FORMS[kind] % text)

    def text_template(self, kind: bytes) -> ClientTemplate | None:
        """Returns a template with which the pump does `add_text`'s work, or None if the text needs a new segment."""
        if kind != self._last_kind:
            return None
        event_id = Counter()
        event_id.value = self.end
        before, _, after = _EVENT_FORMS[kind].partition(b"%b")
        return ClientTemplate((b"id: ", Hole.OFFSET, b"\n" + before, Hole.TEXT, after), event_id, kept=self.data)

    def add_event(self, event: bytes) -> bytes:
        """Keeps a whole event, and returns it with its id."""
        self._last_kind = EVENT
        self.data += b"\n" + EVENT + event.rstrip(b"\n")
        return _with_id(self.end, event)

    def forget_until(self, event_id: int) -> None:
        self._first_kind = self._kind_at(event_id)
        del self.data[: event_id - self.start]
        self.start = event_id

    def events_after(self, event_id: int) -> bytes:
        """Returns all that follows an id, with each run of text as one event. Raises Refused."""
        events = []
        for kind, body, end in self._segments_after(event_id):
            event = body + b"\n\n" if kind == EVENT else _EVENT_FORMS[kind] % (b'"%b"' % body)
            events.append(_with_id(end, event))
        return b"".join(events)

    def check_id(self, event_id: int) -> None:
        """Raises Refused unless the log can be replayed from this id, which a client supplied."""
        if event_id < self.start:
            raise Refused(Code.OVERLOADED, "this answer was dropped to make room (limits.bodies)")
        if event_id > self.end or not self._is_between_characters(event_id):
            raise Refused(Code.BAD_REQUEST, "no event of this answer has that id")

    def transcript(self) -> bytes:
        """Returns an ended answer's last event, as JSON, with the whole text as its content. Raises Refused."""
        self.check_id(0)
        texts = {TEXT: bytearray(), REASONING: bytearray()}
        events: list[Json] = []
        for kind, body, _ in self._segments_after(0):
            if kind == EVENT:
                events.append(loads(body.removeprefix(b"data: ")))
            else:
                texts[kind] += body
        *calls, last_event = events
        document = last_event | {"content": Raw(b'"%b"' % bytes(texts[TEXT]))}
        if texts[REASONING]:
            document["reasoning"] = Raw(b'"%b"' % bytes(texts[REASONING]))
        if calls:
            document["tool_calls"] = [event["tool_call"] for event in calls]
        return dumps(document)

    def _segments_after(self, event_id: int) -> Iterator[tuple[bytes, bytes, int]]:
        """Yields the kind, the body and the id of each segment, the first of which may be only the rest of one."""
        rest, *segments = bytes(self.data[event_id - self.start :]).split(b"\n")
        end = event_id + len(rest)
        if rest:
            yield self._kind_at(event_id), rest, end
        for segment in segments:
            end += 1 + len(segment)
            yield segment[:1], segment[1:], end

    def _kind_at(self, event_id: int) -> bytes:
        line_break = self.data.rfind(b"\n", 0, event_id - self.start)
        return self._first_kind if line_break < 0 else bytes(self.data[line_break + 1 : line_break + 2])

    def _is_between_characters(self, event_id: int) -> bool:
        position = event_id - self.start
        rest = bytes(self.data[position:]).partition(b"\n")[0]
        if not rest:
            return True
        if self._kind_at(event_id) == EVENT or self.data.endswith(b"\n", 0, position):
            return False
        try:
            loads(b'"%b"' % rest.decode().encode())
        except ValueError:
            return False
        return True


def _with_id(event_id: int, event: bytes) -> bytes:
    return b"id: %d\n%b" % (event_id, event)


class LoggingEncoder(EndUserEncoder):
    """Adds each event to a log, which gives it its id."""

    __slots__ = ("_log",)

    def __init__(self, asked: Asked, request_id: str, now: int, log: AnswerLog) -> None:
        super().__init__(asked, request_id, now)
        self._log = log

    def heartbeat(self) -> bytes:
        """Returns nothing. Each reader sends its own heartbeats, since it may be in another process."""
        return b""

    def _piece(self, block: Block, text: bytes) -> bytes:
        kind = _KINDS.get(block.channel)
        return self._log.add_text(kind, text) if kind else b""

    def _piece_template(self, block: Block) -> ClientTemplate | None:
        kind = _KINDS.get(block.channel)
        return self._log.text_template(kind) if kind else ClientTemplate(())

    def _stop(self, block: Block) -> bytes:
        event = super()._stop(block)
        return event and self._log.add_event(event)

    def _closing(self) -> bytes:
        return self._log.add_event(super()._closing())

    def _error(self, failure: Failure) -> bytes:
        return self._log.add_event(super()._error(failure))
