"""Gemini's endpoint, as Google's SDK and plainer clients see it."""

import json
import re

import pytest
from google.genai import types

from rawproxy.llm.events import CodeRun, Delta, Logprobs
from rawproxy.llm.formats.common.encode import Asked
from rawproxy.llm.formats.gemini.encode import GeminiEncoder
from rawproxy.llm.formats.gemini.relay import GeminiRelay
from rawproxy.llm.request import Expected
from tests.gateway.dialects.clients import gemini
from tests.support.vendor import DONE, Gate, error, finish, frame, hang_up, role, sse, stream, text, whole

HELLO = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}
# How Gemini CLI's SDK reads a stream. Whatever this leaves over is an error there.
JAVASCRIPT_EVENT = re.compile(r"\s*data: (.*)(?:\n\n|\r\r|\r\n\r\n)")


def post(proxy, model, method="streamGenerateContent?alt=sse", **fields):
    return proxy.request("POST", f"/v1beta/models/{model}:{method}", HELLO | fields)


def chunks_of(response):
    body, chunks = response.read().decode(), []
    if response.headers["Content-Type"] == "application/json":
        assert body.startswith("[")
        return json.loads(body)
    while event := JAVASCRIPT_EVENT.match(body):
        chunks.append(json.loads(event[1]))
        body = body[event.end() :]
    return [*chunks, json.loads(body)] if body.strip() else chunks


def parts_of(chunks):
    return [part for chunk in chunks for each in chunk.get("candidates", ()) for part in each["content"]["parts"]]


def text_of(chunks):
    return "".join(part.get("text", "") for part in parts_of(chunks))


def googles(words, count, **more):
    """A frame as Google writes it: with the counts so far, and CRLF."""
    usage = {"promptTokenCount": 7, "candidatesTokenCount": count, "totalTokenCount": 7 + count}
    candidate = {"content": {"parts": [{"text": words}], "role": "model"}, "index": 0, **more}
    document = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "g", "responseId": "r"}
    return b"data: %b\r\n\r\n" % json.dumps(document).encode()


SCRIPTS = {
    "openai": ([role(), text("Hel"), text("lo")], [finish(), DONE]),
    "gemini": ([googles("Hel", 1), googles("lo", 2)], [googles("", 2, finishReason="STOP")]),
}
METHODS = ["streamGenerateContent?alt=sse", "streamGenerateContent"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dialect", SCRIPTS)
def test_heartbeats_are_nothing_to_a_reader(vendor, proxy, dialect, method):
    gate, (words, ending) = Gate(), SCRIPTS[dialect]
    vendor.plays(stream(gate, *words, *ending))
    connection = proxy.send("POST", f"/v1beta/models/agent-{dialect}:{method}", HELLO)
    gate.reached.wait()
    proxy.skip(6)
    response = connection.getresponse()
    proxy.skip(6)
    gate.set()
    chunks = chunks_of(response)
    assert (text_of(chunks), chunks[-1]["candidates"][0]["finishReason"]) == ("Hello", "STOP")


def test_googles_sdk_reads_past_heartbeats(vendor, proxy):
    vendor.plays(
        stream(lambda peer: proxy.skip(6), text("Hel"), lambda peer: proxy.skip(6), text("lo"), finish(), DONE)
    )
    assert gemini(proxy, "agent-openai").text == "Hello"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dialect", SCRIPTS)
def test_a_cut_stream_ends_in_googles_error(vendor, proxy, dialect, method):
    vendor.plays(stream(*SCRIPTS[dialect][0], hang_up))
    *chunks, last = chunks_of(post(proxy, dialect, method))
    assert text_of(chunks) == "Hello"
    assert (last["error"]["code"], last["error"]["gateway_code"]) == (502, "TRUNCATED")


def test_a_rate_limit_says_how_long_where_googles_clients_look(vendor, proxy):
    vendor.plays(error(429, headers={"Retry-After": "40"}))
    response = post(proxy, "openai")
    refusal = json.load(response)["error"]
    assert (response.status, refusal["code"], refusal["status"]) == (429, 429, "RESOURCE_EXHAUSTED")
    assert {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "40s"} in refusal["details"]


@pytest.mark.parametrize("asked", [True, False])
def test_thoughts_come_only_if_asked_for(vendor, proxy, asked):
    vendor.plays(stream(frame({"reasoning_content": "Hm"}), text("Hi"), finish(), DONE))
    config = {"thinkingConfig": {"includeThoughts": asked}}
    answer = json.load(post(proxy, "openai", "generateContent", generationConfig=config))
    assert parts_of([answer]) == [{"text": "Hm", "thought": True}] * asked + [{"text": "Hi"}]


def test_a_gemini_targets_answer_passes_unchanged(vendor, proxy):
    image = {"candidates": [{"content": {"parts": [{"inlineData": {"mimeType": "image/png", "data": "AA=="}}]}}]}
    grounded = json.loads(googles("Oslo", 1, groundingMetadata={"webSearchQueries": ["q"]})[6:])
    odd_end = {"candidates": [{"content": {"parts": []}, "finishReason": "MALFORMED_FUNCTION_CALL"}], "new": 1}
    vendor.plays(stream(*map(sse, (image, grounded, odd_end))), whole(grounded))
    assert chunks_of(post(proxy, "gemini")) == [image, grounded, odd_end]
    assert json.load(post(proxy, "gemini", "generateContent")) == grounded
    assert [request.json for request in vendor.requests] == [HELLO, HELLO]


def test_a_blocked_prompt_passes_as_google_says_it(vendor, proxy):
    blocked = {"promptFeedback": {"blockReason": "SAFETY"}}
    vendor.plays(stream(sse(blocked)))
    assert chunks_of(post(proxy, "gemini")) == [blocked]


@pytest.mark.parametrize("method", METHODS)
def test_googles_frames_take_the_fast_path_and_are_still_counted(vendor, proxy, method, monkeypatch):
    decoded, decode = [], GeminiRelay.decode
    monkeypatch.setattr(GeminiRelay, "decode", lambda self, frame: decoded.append(frame) or decode(self, frame))
    words, before = [f"{count}字 " for count in range(1, 200)], len(proxy.records)
    vendor.plays(stream(*map(googles, words, range(1, 200)), googles("", 200, finishReason="STOP")))
    assert text_of(chunks_of(post(proxy, "gemini", method))) == "".join(words)
    record = proxy.record(before + 1)
    assert (record.events_in, record.input_tokens, record.output_tokens) == (200, 7, 200)
    assert len(decoded) < 20


@pytest.mark.parametrize("dialect", SCRIPTS)
def test_a_request_too_large_to_write_on_the_loop_is_answered_alike(vendor, proxy, dialect):
    vendor.plays(stream(*SCRIPTS[dialect][0], *SCRIPTS[dialect][1]))
    contents = [{"role": "user", "parts": [{"text": "word " * 1_000_000}]}]
    assert text_of(chunks_of(post(proxy, dialect, "streamGenerateContent", contents=contents))) == "Hello"


def test_code_that_a_vendor_ran_and_its_logprobs_come_in_googles_form():
    encoder = GeminiEncoder(Asked("m", False, Expected(), False, False), "id", 0)
    encoder.event(CodeRun("print(2)", "2"))
    encoder.delta(Delta("Two"))
    encoder.event(Logprobs([{"token": "Two", "logprob": -0.5, "top_logprobs": [{"token": "2", "logprob": -1}]}]))
    answer = types.GenerateContentResponse.model_validate_json(encoder.end())
    assert (answer.executable_code, answer.code_execution_result, answer.parts[-1].text) == ("print(2)", "2", "Two")
    logprobs = answer.candidates[0].logprobs_result
    assert (logprobs.chosen_candidates[0].log_probability, logprobs.top_candidates[0].candidates[0].token) == (
        -0.5,
        "2",
    )
