"""Reads an answer of Bedrock's Converse API, streamed or whole."""

from typing import Any

from rawproxy.llm.errors.failure import Code
from rawproxy.llm.events import (
    Channel,
    Citation,
    CodeRun,
    Delta,
    End,
    Event,
    Frame,
    Search,
    Signature,
    Source,
    ToolCall,
    Usage,
)
from rawproxy.llm.formats.bedrock.unwrapper import WHOLE
from rawproxy.llm.formats.common.decode import MAX_BLOCKS, Reading, count, ending, string
from rawproxy.llm.formats.common.usage import service_tier
from rawproxy.llm.jsonio import dig, dumps, loads
from rawproxy.llm.request import Json
from rawproxy.llm.stream.codec import Decoder
from rawproxy.llm.tags import tag_signature

# The two kinds of tagged signature that Converse's reasoning gives.
SIGNED = "converse"
REDACTED = "converse-redacted"
SERVER_TOOLS = {"web_search": "nova_grounding", "code_execution": "nova_code_interpreter"}
MAX_SERVER_CALL_CHARS = 1 << 20
FINISHES: dict[str, str | Code] = {
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "content_filter",
    "content_filtered": "content_filter",
    "refusal": "content_filter",
    "malformed_model_output": Code.UPSTREAM_ERROR,
    "malformed_tool_use": Code.UPSTREAM_ERROR,
}
_LATENCY = ("performanceConfig", "latency")  # This member is read as a service tier, since low latency costs more.


def read_usage(usage: Any) -> Usage:
    cached = count(usage, "cacheReadInputTokens")
    written = count(usage, "cacheWriteInputTokens")
    by_ttl = {dig(each, ("ttl",)): count(each, "inputTokens") for each in dig(usage, ("cacheDetails",)) or ()}
    return Usage(
        input=count(usage, "inputTokens") + cached + written,
        output=count(usage, "outputTokens"),
        cached=cached,
        cache_write=written,
        cache_write_1h=by_ttl.get("1h", 0),
    )


class ConverseDecoder(Decoder):
    __slots__ = ("_calls", "_maker", "_server_call", "_server_input")
    binary = True

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        # Signatures are tagged with the model's maker, since another maker's model could not read them.
        self._maker = reading.profile.traits.maker or ""
        self._calls: dict[int, bool] = {}  # The open calls to the client's tools, and whether arguments have come.
        self._server_call = ""  # The name of the tool that the vendor last ran itself.
        self._server_input = ""

    def decode(self, frame: Frame) -> list[Event]:
        event = frame.json
        match frame.name:
            case "contentBlockDelta":
                return self._delta(int(event["contentBlockIndex"]), event["delta"])
            case "contentBlockStart":
                return self._start(int(event["contentBlockIndex"]), event["start"])
            case "contentBlockStop":
                return self._stop(int(event["contentBlockIndex"]))
            case "messageStop":
                return self._finish(event)
            case "metadata":
                return self._close(event)
        return self._whole(event) if frame.name == WHOLE else []

    def _start(self, index: int, start: Json) -> list[Event]:
        use = start.get("toolUse")
        if not use:
            return []
        if use.get("type") == "server_tool_use":
            self._server_call = string(use["name"])
            self._server_input = ""
            return []
        if len(self._calls) >= MAX_BLOCKS:
            raise ValueError("too many tool calls")
        self._calls[index] = False
        return [ToolCall(index, string(use["toolUseId"]), string(use["name"]))]

    def _delta(self, index: int, delta: Json) -> list[Event]:
        if text := string(delta.get("text")):
            return [Delta(text, Channel.TEXT, index, ("delta", "text"))]
        if text := string(dig(delta, ("toolUse", "input"))):
            if index not in self._calls:
                self._server_input = (self._server_input + text)[:MAX_SERVER_CALL_CHARS]
                return []
            self._calls[index] = True
            return [Delta(text, Channel.ARGUMENTS, index, ("delta", "toolUse", "input"))]
        if reasoning := delta.get("reasoningContent"):
            return self._reasoning(index, reasoning)
        if url := string(dig(delta, ("citation", "location", "web", "url"))):
            return [Citation(Source(url, string(delta["citation"].get("title"))), 0, 0, from_end=True)]
        return self._server_result(delta["toolResult"]) if delta.get("toolResult") else []

    def _reasoning(self, index: int, reasoning: Json) -> list[Event]:
        states = [(kind, reasoning.get(name)) for kind, name in ((SIGNED, "signature"), (REDACTED, "redactedContent"))]
        events: list[Event] = [
            Signature(tag_signature(kind, string(state), self._maker)) for kind, state in states if state
        ]
        if text := string(reasoning.get("text")):
            path = None if events else ("delta", "reasoningContent", "text")
            events.insert(0, Delta(text, Channel.REASONING, index, path))
        return events

    def _server_result(self, content: list[Json]) -> list[Event]:
        name, self._server_call = self._server_call, ""
        if name not in SERVER_TOOLS.values():
            return []
        given = loads(self._server_input.encode() or b"{}")
        if name == SERVER_TOOLS["web_search"]:
            return [Search(string(given.get("query")), [])]  # The pages that it found come later, as citations.
        result = content[0].get("json") or {"stdOut": content[0].get("text")}
        output = string(result.get("stdOut")) + string(result.get("stdErr"))
        return [CodeRun(string(given.get("snippet")), output, bool(result.get("isError")))]

    def _stop(self, index: int) -> list[Event]:
        """Ends a block. If it is a call that got no arguments, returns a delta that gives it `{}`."""
        return [] if self._calls.pop(index, True) else [Delta("{}", Channel.ARGUMENTS, index)]

    def _finish(self, event: Json) -> list[Event]:
        self.finished = True
        return [ending(string(event["stopReason"]), FINISHES)]

    def _close(self, event: Json) -> list[Event]:
        usage = read_usage(event.get("usage"))
        usage.tier = service_tier(string(dig(event, ("serviceTier", "type"))) or string(dig(event, _LATENCY)))
        return [usage, End()] if self.finished else [usage]

    def _whole(self, answer: Json) -> list[Event]:
        events: list[Event] = []
        for index, block in enumerate(answer["output"]["message"]["content"]):
            events += self._start(index, block)
            for delta in _as_deltas(block):
                events += self._delta(index, delta)
            events += self._stop(index)
        return events + self._finish(answer) + self._close(answer)


def _as_deltas(block: Json) -> list[Json]:
    """Returns the deltas in which a stream would have sent this whole block."""
    if use := block.get("toolUse"):
        return [{"toolUse": {"input": dumps(use.get("input") or {}).decode()}}]
    if result := block.get("toolResult"):
        return [{"toolResult": result.get("content")}]
    if reasoning := block.get("reasoningContent"):
        return [{"reasoningContent": reasoning.get("reasoningText") or reasoning}]
    if cited := block.get("citationsContent"):
        return [*(cited.get("content") or ()), *({"citation": each} for each in cited.get("citations") or ())]
    return [block]
