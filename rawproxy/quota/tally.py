"""The counts that quotas are judged by, in memory, and the rounds with the store that keep them up to date."""

import asyncio
import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from rawproxy.net.timers import Timed, Timers
from rawproxy.quota.accounts import EMPTY, Account, AccountKey, difference
from rawproxy.quota.activity import Activities, add_up
from rawproxy.quota.instance import Instance
from rawproxy.quota.spent import NO_TARGET, NOTHING, Charges, Spent, day_of, month_of, trusted_day
from rawproxy.quota.store.base import Presence, Store, StoreError
from rawproxy.quota.store.thread import PATIENCE_S, StoreThread
from rawproxy.quota.sync import Sync, Synced, Totals

SYNC_S = 0.4  # a count reaches another process in two rounds

log = logging.getLogger("rawproxy")


class Tally(Timed):
    def __init__(self, timers: Timers, store: Store, wall_clock: Callable[[], float], instance: Instance) -> None:
        self.store_up = True
        self.restores = 0  # times that counts were written back, since that was last reported
        self.activities = Activities()
        self._now = wall_clock
        self._timers = timers
        self._store = store
        self._thread = StoreThread(store, "counts")
        self._instance = instance
        self._accounts = instance.accounts
        self._process = instance.name + os.urandom(4).hex()
        self._sync = Sync(store.counts, self._process) if store.counts else None
        self._totals: Totals = {}  # of all processes: the store's last word, and our own charges since
        self._unaccounted: Charges = {}  # not yet in our account
        self._since_round: Charges = {}  # not in the totals that the round under way will bring
        self._backed_up = dict(self._accounts.copies)
        self._round_began: float | None = None
        self._closed = False
        # Nothing is being served yet, so this one may block: a restart must not open a gap in the quotas.
        self._end_round(self._thread.start(self._begin_round()))
        if not self.store_up:
            for (day, _), account in self._accounts.copies.items():
                for key, spent in difference(day, EMPTY, account).items():
                    self._add_to_totals(*key, spent)
        timers.set_alarm(self, timers.now() + SYNC_S)

    def totals(self, view: str, period: str) -> dict[str, Spent]:
        """By client or by target, for today or this month."""
        return self._totals.get((view, period), {})

    def charge(self, day: str, client: str, target: str, spent: Spent) -> None:
        self._add_to_totals(day, client, target, spent)
        if self._sync is not None:
            key = day, client, target
            for charges in (self._unaccounted, self._since_round):
                charges[key] = charges.get(key, NOTHING) + spent

    def _add_to_totals(self, day: str, client: str, target: str, spent: Spent) -> None:
        for period in (day, month_of(day)):
            clients = self._totals.setdefault(("client", period), {})
            clients[client] = clients.get(client, NOTHING) + spent
            if target != NO_TARGET:
                targets = self._totals.setdefault(("target", period), {})
                targets[target] = targets.get(target, NOTHING) + spent

    def _update_account(self) -> None:
        self._accounts.charge(self._process, self._unaccounted)
        self._unaccounted = {}

    def backup(self) -> bytes:
        """The accounts that have changed since the last call, for the main process. Each worker gives it its own."""
        self._update_account()
        earlier, self._backed_up = self._backed_up, dict(self._accounts.copies)
        changed = {
            key: account
            for key, account in self._backed_up.items()
            if account is not earlier.get(key)
            and (key[1] == self._process or not key[1].startswith(self._instance.name))
        }
        return msgspec.msgpack.encode(changed) if changed else b""

    # Rounds with the store.

    def on_alarm(self, now: float) -> None:
        self._timers.set_alarm(self, now + SYNC_S)
        if self._round_began is None:
            self._round_began = now
            self._thread.run(self._begin_round(), self._end_round)
        elif now > self._round_began + PATIENCE_S:
            self._note_outage("it does not answer")

    def _begin_round(self) -> Callable[[], Synced | None]:
        """Gives the part that blocks, with copies of all that it reads."""
        now = self._now()
        today = day_of(now)
        self._update_account()
        self._accounts.prune(today)
        if day := trusted_day({period for _, period in self._totals if period != month_of(period)}, today):
            self._totals = {key: each for key, each in self._totals.items() if key[1] >= day or key[1] == month_of(day)}
        self._since_round = {}
        return functools.partial(self._round, dict(self._accounts.copies), self.activities.presence(now))

    def _round(self, accounts: dict[AccountKey, Account], presence: Presence) -> Synced | None:
        self._store.expire_tickets(presence.at)
        return self._sync.run(accounts, presence) if self._sync else None

    def _end_round(self, outcome: Future[Synced | None]) -> None:
        self._round_began = None
        try:
            synced = outcome.result(PATIENCE_S)
        except Exception as error:
            self._note_outage(str(error) if isinstance(error, StoreError) else type(error).__name__)
            return
        if not self.store_up:
            log.info("the store is back")
        self.store_up = True
        if synced is not None:
            self._take(synced)

    def _take(self, synced: Synced) -> None:
        self.activities.others = add_up(synced.presences, self._now(), self._instance.name)
        self._accounts.merge(synced.accounts)
        if synced.totals:
            earlier = self._totals
            self._totals = {}
            self._totals.update(synced.totals)
            for key, spent in self._since_round.items():
                self._add_to_totals(*key, spent)
            self._totals |= {key: each for key, each in earlier.items() if key not in synced.totals}
        if synced.restored:
            self.restores += 1
            log.warning("the store lacked some of this month's counts, which were kept here and are written back")

    def _note_outage(self, reason: str) -> None:
        if self.store_up:
            log.warning("the store is down (%s): traffic goes on, but counts are not shared and tickets fail", reason)
        self.store_up = False
        self.activities.age(self._now())

    async def close(self) -> None:
        """Writes the last counts, and closes the store."""
        if self._closed:
            return
        self._closed = True
        self._timers.clear_alarm(self)
        last, closing = self._thread.start(self._begin_round()), self._thread.start(self._store.close)
        self._thread.close()
        try:
            async with asyncio.timeout(PATIENCE_S):
                await asyncio.gather(asyncio.wrap_future(last), asyncio.wrap_future(closing))
        except (StoreError, TimeoutError):
            log.warning("the store is down, so the counts since it was last up are lost")
