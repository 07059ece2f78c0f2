"""Writes one call's request for each of its targets, and writes it anew when a refusal calls for a repair."""

from collections.abc import Mapping

from msgspec import Struct

from rawproxy.config.schema import ModelRoute, Target
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.plan import writer_for
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Failure, Refused, Repair
from rawproxy.llm.outbound import Outbound
from rawproxy.routing.lease import Selection
from rawproxy.routing.repairs import PLAIN_FORM, Repairs, plain_form_for, scopes_of, subject_of, worth_trying


class RequestWriter(Struct, eq=False, gc=False):
    _gateway: Gateway
    _client: str | None
    _route: ModelRoute
    _call: Call
    _body: bytes
    _headers: Mapping[str, str]
    _size: int  # The bytes of JSON that writing may have to parse. A large request goes to the child process.
    _repairs: Repairs
    _sent_sizes: list[int] = []  # The sizes of the bodies that `write` has returned.
    _ready: tuple[Target, Outbound] | None = None  # A repaired request that is about to be sent.

    async def write(self, selection: Selection) -> Outbound:
        """Returns the request as this target is to get it. Raises Refused if the target cannot carry it."""
        ready = self._ready
        self._ready = None
        if ready is not None and ready[0] is selection.target:
            outbound = ready[1]
        elif self._repairs.may_be_any:
            outbound = await self._write_with(selection)
        else:
            outbound = await self._gateway.work.run(self._size, writer_for(self._call, self._route, selection.target))
        self._sent_sizes.append(len(outbound.body))
        return self._call.expect(outbound)

    def repairs_made(self, selection: Selection) -> tuple[Repair, ...]:
        """Returns the repairs that this target's refusals of this request have led to."""
        return self._repairs.made(subject_of(self._client, selection)) if self._repairs.has_made_any else ()

    def failure_for_client(self, selection: Selection, failure: Failure) -> Failure:
        """Returns the failure to report to the client.

        If a repair did not help, that is the vendor's refusal of the request as the client wrote it.
        """
        return self._repairs.for_client(subject_of(self._client, selection), failure)

    async def repair(self, attempt: Attempt, refusal: Failure, may_be_plain: bool) -> bool:
        """Adopts the first repair that the refusal calls for and that changes the request. Returns whether one did."""
        selection = attempt.selection
        candidates = worth_trying(refusal, may_be_plain)
        if not candidates or not selection.target.settings.adapt:
            return False
        subject = subject_of(self._client, selection)
        self._repairs.note_refused(subject)
        if attempt.repairs != self._repairs.made(subject):
            return True  # The other attempt of a hedge was refused first, and has already led to a repair.
        for repair in candidates:
            outbound = await self._changed_by(repair, selection) if self._repairs.may_try(subject, repair) else None
            if outbound is None:
                continue
            made = [repair]
            if repair == PLAIN_FORM:
                made += plain_form_for(outbound.made_plain, await self._scopes())
            self._repairs.add(subject, made, refusal)
            self._ready = selection.target, outbound
            return True
        return False

    async def _changed_by(self, repair: Repair, selection: Selection) -> Outbound | None:
        """Returns the request with one more repair, or None if that is the same as the one that was refused."""
        try:
            after = await self._write_with(selection, repair)
            if repair == PLAIN_FORM and not after.made_plain:
                return None
            if len(after.body) not in self._sent_sizes:
                return after
            # The refused body was let go once it was sent, so in this rare case it is written again to compare.
            before = await self._write_with(selection)
        except Refused:
            return None
        is_same = all(getattr(before, part) == getattr(after, part) for part in ("dialect", "path", "headers", "body"))
        return None if is_same else after

    async def _write_with(self, selection: Selection, *new_repairs: Repair) -> Outbound:
        gateway = self._gateway
        repairs: tuple[Repair, ...] = ()
        if selection.target.settings.adapt:
            subject = subject_of(self._client, selection)
            now = gateway.timers.now()
            if gateway.learned_repairs.has_scoped(subject, now):
                await self._scopes()
            repairs = self._repairs.so_far(subject, now) + new_repairs
        return await gateway.work.run(self._size, writer_for(self._call, self._route, selection.target, repairs))

    async def _scopes(self) -> dict[str, int]:
        """Returns hashes of the request's conversation and tools.

        Few requests need them, so they are made on demand.
        """
        if self._repairs.scopes is None:
            self._repairs.scopes = await self._gateway.work.run(self._size, scopes_of, self._headers, self._body)
        return self._repairs.scopes
