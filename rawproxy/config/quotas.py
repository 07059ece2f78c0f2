"""Reads a client's quota, and checks that the rest of the config lets it be kept."""

import time
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal

from rawproxy.config import values
from rawproxy.config.node import Node
from rawproxy.config.prices import amount
from rawproxy.config.schema import Client, ModelRoute, Quota
from rawproxy.config.settings import Readers, read_group
from rawproxy.llm.patterns import matches
from rawproxy.llm.price import DOLLAR


def _cost(node: Node) -> Decimal:
    if amount(node) * DOLLAR < 1:  # less would be kept as 0
        raise node.must_be("more than 0")
    return amount(node)


_READERS: Readers = {
    **dict.fromkeys(("requests_per_minute", "tokens_per_day", "tokens_per_month", "streams"), values.integer),
    **dict.fromkeys(("cost_per_day", "cost_per_month"), _cost),
}


def read_quota(node: Node) -> Quota:
    return Quota(**read_group(node, _READERS))


def check_quotas(section: Node, clients: Mapping[str, Client], routes: Iterable[ModelRoute], has_store: bool) -> None:
    for name, client in clients.items():
        if (client.quota.tokens_per_month or client.quota.cost_per_month) and not has_store:
            problem = f"client {name} has a monthly quota, which a restart would reset; add `store: usage.db`"
            raise section.entries()[name].error(problem)
    limited = [client for client in clients.values() if client.quota.limits_cost]
    warned = set()
    for route, target, what in _unpriced(routes) if limited else ():
        affected = next((client.name for client in limited if _may_ask_for(client, route)), None)
        if affected is not None and target not in warned:
            warned.add(target)
            section.entries()[affected].warn(
                f"{what} no price, so clients with a quota of cost, such as {affected}, cannot use it;"
                " set its `price` under the provider's `models` (0 if it is free)"
            )


def _unpriced(routes: Iterable[ModelRoute]) -> Iterator[tuple[ModelRoute, str, str]]:
    """Behind a wildcard, a vendor's list is taken to cover what will be asked for."""
    for route in routes:
        for target in (target for equals in route.targets for target in equals):
            prices, model = target.provider.prices, target.model_for(route.model)
            name = f"{target.provider.name}/{model}"
            if not prices.covers(model, time.time()) and not ("*" in model and prices.seller):
                yield route, name, f"a model of {name} may have" if "*" in model else f"{name} has"


def _may_ask_for(client: Client, route: ModelRoute) -> bool:
    patterns = ("*",) if client.models is None else client.models
    return any(matches(pattern, route.model) or matches(route.model, pattern) for pattern in patterns)
