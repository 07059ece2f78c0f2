"""Reads a request to Anthropic's Messages API into the common one."""

import re
from typing import Any

from msgspec.structs import replace

from rawproxy.llm.formats.common import built_in_tools
from rawproxy.llm.formats.common.read_request import (
    arguments_text,
    marked,
    message_content,
    read_mark,
    record_text,
    refuse_stored,
    result,
    stored,
    strings,
    tool_call,
    tool_withdrawn,
    tools_found,
    unknown,
    web_tool,
)
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.media import Media
from rawproxy.llm.node import MAX_NAME_CHARS, JsonNode, Members, need_array, peek
from rawproxy.llm.request import JsonOutput, Message, ModelRequest, Part, Reasoning, ServerTool, ToolResult, ToolUse
from rawproxy.llm.tags import is_ours, unescape_id

_NAMES = {"stop": "stop_sequences", "output": "output_config.format"}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_ROLES = ("user", "assistant", "system")
# The types of block that each role's turn, or a tool's result, may hold.
_ALLOWED = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": ("text", "image", "document", "search_result", "tool_result", "container_upload"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use", "compaction", "fallback"),
    "result": ("text", "image", "document", "search_result", "tool_reference"),
}
# A block whose type ends in one of these is a vendor's record of a tool that it ran itself.
_RECORDS = ("_tool_use", "_tool_result", "_tool_listing")
# The client runs these predefined tools, but we do not know their parameters, and so cannot offer them to other models.
_RUN_BY_CLIENT = ("computer_toolset", "browser_toolset", "wait")
# Claude Code opens its system prompt with this line. We remove it, since it changes with each request and would defeat
# another vendor's prompt cache.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*+\n*+")


def check(fields: Members) -> None:
    need_array(fields, "messages")
    if peek(fields, "max_tokens").need(int) < 0:
        raise peek(fields, "max_tokens").bad("must not be negative")


def is_pinned(fields: Members) -> bool:
    return bool(peek(fields, "container").value)


def read(body: JsonNode) -> ModelRequest:
    refuse_stored(body, container="container")
    body.refuse("mcp_servers")
    if body["max_tokens"].value == 0:
        raise body["max_tokens"].untranslatable()
    request = ModelRequest(
        _NAMES,
        max_tokens=body["max_tokens"].get(int),
        stop=strings(body["stop_sequences"]),
        temperature=body["temperature"].get(float),
        top_p=body["top_p"].get(float),
        top_k=body["top_k"].get(int),
    )
    for tool in body["tools"].each():
        _read_tool(request, tool)
    _read_system(request, body["system"])
    effort = body["output_config"]["effort"]
    turns = request.messages
    for message in body["messages"].each():
        # A turn in the same role as the last must be joined to that, which `request.add` does.
        if (turn := _plain_turn(message.value)) and turns and turns[-1].role != turn.role:
            turns.append(turn)
            continue
        role = message["role"].one_of(_ROLES)
        if role == "system" and message["output_config"]["effort"].value:
            effort = message["output_config"]["effort"]
            request.add(role, _read_content(request, message["content"], role))
        else:
            request.add(role, _read_content(request, message_content(message, role), role))
    request.add("user", marked([], body))
    request.merge_tools()
    _read_tool_choice(request, body["tool_choice"], body["tools"])
    for form in body["output_format"], body["output_config"]["format"]:
        if form.value is not None:
            request.output = JsonOutput(form["schema"].need(dict))
    _read_thinking(request, body["thinking"], effort)
    return request


def _read_system(request: ModelRequest, system: JsonNode) -> None:
    parts = _read_content(request, system, "system")
    for at, part in enumerate(parts):
        if isinstance(part, str) and (line := _BILLING_LINE.match(part)):
            parts[at] = part[line.end() :]
            request.note("billing_line_left_out")
    request.add("system", parts)


def _family(tool: JsonNode) -> str:
    """Returns a tool's type without its date, such as `bash` for `bash_20250124`."""
    kind = tool["type"].get(str)
    if not kind:
        return "custom"
    return "tool_search" if kind.startswith("tool_search") else re.sub(r"_[0-9]{8}$", "", kind)


def _read_tool(request: ModelRequest, tool: JsonNode) -> None:
    family = _family(tool)
    if family == "custom":
        request.add_tool(tool, tool["input_schema"]).cache = read_mark(tool)
    elif known := built_in_tools.ANTHROPIC.get(family):
        width = tool["display_width_px"].get(int)
        height = tool["display_height_px"].get(int)
        description = f"{known.description} The screen is {width} by {height} pixels." if width else known.description
        request.tools.append(replace(known, name=tool["name"].name(), description=description, cache=read_mark(tool)))
    elif family in _RUN_BY_CLIENT:
        raise unknown(tool, tool["type"].value)
    elif family in ("web_search", "web_fetch"):
        request.server_tools.append(web_tool(family, tool, tool, tool["user_location"]))
    else:
        request.server_tools.append(ServerTool(family, tool.path))


def _read_tool_choice(request: ModelRequest, choice: JsonNode, tools: JsonNode) -> None:
    if choice.value is None:
        return
    kind = choice["type"].one_of(_TOOL_CHOICES)
    name = choice.string("name") if kind == "tool" else None
    request.parallel_tools = False if choice["disable_parallel_tool_use"].get(bool) else None
    if name and all(tool.name != name for tool in request.tools):
        request.forced_server_tool = next((_family(tool) for tool in tools.each() if tool["name"].value == name), None)
    if not request.forced_server_tool:
        request.tool_choice = _TOOL_CHOICES[kind]
        request.forced_tool = name


def _read_thinking(request: ModelRequest, thinking: JsonNode, effort: JsonNode) -> None:
    """Reads `thinking`.

    Adaptive thinking gets no default effort. With one, we would tell the target to think, which a server such as
    Ollama refuses for a model that cannot.
    """
    kind = thinking["type"].get(str)
    request.think = None if kind is None else kind != "disabled"
    if kind == "enabled":
        request.set_budget(thinking["budget_tokens"].need(int))
    if request.think and (level := effort.get(str)):
        request.effort = level if level in ("low", "medium") else "high"  # Few other vendors have a level above high.


def _plain_turn(message: Any) -> Message | None:
    """Reads a turn that has only bare texts, thinking, calls and text results, as most of an agent's history does.

    It reads the same as `_read_content` in a third of the time. For any other turn it returns None, and never raises.
    """
    parts: list[Part] = []
    try:
        role = message["role"]
        for block in message["content"]:
            kind = block["type"]
            if kind == "tool_result":
                call_id = block["tool_use_id"]
                text = block["content"]
                is_bare = len(block) == 3 or (len(block) == 4 and block["is_error"] is False)
                if not (is_bare and role == "user" and type(call_id) is type(text) is str):
                    return None
                parts.append(ToolResult(unescape_id(call_id), [text]))
            elif kind == "tool_use":
                call_id = block["id"]
                name = block["name"]
                arguments = block["input"]
                if not (len(block) == 4 and role == "assistant" and type(call_id) is type(name) is str):
                    return None
                if type(arguments) is not dict or len(name) > MAX_NAME_CHARS:
                    return None
                parts.append(ToolUse(unescape_id(call_id), name, dumps(arguments).decode(), has_object=True))
            elif kind == "text" and len(block) == 2 and type(text := block["text"]) is str and text:
                parts.append(text)
            elif kind == "thinking" and len(block) == 3 and role == "assistant":
                if not type(text := block["thinking"]) is type(signature := block["signature"]) is str:
                    return None
                parts.append(Reasoning(text, signature))
            else:
                return None
    except (KeyError, TypeError):  # A member is missing, or something is not an object.
        return None
    return Message(role, parts) if parts and role in ("user", "assistant") else None


def _read_content(request: ModelRequest, content: JsonNode, container: str) -> list[Part]:
    if isinstance(content.value, str):
        return [content.value]
    allowed = _ALLOWED[container]
    parts: list[Part] = []
    for block in content.each():
        kind = block.string("type")
        if kind in allowed:
            parts += marked(_read_block(request, block, kind), block)
        elif container != "assistant" or not kind.endswith(_RECORDS):
            raise unknown(block, kind)
        # A record that we made is skipped, since the vendor's real record is in a signature beside it.
        elif not is_made_here(block):
            parts += marked([record_text(block)], block)
    return parts


def _read_block(request: ModelRequest, block: JsonNode, kind: str) -> list[Part]:
    match kind:
        case "text":
            return [block.string("text")]
        case "tool_use":
            return [tool_call(unescape_id(block.string("id", "")), block, arguments_text(block["input"]))]
        case "tool_result":
            parts = _read_content(request, block["content"], "result")
            is_error = block.has("is_error") and block["is_error"].need(bool)
            return result(unescape_id(block.string("tool_use_id", "")), parts, is_error)
        case "thinking":
            return [Reasoning(block.string("thinking", ""), block["signature"].get(str))]
        case "redacted_thinking":
            return [Reasoning("", block.string("data"))]
        case "image" | "document":
            return _read_media(request, block, kind)
        case "search_result":
            heading = f"{block.string('title')} ({block.string('source')})"
            return [heading, *_read_content(request, block["content"], "result")]
        case "tool_reference":
            return [tools_found([block["tool_name"].name()])]
        case "tool_addition" | "tool_removal":
            return [_change_tools(request, block["tool"], kind == "tool_addition")]
        case "compaction":
            if block["content"].value is None and block["encrypted_content"].value:
                raise stored(block, "compaction")
            return [block["content"].get(str) or ""]
        case "container_upload":
            raise stored(block, "container_upload")
    return []  # A `fallback` block is dropped, since it says only which model wrote what follows.


def _read_media(request: ModelRequest, block: JsonNode, kind: str) -> list[Part]:
    source = block["source"]
    if block["citations"]["enabled"].value:
        request.note("document_citations_left_out")
    heading: list[Part] = [block.string("title", ""), block.string("context", "")]
    match source.string("type"):
        case "base64":
            return [*heading, Media.inline(source.path, source.string("media_type"), source.string("data"))]
        case "url":
            return [*heading, Media.at(source["url"], kind)]
        case "text":
            return [*heading, source.string("data")]
        case "content":
            return [*heading, *_read_content(request, source["content"], "result")]
        case "file":
            raise stored(source["file_id"], "file")
    raise unknown(source, source["type"].value)


def _change_tools(request: ModelRequest, tool: JsonNode, adds: bool) -> str:
    """Reads the addition or removal of a tool, and returns the text that tells the model of it.

    A removed tool stays in the list of tools, so that the vendor's cache still matches.
    """
    if tool["type"].value == "tool_definition":
        tool = tool["definition"]
        _read_tool(request, tool)
    name = tool["name"].name()
    return tools_found([name]) if adds else tool_withdrawn(name)


def is_made_here(block: JsonNode) -> bool:
    """Whether a block is thinking, or a record of a server tool, that we wrote when we translated an answer."""
    members = block.need(dict)
    if members.get("type") in ("tool_use", "tool_result"):
        return False
    return any(is_ours(members.get(name)) for name in ("signature", "data", "id", "tool_use_id"))
