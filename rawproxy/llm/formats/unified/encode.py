"""Turns events into the unified events of /v1/stream, and writes its errors."""

from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Channel
from rawproxy.llm.formats.chat.signatures import signature_slot
from rawproxy.llm.formats.common.encode import Block, BlockEncoder
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.request import Json
from rawproxy.wire import sse

MAX_REFUSAL_CHARS = 1000

# In each of these events, `%b` is replaced by a JSON string.
TEXT_EVENT = b'data: {"type":"delta","content":%b,"code":null}\n\n'
REASONING_EVENT = b'data: {"type":"delta","content":"","code":null,"reasoning":%b}\n\n'

_TEXT = Channel.TEXT
_REASONING = Channel.REASONING


def error_body(failure: Failure) -> tuple[str, bytes]:
    event = {"type": "error", "content": failure.message or failure.code, "code": failure.code}
    return "text/event-stream; charset=UTF-8", sse.event(dumps(event))


class UnifiedEncoder(BlockEncoder):
    __slots__ = ()
    kept_channels = (Channel.ARGUMENTS, Channel.REFUSAL)

    def _signs_calls(self) -> bool:
        return True

    def _opening(self) -> bytes:
        return b""

    def _start(self, block: Block) -> bytes:
        return b""

    def _piece(self, block: Block, text: bytes) -> bytes:
        if block.channel is _TEXT:
            return TEXT_EVENT % text
        if block.channel is _REASONING:
            return REASONING_EVENT % text
        return b""

    def _stop(self, block: Block) -> bytes:
        if block.call is None:
            return b""
        call = {"id": block.call.id, "name": block.call.name, "arguments": block.json()}
        call |= signature_slot(block.call.signature)
        return sse.event(dumps({"type": "delta", "content": "", "code": None, "tool_call": call}))

    def end(self) -> bytes:
        if words := "".join(block.text() for block in self._blocks if block.channel is Channel.REFUSAL):
            message = f"the model refused: {words[:MAX_REFUSAL_CHARS]}"
            raise Refused.of(Failure(Code.CONTENT_BLOCKED, message, log_message="the model refused"))
        if self._finish == "content_filter":
            raise Refused(Code.CONTENT_BLOCKED, "the vendor's content filter stopped the answer")
        return super().end()

    def _closing(self) -> bytes:
        return sse.event(dumps(self._document()))

    def _document(self) -> Json:
        usage = self._usage and {"input": self._usage.input, "output": self._usage.output}
        return {
            "type": "done",
            "content": "",
            "code": None,
            "finish": self._finish,
            "usage": usage,
            "target": self._target,
        }

    def _error(self, failure: Failure) -> bytes:
        return error_body(failure)[1]
