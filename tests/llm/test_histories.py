"""Conversations that are awkward or huge: each comes out as its vendor needs, or is refused before it costs much."""

import json
import random

import pytest

from rawproxy.llm.endpoints.table import ENDPOINTS, MAX_PLAIN_VALUES, MAX_VALUES
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.jsonio import has_more_values
from tests.llm.drive import CHAT, HELLO, MESSAGES, RESPONSES, call_to, sent


def turn(*names, call_id="call_0", arguments="{}"):
    calls = [{"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}} for name in names]
    results = [{"role": "tool", "tool_call_id": call_id, "content": f"from {name}"} for name in names]
    return [{"role": "assistant", "tool_calls": calls}, *results]


def test_a_reused_call_id_still_pairs_each_result_with_its_call():
    fields = {"messages": HELLO + turn("a") + turn("b", "c")}
    parts = [part for content in sent(CHAT, fields, "gemini")["contents"] for part in content["parts"]]
    results = [part["functionResponse"] for part in parts if "functionResponse" in part]
    assert [(each["name"], each["response"]["output"]) for each in results] == [(n, f"from {n}") for n in "abc"]
    messages = sent(CHAT, fields, "ollama")["messages"]
    assert [message["tool_name"] for message in messages if message["role"] == "tool"] == list("abc")
    blocks = [block for message in sent(CHAT, fields, "anthropic")["messages"] for block in message["content"]]
    ids = [block["id"] for block in blocks if "id" in block]
    assert len(set(ids)) == 3
    assert [block["tool_use_id"] for block in blocks if "tool_use_id" in block] == ids


def test_a_notice_between_a_call_and_its_result_goes_after_the_result():
    items = [
        *HELLO,
        {"type": "function_call", "call_id": "a", "name": "shell", "arguments": "{}"},
        {"role": "developer", "content": "The command was approved."},
        {"type": "function_call_output", "call_id": "a", "output": "Done"},
        {"role": "assistant", "content": "It ran."},
    ]
    messages = sent(RESPONSES, {"input": items}, "openai")["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "system", "assistant"]


@pytest.mark.parametrize("arguments", ['{"a": "\\ud83d \\uD83D\\uDE00 \\\\ud"}', ' {"a": "\ud83d",\n"b": [1.50]}\n'])
def test_a_calls_arguments_arrive_as_they_were(arguments):
    messages = sent(CHAT, {"messages": turn("f", arguments=arguments)}, "anthropic")["messages"]
    assert messages[0]["content"][0]["input"] == json.loads(arguments)


@pytest.mark.parametrize("arguments", ["[]", "{", '{}, "model": "other"', '{"a": NaN}', '{"a":' + "[" * 100_000])
def test_arguments_that_are_no_object_are_wrapped_in_one(arguments):
    messages = sent(CHAT, {"messages": turn("f", arguments=arguments)}, "anthropic")["messages"]
    assert messages[0]["content"][0]["input"] == {"raw_arguments": arguments}


def test_a_null_beside_a_signature_of_ours_is_refused():
    content = [{"type": "redacted_thinking", "data": "rawproxy_google:a"}, None]
    fields = {"messages": [{"role": "assistant", "content": content}], "thinking": {"type": "enabled"}}
    with pytest.raises(Refused, match=r"messages\[0\].content\[1\]"):
        sent(MESSAGES, fields, "anthropic")


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_body_of_too_many_values_is_refused(path):
    most = MAX_VALUES if ENDPOINTS[path].has_history else MAX_PLAIN_VALUES
    with pytest.raises(Refused) as refusal:
        ENDPOINTS[path].parse(b'{"model":"m","messages":[%b0]}' % (b"0," * most), {})
    assert refusal.value.failure.code is Code.TOO_LARGE


def test_json_inside_a_prompt_is_one_value():
    assert call_to(CHAT, {"messages": [{"role": "user", "content": '{"a\\",' * MAX_VALUES}]}).model == "asked"


def test_values_are_counted_whatever_their_strings_hold():
    rng = random.Random(1)
    for count in range(1, 200):
        words = ["".join(rng.choices('\\",[{n', k=rng.randrange(6))) for _ in range(count)]
        for document in words, {f"{word}{at}": word for at, word in enumerate(words)}:
            data = json.dumps(document).encode()
            assert has_more_values(data, count - 1)
            assert not has_more_values(data, count + 1)


LONG = "a" * 1_000_000
LONG_USE = {"type": "tool_use", "id": "a", "name": LONG, "input": {}}
LONG_IMAGE = {"type": "image_url", "image_url": {"url": f"data:{LONG}"}}


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (CHAT, {"messages": turn(LONG)}, "messages[0].tool_calls[0].function.name"),
        (MESSAGES, {"messages": [{"role": "assistant", "content": [LONG_USE]}]}, "messages[0].content[0].name"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": LONG, "tools": []}]}, "tools[0].name"),
        (CHAT, {"messages": [{"role": "user", "content": [LONG_IMAGE]}]}, "messages[0].content[0].image_url.url"),
    ],
)
def test_text_that_would_be_copied_or_searched_many_times_is_refused(path, fields, field):
    with pytest.raises(Refused) as refusal:
        sent(path, fields, "gemini")
    assert refusal.value.failure.field == field
