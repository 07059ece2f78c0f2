"""Gives a process what it shares with others: the shelves of its instance and of the store, and its peers."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rawproxy.gateway.state.peers import Peers
from rawproxy.gateway.state.shelves import AsyncShelves, InstanceShelves, StoreShelves
from rawproxy.llm.errors.failure import Refused
from rawproxy.quota.ledger import Ledger
from rawproxy.quota.store import is_redis_url
from rawproxy.quota.store.base import Store, StoreError
from rawproxy.quota.store.shelves import Shelf

if TYPE_CHECKING:
    from rawproxy.gateway.state.redis_link import RedisLink

CLOSING_S = 2.0

log = logging.getLogger("rawproxy")


class SharedState:
    def __init__(self, location: str | None, store: Store, ledger: Ledger, instance: str) -> None:
        """`location` is the `store` setting. If that is unset, `store` may be a temporary file, which is not used."""
        self.peers = Peers(instance)
        self.in_instance = InstanceShelves(ledger.now, self.peers)
        self.in_store = StoreShelves(store, ledger) if location else None
        self.widest: AsyncShelves = self.in_store or self.in_instance  # The shelves that the most processes can reach.
        self._ledger = ledger
        self._tasks: set[asyncio.Task[None]] = set()
        self._redis_link: RedisLink | None = None
        if location and is_redis_url(location):
            from rawproxy.gateway.state import redis_link  # The import is here because Redis is an optional extra.

            self._redis_link = redis_link.RedisLink(location, self.peers.address, self.peers.receive)
            self.peers.instances_link = self._redis_link

    @property
    def is_store_down(self) -> bool:
        return not self._ledger.store_up

    @property
    def store_mishaps(self) -> int:
        """A count that rises whenever the store may have missed a note, or lost one."""
        return self._ledger.tally.mishaps

    def expect_questions(self) -> None:
        """Starts listening to other instances, now that this process has something that they may ask about."""
        if self._redis_link is not None:
            self._redis_link.listen()

    # Notes are entries without prompts. They are kept both in memory and in the store, so that they still work within
    # the instance while the store is down.

    async def put_notes(self, shelf: Shelf, client: str, notes: Mapping[str, bytes]) -> None:
        await self.in_instance.put(shelf, client, notes)
        if self.in_store is not None:
            await self.in_store.put(shelf, client, notes)

    async def find_note(self, shelf: Shelf, keys: Sequence[str]) -> bytes | None:
        """Returns the value of the first key that has one."""
        for shelves in filter(None, (self.in_instance, self.in_store)):
            if note := next(filter(None, await shelves.get(shelf, keys)), None):
                return note
        return None

    async def renew_notes(self, shelf: Shelf, keys: Sequence[str]) -> None:
        for shelves in filter(None, (self.in_instance, self.in_store)):
            await shelves.renew(shelf, keys)

    async def release_notes(self, shelf: Shelf, keys: Sequence[str]) -> None:
        for shelves in filter(None, (self.in_instance, self.in_store)):
            await shelves.release(shelf, keys)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs work that goes on after its request has ended. The task never fails, and a shutdown waits for it."""
        task = asyncio.create_task(_without_errors(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        await self.peers.finish_replies(CLOSING_S)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSING_S)
        if self._redis_link is not None:
            await self._redis_link.close()
        if self.in_store is not None:
            self.in_store.close()


async def _without_errors(work: Coroutine[Any, Any, None]) -> None:
    try:
        # These errors are ignored: the ledger already reports a store that is down, and a client that later asks for
        # the missing entry is told that it is missing.
        with contextlib.suppress(StoreError, Refused):
            await work
    except Exception:
        log.exception("shared state could not be updated")
