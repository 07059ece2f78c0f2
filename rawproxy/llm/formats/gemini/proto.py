"""Reads Google's JSON, which follows protobuf's rules and so allows several spellings of most names and values."""

import functools
import re
from collections.abc import Collection
from typing import Any

from rawproxy.llm.node import JsonNode, Members, peek
from rawproxy.llm.request import Json

_SIZES = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_RENAMED = {"ref": "$ref", "defs": "$defs"}


class ProtoNode(JsonNode):
    """A node of Google's JSON, where a name may be in camel or snake case, and a lone item may stand for a list."""

    def __getitem__(self, name: str) -> "ProtoNode":
        members = self.get(dict) or {}
        key = spelling(members, name)
        return ProtoNode(members.get(key), key, self)

    def each(self) -> list["ProtoNode"]:  # type: ignore[override]
        if isinstance(self.value, dict):
            return [self]
        return [ProtoNode(item, at, self) for at, item in enumerate(self.get(list) or ())]

    def whole_number(self) -> int | None:
        """Returns the value as an integer, which may be written 5, 5.0 or "5", or None if it is absent."""
        if isinstance(self.value, float | str) and (digits := re.fullmatch(r"(-?[0-9]{1,18})(\.0)?", str(self.value))):
            return int(digits[1])
        return self.get(int)

    def enum(self, names: Collection[str]) -> str:
        """Returns the value in upper case. Raises Refused unless it is one of `names`."""
        return JsonNode(self.need(str).upper(), self.path).one_of(names)

    def base64(self) -> str:
        """Returns the value as standard base64, with padding.

        Google's Python SDK writes the URL-safe kind, which no other vendor reads.
        """
        data = self.need(str).replace("-", "+").replace("_", "/")
        return data + "=" * (-len(data) % 4)


def member(fields: Members, name: str) -> ProtoNode:
    """Parses one member of a request's top level."""
    found = peek(fields, spelling(fields, name))
    return ProtoNode(found.value, found.path)


def spelling(members: Json, name: str) -> str:
    """Returns the camel-case `name`, or its snake-case form if `members` has only that."""
    return snake_case(name) if name not in members and snake_case(name) in members else name


@functools.cache  # It is called only with names of our own, so the cache stays small.
def snake_case(name: str) -> str:
    return re.sub(r"[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(map(str.capitalize, others))


def json_schema(schema: ProtoNode) -> Json:
    """Converts a schema from Google's own form, which is OpenAPI's with protobuf's spellings, to JSON Schema."""
    made = {}
    for key, value in schema.need(dict).items():
        if value is not None:
            name = camel_case(key)
            made[_RENAMED.get(name, name)] = _keyword(name, ProtoNode(value, key, schema))
    if made.get("type") == "type_unspecified":
        del made["type"]
    if made.get("format") == "enum":
        del made["format"]
    if made.get("type") == "integer" and "enum" in made:
        made["enum"] = [choice.whole_number() for choice in schema["enum"].each()]  # Google writes integers as strings.
    if "example" in made:
        made["examples"] = [made.pop("example")]
    if made.pop("propertyOrdering", None) and "properties" in made:
        order = [name.need(str) for name in schema["propertyOrdering"].each()]
        made["properties"] = dict.fromkeys(name for name in order if name in made["properties"]) | made["properties"]
    return _or_null(made) if made.pop("nullable", None) else made


def _keyword(name: str, value: ProtoNode) -> Any:
    if name in ("properties", "defs"):
        return {each: json_schema(ProtoNode(inner, each, value)) for each, inner in value.need(dict).items()}
    if name in ("items", "additionalProperties") and isinstance(value.value, dict):
        return json_schema(value)
    if name == "anyOf":
        return [json_schema(choice) for choice in value.each()]
    if name == "type" and isinstance(value.value, str):
        return value.value.lower()
    if name == "ref":
        return value.need(str).replace("#/defs/", "#/$defs/")
    return value.whole_number() if name in _SIZES else value.value


def with_plain_types(schema: Any) -> Any:
    """Lowers the case of a JSON Schema's types. Google accepts `OBJECT` and `STRING`, and Gemini CLI sends them."""
    if isinstance(schema, list):
        return [with_plain_types(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    made = dict(schema)
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            made[key] = value.lower()
        elif key == "type" and isinstance(value, list):
            made[key] = [each.lower() if isinstance(each, str) else each for each in value]
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            made[key] = {name: with_plain_types(each) for name, each in value.items()}
        elif key in _INNER_SCHEMAS:
            made[key] = with_plain_types(value)
    return made


def _or_null(schema: Json) -> Json:
    if isinstance(schema.get("type"), str) and schema["type"] != "null" and "enum" not in schema:
        return schema | {"type": [schema["type"], "null"]}
    return {"anyOf": [schema, {"type": "null"}]}
