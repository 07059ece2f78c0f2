"""What a worker tells the main process, which alone writes the logs and keeps the metrics."""

from msgspec import Struct, field

from rawproxy.observe.record import Record

REPLICA_STATES = ("ready", "trial", "silent", "resting", "removed")  # They run from best to worst.


class ReplicaNow(Struct):
    open_streams: int = 0
    failures: int = 0  # How many attempts in a row have failed.
    rests_s: float = 0  # The time that is left of its cooldown.
    requests: int = 0
    state: str = "ready"  # One of REPLICA_STATES.


class QueueNow(Struct):
    waiting: int = 0
    longest_wait_s: float = 0


class Pace(Struct):
    """How a target's running streams are flowing. On a busy worker it describes a sample of them."""

    streams: int = 0  # How many streams were looked at.
    silent: int = 0  # How many of the streams have stopped giving output, or are overdue for their first.
    silence_s: float = 0  # The longest time since a stream's latest output.
    waiting_s: float = 0  # The longest wait for a first output.
    # The longest wait for a first output, among the waits that are unusually long for this target.
    overdue_s: float = 0
    gaps: int = 0  # How many of the streams have had output. Each adds its longest gap so far to `gap_sum`.
    gap_sum: float = 0
    gap_max: float = 0
    worst_request: str = ""  # The id of the request that has `gap_max`.

    def add(self, other: "Pace") -> None:
        self.streams += other.streams
        self.silent += other.silent
        self.silence_s = max(self.silence_s, other.silence_s)
        self.waiting_s = max(self.waiting_s, other.waiting_s)
        self.overdue_s = max(self.overdue_s, other.overdue_s)
        self.gaps += other.gaps
        self.gap_sum += other.gap_sum
        if other.gap_max > self.gap_max:
            self.gap_max = other.gap_max
            self.worst_request = other.worst_request


class TargetNow(Struct):
    """How one target stands. If it has replicas, the failures and the cooldown are those of the best one."""

    open_streams: int = 0
    failures: int = 0  # How many attempts in a row have failed.
    rests_s: float = 0  # The time that is left of its cooldown.
    replicas: dict[str, ReplicaNow] = field(default_factory=dict)
    # The error code that has put all the target's keys in cooldown. Behind a wildcard, the cooldown may be for one
    # model only.
    keys_code: str | None = None
    pace: Pace = field(default_factory=Pace)


class KeyNow(Struct):
    """A key that is cooling down or dead. The key itself is never sent, and nor are its models' names."""

    provider: str
    position: int  # Its place in the provider's list, from 1.
    code: str
    rests_s: float = 0
    models: int = 0  # The number of models for which it is cooling down.
    dead: bool = False  # Whether the key was refused or ran out of credit, and has not worked since.


class Snapshot(Struct):
    """How things stand in one worker."""

    pid: int
    config: str  # The start of the config's digest.
    connections: int
    exchanges: int
    tunnels: int
    on_the_tick: int  # How many streams are read on a timer, in batches, and not as soon as data arrives.
    body_bytes: int  # What counts against `limits.bodies` now.
    store_up: bool
    targets: dict[str, TargetNow]
    troubled_keys: list[KeyNow]
    spending: bytes  # A `Spending` as JSON, which is decoded only if someone asks for it.
    queues: dict[str, QueueNow] = field(default_factory=dict)  # There is one for each provider with `max_streams`.
    budget_waits: dict[str, int] = field(default_factory=dict)  # How many requests wait for room in each budget.


class Report(Struct):
    """What has happened in a worker since its last report."""

    # The record of each exchange that has ended, with its end time in seconds since the epoch.
    exchanges: list[tuple[Record, float]] = field(default_factory=list)
    messages: list[bytes] = field(default_factory=list)  # Lines for the operator's log.
    dropped: int = 0  # The number of lines that were not sent, because the main process was too far behind.
    loop_lag_s: float | None = None
    snapshot: Snapshot | None = None
    store_restores: int = 0
    accounts: bytes = b""  # The clients' accounts that have changed. The main process keeps a backup of them.
