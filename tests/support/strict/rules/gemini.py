"""Google's generateContent, on the Gemini API and on Vertex."""

import base64
import functools
import json
import re
from typing import Required, TypedDict

from tests.support.strict.errors import Refused, refuse_if
from tests.support.strict.rules.common import is_valid_schema, repeated, subschemas
from tests.support.strict.shapes import Shape
from tests.support.strict.signatures import is_signed

# The SDK's `Schema` has JSON Schema's spellings too, and turns them into these before it sends.
SCHEMA_LACKS = ("additionalProperties", "defs", "ref")
EXTRA = {"GenerationConfig.imageConfig", "GenerationConfig.responseJsonSchema"}
SHAPES = {
    "gemini": Shape(EXTRA, hidden="not supported in Gemini API"),
    "vertex": Shape(EXTRA | {"Body.labels", "Body.modelArmorConfig"}),
}
# Members whose values are the client's own JSON, in which no name is respelled.
OPAQUE = {"args", "response", "parametersJsonSchema", "responseJsonSchema", "properties", "labels", "default"}
LISTS = {"contents", "parts", "tools", "functionDeclarations", "safetySettings"}
DATA = {
    *("text", "inlineData", "fileData", "functionCall", "functionResponse"),
    *("executableCode", "codeExecutionResult", "toolCall", "toolResponse"),
}
STAND_INS = ("skip_thought_signature_validator", "context_engineering_is_the_way_to_go")
NAME = "[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}"
THIRD = "gemini-[3-9]* gemini-*-latest"
BUDGETS = {"gemini-2.5-pro*": (128, 32768), "gemini-2.5-flash-lite*": (512, 24576), "gemini-2.5-flash*": (1, 24576)}
LEVELS = {"gemini-3-pro*": ("LOW", "HIGH"), "gemini-*pro*": ("LOW", "MEDIUM", "HIGH")}


def check(request):
    request.body = canonical(request.body)
    if fault := SHAPES.get(request.vendor, SHAPES["gemini"]).fault(request.body, _body_type()):
        raise misshapen(fault)
    for rule in (_contents, _calls_are_answered, _signatures, _tools, _settings, _thinking):
        rule(request)


@functools.cache
def _body_type():
    from google.genai import types  # This takes a second, which other dialects' tests need not spend.

    class Body(TypedDict, total=False):
        model: str
        contents: Required[list[types.Content]]
        systemInstruction: types.Content
        tools: list[types.Tool]
        toolConfig: types.ToolConfig
        safetySettings: list[types.SafetySetting]
        generationConfig: types.GenerationConfig
        cachedContent: str
        serviceTier: str

    return Body


def canonical(value, name=None):
    """Returns a request in one spelling.

    Protobuf's JSON also takes names in snake case, null for an absent member, and one object for a list of one.
    """
    if name in OPAQUE and name != "properties":
        return value
    if isinstance(value, list):
        return [canonical(each) for each in value]
    if not isinstance(value, dict):
        return value
    if name == "properties":
        return {key: canonical(each) for key, each in value.items()}
    members = {_camel(key): canonical(each, _camel(key)) for key, each in value.items() if each is not None}
    return [members] if name in LISTS else members


@functools.cache
def _camel(name):
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def misshapen(fault):
    where = re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", fault.indexed)
    if fault.kind == "unknown":
        inside = f" at '{where.rpartition('.')[0]}'" if len(fault.path) > 1 else ""
        return Refused(f'Invalid JSON payload received. Unknown name "{fault.path[-1]}"{inside}: Cannot find field.')
    if fault.kind == "missing":
        return Refused(f"* GenerateContentRequest.{where}: {fault.path[-1]} is not specified\n")
    return Refused(f"Invalid value at '{where}', {str(fault.got)[:80]!r}")


def _named(content, kind):
    return [part[kind] for part in content.get("parts", ()) if kind in part]


def _contents(request):
    contents = request.body["contents"]
    refuse_if(not contents, "* GenerateContentRequest.contents: contents is not specified\n")
    for at, content in enumerate(contents):
        where = f"* GenerateContentRequest.contents[{at}].parts"
        refuse_if(content.get("role", "user") not in ("user", "model"), "Please use a valid role: user, model.")
        refuse_if(not content.get("parts"), f"{where}: contents.parts must not be empty.\n")
        for index, part in enumerate(content["parts"]):
            held = [name for name in part if name in DATA and part[name] != ""]
            words = f"{where}[{index}].data: required oneof field 'data' must have one initialized field\n"
            refuse_if(len(held) > 1 or not (held or "thoughtSignature" in part), words)
            for kind in ("functionCall", "functionResponse"):
                words = f"{where}[{index}].function_{kind[8:].lower()}.name: Name cannot be empty.\n"
                refuse_if(kind in part and not part[kind].get("name"), words)
            words = "Unable to submit request because it must have a mimeType parameter."
            refuse_if("inlineData" in part and not part["inlineData"].get("mimeType"), words)
    if request.is_for("gemma-[1-3]*"):
        words = f"is not enabled for models/{request.model}"
        refuse_if("systemInstruction" in request.body, f"Developer instruction {words}")
        refuse_if(request.body.get("tools"), f"Function calling {words}")


def _turns(request):
    """A model's contents in a row are one turn: Google's SDK keeps each chunk of a streamed answer as a content."""
    turns = []
    for content in request.body["contents"]:
        if turns and turns[-1].get("role") == content.get("role") == "model":
            turns[-1] = content | {"parts": turns[-1]["parts"] + content["parts"]}
        else:
            turns.append(content)
    return turns


def _calls_are_answered(request):
    calls = []
    before = None
    for content in _turns(request):
        results = _named(content, "functionResponse")
        refuse_if(
            results and not calls,
            "Please ensure that function response turn comes immediately after a function call turn.",
        )
        refuse_if(
            len(results) != len(calls),
            "Please ensure that the number of function response parts is equal to the number of function call parts "
            "of the function call turn.",
        )
        calls = _named(content, "functionCall")
        refuse_if(
            calls and before is None,
            "Please ensure that function call turn comes immediately after a user turn or after a function response "
            "turn.",
        )
        before = content
    mixed = _named(before, "functionResponse") and _named(before, "text")
    refuse_if(mixed and request.vendor == "vertex", "Requests ending with a model turn are not supported.")


def _signatures(request):
    contents = _turns(request)
    asks = [at for at, each in enumerate(contents) if each.get("role") != "model"]
    start = max((at for at in asks if not _named(contents[at], "functionResponse")), default=-1)
    for at, content in enumerate(contents):
        first = next((part for part in content["parts"] if "functionCall" in part), None)
        if first:
            check_call_signature(request, first["functionCall"]["name"], first.get("thoughtSignature"), at, at > start)
        for part in content["parts"]:
            _check_genuine(request, part.get("thoughtSignature"))


def check_call_signature(request, name, signature, at, in_this_turn):
    refuse_if(
        in_this_turn and not signature and request.is_for(THIRD),
        "Function call is missing a thought_signature in functionCall parts. This is required for tools to work "
        "correctly, and missing thought_signature may lead to degraded model performance. Additional data, function "
        f"call `default_api:{name}` , position {at + 1}. Please refer to "
        "https://ai.google.dev/gemini-api/docs/thought-signatures for more details.",
    )
    _check_genuine(request, signature)


def _check_genuine(request, signature):
    if signature and not request.trusting:
        stand_ins = [*STAND_INS, *(base64.b64encode(each.encode()).decode() for each in STAND_INS)]
        refuse_if(signature not in stand_ins and not is_signed(signature, "gemini"), "Corrupted thought signature.")


def _tools(request):
    tools = request.body.get("tools", ())
    names = []
    for at, tool in enumerate(tools):
        for index, function in enumerate(tool.get("functionDeclarations", ())):
            _function(request, function, f"tools[{at}].function_declarations[{index}]")
            names.append(function["name"])
    refuse_if(twice := repeated(names), f"Duplicate function declaration found: {twice}")
    config = request.body.get("toolConfig", {})
    calling = config.get("functionCallingConfig", {})
    mode = calling.get("mode", "AUTO").upper()
    allowed = calling.get("allowedFunctionNames", ())
    refuse_if(mode == "ANY" and not names, "Function calling config is set without function_declarations.")
    words = "Please set allowed_function_names only when function calling mode is ANY."
    refuse_if(allowed and mode not in ("ANY", "VALIDATED"), words)
    words = "allowed_function_names should be a subset of the provided function_declarations names."
    refuse_if(set(allowed) - set(names), words)
    built_in = any(tool.keys() & {"googleSearch", "codeExecution", "urlContext"} for tool in tools)
    if not request.is_for(THIRD):
        refuse_if(names and built_in, "Tool use with function calling is unsupported by the model")
        refuse_if(
            names and request.body.get("generationConfig", {}).get("responseMimeType") == "application/json",
            "Function calling with a response mime type: 'application/json' is unsupported",
        )
    elif request.vendor != "vertex":
        refuse_if(
            names and built_in and not config.get("includeServerSideToolInvocations"),
            "Please enable tool_config.include_server_side_tool_invocations to use Built-in tools with Function "
            "calling.",
        )


def _function(request, function, where):
    refuse_if(
        not re.fullmatch(NAME, function.get("name", "")),
        f"* GenerateContentRequest.{where}.name: Invalid function name. Must start with a letter or an underscore. "
        "Must be alphameric (a-z, A-Z, 0-9), underscores (_), dots (.), colons (:), or dashes (-), with a maximum "
        "length of 128.\n",
    )
    refuse_if(
        "parameters" in function and "parametersJsonSchema" in function,
        f"* GenerateContentRequest.{where}: parameters_json_schema must not be set when parameters is set.\n",
    )
    words = f"* GenerateContentRequest.{where}.parameters_json_schema: invalid JSON schema.\n"
    refuse_if(not is_valid_schema(_in_lower_case(function.get("parametersJsonSchema", {}))), words)
    _schema(request, function.get("parameters"), f"{where}.parameters")


def _in_lower_case(schema):
    """Lowers the case of a JSON Schema's types. Google takes its own upper-case spelling there too."""
    return json.loads(
        re.sub('"(OBJECT|ARRAY|STRING|NUMBER|INTEGER|BOOLEAN|NULL)"', lambda m: m[0].lower(), json.dumps(schema))
    )


def _schema(request, root, where):
    for path, schema in subschemas(root):
        at = ".".join([where, *path])
        for name in SCHEMA_LACKS if request.vendor != "vertex" else ():
            words = f"Invalid JSON payload received. Unknown name \"{name}\" at '{at}': Cannot find field."
            refuse_if(name in schema, words)
        lacks_items = schema.get("type", "").upper() == "ARRAY" and "items" not in schema
        refuse_if(lacks_items, f"* GenerateContentRequest.{at}.items: missing field.\n")


def _settings(request):
    config = request.body.get("generationConfig", {})
    where = "* GenerateContentRequest.generation_config"
    refuse_if(
        not 0 <= config.get("temperature", 1) <= 2,
        f"Unable to submit request because it has a temperature value of {config.get('temperature', 1):g} but the "
        "supported range is from 0 (inclusive) to 2.0001 (exclusive). Update the value and try again.",
    )
    asked = config.get("maxOutputTokens", 1)
    most = 8192 if request.is_for("gemini-1* gemini-2.0*") else 65536
    refuse_if(
        asked < 1 or (asked > most and request.vendor == "vertex"),  # The Gemini API lowers it silently.
        f"Unable to submit request because it has a maxOutputTokens value of {asked} but the supported range is from "
        f"1 (inclusive) to {most + 1} (exclusive). Update the value and try again.",
    )
    words = f"{where}.stop_sequences: the number of stop_sequences must not exceed 5.\n"
    refuse_if(len(config.get("stopSequences", ())) > 5, words)
    refuse_if(config.get("responseLogprobs") and request.is_for(THIRD), "Logprobs is not enabled for this model")
    penalised = config.get("presencePenalty") or config.get("frequencyPenalty")
    refuse_if(penalised and request.is_for(f"gemini-2.5* {THIRD}"), "Penalty is not enabled for this model")
    refuse_if(
        config.keys() & {"responseSchema", "responseJsonSchema"}
        and config.get("responseMimeType", "text/plain") == "text/plain",
        "Response_schema with a response mime type 'text/plain' is unsupported.",
    )
    _schema(request, config.get("responseSchema"), "generation_config.response_schema")


def _thinking(request):
    config = request.body.get("generationConfig", {}).get("thinkingConfig", {})
    budget = config.get("thinkingBudget")
    level = config.get("thinkingLevel", "").upper()
    refuse_if(level and budget is not None, "You can only set only one of thinking budget and thinking level.")
    if level:
        refuse_if(request.is_for("gemini-[12]* gemma-[1-3]*"), "Thinking level is not supported for this model.")
        words = f"Thinking level {level} is not supported for this model. Please retry with other thinking level."
        refuse_if(level not in request.lookup(LEVELS, [level]), words)
    if budget is not None:
        lacking = request.is_for("gemma*") or (budget and request.is_for("gemini-1* gemini-2.0*"))
        refuse_if(lacking, "Thinking budget is not supported for this model.")
        words = "Budget 0 is invalid. This model only works in thinking mode."
        refuse_if(budget == 0 and request.is_for("gemini-*pro*"), words)
        least, most = request.lookup(BUDGETS, (1, 65535))
        words = f"The thinking budget {budget} is invalid. Please choose a value between {least} and {most}."
        refuse_if(budget not in (0, -1) and not least <= budget <= most, words)
