"""OpenAI's Responses API."""

import json

from tests.support.strict.apis import chat
from tests.support.strict.apis.common import event, new_id
from tests.support.strict.conversation import Tool, parsed, text_of
from tests.support.strict.rules.responses import items_of
from tests.support.strict.script import Search, Thought, pieces
from tests.support.strict.signatures import sign

# By type of item: the member that is streamed, and the name of its events.
STREAMED = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
# The same for items with parts: the list, its index, and the names of a part's events and of its text's.
PARTED = {
    "message": ("content", "content_index", "content_part", "output_text"),
    "reasoning": ("summary", "summary_index", "reasoning_summary_part", "reasoning_summary_text"),
}

models = chat.models


def read(conversation):
    conversation.said("system", conversation.body.get("instructions"))
    _offer(conversation, conversation.body.get("tools") or ())
    for item in items_of(conversation.body):
        match item["type"]:
            case "message":
                conversation.said(item["role"], item["content"])
            case "function_call":
                conversation.called(item["call_id"], item["name"], parsed(item["arguments"]))
            case "custom_tool_call":
                conversation.called(item["call_id"], item["name"], item["input"])
            case "function_call_output" | "custom_tool_call_output":
                conversation.returned(item.get("call_id"), item["output"])
            case "reasoning":
                conversation.thoughts.append(text_of(item["summary"]))
            case "additional_tools" | "tool_search_output":
                _offer(conversation, item["tools"])


def _offer(conversation, tools, namespace=None):
    for tool in tools:
        if tool["type"] == "namespace":
            _offer(conversation, tool["tools"], tool["name"])
        elif tool["type"] in ("function", "custom"):
            about = tool.get("description") or ""
            free_text = tool["type"] == "custom"
            conversation.tools.append(Tool(tool["name"], about, tool.get("parameters"), namespace, free_text))
        conversation.can_search |= tool["type"].startswith("web_search")


def count(tokens):
    return {"object": "response.input_tokens", "input_tokens": tokens}


def whole(conversation, answer):
    body = conversation.body
    usage = answer.usage
    complete = answer.finish == "stop"
    if any(item["type"] == "compaction_trigger" for item in items_of(body)):
        output = [{"type": "compaction", "id": new_id("cmp_"), "encrypted_content": sign(conversation.vendor)}]
    else:
        output = [_item(conversation, part, source) for part, source in answer.with_sources()]
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": 1,
        "model": conversation.model,
        "status": "completed" if complete else "incomplete",
        "error": None,
        "incomplete_details": None if complete else {"reason": "max_output_tokens"},
        "output": output,
        "parallel_tool_calls": body.get("parallel_tool_calls", True),
        "tool_choice": body.get("tool_choice", "auto"),
        "tools": body.get("tools", []),
        "usage": {
            "input_tokens": usage.input,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.input + usage.output,
        },
    }


def _item(conversation, part, source):
    if isinstance(part, Thought):
        summary = [{"type": "summary_text", "text": part.text}] if part.text else []
        asked = "reasoning.encrypted_content" in (conversation.body.get("include") or ())
        encrypted = {"encrypted_content": sign(conversation.vendor)} if asked else {}
        return {"type": "reasoning", "id": new_id("rs_"), "summary": summary, **encrypted}
    if isinstance(part, Search):
        action = {"type": "search", "query": part.query, "sources": [{"type": "url", "url": part.url}]}
        return {"type": "web_search_call", "id": new_id("ws_"), "status": "completed", "action": action}
    if isinstance(part, str):
        span = {"type": "url_citation", "start_index": 0, "end_index": len(part)}
        notes = [span | {"url": source.url, "title": source.title}] if source else []
        content = [{"type": "output_text", "text": part, "annotations": notes, "logprobs": []}]
        return {"type": "message", "id": new_id("msg_"), "status": "completed", "role": "assistant", "content": content}
    call = {"status": "completed", "call_id": part.id or new_id("call_"), "name": part.name}
    call |= {"namespace": part.namespace} if part.namespace else {}
    if isinstance(part.arguments, str):
        return {"type": "custom_tool_call", "id": new_id("ctc_"), **call, "input": part.arguments}
    return {"type": "function_call", "id": new_id("fc_"), **call, "arguments": json.dumps(part.arguments)}


def frames(conversation, answer):
    response = whole(conversation, answer)
    opening = {
        "response": response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    }
    events = [("created", opening), ("in_progress", opening)]
    for index, item in enumerate(response["output"]):
        events.append(("output_item.added", {"output_index": index, "item": _emptied(item)}))
        events += [(name, {"item_id": item["id"], "output_index": index, **rest}) for name, rest in _filling(item)]
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append((response["status"], {"response": response}))
    return [event({"type": f"response.{name}", "sequence_number": n, **rest}) for n, (name, rest) in enumerate(events)]


def _emptied(item):
    empty = {"status": "in_progress", "content": [], "summary": [], "arguments": "", "input": ""}
    return {name: empty.get(name, value) for name, value in item.items()}


def _filling(item):
    if item["type"] in STREAMED:
        member, name = STREAMED[item["type"]]
        yield from ((f"{name}.delta", {"delta": piece}) for piece in pieces(item[member]))
        yield f"{name}.done", {member: item[member], **({"name": item["name"]} if member == "arguments" else {})}
    elif item["type"] in PARTED:
        member, index, *names = PARTED[item["type"]]
        for at, part in enumerate(item[member]):
            yield from ((name, {index: at, **rest}) for name, rest in _part_filling(part, *names))
    elif item["type"] == "web_search_call":
        yield from ((f"web_search_call.{stage}", {}) for stage in ("in_progress", "searching", "completed"))


def _part_filling(part, part_name, text_name):
    logprobs = {"logprobs": []} if "logprobs" in part else {}
    yield f"{part_name}.added", {"part": part | {"text": ""} | ({"annotations": []} if logprobs else {})}
    yield from ((f"{text_name}.delta", {"delta": piece, **logprobs}) for piece in pieces(part["text"]))
    for at, note in enumerate(part.get("annotations", ())):
        yield "output_text.annotation.added", {"annotation_index": at, "annotation": note}
    yield f"{text_name}.done", {"text": part["text"], **logprobs}
    yield f"{part_name}.done", {"part": part}
