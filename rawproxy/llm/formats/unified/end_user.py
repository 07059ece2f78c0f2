"""The unified events as a ticket's holder gets them.

That reader is an end user. A failure's message may name the operator's organisation, balance or budgets, so the reader
gets only its code, a neutral sentence, and the request id under which the log has the rest.
"""

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.formats.unified.encode import UnifiedEncoder
from rawproxy.llm.jsonio import dumps
from rawproxy.wire import sse

_BUSY = "The service is busy. Please try again in a moment."
_UNAVAILABLE = "The service is not available at the moment."
_OTHER = "The answer could not be completed."
_SENTENCES: dict[str, str] = {
    Code.RATE_LIMIT: _BUSY,
    Code.OVERLOADED: _BUSY,
    Code.SHUTTING_DOWN: "The service is restarting. Please try again in a moment.",
    Code.QUOTA_EXCEEDED: _UNAVAILABLE,
    Code.AUTH_FAILED: _UNAVAILABLE,
    Code.MODEL_NOT_FOUND: _UNAVAILABLE,
    Code.TRUNCATED: "The answer was interrupted.",
    Code.TIMEOUT: "The answer took too long.",
    Code.BAD_REQUEST: "The request could not be processed.",
    Code.CONTEXT_TOO_LONG: "The conversation is too long.",
    Code.TOO_LARGE: "The request is too large.",
    Code.CONTENT_BLOCKED: "This request cannot be answered.",
    Code.FORBIDDEN: "This answer is not available.",
    Code.CLIENT_LIMIT: "A usage limit has been reached. Please try again later.",
    "CANCELLED": "The answer was stopped.",
}


def neutral_error(code: str, request_id: str) -> bytes:
    """Returns the event that tells an end user of a failure."""
    content = f"{_SENTENCES.get(code, _OTHER)} Request id: {request_id}"
    return sse.event(dumps({"type": "error", "content": content, "code": code, "request_id": request_id}))


class EndUserEncoder(UnifiedEncoder):
    __slots__ = ()

    def _error(self, failure: Failure) -> bytes:
        return neutral_error(failure.code, self._id)
