"""The demo's config. It is the user's, with the simulated vendors in front, and two more routes for each model.

The page asks each question twice. For that, every model gets two *twins*: the routes `MODEL@off` and `MODEL@smooth`,
which differ from the model's own route only in their flush mode.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from rawproxy.config import addresses
from rawproxy.config.loader import load
from rawproxy.config.node import Node
from rawproxy.config.schema import Client, Config, FileContents, Listener, ModelRoute, Target
from rawproxy.config.source import Source
from rawproxy.gateway.access import may_use
from rawproxy.net.address import Address
from rawproxy.tools.demo.habits import VENDORS

MODES = ("off", "smooth")
GUEST = "(demo)"  # The token in the printed link belongs to this client.


def load_demo(
    path: Path,
    required: bool,
    listen: str | None,
    vendors: Mapping[str, Address],
    token: str,
    environ: Mapping[str, str] = os.environ,
    contents: FileContents | None = None,
) -> Config:
    """Returns the demo's config, or raises ConfigError.

    If the user's file has `clients`, a client is added whose `token` opens only the simulated vendors.
    """
    first = Path(__file__).with_name("routes.yaml").read_text("utf-8")
    for name, address in vendors.items():
        first = first.replace(f"${{{name}}}", str(address))
    config = load(path, environ, first=first, optional=not required, contents=contents)
    # A newcomer has few keys or none. So the warning for each missing key is dropped, and the greeting mentions them
    # all in one line.
    warnings = tuple(warning for warning in config.warnings if "is left out, as it has no key" not in warning)
    config = replace(config, warnings=warnings)
    if listen is not None:
        config = replace(config, listeners=(_listener(listen, config, Source(path, environ)),))

    simulated = [route for route in config.model_routes if _is_simulated(route)]
    if config.clients:
        guest = Client(GUEST, (token,), tuple(route.model for route in simulated))
        config = replace(config, clients={GUEST: guest, **config.clients}, secrets=(token, *config.secrets))
        # The first path routes serve the simulated vendors' transcripts. They are opened to every client, but still
        # need a token.
        transcripts = [
            replace(route, clients=frozenset(config.clients)) for route in config.path_routes[: len(VENDORS)]
        ]
        config = replace(config, path_routes=(*transcripts, *config.path_routes[len(VENDORS) :]))
    return _with_twins(config, simulated)


def _is_simulated(route: ModelRoute) -> bool:
    return route.model == "demo-failover" or route.model.removesuffix(":*") in VENDORS


def _listener(text: str, config: Config, source: Source) -> Listener:
    node = Node(text, True, "listen", "--listen", source)
    address = addresses.address(node, least_port=0)
    if not (address.is_local or config.clients or config.anonymous):
        fix = "listen on 127.0.0.1, or give a config with `clients` or `anonymous: true`"
        raise node.error(f"anyone who can reach {address} could spend your vendors' keys; {fix}")
    return Listener(address)


def _with_twins(config: Config, simulated: list[ModelRoute]) -> Config:
    """Returns the config with a twin route for each flush mode, such as `MODEL@off`, added for its models.

    A client may use a model's twins if, and only if, it may use the model.
    """
    clients = config.clients.values()
    names = [route.model for route in config.model_routes] + [name for each in clients for name in each.models or ()]
    routes = {route.model: route for route in simulated}
    for name in names:
        route = config.route_for(name)
        if "*" not in name and route and route.targets and not _would_leak(name, clients):
            routes[name] = route
    # Wildcard routes get twins too, unless some client's `models` pattern could then match the twin of a model that the
    # client may not use.
    twin_all = not any(_could_match_a_mode(pattern) for client in clients for pattern in client.models or ())
    if twin_all:
        # The other routes keep their order, so that NAME@MODE matches the twin of the route that NAME matches.
        for route in config.model_routes:
            routes.setdefault(route.model, route if "*" in route.model else config.route_for(route.model) or route)

    def with_rights(client: Client) -> Client:
        if client.models is None:
            return client
        allowed = client.models if twin_all else [name for name in routes if may_use(client, name)]
        return replace(client, models=(*client.models, *(f"{name}@{mode}" for name in allowed for mode in MODES)))

    return replace(
        config,
        model_routes=(*(_twin(name, routes[name], mode) for name in routes for mode in MODES), *config.model_routes),
        clients={name: with_rights(client) for name, client in config.clients.items()},
    )


def _would_leak(name: str, clients: Iterable[Client]) -> bool:
    """Returns whether some client could use one of this model's twins, although it may not use the model."""
    return any(may_use(each, f"{name}@{mode}") and not may_use(each, name) for each in clients for mode in MODES)


def _could_match_a_mode(pattern: str) -> bool:
    """Returns whether a client's pattern could match some NAME@MODE without matching NAME."""
    last = pattern.rstrip("*").rpartition("*")[2]
    return "@" in pattern or ("*" in pattern and bool(last) and any(last in mode for mode in MODES))


def _twin(name: str, route: ModelRoute, mode: str) -> ModelRoute:
    def with_mode(target: Target) -> Target:
        settings = replace(target.settings, flush=replace(target.settings.flush, mode=mode))
        # A target may pass on whatever model name the client asked for. The vendor must get that name without "@MODE".
        if "*" not in name:
            return replace(target, settings=settings, model=target.model_for(name), strips=None)
        return replace(target, settings=settings, strips=f"{target.strips or '*'}@{mode}")

    return replace(
        route, model=f"{name}@{mode}", targets=tuple(tuple(map(with_mode, group)) for group in route.targets)
    )
