"""Batched reads: when each streamed response is read.

On arrival, each token costs a wake-up with cold caches. So once a worker has several streams, the loop stops watching
their sockets. Tokens wait in the kernel, and many streams are read in one go:

- A slow stream is polled: twice per `max_wait` the kernel says which have something.
- A fast one is on the tick: it is read once per `max_wait` without asking, and its tokens share a read and a write.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from rawproxy.net.connection import BATCHING, READ_BYTES, Connection
from rawproxy.net.poller import Poller
from rawproxy.net.timers import ALARM_STEP_S, Timers

# Each of these pairs is where `tick: auto` begins to do something, and where it ends.
MANY_STREAMS, FEW_STREAMS = 8, 4  # polling
BUSY_STREAMS, CALM_STREAMS = 32, 16  # the tick; fast streams only
FAST_EVENTS, SLOW_EVENTS = 1.5, 1.25  # calling a stream fast; in a window of `max_wait`

POLL_WINDOWS = 0.45  # the promise is a half, and timers are late
FIRST_WINDOWS, MOST_WINDOWS = 3, 24  # from one look at a stream's pace to the next; it doubles while nothing changes
BATCH_STREAMS = 128  # about 2 ms of work, after which other sockets get their turn
MAX_EMPTY_READS = 3
FULL_READ_BYTES = READ_BYTES * 7 // 8  # more may be waiting; TLS has taken its share


class ReadMode(Enum):
    ON_ARRIVAL = auto()
    POLLED = auto()
    ON_THE_TICK = auto()
    CLOSED = auto()


class BatchedReads:
    """One stream, which moves between the modes by its pace and the worker's load."""

    __slots__ = (
        "_batcher",
        "_empty_reads",
        "_events_when_empty",
        "_events_when_judged",
        "_fast",
        "_judged_at",
        "_schedule",
        "_tick",
        "_window",
        "_windows",
        "connection",
        "events",
        "judge_at",
        "mode",
    )

    def __init__(self, batcher: "Batcher[Any]", connection: Connection, tick: str, max_wait: float) -> None:
        self.connection = connection
        self.mode = ReadMode.ON_ARRIVAL
        self.events = 0
        self._batcher = batcher
        self._tick = tick  # auto, always or never
        self._window = max_wait
        self._schedule: _Polls | _Ticks | None = None
        self._fast = False
        self._empty_reads = self._events_when_empty = 0
        self._judge_after(FIRST_WINDOWS, batcher.timers.now())
        batcher.streams += tick != "never"

    def on_batching(self, active: bool, now: float) -> None:
        """While reads are batched, write at once all that each brings. Text that is held must go first."""

    def crash(self, error: Exception) -> None:
        self.connection.crash(error)

    def on_arrival(self, data: bytes) -> None:
        self._batcher.move([(self, data)], self._batcher.timers.now())

    def note_events(self, count: int, now: float) -> None:
        self.events += count
        if self.mode is ReadMode.ON_ARRIVAL and (now >= self.judge_at or self._tick == "always"):
            self._judge(now)

    def catch_up(self) -> None:
        """Reads what waits in the kernel for the next batch, which is no silence."""
        if self._schedule is not None:
            self._batcher.read([self])

    def stop_batching(self) -> None:
        self._switch(ReadMode.ON_ARRIVAL, self._batcher.timers.now())

    def close(self) -> None:
        self._leave_schedule()
        self._set_fast(False)
        self._batcher.streams -= self._tick != "never"
        self.mode, self._tick = ReadMode.CLOSED, "never"

    def after_odd_read(self, data: bytes | None, now: float) -> None:
        """The read was empty, full or the last, or it is time to look at the pace."""
        if self._schedule is None:
            return
        if data is None or len(data) > FULL_READ_BYTES:
            self._switch(ReadMode.ON_ARRIVAL, now)
        elif data:
            self._judge(now)
        elif self.mode is ReadMode.ON_THE_TICK:
            self._empty_reads = self._empty_reads + 1 if self.events == self._events_when_empty else 1
            self._events_when_empty = self.events
            if self._empty_reads >= MAX_EMPTY_READS:
                self._set_fast(False)
                self._switch(self._mode_when_slow(), now)

    def _judge(self, now: float) -> None:
        if self._tick == "never":
            return
        windows = (now - self._judged_at) / self._window
        self._set_fast(self.events - self._events_when_judged >= windows * (SLOW_EVENTS if self._fast else FAST_EVENTS))
        self._judge_after(FIRST_WINDOWS if self._schedule is None else min(2 * self._windows, MOST_WINDOWS), now)
        busy = self._batcher.fast_streams >= (CALM_STREAMS if self.mode is ReadMode.ON_THE_TICK else BUSY_STREAMS)
        if self._schedule is not None or self.connection.is_reading():
            ticks = self._tick == "always" or (self._fast and busy)
            self._switch(ReadMode.ON_THE_TICK if ticks else self._mode_when_slow(), now)

    def _judge_after(self, windows: int, now: float) -> None:
        self._windows, self._judged_at, self._events_when_judged = windows, now, self.events
        self.judge_at = math.inf if self._tick == "never" else now + windows * self._window

    def _mode_when_slow(self) -> ReadMode:
        many = self._batcher.streams >= (MANY_STREAMS if self._schedule is None else FEW_STREAMS)
        return ReadMode.POLLED if many else ReadMode.ON_ARRIVAL

    def _set_fast(self, fast: bool) -> None:
        self._batcher.fast_streams += fast - self._fast
        self._fast = fast

    def _switch(self, mode: ReadMode, now: float) -> None:
        if self.mode in (mode, ReadMode.CLOSED):
            return
        was_batched = self._schedule is not None
        self._leave_schedule()
        self._schedule = self._batcher.join(self, mode, self._window)
        batched = self._schedule is not None
        self.mode, self._empty_reads = mode if batched else ReadMode.ON_ARRIVAL, 0
        self._judge_after(FIRST_WINDOWS, now)
        if batched != was_batched:
            self.connection.set_paused(BATCHING, batched)
            self.on_batching(batched, now)

    def _leave_schedule(self) -> None:
        if self._schedule is not None:
            self._schedule.remove(self)
            self._schedule = None


Stream = TypeVar("Stream", bound=BatchedReads)


class Batcher(Generic[Stream]):
    """One worker's streams. It reads them, and gives what has come to `move`."""

    def __init__(self, timers: Timers, move: Callable[[list[tuple[Stream, bytes]], float], None]) -> None:
        self.timers = timers
        self.move = move
        self.streams = 0  # that may be batched
        self.fast_streams = 0  # of those
        self.schedules: dict[tuple[ReadMode, float], _Polls | _Ticks] = {}  # each takes itself out once it is empty

    @property
    def on_the_tick(self) -> int:
        return sum(len(each.slot_of) for each in list(self.schedules.values()) if isinstance(each, _Ticks))

    def join(self, stream: Stream, mode: ReadMode, window: float) -> "_Polls | _Ticks | None":
        if mode is ReadMode.ON_ARRIVAL:
            return None
        try:
            if (mode, window) not in self.schedules:
                self.schedules[mode, window] = (_Polls if mode is ReadMode.POLLED else _Ticks)(self, window)
            self.schedules[mode, window].add(stream)
        except OSError:
            return None  # the kernel has no room for more, and reading on arrival needs none
        return self.schedules[mode, window]

    def read(self, streams: Iterable[Stream]) -> None:
        now, reads, odd = self.timers.now(), [], []
        for stream in streams:
            data = stream.connection.read_for_batch()
            if data:
                reads.append((stream, data))
            if not data or now >= stream.judge_at or len(data) > FULL_READ_BYTES:
                odd.append((stream, data))
        with self.timers.held_writes:
            self.move(reads, now)
        for stream, data in odd:
            try:
                stream.after_odd_read(data, now)
            except Exception as error:
                stream.crash(error)


def _next_due(due: float, period: float) -> float:
    """Lost time is not made up: past saturation a period stretches, and each read gets bigger and cheaper."""
    return max(due, time.monotonic() - ALARM_STEP_S) + period


def _call_at(due: float, callback: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(max(due - time.monotonic(), 0), callback)


class _Polls:
    """The polled streams with one `max_wait`."""

    def __init__(self, batcher: Batcher[Any], window: float) -> None:
        self._batcher = batcher
        self._window = window
        self._period = max(window * POLL_WINDOWS, 0.001)  # the loop would spin on less
        self._poller: Poller[BatchedReads] = Poller()
        self._ready: list[tuple[int, int]] = []  # what is left of this round
        self._due = time.monotonic() + self._period
        _call_at(self._due, self._run)

    def add(self, stream: BatchedReads) -> None:
        self._poller.watch(stream.connection.descriptor, stream)

    def remove(self, stream: BatchedReads) -> None:
        self._poller.forget(stream.connection.descriptor)

    def _run(self) -> None:
        streams = self._poller.watchers
        if not streams:
            del self._batcher.schedules[ReadMode.POLLED, self._window]
            self._poller.close()
            return
        if not self._ready:
            self._ready, self._due = self._poller.ready(), _next_due(self._due, self._period)
        batch, self._ready = self._ready[:BATCH_STREAMS], self._ready[BATCH_STREAMS:]
        _call_at(0 if self._ready else self._due, self._run)
        if batch:
            self._batcher.read([streams[descriptor] for descriptor, _ in batch if descriptor in streams])


class _Ticks:
    """The streams on the tick with one `max_wait`, in slots. A slot keeps its place in the period."""

    def __init__(self, batcher: Batcher[Any], window: float) -> None:
        self.slot_of: dict[BatchedReads, dict[BatchedReads, None]] = {}
        self._batcher = batcher
        self._window = window
        self._slots: deque[tuple[float, dict[BatchedReads, None]]] = deque()  # with when each is due, soonest first
        _call_at(time.monotonic() + window, self._run)

    def add(self, stream: BatchedReads) -> None:
        """To the fullest slot with room, since each slot costs a wake-up."""
        slot = max((slot for _, slot in self._slots if len(slot) < BATCH_STREAMS), key=len, default=None)
        if slot is None:
            slot = {}
            self._slots.append((time.monotonic() + self._window, slot))
        slot[stream] = None
        self.slot_of[stream] = slot

    def remove(self, stream: BatchedReads) -> None:
        del self.slot_of.pop(stream)[stream]

    def _run(self) -> None:
        due, slot = self._slots.popleft()
        if slot:
            self._slots.append((_next_due(due, self._window), slot))
        if self._slots:
            _call_at(self._slots[0][0], self._run)
        else:
            del self._batcher.schedules[ReadMode.ON_THE_TICK, self._window]
        self._batcher.read(slot)
