"""What we write for a client has every field that its API's published schema requires."""

import json
import re

import anthropic.types
import openai.types.chat
import openai.types.responses
import openresponses_types

from tests.llm.drive import CHAT, MESSAGES, RESPONSES, answer, documents
from tests.support import captures
from tests.support.vendor import DONE, frame, sse, text

ANSWERS = [name for name in captures.names() if not re.search("http-|error|broken|two-|generate|cumulative", name)]
# The Open Responses specification has no items for tools that a vendor runs.
SERVER_TOOLS = re.compile("server-tool|code-execution|grounding|web-search")
CALL = frame({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "read", "arguments": "{}"}}]})
SPECIFIED_EVENTS = {
    value.value: kind
    for name, kind in vars(openresponses_types.types).items()
    if name.endswith("StreamingEvent")
    for value in kind.model_fields["type"].annotation
}


def translations(path, own_dialect, stream):
    for capture in map(captures.load, ANSWERS):
        if capture.dialect != own_dialect:
            yield capture.name, answer(path, capture.dialect, capture.body, {"stream": stream})


def test_responses_meet_the_open_responses_specification_and_the_sdks_types():
    for name, written in translations(RESPONSES, "responses", stream=True):
        events = documents(written)
        openai.types.responses.Response.model_validate(events[-1]["response"])
        for event in events if not SERVER_TOOLS.search(name) else ():
            SPECIFIED_EVENTS[event["type"]].model_validate(event)


def test_a_failed_response_meets_the_specification():
    events = documents(answer(RESPONSES, "openai", text("Hi") + sse({"error": {"message": "on fire"}})))
    assert events[-1]["type"] == "response.failed"
    for event in events:
        SPECIFIED_EVENTS[event["type"]].model_validate(event)


def test_chat_completions_are_of_the_sdks_type():
    for _, written in translations(CHAT, "openai", stream=False):
        completion = json.loads(written)
        openai.types.chat.ChatCompletion.model_validate(completion)
        assert completion["choices"][0].keys() >= {"logprobs", "finish_reason"}
        assert completion["choices"][0]["message"].keys() >= {"content", "refusal"}


def test_messages_are_of_the_sdks_type():
    for _, written in translations(MESSAGES, "anthropic", stream=False):
        anthropic.types.Message.model_validate(json.loads(written))


def test_a_message_has_the_fields_that_may_be_null():
    """Python's SDK gives these a default, but the schema requires them, and so do the SDKs of other languages."""
    body = text("Hi") + CALL + DONE
    message = json.loads(answer(MESSAGES, "openai", body, {"stream": False}))
    start, *_, ending, _ = documents(answer(MESSAGES, "openai", body))
    for each in message, start["message"]:
        assert each.keys() >= {"container", "stop_details", "stop_reason", "stop_sequence"}
        assert each["usage"].keys() >= {"cache_creation", "inference_geo", "output_tokens_details", "service_tier"}
    assert (message["content"][0]["citations"], message["content"][1]["caller"]) == (None, {"type": "direct"})
    assert ending["delta"].keys() >= {"container", "stop_details", "stop_reason", "stop_sequence"}
    assert ending["usage"].keys() >= {"input_tokens", "output_tokens_details", "server_tool_use"}


def test_a_response_repeats_the_requests_settings():
    tool = {"type": "function", "name": "read", "parameters": {"type": "object"}}
    same = {
        "instructions": "Be brief",
        "temperature": 0,
        "store": False,
        "metadata": {"a": "b"},
        "max_output_tokens": 99,
    }
    same |= {"tool_choice": "required", "parallel_tool_calls": False}
    fields = same | {"tools": [tool], "reasoning": {"effort": "low"}, "text": {"verbosity": "low"}}
    events = documents(answer(RESPONSES, "openai", CALL + DONE, fields))
    for response in events[0]["response"], events[-1]["response"]:
        openresponses_types.ResponseResource.model_validate(response)
        assert {name: response[name] for name in same} == same
        assert response["tools"] == [tool | {"description": None, "strict": False}]
        assert response["reasoning"] == {"effort": "low", "summary": None}
        assert response["text"] == {"format": {"type": "text"}, "verbosity": "low"}
    assert (events[0]["response"]["completed_at"], events[-1]["response"]["completed_at"]) == (None, 1)


def test_a_client_that_sent_functions_gets_a_function_call():
    body = sse({"candidates": [{"content": {"parts": [{"functionCall": {"name": "read"}}]}, "finishReason": "STOP"}]})
    fields = {"functions": [{"name": "read"}]}
    (choice,) = json.loads(answer(CHAT, "gemini", body, fields | {"stream": False}))["choices"]
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (
        {"name": "read", "arguments": "{}"},
        "function_call",
    )
    choices = [chunk["choices"][0] for chunk in documents(answer(CHAT, "gemini", body, fields))[1:]]
    assert [each["delta"].get("function_call") or each["finish_reason"] for each in choices] == [
        {"name": "read", "arguments": ""},
        {"arguments": "{}"},
        "function_call",
    ]
