"""Resuming: when a stream of plain text is cut, a target that can continue an assistant's turn is asked to."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from rawproxy.config.schema import Target
from rawproxy.gateway.model.answer import Answer
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.search import Search
from rawproxy.llm.adapt.continuation import continuation_of, continued
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.formats.common.decode import Reading
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile
from rawproxy.llm.stream.splice import Splice
from rawproxy.routing.lease import Pick


class Resume:
    """While an exchange has one, its pipeline outlives the first output, and so does the prompt."""

    __slots__ = ("_answer", "_cut", "_search", "_splice", "was_cut")

    def __init__(self, search: Search, answer: Answer) -> None:
        self.was_cut = False  # if so, attempts are for the rest of the answer
        decoder = DIALECTS[search.call.form].decoder(Reading(Profile(ErrorTable())))
        self._splice = answer.encoder = Splice(answer.encoder, decoder, search.exchange.share.take)
        self._search = search
        self._answer = answer
        self._cut: asyncio.Future[tuple[Attempt, Failure]] = asyncio.get_running_loop().create_future()

    def takes(self, attempt: Attempt, failure: Failure) -> bool:
        """For an attempt that has failed after output. If so, `next_cut` gives it to the pipeline."""
        self._answer.drain()
        if self._cut.done() or not self._splice.cut():
            return False
        self.was_cut = True
        self._cut.set_result((attempt, failure))
        return True

    async def next_cut(self) -> Failure:
        """Waits for one, and settles the attempt that was cut."""
        attempt, failure = await self._cut
        self._cut, search = asyncio.get_running_loop().create_future(), self._search
        search.failover.failed(attempt.lease, failure, search.exchange.gateway.timers.now())
        search.delivery.settle(attempt)
        self._splice.add_spent(search.delivery.meter.usage(attempt)[0])
        return failure

    async def write(self, pick: Pick) -> Outbound:
        """The request for the rest of the answer. Raises Refused."""
        ways, splice, work = _ways(pick.target, pick.model), self._splice, self._search.exchange.gateway.work
        if not ways:
            raise Refused(Code.BAD_REQUEST, f"{pick.target.label} cannot continue an assistant's turn")
        outbound = await self._search.writer.write(_speaking_only(ways, pick))
        body, way = outbound.body, ways[outbound.dialect]
        outbound.body = await work.run(len(body), continued, body, way, splice.prefix, splice.spent.output)
        if outbound.same_dialect:  # its own frames would begin an answer anew, so they are decoded
            reading = Reading(pick.dialect(outbound.dialect).profile)
            outbound.same_dialect, outbound.decoder = False, DIALECTS[outbound.dialect].decoder(reading)
        return outbound

    def join(self, pick: Pick) -> None:
        """A continuation's first output has come."""
        self._splice.join(echoes="prefix" in _ways(pick.target, pick.model).values())


def may_resume(search: Search) -> bool:
    call, route = search.call, search.route
    if not route.resume or call.pinned or search.exchange.endpoint.relay_to:
        return False
    return any(_ways(target, target.model_for(call.model)) for equals in route.targets for target in equals)


def _speaking_only(dialects: Iterable[str], pick: Pick) -> Pick:
    provider = pick.target.provider
    provider = replace(provider, dialects={name: provider.dialects[name] for name in dialects})
    return Pick(replace(pick.target, provider=provider), pick.model, pick.key, pick.replica)


def _ways(target: Target, model: str) -> dict[str, str]:
    """By dialect, for those in which the model can continue."""
    dialects = target.provider.dialects
    return {name: way for name in dialects if (way := continuation_of(name, dialects[name].profile, model))}
