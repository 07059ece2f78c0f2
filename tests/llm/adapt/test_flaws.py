"""The plain form corrects the small flaws that would otherwise have every turn of a conversation refused."""

import json

import pytest

from rawproxy.llm.adapt.rules import read_refusal
from tests.llm.adapt.last_resort import plainest
from tests.llm.adapt.worn import profile_of

RULES = profile_of("openai", "").errors.rules
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
JPEG = "/9j/4AAQ"
SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def said(*blocks):
    return {"max_tokens": 9, "messages": [{"role": "user", "content": list(blocks)}]}


def with_image(api, label):
    url = f"data:{label};base64,{JPEG}"
    return {
        "anthropic": said({"type": "image", "source": {"type": "base64", "media_type": label, "data": JPEG}}),
        "openai": said({"type": "image_url", "image_url": {"url": url}}),
        "responses": {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]},
        "gemini": {"contents": [{"role": "user", "parts": [{"inlineData": {"mimeType": label, "data": JPEG}}]}]},
    }[api]


@pytest.mark.parametrize("api", ["anthropic", "openai", "responses", "gemini"])
def test_an_image_is_labelled_as_what_it_is(api):
    wrong, right = (plainest(api, with_image(api, label)) for label in ("image/png", "image/jpeg"))
    assert json.loads(wrong.body) == json.loads(right.body)
    assert (wrong.adapted, right.adapted) == (["plain_form"], [])


@pytest.mark.parametrize(
    ("marks", "sent"),
    [([SHORT] * 5, [None, *[SHORT] * 4]), ([LONG, SHORT, LONG], [LONG, SHORT, SHORT]), ([LONG, SHORT], [LONG, SHORT])],
)
def test_cache_marks_keep_to_their_number_and_order(marks, sent):
    outbound = plainest("anthropic", said(*({"type": "text", "text": "a", "cache_control": each} for each in marks)))
    assert [block.get("cache_control") for block in json.loads(outbound.body)["messages"][0]["content"]] == sent
    assert bool(outbound.adapted) == (marks != sent)


def test_half_an_emoji_is_replaced_and_a_whole_one_is_not():
    outbound = plainest("anthropic", said({"type": "text", "text": "😀 \ud83d"}))
    assert json.loads(outbound.body)["messages"][0]["content"][0]["text"] == "😀 \ufffd"
    assert outbound.adapted == ["plain_form"]


@pytest.mark.parametrize(
    ("content", "sent"),
    [([{"type": "text", "text": "a"}] * 2, "a\n\na"), ([{"id": 1}], '[{"id":1}]'), ({"a": 1}, '{"a":1}')],
)
def test_a_result_in_chat_becomes_a_string(content, sent):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": content}]
    assert json.loads(plainest("openai", {"messages": turns}).body)["messages"][-1]["content"] == sent


def test_stored_items_get_back_what_they_lost():
    items = [
        {"type": "reasoning", "encrypted_content": "x"},
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": '{"a":1}'},
        {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": []},
    ]
    body = {"input": [{"role": "user", "content": "Hi"}, *items]}
    sent = json.loads(plainest("responses", body, target=("responses", "openai", "gpt-5.5")).body)["input"]
    assert (sent[1]["summary"], sent[2]["arguments"]) == ([], {"a": 1})


@pytest.mark.parametrize(
    ("message", "asked", "sent"),
    [
        ("Temperature should be in [0.0, 2.0)", {"temperature": 2}, {"temperature": 1.99}),
        ('only `"auto"` is supported for `tool_choice`.', {"tool_choice": "none", "tools": [TOOL]}, {}),
        ("tool_choice is not supported", {"tool_choice": "auto", "tools": [TOOL]}, {"tools": [TOOL]}),
    ],
)
def test_a_setting_that_is_refused_becomes_one_that_means_the_same(message, asked, sent):
    repair, _ = read_refusal(RULES, message)
    turns = {"messages": [{"role": "user", "content": "Hi"}]}
    assert json.loads(plainest("openai", turns | asked, repair).body) == {"model": "m"} | turns | sent
