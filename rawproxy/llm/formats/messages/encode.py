"""Writes an answer for a client of /v1/messages, streamed or whole, and that API's errors."""

from collections.abc import Sequence
from typing import Any

from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Channel, Citation, CodeRun, Frame, Search, Usage
from rawproxy.llm.formats.common.encode import Asked, Block, BlockEncoder
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json
from rawproxy.llm.tags import escape_id, new_id, tag_signature
from rawproxy.wire import sse

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    Code.RATE_LIMIT: "rate_limit_error",
    Code.CLIENT_LIMIT: "rate_limit_error",
    Code.QUOTA_EXCEEDED: "billing_error",
    Code.OVERLOADED: "overloaded_error",
    Code.SHUTTING_DOWN: "overloaded_error",
    Code.TIMEOUT: "timeout_error",
    Code.MODEL_NOT_FOUND: "not_found_error",
    Code.NOT_FOUND: "not_found_error",
    Code.BAD_REQUEST: "invalid_request_error",
    Code.CONTEXT_TOO_LONG: "invalid_request_error",
    Code.CONTENT_BLOCKED: "invalid_request_error",
    Code.UNAUTHORIZED: "authentication_error",
    Code.FORBIDDEN: "permission_error",
    Code.TOO_LARGE: "request_too_large",
}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":'
_DELTA_NAMES = {
    Channel.REASONING: (b"thinking_delta", b"thinking"),
    Channel.ARGUMENTS: (b"input_json_delta", b"partial_json"),
}
# This value stands in for a required signature or encrypted text that the vendor did not give. When the client sends
# it back, it shows us that the block must not go to Anthropic.
_UNSIGNED = tag_signature("unsigned", "")
_DIRECT: Json = {"caller": {"type": "direct"}}  # The model made the call itself, and not through code that it ran.
_NOT_ENDED: Json = {"stop_reason": None, "stop_sequence": None, "stop_details": None, "container": None}


def _error_document(failure: Failure) -> Json:
    message = failure.message
    if failure.code is Code.CONTEXT_TOO_LONG and "prompt is too long" not in message:
        message = f"prompt is too long: {message}"  # Claude Code compacts its history when it sees these words.
    error = {"type": _ERROR_TYPES.get(failure.code, "api_error"), "message": message, "gateway_code": failure.code}
    return {"type": "error", "error": error}


def error_body(failure: Failure) -> tuple[str, bytes]:
    return "application/json", dumps(_error_document(failure))


def _event(kind: str, **members: Any) -> bytes:
    return sse.event(dumps({"type": kind, **members}), kind)


def _citation(citation: Citation) -> Json:
    source = {"url": citation.source.url, "title": citation.source.title or None}
    return {"type": "web_search_result_location", "cited_text": citation.quote, "encrypted_index": _UNSIGNED} | source


class MessagesEncoder(BlockEncoder):
    __slots__ = ("_before", "_redacted", "_stopped")

    def __init__(self, asked: Asked, request_id: str, now: int) -> None:
        super().__init__(asked, request_id, now)
        self._before = b""  # Each delta of the open block begins with these bytes.
        self._redacted = False
        self._stopped = False

    def heartbeat(self) -> bytes:
        return _event("ping")

    def _relay(self, frame: Frame) -> bytes:
        self._stopped = frame.name == "message_stop"
        return super()._relay(frame)

    def _adopt(self, frames: Sequence[Json]) -> bool:
        return [dig(each, ("content_block", "type")) for each in frames if "content_block" in each] == ["text"]

    def _catch_up(self, frames: Sequence[Json]) -> None:
        if any(each.get("type") == "content_block_stop" for each in frames):
            self._close()

    def _fit_id(self, call_id: str) -> str:
        return escape_id(call_id)

    def _records(self, run: Search | CodeRun) -> list[Json]:
        content: Any
        if isinstance(run, Search):
            name = "web_search"
            arguments = {"query": run.query}
            page = {"type": "web_search_result", "encrypted_content": _UNSIGNED, "page_age": None}
            content = [page | {"url": source.url, "title": source.title or source.url} for source in run.sources]
        else:
            name = "code_execution"
            arguments = {"code": run.code}
            streams = {"stdout": "", "stderr": ""} | {"stderr" if run.failed else "stdout": run.output}
            content = {"type": "code_execution_result", **streams, "return_code": int(run.failed), "content": []}
        use = {"type": "server_tool_use", "id": new_id("srvtoolu"), "name": name, "input": arguments}
        result = {"type": f"{name}_tool_result", "tool_use_id": use["id"], "content": content}
        return [use | _DIRECT, result | _DIRECT if isinstance(run, Search) else result]

    def _message(self, content: list[Json], ending: Json) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._asked.model}
        usage = self._usage or Usage(0, 0)
        written = {
            "ephemeral_5m_input_tokens": max(usage.cache_write - usage.cache_write_1h, 0),
            "ephemeral_1h_input_tokens": usage.cache_write_1h,
        }
        counts = self._counts() | {
            "cache_creation": written,
            "inference_geo": None,
            "service_tier": None,
            "speed": None,
        }
        return head | {"content": content, **ending, "diagnostics": None, "usage": counts}

    def _counts(self) -> Json:
        usage = self._usage or Usage(0, 0)
        searches = {"web_search_requests": usage.searches, "web_fetch_requests": 0}
        return {
            "input_tokens": max(usage.input - usage.cached - usage.cache_write, 0),
            "cache_creation_input_tokens": usage.cache_write,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning} if usage.reasoning else None,
            "server_tool_use": searches if usage.searches else None,
        }

    def _ending(self) -> Json:
        if self._stop_sequence is not None and self._finish == "stop":
            return _NOT_ENDED | {"stop_reason": "stop_sequence", "stop_sequence": self._stop_sequence}
        if self._finish == "content_filter" or any(block.channel is Channel.REFUSAL for block in self._blocks):
            details = {"type": "refusal", "category": None, "explanation": None}
            return _NOT_ENDED | {"stop_reason": "refusal", "stop_details": details}
        return _NOT_ENDED | {"stop_reason": _STOP_REASONS[self._finish]}

    def _content(self, block: Block, whole: bool) -> Json:
        if block.record:
            return block.record if whole or "input" not in block.record else block.record | {"input": {}}
        if block.call is not None:
            arguments = self._arguments(block) if whole else {}
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments} | _DIRECT
        text = block.json() if whole else ""
        if block.channel is not Channel.REASONING:
            citations = [_citation(each) for each in block.citations] if whole else None
            return {"type": "text", "text": text, "citations": citations or None}
        if block.signature and not block.escaped:
            return {"type": "redacted_thinking", "data": block.signature}
        return {"type": "thinking", "thinking": text, "signature": block.signature or _UNSIGNED if whole else ""}

    def _arguments(self, block: Block) -> Json:
        """Returns a call's arguments. Raises Refused if they are not a JSON object, which this API cannot carry.

        If the stop reason shows that they were cut short, they are left empty instead.
        """
        arguments = block.arguments()
        if arguments is None and self._finish not in ("length", "content_filter"):
            raise Refused(Code.UPSTREAM_ERROR, "the model's tool arguments are not a JSON object")
        return arguments or {}

    def _opening(self) -> bytes:
        return _event("message_start", message=self._message([], _NOT_ENDED))

    def _start(self, block: Block) -> bytes:
        content = self._content(block, whole=False)
        self._redacted = "data" in content
        self._before = _DELTA % (block.index, *_DELTA_NAMES.get(block.channel, (b"text_delta", b"text")))
        return _event("content_block_start", index=block.index, content_block=content)

    def _piece(self, block: Block, text: bytes) -> bytes:
        return self._before + text + b"}}\n\n"

    def _stop(self, block: Block) -> bytes:
        deltas: list[Json] = [{"type": "citations_delta", "citation": _citation(each)} for each in block.citations]
        if block.channel is Channel.REASONING and not self._redacted:
            signature = {"type": "signature_delta", "signature": block.signature or _UNSIGNED}
            deltas.append(signature)
        elif "input" in block.record:
            deltas.append({"type": "input_json_delta", "partial_json": dumps(block.record["input"]).decode()})
        out = b"".join([_event("content_block_delta", index=block.index, delta=delta) for delta in deltas])
        return out + _event("content_block_stop", index=block.index)

    def end(self) -> bytes:
        for block in self._calls.values():
            if block.escaped:
                self._arguments(block)
        return super().end()

    def _closing(self) -> bytes:
        if self._relaying:
            return b"" if self._stopped else _event("message_stop")
        return _event("message_delta", delta=self._ending(), usage=self._counts()) + _event("message_stop")

    def _document(self) -> Json:
        return self._message([self._content(block, whole=True) for block in self._blocks], self._ending())

    def _error(self, failure: Failure) -> bytes:
        return sse.event(dumps(_error_document(failure)), "error")
