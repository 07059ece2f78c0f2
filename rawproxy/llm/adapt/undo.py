"""What fitting a request leaves to be done to its answer. `answer.py` does it."""

from msgspec import Struct, field


class Undo(Struct):
    """What is left to do to the answer."""

    names: dict[str, str] = field(default_factory=dict)  # the client's name for a tool, by the vendor's
    wrapped: set[str] = field(default_factory=set)  # the client's tools whose arguments come inside `input`
    stops: list[str] = field(default_factory=list)
    think_tags: bool = False
    needs_search: bool = False  # the client forced one, and the model could only be asked for it

    def __bool__(self) -> bool:
        return bool(self.names or self.wrapped or self.stops or self.think_tags or self.needs_search)
