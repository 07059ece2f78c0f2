"""Repairs text that a vendor cut between the two halves of a surrogate pair, in whichever dialect."""

from typing import Any

MAX_HELD = 64


class SurrogateJoiner:
    """Holds back half a pair at a string's end, until the other half comes at the same path in a later frame."""

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held: dict[tuple[object, ...], str] = {}

    def repair(self, value: Any, path: tuple[object, ...] = ()) -> Any:
        """Returns a copy of a frame's JSON with no lone surrogate in it."""
        if isinstance(value, str):
            return self._repair_text(value, path)
        if isinstance(value, list):
            return [self.repair(item, path) for item in value]
        if isinstance(value, dict):
            index = value.get("index")  # It tells choices, blocks and tool calls apart.
            path = (*path, index if isinstance(index, int) else 0)
            return {name: self.repair(item, (*path, name)) for name, item in value.items()}
        return value

    def _repair_text(self, text: str, path: tuple[object, ...]) -> str:
        if "\udc00" <= text[:1] <= "\udfff":
            text = self._held.pop(path, "") + text
        if "\ud800" <= text[-1:] <= "\udbff" and len(self._held) < MAX_HELD:
            self._held[path] = text[-1]
            text = text[:-1]
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
