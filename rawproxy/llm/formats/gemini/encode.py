"""Writes an answer for a Gemini client: as server-sent events, as one streamed JSON array, or whole."""

from collections.abc import Sequence

from msgspec import Raw

from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import Channel, Citation, CodeRun, Delta, Event, Frame, Logprobs, Search, Usage
from rawproxy.llm.formats.common.encode import Asked, Block, BlockEncoder
from rawproxy.llm.formats.gemini.errors import error_body
from rawproxy.llm.formats.gemini.grounding import code_parts, grounding_metadata, logprobs_result
from rawproxy.llm.formats.gemini.signatures import pack
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.request import Json, Reasoning, present
from rawproxy.llm.stream.codec import ClientTemplate, Encoder
from rawproxy.llm.stream.shape import HOLE
from rawproxy.wire import sse

_REASONS = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}


class GeminiEncoder(BlockEncoder):
    """Writes Gemini's chunks. All calls go in the last one, since older SDKs look for them nowhere else."""

    __slots__ = ("_after", "_before", "_citations", "_logprobs", "_runs", "_searches")
    # Reasoning is kept because it goes into signatures, and text because citations quote it.
    kept_channels = (Channel.ARGUMENTS, Channel.REASONING, Channel.TEXT)

    def __init__(self, asked: Asked, request_id: str, now: int) -> None:
        super().__init__(asked, request_id, now)
        self._before = self._after = b""  # Each delta of the open block goes between these.
        self._searches: list[Search] = []
        self._citations: list[Citation] = []
        self._runs: list[Json] = []
        self._logprobs: list[Json] = []

    def heartbeat(self) -> bytes:
        """Returns blank lines. Google's SDKs take a comment for bad JSON, and keep an empty chunk in the history."""
        return b"\n\n"

    def event(self, event: Event) -> bytes:
        if not isinstance(event, Search | Citation | CodeRun | Logprobs):
            return super().event(event)
        self._count(len(dumps(event)))
        if isinstance(event, Search):
            self._searches.append(event)
        elif isinstance(event, Citation):
            self._citations.append(self._from_start(event))
        elif isinstance(event, Logprobs):
            self._logprobs += event.tokens
        elif self._asked.stream:
            return sse.event(dumps(self._response(code_parts(event))))
        else:
            self._runs += code_parts(event)
        return b""

    def _signs_calls(self) -> bool:
        return True

    def _relay(self, frame: Frame) -> bytes:
        """Writes the frame on one line and with no event name, which is all that the JavaScript SDK can read."""
        return sse.event(dumps(frame.json) if frame.repaired or b"\n" in frame.data else frame.data)

    def _opening(self) -> bytes:
        return b""

    def _start(self, block: Block) -> bytes:
        chunk = sse.event(dumps(self._response([_text_part(block, Raw(HOLE))]))) if self._shows(block) else b""
        self._before, _, self._after = chunk.partition(HOLE)
        return b""

    def _piece(self, block: Block, text: bytes) -> bytes:
        return self._before and self._before + text + self._after

    def _stop(self, block: Block) -> bytes:
        return b""

    def _closing(self) -> bytes:
        return b"" if self._relaying else sse.event(dumps(self._last_response([])))

    def _document(self) -> Json:
        shown = [block for block in self._blocks if self._shows(block) and block.escaped]
        return self._last_response(self._runs + [_text_part(block, block.json()) for block in shown])

    def _error(self, failure: Failure) -> bytes:
        """Returns the error as plain JSON, as Google does.

        In a `data:` line the JavaScript SDK would take it for an empty chunk.
        """
        return error_body(failure)[1] + b"\n\n"

    def _shows(self, block: Block) -> bool:
        return block.call is None and (self._asked.thoughts or block.channel is not Channel.REASONING)

    def _response(self, parts: list[Json], **more: object) -> Json:
        candidate = {"content": {"role": "model", "parts": parts}, **present(**more), "index": 0}
        return {"candidates": [candidate], "modelVersion": self._asked.model, "responseId": self._id}

    def _last_response(self, parts: list[Json]) -> Json:
        calls, thoughts = self._call_parts()
        parts = parts + calls or [{"text": ""}]
        if not calls and any(thought.signature for thought in thoughts):
            parts[-1]["thoughtSignature"] = pack(thoughts)
        response = self._response(
            parts,
            finishReason=self._finish_reason(lost_calls=len(calls) < len(self._calls)),
            groundingMetadata=self._grounding(),
            logprobsResult=logprobs_result(self._logprobs) if self._logprobs else None,
        )
        return response | present(usageMetadata=self._usage and _usage(self._usage))

    def _call_parts(self) -> tuple[list[Json], list[Reasoning]]:
        """Returns the calls whose arguments are whole, and the thoughts that no call's signature holds.

        The first call is always signed: that is how we later know that Google did not make it.
        """
        parts: list[Json] = []
        thoughts: list[Reasoning] = []
        # The last call is handled last, so that its signature also carries any reasoning that came after it.
        last_call = next((block for block in reversed(self._blocks) if block.call), None)
        for block in sorted(self._blocks, key=lambda block: block is last_call):
            if block.channel is Channel.REASONING:
                thoughts.append(Reasoning(block.text(), block.signature))
            elif block.call is not None and (arguments := block.arguments()) is not None:
                part: Json = {"functionCall": {"id": block.call.id, "name": block.call.name, "args": arguments}}
                if thoughts or block.call.signature or not parts:
                    part["thoughtSignature"] = pack(thoughts, block.call.signature)
                    thoughts = []
                parts.append(part)
        return parts, thoughts

    def _finish_reason(self, lost_calls: bool) -> str:
        if any(block.channel is Channel.REFUSAL for block in self._blocks):
            return "SAFETY"
        reason = _REASONS[self._finish]
        return "MALFORMED_FUNCTION_CALL" if lost_calls and reason == "STOP" else reason

    def _grounding(self) -> Json | None:
        if not (self._searches or self._citations):
            return None
        text = "".join(block.text() for block in self._blocks if block.channel is Channel.TEXT)
        return grounding_metadata(self._searches, self._citations, text)


def _text_part(block: Block, text: Raw) -> Json:
    return {"text": text, "thought": True} if block.channel is Channel.REASONING else {"text": text}


def _usage(usage: Usage) -> Json:
    return present(
        promptTokenCount=usage.input,
        candidatesTokenCount=max(usage.output - usage.reasoning, 0),
        totalTokenCount=usage.input + usage.output,
        cachedContentTokenCount=usage.cached or None,
        thoughtsTokenCount=usage.reasoning or None,
    )


class ArrayEncoder(Encoder):
    """Writes Gemini's chunks as the items of one JSON array, for a client that did not ask for `alt=sse`."""

    __slots__ = ("_events", "_separator")
    content_type = "application/json"

    def __init__(self, asked: Asked, request_id: str, now: int) -> None:
        self._events = GeminiEncoder(asked, request_id, now)
        self._separator = b"["

    def unwrapped(self) -> Encoder:
        return self._events

    def begin(self, target: str, same_dialect: bool) -> bytes:
        return self._items(self._events.begin(target, same_dialect))

    def delta(self, delta: Delta) -> bytes:
        return self._items(self._events.delta(delta))

    def template(self, delta: Delta) -> ClientTemplate | None:
        template = self._events.template(delta)
        if template is None or not template.parts:
            return template
        if self._separator != b",\r\n":
            return None  # The next item is the array's first.
        before, text, after = template.parts
        assert isinstance(before, bytes) and isinstance(after, bytes)
        template.parts = self._items(before), text, after.rstrip()
        return template

    def event(self, event: Event) -> bytes:
        return self._items(self._events.event(event))

    def end(self) -> bytes:
        return self._items(self._events.end()) + b"]"

    def fail(self, failure: Failure) -> bytes:
        return self._items(self._events.fail(failure)) + b"]"

    def heartbeat(self) -> bytes:
        """Returns a blank line, or else the opening bracket, which some readers want as the very first byte."""
        if self._separator != b"[":
            return b"\n"
        self._separator = b""
        return b"["

    def take_over(self, text: str, frames: Sequence[Json]) -> bool:
        return self._events.take_over(text, frames)

    def _items(self, events: bytes) -> bytes:
        """Turns server-sent events, each of one line, into the array's next items."""
        items = b",\r\n".join([line.removeprefix(b"data:").lstrip() for line in events.splitlines() if line])
        if not items:
            return b""
        separator, self._separator = self._separator, b",\r\n"
        return separator + items
