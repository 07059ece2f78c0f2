"""One request's search for an answer: it waits as `routing` says, and knows what to tell the client if none comes."""

from collections.abc import Mapping

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.endpoints.counting import NOT_COUNTED, cannot_count
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.delivery import Delivery
from rawproxy.gateway.model.identity import forget_if_refused
from rawproxy.gateway.model.queue import wait_for_slot
from rawproxy.gateway.model.retry_advice import verdict_on
from rawproxy.gateway.model.vendor_http import trace_fields
from rawproxy.gateway.model.writer import RequestWriter
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.outbound import Outbound
from rawproxy.observe.record import MAX_LOGGED_CHARS
from rawproxy.routing.conversation import conversation_of
from rawproxy.routing.failover import Backoff, Failover, Full
from rawproxy.routing.lease import Lease
from rawproxy.routing.slots import Place
from rawproxy.wire.body import Fields


class Search:
    """It holds the prompt, so only the pipeline refers to it."""

    __slots__ = (
        "_failures",
        "_trace",
        "_unsupported",
        "body",
        "call",
        "delivery",
        "exchange",
        "failover",
        "route",
        "writer",
    )

    def __init__(
        self, delivery: Delivery, body: bytes, call: Call, route: ModelRoute, trace: Fields, failover: Failover
    ) -> None:
        self.exchange = delivery.exchange
        self.delivery = delivery
        self.body = body
        self.call = call
        self.route = route
        self.failover = failover
        self.writer = RequestWriter(self.exchange, call, route, len(body))
        self._trace = trace
        self._failures: list[Failure] = []
        self._unsupported: Failure | None = None  # why a target that was skipped could not carry the request

    async def next_lease(self) -> Lease | None:
        """None when nothing is left to try. Raises Refused if the request has queued in vain."""
        exchange = self.exchange
        while True:
            step = self.failover.next(exchange.gateway.timers.now())
            if isinstance(step, Full):
                self.delivery.hold_head()
                step = await wait_for_slot(exchange, self.failover, step)
            if not isinstance(step, Backoff):
                return step
            await exchange.pipeline.sleep(step.seconds)

    def trace_fields(self, attempt: Attempt, outbound: Outbound) -> Fields:
        """The headers by which the vendor's log and spans can be joined to ours."""
        exchange, pick = self.exchange, attempt.pick
        fields = [*self._trace, ("X-Request-Id", exchange.record.request_id)]
        if (trace := exchange.trace) is not None:
            model = exchange.gateway.redactor.hide(pick.model)[:MAX_LOGGED_CHARS]
            adapted = list(outbound.adapted)
            fields += trace.add_attempt(attempt.record, attempt.started_at, pick.target.provider, model, adapted)
        return fields

    def skipped(self, reason: Failure) -> None:
        """The client is told the first reason, unless waiting cures a later one."""
        if self._unsupported is None or reason.retry_after_s is not None:
            self._unsupported = reason

    async def is_answered_by(self, attempt: Attempt) -> bool:
        """Waits for its outcome. A failure goes to `routing`, which has that in mind for the next lease."""
        failure = await self.delivery.outcome(attempt)
        if failure is None:
            return True
        if self.exchange.endpoint.counts and cannot_count(attempt, failure):
            self.skipped(NOT_COUNTED)
            self.failover.skip(attempt.lease)
        else:
            forget_if_refused(attempt.pick.target, self.exchange.gateway.credentials, failure, attempt.record.status)
            await self._repair_or_move_on(attempt, failure)
        self.delivery.settle(attempt)
        return False

    async def _repair_or_move_on(self, attempt: Attempt, failure: Failure) -> None:
        """A repair costs its target nothing, and the same pick comes next."""
        lease = attempt.lease
        if await self.writer.repair(lease.pick, failure, attempt.repairs):
            self.failover.again(lease)
        else:
            failure, now = self.writer.for_client(lease.pick, failure), self.exchange.gateway.timers.now()
            lease.failed(failure, now)
            self.failover.failed(lease, failure, now)
        self._failures.append(failure)

    def verdict(self) -> Failure:
        failures = [*self._untried(), *self._failures]
        if failures:
            return verdict_on(failures)
        assert self._unsupported is not None
        return self._unsupported

    def _untried(self) -> list[Failure]:
        """Of a key that was passed over, and that a later request may use."""
        if self.failover.soonest_cooldown is None:
            return []
        cooldown, target = self.failover.soonest_cooldown
        wait_s = max(cooldown.until - self.exchange.gateway.timers.now(), 0)
        message = f"{target.label}: asked us to wait, and no other target or key is free"
        return [Failure(cooldown.code, message, retry_after_s=wait_s)]


async def begin_search(
    delivery: Delivery, body: bytes, headers: Mapping[str, str], call: Call, route: ModelRoute
) -> Search:
    exchange = delivery.exchange
    gateway, conversation = exchange.gateway, None
    if route.balance == "affinity" and exchange.endpoint.has_history:
        conversation = await gateway.work.run(len(body), conversation_of, headers, body)
    await gateway.discovery.wait_for_first_lookups(route)
    place = Place.of(exchange.client.priority if exchange.client else 0, exchange.started_at)
    failover = Failover(gateway.fleet, route, call.model, place, pinned=call.pinned, conversation=conversation)
    return Search(delivery, body, call, route, trace_fields(headers), failover)
