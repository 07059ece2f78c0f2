"""The last five minutes of traffic, in steps of two seconds, for the admin page's plots, verdicts and notices."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct, field

from rawproxy.observe.record import CANCELLED, OK, OUTPUT_LIMIT, AttemptRecord, Record
from rawproxy.observe.slowdown import Slowdown

STEP_S = 2
STEPS = 150
STEPS_PER_MINUTE = 60 // STEP_S

# An attempt that is abandoned before any output counts against its target only if it had waited this long, and at
# least twice as long as the target usually takes.
MIN_UNANSWERED_S = 0.25
MIN_PACED_TOKENS = 16  # A shorter answer says little about how fast its target writes.

# We take it that a timeout is cutting streams if clients leave this many in a row, each after the same time.
CUT_IN_A_ROW = 5
SAME_DURATION = 0.03  # Two durations count as equal if they differ by less than this share.
# Streams that end less than this far apart count as one, since one closed tab or one killed job can explain them all.
CUTS_APART_S = 1.0

# These codes mean that the vendor found fault with the request, so they say nothing about the vendor's health.
_ABOUT_THE_REQUEST = frozenset({"BAD_REQUEST", "CONTEXT_TOO_LONG", "CONTENT_BLOCKED"})
_ABOUT_THE_KEY_OR_REQUEST = _ABOUT_THE_REQUEST | {"AUTH_FAILED", "QUOTA_EXCEEDED", "RATE_LIMIT"}
CLIENTS_FAULTS = _ABOUT_THE_REQUEST | {"FORBIDDEN", "TOO_LARGE", "CLIENT_LIMIT", "MODEL_NOT_FOUND", "NOT_FOUND"}

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class TargetStep(Struct, omit_defaults=True, gc=False):
    """What one target did in one step. Only streams are timed."""

    attempts: int = 0  # The attempts that either answered, or failed by the target's own fault.
    errors: int = 0  # Those of `attempts` that failed.
    refused: int = 0  # Attempts that were refused for a fault in the request.
    unanswered: int = 0  # Attempts that had given no output when the client left or a hedge won.
    unanswered_max: float = 0  # The longest that an unanswered attempt had waited.
    open: int = 0  # The most streams that were open at once.
    first_tokens: int = 0
    first_token_sum: float = 0
    first_token_max: float = 0
    gaps: int = 0  # How many streams have added their longest gap to `gap_sum`. Each does so when it ends.
    gap_sum: float = 0
    gap_max: float = 0  # The longest gap, counting also the silences of streams that are still open.
    lumps: int = 0
    empty: int = 0  # Those of `attempts` that ended properly with no output.
    filtered: int = 0  # Those of `empty` that a content filter stopped.
    out_of_tokens: int = 0  # Those of `empty` that ran into their output limit.
    last_error: str | None = None


class TargetTrend(Struct, gc=False):
    """What is remembered of a target beyond the five minutes that the steps cover."""

    usual_wait_s: float = 0  # A moving average of the wait for its first output.
    unanswered_in_a_row: int = 0
    trouble: str | None = None  # What went wrong with its latest attempt, if anything did.
    tried_at: float = 0  # When the attempt that caused `trouble` ended.
    last_failed: AttemptRecord | None = None  # Its latest attempt that counts among `errors`.
    last_refused: AttemptRecord | None = None  # Its latest attempt that counts among `refused`.
    first_token: Slowdown = field(default_factory=lambda: Slowdown(margin_s=1))
    each_token: Slowdown = field(default_factory=lambda: Slowdown(margin_s=0.05))


class Cuts(Struct, frozen=True, gc=False):
    """The latest run of streams which their clients left in mid-answer, each after the same time."""

    count: int
    after_s: float
    latest_at: float


class Count(Struct, gc=False):
    """How often something happened in one step, and a description of the latest occurrence."""

    count: int = 0
    last: str = ""


class Durations(Struct, gc=False):
    count: int = 0
    sum: float = 0
    max: float = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.sum += seconds
        self.max = max(self.max, seconds)


class Window(Generic[Key, Value]):
    """A run of steps, each of which has a value for every key that was used in it. Times are monotonic."""

    def __init__(self, new_value: Callable[[], Value], length: int, now: float) -> None:
        self._new_value = new_value
        self._length = length
        self._steps: deque[dict[Key, Value]] = deque([defaultdict(new_value)], maxlen=length)
        self._latest = int(now / STEP_S)

    def of(self, key: Key, now: float) -> Value:
        """Returns the key's value in the present step, for the caller to add to."""
        if now / STEP_S >= self._latest + 1:
            self._advance(now)
        return self._steps[-1][key]

    def steps(self, now: float) -> list[dict[Key, Value]]:
        """Returns the steps, oldest first. The last is still filling, so it is copied for another thread to read."""
        self._advance(now)
        steps = list(self._steps)
        steps[-1] = dict(steps[-1])
        return steps

    def _advance(self, now: float) -> None:
        due = int(now / STEP_S)
        if due > self._latest:
            self._steps.extend(defaultdict(self._new_value) for _ in range(min(due - self._latest, self._length)))
            self._latest = due


@dataclass(frozen=True, slots=True)
class Recent:
    """A copy of the history at one moment, which any thread may read. `History` describes the fields."""

    now: float
    targets: list[dict[str, TargetStep]]
    trends: dict[str, TargetTrend]
    requests: list[dict[str, Count]]
    failures: list[dict[tuple[str, str], Count]]
    events: list[dict[str, Count]]
    loop_lags: list[dict[int, Durations]]
    cuts: dict[str, Cuts]


class History:
    def __init__(self, now: float) -> None:
        self.targets = Window[str, TargetStep](TargetStep, STEPS, now)
        self.trends: defaultdict[str, TargetTrend] = defaultdict(TargetTrend)
        # `requests` and `failures` are keyed by route, which is "" for a request that was refused before it had one.
        self.requests = Window[str, Count](Count, STEPS, now)
        self.failures = Window[tuple[str, str], Count](Count, STEPS, now)  # The key is a route and a code.
        self.events = Window[str, Count](Count, STEPS, now)  # Rare things, such as a worker's death, by kind.
        # The key is the client, and each Count's `last` is the code of the client's latest bad request.
        self.client_faults = Window[str, Count](Count, STEPS_PER_MINUTE, now)
        self.queue_waits = Window[str, Durations](Durations, STEPS_PER_MINUTE, now)  # By route.
        self.loop_lags = Window[int, Durations](Durations, STEPS_PER_MINUTE, now)  # By the worker's pid.
        self.cuts: dict[str, Cuts] = {}  # By route.

    def add(self, record: Record, now: float) -> None:
        self.requests.of(record.route or "", now).count += 1
        for attempt in record.attempts:
            if attempt.code is None or not _was_overcome(attempt, record):
                self._add_attempt(attempt, record, now)
        if record.client and record.code != OK and _is_clients_fault(record):
            _count(self.client_faults.of(record.client, now), record.code)
        if record.queued_s is not None:
            self.queue_waits.of(record.route or "", now).add(record.queued_s)
        if record.code == CANCELLED and record.first_token_s is not None:
            self._note_left(record.route or "", record.duration_s, now)

    def _note_left(self, route: str, after_s: float, now: float) -> None:
        """Counts streams that their clients left after the same time, which points to a timeout.

        Users press "stop" at any moment, but a timeout in the client or in a load balancer always takes as long.
        """
        run = self.cuts.get(route)
        if run is None or abs(after_s - run.after_s) > SAME_DURATION * run.after_s:
            self.cuts[route] = Cuts(1, after_s, now)
        elif now - run.latest_at >= CUTS_APART_S:
            self.cuts[route] = Cuts(run.count + 1, run.after_s, now)

    def note_failure(self, record: Record, reason: str, now: float) -> None:
        if record.code == OK and record.attempts and record.attempts[-1].empty:
            return  # An empty answer may be the right one, so it counts only in its target's verdict.
        code = f"status {record.status}" if record.code == OK else record.code
        description = f"{reason} (from {record.peer})" if record.peer else reason
        _count(self.failures.of((record.route or "", code), now), description)

    def note_event(self, kind: str, description: str, now: float) -> None:
        _count(self.events.of(kind, now), description)

    def note_open(self, target: str, streams: int, silence_s: float, now: float) -> None:
        step = self.targets.of(target, now)
        step.open = max(step.open, streams)
        step.gap_max = max(step.gap_max, silence_s)

    def forget_all_but(self, targets: Collection[str]) -> None:
        for target in [target for target in self.trends if target not in targets]:
            del self.trends[target]

    def recent(self, now: float) -> Recent:
        return Recent(
            now,
            self.targets.steps(now),
            dict(self.trends),
            self.requests.steps(now),
            self.failures.steps(now),
            self.events.steps(now),
            self.loop_lags.steps(now),
            dict(self.cuts),
        )

    def _add_attempt(self, attempt: AttemptRecord, record: Record, now: float) -> None:
        step = self.targets.of(attempt.target, now)
        trend = self.trends[attempt.target]
        if _was_bad_request(attempt):
            step.refused += 1
            trend.last_refused = attempt
        elif attempt.code not in (None, CANCELLED):
            step.attempts += 1
            step.errors += 1
            step.last_error = trend.trouble = attempt.code
            trend.last_failed = attempt
            trend.tried_at = now
        elif attempt.first_token_s is not None or (attempt.code or record.code) == OK:
            step.attempts += 1
            step.empty += attempt.empty is not None
            step.filtered += attempt.empty == "CONTENT_BLOCKED"
            step.out_of_tokens += attempt.empty == OUTPUT_LIMIT
            trend.trouble = None
        elif _kept_us_waiting(attempt, trend):
            step.unanswered += 1
            step.unanswered_max = max(step.unanswered_max, attempt.duration_s or 0)
            trend.unanswered_in_a_row += 1
            trend.trouble = "no output"
            trend.tried_at = now
        if attempt.first_token_s is not None:
            trend.unanswered_in_a_row = 0
            weight = 1 / 8 if trend.usual_wait_s else 1
            trend.usual_wait_s += weight * (attempt.first_token_s - trend.usual_wait_s)
            if attempt.streamed and not attempt.empty:
                _add_times(step, attempt.first_token_s, attempt)
                _watch_speed(trend, attempt.first_token_s, attempt, record, now)


def _count(count: Count, description: str) -> None:
    count.count += 1
    count.last = description


def _add_times(step: TargetStep, first_token_s: float, attempt: AttemptRecord) -> None:
    assert attempt.longest_gap_s is not None
    step.first_tokens += 1
    step.first_token_sum += first_token_s
    step.first_token_max = max(step.first_token_max, first_token_s)
    # A lump is an answer that came all at once. It has no gaps, and so would pass for a steady stream if it were timed.
    if attempt.lump:
        step.lumps += 1
    else:
        step.gaps += 1
        step.gap_sum += attempt.longest_gap_s
        step.gap_max = max(step.gap_max, attempt.longest_gap_s)


def _watch_speed(trend: TargetTrend, first_token_s: float, attempt: AttemptRecord, record: Record, now: float) -> None:
    if attempt.target.endswith("*"):
        return  # A wildcard stands for many models, each with a speed of its own.
    trend.first_token.add(first_token_s, now)
    # The record counts the tokens of all attempts together, so we can judge speed only if there was one attempt.
    tokens = record.output_tokens or 0
    if record.code == OK and len(record.attempts) == 1 and tokens >= MIN_PACED_TOKENS and attempt.duration_s:
        trend.each_token.add((attempt.duration_s - first_token_s) / tokens, now)


def _kept_us_waiting(attempt: AttemptRecord, trend: TargetTrend) -> bool:
    """Returns whether an attempt that was abandoned before any output had waited long enough to blame its target."""
    lost_to_a_hedge = attempt.code == CANCELLED and not attempt.hedge
    return lost_to_a_hedge or (attempt.duration_s or 0) >= max(MIN_UNANSWERED_S, 2 * trend.usual_wait_s)


def _was_overcome(attempt: AttemptRecord, record: Record) -> bool:
    """Returns whether a refused attempt's target went on to answer, with another key or a repaired request.

    Such a refusal is not counted against the target.
    """
    return (
        attempt.code in _ABOUT_THE_KEY_OR_REQUEST
        and not attempt.streamed
        and any(other.target == attempt.target and (other.code is None or other.streamed) for other in record.attempts)
    )


def _was_bad_request(attempt: AttemptRecord) -> bool:
    # Behind a wildcard it is the client that names the model, so an unknown one is the client's fault.
    return attempt.code in _ABOUT_THE_REQUEST or (attempt.code == "MODEL_NOT_FOUND" and attempt.target.endswith("*"))


def _is_clients_fault(record: Record) -> bool:
    return _was_bad_request(record.attempts[-1]) if record.attempts else record.code in CLIENTS_FAULTS
