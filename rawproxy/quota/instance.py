"""What the workers of one instance have in common, besides the store. They inherit it from the main process."""

import math
import os
import time

import msgspec

from rawproxy.quota.accounts import Account, AccountKey, Accounts
from rawproxy.quota.spent import day_of
from rawproxy.quota.store.base import PROCESS_PREFIX
from rawproxy.shared_table import SharedTable

_HAS_READ_STORE = ("has read the store",)


class Instance:
    def __init__(self, workers: int = 1) -> None:
        self.name = f"{PROCESS_PREFIX}{os.urandom(6).hex()}-"  # The id of each of its processes starts with this.
        # The main process keeps a copy, from which a new worker starts even if the store is down or has lost them.
        self.accounts = Accounts()
        # A rush of requests is over before a round with the store is, so reservations are shared in memory.
        self.table = SharedTable(workers)

    @property
    def has_read_store(self) -> bool:
        """Whether any of its workers has ever read the counts. Until then, nobody knows what was spent earlier."""
        return self.table.total(_HAS_READ_STORE) > 0

    def note_store_read(self) -> None:
        self.table.add(_HAS_READ_STORE, 1, keep_s=math.inf)

    def keep(self, backup: bytes) -> None:
        """Takes what a worker's `Tally.backup` returned. The main process calls this."""
        if backup:
            self.accounts.merge(msgspec.msgpack.decode(backup, type=dict[AccountKey, Account]))
            self.accounts.prune(day_of(time.time()))
