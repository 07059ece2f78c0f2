"""Writes a request for OpenAI's Responses API."""

from rawproxy.llm.formats.chat.write_request import BREAKPOINT, split_results
from rawproxy.llm.formats.common.write_request import Written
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
    ServerTool,
    Tool,
    ToolUse,
    present,
    text_of,
)
from rawproxy.llm.tags import untag_signature

RESPONSES_PATH = "/responses"
# For each kind of server tool: its type, its type in `tool_choice`, and what to include for its results.
SERVER_TOOLS = {
    "web_search": ("web_search", "web_search_preview", "web_search_call.action.sources"),
    "code_execution": ("code_interpreter", "code_interpreter", "code_interpreter_call.outputs"),
}


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    traits = profile.traits
    # Only a list can hold a cache mark. The marks move on with each turn, and an item must keep its form for the
    # cache to match, so then every content is a list.
    as_lists = traits.cache_breakpoints and request.has_marks()
    # With cache marks or JSON mode, the system prompt goes in `input`. `instructions` can hold no cache mark, and JSON
    # mode looks for the word "json" in the input alone.
    is_json_mode = request.output is not None and request.output.schema is None
    instructions = [] if as_lists or is_json_mode else request.system()
    effort = request.effort
    turns = request.turns() if instructions else request.messages
    summary = "auto" if request.think and effort != "none" and (effort or traits.efforts) else None
    body = present(
        model=model,
        instructions=text_of(instructions) or None,
        input=[item for turn in turns for item in _items(turn, profile, as_lists)],
        max_output_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        stop=request.stop or None,  # The API has no such field. `fit` takes it out, and we stop the answer.
        top_logprobs=request.logprobs or None,
        text=request.output and {"format": _format(request.output)},
        reasoning=present(effort=effort, summary=summary) or None,
        include=_include(request, profile) or None,
        store=False,  # The client's own API stores nothing, so it would not expect this vendor to.
        stream=True,
        prompt_cache_key=request.cache_key,
    )
    if tools := [*map(_server_tool, request.server_tools), *map(_tool, request.tools)]:
        body |= present(tools=tools, tool_choice=_tool_choice(request), parallel_tool_calls=request.parallel_tools)
    return Written(RESPONSES_PATH, body)


def _include(request: ModelRequest, profile: Profile) -> list[str]:
    include = [SERVER_TOOLS[tool.kind][2] for tool in request.server_tools]
    if request.tools and profile.traits.reasoning != "none":
        include.append("reasoning.encrypted_content")
    if request.logprobs is not None:
        include.append("message.output_text.logprobs")
    return include


def _items(message: Message, profile: Profile, as_lists: bool) -> list[Json]:
    if message.role == "assistant":
        items = [item for part in message.parts if (item := _assistant_item(part, profile.vendor))]
        while items and items[-1].get("type") == "reasoning":  # OpenAI refuses reasoning with no item after it.
            items.pop()
        return items
    results, rest = split_results(message.parts)
    items = []
    for result, marks in results:
        parts = result.parts if Media in map(type, result.parts) else [result.text()]
        output = _content(parts + marks, profile, as_lists)
        items.append({"type": "function_call_output", "call_id": result.id, "output": output})
    content = _content(rest, profile, as_lists)
    return [*items, {"role": message.role, "content": content}] if content else items


def _assistant_item(part: Part, vendor: str) -> Json | None:
    if isinstance(part, str):
        return {"role": "assistant", "content": part}
    if isinstance(part, ToolUse):
        return {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
    if not isinstance(part, Reasoning) or not (state := untag_signature("responses", part.signature, vendor)):
        return None
    item_id, _, encrypted = state.partition(" ")
    item: Json = {"type": "reasoning", "id": item_id, "summary": []}
    if encrypted:
        return item | {"encrypted_content": encrypted}
    return item | {"content": [{"type": "reasoning_text", "text": part.text}]} if part.text else None


def _content(parts: list[Part], profile: Profile, as_list: bool) -> str | list[Json]:
    if not as_list and Media not in map(type, parts):
        return text_of(parts)
    content: list[Json] = []
    for part in parts:
        if isinstance(part, Media):
            content.append(_media(part, profile))
        elif isinstance(part, CacheMark) and content and as_list:
            content[-1] |= BREAKPOINT
        elif isinstance(part, str) and part:
            content.append({"type": "input_text", "text": part})
    return content or ""


def _media(media: Media, profile: Profile) -> Json:
    if media.kind == "image":
        return {"type": "input_image", "image_url": media.as_url(), "detail": "auto"}
    if media.kind == "document":
        if media.url:
            return {"type": "input_file", "file_url": media.url}
        return {"type": "input_file", "filename": media.file_name(), "file_data": media.as_url()}
    # Few models of this API take sound, so the model's traits must say that it does.
    if media.kind == "audio" and not media.url and "audio" in (profile.traits.media or ()):
        return {"type": "input_audio", "audio_url": media.as_url()}
    raise media.refused("responses")


def _server_tool(tool: ServerTool) -> Json:
    return present(
        type=SERVER_TOOLS[tool.kind][0],
        container={"type": "auto"} if tool.kind == "code_execution" else None,
        filters=tool.allowed_domains and {"allowed_domains": tool.allowed_domains},
        user_location=tool.location and {"type": "approximate"} | tool.location,
        search_context_size=tool.context_size,
    )


def _tool_choice(request: ModelRequest) -> Json | str | None:
    if request.forced_server_tool:
        is_alone = len(request.server_tools) == 1 and not request.tools
        return "required" if is_alone else {"type": SERVER_TOOLS[request.forced_server_tool][1]}
    if request.allowed_tools:
        tools = [{"type": "function", "name": name} for name in request.allowed_tools]
        return {"type": "allowed_tools", "mode": request.tool_choice or "auto", "tools": tools}
    return {"type": "function", "name": request.forced_tool} if request.forced_tool else request.tool_choice


def _tool(tool: Tool) -> Json:
    # `strict` is sent even when false, since in this API alone a tool is strict by default.
    return present(
        type="function", name=tool.name, description=tool.description, parameters=tool.schema, strict=tool.strict
    )


def _format(output: JsonOutput) -> Json:
    if output.schema is None:
        return {"type": "json_object"}
    return present(
        type="json_schema",
        name=output.name,
        description=output.description,
        schema=output.schema,
        strict=bool(output.strict),
    )
