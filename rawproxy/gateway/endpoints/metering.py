"""Reserves and charges for calls that hold no conversation: audio, images, embeddings, reranking and the like."""

import dataclasses

from msgspec.structs import replace

from rawproxy.gateway.exchange import CANCELLED
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.usage import Meter
from rawproxy.llm.endpoints.relayed import with_estimated_tokens
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.events import Usage
from rawproxy.llm.price import DOLLAR, Cost
from rawproxy.quota.ledger import Admission, Ledger, Reservation
from rawproxy.routing.lease import Lease, Selection


class CallMeter(Meter):
    """A call is priced by the usage that it reports, or else by `price.request`, or else by its estimate.

    If the vendor counts no tokens, the estimate's tokens are charged, so that a quota of tokens holds for every call.
    """

    __slots__ = ("estimate",)

    def __init__(self, ledger: Ledger, admission: Admission, estimate: Usage) -> None:
        super().__init__(ledger, admission, "", b"", None)
        self.estimate = estimate

    def reserve(self, lease: Lease) -> None:
        selection = lease.selection
        self._reservations[lease] = self._ledger.reserve(
            self._admission, selection.target, selection.model, self.estimate
        )

    def settle(self, attempt: Attempt) -> None:
        reservation = self.free(attempt.lease)
        record = attempt.record
        # A vendor bills for a request that we walked away from, but not for one that it failed with nothing to show.
        is_billed = attempt.billable and (record.first_token_s is not None or record.code in (None, CANCELLED))
        if reservation is None or not is_billed:
            return
        usage, is_estimate = self.usage(attempt)
        bill = self._ledger.charge(self._admission, reservation, usage, is_estimate)
        record.cost = None if bill.cost is None else bill.cost / DOLLAR
        measured = attempt.reading.usage or replace(usage, unreported=True)
        if is_estimate and self._cost(attempt.selection, measured) == Cost(bill.cost or 0, exact=True):
            self._admission.bills[-1] = dataclasses.replace(bill, exact=True)  # No estimated token was priced.

    def usage(self, attempt: Attempt) -> tuple[Usage, bool]:
        reported = attempt.reading.usage
        if reported is None:
            by_request = replace(self.estimate, unreported=True)
            return by_request if self._cost(attempt.selection, by_request) else self.estimate, True
        if not (reported.input or reported.output):
            return with_estimated_tokens(reported, self.estimate), True
        if self.estimate.audio_seconds and not reported.audio_seconds and not self._cost(attempt.selection, reported):
            return replace(reported, audio_seconds=self.estimate.audio_seconds), True  # It is priced by the hour.
        return reported, False

    def _cost(self, selection: Selection, usage: Usage) -> Cost | None:
        return selection.target.provider.prices.cost(selection.model, usage, self._ledger.now())


class LaterPartMeter(CallMeter):
    """For each part of a split batch after the first. The whole batch has been admitted, so a part is never refused
    for lack of budget. That would leave the client with a bill and no vectors.
    """

    __slots__ = ()

    def reserve(self, lease: Lease) -> None:
        selection = lease.selection
        if self._admission.client.quota.limits_cost and not self._cost(selection, self.estimate):
            raise Refused(Code.FORBIDDEN, f"{selection.name}: this model has no price, and the client has a cost quota")
        self._reservations[lease] = Reservation(selection.target, selection.model)


class FirstPartMeter(CallMeter):
    """Reserves for a whole batch. Once `keeps_reservation` is set, that lasts until the exchange ends."""

    __slots__ = ("keeps_reservation",)

    def __init__(self, ledger: Ledger, admission: Admission, estimate: Usage) -> None:
        super().__init__(ledger, admission, estimate)
        self.keeps_reservation = False

    def free(self, lease: Lease) -> Reservation | None:
        return self._reservations.pop(lease, None) if self.keeps_reservation else super().free(lease)
