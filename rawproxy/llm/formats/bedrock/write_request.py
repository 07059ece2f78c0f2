"""Writes a request for Bedrock's Converse API, which serves every model there in one form."""

import re
from collections import Counter
from urllib.parse import quote

from rawproxy.llm.formats.bedrock.decode import REDACTED, SERVER_TOOLS, SIGNED
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.messages.write_request import claudes_thinking
from rawproxy.llm.media import Media
from rawproxy.llm.node import bad_field
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import (
    NEUTRAL_TEXT,
    CacheMark,
    Json,
    JsonOutput,
    ModelRequest,
    Part,
    Reasoning,
    ToolResult,
    ToolUse,
    present,
)
from rawproxy.llm.tags import untag_signature
from rawproxy.llm.traits import Traits

WHOLE_PATH = "/converse"
# A streamed request accepts JSON too, since Bedrock takes `Accept` for the type of each event's payload.
HEADERS = (("Accept", "application/json"),)

# Converse refuses a cache mark directly after a block of these kinds.
_NO_POINT_AFTER = {"cachePoint", "reasoningContent", "document", "video"}
_OFFICE = "application/vnd.openxmlformats-officedocument"
_FORMATS = {
    **{f"image/{name}": name for name in ("png", "jpeg", "gif", "webp")},
    **{f"audio/{name}": name for name in ("mp3", "opus", "wav", "aac", "flac", "mp4", "ogg", "m4a", "pcm", "webm")},
    **{f"video/{name}": name for name in ("mp4", "webm", "mpeg", "mpg", "wmv", "mov")},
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
    blocks = _Blocks(traits)
    system = blocks.of(request.system())
    turns = [{"role": turn.role, "content": blocks.of(turn.parts)} for turn in request.turns()]
    sampling = present(
        maxTokens=request.max_tokens,
        temperature=request.temperature,
        topP=request.top_p,
        stopSequences=request.stop or None,
    )
    body = present(
        system=system or None,
        messages=[turn for turn in turns if turn["content"]],
        inferenceConfig=sampling or None,
        toolConfig=_tool_config(request, traits),
        outputConfig=request.output and _output_config(request.output),
        additionalModelRequestFields=_reasoning(request, traits) or None,
    )
    return Written(f"{WHOLE_PATH}-stream" if request.may_stream else WHOLE_PATH, body)


class _Blocks:
    """Writes one request's parts as content blocks. It gives each document a unique name, as Converse requires."""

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
            blocks.append({"text": NEUTRAL_TEXT})  # A turn with a document is refused unless it has a text too.
        return blocks

    def _block(self, part: Part) -> Json | None:
        match part:
            case str():
                return {"text": part} if part.strip() else None
            case Media():
                text = part.text()
                return self._media(part) if text is None else self._block(text)
            case ToolUse():
                return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.arguments_json()}}
            case ToolResult():
                content = [block for inner in part.parts if (block := self._block(inner))]
                content = content or [{"text": "Error" if part.is_error else "(empty)"}]  # A blank text is refused.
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


def _tool_config(request: ModelRequest, traits: Traits) -> Json | None:
    specs: list[Json] = []
    for tool in request.tools:
        schema = {"json": {"type": "object"} | tool.schema}
        specs.append({"toolSpec": present(name=tool.name, description=tool.description or None, inputSchema=schema)})
        if tool.cache and traits.maker == "anthropic":  # Other models refuse a cache mark among the tools.
            specs.append(_cache_point(tool.cache, traits))
    specs += [{"systemTool": {"name": SERVER_TOOLS[tool.kind]}} for tool in request.server_tools]
    choice = {"tool": {"name": request.forced_tool}} if request.forced_tool else {"any": {}}
    return present(tools=specs, toolChoice=choice if request.tool_choice == "required" else None) if specs else None


def _output_config(output: JsonOutput) -> Json:
    if output.schema is None:
        # Converse has no JSON mode. We write chat's `json_object`, which `fit` turns into an instruction.
        return {"textFormat": {"type": "json_object"}}
    schema = present(name=output.name, description=output.description, schema=output.schema)
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}}


def _reasoning(request: ModelRequest, traits: Traits) -> Json:
    """Returns the model's own fields for reasoning. Converse has none, but passes these on to the model."""
    effort = request.effort
    if effort is None:
        return {}
    if traits.reasoning in ("adaptive", "budget"):
        return claudes_thinking(request, traits)
    if traits.maker == "openai":
        return {"reasoning": {"effort": effort}}
    if effort == "none":
        return {}
    if traits.maker == "amazon":
        return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}
    return {"reasoning_effort": effort}


def path_segment(model: str, safe: str = "") -> str:
    """Escapes a model's name for a URL. A client may have chosen it, so it must not lead to another path."""
    if not model.strip("."):
        raise bad_field("model", "must be a model's id")
    return quote(model, safe=safe)
