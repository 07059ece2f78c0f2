"""What the two readers of a chat stream share: `decode.py` translates it, and `relay.py` passes it on."""

from abc import abstractmethod

from rawproxy.llm.errors.failure import Code
from rawproxy.llm.events import Channel, Delta, Event, Frame, JsonPath, Usage
from rawproxy.llm.formats.chat import whole
from rawproxy.llm.formats.chat.tool_calls import OBJECT_START, Calls
from rawproxy.llm.formats.common.decode import Reading, RelayDecoder, ending, is_blank, is_done, string, unwrapped
from rawproxy.llm.formats.common.usage import chat_usage
from rawproxy.llm.jsonio import dig
from rawproxy.llm.request import Json

MAX_CHOICES = 128  # This is OpenAI's own limit on `n`.
NO_REASON = (None, "", "null")

# What vendors' finish reasons mean, by their lower-case spelling. Any other is a normal stop.
FINISHES: dict[str, str | Code] = {
    **dict.fromkeys(("length", "model_length", "max_tokens", "max_output_tokens", "max_length"), "length"),
    **dict.fromkeys(("model_context_window_exceeded", "context_length_exceeded", "repetition"), "length"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("content_filter", "content_filtered", "sensitive", "safety", "refusal"), "content_filter"),
    **dict.fromkeys(("recitation", "blocklist", "prohibited_content", "guardrail_intervened"), "content_filter"),
    **dict.fromkeys(("error", "abort", "network_error", "malformed_function_call"), Code.UPSTREAM_ERROR),
    "insufficient_system_resource": Code.OVERLOADED,
}
# The members of a delta that hold text, in the order in which a model writes them.
TEXTS = {
    "reasoning_content": Channel.REASONING,
    "reasoning": Channel.REASONING,
    "reasoning_text": Channel.REASONING,
    "content": Channel.TEXT,
    "refusal": Channel.REFUSAL,
}
_WATCHED_IN_ARGUMENTS = (OBJECT_START,)


class ChoiceState:
    __slots__ = ("calls", "finished")

    def __init__(self) -> None:
        self.calls: Calls | None = None
        self.finished = False

    def tool_calls(self, vendor: str) -> Calls:
        self.calls = self.calls or Calls(vendor)
        return self.calls


class ChunkDecoder(RelayDecoder):
    """Normalises each choice's delta, and reads the usage and the finish reasons. A subclass does the rest."""

    __slots__ = ("_choices", "_expected", "_has_deltas", "_latest_calls", "_vendor")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._vendor = reading.profile.vendor
        self._expected = reading.choices
        self._choices: list[ChoiceState] = []
        self._has_deltas = False  # Output has come in a `delta`, so a `message` can only repeat it.
        self._latest_calls: Calls | None = None  # The calls of the choice that last had a piece of a call.

    @abstractmethod
    def _read_chunk(self, frame: Frame, choices: list[Json], outcome: list[Event]) -> list[Event]:
        """Returns a chunk's output events. `outcome` has the chunk's usage and endings, which the caller appends."""

    @abstractmethod
    def _read_other(self, frame: Frame) -> list[Event]:
        """Reads an event of the vendor's own, which has a name and is no chunk."""

    @abstractmethod
    def _read_done(self) -> list[Event]: ...

    def frames_of(self, document: Json, is_bare: bool) -> list[Json] | None:
        if self._has_deltas and "choices" in document:
            return None
        inner = unwrapped(document, "choices")
        chunks = None if self._has_deltas else whole.chunks_of(inner or document, is_bare)
        return chunks or ([inner] if inner else None)

    def watched(self, delta: Delta) -> tuple[bytes, ...]:
        return _WATCHED_IN_ARGUMENTS if delta.channel is Channel.ARGUMENTS else ()

    def catch_up(self, delta: Delta) -> None:
        if delta.channel is Channel.ARGUMENTS and self._latest_calls is not None:
            self._latest_calls.catch_up(delta.text)

    def usage_in(self, frame: Frame) -> Usage | None:
        chunk = frame.json
        usage = chunk.get("usage")
        if not usage and "x_groq" in chunk:
            usage = dig(chunk, ("x_groq", "usage"))
        if not usage and (choices := chunk.get("choices")):
            usage = choices[0].get("usage")
        return chat_usage(chunk, usage) if usage else None

    def decode(self, frame: Frame) -> list[Event]:
        chunk = frame.json
        if chunk is None and is_done(frame):
            return self._read_done()
        if frame.name not in ("", "message") and not (isinstance(chunk, dict) and "choices" in chunk):
            return self._read_other(frame)
        choices = chunk.get("choices") or []
        outcome: list[Event] = []
        if usage := self.usage_in(frame):
            outcome.append(usage)
        for choice in choices:
            if choice.get("delta") is None:
                self._make_delta(choice)
                frame.repaired = True
            elif not self._has_deltas:
                self._has_deltas = has_output(choice)
            delta = choice["delta"]
            if type(delta.get("content")) is list or "reasoning" in delta:
                frame.repaired |= flatten_parts(delta) | _flatten_reasoning(delta)
            if choice.get("finish_reason") not in NO_REASON:
                outcome.append(ending(string(choice["finish_reason"]).lower(), FINISHES))
        events = self._read_chunk(frame, choices, outcome)
        if outcome:
            self.finished = len(self._choices) >= self._expected and all(each.finished for each in self._choices)
        return events + outcome

    def _make_delta(self, choice: Json) -> None:
        """Gives a choice the delta that it lacks, from its `message` or its `text`."""
        choice["delta"] = {} if self._has_deltas else choice.pop("message", None) or {}
        if not choice["delta"] and not self._has_deltas and string(choice.get("text")):
            choice["delta"] = {"content": choice.pop("text")}

    def _state(self, choice: Json) -> ChoiceState:
        index = choice.get("index") or 0
        if not 0 <= index < MAX_CHOICES:
            raise ValueError("no such choice")
        while len(self._choices) <= index:
            self._choices.append(ChoiceState())
        state = self._choices[index]
        state.finished |= choice.get("finish_reason") not in NO_REASON
        return state

    def _plain_path(self, choice: Json) -> JsonPath | None:
        """Returns where a choice's one text lies, or None if chunks like this one may not take the fast path."""
        calls = self._choices[choice.get("index") or 0].calls
        return None if calls is not None and calls.must_see_all else _text_path(choice["delta"])

    def _read_calls(self, state: ChoiceState, choice: Json) -> list[Event]:
        """Corrects a choice's pieces of tool calls in place, and returns the events that they complete."""
        events = []
        if pieces := choice["delta"].get("tool_calls"):
            self._latest_calls = state.tool_calls(self._vendor)
            events = self._latest_calls.add(pieces)
        if state.calls is not None and choice.get("finish_reason") not in NO_REASON:
            events += state.calls.finish()
        return events


def flatten_parts(delta: Json) -> bool:
    """Makes the content a string, where Mistral or Databricks send typed parts. Returns whether it had to."""
    parts = delta.get("content")
    if not isinstance(parts, list):
        return False
    delta["content"] = "".join(string(part.get("text")) for part in parts)
    thoughts = [inner for part in parts for inner in _as_parts(part.get("thinking") or part.get("summary"))]
    if thoughts:
        delta["reasoning_content"] = "".join(string(inner.get("text")) for inner in thoughts)
    return True


def _flatten_reasoning(delta: Json) -> bool:
    """Makes the reasoning a string, where a server sends an object. Returns whether it had to."""
    reasoning = delta.get("reasoning")
    if not isinstance(reasoning, dict):
        return False
    delta["reasoning"] = string(reasoning.get("content") or reasoning.get("text"))
    return True


def _as_parts(thinking: str | list[Json] | None) -> list[Json]:
    return [{"text": thinking}] if isinstance(thinking, str) else thinking or []


def has_output(choice: Json) -> bool:
    for name, value in choice["delta"].items():  # noqa: SIM110  # A generator would take twice as long.
        if name != "role" and not is_blank(value):
            return True
    return False


def text_names(delta: Json) -> list[str]:
    """Returns the members that hold text. Some vendors send the same reasoning under several of its names."""
    if len(delta) == 1 and "content" in delta:
        return ["content"] if string(delta["content"]) else []
    names = [name for name in TEXTS if name in delta and string(delta[name])]
    while len(names) > 1 and TEXTS[names[1]] is Channel.REASONING:
        del names[1]
    return names


def _text_path(delta: Json) -> JsonPath | None:
    """Returns where the delta's text lies in its chunk, if it has exactly one."""
    paths: list[JsonPath] = []
    for name in delta:
        if name in TEXTS and string(delta[name]):
            paths.append(("choices", 0, "delta", name))
    if pieces := delta.get("tool_calls"):
        for at, piece in enumerate(pieces):
            if not string(dig(piece, ("function", "arguments"))):
                return None
            paths.append(("choices", 0, "delta", "tool_calls", at, "function", "arguments"))
    return paths[0] if len(paths) == 1 else None
