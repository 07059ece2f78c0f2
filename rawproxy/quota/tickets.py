"""Puts tickets in the store and takes them out, on a thread of its own, so that a rush of them delays no counts."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rawproxy.config.schema import MIB
from rawproxy.quota.ledger import Ledger
from rawproxy.quota.store.base import Put, Room, Store, StoreError, Ticket
from rawproxy.quota.store.thread import StoreThread

T = TypeVar("T")


class Tickets:
    """Gives the event loop access to the store's tickets, through futures that may end in a StoreError.

    Cancelling a future drops a call that has not begun, so that no ticket is taken for a client that has left.
    """

    for_client = Room(2_500, 64 * MIB)
    for_all = Room(10_000, 256 * MIB)

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger
        self._thread = StoreThread(store, "tickets")
        # Calls wait here rather than in the thread's queue, so that a cancelled one lets go of its prompt at once.
        self._waiting: dict[asyncio.Future[Any], Callable[[], Any]] = {}

    def put(self, digest: str, ticket: Ticket) -> asyncio.Future[Put]:
        arguments = (digest, ticket, self._ledger.now(), self.for_client, self.for_all)
        return self._ask(functools.partial(self._store.put_ticket, *arguments))

    def take(self, digest: str) -> asyncio.Future[Ticket | None]:
        return self._ask(functools.partial(self._store.take_ticket, digest))

    def drop(self, client: str) -> None:
        """Deletes a removed client's tickets. If that fails, they are refused all the same, and soon expire."""
        self._thread.start(functools.partial(self._store.drop_tickets, client))

    def _ask(self, call: Callable[[], T]) -> asyncio.Future[T]:
        if not self._ledger.store_up:
            raise StoreError("it is down")  # Failing at once keeps a queue from growing behind a call that hangs.
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = call
        answer.add_done_callback(lambda done: self._waiting.pop(done, None))
        self._thread.run(functools.partial(self._call_for, answer), functools.partial(_pass_on, answer))
        return answer

    def _call_for(self, answer: asyncio.Future[Any]) -> Any:
        """Makes the call that `answer` waits for, on the store's thread.

        The call is skipped while the store is down, since each queued call would otherwise wait out its own timeout.
        """
        call = self._waiting.pop(answer, None)
        if call is None or answer.cancelled() or not self._ledger.store_up:
            raise StoreError("it was not asked")
        return call()


def _pass_on(answer: asyncio.Future[T], outcome: Future[T]) -> None:
    if answer.cancelled():
        return
    if error := outcome.exception():
        answer.set_exception(error)
    else:
        answer.set_result(outcome.result())
