"""Finds the answer to one model request: it tries what `routing` offers, in turn, until a target gives output.

`Forwarder._find_answer` is the retry loop, and the methods below it are that loop's steps, in order. A Forwarder holds
the prompt, and only the request's task holds the Forwarder. So the prompt is freed when `run` returns, which for a
stream is at its first output. From then on, the attempt's reports to its `Delivery` drive the answer.
"""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.endpoints.counting import NOT_COUNTED, cannot_count, needs_estimate, send_estimate
from rawproxy.gateway.exchange import CANCELLED, Exchange
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.delivery import Delivery, DocumentDelivery, StreamDelivery
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.model.hedge import has_server_tools, may_hedge
from rawproxy.gateway.model.plan import find_route, for_embeddings
from rawproxy.gateway.model.queue import wait_for_budget, wait_for_slot
from rawproxy.gateway.model.repair import RequestWriter
from rawproxy.gateway.model.response_keeper import keeper_for
from rawproxy.gateway.model.resume import Resume, may_resume
from rawproxy.gateway.model.retry_advice import failure_to_report
from rawproxy.gateway.model.stored_state import NOTHING_STORED, Resolved, is_unknown_id, resolve
from rawproxy.gateway.model.usage import meter_for
from rawproxy.gateway.model.vendor_http import Signer, signer_for, trace_fields, vendor_head
from rawproxy.gateway.waiting import sleep, wait_for
from rawproxy.gateway.work import MAX_INLINE_BYTES, Work
from rawproxy.llm.call import Call
from rawproxy.llm.demand import user_in
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.outbound import Outbound
from rawproxy.observe.record import MAX_LOGGED_CHARS
from rawproxy.quota.admission import Admission, Crowded
from rawproxy.routing.conversation import conversation_of
from rawproxy.routing.failover import Backoff, Failover, Full
from rawproxy.routing.lease import Lease, Selection
from rawproxy.routing.repairs import subject_of
from rawproxy.routing.slots import QueuePosition
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request


async def serve(exchange: ModelExchange, request: Request) -> None:
    """Serves a POST to an endpoint that names a model."""
    exchange.authenticate(request)
    await forward(exchange.gateway, exchange, await exchange.read_body(request), request.headers)


async def forward(gateway: Gateway, exchange: ModelExchange, body: bytes, headers: Mapping[str, str]) -> None:
    """Routes and admits a request whose client is known, and gets it its answer. Raises Refused."""
    call, route = await parse_call(gateway.work, exchange, body, headers)
    stored = NOTHING_STORED
    if call.form == "responses":
        stored = await resolve(exchange, call, body)
    if stored.body is not None:
        body = stored.body
        call, route = await parse_call(gateway.work, exchange, body, headers)
    meter = meter_for(gateway.ledger, admit(gateway, exchange), exchange.endpoint, call, body)
    kind = StreamDelivery if call.stream else DocumentDelivery
    exchange.delivery = kind(gateway, exchange, call, route, meter)
    if call.form == "responses":
        call.asked.previous_id = stored.previous_id
        call.asked.storable = exchange.config.responses.keep is not None
        exchange.delivery.response_keeper = keeper_for(exchange, call, body, stored)
    await find_answer(exchange.delivery, route, call, body, headers, len(body), stored)
    exchange.share.close()


def admit(gateway: Gateway, exchange: ModelExchange) -> Admission:
    """Counts the request against its client's quota. Raises Refused."""
    # A ticket's request was counted when the ticket was issued.
    exchange.admission = gateway.ledger.admit(
        exchange.client, exchange.record.user, request=not exchange.for_event_source
    )
    return exchange.admission


async def find_answer(
    delivery: Delivery,
    route: ModelRoute,
    call: Call,
    body: bytes,
    headers: Mapping[str, str],
    size: int,
    stored: Resolved = NOTHING_STORED,
) -> None:
    """Tries the route's targets until `delivery` has an answer, or the client has an error. Raises Refused.

    `size` is the bytes of JSON that writing a target's request may have to parse. It decides where that is done.
    """
    exchange = delivery.exchange
    gateway = exchange.gateway
    conversation = None
    if route.balance == "affinity" and exchange.endpoint.has_history:
        conversation = await gateway.work.run(len(body), conversation_of, headers, body)
    await gateway.discovery.wait_for_first_lookups(route)
    position = QueuePosition.of(exchange.client.priority if exchange.client else 0, exchange.started_at)
    home = stored.home_in(gateway.fleet, route, call.model)
    # Ids whose account is unknown are offered to each account in turn. Other stored state is sought only at the first.
    sought_ids = stored.vendor_ids if home is None else ()
    pinned = home is not None if stored.vendor_ids else call.pinned
    failover = Failover(
        gateway.fleet,
        route,
        call.model,
        position,
        pinned=pinned,
        conversation=conversation,
        home=home,
        fits_rate=delivery.meter.fits_rate,
    )
    await Forwarder(gateway, delivery, failover, route, call, body, headers, size, sought_ids).run()


async def parse_call(
    work: Work, exchange: Exchange, body: bytes, headers: Mapping[str, str]
) -> tuple[Call, ModelRoute]:
    """Reads the top level of a request's body, and finds the route for its model. Raises Refused."""
    if len(body) > MAX_INLINE_BYTES:
        exchange.share.take(len(body))  # A second copy comes back from the child process.
    call = await work.run(len(body), exchange.endpoint.parse, body, headers)
    client = exchange.client
    if client is not None and client.users is not None and client.users.header is None:
        exchange.record.user = exchange.gateway.ledger.user_name(client, user_in(call.fields))
    route = find_route(exchange.config, exchange.client, call.model, exchange.record)
    return call, for_embeddings(route, call.model) if exchange.endpoint.embeds else route


class Forwarder:
    __slots__ = (
        "_body",
        "_call",
        "_delivery",
        "_exchange",
        "_failover",
        "_failures",
        "_gateway",
        "_headers",
        "_resume",
        "_route",
        "_skip_reason",
        "_sought_ids",
        "_timers",
        "_writer",
    )

    def __init__(
        self,
        gateway: Gateway,
        delivery: Delivery,
        failover: Failover,
        route: ModelRoute,
        call: Call,
        body: bytes,
        headers: Mapping[str, str],
        size: int,
        sought_ids: Sequence[str],
    ) -> None:
        self._gateway = gateway
        self._timers = gateway.timers
        self._delivery = delivery
        self._exchange = delivery.exchange
        self._failover = failover
        self._route = route
        self._call = call
        self._body = body
        self._headers = headers
        self._sought_ids = sought_ids
        self._writer = RequestWriter(gateway, delivery.exchange.record.client, route, call, body, headers, size)
        self._failures: list[Failure] = []
        self._skip_reason: Failure | None = None  # Why a target was passed over without being sent anything.
        self._resume: Resume | None = None

    async def run(self) -> None:
        """Returns once the client has its answer, the start of it, or an error. Raises Refused."""
        delivery = self._delivery
        if isinstance(delivery, StreamDelivery) and may_resume(self._route, self._call, self._exchange.endpoint):
            self._resume = delivery.resume = Resume(delivery.answer, self._call.form, self._exchange.share)
        if not await self._find_answer():
            self._give_up()
        elif self._resume is not None:
            await self._resume_after_cuts(self._resume)

    # The retry loop.

    async def _find_answer(self) -> bool:
        """Returns True once the client has its answer or the start of it, and False when nothing is left to try."""
        while lease := await self._next_lease():
            try:
                attempt = await self._send(lease)
            except Crowded as crowded:
                await self._wait_for_budget(lease, crowded)
                continue
            if attempt is None:
                continue
            if may_hedge(self._route, self._call):
                answered = await self._race(attempt)
            else:
                answered = await self._is_answered_by(attempt)
            if answered:
                return True
        return False

    async def _next_lease(self) -> Lease | None:
        """Asks `routing` where to send the request, and waits if it says to. Raises Refused if the queue times out."""
        while True:
            step = self._failover.next(self._timers.now())
            if isinstance(step, Full):
                self._delivery.hold_head()
                step = await wait_for_slot(
                    self._exchange, self._timers, self._gateway.fleet.slots, self._failover, step
                )
            if not isinstance(step, Backoff):
                return step
            await sleep(self._timers, step.seconds)

    async def _wait_for_budget(self, unused: Lease, crowded: Crowded) -> None:
        """Waits for room in a budget, after which the same target may be tried. Raises Refused."""
        self._failover.offer_again(unused)
        self._delivery.hold_head()
        timeout_s = unused.selection.target.settings.timeouts.queue
        await wait_for_budget(self._exchange, self._delivery.meter, self._failover.position, crowded, timeout_s)

    async def _send(self, lease: Lease) -> Attempt | None:
        """Reserves the cost, writes the request, signs it and starts an attempt. Returns None if nothing was sent.

        Raises Crowded if other requests have reserved the rest of a budget.
        """
        attempt = None
        selection = lease.selection
        try:
            try:
                self._delivery.meter.reserve(lease)
                outbound = await self._write(selection)
            except Refused as refusal:
                self._note_skipped(refusal.failure)
                return None
            signer = await signer_for(selection.target, self._gateway.credentials, outbound.body)
            if self._delivery.answering is None:  # Otherwise this was to be a hedge, and is no longer needed.
                attempt = self._start_attempt(lease, outbound, signer)
            return attempt
        finally:
            # This also runs when the client leaves during one of the waits above.
            if attempt is None:
                self._failover.skip(lease)
                self._delivery.meter.free(lease)

    async def _write(self, selection: Selection) -> Outbound:
        """Writes the request as this target is to get it. Raises Refused if the target cannot carry it."""
        work = self._gateway.work
        resume = self._resume if self._resume is not None and self._resume.was_cut else None
        if resume is not None:
            selection = resume.narrow(selection)
        outbound = await self._writer.write(selection)
        if resume is not None:
            await resume.ask_for_rest(outbound, selection, work)
        return outbound

    def _start_attempt(self, lease: Lease, outbound: Outbound, signer: Signer | Failure | None) -> Attempt:
        """If there is a Failure in place of a signer, the attempt fails with it at once, and is logged as usual."""
        gateway = self._gateway
        selection = lease.selection
        if not isinstance(signer, Failure):
            self._exchange.share.take(len(outbound.body))  # It is given back when the attempt drops the body.
        attempt = Attempt(
            self._delivery,
            lease,
            outbound,
            streamed=self._call.stream,
            network=gateway.network,
            limits=self._exchange.config.limits,
            redactor=gateway.redactor,
            share=self._exchange.share.for_answer(),
            secret=signer.secret if isinstance(signer, Signer) else selection.key,
            repairs=self._writer.repairs.made(subject_of(self._exchange.record.client, selection)),
        )
        attempt.recorder.log_vendor_errors = self._exchange.config.log_vendor_errors
        self._delivery.add(attempt)
        self._delivery.meter.watch(attempt)
        trace = self._trace_fields(attempt)
        if isinstance(signer, Failure):
            attempt.fail(signer)
        else:
            attempt.start(vendor_head(selection, outbound, trace, signer), outbound.body)
        return attempt

    def _trace_fields(self, attempt: Attempt) -> Fields:
        """Returns the headers by which the vendor's log and spans can be joined to ours."""
        fields = trace_fields(self._headers)
        fields.append(("X-Request-Id", self._exchange.record.request_id))
        if (trace := self._exchange.trace) is not None:
            provider = attempt.selection.target.provider
            model = self._gateway.redactor.hide(attempt.selection.model)[:MAX_LOGGED_CHARS]
            fields += trace.add_attempt(attempt.record, attempt.started_at, provider, model, list(attempt.adapted))
        return fields

    async def _is_answered_by(self, attempt: Attempt) -> bool:
        """Waits for the attempt's outcome. After a failure, it tells `routing` what the next lease must allow for."""
        failure = await self._delivery.outcome(attempt)
        if failure is None:
            return True
        if self._exchange.endpoint.counts and cannot_count(attempt, failure):
            self._note_skipped(NOT_COUNTED)
            self._failover.skip(attempt.lease)
        elif self._sought_ids and is_unknown_id(failure, attempt.record.status, self._sought_ids):
            self._failures.append(replace(failure, moves_on=True))
            self._failover.rule_out_account(attempt.lease)
        elif await self._writer.repair(attempt, failure, may_be_plain=not (self._resume and self._resume.was_cut)):
            self._failures.append(failure)
            self._failover.again(attempt.lease)  # A repair is not held against the target, which is tried next.
        else:
            self._note_failed(attempt, failure)
        self._delivery.end_attempt(attempt)
        return False

    def _note_failed(self, attempt: Attempt, failure: Failure) -> None:
        selection = attempt.selection
        # Without a status, it was we who failed to get a credential, so there is none to forget.
        if failure.code is Code.AUTH_FAILED and attempt.record.status:
            self._gateway.credentials.refused(selection.target.provider.identity)
        failure = self._writer.repairs.for_client(subject_of(self._exchange.record.client, selection), failure)
        self._failures.append(failure)
        now = self._timers.now()
        attempt.lease.failed(failure, now)
        self._failover.failed(attempt.lease, failure, now)

    def _note_skipped(self, reason: Failure) -> None:
        """Keeps the first reason for the client, unless a later one can be cured by waiting."""
        if self._skip_reason is None or reason.retry_after_s is not None:
            self._skip_reason = reason

    def _give_up(self) -> None:
        """Tells the client why there is no answer. A request to count tokens gets an estimate instead."""
        failures = self._failures
        if self._failover.soonest_cooldown is not None:
            # A key was passed over because it is cooling down. Its wait may be the client's Retry-After.
            cooldown, target = self._failover.soonest_cooldown
            message = f"{target.label}: asked us to wait, and no other target or key is free"
            wait_s = max(cooldown.until - self._timers.now(), 0)
            failures = [Failure(cooldown.code, message, retry_after_s=wait_s), *failures]
        failure = failure_to_report(failures) if failures else self._skip_reason
        assert failure is not None
        if needs_estimate(self._exchange.endpoint, failure):
            send_estimate(self._exchange, self._body)
        else:
            self._exchange.fail(failure)

    # Hedging: a stream that is slow to give output gets a second attempt beside it.

    async def _race(self, first: Attempt) -> bool:
        """Returns whether `first` answers, or else the hedge that joins it if it is slow."""
        second = await self._hedge_if_slow(first)
        if second is None:
            return await self._is_answered_by(first)
        await asyncio.wait([first.outcome, second.outcome], return_when=asyncio.FIRST_COMPLETED)
        # A failure is taken first, so that `routing` hears of it even if the other attempt has answered since.
        first_failed = first.outcome.done() and first.outcome.result() is not None
        one, other = (first, second) if first_failed else (second, first)
        answered = await self._is_answered_by(one) or await self._is_answered_by(other)
        for attempt in first, second:
            if attempt.record.code == CANCELLED:  # It did not fail, so it may yet resume the winner's answer.
                self._failover.offer_again(attempt.lease)
        return answered

    async def _hedge_if_slow(self, first: Attempt) -> Attempt | None:
        route = self._route
        assert route.hedge is not None
        budget = self._gateway.fleet.hedges[route.model]
        if len(self._exchange.record.attempts) == 1:
            budget.earn()
        if await wait_for(self._timers, route.hedge, first.outcome):
            return None
        if await self._gateway.work.run(len(self._body), has_server_tools, self._body, route.drop):
            return None
        if not budget.spend():
            return None
        second = await self._send_hedge(first)
        if second is None:
            budget.refund()
        else:
            second.record.hedge = True
        return second

    async def _send_hedge(self, first: Attempt) -> Attempt | None:
        """A hedge never queues, and a lack of memory or money for it costs the request none of its later tries."""
        unsent = []
        try:
            while not first.outcome.done() and (lease := self._failover.ready(self._timers.now())):
                unsent.append(lease)
                if second := await self._send(lease):
                    unsent.pop()
                    return second
        except (Refused, Crowded):
            pass
        finally:
            for lease in unsent:
                self._failover.offer_again(lease)
        return None

    # Resuming: when a stream of text is cut, another attempt is asked for the rest.

    async def _resume_after_cuts(self, resume: Resume) -> None:
        """Whatever keeps the answer from going on, even a full queue, the client is told of the cut itself."""
        while found := await resume.next_cut():
            attempt, cut = found
            self._failover.failed(attempt.lease, cut, self._timers.now())
            self._delivery.end_attempt(attempt)
            resume.add_spent(self._delivery.meter.usage(attempt)[0])
            with contextlib.suppress(Refused):
                if await self._find_answer():
                    continue
            self._exchange.fail(cut)
            return
