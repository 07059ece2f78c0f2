"""What is known about one exchange once it is over. The access log, the metrics and the traces are all made from it.

A record never holds a key. It holds no part of a prompt or an answer either, unless `log_vendor_errors` is set and a
vendor quotes one in an error message.
"""

from msgspec import Struct, field

OK = "OK"
CANCELLED = "CANCELLED"  # The client left, or another attempt won a hedge.
OUTPUT_LIMIT = "OUTPUT_LIMIT"  # An answer is empty because it ran into its output limit.
MAX_LOGGED_CHARS = 256  # Names and ids that a client or a vendor wrote are cut to this length.
MAX_REASON_CHARS = 4096  # Error messages are cut to this length.


def rounded(seconds: float) -> float:
    """Rounds a time for the log, to a tenth of a millisecond. `round(seconds, 4)` takes five times as long."""
    return round(seconds * 10_000) / 10_000


class AttemptRecord(Struct, omit_defaults=True, gc=False):
    """One try at one target."""

    target: str  # The target's label from the config, which holds no text that the client chose.
    code: str | None = None  # Our error code. It is None if the attempt did not fail.
    reason: str | None = None  # Our own message, or as much of the vendor's as may be logged.
    verbatim: bool = False  # Whether `reason` is the vendor's whole message, which may quote a prompt.
    timeout: str | None = None  # The name of the setting under `timeouts` that ran out.
    duration_s: float | None = None
    status: int | None = None
    vendor_code: str | None = None
    vendor_request_id: str | None = None
    response_model: str | None = None  # The vendor's name for the model that answered.
    first_token_s: float | None = None  # Counted from this attempt's start.
    longest_gap_s: float | None = None  # The vendor's longest silence after its first token.
    lump: bool = False  # The vendor was asked to stream, but sent its whole answer at once.
    # If the attempt ended properly but with no output, the reason: EMPTY_ANSWER, CONTENT_BLOCKED or OUTPUT_LIMIT.
    empty: str | None = None
    replica: str | None = None
    hedge: bool = False  # Whether the attempt was started beside a slow one.
    resume: bool = False  # Whether the attempt was asked to continue an answer that had been cut.
    # For a batch of embeddings that was split, the number of requests that this record stands for.
    parts: int | None = None
    cost: float | None = None  # In US dollars. It is None if the attempt is not billed or has no price.

    @property
    def streamed(self) -> bool:
        """Whether the attempt streamed output to its client. Only then do its times describe the vendor's pace."""
        return self.longest_gap_s is not None


class Record(Struct, omit_defaults=True, gc=False):
    """One request and its response."""

    request_id: str
    method: str
    path: str  # The query is left off, since it may hold secrets.
    client: str | None = None
    user: str | None = None  # The person or job that the client named. It is never a metric's label.
    route: str | None = None  # The route's pattern or prefix, as the config has it.
    # The model that the client asked for. A client can send any name, so this is never a metric's label.
    model: str | None = None
    status: int | None = None
    code: str = OK  # OK, an error code, or CANCELLED.
    reason: str | None = None  # Why the exchange failed.
    peer: str | None = None  # The address of a caller that was refused before it could prove who it is.
    trace_id: str | None = None
    attempts: list[AttemptRecord] = field(default_factory=list)
    duration_s: float = 0
    adapted: list[str] = field(default_factory=list)  # How the last attempt's request was changed to fit.
    queued_s: float | None = None  # The time spent waiting in a queue.
    first_token_s: float | None = None
    longest_gap_s: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usage_estimated: bool = False
    cost: float | None = None  # In US dollars. It is None if the model has no price.
    cost_estimated: bool = False
    events_in: int = 0
    writes_out: int = 0
