"""An exchange's place in a distributed trace, and the few facts for its spans that the log does not keep."""

import os
import re
from collections.abc import Mapping

from msgspec import Struct, field

from rawproxy.config.schema import Provider
from rawproxy.observe.record import AttemptRecord
from rawproxy.wire.body import Fields

# In W3C Trace Context, an id of zeros is invalid, and only a version after 00 may have more fields.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{53}.)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?"
)


class Parent(Struct, frozen=True):
    """The client's span, as its `traceparent` and `tracestate` headers describe it."""

    trace_id: str
    span_id: str
    sampled: bool
    state: str


def parent_of(headers: Mapping[str, str]) -> Parent | None:
    if "traceparent" not in headers or not (found := _TRACEPARENT.fullmatch(headers["traceparent"])):
        return None
    return Parent(found[1], found[2], bool(int(found[3], 16) & 1), headers.get("tracestate", ""))


class AttemptSpan(Struct):
    record: AttemptRecord
    span_id: str
    started_at: float
    provider: Provider
    model: str
    adapted: list[str]


class Trace(Struct):
    """One exchange's trace. Its times are from the gateway's monotonic clock."""

    trace_id: str
    parent: Parent | None
    sampled: bool
    attempts: list[AttemptSpan] = field(default_factory=list)
    queued: list[tuple[float, float]] = field(default_factory=list)  # The start and end of each wait in a queue.

    def add_attempt(
        self, record: AttemptRecord, now: float, provider: Provider, model: str, adapted: list[str]
    ) -> Fields:
        """Opens a span for an attempt, and returns the header that makes it the parent of the vendor's own spans."""
        span_id = new_id(8)
        self.attempts.append(AttemptSpan(record, span_id, now, provider, model, adapted))
        return [("traceparent", f"00-{self.trace_id}-{span_id}-{self.sampled:02x}")]


def new_id(size: int) -> str:
    return os.urandom(size).hex()
