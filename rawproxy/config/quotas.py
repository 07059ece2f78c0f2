"""Reads clients' quotas and vendors' rates, and checks that the rest of the config lets them be enforced."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from rawproxy.config import values
from rawproxy.config.node import Node
from rawproxy.config.prices import amount
from rawproxy.config.schema import Client, ModelRoute, PathRoute, Quota, Rate, Users
from rawproxy.config.settings import Readers, read_group
from rawproxy.llm.patterns import matches
from rawproxy.llm.price import DOLLAR


def _cost(node: Node) -> Decimal:
    if amount(node) * DOLLAR < 1:  # Costs are kept in whole picodollars, so a smaller quota would become 0.
        raise node.must_be("more than 0")
    return amount(node)


_SPENDING: Readers = {
    **dict.fromkeys(("tokens_per_minute", "tokens_per_day", "tokens_per_month"), values.integer),
    **dict.fromkeys(("cost_per_day", "cost_per_month"), _cost),
}
_QUOTA: Readers = {**dict.fromkeys(("requests_per_minute", "streams"), values.integer), **_SPENDING}
_RATE: Readers = dict.fromkeys(("requests_per_minute", "tokens_per_minute"), values.integer)
_SECRET_HEADERS = ("authorization", "proxy-authorization", "cookie", "x-api-key", "x-goog-api-key", "api-key")


def read_quota(node: Node) -> Quota:
    return Quota(**read_group(node, _QUOTA))


def read_users(node: Node) -> Users | None:
    if not node.is_mapping:
        return Users() if values.boolean(node) else None
    fields = node.fields(["header", "quota"])
    quota = Quota(**read_group(fields["quota"], _SPENDING)) if "quota" in fields else Quota()
    if "header" not in fields:
        return Users(None, quota)
    header = values.header_name(fields["header"], fields["header"].text()).lower()
    if header in _SECRET_HEADERS:
        raise fields["header"].error("this header carries a secret, and users' names are logged; name another header")
    return Users(header, quota)


def read_rates(written: Iterable[tuple[str, str, Node]]) -> tuple[tuple[str, Rate], ...]:
    """Returns a provider's rate limits, each with its model pattern, and the most specific pattern first.

    Each item of `written` is a pattern, the name of its entry under `models`, and that entry's `rate`.
    """
    rates = [(pattern, Rate(name, **read_group(node, _RATE))) for pattern, name, node in written]
    rates.reverse()  # The sort is stable, so reversing first lets the later of two equally specific patterns win.
    rates.sort(key=lambda entry: ("*" in entry[0], -len(entry[0].replace("*", ""))))
    return tuple(rates)


def check_quotas(
    section: Node,
    clients: Mapping[str, Client],
    routes: Iterable[ModelRoute],
    path_routes: Sequence[PathRoute],
    has_store: bool,
) -> None:
    for name, client in clients.items():
        if not has_store and any(quota.tokens_per_month or quota.cost_per_month for quota in client.quotas):
            problem = f"client {name} has a monthly quota, which a restart would reset; add `store: usage.db`"
            raise section.entries()[name].error(problem)
    _warn_of_unpriced(section, clients, routes)
    for route in path_routes:
        _warn_of_unmetered(section, clients, route)


def _warn_of_unmetered(section: Node, clients: Mapping[str, Client], route: PathRoute) -> None:
    for name, client in clients.items():
        if client.limits_spending and (route.clients is None or name in route.clients):
            section.entries()[name].warn(
                f"client {name} has a quota of tokens or cost, but may use the path route {route.prefix}/, which is not"
                " metered; if that leads to a model, leave this client out of the route's `clients`"
            )
            return


def _warn_of_unpriced(section: Node, clients: Mapping[str, Client], routes: Iterable[ModelRoute]) -> None:
    limited = [client for client in clients.values() if client.limits_cost]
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
    """Yields each route and target that has no price, with the opening words of a warning about it.

    If a target's model has a `*`, we cannot know which models clients will ask for. Such a target counts as priced if
    its vendor has a price list.
    """
    for route in routes:
        for target in (target for group in route.targets for target in group):
            prices = target.provider.prices
            model = target.model_for(route.model)
            name = f"{target.provider.name}/{model}"
            if not prices.covers(model, time.time()) and not ("*" in model and prices.seller):
                yield route, name, f"a model of {name} may have" if "*" in model else f"{name} has"


def _may_ask_for(client: Client, route: ModelRoute) -> bool:
    patterns = ("*",) if client.models is None else client.models
    return any(matches(pattern, route.model) or matches(route.model, pattern) for pattern in patterns)
