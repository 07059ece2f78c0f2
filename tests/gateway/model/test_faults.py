"""What vendors do to a stream, and what the client gets all the same."""

import gzip
import json

import openai
import pytest

from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import (
    DONE,
    Gate,
    chunk,
    cut_up,
    error,
    finish,
    hang,
    hang_up,
    head,
    role,
    sse,
    stream,
    text,
    usage,
    wait_until,
    whole,
)

WORDS = ["你好", "，wor", "ld 😀", ' "quoted"\n', "再见"]
ANSWER = b"".join([role(), *map(text, WORDS), finish(), DONE])


def chunks(proxy, model="chat", **options):
    return proxy.openai().chat.completions.create(model=model, messages=HELLO, stream=True, **options)


def content(piece):
    return (piece.choices[0].delta.content or "") if piece.choices else ""


def answer(proxy, model="chat"):
    return "".join(map(content, chunks(proxy, model)))


def until_error(proxy, model="chat"):
    got = []
    with pytest.raises(openai.APIError) as raised:
        got.extend(content(piece) for piece in chunks(proxy, model))
    return "".join(got), raised.value


@pytest.mark.parametrize(
    "body",
    [ANSWER, ANSWER.replace(b"\n\n", b"\r\n\r\n"), ANSWER.replace(b"data: ", b"data:"), b"\xef\xbb\xbf" + ANSWER],
    ids=["plain", "crlf", "no-space", "bom"],
)
def test_framing_and_cuts_do_not_change_the_text(proxy, vendor, body):
    vendor.plays(*[stream(*cut_up(body, seed, pieces)) for seed, pieces in enumerate([1, 12, 100, 5000])])
    assert [answer(proxy) for _ in range(4)] == ["".join(WORDS)] * 4


@pytest.mark.parametrize("mode", ["off", "coalesce"])
@pytest.mark.parametrize("finishes_too", [False, True])
def test_an_emoji_split_between_deltas_is_one_emoji(start, vendor, mode, finishes_too):
    second = text("LOW!").replace(b"null", b'"stop"') if finishes_too else text("LOW!")
    halves = [text("aHIGH").replace(b"HIGH", rb"\ud83d"), second.replace(b"LOW", rb"\ude00")]
    vendor.plays(stream(role(), text("x"), text("y"), *halves, DONE))
    proxy = start(f"{{flush: {{mode: '{mode}'}}}}")
    assert answer(proxy) == "xya😀!"
    assert text_of(events(proxy.stream())) == "xya😀!"


def test_a_finish_reason_and_then_silence_is_a_proper_end(proxy, vendor):
    vendor.plays(stream(text("Hi"), finish(), hang))
    body = proxy.request("POST", "/v1/chat/completions", {"model": "chat", "messages": HELLO, "stream": True}).read()
    assert body.endswith(DONE)
    assert proxy.record().code == "OK"
    assert vendor.peers[0].closed.wait(30)


def test_the_silence_after_a_finish_reason_is_one_second(proxy, vendor):
    vendor.plays(stream(text("Hi") + finish(), hang))
    received = events(proxy.stream())
    next(received)
    proxy.skip(1.01)
    assert [record.code for record in proxy.records] == ["OK"]
    assert next(received)["finish"] == "stop"


@pytest.mark.parametrize("asked", [True, False])
def test_usage_after_the_finish_goes_to_a_client_that_asked(proxy, vendor, asked):
    vendor.plays(stream(text("Hi"), finish(), usage(9, 12), DONE))
    options = {"stream_options": {"include_usage": True}} if asked else {}
    counts = [(c.usage.prompt_tokens, c.usage.completion_tokens) for c in chunks(proxy, **options) if c.usage]
    assert counts == ([(9, 12)] if asked else [])
    assert vendor.requests[0].json["stream_options"] == {"include_usage": True}
    assert (proxy.record().input_tokens, proxy.record().output_tokens) == (9, 12)


@pytest.mark.parametrize(
    "script",
    [
        stream(text("so "), text("far")),
        stream(text("so "), text("far"), hang_up),
        stream(text("so "), text("far"), text("never")[:-3]),
        [head(framing=""), text("so "), text("far"), hang_up],
    ],
    ids=["last-chunk", "broken-chunks", "inside-an-event", "close"],
)
def test_a_stream_that_stops_halfway_is_truncated(proxy, vendor, script):
    vendor.plays(script)
    got, raised = until_error(proxy)
    assert (got, raised.body["gateway_code"], len(vendor.requests)) == ("so far", "TRUNCATED", 1)


@pytest.mark.parametrize(
    "script",
    [
        whole({"error": {"message": "FIRST is busy", "code": 503}}),
        stream(role().replace(b"c1", b"FIRST"), b": FIRST\n\n", sse({"error": {"message": "FIRST", "code": 429}})),
        stream(role().replace(b"c1", b"FIRST"), b'{\n  "error": {\n    "message": "FIRST"\n  }\n}\n'),
        whole(b"<html>FIRST</html>", content_type="text/html"),
        [b"FIRST is not HTTP\r\n\r\n"],
        [hang_up],
    ],
    ids=["error-body", "role-then-error", "bare-json", "html", "garbage", "close"],
)
def test_a_failure_before_output_leaves_no_trace(proxy, vendor, backup, script):
    vendor.plays(script)
    backup.plays(stream(ANSWER))
    with chunks(proxy, "pair") as received:
        pieces = list(received)
    assert "".join(map(content, pieces)) == "".join(WORDS)
    assert "FIRST" not in repr(pieces)
    assert sum(piece.choices[0].delta.role is not None for piece in pieces) == 1
    assert received.response.headers["x-rawproxy-target"] == "second/two"


@pytest.mark.parametrize("body", [ANSWER, ANSWER.replace(b"data: {", b"{")])
def test_a_stream_in_place_of_a_document_is_the_answer(proxy, vendor, body):
    vendor.plays(stream(body))
    completion = proxy.openai().chat.completions.create(model="chat", messages=HELLO)
    assert (completion.choices[0].message.content, len(vendor.requests)) == ("".join(WORDS), 1)
    assert proxy.record().output_tokens < len(body) // 8


@pytest.mark.parametrize("streamed", [True, False])
def test_a_refusal_inside_a_200_is_judged_like_one_with_a_status(proxy, vendor, backup, streamed):
    refusal = {"error": "Input validation error: `top_p` must be > 0.0 and < 1.0", "error_type": "validation"}
    vendor.plays(stream(sse(refusal)) if streamed else whole(refusal))
    for _ in range(5):
        with pytest.raises(openai.BadRequestError, match="top_p"):
            proxy.openai().chat.completions.create(model="pair", messages=HELLO, stream=streamed)
    assert (len(vendor.requests), len(backup.requests)) == (5, 0)


@pytest.mark.parametrize("one_write", [True, False])
def test_a_failure_after_output_is_not_tried_again(proxy, vendor, backup, one_write):
    frames = [text("a"), text("b"), sse({"error": {"message": "on fire"}}), text("c"), DONE]
    vendor.plays(stream(b"".join(frames)) if one_write else stream(*frames))
    got, raised = until_error(proxy, "pair")
    assert (got, raised.body["gateway_code"]) == ("ab", "UPSTREAM_ERROR")
    assert "on fire" in raised.message
    assert [event["type"] for event in events(proxy.stream("pair")) if event["type"] != "delta"] == ["error"]
    assert (len(vendor.requests), len(backup.requests)) == (2, 0)


def test_an_end_with_no_output_is_a_success(proxy, vendor):
    vendor.plays(stream(role(), DONE))
    assert [event["type"] for event in events(proxy.stream())] == ["done"]


def test_a_400_keeps_the_vendors_words_and_is_not_retried(proxy, vendor, backup):
    vendor.plays(error(400, "temperature is too spicy"))
    with pytest.raises(openai.BadRequestError, match="temperature is too spicy"):
        answer(proxy, "pair")
    assert (len(vendor.requests), len(backup.requests)) == (1, 0)


@pytest.mark.parametrize("body", [b"<html><h1>Bad Gateway</h1></html>", b"", b"{}", b'{"error": {"message": ""}}'])
def test_an_error_with_no_words_says_who_failed_and_how(start, vendor, body):
    vendor.plays(whole(body, 502, "text/html"))
    _, raised = until_error(start("{retries: 0}"))
    assert "first/one" in raised.body["message"]
    assert "502" in raised.body["message"]
    assert "<" not in raised.body["message"]


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("said", [[], [head()], [head(), chunk(text("Hi"))]], ids=["nothing", "head", "text"])
def test_the_vendor_is_dropped_when_the_client_leaves(proxy, vendor, said, streamed):
    gate = Gate()
    gate.set()
    vendor.plays([*said, gate, hang])
    client = proxy.send("POST", "/v1/chat/completions", {"model": "chat", "messages": HELLO, "stream": streamed})
    assert gate.reached.wait(30)
    client.close()
    assert proxy.record().code == "CANCELLED"
    assert vendor.peers[0].closed.wait(30)
    assert proxy.record().usage_estimated
    assert proxy.record().input_tokens > 0


def test_gzip_that_comes_unasked_is_inflated(proxy, vendor):
    vendor.plays(stream(*cut_up(gzip.compress(ANSWER), 1), headers={"Content-Encoding": "gzip"}))
    assert answer(proxy) == "".join(WORDS)
    assert vendor.requests[0].headers["accept-encoding"] == "identity"


def test_a_malformed_frame_ends_that_stream_with_an_error(proxy, vendor):
    vendor.plays(stream(text("a"), b'data: {"choices": [{"delta": {"content": "b"\n\n', text("c"), DONE))
    received = list(events(proxy.stream()))
    assert (text_of(received), received[-1]["code"]) == ("a", "UPSTREAM_ERROR")


def test_the_request_changes_only_in_its_model_key_and_body_settings(start, vendor):
    proxy = start(first="keys: [vendor-key], body: {top_k: 20, user: null}, headers: {X-Team: support}")
    fields = {"messages": HELLO, "novel": {"a": [1.5, None, "\ud83d"]}}
    headers = {"Authorization": "Bearer mine", "Cookie": "a=b", "traceparent": "00-1-2-01", "X-Request-Id": "r-1"}
    vendor.plays(whole({"choices": [], "novel": 1}))
    response = proxy.request("POST", "/v1/chat/completions", {"model": "chat", "user": "u", **fields}, headers)
    assert json.load(response) == {"choices": [], "novel": 1}
    assert response.headers["X-Request-Id"] == "r-1"
    sent = vendor.requests[0]
    assert (sent.target, sent.json) == ("/v1/chat/completions", {"model": "one", "top_k": 20, **fields})
    assert (sent.headers["authorization"], sent.headers["x-team"]) == ("Bearer vendor-key", "support")
    assert sent.headers["traceparent"] == "00-1-2-01"
    assert "cookie" not in sent.headers


def test_a_stream_has_the_headers_that_keep_hops_from_buffering(proxy):
    headers = proxy.stream(headers={"X-Request-Id": "not sane"}).headers
    assert headers["Content-Type"] == "text/event-stream; charset=UTF-8"
    assert (headers["Cache-Control"], headers["X-Accel-Buffering"]) == ("no-cache", "no")
    assert headers["Connection"] == "keep-alive"
    assert headers["X-Request-Id"] == proxy.record().request_id != "not sane"


def test_a_connection_is_reused_even_if_its_last_chunk_comes_after_done(proxy, vendor):
    gate = Gate()
    vendor.plays(stream(text("Hi"), finish(), DONE, gate))
    assert answer(proxy) == "Hi"
    gate.set()
    wait_until(lambda: proxy.pool._ready)
    assert answer(proxy) == "Hi"
    assert len(vendor.peers) == 1


def test_a_pooled_connection_that_dies_is_replaced_once(start, vendor):
    proxy = start("{retries: 0}")
    vendor.plays([b"".join(stream(ANSWER))], [hang_up], stream(ANSWER))
    assert [answer(proxy), answer(proxy)] == ["".join(WORDS)] * 2
    assert len(proxy.record(2).attempts) == 1


@pytest.mark.parametrize("before", [b"", text("Well")], ids=["at-once", "after-text"])
def test_a_filtered_answer_says_whose_it_was(proxy, vendor, before):
    vendor.plays(stream(before + finish("content_filter"), DONE))
    event = list(events(proxy.stream()))[-1]
    assert (event["code"], event["content"].count("first/one")) == ("CONTENT_BLOCKED", 1)
