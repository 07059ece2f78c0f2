"""The order in which a priority group's replicas are offered a request: by weight, by load, or by conversation."""

import itertools
import math
import random
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter

from rawproxy.config.schema import Target
from rawproxy.routing.health import ReplicaHealth
from rawproxy.routing.rendezvous import Ranking, score

WINDOW = 32  # Loads are compared among this many replicas at a time, which is nearly as good as among all.
# `by_weight` steps by this ratio, whose multiples fill an interval more evenly than random numbers do.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

# Affinity keeps a conversation on one replica, within the bounds on load below. The bounds are loose enough to allow
# for chance, since a conversation that moves loses its prompt cache, and processes that see different requests would
# disagree on where it went.
MAX_RESIDENTS = 1.2  # A replica is home to at most this many times the mean number of conversations,
SPARE_RESIDENTS = 10  # or to the mean plus this many, if that is more.
MAX_STREAMS = 1.25  # A replica takes at most this many times the mean number of streams,
SPARE_DEVIATIONS = 3.5  # or the mean plus this many standard deviations, if that is more.
# A replica always takes this many streams, so that an agent's side requests do not push its main request elsewhere.
MIN_STREAMS = 4

MAX_CONVERSATIONS = 20_000
CONVERSATION_S = 600.0  # A conversation is forgotten after this long unseen, by when its prompt cache has expired.

_by_load = attrgetter("open_streams", "last_selection")


def by_weight(group: Sequence[Target], turn: int) -> list[Target]:
    """Orders a group for one request. Over successive turns, each target comes first in proportion to its weight.

    The same holds for second place among the rest, and so on. Targets of weight 0 come last.
    """
    left = list(group)
    order = []
    point = turn * GOLDEN_RATIO % 1
    while total := sum(target.weight or 0 for target in left):
        point *= total
        weighted = [target for target in left if target.weight]
        while len(weighted) > 1 and point >= (weighted[0].weight or 0):
            point -= weighted.pop(0).weight or 0
        point /= weighted[0].weight or 1
        order.append(weighted[0])
        left = [target for target in left if target is not weighted[0]]
    return order + left


def by_weight_for(group: Sequence[Target], conversation: int) -> list[Target]:
    return sorted(group, key=lambda target: score(conversation, target.label, target.weight or 0), reverse=True)


class Balancer:
    """Orders a fixed set of replicas for each request. The caller checks whether each is ready and has a free slot."""

    def __init__(self, replicas: Sequence[ReplicaHealth]) -> None:
        self.replicas = replicas
        self._targets = {replica.target for replica in replicas}
        # The replicas are shuffled, so that processes which start together do not all begin with the same one. Targets
        # without replicas keep the order of the config.
        ring = random.sample(replicas, len(replicas)) if len(replicas) > len(self._targets) else list(replicas)
        self._ring = ring * 2  # The list is doubled, so that a slice of `WINDOW` replicas can wrap round its end.
        self._cursor = 0
        # Maps each conversation to its home replica and the time it was last seen. The least recently seen comes first.
        self._homes: OrderedDict[int, tuple[ReplicaHealth, float]] = OrderedDict()
        self._residents: Counter[ReplicaHealth] = Counter()

    def by_load(self) -> Iterator[ReplicaHealth]:
        size = len(self.replicas)
        first = self._cursor = (self._cursor + WINDOW) % size if size > WINDOW else 0
        for start in range(first, first + size, WINDOW):
            yield from sorted(self._ring[start : min(start + WINDOW, first + size)], key=_by_load)

    def by_affinity(self, conversation: int, now: float) -> Iterator[ReplicaHealth]:
        """Yields the conversation's home, then the others by their hash rank. Overloaded replicas come last."""
        home = self.home(conversation, now)
        crowded = []
        for replica in self._from_home(home, conversation):
            if replica.open_streams < MIN_STREAMS or self._has_room(replica, conversation):
                yield replica
            else:
                crowded.append(replica)
        yield from crowded

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking([f"{replica.target.label} {replica.name}" for replica in self.replicas])

    def _from_home(self, home: ReplicaHealth, conversation: int) -> Iterator[ReplicaHealth]:
        yield home
        yield from (replica for replica in self._ranked(conversation) if replica is not home)

    def _ranked(self, conversation: int) -> Iterator[ReplicaHealth]:
        return map(self.replicas.__getitem__, self._ranking.order(conversation))

    def home(self, conversation: int, now: float) -> ReplicaHealth:
        """Returns the best-ranked replica that had room when this conversation was first seen."""
        if conversation in self._homes:
            home, _ = self._homes.pop(conversation)
        else:
            self._forget_old(now)
            mean = (len(self._homes) + 1) / len(self.replicas)
            most = max(MAX_RESIDENTS * mean, mean + SPARE_RESIDENTS)
            home = next(replica for replica in self._ranked(conversation) if self._residents[replica] + 1 <= most)
            self._residents[home] += 1
        self._homes[conversation] = home, now
        return home

    def _forget_old(self, now: float) -> None:
        """Evicts up to two expired conversations for each insert, to spread the cost."""
        for conversation, (home, seen_at) in list(itertools.islice(self._homes.items(), 2)):
            if now - seen_at > CONVERSATION_S or len(self._homes) >= MAX_CONVERSATIONS:
                del self._homes[conversation]
                self._residents[home] -= 1

    def _has_room(self, replica: ReplicaHealth, conversation: int) -> bool:
        working = len(self.replicas) - sum(len(target.cooling) for target in self._targets)
        mean = (sum(target.open_streams for target in self._targets) + 1) / max(working, 1)
        most = MAX_STREAMS * mean
        if conversation not in replica.conversations:
            # A replica that has no stream of this conversation gets a wider allowance, since different conversations
            # pile up by chance. A burst of requests from one conversation does not get it.
            most = max(most, mean + SPARE_DEVIATIONS * math.sqrt(mean))
        return replica.open_streams + 1 <= max(most, math.ceil(mean))
