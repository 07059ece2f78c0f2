"""Watches the config's files, and loads them again, in a thread: a slow disk never holds up the loop.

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

POLL_S = 0.2
POLLS_TO_SETTLE = 3  # half a YAML file is often a valid one, so a writer must have stopped for this long
CLOCK_SLACK_S = 0.05  # files are stamped from a coarse clock

Stamps = dict[Path, tuple[int, ...] | None]


def stamps(files: Iterable[Path]) -> Stamps:
    return {path: _stamp(path) for path in files}


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None  # a pipe, as in `-c <(...)`, cannot be read twice
    return found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino, found.st_dev


def as_read(files: Iterable[Path], began: float) -> Stamps:
    """For files that a load read after `began`. One that is as recent gets a stamp that matches nothing."""
    since_ns = (began - CLOCK_SLACK_S) * 1e9
    return {path: () if stamp and stamp[0] > since_ns else stamp for path, stamp in stamps(files).items()}


def try_load(load: Callable[[], Config]) -> Config | ConfigError:
    gc.disable()  # a large file's nodes would set off full collections, each of which holds the loop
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
    """Calls `on_loaded`, from its thread, with each result and whether it was asked for."""

    def __init__(
        self, load: Callable[[], Config], seen: Stamps, on_loaded: Callable[[Config | ConfigError, bool], None]
    ) -> None:
        self.loading = threading.Lock()  # a fork in mid-load would copy OpenSSL's locks as they are held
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
        last, steady = self._seen, 0
        while not self._closed:
            asked = self._asked.wait(POLL_S)
            now = stamps(self._seen)
            last, steady = now, steady + 1 if now == last else 0
            if asked or (now != self._seen and steady >= POLLS_TO_SETTLE):
                self._reload(now, asked)

    def _reload(self, before: Stamps, asked: bool) -> None:
        if asked:
            self._asked.clear()
        began = time.time()
        with self.loading:
            result = try_load(self._load)
        if stamps(before) != before:
            return  # someone is writing; it is loaded when they have done
        # A load that fails stops short of some files, and those must stay watched.
        kept = before if isinstance(result, ConfigError) else {}
        self._seen = kept | {path: before.get(path, stamp) for path, stamp in as_read(result.files, began).items()}
        if not self._closed:
            self._on_loaded(result, asked)
