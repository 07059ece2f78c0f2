"""Writes an answer for a client of /v1/chat/completions, streamed or whole."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import Channel, Usage
from rawproxy.llm.formats.chat.signatures import signature_slot
from rawproxy.llm.formats.common.encode import Asked, Block, BlockEncoder
from rawproxy.llm.formats.common.openai import error_object, url_citation
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.request import Json, present
from rawproxy.llm.stream.shape import HOLE
from rawproxy.llm.tags import short_id
from rawproxy.wire import sse

_MEMBERS = {Channel.TEXT: "content", Channel.REASONING: "reasoning_content", Channel.REFUSAL: "refusal"}
MAX_ID_CHARS = 40  # OpenAI refuses a history in which a call has a longer id.


class ChatEncoder(BlockEncoder):
    __slots__ = ("_after", "_before", "_details", "_tool_index", "_vendors_head")

    def __init__(self, asked: Asked, request_id: str, now: int) -> None:
        super().__init__(asked, request_id, now)
        self._before = self._after = b""  # Each delta of the open block goes between these.
        self._tool_index = -1
        self._details = 0
        self._vendors_head: Json | None = None

    def _signs_calls(self) -> bool:
        return True

    def _fit_id(self, call_id: str) -> str:
        return short_id(call_id, MAX_ID_CHARS)

    def _head(self, kind: str) -> Json:
        head = {"id": f"chatcmpl-{self._id}", "object": kind, "created": self._now, "model": self._asked.model}
        return head | self._vendors_head if self._vendors_head else head

    def _adopt(self, frames: Sequence[Json]) -> bool:
        self._vendors_head = {
            name: each[name] for each in frames for name in ("id", "created", "model") if name in each
        }
        return True

    def _chunk(self, delta: Json, finish: str | None = None, **members: Any) -> bytes:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish, **members}]
        return sse.event(dumps(self._head("chat.completion.chunk") | {"choices": choices}))

    def _opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def _start(self, block: Block) -> bytes:
        hole = Raw(HOLE)
        out = b""
        if block.call is None:
            delta: Json = {_MEMBERS[block.channel]: hole}
        else:
            self._tool_index += 1
            if self._alias(block).free_text or (self._is_legacy() and self._tool_index > 0):
                self._before = b""
                return b""
            delta = self._call_delta({"function": {"arguments": hole}})
            out = self._chunk(self._call_delta(self._call(block, "")))
        self._before, _, self._after = self._chunk(delta).partition(HOLE)
        return out

    def _piece(self, block: Block, text: bytes) -> bytes:
        return self._before and self._before + text + self._after

    def _logprobs_event(self, block: Block, tokens: list[Raw]) -> bytes:
        return self._chunk({}, logprobs={"content": tokens, "refusal": None})

    def _annotations(self) -> Json:
        """Returns all the citations, for the last chunk. The SDKs cannot join a list that is sent in pieces."""
        annotations = [
            {"type": "url_citation", "url_citation": url_citation(citation, offset)}
            for offset, block in self._texts
            for citation in block.citations
        ]
        return {"annotations": annotations} if annotations else {}

    def _stop(self, block: Block) -> bytes:
        if block.call is not None and self._alias(block).free_text:
            return self._chunk(self._call_delta(self._call(block, "")))
        return self._chunk({"reasoning_details": [self._detail(block)]}) if block.signature else b""

    def _is_legacy(self) -> bool:
        """Whether the client sent the old `functions`. Its answer can then hold only one `function_call`."""
        return self._asked.expects().legacy_calls

    def _call_delta(self, piece: Json) -> Json:
        if self._is_legacy():
            return {"function_call": piece["function"]}
        return {"tool_calls": [{"index": self._tool_index} | piece]}

    def _finish_reason(self) -> str:
        return "function_call" if self._finish == "tool_calls" and self._is_legacy() else self._finish

    def _call(self, block: Block, arguments: Any) -> Json:
        assert block.call is not None
        if self._alias(block).free_text:
            kind = "custom"
            spec = {"name": block.call.name, "input": block.free_text()}
        else:
            kind = "function"
            spec = {"name": block.call.name, "arguments": arguments}
        return {"id": block.call.id, "type": kind, kind: spec} | signature_slot(block.call.signature)

    def _detail(self, block: Block) -> Json:
        """Returns a block's signature as an item of `reasoning_details`.

        Chat joins all of a turn's reasoning into one text, so the signature ends with the length of its own part.
        """
        self._details += 1
        return {"index": self._details - 1, "type": "reasoning.encrypted", "data": f"{block.signature}~{block.chars}"}

    def _closing(self) -> bytes:
        out = b"" if self._relaying else self._chunk(self._annotations(), self._finish_reason())
        if self._usage and self._asked.usage and not self._relaying:
            out += sse.event(dumps(self._head("chat.completion.chunk") | {"choices": [], "usage": _usage(self._usage)}))
        return out + b"data: [DONE]\n\n"

    def _document(self) -> Json:
        message: Json = {"role": "assistant", "content": None if self._calls else "", "refusal": None}
        for channel, name in _MEMBERS.items():
            if text := b"".join(block.escaped for block in self._blocks if block.channel is channel):
                message[name] = Raw(b'"%b"' % text)
        if details := [self._detail(block) for block in self._blocks if block.signature]:
            message["reasoning_details"] = details
        if calls := [self._call(block, block.json()) for block in self._blocks if block.call]:
            message |= {"function_call": calls[0]["function"]} if self._is_legacy() else {"tool_calls": calls}
        tokens = [token for block in self._blocks for token in block.logprobs]
        logprobs = {"content": tokens, "refusal": None} if tokens else None
        message |= self._annotations()
        choices = [{"index": 0, "message": message, "logprobs": logprobs, "finish_reason": self._finish_reason()}]
        return self._head("chat.completion") | present(choices=choices, usage=self._usage and _usage(self._usage))

    def _error(self, failure: Failure) -> bytes:
        return sse.event(dumps({"error": error_object(failure)}))


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
