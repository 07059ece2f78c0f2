"""Converts between a whole message and the events that would have streamed it."""

from rawproxy.llm.jsonio import dumps, loads
from rawproxy.llm.request import Json

_ENDING = ("stop_reason", "stop_sequence", "stop_details")


def events_of(message: Json) -> list[Json] | None:
    """Returns the events that would have streamed a whole message, or None if `message` is not one."""
    if message.get("type", "message") != "message" or not isinstance(message.get("content"), list):
        return None
    ending = {name: message[name] for name in _ENDING if name in message}
    ending["stop_reason"] = ending.get("stop_reason") or "end_turn"
    usage = message.get("usage") or {"input_tokens": 0, "output_tokens": 0}
    opening: Json = message | dict.fromkeys(ending) | {"type": "message", "content": [], "usage": usage}
    events: list[Json] = [{"type": "message_start", "message": opening}]
    for index, block in enumerate(message["content"]):
        emptied, deltas = _split_block(block)
        events.append({"type": "content_block_start", "index": index, "content_block": block | emptied})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    return [*events, {"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Returns the members that a block starts with empty, and the deltas that fill them."""
    if block["type"] == "text":
        citations = [{"type": "citations_delta", "citation": each} for each in block.get("citations") or ()]
        emptied: Json = {"text": "", "citations": []} if citations else {"text": ""}
        return emptied, [*citations, {"type": "text_delta", "text": block["text"]}]
    if block["type"] == "thinking":
        thinking = {"type": "thinking_delta", "thinking": block["thinking"]}
        signature = {"type": "signature_delta", "signature": block.get("signature") or ""}
        return {"thinking": "", "signature": ""}, [thinking, signature]
    if "input" in block:
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": dumps(block["input"]).decode()}]
    return {}, []


def message_of(events: list[Json]) -> Json:
    """Adds up the events of a stream that ended properly."""
    message: Json = {"type": "message", "role": "assistant"}
    blocks: dict[int, Json] = {}
    pieces: dict[tuple[int, str], list[str]] = {}  # The deltas' texts, by block index and member name.
    for event in events:
        match event.get("type"):
            case "message_start":
                message = event["message"] | message
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "content_block_delta" if "citation" in event["delta"]:
                block = blocks[event["index"]]
                block["citations"] = [*(block.get("citations") or ()), event["delta"]["citation"]]
            case "content_block_delta":
                for name, text in event["delta"].items():
                    if name != "type" and isinstance(text, str):
                        pieces.setdefault((event["index"], name), []).append(text)
            case "message_delta":
                counts = {name: value for name, value in (event.get("usage") or {}).items() if value}
                message |= event["delta"] | {"usage": {"output_tokens": 0} | (message.get("usage") or {}) | counts}
    for (index, name), texts in pieces.items():
        block = blocks.setdefault(index, {"type": name})
        if name == "partial_json":
            block["input"] = _arguments("".join(texts), message.get("stop_reason")) or block.get("input") or {}
        else:
            block[name] = (block.get(name) or "") + "".join(texts)
    return message | {"content": list(blocks.values())}


def _arguments(text: str, stop_reason: str | None) -> object:
    """Parses a call's arguments.

    Returns None if the token limit cut them short, as Anthropic then leaves them empty.
    """
    try:
        return loads(text.encode(errors="backslashreplace") or b"{}")
    except ValueError:
        if stop_reason == "max_tokens":
            return None
        raise
