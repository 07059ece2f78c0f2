"""Tracks the health and cooldowns of replicas and keys. A target without replicas counts as having one."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.routing.budget import Budget, retry_budget

KEY_COOLDOWN_S = {Code.RATE_LIMIT: 5.0, Code.QUOTA_EXCEEDED: 60.0, Code.AUTH_FAILED: 60.0}
MAX_KEY_COOLDOWN_S = 300.0
# The most cooldowns that are kept. Each is for one model name, and clients can invent any number of those.
MAX_COOLING_KEYS = 4096
REPLICA_FAULTS = frozenset({Code.OVERLOADED, Code.UPSTREAM_ERROR, Code.TRUNCATED, Code.TIMEOUT})
FAILURES_TO_COOL = 3
COOLDOWN_S = 15.0
# A wait for output counts against a replica once it is this many times the target's usual wait, and also exceeds the
# minimum below for its case.
SUSPECT_FACTOR = 4
MIN_ABANDONED_S = 0.25
MIN_HUNG_S = 1.0


@dataclass(slots=True, eq=False)
class TargetHealth:
    """The health and counts that all of a target's replicas share."""

    label: str
    replicas: dict[str, "ReplicaHealth"] = field(default_factory=dict)
    # The replicas that are cooling down, or have yet to answer the trial request that follows a cooldown.
    cooling: set[str] = field(default_factory=set)
    open_streams: int = 0
    answered_at: float = 0
    usual_wait_s: float = 0  # A moving average of the wait for the first output.
    retries: Budget = field(default_factory=retry_budget)

    def replica(self, name: str) -> "ReplicaHealth":
        if name not in self.replicas:
            self.replicas[name] = ReplicaHealth(self, name)
        return self.replicas[name]


@dataclass(slots=True, eq=False)
class ReplicaHealth:
    target: TargetHealth = field(repr=False)
    name: str
    open_streams: int = 0  # A stream counts from the moment that its replica is selected.
    requests: int = 0
    last_selection: int = 0
    failures: int = 0  # The number of failures in a row.
    # The end of the cooldown, or 0. It stays set until a trial request after the cooldown is answered.
    cools_until: float = 0
    # The start time of each open attempt that began after the replica's last output, oldest first.
    unanswered: dict[Hashable, float] = field(default_factory=dict)
    conversations: Counter[int] = field(default_factory=Counter)  # Open streams by conversation.

    def is_ready(self, now: float) -> bool:
        if self.cools_until:
            # After a cooldown, the replica gets one trial request at a time.
            return now >= self.cools_until and not self.unanswered
        return len(self.unanswered) < FAILURES_TO_COOL or not self.seems_hung(now)

    def seems_hung(self, now: float) -> bool:
        """Returns whether requests have piled up on this replica unanswered, while others answer."""
        if len(self.unanswered) < FAILURES_TO_COOL:
            return False
        since = next(iter(self.unanswered.values()))
        return self.target.answered_at > since and now - since > self._suspect_s(MIN_HUNG_S)

    def _suspect_s(self, least: float) -> float:
        return max(least, SUSPECT_FACTOR * self.target.usual_wait_s)

    def opened(self, attempt: Hashable, conversation: int | None, now: float) -> None:
        self.open_streams += 1
        self.target.open_streams += 1
        self.requests += 1
        self.unanswered[attempt] = now
        if conversation is not None:
            self.conversations[conversation] += 1

    def closed(self, attempt: Hashable, conversation: int | None) -> None:
        self.open_streams -= 1
        self.target.open_streams -= 1
        self.unanswered.pop(attempt, None)
        if conversation is not None:
            self.conversations[conversation] -= 1
            if not self.conversations[conversation]:
                del self.conversations[conversation]

    def answered(self, waited_s: float, now: float) -> None:
        target = self.target
        target.usual_wait_s += (waited_s - target.usual_wait_s) / (16 if target.answered_at else 1)
        target.answered_at = now
        target.cooling.discard(self.name)
        self.cools_until = 0
        self.unanswered.clear()

    def failed(self, now: float) -> None:
        self.failures += 1
        if self.failures >= FAILURES_TO_COOL or self.cools_until:
            self.cools_until = now + COOLDOWN_S
            self.target.cooling.add(self.name)
            # The open attempts are forgotten, or `is_ready` would mistake them for the trial request.
            self.unanswered.clear()

    def abandoned(self, attempt: Hashable, now: float) -> None:
        """Counts a long wait that the client gave up on as a failure. It may be the only sign of a hang."""
        if now - self.unanswered.get(attempt, now) > self._suspect_s(MIN_ABANDONED_S):
            self.failed(now)


@dataclass(frozen=True, slots=True)
class KeyCooldown:
    until: float
    code: Code
    # Whether the vendor asked for the wait with Retry-After. If so, the key is not even tried as a last resort.
    by_request: bool


KeyUse = tuple[str, str, str, str]  # A provider, a key, a model and a replica.


class KeyHealth:
    def __init__(self) -> None:
        self.cooldowns: dict[KeyUse, KeyCooldown] = {}
        # Maps a provider and key to the code that the key was refused with, if waiting does not cure that refusal and
        # the key has not worked since.
        self.dead: dict[tuple[str, str], Code] = {}

    def cooldown(self, use: KeyUse, now: float) -> KeyCooldown | None:
        cooldown = self.cooldowns.get(use)
        return cooldown if cooldown is not None and now < cooldown.until else None

    def answered(self, use: KeyUse, now: float) -> None:
        """Notes that a key works. That ends its cooldown, unless the vendor asked for the wait."""
        self.dead.pop(use[:2], None)
        cooldown = self.cooldown(use, now)
        if cooldown is None or not cooldown.by_request:
            self.cooldowns.pop(use, None)

    def refused(self, use: KeyUse, failure: Failure, now: float) -> None:
        if failure.code is not Code.RATE_LIMIT:
            self.dead[use[:2]] = failure.code
        wait = failure.retry_after_s
        until = now + (KEY_COOLDOWN_S[failure.code] if wait is None else min(wait, MAX_KEY_COOLDOWN_S))
        self.cooldowns.pop(use, None)
        self.cooldowns[use] = KeyCooldown(until, failure.code, wait is not None)
        if len(self.cooldowns) > MAX_COOLING_KEYS:
            del self.cooldowns[next(iter(self.cooldowns))]
