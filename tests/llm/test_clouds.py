"""What Bedrock and Vertex are sent, and how their streams are read."""

import base64
import json

import pytest

from fuzz.wire import splits
from rawproxy.config import loader
from rawproxy.llm.endpoints.table import ENDPOINTS
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.events import Delta, End, Usage
from rawproxy.llm.stream.reader import Reader
from tests.llm.drive import CHAT, HELLO, MESSAGES, RESPONSES, answer, call_to, documents
from tests.support import recorded
from tests.support.clouds import check_converse, loopback_only  # noqa: F401
from tests.support.eventstream import chunk, event, exception, message
from tests.support.process import write_config

CLAUDE, NOVA = "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "us.amazon.nova-2-lite-v1:0"
ARN = "arn:aws:bedrock:us-east-1:000000000000:application-inference-profile/a1"
MARK = {"cache_control": {"type": "ephemeral"}}
POINT = {"cachePoint": {"type": "default"}}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
DATA = base64.b64encode(b"data").decode()
LOOP = [
    *HELLO,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "is_error": True}]},
]


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    config = """
        providers:
          aws: {vendor: bedrock, region: us-east-1, keys: k}
          converse: {vendor: bedrock, region: us-east-1, keys: k, dialect: bedrock}
          invoke: {vendor: bedrock, region: us-east-1, keys: k, dialect: anthropic}
          google: {vendor: vertex, project: p, region: global, keys: k}
        routes: [{model: m, to: aws}]
    """
    providers = loader.load(write_config(tmp_path_factory.mktemp("clouds"), config), {}).providers

    def prepare(call, provider, model):
        profiles = {name: dialect.profile for name, dialect in providers[provider].dialects.items()}
        out = call.prepare(profiles, model, frozenset(), False)
        if out.dialect == "bedrock":
            check_converse(out.path, json.loads(out.body))
        return out

    prepare.errors = providers["aws"].dialects["bedrock"].profile.errors
    return prepare


@pytest.fixture
def converse(prepare):
    return lambda path, model=NOVA, **fields: json.loads(prepare(call_to(path, fields), "converse", model).body)


@pytest.mark.parametrize(
    ("provider", "model", "stream", "path"),
    [
        ("aws", CLAUDE, True, "/model/us.anthropic.claude-sonnet-4-5-20250929-v1%3A0/invoke-with-response-stream"),
        ("aws", CLAUDE, False, "/model/us.anthropic.claude-sonnet-4-5-20250929-v1%3A0/invoke"),
        ("aws", NOVA, True, "/model/us.amazon.nova-2-lite-v1%3A0/converse-stream"),
        ("aws", NOVA, False, "/model/us.amazon.nova-2-lite-v1%3A0/converse"),
        ("aws", ARN, True, f"/model/{ARN.replace(':', '%3A').replace('/', '%2F')}/converse-stream"),
        ("invoke", ARN, False, f"/model/{ARN.replace(':', '%3A').replace('/', '%2F')}/invoke"),
        ("google", "claude-opus-4-5@20251101", True, "/models/claude-opus-4-5@20251101:streamRawPredict"),
        ("google", "claude-x/../y", False, "/models/claude-x%2F..%2Fy:rawPredict"),
        ("google", "gemini-2.5-pro", True, "/models/gemini-2.5-pro:streamGenerateContent?alt=sse"),
    ],
)
def test_the_model_decides_the_dialect_and_the_path(prepare, provider, model, stream, path):
    assert prepare(call_to(MESSAGES, {"stream": stream}), provider, model).path == path


def test_a_name_of_dots_is_no_model(prepare):
    with pytest.raises(Refused, match="must be a model's id"):
        prepare(call_to(CHAT), "aws", "..")


def test_a_messages_client_loses_nothing(prepare):
    fields = {"messages": HELLO, "max_tokens": 9, "system": [{"type": "text", "text": "S", **MARK}], "novel": [1]}
    call = call_to(MESSAGES, fields, {"anthropic-beta": "one-2025, two-2026", "anthropic-version": "2023-06-01"})
    at_aws, at_google = prepare(call, "aws", CLAUDE), prepare(call, "google", "claude-opus-5")
    betas = ["one-2025", "two-2026"]
    assert json.loads(at_aws.body) == fields | {"anthropic_version": "bedrock-2023-05-31", "anthropic_beta": betas}
    assert json.loads(at_google.body) == fields | {"anthropic_version": "vertex-2023-10-16", "stream": True}
    assert at_aws.headers == [("Accept", "application/json")]
    assert at_google.headers == [("anthropic-beta", "one-2025, two-2026")]


@pytest.mark.parametrize("model", [NOVA, CLAUDE])
def test_recorded_requests_fit_botocores_model_of_converse(prepare, model):
    paths, written = {"openai": CHAT, "anthropic": MESSAGES, "responses": RESPONSES}, 0
    calls = [call for call in recorded.requests() if call.dialect in paths]
    for call in calls:
        body = json.dumps(call.request | {"model": "m"}).encode()
        try:
            written += bool(prepare(ENDPOINTS[paths[call.dialect]].parse(body, {}), "converse", model))
        except Refused:
            continue
    assert written > 0.7 * len(calls)


def test_media(converse):
    def file(name, kind):
        return {"type": "file", "file": {"filename": name, "file_data": f"data:{kind};base64,{DATA}"}}

    content = [file("my.pdf", "application/pdf"), file("my_pdf", "application/pdf"), file("v", "video/mp4")]
    source = {"source": {"bytes": DATA}}
    assert converse(CHAT, messages=[{"role": "user", "content": content}])["messages"][0]["content"] == [
        {"document": {"format": "pdf", "name": "my pdf", **source}},
        {"document": {"format": "pdf", "name": "my pdf (2)", **source}},
        {"video": {"format": "mp4", **source}},
        {"text": "."},
    ]
    by_url = [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]
    with pytest.raises(Refused, match="this image by its URL"):
        converse(CHAT, messages=[{"role": "user", "content": by_url}])


@pytest.mark.parametrize(
    ("model", "points"), [(CLAUDE, [1, 1, 1]), (NOVA, [0, 1, 1]), ("qwen.qwen3-32b-v1:0", [0] * 3)]
)
def test_cache_points_go_where_the_model_takes_them(converse, model, points):
    marked = [{"type": "text", "text": "T", **MARK}]
    body = converse(MESSAGES, model, system=marked, tools=[TOOL | MARK], messages=[{"role": "user", "content": marked}])
    places = body["toolConfig"]["tools"], body["system"], body["messages"][0]["content"]
    assert [place.count(POINT) for place in places] == points


def test_tools(converse):
    forced = converse(MESSAGES, tools=[TOOL], tool_choice={"type": "tool", "name": "f"}, messages=LOOP)
    assert forced["toolConfig"]["toolChoice"] == {"tool": {"name": "f"}}
    result = {"toolUseId": "t1", "content": [{"text": "Error"}], "status": "error"}
    assert forced["messages"][2]["content"][0] == {"toolResult": result}
    assert "toolConfig" not in converse(MESSAGES, tools=[TOOL], tool_choice={"type": "none"})
    assert converse(MESSAGES, messages=LOOP)["toolConfig"]["tools"][0]["toolSpec"]["name"] == "f"


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (NOVA, {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "low"}}),
        ("openai.gpt-oss-120b-1:0", {"reasoning_effort": "low"}),
        (CLAUDE, {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ("us.amazon.nova-pro-v1:0", None),
    ],
)
def test_reasoning_is_asked_for_in_the_models_own_way(converse, model, fields):
    assert converse(CHAT, model, reasoning_effort="low").get("additionalModelRequestFields") == fields


def delta(index=0, **members):
    return event("contentBlockDelta", contentBlockIndex=index, delta=members, p="abc"[: len(str(members)) % 4])


STOP = event("messageStop", stopReason="end_turn") + event("metadata", usage={"inputTokens": 1, "outputTokens": 2})


def test_signed_reasoning_goes_back_only_to_its_maker(converse):
    thoughts = [{"text": "Hm"}, {"signature": "c2ln"}], [{"redactedContent": DATA}]
    stream = b"".join(delta(at, reasoningContent=each) for at, block in enumerate(thoughts) for each in block)
    stream += delta(2, text="Hi") + STOP
    (said,) = [json.loads(answer(MESSAGES, "bedrock", stream, {"stream": False}, model=CLAUDE, vendor="bedrock"))]
    history = [*HELLO, {"role": "assistant", "content": said["content"]}, *HELLO]
    assert converse(MESSAGES, CLAUDE, messages=history)["messages"][1]["content"][:3] == [
        {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "c2ln"}}},
        {"reasoningContent": {"redactedContent": DATA}},
        {"text": "Hi"},
    ]
    assert converse(MESSAGES, NOVA, messages=history)["messages"][1]["content"][0] == {"text": "Hi"}


def test_a_call_with_no_arguments_gets_an_empty_object():
    start = event("contentBlockStart", contentBlockIndex=0, start={"toolUse": {"toolUseId": "t", "name": "f"}})
    written = answer(CHAT, "bedrock", start + event("contentBlockStop", contentBlockIndex=0) + STOP)
    calls = [call for each in documents(written) for call in each["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(call["function"].get("arguments", "") for call in calls) == "{}"


@pytest.fixture
def read(prepare):
    def read(model, *pieces):
        out = prepare(call_to(CHAT), "aws", model)
        reader = Reader(out.decoder, prepare.errors, out.same_dialect, 1 << 20)
        return [each for piece in pieces for each in reader.feed(piece, 100)] + reader.close(), reader

    return read


def text_event(model, text):
    inner = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
    return delta(text=text) if model == NOVA else chunk(inner)


@pytest.mark.parametrize("model", [NOVA, CLAUDE])
def test_text_takes_the_fast_path_however_it_is_cut(read, model):
    words = [f'词{number} "\n' for number in range(100)]
    stream = b"".join(text_event(model, word) for word in words)
    for pieces in [[stream], *splits(stream)]:
        events, reader = read(model, *pieces)
        assert "".join(each.text for each in events[:-1]) == "".join(words)
        assert (events[-1].code, reader.fast_frames > 90) == (Code.TRUNCATED, True)


def test_usage_counts_the_cache(read):
    counts = {"inputTokens": 1, "outputTokens": 2, "cacheReadInputTokens": 10, "cacheWriteInputTokens": 100}
    counts["cacheDetails"] = [{"ttl": "1h", "inputTokens": 60}, {"ttl": "5m", "inputTokens": 40}]
    events, _ = read(NOVA, event("messageStop", stopReason="end_turn"), event("metadata", usage=counts))
    assert events[1:] == [Usage(111, 2, cached=10, cache_write=100, cache_write_1h=60), End()]


@pytest.mark.parametrize("model", [NOVA, CLAUDE])
@pytest.mark.parametrize(
    ("last", "code", "words"),
    [
        (exception("throttlingException", "Too many requests"), Code.RATE_LIMIT, "Too many requests"),
        (exception("serviceUnavailableException", "Busy"), Code.OVERLOADED, "Busy"),
        (exception("modelStreamErrorException", "Broke"), Code.UPSTREAM_ERROR, "Broke"),
        (exception("validationException", "Odd"), Code.BAD_REQUEST, "Odd"),
        (exception("validationException", "Input is too long"), Code.CONTEXT_TOO_LONG, "too long"),
        (message({":error-code": "Internal", ":error-message": "Oops"}, b""), Code.UPSTREAM_ERROR, "Oops"),
        (event("chunk", bytes=5), Code.UPSTREAM_ERROR, "malformed"),
        (STOP[:30] + b"?" + STOP[31:], Code.UPSTREAM_ERROR, "wrong checksum"),
        (STOP[:30], Code.TRUNCATED, "stopped"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_fault_in_mid_stream_follows_the_text_before_it(read, model, last, code, words):
    (text, failure), _ = read(model, text_event(model, "Hi") + last)
    assert isinstance(text, Delta)
    assert (failure.code, words in failure.message) == (code, True)


@pytest.mark.parametrize(
    ("status", "document", "code"),
    [
        (400, {"message": "The provided model identifier is invalid."}, Code.MODEL_NOT_FOUND),
        (400, {"message": "Invocation of model ID m with on-demand throughput isn’t supported."}, Code.MODEL_NOT_FOUND),
        (400, {"message": "Input is too long for requested model."}, Code.CONTEXT_TOO_LONG),
        (400, {"message": "Malformed input request"}, Code.BAD_REQUEST),
        (403, {"Message": "The security token included in the request is expired"}, Code.AUTH_FAILED),
        (424, {"message": "The model failed"}, Code.UPSTREAM_ERROR),
        (429, {"message": "Too many tokens, please wait before trying again."}, Code.RATE_LIMIT),
        (429, {"message": "Too many tokens per day, please wait before trying again."}, Code.QUOTA_EXCEEDED),
    ],
)
def test_bedrocks_refusals(prepare, status, document, code):
    failure = prepare.errors.classify(status, document)
    assert (failure.code, failure.message) == (code, *document.values())
