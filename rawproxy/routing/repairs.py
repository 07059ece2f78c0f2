"""Decides when a refused request is changed and sent again, and remembers the changes that worked."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rawproxy.llm.errors.failure import Code, Failure, Repair
from rawproxy.llm.jsonio import split_object
from rawproxy.routing.conversation import conversation_of
from rawproxy.routing.lease import Selection
from rawproxy.routing.rendezvous import digest

MAX_REPAIRS = 4  # For each model, a request gets at most this many repairs from rules. `PLAIN_FORM` does not count.
REMEMBERED_S = 600
MAX_SUBJECTS = 4096
MAX_REMEMBERED = 16  # The most unscoped repairs that are remembered for one subject.
MAX_SCOPED = 16_384  # The most scoped repairs (for one conversation or set of tools) that are remembered in all.

# The last resort, for a refusal that no rule can repair. `llm/adapt/plain_form.py` says what it changes.
PLAIN_FORM = Repair((("plain_form", ("history", "schemas")),), lasting=False)

# Repairs are remembered by subject: a client, a provider and a model. The client is included because a vendor may echo
# a request's text in its refusal, and one client's words must not alter another's requests.
Subject = tuple[str, str, str]


def subject_of(client: str | None, selection: Selection) -> Subject:
    return client or "", selection.target.provider.name, selection.model


def worth_trying(refusal: Failure, may_be_plain: bool) -> list[Repair]:
    """Returns the repairs for a refusal, in the order in which to try them."""
    repair = refusal.repair
    asks_for_plain = repair is not None and "plain_form" in dict(repair.traits)
    repairs = [] if repair is None or asks_for_plain else [repair]
    # `PLAIN_FORM` cannot help a prompt that is too long or filtered, or a refusal that is about the model or account.
    is_about_form = refusal.code is Code.BAD_REQUEST and refusal.from_vendor and not refusal.moves_on
    return [*repairs, PLAIN_FORM] if may_be_plain and (asks_for_plain or is_about_form) else repairs


def scopes_of(headers: Mapping[str, str], body: bytes) -> dict[str, int]:
    """Returns the request's scopes: hashes of its conversation and of its tools.

    A `PLAIN_FORM` repair is remembered only for later requests with the same hash.
    """
    try:
        tools = split_object(body).get("tools")
    except ValueError:  # An upload's body is not JSON.
        return {}
    scopes = {"history": conversation_of(headers, body), "schemas": digest(bytes(tools)) if tools else None}
    return {part: scope for part, scope in scopes.items() if scope is not None}


def plain_form_for(parts: Iterable[str], scopes: Mapping[str, int]) -> list[Repair]:
    """Returns a repair to remember for each part of the request that `PLAIN_FORM` changed.

    Each applies only to the same conversation or tools, so that one odd request does not simplify all its client's
    others.
    """
    return [Repair((("plain_form", (part,)),), scope=scopes[part]) for part in sorted(parts) if part in scopes]


class LearnedRepairs:
    """The repairs that have worked lately, to apply before the next request is sent. Each table is oldest first."""

    def __init__(self) -> None:
        self._until: dict[Subject, dict[Repair, float]] = {}
        self._scoped: dict[tuple[Subject, int], tuple[Repair, float]] = {}
        self._scoped_until: dict[Subject, float] = {}  # When the last of each subject's scoped repairs ends.

    @property
    def is_empty(self) -> bool:
        return not self._until and not self._scoped

    def recall(self, subject: Subject, now: float, scopes: Iterable[int] = ()) -> tuple[Repair, ...]:
        known = self._until.get(subject)
        if not known and not scopes:
            return ()
        entries = [*(known or {}).items(), *filter(None, (self._scoped.get((subject, scope)) for scope in scopes))]
        return tuple(repair for repair, until in entries if now < until)

    def has_scoped(self, subject: Subject, now: float) -> bool:
        """Returns whether the subject has repairs for particular conversations or tools.

        If it has none, the caller need not work out a request's scopes for `recall`.
        """
        return now < self._scoped_until.get(subject, 0)

    def remember(self, subject: Subject, worked: Iterable[Repair], now: float) -> None:
        until = now + REMEMBERED_S
        for repair in worked:
            if repair.scope is not None:
                _put_last(self._scoped, (subject, repair.scope), (repair, until), MAX_SCOPED)
                _put_last(self._scoped_until, subject, until, MAX_SUBJECTS)
            elif repair.lasting:
                known = {each: end for each, end in self._until.get(subject, {}).items() if now < end}
                _put_last(known, repair, until, MAX_REMEMBERED)
                _put_last(self._until, subject, known, MAX_SUBJECTS)


def _put_last(table: dict[Any, Any], key: object, value: object, most: int) -> None:
    """Makes an entry the newest, and drops the oldest if there are then more than `most`."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]


class Repairs(Struct, eq=False, gc=False):
    """Tracks the repairs of one request: those remembered from earlier requests, and those made after its refusals."""

    _learned: LearnedRepairs
    scopes: dict[str, int] | None = None  # The result of `scopes_of`, or None until something needs it.
    _recalled: dict[Subject, tuple[Repair, ...]] = {}
    _made: dict[Subject, tuple[Repair, ...]] = {}
    _first_refusals: dict[Subject, Failure] = {}

    @property
    def may_be_any(self) -> bool:
        """Whether `so_far` could return anything: this request has been refused, or some repair has been learned."""
        return bool(self._recalled) or not self._learned.is_empty

    @property
    def has_made_any(self) -> bool:
        return bool(self._made)

    def note_refused(self, subject: Subject) -> None:
        """Notes a refusal. If the request was sent without calling `so_far`, it had no remembered repairs.

        Recording that keeps `so_far` from returning repairs that were learned after the request was sent.
        """
        self._recalled.setdefault(subject, ())

    def so_far(self, subject: Subject, now: float) -> tuple[Repair, ...]:
        """Returns the remembered repairs and the request's own.

        The remembered ones are looked up only once. So after a refusal, these are what the request was sent with.
        """
        if subject not in self._recalled:
            self._recalled[subject] = self._learned.recall(subject, now, self.scopes.values() if self.scopes else ())
        return self._recalled[subject] + self._made.get(subject, ())

    def made(self, subject: Subject) -> tuple[Repair, ...]:
        return self._made.get(subject, ())

    def may_try(self, subject: Subject, repair: Repair) -> bool:
        made = self.made(subject)
        by_rule = [each for each in made if each != PLAIN_FORM and each.scope is None]
        return repair not in made and (repair == PLAIN_FORM or len(by_rule) < MAX_REPAIRS)

    def add(self, subject: Subject, repairs: Iterable[Repair], refusal: Failure) -> None:
        self._made[subject] = (*self.made(subject), *repairs)
        self._first_refusals.setdefault(subject, refusal)

    def for_client(self, subject: Subject, failure: Failure) -> Failure:
        """Returns the failure to report to the client.

        If a repaired request is refused again, our repair may be the cause, so the vendor's first refusal is reported.
        """
        first = self._first_refusals.get(subject)
        if first is None or failure.code not in (Code.BAD_REQUEST, first.code):
            return failure
        return replace(first, moves_on=first.moves_on or failure.moves_on)
