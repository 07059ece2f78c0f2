"""Each adaptation by itself, on a body in a vendor's form."""

import copy
import json

import pytest

from rawproxy.llm.adapt import turns
from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.adapt.fit import fit
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.traits import TURN_RULES, Traits

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
URL = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
ADAPTIVE = {"display": "summarized", "type": "adaptive"}
OFF = {"type": "disabled"}


def budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


def thinking(**config):
    return {"generationConfig": {"thinkingConfig": config}}


def function(name="read", parameters=PATH, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def calling(name="read", arguments="{}", call_id="c1"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call_id, "content": "ok"}]


def fitted(body, form="openai", **traits):
    written = Written("", json.loads(json.dumps(body)))
    draft = Draft(written, form, Traits(**traits))
    draft.undo = fit(written, form, draft.traits)
    return draft


# fmt: off
FIELDS = [
    ("openai", {"max_output": 10}, {"max_completion_tokens": 99}, {"max_completion_tokens": 10}, "max_tokens"),
    ("ollama", {"max_output": 10}, {"options": {"num_predict": 99}}, {"options": {"num_predict": 10}}, "max_tokens"),
    ("gemini", {"max_output": 10}, {"generation_config": {"max_output_tokens": 99}},
     {"generationConfig": {"maxOutputTokens": 10}}, "max_tokens"),
    ("responses", {"min_output": 16}, {"max_output_tokens": 1}, {"max_output_tokens": 16}, "max_tokens"),
    ("openai", {"max_completion_tokens": True}, {"max_tokens": 9}, {"max_completion_tokens": 9}, "max_tokens_name"),
    ("openai", {"max_completion_tokens": False}, {"max_completion_tokens": 9}, {"max_tokens": 9}, "max_tokens_name"),
    ("openai", {"refuses": ("top_p", "seed")}, {"top_p": 0, "n": 1}, {"n": 1}, "top_p"),
    ("bedrock", {"refuses": ("top_p",)}, {"inferenceConfig": {"topP": 1}}, {"inferenceConfig": {}}, "top_p"),
    ("openai", {"refuses_while_reasoning": ("top_p",), "reasons_by_default": True}, {"top_p": 0.5}, {}, "top_p"),
    ("responses", {"refuses": ("encrypted_reasoning",)}, {"include": ["reasoning.encrypted_content", "x"]},
     {"include": ["x"]}, "encrypted_reasoning"),
    ("anthropic", {"max_temperature": 1}, {"temperature": 1.7}, {"temperature": 1}, "temperature"),
    ("anthropic", {"temperature_or_top_p": True}, {"temperature": 0, "top_p": 1}, {"temperature": 0}, "top_p"),
    ("openai", {"reasoning": "none"}, {"reasoning_effort": "low"}, {}, "reasoning_left_out"),
    ("gemini", {"reasoning": "none"}, thinking(thinkingBudget=9), {"generationConfig": {}}, "reasoning_left_out"),
    ("openai", {"efforts": ("low", "high")}, {"reasoning_effort": "medium"}, {"reasoning_effort": "high"},
     "effort_clamped"),
    ("openai", {"efforts": ("none", "low")}, {"reasoning_effort": "minimal"}, {"reasoning_effort": "low"},
     "effort_clamped"),
    ("gemini", {"efforts": ("low",)}, thinking(thinkingLevel="MINIMAL"), thinking(thinkingLevel="LOW"),
     "effort_clamped"),
    ("gemini", {"reasoning": "budget"}, thinking(thinkingLevel="LOW"), thinking(thinkingBudget=2048), "thinking"),
    ("gemini", {"efforts": ("low",), "min_budget": 128}, thinking(thinkingBudget=0), thinking(thinkingBudget=128),
     "budget_clamped"),
    ("openai", {"reasoning_switch": "thinking"}, {"reasoning_effort": "none"}, {"thinking": OFF}, "reasoning_switch"),
    ("openai", {"reasoning_switch": "enable_thinking", "reasoning": "switch"}, {"reasoning_effort": "low"},
     {"enable_thinking": True}, "reasoning_switch"),
    ("anthropic", {"reasoning": "adaptive"}, {"thinking": budget(5000)},
     {"thinking": ADAPTIVE, "output_config": {"effort": "medium"}}, "thinking"),
    ("anthropic", {"reasoning": "budget"}, {"thinking": ADAPTIVE, "max_tokens": 4000, "messages": []},
     {"thinking": budget(2000), "max_tokens": 4000, "messages": []}, "thinking"),
    ("anthropic", {"efforts": ("low", "high")}, {"thinking": OFF}, {"output_config": {"effort": "low"}}, "thinking"),
    ("anthropic", {"max_output": 8000}, {"thinking": budget(9000), "max_tokens": 10000},
     {"thinking": budget(4000), "max_tokens": 8000}, "max_tokens budget_clamped"),
    ("anthropic", {"forced_tool": "without_reasoning"}, {"thinking": budget(2000), "tool_choice": {"type": "any"}},
     {"thinking": OFF, "tool_choice": {"type": "any"}}, "reasoning_off"),
    ("anthropic", {"forced_tool": "never"}, {"system": "Hi.", "tool_choice": {"type": "tool", "name": "read"}},
     {"system": "Hi.\n\nYou must answer by calling the tool `read`.", "tool_choice": {"type": "auto"}},
     "tool_choice_by_instruction"),
    ("openai", {"prefers_for_tools": "responses"}, {"tools": [function()], "reasoning_effort": "low"},
     {"tools": [function()], "reasoning_effort": "none"}, "reasoning_off"),
]
# fmt: on


@pytest.mark.parametrize(("form", "traits", "before", "after", "adapted"), FIELDS)
def test_fields(form, traits, before, after, adapted):
    draft = fitted(before, form, **traits)
    assert (draft.body, draft.adapted) == (after, adapted.split())
    assert not fitted(after, form, **traits).adapted
    assert not fitted(before, form).adapted


def test_sampling_stays_where_reasoning_is_off():
    body = {"temperature": 0.2, "reasoning_effort": "none"}
    assert fitted(body, refuses_while_reasoning=("temperature",), reasons_by_default=True).body == body


@pytest.mark.parametrize(
    ("form", "traits", "kept", "ours"),
    [
        ("openai", {"refuses": ("stop",)}, None, ["a", "\n", "b"]),
        ("responses", {}, None, ["a", "\n", "b"]),
        ("openai", {"max_stops": 2}, ["a", "\n"], ["b"]),
        ("openai", {"blank_stops": False}, ["a", "b"], ["\n"]),
    ],
)
def test_we_take_over_the_stop_sequences_that_a_vendor_cannot_have(form, traits, kept, ours):
    draft = fitted({"stop": ["a", "\n", "b"]}, form, **traits)
    assert (draft.body.get("stop"), draft.undo.stops, draft.adapted) == (kept, ours, ["stop"])


@pytest.mark.parametrize("name", ["files.read", "x" * 100, "9 lives", "读取"])
def test_a_name_is_respelled_alike_wherever_it_stands(name):
    choice = {"type": "function", "function": {"name": name}}
    body = {"tools": [function(name), function()], "tool_choice": choice, "messages": calling(name)}
    draft = fitted(body, tool_name="[A-Za-z_][A-Za-z0-9_]{0,63}")
    ((ours, theirs),) = draft.undo.names.items()
    assert theirs == name
    assert ours.isascii() and ours.isidentifier() and len(ours) <= 64
    assert draft.body == json.loads(json.dumps(body).replace(json.dumps(name), json.dumps(ours)))


def test_names_that_differ_stay_apart():
    assert len(fitted({"tools": [function("a.b"), function("a/b")]}, tool_name=r"\w+").undo.names) == 2


@pytest.mark.parametrize(("pattern", "length"), [(".{1,40}", 24), ("[A-Za-z0-9]{9}", 9), ("[a-z0-9_]+", 24)])
def test_a_call_and_its_result_get_the_same_new_id(pattern, length):
    call, result = fitted({"messages": calling(call_id="functions.read:" * 4)}, call_id=pattern).body["messages"]
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    assert len(result["tool_call_id"]) == length


def test_a_root_union_is_wrapped_with_its_earlier_calls():
    union = {"type": "object", "anyOf": [{"$ref": "#/$defs/a"}, {"$ref": "#"}], "$defs": {"a": PATH}}
    body = {"tools": [function(parameters=union)], "messages": calling(arguments='{"path":"a"}')}
    draft = fitted(body, schemas=("no_root_union",))
    schema = draft.body["tools"][0]["function"]["parameters"]
    assert schema["properties"] == {"input": {"anyOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/properties/input"}]}}
    assert (schema["required"], schema["$defs"], draft.undo.wrapped) == (["input"], {"a": PATH}, {"read"})
    assert draft.body["messages"][0]["tool_calls"][0]["function"]["arguments"] == '{"input":{"path":"a"}}'


def test_parameters_with_odd_names_are_wrapped():
    odd = {"type": "object", "properties": {"ids[]": {"type": "string"}}}
    draft = fitted({"tools": [function("a", odd), function("b")]}, schemas=("plain_keys",))
    assert (draft.tools()[0]["parameters"]["properties"], draft.undo.wrapped) == ({"input": odd}, {"a"})


def test_keywords_move_into_the_description_but_properties_of_the_same_name_stay():
    properties = {"minimum": {"type": "integer", "minimum": 1, "description": "Age."}, "b": {"oneOf": [PATH, URL]}}
    schema = {"type": "object", "properties": properties, "default": {"minimum": 3}}
    body = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    draft = fitted(body, "anthropic", strict_keywords=("oneOf", "minimum"), schemas=("closed",))
    closed = {"additionalProperties": False}
    assert draft.get("answer_schema") == schema | closed | {
        "properties": {
            "minimum": {"type": "integer", "description": 'Age. {"minimum":1}'},
            "b": {"anyOf": [PATH | closed, URL | closed]},
        }
    }


def test_an_object_that_closing_would_empty_is_asked_for_in_words():
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    body = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    draft = fitted(body, "anthropic", schemas=("closed",))
    assert not draft.get("answer") and '"additionalProperties":{"type":"integer"}' in draft.body["system"]


def test_a_tool_that_is_not_strict_keeps_its_bounds():
    body = {"tools": [{"name": "a", "input_schema": {"type": "object", "maxProperties": 1}}]}
    assert not fitted(body, "anthropic", strict_keywords=("maxProperties",), schemas=("closed",)).adapted


def test_strict_is_given_up_only_for_a_schema_that_is_not_exact():
    exact = PATH | {"additionalProperties": False}
    tools = [function("a", exact, strict=True), function("b", exact | {"required": []}, strict=True)]
    draft = fitted({"tools": tools}, schemas=("strict_is_exact",))
    assert [tool["strict"] for tool in draft.tools()] == [True, False]


def test_a_schema_is_completed():
    draft = fitted({"tools": [function(parameters={"properties": {"a": {"type": "array"}}})]}, schemas=("complete",))
    assert draft.tools()[0]["parameters"] == {"type": "object", "properties": {"a": {"type": "array", "items": {}}}}


@pytest.mark.parametrize(("able", "left"), [("object", {"type": "json_object"}), ("none", None)])
def test_the_model_is_told_a_schema_that_cannot_be_enforced(able, left):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": PATH}}
    draft = fitted({"response_format": form, "messages": [{"role": "user", "content": "Hi"}]}, json_output=able)
    system, user = draft.body["messages"]
    assert (draft.body.get("response_format"), system["role"], user["content"]) == (left, "system", "Hi")
    assert system["content"].endswith(json.dumps(PATH, separators=(",", ":")))


def test_calls_get_the_reasoning_and_the_signature_that_a_vendor_wants_back():
    call = fitted({"messages": calling()}, reasoning_content="require", signed_calls=True).body["messages"][0]
    assert call["reasoning_content"] and call["tool_calls"][0]["extra_content"]["google"]["thought_signature"]
    assert "reasoning_content" not in fitted({"messages": [call]}, reasoning_content="omit").body["messages"][0]


ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


@pytest.mark.parametrize(
    ("rules", "before", "after"),
    [
        ("no_developer", "dud", "sus"),
        ("system_first", "ssusa", "suua"),
        ("no_system", "sua", "uua"),
        ("user_first", "sau", "suau"),
        ("assistant_after_tool", "uattu", "uattau"),
        ("alternate", "uuaau", "uau"),
        ("user_last", "ua", "uau"),
        ("no_system user_first alternate", "sdausu", "uau"),
    ],
)
def test_turns_are_ordered_and_every_text_is_still_heard(rules, before, after):
    messages = [{"role": ROLES[role], "content": f"[{at}]"} for at, role in enumerate(before)]
    ordered = fitted({"messages": messages}, turns=tuple(rules.split())).body["messages"]
    assert "".join(turn["role"][0] for turn in ordered) == after
    places = [str(ordered).index(turn["content"]) for turn in messages]
    assert places == sorted(places)


def test_geminis_system_prompt_becomes_a_turn():
    body = {"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [{"parts": [{"text": "Hi"}]}]}
    first = {"role": "user", "parts": [{"text": "<system>\nBe brief.\n</system>"}]}
    assert fitted(body, "gemini", turns=("no_system",)).body == {"contents": [first, *body["contents"]]}


@pytest.mark.parametrize("junk", [None, 7, "text", [], [7], [[]], {}, {"type": 7}, [{"role": [], "content": 7}]])
@pytest.mark.parametrize("form", sorted({dialect.form for dialect in DIALECTS.values()}))
def test_a_malformed_request_is_left_for_the_vendor_to_refuse(form, junk):
    names = (
        "messages input contents tools tool_choice stop temperature thinking response_format include generationConfig"
    )
    traits = {"turns": TURN_RULES, "tool_name": "a", "forced_tool": "never", "max_temperature": 1, "signed_calls": True}
    body = {name: copy.deepcopy(junk) for name in names.split()}
    assert "tools" in fitted(body, form, schemas=("no_root_union", "closed"), max_stops=1, **traits).body


def test_each_rule_of_turns_can_be_named_in_a_config():
    assert tuple(turns.RULES) == TURN_RULES


def test_marks_that_are_refused_are_left_out_at_any_depth_and_a_property_of_that_name_stays():
    mark, schema = {"cache_control": {"type": "ephemeral"}}, {"properties": {"cache_control": {}}}
    part, tool = {"type": "text", "text": "a"}, {"name": "read", "input_schema": schema}
    body = {"system": [part | mark], "tools": [tool | mark], "messages": [{"role": "user", "content": [part | mark]}]}
    draft = fitted(body | mark, "anthropic", refuses=("cache_control",))
    assert draft.body == {"system": [part], "tools": [tool], "messages": [{"role": "user", "content": [part]}]}
    assert draft.adapted == ["cache_control"]


def test_refused_reasoning_items_go_with_the_ids_that_depend_on_them():
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
    items = [{"type": "reasoning", "id": "rs_1", "encrypted_content": "x"}, call | {"id": "fc_1"}]
    assert fitted({"input": items}, "responses", signatures=False).body == {"input": [call]}


def test_a_signature_that_google_refuses_becomes_its_stand_in():
    body = {"contents": [{"role": "model", "parts": [{"functionCall": {"name": "a"}, "thought_signature": "bad"}]}]}
    (part,) = fitted(body, "gemini", signatures=False).body["contents"][0]["parts"]
    assert part == {"functionCall": {"name": "a"}, "thoughtSignature": "skip_thought_signature_validator"}
