"""Writes one call for each target in turn, with the repairs that the target's refusals have called for."""

from collections.abc import Callable

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.routes import writer_for
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Failure, Refused, Repair
from rawproxy.llm.outbound import Outbound
from rawproxy.routing.lease import Pick
from rawproxy.routing.repairs import Repairs, subject_of


class RequestWriter:
    __slots__ = ("_call", "_client", "_gateway", "_repairs", "_route", "_size")

    def __init__(self, exchange: Exchange, call: Call, route: ModelRoute, size: int) -> None:
        self._repairs = Repairs(exchange.gateway.learned_repairs)
        self._gateway = exchange.gateway
        self._client = exchange.record.client
        self._call = call
        self._route = route
        self._size = size

    async def write(self, pick: Pick) -> Outbound:
        """Raises Refused if the target cannot carry the call."""
        return self._call.expect(await self._gateway.work.run(self._size, self._job(pick)))

    def repairs_made(self, pick: Pick) -> tuple[Repair, ...]:
        return self._repairs.made(subject_of(self._client, pick))

    async def repair(self, pick: Pick, refusal: Failure, sent_with: tuple[Repair, ...]) -> bool:
        """Whether the request will now be written differently, and so is worth sending again."""
        repair, subject = refusal.repair, subject_of(self._client, pick)
        if repair is None or not pick.target.settings.adapt:
            return False
        if sent_with != self._repairs.made(subject):  # its rival in a hedge was refused first
            return True
        if not self._repairs.may_try(subject, repair):
            return False
        if not await self._gateway.work.run(self._size, _differ, self._job(pick), self._job(pick, repair)):
            return False
        self._repairs.add(subject, repair, refusal)
        return True

    def for_client(self, pick: Pick, failure: Failure) -> Failure:
        return self._repairs.for_client(subject_of(self._client, pick), failure)

    def _job(self, pick: Pick, *more: Repair) -> Callable[[], Outbound]:
        known = self._repairs.so_far(subject_of(self._client, pick), self._gateway.timers.now())
        return writer_for(self._call, self._route, pick.target, (*known, *more) if pick.target.settings.adapt else ())


def _differ(*jobs: Callable[[], Outbound]) -> bool:
    try:
        before, after = (job() for job in jobs)
    except Refused:
        return False
    return any(getattr(before, part) != getattr(after, part) for part in ("dialect", "path", "headers", "body"))
