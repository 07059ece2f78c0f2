"""Writes a request for chat completions. The custom, dashscope and ollama dialects borrow parts of this form."""

from rawproxy.llm.formats.chat.signatures import call_signatures, signature_slot
from rawproxy.llm.formats.common.write_request import Written, cache_control
from rawproxy.llm.jsonio import is_object, loads
from rawproxy.llm.media import Media
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import (
    CacheMark,
    Json,
    JsonOutput,
    ModelRequest,
    Part,
    Reasoning,
    Tool,
    ToolResult,
    ToolUse,
    present,
    text_of,
)
from rawproxy.llm.tags import untag_signature
from rawproxy.llm.traits import Traits

CHAT_PATH = "/chat/completions"
HINTS = ("seed", "presence_penalty", "frequency_penalty")
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}

_AUDIO_FORMATS = {
    "audio/mpeg": "mp3",
    "audio/mp3": "mp3",
    "audio/wav": "wav",
    "audio/x-wav": "wav",
    "audio/wave": "wav",
}


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    body = chat_body(request, model, profile) | present(reasoning_effort=request.effort, stream=True)
    for search in request.server_tools:
        location = search.location and {"type": "approximate", "approximate": search.location}
        body["web_search_options"] = present(search_context_size=search.context_size, user_location=location)
    if request.cache_key is not None:
        body["prompt_cache_key"] = request.cache_key
    if profile.ask_usage:
        body["stream_options"] = {"include_usage": True}
    return Written(CHAT_PATH, body)


def chat_body(request: ModelRequest, model: str, profile: Profile) -> Json:
    body = present(
        model=model,
        messages=chat_messages(request, profile),
        max_tokens=request.max_tokens,
        stop=request.stop or None,
        response_format=request.output and _response_format(request.output),
        **sampling(request),
        **asked_logprobs(request),
    )
    if request.tools:
        body |= present(
            tools=[chat_tool(tool, profile.traits.cache_marks) for tool in request.tools],
            tool_choice=_tool_choice(request),
            parallel_tool_calls=request.parallel_tools,
        )
    return body


def sampling(request: ModelRequest) -> Json:
    return present(
        temperature=request.temperature,
        top_p=request.top_p,
        seed=request.seed,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
    )


def asked_logprobs(request: ModelRequest) -> Json:
    return {} if request.logprobs is None else present(logprobs=True, top_logprobs=request.logprobs or None)


def _response_format(output: JsonOutput) -> Json:
    if output.schema is None:
        return {"type": "json_object"}
    schema = present(name=output.name, description=output.description, schema=output.schema, strict=output.strict)
    return {"type": "json_schema", "json_schema": schema}


def chat_tool(tool: Tool, takes_mark: bool = False) -> Json:
    function: Json = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    if tool.description is None:
        del function["description"]
    if tool.strict:
        function["strict"] = True
    written = {"type": "function", "function": function}
    if tool.cache and takes_mark:
        written["cache_control"] = cache_control(tool.cache)
    return written


def _tool_choice(request: ModelRequest) -> Json | str | None:
    if request.forced_tool:
        return {"type": "function", "function": {"name": request.forced_tool}}
    if request.allowed_tools:
        tools = [{"type": "function", "function": {"name": name}} for name in request.allowed_tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": request.tool_choice or "auto", "tools": tools}}
    return request.tool_choice


def chat_messages(request: ModelRequest, profile: Profile) -> list[Json]:
    traits = profile.traits
    # Only a list can hold a cache mark. The marks move on with each turn, and a message must keep its form for the
    # cache to match, so then every content is a list.
    as_lists = traits.cache_marks or (traits.cache_breakpoints and request.has_marks())
    messages: list[Json] = []
    for message in request.messages:
        if message.role == "assistant":
            if turn := _assistant(message.parts, profile, as_lists):
                messages.append(turn)
            continue
        if not as_lists and len(message.parts) == 1 and type(result := message.parts[0]) is ToolResult:
            # Half of an agent's turns are just one result, so they are spared the sorting below.
            messages.append({"role": "tool", "tool_call_id": result.id, "content": result.text()})
            continue
        results, rest = split_results(message.parts)
        for result, marks in results:
            content = _content([result.text(), *marks], traits, True) if as_lists else result.text()
            messages.append({"role": "tool", "tool_call_id": result.id, "content": content})
        if rest and (content := _content(rest, traits, as_lists)):
            messages.append({"role": message.role, "content": content})
    return messages


def split_results(parts: list[Part]) -> tuple[list[tuple[ToolResult, list[Part]]], list[Part]]:
    """Splits a turn into its tool results, each with the cache marks that follow it, and its other parts."""
    results: list[tuple[ToolResult, list[Part]]] = []
    rest: list[Part] = []
    marks = rest
    for part in parts:
        if type(part) is ToolResult:
            marks = []
            results.append((part, marks))
        elif type(part) is CacheMark:
            marks.append(part)
        else:
            rest.append(part)
            marks = rest
    return results, rest


def _content(parts: list[Part], traits: Traits, as_list: bool) -> str | list[Json]:
    if not as_list:
        if len(parts) == 1 and type(parts[0]) is str:
            return parts[0]
        if Media not in map(type, parts):
            return text_of(parts)
    content: list[Json] = []
    for part in parts:
        if isinstance(part, Media):
            content.append(_media(part, traits))
        elif isinstance(part, CacheMark) and content:
            content[-1] |= {"cache_control": cache_control(part)} if traits.cache_marks else BREAKPOINT
        elif isinstance(part, str) and part:
            content.append({"type": "text", "text": part})
    return content or ""


def _assistant(parts: list[Part], profile: Profile, as_list: bool) -> Json | None:
    """Returns the assistant's message, or None if the turn has nothing that this dialect can hold."""
    calls: list[Json] = []
    thoughts: list[Reasoning] = []
    rest: list[Part] = []
    for part in parts:
        if type(part) is ToolUse:
            function = {"name": part.name, "arguments": part.arguments}
            calls.append({"id": part.id, "type": "function", "function": function})
        elif type(part) is Reasoning:
            thoughts.append(part)
        else:
            rest.append(part)
    content = _content(rest, profile.traits, as_list) if rest else None
    if not (content or calls):
        return None
    turn: Json = {"role": "assistant", "content": content or None}
    if calls:
        turn["tool_calls"] = calls
    if profile.traits.signed_calls:  # Only Google's models take a signature on a call.
        for call, signature in zip(calls, call_signatures(parts, profile.vendor), strict=True):
            call |= signature_slot(*signature)
    if thoughts:
        turn |= present(
            reasoning_content="".join(thought.text for thought in thoughts) or None,
            reasoning_details=_reasoning_details(thoughts, profile.vendor) or None,
        )
    return turn


def _reasoning_details(thoughts: list[Reasoning], vendor: str) -> list[Json]:
    """Rebuilds OpenRouter's `reasoning_details` from the signatures that this vendor gave.

    The text was left out of each signature, so it is put back from the reasoning.
    """
    details = []
    for thought in thoughts:
        state = untag_signature("detail", thought.signature, vendor)
        if state and is_object(state):
            detail = loads(state.encode(errors="backslashreplace"))
            details.append(detail | {"text": thought.text} if detail.get("type") == "reasoning.text" else detail)
    return details


def _media(media: Media, traits: Traits) -> Json:
    """Returns the media as one of OpenAI's content parts, or one that this vendor has added. Raises Refused."""
    if (text := media.text()) is not None:
        return {"type": "text", "text": text}
    link = f"{media.kind}_url"
    if media.kind == "audio" and not media.url and media.media_type in _AUDIO_FORMATS:
        return {"type": "input_audio", "input_audio": {"data": media.data, "format": _AUDIO_FORMATS[media.media_type]}}
    if media.kind == "image" or link in traits.extra_parts:
        return {"type": link, link: media.as_url() if media.kind == "document" else {"url": media.as_url()}}
    if media.url:
        is_taken = "file_url" in traits.extra_parts
    else:
        is_taken = traits.maker != "openai" or media.media_type == "application/pdf"
    if media.kind == "document" and is_taken:
        return {"type": "file", "file": {"filename": media.file_name(), "file_data": media.as_url()}}
    raise media.refused("openai")
