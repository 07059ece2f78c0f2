"""What the workers of one instance have in common, besides the store. They inherit it from the main process."""

import os
import time

import msgspec

from rawproxy.quota.accounts import Account, AccountKey, Accounts
from rawproxy.quota.shared_windows import SharedWindows
from rawproxy.quota.spent import day_of
from rawproxy.quota.store.base import PROCESS_PREFIX
from rawproxy.shared_table import SharedTable, shared_memory


class Instance:
    def __init__(self, workers: int = 1) -> None:
        self.name = f"{PROCESS_PREFIX}{os.urandom(6).hex()}-"  # The id of each of its processes starts with this.
        # The main process keeps a copy of the workers' accounts. A new worker starts from that copy, even if the store
        # is down or has lost its data.
        self.accounts = Accounts()
        # A rush of requests can overrun a quota before the store tells the other workers of it. So the workers share
        # their reservations and their windows in memory.
        self.table = SharedTable(workers)
        self.windows = SharedWindows(self.table) if workers > 1 else None
        self._has_read_store = shared_memory(1)

    @property
    def has_read_store(self) -> bool:
        """Whether any worker has ever read the store. Until one has, spending from before the start is unknown."""
        return bool(self._has_read_store[0])

    def note_store_read(self) -> None:
        self._has_read_store[0] = True

    def keep(self, backup: bytes) -> None:
        """Merges the accounts from a worker's `Tally.backup` into the main process's copy."""
        if backup:
            self.accounts.merge(msgspec.msgpack.decode(backup, type=dict[AccountKey, Account]))
            self.accounts.prune(day_of(time.time()))
