"""Asks the kernel which of some sockets are ready, without waiting."""

import select
import selectors
from typing import Generic, TypeVar

READABLE, WRITABLE = select.POLLIN, select.POLLOUT  # epoll's are the same. Any other bit is an error or a hang-up.

Watcher = TypeVar("Watcher")


class _Portable:
    """What is used of epoll, where there is none: `selectors` picks kqueue or the like."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.fileno, self.unregister = self._selector.fileno, self._selector.unregister
        self.close = self._selector.close

    def register(self, descriptor: int, events: int) -> None:
        wanted = selectors.EVENT_READ * bool(events & READABLE) | selectors.EVENT_WRITE * bool(events & WRITABLE)
        self._selector.register(descriptor, wanted)

    def modify(self, descriptor: int, events: int) -> None:
        self.unregister(descriptor)
        self.register(descriptor, events)

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        return [
            (key.fd, READABLE * bool(ready & selectors.EVENT_READ) | WRITABLE * bool(ready & selectors.EVENT_WRITE))
            for key, ready in self._selector.select(timeout)
        ]


class Poller(Generic[Watcher]):
    """A socket costs it nothing while silent."""

    __slots__ = ("_kernel", "watchers")

    def __init__(self) -> None:
        """Raises OSError if there is no descriptor for it."""
        self.watchers: dict[int, Watcher] = {}  # by descriptor
        self._kernel = getattr(select, "epoll", _Portable)()

    def fileno(self) -> int:
        """Readable whenever `ready` would give something."""
        return self._kernel.fileno()

    def close(self) -> None:
        self._kernel.close()

    def watch(self, descriptor: int, watcher: Watcher, events: int = READABLE) -> None:
        """Raises OSError if the kernel has no room."""
        (self._kernel.modify if descriptor in self.watchers else self._kernel.register)(descriptor, events)
        self.watchers[descriptor] = watcher

    def forget(self, descriptor: int) -> None:
        """Before it is closed, since its number may then be another's."""
        del self.watchers[descriptor]
        self._kernel.unregister(descriptor)

    def ready(self, most: int) -> list[tuple[int, int]]:
        """Returns descriptors, each with its events. Those that have waited longest come first."""
        return self._kernel.poll(0, most)
