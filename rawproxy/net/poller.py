"""Asks the kernel which of some sockets are ready, without waiting."""

import select
import selectors
from typing import Generic, TypeVar

READABLE, WRITABLE = select.POLLIN, select.POLLOUT  # epoll uses the same bits. Any other is an error or hang-up.

_SELECTOR_EVENTS = (READABLE, selectors.EVENT_READ), (WRITABLE, selectors.EVENT_WRITE)

Watcher = TypeVar("Watcher")


class _Portable:
    """The part of epoll's interface that we use, for systems that lack it. `selectors` picks kqueue or the like."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.fileno = self._selector.fileno
        self.unregister = self._selector.unregister
        self.close = self._selector.close

    def register(self, descriptor: int, events: int) -> None:
        self._selector.register(descriptor, sum(theirs for ours, theirs in _SELECTOR_EVENTS if events & ours))

    def modify(self, descriptor: int, events: int) -> None:
        self.unregister(descriptor)
        self.register(descriptor, events)

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        return [
            (key.fd, sum(ours for ours, theirs in _SELECTOR_EVENTS if ready & theirs))
            for key, ready in self._selector.select(timeout)
        ]


class Poller(Generic[Watcher]):
    """A set of sockets, each with its watcher. A socket costs nothing while it is silent."""

    __slots__ = ("_kernel", "watchers")

    def __init__(self) -> None:
        """Raises OSError if the process is out of descriptors."""
        self.watchers: dict[int, Watcher] = {}  # The key is the socket's descriptor.
        self._kernel = getattr(select, "epoll", _Portable)()

    def fileno(self) -> int:
        """Returns a descriptor that is readable whenever `ready` would return something."""
        return self._kernel.fileno()

    def close(self) -> None:
        self._kernel.close()

    def watch(self, descriptor: int, watcher: Watcher, events: int = READABLE) -> None:
        """Starts watching a socket, or changes its events. Raises OSError if the kernel has no room."""
        if descriptor in self.watchers:
            self._kernel.modify(descriptor, events)
        else:
            self._kernel.register(descriptor, events)
        self.watchers[descriptor] = watcher

    def forget(self, descriptor: int) -> None:
        """Stops watching a socket. Call it before the socket is closed, since its descriptor may then be reused."""
        del self.watchers[descriptor]
        self._kernel.unregister(descriptor)

    def ready(self, most: int) -> list[tuple[int, int]]:
        """Returns descriptors, each with its events. Those that have waited longest come first."""
        return self._kernel.poll(0, most)
