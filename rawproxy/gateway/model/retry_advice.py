"""Decides what a client is told about retrying. A client sees a route as one vendor, so advice covers all targets."""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rawproxy.credentials.redactor import Redactor
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.routing.failover import CLIENTS_FAULT, PASSING
from rawproxy.wire.body import Fields

RATE_LIMIT_HEADERS = ("x-ratelimit-", "anthropic-ratelimit-", "ratelimit")
MAX_RATE_LIMIT_HEADERS = 32
_AGENTS_THAT_IGNORE_ADVICE = re.compile("codex|gemini-?cli", re.IGNORECASE)


def ignores_retry_advice(headers: Mapping[str, str]) -> bool:
    """Returns whether the client is one of the agents that ignore `x-should-retry`."""
    return _AGENTS_THAT_IGNORE_ADVICE.match(headers.get("user-agent", "")) is not None


def failure_to_report(failures: Sequence[Failure]) -> Failure:
    """Chooses which of a request's failures the client is told.

    That is the last one that waiting may cure, with the shortest wait of them all, so that a backup's bad key does not
    hide a rate limit. If there is none, or the request itself is at fault, it is the very last, and is marked final.
    """
    last = failures[-1]
    passing = [failure for failure in failures if _may_pass(failure)]
    if passing and (last.code not in CLIENTS_FAULT or last.moves_on):
        soonest = min(passing, key=lambda failure: failure.retry_after_s or 0)
        return replace(passing[-1], retry_after_s=soonest.retry_after_s)
    if last.code is Code.AUTH_FAILED:
        # A vendor's "invalid API key" reads as if it meant the client's own.
        last = replace(last, message=f"{last.message} (the gateway's credential for this target, not the client's)")
    return replace(last, is_final=True)


def _may_pass(failure: Failure) -> bool:
    return failure.code in PASSING or (failure.code is Code.QUOTA_EXCEEDED and failure.retry_after_s is not None)


def pass_rate_limits(fields: Fields, headers: Mapping[str, str], redactor: Redactor) -> None:
    """Puts the rate-limit headers of a vendor's response in `fields`, in place of any earlier ones."""
    if len(fields) == 1 and "ratelimit" not in "".join(headers):
        return  # The vendor sent no such headers, and `fields` holds only the request's id.
    latest = [(name, redactor.hide(value)) for name, value in headers.items() if name.startswith(RATE_LIMIT_HEADERS)]
    fields[:] = [field for field in fields if not field[0].startswith(RATE_LIMIT_HEADERS)]
    fields += latest[:MAX_RATE_LIMIT_HEADERS]
