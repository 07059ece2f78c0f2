"""Writes a request for Anthropic's Messages API."""

from rawproxy.llm.formats.common.write_request import Written, cache_control, effort_changes, effort_for
from rawproxy.llm.media import Media
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import (
    BUDGETS,
    JSON_ONLY,
    Json,
    ModelRequest,
    Part,
    Reasoning,
    ServerTool,
    Tool,
    ToolResult,
    ToolUse,
    present,
)
from rawproxy.llm.tags import untag_signature, untag_tool_run
from rawproxy.llm.traits import Traits

MESSAGES_PATH = "/v1/messages"
VERSION = "2023-06-01"
MIN_BUDGET = 1024
# The API insists on a limit, and refuses one that is over the model's own.
DEFAULT_MAX_TOKENS = 32000
UNKNOWN_MAX_TOKENS = 8192
SERVER_TOOLS = {
    "web_search": "web_search_20250305",
    "web_fetch": "web_fetch_20250910",
    "code_execution": "code_execution_20250825",
}

_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf")


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    traits, output = profile.traits, request.output
    if output and output.schema is None:
        request = request.instructed(JSON_ONLY, "json_by_instruction")
    turns = request.turns(traits.system_turns)
    messages = [
        {"role": turn.role, "content": blocks} for turn in turns if (blocks := _blocks(turn.parts, profile.vendor))
    ]
    system = _blocks(request.system(), profile.vendor)
    body = present(
        model=model,
        max_tokens=request.max_tokens or min(traits.max_output or UNKNOWN_MAX_TOKENS, DEFAULT_MAX_TOKENS),
        system=system[0]["text"] if len(system) == 1 and "cache_control" not in system[0] else system or None,
        messages=messages,
        stop_sequences=request.stop or None,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        stream=True,
    )
    if tools := [*map(_server_tool, request.server_tools), *map(_tool, request.tools)]:
        body |= present(tools=tools, tool_choice=_tool_choice(request))
    effort = _ask_for_thinking(body, request, traits)
    if output and output.schema is not None:
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": output.schema}
    return Written(
        MESSAGES_PATH, body, (("anthropic-version", VERSION),), (*request.adapted, *effort_changes(request, effort))
    )


def _ask_for_thinking(body: Json, request: ModelRequest, traits: Traits) -> str | None:
    """Returns the effort that it asked for."""
    effort = effort_for(request, traits)
    if effort == "none" or (effort is None and request.think is False):
        body["thinking"] = {"type": "disabled"}
    elif traits.reasoning == "adaptive":
        if effort or request.think:
            body["thinking"] = {"type": "adaptive", "display": "summarized"}
        if effort:
            body["output_config"] = {"effort": effort}
    elif effort:
        is_forced = request.tool_choice == "required" or request.forced_server_tool
        limit = min(body["max_tokens"], traits.max_output or body["max_tokens"])
        if is_forced or limit <= MIN_BUDGET or not may_think(body["messages"]):
            return None
        budget = max(MIN_BUDGET, min(request.budget or BUDGETS[effort], limit // 2))
        body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    return effort


def may_think(messages: list[Json]) -> bool:
    """With a budget, a turn that is still calling tools must have opened with its signed thinking.

    Converse's blocks count too, whose one key is their type.
    """
    opening = None
    for message in reversed(messages):
        content = message.get("content")
        kinds = [block.get("type") or next(iter(block), None) for block in content] if isinstance(content, list) else []
        if message.get("role") == "assistant":
            opening = kinds[:1]
        elif message.get("role") == "user" and "tool_result" not in kinds and "toolResult" not in kinds:
            break
    return opening in (None, ["thinking"], ["redacted_thinking"], ["reasoningContent"])


def _blocks(parts: list[Part], vendor: str) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, str):
            if part and not part.isspace():
                blocks.append({"type": "text", "text": part})
        elif isinstance(part, ToolUse):
            blocks.append({"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments_object()})
        elif isinstance(part, ToolResult):
            content = _blocks(part.parts, vendor) or None
            blocks.append(
                present(type="tool_result", tool_use_id=part.id, content=content, is_error=part.is_error or None)
            )
        elif isinstance(part, Reasoning):
            blocks += _signed_blocks(part, vendor)
        elif isinstance(part, Media):
            blocks.append({"type": part.kind, "source": _source(part)})
        elif blocks and not blocks[-1]["type"].endswith("thinking"):
            blocks[-1]["cache_control"] = cache_control(part)
    return blocks


def _signed_blocks(part: Reasoning, vendor: str) -> list[Json]:
    """What this vendor made, exactly as it was. A signature is good only with its text, which may have been empty."""
    if part.text and (signature := untag_signature("anthropic", part.signature, vendor)):
        return [{"type": "thinking", "thinking": part.text, "signature": signature}]
    if signature := untag_signature("omitted", part.signature, vendor):
        return [{"type": "thinking", "thinking": "", "signature": signature}]
    if data := untag_signature("redacted", part.signature, vendor):
        return [{"type": "redacted_thinking", "data": data}]
    return [block for block in untag_tool_run("anthropic-tool", part.signature, vendor) if "type" in block]


def _source(media: Media) -> Json:
    if (text := media.text()) is not None:
        return {"type": "text", "media_type": "text/plain", "data": text}
    if media.url and media.kind in ("image", "document"):
        return {"type": "url", "url": media.url}
    media_type = media.media_type.replace("image/jpg", "image/jpeg")
    if media_type not in _MEDIA_TYPES:
        raise media.refused("anthropic")
    return {"type": "base64", "media_type": media_type, "data": media.data}


def _tool(tool: Tool) -> Json:
    return present(
        name=tool.name,
        description=tool.description,
        input_schema={"type": "object"} | tool.schema,
        strict=tool.strict or None,
        cache_control=tool.cache and cache_control(tool.cache),
    )


def _server_tool(tool: ServerTool) -> Json:
    return present(
        type=SERVER_TOOLS[tool.kind],
        name=tool.kind,
        max_uses=tool.max_uses,
        allowed_domains=tool.allowed_domains,
        blocked_domains=None if tool.allowed_domains else tool.blocked_domains,  # the two together are refused
        user_location=tool.location and {"type": "approximate"} | tool.location,
    )


def _tool_choice(request: ModelRequest) -> Json | None:
    if request.tool_choice == "none":
        return {"type": "none"}
    name = request.forced_tool or request.forced_server_tool
    kind = "tool" if name else "any" if request.tool_choice == "required" else "auto"
    serial = request.parallel_tools is False or None
    return (
        present(type=kind, name=name, disable_parallel_tool_use=serial)
        if request.tool_choice or name or serial
        else None
    )
