"""The shipped traits and rules against what vendors were recorded doing, and an operator's own."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from rawproxy.config import models, repairs
from rawproxy.config.loader import ConfigError
from rawproxy.llm.adapt.fit import fit
from rawproxy.llm.adapt.rules import repaired
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.traits import Traits
from tests.support import recorded
from tests.support.strict import refusal

# These add a stand-in that some of a vendor's models need, and forbid nothing.
STAND_INS = {"reasoning_content", "signature"}
# By line of refusals.jsonl. The rest are AUTH_FAILED.
RECORDED = {
    "MODEL_NOT_FOUND": [4, 5, 6, 10, 24, 28, 37, 39, 58, 67, 71, 76, 77, 80, 85],
    "QUOTA_EXCEEDED": [7, 49, 51],
    "CONTEXT_TOO_LONG": [18, 19, 20],
    "UPSTREAM_ERROR": [48, 50, 56, 65],
    "BAD_REQUEST": [25, 64, 74, 86],
    "repaired": [3, 9, 22, 27, 29, 32, 41, 45, 52, 53, 75],
    "moves on": [30, 31, 33, 34, 36, 40, 42, 43, 44, 47, 54, 55, 59, 60, 61, 62, 63, 68, 69, 70, 72, 81, 82, 83],
}


def shipped(model, dialect="openai", vendor=""):
    return models.model_table(dialect, vendor, {}, {}).traits(model)


def changes(call, traits):
    """Fits a recorded request in place."""
    written = Written("", call.request)
    fit(written, call.dialect, traits)
    return written.adapted


def test_no_trait_forbids_what_a_vendor_was_recorded_accepting():
    for call in recorded.requests():
        traits = shipped(call.model, call.dialect, call.vendor)
        assert set(changes(call, traits)) <= STAND_INS, (call.name, call.model)


def test_no_trait_denies_a_medium_or_logprobs_that_a_vendor_was_recorded_taking():
    marks = {"image": '"image_url"', "audio": '"input_audio"', "video": '"video_url"', "document": '"file_data"'}
    for call in recorded.requests():
        traits, body = shipped(call.model, call.dialect, call.vendor), json.dumps(call.request)
        assert all(traits.takes(medium) for medium, mark in marks.items() if mark in body), call.name
        assert traits.logprobs or not call.request.get("logprobs"), call.name


def test_every_recorded_refusal_gets_its_code_and_is_repaired_or_moves_on():
    table = ErrorTable(rules=repairs.rules_with(None))
    expected = {f"refusals:{line}": outcome for outcome, lines in RECORDED.items() for line in lines}
    for call in recorded.refusals():
        failure = table.classify(call.status, json.loads(call.body or "null"), call.body)
        outcome = "moves on" if failure.moves_on else failure.code
        if failure.repair and changes(call, repaired(Traits(), [failure.repair])):
            outcome = "repaired"
            assert refusal(call.dialect, call.model, call.request, call.vendor) is None, call.name
        assert outcome == expected.get(call.name, "AUTH_FAILED"), (call.name, failure)
        assert outcome.isupper() or failure.code == "BAD_REQUEST"


@pytest.mark.parametrize(
    ("message", "traits"),
    [
        ("max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=8192.", {"max_output": 2048}),
        (
            "However, you requested 32000 output tokens and your prompt contains at least 769 input",
            {"max_output": 8000},
        ),
        ("However, you requested 0 output tokens and your prompt contains at least 32769 input tokens", None),
        ("input length and `max_tokens` exceed context limit: 190000 + 21333 > 200000", {"max_output": 10000}),
        ("The maximum tokens you requested exceeds the model limit of 8192.", {"max_output": 8192}),
        ("`max_tokens` must be less than or equal to `16384`, the maximum value", {"max_output": 16384}),
        ('tool_choice: type "tool" and "any" are not supported for this model.', {"forced_tool": "never"}),
        (
            "'minimal' is not a supported thinking level. Allowed values are: medium, low.",
            {"efforts": ("low", "medium")},
        ),
        ("developer is not one of ['system', 'assistant', 'user', 'tool']", {"turns": ("no_developer",)}),
        ("Argument not supported on this model: stop", {"refuses": ("stop",)}),
        ("Argument not supported: presencePenalty", {"refuses": ("presence_penalty",)}),
        ("Argument not supported: tools", None),
        ("Argument not supported on this model: reasoningEffort", {"reasoning": "none"}),
        ("Model grok-4 does not support parameter presencePenalty.", {"refuses": ("presence_penalty",)}),
        ("Unsupported parameter: 'reasoning.summary'", {"refuses": ("summary",)}),
        ("messages.0.content.1.tool_use.id: String should match pattern", {"call_id": "[A-Za-z0-9_-]{1,64}"}),
        ("Invalid 'messages[2].tool_call_id': string too long. Expected maximum length 40", {"call_id": ".{1,40}"}),
        ("Unsupported parameter: 'messages' is not supported with this model.", None),
        ("supports at most 99999999999999999999 completion tokens", None),
        ("max_tokens (128000) exceeds the model's maximum output tokens (8192)", {"max_output": 8192}),
        ("max_output_tokens is too large: 128000. The maximum is 16,384.", {"max_output": 16384}),
        ("max_tokens must be between 1 and 8192", {"max_output": 8192}),
        ("max_tokens cannot exceed 8192", {"max_output": 8192}),
        ("max_tokens must be less than 4097", {"max_output": 4096}),
        ("max_tokens exceeds the context limit of 8192", None),
        ("Requests with max_tokens > 4096 must have stream=true", None),
        ("`inputs` tokens + `max_new_tokens` must be <= 8193. Given: 193 `inputs` tokens", {"max_output": 8000}),
        ("Unsupported parameter: max_tokens. Use max_completion_tokens instead.", {"max_completion_tokens": True}),
        ("Unknown parameter: `seed`", {"refuses": ("seed",)}),
        ("The parameter `top_k` is not allowed", {"refuses": ("top_k",)}),
        ("This user is not allowed", None),
        ("Unrecognized request argument supplied: thinking", {"refuses": ("thinking",)}),
        ("Unknown parameter: 'thinking.display'", {"refuses": ("display",)}),
        ("Unknown parameter: 'thinking.style'", None),
        ("Unknown parameter: 'messages[0].content[0].cache_control'.", {"refuses": ("cache_control",)}),
        ("temperature must be between 0 and 1", {"max_temperature": 1}),
        ("reasoning_effort must be low or high, got 'medium'", {"efforts": ("low", "high")}),
        ("Only one system message is allowed", {"turns": ("system_first",)}),
        ("Invalid schema for function 'f': 'uri' is not a valid format.", {"strict_keywords": ("format",)}),
        ("Corrupted thought signature.", {"signatures": False}),
        ("The encrypted content for item rs_1 could not be verified.", {"signatures": False}),
    ],
)
def test_what_other_refusals_reveal(message, traits):
    repair = ErrorTable(rules=repairs.rules_with(None)).classify(400, {"message": message}).repair
    assert (repair and dict(repair.traits)) == traits


@pytest.mark.parametrize(
    ("model", "reasoning", "max_output"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "budget", 64000),
        ("anthropic/claude-haiku-4.5", "budget", 64000),
        ("claude-opus-4@20250514", "budget", 32000),
        ("Claude-3-5-Haiku-latest", "none", 8192),
        ("claude-next", "adaptive", 128000),
        ("openai.gpt-5.5", "effort", 128000),
        ("models/gemini-2.5-pro", "budget", 65536),
        ("unheard-of", None, None),
    ],
)
def test_a_model_is_known_under_any_vendors_name_for_it(model, reasoning, max_output):
    assert (shipped(model).reasoning, shipped(model).max_output) == (reasoning, max_output)


def test_each_trait_can_be_set_and_is_explained():
    explained = Path(models.__file__).with_suffix(".yaml").read_text().partition("\nforms:")[0]
    for trait in fields(Traits):
        assert trait.name in models._READERS and trait.name in explained


def provider(settings):
    return f"providers:\n  p:\n    vendor: vllm\n    {settings}\nroutes: [{{model: m, to: p}}]"


def test_the_most_specific_entry_wins_over_the_shipped_ones(load):
    entries = '{"Qwen/Big": {MAX_OUTPUT: "32,000"}, "qwen/*": {max_output: 8192, turns: null, think_tags: yes}}'
    table = load(provider(f"models: {entries}")).providers["p"].dialects["openai"].profile.models
    big, small = table.traits("Qwen/Big"), table.traits("Qwen/Small")
    assert (big.max_output, small.max_output, big.turns, big.think_tags) == (32000, 8192, (), True)
    assert big.continuation == "continue_final_message"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("models: {a: {max_ouptut: 1}}", "did you mean `max_output`"),
        ("models: {a: {max_output: lots}}", "a whole number"),
        ("models: {a: {max_output: 0}}", "a whole number"),
        ("models: {a: {turns: [system_frist]}}", "did you mean `system_first`"),
        ("models: {a: {refuses: [messages]}}", "optional fields"),
        ("models: {a: {call_id: '[a'}}", "a regular expression"),
        ("models: {a: 8192}", "a mapping"),
        ("models: [a, b]", "a mapping"),
        ("models: {max_output: 8192}", "under a model's pattern"),
        ("repairs: [{when: no}]", "does nothing"),
        ("repairs: [{set: {max_output: 1}}]", "`when` is missing"),
        ("repairs: [{when: '(?P<max_outpt>.)'}]", "did you mean `max_output`"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, settings, problem):
    with pytest.raises(ConfigError, match=r":\d+: ") as caught:
        load(provider(settings))
    assert problem in str(caught.value) and ":4: " in str(caught.value)
