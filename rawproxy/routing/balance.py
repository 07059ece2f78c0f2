"""The order in which equals and their replicas are offered a request: by weight, by load, or by conversation."""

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

WINDOW = 32  # replicas whose loads are compared at a time; the least of so many is as good as the least of all
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples fill an interval evenly, which random numbers do not

# The bounds on load under affinity. Each leaves room for chance: a conversation that moves loses its cache, and
# processes that see different requests would disagree on where it went.
MAX_RESIDENTS = 1.2  # times the mean
SPARE_RESIDENTS = 10
MAX_STREAMS = 1.25  # times the mean
SPARE_DEVIATIONS = 3.5
MIN_STREAMS = 4  # an agent's side requests must not push its main one off an idle replica

MAX_CONVERSATIONS = 20_000
CONVERSATION_S = 600.0  # by then a replica has dropped its cache

_by_load = attrgetter("open_streams", "last_selection")


def by_weight(equals: Sequence[Target], turn: int) -> list[Target]:
    """Over successive turns each comes first for its share, and likewise among those that follow another."""
    left, order, point = list(equals), [], turn * GOLDEN_RATIO % 1
    while total := sum(target.weight or 0 for target in left):
        point *= total
        weighted = [target for target in left if target.weight]
        while len(weighted) > 1 and point >= (weighted[0].weight or 0):
            point -= weighted.pop(0).weight or 0
        point /= weighted[0].weight or 1
        order.append(weighted[0])
        left = [target for target in left if target is not weighted[0]]
    return order + left


def by_weight_for(equals: Sequence[Target], conversation: int) -> list[Target]:
    return sorted(equals, key=lambda target: score(conversation, target.label, target.weight or 0), reverse=True)


class Balancer:
    """Orders a fixed set of replicas. Whether one is ready, or has a free slot, is for the caller to see."""

    def __init__(self, replicas: Sequence[ReplicaHealth]) -> None:
        self.replicas = replicas
        self._targets = {replica.target for replica in replicas}
        # Processes that start together must not all begin with the same replica. Plain equals keep their order.
        ring = random.sample(replicas, len(replicas)) if len(replicas) > len(self._targets) else list(replicas)
        self._ring = ring * 2  # so that a window can run past the end
        self._cursor = 0
        self._homes: OrderedDict[int, tuple[ReplicaHealth, float]] = OrderedDict()  # the longest unseen is first
        self._residents: Counter[ReplicaHealth] = Counter()

    def by_load(self) -> Iterator[ReplicaHealth]:
        size = len(self.replicas)
        first = self._cursor = (self._cursor + WINDOW) % size if size > WINDOW else 0
        for start in range(first, first + size, WINDOW):
            yield from sorted(self._ring[start : min(start + WINDOW, first + size)], key=_by_load)

    def by_affinity(self, conversation: int, now: float) -> Iterator[ReplicaHealth]:
        """Its home, then the others as it ranks them. Those that are past the bound come last."""
        home, crowded = self.home(conversation, now), []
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
        """The best replica that had room for another conversation when this one was first seen."""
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
        """Two for each newcomer, so that the table shrinks and no request pays for a long quiet."""
        for conversation, (home, seen_at) in list(itertools.islice(self._homes.items(), 2)):
            if now - seen_at > CONVERSATION_S or len(self._homes) >= MAX_CONVERSATIONS:
                del self._homes[conversation]
                self._residents[home] -= 1

    def _has_room(self, replica: ReplicaHealth, conversation: int) -> bool:
        working = len(self.replicas) - sum(len(target.cooling) for target in self._targets)
        mean = (sum(target.open_streams for target in self._targets) + 1) / max(working, 1)
        most = MAX_STREAMS * mean
        if conversation not in replica.conversations:  # many requests at once under one key are not chance
            most = max(most, mean + SPARE_DEVIATIONS * math.sqrt(mean))
        return replica.open_streams + 1 <= max(most, math.ceil(mean))
