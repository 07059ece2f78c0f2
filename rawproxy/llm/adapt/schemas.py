"""Fits the JSON schemas of tools and of the answer. Rules that a vendor cannot enforce are put into words instead."""

import re
from collections.abc import Collection
from typing import Any

from rawproxy.llm.adapt.draft import Draft, Slot, slots
from rawproxy.llm.adapt.portable import are_current, described, is_current, portable, subschemas
from rawproxy.llm.adapt.turns import instruct
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json

WRAPPER = "input"
JSON_ONLY = "Answer with one JSON object and nothing else: no words or code fence around it."

_NOT_AT_ROOT = {"anyOf", "oneOf", "allOf", "enum", "not"}
_ONLY_AT_ROOT = ("$schema", "$defs", "definitions")
_PLAIN_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
# OpenAI's strict mode refuses a schema with any of these.
_NOT_EXACT = {"oneOf", "allOf", "not", "if", "uniqueItems", "contains", "patternProperties", "propertyNames"}
_NOT_EXACT |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}


def wrap_roots(draft: Draft) -> None:
    """Wraps a tool's schema in an object with one property, if the vendor refuses that schema at the root.

    The history's calls to that tool are wrapped too, since models imitate them.
    """
    rules = draft.traits.schemas
    if "no_root_union" not in rules and "plain_keys" not in rules:
        return
    for tool, (holder, key) in _tools_and_schemas(draft):
        schema = holder[key]
        is_union = "no_root_union" in rules and not _NOT_AT_ROOT.isdisjoint(schema)
        has_odd_keys = "plain_keys" in rules and not all(map(_PLAIN_KEY.fullmatch, _properties(schema)))
        is_no_object = "no_root_union" in rules and schema.get("type") in ("string", "number", "integer", "array")
        if (is_union or has_odd_keys or is_no_object) and isinstance(tool.get("name"), str):
            holder[key] = _wrapped(schema)
            draft.undo.wrapped.add(tool["name"])
            draft.note("root_union" if is_union else "parameters_wrapped")
    if draft.undo.wrapped:
        _wrap_earlier_calls(draft)


def _wrap_earlier_calls(draft: Draft) -> None:
    member = draft.layout.arguments
    for call in draft.each(draft.layout.calls):
        if isinstance(call.get("name"), str) and call["name"] in draft.undo.wrapped:
            arguments = call.get(member) or {}
            call[member] = f'{{"{WRAPPER}":{arguments}}}' if isinstance(arguments, str) else {WRAPPER: arguments}


def make_portable(draft: Draft) -> None:
    """Rewrites all tools' schemas for a vendor that needs that. A translation also rewrites any that is not valid."""
    rewrites_all = "portable" in draft.traits.schemas
    if not rewrites_all and (draft.request is None or are_current([tool.schema for tool in draft.request.tools])):
        return
    for tool, (holder, key) in _tools_and_schemas(draft):
        if (rewrites_all or not is_current(holder[key])) and (made := portable(holder[key])) != holder[key]:
            holder[key] = made
            draft.note("schema_portable")
            if tool.get("strict"):  # A portable schema is looser than strict modes allow.
                tool["strict"] = False
                draft.note("strict")


def complete_schemas(draft: Draft) -> None:
    """Adds the `type`, `properties` and `items` that JSON Schema lets one omit, but that some vendors require."""
    if "complete" not in draft.traits.schemas:
        return
    for root in _tool_schemas(draft):
        gaps: list[tuple[Json, str, Any]] = [] if "type" in root else [(root, "type", "object")]
        if "properties" not in root and _NOT_AT_ROOT.isdisjoint(root) and "$ref" not in root:
            gaps.append((root, "properties", {}))
        gaps += [(each, "items", {}) for each in subschemas(root) if "items" not in each and _is(each, "array")]
        for schema, keyword, value in gaps:
            schema[keyword] = value
            draft.note("schema_completed")


def name_answer_schema(draft: Draft) -> None:
    """Gives the answer's schema a name. Some clients send none, or the bare schema in place of `{name, schema}`."""
    spec = draft.get_typed("answer_spec", dict) if "named" in draft.traits.schemas else None
    if not spec:
        return
    if "schema" not in spec and "properties" in spec:
        draft.put("answer_spec", {"name": spec.pop("name", None) or "answer", "schema": spec})
        draft.note("schema_name")
    elif "schema" in spec and not spec.get("name"):
        spec["name"] = "answer"
        draft.note("schema_name")


def describe_keywords(draft: Draft) -> None:
    """Moves the keywords that the vendor refuses into descriptions."""
    traits = draft.traits
    if traits.tool_keywords:
        _describe(draft, _tool_schemas(draft), traits.tool_keywords)
    if traits.strict_keywords:
        _describe(draft, _enforced_schemas(draft), traits.strict_keywords)


def close_objects(draft: Draft) -> None:
    """Forbids further properties wherever a schema is enforced.

    A map, or an object that names no properties, could then only be empty. So a schema that contains such an object is
    no longer enforced.
    """
    if "closed" not in draft.traits.schemas:
        return
    for tool, (holder, key) in _tools_and_schemas(draft):
        if tool.get("strict") and any(map(_is_free_form, subschemas(holder[key]))):
            tool["strict"] = False
            draft.note("strict")
    answer = draft.get_typed("answer_schema", dict)
    if any(map(_is_free_form, subschemas(answer))) and _instruct_json(draft, answer):
        draft.pop("answer")
    for schema in subschemas(_enforced_schemas(draft)):
        if _is(schema, "object") and schema.get("additionalProperties") is not False:
            schema["additionalProperties"] = False
            draft.note("schema_closed")


def relax_strict(draft: Draft) -> None:
    """Turns `strict` off for a schema that OpenAI's strict mode refuses.

    The schema itself is not rewritten for strict mode, since the model would then have to send each optional property
    as null.
    """
    if "strict_is_exact" not in draft.traits.schemas:
        return
    for spec in (*draft.tools(), draft.get_typed("answer_spec", dict) or {}):
        root = spec.get("parameters") or spec.get("schema")
        if not (spec.get("strict") and isinstance(root, dict)):
            continue
        if root.get("type") != "object" or not all(map(_is_exact, subschemas(root))):
            spec["strict"] = False
            draft.note("strict")


def ask_for_json(draft: Draft) -> None:
    """Tells the model in words as much of the answer's format as the vendor cannot enforce."""
    answer = draft.get("answer")
    kind = answer if isinstance(answer, str) else dig(answer, ("type",))
    if kind not in ("json_schema", "json_object", "application/json"):
        return
    schema = draft.get_typed("answer_schema", dict)
    if schema is None and kind == "json_schema":
        schema = draft.get_typed("answer_spec", dict)  # Some clients put the schema itself there.
    enforced = _enforced_format(draft, schema)
    if enforced == "schema" or (enforced == "object" and not schema):
        # OpenAI refuses JSON mode unless the prompt has the word "json", so an instruction with that word is added.
        if kind == "json_object" and "says_json" in draft.traits.schemas and not _says_json(draft):
            _instruct_json(draft, None)
        return
    if not _instruct_json(draft, schema):
        return
    draft.pop("answer_schema")
    if enforced == "none":
        draft.pop("answer")
    elif draft.form != "gemini":  # In Gemini's form, the JSON media type that remains already asks for JSON mode.
        draft.put("answer", {"type": "json_object"})


def _enforced_format(draft: Draft, schema: Json | None) -> str:
    """Returns how much of the answer's format the vendor can enforce: "schema", "object" (any JSON) or "none"."""
    able = draft.traits.json_output
    if able == "without_tools":
        able = "none" if draft.tools() else "schema"
    if schema and "object_answer" in draft.traits.schemas and not _is_plain_object(schema):
        return "none"
    if able == "schema" and (schema or dig(draft.get("answer"), ("type",)) != "json_object"):
        return able
    return "object" if able != "none" and draft.layout.has_json_mode else "none"


def _instruct_json(draft: Draft, schema: Json | None) -> bool:
    """Asks for JSON in the system prompt. Returns False, with nothing changed, if that prompt is malformed."""
    is_object = not (schema and schema.get("type")) or _is(schema, "object")
    words = JSON_ONLY if is_object else JSON_ONLY.replace("object", "value")
    if schema:
        words += f" It must match this JSON Schema: {dumps(schema).decode()}"
    if not instruct(draft, words):
        return False
    draft.note("json_by_instruction")
    return True


def _says_json(draft: Draft) -> bool:
    return any(b"json" in dumps(holder[key]).lower() for holder, key in slots(draft.body, draft.layout.turns))


def _wrapped(schema: Json) -> Json:
    """Returns an object schema whose one property is `schema`. Definitions stay at the root, for references to find."""
    for each in subschemas(schema):
        target = each.get("$ref")
        if isinstance(target, str) and target.startswith("#") and not target.startswith(("#/$defs", "#/definitions")):
            each["$ref"] = f"#/properties/{WRAPPER}{target[1:]}"
    inner = {keyword: value for keyword, value in schema.items() if keyword not in _ONLY_AT_ROOT}
    if "properties" not in inner and inner.keys() & {"anyOf", "oneOf"}:
        # The schema's own `type` is removed, since each choice has one. If `type: object` stayed with no properties
        # beside it, a later pass might forbid all properties.
        inner.pop("type", None)
    outer = {"type": "object", "properties": {WRAPPER: inner}, "required": [WRAPPER], "additionalProperties": False}
    return outer | {keyword: schema[keyword] for keyword in _ONLY_AT_ROOT if keyword in schema}


def _describe(draft: Draft, roots: list[Json], keywords: Collection[str]) -> None:
    for schema in subschemas(roots):
        if "oneOf" in keywords and "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
            draft.note("schema_keywords")
        if moved := {keyword: schema.pop(keyword) for keyword in keywords if keyword in schema}:
            moved.pop("$schema", None)  # `$schema` is just dropped, since it tells the model nothing.
            schema |= described(schema, moved)
            draft.note("schema_keywords")


def _tools_and_schemas(draft: Draft) -> list[tuple[Json, Slot]]:
    """Returns each tool that has a schema, with that schema's slot."""
    found = [(tool, slot) for tool in draft.tools() for slot in slots(tool, draft.layout.schema)]
    return [(tool, (holder, key)) for tool, (holder, key) in found if type(holder[key]) is dict]


def _tool_schemas(draft: Draft) -> list[Json]:
    return [holder[key] for _, (holder, key) in _tools_and_schemas(draft)]


def _enforced_schemas(draft: Draft) -> list[Json]:
    """Returns the schemas that the vendor must enforce: those of strict tools, and that of the answer."""
    schemas = [holder[key] for tool, (holder, key) in _tools_and_schemas(draft) if tool.get("strict")]
    answer = draft.get_typed("answer_schema", dict)
    return [*schemas, answer] if answer else schemas


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _is(schema: Json, kind: str) -> bool:
    kinds = schema.get("type") or ("object" if "properties" in schema else "")
    return kind in kinds if isinstance(kinds, list) else str(kinds).lower() == kind


def _is_plain_object(schema: Json) -> bool:
    return schema.get("type") == "object" and _NOT_AT_ROOT.isdisjoint(schema)


def _is_free_form(schema: Json) -> bool:
    others = schema.get("additionalProperties")
    return _is(schema, "object") and others is not False and (others is not None or "properties" not in schema)


def _is_exact(schema: Json) -> bool:
    if schema.keys() & _NOT_EXACT or not schema.keys() & {"type", "anyOf", "$ref", "enum", "const"}:
        return False
    if not _is(schema, "object"):
        return True
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return schema.get("additionalProperties") is False and all(name in required for name in _properties(schema))
