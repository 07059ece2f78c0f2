"""The process's one source of time and of wake-ups: alarms for deadlines and flushes, and the reactor for sockets.

Arming a loop timer costs 2.5 µs and some memory, so everything due in the same moment shares one.
"""

import asyncio
import heapq
import logging
import math
import time
from collections.abc import Callable

from rawproxy.net.heldwrites import HeldWrites
from rawproxy.net.lanes import Lanes
from rawproxy.net.reactor import Reactor
from rawproxy.net.turns import Turns

ALARM_STEP_S = 0.002
FAR_S = 2.0  # An alarm further off than this is rounded more coarsely, which keeps the table small.
FAR_STEPS = 25
STALL_S = 0.1  # An alarm that is this late shows that the loop was stalled.
SPARE_STEPS = 1024  # This many empty steps may stay in the table before it is swept.

log = logging.getLogger("rawproxy")


class Timed:
    """Something that the timers can wake. It has at most one alarm."""

    __slots__ = ()

    def on_alarm(self, now: float) -> None:
        pass

    def crash(self, error: Exception) -> None:
        """Handles an exception from one of this object's callbacks. An override must end only this object's work."""
        log.error("a callback failed", exc_info=error)


Group = dict[Timed, None]  # An ordered set of the objects whose alarms fall in the same step of time.


class Timers:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.now = clock
        self.stalled_s = 0.0  # The total time for which the loop has been stalled.
        self.turns = Turns()
        self.held_writes = HeldWrites()
        self.lanes = Lanes(self.held_writes)
        self.reactor = Reactor(self.lanes, self.held_writes, clock)
        self.loop = asyncio.get_running_loop()  # Asking asyncio for the loop can cost a system call.
        self._steps: dict[int, Group] = {}
        self._order: list[int] = []  # A heap of the keys of `_steps`.
        self._alarms: dict[Timed, Group] = {}
        self._timer: asyncio.Handle | None = None

    @property
    def alarmed(self) -> list[Timed]:
        """Everything that has an alarm set, which includes each connection that is still closing."""
        return list(self._alarms)

    def set_alarm(self, timed: Timed, when: float) -> None:
        """Has `timed.on_alarm` called at `when` or soon after, never earlier. Any alarm that it had is replaced."""
        if timed in self._alarms:
            del self._alarms.pop(timed)[timed]
        if when == math.inf:
            return
        step = int(when / ALARM_STEP_S) + 1
        if when - self.now() > FAR_S:
            step += -step % FAR_STEPS
        group = self._steps.get(step)
        if group is None:
            if len(self._steps) > 2 * len(self._alarms) + SPARE_STEPS:
                self._sweep()
            group = self._steps[step] = {}
            heapq.heappush(self._order, step)
            if self._order[0] == step:
                self._arm()
        group[timed] = None
        self._alarms[timed] = group

    def clear_alarm(self, timed: Timed) -> None:
        group = self._alarms.pop(timed, None)
        if group is not None:
            del group[timed]

    def _sweep(self) -> None:
        """Removes empty steps. Most deadlines are cleared long before they are due, and each would leave one."""
        self._steps = {step: group for step, group in self._steps.items() if group}
        self._order = sorted(self._steps)

    def ring(self) -> None:
        """Rings the alarms that are due."""
        now = self.now()
        while self._order and self._order[0] * ALARM_STEP_S <= now:
            group = self._steps.pop(heapq.heappop(self._order))
            for timed in list(group):
                if timed in group:  # An earlier alarm may have cleared it.
                    del self._alarms[timed], group[timed]
                    try:
                        timed.on_alarm(now)
                    except Exception as error:
                        timed.crash(error)
        self._arm()

    def _arm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._order:
            # The delay is at least a millisecond, since the loop rounds to milliseconds and would spin on less.
            delay = max(self._order[0] * ALARM_STEP_S - self.now() + 0.0005, 0.001)
            self._timer = self.loop.call_later(delay, self._on_timer, time.monotonic() + delay)

    def _on_timer(self, due: float) -> None:
        if (late := time.monotonic() - due) > STALL_S:
            self.stalled_s += late
        self.ring()
