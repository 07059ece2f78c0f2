"""The mode `smooth`: an even stream is coalesced, and a lump of text is sent in pieces, one per `max_wait`.

Text is counted in windows of `max_wait`, since one lump may come as many small reads. A window that brings far more
than those before it is a lump, and starts a backlog. From then on each window's text has a deadline, and goes out at
the slowest steady pace that meets them all. For a vendor that writes steadily behind a buffer, that is the vendor's own
pace, however the buffer cuts it up. While no lumps come, text is held for less and less time, until the backlog is
gone.
"""

import math
from collections import deque
from dataclasses import dataclass

from rawproxy.flush.backlog import Backlog, is_prose
from rawproxy.flush.coalesce import ASCII_PER_CHAR, Coalescer
from rawproxy.flush.flusher import Flusher
from rawproxy.llm.events import Event

# Amounts of text are in UTF-8 bytes, so that a CJK character counts for more than a letter.
SMALL_BYTES = 48  # A window of up to this many bytes, which is a few tokens, is never a lump.
LUMP_RATIO = 3  # A window is a lump if it exceeds the small size by this many times the biggest recent window.
FADE = 0.9  # With each window, the size that we remember as the biggest shrinks by this factor.
PAUSE_WINDOWS = 2.5  # After a pause of more than this many windows, the sizes of earlier windows are forgotten.
HEADROOM = 1.5  # A lump is spread over this many times the time that the vendor takes to write as much.
CATCH_UP = 0.25  # The lag shrinks by this many seconds in each second without a lump, so the pace rises by a third.
EASE = 1.3  # A piece differs from the one before by at most this factor, until a deadline is near.
# When the backlog is larger than this, it is cut to half this size at once, since nobody can be reading that fast.
MAX_HELD = 256 * 1024


@dataclass(slots=True)
class _Window:
    start: float
    span: float = 0  # The time since the start of the window before.
    amount: int = 0
    lump: bool = False
    upto: int = 0  # The backlog's count of characters at this window's end.
    deadline: float = 0


class _Rhythm:
    """Tracks how the vendor's text has been arriving, and from that sets `lag`, the time for which text may be held."""

    __slots__ = ("_max_lag", "_pace", "_small", "_usual", "_wait", "calm", "lag", "window")

    def __init__(self, small: int, wait: float, max_lag: float) -> None:
        self.window = _Window(-math.inf)
        self.lag = 0.0
        self.calm = 0.0  # For how long text has come with no lump, in units of `max_lag`.
        self._small = small
        self._wait = wait
        self._max_lag = max_lag
        self._usual = 0.0  # The size of the biggest recent window.
        self._pace = 0.0  # The vendor's bytes a second, before this window.

    def note(self, amount: int, now: float) -> _Window:
        # A window ends at 80% of its length, since the timer for batched reads may fire a little early.
        if now >= self.window.start + 0.8 * self._wait:
            self._next_window(now)
        window = self.window
        window.amount += amount
        if window.amount > self._small + LUMP_RATIO * self._usual:
            window.lump = True
            wanted = HEADROOM * window.amount / self._pace if self._pace else math.inf
            # The lag stays one window under `max_lag`, since text from batched reads has already waited for up to a
            # window.
            self.lag = max(self.lag, min(wanted, self._max_lag - self._wait))
        return window

    def _next_window(self, now: float) -> None:
        last = self.window
        span = now - last.start
        self.calm = 0 if last.lump else self.calm + min(last.span, self._wait) / self._max_lag
        if not last.lump:
            self.lag = max(0, self.lag - last.span * CATCH_UP)
        self._usual = max(last.amount, self._usual * FADE) if span <= PAUSE_WINDOWS * self._wait else 0
        self._pace = (self._pace + last.amount / self._max_lag) * math.exp(-span / self._max_lag)
        self.window = _Window(now, min(span, self._max_lag))


class Smoother(Flusher):
    __slots__ = (
        "_backlog",
        "_coalescer",
        "_first_lump",
        "_piece",
        "_rhythm",
        "_since_lump",
        "_wait",
        "_waiting_windows",
        "ticking",
    )

    def __init__(self, max_chars: int, max_wait: float, max_lag: float) -> None:
        super().__init__()
        # Whether reads are batched. If so, text has already waited its `max_wait`, and is not coalesced further.
        self.ticking = False
        self._wait = min(max_wait, max_lag)
        self._coalescer = Coalescer(max_chars, self._wait)
        self._rhythm = _Rhythm(max(SMALL_BYTES, max_chars * ASCII_PER_CHAR), self._wait, max_lag)
        self._backlog = Backlog()
        self._waiting_windows: deque[_Window] = deque()  # These are the windows whose text is in the backlog.
        self._piece = 0.0  # The size of the last piece that was sent, or 0 without a backlog.
        self._first_lump: float | None = None  # When the stream's first lump came.
        # Twice the bytes that have followed the first lump, minus the lump's own. See `_was_only_fast`.
        self._since_lump = 0

    @property
    def held_bytes(self) -> int:
        return self._backlog.size

    def push(self, events: list[Event], now: float) -> list[Event]:
        amount = sum(len(event.text.encode(errors="replace")) for event in events if is_prose(event))
        window = self._rhythm.note(amount, now) if amount else None
        if not self._backlog.size and not (window and window.lump and self._rhythm.lag):
            return self._pass(events, now)
        if self._rhythm.calm > 1 and not self._backlog.size:
            # The stream has long had no lumps, so `_was_only_fast` treats the next lump as a first one.
            self._first_lump = None
        for event in self._coalescer.drain(now) + events:
            self._backlog.add(event)
        if window:
            self._set_deadline(window)
            if self._was_only_fast(amount, now):
                self._rhythm.lag = 0
                window.lump = False
                return self.drain(now)
        if self._backlog.size > MAX_HELD:
            return self._release(self._backlog.size - MAX_HELD // 2, now)
        self.due = self.written_at + self._wait
        return self.poll(now) if now >= self.due else []

    def poll(self, now: float) -> list[Event]:
        if not self._backlog.size:
            return self._sent(self._coalescer.poll(now))
        self._piece = max(1, self._piece / EASE, *(self._share(window, now) for window in self._waiting_windows))
        return self._release(math.ceil(self._piece), now)

    def drain(self, now: float) -> list[Event]:
        return self._release(self._backlog.size, now) if self._backlog.size else self._sent(self._coalescer.drain(now))

    def _share(self, window: _Window, now: float) -> float:
        """Returns how big this piece has to be, for the text up to this window's end to be out by its deadline."""
        left = window.deadline - now
        share = (window.upto - self._backlog.taken) * (self._wait / max(left, self._wait))
        can_wait = self._piece and left > max(window.deadline - window.start, 2 * self._wait) / 2
        return min(share, self._piece * EASE + 1) if can_wait else share

    def _pass(self, events: list[Event], now: float) -> list[Event]:
        events = self._coalescer.push(events, now)
        return self._sent(events + self._coalescer.drain(now) if self.ticking else events)

    def _sent(self, events: list[Event]) -> list[Event]:
        self._backlog.note_sent(events)
        self.due = self._coalescer.due
        self.written_at = self._coalescer.written_at
        return events

    def _set_deadline(self, window: _Window) -> None:
        window.upto = self._backlog.added
        window.deadline = window.start + self._rhythm.lag
        if not self._waiting_windows or self._waiting_windows[-1] is not window:
            self._waiting_windows.append(window)

    def _was_only_fast(self, amount: int, now: float) -> bool:
        """Counts `amount` new bytes, and returns whether the first lump was only the start of a fast stream.

        It was if about as much text again followed it without a pause.
        """
        window = self._rhythm.window
        if self._first_lump is None:
            self._first_lump = window.start
            self._since_lump = -window.amount
            return False
        age = (now - self._first_lump) / self._wait
        self._since_lump += -amount if age < 0.5 else 2 * amount
        return age <= PAUSE_WINDOWS and self._since_lump >= 0

    def _release(self, chars: int, now: float) -> list[Event]:
        events = self._backlog.take(chars)
        while self._waiting_windows and self._waiting_windows[0].upto <= self._backlog.taken:
            self._waiting_windows.popleft()
        self.written_at = self._coalescer.written_at = now
        self.due = now + self._wait
        if not self._backlog.size:
            self.due = math.inf
            self._piece = 0
        return events
