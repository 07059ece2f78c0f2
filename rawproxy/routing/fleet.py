"""All that routing knows beyond one request. It is kept by name, so a reload loses none of it."""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from rawproxy.config.schema import Config, Provider, Target
from rawproxy.routing.balance import Balancer
from rawproxy.routing.budget import Budget, hedge_budget
from rawproxy.routing.health import KeyHealth, TargetHealth
from rawproxy.routing.slots import Slots
from rawproxy.shared_table import SharedTable

UNNAMED = ("",)  # the replicas of a provider that has none, or whose host has never been found


class Fleet:
    def __init__(self, config: Config, table: SharedTable | None = None) -> None:
        self.targets: dict[str, TargetHealth] = {}  # by label
        self.keys = KeyHealth()
        self.slots = Slots(table or SharedTable())
        self.selections = itertools.count(1)
        self.hedges: defaultdict[str, Budget] = defaultdict(hedge_budget)  # by route
        # By route and group. Each process starts at a turn of its own, or all would begin with the same equal.
        self.turns: defaultdict[tuple[str, int], Iterator[int]] = defaultdict(_turns)
        self._addresses: dict[str, tuple[str, ...]] = {}  # by host
        self._balancers: dict[tuple[str, ...], tuple[list[Collection[str]], Balancer]] = {}
        self._config = config

    def configure(self, config: Config) -> None:
        self._config = config
        self._forget_removed()
        self._count_running()

    def found(self, host: str, addresses: Iterable[str]) -> None:
        """What a host with `discover` resolves to now."""
        addresses = tuple(sorted(set(addresses)))
        if addresses != self._addresses.get(host):
            self._addresses[host] = addresses
            self._forget_removed()

    def replica_names(self, provider: Provider) -> Collection[str]:
        return provider.replicas or self._addresses.get(provider.discover or "") or UNNAMED

    def max_streams(self, provider: Provider) -> int | None:
        """As the config has it now, for requests that queued before a reload too."""
        return self._config.providers.get(provider.name, provider).max_streams

    def health(self, label: str) -> TargetHealth:
        if label not in self.targets:
            self.targets[label] = TargetHealth(label)
        return self.targets[label]

    def balancer(self, targets: dict[str, Target]) -> Balancer:
        """Over all the replicas of these equals, given by label."""
        labels, names = tuple(targets), [self.replica_names(target.provider) for target in targets.values()]
        old_names, balancer = self._balancers.get(labels, (None, None))
        if balancer is None or names != old_names:
            pairs = zip(map(self.health, labels), names, strict=True)
            balancer = Balancer([health.replica(name) for health, each in pairs for name in each])
        self._balancers[labels] = names, balancer  # the very objects, which makes the next comparison quick
        return balancer

    def configured(self) -> dict[str, Collection[str]]:
        """Each target's replicas, by its label."""
        groups: Iterable[Sequence[Target]] = (group for route in self._config.model_routes for group in route.targets)
        return {target.label: self.replica_names(target.provider) for group in groups for target in group}

    def _count_running(self) -> None:
        """Streams that began before their provider had a `max_streams` count against it too."""
        for label, target in self.targets.items():
            provider = self._config.providers.get(label.partition("/")[0])
            if provider is None or not provider.max_streams:
                continue
            for replica in target.replicas.values():
                while replica.slots < replica.open_streams and self.slots.take_regardless(provider.name, replica.name):
                    replica.slots += 1

    def _forget_removed(self) -> None:
        """A removed replica is kept while it has streams to finish."""
        configured, gone = self.configured(), set()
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
