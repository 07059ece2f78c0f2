"""A request's wait for a slot, while every replica that could serve it is at `max_streams`."""

import asyncio
import contextlib

from rawproxy.gateway.exchange import Exchange
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.routing.failover import Backoff, Failover, Full
from rawproxy.routing.lease import Lease
from rawproxy.routing.slots import MAX_QUEUED, provider_of

# How often the first in line looks for what frees a slot unannounced: another worker, a new replica, a higher limit.
POLL_S = 0.01
RETRY_AFTER_S = 1


async def wait_for_slot(exchange: Exchange, failover: Failover, full: Full) -> Lease | Backoff | None:
    """The first step that is not to queue. Raises Refused."""
    slots, place, now = exchange.gateway.fleet.slots, failover.place, exchange.gateway.timers.now
    record, loop = exchange.record, asyncio.get_running_loop()
    joined_at = now()
    began = joined_at - (record.queued_s or 0)  # the timeout is for all of a request's waits together
    step: Lease | Backoff | Full | None = full

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    try:
        while isinstance(step, Full):
            if (left_s := began + step.timeout_s - now()) <= 0:
                raise _overloaded(step, f"none came free within {step.timeout_s:g} s (timeouts.queue)")
            woken: asyncio.Future[None] = loop.create_future()
            slots.join(place, step.lines, wake)
            with contextlib.suppress(TimeoutError):
                await exchange.pipeline.within(min(left_s, POLL_S) if slots.is_first(place) else left_s, woken)
            if not slots.is_waiting(place):
                raise _overloaded(step, f"the queue is full, with {MAX_QUEUED} requests that go first")
            step = failover.next(now())
        return step
    finally:
        slots.leave(place)
        record.queued_s = round(now() - began, 4)
        if exchange.trace is not None:
            exchange.trace.queued.append((joined_at, now()))


def _overloaded(full: Full, why: str) -> Refused:
    providers = ", ".join(sorted(set(map(provider_of, full.lines))))
    message = f"{providers}: every slot is taken (max_streams), and {why}"
    return Refused(Code.OVERLOADED, message, retry_after_s=RETRY_AFTER_S)
