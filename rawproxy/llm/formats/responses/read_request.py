"""/v1/responses: its requests. The answers are in `responses_encoder`."""

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.formats.common import built_in_tools
from rawproxy.llm.formats.common.built_in_tools import OPENAI_ARGUMENTS
from rawproxy.llm.formats.common.openai import read_audio, read_output
from rawproxy.llm.formats.common.read_request import (
    marked,
    record_text,
    refuse_stored,
    result,
    stored,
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
_STORE_ADVICE = "; set `store: false`, and the client will send the items themselves"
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
    # Inside a string the closing quote would be escaped, so this finds the item type alone.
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
        request.tool_choice, request.output = "none", None
    else:
        _read_tool_choice(request, body["tool_choice"])
    return request


def _read_settings(request: ModelRequest, holder: JsonNode) -> None:
    """Those that a `configuration_update` may change."""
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
            request.add(role, _read_content(item["content"], media=role == "user"))
        case "function_call" | "custom_tool_call":
            source = item["arguments" if kind == "function_call" else "input"]
            arguments = source.need(str) if kind == "function_call" else free_text_arguments(source.need(str))
            request.add("assistant", [ToolUse(item.string("call_id"), _called(request, item), arguments, source.path)])
        case "function_call_output" | "custom_tool_call_output":
            parts = _read_content(item["output"], media=True)
            # Codex hands over what comes of its own accord, such as a late result, as an output of no call.
            call_id = item["call_id"]
            request.add("user", parts if call_id.value is None else result(call_id, parts))
        case "reasoning":
            text = "\n\n".join(part.string("text") for part in item["content"].each() or item["summary"].each())
            request.add("assistant", [Reasoning(text, item["encrypted_content"].get(str))])
        case "item_reference":
            raise reference_refused(item)
        case _ if kind in RECORDS:
            # For ours, what the vendor wants back came in a tagged signature beside it.
            request.add("assistant", [] if is_ours(item["id"].value) else [record_text(item)])
        case _ if kind in _BUILT_IN:
            _read_built_in(request, item, kind)
        case _:
            _read_agent_item(request, item, kind)


def _read_built_in(request: ModelRequest, item: JsonNode, kind: str) -> None:
    """A call to a tool that the API defines, or its result."""
    by_vendor = item["execution"].value == "server" or (kind.startswith("tool_search") and not item["call_id"].value)
    call_id = item["call_id" if item["call_id"].value else "id"]
    if kind == "tool_search_output":
        found = tools_found(_read_tools(request, item["tools"]))
        request.add("user", [] if by_vendor else result(call_id, [found]))
    elif kind.endswith("_output"):
        output = item["output"].value or item["status"].get(str) or ""
        text = output if isinstance(output, str) else dumps(output).decode()
        request.add("user", result(call_id, [text], item["status"].value == "failed"))
    elif not by_vendor:
        name = kind.removesuffix("_call")
        source = item[OPENAI_ARGUMENTS[name]]
        request.add("assistant", [ToolUse(call_id.need(str), name, dumps(source.need(dict)).decode(), source.path)])


def _read_agent_item(request: ModelRequest, item: JsonNode, kind: str) -> None:
    """The items with which an agent steers a long conversation."""
    match kind:
        case "additional_tools":
            _read_tools(request, item["tools"])
        case "configuration_update":
            _read_settings(request, item)
            _change_tools(request, item["tools"])
        case "agent_message":
            heading = f"A message from the agent {item.string('author')}:"
            request.add("user", [heading, *_read_content(item["content"], media=True)])
        case "image_generation_call" if item.has("result"):  # few vendors take an image in the assistant's turn
            image = Media(
                "image", item.path, "", f"image/{item['output_format'].get(str) or 'png'}", item.string("result")
            )
            request.add("user", ["This image was generated:", image])
        case "current_time_reminder":
            request.add("system", [f"The time is now {item.string('current_time')}."])
        case "reasoning_deadline":
            request.add("system", [f"Finish by {item.string('deadline')}."])
        case "compaction_trigger":
            request.compacts = True
            request.adapted.append("compaction_by_summary")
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
    if is_ours(item["id"].value):
        return item.bad(
            f"this item_reference names an answer that rawproxy translated and did not store{_STORE_ADVICE}"
        )
    return stored(item, "item_reference", _STORE_ADVICE)


def _read_content(content: JsonNode, media: bool) -> list[Part]:
    if not isinstance(content.value, list):
        return [content.need(str)]
    return [each for part in content.each() for each in marked([_read_part(part, media)], part)]


def _read_part(part: JsonNode, media: bool) -> Part:
    kind = part.string("type")
    if kind in ("input_text", "output_text", "text", "refusal"):
        return part["refusal" if kind == "refusal" else "text"].need(str)
    refuse_stored(part, file_id="file", encrypted_content="encrypted_content")
    match kind if media else None:
        case "input_image":
            return Media.at(part["image_url"], "image")
        case "input_file" if part["file_url"].value:
            return Media.at(part["file_url"], "document", part["filename"].get(str))
        case "input_file":
            return Media.file(part["file_data"], part["filename"].get(str))
        case "input_audio":
            return Media.at(part["audio_url"], "audio") if part["audio_url"].value else read_audio(part[kind])
        case "input_video" if part["video_url"].value:
            return Media.at(part["video_url"], "video")
    raise unknown(part, kind)


def _tool_name(holder: JsonNode) -> str:
    return flat_name(holder["name"].name(), holder["namespace"].get(str))


def _called(request: ModelRequest, call: JsonNode) -> str:
    """A lone tool that OpenAI's own search found is called in a namespace of its own name."""
    name = _tool_name(call)
    is_lone = call.has("namespace") and call["namespace"].value == call["name"].value and name not in request.aliases
    return call.string("name") if is_lone else name


def _read_tools(request: ModelRequest, tools: JsonNode, namespace: str | None = None) -> list[str]:
    """Returns the names by which the model will know the client's."""
    before = len(request.tools)
    for tool in tools.each():
        kind = tool.string("type")
        if kind in ("function", "custom"):
            schema = tool["parameters"] if kind == "function" else None
            request.add_tool(tool, schema, namespace)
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
    """What it says of itself has no other place, so its first tool says it."""
    before, name = len(request.tools), namespace["name"].name()
    if _read_tools(request, namespace["tools"], name) and (about := namespace["description"].get(str)):
        first = request.tools[before]
        first.description = f"{first.description or ''}\n\nOf all {name} tools: {about}".lstrip()


def _built_in_tool(tool: JsonNode, kind: str) -> Tool | None:
    if kind == "tool_search" and tool["execution"].value == "client":
        return Tool(kind, tool["description"].get(str), tool["parameters"].get(dict) or {"type": "object"})
    is_local = tool["environment"]["type"].value in (None, "local")
    return built_in_tools.OPENAI.get(kind) if is_local else None


def _server_kind(kind: str) -> str:
    return "web_search" if kind.startswith("web_search") else "code_execution" if kind == "code_interpreter" else kind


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
    """A withdrawn tool stays in the list, whose start the vendor has cached."""
    if change["replace"].value is not None:
        request.tools, request.server_tools = [], []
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
        request.tool_choice, request.forced_tool = "required", _chosen(choice)
    elif any(tool.kind == _chosen(choice) for tool in request.server_tools):
        request.forced_server_tool = _chosen(choice)
    else:
        raise choice.bad("names a tool that the request does not have")


def _chosen(tool: JsonNode) -> str:
    kind = tool.string("type")
    return _tool_name(tool) if kind in ("function", "custom") else _server_kind(kind)
