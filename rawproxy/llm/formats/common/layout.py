"""Where a form of body keeps the things that adaptations change.

A path is dotted. `*` is each item of a list, and `*tool_use` each item of that type. Spaces part several paths.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rawproxy.llm.request import Json


def typed_text(text: str) -> Json:
    return {"type": "text", "text": text}


def untyped_text(text: str) -> Json:
    return {"text": text}


@dataclass(frozen=True, slots=True)
class Layout:
    fields: Mapping[str, str]  # by our name for each. One that is not listed has that name, after `options`.
    turns: str
    tools: str  # the objects that hold a tool's name and schema
    schema: str  # in one of those
    calls: str  # the objects that hold an earlier call's name and arguments
    arguments: str  # in one of those
    names: str  # the other places that name a tool
    ids: str  # of calls and their results
    options: str = ""
    lacks: tuple[str, ...] = ()  # fields that a writer sets, though the form has no place for them
    system: str | None = None  # None where the system prompt is a turn
    assistant: str = "assistant"
    content: str = "content"
    bare_text: bool = True  # a turn's content may be a string
    text: Callable[[str], Json] = typed_text
    any_tool: Any = "auto"  # the `tool_choice` that leaves it to the model
    streaming: Json = field(default_factory=lambda: {"stream": True})
    streaming_path: str | None = None


def chat_layout(turns: str, options: str, text: Callable[[str], Json] = typed_text, **fields: str) -> Layout:
    return Layout(
        fields={
            "max_tokens": f"{options}max_tokens {options}max_completion_tokens",
            "effort": f"{options}reasoning_effort",
            "answer": f"{options}response_format",
            "answer_spec": f"{options}response_format.json_schema",
            "answer_schema": f"{options}response_format.json_schema.schema",
            **fields,
        },
        turns=turns,
        tools=f"{options}tools.*.function",
        schema="parameters",
        calls=f"{turns}.*.tool_calls.*.function",
        arguments="arguments",
        names=f"{options}tool_choice.function.name tool_choice.allowed_tools.tools.*.function.name {turns}.*.tool_name",
        ids=f"{turns}.*.tool_calls.*.id {turns}.*.tool_call_id",
        options=options,
        text=text,
    )
