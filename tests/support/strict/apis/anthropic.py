"""Anthropic's Messages API."""

import json

from tests.support.strict.apis.common import event, new_id
from tests.support.strict.conversation import Tool
from tests.support.strict.rules.common import blocks
from tests.support.strict.script import Call, Search, Thought, pieces
from tests.support.strict.signatures import sign


def read(conversation):
    body = conversation.body
    conversation.said("system", body.get("system"))
    for tool in body.get("tools", ()):
        if "input_schema" in tool:
            conversation.tools.append(Tool(tool["name"], tool.get("description", ""), tool["input_schema"]))
        conversation.can_search |= (tool.get("type") or "").startswith("web_search")
    for message in body["messages"]:
        for block in blocks(message["content"]):
            if block["type"] == "tool_use":
                conversation.called(block["id"], block["name"], block["input"])
            elif block["type"] == "tool_result":
                conversation.returned(block["tool_use_id"], block.get("content"))
            elif block["type"] == "thinking":
                conversation.thoughts.append(block["thinking"])
        conversation.said(message["role"], message["content"])


def models(names):
    data = [{"type": "model", "id": n, "display_name": n, "created_at": "2026-01-01T00:00:00Z"} for n in names]
    return {"data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]}


def count(tokens):
    return {"input_tokens": tokens}


def whole(conversation, answer):
    if conversation.body.get("thinking", {}).get("type") == "enabled":
        answer = answer.thoughtful()
    usage = answer.usage
    searches = len(answer.all(Search))
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": conversation.model,
        "content": [block for part, source in answer.with_sources() for block in _blocks(part, source)],
        "stop_reason": "max_tokens" if answer.finish == "length" else "tool_use" if answer.all(Call) else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input - usage.cached - usage.cache_write,
            "cache_creation_input_tokens": usage.cache_write,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.output,
            **({"server_tool_use": {"web_search_requests": searches, "web_fetch_requests": 0}} if searches else {}),
        },
    }


def _blocks(part, source):
    if isinstance(part, Thought):
        yield {"type": "thinking", "thinking": part.text, "signature": sign("anthropic", part.text)}
    elif isinstance(part, Call):
        yield {"type": "tool_use", "id": part.id or new_id("toolu_"), "name": part.name, "input": part.arguments}
    elif isinstance(part, Search):
        use = new_id("srvtoolu_")
        found = {
            "type": "web_search_result",
            "url": part.url,
            "title": part.title,
            "encrypted_content": sign("anthropic"),
        }
        yield {"type": "server_tool_use", "id": use, "name": "web_search", "input": {"query": part.query}}
        yield {"type": "web_search_tool_result", "tool_use_id": use, "content": [found]}
    elif source:
        place = {"url": source.url, "title": source.title, "cited_text": part, "encrypted_index": sign("anthropic")}
        yield {"type": "text", "text": part, "citations": [{"type": "web_search_result_location", **place}]}
    else:
        yield {"type": "text", "text": part}


def frames(conversation, answer):
    message = whole(conversation, answer)
    opening = message | {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": opening}, {"type": "ping"}]
    for index, block in enumerate(message["content"]):
        empty = {"text": "", "thinking": "", "signature": "", "input": {}, "citations": []}
        start = {name: empty.get(name, value) for name, value in block.items()}
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in _deltas(block)]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    events += [{"type": "message_delta", "delta": ending, "usage": message["usage"]}, {"type": "message_stop"}]
    return [event(each) for each in events]


def _deltas(block):
    yield from ({"type": "citations_delta", "citation": each} for each in block.get("citations", ()))
    for member in ("text", "thinking"):
        yield from ({"type": f"{member}_delta", member: piece} for piece in pieces(block.get(member, "")))
    if "signature" in block:
        yield {"type": "signature_delta", "signature": block["signature"]}
    if "input" in block:
        for piece in ["", *pieces(json.dumps(block["input"]) if block["input"] else "")]:
            yield {"type": "input_json_delta", "partial_json": piece}
