"""The items that coding agents send, and the ids and signatures that they bring back."""

import json

import pytest
from openai.types.responses import Response

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.tags import escape_id, tag_signature, unescape_id
from tests.llm.drive import CHAT, HELLO, MESSAGES, RESPONSES, answer, documents, named, sent
from tests.support.strict import refusal
from tests.support.vendor import DONE, finish, frame, sse, text

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"type": "function", "name": "read", "parameters": SCHEMA}
FILES = {"type": "namespace", "name": "files", "description": "The workspace.", "tools": [READ]}
FINDER = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}


def calling(name, arguments, call_id="call_1"):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return frame({"tool_calls": [{"index": 0, "id": call_id, "function": function}]}) + finish("tool_calls") + DONE


def output(fields, stream):
    """The items that a Responses client gets, which are the same as they stream and at the end."""
    events = documents(answer(RESPONSES, "openai", stream, fields))
    items = Response.model_validate(events[-1]["response"]).to_dict()["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == items
    return items


def offered(body):
    return [tool["function"]["name"] for tool in body["tools"]]


def test_additional_tools_are_offered_once_and_called_in_their_namespace():
    added = {"type": "additional_tools", "role": "developer", "tools": [FILES]}
    fields = {"input": [added, *HELLO, added]}
    body = sent(RESPONSES, fields, "openai")
    assert offered(body) == ["files__read"] and "The workspace." in json.dumps(body)
    (call,) = output(fields, calling("files__read", {"path": "a"}))
    assert (call["name"], call["namespace"], "encrypted_function_args" in call) == ("read", "files", False)


def test_a_message_for_another_agent_is_said_to_be_plain_and_arrives():
    secret = {"type": "object", "properties": {"message": {"type": "string", "encrypted": True}}}
    tools = [FILES | {"tools": [READ | {"parameters": secret}]}]
    assert output({"tools": tools}, calling("files__read", {"message": "Go"}))[0]["encrypted_function_args"] == []
    item = {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Go"}]}
    assert sent(RESPONSES, {"input": [item]}, "openai")["messages"][0]["content"].endswith("/root:\n\nGo")


@pytest.mark.parametrize(
    ("tool", "member", "arguments", "result"),
    [
        (FINDER, "arguments", {"path": "files"}, {"type": "tool_search_output", "tools": [FILES]}),
        ({"type": "shell"}, "action", {"commands": ["ls"]}, {"output": [{"stdout": "files__read"}]}),
        ({"type": "local_shell"}, "action", {"type": "exec", "command": ["ls"], "env": {}}, {"output": "files__read"}),
        ({"type": "apply_patch"}, "operation", {"type": "delete_file", "path": "a"}, {"output": "files__read"}),
    ],
)
def test_a_tool_that_the_api_defines_is_called_with_items_of_its_own_type(tool, member, arguments, result):
    name = tool["type"]
    (call,) = output({"tools": [tool]}, calling(name, arguments))
    assert (call["type"], call[member]) == (f"{name}_call", arguments)
    result = {"type": f"{name}_call_output", "call_id": call["call_id"]} | result
    body = sent(RESPONSES, {"tools": [tool], "input": [*HELLO, call, result]}, "openai")
    assert json.loads(body["messages"][1]["tool_calls"][0]["function"]["arguments"]) == arguments
    assert "files__read" in body["messages"][2]["content"]
    assert offered(body) == [name] + ["files__read"] * (tool is FINDER)
    assert refusal("openai", "gpt-4.1", body) is None


def test_a_deferred_tool_that_was_found_is_named_and_can_be_called():
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "ledger"}]}
    fields = {
        "tools": [
            {"name": "find", "input_schema": SCHEMA},
            {"name": "ledger", "input_schema": SCHEMA, "defer_loading": True},
            {"type": "bash_20250124", "name": "bash"},
            {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
        ],
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}}]},
            {"role": "user", "content": [found]},
        ],
    }
    body = sent(MESSAGES, fields, "openai")
    assert offered(body) == ["find", "ledger", "bash"] and "ledger" in body["messages"][2]["content"]


def test_a_configuration_update_holds_from_then_on():
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}, "tools": {"add": [READ]}}
    body = sent(RESPONSES, {"input": [*HELLO, update], "reasoning": {"effort": "low"}}, "openai")
    assert (body["reasoning_effort"], offered(body)) == ("high", ["read"])


def test_a_compaction_is_one_item_that_any_target_can_read():
    fields = {"input": [*HELLO, {"type": "compaction_trigger"}], "tools": [READ]}
    body = sent(RESPONSES, fields, "openai")
    assert body["tool_choice"] == "none" and "summary" in body["messages"][-1]["content"]
    (item,) = output(fields, frame({"reasoning_content": "Hm"}) + text("We said ") + text("hello.") + finish() + DONE)
    assert item["type"] == "compaction"
    for dialect in "openai", "anthropic", "gemini", "responses":
        written = json.dumps(sent(RESPONSES, {"input": [item]}, dialect))
        assert "We said hello." in written and "compaction" not in written
    assert documents(answer(RESPONSES, "openai", finish() + DONE, fields))[-1]["type"] == "response.failed"


@pytest.mark.parametrize(
    ("item", "dialect", "words"),
    [
        ({"type": "item_reference", "id": "msg_rawproxy_1_0"}, "openai", "item_reference.*did not store"),
        ({"type": "item_reference", "id": "msg_rawproxy_1_0"}, "responses", "item_reference.*did not store"),
        ({"id": "msg_1"}, "openai", "vendor that made this item_reference"),
        ({"type": "compaction", "encrypted_content": "gAAA"}, "openai", "vendor that made this compaction"),
        ({"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}, "gemini", "file_id: .* this file"),
        ({"type": "computer_call"}, "openai", "its type is computer_call"),
    ],
)
def test_what_only_the_first_vendor_knows_is_refused_by_name_and_type(item, dialect, words):
    with pytest.raises(Refused, match=rf"^input\[1\].*{words}"):
        sent(RESPONSES, {"input": [*HELLO, item]}, dialect)


def test_kimis_id_suits_claude_and_goes_back_to_kimi_as_it_was():
    events = documents(answer(MESSAGES, "openai", calling("read", {}, "functions.read:0")))
    use = events[1]["content_block"]
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "Found"}
    fields = {"messages": [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]}
    assert refusal("anthropic", "claude-opus-5", sent(MESSAGES, fields, "anthropic", "claude-opus-5")) is None
    assert sent(MESSAGES, fields, "openai", "kimi-k2.5")["messages"][2]["tool_call_id"] == "functions.read:0"
    again = documents(answer(MESSAGES, "openai", calling("read", {}, "functions.read:0"), fields))
    assert again[1]["content_block"]["id"] != use["id"]


@pytest.mark.parametrize("call_id", ["call_1", "a-b", "a.b-2e%41", "汉:0", "a|b c"])
def test_escaping_an_id_can_be_undone(call_id):
    assert unescape_id(escape_id(call_id)) == call_id


def thinking(index, words, signature):
    deltas = [{"type": "thinking_delta", "thinking": words}, {"type": "signature_delta", "signature": signature}]
    start = named("content_block_start", index=index, content_block={"type": "thinking", "thinking": ""})
    pieces = b"".join(named("content_block_delta", index=index, delta=delta) for delta in deltas)
    return start + pieces + named("content_block_stop", index=index)


def test_thinking_goes_back_in_its_order_to_its_own_vendor_alone():
    said = named("content_block_start", index=1, content_block={"type": "text", "text": "So"})
    concluded = named("content_block_start", index=3, content_block={"type": "text", "text": "Yes"})
    stream = thinking(0, "", "one") + said + thinking(2, "Hm", "two") + concluded + named("message_stop")
    items = documents(answer(RESPONSES, "anthropic", stream, vendor="anthropic"))[-1]["response"]["output"]
    fields = {"input": [*HELLO, *items, *HELLO]}
    blocks = sent(RESPONSES, fields, "anthropic", vendor="anthropic")["messages"][1]["content"]
    assert [(each.get("thinking"), each.get("signature")) for each in blocks] == [
        ("", "one"),
        (None, None),
        ("Hm", "two"),
        (None, None),
    ]
    assert "signature" not in json.dumps(sent(RESPONSES, fields, "anthropic", vendor="minimax"))


def test_a_signature_whose_label_names_no_vendor_is_still_read():
    turn = {"role": "assistant", "content": "So", "reasoning_content": "Hm"}
    turn["reasoning_details"] = [{"data": "rawproxy_anthropic:one~2"}]
    body = sent(CHAT, {"messages": [*HELLO, turn, *HELLO]}, "anthropic", vendor="anthropic")
    assert body["messages"][1]["content"][0] == {"type": "thinking", "thinking": "Hm", "signature": "one"}


@pytest.mark.parametrize("state", ["", "[", "[{}]", '[{"type": 1}, {}]', "[{}, {}]", "[" * 5000, "\ud83d"])
def test_a_sealed_record_that_was_tampered_with_is_ignored(state):
    for dialect, kind in ("anthropic", "anthropic-tool"), ("gemini", "google-tool"):
        turn = [
            {"type": "reasoning", "encrypted_content": tag_signature(kind, state)},
            {"role": "assistant", "content": "So"},
        ]
        assert sent(RESPONSES, {"input": [*HELLO, *turn]}, dialect) == sent(
            RESPONSES, {"input": [*HELLO, turn[1]]}, dialect
        )


def test_a_tool_that_openai_found_keeps_its_name():
    call = {"type": "function_call", "call_id": "a", "name": "read", "namespace": "read", "arguments": "{}"}
    body = sent(RESPONSES, {"input": [*HELLO, call], "tools": [READ]}, "openai")
    assert body["messages"][1]["tool_calls"][0]["function"]["name"] == "read"


@pytest.mark.parametrize(
    ("reason", "ending"),
    [("STOP", "completed"), ("ESCALATION", "incomplete"), ("IMAGE_SAFETY", "incomplete"), ("UNHEARD_OF", "failed")],
)
def test_only_geminis_stop_is_a_proper_end(reason, ending):
    stream = sse({"candidates": [{"content": {"parts": [{"text": "So"}]}, "finishReason": reason}]})
    assert documents(answer(RESPONSES, "gemini", stream))[-1]["type"] == f"response.{ending}"
