"""Reads a request to OpenAI's Responses API into the common one."""

import re

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.formats.common import built_in_tools
from rawproxy.llm.formats.common.built_in_tools import OPENAI_ARGUMENTS
from rawproxy.llm.formats.common.openai import read_audio, read_output
from rawproxy.llm.formats.common.read_request import (
    arguments_text,
    marked,
    message_content,
    record_text,
    refuse_stored,
    result,
    stored,
    tool_call,
    tool_withdrawn,
    tools_found,
    unknown,
    web_tool,
)
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.media import Media
from rawproxy.llm.node import JsonNode, Members, bad_field, peek
from rawproxy.llm.request import (
    Alias,
    Json,
    ModelRequest,
    Part,
    Reasoning,
    ServerTool,
    Tool,
    ToolUse,
    flat_name,
    free_text_arguments,
)
from rawproxy.llm.tags import is_ours, untag_signature

_NAMES = {"output": "text.format", "logprobs": "include"}
_STORED = {"previous_response_id": "response", "conversation": "conversation", "prompt": "prompt"}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# A vendor's records of the tools that it ran itself.
RECORDS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools")
_BUILT_IN = ("tool_search_output", *(f"{name}_call{end}" for name in OPENAI_ARGUMENTS for end in ("", "_output")))
# This pattern matches encrypted text: OpenAI's Fernet tokens, which start with `gAAAA`, or any long run of base64.
_CIPHERTEXT = re.compile(r"gAAAA[\w=-]*+|[A-Za-z0-9_+/=-]{64,}+")
NOT_STORED = "names an answer that rawproxy translated and did not store (responses.keep is off)"
_ASK_FOR_SUMMARY = (
    "This conversation is about to be replaced by a summary, from which another model will carry on. Write that "
    "summary now: the task and its constraints, what has been done and found, the state of any files, and what is "
    "left to do. Keep exact names, paths and values. Call no tools, and write nothing but the summary."
)
_SUMMARY = "The earlier part of this conversation was replaced by this summary. Carry on from it.\n\n{}"


def check(fields: Members) -> None:
    start = bytes(memoryview(fields.get("input", b"null"))[:1])
    if start not in b'"[' and not (start == b"n" and is_pinned(fields)):
        raise bad_field("input", "must be a string or an array")


def is_pinned(fields: Members) -> bool:
    # Searching the raw bytes for `"item_reference"` does not match a quotation in a text, whose quotes are escaped.
    return any(peek(fields, name).value for name in _STORED) or b'"item_reference"' in bytes(fields.get("input", b""))


def read(body: JsonNode) -> ModelRequest:
    refuse_stored(body, **_STORED)
    body.refuse("background")
    request = ModelRequest(
        _NAMES,
        parallel_tools=body["parallel_tool_calls"].get(bool),
        max_tokens=body["max_output_tokens"].get(int),
        temperature=body["temperature"].get(float),
        top_p=body["top_p"].get(float),
        think=True if body["reasoning"]["summary"].get(str) else None,
        cache_key=body["prompt_cache_key"].get(str),
    )
    if body["top_logprobs"].value or "message.output_text.logprobs" in (body["include"].get(list) or ()):
        request.logprobs = body["top_logprobs"].get(int) or 0
    _read_settings(request, body)
    _read_tools(request, body["tools"])
    request.add("system", [body["instructions"].get(str) or ""])
    if isinstance(body["input"].value, str):
        request.add("user", [body["input"].value])
    else:
        for item in body["input"].each():
            _read_item(request, item)
    if not body["input"].value and not request.messages:
        raise body["input"].bad("must not be empty")
    request.merge_tools()
    if request.compacts:
        request.tool_choice = "none"
        request.output = None
    else:
        _read_tool_choice(request, body["tool_choice"])
    return request


def _read_settings(request: ModelRequest, holder: JsonNode) -> None:
    """Reads the settings that a `configuration_update` item may change too."""
    request.set_effort(holder["reasoning"]["effort"])
    if (form := holder["text"]["format"]).value is not None:
        request.output = read_output(form, form)


def item_type(item: JsonNode) -> str:
    if item.has("type"):
        return item.string("type")
    return "item_reference" if item.has("id") and not item.has("role") else "message"


def _read_item(request: ModelRequest, item: JsonNode) -> None:
    kind = item_type(item)
    match kind:
        case "message":
            role = _ROLES[item["role"].one_of(_ROLES)]
            request.add(role, _read_content(message_content(item, role), media=role == "user"))
        case "function_call" | "custom_tool_call":
            request.add("assistant", [_read_call(request, item, kind)])
        case "function_call_output" | "custom_tool_call_output":
            output = item["output"]
            parts = _read_content(output if isinstance(output.value, list) else JsonNode(arguments_text(output)), True)
            # Codex sends a notice that no call asked for, such as a late result, as an output with no `call_id`.
            call_id = item["call_id"].get(str)
            request.add("user", parts if call_id is None else result(call_id, parts))
        case "reasoning":
            text = "\n\n".join(part.string("text") for part in item["content"].each() or item["summary"].each())
            request.add("assistant", [Reasoning(text, item["encrypted_content"].get(str))])
        case "item_reference":
            raise reference_refused(item)
        case _ if kind in RECORDS:
            # A record that we made is skipped, since the vendor's real record is in a signature beside it.
            request.add("assistant", [] if is_ours(item["id"].value) else [record_text(item)])
        case _ if kind in _BUILT_IN:
            _read_built_in(request, item, kind)
        case _:
            _read_agent_item(request, item, kind)


def _read_built_in(request: ModelRequest, item: JsonNode, kind: str) -> None:
    """Reads a call to a tool that the API itself defines, such as `shell`, or the result of such a call."""
    by_vendor = item["execution"].value == "server" or (kind.startswith("tool_search") and not item["call_id"].value)
    call_id = item.string("call_id", "") or item.string("id", "")
    if kind == "tool_search_output":
        found = tools_found(_read_tools(request, item["tools"]))
        request.add("user", [] if by_vendor else result(call_id, [found]))
    elif kind.endswith("_output"):
        output = item["output"].value or item["status"].get(str) or ""
        text = output if isinstance(output, str) else dumps(output).decode()
        request.add("user", result(call_id, [text], item["status"].value == "failed"))
    elif not by_vendor:
        name = kind.removesuffix("_call")
        request.add("assistant", [ToolUse(call_id, name, arguments_text(item[OPENAI_ARGUMENTS[name]]))])


def _read_agent_item(request: ModelRequest, item: JsonNode, kind: str) -> None:
    """Reads one of the items with which an agent steers a long conversation."""
    match kind:
        case "additional_tools":
            _read_tools(request, item["tools"])
        case "configuration_update":
            _read_settings(request, item)
            _change_tools(request, item["tools"])
        case "agent_message":
            heading = f"A message from the agent {item.string('author')}:"
            request.add("user", [heading, *_read_content(item["content"], media=True)])
        # The image goes in a user's turn, since few vendors take one in the assistant's.
        case "image_generation_call" if item.has("result"):
            image = Media.inline(item.path, f"image/{item.string('output_format', 'png')}", item.string("result"))
            request.add("user", ["This image was generated:", image])
        case "current_time_reminder":
            request.add("system", [f"The time is now {item.string('current_time')}."])
        case "reasoning_deadline":
            request.add("system", [f"Finish by {item.string('deadline')}."])
        case "compaction_trigger":
            request.compacts = True
            request.note("compaction_by_summary")
            request.add("user", [_ASK_FOR_SUMMARY])
        case "compaction" | "compaction_summary" | "context_compaction":
            if summary := our_summary(item):
                request.add("user", [summary])
            elif item["encrypted_content"].value:
                raise stored(item, kind)
        case _:
            raise unknown(item, kind)


def our_summary(item: JsonNode) -> str | None:
    summary = untag_signature("summary", item["encrypted_content"].get(str))
    return summary and _SUMMARY.format(summary)


def reference_refused(item: JsonNode) -> Refused:
    return (
        item.bad(f"this item_reference {NOT_STORED}") if is_ours(item["id"].value) else stored(item, "item_reference")
    )


def _read_content(content: JsonNode, media: bool) -> list[Part]:
    if not isinstance(content.value, list):
        return [content.get(str) or ""]
    return [each for part in content.each() for each in marked([_read_part(part, media)], part)]


def _read_part(part: JsonNode, media: bool) -> Part:
    kind = part.string("type")
    if kind in ("input_text", "output_text", "text", "refusal"):
        return part.string("refusal" if kind == "refusal" else "text")
    if kind == "encrypted_content" and (text := plain_text_in(part.value)) is not None:
        return text
    refuse_stored(part, file_id="file", encrypted_content="encrypted_content")
    match kind if media else None:
        case "input_image" | "image_url":  # Some clients send chat's part, or chat's object around the address.
            address = part["image_url"]
            return Media.at(address["url"] if isinstance(address.value, dict) else address, "image")
        case "input_file" if part["file_url"].value:
            return Media.at(part["file_url"], "document", part["filename"].get(str))
        case "input_file":
            return Media.file(part["file_data"], part["filename"].get(str))
        case "input_audio":
            return Media.at(part["audio_url"], "audio") if part["audio_url"].value else read_audio(part[kind])
        case "input_video" if part["video_url"].value:
            return Media.at(part["video_url"], "video")
    raise unknown(part, kind)


def plain_text_in(part: Json) -> str | None:
    """Returns the text of an `encrypted_content` part, or None if it really is encrypted.

    When one Codex agent gives another a task, it marks the text as encrypted whichever vendor's model wrote it.
    """
    text = part.get("encrypted_content")
    return text if isinstance(text, str) and not _CIPHERTEXT.fullmatch(text) else None


def _tool_name(holder: JsonNode) -> str:
    return flat_name(holder["name"].name(), holder["namespace"].get(str))


def _read_call(request: ModelRequest, item: JsonNode, kind: str) -> ToolUse:
    is_free_text = kind == "custom_tool_call"
    arguments = free_text_arguments(item.string("input", "")) if is_free_text else arguments_text(item["arguments"])
    call = tool_call(item.string("call_id", ""), item, arguments)
    if item.has("namespace"):
        namespace = item["namespace"].name()
        name = flat_name(call.name, namespace)
        # OpenAI calls a lone tool that its own search found in a namespace of the tool's name. Such a namespace was
        # never declared, so it is ignored.
        if namespace != call.name or name in request.aliases:
            call.name = name
    return call


def _read_tools(request: ModelRequest, tools: JsonNode, namespace: str | None = None) -> list[str]:
    """Adds the tools to the request. Returns the names, as the model will see them, of those that the client runs."""
    before = len(request.tools)
    for tool in tools.each():
        kind = tool.string("type")
        if kind in ("function", "custom"):
            spec = tool[kind] if tool.has(kind) and not tool.has("name") else tool  # Some clients nest it, as in chat.
            request.add_tool(spec, spec["parameters"] if kind == "function" else None, namespace)
        elif namespace is not None or kind.startswith("computer"):
            raise unknown(tool, kind)
        elif kind == "namespace":
            _read_namespace(request, tool)
        elif built_in := _built_in_tool(tool, kind):
            request.tools.append(built_in)
            request.aliases[kind] = Alias(kind, None, False, built_in=True)
        else:
            request.server_tools.append(_server_tool(tool, kind))
    return [tool.name for tool in request.tools[before:]]


def _read_namespace(request: ModelRequest, namespace: JsonNode) -> None:
    """Reads a namespace's tools. Its description goes on the first tool, since other APIs have no field for it."""
    before = len(request.tools)
    name = namespace["name"].name()
    if _read_tools(request, namespace["tools"], name) and (about := namespace["description"].get(str)):
        first = request.tools[before]
        first.description = f"{first.description or ''}\n\nOf all {name} tools: {about}".lstrip()


def _built_in_tool(tool: JsonNode, kind: str) -> Tool | None:
    if kind == "tool_search" and tool["execution"].value == "client":
        return Tool(kind, tool["description"].get(str), tool["parameters"].get(dict) or {"type": "object"})
    is_local = tool["environment"]["type"].value in (None, "local")
    return built_in_tools.OPENAI.get(kind) if is_local else None


def _server_kind(kind: str) -> str:
    if kind.startswith("web_search"):
        return "web_search"
    return "code_execution" if kind == "code_interpreter" else kind


def _server_tool(tool: JsonNode, kind: str) -> ServerTool:
    kind = _server_kind(kind)
    if kind == "web_search":
        return web_tool(kind, tool, tool["filters"], tool["user_location"])
    if kind == "code_execution":
        if isinstance(tool["container"].value, str):
            raise stored(tool["container"], "container")
        refuse_stored(tool["container"], file_ids="file")
    return ServerTool(kind, tool.path)


def _change_tools(request: ModelRequest, change: JsonNode) -> None:
    """Applies a change to the tools. A removed one stays listed, so that the cache matches, and the model is told."""
    if change["replace"].value is not None:
        request.tools = []
        request.server_tools = []
    _read_tools(request, change["replace"])
    _read_tools(request, change["add"])
    request.add("system", [tool_withdrawn(_tool_name(tool)) for tool in change["remove"].each()])


def _read_tool_choice(request: ModelRequest, choice: JsonNode) -> None:
    if choice.value is None:
        return
    if isinstance(choice.value, str):
        request.tool_choice = choice.one_of(("auto", "none", "required"))
    elif choice.string("type") == "allowed_tools":
        request.tool_choice = choice["mode"].one_of(("auto", "required"))
        allowed = {_chosen(tool) for tool in choice["tools"].each()}
        request.allow_only(allowed)
        request.server_tools = [tool for tool in request.server_tools if tool.kind in allowed]
    elif choice["type"].value in ("function", "custom", *request.aliases):
        request.tool_choice = "required"
        request.forced_tool = _chosen(choice)
    elif any(tool.kind == _chosen(choice) for tool in request.server_tools):
        request.forced_server_tool = _chosen(choice)
    else:
        raise choice.bad("names a tool that the request does not have")


def _chosen(tool: JsonNode) -> str:
    kind = tool.string("type")
    return _tool_name(tool) if kind in ("function", "custom") else _server_kind(kind)
