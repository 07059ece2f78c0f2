"""An answer with no output gives way to the next target if `failover_on` says so, and otherwise passes."""

import contextlib
import json

import pytest

from tests.support.harness import HELLO, Proxy
from tests.support.vendor import DONE, Vendor, error, finish, role, sse, stream, text, usage, whole

BOTH = "[EMPTY_ANSWER, CONTENT_BLOCKED]"


def named(kind, **members):
    return b"event: %b\n%b" % (kind.encode(), sse({"type": kind, **members}))


def chat(filtered):
    reason = "sensitive" if filtered else "stop"
    choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": reason}
    document = {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 0}}
    return [role(), finish(reason), usage(7, 0), DONE], document


def messages(filtered):
    ending = {"stop_reason": "refusal" if filtered else "end_turn"}
    message = {"type": "message", "role": "assistant", "content": [], "usage": {"input_tokens": 7, "output_tokens": 0}}
    return [named("message_start", message=message), named("message_delta", delta=ending), named("message_stop")], (
        message | ending
    )


def responses(filtered):
    part = {"type": "output_text", "text": "", "annotations": []}
    item = {"type": "message", "id": "m", "role": "assistant", "content": [part]}
    status = "incomplete" if filtered else "completed"
    response = {"id": "r", "object": "response", "status": status, "output": [item]}
    response |= {"usage": {"input_tokens": 7, "output_tokens": 0, "total_tokens": 7}}
    response |= {"incomplete_details": {"reason": "content_filter"}} if filtered else {}
    place = {"item_id": "m", "output_index": 0, "content_index": 0}
    return [
        named("response.created", response={"id": "r", "output": []}),
        named("response.output_item.added", output_index=0, item=item | {"content": []}),
        named("response.content_part.added", **place, part=part),
        named("response.output_text.done", **place, text=""),
        named("response.content_part.done", **place, part=part),
        named("response.output_item.done", output_index=0, item=item),
        named(f"response.{status}", response=response),
    ], response


def gemini(filtered):
    content = {"role": "model", "parts": [{"text": "", "thoughtSignature": "c2ln"}]}
    candidate = {"finishReason": "SAFETY"} if filtered else {"content": content, "finishReason": "STOP"}
    document = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 7}}
    return [sse(document)], document


EMPTY = {"openai": chat, "anthropic": messages, "responses": responses, "gemini": gemini}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """The route named after a dialect goes to `first` in that dialect, and then to `second`."""
    with contextlib.closing(Vendor()) as first, contextlib.closing(Vendor()) as second:
        providers = {dialect: {"dialect": dialect, "base_url": first.url} for dialect in EMPTY}
        providers["second"] = {"base_url": second.url, "models": {"*": {"price": {"input": 1, "output": 1}}}}
        routes = [f"{{model: {dialect}, to: [{dialect}, second], failover_on: {BOTH}}}" for dialect in EMPTY]
        routes.append("{model: only-empty, to: [openai, second], failover_on: empty_answer}")
        routes.append("{model: neither, to: [openai, second]}")
        routes.append("{model: insists, to: [openai, second], retry_first: 1, failover_on: empty_answer}")
        config = f"providers: {json.dumps(providers)}\nroutes: [{', '.join(routes)}]"
        with contextlib.closing(Proxy(tmp_path_factory.mktemp("empty"), config)) as proxy:
            yield proxy, first, second


def ask(proxy, api, model, streamed):
    """Returns the status, the body, and the log's record."""
    fields = {"model": model, "stream": streamed, "max_tokens": 9, "messages": HELLO}
    path, body = {
        "openai": ("/v1/chat/completions", fields),
        "anthropic": ("/v1/messages", fields),
        "responses": ("/v1/responses", {"model": model, "stream": streamed, "input": "Hi", "store": False}),
        "gemini": (
            f"/v1beta/models/{model}:{'streamGenerateContent?alt=sse' if streamed else 'generateContent'}",
            {"contents": [{"parts": [{"text": "Hi"}]}]},
        ),
    }[api]
    done = len(proxy.records)
    response = proxy.request("POST", path, body)
    return response.status, response.read(), proxy.record(done + 1)


def codes(record):
    return [attempt.code for attempt in record.attempts]


@pytest.mark.parametrize("filtered", [False, True], ids=["stop", "filter"])
@pytest.mark.parametrize("streamed", [True, False], ids=["stream", "whole"])
@pytest.mark.parametrize("relayed", [True, False], ids=["relayed", "translated"])
@pytest.mark.parametrize("dialect", EMPTY)
def test_the_next_target_answers_and_both_are_charged(rig, dialect, relayed, streamed, filtered):
    proxy, first, second = rig
    frames, document = EMPTY[dialect](filtered)
    first.plays(whole(document) if relayed and not streamed else stream(*frames))
    second.plays(stream(text("Hello"), finish(), usage(100, 1), DONE))
    api = dialect if relayed else "anthropic" if dialect == "openai" else "openai"
    status, body, record = ask(proxy, api, dialect, streamed)
    assert (status, b"Hello" in body, record.code) == (200, True, "OK")
    assert codes(record) == ["CONTENT_BLOCKED" if filtered else "EMPTY_ANSWER", None]
    # Anthropic does not bill a refusal that comes before any output.
    assert record.input_tokens == 107 or (dialect, filtered) == ("anthropic", True)


@pytest.mark.parametrize("streamed", [True, False], ids=["stream", "whole"])
@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.parametrize("second_is", ["empty", "refusing"])
def test_with_nothing_better_the_empty_answer_passes(rig, api, streamed, second_is):
    proxy, first, second = rig
    first.plays(stream(*chat(False)[0]))
    second.plays(stream(*chat(False)[0]) if second_is == "empty" else error(404, "no such model"))
    status, body, record = ask(proxy, api, "openai", streamed)
    assert (status, record.code, b'"stop"' in body or b'"end_turn"' in body) == (200, "OK", True)
    assert codes(record) == ["EMPTY_ANSWER" if second_is == "empty" else "MODEL_NOT_FOUND", None]
    assert (proxy.memory_used, set(proxy.open_streams.values())) == (0, {0})


@pytest.mark.parametrize("streamed", [True, False], ids=["stream", "whole"])
@pytest.mark.parametrize(
    ("model", "frames"),
    [
        ("neither", [finish()]),
        ("neither", [finish("content_filter")]),
        ("only-empty", [finish("content_filter")]),
        ("openai", [finish("length")]),
        ("openai", [text("So"), finish("content_filter")]),
    ],
)
def test_what_the_route_does_not_list_passes_at_once(rig, model, frames, streamed):
    proxy, first, _ = rig
    first.plays(stream(role(), *frames, DONE))
    status, _, record = ask(proxy, "openai", model, streamed)
    assert (status, codes(record)) == (200, [None])


def test_retry_first_repeats_a_target_after_a_passing_failure_but_not_after_an_empty_answer(rig):
    proxy, first, second = rig
    first.plays(error(503), stream(*chat(False)[0]))
    second.plays(stream(text("Hello"), finish(), DONE))
    _, body, record = ask(proxy, "openai", "insists", True)
    assert b"Hello" in body
    assert [(attempt.target, attempt.code) for attempt in record.attempts] == [
        ("openai/*", "OVERLOADED"),
        ("openai/*", "EMPTY_ANSWER"),
        ("second/*", None),
    ]
