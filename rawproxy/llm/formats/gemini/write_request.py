"""Writes a request for Google's Gemini API."""

from rawproxy.llm.formats.chat.write_request import call_signatures
from rawproxy.llm.formats.common.write_request import Written, effort_changes, effort_for
from rawproxy.llm.media import Media
from rawproxy.llm.node import bad_field
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import (
    BUDGETS,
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
    calls = {call_id: (at, name) for at, (call_id, name) in enumerate(request.tool_names().items())}
    turns = [
        ("model", _model_parts(turn, profile.vendor))
        if turn.role == "assistant"
        else ("user", _user_parts(turn, calls))
        for turn in request.turns()
    ]
    body: Json = {"contents": [{"role": role, "parts": parts} for role, parts in turns if parts]}
    if system := only(str, request.system()):
        body["systemInstruction"] = {"parts": [{"text": text} for text in system]}
    body |= present(tools=_tools(request) or None, toolConfig=_tool_config(request) or None)
    effort = effort_for(request, profile.traits)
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
        thinkingConfig=_thinking(request, effort, profile.traits),
    )
    return Written(":streamGenerateContent?alt=sse", body, (), effort_changes(request, effort))


def _tools(request: ModelRequest) -> list[Json]:
    functions = [
        present(name=tool.name, description=tool.description, parametersJsonSchema=tool.schema)
        for tool in request.tools
    ]
    # `NONE` speaks only of functions.
    built_in: list[Json] = [
        {SERVER_TOOLS[tool.kind]: {}} for tool in request.server_tools if request.tool_choice != "none"
    ]
    return [{"functionDeclarations": functions}, *built_in] if functions else built_in


def _tool_config(request: ModelRequest) -> Json:
    if not request.tools:
        return {}
    allowed = [request.forced_tool] if request.forced_tool else request.allowed_tools
    calling = request.tool_choice and present(mode=_MODES[request.tool_choice], allowedFunctionNames=allowed)
    # Google refuses its own tools beside functions without this.
    return present(functionCallingConfig=calling, includeServerSideToolInvocations=bool(request.server_tools) or None)


def _thinking(request: ModelRequest, effort: str | None, traits: Traits) -> Json | None:
    if request.think is None or traits.reasoning == "none":
        return None
    config: Json = {"includeThoughts": request.think}
    if effort is None and request.think:
        return config
    if effort is None or effort == "none":
        return config | {"thinkingBudget": 0}
    if traits.reasoning == "effort":
        return config | {"thinkingLevel": effort.upper()}
    # One that cannot stop thinking gets the least that it takes.
    return config | {"thinkingBudget": traits.budget((request.budget or BUDGETS[effort]) if request.think else 0)}


def _model_parts(turn: Message, vendor: str) -> list[Json]:
    parts: list[Json] = []
    signatures = iter(call_signatures(turn.parts, vendor))
    for part in turn.parts:
        if isinstance(part, str):
            parts.append({"text": part})
        elif isinstance(part, Reasoning):
            parts += untag_tool_run("google-tool", part.signature, vendor)
        elif isinstance(part, Media):
            parts.append(_media(part))
        elif isinstance(part, ToolUse):
            call = present(id=_id(part.id), name=part.name, args=part.arguments_object())
            parts.append(present(functionCall=call, thoughtSignature=next(signatures)))
    return parts


def _user_parts(turn: Message, calls: dict[str, tuple[int, str]]) -> list[Json]:
    """`calls` has each call's place and name, by its id."""
    results = only(ToolResult, turn.parts)
    for result in results:
        if result.id not in calls:
            raise bad_field(result.field, "answers no earlier tool call")
    # Where calls have no ids, only the order says which of two calls to one function a result answers.
    parts: list[Json] = []
    for result in sorted(results, key=lambda result: calls[result.id]):
        response = {"error" if result.is_error else "output": text_of(result.parts)}
        parts.append({"functionResponse": present(id=_id(result.id), name=calls[result.id][1], response=response)})
    rest = [*(media for result in results for media in only(Media, result.parts)), *turn.parts]
    return parts + [
        {"text": part} if isinstance(part, str) else _media(part) for part in rest if isinstance(part, str | Media)
    ]


def _id(call_id: str) -> str | None:
    """A vendor that gave no id may refuse one."""
    return None if is_ours(call_id) else call_id


def _media(media: Media) -> Json:
    if not media.url:
        return {"inlineData": {"mimeType": media.media_type, "data": media.data}}
    return {"fileData": {"mimeType": media.media_type, "fileUri": media.url}}
