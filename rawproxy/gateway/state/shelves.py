"""The two places that have shelves, as the event loop reaches them: the instance's memory, and the operator's store."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from rawproxy.gateway.state.peers import MAIN_PROCESS, PeerGone, Peers
from rawproxy.quota.ledger import Ledger
from rawproxy.quota.store.base import Store, StoreError
from rawproxy.quota.store.shelves import SWEEP_S, MemoryShelves, Shelf
from rawproxy.quota.store.thread import PATIENCE_S, StoreThread


class AsyncShelves(ABC):
    """The methods of `Shelves`, to be awaited. Each may raise StoreError, and none waits more than a few seconds."""

    def __init__(self, wall_clock: Callable[[], float]) -> None:
        self._now = wall_clock

    async def put(self, shelf: Shelf, client: str, entries: Mapping[str, bytes]) -> None:
        await self._call("put", shelf, self._now(), client, entries)

    async def get(self, shelf: Shelf, keys: Sequence[str], *, renew: bool = False) -> list[bytes | None]:
        return cast(list[bytes | None], await self._call("get", shelf, self._now(), keys, renew)) if keys else []

    async def renew(self, shelf: Shelf, keys: Sequence[str]) -> None:
        if keys:
            await self._call("renew", shelf, self._now(), keys)

    async def release(self, shelf: Shelf, keys: Sequence[str]) -> int:
        return int(await self._call("release", shelf, self._now(), keys))

    @abstractmethod
    async def _call(self, method: str, *arguments: Any) -> Any: ...


class ShelfKeeper:
    """Holds an instance's shelves in memory, and sweeps out what expires. It runs in the main process."""

    def __init__(self, wall_clock: Callable[[], float] = time.time) -> None:
        self.shelves = MemoryShelves()
        self._now = wall_clock
        self._is_sweeping = False

    def call(self, method: str, *arguments: Any) -> Any:
        result = getattr(self.shelves, method)(*arguments)
        self._sweep_later()
        return result

    def _sweep_later(self) -> None:
        if not self._is_sweeping and self.shelves.size:
            self._is_sweeping = True
            asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)

    def _sweep(self) -> None:
        self._is_sweeping = False
        self.shelves.expire(self._now())
        self._sweep_later()


class InstanceShelves(AsyncShelves):
    """The shelves of one instance. A lone process holds them itself. Workers share the main process's, with no file."""

    def __init__(self, wall_clock: Callable[[], float], peers: Peers) -> None:
        super().__init__(wall_clock)
        self.keeper = ShelfKeeper(wall_clock)
        self._peers = peers

    async def _call(self, method: str, *arguments: Any) -> Any:
        if self._peers.workers_link is None:
            return self.keeper.call(method, *arguments)
        try:
            return await self._peers.ask(MAIN_PROCESS, (method, *arguments), PATIENCE_S)
        except (PeerGone, TimeoutError):
            raise StoreError("the main process is not answering") from None


class StoreShelves(AsyncShelves):
    """The shelves in the operator's store. Calls run in order on their own thread, apart from counts and tickets."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        super().__init__(ledger.now)
        self._shelves = store.shelves
        self._ledger = ledger
        self._thread = StoreThread(store, "shelves")

    def close(self) -> None:
        self._thread.close()

    async def _call(self, method: str, *arguments: Any) -> Any:
        self._check_store()
        outcome = self._thread.start(partial(self._call_on_thread, method, arguments))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(outcome), PATIENCE_S)
        except TimeoutError:
            raise StoreError("it is not answering") from None

    def _call_on_thread(self, method: str, arguments: tuple[Any, ...]) -> Any:
        self._check_store()
        return getattr(self._shelves, method)(*arguments)

    def _check_store(self) -> None:
        """Fails at once while the store is down, so that no queue of calls grows behind one that hangs."""
        if not self._ledger.store_up:
            raise StoreError("it is down")
