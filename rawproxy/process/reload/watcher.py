"""Watches the config's files and loads them again. It does so in a thread, so a slow disk never holds up the loop.

It polls. That costs a few `stat` calls, and sees every kind of change on every kind of file system, such as
Kubernetes swapping a link to a folder further up the path.
"""

import gc
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from rawproxy.config.loader import ConfigError
from rawproxy.config.schema import Config
from rawproxy.observe.logger import log

# The time between polls while nothing changes. It is long because each wake-up shows in a lightly loaded gateway's CPU.
IDLE_POLL_S = 0.8
POLL_S = 0.2  # The polls come this often once a change has been seen.
# A changed file is loaded only after it has stayed the same for this many polls, since half a YAML file is often valid.
QUIET_POLLS = 3
# A file's time may be this much earlier than its real change, because file systems use a coarse clock.
CLOCK_SLACK_S = 0.05

# A stamp is what `stat` says of a file, and it changes whenever the file does. A missing file has None.
Stamps = dict[Path, tuple[int, ...] | None]


def stamps(files: Iterable[Path]) -> Stamps:
    return {path: _stamp(path) for path in files}


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None  # A pipe, as in `-c <(...)`, cannot be read twice, so it is not watched.
    return found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino, found.st_dev


def stamps_as_read(files: Iterable[Path], began: float) -> Stamps:
    """Returns the stamps of the files that were read by a load which started at `began`.

    A file that has changed since then may have been read too early. It gets a stamp that matches nothing, so that it
    will be loaded again.
    """
    since_ns = (began - CLOCK_SLACK_S) * 1e9
    return {path: () if stamp and stamp[0] > since_ns else stamp for path, stamp in stamps(files).items()}


def try_load(load: Callable[[], Config]) -> Config | ConfigError:
    """Returns the config, or the error that kept it from loading."""
    # A large file makes enough objects to set off full garbage collections, and the loop stands still during each. In
    # a reload of 3,000 clients, the worst delay was about 60 ms with the collector on, and 20 ms with it off.
    gc.disable()
    try:
        return load()
    except ConfigError as error:
        return error
    except Exception:
        log.exception("loading the config failed")
        return ConfigError("rawproxy failed while loading the config; its log has the details")
    finally:
        gc.enable()


class Watcher:
    """Calls `on_loaded`, from its own thread, with each load's result and whether SIGHUP asked for that load."""

    def __init__(
        self, load: Callable[[], Config], seen: Stamps, on_loaded: Callable[[Config | ConfigError, bool], None]
    ) -> None:
        # The supervisor takes this lock before it forks. A child that was forked during a load could inherit one of
        # OpenSSL's locks in the locked state.
        self.loading = threading.Lock()
        self._load = load
        self._seen = seen
        self._on_loaded = on_loaded
        self._asked = threading.Event()
        self._closed = False
        threading.Thread(target=self._run, name="watcher", daemon=True).start()

    def ask(self) -> None:
        self._asked.set()

    def close(self) -> None:
        self._closed = True

    def _run(self) -> None:
        last = self._seen
        quiet_polls = 0
        while not self._closed:
            asked = self._asked.wait(IDLE_POLL_S if last == self._seen else POLL_S)
            now = stamps(self._seen)
            quiet_polls = quiet_polls + 1 if now == last else 0
            last = now
            if asked or (now != self._seen and quiet_polls >= QUIET_POLLS):
                self._reload(now, asked)

    def _reload(self, before: Stamps, asked: bool) -> None:
        if asked:
            self._asked.clear()
        began = time.time()
        with self.loading:
            result = try_load(self._load)
        if stamps(before) != before:
            return  # A file changed during the load. The files will be loaded again once the writing stops.
        # A load that fails may stop before it has read all the files, so we go on watching the earlier ones too.
        kept = before if isinstance(result, ConfigError) else {}
        self._seen = kept | {
            path: before.get(path, stamp) for path, stamp in stamps_as_read(result.files, began).items()
        }
        if not self._closed:
            self._on_loaded(result, asked)
