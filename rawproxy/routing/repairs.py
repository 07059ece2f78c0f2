"""When a refused request is changed and sent again, and the memory of the changes that worked."""

from collections.abc import Iterable

from msgspec.structs import replace

from rawproxy.llm.errors.failure import Code, Failure, Repair
from rawproxy.routing.lease import Selection

MAX_REPAIRS = 4  # of one request, for one model
REMEMBERED_S = 600
MAX_SUBJECTS = 4096
MAX_REMEMBERED = 16  # for one subject

# A client, a provider and the model that it was asked for. The client is part of it since a vendor may echo a
# request's text in its refusal, and one client's words must not alter another's requests.
Subject = tuple[str, str, str]


def subject_of(client: str | None, selection: Selection) -> Subject:
    return client or "", selection.target.provider.name, selection.model


class LearnedRepairs:
    def __init__(self) -> None:
        self._until: dict[Subject, dict[Repair, float]] = {}  # the oldest first, at both levels

    def recall(self, subject: Subject, now: float) -> tuple[Repair, ...]:
        known = self._until.get(subject)
        return tuple(repair for repair, until in known.items() if now < until) if known else ()

    def remember(self, subject: Subject, worked: Iterable[Repair], now: float) -> None:
        if not (repairs := [repair for repair in worked if repair.lasting]):
            return
        kept = [entry for entry in self._until.pop(subject, {}).items() if now < entry[1] and entry[0] not in repairs]
        kept += [(repair, now + REMEMBERED_S) for repair in repairs]
        self._until[subject] = dict(kept[-MAX_REMEMBERED:])
        if len(self._until) > MAX_SUBJECTS:
            del self._until[next(iter(self._until))]


class Repairs:
    """Those of one request."""

    __slots__ = ("_first_refusals", "_learned", "_made", "_recalled")

    def __init__(self, learned: LearnedRepairs) -> None:
        self._learned = learned
        self._recalled: dict[Subject, tuple[Repair, ...]] = {}
        self._made: dict[Subject, list[Repair]] = {}
        self._first_refusals: dict[Subject, Failure] = {}

    def so_far(self, subject: Subject, now: float) -> tuple[Repair, ...]:
        """What others learn meanwhile is left out, so that these are the ones that a refused request was sent with."""
        if subject not in self._recalled:
            self._recalled[subject] = self._learned.recall(subject, now)
        return (*self._recalled[subject], *self.made(subject))

    def made(self, subject: Subject) -> tuple[Repair, ...]:
        return tuple(self._made.get(subject, ()))

    def may_try(self, subject: Subject, repair: Repair) -> bool:
        made = self._made.get(subject, [])
        return repair not in made and len(made) < MAX_REPAIRS

    def add(self, subject: Subject, repair: Repair, refusal: Failure) -> None:
        self._made.setdefault(subject, []).append(repair)
        self._first_refusals.setdefault(subject, refusal)

    def for_client(self, subject: Subject, failure: Failure) -> Failure:
        """A later refusal may be of our own change, so the client gets the one of the request that it wrote."""
        first = self._first_refusals.get(subject)
        if first is None or failure.code not in (Code.BAD_REQUEST, first.code):
            return failure
        return replace(first, moves_on=first.moves_on or failure.moves_on)
