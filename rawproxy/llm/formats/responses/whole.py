"""Converts between a whole response and the events that would have streamed it."""

from rawproxy.llm.jsonio import dumps
from rawproxy.llm.request import Json

# For each type of part: the family of the events that stream its text, and the member that holds that text.
_PARTS = {
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
    "reasoning_text": ("reasoning_text", "text"),
    "summary_text": ("reasoning_summary_text", "text"),
}
# For each list of parts: the family of the events that open and close a part, and the name of its index.
_LISTS = {"summary": ("reasoning_summary_part", "summary_index"), "content": ("content_part", "content_index")}
_CALLS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def events_of(response: Json) -> list[Json] | None:
    """Returns the events that would have streamed a whole response, or None if `response` is not one.

    The last event is named after the status, so a response that is still running gets no ending.
    """
    if response.get("type", "response") != "response" or not isinstance(response.get("output"), list):
        return None
    correct_response(response)
    opening: Json = response | {"status": "in_progress", "output": [], "usage": None}
    events = [_event("created", response=opening), _event("in_progress", response=opening)]
    events += item_events(response)
    events.append(_event(response.get("status") or "completed", response=response))
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def correct_response(response: Json) -> bool:
    """Corrects a whole response in place. Returns whether it had to."""
    corrected = [correct_item(item) for item in response.get("output") or () if isinstance(item, dict)]
    return any(corrected)


def correct_item(item: Json) -> bool:
    """Makes a call's arguments text, where a server sends an object. Returns whether it had to."""
    if item.get("type") != "function_call" or not isinstance(item.get("arguments"), dict):
        return False
    item["arguments"] = dumps(item["arguments"]).decode()
    return True


def item_events(response: Json) -> list[Json]:
    return [event for index, item in enumerate(response["output"]) for event in _events_of_item(index, item)]


def _event(kind: str, **members: object) -> Json:
    return {"type": f"response.{kind}", **members}


def _events_of_item(index: int, item: Json) -> list[Json]:
    position = {"item_id": item.get("id"), "output_index": index}
    emptied: Json = {"status": "in_progress"} if "status" in item else {}
    events = []
    if item["type"] in _CALLS:
        family, member = _CALLS[item["type"]]
        emptied[member] = ""
        events.append(_event(f"{family}.delta", **position, delta=item[member]))
        events.append(_event(f"{family}.done", **position, name=item.get("name"), **{member: item[member]}))
    elif item["type"] in ("message", "reasoning"):
        for name, (family, index_name) in _LISTS.items():
            for at, part in enumerate(item.get(name) or ()):
                emptied[name] = []
                events += _part_events(family, position | {index_name: at}, part)
    added = _event("output_item.added", output_index=index, item=item | emptied)
    return [added, *events, _event("output_item.done", output_index=index, item=item)]


def _part_events(part_family: str, position: Json, part: Json) -> list[Json]:
    emptied = {}
    events = []
    if part["type"] in _PARTS:
        family, member = _PARTS[part["type"]]
        emptied[member] = ""
        logprobs = {"logprobs": part.get("logprobs") or []} if family == "output_text" else {}
        events.append(_event(f"{family}.delta", **position, **logprobs, delta=part[member]))
        events.append(_event(f"{family}.done", **position, **logprobs, **{member: part[member]}))
    added = _event(f"{part_family}.added", **position, part=part | emptied)
    return [added, *events, _event(f"{part_family}.done", **position, part=part)]


def response_of(events: list[Json]) -> Json:
    """Returns the response in the last event. If a server left its items out, they come from the earlier events."""
    response: Json = events[-1]["response"]
    items = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    return response | {"output": response.get("output") or items or _unfinished_items(events)}


def _unfinished_items(events: list[Json]) -> list[Json]:
    """Adds up the messages and calls of a stream that never finished its items."""
    items: dict[int, Json] = {}
    texts: dict[int, list[str]] = {}
    for event in events:
        if event.get("type") == "response.output_item.added":
            items[event.get("output_index", 0)] = event["item"] | {"status": "completed"}
        elif event.get("type") in ("response.output_text.delta", "response.function_call_arguments.delta"):
            texts.setdefault(event.get("output_index", 0), []).append(event["delta"])
    for index, pieces in texts.items():
        text = "".join(pieces)
        part = {"type": "output_text", "text": text, "annotations": []}
        items[index] |= {"content": [part]} if items[index]["type"] == "message" else {"arguments": text}
    return list(items.values())
