"""Batched reads: when each streamed response is read.

Read on arrival, each token costs a wake-up with cold caches. So once a worker has several streams, the loop stops
watching their sockets. Tokens wait in the kernel, and many streams are read in one go:

- A slow stream is *polled*: twice in each `max_wait`, the kernel is asked which of them have something.
- A fast one is *on the tick*: it is read once in each `max_wait` without asking, so tokens share a read and a write.

A *window* is one `max_wait`. From time to time a stream's pace is *reviewed*, and it may then change its mode.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto

from rawproxy.net.connection import BATCHING, READ_BYTES, Connection
from rawproxy.net.poller import Poller
from rawproxy.net.timers import ALARM_STEP_S, Timers
from rawproxy.pump import Lane, StreamStats

# With `tick: auto`, each mode begins at one threshold and ends at a lower one, so that a stream does not flap.
MANY_STREAMS = 8  # Polling begins when the worker has this many streams.
FEW_STREAMS = 4
BUSY_STREAMS = 32  # The tick begins when the worker has this many fast streams.
CALM_STREAMS = 16
FAST_EVENTS = 1.5  # A stream is fast from this many events in a window.
SLOW_EVENTS = 1.25

POLL_WINDOWS = 0.45  # The time between polls, in windows. We promise half a window, and timers run late.
# A stream is first reviewed after this many windows. The interval doubles while its mode stays the same.
FIRST_WINDOWS = 3
MOST_WINDOWS = 24
# With this many streams, a review also waits for a few events, so that reviews stay a small part of the cost.
CROWD_STREAMS = 64
EVENTS_PER_WINDOW_OF_REVIEW = 2
# The most streams that are read in one go. That is about 2 ms of work, after which other sockets get their turn.
BATCH_STREAMS = 128
MAX_EMPTY_READS = 3
# A read larger than this probably filled the buffer, so more may be waiting. The margin allows for TLS's overhead.
FULL_READ_BYTES = READ_BYTES * 7 // 8


class ReadMode(Enum):
    ON_ARRIVAL = auto()
    POLLED = auto()
    ON_THE_TICK = auto()
    CLOSED = auto()


class BatchedReads:
    """One stream, which moves between the modes by its pace and the worker's load."""

    __slots__ = (
        "_empty_reads",
        "_events_at_empty_read",
        "_events_at_review",
        "_fast",
        "_review_at",
        "_review_events",
        "_reviewed_at",
        "_schedule",
        "_tick",
        "_window",
        "_windows",
        "batcher",
        "connection",
        "lane",
        "mode",
        "stats",
    )

    def __init__(
        self, batcher: "Batcher", connection: Connection, stats: StreamStats, tick: str, window: float
    ) -> None:
        """`tick` is `auto`, `always` or `never`."""
        self.batcher = batcher
        self.connection = connection
        self.stats = stats
        self.mode = ReadMode.ON_ARRIVAL
        self.lane: Lane | None = None  # While the stream has a lane, the pump makes its reads.
        self._tick = tick
        self._window = window
        self._schedule: _Polls | _Ticks | None = None
        self._fast = False
        self._empty_reads = 0
        self._events_at_empty_read = 0
        self._plan_review(FIRST_WINDOWS, batcher.timers.now())
        if tick != "never":
            batcher.streams += 1

    def on_read(self, data: bytes, now: float) -> None:
        """Deals with bytes that were read by anything but the pump."""
        raise NotImplementedError

    def on_batching(self, active: bool, now: float) -> None:
        """Called when batching begins or ends. Batched text has waited in the kernel, and should not be held again."""

    def crash(self, error: Exception) -> None:
        self.connection.crash(error)

    def set_lane(self, lane: Lane) -> None:
        self.lane = lane
        lane.review_at = self._review_at
        lane.review_frames = self._review_events

    def note_events(self, now: float) -> None:
        """Called when the slow path has read events. Reviews the pace if that is due and the stream is not batched."""
        if self.mode is ReadMode.ON_ARRIVAL and (now >= self._review_at or self._tick == "always"):
            self._review(now)

    def after_read(self, data: bytes | None, now: float) -> None:
        """Changes the mode if a read calls for that. `data` is None if the pump has forwarded it."""
        if self._schedule is None:
            return
        if data == b"":
            self._note_empty_read(now)
        elif data is not None and len(data) > FULL_READ_BYTES:
            self._switch(ReadMode.ON_ARRIVAL, now)
        elif now >= self._review_at and self.stats.frames >= self._review_events:
            self._review(now)

    def catch_up(self) -> None:
        """Reads any bytes that wait in the kernel for the next batch, so that the stream is not mistaken for silent."""
        if self._schedule is not None:
            streams = {self.connection.descriptor: self}
            self.batcher.read(streams, streams)

    def stop_batching(self) -> None:
        self._switch(ReadMode.ON_ARRIVAL, self.batcher.timers.now())

    def close(self) -> None:
        self._leave_schedule()
        self._set_fast(False)
        if self._tick != "never":
            self.batcher.streams -= 1
        self._tick = "never"
        self.mode = ReadMode.CLOSED

    def _note_empty_read(self, now: float) -> None:
        if self.mode is not ReadMode.ON_THE_TICK:
            return
        follows_another = self.stats.frames == self._events_at_empty_read
        self._empty_reads = self._empty_reads + 1 if follows_another else 1
        self._events_at_empty_read = self.stats.frames
        if self._empty_reads >= MAX_EMPTY_READS:
            self._set_fast(False)
            self._switch(self._mode_when_slow(), now)

    def _review(self, now: float) -> None:
        if self._tick == "never":
            return
        windows = (now - self._reviewed_at) / self._window
        events = self.stats.frames - self._events_at_review
        self._set_fast(events >= windows * (SLOW_EVENTS if self._fast else FAST_EVENTS))
        self._plan_review(FIRST_WINDOWS if self._schedule is None else min(2 * self._windows, MOST_WINDOWS), now)
        if self._schedule is None and not self.connection.is_reading():
            return  # The connection is paused for backpressure, so it is not batched: a batch would read it regardless.
        busy = self.batcher.fast_streams >= (CALM_STREAMS if self.mode is ReadMode.ON_THE_TICK else BUSY_STREAMS)
        ticks = self._tick == "always" or (self._fast and busy)
        self._switch(ReadMode.ON_THE_TICK if ticks else self._mode_when_slow(), now)

    def _plan_review(self, windows: int, now: float) -> None:
        self._windows = windows
        self._reviewed_at = now
        self._events_at_review = self._review_events = self.stats.frames
        self._review_at = math.inf if self._tick == "never" else now + windows * self._window
        if self.batcher.streams >= CROWD_STREAMS:
            self._review_events += windows * EVENTS_PER_WINDOW_OF_REVIEW
        if self.lane is not None:
            self.set_lane(self.lane)

    def _mode_when_slow(self) -> ReadMode:
        many = self.batcher.streams >= (MANY_STREAMS if self._schedule is None else FEW_STREAMS)
        return ReadMode.POLLED if many else ReadMode.ON_ARRIVAL

    def _set_fast(self, fast: bool) -> None:
        if fast != self._fast:
            self.batcher.fast_streams += 1 if fast else -1
            self._fast = fast

    def _switch(self, mode: ReadMode, now: float) -> None:
        if self.mode in (mode, ReadMode.CLOSED):
            return
        was_batched = self._schedule is not None
        self._leave_schedule()
        self._schedule = self.batcher.join(self, mode, self._window)
        batched = self._schedule is not None
        self.mode = mode if batched else ReadMode.ON_ARRIVAL
        self._empty_reads = 0
        self._plan_review(FIRST_WINDOWS, now)
        if batched != was_batched:
            self.connection.set_paused(BATCHING, batched)
            self.on_batching(batched, now)

    def _leave_schedule(self) -> None:
        if self._schedule is not None:
            self._schedule.remove(self.connection.descriptor)
            self._schedule = None


class Batcher:
    """One worker's streams, and the schedules on which they are read."""

    def __init__(self, timers: Timers) -> None:
        self.timers = timers
        self.streams = 0  # The number of streams that may be batched.
        self.fast_streams = 0
        self.schedules: dict[tuple[ReadMode, float], _Polls | _Ticks] = {}  # Each removes itself once it is empty.

    @property
    def on_the_tick(self) -> int:
        return sum(len(each.slot_of) for each in list(self.schedules.values()) if isinstance(each, _Ticks))

    def join(self, stream: BatchedReads, mode: ReadMode, window: float) -> "_Polls | _Ticks | None":
        """Puts a stream on the schedule for its mode.

        Returns the schedule, or None if the stream is read on arrival.
        """
        if mode is ReadMode.ON_ARRIVAL:
            return None
        try:
            if (mode, window) not in self.schedules:
                self.schedules[mode, window] = (_Polls if mode is ReadMode.POLLED else _Ticks)(self, window)
            self.schedules[mode, window].add(stream.connection.descriptor, stream)
        except OSError:
            return None  # The kernel cannot watch another socket, so the stream stays read on arrival.
        return self.schedules[mode, window]

    def read(self, descriptors: Iterable[int], streams: Mapping[int, BatchedReads]) -> None:
        """Reads each of these streams once. The pump takes those that have a lane, which is nearly all."""
        now = self.timers.now()
        if others := self.timers.lanes.run(descriptors, now):
            self._read_without_pump([streams[each] for each in others if each in streams], now)

    def _read_without_pump(self, streams: list[BatchedReads], now: float) -> None:
        reads = [(stream, stream.connection.read_for_batch()) for stream in streams]
        with self.timers.held_writes:
            for stream, data in reads:
                try:
                    if data is None:
                        stream.stop_batching()
                        continue
                    if data:
                        stream.on_read(data, now)
                    stream.after_read(data, now)
                except Exception as error:
                    stream.crash(error)


def _next_due(due: float, period: float, now: float) -> float:
    """Returns when the next round is due.

    Lost time is not made up. Under overload the period stretches, so each read gets bigger and cheaper.
    """
    return (due if due > now - ALARM_STEP_S else now - ALARM_STEP_S) + period


def _call_at(due: float, callback: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(max(due - time.monotonic(), 0), callback)


class _Polls:
    """The polled streams that have the same window."""

    def __init__(self, batcher: Batcher, window: float) -> None:
        self._batcher = batcher
        self._window = window
        # The period is at least a millisecond, since the loop would spin on less.
        self._period = max(window * POLL_WINDOWS, 0.001)
        self._poller: Poller[BatchedReads] = Poller()
        self._call_later = asyncio.get_running_loop().call_later
        self._due = time.monotonic() + self._period
        self._call_later(self._period, self._start_round)

    def add(self, descriptor: int, stream: BatchedReads) -> None:
        self._poller.watch(descriptor, stream)

    def remove(self, descriptor: int) -> None:
        self._poller.forget(descriptor)

    def _start_round(self) -> None:
        """Reads the streams that have data. The code is flat, since with few streams, calls are much of the cost."""
        streams = self._poller.watchers
        if not streams:
            del self._batcher.schedules[ReadMode.POLLED, self._window]
            self._poller.close()
            return
        ready = dict(self._poller.ready(len(streams)))
        now = time.monotonic()
        self._due = _next_due(self._due, self._period, now)
        if len(ready) > BATCH_STREAMS:
            self._continue_round(list(ready))
            return
        self._call_later(self._due - now, self._start_round)
        if ready:
            self._batcher.read(ready, streams)

    def _continue_round(self, descriptors: list[int]) -> None:
        """Reads one batch of a large round, and lets other sockets have their turn before the next."""
        if len(descriptors) > BATCH_STREAMS:
            self._call_later(0, self._continue_round, descriptors[BATCH_STREAMS:])
        else:
            _call_at(self._due, self._start_round)
        self._batcher.read(descriptors[:BATCH_STREAMS], self._poller.watchers)


Slot = dict[int, BatchedReads]  # The streams that are read together, by descriptor.


class _Ticks:
    """The streams on the tick that have the same window. They are read in slots, each at its own time."""

    def __init__(self, batcher: Batcher, window: float) -> None:
        self.slot_of: dict[int, Slot] = {}
        self._batcher = batcher
        self._window = window
        self._slots: deque[tuple[float, Slot]] = deque()  # Each slot with the time when it is due, soonest first.
        _call_at(time.monotonic() + window, self._run)

    def add(self, descriptor: int, stream: BatchedReads) -> None:
        """Adds a stream to the fullest slot that has room, since each slot costs a wake-up."""
        slot = max((slot for _, slot in self._slots if len(slot) < BATCH_STREAMS), key=len, default=None)
        if slot is None:
            slot = {}
            self._slots.append((time.monotonic() + self._window, slot))
        slot[descriptor] = stream
        self.slot_of[descriptor] = slot

    def remove(self, descriptor: int) -> None:
        del self.slot_of.pop(descriptor)[descriptor]

    def _run(self) -> None:
        due, slot = self._slots.popleft()
        if slot:
            self._slots.append((_next_due(due, self._window, time.monotonic()), slot))
        if self._slots:
            _call_at(self._slots[0][0], self._run)
        else:
            del self._batcher.schedules[ReadMode.ON_THE_TICK, self._window]
        self._batcher.read(list(slot), slot)
