"""What was seen of one response. It holds times and counts, never the answer. Times are seconds from dialling."""

from dataclasses import dataclass, field
from enum import StrEnum

from rawproxy.llm.errors.failure import Failure


class Ending(StrEnum):
    PROPER = "proper"  # The answer ended in the way that its format prescribes.
    CLOSED = "closed"  # The response ended, in a format that has no terminator.
    MISSING = "missing"  # The response ended before its terminator, or inside an event.
    BROKEN = "broken"  # The connection failed.
    UNREADABLE = "unreadable"  # The body could not be inflated, or split into events.
    ERROR = "error"  # The server reported an error, by its status or in the stream.
    LIMIT = "limit"  # The probe stopped listening.


@dataclass(slots=True)
class Read:
    """One read from the socket that brought some of the body."""

    at: float
    size: int  # The read's size in bytes, without chunk framing and before inflating.
    chars: int = 0  # The characters of text and reasoning in the events that the read completed.
    # The size of those characters in UTF-8, by which a Chinese character counts for more than a letter.
    text_bytes: int = 0
    events: int = 0  # The number of events that carried text.
    heartbeats: int = 0
    ends_in_event: bool = False
    ends_in_character: bool = False
    # Whether the probe delayed its ACK of the read before. It is None where the system gives no control over that.
    ack_delayed: bool | None = None


@dataclass(slots=True)
class Timeline:
    reads: list[Read] = field(default_factory=list)
    connected_at: float | None = None
    head_at: float | None = None
    ended_at: float = 0
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)  # The names are in lower case.
    format: str | None = None  # It is None if no event came.
    ending: Ending = Ending.LIMIT
    failure: Failure | None = None  # It is set if the ending is BROKEN, UNREADABLE or ERROR.
    empty_events: int = 0
    torn_events: int = 0  # The number of events that held only part of a character.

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
        """The body's Content-Encoding, which is empty if it is not compressed."""
        return self.headers.get("content-encoding", "").lower().replace("identity", "")
