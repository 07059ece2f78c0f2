"""The request's settings, which every Response object repeats."""

from typing import Any

from rawproxy.llm.jsonio import dumps
from rawproxy.llm.node import Members, peek
from rawproxy.llm.request import Json

# The Open Responses specification requires these. The values are OpenAI's for a request that leaves them out.
_DEFAULTS: Json = {
    "background": False,
    "frequency_penalty": 0.0,
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "presence_penalty": 0.0,
    "prompt_cache_key": None,
    "reasoning": {"effort": None, "summary": None},
    "safety_identifier": None,
    "store": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1.0,
    "truncation": "disabled",
    "user": None,
}
_FUNCTION = {"description": None, "parameters": None, "strict": False}


def echoed_settings(fields: Members) -> bytes:
    """Returns the settings as the inside of a JSON object, which is compact to keep while the answer streams."""
    settings = _completed({name: peek(fields, name).value for name in _DEFAULTS}, _DEFAULTS)
    settings["reasoning"] = _completed(settings["reasoning"], _DEFAULTS["reasoning"])
    settings["text"] = text = _completed(settings["text"], _DEFAULTS["text"])
    if _is_of_type(text["format"], "json_schema"):
        text["format"] = _completed(text["format"], {"name": "answer", "description": None, "strict": False})
    if _is_of_type(settings["tool_choice"], "allowed_tools"):
        settings["tool_choice"] = _completed(settings["tool_choice"], {"mode": "auto"})
    if isinstance(tools := settings["tools"], list):
        settings["tools"] = [_completed(tool, _FUNCTION) if _is_of_type(tool, "function") else tool for tool in tools]
    return dumps(settings)[1:-1]


def _completed(given: Any, defaults: Json) -> Json:
    members = given if isinstance(given, dict) else {}
    return defaults | {name: value for name, value in members.items() if value is not None}


def _is_of_type(value: Any, kind: str) -> bool:
    return isinstance(value, dict) and value.get("type") == kind
