"""Reads the settings that spread requests over replicas and targets, and warns of any that can have no effect."""

import ipaddress
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rawproxy.config import values
from rawproxy.config.node import Node
from rawproxy.config.schema import MAX_PRIORITY, ModelRoute, Provider, ProviderDialect, Target
from rawproxy.config.settings import Readers
from rawproxy.config.source import Source
from rawproxy.llm.adapt.continuation import continuation_of
from rawproxy.llm.errors.failure import Code

# The outcomes that `failover_on` may list. After any other failure, the next target is tried anyway.
_FAILOVER_ON = ("context_too_long", "content_blocked", "bad_request", "empty_answer")
PROVIDER_KEYS = ("discover", "max_streams")
ROUTE_OPTIONS: Readers = {
    "balance": lambda node: node.word(("least_streams", "affinity")),
    "hedge": lambda node: None if values.is_off(node) else values.duration(node),
    "resume": values.boolean,
    "reconnect": lambda node: None if values.is_off(node) else values.duration(node),
    "same_vectors": values.boolean,
    "failover_on": lambda node: frozenset(Code(item.word(_FAILOVER_ON).upper()) for item in node.items()),
}


def replica_urls(node: Node) -> list[Node]:
    """Returns the items of `base_url`, which is one URL or a list with one for each replica."""
    if not isinstance(node.value, list):
        if isinstance(node.value, str) and re.search(r"[,;]https?://", node.text(), re.IGNORECASE):
            node.warn("`base_url` is read as one URL; for replicas, write a list: [URL, URL]")
        return [node]
    if not node.value or not all(isinstance(item.value, str) for item in node.value):
        raise node.must_be("a URL, or a list with one URL for each replica")
    return node.value


def with_fleet(
    provider: Provider, replicas: Sequence[Mapping[str, ProviderDialect]], fields: Mapping[str, Node]
) -> Provider:
    """Returns the provider with its replicas, `discover` and `max_streams`.

    `replicas` has the dialects of each URL in `base_url`.
    """
    options: dict[str, Any] = {}
    if len(replicas) > 1 and len(named := _named(replicas, fields["base_url"])) > 1:
        options["replicas"] = named
    if "discover" in fields and not values.is_off(fields["discover"]):
        options["discover"] = _host_to_follow(replicas, fields["discover"])
    if "max_streams" in fields and not values.is_off(fields["max_streams"]):
        options["max_streams"] = values.integer(fields["max_streams"], most=1_000_000)
    return replace(provider, **options)


def _named(replicas: Sequence[Mapping[str, ProviderDialect]], node: Node) -> dict[str, Mapping[str, ProviderDialect]]:
    """Names each replica by its host and port, and by its path too if the replicas' paths differ."""
    firsts = [next(iter(dialects.values())) for dialects in replicas]
    by_path = len({each.path for each in firsts}) > 1
    named: dict[str, Mapping[str, ProviderDialect]] = {}
    for item, first, dialects in zip(node.items(), firsts, replicas, strict=True):
        name = f"{first.origin.address}{first.path if by_path else ''}"
        if named.setdefault(name, dialects) is not dialects:
            item.warn(f"`base_url` lists the replica {name} twice, and it counts once; remove one")
    return named


def _host_to_follow(replicas: Sequence[Mapping[str, ProviderDialect]], node: Node) -> str | None:
    node.word(("dns",))
    hosts = {dialect.origin.address.host for dialect in replicas[0].values()}
    if len(replicas) > 1 or len(hosts) > 1:
        raise node.error("`discover` finds the replicas behind one name; give `base_url` one URL, or remove `discover`")
    (host,) = hosts
    if host and not _is_ip_address(host):
        return host
    node.warn("`discover` has no effect, as `base_url` has no host name to look up; use a name, or remove it")
    return None


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _weight(node: Node) -> float:
    """Reads a target's weight. Only ratios matter, so 9 and 1, 0.9 and 0.1, and 90% and 10% all mean the same."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}) ?%?", node.text())
    if not match:
        raise node.must_be("a number that is 0 or more, such as 9")
    return float(match[1])


def priority(node: Node) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", node.text()) or abs(int(node.text())) > MAX_PRIORITY:
        raise node.must_be(f"a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}; higher goes first")
    return int(node.text())


def weights_of(node: Node, written: Sequence[Node | None]) -> list[float | None]:
    """Reads the weights of the priority group `node`, and warns of likely mistakes.

    `written` has each target's `weight` setting, or None for a target that has none.
    """
    weights = [None if each is None else _weight(each) for each in written]
    if len(weights) == 1 and weights[0] is not None:
        node.warn("`weight` has no effect on a lone target; put those that share requests in an inner list: [[a, b]]")
    elif all(each == 0 for each in weights):
        node.warn("every `weight` is 0, so these targets share alike; raise one, or remove them")
    elif None in weights and any(each is not None and "%" in each.text() for each in written):
        node.warn("a target with no `weight` has 1, not what is left of 100%; give each its `weight`")
    return weights


def warn_of_route(route: ModelRoute, fields: Mapping[str, Node]) -> None:
    if route.missing_keys:
        return  # Targets without a key were left out of the route, so a warning might be wrong.
    targets = [target for group in route.targets for target in group]
    providers = [target.provider for target in targets]
    has_replicas = any(provider.has_replicas for provider in providers)
    has_groups = len(targets) > len(route.targets)
    spreads_keys = route.balance == "affinity" and any(len(provider.keys) > 1 for provider in providers)
    if "balance" in fields and not (has_replicas or has_groups or spreads_keys):
        fields["balance"].warn("`balance` has no effect without replicas or a priority group to choose in; remove it")
    if route.hedge and not has_replicas and len(targets) == 1:
        fields["hedge"].warn("`hedge` has no effect, as there is no other replica or target; add one, or remove it")
    elif route.hedge and all(route.hedge >= target.settings.timeouts.first_token for target in targets):
        fields["hedge"].warn("`hedge` has no effect, as `timeouts.first_token` ends the wait first; shorten it")
    if route.resume and not any(map(_may_continue, targets)):
        fix = "add one that can, set the trait `continuation`, or remove it"
        fields["resume"].warn(f"`resume` has no effect, as no target is known to continue an assistant's turn; {fix}")
    if route.failover_on and len(targets) == 1:
        fields["failover_on"].warn("`failover_on` has no effect, as there is no other target; add one, or remove it")
    warn_of_queue(fields, providers)


def _may_continue(target: Target) -> bool:
    profiles = {name: dialect.profile for name, dialect in target.provider.dialects.items()}
    if target.model is None:  # The client chooses the model, so the traits of any of the provider's models may apply.
        return any(traits.get("continuation") for each in profiles.values() for _, traits in each.models.entries)
    return any(continuation_of(name, profile, target.model) for name, profile in profiles.items())


def warn_of_queue(fields: Mapping[str, Node], providers: Iterable[Provider]) -> None:
    """Warns of `timeouts.queue` and `priority` if no provider has a limit that would make requests queue.

    `fields` are those of a route, a provider, a client or `defaults`, and apply to `providers`.
    """
    if any(provider.max_streams or provider.rates for provider in providers):
        return
    timeouts = (
        {name.lower(): node for name, node in fields["timeouts"].entries().items()} if "timeouts" in fields else {}
    )
    for name, node in ("timeouts.queue", timeouts.get("queue")), ("priority", fields.get("priority")):
        if node:
            node.warn(f"`{name}` has no effect, as nothing queues without a provider's `max_streams` or `rate`")


def withdraw_queue_warnings(source: Source) -> None:
    """Takes back the warnings that `timeouts.queue` has no effect.

    Requests also queue for room in a client's budget. The warnings are given before the clients have been read, so the
    loader calls this function if a client turns out to have a budget.
    """
    source.warnings[:] = [warning for warning in source.warnings if "`timeouts.queue` has no effect" not in warning]
