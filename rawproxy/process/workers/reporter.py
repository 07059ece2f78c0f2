"""Gathers what a worker has to tell, and hands it on in batches, away from any request's path."""

import asyncio
import os
import time
from collections.abc import Callable

import msgspec

from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.observe.record import Record
from rawproxy.observe.report import Report, Snapshot
from rawproxy.process.workers import fleet_report

MAX_BATCH = 32  # records; logging and counting these keeps the loop for about a millisecond


class Reporter:
    def __init__(self, deliver: Callable[[Report], None]) -> None:
        self._deliver = deliver
        self._ended: list[tuple[Record, float]] = []

    def observe(self, record: Record) -> None:
        self._ended.append((record, time.time()))
        if len(self._ended) == MAX_BATCH:
            asyncio.get_running_loop().call_soon(self.send)

    def send(self, report: Report | None = None) -> None:
        """The records go with whatever else there is to tell."""
        report = report or Report()
        report.exchanges, self._ended = self._ended, []
        self._deliver(report)


def take_snapshot(gateway: Gateway, *, silences: bool = True) -> Snapshot:
    """The `silences` take a look at every stream, and only the admin listener shows them."""
    now = gateway.timers.now()
    targets = fleet_report.targets(gateway.fleet, gateway.config, now)
    for exchange in gateway.exchanges if silences else ():
        if isinstance(exchange, ModelExchange) and (attempt := exchange.answering):
            target = targets.get(attempt.record.target)
            if target is not None and (silence_s := attempt.silence(now)) > target.silence_s:
                target.silence_s = round(silence_s, 3)
    return Snapshot(
        pid=os.getpid(),
        config=gateway.config.short_digest,
        connections=len(gateway.connections),
        exchanges=len(gateway.exchanges),
        tunnels=len(gateway.tunnels),
        on_the_tick=gateway.batcher.on_the_tick,
        store_up=gateway.ledger.store_up,
        targets=targets,
        troubled_keys=fleet_report.troubled_keys(gateway.fleet, gateway.config, now),
        queues=fleet_report.queues(gateway.fleet, gateway.config, now),
        spending=msgspec.json.encode(gateway.ledger.spending()),
    )
