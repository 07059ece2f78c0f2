"""Cache marks in a translated request: the client's where the target has them, and ours where it needs some."""

from msgspec.structs import replace

from rawproxy.llm.request import CacheMark, Message, ModelRequest, Part
from rawproxy.llm.traits import Traits

MAX_MARKS = 4  # at Anthropic, Bedrock and OpenAI alike


def with_marks(request: ModelRequest, traits: Traits, automatic: bool) -> ModelRequest:
    marks = [tool.cache for tool in request.tools if tool.cache]
    marks += [part for message in request.messages for part in message.parts if isinstance(part, CacheMark)]
    if not marks:
        return _marked(request) if automatic and traits.cache_marks else request
    most = MAX_MARKS if traits.cache_marks or traits.cache_breakpoints else 0
    fitted = _fitted(marks, most)
    return request if fitted == marks else _remarked(request, fitted)


def _marked(request: ModelRequest) -> ModelRequest:
    """Writing a cache costs extra, so only what is likely to come again is marked."""
    answers = [at for at, message in enumerate(request.messages) if message.role == "assistant"]
    if not (request.tools or answers):
        return request
    ends = {0} if request.system() else set()
    if answers:
        # Also where the last request ended, since a vendor looks back only some twenty blocks from a mark.
        ends |= {answers[-1] - 1, len(request.messages) - 1}
    messages = [
        Message(message.role, [*message.parts, CacheMark()]) if at in ends else message
        for at, message in enumerate(request.messages)
    ]
    tools = request.tools[:-1] + [replace(tool, cache=CacheMark()) for tool in request.tools[-1:]]
    return replace(request, messages=messages, tools=tools, adapted=[*request.adapted, "cache_marks_added"])


def _fitted(marks: list[CacheMark], most: int) -> list[CacheMark | None]:
    """The last few, which cover the most. A long one may not follow a short one."""
    fitted: list[CacheMark | None] = [None] * max(len(marks) - most, 0)
    long = True
    for mark in marks[len(fitted) :]:
        long &= mark.long
        fitted.append(CacheMark(long))
    return fitted


def _remarked(request: ModelRequest, marks: list[CacheMark | None]) -> ModelRequest:
    coming = iter(marks)

    def remark(parts: list[Part]) -> list[Part]:
        return [new for part in parts if (new := next(coming) if isinstance(part, CacheMark) else part) is not None]

    tools = [replace(tool, cache=next(coming)) if tool.cache else tool for tool in request.tools]
    messages = [Message(message.role, remark(message.parts)) for message in request.messages]
    return replace(request, tools=tools, messages=messages)
