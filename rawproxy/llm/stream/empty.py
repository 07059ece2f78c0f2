"""Tells why an answer has no output, for the log and for a route's `failover_on`."""

from collections.abc import Sequence

from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import End, Event, Finish, is_output
from rawproxy.llm.formats.common.decode import Reading
from rawproxy.llm.profile import Profile
from rawproxy.llm.stream.document import RELAYS
from rawproxy.llm.stream.reader import Reader

CODES = frozenset({Code.EMPTY_ANSWER, Code.CONTENT_BLOCKED})
# A larger document is taken to have output. The limit is high since even an empty Response repeats the request's tools.
MAX_EMPTY_BYTES = 1024 * 1024
# No other target is tried after this one, since it would be given the same limit.
OUT_OF_TOKENS = Failure(Code.EMPTY_ANSWER, "reached its output limit before any output")


def why_empty(events: Sequence[Event]) -> Failure:
    """Returns the failure for an answer whose events hold no output."""
    reasons = {event.reason for event in events if isinstance(event, Finish)}
    if "content_filter" in reasons:
        return Failure(Code.CONTENT_BLOCKED, "a content filter stopped the answer before any output")
    if "length" in reasons:
        return OUT_OF_TOKENS
    return Failure(Code.EMPTY_ANSWER, "stopped with no output")


def why_document_is_empty(document: bytes, path: str, errors: ErrorTable) -> Failure | None:
    """Returns the failure that `why_empty` gives a whole answer, or None if it has output or is no model's answer."""
    if path not in RELAYS or len(document) > MAX_EMPTY_BYTES:
        return None
    # A relaying decoder counts anything unknown as output, so an image or a new kind of call is never thrown away.
    decoder = RELAYS[path](Reading(Profile(errors), same_dialect=True))
    reader = Reader(decoder, errors, True, 16 * MAX_EMPTY_BYTES)
    events = reader.parse(document) + reader.close()
    if not isinstance(events[-1], End) or any(map(is_output, events)):
        return None
    return why_empty(events)
