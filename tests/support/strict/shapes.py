"""Compares JSON with an SDK's request types: TypedDicts (OpenAI, Anthropic) or pydantic models (Google)."""

import collections.abc
import enum
import functools
import types
import typing
from dataclasses import dataclass, field, replace

import typing_extensions

TAGS = ("type", "role")  # the members that tell a union's objects apart
SCALARS = {str: "string", bytes: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
JSON_TYPES = {**SCALARS, list: "array", dict: "object"}


@dataclass
class Fault:
    kind: str  # unknown, missing, type or value
    path: tuple = ()
    expected: tuple = ()
    got: object = None

    def under(self, step):
        return replace(self, path=(step, *self.path))

    @property
    def dotted(self):
        return ".".join(map(str, self.path))

    @property
    def indexed(self):
        return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path).lstrip(".")


@dataclass(eq=False)
class Shape:
    """An SDK's types, and where the API differs from them. Members are named `Type.member`, or `*.member`."""

    extra: frozenset = frozenset()  # Members that the SDK lacks, and that the API takes with any value.
    optional: frozenset = frozenset()  # Members that the SDK requires, and the API does not.
    closed: bool = True  # whether an unknown member is a fault
    lax: frozenset = frozenset()  # Types that take unknown members even if `closed` is set.
    nulls: bool = True  # whether null stands for an absent member
    hidden: str | None = None  # words in a pydantic field's description that show that this API lacks it
    _checks: dict = field(default_factory=dict)

    def fault(self, value, kind):
        return self._check(kind)(value)

    def _check(self, kind):
        if kind not in self._checks:
            self._checks[kind] = self._compile(kind)
        return self._checks[kind]

    def _compile(self, kind):
        origin = typing.get_origin(kind)
        members = typing.get_args(kind)
        if origin in (typing.Required, typing.NotRequired, typing.Annotated):
            return self._check(members[0])
        if origin in (typing.Union, types.UnionType):
            return _any_of([self._check(member) for member in members])
        if origin is typing.Literal:
            return lambda value: None if value in members else Fault("value", (), members, value)
        if typing_extensions.is_typeddict(kind) or hasattr(kind, "model_fields"):
            return self._object(kind)
        if origin is dict:
            return self._each(members[1], dict, dict.items)
        if isinstance(origin, type) and issubclass(origin, collections.abc.Iterable):
            return self._each(members[0], list, enumerate)
        if isinstance(kind, enum.EnumMeta):
            names = tuple(kind.__members__)
            return lambda value: None if str(value).upper() in names else Fault("value", (), names, value)
        if kind in SCALARS:
            allowed = {float: (int, float), bytes: (str,)}.get(kind, (kind,))
            return lambda value: None if type(value) in allowed else Fault("type", (), (SCALARS[kind],), value)
        return lambda value: None

    def _each(self, kind, container, members):
        check_member = self._check(kind)

        def check(value):
            if not isinstance(value, container):
                return Fault("type", (), (JSON_TYPES[container],), value)
            return next((fault.under(at) for at, each in members(value) if (fault := check_member(each))), None)

        return check

    def _object(self, kind):
        # Read at the first use: the types are recursive, and a request meets few of them.
        members = functools.cache(lambda: self._members(kind))

        def check(value):
            if not isinstance(value, dict):
                return Fault("type", (), ("object",), value)
            checks, required = members()
            for tag in TAGS:
                if tag in checks and value.get(tag) is not None and (fault := checks[tag](value[tag])):
                    return fault.under(tag)
            for name in required:
                if name not in value:
                    return Fault("missing", (name,))
            for name, member in value.items():
                if name not in checks:
                    if self.closed and kind.__name__ not in self.lax:
                        return Fault("unknown", (name,))
                elif (member is not None or not self.nulls or name in required) and (fault := checks[name](member)):
                    return fault.under(name)
            return None

        return check

    def _members(self, kind):
        def listed(names):
            return [member for owner, _, member in (n.partition(".") for n in names) if owner in ("*", kind.__name__)]

        if typing_extensions.is_typeddict(kind):
            hints = typing_extensions.get_type_hints(kind, include_extras=True)
        else:
            shown = {n: f for n, f in kind.model_fields.items() if not self._hides(f)}
            hints = {spelling: f.annotation for name, f in shown.items() for spelling in (name, f.alias)}
        hints |= dict.fromkeys(listed(self.extra), object)
        required = [name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required]
        required = sorted(set(required) - set(listed(self.optional)), key=lambda name: (name not in TAGS, name))
        return {name: self._check(hint) for name, hint in hints.items()}, required

    def _hides(self, member):
        return self.hidden and self.hidden in (member.description or "")


def _any_of(checks):
    def check(value):
        faults = []
        for each in checks:
            if (fault := each(value)) is None:
                return None
            faults.append(fault)
        best = max(faults, key=_nearness)
        alike = [fault for fault in faults if (fault.kind, fault.path) == (best.kind, best.path)]
        return replace(best, expected=tuple(dict.fromkeys(each for fault in alike for each in fault.expected)))

    return check


def _nearness(fault):
    """How far a member of a union got. One with the wrong tag is not what the sender meant."""
    wrong_tag = len(fault.path) == 1 and fault.path[0] in TAGS
    return len(fault.path), not wrong_tag, fault.kind != "missing", fault.kind != "type"
