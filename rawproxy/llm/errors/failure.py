"""Our error codes, and the value that carries one."""

from enum import StrEnum

from msgspec import Struct


class Code(StrEnum):
    RATE_LIMIT = "RATE_LIMIT"
    QUOTA_EXCEEDED = "QUOTA_EXCEEDED"
    AUTH_FAILED = "AUTH_FAILED"
    OVERLOADED = "OVERLOADED"
    UPSTREAM_ERROR = "UPSTREAM_ERROR"
    TRUNCATED = "TRUNCATED"
    TIMEOUT = "TIMEOUT"
    MODEL_NOT_FOUND = "MODEL_NOT_FOUND"
    BAD_REQUEST = "BAD_REQUEST"
    CONTEXT_TOO_LONG = "CONTEXT_TOO_LONG"
    CONTENT_BLOCKED = "CONTENT_BLOCKED"
    # The rest are the gateway's own. No vendor's error maps to them.
    UNAUTHORIZED = "UNAUTHORIZED"
    FORBIDDEN = "FORBIDDEN"
    NOT_FOUND = "NOT_FOUND"
    TOO_LARGE = "TOO_LARGE"
    CLIENT_LIMIT = "CLIENT_LIMIT"
    INTERNAL = "INTERNAL"
    SHUTTING_DOWN = "SHUTTING_DOWN"
    # An attempt fails with this code so that another target is tried. No client sees the code: it gets the empty answer
    # itself.
    EMPTY_ANSWER = "EMPTY_ANSWER"


STATUS = {
    Code.RATE_LIMIT: 429,
    Code.QUOTA_EXCEEDED: 429,
    Code.AUTH_FAILED: 502,
    Code.OVERLOADED: 503,
    Code.UPSTREAM_ERROR: 502,
    Code.TRUNCATED: 502,
    Code.TIMEOUT: 504,
    Code.MODEL_NOT_FOUND: 404,
    Code.BAD_REQUEST: 400,
    Code.CONTEXT_TOO_LONG: 400,
    Code.CONTENT_BLOCKED: 400,
    Code.UNAUTHORIZED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.TOO_LARGE: 413,
    Code.CLIENT_LIMIT: 429,
    Code.INTERNAL: 500,
    Code.SHUTTING_DOWN: 503,
    Code.EMPTY_ANSWER: 502,
}


class Repair(Struct, frozen=True):
    """The traits that a refusal has revealed, by name. A request that is fitted to them may be accepted."""

    traits: tuple[tuple[str, object], ...]
    lasting: bool = True  # True if the repair also holds for later requests to the model, and so is remembered.
    # If set, the repair is remembered only for the conversation or the set of tools that this number identifies.
    scope: int | None = None


class Failure(Struct, frozen=True):
    """Why there is no answer, or no whole one."""

    code: Code
    message: str  # The vendor's own words, if it had any. The gateway puts the target's name in front.
    vendor_code: str | None = None
    retry_after_s: float | None = None
    field: str | None = None  # The path of the request's field that is at fault.
    # True if the next target should be tried whatever the code, since the fault is in this account or model.
    moves_on: bool = False
    repair: Repair | None = None
    is_final: bool = False  # The client is told not to try again.
    advice_ignored: bool = False  # The client ignores `x-should-retry`, and goes by the status and the code alone.
    # Whether the failure may put our key in a cooldown. It is False if only the message's words blame the key. Those
    # words may echo the request, and one client's text must not take a key away from the others.
    cools_key: bool = True
    cools_target: bool = True  # False if the fault is ours, as when we are out of descriptors.
    from_vendor: bool = False  # The vendor wrote the message, so it may quote the prompt.
    # What the log says in place of `message`, where that must differ because it holds a vendor's or a model's words.
    log_message: str | None = None
    hint: str | None = None  # Our advice to the operator, which the log adds to the message. No client sees it.

    @property
    def status(self) -> int:
        """The HTTP status that the client gets.

        A client that ignores `x-should-retry` repeats any 5xx for minutes, so it gets a final 5xx as a 400.
        """
        status = STATUS[self.code]
        return 400 if self.advice_ignored and self.is_final and status >= 500 else status


class Refused(Exception):
    """A request that cannot be served as it stands."""

    def __init__(self, code: Code, message: str, field: str | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(code, message, retry_after_s=retry_after_s, field=field)

    @classmethod
    def of(cls, failure: Failure) -> "Refused":
        refusal = cls(failure.code, failure.message)
        refusal.failure = failure
        return refusal
