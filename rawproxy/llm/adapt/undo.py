"""The changes that an answer needs because its request was fitted. `answer.py` makes them."""

from collections.abc import Mapping

from msgspec import Struct, field


class Undo(Struct):
    """What must be done to the answer. An Undo with nothing to do is false."""

    # Maps the name that we gave the vendor for a tool to the client's name.
    names: dict[str, str] = field(default_factory=dict)
    wrapped: set[str] = field(default_factory=set)  # These tools' arguments come wrapped in a member named `input`.
    stops: list[str] = field(default_factory=list)  # We end the answer at these, since the vendor cannot.
    think_tags: bool = False
    text_calls: Mapping[str, Mapping[str, bool]] | None = None  # The model may write calls to these tools as text.
    needs_search: bool = False  # The client forced a web search, and the model could only be asked for one.

    def __bool__(self) -> bool:
        return any((self.names, self.wrapped, self.stops, self.think_tags, self.text_calls, self.needs_search))
