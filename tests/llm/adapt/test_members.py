"""A refusal that names a member of a turn or a tool has it left out, unless the model would have heard it."""

import json

import pytest

from rawproxy.config.repairs import rules_with
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.profile import Profile
from tests.llm.drive import CHAT, MESSAGES, RESPONSES, call_to

ERRORS = ErrorTable(rules=rules_with(None))

CALL = {"id": "c", "type": "function", "index": 0, "function": {"name": "f", "arguments": "{}"}}
HISTORY = [
    {"role": "user", "content": "Hi", "name": "ann"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "novel": {"a": 1}},
    {"role": "tool", "tool_call_id": "c", "content": "x"},
]


def after_refusal(path, fields, dialect, words):
    """The body that is sent once a vendor has refused the request in these words."""
    repair = ERRORS.classify(400, {"error": {"message": words}}).repair
    out = call_to(path, fields).prepare(
        {dialect: Profile(ERRORS)}, "m", frozenset(), False, repairs=[repair] * bool(repair)
    )
    return json.loads(out.body)


@pytest.mark.parametrize(
    ("words", "gone"),
    [
        ("messages.1.novel: Extra inputs are not permitted", '"novel"'),
        ("Extra inputs are not permitted, field: 'messages[1].novel'", '"novel"'),
        ("Unknown parameter: 'messages[1].tool_calls[0].index'.", '"index"'),
        (
            "'messages.1' : for 'role:assistant' the following must be satisfied[property 'novel' is unsupported]",
            "novel",
        ),
        ("messages[1]: unknown field `novel`, expected one of `role`, `content`", '"novel"'),
        ("body.messages.0.user.name: Extra inputs are not permitted", '"ann"'),
    ],
)
def test_the_named_member_goes_and_nothing_else(words, gone):
    sent = json.dumps(after_refusal(CHAT, {"messages": HISTORY}, "openai", words))
    kept = [word for word in ('"novel"', '"index"', '"ann"', '"name": "f"', '"Hi"') if word in sent]
    assert (gone in sent, len(kept)) == (False, 4)


@pytest.mark.parametrize("member", ["content", "tool_calls", "tool_call_id", "role"])
def test_what_the_model_hears_is_never_left_out(member):
    words = f"messages.1.{member}: Extra inputs are not permitted"
    assert after_refusal(CHAT, {"messages": HISTORY}, "openai", words)["messages"] == HISTORY


def test_a_field_of_our_own_answer_goes_where_a_server_does_not_know_it():
    use = {"type": "tool_use", "id": "t", "name": "f", "input": {"caller": "kept"}}
    fields = {"messages": [{"role": "assistant", "content": [use | {"caller": {"type": "direct"}}]}]}
    words = "messages.1.content.0.tool_use.caller: Extra inputs are not permitted"
    assert after_refusal(MESSAGES, fields, "anthropic", words)["messages"][0]["content"] == [use]


@pytest.mark.parametrize(
    "words",
    [
        "Invalid 'input[1].id': 'resp_1_msg'. Expected an ID that begins with 'msg'.",
        "Invalid 'input[0].content': array too long. Expected an array with maximum length 0, but got 1 instead.",
        "Item with id 'rs_1' not found. Items are not persisted when `store` is set to false.",
    ],
)
def test_another_vendors_items_lose_their_ids_and_reasoning(words):
    said = {"type": "message", "role": "assistant", "content": "Hi"}
    fields = {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}, said | {"id": "resp_1_msg"}]}
    assert after_refusal(RESPONSES, fields, "responses", words)["input"] == [said]


def test_defaults_are_written_out_for_a_server_that_wants_them():
    sent = after_refusal(RESPONSES, {}, "responses", "Input must be a list")
    assert (sent["instructions"], sent["input"]) == (
        "",
        [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]}],
    )


def test_an_assistants_text_gets_its_own_type():
    fields = {"input": [{"role": "assistant", "content": [{"type": "input_text", "text": "Hi"}]}]}
    words = "Invalid value: 'input_text'. Supported values are: 'output_text' and 'refusal'."
    assert after_refusal(RESPONSES, fields, "responses", words)["input"][0]["content"][0]["type"] == "output_text"


def test_a_turn_of_calls_gets_the_content_that_a_server_requires():
    sent = after_refusal(CHAT, {"messages": HISTORY}, "openai", "body.messages.1.content: Field required")
    assert sent["messages"][1] == HISTORY[1] | {"content": ""}


def test_a_schema_that_is_no_object_goes_under_a_property():
    fields = {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}]}
    words = """schema must be a JSON Schema of 'type: "object"', got 'type: "string"'."""
    schema = after_refusal(CHAT, fields, "openai", words)["tools"][0]["function"]["parameters"]
    assert schema["properties"] == {"input": {"type": "string"}}


def test_an_image_leaves_a_result_that_may_hold_only_text():
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    fields = {"messages": [*HISTORY[:2], HISTORY[2] | {"content": [image]}]}
    words = "Image URLs are only allowed for messages with role 'user', but this message with role 'tool' has one."
    assert after_refusal(CHAT, fields, "openai", words)["messages"][-1]["content"][-1] == image
