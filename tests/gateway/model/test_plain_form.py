"""The last-resort repair, through the proxy, against a vendor that refuses in words which no rule knows."""

import contextlib
import json

import pytest

from rawproxy.gateway.work import MAX_INLINE_BYTES
from rawproxy.llm.call import Call
from tests.llm.adapt.worn import PATH, from_letters, request_in
from tests.support.strict import Answer, StrictVendor, Thought
from tests.support.vendor import error

BOUNDED = {"type": "object", "properties": {"limit": {"type": "integer", "maximum": 50}}}


@pytest.fixture
def terse():
    with StrictVendor("openai", "terse") as vendor:
        yield vendor


@pytest.fixture
def start(start_proxy):
    def start(vendor, provider="", route=""):
        providers = f"providers: {{p: {{base_url: '{vendor.url}/v1', keys: k, {provider}}}}}"
        return start_proxy(f"{providers}\nroutes: [{{model: '*', to: p, {route}}}]")

    return start


def ask(proxy, letters, schema=PATH, opening="One", model="m", **fields):
    """Returns the status, the adaptations and the body."""
    pieces = from_letters(letters)
    pieces[0].text = opening
    response = proxy.request(
        "POST", "/v1/chat/completions", request_in("openai", pieces, schema) | {"model": model} | fields
    )
    return response.status, response.getheader("X-Rawproxy-Adapted"), response.read()


@pytest.mark.parametrize("stream", [False, True])
def test_it_is_remembered_for_that_conversation_alone(start, terse, stream):
    proxy = start(terse)
    assert ask(proxy, "U C U", stream=stream)[:2] == (200, "plain_form")
    assert len(terse.refused) == 1
    assert ask(proxy, "U C U A U", stream=stream)[:2] == (200, "plain_form")
    assert len(terse.refused) == 1
    assert ask(proxy, "U C U", opening="Another", stream=stream)[:2] == (200, "plain_form")
    assert len(terse.refused) == 2


@pytest.mark.parametrize(
    ("dialect", "path", "model"),
    [
        ("anthropic", "/v1/messages", "claude-opus-5"),
        ("responses", "/v1/responses", "gpt-5.6-sol"),
        ("gemini", "/v1beta/models/gemini-3.5-flash:generateContent", "gemini-3.5-flash"),
    ],
)
def test_each_api_gets_it_in_its_own_dialect(start_proxy, dialect, path, model):
    with StrictVendor(dialect) as vendor:
        proxy = start_proxy(
            f"providers: {{p: {{dialect: {dialect}, base_url: '{vendor.url}'}}}}\nroutes: {{model: '*', to: p}}"
        )
        response = proxy.request(
            "POST", path, request_in(dialect, from_letters("U C1 C2 R1 U A R3")) | {"model": model}
        )
        assert (response.status, response.getheader("X-Rawproxy-Adapted")) == (200, "plain_form")
        assert all(text in vendor.conversations[-1].text for text in ("<R1 3>", "<U 4>", "<R3 6>"))


def test_it_is_remembered_for_those_tools_alone(start, terse):
    proxy = start(terse)
    assert [ask(proxy, "U", BOUNDED, opening)[:2] for opening in "ab"] == [(200, "plain_form")] * 2
    assert len(terse.refused) == 1
    assert ask(proxy, "U", BOUNDED | {"title": "Other"})[0] == 200
    assert len(terse.refused) == 2


def test_a_request_that_is_written_in_the_child_process_gets_it_too(start, terse):
    assert ask(start(terse), "U C U", opening="a" * MAX_INLINE_BYTES)[:2] == (200, "plain_form")


def test_a_repair_writes_the_request_once(start, terse, monkeypatch):
    writes = []
    prepare = Call.prepare
    monkeypatch.setattr(Call, "prepare", lambda *args, **named: writes.append(1) or prepare(*args, **named))
    assert ask(start(terse), "U C U")[0] == 200
    assert len(writes) == len(terse.requests) == 2


def test_if_it_fails_the_client_gets_the_first_refusal_and_nothing_is_remembered(start, vendor):
    vendor.plays(error(400, "The first."), error(400, "The second."))
    proxy = start(vendor)
    status, _, body = ask(proxy, "U C U")
    assert (status, len(vendor.requests)) == (400, 2) and b"The first." in body
    ask(proxy, "U C U")
    assert vendor.requests[2].body == vendor.requests[0].body


@pytest.mark.parametrize(
    ("letters", "refusal", "route"),
    [
        ("U C R", error(400, "No."), ""),
        ("U C U", error(400, "No."), "adapt: off"),
        ("U C U", error(400, "No.", "content_filter"), ""),
        ("U C U", error(400, "No.", "context_length_exceeded"), ""),
        ("U C U", error(400, "This model does not support image input."), ""),
    ],
)
def test_what_rules_it_out(start, vendor, letters, refusal, route):
    vendor.plays(refusal)
    assert (ask(start(vendor, route=route), letters)[0], len(vendor.requests)) == (400, 1)


def test_a_model_that_thinks_only_in_a_stream_answers_an_unstreamed_request(start):
    with contextlib.closing(StrictVendor("openai", "dashscope")) as vendor:
        vendor.answers(Answer(Thought("Hm."), "Hello"))
        status, adapted, body = ask(start(vendor, "vendor: dashscope"), "U", model="qwen3-32b")
    message = json.loads(body)["choices"][0]["message"]
    assert (status, adapted, message["content"], message["reasoning_content"]) == (200, "streamed", "Hello", "Hm.")


def test_chat_goes_to_ollamas_own_api_which_refuses_a_prompt_that_it_would_cut(start, vendor):
    vendor.plays(error(400, "the prompt is longer than the context length"))
    proxy = start(vendor, "vendor: ollama")
    status, _, body = ask(proxy, "U", max_completion_tokens=9)
    sent = vendor.requests[0]
    assert (sent.target, sent.json["truncate"], sent.json["options"]) == ("/api/chat", False, {"num_predict": 9})
    assert (status, json.loads(body)["error"]["gateway_code"]) == (400, "CONTEXT_TOO_LONG")

    ask(proxy, "U", max_completion_tokens=9, tool_choice="required")
    sent = vendor.requests[1]
    assert (sent.target, sent.json["truncate"], "tool_choice" in sent.json) == ("/api/chat", False, False)
    assert "You must answer by calling" in sent.json["messages"][0]["content"]
    assert "tool_choice_by_instruction" in proxy.record(2).adapted

    ask(proxy, "U", max_completion_tokens=9, n=2)  # Its own API cannot carry this.
    sent = vendor.requests[2]
    assert (sent.target, sent.json["max_tokens"]) == ("/v1/chat/completions", 9)
