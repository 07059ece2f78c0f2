"""Recognises a stream's format from its events, and finds the text and the ending in them.

The gateway's decoders are not used, as they must be told the format and they stop at the first bad frame. The probe
does not know the format and has to keep listening, so it only looks values up by path.
"""

from collections.abc import Iterator
from typing import Any

from rawproxy.llm.formats.common.description import Format
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.profile import StreamSpec

_UNIFIED = Format(
    "unified",
    marks=("code=None",),
    needs="type",
    text=("content", "reasoning"),
    ends=("type=done",),
    other=("tool_call",),
    only_if=("type=delta",),
)
FORMATS = (*(dialect.format for dialect in DIALECTS.values() if dialect.format), _UNIFIED)
PLAIN = Format("plain", text=("text", "content", "delta", "token", "token.text", "message", "data"))


def recognise(document: Any) -> Format | None:
    for candidate in FORMATS:
        if passes(document, candidate.marks) and candidate.needs in (None, *document):
            return candidate
    return None


def custom(spec: StreamSpec) -> Format:
    """Returns the format that a provider's `stream` settings describe."""
    text = ".".join(map(str, spec.text))
    return Format(
        "custom",
        marks=(text,) if spec.done_event or spec.done_data or spec.done_field else (),
        text=(text,),
        ends=(".".join(map(str, spec.done_field)),) if spec.done_field else (),
        end_event=spec.done_event,
        end_data=spec.done_data or PLAIN.end_data,
        may_repeat=spec.cumulative,
    )


def text_in(document: Any, paths: tuple[str, ...]) -> str | None:
    """Joins the strings at these dotted paths. Returns None if no path leads to a string."""
    found = [value for path in paths for value in _values(document, path.split(".")) if isinstance(value, str)]
    return "".join(found) if found else None


def passes(document: Any, tests: tuple[str, ...]) -> bool:
    """Returns whether any test holds. A test is `PATH`, `PATH=VALUE` or `PATH=PREFIX*`; a bare path must be truthy."""
    for test in tests:
        path, _, pattern = test.partition("=")
        if any(_fits(value, pattern) for value in _values(document, path.split("."))):
            return True
    return False


def _fits(value: Any, pattern: str) -> bool:
    if not pattern:
        return bool(value) and value != "null"  # DashScope writes the string "null" to mean "not finished".
    text = "" if isinstance(value, dict | list) else str(value)
    return text.startswith(pattern[:-1]) if pattern.endswith("*") else text == pattern


def _values(value: Any, steps: list[str]) -> Iterator[Any]:
    if not steps:
        yield value
    elif isinstance(value, dict) and steps[0] in value:
        yield from _values(value[steps[0]], steps[1:])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if steps[0] in ("*", str(index)):
                yield from _values(item, steps[1:])
