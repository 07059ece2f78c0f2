"""Reads a chat completions request into the common one."""

import re
from typing import Any

from rawproxy.llm.formats.common.openai import read_audio, read_output
from rawproxy.llm.formats.common.read_request import (
    arguments_text,
    marked,
    message_content,
    read_mark,
    refuse_stored,
    result,
    strings,
    tool_call,
    unknown,
    web_tool,
)
from rawproxy.llm.jsonio import dig
from rawproxy.llm.media import Media
from rawproxy.llm.node import MAX_NAME_CHARS, JsonNode, Members, need_array, peek
from rawproxy.llm.request import (
    ModelRequest,
    Part,
    Reasoning,
    ServerTool,
    ToolResult,
    ToolUse,
    add_turn,
    free_text_arguments,
)
from rawproxy.llm.tags import is_ours, tag_signature

_NAMES = {"output": "response_format"}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_ROLES |= {"tool": "tool", "function": "tool"}
_TOOL_TYPES = ("function", "custom")
_CHOICES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}  # `any` is Mistral's word.
# These types of part hold a URL, in a member named after the type. Only `image_url` is OpenAI's own.
_LINKS = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "document_url": "document",
    "file_url": "document",
}
_SEARCHES = ("web_search", "browser_search", "openrouter:web_search")
# Where vendors' own switches for reasoning lie, with the values that mean on, and the one that means off.
_SWITCHES = (
    (("thinking", "type"), ("enabled", "adaptive"), "disabled"),
    (("enable_thinking",), (True,), False),
    (("chat_template_kwargs", "enable_thinking"), (True,), False),
    (("reasoning", "enabled"), (True,), False),
)
_BUDGETS = (("thinking", "budget_tokens"), ("thinking_budget",), ("reasoning", "max_tokens"))
_REASONING_MEMBERS = {"reasoning_effort", "thinking_budget", *(path[0] for path, _, _ in _SWITCHES)}


def check(fields: Members) -> None:
    need_array(fields, "messages")
    if "stream_options" in fields:
        peek(fields, "stream_options")["include_usage"].get(bool)
    if "n" in fields:
        peek(fields, "n").get(int)


def read(body: JsonNode) -> ModelRequest:
    _refuse_other_answers(body)
    body.refuse("logit_bias")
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
    _read_reasoning_settings(request, body)
    for message in body["messages"].each():
        if plain := _plain_turn(message.value):
            add_turn(request.messages, *plain)
        else:
            _read_message(request, message)
    request.add("user", marked([], body))
    _read_tools(request, body)
    _read_tool_choice(request, body["tool_choice"])
    if body.has("functions") and not request.tools:
        _read_functions(request, body)
    return request


def refuse_extra_output(body: JsonNode) -> None:
    """Raises Refused if the request asks for more than text: logprobs, audio, or several choices."""
    body.refuse("logprobs", "top_logprobs")
    _refuse_other_answers(body)


def _refuse_other_answers(body: JsonNode) -> None:
    body.refuse("audio")
    if body["n"].get(int) not in (None, 1):
        raise body["n"].untranslatable()
    if body["modalities"].get(list) not in (None, [], ["text"]):
        raise body["modalities"].untranslatable()


def _read_reasoning_settings(request: ModelRequest, body: JsonNode) -> None:
    """Reads whether and how much to reason, from any of the switches and budgets that vendors have added to chat."""
    if body.value.keys().isdisjoint(_REASONING_MEMBERS):
        return
    for path, on, off in _SWITCHES:
        if (switch := dig(body.value, path)) is not None and switch in (*on, off):
            request.think = switch != off
    for path in _BUDGETS:
        if request.think is not False and type(tokens := dig(body.value, path)) is int and tokens > 0:
            request.think = True
            request.set_budget(tokens)
    if request.think is not False:
        nested = JsonNode(dig(body["reasoning"].value, ("effort",)), "reasoning.effort")
        request.set_effort(body["reasoning_effort"] if nested.value is None else nested)


def _plain_turn(message: Any) -> tuple[str, list[Part]] | None:
    """Reads a result in text, or bare calls with a text before them, which is most of an agent's history.

    It reads the same role and parts as `_read_message` in a third of the time. For any other message it returns None,
    and never raises.
    """
    if type(message) is not dict or len(message) != 3 or "content" not in message:
        return None
    role = message.get("role")
    text = message["content"]
    if role == "tool" and type(text) is type(call_id := message.get("tool_call_id")) is str:
        return "user", [ToolResult(call_id, [text])]
    calls = message.get("tool_calls")
    if role != "assistant" or type(calls) is not list or not (text is None or type(text) is str):
        return None
    parts: list[Part] = [text] if text else []
    for call in calls:
        if type(call) is not dict or len(call) != 3 or "type" not in call:
            return None
        if type(function := call.get("function")) is not dict:
            return None
        call_id = call.get("id")
        name = function.get("name")
        arguments = function.get("arguments")
        if not (type(call_id) is type(name) is type(arguments) is str and len(name) <= MAX_NAME_CHARS):
            return None
        parts.append(ToolUse(call_id, name, arguments))
    return "assistant", parts


def _read_message(request: ModelRequest, message: JsonNode) -> None:
    role = _ROLES.get(message.string("role")) or message["role"].one_of(_ROLES)
    parts = _read_content(message_content(message, role), role)
    if role == "tool":
        role = "user"
        parts = result(message.string("tool_call_id", ""), parts)
    elif role == "assistant":
        parts = [*_read_reasoning(message), *parts, *_read_rest_of_answer(message)]
    request.add(role, marked(parts, message))


def _read_rest_of_answer(message: JsonNode) -> list[Part]:
    """Reads what an assistant's message has besides reasoning and content: a refusal, and tool calls."""
    members = message.value
    if members.get("audio"):
        raise message["audio"].untranslatable()
    parts: list[Part] = [message.string("refusal")] if members.get("refusal") else []
    parts += map(_read_call, message["tool_calls"].each())
    if members.get("function_call"):  # In this old form calls have no ids, so results answer them in order.
        function = message["function_call"]
        parts.append(tool_call("", function, arguments_text(function["arguments"])))
    return parts


def _read_content(content: JsonNode, role: str) -> list[Part]:
    if type(content.value) is str:
        return [content.value]
    if role == "tool" and not _is_list_of_parts(content.value):  # Some clients give the tool's own JSON as it is.
        return [arguments_text(content)]
    return [each for part in content.each() for each in marked([_read_part(part, role)], part)]


def _is_list_of_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _read_part(part: JsonNode, role: str) -> Part:
    kind = part.string("type")
    inner = part[kind]
    if kind in ("text", "refusal"):
        return inner.need(str)
    if kind == "thinking" and role == "assistant":  # This part is Mistral's.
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
    return _read_borrowed_part(part, kind, role)


def _read_borrowed_part(part: JsonNode, kind: str, role: str) -> Part:
    """Reads a block of Anthropic's API or a part of Responses, which some editors send inside a chat message."""
    match kind, role:
        case "input_text" | "output_text", _:
            return part.string("text")
        case "tool_use", "assistant":
            return tool_call(part.string("id", ""), part, arguments_text(part["input"]))
        case "tool_result", "user":
            content = _read_content(part["content"], "tool")
            return result(part.string("tool_use_id", ""), content, part.has("is_error"))[0]
        case "input_image", "user" | "tool":
            return Media.at(part["image_url"], "image")
        case "image", "user" | "tool" if part.has("source"):
            source = part["source"]
            if source.has("url"):
                return Media.at(source["url"], "image")
            return Media.inline(source.path, source.string("media_type"), source.string("data"), kind="image")
    raise unknown(part, kind)


def _read_tools(request: ModelRequest, body: JsonNode) -> None:
    for tool in body["tools"].each():
        kind = tool["type"].get(str) or "function"
        if kind in _TOOL_TYPES:
            # Some editors declare a tool without nesting it, as Anthropic's API and Responses do.
            spec = tool if tool.has("name") and not tool.has(kind) else tool[kind]
            schema = spec["input_schema" if spec.has("input_schema") else "parameters"]
            is_free_text = kind == "custom" and schema.value is None
            request.add_tool(spec, None if is_free_text else schema).cache = read_mark(tool)
        else:
            request.server_tools.append(ServerTool("web_search" if kind in _SEARCHES else kind, tool.path))
    if (options := body["web_search_options"]).value is not None:
        request.server_tools.append(web_tool("web_search", options, options, options["user_location"]["approximate"]))


def _read_reasoning(message: JsonNode) -> list[Part]:
    """Reads a turn's reasoning, and splits it among our signatures by the length that each one ends with.

    A signature is good only for its exact text, and some clients keep just the text's last delta. So if the lengths
    do not add up, the signatures go back without any text.
    """
    if message.value.keys().isdisjoint(("reasoning_content", "reasoning", "reasoning_details")):
        return []
    text = message["reasoning_content"].get(str) or message["reasoning"].get(str) or ""
    details = [detail["data"].value for detail in message["reasoning_details"].each()]
    signed = [found for data in details if is_ours(data) and (found := re.fullmatch(r"(.*)~([0-9]{1,9})", data))]
    if not text and not signed:  # OpenRouter may give the text in the details alone.
        text = "".join(detail["text"].get(str) or "" for detail in message["reasoning_details"].each())
    is_whole = sum(int(found[2]) for found in signed) == len(text)
    parts: list[Part] = [] if is_whole else [Reasoning(text)]
    start = 0
    for found in signed:
        end = start + int(found[2])
        parts.append(Reasoning(text[start:end] if is_whole else "", found[1]))
        start = end
    return parts


def _read_call(call: JsonNode) -> ToolUse:
    if call.has("custom"):
        spec = call["custom"]
        arguments = free_text_arguments(spec.string("input", ""))
    else:
        spec = call["function"]
        arguments = arguments_text(spec["arguments"])
    made = tool_call(call.string("id", ""), spec, arguments)
    if call.has("extra_content") and (signature := call["extra_content"]["google"]["thought_signature"].get(str)):
        # A signature that we did not tag came in an answer that was relayed from Google's own chat endpoint.
        made.signature = signature if is_ours(signature) else tag_signature("google", signature)
    return made


def _read_tool_choice(request: ModelRequest, choice: JsonNode) -> None:
    if isinstance(choice.value, str):
        request.tool_choice = _CHOICES[choice.one_of(_CHOICES)]
    elif choice.value is not None:
        # Some editors write `tool_choice` as Anthropic's API or Responses does, so those forms are accepted too.
        kind = choice["type"].one_of((*_TOOL_TYPES, "allowed_tools", "tool", *_CHOICES))
        if kind in _CHOICES:
            request.tool_choice = _CHOICES[kind]
        elif kind == "allowed_tools":
            request.tool_choice = choice[kind]["mode"].one_of(("auto", "required"))
            request.allow_only(
                tool[tool["type"].one_of(_TOOL_TYPES)].string("name") for tool in choice[kind]["tools"].each()
            )
        else:
            request.tool_choice = "required"
            request.forced_tool = (choice if choice.has("name") else choice[kind]).string("name")


def _read_functions(request: ModelRequest, body: JsonNode) -> None:
    """Reads `functions`, the form that came before `tools`. Its answers have room for only one call."""
    request.legacy_calls = True
    request.parallel_tools = False
    for function in body["functions"].each():
        request.add_tool(function, function["parameters"])
    choice = body["function_call"]
    if isinstance(choice.value, dict):
        request.tool_choice = "required"
        request.forced_tool = choice.string("name")
    elif choice.value is not None:
        request.tool_choice = choice.one_of(("auto", "none"))
