"""Requests in old or loose forms, and what particular vendors want of a translation."""

import base64
import json

import pytest

from rawproxy.llm.errors.failure import Refused
from tests.llm.adapt.worn import PATH, tries
from tests.llm.drive import CHAT, HELLO, MESSAGES, RESPONSES, answer, call_to, outbound, sent
from tests.support.strict import refusal
from tests.support.vendor import DONE, finish, frame

JPEG = base64.b64encode(b"\xff\xd8\xff\xe0 and so on").decode()
NOTES = base64.b64encode(b"# Notes").decode()


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def test_chats_old_functions_cross_and_their_call_comes_back_in_that_form():
    called = {"role": "assistant", "content": None, "function_call": {"name": "read", "arguments": '{"path":"a"}'}}
    messages = [*HELLO, *[called, {"role": "function", "name": "read", "content": "Found"}] * 2]
    fields = {
        "messages": messages,
        "functions": [{"name": "read", "parameters": PATH}],
        "function_call": {"name": "read"},
    }
    out = outbound(call_to(CHAT, fields), "anthropic", "claude-haiku-4-5")
    body = json.loads(out.body)
    assert refusal("anthropic", "claude-haiku-4-5", body) is None and "history" not in out.adapted
    assert (body["tool_choice"]["name"], body["tools"][0]["input_schema"]) == ("read", PATH)
    line = {"message": {"tool_calls": [{"function": {"name": "read", "arguments": {"path": "b"}}}]}, "done": True}
    whole = answer(
        CHAT, "ollama", json.dumps(line).encode() + b"\n", fields | {"stream": False, "function_call": "auto"}
    )
    choice = json.loads(whole)["choices"][0]
    assert (choice["message"]["function_call"]["name"], choice["finish_reason"]) == ("read", "function_call")


@pytest.mark.parametrize(
    ("stated", "data"),
    [("image/jpg", "AAAA"), ("IMAGE/JPEG", "AAAA"), ("image/png", JPEG), ("application/octet-stream", JPEG)],
)
def test_an_image_goes_under_its_real_type(stated, data):
    fields = user({"type": "image_url", "image_url": {"url": f"data:{stated};base64,{data}"}})
    assert sent(CHAT, fields, "gemini")["contents"][0]["parts"][0]["inlineData"]["mimeType"] == "image/jpeg"


def test_a_file_of_no_telling_type_goes_by_its_name():
    file = {"filename": "notes.md", "file_data": f"data:application/octet-stream;base64,{NOTES}"}
    (block,) = sent(CHAT, user({"type": "file", "file": file}), "anthropic")["messages"][0]["content"]
    assert block["source"]["data"] == "# Notes"


def test_one_codex_agents_task_for_another_crosses_unless_it_really_is_encrypted():
    def task(text):
        content = [{"type": "encrypted_content", "encrypted_content": text}]
        return {"input": [{"type": "agent_message", "author": "/root", "content": content}]}

    assert sent(RESPONSES, task("Read a.txt."), "openai")["messages"][0]["content"].endswith("Read a.txt.")
    with pytest.raises(Refused, match="encrypted_content"):
        sent(RESPONSES, task("gAAAAABo1x_y-z=="), "openai")


def test_openrouters_signature_returns_through_a_messages_client_to_openrouter_alone():
    detail = {"type": "reasoning.encrypted", "data": "c2ln", "id": "c1", "format": "google-gemini-v1", "index": 0}
    call = {"index": 0, "id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    stream = frame({"reasoning_details": [detail], "tool_calls": [call]}) + finish("tool_calls") + DONE
    content = json.loads(answer(MESSAGES, "openai", stream, {"stream": False}, vendor="openrouter"))["content"]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Found"}
    fields = {"messages": [*HELLO, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]}
    turn = sent(MESSAGES, fields, "openai", "google/gemini-3.5-flash", vendor="openrouter")["messages"][1]
    assert turn["reasoning_details"] == [detail]
    assert "reasoning_details" not in sent(MESSAGES, fields, "openai", vendor="groq")["messages"][1]


@pytest.mark.parametrize("vendor", ["vllm", "sglang"])
def test_thinking_that_is_disabled_reaches_a_self_hosted_server(vendor):
    assert sent(MESSAGES, {"thinking": {"type": "disabled"}}, "openai", vendor=vendor)["reasoning_effort"] == "none"
    assert "reasoning_effort" not in sent(MESSAGES, {}, "openai", vendor=vendor)


@pytest.mark.parametrize(
    ("model", "effort", "fields"),
    [
        ("us.openai.gpt-5.6-sol", "low", {"reasoning": {"effort": "low"}}),
        ("us.openai.gpt-5.6-sol", "none", {"reasoning": {"effort": "none"}}),
        ("openai.gpt-oss-120b-1:0", "low", {"reasoning_effort": "low"}),
    ],
)
def test_each_of_openais_models_at_bedrock_gets_its_own_field_for_effort(model, effort, fields):
    body = sent(CHAT, {"reasoning_effort": effort}, "bedrock", model, vendor="bedrock")
    assert body["additionalModelRequestFields"] == fields


def test_nova_at_its_highest_effort_gets_no_output_limit():
    body = sent(CHAT, {"reasoning_effort": "high"}, "bedrock", "us.amazon.nova-2-lite-v1:0", vendor="bedrock")
    assert "inferenceConfig" not in body


@pytest.mark.parametrize(("model", "blocks"), [("us.openai.gpt-5.6-sol", 2), ("anthropic.claude-haiku-4-5", 1)])
def test_a_results_image_goes_beside_it_where_it_is_refused_inside(model, blocks):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": JPEG}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]}
    fields = {"messages": [*HELLO, call, result], "tools": [{"name": "look", "input_schema": PATH}]}
    body = sent(MESSAGES, fields, "bedrock", model, vendor="bedrock")
    assert refusal("bedrock", model, body) is None and JPEG in json.dumps(body)
    assert len([block for block in body["messages"][2]["content"] if "cachePoint" not in block]) == blocks


CURSORS = {
    "messages": [
        *HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {"path": "a"}}]},
        user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Found"}]})["messages"][
            0
        ],
    ],
    "tools": [{"name": "read", "input_schema": PATH}],
    "tool_choice": {"type": "auto"},
}


def test_anthropics_blocks_and_tools_inside_chat_mean_what_they_do_there():
    assert sent(CHAT, CURSORS | {"max_tokens": 4000}, "gemini") == sent(MESSAGES, CURSORS, "gemini")


def test_chats_nested_tool_and_image_inside_responses_mean_what_they_do_there():
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    tools = {"tools": [{"type": "function", "function": {"name": "read", "parameters": PATH}}]}
    assert sent(RESPONSES, {"input": user(image)["messages"]} | tools, "gemini") == sent(
        CHAT, user(image) | tools, "gemini"
    )


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, {"type": "enabled", "budget_tokens": 2000}),
        ({"enable_thinking": True, "thinking_budget": 3000}, {"type": "enabled", "budget_tokens": 3000}),
        ({"reasoning": {"max_tokens": 5000}}, {"type": "enabled", "budget_tokens": 5000}),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, {"type": "disabled"}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"type": "disabled"}),
        ({"reasoning_effort": "auto"}, None),
    ],
)
def test_other_vendors_switches_for_reasoning_are_heard_in_chat(fields, thinking):
    assert sent(CHAT, fields, "anthropic", "claude-haiku-4-5").get("thinking") == thinking


def test_settings_that_mean_nothing_are_not_set():
    assert sent(CHAT, {"max_tokens": -1, "stop": ""}, "gemini")["generationConfig"] == {}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
        {"stream_options": {"include_usage": True}},
    ],
)
def test_the_plain_form_has_no_field_that_says_nothing(fields):
    last = tries("openai", {"messages": HELLO, "stop": None} | fields, ("openai", "openai", "gpt-4.1"))[-1]
    assert json.loads(last.body).keys() <= {"model", "messages", "stop"}


def test_the_plain_form_has_each_tool_once():
    body = {"messages": HELLO, "max_tokens": 9, "tools": [{"name": "read", "input_schema": PATH}] * 2}
    assert len(json.loads(tries("anthropic", body, ("anthropic", "anthropic", "claude-opus-5"))[-1].body)["tools"]) == 1
