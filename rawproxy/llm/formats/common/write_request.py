"""What the formats share for writing a vendor's request."""

from msgspec import Struct, field

from rawproxy.llm.request import CacheMark, Json


class Written(Struct):
    """A request in a vendor's form, before its body is encoded."""

    path: str
    body: Json
    headers: tuple[tuple[str, str], ...] = ()
    adapted: list[str] = field(default_factory=list)  # The names of the changes so far, for the log.
    made_plain: set[str] = field(default_factory=set)  # What the last-resort repair changed: history or schemas.


def cache_control(mark: CacheMark) -> Json:
    """Returns a cache mark in Anthropic's form, which other vendors borrow."""
    return {"type": "ephemeral", "ttl": "1h"} if mark.long else {"type": "ephemeral"}
