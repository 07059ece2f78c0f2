"""Loads a config file into a checked `Config`, or says at which line it is wrong and how to fix it."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from rawproxy.config import addresses, fleet, pitfalls, values
from rawproxy.config.document import parse, read_document
from rawproxy.config.node import Node
from rawproxy.config.origins import Origins
from rawproxy.config.outline import read_outline
from rawproxy.config.providers import Presets, ProviderEntry, read_provider
from rawproxy.config.quotas import check_quotas, read_quota, read_users
from rawproxy.config.routes import Routes
from rawproxy.config.schema import Client, Config, FileContents, Provider, Quota, Tunnel
from rawproxy.config.settings import (
    SETTING_KEYS,
    Overrides,
    Readers,
    read_group,
    read_limits,
    read_overrides,
    read_responses,
    settings_from,
)
from rawproxy.config.source import ConfigError, Source
from rawproxy.config.tokens import read_expiry, read_tokens
from rawproxy.config.tracing import read_tracing
from rawproxy.llm.patterns import matches
from rawproxy.net.address import Address

__all__ = ["ConfigError", "load", "load_store"]

_SECTIONS = ("listen", "admin", "providers", "routes", "tunnels", "defaults", "clients")


def load(
    path: Path,
    environ: Mapping[str, str] = os.environ,
    *,
    first: str = "",
    optional: bool = False,
    contents: FileContents | None = None,
) -> Config:
    """Reads and checks a config file. Raises ConfigError. With `optional`, a missing file counts as an empty one.

    `first` is YAML whose `providers` and `routes` go before those of the file. The demo uses it to add its own.

    If `contents` from an earlier load is given, files are read from there, so later changes on disk have no effect.
    """
    source = Source(path, environ, contents)
    root = read_document(path, source, optional=optional)
    absent = Node(None, False, "", root.place, source)
    written = root.fields([*_SECTIONS, *_STANDALONE])
    fields = dict.fromkeys(_SECTIONS, absent) | written
    before = dict.fromkeys(_SECTIONS, absent) | parse(first, "<built-in>", source).fields(["providers", "routes"])

    origins = Origins()
    defaults = read_overrides(fields["defaults"].fields(SETTING_KEYS))
    providers = _providers([before["providers"], fields["providers"]], origins)
    usable = {name: entry.provider for name, entry in providers.items() if entry.provider}
    fleet.warn_of_queue(fields["defaults"].fields(SETTING_KEYS), usable.values())
    clients = _clients(fields["clients"], usable.values())
    routes = Routes(providers, clients, defaults, origins)
    for node in before["routes"].items() + fields["routes"].items():
        routes.add(node)

    taken: dict[Address, Node] = {}
    options = {name: read(written[name]) for name, read in _STANDALONE.items() if name in written}
    if "listen" in written:
        options["listeners"] = addresses.listeners(written["listen"], taken, http=True)
    else:
        taken[Config().listeners[0].address] = root
    if routes.by_model and not clients and not options.get("anonymous"):
        _refuse_open_listeners(taken)
    if "admin" in written and not values.is_off(written["admin"]):
        options["admin"] = addresses.listener(written["admin"], taken, http=True)
    for name, node in fields["providers"].entries().items():
        if name in usable:
            pitfalls.check_for_loop(node, usable[name], taken, routes.by_model)
    tunnels = tuple(_tunnel(node, defaults, taken) for node in fields["tunnels"].items())
    if not (routes.by_model or routes.by_path or tunnels):
        raise root.error("there is nothing to serve; add a route under `routes`, or a tunnel under `tunnels`")
    if "responses" in options and options["responses"].shared and options.get("store") is None:
        raise written["responses"].error("`shared: true` writes responses to the `store`; set one, or remove `shared`")
    _warn_of_unknown_models(fields["clients"], clients, routes)
    _warn_of_access(written, clients, routes)
    check_quotas(fields["clients"], clients, routes.by_model, routes.by_path, options.get("store") is not None)
    if any(quota.has_budget for client in clients.values() for quota in client.quotas):
        fleet.withdraw_queue_warnings(source)

    return Config(
        providers=usable,
        left_out={name: entry.missing_keys for name, entry in providers.items() if not entry.provider},
        model_routes=tuple(routes.by_model),
        path_routes=tuple(routes.by_path),
        tunnels=tunnels,
        clients=clients,
        # The longest secrets come first. If a secret that is part of a longer one were redacted first, the rest of the
        # longer one would still show.
        secrets=tuple(sorted(source.secrets, key=lambda secret: (-len(secret), secret))),
        files=source.files,
        token_files=source.token_files,
        contents=source.contents,
        digest=source.digest,
        outline=read_outline(written, source.inodes.get(path, 0)),
        warnings=tuple(dict.fromkeys(source.warnings)),
        **options,
    )


def load_store(path: Path, environ: Mapping[str, str] = os.environ) -> str | None:
    """Reads only the `store` setting, so that a report can be made on a machine that has no keys or tokens."""
    store = read_document(path, Source(path, environ), optional=False).fields([*_SECTIONS, *_STANDALONE]).get("store")
    return _store(store) if store else None


def _providers(sections: list[Node], origins: Origins) -> dict[str, ProviderEntry]:
    presets = Presets.read(sections[0].source)
    found = {}
    for section in sections:
        for name, node in section.entries().items():
            if name in found:
                raise node.error(f"the name {name} is taken by a built-in provider; rename this one")
            found[name] = read_provider(name, node, presets, origins)
    return found


def _clients(section: Node, providers: Collection[Provider]) -> dict[str, Client]:
    clients = {}
    client_by_hash: dict[str, str] = {}
    for name, node in section.entries().items():
        if not node.is_mapping or not name.strip():
            raise node.error("a client is a name with settings under it; write `NAME: {token: ...}`")
        fields = node.fields(["token", "expires", "models", "quota", "users", "priority"], required=["token"])
        tokens = read_tokens(fields["token"], name)
        for digest in tokens.all_hashes():
            if client_by_hash.setdefault(digest, name) != name:
                raise fields["token"].error(
                    f"clients {client_by_hash[digest]} and {name} share a token; give each its own"
                )
        models = tuple(map(values.name_in_list, fields["models"].items())) if "models" in fields else None
        quota = read_quota(fields["quota"]) if "quota" in fields else Quota()
        priority = fleet.priority(fields["priority"]) if "priority" in fields else 0
        fleet.warn_of_queue(fields, providers)
        expires = read_expiry(fields["expires"], name) if "expires" in fields else None
        users = read_users(fields["users"]) if "users" in fields else None
        clients[name] = Client(
            name, tokens.plain, models, quota, priority, token_hashes=tokens.hashes, expires=expires, users=users
        )
    return clients


def _warn_of_access(written: Mapping[str, Node], clients: Mapping[str, Client], routes: Routes) -> None:
    if clients and "anonymous" in written and values.boolean(written["anonymous"]):
        written["anonymous"].warn("`anonymous` has no effect, as `clients` makes a token necessary; remove one of them")
    if clients and not routes.by_model and all(route.clients is None for route in routes.by_path):
        written["clients"].warn("no route asks for these tokens; add `clients: [NAME]` to each path route that should")
    for node, route in zip(routes.path_nodes, routes.by_path, strict=True) if routes.by_model else ():
        pitfalls.warn_of_hidden_path(node, route.prefix)


def _warn_of_unknown_models(section: Node, clients: Mapping[str, Client], routes: Routes) -> None:
    for name, client in clients.items():
        for model in client.models or ():
            pitfalls.warn_of_pattern(section.entries()[name], model)
            if "*" not in model and not any(matches(route.model, model) for route in routes.by_model):
                section.entries()[name].warn(f"client {name} lists the model {model}, which has no route; add one")


def _refuse_open_listeners(listening: Mapping[Address, Node]) -> None:
    for address, node in listening.items():
        if not address.is_local:
            fix = "add `clients` with tokens, listen on 127.0.0.1, or set `anonymous: true`"
            raise node.error(f"anyone who can reach {address} could spend your vendors' keys; {fix}")


def _tunnel(node: Node, defaults: Overrides, taken: dict[Address, Node]) -> Tunnel:
    fields = node.fields(["listen", "to", "timeouts"], required=["listen", "to"])
    own = read_group(fields["timeouts"], {"connect": values.duration}) if "timeouts" in fields else {}
    listeners = addresses.listeners(fields["listen"], taken, http=False)
    to = addresses.address(fields["to"])
    if any(listener.address == to for listener in listeners):
        raise fields["to"].error("this tunnel leads back to itself; change `to`")
    return Tunnel(listeners, to, settings_from(defaults | own).timeouts.connect)


def _store(node: Node) -> str | None:
    if values.is_off(node):
        return None
    text = node.text()
    scheme, colon, rest = text.partition(":")
    if not colon:
        return str(node.path())
    parts = addresses.split_url(text)
    if not parts or parts.scheme not in ("redis", "rediss"):
        raise node.must_be("the path of a SQLite file, or redis://[:PASSWORD@]HOST:PORT (rediss:// for TLS)")
    for password in filter(None, (parts.password, dict(parse_qsl(parts.query)).get("password"))):
        node.source.secrets.update((password, unquote(password)))
    return f"{scheme.lower()}:{rest}"


# The readers of the top-level settings that depend on no other. Each has the same name in the file and in `Config`.
_STANDALONE: Readers = {
    "workers": lambda node: values.integer(node, most=256),
    "drain": lambda node: values.duration(node, least=0),
    "store": _store,
    "cors": lambda node: frozenset(map(addresses.web_origin, node.items())),
    "anonymous": values.boolean,
    "log_vendor_errors": values.boolean,
    "limits": read_limits,
    "responses": read_responses,
    "tracing": read_tracing,
}
