"""A translated prompt stays as it was from turn to turn, and is marked where the target needs that."""

import json

import pytest

from rawproxy.llm.formats.registry import DIALECTS
from tests.llm.drive import CHAT, HELLO, MESSAGES, RESPONSES, call_to, outbound, sent, without_marks
from tests.support.strict import refusal

MARK = {"type": "ephemeral"}
LONG = MARK | {"ttl": "1h"}
READ = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
CLAUDE = "claude-haiku-4-5"


def text(words, mark=None):
    return {"type": "text", "text": words} | ({"cache_control": mark} if mark else {})


def marked(value, name="cache_control"):
    """The text, or else the name or type, of each thing that has a mark."""
    if isinstance(value, list):
        return [found for each in value for found in marked(each, name)]
    if not isinstance(value, dict):
        return []
    own = [value.get("text") or value.get("name") or value["type"]] if name in value else []
    return own + marked(list(value.values()), name)


def codex(turns, tools=(READ | {"type": "function"},)):
    items = list(HELLO)
    for at in range(turns):
        items.append({"type": "function_call", "call_id": f"call_{at}", "name": "read", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": f"call_{at}", "output": "Found"})
    return {"instructions": "Be brief.", "input": items, "tools": list(tools)}


def claude_code(nonce, turns):
    """Its last system turn has the mark, and loses it in the next request."""
    messages = []
    for at in range(turns):
        reminder = {"role": "system", "content": [text(f"Reminder {at}", MARK if at == turns - 1 else None)]}
        messages += [{"role": "assistant", "content": "Done"}] * (at > 0) + [*HELLO, reminder]
    system = [text(f"x-anthropic-billing-header: cc_version=2.1.0; cch={nonce};"), text("Be brief.", MARK)]
    return {"system": system, "messages": messages}


def test_the_same_parts_are_marked():
    messages = [
        {"role": "system", "content": [text("Rules", LONG), text("Today")]},
        {"role": "user", "content": [text("Book", MARK), text("Question")]},
    ]
    body = sent(CHAT, {"messages": messages}, "anthropic", CLAUDE)
    assert (body["system"], body["messages"]) == (messages[0]["content"], messages[1:])
    fields = {"system": messages[0]["content"], "messages": messages[1:]}
    assert sent(MESSAGES, fields, "openai", f"anthropic/{CLAUDE}")["messages"] == messages
    for dialect in "openai", "responses":
        assert marked(sent(MESSAGES, fields, dialect, "gpt-5.6-sol"), "prompt_cache_breakpoint") == ["Rules", "Book"]
    for dialect in "openai", "responses", "gemini", "dashscope", "ollama":
        body = sent(MESSAGES, fields, dialect, "other")
        assert body == without_marks(body)


def test_marks_beyond_the_vendors_rules_are_fitted_to_them():
    parts = [text(str(at), LONG if at % 2 else MARK) for at in range(6)] + [text("", MARK)]
    body = sent(CHAT, {"messages": [{"role": "user", "content": parts}]}, "anthropic", CLAUDE)
    assert marked(body) == ["3", "4", "5"]
    assert refusal("anthropic", CLAUDE, body) is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (codex(0, tools=()), []),
        (codex(0), ["Be brief.", "read"]),
        (codex(1), ["Be brief.", "Hello", "tool_result", "read"]),
        (codex(3), ["Be brief.", "tool_result", "tool_result", "read"]),
    ],
)
def test_a_request_with_no_marks_gets_them_on_what_will_come_again(fields, expected):
    body = sent(RESPONSES, fields, "anthropic", CLAUDE)
    assert marked(body) == expected
    assert refusal("anthropic", CLAUDE, body) is None


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if DIALECTS[name].form != "anthropic"])
@pytest.mark.parametrize("model", ["other", "gpt-5.6-sol", "claude-opus-5", "Qwen/Qwen3-32B"])
def test_claude_codes_next_turn_starts_with_the_last(dialect, model):
    if dialect == "custom":
        return
    before, after = (json.dumps(without_marks(sent(MESSAGES, claude_code(at, at), dialect, model))) for at in (1, 2))
    assert "billing" not in after
    assert after.startswith(before[: before.index("Reminder 0")])
    assert after.index("Reminder 0") < after.index("Done") < after.index("Reminder 1")


def test_the_billing_line_alone_is_left_out():
    fields = {"system": "x-anthropic-billing-header: cch=1;\nBe brief."}
    assert sent(MESSAGES, fields, "responses")["instructions"] == "Be brief."
    assert "billing_line_left_out" in outbound(call_to(MESSAGES, fields), "responses").adapted
    assert sent(MESSAGES, fields, "anthropic")["system"] == fields["system"]


def test_a_later_system_message_is_one_where_the_model_takes_that():
    fields = {"messages": [*HELLO, {"role": "system", "content": "Be brief."}]}
    assert sent(CHAT, fields, "anthropic", "claude-opus-5")["messages"][1]["role"] == "system"
    turn = {"role": "user", "content": [text("Hello"), text("<system>\nBe brief.\n</system>")]}
    assert sent(CHAT, fields, "anthropic", CLAUDE)["messages"] == [turn]
