"""An agent's request for a server that has copied only part of the agent's API, or whose chat template is narrow."""

import json

import pytest

from rawproxy.routing.repairs import worth_trying
from tests.llm.adapt.worn import PATH, WAYS_IN, from_letters, profile_of, request_in
from tests.llm.drive import HELLO

PATCH = {"type": "custom", "name": "apply_patch"}
NAMESPACE = {
    "type": "namespace",
    "name": "agents",
    "tools": [{"type": "function", "name": "spawn", "parameters": PATH}],
}
CODEX = {"input": HELLO, "tools": [PATCH, NAMESPACE, {"type": "web_search"}], "store": False}


def after_refusal(api, body, words, status=400, model="house-model"):
    """The request that is sent next, or None."""
    profile = profile_of(api, "")
    call = WAYS_IN[api].parse(json.dumps({"model": model} | body).encode(), {})
    first = call.prepare({api: profile}, model, frozenset(), False)
    for repair in worth_trying(profile.errors.classify(status, {"error": {"message": words}}), may_be_plain=True):
        outbound = call.prepare({api: profile}, model, frozenset(), False, repairs=[repair])
        if outbound.body != first.body:
            return json.loads(outbound.body) | {"adapted": outbound.adapted}
    return None


@pytest.mark.parametrize(
    ("words", "keeps_search"),
    [
        ('Only `type:"function"` tools are supported on this endpoint.', False),
        ("Unsupported Responses tool type: web_search", False),
        ("Unsupported Responses tool type: custom", True),
        ("malformed request: unknown tool type", True),
        ("tools[1].type: unknown variant `namespace`, expected one of `function`, `web_search`", True),
        ("请求无效", True),
    ],
)
def test_codexs_tools_become_plain_functions(words, keeps_search):
    sent = after_refusal("responses", CODEX, words)
    names = [tool.get("name") or tool["type"] for tool in sent["tools"]]
    assert names == ["web_search"] * keeps_search + ["apply_patch", "agents__spawn"]
    assert "basic_form" in sent["adapted"]


def test_words_that_no_rule_knows_do_not_flatten_a_request_for_the_apis_own_maker():
    assert after_refusal("responses", CODEX, "No.", model="gpt-5.6-sol") is None


def test_a_request_that_cannot_be_translated_stays_as_it_is():
    assert after_refusal("responses", CODEX | {"previous_response_id": "resp_1"}, "unknown tool type") is None


@pytest.mark.parametrize("words", ['content[0] type "tool_reference" is not supported', "No."])
def test_claude_codes_tool_reference_becomes_text(words):
    body = request_in("anthropic", from_letters("U C R"))
    body["messages"][-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "read"}]
    result = after_refusal("anthropic", body, words)["messages"][-1]["content"][0]
    assert result["content"] == [{"type": "text", "text": "These tools are now available: read."}]


def test_anthropics_blocks_inside_chat_become_chats_own():
    body = request_in("anthropic", from_letters("U C R"))
    sent = after_refusal("openai", body, "Missing required parameter: 'tools[0].type'.", model="gpt-4.1")
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "tool"]
    assert sent["tools"][0]["function"]["parameters"] == PATH


def test_a_500_for_broken_arguments_in_the_history_is_repaired():
    pieces = from_letters("U C R")
    pieces[1].text = '{"a'
    sent = after_refusal("openai", request_in("openai", pieces), "Failed to parse tool call arguments as JSON: x", 500)
    assert json.loads(sent["messages"][2]["tool_calls"][0]["function"]["arguments"]) == {"raw_arguments": '{"a'}


def test_parallel_calls_take_turns_where_the_template_has_room_for_one():
    body = request_in("openai", from_letters("U C1 C2 R2 R1 U"))
    turns = after_refusal("openai", body, "This model only supports single tool-calls at once!")["messages"][2:-1]
    ids = [turn.get("tool_call_id") or [call["id"] for call in turn["tool_calls"]] for turn in turns]
    assert ids == [["call00002"], "call00002", ["call00001"], "call00001"]


def test_a_copy_of_anthropics_api_gets_the_thinking_that_it_wants_back():
    words = "The reasoning_content in the thinking mode must be passed back to the API."
    sent = after_refusal("anthropic", request_in("anthropic", from_letters("U C R")), words)
    assert [block["type"] for block in sent["messages"][1]["content"]] == ["thinking", "tool_use"]


def test_an_empty_list_of_tools_goes_with_its_choice():
    sent = after_refusal(
        "openai", {"messages": HELLO, "tools": [], "tool_choice": "auto"}, "`tools` must not be an empty array"
    )
    assert (sent.keys(), sent["adapted"]) == ({"model", "messages", "adapted"}, ["void_fields"])
