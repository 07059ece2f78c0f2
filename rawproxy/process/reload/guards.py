"""Refuses a reload that would lose a key or remove a protection, even though the new config is valid.

The usual cause is a file that is read while it is being written. Half of a YAML file is often a valid file, which lacks
whatever came last, such as the clients or a client's quota.
"""

import ssl
from collections.abc import Iterator

from rawproxy.config.loader import ConfigError
from rawproxy.config.schema import Config, Listener
from rawproxy.llm.endpoints.paths import is_under
from rawproxy.process.reload.changes import pair_listeners

_MODELS = "the model routes"


def check_reload(running: Config, new: Config, *, asked: bool = False) -> None:
    """Raises ConfigError if `new` must not replace `running`. `asked` means that the operator sent SIGHUP."""
    problems = [*_lost_keys(running, new), *_open_listeners(running, new), *_lost_clients(running, new)]
    # We look for signs of a half-written file only if it was edited in place. A file that was renamed into place is
    # complete, and an operator who sends SIGHUP vouches for the file.
    if not asked and new.outline.inode == running.outline.inode:
        problems += (
            f"the file may be only half written: it ends where {loss}; if that is meant, send SIGHUP,"
            " or write a new file and rename it over this one"
            for loss in _lost_at_the_end(running, new)
        )
    if problems:
        raise ConfigError(problems[0], new.files)


def _lost_keys(running: Config, new: Config) -> Iterator[str]:
    for name, provider in running.providers.items():
        if not provider.keys:
            continue
        if name in new.left_out:
            yield f"provider {name} would lose all its keys; set {' or '.join(new.left_out[name])}, or remove it"
        elif name in new.providers and not (new.providers[name].keys or new.providers[name].identity):
            yield f"provider {name} would lose all its keys; list its `keys`, or restart if it now needs none"


def _lost_clients(running: Config, new: Config) -> Iterator[str]:
    if running.clients and not new.clients and not new.anonymous:
        yield (
            "it would remove all `clients`, so that no request needs a token; if that is meant, set `anonymous: true`"
            " or restart"
        )


def _open_listeners(running: Config, new: Config) -> Iterator[str]:
    """Yields a problem for each public listener that the reload would leave open without a token.

    The loader checks only the addresses in the file, but one that the file no longer lists is still bound.
    """
    opened = _served_without_token(new) - _served_without_token(running)
    if _MODELS in _served_without_token(new) and not new.anonymous:
        opened.add(_MODELS)
    for listener, successor in zip(running.listeners, pair_listeners(running.listeners, new.listeners), strict=True):
        if opened and successor is None and not listener.address.is_local:
            what = ", ".join(sorted(opened))
            yield f"{listener.address} stays bound until a restart, and would serve {what} without a token; restart"


def _served_without_token(config: Config) -> set[str]:
    served = {f"the path {route.prefix}/" for route in config.path_routes if route.clients is None}
    if config.model_routes and not config.clients:
        served.add(_MODELS)
    return served


def _lost_at_the_end(running: Config, new: Config) -> Iterator[str]:
    """Yields a phrase for each setting that the running config has at the very place where the new file stops."""
    match new.outline.open_end:
        case ("clients" | "providers" as section, name):
            before = running.outline.settings.get((section, name), frozenset())
            for setting in sorted(before - new.outline.settings[section, name]):
                yield f"{section.removesuffix('s')} {name} had `{setting}`"
            if section == "clients" and _has_a_shortened_token(running, new, name):
                yield f"the token of client {name} went on"
        case ("routes", *_):
            yield from (f"the path {prefix}/ had `clients`" for prefix in _opened_paths(running, new))
        case ("listen" | "admin" | "tunnels", *_):
            for address in sorted(_gated_addresses(running) - _gated_addresses(new)):
                if any(str(listener.address) == address for listener in _listeners(new)):
                    yield f"{address} had `client_ca`"


def _has_a_shortened_token(running: Config, new: Config, name: str) -> bool:
    before = running.clients[name].tokens if name in running.clients else ()
    added = set(new.clients[name].tokens).difference(before)
    return any(old.startswith(token) for old in before for token in added)


def _opened_paths(running: Config, new: Config) -> Iterator[str]:
    """Yields each prefix that needed a token, and that a route would now serve without one."""
    for guarded in running.path_routes:
        serving = [route for route in new.path_routes if is_under(guarded.prefix + "/", route.prefix)]
        if guarded.clients is not None and serving and serving[0].clients is None:
            yield guarded.prefix


def _listeners(config: Config) -> list[Listener]:
    tunnels = [listener for tunnel in config.tunnels for listener in tunnel.listeners]
    return [*config.listeners, *tunnels, *([config.admin] if config.admin else [])]


def _gated_addresses(config: Config) -> set[str]:
    """Returns the addresses that ask their clients for a certificate."""
    return {
        str(listener.address)
        for listener in _listeners(config)
        if listener.tls is not None and listener.tls.verify_mode == ssl.CERT_REQUIRED
    }
