"""The mode `coalesce`: text waits for a natural break, a few characters or a short time, whichever is first."""

import math

from rawproxy.flush.flusher import Flusher, merge_into
from rawproxy.llm.events import Delta, Event

# The characters that end a clause. They are listed by script: Latin and CJK, then Arabic and Urdu, Devanagari,
# Armenian, Greek, Ethiopic, Myanmar, Khmer, Tibetan and Thai.
BREAKS = frozenset(",.!?;:\n，。！？；：、…．｡､،؛؟۔।॥։\u037e።፣፤፧၊။។៕།๚๛")
ASCII_PER_CHAR = 4  # A character outside ASCII counts as this many letters, since a CJK character says about that much.


class Coalescer(Flusher):
    __slots__ = ("_held", "_max_wait", "_max_weight", "_weight")

    def __init__(self, max_chars: int, max_wait: float) -> None:
        super().__init__()
        self._max_weight = max_chars * ASCII_PER_CHAR
        self._max_wait = max_wait
        self._held: list[Event] = []
        self._weight = 0

    def push(self, events: list[Event], now: float) -> list[Event]:
        if not events:
            return events
        is_due = now >= self.written_at + self._max_wait
        for event in events:
            if type(event) is Delta:
                self._weight += _weight(event.text)
                is_due = is_due or event.text[-1:] in BREAKS
                merge_into(self._held, event)
            else:
                self._held.append(event)
                is_due = True
        if is_due or self._weight >= self._max_weight:
            return self.drain(now)
        self.due = self.written_at + self._max_wait
        return []

    def poll(self, now: float) -> list[Event]:
        # The write is dated when it was due, since a timer is always a little late. Otherwise the delays would add up,
        # until a slow stream was a whole `max_wait` behind.
        return self.drain(min(self.due, now))

    def drain(self, now: float) -> list[Event]:
        if self._weight:
            self.written_at = now
        held = self._held
        self._held = []
        self._weight = 0
        self.due = math.inf
        return held


def _weight(text: str) -> int:
    """Returns the text's length, with each character outside ASCII counted as several letters."""
    return len(text) * ASCII_PER_CHAR - len(text.encode("ascii", "ignore")) * (ASCII_PER_CHAR - 1)
