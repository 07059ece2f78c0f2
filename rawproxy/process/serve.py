"""The main process: it loads the config, binds the sockets, starts the workers and answers signals.

With one worker, that worker runs on the main process's own loop. With more, each is forked, and a `Supervisor` looks
after them. The two classes have the same methods, so the rest of this module does not tell them apart.
"""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial

import uvloop

from rawproxy import pump
from rawproxy.admin.listener import Admin
from rawproxy.config.loader import ConfigError
from rawproxy.config.schema import Config
from rawproxy.credentials.redactor import Redactor
from rawproxy.net.listener import raise_descriptor_limit
from rawproxy.observe.logger import log, send_logs_to
from rawproxy.observe.monitor import Monitor
from rawproxy.process.reload.changes import by_socket
from rawproxy.process.reload.reloads import Reloads
from rawproxy.process.reload.revocation import missing_token_files
from rawproxy.process.reload.watcher import Stamps, Watcher, stamps_as_read
from rawproxy.process.sockets import StartError, bind_all
from rawproxy.process.workers.child import Inheritance, Load
from rawproxy.process.workers.supervisor import Supervisor
from rawproxy.process.workers.watchdog import OwnWatchdog
from rawproxy.process.workers.worker import Setup, Worker
from rawproxy.quota.instance import Instance
from rawproxy.quota.store import StoreError, open_store
from rawproxy.shared_table import SHARED_MEMORY

# Python's thread switch interval. While a thread renders /metrics or /status, the loop waits this long for the GIL
# after each system call. With 3,000 clients, a scrape delayed requests by 20 ms at Python's default of 5 ms, and by
# about 5 ms at this value.
SWITCH_INTERVAL_S = 0.0001

NO_COMPILED_PUMP = (
    "the compiled pump is missing, so each token costs more CPU; to get it, install rawproxy again with a C compiler"
    " and Python's headers at hand (RAWPROXY_NO_EXTENSIONS=1 silences this)"
)


def serve(
    load: Load,
    *,
    pages: Mapping[str, tuple[str, bytes]] = {},
    on_ready: Callable[[list[str]], None] | None = None,
) -> int:
    """Runs the proxy until it has drained, and returns the exit status. Call this from the main thread.

    `load` is called with None to read the files: once at the start, and from another thread for each reload. Each
    forked worker then calls it with the contents that were read. A ConfigError from the first load is raised.

    `pages` maps a path to a content type and a body. `on_ready` is given the listeners' URLs.
    """
    # SIGHUP is ignored until we can handle it, since by default it would end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _fill_standard_descriptors()
    began = time.time()
    config = by_socket(load(None))
    seen = stamps_as_read(config.files, began)
    raise_descriptor_limit()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    redactor = Redactor()
    redactor.learn(config.secrets)
    with contextlib.ExitStack() as cleanup:
        monitor = cleanup.enter_context(contextlib.closing(Monitor(watched=config.admin is not None)))

        async def run() -> None:
            send_logs_to(monitor.write_log, redactor.hide)
            setup = Setup(bind_all(config, cleanup), pages, redactor, Instance(config.workers))
            await _Main(setup, config, monitor, load, seen, cleanup).run(on_ready)

        try:
            uvloop.run(run())
            return 0
        except (StartError, StoreError) as error:
            monitor.say(f"rawproxy: {redactor.hide(str(error))}")
        except Exception:
            log.exception("rawproxy failed")
        return 1


def _fill_standard_descriptors() -> None:
    """Opens /dev/null in place of a closed stdin, stdout or stderr.

    Otherwise a client's socket could be given descriptor 1, and the log would be written to that client.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


class _Main:
    def __init__(
        self,
        setup: Setup,
        config: Config,
        monitor: Monitor,
        load: Load,
        seen: Stamps,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._sockets = setup.sockets
        self._monitor = monitor
        self._reloads = Reloads(config, setup.redactor, monitor.metrics)
        self._watcher = Watcher(partial(load, None), seen, self._on_loaded)
        cleanup.callback(self._watcher.close)
        self._workers: Worker | Supervisor
        if config.workers == 1:
            self._workers = Worker(setup, config, open_store(config.store), partial(monitor.take, os.getpid()))
        else:
            inheritance = Inheritance(setup, load, *_shared_store(config, cleanup))
            self._workers = Supervisor(inheritance, config, monitor, self._watcher.loading)
        self._admin = Admin(self._reloads, monitor, self._workers.report)

    async def run(self, on_ready: Callable[[list[str]], None] | None) -> None:
        def announce() -> None:
            gc.freeze()  # The objects made so far last as long as the process, so the garbage collector can skip them.
            config = self._reloads.config
            if on_ready is not None:
                on_ready(self._sockets.urls(config))
            if pump.KIND == "python" and not pump.TURNED_OFF:
                self._monitor.say(NO_COMPILED_PUMP)
            self._monitor.say(*config.warnings, *self._sockets.describe(config))

        self._loop.add_signal_handler(signal.SIGHUP, self._watcher.ask)
        self._loop.add_signal_handler(signal.SIGTERM, self._stop)
        self._loop.add_signal_handler(signal.SIGINT, self._stop)
        if self._sockets.admin is not None:
            self._admin.server.listen(
                self._sockets.admin, self._admin, lambda: admin.tls if (admin := self._reloads.config.admin) else None
            )
        watchdog = OwnWatchdog(self._monitor.close)
        try:
            await self._workers.run(announce)
        finally:
            watchdog.close()
            self._watcher.close()
            self._admin.server.close()
            for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
                self._loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)  # A further signal must not cut the clean-up short.

    def _on_loaded(self, result: Config | ConfigError, asked: bool) -> None:
        """Takes a load's result on the watcher's thread. It checks the token files here, and reloads on the loop."""
        missing = missing_token_files(self._reloads.config)

        def apply() -> None:
            if self._reloads.offer(result, asked, missing):
                self._workers.configure(self._reloads.config)

        self._loop.call_soon_threadsafe(apply)

    def _stop(self) -> None:
        if self._admin.server.draining:
            log.info("stopping now")
            self._workers.drain(0)
        else:
            seconds = self._reloads.config.drain
            log.info("draining for up to %g s; a second signal stops at once", seconds)
            self._admin.server.draining = True
            self._workers.drain(seconds)


def _shared_store(config: Config, cleanup: contextlib.ExitStack) -> tuple[str, str | None]:
    """Returns the store in which workers share quotas and tickets, and its folder if that is a temporary one.

    Raises StartError or StoreError.
    """
    location = config.store
    folder = None
    if location is None:
        folder = cleanup.enter_context(_temporary_folder())
        location = os.path.join(folder, "store.db")
    # We open the store once before forking. An unusable store is then reported only once, and two workers never set it
    # up at the same time.
    open_store(location).close()
    return location, folder


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Makes a temporary folder, or raises StartError.

    The fallback is /dev/shm, which a container with a read-only file system can still write to.
    """
    for parent in None, SHARED_MEMORY:
        with contextlib.suppress(OSError):
            return tempfile.TemporaryDirectory(prefix="rawproxy-", dir=parent, ignore_cleanup_errors=True)
    raise StartError("several workers need a `store`, or a temporary folder to write in (TMPDIR)")
