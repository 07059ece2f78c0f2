"""The way back: undoes a request's adaptations in the answer's events, and does the work that the vendor would not."""

from rawproxy.llm.adapt.schemas import WRAPPER
from rawproxy.llm.adapt.undo import Undo
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Channel, Delta, End, Event, Finish, Frame, Search, Signature, ToolCall, Usage
from rawproxy.llm.jsonio import split_object
from rawproxy.llm.stream.codec import Decoder

MAX_HELD_CHARS = 4 << 20  # of wrapped calls' arguments, or of an answer that has yet to show its search
MAX_BLANKS = 64  # before <think>

_OPEN, _CLOSE = "<think>", "</think>"
_ENDINGS = (Finish, End, Failure)


class RestoringDecoder(Decoder):
    """Passes another decoder's events through the steps that a request's adaptations call for."""

    __slots__ = ("_decoder", "_steps", "binary", "ndjson")

    def __init__(self, decoder: Decoder, undo: Undo, adapted: list[str]) -> None:
        """It adds to `adapted` what shows only in the answer."""
        super().__init__()
        self.ndjson, self.binary = decoder.ndjson, decoder.binary
        self._decoder = decoder
        self._steps: list[Calls | ThinkTags | Stops | AwaitedSearch] = []
        if undo.names or undo.wrapped:
            self._steps.append(Calls(undo.names, undo.wrapped))
        if undo.think_tags:
            self._steps.append(ThinkTags(adapted))
        if undo.stops:
            self._steps.append(Stops(undo.stops))
        if undo.needs_search:
            self._steps.append(AwaitedSearch())

    def decode(self, frame: Frame) -> list[Event]:
        # A step takes the `path` off a delta where it must see those that follow, which closes the fast path.
        events = self._decoder.decode(frame)
        for step in self._steps:
            events = [out for event in events for out in step.take(event)]
        self.finished = self._decoder.finished
        return events


class Calls:
    """Gives calls the client's names, and takes their arguments out of our wrapper once they are whole."""

    __slots__ = ("_chars", "_held", "_names", "_wrapped")

    def __init__(self, names: dict[str, str], wrapped: set[str]) -> None:
        self._names = names
        self._wrapped = wrapped
        self._held: dict[object, list[str]] = {}
        self._chars = 0

    def take(self, event: Event) -> list[Event]:
        if isinstance(event, ToolCall):
            event.name = self._names.get(event.name, event.name)
            if event.name in self._wrapped:
                self._held[event.block] = []
        elif isinstance(event, Delta) and event.channel is Channel.ARGUMENTS and event.block in self._held:
            self._chars += len(event.text)
            if self._chars > MAX_HELD_CHARS:
                raise Refused(Code.UPSTREAM_ERROR, f"sent over {MAX_HELD_CHARS} characters of a tool's arguments")
            self._held[event.block].append(event.text)
            return []
        elif isinstance(event, _ENDINGS):
            held, self._held = self._held, {}
            whole = [Delta(_unwrapped("".join(text)), Channel.ARGUMENTS, block) for block, text in held.items() if text]
            return [*whole, event]
        return [event]


def _unwrapped(arguments: str) -> str:
    """Arguments that were cut short, or that the model did not wrap, stay as they are."""
    try:
        members = split_object(arguments.encode())
    except ValueError:
        return arguments
    inner = bytes(members[WRAPPER]).decode() if members.keys() == {WRAPPER} else ""
    return inner if inner.startswith("{") else arguments


class ThinkTags:
    """Turns a <think> element into reasoning, if it opens the answer. Anywhere else it is the answer's own text."""

    __slots__ = ("_adapted", "_held", "_phase")

    def __init__(self, adapted: list[str]) -> None:
        self._adapted = adapted
        self._held = ""
        self._phase = "before"  # then inside, after and text

    def take(self, event: Event) -> list[Event]:
        if self._phase == "text":
            return [event]
        if isinstance(event, Delta) and event.channel is Channel.TEXT:
            text, self._held = self._held + event.text, ""
            return [delta for delta in self._split(text) if delta.text]
        if isinstance(event, (ToolCall, *_ENDINGS)) and self._held:
            text, self._held = self._held, ""
            return [Delta(text, Channel.REASONING if self._phase == "inside" else Channel.TEXT), event]
        return [event]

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
        return [Delta(text)]


class Stops:
    """Ends the answer at a stop sequence. Text that may be the start of one waits for what follows."""

    __slots__ = ("_held", "_stopped", "_stops")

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
        # The one that is whole first wins, as it would if the text came a character at a time.
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, stop = min(found)
            self._stopped = True
            return [*([Delta(text[:at], block=block)] if at else []), Finish("stop", stop), End()]
        free, held = _cut_before_start_of(text, self._stops)
        self._held = Delta(held, block=block)
        return [Delta(free, block=block)] if free else []


class AwaitedSearch:
    """Holds an answer until it shows a search. One from memory would pass for results, so it is refused."""

    __slots__ = ("_chars", "_held")

    def __init__(self) -> None:
        self._held: list[Event] | None = []  # None once the search has come
        self._chars = 0

    def take(self, event: Event) -> list[Event]:
        if self._held is None or isinstance(event, Usage | Failure):
            return [event]
        if isinstance(event, Search):
            held, self._held = self._held, None
            return [*held, event]
        self._chars += len(repr(event))
        if isinstance(event, Finish | End) or self._chars > MAX_HELD_CHARS:
            return [Failure(Code.BAD_REQUEST, "answered without the web search that was asked for", moves_on=True)]
        if isinstance(event, Delta):
            event.path = None
        self._held.append(event)
        return []


def _cut_before_start_of(text: str, words: list[str]) -> tuple[str, str]:
    """The second part is the longest ending of `text` with which one of the words starts."""
    cut = len(text)
    for word in words:
        at = text.find(word[0], max(0, len(text) - len(word) + 1), cut)
        while at >= 0 and not word.startswith(text[at:]):
            at = text.find(word[0], at + 1, cut)
        cut = at if at >= 0 else cut
    return text[:cut], text[cut:]
