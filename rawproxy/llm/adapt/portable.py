"""Rewrites a tool's schema into the plain subset of JSON Schema that every vendor takes.

That subset has `type` (one of them), `description`, `properties`, `required`, `items`, an `enum` of strings, and an
`anyOf` with nothing beside it. References are written out. Whatever else a schema says moves into its description, so
the model is still told. A call's arguments keep their shape, and so nothing has to be undone in the answer.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json

# Writing out references can make a small schema huge, so the copies may add only this many times its own size.
MAX_GROWTH = 8
SPARE_BYTES = 2048  # These bytes are allowed on top, so that a very small schema has room to grow.
MAX_REFERENCE_DEPTH = 8
MAX_KNOWN_TOOL_SETS = 1024

_TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
_PYTHON_NAMES = {"str": "string", "float": "number", "int": "integer", "bool": "boolean", "dict": "object"}
_PYTHON_NAMES |= {"list": "array", "NoneType": "null"}
_MAPS = ("properties", "$defs", "definitions")
_MEMBERS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_UNIONS = ("anyOf", "oneOf")
# These keywords are dropped, since they tell the model nothing useful.
_BOOKKEEPING = ("$schema", "$id", "$comment", "$defs", "definitions", "title", "discriminator")
# The keywords that give away the type of a schema that states none.
_TYPE_BY_KEYWORD = {"properties": "object", "additionalProperties": "object", "items": "array", "prefixItems": "array"}
# The types of value that each keyword takes in the current JSON Schema. Older drafts and hand-written schemas may use
# other types.
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_CURRENT_FORMS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_BOUNDS, *_SIZES), (int, float)),
    **dict.fromkeys(("description", "title", "format", "pattern"), (str,)),
    **dict.fromkeys(("required", "enum", "examples", "anyOf", "oneOf", "allOf", "prefixItems"), (list,)),
    **dict.fromkeys(("items", "additionalProperties"), (dict, bool)),
    **dict.fromkeys(_MAPS, (dict,)),
}

_known_current: set[int] = set()  # The hashes of the lists of schemas that `are_current` has passed.


def subschemas(schema: Any) -> Iterator[Json]:
    """Yields a schema and all those inside it, but not values of `default` or `enum`, which may look like schemas."""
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


def are_current(schemas: list[Json]) -> bool:
    """Whether `is_current` holds for each of a request's schemas.

    An agent sends the same tools with every turn, and hashing their schemas takes a fifth as long as checking them.
    """
    digest = hash(dumps(schemas))
    if digest not in _known_current:
        if not all(map(is_current, schemas)):
            return False
        if len(_known_current) >= MAX_KNOWN_TOOL_SETS:
            _known_current.clear()
        _known_current.add(digest)
    return True


def is_current(root: Json) -> bool:
    """Whether a vendor that checks schemas against the current JSON Schema would take this one."""
    schemas: list[Any] = [root]
    for schema in schemas:  # The list grows as inner schemas are found.
        if type(schema) is not dict:
            if type(schema) is bool:
                continue
            return False
        for keyword, value in schema.items():
            if keyword == "type":
                if value not in _TYPES and not (_is_set_of_names(value) and value and set(value) <= set(_TYPES)):
                    return False
            elif keyword in _CURRENT_FORMS:
                if type(value) not in _CURRENT_FORMS[keyword] or (
                    keyword == "required" and not _is_set_of_names(value)
                ):
                    return False
                if keyword in _MAPS:
                    schemas += value.values()
                elif keyword in _MEMBERS:
                    # An empty list is not valid, so it is replaced by None, which fails the check above.
                    schemas += (value or [None]) if type(value) is list else [value]
            elif keyword == "$ref" and _target(root, value) is None:
                return False
    return True


def _is_set_of_names(value: Any) -> bool:
    return type(value) is list and len({name for name in value if type(name) is str}) == len(value)


def portable(root: Json) -> Json:
    """Returns the portable form of a tool's schema, without changing `root`. A portable schema comes out equal."""
    return _Rewriter(root).root()


class _Rewriter:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._bytes_left = MAX_GROWTH * len(dumps(root)) + SPARE_BYTES
        self._has_references_left = False

    def root(self) -> Json:
        """Returns the whole schema in portable form.

        A tool's arguments must be one object, so a choice of objects becomes one object with all their members.
        """
        schema = self._rewrite({"type": "object"} | self._root, ("#",))
        if "anyOf" in schema:
            schema = _one_object(schema["anyOf"], self._root.get("description"))
        if self._has_references_left:
            schema = described(schema, {name: self._root[name] for name in _MAPS[1:] if name in self._root})
        return schema

    def _rewrite(self, schema: Any, open_references: tuple[str, ...]) -> Json:
        """Returns one schema in portable form.

        `open_references` are the references that are being expanded around this schema. They are not expanded again,
        since that would never end.
        """
        if isinstance(schema, str):  # Some hand-written schemas have just a type's name where a schema should be.
            schema = {"type": schema}
        rest, open_references = self._flattened(schema if isinstance(schema, dict) else {}, open_references)
        description = rest.pop("description", None)
        choices = self._choices(rest, open_references)
        if description is not None:
            words = description if isinstance(description, str) else dumps(description).decode()
            choices[0] = choices[0] | {"description": f"{words} {choices[0].get('description', '')}".rstrip()}
        return choices[0] if len(choices) == 1 else {"anyOf": choices}

    def _flattened(self, schema: Json, open_references: tuple[str, ...]) -> tuple[Json, tuple[str, ...]]:
        """Returns a copy of the schema with its `$ref` and `allOf` merged in, and the references that are now open."""
        flat = {keyword: value for keyword, value in schema.items() if keyword not in _BOOKKEEPING}
        bases = flat.pop("allOf") if isinstance(flat.get("allOf"), list) else []
        inside = open_references
        if "$ref" in flat:
            reference = flat["$ref"]
            target = _target(self._root, reference)
            may_open = reference not in open_references and len(open_references) <= MAX_REFERENCE_DEPTH
            if target is not None and may_open and self._has_room_for(target):
                del flat["$ref"]
                bases = [target, *bases]
                inside = (*inside, reference)
            elif target is not None:
                self._has_references_left = True
                flat = {"type": _types_of(target)} | flat
        opened = inside
        for base in bases:
            if isinstance(base, dict):
                flat_base, opened_by_base = self._flattened(base, inside)
                flat = _merged(flat_base, flat)
                opened = tuple(dict.fromkeys((*opened, *opened_by_base)))
        return flat, opened

    def _has_room_for(self, copied: Any) -> bool:
        if self._bytes_left > 0:
            self._bytes_left -= len(dumps(copied))
        return self._bytes_left > 0

    def _choices(self, schema: Json, open_references: tuple[str, ...]) -> list[Json]:
        """Splits a schema into alternatives that each have one type. A value must match at least one of them."""
        union = next((name for name in _UNIONS if isinstance(schema.get(name), list) and schema[name]), None)
        shared = {keyword: value for keyword, value in schema.items() if keyword != union}
        if union and all(self._has_room_for(shared) for _ in schema[union]):
            choices: list[Json] = []
            for branch in schema[union]:
                made = self._rewrite({"allOf": [shared, branch]}, open_references)
                choices += made.get("anyOf", [made])
            return choices
        kinds = _types_of(schema)
        if not kinds:
            first, *others = self._any_value()
            return [described(first, {name: value for name, value in schema.items() if name != "type"}), *others]
        first = self._of_type(kinds[0], schema, open_references)
        # Only the first choice gets the unsupported keywords in its description. The others get just the keywords that
        # give them their shape.
        shape: Json = {keyword: schema[keyword] for keyword in ("properties", "required", "items") if keyword in schema}
        return [first, *(self._of_type(kind, _for_type(kind, shape), open_references) for kind in kinds[1:])]

    def _of_type(self, kind: str, schema: Json, open_references: tuple[str, ...]) -> Json:
        rest = {keyword: value for keyword, value in schema.items() if keyword not in ("type", "nullable")}
        made: Json = {"type": kind}
        if kind == "object":
            made |= self._members(rest, open_references)
        elif kind == "array":
            made["items"] = self._items(rest, open_references)
        elif kind == "string":
            values = [rest["const"]] if "const" in rest else rest.get("enum")
            is_plain = isinstance(values, list) and all(isinstance(value, str | None) for value in values)
            if values and is_plain and any(values) and "" not in values:  # Google refuses an empty string in an `enum`.
                made["enum"] = [value for value in values if value is not None]
                rest.pop("const" if "const" in rest else "enum")
        return described(made, rest)

    def _members(self, rest: Json, open_references: tuple[str, ...]) -> Json:
        """Returns an object's portable `properties` and `required`, and removes from `rest` what they fully express."""
        properties = rest.pop("properties", None)
        properties = properties if isinstance(properties, dict) else {}
        members: Json = {
            "properties": {name: self._rewrite(each, open_references) for name, each in properties.items()}
        }
        if isinstance(rest.get("required"), list):
            # Required names that are not properties are left out, since Google refuses them.
            required = [name for name in rest["required"] if isinstance(name, str) and name in properties]
            members["required"] = list(dict.fromkeys(required))
            if len(required) == len(rest["required"]):
                del rest["required"]
        return members

    def _items(self, rest: Json, open_references: tuple[str, ...]) -> Json:
        """Returns an array's `items`.

        For a tuple, any of its members is allowed, and the description gives their order.
        """
        items = rest.get("items")
        members = items if isinstance(items, list) else rest.get("prefixItems")
        if not isinstance(members, list):
            rest.pop("items", None)
            return self._rewrite(items, open_references) if items else _any_of(self._any_value(with_arrays=False))
        further = rest.get("additionalItems") if members is items else items
        made = [self._rewrite(each, open_references) for each in (*members, *([further] if further else []))]
        return _any_of(made or self._any_value(with_arrays=False))

    def _any_value(self, with_arrays: bool = True) -> list[Json]:
        choices = _anything(with_arrays)
        return choices if self._has_room_for(choices) else [{}]


def _target(root: Json, reference: Any) -> Json | None:
    """Returns the schema that a reference points to, or None if it is not in the same document."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    steps = [unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]]
    target = dig(root, tuple(int(step) if step.isdecimal() and len(step) < 9 else step for step in steps))
    return target if isinstance(target, dict) else None


def _merged(base: Json, own: Json) -> Json:
    """Merges two schemas that both apply into one. Where they differ, `own` wins."""
    merged = base | own
    if isinstance(base.get("properties"), dict) and isinstance(own.get("properties"), dict):
        both = base["properties"].keys() & own["properties"].keys()
        merged["properties"] = base["properties"] | own["properties"]
        merged["properties"] |= {name: {"allOf": [base["properties"][name], own["properties"][name]]} for name in both}
    if isinstance(base.get("required"), list) and isinstance(own.get("required"), list):
        merged["required"] = base["required"] + own["required"]
    return merged


def _types_of(schema: Json) -> list[str]:
    """Returns the types that a schema states or implies, with `null` last. An empty list means any value."""
    stated = schema.get("type")
    names = stated if isinstance(stated, list) else [stated]
    if not stated:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        names = [type(value).__name__ for value in values] if isinstance(values, list) else []
        names = names or [kind for keyword, kind in _TYPE_BY_KEYWORD.items() if keyword in schema]
    kinds = [_PYTHON_NAMES.get(name, name.lower()) for name in names if isinstance(name, str)]
    if kinds and schema.get("nullable") is True:
        kinds.append("null")
    return sorted(dict.fromkeys(kind for kind in kinds if kind in _TYPES), key=lambda kind: kind == "null")


def _for_type(kind: str, shape: Json) -> Json:
    keywords = {"object": ("properties", "required"), "array": ("items",)}.get(kind, ())
    return {keyword: shape[keyword] for keyword in keywords if keyword in shape}


def _anything(with_arrays: bool = True) -> list[Json]:
    """Returns choices that together accept any value, to two levels. Some vendors refuse a schema with no type."""
    choices: list[Json] = [{"type": kind} for kind in ("string", "number", "boolean")]
    choices.append({"type": "object", "properties": {}})
    if with_arrays:
        choices.append({"type": "array", "items": {"anyOf": _anything(with_arrays=False)}})
    return [*choices, {"type": "null"}]


def _any_of(schemas: list[Json]) -> Json:
    choices = list({dumps(choice): choice for each in schemas for choice in each.get("anyOf", [each])}.values())
    return choices[0] if len(choices) == 1 else {"anyOf": choices}


def _one_object(choices: list[Json], description: Any) -> Json:
    """Returns one object schema with the members of all the choices. Its description says which go together."""
    objects = [choice for choice in choices if choice.get("type") == "object"]
    by_name: dict[str, list[Json]] = {}
    for choice in objects:
        for name, schema in choice["properties"].items():
            by_name.setdefault(name, []).append(schema)
    always_required = set(by_name).intersection(*(choice.get("required", ()) for choice in objects))
    made = {
        "type": "object",
        "properties": {name: _any_of(schemas) for name, schemas in by_name.items()},
        "required": [name for name in by_name if name in always_required],
    }
    outlines = [choice | {"properties": list(choice["properties"])} for choice in objects]
    if isinstance(description, str):
        made["description"] = description
    return described(made, {"anyOf": outlines})


def described(schema: Json, keywords: Json) -> Json:
    """Returns the schema with these keywords added to its description, as JSON. `schema` itself is not changed."""
    if not keywords:
        return schema
    return schema | {"description": f"{schema.get('description') or ''} {dumps(keywords).decode()}".lstrip()}
