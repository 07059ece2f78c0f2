"""Adaptations of JSON schemas, in tools and for the answer. What a vendor cannot enforce, the model is still told."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from rawproxy.llm.adapt.draft import Draft, slots
from rawproxy.llm.adapt.turns import instruct
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import JSON_ONLY, Json

WRAPPER = "input"

_MAPS = ("properties", "$defs", "definitions")
_MEMBERS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_NOT_AT_ROOT = {"anyOf", "oneOf", "allOf", "enum", "not"}
_PLAIN_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch
_AT_ROOT = ("$schema", "$defs", "definitions")
_NOT_EXACT = {"oneOf", "allOf", "not", "if", "uniqueItems", "contains", "patternProperties", "propertyNames"}
_NOT_EXACT |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}


def wrap_roots(draft: Draft) -> None:
    """What is refused at a tool's root is taken under a property. Earlier calls follow, as models copy them."""
    rules, layout, wrapped = draft.traits.schemas, draft.layout, draft.undo.wrapped
    for tool in draft.tools() if rules else ():
        for holder, key in slots(tool, layout.schema):
            is_union = "no_root_union" in rules and holder[key].keys() & _NOT_AT_ROOT
            if is_union or ("plain_keys" in rules and not all(map(_PLAIN_KEY, holder[key].get("properties") or ()))):
                holder[key] = _wrapped(holder[key])
                wrapped.add(tool["name"])
                draft.note("root_union" if is_union else "parameters_wrapped")
    for call in draft.each(layout.calls) if wrapped else ():
        if call.get("name") in wrapped:
            arguments = call.get(layout.arguments) or {}
            is_text = isinstance(arguments, str)
            call[layout.arguments] = f'{{"{WRAPPER}":{arguments}}}' if is_text else {WRAPPER: arguments}


def complete_schemas(draft: Draft) -> None:
    """Spells out what JSON Schema implies, and some vendors want said."""
    rules = draft.traits.schemas
    for root in _tool_schemas(draft, draft.tools()) if "complete" in rules else ():
        gaps: list[tuple[Json, str, Any]] = [(root, "type", "object")] if "type" not in root else []
        gaps += [(each, "items", {}) for each in _within(root) if _is(each, "array") and "items" not in each]
        for schema, keyword, value in gaps:
            schema[keyword] = value
            draft.note("schema_completed")


def name_answer_schema(draft: Draft) -> None:
    """Some clients give it no name, or put the schema itself where its name and the schema belong."""
    spec = draft.get("answer_spec")
    if "named" not in draft.traits.schemas or not spec:
        return
    if "schema" not in spec and "properties" in spec:
        draft.put("answer_spec", {"name": spec.pop("name", None) or "answer", "schema": spec})
        draft.note("schema_name")
    elif "schema" in spec and not spec.get("name"):
        spec["name"] = "answer"
        draft.note("schema_name")


def describe_keywords(draft: Draft) -> None:
    traits = draft.traits
    for root in _tool_schemas(draft, draft.tools()) if traits.tool_keywords else ():
        _describe(draft, root, traits.tool_keywords)
    for root in _enforced(draft) if traits.strict_keywords else ():
        _describe(draft, root, traits.strict_keywords)


def close_objects(draft: Draft) -> None:
    """To close a map, or an object that names no properties, would leave it empty. Those go unenforced instead."""
    if "closed" not in draft.traits.schemas:
        return
    for tool in draft.tools():
        if tool.get("strict") and any(map(_is_free_form, _within(_tool_schemas(draft, [tool])))):
            tool["strict"] = False
            draft.note("strict")
    if any(map(_is_free_form, _within(answer := draft.get("answer_schema")))):
        draft.pop("answer")
        _instruct_json(draft, answer)
    for schema in _within(_enforced(draft)):
        if _is(schema, "object") and schema.get("additionalProperties") is not False:
            schema["additionalProperties"] = False
            draft.note("schema_closed")


def relax_strict(draft: Draft) -> None:
    """To make such a schema exact would change what it means: an optional property would have to be sent as null."""
    if "strict_is_exact" not in draft.traits.schemas:
        return
    for spec in (*draft.tools(), draft.get("answer_spec") or {}):
        root = spec.get("parameters") or spec.get("schema")
        if spec.get("strict") and root and not (root.get("type") == "object" and all(map(_is_exact, _within(root)))):
            spec["strict"] = False
            draft.note("strict")


def ask_for_json(draft: Draft) -> None:
    """Tells the model in words as much as the vendor cannot enforce."""
    able, answer, schema = draft.traits.json_output, draft.get("answer"), draft.get("answer_schema")
    kind = answer if isinstance(answer, str) else dig(answer, ("type",))
    if kind not in ("json_schema", "json_object", "application/json"):
        return
    if schema is None and kind == "json_schema":
        schema = draft.get("answer_spec")  # some clients put it there
    is_no_object = schema and "object_answer" in draft.traits.schemas and not _is_plain_object(schema)
    if able == "none" or (able == "without_tools" and draft.tools()) or is_no_object:
        draft.pop("answer_schema")
        draft.pop("answer")
    elif able == "object" and draft.form == "gemini" and schema:
        draft.pop("answer_schema")
    elif able == "object" and kind == "json_schema":
        draft.pop("answer")
        if draft.form not in ("anthropic", "bedrock"):  # they have no JSON mode
            draft.put("answer", {"type": "json_object"})
    elif not (kind == "json_object" and "says_json" in draft.traits.schemas and not _says_json(draft)):
        return
    _instruct_json(draft, schema)


def _instruct_json(draft: Draft, schema: Json | None) -> None:
    shape = f" It must match this JSON Schema: {dumps(schema).decode()}" if schema else ""
    is_other = schema and schema.get("type") and not _is(schema, "object")
    instruct(draft, (JSON_ONLY.replace("object", "value") if is_other else JSON_ONLY) + shape)
    draft.note("json_by_instruction")


def _says_json(draft: Draft) -> bool:
    return any(b"json" in dumps(holder[key]).lower() for holder, key in slots(draft.body, draft.layout.turns))


def _wrapped(schema: Json) -> Json:
    """Definitions stay at the root, where references look for them."""
    inner = {keyword: value for keyword, value in schema.items() if keyword not in _AT_ROOT}
    if "properties" not in inner and inner.keys() & {"anyOf", "oneOf"}:
        inner.pop("type", None)  # each choice has its own, and this one might be closed with no properties
    for each in _within(schema):
        target = each.get("$ref")
        if isinstance(target, str) and target.startswith("#") and not target.startswith(("#/$defs", "#/definitions")):
            each["$ref"] = f"#/properties/{WRAPPER}{target[1:]}"
    outer = {"type": "object", "properties": {WRAPPER: inner}, "required": [WRAPPER], "additionalProperties": False}
    return outer | {keyword: schema[keyword] for keyword in _AT_ROOT if keyword in schema}


def _describe(draft: Draft, root: Json, keywords: Collection[str]) -> None:
    for schema in _within(root):
        if "oneOf" in keywords and "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
            draft.note("schema_keywords")
        if moved := {keyword: schema.pop(keyword) for keyword in keywords if keyword in schema}:
            moved.pop("$schema", None)
            if moved:
                schema["description"] = f"{schema.get('description') or ''} {dumps(moved).decode()}".lstrip()
            draft.note("schema_keywords")


def _tool_schemas(draft: Draft, tools: list[Json]) -> list[Json]:
    return [holder[key] for tool in tools for holder, key in slots(tool, draft.layout.schema)]


def _enforced(draft: Draft) -> list[Json]:
    answer = draft.get("answer_schema")
    return _tool_schemas(draft, [tool for tool in draft.tools() if tool.get("strict")]) + ([answer] if answer else [])


def _within(schema: Any) -> Iterator[Json]:
    """A schema and those inside it, but not the values of `default` or `enum`, which may look like one."""
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, dict):
            yield each
            for name, inner in each.items():
                if name in _MEMBERS:
                    waiting.append(inner)
                elif name in _MAPS and isinstance(inner, dict):
                    waiting += inner.values()


def _is(schema: Json, kind: str) -> bool:
    kinds = schema.get("type") or ("object" if "properties" in schema else "")
    return kind in kinds if isinstance(kinds, list) else str(kinds).lower() == kind


def _is_plain_object(schema: Json) -> bool:
    return schema.get("type") == "object" and not schema.keys() & _NOT_AT_ROOT


def _is_free_form(schema: Json) -> bool:
    others = schema.get("additionalProperties")
    return _is(schema, "object") and others is not False and (others is not None or "properties" not in schema)


def _is_exact(schema: Json) -> bool:
    if schema.keys() & _NOT_EXACT or not schema.keys() & {"type", "anyOf", "$ref", "enum", "const"}:
        return False
    if not _is(schema, "object"):
        return True
    optional = [name for name in schema.get("properties") or () if name not in (schema.get("required") or ())]
    return schema.get("additionalProperties") is False and not optional
