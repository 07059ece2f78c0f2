"""Measures a timeline's rhythm: gaps, lumps, buffer-sized reads and waits for an ACK. It passes no judgement."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from rawproxy.tools.probe.timeline import Read, Timeline

AT_ONCE_S = 0.05  # A reader sees whatever comes within this time as one piece.
PAUSE_S = 0.2  # A shorter wait is not felt as a pause.
LUMP_BYTES = 30  # The least text that counts as a lump. It is about five words, or ten Chinese characters.
ONE_WRITE_S = 0.004  # Reads this close together are one write that the network has cut up.
BUFFER_SIZES = (65536, 32768, 16384, 8192, 4096, 2048, 1024)
# The range of waits that a delayed ACK can cause: from the shortest timer, to the longest plus a round trip.
ACK_WAITS_S = (0.035, 0.45)
# Chance alone gives a count this many standard deviations from the mean in about one stream in a thousand.
CHANCE_SIGMAS = 3.2


@dataclass(frozen=True, slots=True)
class Piece:
    """Text that appears at one moment."""

    at: float
    wait: float  # The time since the piece before it, or else since the connection opened.
    chars: int
    text_bytes: int
    events: int


@dataclass(frozen=True, slots=True)
class Stalls:
    count: int
    wait: float


def pieces(timeline: Timeline, within_s: float = ONE_WRITE_S) -> list[Piece]:
    """Groups the reads that brought text into pieces, each spanning at most `within_s`.

    The span is counted from a piece's first read. Counted from the previous read, a fast stream would be one piece.
    """
    groups: list[list[Read]] = []
    for read in timeline.texts:
        if not groups or read.at - groups[-1][0].at > within_s:
            groups.append([])
        groups[-1].append(read)
    found = []
    last_at = timeline.connected_at or 0
    for group in groups:
        chars = sum(read.chars for read in group)
        text_bytes = sum(read.text_bytes for read in group)
        events = sum(read.events for read in group)
        found.append(Piece(group[0].at, group[0].at - last_at, chars, text_bytes, events))
        last_at = group[-1].at
    return found


def gaps(timeline: Timeline) -> list[float]:
    return [piece.wait for piece in pieces(timeline)[1:]]


def lumps(timeline: Timeline) -> list[Piece]:
    """Returns the large pieces that follow a noticeable wait. The first piece does not count."""
    return [
        piece for piece in pieces(timeline, AT_ONCE_S)[1:] if piece.wait >= PAUSE_S and piece.text_bytes >= LUMP_BYTES
    ]


def buffer_size(timeline: Timeline) -> int | None:
    """Returns the size of a buffer on the way, if most bursts of the body have that size and end in mid-event."""
    bursts: list[list[Read]] = []
    for read in timeline.reads:
        if not bursts or read.at - bursts[-1][-1].at > ONE_WRITE_S:
            bursts.append([])
        bursts[-1].append(read)
    # The first and last bursts are left out: the first shares its buffer with the head, and the last is a remainder.
    inner = bursts[1:-1]
    sizes = [sum(read.size for read in burst) for burst in inner if burst[-1].ends_in_event]
    for size in BUFFER_SIZES:
        # A burst may fall a little short of a multiple of the size, since the buffer also held chunk framing.
        full = sum(1 for seen in sizes if -seen % size <= size * 0.06)
        if full >= max(2, 0.7 * len(inner)):
            return size
    return None


def ack_stalls(timeline: Timeline) -> Stalls | None:
    """Returns the stalls that Nagle's algorithm caused, or None if there is no clear sign of it.

    The sign is waits of equal length that each end in several events, and that come only while we delay our ACKs.
    """
    waits = _waits(timeline)
    suspects = [wait for wait, read in waits if read.ack_delayed and _is_backlog(wait, read)]
    if not suspects:
        return None
    typical = median(suspects)
    alike = [read.ack_delayed for wait, read in waits if _is_backlog(wait, read) and abs(wait / typical - 1) <= 0.2]
    delayed = alike.count(True)
    chance = sum(1 for _, read in waits if read.ack_delayed) / len(waits)
    spread = math.sqrt(len(alike) * chance * (1 - chance))
    beyond_chance = delayed - len(alike) * chance > CHANCE_SIGMAS * spread > 0
    return Stalls(delayed, typical) if beyond_chance and delayed >= 0.8 * len(alike) else None


def timer_stalls(timeline: Timeline) -> Stalls | None:
    """Finds waits that last as long as a delayed-ACK timer and end in several events, whatever their cause."""
    waits = _waits(timeline)
    for least, most in ((0.038, 0.047), (0.195, 0.23)):
        alike = [wait for wait, read in waits if least <= wait <= most and read.events > 1]
        if len(alike) >= max(6, 0.4 * len(waits)):
            return Stalls(len(alike), median(alike))
    return None


def _waits(timeline: Timeline) -> list[tuple[float, Read]]:
    return [(read.at - before.at, read) for before, read in pairwise(timeline.reads) if before.chars and read.chars]


def _is_backlog(wait: float, read: Read) -> bool:
    return ACK_WAITS_S[0] <= wait <= ACK_WAITS_S[1] and read.events > 1
