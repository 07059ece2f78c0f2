"""A request's waits: for a slot under `max_streams` or room under a `rate`, and for room in a quota."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.waiting import wait_for
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.net.timers import Timers
from rawproxy.quota.admission import Crowded, Unsettled
from rawproxy.routing.failover import Backoff, Failover, Full
from rawproxy.routing.lease import Lease
from rawproxy.routing.slots import MAX_QUEUED, Lines, QueuePosition, Slots, provider_of

# The first in line polls this often, since nothing announces a slot that another worker frees, a new replica or a
# higher limit.
POLL_S = 0.01
POLL_S_PER_LINE = 0.001  # Each user may have a line for their budget. If there are many, each polls less often.
RETRY_AFTER_S = 1

T = TypeVar("T")


async def wait_for_slot(
    exchange: Exchange, timers: Timers, slots: Slots, failover: Failover, full: Full
) -> Lease | Backoff | None:
    """Queues until `failover` gives any answer other than Full, and returns that answer. Raises Refused."""
    position = failover.position
    step: Lease | Backoff | Full | None = full

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    began = exchange.begin_queueing()
    try:
        while isinstance(step, Full):
            left_s = began + step.timeout_s - timers.now()
            if left_s <= 0:
                raise _overloaded(step, f"no room came free within {step.timeout_s:g} s (timeouts.queue)")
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


async def wait_for_quota(
    exchange: Exchange,
    timers: Timers,
    lines: Lines,
    try_again: Callable[[], T],
    position: QueuePosition,
    crowded: Crowded | Unsettled,
    timeout_s: float,
) -> T:
    """Waits while running requests hold all that is left of a quota, until `try_again` succeeds. Raises Refused.

    The request holds no slot meanwhile, so other clients lose nothing by its wait.
    """

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    ends_at = exchange.begin_queueing() + timeout_s
    try:
        while (left_s := ends_at - timers.now()) > 0:
            woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            lines.join(position, (crowded.line,), wake)
            poll_s = max(POLL_S, len(lines.lines) * POLL_S_PER_LINE)
            await wait_for(timers, min(left_s, poll_s) if lines.is_first(position) else left_s, woken)
            if not lines.is_waiting(position):
                break
            try:
                return try_again()
            except (Crowded, Unsettled) as still_crowded:
                crowded = still_crowded
        raise Refused.of(crowded.failure)
    finally:
        lines.leave(position)
        exchange.end_queueing()


def _overloaded(full: Full, why: str) -> Refused:
    providers = ", ".join(sorted(set(map(provider_of, full.lines))))
    limit = "the vendor's limit is reached (rate)" if full.at_rate else "every slot is taken (max_streams)"
    message = f"{providers}: {limit}, and {why}"
    return Refused(Code.OVERLOADED, message, retry_after_s=RETRY_AFTER_S)
