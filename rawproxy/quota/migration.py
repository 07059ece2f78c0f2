"""Takes over the counts that release 0.1 stored, which are only each process's requests and tokens by day and client.

Each such process's day becomes an account, in one transaction. A day whose account already says the same is skipped.
So the migration may be killed at any point, be run by several processes at once, or follow release 0.2, which made
the same accounts. The old rows are only read.
"""

import math
import time

from rawproxy.quota.accounts import EMPTY, Account, by_client, with_charges
from rawproxy.quota.history import write_account
from rawproxy.quota.spent import NO_TARGET, month_of
from rawproxy.quota.store.base import PROCESS_PREFIX, Counts


class Migration:
    def __init__(self, store: Counts) -> None:
        self._store = store
        self._days_left: list[str] | None = None  # The oldest is first. It is None until the store has been asked.

    @property
    def is_done(self) -> bool:
        return self._days_left == []

    def run(self, today: str, seconds: float = math.inf) -> None:
        """Migrates this month, which quotas depend on, and then earlier days until `seconds` have passed."""
        deadline = time.monotonic() + seconds
        if self._days_left is None:
            self._days_left = sorted(self._store.v1_days(today))
        while self._days_left and (self._days_left[-1] >= month_of(today) or time.monotonic() < deadline):
            self._migrate(self._days_left[-1])
            self._days_left.pop()

    def _migrate(self, day: str) -> None:
        # Release 0.2 also wrote each of its own accounts in the old format, without costs or targets. Those copies are
        # skipped, since the real accounts are already in the store.
        processes = [process for account_day, process in self._store.revisions(month_of(day)) if account_day == day]
        copies = [process for process in processes if process.startswith(PROCESS_PREFIX)]
        old_counts = self._store.v1_spending(day, skipped=copies)
        accounts = self._store.accounts([(day, process) for process in old_counts])
        for process, clients in old_counts.items():
            stored = accounts.get((day, process), EMPTY)
            if clients != by_client(stored):
                charges = {(client, NO_TARGET): spent for client, spent in clients.items()}
                account = Account(stored.revision + 1, with_charges(EMPTY.document, charges))
                write_account(self._store, (day, process), stored, account)
