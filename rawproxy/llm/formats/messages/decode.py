"""Turns a stream of Anthropic's Messages API into events. `relay.py` passes one on to a client of that API."""

from abc import abstractmethod

from rawproxy.llm.errors.failure import Code
from rawproxy.llm.events import Channel, Delta, End, Event, Frame, Signature, ToolCall, Usage
from rawproxy.llm.formats.common.decode import MAX_BLOCKS, Reading, RelayDecoder, count, ending, is_done, string
from rawproxy.llm.formats.common.usage import MAX_STEPS, messages_usage
from rawproxy.llm.formats.messages import whole
from rawproxy.llm.formats.messages.server_tools import ServerRuns
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json
from rawproxy.llm.tags import new_id, tag_signature

FINISHES: dict[str, str | Code] = {
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",  # The vendor's own tools ran out of steps, and no other API has a word for that.
    "server_timeout": "length",
    "refusal": "content_filter",
    "schema_enforcement_failed": Code.UPSTREAM_ERROR,
    # Servers that put this API in front of a chat model let chat's reasons through.
    "length": "length",
    "content_filter": "content_filter",
    "sensitive": "content_filter",
    "error": Code.UPSTREAM_ERROR,
    "network_error": Code.UPSTREAM_ERROR,
}
# For each type of delta: the member that holds its text, and that text's channel.
DELTAS = {
    "text_delta": ("text", Channel.TEXT),
    "thinking_delta": ("thinking", Channel.REASONING),
    "input_json_delta": ("partial_json", Channel.ARGUMENTS),
}


class MessageEventDecoder(RelayDecoder):
    """Reads the usage and the ending. A subclass reads the content."""

    __slots__ = ("_fallbacks", "_has_blocks", "_usage")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._usage: Usage | None = None
        # The `fallback` blocks so far. Each says why a model declined, which decides whether that model is billed.
        self._fallbacks: tuple[Json, ...] = ()
        self._has_blocks = False

    @abstractmethod
    def _read_event(self, kind: str, frame: Frame, outcome: list[Event]) -> list[Event]:
        """Returns a frame's output events. `outcome` has the frame's usage and ending, which the caller appends."""

    def frames_of(self, document: Json, is_bare: bool) -> list[Json] | None:
        return None if self._has_blocks else whole.events_of(document)

    def decode(self, frame: Frame) -> list[Event]:
        if is_done(frame):
            return [End()] if self.finished else []
        kind = string(frame.json.get("type")) or frame.name
        self._has_blocks = self._has_blocks or kind.startswith("content_block")
        outcome = self._usage_and_ending(kind, frame.json)
        return self._read_event(kind, frame, outcome) + outcome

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
        if kind == "message_delta" and (reason := string(dig(event, ("delta", "stop_reason")))):
            self.finished = True
            outcome.append(ending(reason, FINISHES))
        return outcome


class MessagesDecoder(MessageEventDecoder):
    __slots__ = ("_calls", "_runs", "_signature", "_thought", "_vendor")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        # The open calls to the client's tools, by index. Each has the input that it began with, until a delta comes.
        self._calls: dict[int, str] = {}
        self._signature = ""
        self._thought = False  # The open block has shown some thinking.
        self._vendor = reading.profile.vendor
        self._runs = ServerRuns(self._vendor)

    def _read_event(self, kind: str, frame: Frame, outcome: list[Event]) -> list[Event]:
        event = frame.json
        if kind == "content_block_delta":
            return self._continue(event)
        if kind == "content_block_start":
            return self._sign() + self._start(count(event, "index"), event["content_block"])
        if kind == "content_block_stop":
            return self._close_call(count(event, "index")) or self._sign() or self._runs.stop()
        if self.finished or kind == "message_stop":
            # The answer is over, so we close any open blocks. Some servers never close their last ones.
            return [each for index in list(self._calls) for each in self._close_call(index)] + self._sign()
        return []

    def _start(self, index: int, block: Json) -> list[Event]:
        kind = block["type"]
        if kind == "tool_use":
            if len(self._calls) >= MAX_BLOCKS:
                raise ValueError("too many tool calls")
            earlier = self._close_call(index)
            self._calls[index] = dumps(block.get("input") or {}).decode()
            return [*earlier, ToolCall(index, string(block.get("id")) or new_id("call"), string(block["name"]))]
        if kind == "redacted_thinking":
            return [Signature(tag_signature("redacted", string(block["data"]), self._vendor))]
        self._signature = string(block.get("signature")) if kind == "thinking" else ""
        self._thought = bool(block.get("thinking"))
        events = self._runs.start(block)
        if kind in ("text", "thinking") and string(block.get(kind)):
            events.append(Delta(block[kind], DELTAS[f"{kind}_delta"][1], index))
        return events

    def _continue(self, event: Json) -> list[Event]:
        inner = event["delta"]
        if inner["type"] == "signature_delta":
            self._signature = string(inner["signature"])
        elif inner["type"] == "citations_delta":
            self._runs.cite(inner["citation"])
        delta = text_delta(event)
        if delta is None:
            return []
        if delta.channel is Channel.REASONING:
            self._thought = True
        elif delta.channel is Channel.TEXT:
            self._runs.add_text(delta.text)
            if self._runs.citing:
                delta.path = None  # Cited text must be counted, so it is kept off the fast path.
        elif delta.block in self._calls:
            self._calls[count(event, "index")] = ""
        else:
            self._runs.add_input(delta.text)
            return []
        return [delta]

    def _close_call(self, index: int) -> list[Event]:
        arguments = self._calls.pop(index, "")
        return [Delta(arguments, Channel.ARGUMENTS, index)] if arguments else []

    def _sign(self) -> list[Event]:
        """Returns the signature of the thinking that has just ended, if it had one."""
        signature, self._signature = self._signature, ""
        kind = "anthropic" if self._thought else "omitted"
        return [Signature(tag_signature(kind, signature, self._vendor))] if signature else []


def text_delta(event: Json) -> Delta | None:
    """Returns the text in a `content_block_delta`, if it has any."""
    member, channel = DELTAS.get(event["delta"]["type"], ("", Channel.TEXT))
    text = string(event["delta"].get(member))
    return Delta(text, channel, count(event, "index"), ("delta", member)) if text else None
