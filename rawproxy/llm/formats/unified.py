"""/v1/stream: a chat-completions request in, and the unified events out."""

from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Channel
from rawproxy.llm.formats.chat import read_request as chat
from rawproxy.llm.formats.chat.write_request import signature_slot
from rawproxy.llm.formats.common.encode import Api, Block, BlockEncoder, Members, peek
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.request import Json
from rawproxy.wire import sse

MAX_REFUSAL_CHARS = 1000

_TEXT, _REASONING = Channel.TEXT, Channel.REASONING


def check(fields: Members) -> None:
    chat.check(fields)
    if peek(fields, "n").value not in (None, 1):
        raise peek(fields, "n").bad("must be 1, since the unified events carry one choice")
    for name in "audio", "functions":
        if peek(fields, name).value:
            raise peek(fields, name).bad("has no place in the unified events")
    for tool in peek(fields, "tools").each():
        if tool["type"].value == "custom":
            raise tool.bad("a free-text tool has no place in the unified events")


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
            return b'data: {"type":"delta","content":%b,"code":null}\n\n' % text
        if block.channel is _REASONING:
            return b'data: {"type":"delta","content":"","code":null,"reasoning":%b}\n\n' % text
        return b""

    def _stop(self, block: Block) -> bytes:
        if block.call is None:
            return b""
        call = {"id": block.call.id, "name": block.call.name, "arguments": block.json()}
        call |= signature_slot(block.call.signature)
        return sse.event(dumps({"type": "delta", "content": "", "code": None, "tool_call": call}))

    def end(self) -> bytes:
        if words := "".join(block.text() for block in self._blocks if block.channel is Channel.REFUSAL):
            raise Refused(Code.CONTENT_BLOCKED, f"the model refused: {words[:MAX_REFUSAL_CHARS]}")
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


API = Api("openai", check, chat.read, UnifiedEncoder, error_body, chat.scrub)
