"""Bedrock's Converse API, which serves every model there in one form."""

import re
from collections import Counter
from urllib.parse import quote

from msgspec.structs import replace

from rawproxy.llm.formats.bedrock.decode import REDACTED, SERVER_TOOLS, SIGNED
from rawproxy.llm.formats.common.write_request import Written, effort_changes, effort_for
from rawproxy.llm.formats.messages.write_request import DEFAULT_MAX_TOKENS, may_think
from rawproxy.llm.media import Media
from rawproxy.llm.node import bad_field
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import (
    BUDGETS,
    JSON_ONLY,
    NEUTRAL_TEXT,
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
)
from rawproxy.llm.tags import untag_signature
from rawproxy.llm.traits import Traits

WHOLE_PATH = "/converse"
HEADERS = (("Accept", "application/json"),)  # it names the type of each event's payload, also for a stream
NO_TOOLS = "Answer without calling a tool."

_NO_POINT_AFTER = {"cachePoint", "reasoningContent", "document", "video"}
_OFFICE = "application/vnd.openxmlformats-officedocument"
_FORMATS = {
    **{f"image/{name}": name for name in ("png", "jpeg", "gif", "webp")},
    **{f"audio/{name}": name for name in ("mp3", "opus", "wav", "aac", "flac", "mp4", "ogg", "m4a", "pcm", "webm")},
    **{f"video/{name}": name for name in ("mp4", "webm", "mpeg", "mpg", "wmv", "mov")},
    "image/jpg": "jpeg",
    "audio/mpeg": "mp3",
    "audio/x-wav": "wav",
    "video/quicktime": "mov",
    "video/x-matroska": "mkv",
    "video/x-flv": "flv",
    "video/x-ms-wmv": "wmv",
    "video/3gpp": "three_gp",
    "application/pdf": "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    f"{_OFFICE}.wordprocessingml.document": "docx",
    f"{_OFFICE}.spreadsheetml.sheet": "xlsx",
}


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    traits = profile.traits
    request = _with_instructions(request, traits)
    adapted = list(request.adapted)
    blocks = _Blocks(traits)
    system = blocks.of(request.system())
    messages: list[Json] = []
    for turn in request.turns():
        _add(messages, turn.role, blocks.of(turn.parts))
    tools = _tool_config(request, traits, adapted)
    if tools and (request.tool_choice == "none" or not (request.tools or request.server_tools)):
        _add(messages, "user", [{"text": NO_TOOLS}])
        adapted.append("tool_choice_by_instruction")
    messages = _in_order(messages, traits, adapted)
    sampling = present(
        maxTokens=request.max_tokens or (traits.max_output and min(traits.max_output, DEFAULT_MAX_TOKENS)),
        temperature=request.temperature,
        topP=request.top_p,
        stopSequences=request.stop or None,
    )
    effort, reasoning = _reasoning(request, traits, messages, sampling.get("maxTokens", DEFAULT_MAX_TOKENS))
    body = present(
        system=system or None,
        messages=messages,
        inferenceConfig=sampling or None,
        toolConfig=tools,
        outputConfig=_output_config(request.output) if request.output else None,
        additionalModelRequestFields=reasoning or None,
    )
    path = f"{WHOLE_PATH}-stream"
    if tools and not traits.streams_tools:
        path = WHOLE_PATH
        adapted.append("whole_answer")
    return Written(path, body, adapted=(*adapted, *effort_changes(request, effort)))


def _with_instructions(request: ModelRequest, traits: Traits) -> ModelRequest:
    """Says in words what this model cannot be told in a field."""
    if request.output and request.output.schema is None:
        request = replace(request.instructed(JSON_ONLY, "json_by_instruction"), output=None)
    if request.tool_choice == "required" and traits.forced_tool == "never":
        tool = f"the tool `{request.forced_tool}`" if request.forced_tool else "one of the tools"
        request = request.instructed(f"You must answer by calling {tool}.", "tool_choice_by_instruction")
        request = replace(request, tool_choice=None, forced_tool=None)
    return request


def _in_order(messages: list[Json], traits: Traits, adapted: list[str]) -> list[Json]:
    """The user must speak first, and some models refuse a turn that has both results and anything else."""
    ordered: list[Json] = []
    if not messages or messages[0]["role"] != "user":
        _add(ordered, "user", [{"text": NEUTRAL_TEXT}])
        adapted.append("user_first")
    for message in messages:
        results = [block for block in message["content"] if "toolResult" in block]
        if "assistant_after_tool" in traits.turns and 0 < len(results) < len(message["content"]):
            _add(ordered, "user", results)
            _add(ordered, "assistant", [{"text": NEUTRAL_TEXT}])
            message["content"] = [block for block in message["content"] if "toolResult" not in block]
            adapted.append("assistant_after_tool")
        ordered.append(message)
    return ordered


def _add(messages: list[Json], role: str, content: list[Json]) -> None:
    """Roles must alternate, also where a turn had nothing that can be sent."""
    if messages and messages[-1]["role"] == role:
        messages[-1]["content"] += content
    elif content:
        messages.append({"role": role, "content": content})


class _Blocks:
    """Writes the parts of one request, whose documents must all have names of their own."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._names: Counter[str] = Counter()

    def of(self, parts: list[Part]) -> list[Json]:
        blocks: list[Json] = []
        for part in parts:
            if isinstance(part, CacheMark):
                if self._traits.cache_marks and blocks and not blocks[-1].keys() & _NO_POINT_AFTER:
                    blocks.append(_cache_point(part, self._traits))
            elif block := self._block(part):
                blocks.append(block)
        if any("document" in block for block in blocks) and not any("text" in block for block in blocks):
            blocks.append({"text": NEUTRAL_TEXT})  # a document is refused without one
        return blocks

    def _block(self, part: Part) -> Json | None:
        match part:
            case str():
                return {"text": part} if part.strip() else None
            case Media():
                text = part.text()
                return self._media(part) if text is None else self._block(text)
            case ToolUse():
                return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.arguments_object()}}
            case ToolResult():
                content = [block for inner in part.parts if (block := self._block(inner))]
                content = content or [{"text": "Error" if part.is_error else ""}]
                status = "error" if part.is_error else None
                return {"toolResult": present(toolUseId=part.id, content=content, status=status)}
            case Reasoning():
                reasoning = self._reasoning(part)
                return {"reasoningContent": reasoning} if reasoning else None
        return None

    def _media(self, media: Media) -> Json:
        form = _FORMATS.get(media.media_type.lower())
        if media.url or form is None:
            raise media.refused("bedrock")
        name = self._name(media.name) if media.kind == "document" else None
        return {media.kind: present(format=form, name=name, source={"bytes": media.data})}

    def _name(self, file_name: str) -> str:
        name = re.sub(r"[^A-Za-z0-9-]+", " ", file_name[:150]).strip() or "document"
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} ({self._names[name]})"

    def _reasoning(self, part: Reasoning) -> Json | None:
        maker = self._traits.maker or ""
        if data := untag_signature(REDACTED, part.signature, maker):
            return {"redactedContent": data}
        if signature := untag_signature(SIGNED, part.signature, maker):
            return {"reasoningText": {"text": part.text, "signature": signature}}
        wanted = part.text and self._traits.reasoning_content in ("send", "require")
        return {"reasoningText": {"text": part.text}} if wanted else None


def _cache_point(mark: CacheMark, traits: Traits) -> Json:
    return {"cachePoint": present(type="default", ttl="1h" if mark.long and traits.maker == "anthropic" else None)}


def _tool_config(request: ModelRequest, traits: Traits, adapted: list[str]) -> Json | None:
    """Converse cannot say `none`, and refuses a history of calls unless some tool is defined."""
    called = dict.fromkeys(request.tool_names().values())
    tools = request.tools if called or request.tool_choice != "none" else []
    if called and not tools:
        tools = [Tool(name, "No longer available.", {"type": "object", "properties": {}}) for name in called]
        adapted.append("tools_from_history")
    if any(tool.strict for tool in tools):
        adapted.append("strict")  # few models take it, and the rest refuse the request
    specs: list[Json] = []
    for tool in tools:
        schema = {"json": {"type": "object"} | tool.schema}
        specs.append({"toolSpec": present(name=tool.name, description=tool.description or None, inputSchema=schema)})
        if tool.cache and traits.maker == "anthropic":  # other models refuse a mark among the tools
            specs.append(_cache_point(tool.cache, traits))
    if request.tool_choice != "none":
        specs += [{"systemTool": {"name": SERVER_TOOLS[tool.kind]}} for tool in request.server_tools]
    choice = {"tool": {"name": request.forced_tool}} if request.forced_tool else {"any": {}}
    return present(tools=specs, toolChoice=choice if request.tool_choice == "required" else None) if specs else None


def _output_config(output: JsonOutput) -> Json:
    schema = present(name=output.name, description=output.description, schema=output.schema)
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}}


def _reasoning(request: ModelRequest, traits: Traits, messages: list[Json], limit: int) -> tuple[str | None, Json]:
    """The effort that is asked for, and the model's own fields for that, which Converse passes on."""
    effort = effort_for(request, traits) if traits.reasoning else None
    if effort in (None, "none"):
        return effort, {"thinking": {"type": "disabled"}} if effort and traits.maker == "anthropic" else {}
    if traits.reasoning == "adaptive":
        return effort, {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}
    if traits.reasoning == "budget":
        budget = traits.budget(min(request.budget or BUDGETS[effort], limit // 2))
        if request.tool_choice == "required" or budget >= limit or not may_think(messages):
            return None, {}
        return effort, {"thinking": {"type": "enabled", "budget_tokens": budget}}
    if traits.maker == "amazon":
        return effort, {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}
    return effort, {"reasoning_effort": effort}


def path_segment(model: str, safe: str = "") -> str:
    """Behind a wildcard the name is a client's, and must not lead anywhere else that our identity may go."""
    if not model.strip("."):
        raise bad_field("model", "must be a model's id")
    return quote(model, safe=safe)
