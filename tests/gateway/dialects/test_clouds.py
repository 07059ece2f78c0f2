"""Refusals that are particular to the clouds, repaired through the real gateway."""

import json

import pytest

from tests.gateway.dialects.clients import chat, messages
from tests.support import eventstream
from tests.support.clouds import check_converse, loopback_only  # noqa: F401
from tests.support.strict import Answer, Call, StrictVendor
from tests.support.vendor import stream, whole

BETAS = "interleaved-thinking-2025-05-14,prompt-caching-scope-2026-01-05,advanced-tool-use-2025-11-20"
KEPT = ["interleaved-thinking-2025-05-14", "tool-search-tool-2025-10-19"]
TOOLS = [{"type": "function", "function": {"name": "look.up", "parameters": {"type": "object", "properties": {}}}}]
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "m", "stop_reason": "end_turn"}
MESSAGE |= {"content": [{"type": "text", "text": "Hi"}], "usage": {"input_tokens": 1, "output_tokens": 1}}


@pytest.fixture
def cloud(new_vendor):
    return new_vendor()


@pytest.fixture
def start(start_proxy):
    return lambda url: start_proxy(f"""
        providers:
          aws: {{vendor: bedrock, region: us-east-1, base_url: '{url}', keys: api-key}}
          google: {{vendor: vertex, project: p, region: global, base_url: '{url}', keys: token}}
        routes:
          - {{model: aws/*, to: aws, strip_prefix: true}}
          - {{model: google/*, to: google, strip_prefix: true}}
    """)


@pytest.mark.parametrize(
    ("provider", "refusal"),
    [
        ("aws", {"message": "invalid beta flag"}),
        ("google", {"error": {"message": "Unexpected value(s) `x` for the `anthropic-beta` header."}}),
    ],
)
def test_beta_flags_that_a_cloud_refuses_are_left_out(start, cloud, provider, refusal):
    cloud.plays(whole(refusal, 400), whole(MESSAGE))
    proxy = start(cloud.url)
    system = [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral", "scope": "global"}}]
    seen = messages(proxy, f"{provider}/claude-opus-5", False, system=system, extra_headers={"anthropic-beta": BETAS})
    flags = [each.json.get("anthropic_beta") or each.headers["anthropic-beta"].split(",") for each in cloud.requests]
    assert (seen.text, flags, proxy.record().adapted) == ("Hi", [BETAS.split(","), KEPT], ["betas"])
    assert cloud.requests[1].json["system"][0]["cache_control"] == {"type": "ephemeral"}


def test_a_model_that_cannot_stream_tools_is_asked_for_a_whole_answer(start, cloud):
    def call_the_tool(peer):
        name = cloud.requests[-1].json["toolConfig"]["tools"][0]["toolSpec"]["name"]
        content = [{"toolUse": {"toolUseId": "t", "name": name, "input": {"a": 1}}}]
        peer.send(*whole({"output": {"message": {"content": content}}, "stopReason": "tool_use"}))

    cloud.plays(whole({"message": "This model doesn't support tool use in streaming mode."}, 400), [call_the_tool])
    seen = chat(start(cloud.url), "aws/maker.model-v1", tools=TOOLS)
    assert (seen.message, seen.calls) == ("", [("look.up", {"a": 1})])
    assert [each.target.rpartition("/")[2] for each in cloud.requests] == ["converse-stream", "converse"]
    assert cloud.requests[1].headers["authorization"] == "Bearer api-key"
    check_converse(cloud.requests[1].target, cloud.requests[1].json)


def test_an_exception_before_any_output_is_tried_again(start, cloud):
    opening = eventstream.event("messageStart", role="assistant")
    text = eventstream.event("contentBlockDelta", contentBlockIndex=0, delta={"text": "Hi"})
    cloud.plays(
        stream(opening, eventstream.exception("serviceUnavailableException", "Busy")),
        stream(opening, text, eventstream.event("messageStop", stopReason="end_turn")),
    )
    proxy = start(cloud.url)
    assert chat(proxy, "aws/maker.model-v1").text == "Hi"
    assert [attempt.code for attempt in proxy.record().attempts] == ["OVERLOADED", None]


def test_a_tool_loop_at_a_strict_vertex(start):
    with StrictVendor("gemini", "vertex") as vertex:
        vertex.answers(Answer(Call("look.up", {})), Answer("Done"))
        proxy, model = start(vertex.url), "google/gemini-3-flash-preview"
        turn = chat(proxy, model, False, tools=TOOLS).final.choices[0].message
        result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "1"}
        history = [{"role": "user", "content": "Hello"}, turn.to_dict(), result]
        assert (chat(proxy, model, tools=TOOLS, messages=history).text, vertex.refused) == ("Done", [])
        assert vertex.requests[0].target.startswith("/v1/projects/p/locations/global/publishers/google/models/gemini-3")


def test_bedrock_counts_claudes_tokens_and_a_role_that_may_not_gets_an_estimate(start, cloud):
    def count():
        body = {"model": "aws/us.anthropic.claude-haiku-4-5", "messages": [{"role": "user", "content": "Hi"}]}
        response = proxy.request("POST", "/v1/messages/count_tokens", body)
        return response.getheader("X-Rawproxy-Estimated"), json.loads(response.read())["input_tokens"]

    cloud.plays(
        whole({"message": "User is not authorized to perform: bedrock:CountTokens"}, 403), whole({"inputTokens": 77})
    )
    proxy = start(cloud.url)
    assert count()[0] == "true"
    assert count() == (None, 77)
    sent = cloud.requests[-1]
    assert sent.target == "/model/anthropic.claude-haiku-4-5/count-tokens"
    assert sent.json == {"input": {"converse": {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}}}
