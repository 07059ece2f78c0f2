"""Where each form of body keeps the things that `adapt/fit.py` changes.

A path is dotted. `*` is each item of a list, and `*tool_use` each item of that type. Spaces separate several paths.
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
    fields: Mapping[str, str]  # Each field's path, by our name for it. An unlisted field is at `options` + its name.
    turns: str
    tools: str  # The path to the objects that hold a tool's name and schema.
    schema: str  # The path to the schema, from one of those objects.
    calls: str  # The path to the objects that hold an earlier call's name and arguments.
    arguments: str  # The member that holds the arguments, in one of those objects.
    names: str  # The paths to all other mentions of a tool's name.
    ids: str  # The paths to the ids of calls and of their results.
    options: str = ""
    lacks: tuple[str, ...] = ()  # The writer sets these fields, which the vendor lacks. `fit` removes them.
    system: str | None = None  # The path to the system prompt, or None if the prompt is one of the turns.
    assistant: str = "assistant"  # What the assistant's role is called.
    content: str = "content"  # The member of a turn that holds its blocks.
    bare_text: bool = True  # A turn's content may be a string in place of a list.
    text: Callable[[str], Json] = typed_text  # It makes a block of text.
    any_tool: Any = "auto"  # The `tool_choice` that lets the model decide. None means that the field is left out.
    has_json_mode: bool = True  # A request can ask for JSON without giving a schema.
    turn_rules: tuple[str, ...] = ()  # The rules in `adapt/turns.py` that hold for every model of this form.
    streaming: Json = field(default_factory=lambda: {"stream": True})  # The members that ask for a stream.
    streaming_path: str | None = None  # The path that asks for a stream, in a form whose body does not.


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
