"""Converts between a whole chat completion and the chunks that would have streamed it."""

from io import StringIO
from typing import Any

from rawproxy.llm.request import Json

CHUNK = "chat.completion.chunk"

# The strings in these members are concatenated across chunks. Any other string replaces the one before it.
_GROWING = frozenset(
    (
        "content",
        "refusal",
        "reasoning",
        "reasoning_content",
        "reasoning_text",
        "arguments",
        "input",
        "text",
        "summary",
        "data",
        "transcript",
    )
)
_PADDING = ("obfuscation", "p")


def chunks_of(completion: Json, is_bare: bool) -> list[Json] | None:
    """Returns the chunks that would have streamed a whole completion, or None if `completion` is not one.

    `is_bare` says that it came as plain JSON. Inside an event, it counts as whole only if each choice has a finish
    reason.
    """
    choices = completion.get("choices")
    if not choices or "message" not in choices[0]:
        return None
    if not all(choice.get("message") and not choice.get("delta") for choice in choices):
        return None
    if not is_bare and not all(choice.get("finish_reason") for choice in choices):
        return None
    head = {name: value for name, value in completion.items() if name not in ("choices", "usage")} | {"object": CHUNK}
    openings = []
    endings: list[Json] = []
    for index, choice in enumerate(choices):
        delta = choice.pop("message")
        choice.pop("text", None)
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
        reason = choice.get("finish_reason") or "stop"
        openings.append(head | {"choices": [choice | {"index": index, "delta": delta, "finish_reason": None}]})
        endings.append(head | {"choices": [{"index": index, "delta": {}, "finish_reason": reason}]})
    usage: list[Json] = [head | {"choices": [], "usage": completion["usage"]}] if completion.get("usage") else []
    return openings + endings + usage


def completion_of(chunks: list[Json]) -> Json:
    """Adds up chunks that have been corrected for relaying. Those of the older `/completions` have no delta."""
    completion: Json = {"id": "", "created": 0, "model": ""}
    choices: dict[int, Json] = {}
    for chunk in chunks:
        completion |= {name: value for name, value in chunk.items() if value and name not in _PADDING}
        for choice in chunk.get("choices") or ():
            _add(choices.setdefault(choice.get("index") or 0, {}), choice)
    choices = _with_strings(choices)
    for choice in choices.values():
        choice.setdefault("logprobs", None)
        if "delta" in choice:
            choice.pop("text", None)  # Some vendors repeat the delta's text here.
            choice["message"] = _message(choice.pop("delta"))
            completion["object"] = "chat.completion"
        has_calls = "tool_calls" in choice.get("message", ())
        choice["finish_reason"] = choice.get("finish_reason") or ("tool_calls" if has_calls else "stop")
    if not choices:
        raise ValueError("the stream had no choices")
    return completion | {"choices": [choices[index] for index in sorted(choices)]}


def _message(delta: Json) -> Json:
    message: Json = {"role": "assistant", "content": None} | delta
    calls = list(filter(None, message.pop("tool_calls", None) or ()))
    if calls:
        message["tool_calls"] = [{name: value for name, value in call.items() if name != "index"} for call in calls]
    return message


def _add(total: Json, part: Json) -> None:
    for name, value in part.items():
        if isinstance(value, dict):
            _add(total.setdefault(name, {}), value)
        elif isinstance(value, list):
            _add_items(total.setdefault(name, []), value)
        elif isinstance(value, str) and name in _GROWING:
            # A StringIO is used, since adding to a string would copy all the text so far for each token.
            total.setdefault(name, StringIO(newline="")).write(value)
        elif value is not None and (value != "" or name not in total):
            total[name] = value


def _with_strings(value: Any) -> Any:
    """Returns a copy in which each text that was being added up is a string."""
    if isinstance(value, dict):
        return {name: _with_strings(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_strings(each) for each in value]
    return value.getvalue() if isinstance(value, StringIO) else value


def _add_items(total: list[Any], items: list[Any]) -> None:
    """Adds `items` to `total`. An item is merged into the latest one with its index, unless their types differ."""
    for item in items:
        index = item.get("index") if isinstance(item, dict) else None
        earlier = (
            None if index is None else next((each for each in reversed(total) if each.get("index") == index), None)
        )
        if earlier is not None and item.get("type") in (None, earlier.get("type")):
            _add(earlier, item)
        elif index is not None:
            total.append({})
            _add(total[-1], item)
        else:
            total.append(item)
