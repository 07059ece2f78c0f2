"""Copies what `routing` knows of targets, queues and keys into the form that a worker's snapshot has."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from rawproxy.config.schema import Config
from rawproxy.observe.report import KeyNow, QueueNow, ReplicaNow, TargetNow
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.health import KeyCooldown, ReplicaHealth
from rawproxy.routing.slots import QueuePosition, provider_of


def targets(fleet: Fleet, config: Config, now: float) -> dict[str, TargetNow]:
    """Describes the config's targets and replicas, and also those that a reload removed while they had streams."""
    configured = fleet.configured()
    found = {}
    for label in configured | {label: () for label, health in fleet.targets.items() if health.open_streams}:
        health = fleet.health(label)
        replicas = {name: _replica(health.replica(name), now) for name in configured.get(label, ())}
        best = min(replicas.values(), key=lambda each: (each.rests_s, each.failures), default=ReplicaNow())
        for name, replica in health.replicas.items():
            if replica.open_streams and name not in replicas:
                replicas[name] = ReplicaNow(replica.open_streams, requests=replica.requests, state="removed")
        replicas.pop("", None)  # A target without replicas has one with no name, which is not shown.
        found[label] = TargetNow(health.open_streams, best.failures, best.rests_s, replicas)
    for provider, model, cooldown in _without_a_key(fleet, config, now):
        if target := found.get(f"{provider}/{model}"):
            target.keys_code = cooldown.code.value
            target.rests_s = max(target.rests_s, round(cooldown.until - now, 1))
        # The wildcard's other models may still be served, so the target is not marked as resting.
        elif target := found.get(f"{provider}/*"):
            target.keys_code = cooldown.code.value
    return found


def _without_a_key(fleet: Fleet, config: Config, now: float) -> Iterator[tuple[str, str, KeyCooldown]]:
    """Yields each provider and model with every key cooling down at every replica, and the soonest cooldown."""
    cooling: defaultdict[tuple[str, str], dict[tuple[str, str], KeyCooldown]] = defaultdict(dict)
    for (name, key, model, replica), cooldown in fleet.keys.cooldowns.items():
        if cooldown.until > now and name in config.providers:
            cooling[name, model][key, replica] = cooldown
    for (name, model), uses in cooling.items():
        provider = config.providers[name]
        if all(use in uses for use in product(provider.keys or ("",), fleet.replica_names(provider))):
            yield name, model, min(uses.values(), key=lambda cooldown: cooldown.until)


def _replica(health: ReplicaHealth, now: float) -> ReplicaNow:
    rests_s = round(max(health.cools_until - now, 0), 1)
    if rests_s:
        state = "resting"
    elif health.cools_until:
        state = "trial"  # Its cooldown is over, but it has yet to answer.
    else:
        state = "silent" if health.seems_hung(now) else "ready"
    return ReplicaNow(health.open_streams, health.failures, rests_s, health.requests, state)


def queues(fleet: Fleet, config: Config, now: float) -> dict[str, QueueNow]:
    found = {name: QueueNow() for name, provider in config.providers.items() if provider.max_streams}
    waiting: dict[str, set[QueuePosition]] = {}
    for name, line in fleet.slots.lines.items():
        waiting.setdefault(provider_of(name), set()).update(line)
    for name, positions in waiting.items():
        found[name] = QueueNow(len(positions), round(now - min(position.since for position in positions), 1))
    return found


def troubled_keys(fleet: Fleet, config: Config, now: float) -> list[KeyNow]:
    """Describes each key that is cooling down for some model, or is dead."""
    found: dict[tuple[str, str], KeyNow] = {}
    models: dict[tuple[str, str], set[str]] = {}
    for (name, key, model, _), cooldown in fleet.keys.cooldowns.items():
        provider = config.providers.get(name)
        if cooldown.until > now and provider is not None and key in provider.keys:
            entry = found.setdefault((name, key), KeyNow(name, provider.keys.index(key) + 1, ""))
            models.setdefault((name, key), set()).add(model)
            entry.models = len(models[name, key])
            entry.code = cooldown.code.value
            entry.rests_s = max(entry.rests_s, round(cooldown.until - now, 1))
    for (name, key), code in fleet.keys.dead.items():
        if (provider := config.providers.get(name)) is not None and key in provider.keys:
            entry = found.setdefault((name, key), KeyNow(name, provider.keys.index(key) + 1, ""))
            entry.dead = True
            entry.code = code.value
    return list(found.values())
