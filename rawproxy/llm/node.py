"""Reads a client's JSON with its path at hand, so that a refusal names the field and quotes none of the prompt."""

import re
from collections.abc import Collection, Mapping
from itertools import count, repeat
from typing import Any, TypeVar

from msgspec import Raw, Struct

from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.jsonio import loads

T = TypeVar("T")

MAX_NAME_CHARS = 256

_ARRAY_WITH_AN_ITEM = re.compile(rb"\[\s*+[^\]]")
_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    dict: "an object",
    list: "an array",
}


def bad_field(field: str, fault: str) -> Refused:
    return Refused(Code.BAD_REQUEST, f"{field}: {fault}", field)


class JsonNode(Struct, gc=False):
    """A value, and its path in the request. A null is treated as a value that is absent."""

    value: Any
    key: str | int = ""  # The value's name or index in `parent`. With no parent, the key is the whole path.
    parent: "JsonNode | None" = None

    @property
    def path(self) -> str:
        """The path in the request. It is made on demand, since a history has thousands of nodes and few refusals."""
        outer = "" if self.parent is None else self.parent.path
        if isinstance(self.key, int):
            return f"{outer}[{self.key}]"
        return f"{outer}.{self.key}" if outer else self.key

    def __getitem__(self, name: str) -> "JsonNode":
        members = self.value if type(self.value) is dict else self.get(dict) or {}
        return JsonNode(members.get(name), name, self)

    def string(self, name: str, default: str | None = None) -> str:
        """Returns a member that must be a string, or `default` if it is absent. It is quicker than `self[name]`."""
        if type(self.value) is dict and type(text := self.value.get(name)) is str:
            return text
        member = self[name]
        return default if member.value is None and default is not None else member.need(str)

    def has(self, name: str) -> bool:
        """Whether a member is there, and is not empty, zero or false."""
        return bool(self.value.get(name) if type(self.value) is dict else self[name].value)

    def get(self, kind: type[T]) -> T | None:
        return self.value if self.value is None or type(self.value) is kind else self.need(kind)

    def need(self, kind: type[T]) -> T:
        if type(self.value) is not kind and (kind, type(self.value)) != (float, int):
            raise self.bad("is required" if self.value is None else f"must be {_KINDS[kind]}")
        return self.value  # type: ignore[no-any-return]

    def one_of(self, words: Collection[str]) -> str:
        if (word := self.need(str)) not in words:
            raise self.bad(f"must be one of {', '.join(words)}")
        return word

    def name(self) -> str:
        """Reads the name of a tool or namespace. Its length is limited, since some dialects repeat it many times."""
        if len(name := self.need(str)) > MAX_NAME_CHARS:
            raise self.bad(f"must be at most {MAX_NAME_CHARS} characters")
        return name

    def each(self) -> list["JsonNode"]:
        items = self.value if type(self.value) is list else self.get(list) or ()
        return list(map(JsonNode, items, count(), repeat(self)))

    def bad(self, fault: str) -> Refused:
        return bad_field(self.path, fault)

    def untranslatable(self, advice: str = "") -> Refused:
        return self.bad(f"cannot be translated for a target that speaks another API{advice}")

    def refuse(self, *names: str) -> None:
        """Raises Refused if any of these members is set. It is for members that matter but cannot be translated."""
        for name in names:
            if self[name].value:
                raise self[name].untranslatable()


Members = dict[str, Any]  # A request's top level. Each value is msgspec.Raw as it came, or one that we have set.


def peek(fields: Mapping[str, Any], name: str) -> JsonNode:
    """Parses one member of a request's top level, and leaves the others unparsed."""
    value = fields.get(name)
    try:
        return JsonNode(loads(bytes(value)) if type(value) is Raw else value, name)
    except ValueError:  # The JSON is known to be well-formed, so it has met one of Python's two limits.
        raise JsonNode(None, name).bad("is nested too deep, or has a number with too many digits") from None


def need_array(fields: Members, name: str) -> None:
    """Raises Refused unless the member is an array that is not empty. The array is not parsed."""
    if not _ARRAY_WITH_AN_ITEM.match(fields.get(name, b"")):
        raise JsonNode(None, name).bad("must be an array that is not empty")
