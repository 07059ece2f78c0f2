"""Works out which parts of a new config can apply to a running process, and which need a restart."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rawproxy.config.schema import Config, Listener
from rawproxy.net.address import Address


def by_socket(config: Config) -> Config:
    """Returns the config with one tunnel for each tunnel listener, since a reload may redirect them separately."""
    tunnels = (replace(tunnel, listeners=(listener,)) for tunnel in config.tunnels for listener in tunnel.listeners)
    return replace(config, tunnels=tuple(tunnels))


def match_to_sockets(running: Config, new: Config) -> Config:
    """Returns `new`, with its listeners in the order of the bound sockets.

    A bound listener that `new` omits keeps its old settings, and so do `workers` and `store`.
    """
    tunnels = by_socket(new).tunnels
    listeners = pair_listeners(running.listeners, new.listeners)
    entries = pair_listeners(_tunnel_listeners(running), _tunnel_listeners(new))
    return replace(
        new,
        listeners=tuple(
            old if index is None else new.listeners[index]
            for old, index in zip(running.listeners, listeners, strict=True)
        ),
        tunnels=tuple(
            old if index is None else tunnels[index] for old, index in zip(running.tunnels, entries, strict=True)
        ),
        admin=new.admin if _kinds([new.admin]) == _kinds([running.admin]) else running.admin,
        workers=running.workers,
        store=running.store,
    )


def needs_restart(running: Config, new: Config) -> list[str]:
    """Names the settings that have changed in the file, but that only a restart can apply."""
    changed = {
        "listen": _kinds(running.listeners) != _kinds(new.listeners),
        "admin": _kinds([running.admin]) != _kinds([new.admin]),
        "tunnels.listen": _kinds(_tunnel_listeners(running)) != _kinds(_tunnel_listeners(new)),
        "workers": running.workers != new.workers,
        "store": running.store != new.store,
    }
    return [name for name, differs in changed.items() if differs]


def _tunnel_listeners(config: Config) -> list[Listener]:
    return [listener for tunnel in config.tunnels for listener in tunnel.listeners]


def _kind(listener: Listener) -> tuple[Address, bool]:
    """Returns a listener's address and whether it uses TLS, which are the two things that a reload cannot change."""
    return listener.address, listener.tls is not None


def _kinds(listeners: Iterable[Listener | None]) -> list[tuple[Address, bool]]:
    return sorted((_kind(listener) for listener in listeners if listener), key=str)


def pair_listeners(bound: Iterable[Listener], listed: Iterable[Listener]) -> Iterator[int | None]:
    """Yields the index in `listed` of each bound listener, or None if it is not listed.

    Only addresses with port 0 can repeat, and those are paired in order.
    """
    free = dict(enumerate(map(_kind, listed)))
    for listener in bound:
        index = next((index for index, kind in free.items() if kind == _kind(listener)), None)
        if index is not None:
            del free[index]
        yield index
