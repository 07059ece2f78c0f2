"""One gateway on the bound sockets, from its first client to the end of its drain."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from rawproxy.config.schema import Config, Listener, Tunnel
from rawproxy.credentials.redactor import Redactor
from rawproxy.gateway.dispatch import Dispatch
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.heap import tune_allocator
from rawproxy.gateway.relay.tunnel import listen_tunnel
from rawproxy.http.downstream import Downstream
from rawproxy.net.connection import Connection
from rawproxy.net.listener import grow_descriptor_table
from rawproxy.net.timers import Timers
from rawproxy.observe.logger import log
from rawproxy.observe.report import Report
from rawproxy.process.sockets import Sockets
from rawproxy.process.workers.reporter import Reporter, take_snapshot
from rawproxy.process.workers.stream_sample import StreamSample
from rawproxy.quota.instance import Instance
from rawproxy.quota.store import Store

# Each pair is the seconds between a worker's reports, and the number of reports for each one that has a snapshot. A
# forked worker reports often, to show that it is not stuck. A lone worker runs in the main process, which can ask it
# for a snapshot at any time, so it reports less often. Under light load, frequent reports would cost a fifth of the
# CPU.
FORKED_BEAT = (0.1, 5)
LONE_BEAT = (0.5, 2)
POLL_S = 0.01
GRACE_S = 1.0  # A drain waits this long for a new client's request, and again for our last bytes to be read.
LOAD_SLACK = 1 / 16  # Workers' loads may differ by this much, so that busy ones can still accept in batches.
CONNECTIONS = ("connections",)  # The name of each worker's load in the shared table.


@dataclass(frozen=True, slots=True)
class Setup:
    """What every worker is given at its start. No reload changes any of it."""

    sockets: Sockets
    pages: Mapping[str, tuple[str, bytes]]
    redactor: Redactor
    instance: Instance


class Worker:
    def __init__(self, setup: Setup, config: Config, store: Store, deliver: Callable[[Report], None]) -> None:
        grow_descriptor_table()
        tune_allocator()
        self._reporter = Reporter(deliver)
        self._table = setup.instance.table
        self._beat_s, self._beats_per_snapshot = FORKED_BEAT if self._table.workers > 1 else LONE_BEAT
        self._draining = asyncio.Event()
        self._deadline = math.inf
        self.gateway = gateway = Gateway(
            Timers(), config, self._reporter.observe, store, redactor=setup.redactor, instance=setup.instance
        )
        gateway.pages = setup.pages
        self._sample = StreamSample(gateway)
        if self._table.workers > 1:
            gateway.gives_way = self._has_more_than_its_share
        for index, sock in enumerate(setup.sockets.http):
            gateway.listen(sock, Dispatch(gateway), lambda index=index: gateway.config.listeners[index].tls)  # type: ignore[misc]
        for index, sock in enumerate(setup.sockets.tunnels):
            listen_tunnel(gateway, sock, partial(self._tunnel, index))

    def _has_more_than_its_share(self) -> bool:
        """Returns whether another worker has clearly fewer connections, and so should accept the next client.

        All workers accept on the same sockets. Without this check, whichever woke first would take a whole burst of
        clients, and keep them for as long as their streams last.
        """
        connections = self._publish_load()
        clearly_fewer = connections - 1 - connections * LOAD_SLACK
        return any(other < clearly_fewer for other in self._table.others(CONNECTIONS))

    def _publish_load(self) -> int:
        connections = len(self.gateway.connections)
        self._table.put(CONNECTIONS, connections)
        self._table.show_life()
        return connections

    def _tunnel(self, index: int) -> tuple[Tunnel, Listener]:
        tunnel = self.gateway.config.tunnels[index]
        return tunnel, tunnel.listeners[0]

    def configure(self, config: Config) -> None:
        self.gateway.configure(config)
        self.report()

    def report(self, loop_lag_s: float | None = None) -> None:
        tally = self.gateway.ledger.tally
        snapshot = take_snapshot(self.gateway, self._sample)
        report = Report(loop_lag_s=loop_lag_s, snapshot=snapshot)
        report.store_restores = tally.restores
        tally.restores = 0
        if self._table.workers > 1:
            report.accounts = tally.backup()
        self._reporter.send(report)

    def drain(self, seconds: float) -> None:
        """Lets running requests finish for up to `seconds`. A later call can bring the end nearer."""
        self.gateway.draining = True
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._draining.set()

    async def run(self, on_ready: Callable[[], None]) -> None:
        self._beat(0, time.monotonic())
        on_ready()
        await self._draining.wait()
        await self._wait_for_requests()
        if self.gateway.running:
            log.warning("ending %d exchanges or tunnels that are still running", self.gateway.running)
        self.gateway.close()
        await self._wait_for_last_bytes()
        self.report()
        await self.gateway.state.close()
        await self.gateway.ledger.close()
        await asyncio.to_thread(self.gateway.tracer.close)

    def _beat(self, count: int, due: float) -> None:
        """Reports to the main process, and schedules the next report. The delay past `due` is the loop's lag."""
        now = time.monotonic()
        asyncio.get_running_loop().call_later(self._beat_s, self._beat, count + 1, now + self._beat_s)
        if self._table.workers > 1:
            self._publish_load()
        if count % self._beats_per_snapshot:
            self._reporter.send(Report(loop_lag_s=max(now - due, 0)))
        else:
            self.report(max(now - due, 0))

    async def _wait_for_requests(self) -> None:
        """Waits for running requests. A client that has just connected gets GRACE_S in which to send one."""
        gateway = self.gateway
        busy_at = time.monotonic()
        while time.monotonic() < self._deadline:
            await asyncio.sleep(POLL_S)
            if gateway.running:
                busy_at = time.monotonic()
            elif len(gateway.connections) == len(gateway.idle) or time.monotonic() > busy_at + GRACE_S:
                return

    async def _wait_for_last_bytes(self) -> None:
        """Waits for slow clients. An exchange ends when its answer is queued, which may be long before it is read."""
        for client in list(self.gateway.connections):
            if isinstance(client, Downstream) and client.status is not None:
                # This client is still reading its answer, so the gateway has not closed it as idle.
                client.close(linger=True)
        grace_ends = time.monotonic() + GRACE_S
        while True:
            closing = [
                each for each in self.gateway.timers.alarmed if isinstance(each, Connection) and each.is_closing()
            ]
            unsent = any(each.unsent_bytes for each in closing)
            if not closing or time.monotonic() > (max(self._deadline, grace_ends) if unsent else grace_ends):
                return
            await asyncio.sleep(POLL_S)
