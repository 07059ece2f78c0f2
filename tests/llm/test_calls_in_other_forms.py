"""Calls from servers that keep a signature in a place of their own, or that take a custom tool for a function."""

import json

import pytest

from rawproxy.llm.formats.chat.signatures import PLACES, signature_slot
from rawproxy.llm.formats.responses.custom_calls import response_with_custom_calls
from rawproxy.llm.formats.responses.whole import events_of
from tests.llm.drive import HELLO, MESSAGES, RESPONSES, answer, documents, named, sent
from tests.support.vendor import DONE, finish, frame

CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}


@pytest.mark.parametrize("kind", PLACES)
def test_a_signature_goes_back_to_where_it_came_from(kind):
    signed = CALL | signature_slot("SIGNED", kind)
    body = frame({"tool_calls": [signed]}) + finish() + DONE
    message = json.loads(answer(MESSAGES, "openai", body, {"stream": False}, model="gemini-3-pro"))
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "x"}]}
    history = {"messages": [*HELLO, {"role": "assistant", "content": message["content"]}, result]}
    assert sent(MESSAGES, history, "openai", "gemini-3-pro")["messages"][1]["tool_calls"] == [signed]
    assert "SIGNED" not in str(sent(MESSAGES, history, "openai", "gpt-4.1"))


def response(name, arguments):
    call = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": name, "arguments": arguments}
    return {"id": "resp_1", "object": "response", "status": "completed", "output": [call]}


def relayed(whole):
    tools = [{"type": "custom", "name": "patch"}, {"type": "function", "name": "read"}]
    body = b"".join(named(event.pop("type"), **event) for event in events_of(whole))
    return documents(answer(RESPONSES, "responses", body, {"tools": tools}))


@pytest.mark.parametrize("arguments", ['{"input":"a\\nb"}', '{"diff":"a\\nb"}', "a\nb"])
def test_a_custom_tool_that_is_called_as_a_function_gets_its_own_kind_of_call(arguments):
    item = {"type": "custom_tool_call", "id": "fc_1", "call_id": "c", "name": "patch", "input": "a\nb"}
    *_, added, delta, _, done, last = events = relayed(response("patch", arguments))
    assert (added["item"], delta["delta"], done["item"]) == (item | {"input": ""}, "a\nb", item)
    assert "function_call" not in str(events)
    document = response_with_custom_calls(json.dumps(response("patch", arguments)).encode(), {"patch"})
    assert last["response"]["output"] == json.loads(document)["output"] == [item]


def test_a_real_functions_call_is_left_alone():
    assert relayed(response("read", "{}")) == events_of(response("read", "{}"))
