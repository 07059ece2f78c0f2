"""Passes a chat answer on to a chat client, and corrects whatever would trip up the official SDKs."""

from typing import Any

from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import Channel, Delta, End, Event, Finish, Frame, JsonPath
from rawproxy.llm.formats.chat import whole
from rawproxy.llm.formats.chat.chunks import (
    FINISHES,
    NO_REASON,
    TEXTS,
    ChoiceState,
    ChunkDecoder,
    has_output,
    text_names,
)
from rawproxy.llm.formats.chat.tool_calls import decoded_once
from rawproxy.llm.formats.chat.whole import CHUNK
from rawproxy.llm.formats.common.decode import MAX_BLOCKS, Reading, ending, extras_of, is_blank, made_frame, wrapped
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json
from rawproxy.llm.stream.framing import is_heartbeat
from rawproxy.llm.tags import new_id

MAX_HELD_BYTES = 4 << 20  # This bounds the chunks that wait for a tool's name.

_HEAD = ("id", "object", "created", "model", "system_fingerprint", "service_tier")
# Merging two chunks may lose these members: ids, padding, counters, and copies of the text.
_MERGEABLE_IN_CHUNK = frozenset((*_HEAD, "choices", "usage", "obfuscation", "p", "request_id"))
_MERGEABLE_IN_CHOICE = frozenset(("index", "delta", "text", "message"))
_MERGEABLE_IN_DELTA = frozenset(("tool_calls", "token_id"))
_MERGEABLE_IN_CALL = frozenset(("index", "type", "function"))
_ADDED_UP = frozenset((*TEXTS, "role", "id", "finish_reason", "logprobs"))


class ChatRelay(ChunkDecoder):
    __slots__ = ("_head", "_held", "_usage", "_withhold_usage")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._withhold_usage = reading.withhold_usage
        self._head: tuple[Any, Any, Any] | None = None  # The first chunk's id, time and model.
        self._usage: Any = None
        self._held: list[Frame] | None = None  # These chunks wait until a tool's name is complete.

    def document_of(self, frames: list[Json]) -> Json:
        return whole.completion_of(frames)

    def _read_done(self) -> list[Event]:
        for state in self._choices:
            if state.calls is not None:
                state.calls.finish()
        return [*self._release(), *self._missing_finish(), End()]

    def _read_other(self, frame: Frame) -> list[Event]:
        frame.preamble = True
        return [] if is_heartbeat(frame.name) else [frame]

    def _read_chunk(self, frame: Frame, choices: list[Json], outcome: list[Event]) -> list[Event]:
        chunk = frame.json
        if not choices:
            return self._without_choices(frame)
        self._usage = chunk.get("usage") or self._usage
        self._complete_head(frame)
        events: list[Event] = []
        for choice in choices:
            events += self._correct(frame, choice)
        if outcome and Failure in map(type, outcome):
            # The chunk itself is not passed on, since the client would take its finish reason for a proper end.
            return events + _take_texts(frame, choices) if self._smooth else events
        if self._held is not None or (self._latest_calls is not None and self._has_waiting_calls()):
            return events + self._hold(frame)
        if len(choices) == 1 and not events:
            path = self._plain_path(choices[0])
            if not self._says_more(chunk, choices[0], path):
                if path:
                    return [_plain_delta(chunk, path)]
                if not outcome and not has_output(choices[0]):
                    return []  # An empty delta is dropped, since it would keep its neighbours from merging.
        if self._smooth:
            events += _take_texts(frame, choices)
        frame.preamble = not any(map(has_output, choices))
        return [*events, frame]

    def _without_choices(self, frame: Frame) -> list[Event]:
        """Reads a chunk that holds only usage, or a vendor's own notes, or nothing."""
        chunk = frame.json
        usage = chunk.get("usage")
        if (usage and self._withhold_usage) or is_blank(chunk) or is_heartbeat(chunk.get("type")):
            return []
        self._usage = usage or self._usage
        if chunk.get("choices") is None or (usage and chunk.get("object") != CHUNK):
            chunk.update(choices=[], object=CHUNK)
            frame.repaired = True
        frame.preamble = True
        return [frame]

    def _complete_head(self, frame: Frame) -> None:
        chunk = frame.json
        if self._head is None:
            self._head = chunk.get("id") or new_id("chatcmpl"), chunk.get("created") or 0, chunk.get("model") or ""
        if chunk.get("id") is None or chunk.get("created") is None or chunk.get("model") is None:
            for name, value in zip(("id", "created", "model"), self._head, strict=True):
                if chunk.get(name) is None:
                    chunk[name] = value
            frame.repaired = True
        if chunk.get("object") != CHUNK:
            chunk["object"] = CHUNK
            frame.repaired = True

    def _correct(self, frame: Frame, choice: Json) -> list[Event]:
        """Makes a choice fit the SDKs' accumulators. Returns chunks that open any choices which the vendor skipped."""
        opened = len(self._choices)
        state = self._state(choice)
        delta = choice["delta"]
        if choice.get("index") is None:
            choice["index"] = 0
            frame.repaired = True
        if choice["index"] >= opened:
            frame.repaired |= delta.get("role") != "assistant"
            delta["role"] = "assistant"
        elif delta.get("role") is not None:
            del delta["role"]  # A repeated role is removed, since Python's SDK would concatenate the repeats.
            frame.repaired = True
        if state.calls is not None or delta.get("tool_calls"):
            frame.repaired |= self._correct_calls(state, choice)
        if choice.get("finish_reason") is not None:
            frame.repaired |= _standardize_reason(choice, _has_calls(state))
        if choice["index"] <= opened:
            return []
        return [_role_chunk(frame.json, index) for index in range(opened, choice["index"])]

    def _correct_calls(self, state: ChoiceState, choice: Json) -> bool:
        """Corrects a choice's pieces of tool calls in place. Returns whether anything changed."""
        delta = choice["delta"]
        if state.calls is not None and text_names(delta):
            state.calls.release()  # Text has followed the waiting calls, so their names are complete.
        before = dumps(delta.get("tool_calls"))
        self._read_calls(state, choice)
        _drop_empty_pieces(choice)
        return dumps(delta.get("tool_calls")) != before

    def _hold(self, frame: Frame) -> list[Event]:
        """Keeps a chunk back while a call's name may still grow. Returns all held chunks once every name is whole."""
        self._held = self._held or []
        self._held.append(frame)
        self.held_chars += len(frame.data)
        if self.held_chars > MAX_HELD_BYTES or len(self._held) > MAX_BLOCKS:
            raise ValueError("too much of a call has come before its name")
        return [] if self._has_waiting_calls() else self._release()

    def _has_waiting_calls(self) -> bool:
        return any(state.calls and state.calls.waiting for state in self._choices)

    def _release(self) -> list[Event]:
        frames, self._held = self._held or [], None
        for frame in frames:
            self.held_chars -= len(frame.data)
            for choice in frame.json["choices"]:
                _drop_empty_pieces(choice)
            frame.repaired = True  # A later chunk may have changed a piece in this one.
        return list(frames)

    def _says_more(self, chunk: Json, choice: Json, path: JsonPath | None) -> bool:
        """Whether the chunk holds anything, beside the text at `path`, that merging would lose."""
        delta = choice["delta"]
        if delta.get("role") or choice.get("finish_reason"):
            return True  # Every answer has two such chunks, so they are spared the search below.
        own = extras_of(choice, _MERGEABLE_IN_CHOICE)
        if not path or len(delta) > 1:
            own += [extra for extra in extras_of(delta, _MERGEABLE_IN_DELTA) if not path or extra[0] != path[3]]
        if path and "reasoning_details" in delta and _only_echoes(delta["reasoning_details"], dig(chunk, path)):
            own = [extra for extra in own if extra[0] != "reasoning_details"]
        for piece in delta.get("tool_calls") or ():
            own += extras_of(piece, _MERGEABLE_IN_CALL)
        for name, value in own:
            # Clients concatenate lists and the members in `_ADDED_UP`, so those count even if the last chunk had the
            # same.
            if name in _ADDED_UP or isinstance(value, list):
                return True
        if not _MERGEABLE_IN_CHUNK.issuperset(chunk):
            own += [extra for extra in extras_of(chunk, _MERGEABLE_IN_CHUNK) if type(extra[1]) not in (int, float)]
        return self._is_news(own)

    def _missing_finish(self) -> list[Event]:
        """Returns a chunk that finishes any choices which are still open at `[DONE]`, since the SDKs need that."""
        if self._choices and all(state.finished for state in self._choices):
            return []
        opening = {} if self._choices else {"role": "assistant", "content": ""}
        choices = [
            {"index": index, "delta": opening, "finish_reason": "tool_calls" if _has_calls(state) else "stop"}
            for index, state in enumerate(self._choices or [ChoiceState()])
            if not state.finished
        ]
        chunk_id, created, model = self._head or (new_id("chatcmpl"), 0, "")
        chunk = {"id": chunk_id, "object": CHUNK, "created": created, "model": model, "choices": choices}
        if self._usage:
            chunk["usage"] = self._usage  # The usage is repeated, since Python's SDK keeps only the last chunk's.
        return [made_frame(chunk, preamble=True), Finish(str(choices[0]["finish_reason"]))]


def correct_completion(completion: Json) -> bool | Failure:
    """Corrects a whole completion in place. Returns whether it changed, or a Failure if a finish reason is an error."""
    changed = False
    for choice in completion["choices"]:
        if choice.get("finish_reason") == "stop" and not choice["message"].get("tool_calls"):
            continue
        if isinstance(failure := ending(str(choice.get("finish_reason")).lower(), FINISHES), Failure):
            return failure
        calls = choice["message"].get("tool_calls") or ()
        for call in calls:
            changed |= _complete_call(call)
        if choice.get("finish_reason") in NO_REASON:
            choice["finish_reason"] = "stop"
            changed = True
        changed |= _standardize_reason(choice, bool(calls))
    return changed


def _complete_call(call: Json) -> bool:
    """Gives a whole call an id, a type, and its arguments as text. Returns whether it lacked any of these."""
    function = call.get("function")
    if function is None:
        return False
    arguments = function.get("arguments") or "{}"
    before = call.get("id"), call.get("type"), function.get("arguments")
    call.update(id=str(call.get("id") or new_id("call")), type="function")
    function["arguments"] = decoded_once(arguments) if isinstance(arguments, str) else dumps(arguments).decode()
    return before != (call["id"], call["type"], function["arguments"])


def _standardize_reason(choice: Json, has_calls: bool) -> bool:
    """Gives a choice one of OpenAI's finish reasons, and keeps the vendor's beside it. Returns whether it had to."""
    reason = choice["finish_reason"]
    if reason in NO_REASON:
        choice["finish_reason"] = None
        return True
    standard = FINISHES.get(reason.lower(), "stop")
    if standard in ("stop", "tool_calls"):
        # The reason must say whether there are calls, or an agent would skip them, or wait for ones that never come.
        standard = "tool_calls" if has_calls else "stop"
    if reason == standard or (reason == "function_call" and not has_calls):
        return False
    choice["finish_reason"] = standard
    choice.setdefault("native_finish_reason", reason)
    return True


def _has_calls(state: ChoiceState) -> bool:
    return state.calls is not None and state.calls.count > 0


def _drop_empty_pieces(choice: Json) -> None:
    if pieces := choice["delta"].get("tool_calls"):
        pieces[:] = filter(None, pieces)


def _only_echoes(details: Any, text: str) -> bool:
    """Whether `reasoning_details` only repeats the reasoning, as OpenRouter's does. A merge then updates both texts."""
    if not isinstance(details, list) or len(details) != 1 or dig(details, (0, "text")) != text:
        return False
    return not extras_of(details[0], ("type", "text", "format", "index"))


def _plain_delta(chunk: Json, path: JsonPath) -> Delta:
    choice = chunk["choices"][0]
    if path[3] == "tool_calls":
        block = choice["index"], choice["delta"]["tool_calls"][0]["index"]
        return Delta(dig(chunk, path), Channel.ARGUMENTS, block, path)
    name = str(path[3])
    return Delta(choice["delta"][name], TEXTS[name], choice["index"], path)


def _bare_chunk(like: Json, index: int, delta: Json) -> Json:
    head = {name: like[name] for name in _HEAD if name in like}
    return head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}


def _role_chunk(like: Json, index: int) -> Frame:
    return made_frame(_bare_chunk(like, index, {"role": "assistant"}), preamble=True)


def _take_texts(frame: Frame, choices: list[Json]) -> list[Event]:
    """Moves a chunk's text into deltas, which `smooth` can split and pace. The role goes before them."""
    events: list[Event] = []
    for choice in choices:
        index = choice["index"]
        delta = choice["delta"]
        for name in text_names(delta):
            if delta.pop("role", None):
                events.append(_role_chunk(frame.json, index))
            chunk = _bare_chunk(frame.json, index, {})
            events.append(wrapped(delta.pop(name), TEXTS[name], index, chunk, ("choices", 0, "delta", name)))
            frame.repaired = True
    return events
