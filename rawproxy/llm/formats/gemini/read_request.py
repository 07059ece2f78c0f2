"""Reads a Gemini request into the common one."""

from rawproxy.llm.formats.common.read_request import refuse_stored
from rawproxy.llm.formats.gemini.contents import UPLOADS, read_contents, read_part
from rawproxy.llm.formats.gemini.proto import ProtoNode, camel_case, json_schema, member, with_plain_types
from rawproxy.llm.node import JsonNode, Members, bad_field
from rawproxy.llm.request import Json, JsonOutput, ModelRequest, ServerTool

SERVER_TOOLS = {
    "googleSearch": "web_search",
    "googleSearchRetrieval": "web_search",
    "enterpriseWebSearch": "web_search",
    "urlContext": "web_fetch",
    "codeExecution": "code_execution",
}

_NAMES = {
    "stop": "generationConfig.stopSequences",
    "output": "generationConfig.responseMimeType",
    "logprobs": "generationConfig.responseLogprobs",
}
_TOOL_CHOICES = {"MODE_UNSPECIFIED": None, "AUTO": "auto", "VALIDATED": "auto", "ANY": "required", "NONE": "none"}
_EFFORTS = {"THINKING_LEVEL_UNSPECIFIED": None, "MINIMAL": "minimal", "LOW": "low", "MEDIUM": "medium", "HIGH": "high"}


def check(fields: Members) -> None:
    start = bytes(memoryview(fields.get("contents", b""))[:256])
    if not start.startswith((b"[", b"{")) or start[1:].lstrip().startswith((b"]", b"}")):
        raise bad_field("contents", "must be an array that is not empty")


def is_pinned(fields: Members) -> bool:
    return bool(member(fields, "cachedContent").value) or UPLOADS.encode() in bytes(fields.get("contents", b""))


def wants_thoughts(fields: Members) -> bool:
    """Whether the client asked to see reasoning. Any other client would take it for the answer's text."""
    return bool(member(fields, "generationConfig")["thinkingConfig"]["includeThoughts"].get(bool))


def read(request_body: JsonNode) -> ModelRequest:
    body = ProtoNode(request_body.value)
    refuse_stored(body, cachedContent="cache", modelArmorConfig="template")
    request = _read_config(body["generationConfig"])
    if body["safetySettings"].value:
        request.note("safety_settings_left_out")
    request.add("system", [read_part(part) for part in body["systemInstruction"]["parts"].each()])
    read_contents(request, body["contents"])
    for tool in body["tools"].each():
        _read_tool(request, tool)
    _read_tool_choice(request, body["toolConfig"]["functionCallingConfig"])
    return request


def _read_config(config: ProtoNode) -> ModelRequest:
    if config["candidateCount"].whole_number() not in (None, 0, 1):
        raise config["candidateCount"].untranslatable()
    if any(modality.need(str).upper() != "TEXT" for modality in config["responseModalities"].each()):
        raise config["responseModalities"].untranslatable()
    request = ModelRequest(
        _NAMES,
        max_tokens=config["maxOutputTokens"].whole_number(),
        stop=[each.need(str) for each in config["stopSequences"].each()],
        output=_read_output(config),
        logprobs=(config["logprobs"].whole_number() or 0) if config["responseLogprobs"].get(bool) else None,
        temperature=config["temperature"].get(float),
        top_p=config["topP"].get(float),
        top_k=config["topK"].whole_number(),
        seed=config["seed"].whole_number(),
        presence_penalty=config["presencePenalty"].get(float),
        frequency_penalty=config["frequencyPenalty"].get(float),
    )
    _read_thinking(request, config["thinkingConfig"])
    return request


def _read_output(config: ProtoNode) -> JsonOutput | None:
    media_type = config["responseMimeType"]
    if media_type.get(str) in (None, "", "text/plain"):
        return None
    if media_type.value != "application/json":
        raise media_type.untranslatable()
    return JsonOutput(_read_schema(config["responseJsonSchema"], config["responseSchema"]))


def _read_schema(as_json_schema: ProtoNode, in_googles_form: ProtoNode) -> Json | None:
    schema: Json | None = with_plain_types(as_json_schema.get(dict))
    return schema if in_googles_form.value is None else json_schema(in_googles_form)


def _read_thinking(request: ModelRequest, thinking: ProtoNode) -> None:
    """Reads `thinkingConfig`. A budget of -1, or `includeThoughts` alone, lets the model choose the effort."""
    budget = thinking["thinkingBudget"].whole_number()
    level = thinking["thinkingLevel"]
    if level.value is not None:
        request.effort = _EFFORTS[level.enum(_EFFORTS)]
    elif budget is not None and budget > 0:
        request.set_budget(budget)
    if request.effort or budget is not None or thinking["includeThoughts"].get(bool):
        request.think = budget != 0


def _read_tool(request: ModelRequest, tool: ProtoNode) -> None:
    for function in tool["functionDeclarations"].each():
        schema = _read_schema(function["parametersJsonSchema"], function["parameters"])
        request.add_tool(function, JsonNode(schema))
    for key, options in tool.need(dict).items():
        if (name := camel_case(key)) != "functionDeclarations" and options is not None:
            blocked = [domain.need(str) for domain in tool[key]["excludeDomains"].each()]
            request.server_tools.append(
                ServerTool(SERVER_TOOLS.get(name, name), tool[key].path, blocked_domains=blocked or None)
            )


def _read_tool_choice(request: ModelRequest, choice: ProtoNode) -> None:
    if choice["mode"].value is None or not request.tools:
        return
    request.tool_choice = _TOOL_CHOICES[choice["mode"].enum(_TOOL_CHOICES)]
    allowed = [name.need(str) for name in choice["allowedFunctionNames"].each()]
    if len(allowed) == 1 and request.tool_choice == "required":
        request.forced_tool = allowed[0]
    elif allowed:
        request.allow_only(allowed)
