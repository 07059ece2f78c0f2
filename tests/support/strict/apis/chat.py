"""Chat completions."""

import json

from tests.support.strict.apis.common import new_id
from tests.support.strict.conversation import Tool, parsed
from tests.support.strict.script import Call, Thought, pieces
from tests.support.strict.signatures import sign
from tests.support.vendor import DONE, sse

# The member that holds a vendor's reasoning, where that is not `reasoning_content`. None: it shows none.
REASONING = {
    **dict.fromkeys(("openai", "azure", "gemini", "mistral")),
    **dict.fromkeys(("groq", "openrouter", "vllm", "cerebras", "together"), "reasoning"),
}
WANT_REASONING_BACK = ("deepseek", "kimi")


def read(conversation):
    body = conversation.body
    conversation.can_search = body.get("web_search_options") is not None or bool(body.get("enable_search"))
    for tool in body.get("tools") or ():
        if spec := tool.get("function") or tool.get("custom"):
            offered = Tool(spec["name"], spec.get("description", ""), spec.get("parameters"), None, "custom" in tool)
            conversation.tools.append(offered)
    for message in body["messages"]:
        if message["role"] == "tool":
            conversation.returned(message["tool_call_id"], message["content"])
            continue
        conversation.thoughts += filter(None, [message.get("reasoning_content") or message.get("reasoning")])
        conversation.said(message["role"], message.get("content"))
        for call in message.get("tool_calls") or ():
            spec = call[call["type"]]
            conversation.called(
                call["id"], spec["name"], spec["input"] if "input" in spec else parsed(spec["arguments"])
            )


def models(names):
    return {"object": "list", "data": [{"id": n, "object": "model", "created": 1, "owned_by": "system"} for n in names]}


def whole(conversation, answer):
    choice = {"index": 0, "message": _message(conversation, answer), "logprobs": None, "finish_reason": _finish(answer)}
    return _envelope(conversation, "chat.completion") | {"choices": [choice], "usage": _usage(conversation, answer)}


def frames(conversation, answer):
    envelope = _envelope(conversation, "chat.completion.chunk")
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in _deltas(_message(conversation, answer))]
    choices.append({"index": 0, "delta": {}, "finish_reason": _finish(answer)})
    chunks = [envelope | {"choices": [choice]} for choice in choices]
    if (conversation.body.get("stream_options") or {}).get("include_usage"):
        chunks.append(envelope | {"choices": [], "usage": _usage(conversation, answer)})
    elif conversation.vendor in ("deepseek", "kimi", "mistral", "groq", "openrouter"):  # These send usage unasked.
        chunks[-1]["usage"] = _usage(conversation, answer)
    return [*map(sse, chunks), DONE]


def _envelope(conversation, kind):
    return {"id": new_id("chatcmpl-"), "object": kind, "created": 1, "model": conversation.model}


def _finish(answer):
    return "tool_calls" if answer.all(Call) and answer.finish == "stop" else answer.finish


def _message(conversation, answer):
    if conversation.vendor in WANT_REASONING_BACK and answer.all(Call):
        answer = answer.thoughtful()
    message = {"role": "assistant"}
    text = ""
    notes = []
    if answer.all(Thought) and (member := REASONING.get(conversation.vendor, "reasoning_content")):
        message[member] = "".join(thought.text for thought in answer.all(Thought))
    for part, source in answer.with_sources():
        if source:
            span = {"start_index": len(text), "end_index": len(text + part)}
            notes.append({"type": "url_citation", "url_citation": {"url": source.url, "title": source.title, **span}})
        text += part if isinstance(part, str) else ""
    calls = [_call(conversation, call, at) for at, call in enumerate(answer.all(Call))]
    lists = {"annotations": notes, "tool_calls": calls}
    return message | {"content": text or (None if calls else "")} | {name: each for name, each in lists.items() if each}


def _call(conversation, call, at):
    ids = {"kimi": f"functions.{call.name}:{len(conversation.calls) + at}", "mistral": new_id("", 9)}
    written = {"id": call.id or ids.get(conversation.vendor) or new_id("call_")}
    if conversation.vendor == "gemini" and at == 0:
        written["extra_content"] = {"google": {"thought_signature": sign("gemini")}}
    if isinstance(call.arguments, str):
        return written | {"type": "custom", "custom": {"name": call.name, "input": call.arguments}}
    return written | {"type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}


def _deltas(message):
    yield {"role": "assistant", "content": ""}
    for member in ("reasoning_content", "reasoning", "content"):
        yield from ({member: piece} for piece in pieces(message.get(member) or ""))
    if "annotations" in message:
        yield {"annotations": message["annotations"]}
    for index, call in enumerate(message.get("tool_calls", ())):
        kind = call["type"]
        member = "arguments" if kind == "function" else "input"
        yield {"tool_calls": [{"index": index, **call, kind: call[kind] | {member: ""}}]}
        yield from ({"tool_calls": [{"index": index, kind: {member: piece}}]} for piece in pieces(call[kind][member]))


def _usage(conversation, answer):
    usage = answer.usage
    counts = {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
    if conversation.vendor == "deepseek":
        counts |= {"prompt_cache_hit_tokens": usage.cached, "prompt_cache_miss_tokens": usage.input - usage.cached}
    return counts
