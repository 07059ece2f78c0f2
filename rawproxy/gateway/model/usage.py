"""What each attempt reserves, and what it is charged: the vendor's count, or an estimate where that is missing."""

import re
from abc import ABC, abstractmethod
from functools import partial

from msgspec.structs import replace

from rawproxy.config.schema import Rate
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.reading import DocumentReading, EventReading
from rawproxy.llm.call import Call
from rawproxy.llm.endpoints.table import Endpoint
from rawproxy.llm.errors.failure import Code
from rawproxy.llm.events import End, Usage
from rawproxy.llm.most_usage import most_usage
from rawproxy.llm.price import DOLLAR
from rawproxy.llm.sizes import CHARS_PER_TOKEN, MEDIA_BYTES_PER_TOKEN, MIN_SAMPLE_STEP, attached_bytes
from rawproxy.llm.traits import Traits
from rawproxy.observe.record import CANCELLED
from rawproxy.quota.admission import Admission, Reservation
from rawproxy.quota.bill import Bill, Provisional
from rawproxy.quota.ledger import OUTPUT_STEP, Ledger
from rawproxy.routing.lease import Lease, Selection

UNSEEN_TOKENS_PER_S = 50  # A model is taken to write this fast while we cannot see its output.
MIN_THINKING_S = 1  # A shorter silence in a stream that has output is ordinary delay, and not hidden reasoning.
MAX_EMPTY_ANSWER_BYTES = 64 * 1024

_NO_USAGE = Usage(0, 0)
_TEXT_OR_CALL = re.compile(rb'"(?:text|content|reasoning|reasoning_content|thinking|name|data)": *"[^"]')


def estimate_input(body: bytes) -> int:
    if len(body) <= MIN_SAMPLE_STEP:
        return len(body) // CHARS_PER_TOKEN
    media = attached_bytes(body)
    return (len(body) - media) // CHARS_PER_TOKEN + media // MEDIA_BYTES_PER_TOKEN


class Meter(ABC):
    """Keeps one exchange's attempts in step with the ledger. A subclass says what an attempt may use, and has used."""

    __slots__ = ("_admission", "_input", "_ledger", "_reservations")

    def __init__(self, ledger: Ledger, admission: Admission, input_tokens: int) -> None:
        self._ledger = ledger
        self._admission = admission
        self._input = input_tokens  # An estimate of the request's input tokens.
        self._reservations: dict[Lease, Reservation] = {}
        if admission.paying.token_limits:
            ledger.count_input(admission, input_tokens)

    @abstractmethod
    def _expected(self, selection: Selection) -> Usage:
        """Returns what an attempt is to reserve."""

    @abstractmethod
    def usage(self, attempt: Attempt) -> tuple[Usage, bool]:
        """Returns what an attempt that has ended is to be charged, and whether that is an estimate."""

    def fits_rate(self, selection: Selection, rate: Rate) -> bool:
        """Returns whether an attempt there would stay under the vendor's own limit."""
        provider = selection.target.provider.name
        return self._ledger.fits_rate(self._admission.client, provider, selection.key, rate, self._input)

    def check_room(self) -> None:
        """Raises Crowded while the request must wait for room in a budget, and Refused once that is spent."""
        self._ledger.check_room(self._admission)

    def reserve(self, lease: Lease) -> None:
        """Raises Refused if a quota rules this target out, and Crowded if the request must wait."""
        selection = lease.selection
        admission = self._admission
        if not (admission.paying.with_budgets or admission.counts or selection.target.provider.rates):
            # Nothing is reserved, since no limit would look at the reservation, and a stream would keep it in memory.
            return
        reservation = Reservation(selection.target, selection.model, self._expected(selection))
        self._ledger.reserve(admission, reservation, selection.key)
        self._reservations[lease] = reservation

    def free(self, lease: Lease) -> None:
        """Ends the reservation of a request that was not sent after all."""
        if reservation := self._reservations.pop(lease, None):
            self._ledger.free(self._admission, reservation, was_sent=False)

    def watch(self, attempt: Attempt) -> None:
        """Has a stream's output counted as it comes, if any limit depends on that."""
        reservation = self._reservations.get(attempt.lease)
        if reservation is None or not isinstance(attempt.reading, EventReading):
            return
        if reservation.tokens or reservation.rate or self._admission.counts:
            self._ledger.progress.watch(reservation, partial(self._note_output, reservation, attempt.reading))

    def _note_output(self, reservation: Reservation, reading: EventReading) -> None:
        self._ledger.note_output(self._admission, reservation, reading.estimate_output())

    def settle(self, attempt: Attempt) -> None:
        """Charges an attempt that has ended, if the vendor will bill for it. A second call does nothing."""
        if attempt.is_settled:
            return
        attempt.is_settled = True
        if reservation := self._reservations.pop(attempt.lease, None):
            self._ledger.progress.forget(reservation)
        else:
            reservation = Reservation(attempt.selection.target, attempt.selection.model, _NO_USAGE)
        if self._is_billed(attempt):
            cost = self._charge(attempt, reservation).cost
            attempt.record.cost = None if cost is None else cost / DOLLAR
        else:
            self._ledger.free(self._admission, reservation, was_sent=attempt.billable)

    def cost(self) -> str | None:
        """Returns what the exchange has been charged so far, in US dollars. It is None if nothing had a price."""
        total = None
        for bill in self._admission.bills:
            if bill.cost is not None:
                total = (total or 0) + bill.cost
        if total is None:
            return None
        whole, fraction = divmod(total, DOLLAR)
        return f"{whole}.{fraction:012}".rstrip("0").rstrip(".")

    def _charge(self, attempt: Attempt, reservation: Reservation) -> Bill:
        return self._ledger.charge(self._admission, reservation, *self.usage(attempt))

    def _is_billed(self, attempt: Attempt) -> bool:
        """Whether the vendor will bill for an attempt: yes if we abandoned it, no if it failed with no output."""
        record = attempt.record
        reading = attempt.reading
        if not attempt.billable or (record.status or 0) >= 300:
            return False
        if record.first_token_s is not None or record.code in (None, CANCELLED):
            return True
        if record.timeout is not None:
            return record.status is not None  # After our own timeout, the vendor bills if it had accepted the request.
        return reading.usage is not None and (reading.finished or isinstance(reading, DocumentReading))


class CountingMeter(Meter):
    """For a request to count tokens, which vendors neither bill nor hold against their limits."""

    __slots__ = ()

    def _expected(self, selection: Selection) -> Usage:
        return _NO_USAGE

    def usage(self, attempt: Attempt) -> tuple[Usage, bool]:
        return _NO_USAGE, False

    def fits_rate(self, selection: Selection, rate: Rate) -> bool:
        return True

    def reserve(self, lease: Lease) -> None:
        pass

    def settle(self, attempt: Attempt) -> None:
        pass


class TextMeter(Meter):
    """For a call to a model that writes text."""

    __slots__ = ("_demand", "_may_echo", "_most", "provisional")

    def __init__(self, ledger: Ledger, admission: Admission, endpoint: Endpoint, call: Call, body: bytes) -> None:
        super().__init__(ledger, admission, estimate_input(body))
        self._demand = call.demand
        self._most = most_usage(call.fields, body) if admission.paying.with_budgets else None
        # A completion may only echo its prompt, so text there does not prove output.
        self._may_echo = endpoint.path == "/completions"
        # The charge to correct later, if a background response was charged its reservation.
        self.provisional: Provisional | None = None

    def _expected(self, selection: Selection) -> Usage:
        """Adds to the result of `most_usage` the output and the cache writes that this target could bill."""
        if self._most is None:
            return Usage(self._input, 0)
        traits = _traits_of(selection)
        limit = self._demand.output_limit
        expected = replace(self._most, output=self._most_output(traits, limit or OUTPUT_STEP))
        if expected.output_audio or expected.output_image:
            # Output is reserved at the price of audio or images only if the request states a limit. Otherwise it is a
            # guess, and reserving it at that price would shut other requests out.
            media = expected.output if limit else 0
            expected.output_audio *= media
            expected.output_image *= media
        if traits.cache_marks or traits.cache_breakpoints:
            # All the input is reserved as a cache write. We may add cache marks of our own, and some models write to
            # their cache without any.
            expected.cache_write = expected.input
        return expected

    def _most_output(self, traits: Traits, limit: int) -> int:
        """Returns the most that all the choices together can have, if each has this limit or else the model's own."""
        return min(limit, traits.max_output or limit) * self._demand.choices

    def _is_billed(self, attempt: Attempt) -> bool:
        if super()._is_billed(attempt):
            return True
        # A document that was cut on its way is billed if it shows output, as a stream would be.
        was_cut = attempt.record.code == Code.TRUNCATED and attempt.record.status == 200
        return was_cut and (self._goes_on(attempt) or self._has_output(attempt.reading))

    def _charge(self, attempt: Attempt, reservation: Reservation) -> Bill:
        bill = self._ledger.charge(self._admission, reservation, *self.usage(attempt))
        if bill.estimated and self._goes_on(attempt):
            self.provisional = self._ledger.provisional(self._admission, reservation, bill)
        return bill

    def _goes_on(self, attempt: Attempt) -> bool:
        """Whether the vendor goes on writing this answer in the background, where we will not see its usage."""
        return self._demand.in_background and attempt.same_dialect and not attempt.reading.finished

    def usage(self, attempt: Attempt) -> tuple[Usage, bool]:
        reading = attempt.reading
        usage = reading.usage or Usage(0, 0)
        if usage.searches > 1 and _traits_of(attempt.selection).one_search_billed:
            usage = replace(usage, searches=1)
        is_final = isinstance(reading, DocumentReading) or reading.finished or isinstance(reading.ending, End)
        # An output count of zero is trusted only if the answer shows no output. Some vendors send zeros when they have
        # no count, and a negative or absurd count is read as zero too.
        has_output_count = is_final and bool(usage.output or (usage.input and not self._has_output(reading)))
        if has_output_count and usage.input:
            return usage, False
        output = usage.output if has_output_count else max(self._estimate_output(attempt), usage.output)
        return replace(usage, input=usage.input or self._input, output=output), True

    def _has_output(self, reading: DocumentReading | EventReading) -> bool:
        if isinstance(reading, EventReading):
            return reading.chars > 0
        if self._may_echo:
            return False
        return reading.held_bytes > MAX_EMPTY_ANSWER_BYTES or bool(_TEXT_OR_CALL.search(reading.document.getvalue()))

    def _estimate_output(self, attempt: Attempt) -> int:
        record = attempt.record
        reading = attempt.reading
        seen = reading.estimate_output()
        traits = _traits_of(attempt.selection)
        if self._goes_on(attempt):
            return max(seen, self._most_output(traits, self._demand.output_limit or OUTPUT_STEP))
        if record.timeout is not None and record.first_token_s is None:
            return 0
        if record.code not in (None, CANCELLED) or reading.ending is not None or reading.finished:
            return seen
        with_unseen = seen + round(_seconds_unseen(attempt)) * UNSEEN_TOKENS_PER_S
        return max(seen, min(with_unseen, self._most_output(traits, self._demand.output_limit or with_unseen)))


def meter_for(ledger: Ledger, admission: Admission, endpoint: Endpoint, call: Call, body: bytes) -> Meter:
    return (
        CountingMeter(ledger, admission, 0) if endpoint.counts else TextMeter(ledger, admission, endpoint, call, body)
    )


def _seconds_unseen(attempt: Attempt) -> float:
    """Returns for how long the model of an abandoned attempt may have been writing where we could not see it."""
    record = attempt.record
    duration_s = record.duration_s or 0
    if record.first_token_s is None:
        return duration_s
    silences = record.first_token_s, attempt.longest_gap, attempt.silence(attempt.started_at + duration_s)
    return sum(silence for silence in silences if silence >= MIN_THINKING_S)


def _traits_of(selection: Selection) -> Traits:
    """Returns the model's traits. Those that matter for billing are the same in each of the provider's dialects."""
    return next(iter(selection.target.provider.dialects.values())).profile.models.traits(selection.model)
