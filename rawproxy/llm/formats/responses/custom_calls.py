"""Corrects the answer of a server that takes a custom tool, but calls it as if it were a function.

A custom tool takes free text, as Codex's `apply_patch` does. Its client has no function of that name, so it would
refuse the call.
"""

from collections.abc import Set
from typing import Any

from rawproxy.llm.events import Event, Frame
from rawproxy.llm.formats.common.decode import MAX_BLOCKS, Reading, count, made_frame, string
from rawproxy.llm.formats.responses.decode import ENDINGS
from rawproxy.llm.formats.responses.relay import ResponsesRelay
from rawproxy.llm.jsonio import dig, dumps, loads
from rawproxy.llm.request import Json

CUSTOM_CALLS = "custom_calls"  # The name of this correction in `adapted`.


def custom_tool_names(tools: Any) -> frozenset[str]:
    """Returns the names of a request's custom tools, except any name that a function also has."""
    listed = tools if isinstance(tools, list) else []
    listed = listed + [tool for each in listed if isinstance(inner := dig(each, ("tools",)), list) for tool in inner]
    named = [(tool.get("type"), tool["name"]) for tool in listed if isinstance(dig(tool, ("name",)), str)]
    return frozenset(name for kind, name in named if kind == "custom") - {
        name for kind, name in named if kind == "function"
    }


class CustomCallRelay(ResponsesRelay):
    """Relays a stream, turning function calls to custom tools into custom tool calls.

    Their input arrives wrapped in JSON, so it is sent in one piece once the call is whole.
    """

    __slots__ = ("_adapted", "_indexes", "_names")

    def __init__(self, reading: Reading, names: Set[str], adapted: list[str]) -> None:
        super().__init__(reading)
        self._names = names
        self._adapted = adapted
        self._indexes: set[int] = set()  # The output indexes of the calls that are being corrected.

    def _read_event(self, kind: str, frame: Frame) -> list[Event]:
        event = frame.json
        index = count(event, "output_index")
        if kind.startswith("response.function_call_arguments.") and index in self._indexes:
            return []
        items = event["response"].get("output") if kind in ENDINGS else [event.get("item")]
        if not _correct_all(items, self._names):
            return super()._read_event(kind, frame)
        frame.repaired = True
        if CUSTOM_CALLS not in self._adapted:
            self._adapted.append(CUSTOM_CALLS)
        if kind == "response.output_item.added" and len(self._indexes) < MAX_BLOCKS:
            self._indexes.add(index)
            event["item"]["input"] = ""
        before = _input_events(event) if kind == "response.output_item.done" else []
        return before + super()._read_event(kind, frame)


def response_with_custom_calls(body: bytes, names: Set[str]) -> bytes | None:
    """Returns a whole response with its function calls to custom tools corrected, or None if it has none."""
    response = loads(body)
    return dumps(response) if _correct_all(dig(response, ("output",)), names) else None


def _correct_all(items: Any, names: Set[str]) -> bool:
    """Turns each function call to a custom tool into a custom tool call, in place. Returns whether there was one."""
    calls = [item for item in (items if isinstance(items, list) else ()) if dig(item, ("type",)) == "function_call"]
    wrong = [call for call in calls if isinstance(call.get("name"), str) and call["name"] in names]
    for call in wrong:
        call.update(type="custom_tool_call", input=_free_text(call.pop("arguments", None) or ""))
    return bool(wrong)


def _free_text(arguments: Any) -> str:
    """Returns the text in a call's arguments. With no schema to follow, a model may put it under any name, or none."""
    try:
        value = loads(arguments.encode()) if isinstance(arguments, str) else arguments
    except ValueError:
        return string(arguments)
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("input")
    if isinstance(value, str):
        return value
    return arguments if isinstance(arguments, str) else dumps(arguments).decode()


def _input_events(done: Json) -> list[Event]:
    item = done["item"]
    position = {name: count(done, name) for name in ("output_index", "sequence_number")} | {"item_id": item.get("id")}
    events = [
        {"type": "response.custom_tool_call_input.delta", "delta": item["input"]},
        {"type": "response.custom_tool_call_input.done", "input": item["input"]},
    ]
    return [made_frame(event | position, event["type"]) for event in events]
