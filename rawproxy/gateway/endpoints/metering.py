"""Reserves and charges for calls that hold no conversation: audio, images, embeddings, reranking and the like."""

from msgspec.structs import replace

from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.usage import Meter
from rawproxy.llm.endpoints.relayed import at_low_bit_rate, with_estimated_tokens
from rawproxy.llm.events import Usage
from rawproxy.llm.most_usage import most_input
from rawproxy.llm.price import Cost
from rawproxy.quota.admission import Admission, Reservation
from rawproxy.quota.bill import Bill
from rawproxy.quota.ledger import Ledger
from rawproxy.routing.lease import Lease, Selection


class CallMeter(Meter):
    """A call is priced by the usage that it reports, or else by `price.request`, or else by its estimate.

    If the vendor counts no tokens, the estimate's tokens are charged, so that a quota of tokens holds for every call.
    """

    __slots__ = ("_most", "estimate")

    def __init__(self, ledger: Ledger, admission: Admission, estimate: Usage, json_body: bytes = b"") -> None:
        super().__init__(ledger, admission, estimate.input)
        self.estimate = estimate
        # The usage to reserve. Under a budget it errs high, or a rush of calls could overrun the budget.
        self._most = estimate
        if admission.paying.with_budgets and estimate.audio_seconds:
            self._most = at_low_bit_rate(estimate)
        elif admission.paying.with_budgets:
            self._most = replace(estimate, input=max(estimate.input, most_input(json_body)))

    def _expected(self, selection: Selection) -> Usage:
        return self._most

    def _charge(self, attempt: Attempt, reservation: Reservation) -> Bill:
        usage, is_estimate = self.usage(attempt)
        is_cost_exact = False
        if is_estimate:
            # The cost is no estimate if it comes out the same without the estimated tokens.
            measured = attempt.reading.usage or replace(usage, unreported=True)
            is_cost_exact = self._cost(attempt.selection, measured) == self._cost(attempt.selection, usage)
        return self._ledger.charge(self._admission, reservation, usage, is_estimate, is_cost_exact)

    def usage(self, attempt: Attempt) -> tuple[Usage, bool]:
        reported = attempt.reading.usage
        if reported is None:
            by_request = replace(self.estimate, unreported=True)
            return by_request if self._cost(attempt.selection, by_request) else self.estimate, True
        if not (reported.input or reported.output):
            return with_estimated_tokens(reported, self.estimate), True
        if self.estimate.audio_seconds and not reported.audio_seconds and not self._cost(attempt.selection, reported):
            # The reported usage has no price, so the estimated duration is added in case the model is priced by the
            # hour.
            return replace(reported, audio_seconds=self.estimate.audio_seconds), True
        return reported, False

    def _cost(self, selection: Selection, usage: Usage) -> Cost | None:
        return selection.target.provider.prices.cost(selection.model, usage, self._ledger.now())


class LaterPartMeter(CallMeter):
    """Meters a part of a split batch, other than the first.

    It never refuses for lack of budget. The whole batch was admitted, and the client would have a bill and no vectors.
    """

    __slots__ = ()

    def reserve(self, lease: Lease) -> None:
        selection = lease.selection
        reservation = Reservation(selection.target, selection.model, self.estimate)
        self._ledger.reserve(self._admission, reservation, selection.key, is_provided_for=True)
        self._reservations[lease] = reservation


class FirstPartMeter(CallMeter):
    """Reserves for a whole batch. Once `keeps_reservation` is set, the reservation lasts until the exchange ends."""

    __slots__ = ("keeps_reservation",)

    def __init__(self, ledger: Ledger, admission: Admission, estimate: Usage, json_body: bytes) -> None:
        super().__init__(ledger, admission, estimate, json_body)
        self.keeps_reservation = False

    def _charge(self, attempt: Attempt, reservation: Reservation) -> Bill:
        if not self.keeps_reservation:
            return super()._charge(attempt, reservation)
        # Charging ends a reservation, but the later parts still need this one. So an empty copy is charged instead.
        stand_in = replace(reservation, tokens=0, cost=0)
        reservation.rate = None
        return super()._charge(attempt, stand_in)
