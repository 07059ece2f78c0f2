"""Where other vendors' chat completions differ from OpenAI's."""

import itertools
import json
import re

from tests.support.strict.errors import Refused, refuse_if
from tests.support.strict.rules import gemini
from tests.support.strict.rules.common import blocks, is_json_object, is_valid_schema, subschemas

# These refuse a member that they do not know. The rest ignore it.
CLOSED = ("mistral", "groq", "cerebras", "gemini")
# Members that a vendor adds, or for which it takes more than OpenAI's type does.
FIELDS = {
    "mistral": "random_seed safe_prompt prompt_mode tool_choice *.prefix *.name *.index *.content",
    "perplexity": "*.content",
    "together": "logprobs response_format *.content",
    "groq": "tools search_settings reasoning_format include_reasoning reasoning_effort service_tier *.reasoning *.name",
    "cerebras": "clear_thinking disable_reasoning reasoning_format *.reasoning *.name",
    "gemini": "extra_body *.extra_content *.name",
    "openrouter": "tools *.content",
    "dashscope": "*.content",
    "xiaomimimo": "audio tools *.content",
}
OPTIONAL = {
    "mistral": ("ChatCompletionFunctionToolParam.type",),
    **dict.fromkeys(("local", "llamacpp", "perplexity"), ("JSONSchema.name",)),
}
MISTRAL_LACKS = ("max_completion_tokens", "seed", "user", "store", "logprobs", "top_logprobs", "logit_bias")
DEVELOPER_ROLE_LACKING = ("deepseek", "kimi", "dashscope", "mistral", "zhipu")
UNREADABLE = "Failed to deserialize the JSON body into the target type: "

# By vendor, then model: a type of content part, and the refusal of it.
BLIND = {
    "deepseek": {"*": {"image_url": UNREADABLE + "{where}: unknown variant `image_url`, expected `text`"}},
    "baseten": {
        "*gpt-oss*": {"image_url": "image_url is not supported"},
        "deepseek* zai-org/*": {"image_url": "This model does not support multimodal (image/video/audio) inputs."},
    },
    "groq": {"groq/* *gpt-oss* llama-3* qwen/qwen3-32b": {"image_url": "{where}.content must be a string"}},
    "mistral": {
        "ministral*": {"input_audio": "Audio input is not enabled for this model"},
        "*vibe* codestral*": {"image_url": "Image input is not enabled for this model"},
    },
}
MAX_OUTPUT = {
    "deepseek": (
        {"deepseek-chat": 8192, "deepseek-reasoner": 65536, "*": 393216},
        "Invalid max_tokens value, the valid range of max_tokens is [1, {most}]",
    ),
    "dashscope": (
        {"qwen-max*": 8192, "qwen-turbo*": 16384, "qwen-plus* qwen3-vl*": 32768, "qwen3.5* qwen3-coder*": 65536},
        "<400> InternalError.Algo.InvalidParameter: Range of max_tokens should be [1, {most}]",
    ),
    "groq": (
        {"*llama-4* groq/*": 8192, "*kimi*": 16384, "llama-3.3*": 32768, "*qwen3-32b": 40960, "*gpt-oss*": 65536},
        "`max_tokens` must be less than or equal to `{most}`, the maximum value for `max_tokens` is less than the "
        "`context_window` for this model",
    ),
}


def rules(vendor):
    return (_media, _output_limit, _developer_role, *OWN.get(vendor, ()))


def misshapen(vendor, fault):
    if vendor == "mistral":
        words = {"unknown": "Extra inputs are not permitted", "missing": "Field required"}
        problem = words.get(fault.kind) or f"Input should be {' or '.join(map(repr, fault.expected))}"
        kind = {"unknown": "extra_forbidden", "missing": "missing"}.get(fault.kind, "enum")
        return _invalid_for_mistral(kind, fault.path, problem)
    if vendor == "gemini":
        return gemini.misshapen(fault)
    if vendor in CLOSED and fault.kind == "unknown":
        return Refused(f"'{fault.dotted}' : property '{fault.path[-1]}' is unsupported")
    return None


def _invalid_for_mistral(kind, path, problem):
    return Refused({"detail": [{"type": kind, "loc": ["body", *path], "msg": problem}]}, status=422)


def _calls(request):
    """Each assistant's message that has tool calls, with its index."""
    return [(at, each) for at, each in enumerate(request.body["messages"]) if each.get("tool_calls")]


def _turn_start(request):
    return max((at for at, each in enumerate(request.body["messages"]) if each["role"] == "user"), default=-1)


def _is_forced(request):
    return request.body.get("tool_choice") not in (None, "auto", "none")


def _switched_off(request):
    return (request.body.get("thinking") or {}).get("type") == "disabled"


def _media(request):
    lacking = request.lookup(BLIND.get(request.vendor, {}), {})
    for at, message in enumerate(request.body["messages"]):
        for part in blocks(message.get("content")):
            if words := lacking.get(part.get("type")):
                raise Refused(words.format(where=f"messages[{at}]"))


def _output_limit(request):
    limits, words = MAX_OUTPUT.get(request.vendor, ({}, ""))
    asked = request.body.get("max_tokens") or request.body.get("max_completion_tokens") or 0
    most = request.lookup(limits, asked)
    refuse_if(asked > most, words.format(most=most), "max_tokens")


def _developer_role(request):
    for at, message in enumerate(request.body["messages"]):
        refuse_if(
            message["role"] == "developer" and request.vendor in DEVELOPER_ROLE_LACKING,
            f"{UNREADABLE}messages[{at}].role: unknown variant "
            "`developer`, expected one of `system`, `user`, `assistant`, `tool`",
        )


def _schemas(request):
    functions = [tool["function"] for tool in request.body.get("tools") or () if "function" in tool]
    return [function["parameters"] for function in functions if function.get("parameters")]


def _schemas_are_valid(request):
    for schema in _schemas(request):
        words = "Invalid schema for function: schema must be a JSON Schema of type object."
        refuse_if(schema.get("type") != "object", words)
        refuse_if(not is_valid_schema(schema), "Invalid schema for function: not valid under any of the given schemas")


def _arguments_are_objects(request):
    for _, message in _calls(request):
        refuse_if(
            not all(
                is_json_object(call["function"]["arguments"]) for call in message["tool_calls"] if "function" in call
            ),
            'The "function.arguments" parameter of the code model must be in JSON format.',
        )


def _moonshot_flavour(request):
    for root in _schemas(request):
        for path, schema in subschemas(root):
            words = (
                f"tools.function.parameters is not a valid moonshot flavored json schema, details: <At path '{path}': "
            )
            refuse_if("type" in schema and "$ref" in schema, f"{words}when using $ref, type should be defined in it>")
            refuse_if("type" in schema and "anyOf" in schema, f"{words}when using anyOf, type should be in its items>")
            refuse_if(not schema.get("$ref", "#/$defs/").startswith("#/$defs/"), f"{words}references start at $defs>")


def _terse(request):
    """A relay before a model with a strict template and a simple parser of schemas. `errors.py` has its one wording."""
    messages = request.body["messages"]
    roles = "".join(message["role"][0] for message in messages)
    refuse_if(not re.fullmatch("s?u(a(t+u?|u))*", roles), "the turns are out of order")
    refuse_if(
        any(each["role"] != "tool" and not (each.get("content") or each.get("tool_calls")) for each in messages), ""
    )
    ids = [call["id"] for _, message in _calls(request) for call in message["tool_calls"]]
    refuse_if(len(set(ids)) < len(ids) or "" in ids, "ids")
    plain = {"type", "description", "properties", "required", "items", "enum", "anyOf"}
    for root in _schemas(request):
        for _, schema in subschemas(root):
            refuse_if(schema.keys() - plain or not ("anyOf" in schema or isinstance(schema.get("type"), str)), "schema")


def _deepseek(request):
    form = (request.body.get("response_format") or {}).get("type")
    refuse_if(form == "json_schema", "This response_format type is unavailable now")
    refuse_if(
        form == "json_object" and "json" not in json.dumps(request.body["messages"]).lower(),
        "Prompt must contain the word 'json' in some form to use 'response_format' of type 'json_object'.",
    )
    effort = request.body.get("reasoning_effort")
    refuse_if(
        effort in ("none", "minimal"),
        f"{UNREADABLE}reasoning_effort: unknown variant `{effort}`, "
        "expected one of `high`, `low`, `medium`, `max`, `xhigh`",
    )
    if _switched_off(request) or (request.is_for("deepseek-chat") and not request.body.get("thinking")):
        return
    refuse_if(_is_forced(request), "Thinking mode does not support this tool_choice")
    refuse_if(
        any(at > _turn_start(request) and each.get("reasoning_content") is None for at, each in _calls(request)),
        "The `reasoning_content` in the thinking mode must be passed back to the API.",
    )


def _kimi(request):
    body = request.body
    refuse_if(body.get("reasoning_effort") == "none", "Invalid request: reasoning_effort 'none' is not supported")
    for at, message in enumerate(body["messages"]):
        refuse_if(
            message["role"] != "tool" and not message.get("content") and not message.get("tool_calls"),
            f"Invalid request: the message at position {at} with role '{message['role']}' must not be empty",
        )
    if not request.is_for("kimi-k2.[5-9]* kimi-k[3-9]*"):
        return
    for name, only in (("temperature", 0.6 if _switched_off(request) else 1), ("top_p", 0.95)):
        refuse_if(body.get(name) not in (None, only), f"invalid {name}: only {only} is allowed for this model")
    if _switched_off(request):
        return
    choice = "required" if body.get("tool_choice") == "required" else "specified"
    forbidden = _is_forced(request) and (choice == "specified" or request.is_for("kimi-k2*"))
    refuse_if(forbidden, f"tool_choice '{choice}' is incompatible with thinking enabled")
    for at, message in _calls(request):
        refuse_if(
            message.get("reasoning_content") is None,
            f"thinking is enabled but reasoning_content is missing in assistant tool call message at index {at}",
        )


def _dashscope(request):
    refuse_if(
        request.is_for("qwen3-*b") and request.body.get("enable_thinking", True) and not request.body.get("stream"),
        "parameter.enable_thinking must be set to false for non-streaming calls",
        code="invalid_parameter_error",
    )
    thinking = request.body.get("enable_thinking", request.is_for("qwen3.[5-9]*"))
    refuse_if(
        thinking and _is_forced(request),
        "<400> InternalError.Algo.InvalidParameter: The tool_choice parameter does not support being set to required "
        "or object in thinking mode",
        code="invalid_parameter_error",
    )


def templates(request):
    """A self-hosted server refuses whatever the model's chat template raises an error for."""
    roles = [message["role"] for message in request.body["messages"]]
    if request.is_for("*qwen*"):
        refuse_if({"system", "developer"} & set(roles[1:]), "System message must be at the beginning.")
        refuse_if("developer" in roles, "Unexpected message role.")
        refuse_if("user" not in roles, "No user query found in messages.")
    if request.is_for("*gemma-[23]*"):
        turns = roles[roles[:1] == ["system"] :]
        words = "Conversation roles must alternate user/assistant/user/assistant/..."
        refuse_if(any((role == "user") != (at % 2 == 0) for at, role in enumerate(turns)), words)


def _mistral(request):
    for name in MISTRAL_LACKS:
        if name in request.body:
            raise _invalid_for_mistral("extra_forbidden", [name], "Extra inputs are not permitted")
    for _, message in _calls(request):
        for call in message["tool_calls"]:
            words = f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
            refuse_if(not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]), words, code="3280")
    messages = request.body["messages"]
    for before, after in itertools.pairwise(messages):
        pair = before["role"], after["role"]
        wrong = pair in (("tool", "system"), ("assistant", "system"))
        refuse_if(wrong, f"Unexpected role '{pair[1]}' after role '{pair[0]}'", code="3230")
    refuse_if(
        messages and messages[-1]["role"] == "assistant" and not messages[-1].get("prefix"),
        "Expected last role User or Tool (or Assistant with prefix True) for serving but got assistant",
        code="3230",
    )


def _groq(request):
    body = request.body
    refuse_if(
        request.is_for("mixtral-* llama3-* gemma*-it"),
        f"The model `{request.model}` has been decommissioned and is no longer supported. Please refer to "
        "https://console.groq.com/docs/deprecations for a recommendation on which model to use instead.",
        code="model_decommissioned",
    )
    for at, tool in enumerate(body.get("tools") or ()):
        known = tool.get("type") in ("function", "mcp", "browser_search", "code_interpreter")
        words = f"code=400, message=tools[{at}].type must be one of [function, mcp], type=invalid_request_error"
        refuse_if(not known, words)
    form = body.get("response_format") or {}
    refuse_if(body.get("logprobs"), "`logprobs` is not supported with this model", "logprobs")
    if request.is_for("groq/compound*"):
        refuse_if(body.get("tools"), "`tool calling` is not supported with this model", "tool calling")
        refuse_if(
            form.get("type") == "json_schema",
            "This model does not support response format `json_schema`. See supported models at "
            "https://console.groq.com/docs/structured-outputs#supported-models",
            "response_format",
        )
    words = "code=400, message=json schema is required, type=invalid_request_error"
    refuse_if("json_schema" in form and "schema" not in form["json_schema"], words, "response_format")


def _cerebras(request):
    kinds = {part["type"] for message in request.body["messages"] for part in blocks(message.get("content"))}
    words = "Multimodal is not enabled for your organization and model"
    refuse_if("image_url" in kinds and request.is_for("gpt-oss*"), words, "model", "multimodal_not_enabled", 403)


def _xai(request):
    if request.is_for("*non-reasoning* grok-2* grok-3"):
        return
    lacking = {"stop": "stop", "presence_penalty": "presencePenalty", "frequency_penalty": "frequencyPenalty"}
    if request.is_for("grok-4 grok-4-* grok-code*"):
        lacking["reasoning_effort"] = "reasoningEffort"
    for name, spelling in lacking.items():
        refuse_if(request.body.get(name), f"Model {request.model} does not support parameter {spelling}.")


def _baseten(request):
    spec = (request.body.get("response_format") or {}).get("json_schema") or {}
    refuse_if(spec.get("name") == "", "Validation: `response_format.json_schema.name` cannot be empty")
    refuse_if(
        request.is_for("zai-org/glm-5*") and (request.body.get("top_logprobs") or 0) > 1,
        "This model does not support logprobs > 1 due to advanced speculative decoding.",
    )


def _gemini(request):
    for at, message in _calls(request):
        call = message["tool_calls"][0]
        signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
        gemini.check_call_signature(request, call["function"]["name"], signature, at, at > _turn_start(request))


OWN = {
    "deepseek": (_deepseek, _schemas_are_valid),
    "kimi": (_kimi, _moonshot_flavour),
    "dashscope": (_dashscope, _arguments_are_objects),
    "vllm": (templates, _arguments_are_objects),
    "sglang": (templates,),
    "mistral": (_mistral, _schemas_are_valid),
    "terse": (_terse, _arguments_are_objects, _schemas_are_valid),
    "groq": (_groq,),
    "cerebras": (_cerebras,),
    "xai": (_xai,),
    "baseten": (_baseten,),
    "gemini": (_gemini,),
}
