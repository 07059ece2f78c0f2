"""Gathers the records of a worker's ended exchanges, and reports them in batches, away from any request's path."""

import asyncio
import os
import time
from collections.abc import Callable

import msgspec

from rawproxy.gateway.gateway import Gateway
from rawproxy.observe.record import Record
from rawproxy.observe.report import Report, Snapshot
from rawproxy.process.workers import fleet_report
from rawproxy.process.workers.stream_sample import StreamSample
from rawproxy.quota.names import SEPARATOR

MAX_BATCH = 64  # Logging and counting this many records takes the loop about a millisecond.
MAX_WAIT_S = 0.1  # A record waits at most this long for others to join its batch.


class Reporter:
    def __init__(self, deliver: Callable[[Report], None]) -> None:
        self._deliver = deliver
        self._ended: list[tuple[Record, float]] = []
        self._has_timer = False

    def observe(self, record: Record) -> None:
        self._ended.append((record, time.time()))
        if len(self._ended) == MAX_BATCH:
            asyncio.get_running_loop().call_soon(self.send)
        elif not self._has_timer:
            self._has_timer = True
            asyncio.get_running_loop().call_later(MAX_WAIT_S, self._send_waiting)

    def _send_waiting(self) -> None:
        self._has_timer = False
        if self._ended:
            self.send()

    def send(self, report: Report | None = None) -> None:
        """Sends the records that have gathered, in `report` if one is given."""
        report = report or Report()
        report.exchanges = self._ended
        self._ended = []
        self._deliver(report)


def take_snapshot(gateway: Gateway, sample: StreamSample) -> Snapshot:
    now = gateway.timers.now()
    targets = fleet_report.targets(gateway.fleet, gateway.config, now)
    if gateway.config.admin is not None:  # Only the admin listener shows the pace of running streams.
        for label, pace in sample.paces(now).items():
            if label in targets:
                targets[label].pace = pace
    return Snapshot(
        pid=os.getpid(),
        config=gateway.config.short_digest,
        connections=len(gateway.connections),
        exchanges=len(gateway.exchanges),
        tunnels=len(gateway.tunnels),
        on_the_tick=gateway.batcher.on_the_tick,
        body_bytes=gateway.memory.used,
        store_up=gateway.ledger.store_up,
        targets=targets,
        troubled_keys=fleet_report.troubled_keys(gateway.fleet, gateway.config, now),
        queues=fleet_report.queues(gateway.fleet, gateway.config, now),
        budget_waits={_readable(name): len(line) for name, line in gateway.budget_lines.lines.items()},
        spending=msgspec.json.encode(gateway.ledger.spending()),
    )


def _readable(budget_line: str) -> str:
    """Turns the name of a budget's waiting line into words, such as "budget of web's user ann"."""
    return "budget of " + budget_line.replace(SEPARATOR, "'s user ", 1)
