"""Mocks of the dialects that have no strict one. They check a request's types alone, and take the same scripts."""

import json

from tests.llm.vendor_types import CHECKS
from tests.support import eventstream
from tests.support.strict import Call, Thought
from tests.support.vendor import Vendor, error, sse, stream


class TypedVendor(Vendor):
    content_type = "text/event-stream"

    def __init__(self):
        self.refused = []
        self._faults = []
        self._answer = None
        super().__init__()

    def answers(self, answer):
        """Takes an Answer, or a function that makes one from the request's body."""
        self._answer = answer

    def fails(self, *faults):
        """Makes the next requests fail, one for each fault. Whatever the fault, it is played as a 500."""
        self._faults = list(faults)

    def _play(self, peer, request):
        try:
            self.check(request.json)
        except Exception as refusal:  # Each vendor's SDK has its own class of error.
            self.refused.append(refusal)
            self.plays(error(400, str(refusal)))
        else:
            frames = self.frames(self._answer(request.body) if callable(self._answer) else self._answer)
            self.plays(
                error(500) if self._faults and self._faults.pop() else stream(*frames, content_type=self.content_type)
            )
        super()._play(peer, request)


def _has_call(answer):
    return any(isinstance(part, Call) for part in answer.parts)


def _message(part, thought_name, call):
    if isinstance(part, Call):
        return {"content": "", "tool_calls": [call]}
    return {"content": "", thought_name: part.text} if isinstance(part, Thought) else {"content": part}


class Ollama(TypedVendor):
    content_type = "application/x-ndjson"
    check = staticmethod(CHECKS["ollama"])

    def frames(self, answer):
        for part in answer.parts:
            call = isinstance(part, Call) and {"function": {"name": part.name, "arguments": part.arguments}}
            yield json.dumps({"message": _message(part, "thinking", call), "done": False}).encode() + b"\n"
        yield b'{"message": {"content": ""}, "done": true, "done_reason": "stop", "eval_count": 9}\n'


class DashScope(TypedVendor):
    """DashScope's own API, which numbers each turn's tool calls from 0 again."""

    check = staticmethod(CHECKS["dashscope"])

    def frames(self, answer):
        for at, part in enumerate(answer.parts):
            function = isinstance(part, Call) and {"name": part.name, "arguments": json.dumps(part.arguments)}
            call = {"index": at, "id": f"call_{at}", "function": function}
            yield sse({"output": {"choices": [{"message": _message(part, "reasoning_content", call)}]}})
        usage = {"input_tokens": 9, "output_tokens": 9}
        reason = "tool_calls" if _has_call(answer) else "stop"
        yield sse({"output": {"choices": [{"message": {}, "finish_reason": reason}]}, "usage": usage})


class Bedrock(TypedVendor):
    content_type = eventstream.CONTENT_TYPE

    def check(self, body):
        from botocore.session import Session
        from botocore.validate import validate_parameters

        self._shape = getattr(self, "_shape", None) or Session().get_service_model("bedrock-runtime").shape_for(
            "ConverseRequest"
        )
        validate_parameters(body | {"modelId": "model"}, self._shape)

    def frames(self, answer):
        yield eventstream.event("messageStart", role="assistant")
        for at, part in enumerate(answer.parts):
            if isinstance(part, Call):
                start = {"toolUse": {"toolUseId": f"tooluse_{len(self.requests)}_{at}", "name": part.name}}
                yield eventstream.event("contentBlockStart", contentBlockIndex=at, start=start)
                delta = {"toolUse": {"input": json.dumps(part.arguments)}}
            else:
                delta = {"text": part} if isinstance(part, str) else {"reasoningContent": {"text": part.text}}
            yield eventstream.event("contentBlockDelta", contentBlockIndex=at, delta=delta)
            yield eventstream.event("contentBlockStop", contentBlockIndex=at)
        yield eventstream.event("messageStop", stopReason="tool_use" if _has_call(answer) else "end_turn")
        yield eventstream.event("metadata", usage={"inputTokens": 9, "outputTokens": 9, "totalTokens": 18})
