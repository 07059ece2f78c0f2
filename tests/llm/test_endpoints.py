"""Parsing a call, choosing its dialect, and what is and is not touched on the way to a vendor of its own."""

import copy
import gc
import json
import random

import pytest

from rawproxy.llm.endpoints.answers import usage_of
from rawproxy.llm.endpoints.table import ENDPOINTS
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.events import Usage
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.profile import Profile
from tests.llm.drive import CHAT, HELLO, MESSAGES, MINIMAL, RESPONSES, UNIFIED, call_to, outbound, sent
from tests.llm.full_requests import FULL, OWN
from tests.llm.mutate import mutated


@pytest.mark.parametrize("path", ENDPOINTS)
@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"model": NaN}', b"\xff", b'{"a":' + b"[" * 100_000])
def test_a_body_that_is_no_json_object(path, body):
    with pytest.raises(Refused, match=r"JSON object|nested too deep"):
        ENDPOINTS[path].parse(body, {})


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (CHAT, {"model": None}, "model"),
        (CHAT, {"model": "a\r\nb"}, "model"),
        (CHAT, {"model": "\ud83d"}, "model"),
        (CHAT, {"model": "x" * 300}, "model"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "secret"}, "messages"),
        (CHAT, {"stream_options": 1}, "stream_options"),
        (CHAT, {"messages": [*HELLO, {"role": "secret", "content": ""}]}, "messages[1].role"),
        (CHAT, {"messages": [{"role": "user", "text": "secret"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "tool", "tool_call_id": 7, "content": "secret"}]}, "messages[0].tool_call_id"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CHAT, {"temperature": "secret"}, "temperature"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (UNIFIED, {"n": 2}, "n"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        (MESSAGES, {"thinking": {"type": "enabled"}}, "thinking.budget_tokens"),
        (RESPONSES, {"input": None}, "input"),
        (RESPONSES, {"input": 5}, "input"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "a", "call_id": 7}]}, "input[0].call_id"),
    ],
)
def test_a_malformed_request_is_refused_by_field_and_not_quoted(path, fields, field):
    with pytest.raises(Refused) as refusal:
        sent(path, fields, "gemini")
    failure = refusal.value.failure
    assert (failure.code, failure.field) == (Code.BAD_REQUEST, field)
    assert field in failure.message and "secret" not in failure.message


@pytest.mark.parametrize("path", MINIMAL)
def test_any_damage_to_a_request_is_refused_or_carried(path):
    rng, outcomes = random.Random(path), set()
    # The mark makes the own dialect look for state of ours.
    whole = FULL.get(path, FULL[CHAT]) | {"user": "rawproxy_", "thinking": {"type": "enabled", "budget_tokens": 2000}}
    for _ in range(400):
        fields = mutated(copy.deepcopy(whole), rng)
        for dialect in DIALECTS:
            try:
                sent(path, fields, dialect, "deepseek", drop=["web_search"], body={"text": {"a": 1}})
                outcomes.add("carried")
            except Refused as refusal:
                assert refusal.failure.field
                outcomes.add("refused")
    assert outcomes == {"carried", "refused"}


@pytest.mark.parametrize("path", OWN)
def test_the_same_dialect_changes_only_the_model(path):
    fields = FULL[path] | {"stream": False, "unheard_of": {"big": 10**30, "half": "\ud83d"}}
    out = outbound(call_to(path, fields), OWN[path], "theirs")
    assert json.loads(out.body) == fields | {"model": "theirs"}
    assert (out.same_dialect, out.decoder) == (True, None)


def test_usage_is_asked_for_beside_the_clients_own_options():
    assert sent(CHAT, {"stream_options": {"a": 1}}, "openai")["stream_options"] == {"a": 1, "include_usage": True}
    assert sent(UNIFIED, {"stream": False, "top_k": 3}, "openai").items() >= {"stream": True, "top_k": 3}.items()


def test_a_providers_body_sets_removes_and_merges():
    patch = {"top_k": 20, "user": None, "thinking": {"type": "disabled"}, "options": {"num_ctx": 9}}
    fields = {"user": "u", "thinking": {"type": "enabled", "budget_tokens": 1}, "max_tokens": 5}
    body = sent(CHAT, fields, "openai", body=patch)
    assert (body["top_k"], body["thinking"], "user" in body) == (20, {"type": "disabled"}, False)
    assert sent(CHAT, fields, "ollama", body=patch)["options"] == {"num_predict": 5, "num_ctx": 9}


def test_the_clients_dialect_is_preferred_and_then_the_first_that_can_carry_it():
    profiles = dict.fromkeys(["responses", "gemini", "anthropic"], Profile(ErrorTable()))
    sound = {
        "messages": [
            {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}}]}
        ]
    }
    for path, fields, dialect in (MESSAGES, {}, "anthropic"), (CHAT, {}, "responses"), (CHAT, sound, "gemini"):
        assert call_to(path, fields).prepare(profiles, "m", frozenset(), False).dialect == dialect


def test_dropping_the_only_tool_drops_the_choice_of_it():
    fields = {"tools": [{"type": "web_search_preview"}], "tool_choice": "auto"}
    for dialect in "responses", "openai":
        assert not sent(RESPONSES, fields, dialect, drop=["web_search"]).keys() & fields.keys()
    own = {"tools": [{"type": "function", "name": "web_search"}]}
    assert sent(RESPONSES, own, "responses", drop=["web_search"])["tools"] == own["tools"]


@pytest.mark.parametrize(
    ("path", "fields", "pinned"),
    [
        (RESPONSES, {"previous_response_id": "resp_1", "input": None}, True),
        (RESPONSES, {"conversation": {"id": "c"}}, True),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, True),
        (RESPONSES, {"previous_response_id": None, "input": 'What is an "item_reference"?'}, False),
        (MESSAGES, {"container": "c"}, True),
        (CHAT, {}, False),
    ],
)
def test_a_request_that_names_stored_state_is_pinned(path, fields, pinned):
    assert call_to(path, fields).pinned is pinned


@pytest.mark.parametrize("path", MINIMAL)
def test_an_encoder_keeps_nothing_of_the_prompt(path):
    call = call_to(path, FULL.get(path, FULL[CHAT]))
    reached = [call.encoder("request", 1), outbound(call, "gemini").decoder]
    for each in reached:
        reached += [inner for inner in gc.get_referents(each) if not isinstance(inner, type)]
    assert call not in reached
    assert "Where?" not in repr(reached) and "Raw" not in repr(reached)


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 8, "total_tokens": 8}, Usage(8, 0)),
        ({"input_tokens": 5, "cache_read_input_tokens": 90, "output_tokens": 2}, Usage(95, 2, 90)),
        (
            {"input_tokens": 95, "input_tokens_details": {"cached_tokens": 90}, "output_tokens": 2, "total_tokens": 97},
            Usage(95, 2, 90),
        ),
        ({"total_tokens": 4}, Usage(4, 0)),
        ({"prompt_tokens": -1, "completion_tokens": "2"}, Usage(0, 0)),
        (None, None),
    ],
)
def test_the_usage_of_a_whole_answer(usage, expected):
    assert usage_of({"usage": usage}) == expected
