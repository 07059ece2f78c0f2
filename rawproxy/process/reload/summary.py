"""Says what a reload added and removed, and whose secrets it changed, for the log."""

from collections.abc import Iterator

from rawproxy.config.schema import Config

MAX_NAMED = 20  # A reload can bring thousands of clients, and a log line should stay readable.


def summarize(old: Config, new: Config) -> str:
    """Returns a phrase such as `added client b; removed client a, route chat`. It never holds a secret."""
    before = dict.fromkeys(_parts(old, new))
    after = dict.fromkeys(_parts(new, old))
    changes = {
        "added": [part for part in after if part not in before],
        "removed": [part for part in before if part not in after],
        "changed": list(_changed_secrets(old, new)),
    }
    phrases = [f"{verb} {_listed(parts)}" for verb, parts in changes.items() if parts]
    return "; ".join(phrases) or "nothing added or removed"


def _changed_secrets(old: Config, new: Config) -> Iterator[str]:
    """Names whose keys or tokens differ, so that the operator can see that a rotation took effect."""
    for name, provider in new.providers.items():
        if name in old.providers and provider.keys != old.providers[name].keys:
            yield f"the keys of provider {name}"
    for name, client in new.clients.items():
        before = old.clients.get(name, client)
        if (client.tokens, client.token_hashes) != (before.tokens, before.token_hashes):
            yield f"the tokens of client {name}"


def _listed(parts: list[str]) -> str:
    named = ", ".join(parts[:MAX_NAMED])
    return f"{named} and {len(parts) - MAX_NAMED} more" if len(parts) > MAX_NAMED else named


def _parts(config: Config, other: Config) -> Iterator[str]:
    """Yields a name for each thing in the config.

    The parts of a client, provider or route are named only if `other` has their owner too. So a new provider is
    reported once, and not also with each of its replicas.
    """
    if config.anonymous:
        yield "`anonymous: true`"
    for name in config.clients:
        yield f"client {name}"
    for name, provider in config.providers.items():
        yield f"provider {name}"
        if name in other.providers:
            yield from (f"replica {replica} of provider {name}" for replica in provider.replicas)
    other_models = {route.model for route in other.model_routes}
    for route in config.model_routes:
        yield f"route {route.model}"
        if route.model in other_models:
            yield from (f"target {target.label} of route {route.model}" for group in route.targets for target in group)
    other_prefixes = {route.prefix for route in other.path_routes}
    for path_route in config.path_routes:
        yield f"path {path_route.prefix}/"
        if path_route.prefix in other_prefixes and path_route.clients is not None:
            yield f"`clients` of path {path_route.prefix}/"
    for (section, name), settings in config.outline.settings.items():
        others = other.outline.settings.get((section, name), settings)
        yield from (f"`{setting}` of {section.removesuffix('s')} {name}" for setting in sorted(settings - others))
