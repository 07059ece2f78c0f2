"""A good answer is never thrown away for its form, and a relayed one leaves with its API's standard values."""

import json
import re

import pytest

from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code
from rawproxy.llm.events import Delta, End
from rawproxy.llm.stream.document import read_document
from rawproxy.llm.stream.reader import Reader
from tests.llm.drive import CHAT, MESSAGES, RESPONSES, UNIFIED, answer, call_to, documents, named, outbound
from tests.support import captures
from tests.support.vendor import DONE, finish, frame, role, sse, text

GOOD = role() + text("Hel") + text("lo") + finish() + DONE
WHOLE = {"choices": [{"message": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"}]}
PATHS = {"openai": "/chat/completions", "anthropic": "/v1/messages", "responses": "/responses"}
PATHS["gemini"] = ":generateContent"


def seen(body, dialect="openai", **options):
    """What a client of /v1/stream makes of it: the text, the reasoning, the calls and the last event."""
    *deltas, last = documents(answer(UNIFIED, dialect, body, **options))
    calls = [(each["tool_call"]["name"], each["tool_call"]["arguments"]) for each in deltas if "tool_call" in each]
    calls = [(name, json.dumps(json.loads(arguments), separators=(",", ":"))) for name, arguments in calls]
    texts = ["".join(each.get(name, "") for each in deltas) for name in ("content", "reasoning")]
    return *texts, calls, last["code"] or last["finish"]


def relayed_choices(body):
    return [choice for chunk in documents(answer(CHAT, "openai", body)) for choice in chunk["choices"]]


def piece(name=None, arguments=None, index=0, call_id=None):
    return frame({"tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]})


LOOSE = {
    "no blank lines": GOOD.replace(b"\n\n", b"\n"),
    "no prefixes": GOOD.replace(b"data: {", b"{"),
    "doubled prefixes": GOOD.replace(b"data: ", b"data: data: "),
    "indented": GOOD.replace(b"data: ", b"  data: "),
    "one line": GOOD.replace(b"\n\n", b"") + b"\n\n",
    "no last blank line": GOOD.replace(DONE, b"").rstrip(),
    "null": GOOD.replace(b"\n\n", b"\n\ndata: null\n\n"),
    "empty object": GOOD.replace(b"\n\n", b"\n\ndata: {}\n\n"),
    "comment as data": GOOD.replace(b"\n\n", b"\n\ndata: : keep-alive\n\n"),
    "ping": GOOD.replace(b"\n\n", b'\n\nevent: ping\ndata: {"type":"ping"}\n\ndata: {"type":"ping"}\n\n'),
    "document": json.dumps(WHOLE).encode(),
    "pretty document": b"\n \n" + json.dumps(WHOLE, indent=2).encode(),
    "document and DONE": json.dumps(WHOLE).encode() + DONE,
    "document in an event": sse(WHOLE) + DONE,
    "message for delta": GOOD.replace(b'"delta"', b'"message"'),
    "document after its deltas": role() + text("Hello") + sse(WHOLE) + DONE,
}


@pytest.mark.parametrize("name", LOOSE)
def test_loose_forms_are_read_wherever_they_are_cut(name):
    body = LOOSE[name]
    for cut in range(0, len(body), 7):
        reader = Reader(outbound(call_to(UNIFIED), "openai").decoder, ErrorTable(), False, 1 << 20)
        events = reader.feed(body[:cut]) + reader.feed(body[cut:]) + reader.close()
        assert ("".join(each.text for each in events if isinstance(each, Delta)), events[-1]) == ("Hello", End())
    chunks = documents(answer(CHAT, "openai", body))
    assert all(chunk["choices"] and chunk["id"] for chunk in chunks)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "Hello"
    completion = json.loads(read_document(body, PATHS["openai"], ErrorTable())[0])
    assert completion["choices"][0]["message"]["content"] == "Hello"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (text("a") + b'data: {"choices":[{"delta":{"content":"b"\n\n' + DONE, "UPSTREAM_ERROR"),
        (text("a") + b"data: some words\n\n" + DONE, "UPSTREAM_ERROR"),
        (json.dumps(WHOLE).encode()[:-9], "TRUNCATED"),
        (text("a") + text("b")[:-9], "TRUNCATED"),
        (b'{"status": "ok"}\n\n<p>', "UPSTREAM_ERROR"),
    ],
)
def test_what_may_have_held_output_and_cannot_be_read_is_an_error(body, code):
    assert seen(body)[-1] == code
    assert read_document(body, PATHS["openai"], ErrorTable()).code == code


def answers(*words):
    names = [name for name in captures.names() if not re.search("http-|error|generate|cumulative|broken", name)]
    return [name for name in names if not words or any(word in name for word in words)]


@pytest.mark.parametrize("name", [name for name in answers(*(f"{each}/" for each in PATHS)) if "two-" not in name])
def test_a_recording_reads_the_same_whole_and_streamed(name):
    capture = captures.load(name)
    document, _ = read_document(capture.body, PATHS[capture.dialect], ErrorTable())
    assert seen(document, capture.dialect) == seen(capture.body, capture.dialect)
    if path := {"openai": CHAT, "anthropic": MESSAGES, "responses": RESPONSES}.get(capture.dialect):
        streamed_again = answer(path, capture.dialect, document)
        assert seen(streamed_again, capture.dialect) == seen(capture.body, capture.dialect)


READ = [("read", '{"a":1}')]


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([piece("re", call_id="c"), piece("ad"), piece(None, '{"a":1}')], READ),
        ([piece("re", call_id="c"), piece("read", '{"a":1}')], READ),
        ([piece("", '{"a"', call_id="c"), piece("", ":1}"), piece("read")], READ),
        ([piece("read", "{}", call_id="c"), piece(None, '{"a":1}')], READ),
        ([piece("read", '{"a":1}', call_id="c"), piece(None, "{}")], READ),
        ([piece("read", '{"a":1}', call_id="c")] * 2, READ),
        ([piece("read", call_id="c"), piece(None, '{"a"'), piece(None, ":1}"), piece("read", '{"a":1}')], READ),
        ([piece("read", '{"a"', call_id="c"), piece("read", ":1}", call_id="d")], READ),
        ([piece("read", '{"a"', call_id="c"), piece(None, ":1}", index=1)], READ),
        ([piece("read", {"a": 1})], READ),
        ([piece("read", call_id="c"), *(piece(None, '{"a":1}'[:end]) for end in (1, 2, 3, 4, 5, 6, 7, 7))], READ),
        ([piece("read", '{"a":', call_id="c"), piece(None, '{"a":1}'), piece(None, "}")], [("read", '{"a":{"a":1}}')]),
        ([piece("read", call_id="c"), piece(None, '{"a"'), piece(None, ":1}")] * 2, READ * 2),
        ([piece("read", call_id="c"), piece(None, '{"a"'), piece(None, ":1}"), piece("read", "", call_id="c")], READ),
        ([piece("read", '{"a":1}', call_id="c"), piece(None, '{"a":2}')], [*READ, ("read", '{"a":2}')]),
        ([piece("read", '{"a":1}'), piece("", "", index=1, call_id="d")], READ),
        ([piece("read", '{"a":1}'), piece("read", '{"a":2}')], [*READ, ("read", '{"a":2}')]),
        ([piece("ls", call_id="c"), piece("read", '{"a":1}', 1, "d")], [("ls", "{}"), *READ]),
    ],
)
@pytest.mark.parametrize("ending", [finish(), DONE])
def test_calls_in_odd_pieces_come_out_whole(pieces, calls, ending):
    body = b"".join(pieces) + ending
    assert seen(body) == ("", "", calls, "tool_calls")
    choices = relayed_choices(body)
    relayed = [each for choice in choices for each in choice["delta"].get("tool_calls", ())]
    assert [each["function"]["name"] for each in relayed if each["function"].get("name")] == [name for name, _ in calls]
    for index, (_, arguments) in enumerate(calls):
        joined = "".join(each["function"]["arguments"] or "" for each in relayed if each["index"] == index)
        assert (joined or "{}") == arguments
    assert {each["index"] for each in relayed} == set(range(len(calls)))
    assert choices[-1]["finish_reason"] == "tool_calls"


LONG_ARGUMENTS = '{"a":"' + "x" * 30 + '"}'


def dashscope_piece(name=None, arguments=None, call_id=""):
    call = {"index": 0, "id": call_id, "function": {"name": name, "arguments": arguments}}
    return sse({"output": {"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "null"}]}})


@pytest.mark.parametrize(
    ("dialect", "write", "ending"),
    [
        ("openai", piece, finish()),
        ("dashscope", dashscope_piece, sse({"output": {"choices": [{"message": {}, "finish_reason": "tool_calls"}]}})),
    ],
)
@pytest.mark.parametrize(("last", "more"), [(LONG_ARGUMENTS, []), ('{"b":2}', [("read", '{"b":2}')])])
def test_a_calls_end_is_seen_after_pieces_that_took_the_fast_path(dialect, write, ending, last, more):
    pieces = [LONG_ARGUMENTS[:6], *LONG_ARGUMENTS[6:], last]
    body = write("read", call_id="c") + b"".join(write(None, each) for each in pieces) + ending
    assert seen(body, dialect) == ("", "", [("read", LONG_ARGUMENTS), *more], "tool_calls")


def test_arguments_that_never_get_a_name_are_an_error():
    assert seen(piece("", "{}", call_id="c") + finish())[-1] == "UPSTREAM_ERROR"


@pytest.mark.parametrize("in_last_item", [True, False])
def test_a_responses_call_that_is_named_only_at_its_end(in_last_item):
    item = {"type": "function_call", "call_id": "c", "name": "", "arguments": ""}
    done = item | {"name": "read", "arguments": '{"a":1}' if in_last_item else ""}
    body = named("response.output_item.added", output_index=0, item=item)
    body += named("response.function_call_arguments.delta", output_index=0, delta='{"a":1}')
    body += named("response.output_item.done", output_index=0, item=done)
    assert seen(body + named("response.completed", response={"output": [done]}), "responses")[2] == READ


@pytest.mark.parametrize(
    ("reason", "standard"),
    [
        ("model_context_window_exceeded", "length"),
        ("repetition", "length"),
        ("MAX_TOKENS", "length"),
        ("sensitive", "content_filter"),
        ("eos_token", "stop"),
        ("tool_calls", "stop"),
    ],
)
def test_relayed_finish_reasons_are_standard(reason, standard):
    body = frame({"content": "a"}, "") + finish(reason) + DONE
    assert [choice["finish_reason"] for choice in relayed_choices(body)] == [None, standard]
    completion = json.dumps(WHOLE).replace('"stop"', f'"{reason}"').encode()
    (choice,) = json.loads(read_document(completion, PATHS["openai"], ErrorTable())[0])["choices"]
    assert (choice["finish_reason"], choice["native_finish_reason"]) == (standard, reason)


def test_a_sound_document_is_not_copied_and_a_broken_off_one_fails():
    body = json.dumps(WHOLE).encode()
    assert read_document(body, PATHS["openai"], ErrorTable())[0] is body
    failure = read_document(body.replace(b'"stop"', b'"network_error"'), PATHS["openai"], ErrorTable())
    assert failure.code is Code.UPSTREAM_ERROR


def test_a_whole_message_with_a_call_says_so():
    body = json.dumps({"content": [{"type": "tool_use"}], "stop_reason": "end_turn"}).encode()
    assert json.loads(read_document(body, PATHS["anthropic"], ErrorTable())[0])["stop_reason"] == "tool_use"


def test_reasoning_that_comes_twice_is_given_once():
    pairs = [("Let me ", "<think>\nLet me "), ("see", "see"), (None, "\n</think>\n\nHi")]
    body = b"".join(frame({"reasoning_content": thought, "content": said}) for thought, said in pairs) + DONE
    assert seen(body, model="MiniMax-M2") == ("Hi", "Let me see", [], "stop")


def test_reasoning_details_give_their_text_and_their_state():
    details = [{"type": "reasoning.text", "text": "Hm"}, {"type": "reasoning.encrypted", "data": "SECRET", "id": "c"}]
    body = frame({"reasoning_details": details}) + piece("read", "{}", call_id="c") + DONE
    thinking, call = json.loads(answer(MESSAGES, "openai", body, {"stream": False}))["content"]
    assert (thinking["thinking"], call["name"]) == ("Hm", "read")
    assert "SECRET" in thinking["signature"]


def test_a_sparse_messages_stream_is_completed():
    body = sse({"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "Hi"}})
    body += named("content_block_start", index=3, content_block={"type": "tool_use", "name": "read"})
    body += named("message_delta", delta={"stop_reason": "stop"}) + DONE
    events = documents(answer(MESSAGES, "anthropic", body))
    assert [(event["type"].rpartition("_")[2], event.get("index")) for event in events] == [
        *[("start", None), ("start", 0), ("delta", 0), ("start", 1)],
        *[("stop", 0), ("stop", 1), ("delta", None), ("stop", None)],
    ]
    assert events[0]["message"]["usage"] == {"input_tokens": 0, "output_tokens": 0}
    assert events[3]["content_block"]["id"]
    assert (events[-2]["delta"]["stop_reason"], events[-2]["usage"]) == ("tool_use", {"output_tokens": 0})


def test_a_sparse_responses_stream_is_completed():
    item = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "Hi"}]}
    body = named("response.created", response={"id": "r"})
    body += named("response.output_text.delta", item_id="m", output_index=0, content_index=0, delta="Hi")
    body += named("response.output_item.done", output_index=0, item=item)
    body += named("response.done", response={"id": "r", "output": []})
    events = documents(answer(RESPONSES, "responses", body))
    assert [event["type"].removeprefix("response.") for event in events] == [
        *["created", "output_item.added", "content_part.added"],
        *["output_text.delta", "output_item.done", "completed"],
    ]
    assert (events[0]["response"]["output"], events[-1]["response"]["output"]) == ([], [item])


def test_a_whole_response_is_added_up_from_deltas_if_it_must_be():
    body = b"".join(named("response.output_text.delta", output_index=0, delta=word) for word in ("Hel", "lo"))
    body += named("response.completed", response={"output": []})
    (item,) = json.loads(read_document(body, PATHS["responses"], ErrorTable())[0])["output"]
    assert item["content"][0]["text"] == "Hello"


def test_cache_writes_are_read_under_a_relays_name_too():
    counts = {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": {"cache_creation_tokens": 20}}
    usage = json.loads(answer(MESSAGES, "openai", frame(None, usage=counts) + DONE, {"stream": False}))["usage"]
    assert (usage["input_tokens"], usage["cache_creation_input_tokens"]) == (80, 20)
