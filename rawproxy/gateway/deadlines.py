"""The timeouts of a connection to an upstream.

Arriving bytes only update timestamps. One alarm is set for the earliest deadline, and when it rings it works out
whether that deadline has moved. So a token costs no timer.
"""

from typing import Protocol

from msgspec import Struct

from rawproxy.config.schema import Timeouts
from rawproxy.http.upstream import Fault
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.net.timers import Timed, Timers

FAULT_CODES = {Fault.OURS: Code.OVERLOADED, Fault.THEIRS: Code.UPSTREAM_ERROR, Fault.CUT: Code.TRUNCATED}

Deadline = tuple[float, str]  # A time, and the name of the setting under `timeouts` that it comes from.


class Watched(Protocol):
    def deadline(self) -> Deadline:
        """Returns the earliest deadline that applies now."""

    def catch_up(self, now: float) -> None:
        """Looks for progress that has not been noticed yet, such as bytes that wait for the next batched read."""

    def on_timeout(self, setting: str) -> None: ...
    def crash(self, error: Exception) -> None: ...


def timed_out(awaited: str, timeouts: Timeouts, setting: str) -> Failure:
    return Failure(Code.TIMEOUT, f"{awaited} within {getattr(timeouts, setting):g} s (timeouts.{setting})")


class Deadlines(Struct, Timed, eq=False):
    _timers: Timers
    _watched: Watched | None
    # While this is set no timeout runs, since a silence is not the upstream's fault when we are not reading.
    paused: bool = False
    _stalled_s: float = 0.0  # How long our loop had stood still, in all, when the alarm was set.

    def watch(self) -> None:
        """Sets the alarm. Call it whenever the next deadline may have come nearer."""
        self._stalled_s = self._timers.stalled_s
        if self._watched is None or self.paused:
            self._timers.clear_alarm(self)
        else:
            self._timers.set_alarm(self, self._watched.deadline()[0])

    def close(self) -> None:
        self._watched = None
        self._timers.clear_alarm(self)

    def on_alarm(self, now: float) -> None:
        watched = self._watched
        assert watched is not None
        if now >= watched.deadline()[0]:
            watched.catch_up(now)
        when, setting = watched.deadline()
        stalled_s = self._timers.stalled_s - self._stalled_s
        self._stalled_s = self._timers.stalled_s
        if now < when or self._watched is None or self.paused:
            self.watch()
        elif stalled_s:
            # Our own loop stood still meanwhile, so the upstream gets that time back.
            self._timers.set_alarm(self, now + stalled_s)
        else:
            watched.on_timeout(setting)

    def crash(self, error: Exception) -> None:
        if self._watched is not None:
            self._watched.crash(error)
