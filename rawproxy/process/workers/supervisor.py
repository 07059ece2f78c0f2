"""Several workers, as the main process sees them: it starts them, passes on orders, and replaces one that fails."""

import asyncio
import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable

from rawproxy.config.schema import Config
from rawproxy.net.listener import socket_pair
from rawproxy.observe.logger import log
from rawproxy.observe.monitor import Monitor
from rawproxy.observe.report import Report
from rawproxy.process.sockets import StartError
from rawproxy.process.workers.channel import Channel, Order
from rawproxy.process.workers.child import Inheritance, Links, fork
from rawproxy.process.workers.hub import Hub
from rawproxy.process.workers.watchdog import STARTING_S, Silence, watch_worker

# A worker that dies is replaced after a wait, which doubles each time that the worker has lived less than SHORT_LIFE_S.
FIRST_WAIT_S = 0.1
LONGEST_WAIT_S = 10.0
SHORT_LIFE_S = 10.0
OVERDUE_S = 8.0  # A worker that is still there this long after the drain's end must be stuck, and is killed.
POLL_S = 0.01


class Supervisor:
    def __init__(self, inheritance: Inheritance, config: Config, monitor: Monitor, loading: threading.Lock) -> None:
        self._inheritance = inheritance
        self._config = config
        self._monitor = monitor
        self._loading = loading
        self._table = inheritance.setup.instance.table
        self._hub = Hub(inheritance.setup.instance.name)
        self._channels: dict[int, Channel] = {}  # The key is the worker's pid.
        self._draining = asyncio.Event()
        self._deadline = math.inf
        self._ready = False
        self._failed_to_start = False

    def configure(self, config: Config) -> None:
        self._config = config
        self._tell(Order(config.contents, revoked_files=config.revoked_files))

    def report(self) -> None:
        """Does nothing, since a forked worker sends a snapshot twice a second without being asked."""

    def drain(self, seconds: float) -> None:
        self._draining.set()
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._tell(Order(drain_s=seconds))
        asyncio.get_running_loop().call_later(seconds + OVERDUE_S, self._kill_all)

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Runs the workers until they have drained. Raises StartError if one dies before all are ready."""
        keepers = asyncio.gather(*map(self._keep_running, range(self._config.workers)))
        while len(self._monitor.snapshots) < self._config.workers and not (self._draining.is_set() or keepers.done()):
            await asyncio.sleep(POLL_S)
        if not self._draining.is_set():
            self._ready = True
            on_ready()
        await keepers
        if self._failed_to_start:
            raise StartError("a worker could not start")

    def _tell(self, order: Order) -> None:
        # Orders cannot pile up for long, since the watchdog kills a worker whose loop has stopped.
        for channel in self._channels.values():
            channel.send_regardless(order)

    def _kill_all(self) -> None:
        for pid in self._channels:
            log.error("worker %d has not ended; killing it", pid)
            os.kill(pid, signal.SIGKILL)

    async def _keep_running(self, number: int) -> None:
        """Runs the worker of this number, and replaces it each time that it ends, until the drain."""
        wait_s = 0.0
        while not self._draining.is_set():
            started_at = time.monotonic()
            try:
                how_it_ended = await self._run_one(number)
            except OSError as error:
                how_it_ended = f"a worker could not be forked ({error.strerror})"
            if self._draining.is_set():
                return
            self._monitor.note_worker_exit(how_it_ended)
            if not self._ready:
                log.error("%s", how_it_ended)
                self._failed_to_start = True
                self.drain(0)
                return
            wait_s = next_wait(wait_s, time.monotonic() - started_at)
            log.error("%s; starting another in %g s", how_it_ended, wait_s)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._draining.wait(), wait_s)

    async def _run_one(self, number: int) -> str:
        """Forks a worker and waits for its end. Returns a sentence on how it ended."""
        while not self._loading.acquire(blocking=False):
            await asyncio.sleep(POLL_S)
        try:
            config = self._config
            pid, links = self._fork(config, number)
        finally:
            self._loading.release()
        serving = asyncio.create_task(self._hub.serve(pid, links.hub))
        channel = self._channels[pid] = await Channel.open(links.orders)
        # The worker has missed any order that was given while its channel was opening.
        reload = None if self._config is config else self._config.contents
        drain_s = self._deadline - time.monotonic() if self._draining.is_set() else None
        channel.send_regardless(Order(reload, drain_s, self._config.revoked_files))
        was_stuck = await self._follow(pid, number, channel)
        await channel.close(0)
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            await asyncio.sleep(POLL_S)
        await serving
        del self._channels[pid]
        self._table.release_worker(number)
        status = os.waitstatus_to_exitcode(ended[1])
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"worker {pid} {how}" + (" after it had got stuck" if was_stuck else "")

    async def _follow(self, pid: int, number: int, channel: Channel) -> bool:
        """Takes a worker's reports until it ends, and kills it if they stop. Returns whether it ended while stuck."""
        monitor = self._monitor
        silence = Silence(STARTING_S)
        watching = asyncio.create_task(watch_worker(pid, silence, lambda: self._on_stuck(pid, number)))
        async for report in channel.messages(Report):
            silence.heard()
            monitor.stuck.discard(pid)
            try:
                self._inheritance.setup.instance.keep(report.accounts)
                monitor.take(pid, report)
            except Exception:
                log.exception("a report of worker %d could not be counted", pid)
        watching.cancel()
        monitor.snapshots.pop(pid, None)
        was_stuck = pid in monitor.stuck
        monitor.stuck.discard(pid)
        return was_stuck

    def _on_stuck(self, pid: int, number: int) -> None:
        self._monitor.stuck.add(pid)
        if self._table.holds_lock(number):
            log.error("worker %d holds the lock that the other workers need; killing it", pid)
            os.kill(pid, signal.SIGKILL)

    def _fork(self, config: Config, number: int) -> tuple[int, Links]:
        our_orders, their_orders = socket_pair()
        our_hub, their_hub = socket_pair()
        ours = Links(our_orders, our_hub)
        theirs = Links(their_orders, their_hub)
        with theirs.orders, theirs.hub:
            return fork(self._inheritance, config, number, theirs), ours


def next_wait(last_wait_s: float, lived_s: float) -> float:
    """Returns how long to wait before replacing a worker that lived for `lived_s`."""
    return min(max(last_wait_s * 2, FIRST_WAIT_S), LONGEST_WAIT_S) if lived_s < SHORT_LIFE_S else FIRST_WAIT_S
