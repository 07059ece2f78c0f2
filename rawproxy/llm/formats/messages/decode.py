"""Anthropic's Messages API, as a vendor speaks it."""

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Channel, Delta, End, Event, Frame, Signature, ToolCall, Usage
from rawproxy.llm.formats.common.decode import (
    MAX_BLOCKS,
    Reading,
    RelayDecoder,
    ending,
    extras_of,
    is_blank,
    made_frame,
    string,
    wrapped,
)
from rawproxy.llm.formats.common.usage import MAX_STEPS, messages_usage
from rawproxy.llm.formats.messages.server_tools import ServerRuns
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json
from rawproxy.llm.tags import tag_signature

FINISHES: dict[str, str | Code] = {
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",  # its own tools ran out of steps, and no other API can say so
    "server_timeout": "length",
    "refusal": "content_filter",
    "schema_enforcement_failed": Code.UPSTREAM_ERROR,
}

_DELTAS = {
    "text_delta": ("text", Channel.TEXT),
    "thinking_delta": ("thinking", Channel.REASONING),
    "input_json_delta": ("partial_json", Channel.ARGUMENTS),
}


class MessagesDecoder(RelayDecoder):
    __slots__ = ("_calls", "_fallbacks", "_runs", "_signature", "_thought", "_usage", "_vendor")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._usage: Usage | None = None
        self._fallbacks: tuple[Json, ...] = ()  # These blocks say why a model declined, which decides if it is billed.
        self._calls: dict[int, str] = {}  # the open calls to the client's tools: their arguments, unless deltas come
        self._signature = ""
        self._thought = False  # the open block has shown some thinking
        self._vendor = reading.profile.vendor
        self._runs = ServerRuns(self._vendor)

    def decode(self, frame: Frame) -> list[Event]:
        if frame.json is None and frame.data.strip() == b"[DONE]" and self.finished:
            return [End()]
        event = frame.json
        kind = string(event.get("type")) or frame.name
        outcome = self._usage_and_ending(kind, event)
        if not self._relaying:
            return self._translate(kind, event) + outcome
        if any(isinstance(entry, Failure) for entry in outcome):
            return outcome
        if not frame.name and kind.isidentifier():
            frame.name, frame.repaired = kind, True  # the SDK skips an event with no name
        return self._relay(kind, frame) + outcome

    def _usage_and_ending(self, kind: str, event: Json) -> list[Event]:
        if kind == "message_stop":
            return [End()]
        if kind == "content_block_start" and dig(event, ("content_block", "type")) == "fallback":
            self._fallbacks = (*self._fallbacks, event["content_block"])[:MAX_STEPS]
        if kind not in ("message_start", "message_delta"):
            return []
        outcome: list[Event] = []
        message = event["message"] if kind == "message_start" else event
        if message.get("usage"):
            self._usage = messages_usage(message, self._usage, self._fallbacks)
            outcome.append(self._usage)
        if kind == "message_delta" and (reason := string(event["delta"].get("stop_reason"))):
            self.finished = True
            outcome.append(ending(reason, FINISHES))
        return outcome

    def _translate(self, kind: str, event: Json) -> list[Event]:
        if kind == "content_block_start":
            return self._start(int(event["index"]), event["content_block"])
        if kind == "content_block_stop":
            signature, self._signature = self._signature, ""
            if arguments := self._calls.pop(event["index"], ""):
                return [Delta(arguments, Channel.ARGUMENTS, event["index"])]
            if signature:
                return [Signature(tag_signature("anthropic" if self._thought else "omitted", signature, self._vendor))]
            return self._runs.stop()
        return self._continue(event) if kind == "content_block_delta" else []

    def _continue(self, event: Json) -> list[Event]:
        inner, delta = event["delta"], _delta(event)
        if inner["type"] == "signature_delta":
            self._signature = string(inner["signature"])
        elif inner["type"] == "citations_delta":
            self._runs.cite(inner["citation"])
        if delta is None:
            return []
        if delta.channel is Channel.REASONING:
            self._thought = True
        elif delta.channel is Channel.TEXT:
            self._runs.add_text(delta.text)
            delta.path = None if self._runs.citing else delta.path
        elif delta.block in self._calls:
            self._calls[event["index"]] = ""
        else:
            self._runs.add_input(delta.text)
            return []
        return [delta]

    def _start(self, index: int, block: Json) -> list[Event]:
        kind = block["type"]
        if kind == "tool_use":
            if len(self._calls) >= MAX_BLOCKS:
                raise ValueError("too many tool calls")
            self._calls[index] = dumps(block.get("input") or {}).decode()
            return [ToolCall(index, string(block["id"]), string(block["name"]))]
        if kind == "redacted_thinking":
            return [Signature(tag_signature("redacted", string(block["data"]), self._vendor))]
        self._signature = string(block.get("signature")) if kind == "thinking" else ""
        self._thought = bool(block.get("thinking"))
        events = self._runs.start(block)
        if kind in ("text", "thinking") and string(block.get(kind)):
            events.append(Delta(block[kind], _DELTAS[f"{kind}_delta"][1], index))
        return events

    def _relay(self, kind: str, frame: Frame) -> list[Event]:
        event = frame.json
        frame.preamble = kind in ("message_start", "ping", "content_block_stop", "message_delta", "message_stop")
        if kind == "content_block_start":
            block = event["content_block"]
            member = block["type"]
            frame.preamble = member in ("text", "thinking") and not extras_of(block, ("type",))
            if self._smooth and member in ("text", "thinking") and string(block.get(member)):
                text, block[member], frame.repaired = block[member], "", True
                return [frame, _own_delta(text, event["index"], f"{member}_delta")]
        elif kind == "content_block_delta" and event["delta"]["type"] in _DELTAS:
            inner, delta = event["delta"], _delta(event)
            member = _DELTAS[inner["type"]][0]
            extras = extras_of(event, ("type", "index", "delta")) + extras_of(inner, ("type", member))
            if not self._is_news(extras):
                frame.preamble = is_blank(inner.get(member))
                return [delta or frame]
            if delta and self._smooth:
                rest = made_frame(event | {"delta": inner | {member: ""}}, kind)
                return [_own_delta(delta.text, event["index"], inner["type"]), rest]
        return [frame]


def _delta(event: Json) -> Delta | None:
    member, channel = _DELTAS.get(event["delta"]["type"], ("", Channel.TEXT))
    text = string(event["delta"].get(member))
    return Delta(text, channel, int(event["index"]), ("delta", member)) if text else None


def _own_delta(text: str, index: int, kind: str) -> Delta:
    member, channel = _DELTAS[kind]
    event = {"type": "content_block_delta", "index": index, "delta": {"type": kind}}
    return wrapped(text, channel, index, event, ("delta", member), "content_block_delta")
