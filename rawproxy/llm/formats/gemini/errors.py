"""Writes our failures in the form of Google's errors."""

import math

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.request import Json

_RPC = "type.googleapis.com/google.rpc."
_STATUS_NAMES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def error_body(failure: Failure) -> tuple[str, bytes]:
    status = failure.status
    error = {"code": status, "message": failure.message, "status": _STATUS_NAMES.get(status, "INTERNAL")}
    return "application/json", dumps({"error": error | {"details": _details(failure), "gateway_code": failure.code}})


def _details(failure: Failure) -> list[Json]:
    """Returns the error's `details`. Google's clients look there for the wait, and not in `Retry-After`."""
    details: list[Json] = [{"@type": f"{_RPC}ErrorInfo", "reason": failure.code, "domain": "rawproxy"}]
    if failure.retry_after_s is not None:
        details.append({"@type": f"{_RPC}RetryInfo", "retryDelay": f"{math.ceil(failure.retry_after_s)}s"})
    if failure.field and failure.code is Code.BAD_REQUEST:
        violation = {"field": failure.field, "description": failure.message}
        details.append({"@type": f"{_RPC}BadRequest", "fieldViolations": [violation]})
    return details
