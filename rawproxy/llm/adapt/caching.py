"""Sets a translated request's cache marks: keeps the client's where the target takes them, or adds our own."""

from msgspec.structs import replace

from rawproxy.llm.adapt.target import TargetFacts
from rawproxy.llm.request import CacheMark, ModelRequest, parts_of

MAX_MARKS = 4  # Anthropic, Bedrock and OpenAI each allow this many cache marks in a request.


def set_cache_marks(request: ModelRequest, target: TargetFacts) -> None:
    traits = target.traits
    marks = [tool.cache for tool in request.tools if tool.cache]
    if request.has_marks():
        marks += [part for part in parts_of(request.messages) if type(part) is CacheMark]
    if marks:
        kept = _within_limit(marks, MAX_MARKS if traits.cache_marks or traits.cache_breakpoints else 0)
        if kept != marks:
            _replace_marks(request, kept)
    elif traits.cache_marks and target.may_add_cache_marks:
        _add_marks(request)


def _add_marks(request: ModelRequest) -> None:
    """Marks the tools, the system prompt and the latest turns.

    Writing a cache costs extra, so a first request with no tools, which may never be continued, gets no marks.
    """
    messages = request.messages
    last_answer = next((at for at in reversed(range(len(messages))) if messages[at].role == "assistant"), None)
    if not request.tools and last_answer is None:
        return
    ends = {0} if request.system() else set()
    if last_answer is not None:
        # The end of the previous request is marked too, since a vendor looks back only some twenty blocks from a mark.
        ends |= {last_answer - 1, len(messages) - 1}
    for at in ends - {-1}:
        messages[at].parts.append(CacheMark())
    if request.tools:
        request.tools[-1] = replace(request.tools[-1], cache=CacheMark())
    request.note("cache_marks_added")


def _within_limit(marks: list[CacheMark], most: int) -> list[CacheMark | None]:
    """Returns the marks with all but the last `most` replaced by None. The last marks cover the longest prefixes.

    Vendors refuse a long-lived mark after a short-lived one, so such a mark is made short-lived too.
    """
    kept: list[CacheMark | None] = [None] * max(len(marks) - most, 0)
    long = True
    for mark in marks[len(kept) :]:
        long &= mark.long
        kept.append(CacheMark(long))
    return kept


def _replace_marks(request: ModelRequest, marks: list[CacheMark | None]) -> None:
    """Replaces the request's marks with these, in order. None removes one."""
    coming = iter(marks)
    request.tools = [replace(tool, cache=next(coming)) if tool.cache else tool for tool in request.tools]
    for message in request.messages:
        if CacheMark in map(type, message.parts):
            parts = [next(coming) if isinstance(part, CacheMark) else part for part in message.parts]
            message.parts = [part for part in parts if part is not None]
