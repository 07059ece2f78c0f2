"""Notices an event loop that has stopped turning, either a worker's or the main process's own.

A loop's silence is counted in the watchdog's own ticks, and not by the clock. So no loop is taken to be stuck when
everything has stood still together, as in a paused container or a sleeping laptop.
"""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable

from rawproxy.observe.logger import log, stack_lines

TICK_S = 0.5
STUCK_S = 2.0  # A loop that is silent for this long is stuck. A healthy forked worker reports ten times a second.
REPLACE_S = 10.0  # A worker that has been stuck for this long is killed.
STARTING_S = 50.0  # A new worker gets this much longer for its first report, since it may be reading a slow store.
GIVE_UP_S = 60.0  # The main process exits after being stuck for this long. Only a service manager can replace it.


class Silence:
    """How long it is since a loop was last heard from."""

    def __init__(self, grace_s: float = 0) -> None:
        self.seconds = -grace_s

    def heard(self) -> None:
        self.seconds = 0

    def tick(self) -> float:
        self.seconds += TICK_S
        return self.seconds


async def watch_worker(pid: int, silence: Silence, on_stuck: Callable[[], None]) -> None:
    while silence.tick() < REPLACE_S:
        if silence.seconds == STUCK_S:
            log.error("worker %d is stuck: it has not reported for %g s", pid, STUCK_S)
            on_stuck()
        await asyncio.sleep(TICK_S)
    log.error("worker %d has been stuck for %g s; killing it", pid, REPLACE_S)
    os.kill(pid, signal.SIGKILL)


class OwnWatchdog:
    """A thread that watches the running loop, says where it is stuck, and in the end exits with status 1."""

    def __init__(self, flush_log: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self._flush_log = flush_log
        self._closed = threading.Event()
        self._silence = Silence()
        self._beat()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _beat(self) -> None:
        self._silence.heard()
        self._loop.call_later(TICK_S, self._beat)

    def _watch(self) -> None:
        while not self._closed.wait(TICK_S):
            seconds = self._silence.tick()
            if seconds == STUCK_S:
                where = ", from ".join(stack_lines(sys._current_frames()[self._thread_id]))
                log.error("the main process has been stuck for %g s, at %s", STUCK_S, where)
            elif seconds >= GIVE_UP_S:
                log.error("the main process has been stuck for %g s; exiting, so that it can be restarted", GIVE_UP_S)
                self._flush_log()
                os._exit(1)
