"""Frames in and events out: merging, repairs, order, bounds, and frames that make no sense."""

import itertools
import json
import random

import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Delta, End, Frame, Usage
from rawproxy.llm.formats.common import encode as base
from rawproxy.llm.profile import StreamSpec
from rawproxy.llm.stream.reader import Reader
from tests.llm.drive import (
    CHAT,
    MESSAGES,
    MINIMAL,
    RESPONSES,
    UNIFIED,
    answer,
    call_to,
    decoded,
    documents,
    named,
    outbound,
)
from tests.llm.mutate import mutated
from tests.support import captures
from tests.support.vendor import DONE, finish, frame, role, sse, text, usage

STREAMS = [name for name in captures.names() if not any(word in name for word in ("-http-", "-whole-", "-array"))]
EVENT_TYPES = {CHAT: ChatCompletionChunk, MESSAGES: RawMessageStreamEvent, RESPONSES: ResponseStreamEvent}
ADAPTERS = {path: pydantic.TypeAdapter(kind) for path, kind in EVENT_TYPES.items()}


def events_of(path, dialect, body, fields=(), **options):
    return decoded(outbound(call_to(path, fields), dialect, **options), body)


def piece(index, arguments, name=None, call_id=None):
    return frame({"tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]})


TEXT_FRAMES = {
    "openai": lambda word: frame({"role": "assistant", "content": word, "tool_calls": None}, provider="P", usage=None),
    "responses": lambda word: named("response.output_text.delta", output_index=0, delta=word, logprobs=[]),
    "anthropic": lambda word: named("content_block_delta", index=0, delta={"type": "text_delta", "text": word}),
    "gemini": lambda word: sse({"candidates": [{"content": {"parts": [{"text": word}], "role": "model"}}]}),
    "ollama": lambda word: (
        json.dumps({"message": {"role": "assistant", "content": word}, "done": False}).encode() + b"\n"
    ),
    "custom": lambda word: sse({"text": word}),
}


@pytest.mark.parametrize("path", MINIMAL)
@pytest.mark.parametrize("dialect", TEXT_FRAMES)
def test_text_takes_the_fast_path_in_every_pairing(dialect, path):
    out = outbound(call_to(path), dialect)
    reader = Reader(out.decoder, ErrorTable(), out.same_dialect, 1 << 20)
    for word in "abcde":
        reader.feed(TEXT_FRAMES[dialect](word))
    (delta,) = reader.feed(TEXT_FRAMES[dialect]("你") + TEXT_FRAMES[dialect]("好"), max_frames=2)
    assert delta.text == "你好"
    assert (delta.envelope is not None) == out.same_dialect


@pytest.mark.parametrize("name", [name for name in STREAMS if name.startswith(("openai", "anthropic", "responses"))])
def test_a_recordings_text_can_merge_in_its_own_dialect(name):
    capture = captures.load(name)
    path = {"openai": CHAT, "anthropic": MESSAGES, "responses": RESPONSES}[capture.dialect]

    def texts(path, **options):
        return [
            event.text
            for event in events_of(path, capture.dialect, capture.body, **options)
            if isinstance(event, Delta)
        ]

    if b"reasoning_details" not in capture.body:
        # A frame goes whole if it opens or finishes a choice or a call, or holds two kinds of text.
        assert len(texts(path)) >= len(texts(UNIFIED)) - 3 - len(capture.expect.get("tool_calls") or ())
    if not capture.expect.get("tool_calls") and "server-tool" not in name:
        assert "".join(texts(path, smooth=True)) == "".join(texts(UNIFIED))


@pytest.mark.parametrize("path", ADAPTERS)
def test_translated_events_are_of_the_sdks_types_and_in_order(path):
    for capture in map(captures.load, STREAMS):
        if capture.expect["error"] or "broken" in capture.name or outbound(call_to(path), capture.dialect).same_dialect:
            continue
        events = documents(answer(path, capture.dialect, capture.body, {"stream_options": {"include_usage": True}}))
        for event in events:
            ADAPTERS[path].validate_python(event)
        if path == RESPONSES:
            assert [event["sequence_number"] for event in events] == list(range(len(events)))
            assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == events[-1][
                "response"
            ]["output"]


@pytest.mark.parametrize("name", STREAMS)
def test_any_damage_to_a_frame_ends_its_stream_properly(name):
    capture, rng = captures.load(name), random.Random(name)
    lines = capture.body.split(b"\n")
    lines = lines if len(lines) < 60 else lines[:30] + lines[-30:]
    places = [at for at, line in enumerate(lines) if b"{" in line]
    endings = {
        UNIFIED: (b'"done"', b'"error"'),
        CHAT: (b"[DONE]", b'"error"'),
        MESSAGES: (b"message_stop", b"event: error"),
    }
    for _, (path, stream) in zip(range(28 * bool(places)), itertools.cycle(itertools.product(MINIMAL, (True, False)))):
        at = rng.choice(places)
        lead, brace, rest = lines[at].partition(b"{")
        damaged = lead + json.dumps(mutated(json.loads(brace + rest), rng)).encode()
        if stream or outbound(call_to(path, {"stream": False}), capture.dialect).decoder:
            body = b"\n".join([*lines[:at], damaged, *lines[at + 1 :]])
            written = answer(path, capture.dialect, body, {"stream": stream}, smooth=rng.random() < 0.5)
            last = written.strip().rpartition(b"\n\n")[2]
            assert not stream or any(word in last for word in endings.get(path, (b'"response"',)))
            documents(written)


@pytest.mark.parametrize("dialect", ["openai", "responses", "anthropic", "gemini", "dashscope", "custom"])
def test_a_frame_that_is_not_json_is_a_failure(dialect):
    assert [event.code for event in events_of(UNIFIED, dialect, b'data: {"cut\n\n')] == [Code.UPSTREAM_ERROR]


def test_interleaved_arguments_come_out_call_by_call():
    body = (
        piece(0, '{"a":', "f", "c1")
        + piece(1, '{"b":', "g", "c2")
        + text("Hm")
        + piece(0, "1}")
        + piece(1, "2}")
        + DONE
    )
    events = documents(answer(MESSAGES, "openai", body))[1:-2]
    assert [event["index"] for event in events] == [0, 0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert [event["delta"].get("partial_json") for event in events if "delta" in event] == [
        '{"a":',
        "1}",
        '{"b":2}',
        None,
    ]


def test_a_cut_gives_no_half_call_but_loses_no_text():
    body = piece(0, "{}", "f", "c1") + piece(1, '{"b":', "g", "c2") + text("Hm")
    events = documents(answer(UNIFIED, "openai", body))
    assert [event.get("tool_call", {}).get("name") or event["code"] or event["content"] for event in events] == [
        "f",
        "Hm",
        "TRUNCATED",
    ]


@pytest.mark.parametrize("index", [0, None])
def test_calls_that_share_an_index_are_told_apart(index):
    body = piece(index, "{", "f", "c1") + piece(index, "}") + piece(index, "{", "g", "c2") + piece(index, "}") + DONE
    pieces = [event["choices"][0]["delta"].get("tool_calls") for event in documents(answer(CHAT, "openai", body))]
    assert [each[0]["index"] for each in pieces if each] == [0, 0, 1, 1]


@pytest.mark.parametrize("path", MINIMAL)
def test_a_name_that_comes_after_its_calls_id_is_kept(path):
    pieces = [{"id": "c1"}, {"function": {"name": "late"}}, {"function": {"name": "late", "arguments": "{}"}}]
    written = answer(path, "openai", b"".join(frame({"tool_calls": [{"index": 0} | each]}) for each in pieces) + DONE)
    assert b'"c1"' in written and b'"name":""' not in written
    assert written.count(b'"name":"late"') == (4 if path == RESPONSES else 1)


def test_what_merging_would_lose_goes_as_it_came():
    odd = [frame({"content": "b", "mood": 1}), frame({"content": "c", "mood": 2}), frame({"content": "d"}, cited=["u"])]
    odd += [frame({"content": "e", "annotations": [1]})] * 2 + [b"event: vendor.note\ndata: not json\n\n"]
    events = events_of(CHAT, "openai", b"".join([role(), text("a"), text(""), *odd, text("f"), DONE]))
    assert [type(event) for event in events[:9]] == [Frame, Delta, *[Frame] * 6, Delta]
    assert b"".join(odd) in answer(CHAT, "openai", b"".join([role(), *odd, DONE]))


def test_smoothing_sends_a_frames_metadata_once_and_in_order():
    body = frame({"role": "assistant", "content": "All of it", "mood": 1}, "stop") + DONE
    choices = [event["choices"][0] for event in documents(answer(CHAT, "openai", body, smooth=True))]
    assert [(choice["delta"], choice["finish_reason"]) for choice in choices] == [
        ({"role": "assistant"}, None),
        ({"content": "All of it"}, None),
        ({"mood": 1}, "stop"),
    ]


@pytest.mark.parametrize("dialect", ["openai", "gemini"])
@pytest.mark.parametrize("asked", [True, False])
def test_a_chat_client_gets_a_usage_chunk_only_if_it_asks(dialect, asked):
    body = text("a") + finish() + usage(1, 2) if dialect == "openai" else captures.load("gemini/google-text").body
    written = answer(CHAT, dialect, body, {"stream_options": {"include_usage": asked}})
    assert (b'"usage"' in written) == asked and written.endswith(DONE)


def test_an_answer_is_cut_until_every_choice_has_finished():
    body = text("a") + finish()
    assert isinstance(events_of(CHAT, "openai", body)[-1], End)
    assert events_of(CHAT, "openai", body, {"n": 2})[-1].code is Code.TRUNCATED


@pytest.mark.parametrize(
    ("dialect", "body", "code"),
    [
        ("openai", finish("content_filter"), "CONTENT_BLOCKED"),
        ("openai", finish("insufficient_system_resource") + DONE, "OVERLOADED"),
        ("anthropic", named("message_delta", delta={"stop_reason": "refusal"}), "CONTENT_BLOCKED"),
        ("gemini", sse({"promptFeedback": {"blockReason": "SAFETY"}}), "CONTENT_BLOCKED"),
        ("gemini", sse({"candidates": [{"finishReason": "IMAGE_SAFETY"}]}), "CONTENT_BLOCKED"),
        ("gemini", sse({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}), "UPSTREAM_ERROR"),
        ("responses", named("response.failed", response={"error": {"code": 429, "message": "No"}}), "RATE_LIMIT"),
        ("responses", named("response.created", response={}) + DONE, "TRUNCATED"),
        ("ollama", b'{"error": "out of memory"}\n', "UPSTREAM_ERROR"),
    ],
)
def test_endings_that_are_no_success(dialect, body, code):
    assert [event["code"] for event in documents(answer(UNIFIED, dialect, body))] == [code]


def test_a_missing_message_stop_is_supplied():
    body = named("message_start", message={}) + named("message_delta", delta={"stop_reason": "end_turn"})
    for tail in b"", named("message_stop"):
        assert [event["type"] for event in documents(answer(MESSAGES, "anthropic", body + tail))] == [
            "message_start",
            "message_delta",
            "message_stop",
        ]


def test_items_that_never_came_as_deltas():
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a":1}'}
    items = [{"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}, call]
    done = b"".join(named("response.output_item.done", output_index=at, item=item) for at, item in enumerate(items))
    for body in b"", done:
        events = documents(answer(UNIFIED, "responses", body + named("response.completed", response={"output": items})))
        assert (events[0]["content"], events[1]["tool_call"]["arguments"], len(events)) == ("Hi", '{"a":1}', 3)


def test_a_custom_stream_that_repeats_its_text():
    spec = StreamSpec(("out", 0), done_field=("end",), usage_input=("in",), usage_output=("n",), cumulative=True)
    body = (
        sse({"out": ["ab"], "in": 3, "end": False}) + sse({"out": ["ab"]}) + sse({"out": ["abcd"], "n": 2, "end": True})
    )
    assert events_of(UNIFIED, "custom", body, stream=spec) == [
        Delta("ab"),
        Usage(3, 0),
        Delta("cd"),
        Usage(3, 2),
        End(),
    ]


@pytest.mark.parametrize(("path", "stream"), [(RESPONSES, True), (MESSAGES, False)])
def test_an_answer_that_must_be_kept_has_a_bound(path, stream, monkeypatch):
    monkeypatch.setattr(base, "MAX_KEPT_BYTES", 100)
    monkeypatch.setattr(base, "GROWTH_STEP_BYTES", 50)
    assert b"the answer is over" in answer(path, "openai", text("x" * 60) * 2 + DONE, {"stream": stream})
    assert b"the answer is over" not in answer(MESSAGES, "openai", text("x" * 60) * 2 + DONE)


def test_a_response_that_fails_before_it_began_still_opens():
    written = call_to(RESPONSES).encoder("request", 1).fail(Failure(Code.CONTEXT_TOO_LONG, "No"))
    events = documents(written)
    assert [event["type"] for event in events] == [
        "response.created",
        "response.in_progress",
        "error",
        "response.failed",
    ]
    assert events[-1]["response"]["error"]["code"] == events[-2]["error"]["code"] == "context_length_exceeded"
