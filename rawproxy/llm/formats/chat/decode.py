"""Chat completions, as OpenAI defines them and most vendors bend them."""

from typing import Any

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Channel, Delta, End, Event, Finish, Frame, JsonPath, Search
from rawproxy.llm.formats.chat.tool_calls import Calls
from rawproxy.llm.formats.common.decode import (
    Reading,
    RelayDecoder,
    count,
    ending,
    extras_of,
    is_blank,
    logprobs,
    made_frame,
    sources,
    string,
    url_citation,
    wrapped,
)
from rawproxy.llm.formats.common.usage import chat_usage
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json
from rawproxy.llm.tags import new_id

MAX_CHOICES = 128  # OpenAI's own limit on `n`
CHUNK = "chat.completion.chunk"
FINISHES: dict[str, str | Code] = {
    "length": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "tool_calls": "tool_calls",
    "content_filter": "content_filter",
    "sensitive": "content_filter",
    "error": Code.UPSTREAM_ERROR,
    "abort": Code.UPSTREAM_ERROR,
    "network_error": Code.UPSTREAM_ERROR,
    "insufficient_system_resource": Code.OVERLOADED,
}

_TEXTS = {
    "reasoning_content": Channel.REASONING,
    "reasoning": Channel.REASONING,
    "content": Channel.TEXT,
    "refusal": Channel.REFUSAL,
}
_HEAD = ("id", "object", "created", "model", "system_fingerprint", "service_tier")
# Members that merging may lose: ids, padding, counters, and echoes of the text (`text`, `message`, `token_id`).
_KNOWN_IN_CHUNK = frozenset((*_HEAD, "choices", "usage", "obfuscation", "p", "request_id"))
_KNOWN_IN_CHOICE = frozenset(("index", "delta", "text", "message"))
_KNOWN_IN_DELTA = frozenset(("tool_calls", "token_id"))
_KNOWN_IN_CALL = frozenset(("index", "type", "function"))


class _Choice:
    __slots__ = ("calls", "finished")

    def __init__(self) -> None:
        self.calls: Calls | None = None
        self.finished = False

    def tool_calls(self, vendor: str) -> Calls:
        self.calls = self.calls or Calls(vendor)
        return self.calls


class ChatDecoder(RelayDecoder):
    __slots__ = ("_choices", "_expected", "_head", "_searches", "_usage", "_vendor", "_withhold_usage")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._vendor = reading.profile.vendor
        self._searches = reading.searches  # until its results have come
        self._expected = reading.choices
        self._withhold_usage = reading.withhold_usage
        self._choices: list[_Choice] = []
        self._head: tuple[Any, Any, Any] | None = None  # id, created and model, for chunks that we must supply
        self._usage: Any = None

    def decode(self, frame: Frame) -> list[Event]:
        if frame.json is None and frame.data.strip() == b"[DONE]":
            return [*self._missing_finish(), End()]
        chunk = frame.json
        if frame.name not in ("", "message") and not (isinstance(chunk, dict) and "choices" in chunk):
            return [Frame(frame.name, frame.data, chunk, preamble=True)] if self._relaying else []
        choices = chunk.get("choices") or []
        outcome: list[Event] = []
        for choice in choices:
            frame.repaired |= _flatten_parts(choice)
            if (reason := string(choice.get("finish_reason"))) not in ("", "null"):
                outcome.append(ending(reason, FINISHES))
        usage = chunk.get("usage") or dig(chunk, ("x_groq", "usage")) or dig(choices, (0, "usage"))
        if usage:
            outcome.insert(0, chat_usage(chunk, usage))
        events = self._relay(frame, choices, outcome) if self._relaying else self._translate(chunk, choices)
        if outcome:
            self.finished = len(self._choices) >= self._expected and all(each.finished for each in self._choices)
        return events + outcome

    def _state(self, choice: Json) -> _Choice:
        index = choice.get("index") or 0
        if not 0 <= index < MAX_CHOICES:
            raise ValueError("no such choice")
        while len(self._choices) <= index:
            self._choices.append(_Choice())
        state = self._choices[index]
        state.finished |= choice.get("finish_reason") not in (None, "", "null")
        return state

    def _translate(self, chunk: Json, choices: list[Json]) -> list[Event]:
        events: list[Event] = []
        if self._searches and chunk.get("search_results"):  # Perplexity repeats them in every chunk
            self._searches = False
            events.append(Search("", sources(chunk["search_results"])))
        for choice in choices:
            state, delta = self._state(choice), choice["delta"]
            events += [Delta(delta[name], _TEXTS[name]) for name in _text_names(delta)]
            if choice.get("logprobs"):
                events += logprobs(dig(choice, ("logprobs", "content")))
            for annotation in delta.get("annotations") or ():
                events += url_citation(annotation.get("url_citation") or {})
            if pieces := delta.get("tool_calls"):
                events += state.tool_calls(self._vendor).events(pieces)
        if len(events) == 1 == len(choices) and isinstance(events[0], Delta) and not choices[0].get("finish_reason"):
            events[0].path = _text_path(choices[0]["delta"])
        return events

    def _relay(self, frame: Frame, choices: list[Json], outcome: list[Event]) -> list[Event]:
        chunk = frame.json
        if not choices:
            if chunk.get("usage") and self._withhold_usage:
                return []
            self._usage = chunk.get("usage") or self._usage
            frame.preamble = True
            if chunk.get("usage") and (chunk.get("choices") is None or chunk.get("object") != CHUNK):
                chunk["choices"], chunk["object"], frame.repaired = [], CHUNK, True
            return [frame]
        self._head = self._head or (chunk.get("id"), chunk.get("created"), chunk.get("model"))
        self._usage = chunk.get("usage") or self._usage
        if chunk.get("object") != CHUNK:
            chunk["object"], frame.repaired = CHUNK, True
        events: list[Event] = []
        for choice in choices:
            events += self._repair(frame, choice)
        if len(choices) == 1 and not events:
            path = _text_path(choices[0]["delta"])
            if not self._says_more(chunk, choices[0], path):
                if path:
                    return [_plain_delta(chunk, path)]
                if not outcome and not _has_output(choices[0]):
                    return []  # an empty delta would only keep its neighbours from merging
        if self._smooth:
            events += _take_texts(frame, choices)
        # Text beside a failure is not passed on: the client would take its finish reason for an ending.
        if not any(isinstance(event, Failure) for event in outcome):
            frame.preamble = not any(map(_has_output, choices))
            events.append(frame)
        return events

    def _repair(self, frame: Frame, choice: Json) -> list[Event]:
        """Makes a choice fit the SDKs' accumulators. Returns the chunks that open choices which it skipped."""
        opened, state, delta = len(self._choices), self._state(choice), choice["delta"]
        if choice.get("index") is None:
            choice["index"], frame.repaired = 0, True
        if choice["index"] >= opened:
            frame.repaired |= not delta.get("role")
            delta["role"] = delta.get("role") or "assistant"
        elif delta.get("role"):
            del delta["role"]  # Python's SDK would join the repeats
            frame.repaired = True
        if pieces := delta.get("tool_calls"):
            before = dumps(pieces)
            for piece in pieces:
                state.tool_calls(self._vendor).repair(piece)
            frame.repaired |= dumps(pieces) != before
        return [_role_chunk(frame.json, index) for index in range(opened, choice["index"])]

    def _says_more(self, chunk: Json, choice: Json, path: JsonPath | None) -> bool:
        """Whether the chunk holds anything, beside the text at `path`, that merging would lose."""
        delta = choice["delta"]
        own = extras_of(choice, _KNOWN_IN_CHOICE)
        own += [extra for extra in extras_of(delta, _KNOWN_IN_DELTA) if not path or extra[0] != path[3]]
        if path and _only_echoes(delta.get("reasoning_details"), dig(chunk, path)):
            own = [extra for extra in own if extra[0] != "reasoning_details"]
        for piece in delta.get("tool_calls") or ():
            own += extras_of(piece, _KNOWN_IN_CALL)
        # Clients add these up, so one that repeats counts twice.
        if any(
            name in _TEXTS or name in ("role", "id", "finish_reason", "logprobs") or isinstance(value, list)
            for name, value in own
        ):
            return True
        shared = [extra for extra in extras_of(chunk, _KNOWN_IN_CHUNK) if type(extra[1]) not in (int, float)]
        return self._is_news(own + shared)

    def _missing_finish(self) -> list[Event]:
        """`[DONE]` ends a stream by itself, but the SDKs want a finish reason on every choice."""
        if not self._relaying or (self._choices and all(state.finished for state in self._choices)):
            return []
        opening = {} if self._choices else {"role": "assistant", "content": ""}
        choices = [
            {"index": index, "delta": opening, "finish_reason": "tool_calls" if state.calls else "stop"}
            for index, state in enumerate(self._choices or [_Choice()])
            if not state.finished
        ]
        chunk_id, created, model = self._head or (new_id("chatcmpl"), 0, "")
        chunk = {"id": chunk_id, "object": CHUNK, "created": created, "model": model, "choices": choices}
        if self._usage:
            chunk["usage"] = self._usage  # Python's SDK keeps only the last chunk's
        return [made_frame(chunk, preamble=True), Finish(str(choices[0]["finish_reason"]))]


def _flatten_parts(choice: Json) -> bool:
    """Gives a choice a delta whose content is a string, where Mistral sends typed parts. Returns whether it had to."""
    delta = choice.get("delta")
    if delta is None:
        choice["delta"] = {}
        return True
    parts = delta.get("content")
    if not isinstance(parts, list):
        return False
    delta["content"] = "".join(string(part.get("text")) for part in parts)
    if thinking := [string(inner.get("text")) for part in parts for inner in part.get("thinking") or ()]:
        delta["reasoning_content"] = "".join(thinking)
    return True


def _text_names(delta: Json) -> list[str]:
    """The members that hold text, in the order that it was made. Some vendors send reasoning under both names."""
    names = [name for name in _TEXTS if name in delta and string(delta[name])]
    if "reasoning_content" in names and "reasoning" in names:
        names.remove("reasoning")
    return names


def _text_path(delta: Json) -> JsonPath | None:
    """Where the delta's text lies, if it has exactly one."""
    paths: list[JsonPath] = [(name,) for name in _TEXTS if name in delta and string(delta[name])]
    for at, piece in enumerate(delta.get("tool_calls") or ()):
        if not string(dig(piece, ("function", "arguments"))):
            return None
        paths.append(("tool_calls", at, "function", "arguments"))
    return ("choices", 0, "delta", *paths[0]) if len(paths) == 1 else None


def _only_echoes(details: Any, text: str) -> bool:
    """OpenRouter gives reasoning twice. Merged frames have the merged text in both places."""
    if not isinstance(details, list) or len(details) != 1 or dig(details, (0, "text")) != text:
        return False
    return not extras_of(details[0], ("type", "text", "format", "index"))


def _plain_delta(chunk: Json, path: JsonPath) -> Delta:
    choice = chunk["choices"][0]
    if path[3] == "tool_calls":
        return Delta(
            dig(chunk, path), Channel.ARGUMENTS, (choice["index"], choice["delta"]["tool_calls"][0]["index"]), path
        )
    return Delta(dig(chunk, path), _TEXTS[str(path[3])], choice["index"], path)


def _has_output(choice: Json) -> bool:
    return not all(name == "role" or is_blank(value) for name, value in choice["delta"].items())


def _bare_chunk(like: Json, index: int, delta: Json) -> Json:
    head = {name: like[name] for name in _HEAD if name in like}
    return head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}


def _role_chunk(like: Json, index: int) -> Frame:
    return made_frame(_bare_chunk(like, index, {"role": "assistant"}), preamble=True)


def _take_texts(frame: Frame, choices: list[Json]) -> list[Event]:
    """Moves a chunk's text into deltas that can be split. The role goes before them, and what is left after."""
    events: list[Event] = []
    for choice in choices:
        index, delta = choice["index"], choice["delta"]
        for name in _text_names(delta):
            if delta.pop("role", None):
                events.append(_role_chunk(frame.json, index))
            chunk = _bare_chunk(frame.json, index, {})
            events.append(wrapped(delta.pop(name), _TEXTS[name], index, chunk, ("choices", 0, "delta", name)))
            frame.repaired = True
    return events


class CompletionsDecoder(RelayDecoder):
    """Relays a stream of the older `/completions`, whose chunks have `text` where chat's have a delta."""

    __slots__ = ("_unfinished",)

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._unfinished = reading.choices

    def decode(self, frame: Frame) -> list[Event]:
        if frame.json is None and frame.data.strip() == b"[DONE]":
            return [End()]
        choices, usage = frame.json.get("choices") or [], frame.json.get("usage")
        outcome: list[Event] = [chat_usage(frame.json, usage)] if usage else []
        finishes = [ending(choice["finish_reason"], FINISHES) for choice in choices if choice.get("finish_reason")]
        self._unfinished -= len(finishes)
        self.finished = self._unfinished <= 0
        if len(choices) == 1 and string(choices[0].get("text")) and not extras_of(choices[0], ("index", "text")):
            return [Delta(choices[0]["text"], block=count(choices[0], "index"), path=("choices", 0, "text")), *outcome]
        frame.preamble = not any(choice.get("text") for choice in choices)
        return [frame, *outcome, *finishes]
