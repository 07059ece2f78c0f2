"""Chat's form of a request, for the dialects that borrow it: openai, custom, dashscope and ollama."""

from rawproxy.llm.formats.common.write_request import Written, cache_control, effort_changes, effort_for
from rawproxy.llm.media import Media
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import (
    CacheMark,
    Json,
    JsonOutput,
    Message,
    ModelRequest,
    Part,
    Reasoning,
    Tool,
    ToolResult,
    ToolUse,
    only,
    present,
    text_of,
)
from rawproxy.llm.tags import untag_signature
from rawproxy.llm.traits import Traits

CHAT_PATH = "/chat/completions"
# Stands in for reasoning that the client dropped. Some vendors take an empty string for none.
LOST_REASONING = " "
# Google's own stand-in, for a call whose signature is lost or that another model made.
NO_SIGNATURE = "skip_thought_signature_validator"
HINTS = ("seed", "presence_penalty", "frequency_penalty")
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}

_AUDIO_FORMATS = {
    "audio/mpeg": "mp3",
    "audio/mp3": "mp3",
    "audio/wav": "wav",
    "audio/x-wav": "wav",
    "audio/wave": "wav",
}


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
            tools=[chat_tool(tool) | _tool_mark(tool, profile.traits) for tool in request.tools],
            tool_choice=_tool_choice(request),
            parallel_tool_calls=request.parallel_tools,
        )
    return body


def _tool_choice(request: ModelRequest) -> Json | str | None:
    if request.forced_tool:
        return {"type": "function", "function": {"name": request.forced_tool}}
    if request.allowed_tools:
        tools = [{"type": "function", "function": {"name": name}} for name in request.allowed_tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": request.tool_choice or "auto", "tools": tools}}
    return request.tool_choice


def chat_effort(request: ModelRequest, traits: Traits) -> str | None:
    """Where the model has a switch in place of an effort, an adaptation turns `none` into that."""
    effort = effort_for(request, traits)
    return "none" if effort is None and request.think is False and traits.reasoning_switch else effort


def cache_key(request: ModelRequest, traits: Traits) -> Json:
    """It steers a conversation to the machine that has its cache. Other makers' servers may refuse the field."""
    return present(prompt_cache_key=request.cache_key if traits.maker == "openai" else None)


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


def chat_tool(tool: Tool) -> Json:
    function = present(name=tool.name, description=tool.description, parameters=tool.schema, strict=tool.strict or None)
    return {"type": "function", "function": function}


def _tool_mark(tool: Tool, traits: Traits) -> Json:
    return {"cache_control": cache_control(tool.cache)} if tool.cache and traits.cache_marks else {}


def chat_messages(request: ModelRequest, profile: Profile) -> list[Json]:
    traits = profile.traits
    # Only a list can hold a mark. Marks move on with each turn, so then every content is one, and stays as it was.
    as_lists = traits.cache_marks or (traits.cache_breakpoints and request.has_marks())
    messages: list[Json] = []
    after_results: list[Json] = []  # nothing may stand between calls and their results, as agents' notices can
    for message in request.messages:
        if message.role == "assistant":
            messages += after_results + _assistant(message, profile, bool(request.tools), as_lists)
            after_results = []
            continue
        results, rest = split_results(message.parts)
        for result, marks in results:
            content = _content([result.text(), *marks], traits, True) if as_lists else result.text()
            messages.append({"role": "tool", "tool_call_id": result.id, "content": content})
        # A tool message holds only text, so a result's media follow as the user's.
        rest[:0] = [part for result, _ in results for part in result.parts if type(part) is Media]
        if rest and (content := _content(rest, traits, as_lists)):
            after_results.append({"role": message.role, "content": content})
    return messages + after_results


def split_results(parts: list[Part]) -> tuple[list[tuple[ToolResult, list[Part]]], list[Part]]:
    """A turn's results, each with the marks that follow it, and its other parts."""
    results: list[tuple[ToolResult, list[Part]]] = []
    rest: list[Part] = []
    marks = rest
    for part in parts:
        if isinstance(part, ToolResult):
            results.append((part, marks := []))
        elif isinstance(part, CacheMark):
            marks.append(part)
        else:
            rest.append(part)
            marks = rest
    return results, rest


def _content(parts: list[Part], traits: Traits, as_list: bool) -> str | list[Json]:
    if not as_list and Media not in map(type, parts):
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


def _assistant(message: Message, profile: Profile, has_tools: bool, as_list: bool) -> list[Json]:
    content, uses = _content(message.parts, profile.traits, as_list), only(ToolUse, message.parts)
    if not (content or uses):
        return []
    turn: Json = {"role": "assistant", "content": content or None}
    if uses:
        turn["tool_calls"] = _calls(uses, message.parts, profile)
    rule = profile.traits.reasoning_content or "send"
    if uses or (has_tools and rule == "require"):
        thought = "".join(part.text for part in only(Reasoning, message.parts))
        if rule == "require" or (thought and rule == "send"):
            turn["reasoning_content"] = thought or LOST_REASONING
    return [turn]


def _calls(uses: list[ToolUse], parts: list[Part], profile: Profile) -> list[Json]:
    calls = [
        {"id": use.id, "type": "function", "function": {"name": use.name, "arguments": use.arguments or "{}"}}
        for use in uses
    ]
    if profile.traits.signed_calls:  # other vendors may refuse the member
        for call, signature in zip(calls, call_signatures(parts, profile.vendor), strict=True):
            call |= signature_slot(signature)
    return calls


def call_signatures(parts: list[Part], vendor: str) -> list[str | None]:
    """Google's, for each call of a turn. The first needs one. One that came as reasoning is the next call's."""
    signatures: list[str | None] = []
    ahead = None
    for part in parts:
        if isinstance(part, Reasoning):
            ahead = untag_signature("google", part.signature, vendor) or ahead
        elif isinstance(part, ToolUse):
            signatures.append(
                untag_signature("google", part.signature, vendor) or ahead or (None if signatures else NO_SIGNATURE)
            )
            ahead = None
    return signatures


def signature_slot(signature: str | None) -> Json:
    return {"extra_content": {"google": {"thought_signature": signature}}} if signature else {}


def _media(media: Media, traits: Traits) -> Json:
    """OpenAI's own parts, and then those that some vendors have added."""
    if (text := media.text()) is not None:
        return {"type": "text", "text": text}
    link = f"{media.kind}_url"
    if media.kind == "audio" and not media.url and media.media_type in _AUDIO_FORMATS:
        return {"type": "input_audio", "input_audio": {"data": media.data, "format": _AUDIO_FORMATS[media.media_type]}}
    if media.kind == "image" or link in traits.extra_parts:
        return {"type": link, link: media.as_url() if media.kind == "document" else {"url": media.as_url()}}
    is_taken = (
        "file_url" in traits.extra_parts
        if media.url
        else traits.maker != "openai" or media.media_type == "application/pdf"
    )
    if media.kind == "document" and is_taken:
        return {"type": "file", "file": {"filename": media.file_name(), "file_data": media.as_url()}}
    raise media.refused("openai")


def _response_format(output: JsonOutput) -> Json:
    if output.schema is None:
        return {"type": "json_object"}
    schema = present(name=output.name, description=output.description, schema=output.schema, strict=output.strict)
    return {"type": "json_schema", "json_schema": schema}


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    traits = profile.traits
    effort = chat_effort(request, traits)
    body = chat_body(request, model, profile) | present(reasoning_effort=effort, stream=True)
    for search in request.server_tools:
        location = search.location and {"type": "approximate", "approximate": search.location}
        body["web_search_options"] = present(search_context_size=search.context_size, user_location=location)
    body |= cache_key(request, traits)
    if profile.ask_usage:
        body["stream_options"] = {"include_usage": True}
    return Written(CHAT_PATH, body, (), effort_changes(request, effort))
