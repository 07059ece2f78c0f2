"""What each attempt is charged: the vendor's count, or an estimate where that is missing or unfinished."""

import re

import msgspec

from rawproxy.gateway.exchange import CANCELLED
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.reading import CHARS_PER_TOKEN, DocumentReading, EventReading
from rawproxy.llm.events import End, Usage
from rawproxy.llm.price import DOLLAR
from rawproxy.llm.sizes import media_bytes
from rawproxy.quota.ledger import MAX_RESERVED_OUTPUT, Admission, Ledger, Reservation
from rawproxy.routing.lease import Lease, Selection

MEDIA_BYTES_PER_TOKEN = 512  # vendors count a photograph by its size in pixels: a few thousand tokens at most
MAX_EMPTY_ANSWER_BYTES = 64 * 1024

_FREE = ("/count_tokens", ":countTokens", "/input_tokens")
_INPUT_ONLY = ("/embeddings", "/rerank")
_TEXT_OR_CALL = re.compile(rb'"(?:text|content|reasoning|reasoning_content|thinking|name|data)": *"[^"]')


def estimate_input(body: bytes) -> int:
    media = media_bytes(body)
    return (len(body) - media) // CHARS_PER_TOKEN + media // MEDIA_BYTES_PER_TOKEN


class Meter:
    __slots__ = ("_admission", "_input", "_ledger", "_output", "_path", "_reservations")

    def __init__(self, ledger: Ledger, admission: Admission, path: str, body: bytes, max_output: int | None) -> None:
        """`path` is the endpoint's, at the vendor."""
        self._ledger = ledger
        self._admission = admission
        self._path = path
        self._output = 0 if path.endswith(_INPUT_ONLY) else max_output or MAX_RESERVED_OUTPUT
        self._input = estimate_input(body)
        self._reservations: dict[Lease, Reservation] = {}

    def reserve(self, lease: Lease) -> None:
        """Raises Refused if the client's quota rules this target out."""
        if not self._path.endswith(_FREE):
            selection, expected = lease.selection, Usage(self._input, self._output)
            self._reservations[lease] = self._ledger.reserve(
                self._admission, selection.target, selection.model, expected
            )

    def free(self, lease: Lease) -> Reservation | None:
        if reservation := self._reservations.pop(lease, None):
            self._ledger.free(self._admission, reservation)
        return reservation

    def settle(self, attempt: Attempt) -> None:
        reservation = self.free(attempt.lease)
        if reservation is not None and _is_billed(attempt):
            cost = self._ledger.charge(self._admission, reservation, *self.usage(attempt)).cost
            attempt.record.cost = None if cost is None else cost / DOLLAR

    def usage(self, attempt: Attempt) -> tuple[Usage, bool]:
        """Also whether it is an estimate."""
        reading = attempt.reading
        usage = reading.usage or Usage(0, 0)
        if usage.searches > 1 and _bills_one_search(attempt.selection):
            usage = msgspec.structs.replace(usage, searches=1)
        is_final = isinstance(reading, DocumentReading) or reading.finished or isinstance(reading.ending, End)
        # Some vendors send zeros in place of nothing, and a negative or absurd count is read as zero too.
        has_output_count = is_final and bool(usage.output or (usage.input and not self._has_output(reading)))
        if has_output_count and usage.input:
            return usage, False
        output = usage.output
        if not has_output_count:
            output = max(reading.estimate_output(), output) if self._output else 0
        return msgspec.structs.replace(usage, input=usage.input or self._input, output=output), True

    def _has_output(self, reading: DocumentReading | EventReading) -> bool:
        if isinstance(reading, EventReading):
            return reading.chars > 0
        if not self._output or self._path == "/completions":  # whose text may be only the prompt, echoed
            return False
        return reading.held_bytes > MAX_EMPTY_ANSWER_BYTES or bool(_TEXT_OR_CALL.search(reading.document.getvalue()))


def _bills_one_search(selection: Selection) -> bool:
    dialects = selection.target.provider.dialects.values()
    return any(dialect.profile.models.traits(selection.model).one_search_billed for dialect in dialects)


def _is_billed(attempt: Attempt) -> bool:
    """A vendor bills for a request that we walked away from, but not for one that it failed with nothing to show."""
    record, reading = attempt.record, attempt.reading
    answered = record.first_token_s is not None or (reading.finished and reading.usage is not None)
    return attempt.billable and (answered or record.code in (None, CANCELLED))
