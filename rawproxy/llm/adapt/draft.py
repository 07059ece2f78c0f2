"""A body that is being adapted: how its parts are found and changed, and the record of what was done."""

from typing import Any

from rawproxy.llm.adapt.undo import Undo
from rawproxy.llm.formats.gemini.proto import snake_case
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.request import Json
from rawproxy.llm.traits import Traits

Slot = tuple[Any, str | int]  # an object or a list, and a key in it


class Draft:
    __slots__ = ("adapted", "body", "form", "layout", "traits", "undo")

    def __init__(self, body: Json, form: str, traits: Traits) -> None:
        self.body = body
        self.form = form
        self.layout = DIALECTS[form].layout
        self.traits = traits
        self.adapted: list[str] = []
        self.undo = Undo()

    def note(self, adaptation: str) -> None:
        if adaptation not in self.adapted:
            self.adapted.append(adaptation)

    def get(self, name: str) -> Any:
        return next((holder[key] for holder, key in slots(self.body, self._paths(name))), None)

    def pop(self, name: str) -> Any:
        value = self.get(name)
        for holder, key in slots(self.body, self._paths(name)):
            del holder[key]
        return value

    def put(self, name: str, value: Any) -> None:
        """In the place that it has, or else in the first that it may have."""
        paths = self._paths(name)
        for holder, key in slots(self.body, paths) or [made_slot(self.body, paths.split()[0])]:
            holder[key] = value

    def each(self, paths: str) -> list[Json]:
        return [holder[key] for holder, key in slots(self.body, paths) if isinstance(holder[key], dict)]

    def tools(self) -> list[Json]:
        """The client's own. Those that the vendor runs have a type of their own."""
        return [tool for tool in self.each(self.layout.tools) if tool.get("type") in (None, "function", "custom")]

    def _paths(self, name: str) -> str:
        return self.layout.fields.get(name) or self.layout.options + name


def slots(root: Json, paths: str) -> list[Slot]:
    """The places at these paths that hold something."""
    found: list[Slot] = []
    for path in paths.split():
        reached: list[Slot] = [([root], 0)]
        for step in path.split("."):
            reached = _items(reached, step[1:]) if step[0] == "*" else _members(reached, step)
            if not reached:
                break
        found += reached
    return found


def made_slot(root: Json, path: str) -> Slot:
    *steps, last = path.split(".")
    for step in steps:
        root[step] = root.get(step) or {}
        root = root[step]
    return root, last


def _items(outers: list[Slot], kind: str) -> list[Slot]:
    """Those of one type, if it is given. Google's JSON may have one object for a list of one."""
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
    """Google's JSON may have a name in snake case."""
    found: list[Slot] = []
    other = snake_case(name)
    for holder, key in outers:
        if type(each := holder[key]) is dict:
            if name not in each and other in each:
                each[name] = each.pop(other)
            if each.get(name) is not None:
                found.append((each, name))
    return found
