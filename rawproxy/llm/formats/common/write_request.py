"""What the formats share for writing a vendor's request."""

import msgspec

from rawproxy.llm.request import CacheMark, Json, ModelRequest
from rawproxy.llm.traits import Traits


class Written(msgspec.Struct):
    path: str
    body: Json
    headers: tuple[tuple[str, str], ...] = ()
    adapted: tuple[str, ...] = ()  # what the writer had to change or leave out, for the log's `adapted`


def effort_for(request: ModelRequest, traits: Traits) -> str | None:
    """The effort to ask this model for, `none` included. None leaves it to the model."""
    if traits.reasoning == "none":
        return None
    wanted = request.effort
    if wanted is None and traits.efforts and request.think not in (None, traits.reasons_by_default):
        wanted = "medium" if request.think else "none"
    return wanted and traits.effort(wanted)


def effort_changes(request: ModelRequest, effort: str | None) -> tuple[str, ...]:
    """For `Written.adapted`."""
    if effort is None:
        return ("reasoning_left_out",) if request.effort not in (None, "none") else ()
    return (
        ("effort_clamped",)
        if request.effort not in (None, effort) or (request.think is False and effort != "none")
        else ()
    )


def cache_control(mark: CacheMark) -> Json:
    """Anthropic's form of a mark, which others borrow."""
    return {"type": "ephemeral", "ttl": "1h"} if mark.long else {"type": "ephemeral"}
