"""A request to a model endpoint, as its client sees it. A `Forwarder` finds its answer, and a `Delivery` brings it."""

from msgspec.structs import replace

from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.attempt import Attempt, Pause
from rawproxy.gateway.model.delivery import Delivery, StreamDelivery
from rawproxy.gateway.model.retry_advice import ignores_retry_advice
from rawproxy.gateway.model.usage import TextMeter
from rawproxy.gateway.state.charges import note_charge
from rawproxy.http.downstream import Downstream
from rawproxy.llm.errors.failure import Failure
from rawproxy.observe.record import OK
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request


class ModelExchange(Exchange):
    __slots__ = ("delivery",)

    def __init__(self, gateway: Gateway, downstream: Downstream, request: Request) -> None:
        super().__init__(gateway, downstream, request)
        self.delivery: Delivery | None = None  # None until the request has been admitted.
        self.ignores_retry_advice = ignores_retry_advice(request.headers)

    @property
    def answering(self) -> Attempt | None:
        return self.delivery.answering if self.delivery else None

    def on_client_blocked(self, blocked: bool) -> None:
        if blocked:
            self.gateway.memory.count_send_buffer(self.downstream.connection)
        if attempt := self.answering:
            attempt.pause(Pause.CLIENT, blocked)

    def respond(self, status: int, fields: Fields, body: bytes = b"", code: str = OK) -> None:
        if self.delivery is not None and code == OK and (cost := self.delivery.cost()):
            fields = [*fields, ("X-Rawproxy-Cost", cost)]
        super().respond(status, fields, body, code)

    def fail(self, failure: Failure) -> None:
        failure = replace(failure, advice_ignored=self.ignores_retry_advice)
        if isinstance(self.delivery, StreamDelivery) and self.outlet.status is not None:
            self.delivery.answer.fail(failure)
        else:
            super().fail(failure)

    def on_finish(self) -> None:
        delivery = self.delivery
        # The delivery points back here, and that cycle would last until the next garbage collection.
        self.delivery = None
        # A request that reached no vendor is refunded, unless it issued a ticket (201).
        if not self.record.attempts and self.record.status != 201:
            self.gateway.ledger.refund(self.admission)
        if delivery is not None:
            # The send buffer is counted here too, since the answer's last write may be large, and a client that was
            # already blocked causes no new `on_client_blocked`.
            self.gateway.memory.count_send_buffer(self.downstream.connection)
            delivery.close()
            meter = delivery.meter
            keeper = delivery.response_keeper
            if keeper is not None and keeper.vendor_id and isinstance(meter, TextMeter) and meter.provisional:
                note_charge(self.gateway, keeper.vendor_id, meter.provisional)
