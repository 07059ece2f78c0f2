"""How each replica and key is faring, and which are cooling down. A target without replicas counts as having one."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.routing.budget import Budget, retry_budget

KEY_COOLDOWN_S = {Code.RATE_LIMIT: 5.0, Code.QUOTA_EXCEEDED: 60.0, Code.AUTH_FAILED: 60.0}
MAX_KEY_COOLDOWN_S = 300.0
MAX_COOLING_KEYS = 4096  # clients choose model names, so the table needs a bound
REPLICA_FAULTS = frozenset({Code.OVERLOADED, Code.UPSTREAM_ERROR, Code.TRUNCATED, Code.TIMEOUT})
FAILURES_TO_COOL = 3
COOLDOWN_S = 15.0
# A silence is suspect once it is this many times the target's usual wait for output, and at least so long.
SUSPECT_FACTOR = 4
MIN_ABANDONED_S = 0.25
MIN_HUNG_S = 1.0


@dataclass(slots=True, eq=False)
class TargetHealth:
    """What a target's replicas have in common."""

    label: str
    replicas: dict[str, "ReplicaHealth"] = field(default_factory=dict)
    cooling: set[str] = field(default_factory=set)  # or cooled, and yet to pass a trial
    open_streams: int = 0
    answered_at: float = 0
    usual_wait_s: float = 0  # for the first output: a moving average
    retries: Budget = field(default_factory=retry_budget)

    def replica(self, name: str) -> "ReplicaHealth":
        if name not in self.replicas:
            self.replicas[name] = ReplicaHealth(self, name)
        return self.replicas[name]


@dataclass(slots=True, eq=False)
class ReplicaHealth:
    target: TargetHealth = field(repr=False)
    name: str
    open_streams: int = 0  # counted from the selection
    slots: int = 0  # that those hold: one each, while there is a `max_streams`
    requests: int = 0
    last_selection: int = 0
    failures: int = 0  # in a row
    cools_until: float = 0  # it stays set through the trial that follows
    # Open attempts that began after its last output, and when. The oldest is first.
    unanswered: dict[Hashable, float] = field(default_factory=dict)
    conversations: Counter[int] = field(default_factory=Counter)  # of the open streams, under affinity

    def is_ready(self, now: float) -> bool:
        if self.cools_until:
            return now >= self.cools_until and not self.unanswered  # a single request is the trial
        return len(self.unanswered) < FAILURES_TO_COOL or not self.seems_hung(now)

    def seems_hung(self, now: float) -> bool:
        """Requests have piled up on it unanswered, while other replicas answer."""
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
            self.unanswered.clear()  # or they would be taken for the trial

    def abandoned(self, attempt: Hashable, now: float) -> None:
        """Clients may give up before our timeouts do, and then this is the only sign of a hang."""
        if now - self.unanswered.get(attempt, now) > self._suspect_s(MIN_ABANDONED_S):
            self.failed(now)


@dataclass(frozen=True, slots=True)
class KeyCooldown:
    until: float
    code: Code
    by_request: bool  # the vendor said how long, so it is not even a last resort


KeyUse = tuple[str, str, str, str]  # a provider, a key, a model and a replica


class KeyHealth:
    def __init__(self) -> None:
        self.cooldowns: dict[KeyUse, KeyCooldown] = {}
        # By provider and key: refused for what waiting does not cure, and not seen to work since.
        self.dead: dict[tuple[str, str], Code] = {}

    def cooldown(self, use: KeyUse, now: float) -> KeyCooldown | None:
        cooldown = self.cooldowns.get(use)
        return cooldown if cooldown is not None and now < cooldown.until else None

    def answered(self, use: KeyUse, now: float) -> None:
        """Output has come, so the key is good. An older request's success does not end a wait that was asked for."""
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
