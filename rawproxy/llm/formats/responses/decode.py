"""OpenAI's Responses API, as a vendor speaks it."""

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Channel, CodeRun, Delta, End, Event, Finish, Frame, Search, Signature, ToolCall
from rawproxy.llm.formats.common.decode import (
    MAX_BLOCKS,
    Reading,
    RelayDecoder,
    count,
    extras_of,
    logprobs,
    made_frame,
    sources,
    string,
    url_citation,
    wrapped,
)
from rawproxy.llm.formats.common.usage import responses_usage
from rawproxy.llm.jsonio import dig
from rawproxy.llm.request import Json
from rawproxy.llm.tags import new_id, tag_signature

ENDINGS = ("response.completed", "response.incomplete")

_DELTAS = {
    "response.output_text.delta": Channel.TEXT,
    "response.refusal.delta": Channel.REFUSAL,
    "response.reasoning_text.delta": Channel.REASONING,
    "response.reasoning_summary_text.delta": Channel.REASONING,
    "response.function_call_arguments.delta": Channel.ARGUMENTS,
    "response.custom_tool_call_input.delta": Channel.ARGUMENTS,
}
_PLACE = ("type", "item_id", "output_index", "content_index", "summary_index", "sequence_number")
_KNOWN_IN_DELTA = frozenset((*_PLACE, "delta", "obfuscation"))
_PREAMBLE = ("response.created", "response.queued", "response.in_progress", "keepalive", "ping", *ENDINGS)


class ResponsesDecoder(RelayDecoder):
    __slots__ = ("_calls", "_errors", "_latest", "_streamed", "_vendor")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._errors = reading.profile.errors
        self._vendor = reading.profile.vendor
        # By output index: the calls that have started, and the items whose text has come as deltas.
        self._calls: set[int] = set()
        self._streamed: set[int] = set()
        self._latest = 0

    def decode(self, frame: Frame) -> list[Event]:
        if frame.json is None and frame.data.strip() == b"[DONE]":
            return []  # some vendors add it, but it says nothing of how the answer ended
        event = frame.json
        kind = string(event.get("type")) or frame.name
        if kind in ("error", "response.failed") or (kind in ENDINGS and event["response"].get("status") == "failed"):
            error = dig(event, ("response", "error")) or {"code": event.get("code"), "message": event.get("message")}
            return [self._errors.find({"error": error}) or Failure(Code.UPSTREAM_ERROR, "the response failed")]
        events = self._relay(kind, frame) if self._relaying else self._translate(kind, event)
        if kind in ENDINGS:
            response = event["response"]
            if response.get("usage"):
                events.append(responses_usage(response))
            events += [Finish(_finish(kind, response)), End()]
        return events

    def _relay(self, kind: str, frame: Frame) -> list[Event]:
        event = frame.json
        if kind not in _DELTAS:
            item = event.get("item") or event.get("part") or {}
            opens_text = kind.endswith(".added") and item.get("type") in ("message", "output_text")
            frame.preamble = kind in _PREAMBLE or (opens_text and not (item.get("content") or item.get("text")))
            return [frame]
        text, extras = string(event["delta"]), extras_of(event, _KNOWN_IN_DELTA)
        block = (kind, count(event, "output_index"), count(event, "content_index"), count(event, "summary_index"))
        if not (event.get("logprobs") or self._is_news(extras)):
            return [Delta(text, _DELTAS[kind], block, ("delta",))] if text else []
        if not (text and self._smooth):
            return [frame]
        bare: Json = {name: event[name] for name in _PLACE if name in event} | (
            {"logprobs": []} if "logprobs" in event else {}
        )
        return [
            wrapped(text, _DELTAS[kind], block, bare, ("delta",), frame.name),
            made_frame(event | {"delta": ""}, frame.name),
        ]

    def _translate(self, kind: str, event: Json) -> list[Event]:
        index = count(event, "output_index")
        if index >= MAX_BLOCKS:
            raise ValueError("too many items")
        if kind in _DELTAS:
            channel, text = _DELTAS[kind], string(event["delta"])
            if not text or (channel is Channel.ARGUMENTS and index not in self._calls):
                return []
            self._streamed.add(index)
            if event.get("logprobs"):
                return [Delta(text, channel, index), *logprobs(event["logprobs"])]
            return [Delta(text, channel, index, ("delta",))]
        if kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            return [Delta("\n\n", Channel.REASONING, index)]
        if kind == "response.output_item.added":
            self._latest = index
            return self._start_call(index, event["item"])
        if kind == "response.output_item.done":
            return self._finish_item(index, event["item"])
        if kind in ENDINGS and not self._streamed and not self._calls:
            return [
                each
                for at, item in enumerate(event["response"].get("output") or ())
                for each in self._whole(at, item) + _citations(item)
            ]
        return []

    def _start_call(self, index: int, item: Json) -> list[Event]:
        if item["type"] != "function_call" or index in self._calls:
            return []
        self._calls.add(index)
        return [ToolCall(index, string(item.get("call_id")) or new_id("call"), string(item["name"]))]

    def _finish_item(self, index: int, item: Json) -> list[Event]:
        events = self._whole(index, item)
        encrypted = string(item.get("encrypted_content"))
        # State that comes after the next item has started would land on the wrong block.
        if item["type"] == "reasoning" and (encrypted or item.get("content")) and index >= self._latest:
            events.append(Signature(tag_signature("responses", f"{string(item.get('id'))} {encrypted}", self._vendor)))
        return events + _citations(item)

    def _whole(self, index: int, item: Json) -> list[Event]:
        """What a finished item holds, if it never came as deltas."""
        if index in self._streamed:
            return []
        events = self._start_call(index, item)
        if item["type"] == "function_call":
            texts = [(item.get("arguments"), Channel.ARGUMENTS)]
        elif item["type"] == "reasoning":
            texts = [(part.get("text"), Channel.REASONING) for part in item.get("content") or item.get("summary") or ()]
        elif item["type"] == "message":
            parts = item.get("content") or ()
            texts = [
                (part.get(name), channel)
                for part in parts
                for name, channel in (("text", Channel.TEXT), ("refusal", Channel.REFUSAL))
            ]
        else:
            return _run(item)
        events += [Delta(string(text), channel, index) for text, channel in texts if text]
        if events:
            self._streamed.add(index)
        return events


def _run(item: Json) -> list[Event]:
    """Of a tool that the vendor ran itself."""
    if item["type"] == "code_interpreter_call":
        output = "".join(string(each.get("logs")) for each in item.get("outputs") or ())
        return [CodeRun(string(item.get("code")), output, item.get("status") == "failed")]
    action = item.get("action") or {}
    if item["type"] == "web_search_call" and action.get("type") == "search":
        query = string(action.get("query") or dig(action, ("queries", 0)))
        return [Search(query, sources(item.get("results") or action.get("sources")))]
    return []


def _citations(item: Json) -> list[Event]:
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
