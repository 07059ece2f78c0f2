"""Tools' schemas as libraries and people really write them: every vendor takes them, and no valid call is lost.

`zod_schemas.json` is the output of Zod 4.6.7 and of zod-to-json-schema 3.25.2, for the same few tools.
"""

import datetime
import enum
import json
import random
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, TypeAdapter, create_model

from rawproxy.llm.adapt.portable import MAX_GROWTH, MAX_KNOWN_TOOL_SETS, are_current, is_current, portable
from tests.llm.adapt.worn import TARGETS, WAYS_IN, from_letters, request_in, tries
from tests.support.strict.rules.common import is_valid_schema


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Node(BaseModel):
    name: str
    children: list["Node"] = []


class Click(BaseModel):
    kind: Literal["click"]
    at: tuple[int, int]


class Type(BaseModel):
    kind: Literal["type"]
    text: Annotated[str, Field(min_length=1, description="What to type.")]


Action = Annotated[Click | Type, Field(discriminator="kind")]
# Each type, with a value of it.
LEAVES = [
    (str, "a"),
    (Annotated[int, Field(gt=0, description="A count.")], 3),
    (Colour, "red"),
    (Literal[1, "two"], 1),
    (Any, [1, {"a": [None]}]),
    (datetime.date, "2020-01-01"),
    (Node, {"name": "a", "children": [{"name": "b", "children": [{"name": "c"}]}]}),
    (Action, {"kind": "click", "at": [1, 2]}),
    (dict, {"a": 1}),
]


def random_type(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    (one, value), (other, other_value) = random_type(rng, depth - 1), rng.choice(LEAVES)
    return rng.choice(
        [
            (list[one], [value]),
            (dict[str, one], {"key": value}),
            (tuple[one, other], [value, other_value]),
            (one | None, rng.choice((value, None))),
            (one | other, other_value),
            (create_model(f"Inner{depth}", a=(one, ...), b=(other, None)), {"a": value}),
        ]
    )


def from_pydantic(seed):
    rng = random.Random(seed)
    fields = {name: random_type(rng, rng.randrange(3)) for name in ("title", "type", "items")}
    model = create_model("Arguments", **{name: (kind, Field(description=name)) for name, (kind, _) in fields.items()})
    return model.model_json_schema(), {name: value for name, (_, value) in fields.items()}


def with_property(schema):
    return {"type": "object", "properties": {"a": schema}, "$defs": {"word": {"type": "string"}}}


CLICK = {"kind": "click", "at": [1, 2]}
TREE = {"name": "a", "children": [{"name": "b", "children": []}]}
ZOD_CALLS = {
    "empty": {},
    "search": {"query": "a", "limit": 5, "site": None, "order": "new", "level": 2},
    "tree": {"root": TREE},
    "self": TREE,
    "anything": {"value": [{"a": [1]}], "extra": 1.5, "headers": {"a": "b"}},
    "action": {"action": CLICK},
    "either": CLICK,
    "both": {"a": "a", "b": 1},
}
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
# Each schema, with arguments that are valid by it.
CASES = {name: (schema, ZOD_CALLS[name.split()[1]]) for name, schema in ZOD.items()}
CASES |= {f"pydantic {seed}": from_pydantic(seed) for seed in range(12)}
CASES |= {
    "pydantic union": (TypeAdapter(Action).json_schema(), CLICK),
    "pydantic tree": (Node.model_json_schema(), TREE),
    "a reference with siblings": (with_property({"$ref": "#/$defs/word", "type": "string"}), {"a": "b"}),
    "a reference to nothing": (with_property({"$ref": "#/components/word"}), {"a": "b"}),
    "draft 4's bounds": (with_property({"type": "number", "minimum": 0, "exclusiveMinimum": True}), {"a": 1}),
    "draft 3's required": (with_property({"type": "string", "required": True}), {"a": "b"}),
    "Python's names": (with_property({"type": "list", "items": "int"}), {"a": [1]}),
    "nulls": ({"type": "object", "properties": None, "required": None, "description": None}, {}),
    "a bare type": (with_property("string"), {"a": "b"}),
    "a name required twice": (with_property({"type": "string"}) | {"required": ["a", "a"]}, {"a": "b"}),
    "no type": ({"properties": {"a": {"enum": [1, 2]}}}, {"a": 1}),
    "no properties": ({"type": "object"}, {"a": 1}),
    "no items": (with_property({"type": "array"}), {"a": [1]}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_portable_form_is_valid_and_final_and_takes_what_the_schema_took(name):
    schema, arguments = CASES[name]
    before = json.dumps(schema)
    made = portable(schema)
    assert is_valid_schema(made) and is_current(made) and portable(made) == made
    Draft202012Validator(made).validate(arguments)
    assert json.dumps(schema) == before
    assert is_valid_schema(schema) or not is_current(schema)


@pytest.mark.parametrize("target", TARGETS, ids="-".join)
def test_every_vendor_takes_every_schema(target):
    others = [api for api in WAYS_IN if api != target[0]]
    for number, (schema, _) in enumerate(CASES.values()):
        for api in others[number % len(others)], *WAYS_IN.keys() & {target[0]}:
            sent = tries(api, request_in(api, from_letters("U"), schema), target)
            assert api == target[0] or target[1] == "terse" or len(sent) == 1, "a translation needs no repair"


def test_what_has_no_place_moves_into_the_description():
    limit = {"type": "integer", "description": "How many.", "maximum": 50, "title": "Limit"}
    assert portable(with_property(limit))["properties"]["a"] == {
        "type": "integer",
        "description": 'How many. {"maximum":50}',
    }


def test_references_that_double_at_each_step_cannot_blow_a_schema_up():
    pair = {name: {"$ref": "#/$defs/d{}"} for name in "abcdefgh"}
    definitions = {
        f"d{at}": json.loads(json.dumps({"properties": pair}).replace("{}", str(at + 1))) for at in range(30)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": definitions}
    assert len(json.dumps(portable(schema))) < 4 * MAX_GROWTH * len(json.dumps(schema))


def test_a_list_of_schemas_that_has_passed_does_not_vouch_for_another(monkeypatch):
    known = set()
    monkeypatch.setattr("rawproxy.llm.adapt.portable._known_current", known)
    for size in range(MAX_KNOWN_TOOL_SETS + 2):
        good = {"type": "string", "maxLength": size}
        for _ in range(2):
            assert are_current([good])
            assert not are_current([good, {"type": "str"}])
    assert 0 < len(known) <= MAX_KNOWN_TOOL_SETS
