"""`smooth` through the real gateway, read by the official SDKs. These look at pieces and their order, not at time."""

import json

import anthropic
import openai
import pytest

from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, Gate, finish, frame, role, sse, stream, text, usage

LUMP = "Lumps, 一大段文字, น้ำใจ and 👨‍👩‍👧‍👦🇹🇭 all at once. " * 8
ARGUMENTS = '{"city": "Oslo"}'
COUNTS = {"input_tokens": 3, "output_tokens": 7}


def named(kind, **fields):
    return b"event: %b\n%b" % (kind.encode(), sse({"type": kind, **fields}))


# Each vendor's frames: up to the end of the text, a tool call, the ending, and an error.


def chat_vendor():
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    failure = sse({"error": {"message": "it broke", "code": "server_is_overloaded"}})
    return role() + text(LUMP), frame({"tool_calls": [call]}), finish("tool_calls") + usage(3, 7) + DONE, failure


def anthropic_vendor():
    message = {"id": "m1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": COUNTS}
    call = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {}}
    return (
        named("message_start", message=message)
        + named("content_block_start", index=0, content_block={"type": "text", "text": ""})
        + named("content_block_delta", index=0, delta={"type": "text_delta", "text": LUMP}),
        named("content_block_stop", index=0)
        + named("content_block_start", index=1, content_block=call)
        + named("content_block_delta", index=1, delta={"type": "input_json_delta", "partial_json": ARGUMENTS})
        + named("content_block_stop", index=1),
        named("message_delta", delta={"stop_reason": "tool_use"}, usage=COUNTS) + named("message_stop"),
        named("error", error={"type": "overloaded_error", "message": "it broke"}),
    )


def responses_vendor():
    response = {"id": "r1", "object": "response", "created_at": 1, "model": "m", "status": "in_progress", "output": []}
    part = {"type": "output_text", "text": "", "annotations": []}
    message = {"type": "message", "id": "m1", "role": "assistant", "status": "in_progress", "content": []}
    said = message | {"status": "completed", "content": [part | {"text": LUMP}]}
    call = {"type": "function_call", "id": "f1", "call_id": "call_1", "name": "weather", "arguments": ""}
    called = call | {"arguments": ARGUMENTS}
    where = {"item_id": "m1", "output_index": 0, "content_index": 0}
    whole = response | {"status": "completed", "output": [said, called], "usage": COUNTS | {"total_tokens": 10}}
    return (
        named("response.created", response=response)
        + named("response.output_item.added", output_index=0, item=message)
        + named("response.content_part.added", part=part, **where)
        + named("response.output_text.delta", delta=LUMP, logprobs=[], **where),
        named("response.output_item.done", output_index=0, item=said)
        + named("response.output_item.added", output_index=1, item=call)
        + named("response.function_call_arguments.delta", item_id="f1", output_index=1, delta=ARGUMENTS)
        + named("response.output_item.done", output_index=1, item=called),
        named("response.completed", response=whole),
        named("error", code="server_is_overloaded", message="it broke"),
    )


VENDORS = {"openai": chat_vendor, "anthropic": anthropic_vendor, "responses": responses_vendor}


# Each client yields what it sees, in order: ("text", piece), ("call", name), and ("end", output tokens) or ("error",).


def unified_client(proxy):
    for event in events(proxy.stream()):
        if event["type"] == "delta":
            yield ("call", event["tool_call"]["name"]) if "tool_call" in event else ("text", event["content"])
        else:
            yield ("end", event["usage"]["output"]) if event["type"] == "done" else ("error",)


def chat_client(proxy):
    options = {"model": "chat", "messages": HELLO, "stream_options": {"include_usage": True}}
    with proxy.openai() as client, client.chat.completions.stream(**options) as answer:
        for event in answer:
            if event.type == "content.delta" and event.delta:
                yield "text", event.delta
            elif event.type == "chunk" and event.chunk.choices:
                calls = event.chunk.choices[0].delta.tool_calls or []
                yield from (("call", call.function.name) for call in calls if call.function.name)
        final = answer.get_final_completion()
    message = final.choices[0].message
    assert (message.role, message.content, message.tool_calls[0].function.arguments) == ("assistant", LUMP, ARGUMENTS)
    yield "end", final.usage.completion_tokens


def messages_client(proxy):
    with proxy.anthropic() as client, client.messages.stream(model="chat", max_tokens=99, messages=HELLO) as answer:
        for event in answer:
            if event.type == "text":
                yield "text", event.text
            elif event.type == "content_block_start" and event.content_block.type == "tool_use":
                yield "call", event.content_block.name
        final = answer.get_final_message()
    assert (final.content[0].text, final.content[1].input) == (LUMP, json.loads(ARGUMENTS))
    yield "end", final.usage.output_tokens


def responses_client(proxy):
    with proxy.openai() as client, client.responses.stream(model="chat", input="Hello") as answer:
        for event in answer:
            if event.type == "response.output_text.delta":
                yield "text", event.delta
            elif event.type == "response.output_item.added" and event.item.type == "function_call":
                yield "call", event.item.name
        final = answer.get_final_response()
    assert (final.output_text, final.output[1].arguments) == (LUMP, ARGUMENTS)
    yield "end", final.usage.output_tokens


CLIENTS = [unified_client, chat_client, messages_client, responses_client]


def seen_by(client, proxy):
    seen = []
    try:
        for item in client(proxy):
            seen.append(item)
    except (openai.APIError, anthropic.APIError):
        seen.append(("error",))
    pieces = [item[1] for item in seen if item[0] == "text"]
    return pieces, seen[len(pieces) :]


@pytest.fixture
def smoothing(start_proxy, vendor):
    """The gateway's clock never jumps, so a busy machine cannot make a piece bigger."""

    def start(dialect="openai", tick="never"):
        proxy = start_proxy(f"""
            providers:
              v: {{dialect: {dialect}, base_url: "{vendor.url}/v1"}}
            routes:
              - {{model: chat, to: v/m, flush: {{mode: smooth, max_wait: 10ms, max_lag: 200ms, tick: {tick}}}}}
        """)
        timers = proxy.timers
        real, last, shown = timers.now, *[timers.now()] * 2

        def unhurried():
            nonlocal last, shown
            now = real()
            shown, last = shown + min(now - last, 0.012), now
            return shown

        proxy.call(lambda: setattr(timers, "now", unhurried))
        return proxy

    return start


def assert_paid_out(pieces):
    assert "".join(pieces) == LUMP
    assert max(map(len, pieces)) <= len(LUMP) // 3
    assert sum(piece.count("👨‍👩‍👧‍👦") + piece.count("🇹🇭") + piece.count("น้ำ") for piece in pieces) == 3 * 8


@pytest.mark.parametrize("tick", ["never", "always"])
@pytest.mark.parametrize("dialect", VENDORS)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_lump_is_paid_out_before_the_tool_call_and_the_end(smoothing, vendor, client, dialect, tick):
    vendor.plays(stream(*VENDORS[dialect]()[:3]))
    pieces, after = seen_by(client, smoothing(dialect, tick))
    assert_paid_out(pieces)
    assert after == [("call", "weather"), ("end", 7)]


@pytest.mark.parametrize("how", ["error", "cut"])
@pytest.mark.parametrize("dialect", VENDORS)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_failure_comes_after_all_the_text(smoothing, vendor, client, dialect, how):
    opening, *_, failure = VENDORS[dialect]()
    vendor.plays(stream(opening + (failure if how == "error" else b"")))
    pieces, after = seen_by(client, smoothing(dialect))
    assert_paid_out(pieces)
    assert after == [("error",)] and len(vendor.requests) == 1


def test_a_split_frames_metadata_is_sent_once(smoothing, vendor):
    counts = {"prompt_tokens": 3, "completion_tokens": 7, "total_tokens": 10}
    logprobs = {"content": [{"token": "Lumps", "logprob": -0.5, "bytes": None, "top_logprobs": []}]}
    choice = {
        "index": 0,
        "delta": {"role": "assistant", "content": LUMP},
        "finish_reason": "stop",
        "logprobs": logprobs,
    }
    vendor.plays(stream(frame(None, choices=[choice], usage=counts), DONE))
    with smoothing().openai() as client:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = list(client.chat.completions.create(model="chat", messages=HELLO, **options))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert_paid_out([choice.delta.content or "" for choice in choices])
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert sum(choice.logprobs is not None for choice in choices) == 1
    assert sum(chunk.usage is not None for chunk in chunks) == 1


def test_a_lump_that_is_read_on_the_tick_is_paid_out_while_the_vendor_waits(smoothing, vendor):
    first, second = Gate(), Gate()
    vendor.plays(stream(role(), text("Hi"), first, text(LUMP), second, finish(), DONE))
    answer = events(smoothing(tick="always").stream())
    assert next(answer)["content"] == "Hi"
    first.set()
    pieces = []
    while "".join(pieces) != LUMP:
        pieces.append(next(answer)["content"])
    second.set()
    assert_paid_out(pieces)
    assert [event["type"] for event in answer] == ["done"]


def test_a_client_that_leaves_during_the_pay_out_ends_the_exchange(start_proxy, vendor):
    vendor.plays(stream(text(LUMP) + finish() + DONE))
    proxy = start_proxy(f"""
        providers: {{v: {{base_url: "{vendor.url}/v1"}}}}
        routes: [{{model: chat, to: v/m, flush: {{mode: smooth, max_wait: 1s, max_lag: 60s}}}}]
    """)
    connection = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO})
    with connection.getresponse() as response:
        assert LUMP.startswith(text_of([next(events(response))]))
    connection.close()
    assert proxy.record().code == "CANCELLED"
