"""Turns a stream of OpenAI's Responses API into events. `relay.py` passes one on to a client of that API."""

from abc import abstractmethod

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Channel, CodeRun, Delta, End, Event, Finish, Frame, Search, Signature, ToolCall
from rawproxy.llm.formats.common.decode import (
    MAX_BLOCKS,
    Reading,
    RelayDecoder,
    count,
    is_done,
    logprobs,
    sources,
    string,
    url_citation,
)
from rawproxy.llm.formats.common.usage import responses_usage
from rawproxy.llm.formats.responses import whole
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json
from rawproxy.llm.tags import new_id, tag_signature

ENDINGS = ("response.completed", "response.incomplete")
DELTAS = {
    "response.output_text.delta": Channel.TEXT,
    "response.refusal.delta": Channel.REFUSAL,
    "response.reasoning.delta": Channel.REASONING,
    "response.reasoning_text.delta": Channel.REASONING,
    "response.reasoning_summary_text.delta": Channel.REASONING,
    "response.function_call_arguments.delta": Channel.ARGUMENTS,
    "response.custom_tool_call_input.delta": Channel.ARGUMENTS,
}
MAX_EARLY_CHARS = 4 << 20  # This bounds the arguments that come ahead of their calls' names.


class ResponseEventDecoder(RelayDecoder):
    """Reads the usage and the ending. A subclass reads the output."""

    __slots__ = ("_errors", "_has_items")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._errors = reading.profile.errors
        self._has_items = False

    @abstractmethod
    def _read_event(self, kind: str, frame: Frame) -> list[Event]: ...

    def frames_of(self, document: Json, is_bare: bool) -> list[Json] | None:
        return None if self._has_items else whole.events_of(document)

    def decode(self, frame: Frame) -> list[Event]:
        if is_done(frame):
            return []  # `[DONE]` does not say how the answer ended, so the stream still needs its last event.
        event = frame.json
        kind = string(event.get("type")) or frame.name
        if kind == "response.done":
            kind = "response.completed"  # Some servers borrow this name from the Realtime API.
        if kind in ("error", "response.failed") or (kind in ENDINGS and event["response"].get("status") == "failed"):
            error = dig(event, ("response", "error")) or {name: event.get(name) for name in ("code", "message")}
            return [self._errors.find({"error": error}) or Failure(Code.UPSTREAM_ERROR, "the response failed")]
        self._has_items = self._has_items or "item" in event or "delta" in event
        if kind in ENDINGS:
            frame.repaired |= whole.correct_response(event["response"])
        elif isinstance(event.get("item"), dict):
            is_placeholder = kind == "response.output_item.added" and event["item"].get("arguments") == {}
            frame.repaired |= whole.correct_item(event["item"])
            if is_placeholder and event["item"]["arguments"] == "{}":
                event["item"]["arguments"] = ""  # The SDKs would append the deltas to whatever is here.
        events = self._read_event(kind, frame)
        if kind in ENDINGS:
            response = event["response"]
            if response.get("usage"):
                events.append(responses_usage(response))
            events += [Finish(_finish(kind, response)), End()]
        return events


class ResponsesDecoder(ResponseEventDecoder):
    __slots__ = ("_call_ids", "_calls", "_early", "_indexes", "_latest", "_streamed", "_vendor")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._vendor = reading.profile.vendor
        # The next four hold the output indexes of items.
        self._calls: set[int] = set()  # The calls that have started.
        self._early: dict[int, list[str]] = {}  # Arguments that have come before their call's name.
        self._streamed: set[int] = set()  # The items whose text has been passed on.
        self._latest = 0
        self._call_ids: set[int] = set()  # The hashes of the ids of the calls that have started.
        # The index that we gave each item, by its id's hash, if the server sent none.
        self._indexes: dict[int, int] = {}

    def _read_event(self, kind: str, frame: Frame) -> list[Event]:
        event = frame.json
        if kind in ENDINGS:
            return self._unstreamed(event["response"].get("output") or [])
        index = self._index_of(event)
        if kind in DELTAS:
            return self._continue(index, DELTAS[kind], event)
        if kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            return [Delta("\n\n", Channel.REASONING, index)]
        if kind == "response.output_item.added":
            self._latest = index
            return self._start_call(index, event["item"])
        if kind == "response.function_call_arguments.done" and index in self._calls:
            return self._whole(index, {"type": "function_call", "arguments": event.get("arguments")})
        if kind == "response.output_item.done":
            return self._finish_item(index, event["item"])
        return []

    def _index_of(self, event: Json) -> int:
        if event.get("output_index") is not None:
            index = count(event, "output_index")
        elif item_id := event.get("item_id") or dig(event, ("item", "id")) or dig(event, ("item", "call_id")):
            index = self._indexes.setdefault(hash(item_id), len(self._indexes))
        else:
            index = self._latest
        if index >= MAX_BLOCKS:
            raise ValueError("too many items")
        return index

    def _continue(self, index: int, channel: Channel, event: Json) -> list[Event]:
        text = string(event["delta"])
        if not text:
            return []
        if channel is Channel.ARGUMENTS and index not in self._calls:
            self._early.setdefault(index, []).append(text)
            self.held_chars += len(text)
            if self.held_chars > MAX_EARLY_CHARS:
                raise ValueError("too much of a call has come before its name")
            return []
        self._streamed.add(index)
        if event.get("logprobs"):
            return [Delta(text, channel, index), *logprobs(event["logprobs"])]
        # The fast path ignores `item_id`, so without an index it could not tell two calls' arguments apart.
        may_be_fast = channel is not Channel.ARGUMENTS or "output_index" in event
        return [Delta(text, channel, index, ("delta",) if may_be_fast else None)]

    def _start_call(self, index: int, item: Json) -> list[Event]:
        """Starts a call, if the item is one and has a name. Some servers give the name only at the item's end."""
        if item["type"] != "function_call" or index in self._calls or not item.get("name"):
            return []
        self._calls.add(index)
        self._call_ids.add(hash(item.get("call_id")))
        self._streamed.discard(index)
        events: list[Event] = [ToolCall(index, string(item.get("call_id")) or new_id("call"), string(item["name"]))]
        early = "".join(self._early.pop(index, ()))
        self.held_chars -= len(early)
        if early and not item.get("arguments"):
            self._streamed.add(index)
            events.append(Delta(early, Channel.ARGUMENTS, index))
        return events

    def _finish_item(self, index: int, item: Json) -> list[Event]:
        events = self._whole(index, item)
        encrypted = string(item.get("encrypted_content"))
        # A signature is dropped if a later item has started, since it would be attached to the wrong block.
        if item["type"] == "reasoning" and (encrypted or item.get("content")) and index >= self._latest:
            events.append(Signature(tag_signature("responses", f"{string(item.get('id'))} {encrypted}", self._vendor)))
        return events + _citations(item)

    def _unstreamed(self, output: list[Json]) -> list[Event]:
        """Returns the events for output that only the final response holds: all of it, or calls that never streamed."""
        is_everything = not self._streamed and not self._calls
        events: list[Event] = []
        for index, item in enumerate(output):
            if is_everything:
                events += self._whole(index, item) + _citations(item)
            elif item["type"] == "function_call":
                has_started = index in self._calls or hash(item.get("call_id")) in self._call_ids
                if not has_started:
                    events += self._whole(index, item)
        if self._early:
            raise ValueError("arguments for a call with no name")
        return events

    def _whole(self, index: int, item: Json) -> list[Event]:
        """Returns the events for a finished item, leaving out text that has already come as deltas."""
        events = self._start_call(index, item)
        if item["type"] != "function_call":
            self._early.pop(index, None)
        elif index not in self._calls:
            return []
        if index in self._streamed:
            return events
        events += [Delta(string(text), channel, index) for text, channel in _texts(item) if text] or _run(item)
        if events:
            self._streamed.add(index)
        return events


def _texts(item: Json) -> list[tuple[object, Channel]]:
    if item["type"] == "function_call":
        arguments = item.get("arguments")
        return [(dumps(arguments).decode() if isinstance(arguments, dict) else arguments, Channel.ARGUMENTS)]
    if item["type"] == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        return [("\n\n".join(string(part.get("text")) for part in parts), Channel.REASONING)]
    members = (("text", Channel.TEXT), ("refusal", Channel.REFUSAL))
    parts = item.get("content") or () if item["type"] == "message" else ()
    return [(part.get(name), channel) for part in parts for name, channel in members]


def _run(item: Json) -> list[Event]:
    """Returns the event for a tool that the vendor ran itself, if the item is one."""
    if item["type"] == "code_interpreter_call":
        output = "".join(string(each.get("logs")) for each in item.get("outputs") or ())
        return [CodeRun(string(item.get("code")), output, item.get("status") == "failed")]
    action = item.get("action") or {}
    if item["type"] == "web_search_call" and action.get("type") == "search":
        query = string(action.get("query") or dig(action, ("queries", 0)))
        return [Search(query, sources(item.get("results") or action.get("sources")))]
    return []


def _citations(item: Json) -> list[Event]:
    """Returns a finished message's citations, counted back from the end of its text."""
    events: list[Event] = []
    length = 0
    for part in reversed(item.get("content") or ()) if item["type"] == "message" else ():
        length += len(string(part.get("text")))
        events[:0] = [each for spec in part.get("annotations") or () for each in url_citation(spec, length)]
    return events


def _finish(kind: str, response: Json) -> str:
    if kind == "response.completed" and response.get("status") != "incomplete":
        return "stop"
    return "content_filter" if dig(response, ("incomplete_details", "reason")) == "content_filter" else "length"
