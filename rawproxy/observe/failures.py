"""The table of recent failures, which answers "why did my request fail?" on the admin page and at /failures."""

import itertools
from collections import deque

from msgspec import Struct

from rawproxy.observe.access import format_time
from rawproxy.observe.record import CANCELLED, MAX_LOGGED_CHARS, OK, OUTPUT_LIMIT, AttemptRecord, Record

MAX_FAILURES = 1000
MAX_ATTEMPTS = 8  # Only so many of a request's last attempts are kept.
LONG_PAUSE_S = 1.0  # A client that leaves a stream which has paused for this long may have given up on it.

_WHY_EMPTY = {
    "EMPTY_ANSWER": "stopped with no output, so the client got an empty answer",
    "CONTENT_BLOCKED": "gave no output because of its content filter, so the client got an empty answer",
    OUTPUT_LIMIT: "used up `max_tokens` before any output, as reasoning can, so the client got an empty answer",
}


class FailedRequest(Struct, omit_defaults=True, kw_only=True):
    """One row of the table of failures. The fields are the access log's, and `target` is the last attempt's."""

    time: str
    request_id: str
    client: str | None = None
    user: str | None = None
    peer: str | None = None
    method: str
    path: str
    model: str | None = None
    route: str | None = None
    target: str | None = None
    status: int | None = None
    code: str
    reason: str
    trace_id: str | None = None
    attempts: list[AttemptRecord] = []


def why_it_failed(record: Record) -> str | None:
    """Returns a sentence that tells the operator why an exchange failed, or None if nothing went wrong."""
    if record.code == OK:
        if record.status is not None and record.status >= 500:  # A path route passes on any status.
            return f"the upstream answered {record.status}, which was passed on"
        if record.attempts and (last := record.attempts[-1]).empty:
            return f"{last.target} {_WHY_EMPTY[last.empty]}"
        return None
    if record.code == CANCELLED:
        return record.reason or _why_the_client_left(record)
    return record.reason or "no reason was recorded"


def _why_the_client_left(record: Record) -> str | None:
    """Returns a sentence on what the client was waiting for when it left.

    Returns None if the answer was flowing, since the user then only pressed "stop", which is no failure.
    """
    left = f"the client left after {record.duration_s:.1f} s"
    if record.attempts and record.first_token_s is None:
        return f"{left}, before any output from {record.attempts[-1].target}"
    if record.attempts and (record.longest_gap_s or 0) >= LONG_PAUSE_S:
        return f"{left}; {record.attempts[-1].target} had paused for up to {record.longest_gap_s:.1f} s"
    if record.status is None:
        return f"{left}, while it waited in the queue" if record.queued_s else f"{left}, before it had an answer"
    return None


class RecentFailures:
    """Keeps up to MAX_FAILURES failed requests.

    When the table is full, the pair of client and code that has the most rows loses its oldest row. So a flood of one
    kind, such as from a script with a wrong token, cannot push out the one failure that a user is about to report.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        # Each row by its number, oldest first, with the text that a search looks through.
        self._rows: dict[int, tuple[FailedRequest, str]] = {}
        self._kinds: dict[tuple[str | None, str], deque[int]] = {}  # The row numbers of each client and code.

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, record: Record, reason: str, ended_at: float) -> None:
        """Adds a row for a failed exchange. `ended_at` is in seconds since the epoch."""
        row = FailedRequest(
            time=format_time(ended_at),
            request_id=record.request_id,
            client=record.client,
            user=record.user,
            peer=record.peer,
            method=record.method,
            path=record.path,
            model=record.model and record.model[:MAX_LOGGED_CHARS],
            route=record.route,
            target=record.attempts[-1].target if record.attempts else None,
            status=record.status,
            code=record.code,
            reason=reason,
            trace_id=record.trace_id,
            attempts=record.attempts[-MAX_ATTEMPTS:],
        )
        number = next(self._numbers)
        self._rows[number] = row, _searchable_text(row)
        self._kinds.setdefault((row.client, row.code), deque()).append(number)
        if len(self._rows) > MAX_FAILURES:
            self._drop_one()

    def search(self, query: str) -> list[FailedRequest]:
        """Returns the rows that hold every word of the query, in any letter case. The newest comes first."""
        words = query.casefold().split()
        found = list(reversed(self._rows.values()))
        for word in words:
            found = [entry for entry in found if word in entry[1]]
        return [row for row, _ in found]

    def _drop_one(self) -> None:
        kind = max(self._kinds, key=lambda each: len(self._kinds[each]))
        del self._rows[self._kinds[kind].popleft()]
        if not self._kinds[kind]:
            del self._kinds[kind]


def _searchable_text(row: FailedRequest) -> str:
    values = [row.time, row.request_id, row.client, row.user, row.peer, row.path, row.model, row.route]
    values += [str(row.status or ""), row.code, row.reason, row.trace_id]
    for attempt in row.attempts:
        values += [attempt.target, attempt.replica, attempt.code, attempt.empty]
        values += [attempt.vendor_code, attempt.vendor_request_id]
    return " ".join(filter(None, values)).casefold()
