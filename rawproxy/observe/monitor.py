"""Takes the workers' reports, and feeds them to the logs, the metrics, the history and the table of failures.

All of those live in the main process. So log lines never interleave, and counts add up and outlive any worker.
"""

import os
import time
from collections import deque

from rawproxy.observe.access import access_line
from rawproxy.observe.failures import RecentFailures, why_it_failed
from rawproxy.observe.history import History
from rawproxy.observe.log_writer import TOO_SLOW, LogWriter
from rawproxy.observe.logger import LogLine
from rawproxy.observe.metrics import Metrics
from rawproxy.observe.overview import Overview
from rawproxy.observe.record import Record
from rawproxy.observe.report import Report, Snapshot

STDOUT, STDERR = 1, 2
KEPT_LOG_LINES = 50
LAST_WRITES_S = 1.0  # An exit waits this long for the log's reader to take the last lines.


class Monitor:
    def __init__(self, *, watched: bool = True) -> None:
        """`watched` says that there is an admin listener. Without one, exchanges are logged but not counted."""
        self._watched = watched
        self.metrics = Metrics()
        self.history = History(time.monotonic())
        self.failures = RecentFailures()
        self.snapshots: dict[int, Snapshot] = {}  # The latest from each worker, by pid.
        self.stuck: set[int] = set()  # The pids of the workers that have stopped reporting.
        self.stdout = LogWriter(STDOUT)
        # If stdout and stderr are one file, as after `2>&1`, they share a writer. Two writers' threads could cut into
        # each other's lines.
        self.stderr = self.stdout if os.path.sameopenfile(STDOUT, STDERR) else LogWriter(STDERR)
        self._recent_log: deque[LogLine] = deque(maxlen=KEPT_LOG_LINES)
        self._dropped_by_workers = 0
        self._dropped_counted = 0

    def take(self, pid: int, report: Report) -> None:
        now = time.monotonic()
        if report.exchanges:
            self.stdout.write(b"".join(access_line(record, ended_at) for record, ended_at in report.exchanges))
        for message in report.messages:
            self.write_log(message)
        self._dropped_by_workers += report.dropped
        if report.store_restores:
            self.metrics.store_restores.add(amount=report.store_restores)
        if report.loop_lag_s is not None:
            self.metrics.loop_lag.observe((), report.loop_lag_s)
            self.history.loop_lags.of(pid, now).add(report.loop_lag_s)
        if report.snapshot is not None:
            self.snapshots[pid] = report.snapshot
            self.history.forget_all_but(report.snapshot.targets)
            self._note_open_streams(report.snapshot, now)
        if self._watched:
            for record, ended_at in report.exchanges:
                self._count(record, ended_at, now)

    def _count(self, record: Record, ended_at: float, now: float) -> None:
        self.metrics.add(record)
        self.history.add(record, now)
        if (reason := why_it_failed(record)) is not None:
            self.failures.add(record, reason, ended_at)
            self.history.note_failure(record, reason, now)

    def _note_open_streams(self, latest: Snapshot, now: float) -> None:
        for label, target in latest.targets.items():
            if target.open_streams:
                views = [each.targets[label] for each in self.snapshots.values() if label in each.targets]
                self.history.note_open(label, sum(view.open_streams for view in views), target.pace.silence_s, now)

    def note_worker_exit(self, how: str) -> None:
        self.metrics.worker_exits.add()
        self.history.note_event("worker_exit", how, time.monotonic())

    def write_log(self, message: bytes) -> None:
        """Writes one message of the operator's log, and keeps it for the admin page. Any thread may call it."""
        self.stderr.write(message)
        self._recent_log.append(LogLine.parse(message))

    def say(self, *lines: str) -> None:
        """Writes to standard error with no time or level, for the person who has just started rawproxy."""
        self.stderr.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))

    @property
    def dropped_lines(self) -> int:
        return self._dropped_by_workers + sum(writer.dropped for writer in {self.stdout, self.stderr})

    def overview(self) -> Overview:
        recent = self.history.recent(time.monotonic())
        why_dropped = self.stdout.why_dropped or self.stderr.why_dropped or TOO_SLOW
        return Overview(self.snapshots, frozenset(self.stuck), recent, list(self._recent_log), why_dropped)

    def count_dropped_lines(self) -> None:
        """Brings the metric of dropped log lines up to date with the counts that the writers and workers keep."""
        dropped = self.dropped_lines
        self.metrics.dropped_lines.add(amount=dropped - self._dropped_counted)
        self._dropped_counted = dropped

    def close(self) -> None:
        self.stdout.close(LAST_WRITES_S)
        if self.stderr is not self.stdout:
            self.stderr.close(LAST_WRITES_S)
