"""Anthropic's Messages API."""

import re

from anthropic.types import message_create_params as stable
from anthropic.types.beta import message_create_params as beta

from tests.support.strict.errors import Refused, refuse_if
from tests.support.strict.rules.common import blocks, is_valid_schema, repeated, subschemas, types_of
from tests.support.strict.shapes import Shape
from tests.support.strict.signatures import is_signed

# The SDK has dropped the sampling fields and `output_format`, which older models still take.
EXTRA = {f"MessageCreateParamsBase.{name}" for name in ("stream", "temperature", "top_p", "top_k", "output_format")}
SHAPE = Shape(EXTRA | {"ToolParam.input_schema", "BetaToolParam.input_schema"}, nulls=False)

BUDGET_ONLY = "claude-3* claude-*-4-[015] claude-*-4-[015]-* claude-*-4-2025*"
BOTH_WAYS = "claude-*-4-6*"
ADAPTIVE_ONLY = "claude-*-4-[7-9]* claude-[a-z]*[a-z]-[5-9]* claude-mythos*"
ALWAYS_THINKS = "claude-fable* claude-mythos*"
MAX_OUTPUT = {
    "claude-3-opus* claude-3-haiku*": 4096,
    "claude-3-5*": 8192,
    "claude-opus-4-[01]* claude-opus-4-2025*": 32000,
    BUDGET_ONLY: 64000,
    "claude-*": 128000,
}
EFFORTS = {
    "claude-opus-4-5*": ("low", "medium", "high"),
    BUDGET_ONLY: (),
    BOTH_WAYS: ("low", "medium", "high", "max"),
}
ID = "^[a-zA-Z0-9_-]+$"
NAME = "^[a-zA-Z0-9_-]{1,128}$"
PROPERTY = "^[a-zA-Z0-9_.-]{1,64}$"
THOUGHTS = ("thinking", "redacted_thinking")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
NOT_ENFORCED = {
    "integer": BOUNDS,
    "number": BOUNDS,
    "string": ("minLength", "maxLength"),
    "array": ("maxItems", "uniqueItems"),
    "object": ("minProperties", "maxProperties", "patternProperties", "propertyNames"),
}


def check(request):
    with_betas = request.headers is None or "anthropic-beta" in request.headers
    if fault := SHAPE.fault(request.body, (beta if with_betas else stable).MessageCreateParamsBase):
        raise _misshapen(fault)
    for rule in RULES:
        rule(request)


def _misshapen(fault):
    if fault.kind == "value" and fault.path[-1] == "type":
        tags = ", ".join(map(repr, fault.expected))
        words = f"Input tag '{fault.got}' found using 'type' does not match any of the expected tags: {tags}"
        return Refused(f"{fault.dotted.removesuffix('.type')}: {words}")
    words = {
        "unknown": "Extra inputs are not permitted",
        "missing": "Field required",
        "value": f"Input should be {' or '.join(map(repr, fault.expected))}",
        "type": f"Input should be a valid {' or '.join(map(str, fault.expected))}",
    }
    return Refused(f"{fault.dotted}: {words[fault.kind]}")


def _blocks(request):
    """Each block of each message, with its path."""
    for at, message in enumerate(request.body["messages"]):
        for index, block in enumerate(blocks(message["content"])):
            yield f"messages.{at}.content.{index}", message["role"], block


def _turns(request):
    """Groups neighbouring messages of one role, as the API does: (the first one's index, the role, their blocks)."""
    turns = []
    for at, message in enumerate(request.body["messages"]):
        if not turns or turns[-1][1] != message["role"]:
            turns.append((at, message["role"], []))
        turns[-1][2].extend(blocks(message["content"]))
    return turns


def _thinking(request):
    return request.body.get("thinking", {}).get("type")


def _roles(request):
    messages = request.body["messages"]
    refuse_if(not messages, "messages: at least one message is required")
    turns = _turns(request)
    for index, (at, role, _) in enumerate(turns):
        if role == "system":
            refuse_if(
                index == 0 or not request.is_for(ADAPTIVE_ONLY) or request.is_for("claude-*-4-7*"),
                'messages: Unexpected role "system". The Messages API accepts a top-level `system` parameter, '
                'not "system" as an input message role.',
            )
            following = turns[index + 1][1] if index + 1 < len(turns) else "assistant"
            words = f"messages.{at}: role 'system' must precede an 'assistant' message or end the array"
            refuse_if(following != "assistant", words)
    if turns[-1][1] == "assistant" and turns[-1][2] and turns[-1][2][-1]["type"] == "text":
        refuse_if(
            request.is_for(f"{BOTH_WAYS} {ADAPTIVE_ONLY}"),
            "This model does not support assistant message prefill. The conversation must end with a user message.",
        )
        ending = turns[-1][2][-1]["text"][-1:]
        refuse_if(ending.isspace(), "messages: final assistant content cannot end with trailing whitespace")


def _content(request):
    messages = request.body["messages"]
    for at, message in enumerate(messages):
        refuse_if(
            not message["content"] and (message["role"], at) != ("assistant", len(messages) - 1),
            f"messages.{at}: all messages must have non-empty content except for the optional final assistant message",
        )
    texts = [("system", block) for block in blocks(request.body.get("system") or None)]
    texts += [("messages", block) for message in messages for block in blocks(message["content"] or None)]
    for where, block in texts:
        if block["type"] == "text":
            refuse_if(not block["text"], f"{where}: text content blocks must be non-empty")
            refuse_if(block["text"].isspace(), f"{where}: text content blocks must contain non-whitespace text")
    for where, role, block in _blocks(request):
        home = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user", "image": "user"}
        words = f"{where}: `{block['type']}` blocks can only be in `{home.get(block['type'])}` messages"
        refuse_if(home.get(block["type"], role) != role, words)
        if block["type"] == "tool_result":
            words = f"{where}.tool_result: content cannot be empty if `is_error` is true"
            refuse_if(block.get("is_error") and not block.get("content"), words)
            empty = any(each.get("text") == "" for each in blocks(block.get("content") or None))
            refuse_if(empty, "messages: text content blocks must be non-empty")


def _ids(request):
    seen = set()
    for where, _, block in _blocks(request):
        if block["type"] == "tool_use":
            refuse_if(not re.fullmatch(ID, block["id"]), f"{where}.tool_use.id: String should match pattern '{ID}'")
            refuse_if(not block["name"], f"{where}.tool_use.name: String should have at least 1 character")
            refuse_if(block["id"] in seen, f"{where}: `tool_use` ids must be unique")
            seen.add(block["id"])
        if block["type"] == "server_tool_use":
            words = f"{where}.server_tool_use.id: String should match pattern '^srvtoolu_[a-zA-Z0-9_]+$'"
            refuse_if(not re.fullmatch("srvtoolu_[a-zA-Z0-9_]+", block["id"]), words)


def _calls_are_answered(request):
    called = []
    for at, _, content in [*_turns(request), (len(request.body["messages"]), "user", [])]:
        results = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        for index, result in enumerate(results):
            refuse_if(
                result not in called,
                f"messages.{at}.content.{index}: unexpected `tool_use_id` found in `tool_result` blocks: {result}. "
                "Each `tool_result` block must have a corresponding `tool_use` block in the previous message.",
            )
        refuse_if(
            twice := repeated(results),
            f"messages.{at}: each tool_use must have a single result. Found multiple `tool_result` blocks with id: "
            f"{twice}",
        )
        leading = [block.get("tool_use_id") for block in content[: len(results)]]
        missing = [each for each in called if each not in leading]
        refuse_if(
            missing,
            f"messages.{at - 1}: `tool_use` ids were found without `tool_result` blocks immediately after: "
            f"{', '.join(missing)}. Each `tool_use` block must have a corresponding `tool_result` block in the next "
            "message.",
        )
        called = [block["id"] for block in content if block["type"] == "tool_use"]


def _thoughts(request):
    for where, _, block in () if request.trusting else _blocks(request):
        if block["type"] == "thinking":
            signed = is_signed(block["signature"], "anthropic", block["thinking"])
            refuse_if(not signed, f"{where}: Invalid `signature` in `thinking` block")
        elif block["type"] == "redacted_thinking":
            signed = is_signed(block["data"], "anthropic")
            refuse_if(not signed, f"{where}: Invalid `data` in `redacted_thinking` block")
    opening = None  # the first of the assistant's messages in a tool loop that is still running
    for at, role, content in _turns(request):
        if role == "assistant" and content:
            words = f"messages.{at}: The final block in an assistant message cannot be `thinking`."
            refuse_if(content[-1]["type"] == "thinking", words)
            opening = opening or (at, content[0]["type"])
        elif role == "user" and all(block["type"] != "tool_result" for block in content):
            opening = None
    if _thinking(request) == "enabled" and opening and opening[1] not in THOUGHTS:
        raise Refused(
            f"messages.{opening[0]}.content.0.type: Expected `thinking` or `redacted_thinking`, but found "
            f"`{opening[1]}`. When `thinking` is enabled, a final `assistant` message must start with a thinking block "
            "(preceeding the lastmost set of `tool_use` and `tool_result` blocks). We recommend you include thinking "
            "blocks from previous turns. To avoid this requirement, disable `thinking`."
        )


def _thinking_settings(request):
    body = request.body
    kind = _thinking(request)
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    refuse_if(kind == "adaptive" and request.is_for(BUDGET_ONLY), "adaptive thinking is not supported on this model")
    refuse_if(
        request.is_for({"enabled": ADAPTIVE_ONLY, "disabled": ALWAYS_THINKS}.get(kind, "")),
        f'"thinking.type.{kind}" is not supported for this model. Use "thinking.type.adaptive" and '
        '"output_config.effort" to control thinking behavior.',
    )
    refuse_if(
        forced and request.is_for(ALWAYS_THINKS), "tool_choice forces tool use is not compatible with this model."
    )
    if kind == "enabled":
        budget = body["thinking"]["budget_tokens"]
        refuse_if(request.is_for("claude-3-[!7]*"), f"'{request.model}' does not support thinking.")
        refuse_if(budget < 1024, "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
        refuse_if(budget >= body["max_tokens"], "`max_tokens` must be greater than `thinking.budget_tokens`.")
        refuse_if(forced, "Thinking may not be enabled when tool_choice forces tool use.")
    effort = body.get("output_config", {}).get("effort")
    efforts = request.lookup(EFFORTS)
    if effort and efforts is not None:
        refuse_if(not efforts, "This model does not support the effort parameter.")
        words = f"This model does not support effort level '{effort}'. Supported levels: {', '.join(sorted(efforts))}."
        refuse_if(effort not in efforts, words)


def _sampling(request):
    body = request.body
    dropped = request.is_for(ADAPTIVE_ONLY) or (request.headers or {}).get("anthropic-version") == "2026-10-21"
    for name in ("temperature", "top_p", "top_k"):
        refuse_if(dropped and body.get(name, 1) != 1, f"`{name}` is deprecated for this model.")
    for name in ("temperature", "top_p"):
        refuse_if(not 0 <= body.get(name, 1) <= 1, f"{name}: range: 0..1")
    refuse_if(
        "temperature" in body and "top_p" in body and request.is_for("claude-*-4-[1-9] claude-*-4-[1-9]-*"),
        "`temperature` and `top_p` cannot both be specified for this model. Please use only one.",
    )
    if _thinking(request) in ("enabled", "adaptive"):
        refuse_if(body.get("temperature", 1) != 1, "`temperature` may only be set to 1 when thinking is enabled.")
        refuse_if("top_k" in body, "`top_k` must be unset when thinking is enabled.")
        words = "`top_p` must be greater than or equal to 0.95 or unset when thinking is enabled."
        refuse_if(body.get("top_p", 1) < 0.95, words)
    words = "stop_sequences: each stop sequence must contain non-whitespace"
    refuse_if(any(not each.strip() for each in body.get("stop_sequences", ())), words)
    asked = body["max_tokens"]
    most = request.lookup(MAX_OUTPUT, asked)
    refuse_if(
        asked > most,
        f"max_tokens: {asked} > {most}, which is the maximum allowed number of output tokens for {request.model}",
    )


def _tools(request):
    tools = request.body.get("tools", ())
    choice = request.body.get("tool_choice", {})
    names = [tool["name"] for tool in tools if "name" in tool]
    refuse_if(repeated(names), "tools: Tool names must be unique.")
    for at, tool in enumerate(tools):
        if tool.get("type") in (None, "custom"):
            _custom_tool(tool, f"tools.{at}.custom")
    words = f"tool_choice.{choice.get('type')} may only be specified while providing tools"
    refuse_if(choice.get("type") in ("any", "tool") and not tools, words)
    refuse_if(
        "name" in choice and choice["name"] not in names, f"Tool '{choice.get('name')}' not found in provided tools"
    )
    refuse_if(
        tools and all(tool.get("defer_loading") for tool in tools),
        "At least one tool must have defer_loading=false. All tools cannot be deferred.",
    )
    for _, _, block in _blocks(request):
        for each in blocks(block.get("content")) if block["type"] == "tool_result" else ():
            words = f"Tool reference '{each.get('tool_name')}' not found in available tools"
            refuse_if(each["type"] == "tool_reference" and each["tool_name"] not in names, words)


def _custom_tool(tool, where):
    refuse_if(not re.fullmatch(NAME, tool["name"]), f"{where}.name: String should match pattern '{NAME}'")
    schema = tool.get("input_schema")
    refuse_if(not isinstance(schema, dict), f"{where}.input_schema: Field required")
    refuse_if(
        schema.keys() & {"oneOf", "allOf", "anyOf"},
        f"{where}.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level",
    )
    refuse_if("type" not in schema, f"{where}.input_schema.type: Field required")
    refuse_if(schema["type"] != "object", f"{where}.input_schema.type: Input should be 'object'")
    refuse_if(
        not all(re.fullmatch(PROPERTY, name) for name in schema.get("properties") or ()),
        f"{where}.input_schema.properties: Property keys should match pattern '{PROPERTY}'",
    )
    refuse_if(
        not is_valid_schema(schema),
        f"{where}.input_schema: JSON schema is invalid. It must match JSON Schema draft 2020-12",
    )
    refuse_if(
        tool.get("defer_loading") and tool.get("cache_control"),
        f"Tool '{tool['name']}' cannot have both defer_loading=true and cache_control set.",
    )
    if tool.get("strict"):
        _enforced_schema(schema, where)


def _answer_format(request):
    if form := request.body.get("output_config", {}).get("format"):
        _enforced_schema(form["schema"], "output_config.format.schema")


def _enforced_schema(root, where):
    for _, schema in subschemas(root):
        refuse_if("oneOf" in schema, f"{where}: Schema type 'oneOf' is not supported")
        for kind in types_of(schema):
            about = f"{where}: For '{kind}' type,"
            for keyword in NOT_ENFORCED.get(kind, ()):
                refuse_if(keyword in schema, f"{about} property '{keyword}' is not supported")
            is_open = kind == "object" and schema.get("additionalProperties") is not False
            refuse_if(is_open, f"{about} 'additionalProperties' must be explicitly set to false")
            words = f"{about} 'minItems' values other than 0 or 1 are not supported"
            refuse_if(kind == "array" and schema.get("minItems", 0) > 1, words)


def _cache_marks(request):
    body = request.body
    marked = [*body.get("tools", ()), *blocks(body.get("system"))]
    for _, _, block in _blocks(request):
        marked += [*(blocks(block.get("content")) if block["type"] == "tool_result" else ()), block]
    lives = [each["cache_control"].get("ttl", "5m") for each in [*marked, body] if each.get("cache_control")]
    refuse_if(len(lives) > 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(lives)}.")
    refuse_if(
        lives != sorted(lives),
        "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block. Note that blocks are "
        "processed in the following order: `tools`, `system`, `messages`.",
    )


RULES = (
    _roles,
    _content,
    _ids,
    _calls_are_answered,
    _thinking_settings,
    _thoughts,
    _sampling,
    _tools,
    _answer_format,
    _cache_marks,
)
