"""Undoes a request's adaptations in the events of its answer, and does the work that the vendor would not."""

from collections.abc import Hashable

from rawproxy.llm.adapt.schemas import WRAPPER
from rawproxy.llm.adapt.undo import Undo
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Channel, Delta, End, Event, Finish, Frame, Search, Signature, ToolCall, Usage
from rawproxy.llm.jsonio import split_object
from rawproxy.llm.request import Json
from rawproxy.llm.stream.codec import Decoder
from rawproxy.llm.text_calls.decoders import TextCalls

# The most that a step may hold back: wrapped tool arguments, or an answer whose forced web search has not come yet.
MAX_HELD_CHARS = 4 << 20
MAX_BLANKS = 64  # A <think> tag may follow this many blanks, and still count as opening the answer.

_OPEN, _CLOSE = "<think>", "</think>"
_ENDINGS = (Finish, End, Failure)


class RestoringDecoder(Decoder):
    """Passes another decoder's events through the steps that a request's adaptations call for."""

    __slots__ = ("_decoder", "_steps", "binary", "ndjson")

    def __init__(self, decoder: Decoder, undo: Undo, adapted: list[str]) -> None:
        """Chooses the steps that `undo` calls for.

        Some adaptations happen only while the answer is read. The steps add the names of those to `adapted`.
        """
        super().__init__()
        self.ndjson = decoder.ndjson
        self.binary = decoder.binary
        self._decoder = decoder
        self._steps: list[Calls | ThinkTags | Stops | TextCalls | AwaitedSearch] = []
        if undo.think_tags:
            self._steps.append(ThinkTags(adapted))
        if undo.stops:
            self._steps.append(Stops(undo.stops))
        if undo.text_calls:
            self._steps.append(TextCalls(undo.text_calls, adapted))
        if undo.names or undo.wrapped:
            self._steps.append(Calls(undo.names, undo.wrapped))
        if undo.needs_search:
            self._steps.append(AwaitedSearch())

    def frames_of(self, document: Json, is_bare: bool) -> list[Json] | None:
        return self._decoder.frames_of(document, is_bare)

    def watched(self, delta: Delta) -> tuple[bytes, ...]:
        watched = self._decoder.watched(delta)
        for step in self._steps:
            if isinstance(step, ThinkTags | TextCalls):
                watched += step.watched(delta)
        return watched

    def catch_up(self, delta: Delta) -> None:
        self._decoder.catch_up(delta)
        for step in self._steps:
            if isinstance(step, TextCalls):
                step.catch_up(delta)

    def usage_in(self, frame: Frame) -> Usage | None:
        return self._decoder.usage_in(frame)

    def decode(self, frame: Frame) -> list[Event]:
        # A step that must see all the text returns its deltas with no `path`, which keeps them off the fast path.
        events = self._decoder.decode(frame)
        for step in self._steps:
            events = [out for event in events for out in step.take(event)]
        self.finished = self._decoder.finished
        self.held_chars = self._decoder.held_chars + sum(step.held_chars for step in self._steps)
        return events


class Calls:
    """Restores the client's names for tools, and unwraps the arguments of tools whose schema we wrapped.

    Wrapped arguments arrive as {"input": ...}. They are held back until the answer ends, and then sent without it.
    """

    __slots__ = ("_held", "_names", "_wrapped", "held_chars")

    def __init__(self, names: dict[str, str], wrapped: set[str]) -> None:
        self._names = names
        self._wrapped = wrapped
        self._held: dict[object, list[str]] = {}
        self.held_chars = 0

    def take(self, event: Event) -> list[Event]:
        if isinstance(event, ToolCall):
            event.name = self._names.get(event.name, event.name)
            if event.name in self._wrapped:
                self._held[event.block] = []
        elif isinstance(event, Delta) and event.channel is Channel.ARGUMENTS and event.block in self._held:
            self.held_chars += len(event.text)
            if self.held_chars > MAX_HELD_CHARS:
                raise Refused(Code.UPSTREAM_ERROR, f"sent over {MAX_HELD_CHARS} characters of a tool's arguments")
            self._held[event.block].append(event.text)
            return []
        elif isinstance(event, _ENDINGS):
            held, self._held = self._held, {}
            whole = [Delta(_unwrapped("".join(text)), Channel.ARGUMENTS, block) for block, text in held.items() if text]
            return [*whole, event]
        return [event]


def _unwrapped(arguments: str) -> str:
    """Returns the arguments inside our wrapper. Those that were cut short or not wrapped stay as they are."""
    try:
        members = split_object(arguments.encode())
    except ValueError:
        return arguments
    inner = bytes(members[WRAPPER]).decode() if members.keys() == {WRAPPER} else ""
    return inner if inner.startswith("{") else arguments


class ThinkTags:
    """Turns a <think> element into reasoning, if it opens the answer. Anywhere else it is the answer's own text."""

    __slots__ = ("_adapted", "_block", "_has_own_reasoning", "_held", "_phase")
    held_chars = 0  # This step holds back only the start of a tag, which is too little to count.

    def __init__(self, adapted: list[str]) -> None:
        self._adapted = adapted
        self._block: Hashable = 0  # The block that the vendor's text came in. The answer's own text stays in it.
        self._held = ""
        self._phase = "before"  # The later phases are "inside" the element, just "after" it, and plain "text".
        # True once reasoning has come in a field of its own. MiniMax repeats that reasoning in the <think> element, and
        # the repeat is dropped.
        self._has_own_reasoning = False

    def watched(self, delta: Delta) -> tuple[bytes, ...]:
        return (b"<",) if self._phase == "inside" else ()

    def take(self, event: Event) -> list[Event]:
        if self._phase == "text":
            return [event]
        if isinstance(event, Delta) and event.channel is Channel.REASONING:
            self._has_own_reasoning = True
        elif isinstance(event, Delta) and event.channel is Channel.TEXT and self._is_plain_thought(event.text):
            return self._without_repeats([Delta(event.text, Channel.REASONING, path=event.path)])
        elif isinstance(event, Delta) and event.channel is Channel.TEXT:
            text, self._held = self._held + event.text, ""
            self._block = event.block
            return self._without_repeats(self._split(text))
        if isinstance(event, (ToolCall, *_ENDINGS)) and self._held:
            text, self._held = self._held, ""
            channel = Channel.REASONING if self._phase == "inside" else Channel.TEXT
            return [
                *self._without_repeats([Delta(text, channel, self._block if channel is Channel.TEXT else 0)]),
                event,
            ]
        return [event]

    def _is_plain_thought(self, text: str) -> bool:
        return self._phase == "inside" and not self._held and "<" not in text

    def _without_repeats(self, deltas: list[Delta]) -> list[Event]:
        return [
            each for each in deltas if each.text and not (self._has_own_reasoning and each.channel is not Channel.TEXT)
        ]

    def _split(self, text: str) -> list[Delta]:
        if self._phase == "before":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._phase = "inside"
                self._adapted.append("think_tags")
                return self._split(start[len(_OPEN) :])
            if _OPEN.startswith(start) and len(text) <= MAX_BLANKS:
                self._held = text
                return []
        elif self._phase == "inside":
            thought, closed, rest = text.partition(_CLOSE)
            if closed:
                self._phase = "after"
                return [Delta(thought, Channel.REASONING), *self._split(rest)]
            thought, self._held = _cut_before_start_of(text, [_CLOSE])
            return [Delta(thought, Channel.REASONING)]
        elif not (text := text.lstrip()):
            return []
        self._phase = "text"
        return [Delta(text, block=self._block)]


class Stops:
    """Ends the answer at a stop sequence. Text that may be the start of one waits for what follows."""

    __slots__ = ("_held", "_stopped", "_stops")
    held_chars = 0  # This step holds back only the start of a stop sequence, which is too little to count.

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = Delta("")
        self._stopped = False

    def take(self, event: Event) -> list[Event]:
        if self._stopped:
            return []
        if isinstance(event, Delta) and event.channel is Channel.TEXT:
            return self._scan(self._held.text + event.text, event.block)
        if isinstance(event, (Delta, ToolCall, Signature, *_ENDINGS)) and self._held.text:
            held, self._held = self._held, Delta("")
            return [held, event]
        return [event]

    def _scan(self, text: str, block: object) -> list[Event]:
        # The stop sequence that ends first wins, as it would if the text came a character at a time.
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, stop = min(found)
            self._stopped = True
            return [*([Delta(text[:at], block=block)] if at else []), Finish("stop", stop), End()]
        free, held = _cut_before_start_of(text, self._stops)
        self._held = Delta(held, block=block)
        return [Delta(free, block=block)] if free else []


class AwaitedSearch:
    """Holds an answer back until it shows the web search that the client forced.

    An answer without one fails, since the client would take what the model remembers for search results.
    """

    __slots__ = ("_held", "held_chars")

    def __init__(self) -> None:
        self._held: list[Event] | None = []  # The events held back so far, or None once the search has come.
        self.held_chars = 0

    def take(self, event: Event) -> list[Event]:
        if self._held is None or isinstance(event, Usage | Failure):
            return [event]
        if isinstance(event, Search):
            held, self._held = self._held, None
            self.held_chars = 0
            return [*held, event]
        self.held_chars += len(repr(event))
        if isinstance(event, Finish | End) or self.held_chars > MAX_HELD_CHARS:
            return [Failure(Code.BAD_REQUEST, "answered without the web search that was asked for", moves_on=True)]
        if isinstance(event, Delta):
            event.path = None
        self._held.append(event)
        return []


def _cut_before_start_of(text: str, words: list[str]) -> tuple[str, str]:
    """Splits `text` in two. The second part is its longest ending that could be the start of one of the words."""
    cut = len(text)
    for word in words:
        at = text.find(word[0], max(0, len(text) - len(word) + 1), cut)
        while at >= 0 and not word.startswith(text[at:]):
            at = text.find(word[0], at + 1, cut)
        cut = at if at >= 0 else cut
    return text[:cut], text[cut:]
