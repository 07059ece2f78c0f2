"""What every flush mode has in common. By itself it is the mode `off`."""

import math

from rawproxy.llm.events import Delta, Event


class Flusher:
    """Events go in and come out in the same order, End and Failure among them. Only deltas are merged or split."""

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
        """Returns all that is held."""
        return []


def merge_into(held: list[Event], delta: Delta) -> None:
    """Appends a delta, or joins it to the last one if that is of the same block.

    The joined delta takes the later envelope (the frame's bytes around the text), since that may hold a counter.
    """
    last = held[-1] if held else None
    if isinstance(last, Delta) and last.channel is delta.channel and last.block == delta.block:
        last.text += delta.text
        last.envelope = delta.envelope
    else:
        held.append(delta)
