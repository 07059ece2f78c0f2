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
from functools import partial
from typing import NamedTuple, NoReturn

import uvloop

from rawproxy.config.schema import Config, FileContents
from rawproxy.net.listener import Socket
from rawproxy.observe.logger import log, send_logs_to
from rawproxy.observe.report import Report
from rawproxy.process.reload.changes import match_to_sockets
from rawproxy.process.reload.revocation import revoke
from rawproxy.process.reload.watcher import try_load
from rawproxy.process.workers.channel import Channel, Order
from rawproxy.process.workers.hub import HubLink
from rawproxy.process.workers.worker import Setup, Worker
from rawproxy.quota.store import open_store

LAST_REPORT_S = 2.0
# If the main process dies, a worker ends its streams at once. An alarm kills the worker if it has not exited after this
# long.
ORPHAN_S = 5

Load = Callable[[FileContents | None], Config]

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


@dataclass(frozen=True, slots=True)
class Inheritance:
    """What every forked worker takes over from the main process."""

    setup: Setup
    load: Load
    store: str
    scratch: str | None  # The store's folder, if that is a temporary one.


class Links(NamedTuple):
    """One side's ends of the sockets between the main process and a worker."""

    orders: Socket  # The main process sends orders on this socket, and the worker sends reports.
    hub: Socket  # The worker reaches shared state and the other workers through this socket.


def fork(inheritance: Inheritance, config: Config, number: int, links: Links) -> int:
    """Starts a worker, and returns its pid. It inherits the last good config, whatever the files hold by now."""
    # The child keeps these signals blocked until it has installed its own handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        pid = os.fork()
        if pid == 0:
            _run_in_child(inheritance, config, number, links)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_in_child(inheritance: Inheritance, config: Config, number: int, links: Links) -> NoReturn:
    status = 1
    try:
        gc.freeze()  # Finalizing the parent's garbage here could close descriptors that it still uses.
        inheritance.setup.instance.table.worker = number
        signal.set_wakeup_fd(-1)
        # A terminal sends SIGINT and SIGHUP to the whole process group. A worker ignores them, and takes its orders
        # from the main process.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        sockets = inheritance.setup.sockets
        _close_inherited_sockets(keep={sock.fileno() for sock in (*links, *sockets.http, *sockets.tunnels)})
        status = uvloop.new_event_loop().run_until_complete(_run(inheritance, config, links))
    finally:
        os._exit(status)  # Returning would run the rest of the parent's code, and its clean-ups, in this child.


def _close_inherited_sockets(keep: set[int]) -> None:
    """Closes the child's copies of the parent's sockets, since a peer sees no close until every copy has closed.

    Each descriptor is pointed at /dev/null, and so its number stays taken. Otherwise an inherited Python object could
    later close a new socket that had been given the same number.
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
        await asyncio.sleep(0)  # Log messages are sent on the loop's next turn, so we let it turn once before closing.
        await channel.close(LAST_REPORT_S)
    return 1


class _Child:
    def __init__(self, inheritance: Inheritance, channel: Channel) -> None:
        self._inheritance = inheritance
        self._channel = channel
        self._dropped = 0
        self._reloads: asyncio.Queue[Order] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        send_logs_to(self._log, inheritance.setup.redactor.hide)

    async def run(self, config: Config, hub: Channel) -> None:
        store = open_store(self._inheritance.store, checked=False)  # The main process has checked it already.
        worker = Worker(self._inheritance.setup, config, store, self._deliver)
        peers = worker.gateway.state.peers
        peers.workers_link = HubLink(hub, peers.receive)
        self._loop.add_signal_handler(signal.SIGTERM, lambda: worker.drain(worker.gateway.config.drain))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        following = asyncio.create_task(self._follow_orders(worker))
        reloading = asyncio.create_task(self._reload(worker))
        await worker.run(on_ready=gc.freeze)
        reloading.cancel()
        is_orphan = following.done()  # Orders end only when the main process has gone.
        following.cancel()
        if is_orphan and self._inheritance.scratch:
            shutil.rmtree(self._inheritance.scratch, ignore_errors=True)

    def _log(self, lines: bytes) -> None:
        self._loop.call_soon_threadsafe(self._deliver, Report(messages=[lines]))

    def _deliver(self, report: Report) -> None:
        report.dropped = self._dropped
        lines = len(report.exchanges) + len(report.messages)
        self._dropped = 0 if self._channel.send(report) else self._dropped + lines

    async def _follow_orders(self, worker: Worker) -> None:
        async for order in self._channel.messages(Order):
            if order.revoked_files:
                worker.configure(revoke(worker.gateway.config, order.revoked_files))
            if order.reload is not None:
                self._reloads.put_nowait(order)
            if order.drain_s is not None:
                worker.drain(order.drain_s)
        signal.alarm(ORPHAN_S)
        worker.drain(0)

    async def _reload(self, worker: Worker) -> None:
        """Loads each new config from the bytes that the main process accepted.

        The config itself cannot be sent, since it holds TLS contexts.

        The files are not read again, since they may have changed into something that the main process refuses.
        """
        while True:
            order = await self._reloads.get()
            if not self._reloads.empty():
                continue  # A newer config is waiting already.
            loaded = await asyncio.to_thread(try_load, partial(self._inheritance.load, order.reload))
            if not isinstance(loaded, Config):
                # The main process accepted this config, but a load can still fail here. OpenSSL reads certificates only
                # from the disk, and one may be in the middle of being replaced.
                log.warning("worker %d keeps its config until the next reload: %s", os.getpid(), loaded)
                continue
            revoked_files = order.revoked_files
            if not self._reloads.empty():
                # An order that came during the load may have revoked more files.
                revoked_files |= worker.gateway.config.revoked_files
            self._inheritance.setup.redactor.learn(loaded.secrets)
            worker.configure(revoke(match_to_sockets(worker.gateway.config, loaded), revoked_files))
