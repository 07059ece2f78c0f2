"""What the rules of several dialects share."""

import fnmatch
import functools
import json
from dataclasses import dataclass


@dataclass
class Request:
    vendor: str
    model: str
    body: dict
    headers: dict | None
    trusting: bool

    def is_for(self, patterns):
        """Whether the model's name fits one of these globs, in any letter case."""
        return _fits(self.model.lower(), patterns)

    def lookup(self, table, default=None):
        """The value of the first key that the model fits."""
        return next((value for patterns, value in table.items() if self.is_for(patterns)), default)


@functools.cache
def _fits(model, patterns):
    return any(fnmatch.fnmatchcase(model, pattern) for pattern in patterns.split())


def blocks(content, kind="text"):
    """Content as a list, whether it came as one or as a string."""
    return [{"type": kind, "text": content}] if isinstance(content, str) else content or []


def subschemas(schema, path=()):
    """A JSON schema and every schema in it, each with its path."""
    if not isinstance(schema, dict):
        return
    yield path, schema
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(keyword), dict):
            for name, each in schema[keyword].items():
                yield from subschemas(each, (*path, keyword, name))
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        for at, each in enumerate(schema.get(keyword) or ()):
            yield from subschemas(each, (*path, keyword, str(at)))
    for keyword in ("items", "additionalProperties"):
        yield from subschemas(schema.get(keyword), (*path, keyword))


def is_valid_schema(schema):
    """Whether it is JSON Schema of draft 2020-12."""
    return _is_valid_schema(json.dumps(schema))


@functools.cache
def _is_valid_schema(text):
    from jsonschema import Draft202012Validator

    return Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(json.loads(text))


def is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def types_of(schema):
    kind = schema.get("type")
    return kind if isinstance(kind, list) else [kind]


def repeated(names):
    """The first name that comes twice."""
    seen = set()
    return next((name for name in names if name in seen or seen.add(name)), None)
