"""Decides the order in which a request tries its route's targets, replicas and keys, until one gives output."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct

from rawproxy.config.schema import ModelRoute, Rate, Target
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.routing.balance import by_weight, by_weight_for
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.health import KEY_COOLDOWN_S, KeyCooldown, KeyUse, ReplicaHealth
from rawproxy.routing.lease import Lease, Selection
from rawproxy.routing.rendezvous import score
from rawproxy.routing.slots import QueuePosition, line_for, rate_line_for, slot_at

WORTH_REPEATING = frozenset({Code.OVERLOADED, Code.UPSTREAM_ERROR, Code.TRUNCATED})
PASSING = WORTH_REPEATING | {Code.RATE_LIMIT, Code.TIMEOUT}  # Failures that waiting may cure.
# These failures are caused by the request itself, so the same target would only fail again.
CLIENTS_FAULT = frozenset({Code.BAD_REQUEST, Code.CONTEXT_TOO_LONG, Code.CONTENT_BLOCKED, Code.EMPTY_ANSWER})
FIRST_WAIT_S = 0.2  # The wait before the first repeat. It is doubled for each further repeat, and jittered.
MAX_WAIT_S = 2.0
# One request tries only a few replicas of a target, since a request that crashes one would crash them all.
FREE_REPLICAS = 3  # Each replica after these counts against the target's retry budget.
MAX_REPLICAS = 8


class Backoff(Struct, frozen=True):
    """Tells the caller to wait, and then to ask for the next step again."""

    seconds: float


class Full(Struct, frozen=True):
    """Tells the caller to queue in these lines and ask again: every choice is at `max_streams` or its `rate`."""

    lines: frozenset[str]
    timeout_s: float
    at_rate: bool = False  # Whether some key was passed over for being at its `rate`.


class Failover(Struct, eq=False, gc=False):
    """One request's way through its route. `next` says what to try, and the caller reports how each try ended.

    There are three stages: each ready replica of each target, with each ready key; then, as a last resort, one that is
    cooling down; then repeats of those that failed. A repair, or `retry_first`, puts a repeat ahead of all three.
    """

    _fleet: Fleet
    _route: ModelRoute
    _model: str
    position: QueuePosition
    pinned: bool = False  # Whether the request names stored state, which only one target, replica and key have.
    conversation: int | None = None
    # This is the account that holds the request's stored state. It is tried first, or alone if `pinned`.
    home: Selection | None = None
    # Returns whether this request, if it were sent now, would keep the selection's key under its `rate`.
    fits_rate: Callable[[Selection, Rate], bool] = lambda selection, rate: True
    # Of the key cooldowns that kept a target from being tried, this is the one that ends first.
    soonest_cooldown: tuple[KeyCooldown, Target] | None = None
    _lacking_state: set[KeyUse] = set()  # These accounts have said that they do not hold the stored state.
    _tiers: list[list[dict[str, Target]]] = []  # The result of `_tiers_of` for each priority group reached so far.
    # The replicas that have been tried. The value says whether another key may be tried there.
    _tried: dict[ReplicaHealth, bool] = {}
    _used_keys: set[KeyUse] = set()
    _ruled_out: set[str] = set()  # The labels of targets that must not be tried again.
    _cooling: list[tuple[Target, ReplicaHealth]] = []  # The replicas that `ready` last passed over as cooling down.
    _full: list[Selection] = []  # The selections that the latest search passed over as being at `max_streams`.
    # The targets that the latest search passed over as being at a `rate`, by the queue line to wait in.
    _at_rate: dict[str, Target] = {}
    _had_last_resort: bool = False
    # The failed leases that may be repeated, each with the time at which its Retry-After ends.
    _repeatable: list[tuple[Lease, float]] = []
    _repeats: int = 0
    _early_repeats: dict[str, int] = {}  # The repeats that `retry_first` has given each target, by its label.
    _repeating: Lease | None = None  # If this is set, its selection is tried next.
    _backoff: Backoff | None = None  # The wait that comes before `_repeating` is tried.
    _given_up: bool = False
    _is_first_step: bool = True

    def next(self, now: float) -> Lease | Backoff | Full | None:
        """Returns the next step, or None when there is nothing left to try."""
        if self._is_first_step:
            self._is_first_step = False
            if lease := self._obvious_choice(now):
                return lease
        if self._given_up:
            return None
        if self._backoff is not None:
            backoff, self._backoff = self._backoff, None
            return backoff
        self._full = []
        self._at_rate = {}
        for stage in [self._repeat] if self._repeating else [self.ready, self._last_resort, self._repeat]:
            if step := stage(now):
                return step
            if self._full or self._at_rate:
                target = self._full[0].target if self._full else next(iter(self._at_rate.values()))
                return Full(self._lines().union(self._at_rate), target.settings.timeouts.queue, bool(self._at_rate))
        return None

    def _obvious_choice(self, now: float) -> Lease | None:
        """Leases the route's first target if it is a single healthy server, or else returns None.

        This is a shortcut for the usual first step. It gives the same lease as `ready` would, in a third of the time.
        """
        group = self._route.targets[0]
        target = group[0]
        provider = target.provider
        if len(group) > 1 or provider.replicas or provider.discover:
            return None
        if self.conversation is not None or self.home is not None:
            return None
        replica = self._fleet.health(target.label).replica("")
        selection = Selection(target, target.model_for(self._model), provider.keys[0] if provider.keys else "")
        keys = self._fleet.keys
        if not replica.is_ready(now) or (keys.cooldowns and keys.cooldown(selection.key_use, now)):
            return None
        return self._lease(selection, replica, now)

    def _lines(self) -> frozenset[str]:
        """Returns the lines to queue in.

        A request that can use only a few particular replicas waits in their own lines, so as not to hold up the others.
        Any other request waits in its providers' lines.
        """
        particular = bool(self.pinned or self._tried) and len(self._full) <= MAX_REPLICAS
        return frozenset(
            line_for(selection.target.provider.name, selection.replica if particular else "")
            for selection in self._full
        )

    def failed(self, lease: Lease, failure: Failure, now: float) -> None:
        """Notes a failed attempt, and decides what may still be tried: another key, a repeat, or other targets."""
        if failure.code in PASSING and self._repeat_first(lease, failure):
            return
        if failure.code in CLIENTS_FAULT:
            # The whole target is ruled out, since its other replicas would fail in the same way.
            self._ruled_out.add(lease.replica.target.label)
            self._given_up |= not (failure.moves_on or failure.code in self._route.failover_on)
        elif failure.code in KEY_COOLDOWN_S:
            self._tried[lease.replica] = not self.pinned and self._repeats == 0 and not self._had_last_resort
        elif failure.code in WORTH_REPEATING and (failure.retry_after_s or 0) <= MAX_WAIT_S:
            self._repeatable.append((lease, now + (failure.retry_after_s or 0)))

    def _repeat_first(self, lease: Lease, failure: Failure) -> bool:
        """Puts the same selection next, after a wait, if its target's `retry_first` and retry budget allow that."""
        target = lease.replica.target
        repeats = self._early_repeats.get(target.label, 0)
        asked_wait_s = failure.retry_after_s or 0
        if repeats >= lease.selection.target.settings.retry_first or asked_wait_s > MAX_WAIT_S:
            return False
        if self._repeating is not None or not target.retries.spend():
            return False
        self._early_repeats[target.label] = repeats + 1
        self._repeating = lease
        self._backoff = Backoff(max(_wait_before_repeat(repeats), asked_wait_s))
        return True

    def again(self, lease: Lease) -> None:
        """Puts the same selection next. Call this in place of `failed` when the request has been repaired."""
        lease.close()
        self._repeating = lease

    def skip(self, lease: Lease) -> None:
        """Rules out the target of a lease whose request was never sent, as when the target cannot carry it."""
        lease.close()
        lease.replica.requests -= 1
        self._ruled_out.add(lease.replica.target.label)
        self._had_last_resort = False

    def rule_out_account(self, lease: Lease) -> None:
        """Call this in place of `failed` when an account does not hold the stored state that the request names.

        That is no fault of the replica's, so it does not count towards the number that one request may try.
        """
        lease.close()
        self._lacking_state.add(lease.selection.key_use)
        self._tried.pop(lease.replica, None)
        self._had_last_resort = False

    def offer_again(self, lease: Lease) -> None:
        """Forgets that a selection was tried. It was skipped or cancelled only because another attempt was running."""
        self._ruled_out.discard(lease.replica.target.label)
        self._tried.pop(lease.replica, None)
        self._used_keys.discard(lease.selection.key_use)

    def ready(self, now: float) -> Lease | None:
        """Leases the best selection that is healthy, has a free slot, is under its rate, and has not been tried."""
        self._cooling = []
        self._full = []
        self._at_rate = {}
        for target, replica in self._candidates(now):
            if replica.target.label in self._ruled_out or not self._tried.get(replica, True):
                continue
            selections = self._with_ready_keys(target, replica, now) if replica.is_ready(now) else []
            if not selections:
                self._cooling.append((target, replica))
            elif self._may_spread_to(replica):
                for selection in selections:
                    if lease := self._lease(selection, replica, now):
                        return lease
        return None

    def _candidates(self, now: float) -> Iterator[tuple[Target, ReplicaHealth]]:
        if (home := self.home) is not None:
            yield home.target, self._fleet.health(home.target.label).replica(home.replica)
            if self.pinned:
                return
        for rank, group in enumerate(self._route.targets):
            if rank == len(self._tiers):
                self._tiers.append(self._tiers_of(rank, group))
            for tier in self._tiers[rank]:
                for replica in self._replicas_of(tier, now):
                    yield tier[replica.target.label], replica
                    if self.pinned:
                        return

    def _tiers_of(self, rank: int, group: Sequence[Target]) -> list[dict[str, Target]]:
        """Splits a priority group into tiers, which are tried in order. Within a tier, load or affinity decides.

        Targets with no weights form one tier. With weights each is a tier, in an order that is drawn once per request.
        """
        if len(group) == 1 or not any(target.weight for target in group):
            return [{target.label: target for target in group}]
        if self.conversation is not None:
            group = by_weight_for(group, self.conversation)
        elif not self.pinned:
            group = by_weight(group, next(self._fleet.turns[self._route.model, rank]))
        return [{target.label: target} for target in group]

    def _replicas_of(self, tier: dict[str, Target], now: float) -> Iterable[ReplicaHealth]:
        balancer = self._fleet.balancer(tier)
        if len(balancer.replicas) == 1 or (self.pinned and self.conversation is None):
            return balancer.replicas
        if self.conversation is None:
            return balancer.by_load()
        if self.pinned:
            return [balancer.home(self.conversation, now)]
        return balancer.by_affinity(self.conversation, now)

    def _selections(self, target: Target, replica: ReplicaHealth) -> Iterator[Selection]:
        """Yields one selection for each key. Vendors cache by account, so a conversation has its own order of keys."""
        keys: Sequence[str] = target.provider.keys or ("",)
        if (conversation := self.conversation) is not None and len(keys) > 1:
            keys = sorted(keys, key=lambda key: score(conversation, key), reverse=True)
        if (home := self.home) is not None and home.target is target and home.replica == replica.name:
            keys = [home.key] if self.pinned else sorted(keys, key=lambda key: key != home.key)
        selections = (Selection(target, target.model_for(self._model), key, replica.name) for key in keys)
        if self._lacking_state:
            return (selection for selection in selections if selection.key_use not in self._lacking_state)
        return selections

    def _with_ready_keys(self, target: Target, replica: ReplicaHealth, now: float) -> list[Selection]:
        """Returns a selection for the first ready key, or for every ready key if the provider has a per-key `rate`."""
        ready = []
        for selection in self._selections(target, replica):
            use = selection.key_use
            if use not in self._used_keys and self._fleet.keys.cooldown(use, now) is None:
                ready.append(selection)
                if self.pinned or not target.provider.rates:
                    break
        return ready

    def _may_spread_to(self, replica: ReplicaHealth) -> bool:
        count = self._siblings_tried(replica) if self._tried else 0
        return count < FREE_REPLICAS or (count < MAX_REPLICAS and replica.target.retries.left >= 1)

    def _siblings_tried(self, replica: ReplicaHealth) -> int:
        return sum(other.target is replica.target and other is not replica for other in self._tried)

    def _lease(self, selection: Selection, replica: ReplicaHealth, now: float) -> Lease | None:
        provider = selection.target.provider
        if provider.rates and (rate := provider.rate_for(selection.model)):
            line = rate_line_for(provider, selection.key, rate)
            if self._fleet.slots.has_ahead(line, self.position) or not self.fits_rate(selection, rate):
                self._at_rate[line] = selection.target
                return None
        slot = None
        if most := self._fleet.max_streams(provider):
            slot = slot_at(provider, selection.replica)
            if not self._fleet.slots.take(slot, most, self.position):
                self._full.append(selection)
                return None
        if replica not in self._tried:
            siblings = self._siblings_tried(replica) if self._tried else 0
            if not siblings:
                replica.target.retries.earn()
            elif siblings >= FREE_REPLICAS:
                replica.target.retries.spend()
        self._tried[replica] = False
        self._used_keys.add(selection.key_use)
        return Lease(self._fleet, selection, replica, slot, self.conversation, now)

    def _last_resort(self, now: float) -> Lease | None:
        """Leases the selection whose cooldown ends first. A wait that the vendor asked for is never cut short."""
        candidates = []
        for target, replica in () if self._had_last_resort else self._cooling:
            for selection in () if replica in self._tried else self._selections(target, replica):
                cooldown = self._fleet.keys.cooldown(selection.key_use, now)
                if cooldown is None or not cooldown.by_request:
                    candidates.append((max(cooldown.until if cooldown else 0, replica.cools_until), selection, replica))
                elif self.soonest_cooldown is None or cooldown.until < self.soonest_cooldown[0].until:
                    self.soonest_cooldown = cooldown, target
        for _, selection, replica in sorted(candidates, key=lambda candidate: candidate[0]):
            if lease := self._lease(selection, replica, now):
                self._had_last_resort = True
                return lease
        return None

    def _repeat(self, now: float) -> Lease | Backoff | None:
        if self._repeating is not None:
            lease = self._lease(self._repeating.selection, self._repeating.replica, now)
            self._repeating = None if lease else self._repeating
            return lease
        while self._repeatable:
            failed, not_before = self._repeatable.pop(0)
            cooldown = self._fleet.keys.cooldown(failed.selection.key_use, now)
            target = failed.replica.target
            if (cooldown and cooldown.by_request) or target.label in self._ruled_out:
                continue
            if self._repeats < failed.selection.target.settings.retries and target.retries.spend():
                wait_s = _wait_before_repeat(self._repeats)
                self._repeats += 1
                self._repeating = failed
                return Backoff(max(wait_s, not_before - now))
        return None


def _wait_before_repeat(earlier_repeats: int) -> float:
    return min(FIRST_WAIT_S * (1 << earlier_repeats), MAX_WAIT_S) * random.uniform(0.5, 1)
