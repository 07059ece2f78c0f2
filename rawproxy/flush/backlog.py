"""A queue of events that wait to be sent, from which text is taken a few characters at a time."""

from collections import deque
from typing import TypeGuard

from msgspec.structs import replace

from rawproxy.flush.graphemes import ends_in_half_flag, next_boundary
from rawproxy.llm.events import Channel, Delta, Event, Frame

EVENT_SIZE = 256  # This is roughly the memory that an event takes besides its text.


def is_prose(event: Event) -> TypeGuard[Delta]:
    """Returns whether the event is text that a person reads as it comes.

    A tool's arguments are not: a program reads them, and pacing would only delay it.
    """
    return isinstance(event, Delta) and event.channel is not Channel.ARGUMENTS


class Backlog:
    __slots__ = ("_events", "_half_flag", "_tail", "added", "size", "taken")

    def __init__(self) -> None:
        self.added = 0  # `added` and `taken` count the characters of prose that have ever entered and left the backlog.
        self.taken = 0
        self.size = 0  # The size of all that is held, in characters or bytes.
        self._events: deque[Event] = deque()
        # Text that is yet to be appended to the last event. Appending it in each `add` would take quadratic time.
        self._tail: list[str] = []
        self._half_flag = False  # Whether the text sent so far ends between the two letters of a flag emoji.

    def add(self, event: Event) -> None:
        last = self._events[-1] if self._events else None
        if is_prose(event):
            self.added += len(event.text)
        if isinstance(event, Delta) and isinstance(last, Delta) and _same_run(last, event):
            self.size += _size(event) - _size(last) + len(last.text)
            self._tail.append(event.text)
            last.envelope = event.envelope
        else:
            self._join_tail()
            self._events.append(event)
            self.size += _size(event)

    def take(self, chars: int) -> list[Event]:
        """Removes and returns `chars` characters of prose, rounded up to the end of a grapheme.

        Other events that come before that text, or just after it, are returned too.
        """
        self._join_tail()
        events = self._events
        out: list[Event] = []
        while events and (chars > 0 or not is_prose(events[0])):
            event = events[0]
            if is_prose(event):
                cut = next_boundary(event.text, chars, self._half_flag)
                chars -= cut
                self.taken += cut
                if cut < len(event.text):
                    out.append(replace(event, text=event.text[:cut]))
                    event.text = event.text[cut:]
                    self.size -= cut
                    break
            out.append(events.popleft())
            self.size -= _size(event)
        self.note_sent(out)
        return out

    def note_sent(self, events: list[Event]) -> None:
        """Notes whether the text ends halfway through a flag emoji. Call it for text that skipped the backlog too."""
        for event in events:
            if isinstance(event, Delta):
                self._half_flag = ends_in_half_flag(event.text, self._half_flag)

    def _join_tail(self) -> None:
        if self._tail:
            last = self._events[-1]
            assert isinstance(last, Delta)
            last.text += "".join(self._tail)
            self._tail.clear()


def _same_run(first: Delta, second: Delta) -> bool:
    return first.channel is second.channel and first.block == second.block


def _size(event: Event) -> int:
    if isinstance(event, Delta):
        return EVENT_SIZE + len(event.text) + sum(map(len, event.envelope or ()))
    return EVENT_SIZE + len(event.data if isinstance(event, Frame) else repr(event))
