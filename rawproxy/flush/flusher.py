"""The base class of the flush modes. Used by itself, it is the mode `off`, which holds nothing back."""

import math

from rawproxy.llm.events import Delta, Event


class Flusher:
    """Decides when events are sent. All keep their order, even End and Failure, and only deltas are merged or split."""

    __slots__ = ("due", "written_at")

    def __init__(self) -> None:
        self.due = math.inf  # When `poll` next has something to return.
        self.written_at = -math.inf  # When text last went out.

    def push(self, events: list[Event], now: float) -> list[Event]:
        """Takes what one read brought, and returns what to send now."""
        return events

    def poll(self, now: float) -> list[Event]:
        """Returns what to send, now that `due` has come."""
        return self.drain(now)

    def drain(self, now: float) -> list[Event]:
        """Removes and returns all the events that are held."""
        return []


def merge_into(held: list[Event], delta: Delta) -> None:
    """Appends a delta, or joins it to the last one if that is of the same block.

    The joined delta takes the later envelope (the frame's bytes around the text), since that may hold a counter.
    """
    last = held[-1] if held else None
    if type(last) is Delta and last.channel is delta.channel and last.block == delta.block:
        last.text += delta.text
        last.envelope = delta.envelope
    else:
        held.append(delta)
