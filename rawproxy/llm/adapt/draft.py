"""The `Draft`, through which the passes of `fit` find and change parts of a vendor's JSON, and name their changes.

Paths are those of `formats/common/layout.py`. Every lookup takes JSON of any shape, and finds nothing where the shape
is not the one that it expects.
"""

from functools import lru_cache
from typing import Any, TypeVar

from msgspec.structs import replace

from rawproxy.llm.adapt.undo import Undo
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.gemini.proto import snake_case
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.request import Json, ModelRequest
from rawproxy.llm.traits import Traits

T = TypeVar("T")
Slot = tuple[Any, str | int]  # A slot is a JSON object or list, and a key or index in it.


class Draft:
    __slots__ = ("adapted", "body", "form", "layout", "request", "traits", "undo", "written")

    def __init__(self, written: Written, form: str, traits: Traits, request: ModelRequest | None = None) -> None:
        self.written = written
        self.body = written.body
        self.adapted = written.adapted
        self.form = form
        self.layout = DIALECTS[form].layout
        self.traits = traits
        # The common request that the body was written from. None if the client wrote the body itself.
        self.request = request
        self.undo = Undo()

    @property
    def is_translation(self) -> bool:
        return self.request is not None

    def with_own_notes(self, traits: Traits) -> "Draft":
        """Returns a draft that shares this body, but has other traits and an empty list of adaptations."""
        return Draft(replace(self.written, adapted=[]), self.form, traits, self.request)

    def note(self, adaptation: str) -> None:
        if adaptation not in self.adapted:
            self.adapted.append(adaptation)

    def get(self, name: str) -> Any:
        """Returns the value of the setting that we call `name`, wherever this form keeps it."""
        found = slots(self.body, self._paths(name))
        return found[0][0][found[0][1]] if found else None

    def get_typed(self, name: str, kind: type[T]) -> T | None:
        """Like `get`, but None for a value of another type."""
        value = self.get(name)
        return value if type(value) is kind else None

    def pop(self, name: str) -> Any:
        value = self.get(name)
        for holder, key in slots(self.body, self._paths(name)):
            del holder[key]
        return value

    def put(self, name: str, value: Any) -> None:
        """Sets a field where the body has it, or else in the first place that this form has for it."""
        paths = self._paths(name)
        for holder, key in slots(self.body, paths) or [made_slot(self.body, paths.split()[0])]:
            holder[key] = value

    def each(self, paths: str) -> list[Json]:
        """Returns the objects at these paths, which are separated by spaces."""
        return objects(self.body, paths)

    def tools(self) -> list[Json]:
        """Returns the tools that the client runs. Server tools have other types, and are left out."""
        return [tool for tool in self.each(self.layout.tools) if tool.get("type") in (None, "function", "custom")]

    def forces_tool(self) -> bool:
        """Whether the request demands a call, to a named tool or to any."""
        choice = self.get("tool_choice")
        if isinstance(choice, dict):
            # Gemini's form has a `mode`, and Converse's has one member that is named for the kind of choice.
            choice = choice.get("type") or choice.get("mode") or next(iter(choice), None)
        return str(choice).lower() in ("required", "any", "tool", "function")

    def turns(self) -> list[Json]:
        """Returns the body's list of turns itself, not a copy. Returns an empty list if any turn is malformed."""
        found = slots(self.body, self.layout.turns)
        turns = found[0][0][found[0][1]] if found else None
        if not isinstance(turns, list):
            return []
        return turns if self.is_translation or all(map(self._is_turn, turns)) else []

    def _is_turn(self, turn: Any) -> bool:
        if not isinstance(turn, dict) or not isinstance(turn.get("role"), str | None):
            return False
        return is_content(turn.get(self.layout.content))

    def _paths(self, name: str) -> str:
        return self.layout.fields.get(name) or self.layout.options + name


def is_content(content: Any) -> bool:
    """Whether `content` is None, a text or a list of blocks, as the content of a turn must be."""
    if not isinstance(content, list):
        return isinstance(content, str | None)
    return all(isinstance(block, dict) and isinstance(block.get("text", ""), str) for block in content)


def objects(root: Json, paths: str) -> list[Json]:
    return [value for holder, key in slots(root, paths) if type(value := holder[key]) is dict]


def slots(root: Json, paths: str) -> list[Slot]:
    """Returns the slots at these paths that hold a value."""
    found: list[Slot] = []
    for steps in _steps_of(paths):
        reached: list[Slot] = [([root], 0)]
        for step in steps:
            reached = _items(reached, step[1:]) if step[0] == "*" else _members(reached, step)
            if not reached:
                break
        found += reached
    return found


@lru_cache(maxsize=512)
def _steps_of(paths: str) -> list[list[str]]:
    return [path.split(".") for path in paths.split()]


def made_slot(root: Json, path: str) -> Slot:
    """Returns the slot at this path, and makes any missing objects on the way to it."""
    *steps, last = path.split(".")
    for step in steps:
        if not isinstance(root.get(step), dict):
            root[step] = {}
        root = root[step]
    return root, last


def _items(outers: list[Slot], kind: str) -> list[Slot]:
    """Returns the items of the lists in these slots. If `kind` is given, it returns only items of that type.

    A value that is not a list counts as a list of one, since Google accepts a lone object in place of a list.
    """
    items: list[Slot] = []
    for holder, key in outers:
        if type(value := holder[key]) is list:
            for at, item in enumerate(value):
                if not kind or (type(item) is dict and item.get("type") == kind):
                    items.append((value, at))
        elif not kind or (type(value) is dict and value.get("type") == kind):
            items.append((holder, key))
    return items


def _members(outers: list[Slot], name: str) -> list[Slot]:
    """Returns the slots of the member `name` in each of these objects.

    Google also accepts names in snake case. Such a member is renamed to `name`.
    """
    found: list[Slot] = []
    other = snake_case(name)
    for holder, key in outers:
        if type(each := holder[key]) is dict:
            if name not in each and other in each:
                each[name] = each.pop(other)
            if each.get(name) is not None:
                found.append((each, name))
    return found
