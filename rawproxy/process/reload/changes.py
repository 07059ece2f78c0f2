"""Which parts of a new config can apply to a running process, and which new configs must not."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rawproxy.config.loader import ConfigError
from rawproxy.config.schema import Config, Listener
from rawproxy.net.address import Address

_MODELS = "the model routes"


def by_socket(config: Config) -> Config:
    """With a tunnel for each of a tunnel's listeners, since a reload can send those different ways."""
    tunnels = (replace(tunnel, listeners=(listener,)) for tunnel in config.tunnels for listener in tunnel.listeners)
    return replace(config, tunnels=tuple(tunnels))


def fit(running: Config, new: Config) -> Config:
    """`new`, on the sockets that are bound and in their order. One that it does not list stays as it is."""
    tunnels = by_socket(new).tunnels
    listeners = _pair(running.listeners, new.listeners)
    entries = _pair(_tunnel_listeners(running), _tunnel_listeners(new))
    return replace(
        new,
        listeners=tuple(
            old if at is None else new.listeners[at] for old, at in zip(running.listeners, listeners, strict=True)
        ),
        tunnels=tuple(old if at is None else tunnels[at] for old, at in zip(running.tunnels, entries, strict=True)),
        admin=new.admin if _kinds([new.admin]) == _kinds([running.admin]) else running.admin,
        workers=running.workers,
        store=running.store,
    )


def needs_restart(running: Config, new: Config) -> list[str]:
    """The settings that `fit` leaves as they were."""
    changed = {
        "listen": _kinds(running.listeners) != _kinds(new.listeners),
        "admin": _kinds([running.admin]) != _kinds([new.admin]),
        "tunnels.listen": _kinds(_tunnel_listeners(running)) != _kinds(_tunnel_listeners(new)),
        "workers": running.workers != new.workers,
        "store": running.store != new.store,
    }
    return [name for name, differs in changed.items() if differs]


def vet(running: Config, new: Config) -> None:
    """Raises ConfigError for a config that is sound by itself, but not as the next one."""
    for problem in (*_lost_keys(running, new), *_open_doors(running, new)):
        raise ConfigError(problem, new.files)


def _lost_keys(running: Config, new: Config) -> Iterator[str]:
    for name in (name for name, provider in running.providers.items() if provider.keys):
        if name in new.left_out:
            yield f"provider {name} would lose all its keys; set {' or '.join(new.left_out[name])}, or remove it"
        elif name in new.providers and not (new.providers[name].keys or new.providers[name].identity):
            yield f"provider {name} would lose all its keys; list its `keys`, or restart if it now needs none"


def _open_doors(running: Config, new: Config) -> Iterator[str]:
    """The loader judged the file's own addresses. Those that it no longer lists are still bound."""
    opened = _without_token(new) - _without_token(running)
    if _MODELS in _without_token(new) and not new.anonymous:
        opened.add(_MODELS)
    for listener, place in zip(running.listeners, _pair(running.listeners, new.listeners), strict=True):
        if opened and place is None and not listener.address.is_local:
            what = ", ".join(sorted(opened))
            yield f"{listener.address} stays bound until a restart, and would serve {what} without a token; restart"


def _without_token(config: Config) -> set[str]:
    paths = {f"the path {route.prefix}/" for route in config.path_routes if route.clients is None}
    return paths | ({_MODELS} if config.model_routes and not config.clients else set())


def _tunnel_listeners(config: Config) -> list[Listener]:
    return [listener for tunnel in config.tunnels for listener in tunnel.listeners]


def _kind(listener: Listener) -> tuple[Address, bool]:
    """Turning TLS on or off changes the URL, so it counts as another address."""
    return listener.address, listener.tls is not None


def _kinds(listeners: Iterable[Listener | None]) -> list[tuple[Address, bool]]:
    return sorted((_kind(listener) for listener in listeners if listener), key=str)


def _pair(bound: Iterable[Listener], listed: Iterable[Listener]) -> Iterator[int | None]:
    """For each bound listener, its place among the listed. Only port 0 can repeat, and those pair off in order."""
    free = dict(enumerate(map(_kind, listed)))
    for listener in bound:
        place = next((place for place, kind in free.items() if kind == _kind(listener)), None)
        if place is not None:
            del free[place]
        yield place
