"""However an agent has worn its history, every vendor answers it. $RAWPROXY_SEEDS asks for a longer run."""

import contextlib
import json
import os
import random

import pytest

from rawproxy.llm.adapt.sound_history import INTERRUPTED
from rawproxy.llm.errors.failure import Refused, Repair
from rawproxy.llm.traits import SCHEMA_RULES, TURN_RULES
from tests.llm.adapt.last_resort import plainest
from tests.llm.adapt.worn import PATH, TARGETS, WAYS_IN, from_letters, request_in, sound, tries, worn
from tests.llm.drive import without_marks
from tests.llm.mutate import mutated

SEEDS = int(os.environ.get("RAWPROXY_SEEDS", 20))
EVERY_WAY = [pytest.param(api, target, id=f"{api}-{'-'.join(target)}") for api in WAYS_IN for target in TARGETS]
KINDS = ["U C U", "U C1 C2 R1", "U R", "R", "U C U A R", "U C R R", "U C U R", "U C R U", "U C", "A", "U C1 C2 R2 R1"]
GPT = TARGETS[0]
ANSWER = {"type": "json_schema", "schema": PATH, "json_schema": {"schema": PATH}}
SETTINGS = {
    "stop": ["a", " "],
    "temperature": 2,
    "tool_choice": {"type": "any"},
    "include": ["x"],
    "response_format": ANSWER,
}
SETTINGS |= {"thinking": {"type": "enabled", "budget_tokens": 9}, "output_config": {"effort": "max", "format": ANSWER}}
SETTINGS |= {"generationConfig": {"thinkingConfig": {"thinkingLevel": "LOW"}, "responseMimeType": "application/json"}}
TRAITS = {"turns": TURN_RULES, "schemas": SCHEMA_RULES, "tool_name": "a", "call_id": "b", "forced_tool": "never"}
TRAITS |= {"signatures": False, "signed_calls": True, "reasoning_content": "require", "json_output": "none"}
TRAITS |= {"max_output": 5, "max_stops": 1, "max_temperature": 1, "min_budget": 1024, "efforts": ("low",), "betas": ()}
TRAITS |= {"reasoning": "adaptive", "refuses": ("encrypted_reasoning", "strict"), "tool_keywords": ("required",)}
EVERY_TRAIT = Repair(tuple(TRAITS.items()))


@pytest.mark.parametrize(("api", "target"), EVERY_WAY)
def test_a_worn_conversation_is_answered_and_all_that_was_said_is_heard(api, target):
    rng = random.Random(f"{api} {target}")
    for pieces in *map(from_letters, KINDS), *(worn(sound(rng, rng.randint(1, 4)), rng) for _ in range(SEEDS)):
        heard = tries(api, request_in(api, pieces), target)[-1].body.decode()
        assert [piece for piece in pieces if piece.kind != "C" and piece.text.strip() not in heard] == []


@pytest.mark.parametrize(("api", "target"), EVERY_WAY)
def test_a_sound_conversation_is_left_alone(api, target):
    body = request_in(api, sound(random.Random(1), 6))
    first = tries(api, body, target)[0]
    assert not {"history", "plain_form", "schema_portable"} & set(first.adapted)
    if api == target[0]:
        expected = body if api == "gemini" else {"model": target[2]} | body
        assert first.body.replace(b" ", b"") == json.dumps(expected).replace(" ", "").encode()


def flat_history(outbound):
    """The blocks of a request's turns in order, as a vendor's cache sees them."""
    body = without_marks(json.loads(outbound.body))
    turns = body.get("messages") or body.get("contents") or body["input"]
    flat = []
    for turn in turns["messages"] if isinstance(turns, dict) else turns:
        content = turn.pop("content", None) or turn.pop("parts", None) or []
        flat += [(turn, block) for block in (content if isinstance(content, list) else [content])] or [turn]
    return flat


@pytest.mark.parametrize(("api", "target"), [way for way in EVERY_WAY if way.values[0] != way.values[1][0]])
def test_a_turns_translation_starts_the_next_ones_however_worn_it_is(api, target):
    rng = random.Random(f"{api} {target}")
    for _ in range(SEEDS // 5):
        pieces = [*worn(sound(rng, 3), rng), *from_letters("U")]
        longer = [*pieces, *from_letters("A C7 R7 U")]  # It adds an even number, so Gemini's calls keep their form.
        before, after = (flat_history(tries(api, request_in(api, each), target)[0]) for each in (pieces, longer))
        assert after[: len(before)] == before


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("U C U", ["<U 0>", "call", INTERRUPTED, "<U 2>"]),
        ("U C U R", ["<U 0>", "call", "<R 3>", "<U 2>"]),
        ("U C R R", ["<U 0>", "call", "<R 2>", '<tool_result call="call00000">\n<R 3>\n</tool_result>']),
        (
            "U C U A R",
            ["<U 0>", "call", INTERRUPTED, "<U 2>", "<A 3>", '<tool_result call="call00000">\n<R 4>\n</tool_result>'],
        ),
    ],
)
@pytest.mark.parametrize(("api", "name"), [("anthropic", "history"), ("openai", "plain_form")])
def test_how_each_kind_is_mended_and_named(api, name, letters, expected):
    last = tries(api, request_in(api, from_letters(letters)), GPT)[-1]
    assert [message["content"] or "call" for message in json.loads(last.body)["messages"][1:]] == expected
    assert name in last.adapted


def test_the_plain_form_keeps_the_fields_that_we_do_not_know():
    body = request_in("openai", from_letters("U C U")) | {"house_option": 1}
    body["messages"][1]["house_tag"] = 2
    body["messages"][2]["tool_calls"][0]["house_tag"] = 3
    sent = json.loads(tries("openai", body, ("openai", "terse", "m"))[-1].body)
    user, assistant = sent["messages"][1:3]
    assert (sent["house_option"], user["house_tag"], assistant["tool_calls"][0]["house_tag"]) == (1, 2, 3)


def test_thinking_is_turned_off_where_compaction_took_the_block_that_it_needs():
    body = request_in("anthropic", from_letters("U C")) | {"max_tokens": 4000}
    body["thinking"] = {"type": "enabled", "budget_tokens": 2000}
    assert json.loads(tries("anthropic", body, TARGETS[8])[-1].body)["thinking"] == {"type": "disabled"}


@pytest.mark.parametrize("stored", [{"previous_response_id": "resp_1"}, {"conversation": "conv_1"}])
def test_a_history_of_which_the_vendor_holds_a_part_is_not_mended(stored):
    body = request_in("responses", from_letters("R")) | stored
    assert "plain_form" not in plainest("responses", body).adapted


@pytest.mark.parametrize("api", WAYS_IN)
def test_no_damage_to_a_request_makes_a_repair_fail(api):
    rng = random.Random(api)
    for _ in range(SEEDS * 20):
        body = request_in(api, worn(sound(rng, 2), rng)) | json.loads(json.dumps(SETTINGS))
        for _ in range(3):
            mutated(body, rng)
        with contextlib.suppress(Refused):
            assert json.loads(plainest(api, body, EVERY_TRAIT).body)
        with contextlib.suppress(Refused):
            assert json.loads(plainest(api, body, EVERY_TRAIT, rng.choice(TARGETS)).body)


@pytest.mark.parametrize("api", WAYS_IN)
def test_the_shortcuts_for_plain_turns_and_sound_histories_change_nothing(api, monkeypatch):
    def outcome(body):
        try:
            outbound = plainest(api, body, Repair(()), TARGETS[-4])
        except Refused as refused:
            return refused.failure
        return outbound.body, outbound.adapted

    rng = random.Random(api)
    bodies = [request_in(api, rng.choice((worn, lambda each, _: each))(sound(rng, 2), rng)) for _ in range(SEEDS * 10)]
    bodies += [mutated(json.loads(json.dumps(body)), rng) for body in bodies]
    quick = list(map(outcome, bodies))
    monkeypatch.setattr("rawproxy.llm.adapt.sound_history._is_plainly_sound", lambda messages: False)
    monkeypatch.setattr("rawproxy.llm.formats.messages.read_request._plain_turn", lambda message: None)
    monkeypatch.setattr("rawproxy.llm.formats.chat.read_request._plain_turn", lambda message: None)
    monkeypatch.setattr("rawproxy.llm.request._plain_tool", lambda spec, schema: None)
    assert quick == list(map(outcome, bodies))
