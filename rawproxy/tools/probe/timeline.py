"""What was seen of one response. It holds times and counts, never the answer. Times are seconds from dialling."""

from dataclasses import dataclass, field
from enum import StrEnum

from rawproxy.llm.errors.failure import Failure


class Ending(StrEnum):
    PROPER = "proper"  # as its format says that an answer ends
    CLOSED = "closed"  # the response ended, in a format that has no terminator
    MISSING = "missing"  # the response ended before its terminator, or inside an event
    BROKEN = "broken"  # the connection failed
    UNREADABLE = "unreadable"  # the body could not be inflated or split into events
    ERROR = "error"  # the server said so, by its status or in the stream
    LIMIT = "limit"  # the probe stopped listening


@dataclass(slots=True)
class Read:
    """One read from the socket that brought some of the body."""

    at: float
    size: int  # in bytes, without chunk framing and before inflating
    chars: int = 0  # of text and reasoning, in the events that it completed
    weight: int = 0  # those in UTF-8 bytes, so that a CJK character counts for more than a letter
    events: int = 0  # those that carried text
    heartbeats: int = 0
    ends_in_event: bool = False
    ends_in_character: bool = False
    ack_delayed: bool | None = None  # whether the probe held back its ACK of the read before; None if it had no say


@dataclass(slots=True)
class Timeline:
    reads: list[Read] = field(default_factory=list)
    connected_at: float | None = None
    head_at: float | None = None
    ended_at: float = 0
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)  # by lower-case name
    format: str | None = None  # None if no event came
    ending: Ending = Ending.LIMIT
    failure: Failure | None = None  # with BROKEN, UNREADABLE and ERROR
    empty_events: int = 0
    torn_events: int = 0  # those that hold part of a character

    @property
    def texts(self) -> list[Read]:
        return [read for read in self.reads if read.chars]

    @property
    def chars(self) -> int:
        return sum(read.chars for read in self.reads)

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def coding(self) -> str:
        """The body's compression, or nothing."""
        return self.headers.get("content-encoding", "").lower().replace("identity", "")
