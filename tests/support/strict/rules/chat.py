"""Chat completions: the rules of every vendor, then OpenAI's own. Other vendors' are in `compatible`."""

import functools
import json

from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from tests.support.strict.errors import Refused, refuse_if
from tests.support.strict.rules import compatible, openai
from tests.support.strict.rules.common import blocks
from tests.support.strict.shapes import Shape

# The types whose unknown members a vendor was recorded ignoring.
OPENAI_LAX = ("ChatCompletionAssistantMessageParam", "ChatCompletionToolMessageParam", "FunctionDefinition")
LAX = {"openai": OPENAI_LAX, "azure": OPENAI_LAX, "groq": ("JSONSchema",)}


def check(request):
    if fault := _shape(request.vendor).fault(request.body, CompletionCreateParamsBase):
        raise compatible.misshapen(request.vendor, fault) or _misshapen(fault)
    own = OPENAI if request.vendor in openai.VENDORS else compatible.rules(request.vendor)
    for rule in (*own, _ranges, _calls_are_answered):
        rule(request)


@functools.cache
def _shape(vendor):
    members = f"stream {compatible.FIELDS.get(vendor, '')}".split()
    extra = {name if "." in name else f"CompletionCreateParamsBase.{name}" for name in members}
    optional = {"*.model", *compatible.OPTIONAL.get(vendor, ())}
    return Shape(extra, optional, closed=vendor in (*openai.VENDORS, *compatible.CLOSED), lax=LAX.get(vendor, ()))


def _misshapen(fault):
    if fault.kind == "unknown" and len(fault.path) == 1:
        return Refused(f"Unrecognized request argument supplied: {fault.dotted}")
    return openai.misshapen(fault)


def _ranges(request):
    openai.check_count(request.body["messages"], "messages")
    openai.check_range(request.body, "temperature", 0.0, 2)
    openai.check_range(request.body, "top_p", 0.0, 1)
    for name in ("max_tokens", "max_completion_tokens"):
        openai.check_range(request.body, name, 1)


def _calls_are_answered(request):
    waiting = []
    called = []
    for at, message in enumerate([*request.body["messages"], {"role": "user"}]):
        if message["role"] == "tool":
            refuse_if(
                not called,
                "Invalid parameter: messages with role 'tool' must be a response to a preceeding message with "
                "'tool_calls'.",
                f"messages.[{at}].role",
            )
            answered = message["tool_call_id"]
            refuse_if(
                answered not in called,
                f"Invalid parameter: 'tool_call_id' of '{answered}' not found in 'tool_calls' of previous message.",
                f"messages.[{at}].tool_call_id",
            )
            refuse_if(
                answered not in waiting,
                f"Invalid parameter: Duplicate value for 'tool_call_id' of '{answered}'.",
                f"messages.[{at}].tool_call_id",
            )
            waiting = [each for each in waiting if each != answered]
            continue
        refuse_if(
            waiting,
            "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
            f"'tool_call_id'. The following tool_call_ids did not have response messages: {', '.join(waiting)}",
            f"messages.[{at}].role",
        )
        waiting = called = [call["id"] for call in message.get("tool_calls") or ()]


def _companions(request):
    body = request.body
    for name in ("tool_choice", "parallel_tool_calls"):
        words = f"Invalid value for '{name}': '{name}' is only allowed when 'tools' are specified."
        refuse_if(body.get(name) is not None and not body.get("tools"), words, name)
    for name, needed in (("stream_options", "stream"), ("top_logprobs", "logprobs")):
        words = f"The '{name}' parameter is only allowed when '{needed}' is enabled."
        refuse_if(body.get(name) and not body.get(needed), words, name)
    refuse_if(
        body.get("max_tokens") and body.get("max_completion_tokens"),
        "Setting 'max_tokens' and 'max_completion_tokens' at the same time is not supported.",
        "max_tokens",
        "invalid_parameter_combination",
    )
    openai.check_count(body.get("stop") or None, "stop", 4)
    for name in ("user", "safety_identifier", "prompt_cache_key"):
        openai.check_length(body.get(name) or "-", name, 256 if name == "user" else 64)


def _messages(request):
    for at, message in enumerate(request.body["messages"]):
        where = f"messages[{at}]"
        refuse_if(
            message.get("content") is None and not any(map(message.get, ("tool_calls", "function_call", "audio"))),
            "Invalid value for 'content': expected a string, got null.",
            f"messages.[{at}].content",
        )
        openai.check_count(message.get("content"), f"{where}.content")
        openai.check_count(message.get("tool_calls"), f"{where}.tool_calls", 128)
        for index, call in enumerate(message.get("tool_calls") or ()):
            openai.check_length(call["id"], f"{where}.tool_calls[{index}].id", 40)
            openai.check_name(call[call["type"]]["name"], f"{where}.tool_calls[{index}].function.name")
        for index, part in enumerate(blocks(message.get("content"))):
            _part(request, part, f"{where}.content", index)


def _part(request, part, where, index):
    if part["type"] == "image_url":
        blind = request.is_for("gpt-audio* gpt-3.5* gpt-4 o3-mini*")
        refuse_if(blind, "This model does not support image_url content.", where, "invalid_value")
    elif part["type"] == "input_audio":
        words = f"Invalid '{where}[{index}]'. Content blocks are expected to be either text or image_url type."
        refuse_if(not request.is_for("*audio*"), words, f"{where}[{index}]", "invalid_value")
    elif part["type"] == "file" and (data := part["file"].get("file_data")):
        at = f"{where}[{index}].file"
        refuse_if(
            not data.startswith("data:application/pdf;base64,"),
            f"Invalid file data: '{at}.file_data'. Expected a base64-encoded data URL with an application/pdf MIME "
            "type (e.g. 'data:application/pdf;base64,SGVsbG8sIFdvcmxkIQ=='), but got unsupported MIME type "
            f"'{data[:80].removeprefix('data:').partition(';')[0]}'.",
            f"{at}.file_data",
            "invalid_value",
        )
        words = f"Missing required parameter: '{at}.file_id'."
        refuse_if(not part["file"].get("filename"), words, f"{at}.file_id", "missing_required_parameter")


def _tools(request):
    tools = request.body.get("tools")
    openai.check_count(tools or None, "tools", 128)
    for at, tool in enumerate(tools or ()):
        spec = tool[tool["type"]]
        where = f"tools[{at}].{tool['type']}"
        openai.check_name(spec["name"], f"{where}.name")
        subject = f"function '{spec['name']}'"
        openai.check_schema(spec.get("parameters"), subject, f"{where}.parameters", spec.get("strict"))
    choice = request.body.get("tool_choice")
    if isinstance(choice, dict) and choice["type"] == "function":
        name = choice["function"]["name"]
        words = f"Invalid value for 'tool_choice': no function named '{name}' was specified in the 'tools' parameter."
        refuse_if(all(tool[tool["type"]]["name"] != name for tool in tools), words, "tool_choice")


def _answer_format(request):
    form = request.body.get("response_format") or {}
    if spec := form.get("json_schema"):
        openai.check_name(spec["name"], "response_format.json_schema.name")
        subject = f"response_format '{spec['name']}'"
        openai.check_schema(spec.get("schema"), subject, "response_format", spec.get("strict"))
    refuse_if(
        form.get("type") == "json_object" and "json" not in json.dumps(request.body["messages"]).lower(),
        "'messages' must contain the word 'json' in some form, to use 'response_format' of type 'json_object'.",
        "messages",
    )


def _model(request):
    body = request.body
    refuse_if(
        request.is_for("gpt-5*-pro* gpt-5*-codex* o?-pro*"),
        "This model is only supported in v1/responses and not in v1/chat/completions.",
        "model",
        status=404,
    )
    if request.is_for(openai.PLAIN):
        refuse_if(body.get("reasoning_effort"), "Unrecognized request argument supplied: reasoning_effort")
    if not request.is_for("*search*"):
        words = "Web search options not supported with this model."
        refuse_if(body.get("web_search_options") is not None, words, "web_search_options")
    asked = body.get("max_tokens") or body.get("max_completion_tokens") or 0
    most = request.lookup(openai.MAX_OUTPUT, asked)
    refuse_if(
        asked > most,
        f"max_tokens is too large: {asked}. This model supports at most {most} completion tokens, "
        f"whereas you provided {asked}.",
        "max_tokens",
        "invalid_value",
    )


def _reasoning(request):
    if not openai.can_reason(request):
        return
    body = request.body
    effort = request.body.get("reasoning_effort")
    efforts = request.lookup(openai.EFFORTS)
    openai.unsupported(body.get("max_tokens"), "max_tokens", " Use 'max_completion_tokens' instead.")
    openai.unsupported(body.get("stop"), "stop")
    refuse_if(
        effort and effort not in efforts,
        f"Unsupported value: 'reasoning_effort' does not support '{effort}' with this model. "
        f"Supported values are: {openai.listing(efforts)}.",
        "reasoning_effort",
        "unsupported_value",
    )
    if not openai.is_reasoning(request, effort):
        return
    # From GPT-5.6 the default effort counts too. Before that, only an effort that was asked for does.
    refuse_if(
        body.get("tools") and request.is_for("gpt-5.[4-9]* gpt-[6-9]*" if effort else "gpt-5.[6-9]* gpt-[6-9]*"),
        f"Function tools with reasoning_effort are not supported for {request.model} in /v1/chat/completions. "
        "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        "reasoning_effort",
    )
    refuse_if(
        body.get("temperature") not in (None, 1),
        f"Unsupported value: 'temperature' does not support {body.get('temperature')} with this model. "
        "Only the default (1) value is supported.",
        "temperature",
        "unsupported_value",
    )
    openai.unsupported(body.get("top_p") not in (None, 1), "top_p")
    for name in ("logprobs", "presence_penalty", "frequency_penalty", "logit_bias"):
        openai.unsupported(body.get(name), name)


OPENAI = (_companions, _messages, _tools, _answer_format, _model, _reasoning)
