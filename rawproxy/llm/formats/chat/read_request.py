"""/v1/chat/completions: its requests. The answers are in `chat_encoder`."""

import re

from rawproxy.llm.formats.common.openai import read_audio, read_output
from rawproxy.llm.formats.common.read_request import (
    marked,
    read_mark,
    refuse_stored,
    result,
    strings,
    unknown,
    web_tool,
)
from rawproxy.llm.jsonio import dig
from rawproxy.llm.media import Media
from rawproxy.llm.node import JsonNode, Members, need_array, peek
from rawproxy.llm.request import ModelRequest, Part, Reasoning, ServerTool, ToolUse, free_text_arguments
from rawproxy.llm.tags import is_ours, tag_signature

_NAMES = {"output": "response_format"}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "user"}
_TOOL_TYPES = ("function", "custom")
_CHOICES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}  # `any` is Mistral's word
# Parts that hold a URL, in a member of the same name. All but the first are other vendors' additions.
_LINKS = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "document_url": "document",
    "file_url": "document",
}
_SEARCHES = ("web_search", "browser_search", "openrouter:web_search")


def check(fields: Members) -> None:
    need_array(fields, "messages")
    peek(fields, "stream_options")["include_usage"].get(bool)
    peek(fields, "n").get(int)


def read(body: JsonNode) -> ModelRequest:
    _refuse_other_answers(body)
    body.refuse("logit_bias", "functions", "function_call")
    stop = body["stop"]
    request = ModelRequest(
        _NAMES,
        parallel_tools=body["parallel_tool_calls"].get(bool),
        max_tokens=body["max_completion_tokens"].get(int) or body["max_tokens"].get(int),
        stop=[stop.value] if isinstance(stop.value, str) else strings(stop),
        output=read_output(body["response_format"], body["response_format"]["json_schema"]),
        temperature=body["temperature"].get(float),
        top_p=body["top_p"].get(float),
        seed=body["seed"].get(int),
        presence_penalty=body["presence_penalty"].get(float),
        frequency_penalty=body["frequency_penalty"].get(float),
        cache_key=body["prompt_cache_key"].get(str),
    )
    if body["logprobs"].value or body["top_logprobs"].value:
        request.logprobs = body["top_logprobs"].get(int) or 0
    _read_effort(request, body)
    for message in body["messages"].each():
        _read_message(request, message)
    request.add("user", marked([], body))
    _read_tools(request, body)
    _read_tool_choice(request, body["tool_choice"])
    return request


def refuse_extra_output(body: JsonNode) -> None:
    """Refuses what a stream of bare text cannot bring back."""
    body.refuse("logprobs", "top_logprobs")
    _refuse_other_answers(body)


def _refuse_other_answers(body: JsonNode) -> None:
    body.refuse("audio")
    if body["n"].get(int) not in (None, 1):
        raise body["n"].untranslatable()
    if body["modalities"].get(list) not in (None, [], ["text"]):
        raise body["modalities"].untranslatable()


def _read_effort(request: ModelRequest, body: JsonNode) -> None:
    """OpenRouter nests the effort, and clients that are written for it send it so."""
    nested = JsonNode(dig(body["reasoning"].value, ("effort",)), "reasoning.effort")
    request.set_effort(body["reasoning_effort"] if nested.value is None else nested)


def _read_message(request: ModelRequest, message: JsonNode) -> None:
    role = message["role"].one_of(_ROLES)
    parts = _read_content(message["content"], role)
    if role == "tool":
        parts = result(message["tool_call_id"], parts)
    elif role == "assistant":
        message.refuse("function_call", "audio")
        calls = [_read_call(call) for call in message["tool_calls"].each()]
        parts = [*_read_reasoning(message), *parts, message["refusal"].get(str) or "", *calls]
    elif message["content"].value is None:
        raise message["content"].bad("is required")
    request.add(_ROLES[role], marked(parts, message))


def _read_content(content: JsonNode, role: str) -> list[Part]:
    if isinstance(content.value, str):
        return [content.value]
    return [each for part in content.each() for each in marked([_read_part(part, role)], part)]


def _read_part(part: JsonNode, role: str) -> Part:
    kind = part.string("type")
    inner = part[kind]
    if kind in ("text", "refusal"):
        return inner.need(str)
    if kind == "thinking" and role == "assistant":  # Mistral's
        pieces = [inner.value] if isinstance(inner.value, str) else [each.string("text") for each in inner.each()]
        return Reasoning("".join(pieces))
    if role in ("user", "tool"):
        if kind in _LINKS:
            return Media.at(inner if isinstance(inner.value, str) else inner["url"], _LINKS[kind])
        if kind == "input_audio":
            return read_audio(inner)
        if kind == "file":
            refuse_stored(inner, file_id="file")
            return Media.file(inner["file_data"], inner["filename"].get(str))
    raise unknown(part, kind)


def _read_tools(request: ModelRequest, body: JsonNode) -> None:
    for tool in body["tools"].each():
        kind = tool["type"].get(str) or "function"
        if kind in _TOOL_TYPES:
            added = request.add_tool(tool[kind], tool[kind]["parameters"] if kind == "function" else None)
            added.cache = read_mark(tool)
        else:
            request.server_tools.append(ServerTool("web_search" if kind in _SEARCHES else kind, tool.path))
    if (options := body["web_search_options"]).value is not None:
        request.server_tools.append(web_tool("web_search", options, options, options["user_location"]["approximate"]))


def _read_reasoning(message: JsonNode) -> list[Part]:
    """Chat has one text for all of a turn's reasoning, so each signature says how much of that is its own.

    A signature is good for its exact text only, and some accumulators keep just the last delta of it.
    """
    if not any(map(message.has, ("reasoning_content", "reasoning", "reasoning_details"))):
        return []
    text = message["reasoning_content"].get(str) or message["reasoning"].get(str) or ""
    details = [detail["data"].value for detail in message["reasoning_details"].each()]
    signed = [found for data in details if is_ours(data) and (found := re.fullmatch(r"(.*)~([0-9]{1,9})", data))]
    if not text and not signed:  # OpenRouter may give the text here alone
        text = "".join(detail["text"].get(str) or "" for detail in message["reasoning_details"].each())
    whole = sum(int(found[2]) for found in signed) == len(text)
    parts: list[Part] = [] if whole else [Reasoning(text)]
    start = 0
    for found in signed:
        end = start + int(found[2])
        parts.append(Reasoning(text[start:end] if whole else "", found[1]))
        start = end
    return parts


def _read_call(call: JsonNode) -> ToolUse:
    call_id = call.string("id")
    if call["type"].value == "custom":
        spec, source = call["custom"], call["custom"]["input"]
        arguments = free_text_arguments(source.need(str))
    else:
        spec, source = call["function"], call["function"]["arguments"]
        arguments = source.get(str) or ""
    signature = call["extra_content"]["google"]["thought_signature"].get(str) if call.has("extra_content") else None
    if signature and not is_ours(signature):
        signature = tag_signature("google", signature)  # relayed from Google's own chat endpoint
    return ToolUse(call_id, spec["name"].name(), arguments, source.path, signature)


def _read_tool_choice(request: ModelRequest, choice: JsonNode) -> None:
    if isinstance(choice.value, str):
        request.tool_choice = _CHOICES[choice.one_of(_CHOICES)]
    elif choice.value is not None:
        kind = choice["type"].one_of((*_TOOL_TYPES, "allowed_tools"))
        if kind == "allowed_tools":
            request.tool_choice = choice[kind]["mode"].one_of(("auto", "required"))
            request.allow_only(
                tool[tool["type"].one_of(_TOOL_TYPES)].string("name") for tool in choice[kind]["tools"].each()
            )
        else:
            request.tool_choice, request.forced_tool = "required", choice[kind].string("name")
