"""Writes a request for Google's Gemini API."""

from rawproxy.llm.formats.chat.signatures import call_signatures
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.media import Media
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import (
    Json,
    Message,
    ModelRequest,
    Reasoning,
    ToolResult,
    ToolUse,
    only,
    present,
    text_of,
)
from rawproxy.llm.tags import is_ours, untag_tool_run
from rawproxy.llm.traits import Traits

SERVER_TOOLS = {"web_search": "googleSearch", "web_fetch": "urlContext", "code_execution": "codeExecution"}

_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    calls = {call.id: (at, call.name) for at, call in enumerate(request.calls)}
    contents = [
        {"role": "model", "parts": _model_parts(turn, profile.vendor)}
        if turn.role == "assistant"
        else {"role": turn.role, "parts": _user_parts(turn, calls)}
        for turn in request.turns()
    ]
    body: Json = {"contents": [content for content in contents if content["parts"]]}
    if system := only(str, request.system()):
        body["systemInstruction"] = {"parts": [{"text": text} for text in system]}
    body |= present(tools=_tools(request) or None, toolConfig=_tool_config(request) or None)
    # The penalties are left out, since most of Google's models refuse them.
    body["generationConfig"] = present(
        maxOutputTokens=request.max_tokens,
        stopSequences=request.stop or None,
        temperature=request.temperature,
        topP=request.top_p,
        topK=request.top_k,
        seed=request.seed,
        responseMimeType=request.output and "application/json",
        responseJsonSchema=request.output and request.output.schema,
        responseLogprobs=request.logprobs is not None or None,
        logprobs=request.logprobs or None,
        thinkingConfig=_thinking(request, profile.traits),
    )
    return Written(":streamGenerateContent?alt=sse", body)


def _tools(request: ModelRequest) -> list[Json]:
    functions = [
        present(name=tool.name, description=tool.description, parametersJsonSchema=tool.schema)
        for tool in request.tools
    ]
    # The mode `NONE` forbids only functions, so Google's own tools are left out then.
    built_in: list[Json] = [
        {SERVER_TOOLS[tool.kind]: {}} for tool in request.server_tools if request.tool_choice != "none"
    ]
    return [{"functionDeclarations": functions}, *built_in] if functions else built_in


def _tool_config(request: ModelRequest) -> Json:
    if not request.tools:
        return {}
    allowed = [request.forced_tool] if request.forced_tool else request.allowed_tools
    calling = request.tool_choice and present(mode=_MODES[request.tool_choice], allowedFunctionNames=allowed)
    # Without `includeServerSideToolInvocations`, Google refuses its own tools beside functions.
    return present(functionCallingConfig=calling, includeServerSideToolInvocations=bool(request.server_tools) or None)


def _thinking(request: ModelRequest, traits: Traits) -> Json | None:
    if request.think is None or traits.reasoning == "none":
        return None
    config: Json = {"includeThoughts": request.think}
    if request.turns_reasoning_off:
        return config | {"thinkingBudget": 0}
    if request.effort and traits.reasoning == "effort":
        return config | {"thinkingLevel": request.effort.upper()}
    return config | present(thinkingBudget=request.budget)


def _model_parts(turn: Message, vendor: str) -> list[Json]:
    parts: list[Json] = []
    signatures = (signature for signature, _ in call_signatures(turn.parts, vendor))
    for part in turn.parts:
        if isinstance(part, str):
            parts.append({"text": part})
        elif isinstance(part, Reasoning):
            parts += untag_tool_run("google-tool", part.signature, vendor)
        elif isinstance(part, Media):
            parts.append(_media(part))
        elif isinstance(part, ToolUse):
            call = present(id=_id(part.id), name=part.name, args=part.arguments_json())
            parts.append(present(functionCall=call, thoughtSignature=next(signatures)))
    return parts


def _user_parts(turn: Message, calls: dict[str, tuple[int, str]]) -> list[Json]:
    """Returns a user turn's parts, with the results first. `calls` has each call's position and name, by its id."""
    results = only(ToolResult, turn.parts)
    # Results go in the order of their calls. Without ids, nothing else tells two calls to one function apart.
    parts: list[Json] = []
    for result in sorted(results, key=lambda result: calls[result.id]):
        response = {"error" if result.is_error else "output": text_of(result.parts)}
        parts.append({"functionResponse": present(id=_id(result.id), name=calls[result.id][1], response=response)})
    others = [part for part in turn.parts if isinstance(part, str | Media)]
    return parts + [{"text": part} if isinstance(part, str) else _media(part) for part in others]


def _id(call_id: str) -> str | None:
    """Returns the call's id, or None if we made it, since a vendor that gave no id may refuse one."""
    return None if is_ours(call_id) else call_id


def _media(media: Media) -> Json:
    if not media.url:
        return {"inlineData": {"mimeType": media.media_type, "data": media.data}}
    return {"fileData": {"mimeType": media.media_type, "fileUri": media.url}}
