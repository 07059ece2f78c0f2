"""Makes one answer of several attempts: it notes what the client has been told, and joins a continuation to that."""

import io
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import astuple, replace

from rawproxy.llm.errors.failure import Failure, Refused
from rawproxy.llm.events import Channel, Delta, Event, Frame, Usage
from rawproxy.llm.jsonio import dig, dumps, loads
from rawproxy.llm.request import Json
from rawproxy.llm.sizes import MAX_BYTES_PER_CHAR
from rawproxy.llm.stream.codec import Decoder, Encoder
from rawproxy.llm.stream.reader import MALFORMED

MAX_CHARS = 1_000_000
STEP_CHARS = 16 * 1024  # Memory is reserved for this many characters at a time. The first step needs no reservation.
MAX_FRAME_KINDS = 32


@dataclass(slots=True)
class _Overlap:
    """Trims from the start of a continuation any text that the client already has."""

    echo: str  # Some servers begin by repeating the text that they were given.
    blank: str  # The client's text ends with this white space, which the model was not given.
    held: str = ""

    def trim(self, text: str) -> str:
        if self.echo:
            self.held += text
            if len(self.held) < len(self.echo) and self.echo.startswith(self.held):
                return ""
            text = self.held.removeprefix(self.echo)
            self.echo = self.held = ""
        while text and self.blank and text[0] == self.blank[0]:
            text = text[1:]
            self.blank = self.blank[1:]
        if text:
            self.blank = ""
        return text


class Splice(Encoder):
    """Wraps the client's encoder, and keeps the text. Until an attempt is cut off, it changes nothing."""

    __slots__ = (
        "_decoder",
        "_encoder",
        "_envelope",
        "_frames",
        "_overlap",
        "_reserve",
        "_room",
        "_text",
        "content_type",
        "spent",
    )

    def __init__(self, encoder: Encoder, decoder: Decoder, reserve: Callable[[int], None]) -> None:
        """`decoder` is of the client's own dialect, and tells what its relayed frames say.

        `reserve` is asked for the bytes that are kept. If it raises Refused, the answer goes on but cannot be resumed.
        """
        self.content_type = encoder.content_type
        self.spent = Usage(0, 0)  # This is the usage of the attempts that were cut off.
        self._encoder = encoder
        self._decoder = decoder
        self._reserve = reserve
        self._room = STEP_CHARS  # The characters that are reserved and not yet used.
        self._text: io.StringIO | None = io.StringIO()  # The text so far, or None once the answer cannot be resumed.
        self._frames: dict[bytes, Json] = {}  # These are the last relayed frames of each kind.
        self._envelope: tuple[bytes, ...] | None = None  # The bytes around the text of the latest relayed delta.
        self._overlap: _Overlap | None = None

    @property
    def prefix(self) -> str:
        """The text that the next attempt continues. Trailing blanks are removed, since vendors refuse or trim them."""
        return self._text.getvalue().rstrip() if self._text else ""

    def cut(self) -> bool:
        """Returns whether another attempt can go on. Call it after the broken attempt's last event is encoded."""
        if self._text is None:
            return False
        last = [_frame_in(self._envelope, "").json] if self._envelope else []
        return self._encoder.take_over(self._text.getvalue(), [*self._frames.values(), *last])

    def join(self, echoes: bool) -> None:
        """Prepares for a continuation of `prefix`. With `echoes`, the target is known to repeat the prefix first."""
        assert self._text is not None
        prefix = self.prefix
        self._overlap = _Overlap(prefix if echoes else "", self._text.getvalue()[len(prefix) :])

    def give_up(self) -> None:
        """Frees the kept text and frames. The answer goes on, but can no longer be resumed."""
        self._text = None
        self._frames.clear()

    def add_spent(self, usage: Usage) -> None:
        self.spent = _sum(self.spent, usage)
        self._encoder.event(self.spent)  # The encoder is told now, since a continuation may never report usage.

    def begin(self, target: str, same_dialect: bool) -> bytes:
        return self._encoder.begin(target, same_dialect) if self._overlap is None else b""

    def delta(self, delta: Delta) -> bytes:
        if self._overlap is not None and delta.channel is Channel.TEXT:
            delta = replace(delta, text=self._overlap.trim(delta.text))
            if not delta.text:
                return b""
        if delta.envelope is not None and self._envelope is None:
            self._note_frame(_frame_in(delta.envelope, delta.text))  # Only the first relayed delta is decoded.
        else:
            self._note(delta)
        self._envelope = delta.envelope or self._envelope
        return self._encoder.delta(delta)

    def event(self, event: Event) -> bytes:
        if isinstance(event, Usage):
            return self._encoder.event(_sum(self.spent, event))
        held = self._end_overlap()
        if isinstance(event, Frame):
            self._note_frame(event)
        else:
            self._note(event)
        return held + self._encoder.event(event)

    def end(self) -> bytes:
        return self._end_overlap() + self._encoder.end()

    def fail(self, failure: Failure) -> bytes:
        return self._encoder.fail(failure)

    def heartbeat(self) -> bytes:
        return self._encoder.heartbeat()

    def _end_overlap(self) -> bytes:
        """Sends text that was held because it looked like the start of an echo, but was the model's own."""
        if self._overlap is None or not self._overlap.held:
            return b""
        held = self._overlap.held
        self._overlap = _Overlap("", self._overlap.blank)
        return self.delta(Delta(held))

    def _note(self, event: Event) -> None:
        if self._text is None or isinstance(event, Usage):
            return
        if isinstance(event, Delta) and event.channel is Channel.TEXT:
            self._room -= self._text.write(event.text)
            if self._room >= 0 or (self._text.tell() <= MAX_CHARS and self._make_room()):
                return
        self._text = None

    def _make_room(self) -> bool:
        try:
            self._reserve((STEP_CHARS - self._room) * MAX_BYTES_PER_CHAR)
        except Refused:
            return False
        self._room = STEP_CHARS
        return True

    def _note_frame(self, frame: Frame) -> None:
        if self._text is None or not isinstance(frame.json, dict):
            return
        kind = dumps([dig(frame.json, (name,)) for name in ("type", "index", "output_index", "content_index")])
        if kind not in self._frames:  # A new kind of frame counts as memory, since it may repeat the request's tools.
            self._room -= len(frame.data)
        self._frames[kind] = frame.json
        try:
            for event in self._decoder.decode(replace(frame)):
                self._note(event)
        except (*MALFORMED, Refused):  # A decoder may raise on what it cannot read, but the frame is still relayed.
            self._text = None
        if len(self._frames) > MAX_FRAME_KINDS:
            self._text = None


def _frame_in(envelope: tuple[bytes, ...], text: str) -> Frame:
    head, _, data = dumps(text).join(envelope).partition(b"data:")
    data = data.replace(b"\ndata:", b"\n").strip()
    return Frame(head.removeprefix(b"event:").strip().decode(), data, loads(data))


def _sum(earlier: Usage, later: Usage) -> Usage:
    """Adds up two usages. The names of the model and the tier are those of the later one."""
    return Usage(*[a + b if isinstance(b, int) else b for a, b in zip(astuple(earlier), astuple(later), strict=True)])
