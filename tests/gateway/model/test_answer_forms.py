"""Answers that come in another form than the client asked for, through a running gateway."""

import json

import pytest

from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, Gate, error, finish, stream, text, whole

MARKUP = '<tool_call>{"name": "read", "arguments": {"path": "a.txt"}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "read"}}]


def completion(content):
    return whole({"choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": "stop"}]})


@pytest.mark.parametrize("adapt", ["on", "off"])
def test_relayed_chat_gets_calls_for_markup_unless_adapt_is_off(start, vendor, adapt):
    proxy = start(f"{{adapt: {adapt}}}")
    vendor.plays(completion(MARKUP), stream(*map(text, MARKUP), finish(), DONE))
    fields = {"model": "any-qwen3", "messages": HELLO, "tools": TOOLS}
    completions = proxy.openai().chat.completions
    first = completions.create(**fields)
    with completions.stream(**fields) as answer:
        second = answer.until_done().current_completion_snapshot
    for number, (choice,) in enumerate([first.choices, second.choices], 1):
        calls = [json.loads(call.function.arguments) for call in choice.message.tool_calls or ()]
        seen = choice.message.content or "", calls, choice.finish_reason, list(proxy.record(number).adapted)
        called = "", [{"path": "a.txt"}], "tool_calls", ["text_tool_calls"]
        assert seen == (called if adapt == "on" else (MARKUP, [], "stop", []))
    assert vendor.requests[0].json == fields


def test_a_model_that_will_not_stream_is_asked_for_a_whole_answer(proxy, vendor):
    vendor.plays(error(400, "Your organization must be verified to stream this model."), completion("Hi"))
    assert text_of(events(proxy.stream())) == "Hi"
    chunks = proxy.openai().chat.completions.create(model="chat", messages=HELLO, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hi"
    assert proxy.anthropic().messages.create(model="chat", max_tokens=9, messages=HELLO).content[0].text == "Hi"
    sent = [(request.json["stream"], "stream_options" in request.json) for request in vendor.requests]
    assert sent == [(True, True), *[(False, False)] * 3]
    assert list(proxy.record(3).adapted) == ["whole_answer"]


def test_markup_that_is_held_counts_as_progress(start, vendor):
    proxy = start("{timeouts: {first_token: 30s, idle: 10m}}")
    first, second = Gate(), Gate()
    vendor.plays(stream(first, text(MARKUP[:30]), second, text(MARKUP[30:]), finish(), DONE))
    client = proxy.send("POST", "/v1/stream", {"model": "any-qwen3", "messages": HELLO, "tools": TOOLS})
    assert first.reached.wait(30)
    proxy.skip(9)
    first.set()
    assert second.reached.wait(30)
    proxy.skip(0)
    proxy.skip(25)
    second.set()
    assert list(events(client.getresponse()))[-1]["finish"] == "tool_calls"
