"""Writes a request for Anthropic's Messages API."""

from rawproxy.llm.formats.common.write_request import Written, cache_control
from rawproxy.llm.media import Media
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import (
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
SERVER_TOOLS = {
    "web_search": "web_search_20250305",
    "web_fetch": "web_fetch_20250910",
    "code_execution": "code_execution_20250825",
}

_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp", "application/pdf")


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    vendor = profile.vendor
    system = _blocks(request.system(), vendor)
    is_one_text = len(system) == 1 and "cache_control" not in system[0]
    turns = [{"role": turn.role, "content": _blocks(turn.parts, vendor)} for turn in request.turns()]
    body = present(
        model=model,
        max_tokens=request.max_tokens,
        system=system[0]["text"] if is_one_text else system or None,
        messages=[turn for turn in turns if turn["content"]],
        stop_sequences=request.stop or None,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        stream=True,
    )
    if tools := [*map(_server_tool, request.server_tools), *map(_tool, request.tools)]:
        body |= present(tools=tools, tool_choice=_tool_choice(request))
    body |= claudes_thinking(request, profile.traits)
    if request.output:
        # The API has no JSON mode. We write chat's `json_object`, which `fit` turns into an instruction.
        kind = "json_object" if request.output.schema is None else "json_schema"
        body.setdefault("output_config", {})["format"] = present(type=kind, schema=request.output.schema)
    return Written(MESSAGES_PATH, body, (("anthropic-version", VERSION),))


def claudes_thinking(request: ModelRequest, traits: Traits) -> Json:
    """Returns the members that tell Claude how much to think. Bedrock's Converse passes the same ones on."""
    if request.turns_reasoning_off:
        return {"thinking": {"type": "disabled"}}
    if traits.reasoning == "adaptive" and (request.effort or request.think):
        effort = {"effort": request.effort} if request.effort else None
        return present(thinking={"type": "adaptive", "display": "summarized"}, output_config=effort)
    return {"thinking": {"type": "enabled", "budget_tokens": request.budget}} if request.effort else {}


def _blocks(parts: list[Part], vendor: str) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, str):
            if part and not part.isspace():
                blocks.append({"type": "text", "text": part})
        elif isinstance(part, ToolUse):
            blocks.append({"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments_json()})
        elif isinstance(part, ToolResult):
            block: Json = {"type": "tool_result", "tool_use_id": part.id}
            if content := _blocks(part.parts, vendor):
                block["content"] = content
            if part.is_error:
                block["is_error"] = True
            blocks.append(block)
        elif isinstance(part, Reasoning):
            blocks += _signed_blocks(part, vendor)
        elif isinstance(part, Media):
            blocks.append({"type": part.kind, "source": _source(part)})
        elif blocks and not blocks[-1]["type"].endswith("thinking"):
            blocks[-1]["cache_control"] = cache_control(part)
    return blocks


def _signed_blocks(part: Reasoning, vendor: str) -> list[Json]:
    """Returns the blocks that this vendor signed, unchanged, since a signature is valid only with its own text."""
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
    if media.media_type not in _MEDIA_TYPES:
        raise media.refused("anthropic")
    return {"type": "base64", "media_type": media.media_type, "data": media.data}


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
        blocked_domains=None if tool.allowed_domains else tool.blocked_domains,  # Anthropic refuses both lists.
        user_location=tool.location and {"type": "approximate"} | tool.location,
    )


def _tool_choice(request: ModelRequest) -> Json | None:
    if request.tool_choice == "none":
        return {"type": "none"}
    name = request.forced_tool or request.forced_server_tool
    kind = "tool" if name else "any" if request.tool_choice == "required" else "auto"
    is_serial = request.parallel_tools is False
    if not (request.tool_choice or name or is_serial):
        return None
    return present(type=kind, name=name, disable_parallel_tool_use=is_serial or None)
