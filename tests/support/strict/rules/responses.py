"""OpenAI's Responses API."""

import json

from openai.types.responses.response_create_params import ResponseCreateParamsBase

from tests.support.strict.errors import Refused, refuse_if
from tests.support.strict.rules import openai
from tests.support.strict.rules.common import blocks
from tests.support.strict.shapes import Shape
from tests.support.strict.signatures import is_signed

# The SDK's types for input items are those of output items, of which the API needs less.
OPTIONAL = {
    "*.strict",
    "*.detail",
    "*.annotations",
    "*.logprobs",
    "*.status",
    "FunctionToolParam.parameters",
    "ResponseOutputMessageParam.id",
    "ResponseOutputMessageParam.type",
    "ResponseReasoningItemParam.id",
    "ResponseFunctionWebSearchParam.id",
}
# All but `stream` are what Codex sends, and the SDK does not name.
EXTRA = {
    "ResponseCreateParamsBase.stream",
    "ResponseCreateParamsBase.client_metadata",
    "EasyInputMessageParam.id",
    "ResponseCustomToolCallParam.status",
}
OPENAI_SHAPE = Shape(EXTRA, OPTIONAL)
OTHERS_SHAPE = Shape(EXTRA | {"ResponseCreateParamsBase.tools"}, OPTIONAL, closed=False)
ID_PREFIXES = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc", "reasoning": "rs"}
CALLS = {"function_call": "function call", "custom_tool_call": "custom tool call"}


def check(request):
    own = request.vendor in openai.VENDORS
    if fault := (OPENAI_SHAPE if own else OTHERS_SHAPE).fault(request.body, ResponseCreateParamsBase):
        raise openai.misshapen(fault)
    for rule in (_calls_are_answered, _state, *((_items, _tools, _answer_format, _settings) if own else ())):
        rule(request)


def items_of(body):
    given = body.get("input") or []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [{**item, "type": item.get("type") or ("message" if "role" in item else "item_reference")} for item in items]


def _continues(body):
    return body.get("previous_response_id") or body.get("conversation")


def _calls_are_answered(request):
    items = items_of(request.body)
    if _continues(request.body) or any(item["type"] == "item_reference" for item in items):
        return
    waiting = {}
    called = set()
    for item in items:
        if item["type"] in CALLS:
            waiting[item["call_id"]] = CALLS[item["type"]]
            called.add((item["type"], item["call_id"]))
        elif (kind := item["type"].removesuffix("_output")) in CALLS:
            words = f"No tool call found for {CALLS[kind]} output with call_id {item.get('call_id')}."
            refuse_if((kind, item.get("call_id")) not in called, words, "input")
            waiting.pop(item["call_id"], None)
    for call_id, kind in waiting.items():
        raise Refused(f"No tool output found for {kind} {call_id}.", "input")


def _state(request):
    """Refuses references to stored state. This mock stores nothing, so each item must bring its content."""
    if request.trusting:
        return
    previous = request.body.get("previous_response_id")
    words = f"Previous response with id '{previous}' not found."
    refuse_if(previous, words, "previous_response_id", "previous_response_not_found")
    for item in items_of(request.body):
        sealed = item.get("encrypted_content")
        unstored = item["type"] == "reasoning" and request.body.get("store") is False
        refuse_if(
            item["type"] == "item_reference" or (unstored and item.get("id") and not sealed),
            f"Item with id '{item.get('id')}' not found. Items are not persisted when `store` is set to false. "
            "Try again with `store` set to true, or remove this item from your input.",
            "input",
            status=404,
        )
        if sealed and not is_signed(sealed, request.vendor):
            words = f"The encrypted content {sealed[:4]}...{sealed[-4:]} could not be verified."
            raise Refused(words, code="invalid_encrypted_content")


def _items(request):
    items = items_of(request.body)
    refuse_if(
        not (items or _continues(request.body) or request.body.get("prompt")),
        "One of \"input\" or \"previous_response_id\" or 'prompt' or 'conversation_id' must be provided.",
        code="missing_required_parameter",
    )
    for at, item in enumerate(items):
        where = f"input[{at}]"
        if item.get("id") and (prefix := ID_PREFIXES.get(item["type"])):
            openai.check_length(item["id"], f"{where}.id", 64)
            words = f"Invalid '{where}.id': '{item['id']}'. Expected an ID that begins with '{prefix}'."
            refuse_if(not item["id"].startswith(prefix), words, f"{where}.id", "invalid_value")
        if item.get("call_id") is not None:
            openai.check_length(item["call_id"], f"{where}.call_id", 64)
        if item["type"] in CALLS:
            openai.check_name(item["name"], f"{where}.name", 128)
        if item["type"] == "message" and not isinstance(item["content"], str):
            _parts(item, where)


def _parts(message, where):
    for index, part in enumerate(blocks(message["content"])):
        at = f"{where}.content[{index}]"
        refuse_if(
            message["role"] == "assistant" and part["type"] not in ("output_text", "refusal"),
            f"Invalid value: '{part['type']}'. Supported values are: 'output_text' and 'refusal'.",
            at,
            "invalid_value",
        )
        words = f"Missing required parameter: '{at}.filename'."
        refuse_if(part.get("file_data") and not part.get("filename"), words, at, "missing_required_parameter")


def _tools(request):
    tools = request.body.get("tools") or []
    _check_tools(tools, "tools")
    for at, item in enumerate(items_of(request.body)):
        if item["type"] == "additional_tools":
            _check_tools(item["tools"], f"input[{at}].tools")
            tools = [*tools, *item["tools"]]
    kinds = {tool["type"] for tool in tools}
    choice = request.body.get("tool_choice")
    words = "Tool choice 'required' must be specified with 'tools' parameter."
    refuse_if(choice == "required" and not tools, words, "tool_choice")
    if isinstance(choice, dict) and choice["type"] in ("function", "custom"):
        names = [each.get("name") for tool in tools for each in tool.get("tools", [tool])]
        words = f"Tool choice '{choice['name']}' not found in 'tools' parameter."
        refuse_if(choice["name"] not in names, words, "tool_choice")
    refuse_if(
        "tool_search" not in kinds and any(tool.get("defer_loading") for tool in request.body.get("tools") or ()),
        "Invalid Value: 'tools.defer_loading'. Deferred tools require tools.tool_search.",
        "tools.defer_loading",
    )
    words = "Invalid value: 'custom'. Supported values are: 'function'."
    refuse_if("custom" in kinds and request.is_for(openai.PLAIN), words, "tools", "invalid_value")


def _check_tools(tools, where):
    for at, tool in enumerate(tools):
        if tool["type"] in ("function", "custom", "namespace"):
            openai.check_name(tool["name"], f"{where}[{at}].name", 64)
        if tool["type"] == "function":
            subject = f"function '{tool['name']}'"
            openai.check_schema(tool.get("parameters"), subject, f"{where}[{at}].parameters", tool.get("strict"))
        if tool["type"] == "namespace":
            _check_tools(tool["tools"], f"{where}[{at}].tools")


def _answer_format(request):
    form = (request.body.get("text") or {}).get("format") or {}
    if form.get("type") == "json_schema":
        openai.check_name(form["name"], "text.format.name")
        subject = f"response_format '{form['name']}'"
        openai.check_schema(form["schema"], subject, "text.format.schema", form.get("strict"))
    refuse_if(
        form.get("type") == "json_object" and "json" not in json.dumps(request.body.get("input")).lower(),
        "Response input messages must contain the word 'json' in some form to use 'text.format' of type 'json_object'.",
        "input",
    )


def _settings(request):
    body = request.body
    include = request.body.get("include") or ()
    effort = (body.get("reasoning") or {}).get("effort")
    efforts = request.lookup(openai.EFFORTS)
    openai.check_range(body, "max_output_tokens", 16)
    openai.check_range(body, "temperature", 0.0, 2)
    openai.check_range(body, "top_p", 0.0, 1)
    for name in ("safety_identifier", "prompt_cache_key"):
        openai.check_length(body.get(name) or "-", name, 64)
    if request.is_for(openai.PLAIN):
        openai.unsupported(effort, "reasoning.effort")
        words = "Encrypted content is not supported with this model."
        refuse_if("reasoning.encrypted_content" in include, words, "include")
    refuse_if(
        openai.can_reason(request) and effort and effort not in efforts,
        f"Unsupported value: '{effort}' is not supported with the '{request.model}' model. "
        f"Supported values are: {openai.listing(efforts)}.",
        "reasoning.effort",
        "unsupported_value",
    )
    if openai.is_reasoning(request, effort):
        for name in ("temperature", "top_p"):
            openai.unsupported(body.get(name) not in (None, 1), name)
        asked = "top_logprobs" if body.get("top_logprobs") else "message.output_text.logprobs" in include and "include"
        refuse_if(asked, "logprobs are not supported with reasoning models.", asked, "unsupported_parameter")
