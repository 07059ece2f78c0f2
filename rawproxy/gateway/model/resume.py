"""Resumes a stream of plain text that was cut, by asking a target to continue the assistant's turn."""

import asyncio
from dataclasses import replace

from rawproxy.config.schema import ModelRoute, Target
from rawproxy.gateway.memory import Share
from rawproxy.gateway.model.answer import Answer
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.work import Work
from rawproxy.llm.adapt.continuation import continuation_of, continued
from rawproxy.llm.call import Call
from rawproxy.llm.endpoints.table import Endpoint
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Usage
from rawproxy.llm.formats.common.decode import Reading
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile
from rawproxy.llm.stream.splice import Splice
from rawproxy.routing.lease import Selection


def may_resume(route: ModelRoute, call: Call, endpoint: Endpoint) -> bool:
    if call.pinned or endpoint.relay_to:
        return False
    return any(_continuations(target, target.model_for(call.model)) for group in route.targets for target in group)


class Resume:
    """Keeps the text that the client has been sent. The Forwarder stays, with the prompt, to wait for a cut."""

    __slots__ = ("_answer", "_cut", "_share", "_splice", "was_cut")

    def __init__(self, answer: Answer, form: str, share: Share) -> None:
        self.was_cut = False  # Once this is set, every attempt asks for the rest of the answer.
        decoder = DIALECTS[form].decoder(Reading(Profile(ErrorTable())))
        self._splice = answer.encoder = Splice(answer.encoder, decoder, share.take_if_free)
        self._answer = answer
        self._share = share
        self._cut: asyncio.Future[tuple[Attempt, Failure] | None] = asyncio.get_running_loop().create_future()

    def take_over(self, attempt: Attempt, failure: Failure) -> bool:
        """Hands an attempt that failed after its first output to `next_cut`, if the answer can be continued."""
        self._answer.drain()
        if self._cut.done() or not self._splice.cut():
            return False
        self.was_cut = True
        self._share.mark_needed()
        self._cut.set_result((attempt, failure))
        return True

    async def next_cut(self) -> tuple[Attempt, Failure] | None:
        """Waits for the stream to be cut. Returns None if the prompt must be let go first, to make room for others."""
        if not self._cut.done():
            self._share.mark_spare(self._give_up)
        cut = await self._cut
        self._cut = asyncio.get_running_loop().create_future()
        return cut

    def _give_up(self) -> None:
        self._splice.give_up()
        self._cut.set_result(None)

    def add_spent(self, usage: Usage) -> None:
        """Counts what an attempt that was cut has used, so that the client is told the whole answer's usage."""
        self._splice.add_spent(usage)

    def narrow(self, selection: Selection) -> Selection:
        """Leaves the provider only those dialects in which its model can continue. Raises Refused if it has none."""
        target = selection.target
        dialects = {name: target.provider.dialects[name] for name in _continuations(target, selection.model)}
        if not dialects:
            raise Refused(Code.BAD_REQUEST, f"{target.label} cannot continue an assistant's turn")
        target = replace(target, provider=replace(target.provider, dialects=dialects))
        return Selection(target, selection.model, selection.key, selection.replica)

    async def ask_for_rest(self, outbound: Outbound, selection: Selection, work: Work) -> None:
        """Turns the request for a whole answer into one for what follows the text so far. Raises Refused."""
        splice = self._splice
        way = _continuations(selection.target, selection.model)[outbound.dialect]
        outbound.body = await work.run(
            len(outbound.body), continued, outbound.body, way, splice.prefix, splice.spent.output
        )
        if outbound.same_dialect:
            # The vendor's own frames would begin a new answer, so they are decoded rather than relayed.
            outbound.same_dialect = False
            outbound.decoder = DIALECTS[outbound.dialect].decoder(Reading(selection.dialect(outbound.dialect).profile))

    def join(self, selection: Selection) -> None:
        """Joins a continuation, whose first output has just come, to the text so far."""
        dialect = next(iter(_continuations(selection.target, selection.model)))
        traits = selection.dialect(dialect).profile.models.traits(selection.model)
        echoes = traits.continuation == "prefix" if traits.echoes_prefix is None else traits.echoes_prefix
        self._splice.join(echoes)


def _continuations(target: Target, model: str) -> dict[str, str]:
    """Returns how the model is asked to continue a turn, for each dialect in which it can."""
    dialects = target.provider.dialects
    return {name: way for name in dialects if (way := continuation_of(name, dialects[name].profile, model))}
