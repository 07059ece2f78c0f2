"""The common error rules, on bodies of each shape that vendors use. Presets are tested in tests/config."""

import json
import random

import pytest

from rawproxy.config.repairs import rules_with
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.error_body import MAX_MESSAGE_CHARS
from rawproxy.llm.errors.failure import Code, Failure

COMMON = ErrorTable()
WITH_RULES = ErrorTable(rules=rules_with(None))


def error(message="no", **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    "document",
    [
        *(None, 1, "error", [], [1], {}, {"choices": 1}, {"choices": [None, {"error": None}]}),
        *({"error": empty} for empty in (None, "", {}, False, {"message": "", "code": None})),
        {"type": "response.completed", "response": {"error": None}},
        {"choices": [{"delta": {"content": "error"}}], "code": 1002},
    ],
)
def test_these_are_no_errors(document):
    assert COMMON.find(document) is None


@pytest.mark.parametrize(
    "document",
    [
        error("busy", code=503),
        [error("busy", code="503")],
        error("busy", status_code=503),
        {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}},
        {"type": "error", "code": "server_is_overloaded", "message": "busy"},
        {"object": "error", "code": 503, "message": "busy"},
        {"error": "busy", "status": 503},
        {"choices": [{"delta": {}}, error("busy", code=503)]},
    ],
)
def test_an_error_inside_a_200_is_found_in_any_shape(document):
    failure = COMMON.find(document)
    assert (failure.code, failure.message) == (Code.OVERLOADED, "busy")


@pytest.mark.parametrize(
    ("status", "document", "code"),
    [
        (401, error(), Code.AUTH_FAILED),
        (402, error(code="invalid_request_error", type="invalid_request_error"), Code.QUOTA_EXCEEDED),
        (404, None, Code.MODEL_NOT_FOUND),
        (408, None, Code.UPSTREAM_ERROR),
        (302, None, Code.UPSTREAM_ERROR),
        (422, None, Code.BAD_REQUEST),
        (529, None, Code.OVERLOADED),
        (200, error(), Code.UPSTREAM_ERROR),
        (200, error(type="invalid_request_error"), Code.BAD_REQUEST),
        (429, error(code="insufficient_quota"), Code.QUOTA_EXCEEDED),
        (429, error(type="rate_limit_error", details={"error_code": "a_spend_limit_reached"}), Code.QUOTA_EXCEEDED),
        (400, error("Prompt is too long: 9 > 8", type="invalid_request_error"), Code.CONTEXT_TOO_LONG),
        (400, error("The input token count (9) exceeds the maximum"), Code.CONTEXT_TOO_LONG),
        (429, error("Please reduce the length of the messages"), Code.RATE_LIMIT),
        (413, error("Reduce the length of the messages", code="rate_limit_exceeded"), Code.RATE_LIMIT),
    ],
)
def test_code_then_phrase_then_status(status, document, code):
    assert COMMON.classify(status, document).code is code


@pytest.mark.parametrize(
    "message",
    [
        "The decoder prompt (length 5951) is longer than the maximum model length of 4096.",  # vLLM
        "Input prompt (5000 tokens) is too long and exceeds limit of 4096",
        "Input length (69970 tokens) exceeds the maximum allowed length (53050 tokens).",  # SGLang
        "the request exceeds the available context size, try increasing it",  # llama.cpp
        "The number of tokens to keep from the initial prompt is greater than the context length.",  # LM Studio
        "However, the model is loaded with context length of only 4096 tokens, which is not enough.",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "The input exceeds the model's context length.",
        "length of prompt_tokens (70000) must be less than max_seq_len (65536).",  # SiliconFlow
        "the prompt is longer than the context length",  # Ollama
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",  # xAI
        "Your request exceeded model token limit: 262144",  # Kimi
        "Invalid request: input token length too long",
        "Too many input tokens. Max input tokens: 8192, request input token count: 9000",  # Bedrock
        "Input is too long for requested model.",
        "prompt token count of 140000 exceeds the limit of 128000",
        "Prompt contains 40000 tokens and 0 draft tokens, too large for model with 32768 maximum context length",
        "Input validation error: `inputs` must have less than 4096 tokens. Given: 5000",  # TGI
        "Total tokens of image and text exceed max message tokens.",
        "Prompt exceeds max length",
        "Prompt 超长",
        "输入内容过长，请缩短后重试",
        "请求的 token 数超过了模型的最大上下文长度",
        "Error code: 400 - {'error': {'message': 'prompt is too long: 9 tokens > 8 maximum'}}",
    ],
)
def test_a_long_prompt_is_known_by_its_words_so_that_an_agent_compacts(message):
    for status in 200, 400, 500:
        assert WITH_RULES.classify(status, error(message)).code is Code.CONTEXT_TOO_LONG
    assert WITH_RULES.classify(429, error(message)).code is Code.RATE_LIMIT


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens: 64001 > 64000, which is the maximum allowed number of output tokens for this model",
        "max_tokens is too large: 9000. This model supports at most 4096 completion tokens, whereas you provided 9000.",
        "The maximum tokens you requested exceeds the model limit of 4096 tokens.",
        "Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.",
        "messages.1.content.0.image.source.base64: image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes",
        "body.top_p: Input should be less than or equal to 1",
        "thinking.budget_tokens: Input should be greater than or equal to 1024",
        "The thinking budget 50 is invalid, and has exceeded its range",
        "Invalid value: 'my prompt is too long, and my balance is insufficient'.",
        "tools.0.name: 名称长度超过 64",
    ],
)
def test_other_refusals_with_such_words_stay_bad_requests(message):
    assert WITH_RULES.classify(400, error(message)).code is Code.BAD_REQUEST


@pytest.mark.parametrize(
    "message",
    [
        "Requested token count exceeds the model's maximum context length. This model's maximum context length is 8000 "
        "tokens on this server. You requested a total of 9000 tokens: 5000 tokens from the input messages and 4000 "
        "tokens for the completion.",
        "This endpoint's maximum context length is 8,000 tokens. However, you requested about 9000 tokens (4500 of "
        "text input, 500 of tool input, 4000 in the output).",
        "This model's maximum context length is 8000 tokens. However, you requested 9000 tokens (4900 in the messages, "
        "100 in the functions, and 4000 in the completion).",
        "`inputs` tokens + `max_new_tokens` must be <= 8000. Given: 5000 `inputs` tokens and 4000 `max_new_tokens`",
        "prompt_tokens (5000) + max_tokens (4000) exceeds max_seq_len (8000)",
        "输入长度 5000 加上 max_tokens 4000 超过了上下文上限 8000",
    ],
)
def test_where_only_the_output_limit_overflows_the_numbers_give_the_repair(message):
    repair = WITH_RULES.classify(400, error(message)).repair
    assert (dict(repair.traits), repair.lasting) == ({"max_output": 3000}, False)


@pytest.mark.parametrize(
    "message",
    [
        "Your credit balance is too low to access the API.",
        "Insufficient account balance",
        "Sorry, your account balance is insufficient",
        "Your team has either used all available credits or reached its monthly limit.",
        "Your newly created team doesn't have any credits yet.",
        "用户额度不足, 剩余额度: $-0.01 (request id: 2026)",
        "账户已欠费，请充值后重试",
    ],
)
def test_no_credit_is_known_by_its_words_but_they_alone_cool_no_key(message):
    for status, cools_key in (200, False), (400, False), (500, False), (403, True), (429, True):
        failure = COMMON.classify(status, error(message))
        assert (failure.code, failure.cools_key) == (Code.QUOTA_EXCEEDED, cools_key)


@pytest.mark.parametrize(
    ("document", "code"),
    [
        ({"error": "Input validation error: `top_p` must be > 0.0", "error_type": "validation"}, Code.BAD_REQUEST),
        ({"error": "Model is overloaded", "error_type": "overloaded"}, Code.OVERLOADED),
        ({"error": "Request failed during generation", "error_type": "generation"}, Code.UPSTREAM_ERROR),
        (error("Conversation roles must alternate user/assistant"), Code.BAD_REQUEST),
        (error("请求参数有误"), Code.BAD_REQUEST),
        (error("Too many requests, slow down"), Code.RATE_LIMIT),
        (error(code="insufficient_user_quota"), Code.QUOTA_EXCEEDED),
        ({"code": 401, "msg": "token expired", "success": False, "data": None}, Code.AUTH_FAILED),
        ({"status": "503", "message": "later"}, Code.OVERLOADED),
        ({"success": False, "errors": [{"code": 7, "message": "the input is too long"}]}, Code.CONTEXT_TOO_LONG),
    ],
)
def test_an_error_inside_a_200_is_judged_by_what_it_is(document, code):
    assert WITH_RULES.find(document).code is code


@pytest.mark.parametrize(
    "wrap",
    [
        lambda words: f"The model returned the following errors: {json.dumps(error(words, code='validation_error'))}",
        lambda words: f"The model returned the following errors: {words}",
        lambda words: f"upstream said: {json.dumps(error(json.dumps(error(words))))}",
        lambda words: f"Error code: 400 - {error(words)}",
        lambda words: f"{words} (request id: 20260101)",
    ],
)
@pytest.mark.parametrize(
    "words",
    ["Unknown parameter: 'reasoning_effort'.", 'Unknown name "seed": Cannot find field.', "thinking: Extra inputs"],
)
def test_a_refusal_that_was_wrapped_on_its_way_gets_the_same_repair(wrap, words):
    repair = WITH_RULES.classify(400, error(words)).repair
    assert repair and WITH_RULES.classify(400, {"message": wrap(words)}).repair == repair


def test_a_providers_own_paths():
    table = ErrorTable(("base", "code"), ("base", "why"), map={"1002": Code.RATE_LIMIT})
    assert table.find({"base": {"code": 0, "why": "success"}}) is table.find({"base": 1}) is None
    assert table.find({"base": {"code": 1002, "why": "slow"}}) == Failure(
        Code.RATE_LIMIT, "slow", "1002", from_vendor=True
    )
    found = table.find({"base": {"code": "9", "why": "odd"}})
    assert found == Failure(Code.UPSTREAM_ERROR, "odd", "9", from_vendor=True)
    assert table.find(error("slow down (1002)")).code is Code.RATE_LIMIT
    assert ErrorTable(("error", "code")).find(error("success", code=0)) is None


def test_the_most_exact_rule_wins():
    codes = {"*": Code.BAD_REQUEST, "busy*": Code.RATE_LIMIT, "Busy.Us": Code.OVERLOADED}
    table = ErrorTable(map=codes, phrases={"free [tier]?": Code.QUOTA_EXCEEDED})
    assert table.classify(500, error(code="Busy.You")).code is Code.RATE_LIMIT
    assert table.classify(500, error(code="busy.us")).code is Code.OVERLOADED
    assert table.classify(500, error(code="insufficient_quota")).code is Code.BAD_REQUEST
    assert table.classify(500, error("On the FREE [tier]?", code="busy")).code is Code.QUOTA_EXCEEDED
    assert table.classify(500, error("On the free t.", code="busy")).code is Code.RATE_LIMIT


@pytest.mark.parametrize(
    ("status", "document", "body", "message"),
    [
        (502, None, b"\n<html><h1>Oops</h1>", "answered HTTP 502 Bad Gateway with an HTML page"),
        (503, None, b"", "answered HTTP 503 Service Unavailable with no message"),
        (503, None, b"no healthy\nupstream", "answered HTTP 503 Service Unavailable: no healthy upstream"),
        (599, None, b"\x1f\x8b\xff", "answered HTTP 599 with no message"),
        (200, {"error": {"code": 7}}, b"", "answered an error with no message"),
        (401, "Invalid token", b"", "Invalid token"),
        (404, {"detail": "Not Found"}, b"", "Not Found"),
        (422, {"detail": [{"loc": ["body", 0], "msg": "Required", "input": "a prompt"}]}, b"", "body.0: Required"),
        (422, {"message": {"detail": [{"loc": ["user"], "msg": "Extra"}]}}, b"", "user: Extra"),
        (400, error("Provider error", metadata={"raw": "bad tool"}), b"", "Provider error: bad tool"),
        (400, error("half \ud83d"), b"", "half ?"),
    ],
)
def test_the_message_is_the_vendors_or_says_how_it_failed(status, document, body, message):
    assert COMMON.classify(status, document, body).message == message


def test_an_error_framed_as_an_event():
    body = b'id:1\r\nevent:error\r\n:HTTP_STATUS/429\r\ndata:{"code":"Busy","message":"later"}\r\n\r\n'
    assert COMMON.classify(200, None, body) == Failure(Code.RATE_LIMIT, "later", "Busy", from_vendor=True)


def test_a_long_message_is_cut_but_never_inside_a_key():
    padding = "字" * (MAX_MESSAGE_CHARS - 10)
    assert COMMON.classify(401, error(f"{padding} sk-0123456789abcdef")).message == f"{padding} …"


@pytest.mark.parametrize(
    ("document", "seconds"),
    [
        (error("Please try again in 20ms. Visit"), 0.02),
        (error("Please try again in 6m1.5s."), 361.5),
        (error("please try again after 1 seconds"), 1),
        (error("Please retry after 2 minutes"), 120),
        (error("Retry in 48.9s", details=[{}, {"retryDelay": "48s"}]), 48),
        (error("Try again in 3 more ways"), None),
    ],
)
def test_a_wait_named_in_the_body(document, seconds):
    assert COMMON.classify(429, document).retry_after_s == seconds


def test_any_json_gives_a_sound_failure():
    rng = random.Random(1)
    names = ["error", "message", "code", "type", "detail", "details", "msg", "loc", "status", "choices", "violations"]

    def value(depth):
        kind = rng.randrange(4) if depth else 0
        if kind == 0:
            return rng.choice([None, True, 0, 429, -1.5, float("inf"), 10**30, "", " ", "error", "x" * 3000, "\udc00"])
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        return {name: value(depth - 1) for name in rng.sample(names, 4)}

    table = ErrorTable(("code", 0), ("msg",))
    for _ in range(2000):
        document = value(4)
        for failure in filter(None, (table.find(document), table.classify(500, document))):
            assert 0 < len(failure.message.encode()) <= MAX_MESSAGE_CHARS + 100


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("Subscription quota exceeded.", Code.QUOTA_EXCEEDED),
        ("You have reached your weekly usage limit", Code.QUOTA_EXCEEDED),
        ("已达到 5 小时的使用上限", Code.QUOTA_EXCEEDED),
        ("Quota exceeded for requests per minute. Please check your plan.", Code.RATE_LIMIT),
    ],
)
def test_a_429_for_a_long_allowance_is_a_spent_quota(words, code):
    assert COMMON.classify(429, error(words)).code is code


def test_an_error_in_the_members_of_a_chunk_is_found():
    chunk = {"id": "x", "choices": None, "error_type": "400", "error_message": "top_k is odd"}
    assert (COMMON.find(chunk).code, COMMON.find(chunk).message) == (Code.BAD_REQUEST, "top_k is odd")
    assert COMMON.find(chunk | {"error_message": None}) is None
