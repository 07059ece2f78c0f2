"""How each replica and key is faring, and which are cooling down. A target without replicas counts as having one."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.routing.budget import Budget, retry_budget

KEY_COOLDOWN_S = {Code.RATE_LIMIT: 5.0, Code.QUOTA_EXCEEDED: 60.0, Code.AUTH_FAILED: 60.0}
MAX_KEY_COOLDOWN_S = 300.0
MAX_COOLING_KEYS = 4096  # Clients choose model names, so the table needs a bound.
REPLICA_FAULTS = frozenset({Code.OVERLOADED, Code.UPSTREAM_ERROR, Code.TRUNCATED, Code.TIMEOUT})
FAILURES_TO_COOL = 3
COOLDOWN_S = 15.0
# A silence is suspect once it lasts this many times the target's usual wait for output, and one of the minimums below.
SUSPECT_FACTOR = 4
MIN_ABANDONED_S = 0.25
MIN_HUNG_S = 1.0


@dataclass(slots=True, eq=False)
class TargetHealth:
    """What a target's replicas have in common."""

    label: str
    replicas: dict[str, "ReplicaHealth"] = field(default_factory=dict)
    cooling: set[str] = field(default_factory=set)  # Replicas that are cooling down, or have yet to pass their trial.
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
    failures: int = 0  # The number in a row.
    cools_until: float = 0  # It stays set until the trial request after the cooldown is answered.
    # The start time of each open attempt that began after the replica's last output, oldest first.
    unanswered: dict[Hashable, float] = field(default_factory=dict)
    conversations: Counter[int] = field(default_factory=Counter)  # Open streams by conversation.

    def is_ready(self, now: float) -> bool:
        if self.cools_until:
            return now >= self.cools_until and not self.unanswered  # Only one request at a time is the trial.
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
            self.unanswered.clear()  # Otherwise they would be mistaken for the trial request.

    def abandoned(self, attempt: Hashable, now: float) -> None:
        """Counts a long wait that the client gave up on as a failure. It may be the only sign of a hang."""
        if now - self.unanswered.get(attempt, now) > self._suspect_s(MIN_ABANDONED_S):
            self.failed(now)


@dataclass(frozen=True, slots=True)
class KeyCooldown:
    until: float
    code: Code
    by_request: bool  # The vendor sent Retry-After, so the key is not even tried as a last resort.


KeyUse = tuple[str, str, str, str]  # A provider, a key, a model and a replica.


class KeyHealth:
    def __init__(self) -> None:
        self.cooldowns: dict[KeyUse, KeyCooldown] = {}
        # The keys that were refused for a reason that waiting does not cure, and have not worked since, by provider.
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
