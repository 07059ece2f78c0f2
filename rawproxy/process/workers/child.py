"""A worker in a process of its own: how it is forked, and how it follows the main process's orders."""

import asyncio
import contextlib
import gc
import os
import shutil
import signal
import stat
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import uvloop

from rawproxy.config.schema import Config
from rawproxy.net.listener import Socket
from rawproxy.observe.logger import log, send_logs_to
from rawproxy.observe.report import Report
from rawproxy.process.reload.changes import fit
from rawproxy.process.reload.revocation import revoke
from rawproxy.process.reload.watcher import try_load
from rawproxy.process.workers.channel import Channel, Order
from rawproxy.process.workers.hub import HubLink
from rawproxy.process.workers.worker import Setup, Worker
from rawproxy.quota.store import open_store

LAST_REPORT_S = 2.0
ORPHAN_S = 5  # a backstop: an orphan has nothing to wait for

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


@dataclass(frozen=True, slots=True)
class Inheritance:
    """What every child is given at birth."""

    setup: Setup
    load: Callable[[], Config]
    store: str
    scratch: str | None  # the folder of a temporary store


class Links(NamedTuple):
    """One side's ends of the sockets between the main process and a worker."""

    orders: Socket  # for orders and reports
    hub: Socket  # for shared state


def fork(inheritance: Inheritance, config: Config, number: int, links: Links) -> int:
    """Returns the child's pid. Forking hands it the last good config, whatever the files hold by now."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # until it has its own handlers
    try:
        return os.fork() or _live(inheritance, config, number, links)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _live(inheritance: Inheritance, config: Config, number: int, links: Links) -> NoReturn:
    status = 1
    try:
        gc.freeze()  # the parent's garbage is not ours to finalize
        inheritance.setup.instance.table.worker = number
        signal.set_wakeup_fd(-1)
        # A terminal sends these to the whole group, and the main process decides what they mean.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        sockets = inheritance.setup.sockets
        _let_go_of_sockets(keep={sock.fileno() for sock in (*links, *sockets.http, *sockets.tunnels)})
        status = uvloop.new_event_loop().run_until_complete(_run(inheritance, config, links))
    finally:
        os._exit(status)  # the stack above is the parent's, clean-ups included


def _let_go_of_sockets(keep: set[int]) -> None:
    """The admin's clients and the other workers' channels would otherwise never see their end.

    The numbers stay taken, so that an object which we inherited can never close a later owner's.
    """
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and descriptor not in keep and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.dup2(nothing, descriptor)
    os.close(nothing)


async def _run(inheritance: Inheritance, config: Config, links: Links) -> int:
    channel = await Channel.open(links.orders)
    try:
        await _Child(inheritance, channel).run(config, await Channel.open(links.hub))
        return 0
    except Exception:
        log.exception("a worker failed")
    finally:
        await asyncio.sleep(0)  # messages are sent on the loop's next turn
        await channel.close(LAST_REPORT_S)
    return 1


class _Child:
    def __init__(self, inheritance: Inheritance, channel: Channel) -> None:
        self._inheritance = inheritance
        self._channel = channel
        self._dropped = 0
        self._digests: asyncio.Queue[str] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        send_logs_to(self._log, inheritance.setup.redactor.hide)

    async def run(self, config: Config, hub: Channel) -> None:
        store = open_store(self._inheritance.store, checked=False)  # the main process did that at the start
        worker = Worker(self._inheritance.setup, config, store, self._deliver)
        peers = worker.gateway.state.peers
        peers.workers_link = HubLink(hub, peers.receive)
        self._loop.add_signal_handler(signal.SIGTERM, lambda: worker.drain(worker.gateway.config.drain))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        obeying, reloading = asyncio.create_task(self._obey(worker)), asyncio.create_task(self._reload(worker))
        await worker.run(on_ready=gc.freeze)
        reloading.cancel()
        if not obeying.cancel() and self._inheritance.scratch:
            shutil.rmtree(self._inheritance.scratch, ignore_errors=True)  # there is no parent left to do it

    def _log(self, lines: bytes) -> None:
        self._loop.call_soon_threadsafe(self._deliver, Report(messages=[lines]))

    def _deliver(self, report: Report) -> None:
        report.dropped = self._dropped
        lines = len(report.exchanges) + len(report.messages)
        self._dropped = 0 if self._channel.send(report) else self._dropped + lines

    async def _obey(self, worker: Worker) -> None:
        async for order in self._channel.messages(Order):
            if order.revoked_files:
                worker.configure(revoke(worker.gateway.config, order.revoked_files))
            if order.reload is not None:
                self._digests.put_nowait(order.reload)
            if order.drain_s is not None:
                worker.drain(order.drain_s)
        signal.alarm(ORPHAN_S)
        worker.drain(0)

    async def _reload(self, worker: Worker) -> None:
        """A config holds TLS contexts, which cannot be sent. So we load it too, and check that it is the same."""
        while True:
            digest = await self._digests.get()
            if not self._digests.empty():
                continue
            loaded = await asyncio.to_thread(try_load, self._inheritance.load)
            if isinstance(loaded, Config) and loaded.digest == digest:
                self._inheritance.setup.redactor.learn(loaded.secrets)
                worker.configure(fit(worker.gateway.config, loaded))
            elif digest != worker.gateway.config.digest:
                log.warning("worker %d keeps its config for now: the files changed again as it loaded", os.getpid())
