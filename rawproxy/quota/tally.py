"""The counts that quotas are judged by, in memory, and the rounds with the store that keep them up to date."""

import asyncio
import functools
import logging
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from rawproxy.net.timers import Timed, Timers
from rawproxy.quota.accounts import EMPTY, Account, AccountKey, difference
from rawproxy.quota.activity import Activities
from rawproxy.quota.instance import Instance
from rawproxy.quota.spent import NO_TARGET, NOTHING, Charges, Spent, day_of, month_of, periods_to_forget, total_of
from rawproxy.quota.store.base import PROCESS_SUFFIX_CHARS, Presence, Store, StoreError
from rawproxy.quota.store.thread import PATIENCE_S, StoreThread
from rawproxy.quota.sync import StoreEmptied, Sync, Synced, Totals
from rawproxy.quota.users import UserRound, UserTally

SYNC_S = 0.4  # The time between rounds. A count takes one round to reach the store, and another to reach a process.
TIDY_S = 2.0  # With no store, rounds are this far apart, since they only drop old counts.

log = logging.getLogger("rawproxy")


class Tally(Timed):
    def __init__(self, timers: Timers, store: Store, wall_clock: Callable[[], float], instance: Instance) -> None:
        self.store_up = True
        self.restores = 0  # How often lost counts were written back to the store since the last report.
        self.mishaps = 0  # How often the store has gone down or lost its data, since the start.
        self.activities = Activities(instance)
        self.users = UserTally(has_store=store.counts is not None)
        self._now = wall_clock
        self._timers = timers
        self._store = store
        self._thread = StoreThread(store, "counts")
        self._instance = instance
        self._accounts = instance.accounts
        self._process = instance.name + os.urandom(PROCESS_SUFFIX_CHARS // 2).hex()
        self._sync = Sync(store.counts, self._process) if store.counts else None
        self._period_s = SYNC_S if store.counts else TIDY_S
        self._has_read_store = False
        self._totals: Totals = {}  # The totals of all processes: what the store last gave, plus our own charges since.
        # Charges are only listed as they come, and are added to the totals a few times a second, which is much cheaper.
        self._new: defaultdict[tuple[str, str, str], list[Spent]] = defaultdict(list)
        # Each client's tokens and cost in `_new`, which budgets must count at once. All were charged on `_new_day`.
        self._new_by_client: dict[str, Spent] = {}
        self._new_day = ""
        self._unaccounted: Charges = {}  # The charges that are not yet in this process's account.
        # The charges made since the present round began, which the totals from that round will lack.
        self._since_round: Charges = {}
        self._backed_up = dict(self._accounts.copies)
        self._round_began: float | None = None
        self._closed = False

    def start(self) -> None:
        """Runs the first round before anything is served, so that a restart opens no gap in the quotas."""
        self.run_round()
        if not self.store_up:
            for (day, _), account in self._accounts.copies.items():
                for key, spent in difference(day, EMPTY, account).items():
                    self._add_to_totals(*key, spent)
        self._timers.set_alarm(self, self._timers.now() + self._period_s)

    @property
    def knows_clients(self) -> bool:
        """Whether the clients' totals include what was spent before this instance started."""
        return self._has_read_store or self._instance.has_read_store

    @property
    def knows_users(self) -> bool:
        """Whether the users' totals include what was spent before this process started.

        The main process keeps no copy of those totals, so each worker must read the store for itself.
        """
        return self._has_read_store

    def totals(self, view: str, period: str) -> dict[str, Spent]:
        """Returns what was spent today or this month, by name. `view` is "client" or "target"."""
        self._add_new()
        return self._totals.get((view, period), {})

    def used(self, client: str, period: str, today: str) -> Spent:
        """Returns a client's tokens and cost for today or this month. Its count of requests may lag a little."""
        if today != self._new_day:
            self._add_new()
        spent = self._totals.get(("client", period), {}).get(client, NOTHING)
        return spent + self._new_by_client[client] if client in self._new_by_client else spent

    def count(self, day: str, client: str, target: str, requests: Spent) -> None:
        """Adds to a client's counts of requests. Unlike `charge`, it takes no tokens or cost."""
        self._new[day, client, target].append(requests)

    def charge(self, day: str, client: str, target: str, spent: Spent) -> None:
        if day != self._new_day:
            self._add_new()
            self._new_day = day
        self._new[day, client, target].append(spent)
        new = self._new_by_client
        new[client] = new[client] + spent if client in new else spent

    def _add_new(self) -> None:
        for key, parts in self._new.items():
            spent = total_of(parts)
            self._add_to_totals(*key, spent)
            if self._sync is not None:
                for charges in self._unaccounted, self._since_round:
                    charges[key] = charges.get(key, NOTHING) + spent
        self._new.clear()
        self._new_by_client.clear()

    def _add_to_totals(self, day: str, client: str, target: str, spent: Spent) -> None:
        for period in day, month_of(day):
            clients = self._totals.setdefault(("client", period), {})
            clients[client] = clients.get(client, NOTHING) + spent
            if target != NO_TARGET:
                targets = self._totals.setdefault(("target", period), {})
                targets[target] = targets.get(target, NOTHING) + spent

    def _update_account(self) -> None:
        self._add_new()
        self._accounts.charge(self._process, self._unaccounted)
        self._unaccounted = {}

    def backup(self) -> bytes:
        """Returns the accounts that have changed since the last call, for the main process to keep.

        Those of this instance's other workers are left out, since each worker sends its own.
        """
        self._update_account()
        earlier = self._backed_up
        self._backed_up = dict(self._accounts.copies)
        changed = {
            (day, process): account
            for (day, process), account in self._backed_up.items()
            if account is not earlier.get((day, process))
            and (process == self._process or not process.startswith(self._instance.name))
        }
        return msgspec.msgpack.encode(changed) if changed else b""

    # Rounds with the store.

    def run_round(self) -> None:
        """Runs a whole round, and blocks until it has ended. No other round may be under way."""
        self._end_round(self._thread.start(self._begin_round()))

    def on_alarm(self, now: float) -> None:
        self._timers.set_alarm(self, now + self._period_s)
        if self._round_began is None:
            self._round_began = now
            self._thread.run(self._begin_round(), self._end_round)
        elif now > self._round_began + PATIENCE_S:
            self._note_outage("it does not answer")
            self._add_new()  # No round can begin, and the list of new charges must not grow meanwhile.

    def _begin_round(self) -> Callable[[], Synced | None]:
        """Begins a round, and returns a function that does its blocking part.

        The function runs on the store's thread, so it is given copies of all that it reads.
        """
        now = self._now()
        today = day_of(now)
        self._update_account()
        self._accounts.prune(today)
        if old := periods_to_forget({period for _, period in self._totals}, today):
            self._totals = {key: totals for key, totals in self._totals.items() if key[1] not in old}
        self._since_round = {}
        presence = self.activities.begin_round(now)
        users = self.users.begin_round(today, now, is_last=self._closed)
        return functools.partial(self._round, dict(self._accounts.copies), presence, users, not self.store_up)

    def _round(
        self, accounts: dict[AccountKey, Account], presence: Presence, users: UserRound | None, follows_failure: bool
    ) -> Synced | None:
        if follows_failure and self._sync:
            self._sync.forget_last_round()
        self._store.expire_tickets(presence.at)
        return self._sync.run(accounts, presence, users) if self._sync else None

    def _end_round(self, outcome: Future[Synced | None]) -> None:
        self._round_began = None
        try:
            synced = outcome.result(PATIENCE_S)
        except StoreEmptied:
            self.users.note_loss()
            return
        except Exception as error:
            self._note_outage(str(error) if isinstance(error, StoreError) else type(error).__name__)
            return
        if not self.store_up:
            log.info("the store is back")
        self.store_up = True
        if not self._has_read_store:
            self._has_read_store = True
            self._instance.note_store_read()
        if synced is not None:
            self._take(synced)

    def _take(self, synced: Synced) -> None:
        self._accounts.merge(synced.accounts)
        if synced.totals:
            earlier = self._totals
            self._totals = dict(synced.totals)
            for key, spent in self._since_round.items():
                self._add_to_totals(*key, spent)
            self._totals |= {key: totals for key, totals in earlier.items() if key not in synced.totals}
        if synced.users is not None:
            self.users.end_round(synced.users, store_lost_data=synced.restored)
        self.activities.end_round(synced.others)
        if synced.restored:
            self.restores += 1
            self.mishaps += 1
            log.warning("the store lacked some of this month's counts, which were kept here and are written back")

    def _note_outage(self, reason: str) -> None:
        if self.store_up:
            self.mishaps += 1
            log.warning("the store is down (%s): traffic goes on, but counts are not shared and tickets fail", reason)
        self.store_up = False

    async def close(self) -> None:
        """Writes the last counts, and closes the store."""
        if self._closed:
            return
        self._closed = True
        self._timers.clear_alarm(self)
        last_round = self._thread.start(self._begin_round())
        closing = self._thread.start(self._store.close)
        self._thread.close()
        try:
            async with asyncio.timeout(PATIENCE_S):
                await asyncio.gather(asyncio.wrap_future(last_round), asyncio.wrap_future(closing))
        except (StoreError, TimeoutError):
            log.warning("the store is down, so the counts since it was last up are lost")
