"""Call markup in an answer's text becomes a call only under the strict rules, however the text is cut."""

import json

import pytest

from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.formats.chat.relay import ChatRelay
from rawproxy.llm.stream.reader import Reader
from rawproxy.llm.text_calls.markup import OPENING_CHARS, OPENINGS
from rawproxy.llm.text_calls.scanner import TextCallScanner
from tests.llm.call_markup import ARGUMENTS, MARKUP, QWEN
from tests.llm.drive import CHAT, MESSAGES, UNIFIED, answer, call_to, documents, outbound
from tests.support.vendor import DONE, finish, frame, role, text

OFFERED = {"read": {"path": True, "lines": False}, "ls": {}}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]}


def scan(*pieces):
    scanner = TextCallScanner(OFFERED)
    said = "".join(map(scanner.feed, pieces))
    rest, calls = scanner.finish()
    return said + rest, [(call.name, json.loads(call.arguments)) for call in calls]


def cuts(whole):
    return [list(whole), *([whole[:at], whole[at:]] for at in range(len(whole)))]


@pytest.mark.parametrize("family", MARKUP)
def test_markup_cut_at_any_point_gives_the_same_call(family):
    for pieces in cuts(f"Let me look.\n\n{MARKUP[family]}\n"):
        assert scan(*pieces) == ("Let me look.\n\n", [("read", ARGUMENTS)])
    assert scan(f"{MARKUP[family]}\n{MARKUP[family]}") == ("", [("read", ARGUMENTS)] * 2)


QUOTATIONS = [
    "Write {} to call it.",
    "It looks like this: {}",
    "`{}`",
    "```xml\n{}\n```",
    "```\n{}",
    "~~~~\n```\n{}",
    "Like so:\n\n    {}",
    "> {}",
    "{}\nThat is the format.",
    "<think>\n{}",
    "<think>\n{}\n</think>",
]


@pytest.mark.parametrize("family", MARKUP)
def test_quoted_unknown_or_unfinished_markup_stays_text(family):
    markup = MARKUP[family]
    others = [markup.replace("read", "delete"), markup[: markup.rindex("3") + 1]]
    for whole in [*(form.replace("{}", markup) for form in QUOTATIONS), *others]:
        assert scan(whole) == scan(*whole) == (whole, [])


def test_a_call_after_a_quotation_is_the_only_one():
    quoted = f"```\n{QWEN}\n```\n{QWEN}\nSo:\n"
    assert scan(*quoted, *MARKUP["hermes"]) == scan(quoted + MARKUP["hermes"]) == (quoted, [("read", ARGUMENTS)])


def test_a_long_argument_may_hold_markup_and_fences():
    value = "```\n<tool_call>\n" * 2000
    whole = QWEN.replace("12", value)
    pieces = [whole[at : at + 5] for at in range(0, len(whole), 5)]
    assert scan(*pieces) == ("", [("read", ARGUMENTS | {"path": value})])


def test_ordinary_text_is_not_held():
    scanner = TextCallScanner(OFFERED)
    pieces = ["Hello", " there.\n", "<b>", "bold</b>\n", "[link]"]
    assert [scanner.feed(piece) for piece in pieces] == pieces


def test_the_fast_path_watches_for_every_opening():
    assert all(opening.encode().startswith(OPENING_CHARS) for opening in OPENINGS)


def stream(*ending):
    return role() + b"".join(map(text, ["Let", " me", " look", ".", ".\n", *QWEN])) + b"".join(ending)


def chat_sees(body, fields=TOOLS, model="qwen3-coder"):
    choices = [chunk["choices"][0] for chunk in documents(answer(CHAT, "openai", body, fields, model=model))]
    calls = [call["function"] for choice in choices for call in choice["delta"].get("tool_calls", ())]
    return "".join(choice["delta"].get("content", "") for choice in choices), calls, choices[-1]["finish_reason"]


@pytest.mark.parametrize("ending", [finish(), DONE])
def test_a_relayed_and_a_translated_stream_get_the_call(ending):
    call = {"name": "read", "arguments": '{"path":"12","lines":3}'}
    assert chat_sees(stream(ending)) == ("Let me look..\n", [call], "tool_calls")
    *_, event, done = documents(answer(UNIFIED, "openai", stream(ending), TOOLS, model="qwen3-coder"))
    assert (event["tool_call"]["arguments"], done["finish"]) == (call["arguments"], "tool_calls")
    fields = {"stream": False, "tools": [{"name": "read", "input_schema": SCHEMA}]}
    message = json.loads(answer(MESSAGES, "openai", stream(ending), fields, model="qwen3-coder"))
    assert (message["content"][1]["input"], message["stop_reason"]) == (ARGUMENTS, "tool_use")


NATIVE = frame({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "ls", "arguments": "{}"}}]})


@pytest.mark.parametrize(
    ("body", "fields", "model"),
    [
        (stream(finish("length")), TOOLS, "qwen3-coder"),
        (stream(NATIVE, finish()), TOOLS, "qwen3-coder"),
        (stream(finish()), TOOLS | {"tool_choice": "none"}, "qwen3-coder"),
        (stream(finish()), {}, "qwen3-coder"),
        (stream(finish()), TOOLS, "gpt-4.1"),
    ],
    ids=["cut", "native-call", "tool-choice-none", "no-tools", "other-model"],
)
def test_otherwise_the_markup_stays_text(body, fields, model):
    said, calls, _ = chat_sees(body, fields, model)
    assert said == f"Let me look..\n{QWEN}"
    assert "read" not in str(calls)
    events = documents(answer(UNIFIED, "openai", body, fields, model=model))
    assert "".join(event["content"] for event in events) == said


def test_other_streams_pay_nothing_and_reasoning_stays_on_the_fast_path():
    assert type(outbound(call_to(CHAT, TOOLS), "openai", "gpt-4.1").decoder) is ChatRelay
    assert type(outbound(call_to(CHAT), "openai", "qwen3-coder").decoder) is ChatRelay
    reader = Reader(outbound(call_to(CHAT, TOOLS), "openai", "qwen3-coder").decoder, ErrorTable(), True, 1 << 20)
    reader.feed(frame({"reasoning_content": "Hm"}) * 50)
    assert reader.fast_frames > 40


@pytest.mark.parametrize("indent", [None, 2])
def test_json_with_no_tag_is_a_call_only_as_the_whole_answer(indent):
    bare = json.dumps({"name": "read", "arguments": ARGUMENTS}, indent=indent)
    for pieces in cuts(bare):
        assert scan(*pieces) == ("", [("read", ARGUMENTS)])
    assert scan(*f"<think>Hm</think>{bare}</tool_call>") == ("<think>Hm</think>", [("read", ARGUMENTS)])
    for whole in f"For example:\n{bare}", f"{bare}\nis an example.", json.dumps({"name": "read", "age": 3}):
        assert scan(*whole) == (whole, [])
