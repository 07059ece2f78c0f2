"""A request's wait for a slot, while every replica that could serve it is at `max_streams`."""

import asyncio

from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.waiting import wait_for
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.net.timers import Timers
from rawproxy.routing.failover import Backoff, Failover, Full
from rawproxy.routing.lease import Lease
from rawproxy.routing.slots import MAX_QUEUED, Slots, provider_of

# Nothing announces a slot that another worker frees, a new replica or a higher limit. So the first in line polls.
POLL_S = 0.01
RETRY_AFTER_S = 1


async def wait_for_slot(
    exchange: Exchange, timers: Timers, slots: Slots, failover: Failover, full: Full
) -> Lease | Backoff | None:
    """Queues until `failover` gives any answer other than Full, and returns that answer. Raises Refused."""
    position = failover.position
    began = timers.now() - (exchange.record.queued_s or 0)  # The timeout is for all of a request's waits together.
    step: Lease | Backoff | Full | None = full

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    exchange.begin_queueing()
    try:
        while isinstance(step, Full):
            left_s = began + step.timeout_s - timers.now()
            if left_s <= 0:
                raise _overloaded(step, f"none came free within {step.timeout_s:g} s (timeouts.queue)")
            woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            slots.join(position, step.lines, wake)
            await wait_for(timers, min(left_s, POLL_S) if slots.is_first(position) else left_s, woken)
            if not slots.is_waiting(position):
                raise _overloaded(step, f"the queue is full, with {MAX_QUEUED} requests that go first")
            step = failover.next(timers.now())
        return step
    finally:
        slots.leave(position)
        exchange.end_queueing()


def _overloaded(full: Full, why: str) -> Refused:
    providers = ", ".join(sorted(set(map(provider_of, full.lines))))
    message = f"{providers}: every slot is taken (max_streams), and {why}"
    return Refused(Code.OVERLOADED, message, retry_after_s=RETRY_AFTER_S)
