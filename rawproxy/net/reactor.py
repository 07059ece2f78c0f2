"""Tells connections when their sockets are ready. The loop watches one descriptor for all of them.

We avoid the loop's own transports, which take 1.3 KiB and a task each, and go on reading for as long as there are
bytes.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from rawproxy.net.heldwrites import HeldWrites
from rawproxy.net.lanes import Lanes
from rawproxy.net.poller import Poller

TURN_S = 0.002  # After serving sockets for this long, we return to the loop, so that timers and batched reads can run.
MAX_READY = 256  # The pump serves this many sockets in about a turn. The kernel reports the others next time.


class Watcher(Protocol):
    def on_ready(self, events: int, until: float) -> None:
        """Handles a socket's events, which may be out of date by now.

        The watcher should start no new work once `time.monotonic` has passed `until`.
        """


class Reactor:
    __slots__ = ("_clock", "_held_writes", "_lanes", "_loop", "_waiting", "poller")

    def __init__(self, lanes: Lanes, held_writes: HeldWrites, clock: Callable[[], float]) -> None:
        self.poller: Poller[Watcher] = Poller()
        self._lanes = lanes
        self._held_writes = held_writes
        self._clock = clock
        self._waiting: list[tuple[int, int]] = []  # The ready sockets that have yet to be served, in reverse order.
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.poller.fileno(), self._take_turn)

    def _take_turn(self) -> None:
        """Serves ready sockets for up to TURN_S. Any that are left are still ready, so the loop comes back for them."""
        waiting = self._waiting
        if not waiting:
            waiting = self.poller.ready(MAX_READY)
            if self._lanes.count:
                events_of = dict(waiting)
                others = self._lanes.run(events_of, self._clock())
                if not others:
                    return
                waiting = [(descriptor, events_of[descriptor]) for descriptor in others]
            waiting.reverse()
            self._waiting = waiting
        if len(waiting) > 1:
            self._serve_with_writes_held(waiting)
        else:
            self._serve(waiting)

    def _serve_with_writes_held(self, waiting: list[tuple[int, int]]) -> None:
        """Makes the writes that these reads cause in a row, and then does the same for the tasks that they wake.

        The loop runs callbacks in the order in which they were scheduled, all in one pass. So those tasks, and nothing
        else, run between the two callbacks here.
        """
        held = self._held_writes
        self._loop.call_soon(held.hold)
        try:
            with held:
                self._serve(waiting)
        finally:
            self._loop.call_soon(held.release)

    def _serve(self, waiting: list[tuple[int, int]]) -> None:
        watchers = self.poller.watchers
        until = time.monotonic() + TURN_S
        while waiting:
            descriptor, events = waiting.pop()
            if descriptor in watchers:
                watchers[descriptor].on_ready(events, until)
            if waiting and time.monotonic() > until:
                break
