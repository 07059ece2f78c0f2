"""OpenAI's models and wording, which its two APIs share."""

import re

from tests.support.strict.errors import Refused, refuse_if
from tests.support.strict.rules.common import is_valid_schema, subschemas, types_of
from tests.support.strict.shapes import JSON_TYPES

VENDORS = ("openai", "azure")
PLAIN = "gpt-3* gpt-4* chatgpt-* gpt-audio* gpt-5*-chat*"  # the models that do not reason
REASONING = "gpt-[5-9]* o[1-9]* codex-*"
OFF_BY_DEFAULT = "gpt-5.[1-4] gpt-5.[1-4]-20* gpt-5.4-mini* gpt-5.4-nano*"
EFFORTS = {
    "gpt-5-pro*": ("high",),
    "gpt-5.?-pro*": ("medium", "high", "xhigh"),
    "o[1-9]* gpt-5-codex gpt-5.1-codex gpt-5.1-codex-mini": ("low", "medium", "high"),
    "gpt-5*-codex*": ("low", "medium", "high", "xhigh"),
    "gpt-5 gpt-5-*": ("minimal", "low", "medium", "high"),
    "gpt-5.1*": ("none", "low", "medium", "high"),
    "gpt-5.[2-5]*": ("none", "low", "medium", "high", "xhigh"),
    "*": ("none", "low", "medium", "high", "xhigh", "max"),
}
MAX_OUTPUT = {
    "gpt-3.5* gpt-4-turbo* gpt-4o-2024-05-13": 4096,
    "gpt-4 gpt-4-0613": 8192,
    "gpt-4o* gpt-4.5* gpt-audio* gpt-5*-chat*": 16384,
    "gpt-4.1*": 32768,
    "o[1-9]*": 100000,
    "gpt-5*": 128000,
}
NAME = "^[a-zA-Z0-9_-]+$"
NOT_IN_STRICT = ("oneOf", "allOf", "not", "if", "uniqueItems", "patternProperties", "propertyNames", "minProperties")


def can_reason(request):
    return request.is_for(REASONING) and not request.is_for(PLAIN)


def is_reasoning(request, effort):
    return can_reason(request) and effort != "none" and (effort or not request.is_for(OFF_BY_DEFAULT))


def listing(values):
    *most, last = [f"'{value}'" for value in values]
    return f"{', '.join(most)}{',' * (len(most) > 1)} and {last}" if most else last


def misshapen(fault):
    at = fault.indexed
    if fault.kind == "unknown":
        return Refused(f"Unknown parameter: '{at}'.", at, "unknown_parameter")
    if fault.kind == "missing":
        return Refused(f"Missing required parameter: '{at}'.", at, "missing_required_parameter")
    if fault.kind == "value":
        words = f"Invalid value: '{fault.got}'. Supported values are: {listing(fault.expected)}."
        return Refused(words, at, "invalid_value")
    expected = " or ".join(fault.expected)
    got = JSON_TYPES[type(fault.got)]
    return Refused(f"Invalid type for '{at}': expected {expected}, but got {got} instead.", at, "invalid_type")


def unsupported(condition, name, advice=""):
    words = f"Unsupported parameter: '{name}' is not supported with this model.{advice}"
    refuse_if(condition, words, name, "unsupported_parameter")


def check_length(value, at, most):
    words = f"Invalid '{at}': empty string. Expected a string with minimum length 1, but got an empty string instead."
    refuse_if(value == "", words, at, "empty_string")
    refuse_if(
        len(value) > most,
        f"Invalid '{at}': string too long. Expected a string with maximum length {most}, "
        f"but got a string with length {len(value)} instead.",
        at,
        "string_above_max_length",
    )


def check_name(name, at, most=64):
    check_length(name, at, most)
    words = f"Invalid '{at}': string does not match pattern. Expected a string that matches the pattern '{NAME}'."
    refuse_if(not re.fullmatch(NAME, name), words, at, "invalid_value")


def check_count(array, at, most=None):
    words = f"Invalid '{at}': empty array. Expected an array with minimum length 1, but got an empty array instead."
    refuse_if(array == [], words, at, "empty_array")
    if isinstance(array, list) and most and len(array) > most:
        raise Refused(
            f"Invalid '{at}': array too long. Expected an array with maximum length {most}, "
            f"but got an array with length {len(array)} instead.",
            at,
            "array_above_max_length",
        )


def check_range(body, name, least, most=float("inf")):
    value = body.get(name)
    if value is not None and not least <= value <= most:
        kind = "integer" if isinstance(least, int) else "decimal"
        side, short, bound = (
            ("below minimum", "below_min", f">= {least:g}")
            if value < least
            else ("above maximum", "above_max", f"<= {most:g}")
        )
        words = f"Invalid '{name}': {kind} {side} value. Expected a value {bound}, but got {value} instead."
        raise Refused(words, name, f"{kind}_{short}_value")


def check_schema(schema, subject, at, strict):
    if schema and (problem := _schema_problem(schema, strict)):
        code = "invalid_function_parameters" if subject.startswith("function") else "invalid_json_schema"
        raise Refused(f"Invalid schema for {subject}: {problem}", at, code)


def _schema_problem(root, strict):
    if root.get("type") != "object":
        return f"schema must be a JSON Schema of 'type: \"object\"', got 'type: \"{root.get('type')}\"'."
    if root.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}:
        return "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level."
    for path, schema in subschemas(root):
        if wrong := set(types_of(schema)) - {None, *JSON_TYPES.values()}:
            return f"'{wrong.pop()}' is not valid under any of the given schemas."
        if "array" in types_of(schema) and not schema.keys() & {"items", "prefixItems"}:
            return f"In context={path}, array schema missing items."
        if strict and (problem := _strict_problem(schema)):
            return f"In context={path}, {problem}"
    if not is_valid_schema(root):
        return "a value is not of the type that its keyword takes."
    return None


def _strict_problem(schema):
    if keyword := next((each for each in NOT_IN_STRICT if each in schema), None):
        return f"'{keyword}' is not permitted."
    if not schema.keys() & {"type", "anyOf", "$ref", "enum", "const"}:
        return "schema must have a 'type' key."
    if "object" in types_of(schema) and schema.get("additionalProperties") is not False:
        return "'additionalProperties' is required to be supplied and to be false."
    if missing := [name for name in schema.get("properties", ()) if name not in schema.get("required", ())]:
        return (
            "'required' is required to be supplied and to be an array including every key in properties. "
            f"Missing '{missing[0]}'."
        )
    return None
