"""Hedging: a stream that is slow to give output gets a second attempt beside it, within the route's budget."""

import asyncio
import contextlib
from typing import Any

from rawproxy.gateway.exchange import CANCELLED
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.search import Search
from rawproxy.gateway.model.send import Write, send
from rawproxy.llm.adapt.server_tools import without_tools
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.formats.common.encode import peek
from rawproxy.llm.jsonio import split_object

_ASK_THE_VENDOR_TO_ACT = ("web_search_options", "enable_search", "mcp_servers")


def may_hedge(search: Search) -> bool:
    return search.route.hedge is not None and search.call.stream and not search.call.pinned


async def race(search: Search, first: Attempt, write: Write) -> bool:
    """Whether `first` answers, or the hedge that joins it if it is slow."""
    second = await _hedge(search, first, write)
    if second is None:
        return await search.is_answered_by(first)
    await asyncio.wait([first.outcome, second.outcome], return_when=asyncio.FIRST_COMPLETED)
    # A failure is taken first, so that `routing` hears of it even if the other has answered since.
    one, other = (first, second) if first.outcome.done() and first.outcome.result() else (second, first)
    answered = await search.is_answered_by(one) or await search.is_answered_by(other)
    for attempt in first, second:
        if attempt.record.code == CANCELLED:  # it did not fail, so it may yet resume the winner's answer
            search.failover.offer_again(attempt.lease)
    return answered


async def _hedge(search: Search, first: Attempt, write: Write) -> Attempt | None:
    exchange, route, body = search.exchange, search.route, search.body
    assert route.hedge is not None
    budget = exchange.gateway.fleet.hedges[route.model]
    if len(exchange.record.attempts) == 1:
        budget.earn()
    with contextlib.suppress(TimeoutError):
        await exchange.pipeline.within(route.hedge, first.outcome)
    if first.outcome.done() or await exchange.gateway.work.run(len(body), has_server_tools, body, route.drop):
        return None
    if not budget.spend():
        return None
    if second := await _send_second(search, first, write):
        second.record.hedge = True
    else:
        budget.refund()
    return second


async def _send_second(search: Search, first: Attempt, write: Write) -> Attempt | None:
    """A hedge never queues. A lack of memory or money for two attempts must not end the request, or its failover."""
    failover, now, unsent = search.failover, search.exchange.gateway.timers.now, []
    try:
        while not first.outcome.done() and (lease := failover.ready(now())):
            unsent.append(lease)
            if second := await send(search, lease, write):
                unsent.pop()
                return second
    except Refused:
        pass
    finally:
        for lease in unsent:
            failover.offer_again(lease)
    return None


def has_server_tools(body: bytes, drop: frozenset[str]) -> bool:
    """Whether the vendor would act, and not only answer. That must not happen twice."""
    try:
        fields = without_tools(split_object(body), drop)
        tools = [tool.need(dict) for tool in peek(fields, "tools").each()]
        if any(peek(fields, name).value not in (None, False, []) for name in _ASK_THE_VENDOR_TO_ACT):
            return True
    except Refused:
        return True  # what we cannot read, we cannot call safe
    return not all(map(_is_clients_own, tools))


def _is_clients_own(tool: dict[str, Any]) -> bool:
    if "type" in tool:
        return tool["type"] in ("function", "custom", "namespace")
    return "name" in tool or tool.keys() <= {"function", "functionDeclarations", "function_declarations"}
