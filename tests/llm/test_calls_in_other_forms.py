"""Calls from servers that keep a signature in a place of their own, or that take a custom tool for a function."""

import json

import pytest

from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.formats.chat.signatures import PLACES, signature_slot
from rawproxy.llm.formats.responses.custom_calls import response_with_custom_calls
from rawproxy.llm.formats.responses.whole import events_of
from rawproxy.llm.stream.document import read_document
from tests.llm.drive import CHAT, HELLO, MESSAGES, RESPONSES, answer, documents, named, sent
from tests.support.vendor import DONE, finish, frame, sse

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


def called(path, body, model="m"):
    tool = {"name": "read", "input_schema": {"type": "object"}}
    tools = [tool] if path == MESSAGES else [{"type": "function", "function": {"name": "read"}}]
    return answer(path, "openai", body, {"tools": tools}, model=model).decode()


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize("name", ["Read", "functions.read:0", " read<|channel|>commentary", "reader"])
def test_an_open_models_call_gets_the_one_name_that_it_can_have_meant(path, name):
    body = frame({"tool_calls": [CALL | {"function": {"name": name, "arguments": "{}"}}]}) + finish() + DONE
    assert f'"name":"{"reader" if name == "reader" else "read"}"' in called(path, body, "gpt-oss-120b")
    assert f'"name":"{name}"' in called(path, body, "gpt-4.1")


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_number_as_an_id_and_arguments_that_are_encoded_twice(path):
    call = {"id": 7, "function": {"name": "read", "arguments": json.dumps('{"a":1}')}}
    written = called(path, frame({"tool_calls": [call]}) + finish() + DONE)
    assert '"id":"7"' in written
    assert r':"{\"a\":1}"' in written


def test_a_response_whose_arguments_are_an_object():
    whole = response("read", {"a": 1})
    message = json.loads(answer(MESSAGES, "responses", json.dumps(whole).encode(), {"stream": False}))
    assert message["content"][0]["input"] == {"a": 1}
    _, document = read_document(json.dumps(whole).encode(), "/responses", ErrorTable())
    assert document["output"][0]["arguments"] == '{"a":1}'


COMPLETION = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "OK"}, "finish_reason": "stop"}]}
CANDIDATES = {"candidates": [{"content": {"parts": [{"text": "OK"}]}, "finishReason": "STOP"}]}


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        ("openai", json.dumps({"success": True, "data": COMPLETION}).encode()),
        ("gemini", sse({"response": CANDIDATES})),
        ("openai", sse({"choices": [{"text": "O"}]}) + sse({"choices": [{"text": "K"}]}) + DONE),
        ("openai", frame({"reasoning": {"content": "a"}}) + frame({"reasoning_text": "b", "content": "OK"}) + DONE),
    ],
)
def test_an_answer_in_an_envelope_or_under_other_names(dialect, body):
    *thoughts, said = json.loads(answer(MESSAGES, dialect, body, {"stream": False}))["content"]
    assert (said["text"], [each["thinking"] for each in thoughts]) == ("OK", ["ab"] if b"reasoning" in body else [])


def test_a_relayed_document_is_taken_out_of_its_envelope():
    body, _ = read_document(json.dumps({"data": COMPLETION}).encode(), "/chat/completions", ErrorTable())
    assert json.loads(body) == COMPLETION


def test_looking_for_a_think_element_does_not_split_the_text():
    deltas = [named("content_block_delta", index=1, delta={"type": "text_delta", "text": each}) for each in "OK"]
    start = named("content_block_start", index=1, content_block={"type": "text", "text": ""})
    body = start + b"".join(deltas) + named("message_delta", delta={"stop_reason": "end_turn"}) + named("message_stop")
    (item,) = json.loads(answer(RESPONSES, "anthropic", body, {"stream": False}, model="glm-5"))["output"]
    assert [part["text"] for part in item["content"]] == ["OK"]
