"""Merges the workers' snapshots into one view. Each worker judges health by itself, so the worst judgement shows."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from rawproxy.observe.history import Recent
from rawproxy.observe.logger import LogLine
from rawproxy.observe.report import REPLICA_STATES, KeyNow, QueueNow, ReplicaNow, Snapshot, TargetNow
from rawproxy.observe.verdicts import Verdict, verdicts


class Overview:
    """The whole instance at one moment.

    An Overview is cheap to make and its inputs never change, so the snapshots can be merged later, on a thread.
    """

    def __init__(
        self,
        snapshots: Mapping[int, Snapshot],
        stuck: frozenset[int],
        recent: Recent,
        log: Sequence[LogLine] = (),
        why_dropped: str = "",
    ) -> None:
        self.log = log  # The latest lines of the operator's log, oldest first.
        self.why_dropped = why_dropped  # Why log lines were dropped, if any were.
        self.recent = recent
        self.snapshots = list(snapshots.values())
        self.stuck = stuck.intersection(snapshots)  # The pids of the workers that have stopped reporting.
        self.serving = [snapshot for snapshot in self.snapshots if snapshot.pid not in stuck]

    @property
    def store_up(self) -> bool:
        return all(snapshot.store_up for snapshot in self.snapshots)

    @cached_property
    def targets(self) -> dict[str, TargetNow]:
        merged: dict[str, TargetNow] = {}
        for snapshot in self.snapshots:
            for label, target in snapshot.targets.items():
                total = merged.setdefault(label, TargetNow())
                _add(total, target)
                total.pace.add(target.pace)
                total.keys_code = total.keys_code or target.keys_code
                for name, replica in target.replicas.items():
                    whole = total.replicas.setdefault(name, ReplicaNow())
                    _add(whole, replica)
                    whole.requests += replica.requests
                    whole.state = max(whole.state, replica.state, key=REPLICA_STATES.index)
        return merged

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        return verdicts(self.targets, self.recent)

    @cached_property
    def queues(self) -> dict[str, QueueNow]:
        merged: dict[str, QueueNow] = {}
        for snapshot in self.snapshots:
            for provider, queue in snapshot.queues.items():
                total = merged.setdefault(provider, QueueNow())
                total.waiting += queue.waiting
                total.longest_wait_s = max(total.longest_wait_s, queue.longest_wait_s)
        return merged

    @cached_property
    def keys(self) -> dict[tuple[str, int], KeyNow]:
        """The keys that are in trouble, by provider and position. If workers disagree, the worst report wins."""
        keys = (key for snapshot in self.snapshots for key in snapshot.troubled_keys)
        return {(key.provider, key.position): key for key in sorted(keys, key=lambda key: (key.dead, key.rests_s))}


def _add(total: TargetNow | ReplicaNow, part: TargetNow | ReplicaNow) -> None:
    total.open_streams += part.open_streams
    total.failures = max(total.failures, part.failures)
    total.rests_s = max(total.rests_s, part.rests_s)
