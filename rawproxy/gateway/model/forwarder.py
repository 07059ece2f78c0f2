"""Finds the answer to one model request: it tries what `routing` offers, in turn, until a target gives output.

`Forwarder._find_answer` is the retry loop, and the methods below it are that loop's steps, in order. This is the way
from a vendor's refusal to the second send:

1. The `Attempt` reads the error and reports it to the `Delivery`, which makes it the attempt's `outcome`.
2. `_is_answered_by` has been waiting for that. If `RequestWriter.repair` can change the request to suit, it calls
   `Failover.again`. Otherwise it calls `Failover.failed`, which decides what may still be tried.
3. The loop comes round. `_next_lease` asks `Failover.next` for a target, replica and key, and waits if it is told to.
4. `_send` writes the request for that target, and starts a new `Attempt`.

A Forwarder holds the prompt, and only the request's task holds the Forwarder. So the prompt is freed when `run`
returns, which for a stream is at its first output. From then on, the attempt's reports drive the answer.
"""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.endpoints.counting import NOT_COUNTED, cannot_count, needs_estimate, send_estimate
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.delivery import Delivery, StreamDelivery
from rawproxy.gateway.model.hedge import has_server_tools, may_hedge
from rawproxy.gateway.model.queue import wait_for_quota, wait_for_slot
from rawproxy.gateway.model.recorder import recorder_for
from rawproxy.gateway.model.repair import RequestWriter
from rawproxy.gateway.model.resume import Resume, may_resume
from rawproxy.gateway.model.retry_advice import failure_to_report
from rawproxy.gateway.model.stored_state import is_unknown_id
from rawproxy.gateway.model.vendor_http import Signer, signer_for, trace_fields, usual_vendor_head, vendor_head
from rawproxy.gateway.waiting import sleep, wait_for
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.outbound import Outbound
from rawproxy.observe.record import CANCELLED, MAX_LOGGED_CHARS
from rawproxy.observe.trace import Trace
from rawproxy.quota.admission import Crowded
from rawproxy.routing.failover import Backoff, Failover, Full
from rawproxy.routing.lease import Lease, Selection
from rawproxy.wire.body import Fields


class Forwarder(Struct, eq=False):
    _gateway: Gateway
    _exchange: Exchange
    _delivery: Delivery
    _failover: Failover
    _writer: RequestWriter
    _route: ModelRoute
    _call: Call
    _body: bytes
    _headers: Mapping[str, str]
    _sought_ids: Sequence[str]
    _failures: list[Failure] = []
    _skip_reason: Failure | None = None  # Why a target was passed over without being sent anything.
    _resume: Resume | None = None

    async def run(self) -> None:
        """Returns once the client has its answer, the start of it, or an error. Raises Refused."""
        delivery = self._delivery
        if (
            self._route.resume
            and isinstance(delivery, StreamDelivery)
            and may_resume(self._route, self._call, self._exchange.endpoint)
        ):
            self._resume = delivery.resume = Resume(delivery.answer, self._call.form, self._exchange.share)
        if await self._find_answer():
            if self._resume is not None:
                await self._resume_after_cuts(self._resume)
        elif not await delivery.send_held_back():
            self._give_up()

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
            if self._route.hedge is not None and may_hedge(self._call):
                answered = await self._race(attempt)
            else:
                answered = await self._is_answered_by(attempt)
            if answered:
                return True
        return False

    async def _next_lease(self) -> Lease | None:
        """Asks `routing` where to send the request, and waits if it says to. Raises Refused if the queue times out."""
        while True:
            step = self._failover.next(self._gateway.timers.now())
            if isinstance(step, Full):
                self._delivery.hold_head()
                step = await wait_for_slot(
                    self._exchange, self._gateway.timers, self._gateway.fleet.slots, self._failover, step
                )
            if not isinstance(step, Backoff):
                return step
            await sleep(self._gateway.timers, step.seconds)

    async def _wait_for_budget(self, unused: Lease, crowded: Crowded) -> None:
        """Waits for room in a budget, after which the same target may be tried. Raises Refused."""
        self._failover.offer_again(unused)
        self._delivery.hold_head()
        timeout_s = unused.selection.target.settings.timeouts.queue
        lines = self._gateway.budget_lines
        await wait_for_quota(
            self._exchange,
            self._gateway.timers,
            lines,
            self._delivery.meter.check_room,
            self._failover.position,
            crowded,
            timeout_s,
        )

    async def _send(self, lease: Lease) -> Attempt | None:
        """Reserves the cost, writes the request, signs it and starts an attempt. Returns None if nothing was sent.

        Raises Crowded if other requests have reserved the rest of a budget.
        """
        attempt = None
        selection = lease.selection
        try:
            try:
                self._delivery.meter.reserve(lease)
                if self._resume is not None and self._resume.was_cut:
                    outbound = await self._write_continuation(selection, self._resume)
                else:
                    outbound = await self._writer.write(selection)
            except Refused as refusal:
                self._note_skipped(refusal.failure)
                return None
            signer = None
            if selection.target.provider.identity is not None:
                signer = await signer_for(selection.target, self._gateway.credentials, outbound.body)
            # If another attempt has answered meanwhile, this one was a hedge and is no longer needed.
            if self._delivery.answering is None:
                attempt = self._start_attempt(lease, outbound, signer)
            return attempt
        finally:
            # The cleanup also runs if the client leaves during one of the waits above.
            if attempt is None:
                self._failover.skip(lease)
                self._delivery.meter.free(lease)

    def _start_attempt(self, lease: Lease, outbound: Outbound, signer: Signer | Failure | None) -> Attempt:
        """Starts an attempt. If `signer` is a Failure, the attempt fails with it at once, and is logged as usual."""
        gateway = self._gateway
        exchange = self._exchange
        delivery = self._delivery
        selection = lease.selection
        if not isinstance(signer, Failure):
            exchange.share.take(len(outbound.body))  # These bytes are given back when the attempt drops the body.
        secret = signer.secret if isinstance(signer, Signer) else selection.key
        recorder = recorder_for(selection, gateway.redactor, exchange.config.log_vendor_errors)
        attempt = Attempt(
            delivery,
            lease,
            outbound,
            self._call.stream,
            gateway.network,
            exchange.config.limits,
            recorder,
            exchange.share.for_answer(),
            secret,
            self._writer.repairs_made(selection),
        )
        delivery.add(attempt)
        delivery.meter.watch(attempt)
        trace = trace_fields(self._headers)
        if exchange.trace is not None:
            trace += self._begin_span(exchange.trace, attempt)
        request_id = exchange.record.request_id
        if isinstance(signer, Failure):
            attempt.fail(signer)
        elif trace or signer or not outbound.body:
            trace.append(("X-Request-Id", request_id))
            attempt.start(vendor_head(selection, outbound, trace, signer), outbound.body)
        else:
            attempt.start(usual_vendor_head(selection, outbound, request_id), outbound.body)
        return attempt

    def _begin_span(self, trace: Trace, attempt: Attempt) -> Fields:
        """Returns the headers by which the vendor's spans can be joined to the attempt's."""
        provider = attempt.selection.target.provider
        model = self._gateway.redactor.hide(attempt.selection.model)[:MAX_LOGGED_CHARS]
        return trace.add_attempt(attempt.record, attempt.started_at, provider, model, list(attempt.adapted))

    async def _is_answered_by(self, attempt: Attempt) -> bool:
        """Returns whether the attempt gave the answer. If it failed, this repairs the request or tells `routing`."""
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
        # A credential that the vendor refused is fetched again. With no status, it was we who failed to get one.
        if failure.code is Code.AUTH_FAILED and attempt.record.status:
            self._gateway.credentials.refused(selection.target.provider.identity)
        failure = self._writer.failure_for_client(selection, failure)
        self._failures.append(failure)
        now = self._gateway.timers.now()
        attempt.lease.failed(failure, now)
        self._failover.failed(attempt.lease, failure, now)

    def _note_skipped(self, reason: Failure) -> None:
        """Keeps the reason why a target was skipped. The first is kept, unless a later one can be cured by waiting."""
        if self._skip_reason is None or reason.retry_after_s is not None:
            self._skip_reason = reason

    def _give_up(self) -> None:
        """Tells the client why there is no answer. A request to count tokens gets an estimate instead."""
        failures = self._failures
        if self._failover.soonest_cooldown is not None:
            # A key was passed over because it is cooling down. Its wait may be the client's Retry-After.
            cooldown, target = self._failover.soonest_cooldown
            message = f"{target.label}: asked us to wait, and no other target or key is free"
            wait_s = max(cooldown.until - self._gateway.timers.now(), 0)
            failures = [Failure(cooldown.code, message, retry_after_s=wait_s), *failures]
        failure = failure_to_report(failures) if failures else self._skip_reason
        assert failure is not None
        if needs_estimate(self._exchange.endpoint, failure):
            send_estimate(self._exchange, self._body)
        else:
            self._delivery.give_up(failure)

    # Hedging: a stream that is slow to give output gets a second attempt beside it.

    async def _race(self, first: Attempt) -> bool:
        """Waits for `first`, starting a hedge if it is slow. Returns whether either attempt gave the answer."""
        second = await self._hedge_if_slow(first)
        if second is None:
            return await self._is_answered_by(first)
        await asyncio.wait([first.outcome, second.outcome], return_when=asyncio.FIRST_COMPLETED)
        # A failure is taken first, so that `routing` hears of it even if the other attempt has answered since.
        first_failed = first.outcome.done() and first.outcome.result() is not None
        one, other = (first, second) if first_failed else (second, first)
        answered = await self._is_answered_by(one) or await self._is_answered_by(other)
        for attempt in first, second:
            # The loser did not fail, so its target stays available to resume the winner's answer.
            if attempt.record.code == CANCELLED:
                self._failover.offer_again(attempt.lease)
        return answered

    async def _hedge_if_slow(self, first: Attempt) -> Attempt | None:
        route = self._route
        assert route.hedge is not None
        budget = self._gateway.fleet.hedges[route.model]
        if len(self._exchange.record.attempts) == 1:
            budget.earn()
        if await wait_for(self._gateway.timers, route.hedge, first.outcome):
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
        """Starts a second attempt at a target that is free now, or returns None.

        If it cannot be sent, for lack of memory or budget, its target stays available for a later retry.
        """
        unsent = []
        try:
            while not first.outcome.done() and (lease := self._failover.ready(self._gateway.timers.now())):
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

    async def _write_continuation(self, selection: Selection, resume: Resume) -> Outbound:
        """Writes a request for the rest of the answer. Raises Refused if this target cannot continue one."""
        selection = resume.narrow(selection)
        outbound = await self._writer.write(selection)
        await resume.ask_for_rest(outbound, selection, self._gateway.work)
        return outbound

    async def _resume_after_cuts(self, resume: Resume) -> None:
        """Asks for the rest of the answer each time that it is cut. If that fails, the client is told of the cut."""
        while found := await resume.next_cut():
            attempt, cut = found
            self._failover.failed(attempt.lease, cut, self._gateway.timers.now())
            self._delivery.end_attempt(attempt)
            resume.add_spent(self._delivery.meter.usage(attempt)[0])
            with contextlib.suppress(Refused):
                if await self._find_answer():
                    continue
            self._exchange.fail(cut)
            return
