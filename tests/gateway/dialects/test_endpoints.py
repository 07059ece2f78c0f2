"""The endpoints that are routed by model alone, the list of models, and each API's errors, through the SDKs."""

import json

import anthropic
import openai
import pytest

from tests.gateway.dialects.clients import CLIENTS
from tests.support.harness import HELLO, events
from tests.support.vendor import DONE, error, finish, role, sse, stream, text, whole


@pytest.mark.parametrize(
    ("path", "dialect", "target"),
    [
        ("/v1/embeddings", "openai", "/embeddings"),
        ("/v1/completions", "openai", "/completions"),
        ("/v1/rerank", "openai", "/rerank"),
        ("/v1/messages/count_tokens", "anthropic", "/v1/messages/count_tokens"),
        ("/v1/responses/compact", "responses", "/responses/compact"),
    ],
)
def test_routed_by_model_and_otherwise_unchanged(vendor, proxy, path, dialect, target):
    document = b'{ "anything": [1.50], "usage": {"prompt_tokens": 3} }'
    vendor.plays(whole(document))
    body = {"model": dialect, "input": [{"text": "rawproxy_"}], "own": {"field": None}}

    assert proxy.request("POST", path, body).read() == document
    assert (vendor.requests[0].target, vendor.requests[0].json) == (target, body)
    refused = proxy.request("POST", path, body | {"model": "dashscope"})
    assert (refused.status, len(vendor.requests)) == (400, 1)
    # A compaction is translated, so there it is this body that is refused.
    assert ("input[0]" if path.endswith("/compact") else dialect) in json.load(refused)["error"]["message"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_stream(vendor, proxy):
    pieces = [("Once", None), (" upon", None), (" a time", "length")]
    chunks = [
        {"object": "text_completion", "choices": [{"index": 0, "text": words, "finish_reason": end}]}
        for words, end in pieces
    ]
    vendor.plays(stream(*map(sse, chunks)))
    with proxy.openai() as client:
        choices = [chunk.choices[0] for chunk in client.completions.create(model="openai", prompt="Go", stream=True)]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == ("Once upon a time", "length")


COMPLETION = sse({"object": "text_completion", "choices": [{"index": 0, "text": "Once", "finish_reason": "stop"}]})
COUNTS = sse({"object": "text_completion", "choices": [], "usage": {"prompt_tokens": 70, "completion_tokens": 30}})


@pytest.fixture
def plain(vendor, start_proxy):
    """A gateway of the test's own, which has logged nothing and learned no repair."""
    return start_proxy(f"providers: {{p: {{base_url: '{vendor.url}/v1'}}}}\nroutes: {{model: openai, to: p}}")


def complete(proxy, **fields):
    return proxy.request("POST", "/v1/completions", {"model": "openai", "prompt": "Go", "stream": True, **fields})


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
def test_a_streamed_completion_is_counted_and_only_a_client_that_asked_sees_the_usage(vendor, plain, options):
    vendor.plays(stream(COMPLETION, COUNTS, DONE))
    body = complete(plain, stream_options=options).read()
    assert vendor.requests[0].json["stream_options"] == {"include_usage": True}
    assert (b"usage" in body) == (options == {"include_usage": True})
    record = plain.record()
    assert (record.input_tokens, record.output_tokens, record.usage_estimated) == (70, 30, False)


@pytest.mark.parametrize("message", ["Unrecognized request argument supplied: stream_options", "Nope."])
def test_a_completion_is_sent_again_without_the_question_that_its_server_refuses(vendor, plain, message):
    vendor.plays(error(400, message), stream(COMPLETION, DONE))
    assert b"Once" in complete(plain).read()
    assert ["stream_options" in request.json for request in vendor.requests] == [True, False]


def test_a_completion_with_malformed_stream_options_is_refused_by_name(proxy):
    assert json.load(complete(proxy, stream_options=1))["error"]["param"] == "stream_options"


@pytest.mark.parametrize(("base", "version"), [("", "/v1beta"), ("/v1beta/", "/v1beta"), ("/x/v1", "/x/v1")])
def test_gemini_is_asked_under_one_version(vendor, start_proxy, base, version):
    provider = f"{{dialect: gemini, base_url: '{vendor.url}{base}'}}"
    start_proxy(f"providers: {{p: {provider}}}\nroutes: {{model: chat, to: p/m, retries: 0}}").stream().read()
    assert vendor.requests[0].target == f"{version}/models/m:streamGenerateContent?alt=sse"


def test_both_sdks_list_the_models(proxy):
    with proxy.openai() as first, proxy.anthropic() as second:
        ours, theirs = list(first.models.list()), list(second.models.list())
    assert [model.id for model in ours] == [model.id for model in theirs]
    assert "gemini" in [openai.types.Model.model_validate(model.to_dict()).id for model in ours]
    assert theirs[0].display_name and theirs[0].created_at.year == 1970


def test_a_malformed_request_raises_each_sdks_own_error(proxy):
    with proxy.openai() as client, pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="gemini", messages=[{"role": "nobody"}])
    assert (raised.value.param, raised.value.type) == ("messages[0].role", "invalid_request_error")
    with proxy.anthropic() as client, pytest.raises(anthropic.BadRequestError, match="messages") as raised:
        client.messages.create(model="anthropic", max_tokens=1, messages=[])
    assert raised.value.body["error"]["type"] == "invalid_request_error"
    response = proxy.request("POST", "/v1/stream", {"model": "openai"})
    assert (response.status, [event["code"] for event in events(response)]) == (400, ["BAD_REQUEST"])


def test_a_target_that_cannot_carry_the_request_is_skipped(vendor, proxy):
    vendor.plays(stream(text("Hi"), finish(), DONE))
    assert CLIENTS["chat"](proxy, "responses-or-chat", logit_bias={"1": 1}).text == "Hi"
    assert [request.json["model"] for request in vendor.requests] == ["two"]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("tail", "code"), [(b"", "TRUNCATED"), (sse({"choices": [{"delta": 5}]}), "UPSTREAM_ERROR")])
def test_a_cut_or_a_malformed_frame_ends_that_stream_alone(vendor, proxy, client, tail, code):
    vendor.plays(stream(role(), text("Hi") + tail), stream(text("Hi"), finish(), DONE))
    assert CLIENTS[client](proxy, "openai").code == code
    assert CLIENTS[client](proxy, "openai").text == "Hi"


@pytest.mark.parametrize("client", CLIENTS)
def test_a_custom_vendor_answers_every_endpoint(vendor, proxy, client):
    vendor.plays(stream(sse({"text": "你"}), sse({"text": "好"}), b"event: done\ndata: {}\n\n"))
    for streamed in True, False:
        assert CLIENTS[client](proxy, "custom", streamed).text == "你好"
    assert [request.json["messages"] for request in vendor.requests] == [HELLO] * 2
