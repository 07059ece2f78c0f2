"""Looks now and then at how much running streams have written, so that nothing has to be counted for each token."""

import math
from collections.abc import Callable

from rawproxy.net.timers import Timed, Timers

ALARM_S = 1.0
# Checking one stream's progress costs as much as forwarding three tokens. So the time between checks grows by this much
# for each stream, up to LONGEST_S.
LEAST_S_PER_STREAM = 0.02
LONGEST_S = 5.0


class Progress(Timed):
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._streams: dict[object, Callable[[], None]] = {}
        self._looked_at = -math.inf
        self._due_at = -math.inf
        self._is_alarmed = False

    def watch(self, stream: object, look: Callable[[], None]) -> None:
        self._streams[stream] = look
        if not self._is_alarmed:
            self._set_alarm(self._timers.now())

    def forget(self, stream: object) -> None:
        self._streams.pop(stream, None)

    def catch_up(self) -> None:
        """Counts the running streams' output so far, unless that was done lately. Call this before checking a quota."""
        if self._timers.now() >= self._due_at:
            self._look()

    def on_alarm(self, now: float) -> None:
        self._is_alarmed = False
        self._plan_next_look()  # Streams may have ended since the last look, which brings the next one closer.
        if self._streams:
            self._set_alarm(now)
            self.catch_up()

    def _set_alarm(self, now: float) -> None:
        self._is_alarmed = True
        self._timers.set_alarm(self, now + ALARM_S)

    def _look(self) -> None:
        self._looked_at = self._timers.now()
        self._plan_next_look()
        for look in list(self._streams.values()):
            look()

    def _plan_next_look(self) -> None:
        self._due_at = self._looked_at + min(max(len(self._streams), 1) * LEAST_S_PER_STREAM, LONGEST_S)

    def close(self) -> None:
        self._timers.clear_alarm(self)
