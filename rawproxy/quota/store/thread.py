"""Runs a store's blocking calls on a thread, so that they do not hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from rawproxy.quota.store.base import Store

# The longest that we wait for a store. The store's own timeouts do not cover a name lookup, a disk that hangs, or the
# time that a call waits for the thread.
PATIENCE_S = 5

T = TypeVar("T")


class StoreThread:
    """Runs calls in order, on a thread of its own if the store blocks. The thread starts with the first call."""

    def __init__(self, store: Store, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, f"rawproxy-{name}") if store.counts else None

    def start(self, call: Callable[[], T]) -> Future[T]:
        if self._thread is not None:
            return self._thread.submit(call)
        done: Future[T] = Future()
        done.set_result(call())
        return done

    def run(self, call: Callable[[], T], then: Callable[[Future[T]], None]) -> None:
        """Makes the call, and then passes its outcome to `then`, on the loop."""
        future = self.start(call)
        if self._thread is None:
            then(future)
            return
        loop = asyncio.get_running_loop()

        def hand_over(done: Future[T]) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(then, done)

        future.add_done_callback(hand_over)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False)
