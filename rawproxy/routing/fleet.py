"""The routing state that outlasts a request: health, slots and balancers. It is kept by name, and survives reloads."""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol

from rawproxy.config.schema import Config, Provider, Target
from rawproxy.routing.balance import Balancer
from rawproxy.routing.budget import Budget, hedge_budget
from rawproxy.routing.health import KeyHealth, TargetHealth
from rawproxy.routing.slots import Slots
from rawproxy.shared_table import SharedTable

# A provider with no replicas, or whose host has never been found, counts as one replica with an empty name.
UNNAMED = ("",)


class OpenStream(Protocol):
    def take_slot_if_limited(self) -> None: ...


class Fleet:
    def __init__(self, config: Config, table: SharedTable | None = None) -> None:
        self.targets: dict[str, TargetHealth] = {}  # Each target's health, by its label.
        self.keys = KeyHealth()
        self.slots = Slots(table or SharedTable())
        self.without_slots: set[OpenStream] = set()  # The open streams at providers that have no `max_streams`.
        self.selections = itertools.count(1)  # Numbers the leases, to tell which replica was chosen longest ago.
        # Each route's budget for hedges, by the route's model.
        self.hedges: defaultdict[str, Budget] = defaultdict(hedge_budget)
        # Counts the turns of each weighted group, by route and rank. Each process starts at a random turn, or they
        # would all begin with the same target.
        self.turns: defaultdict[tuple[str, int], Iterator[int]] = defaultdict(_turns)
        self._addresses: dict[str, tuple[str, ...]] = {}  # The addresses of each host that has `discover`.
        self._balancers: dict[tuple[str, ...], tuple[list[Collection[str]], Balancer]] = {}
        self._config = config

    def configure(self, config: Config) -> None:
        self._config = config
        self._forget_removed()
        for stream in list(self.without_slots):
            stream.take_slot_if_limited()

    def found(self, host: str, addresses: Iterable[str]) -> None:
        """Notes the addresses that a host with `discover` resolves to now."""
        addresses = tuple(sorted(set(addresses)))
        if addresses != self._addresses.get(host):
            self._addresses[host] = addresses
            self._forget_removed()

    def replica_names(self, provider: Provider) -> Collection[str]:
        return provider.replicas or self._addresses.get(provider.discover or "") or UNNAMED

    def max_streams(self, provider: Provider) -> int | None:
        """Returns the limit in the newest config, which also applies to requests that began before a reload."""
        return self._config.providers.get(provider.name, provider).max_streams

    def health(self, label: str) -> TargetHealth:
        if label not in self.targets:
            self.targets[label] = TargetHealth(label)
        return self.targets[label]

    def balancer(self, targets: dict[str, Target]) -> Balancer:
        """Returns the balancer over all the replicas of these targets, which are keyed by label."""
        labels = tuple(targets)
        names = [self.replica_names(target.provider) for target in targets.values()]
        old_names, balancer = self._balancers.get(labels, (None, None))
        if balancer is None or names != old_names:
            pairs = zip(map(self.health, labels), names, strict=True)
            balancer = Balancer([health.replica(name) for health, each in pairs for name in each])
        # `names` is stored even if it is unchanged. The next comparison then succeeds by identity, which is quick
        # however many replicas there are.
        self._balancers[labels] = names, balancer
        return balancer

    def configured(self) -> dict[str, Collection[str]]:
        """Returns the names of each target's replicas, by the target's label."""
        groups: Iterable[Sequence[Target]] = (group for route in self._config.model_routes for group in route.targets)
        return {target.label: self.replica_names(target.provider) for group in groups for target in group}

    def _forget_removed(self) -> None:
        """Forgets the replicas that are no longer configured, except those that still have streams to finish."""
        configured = self.configured()
        gone = set()
        for label, target in list(self.targets.items()):
            for name in target.replicas.keys() - configured.get(label, ()):
                target.cooling.discard(name)
                if not target.replicas[name].open_streams:
                    gone.add(target.replicas.pop(name))
            if not target.replicas:
                del self.targets[label]
        self._balancers = {key: kept for key, kept in self._balancers.items() if gone.isdisjoint(kept[1].replicas)}


def _turns() -> Iterator[int]:
    return itertools.count(random.randrange(2**20))
