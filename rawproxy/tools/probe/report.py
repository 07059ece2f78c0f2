"""Shows results: as a timeline and findings for a terminal, or as JSON."""

import math
import re
import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from rawproxy.tools.probe import rhythm
from rawproxy.tools.probe.findings import Finding
from rawproxy.tools.probe.timeline import Ending, Timeline
from rawproxy.tools.probe.verdict import Result, Verdict
from rawproxy.tools.probe.wording import count, duration

BARS = " ▁▂▃▄▅▆▇█"
PLOT_ROWS = 3
# The shortest time that a column of the plot covers. With less, an even stream would look full of holes.
LEAST_COLUMN_S = 0.05
# The top of the plot stands for at least this many characters. With fewer, a few words would look like a lump.
LEAST_TOP_CHARS = 100
UNNOTICED_S = 0.1  # A reader does not notice a wait that is this short.
MARGIN = 10
BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "1;31", "1;32", "33", "36"

_ENDINGS = {
    Ending.PROPER: "ended properly",
    Ending.CLOSED: "closed",
    Ending.MISSING: "closed with no ending",
    Ending.BROKEN: "broke",
    Ending.UNREADABLE: "unreadable",
    Ending.ERROR: "ended in an error",
    Ending.LIMIT: "the probe stopped",
}


def as_json(results: list[Result], verdict: Verdict) -> dict[str, Any]:
    return asdict(verdict) | {"hops": [_hop_json(result) for result in results]}


def _hop_json(result: Result) -> dict[str, Any]:
    timeline = result.timeline
    return {
        "name": result.label,
        "status": timeline.status,
        "format": timeline.format,
        "ending": timeline.ending,
        **{f"{name.replace(' ', '_')}_s": at and round(at, 4) for name, at in _milestones(timeline).items()},
        "end_s": round(timeline.ended_at, 4),
        "chars": timeline.chars,
        "events": sum(read.events for read in timeline.reads),
        "heartbeats": sum(read.heartbeats for read in timeline.reads),
        "gap_s": _spread(rhythm.gaps(timeline)),
        "lump_chars": _spread([piece.chars for piece in rhythm.pieces(timeline)]),
        "findings": [asdict(finding) for finding in result.findings],
        "reads": [{"at_s": round(read.at, 4), "bytes": read.size, "chars": read.chars} for read in timeline.reads],
    }


def _milestones(timeline: Timeline) -> dict[str, float | None]:
    return {
        "connect": timeline.connected_at,
        "head": timeline.head_at,
        "first byte": next((read.at for read in timeline.reads), None),
        "first text": next((read.at for read in timeline.texts), None),
    }


def _spread(values: list[float]) -> dict[str, float] | None:
    ordered = sorted(values)
    shares = {"median": 0.5, "p95": 0.95, "max": 1}
    if not ordered:
        return None
    return {name: round(ordered[math.ceil(share * len(ordered)) - 1], 4) for name, share in shares.items()}


@dataclass(frozen=True, slots=True)
class Terminal:
    width: int = 80
    colour: bool = False

    def heading(self, number: int | None, label: str) -> str:
        return self._paint(f"Hop {number}  {label}" if number else label, BOLD)

    def hop(self, result: Result) -> str:
        timeline = result.timeline
        findings = [line for finding in result.findings for line in self._finding(finding)]
        if not result.faults and timeline.chars:
            findings[:0] = self._entry("clean", "Nothing holds the text back.", GREEN)
        blocks = [self._plot(timeline) if timeline.chars else [], self._figures(timeline), findings]
        return "".join("\n" + "\n".join(block) + "\n" for block in blocks if block)

    def verdict(self, verdict: Verdict) -> str:
        return self._paint("\n".join(_wrap(verdict.summary, self.width)), GREEN if verdict.clean else RED)

    def _plot(self, timeline: Timeline) -> list[str]:
        """Plots characters over time. Each column is as tall as the text that came during it."""
        column_s = max(timeline.ended_at / (self.width - MARGIN - 1), LEAST_COLUMN_S)
        columns = _columns(timeline, column_s)
        axis = ["─"] * len(columns)
        for read in timeline.reads:
            if read.heartbeats:
                axis[int(read.at / column_s)] = "♥"
        top = max(math.ceil(max(columns)), LEAST_TOP_CHARS)
        steps = len(BARS) - 1
        heights = [math.ceil(chars / top * PLOT_ROWS * steps) for chars in columns]
        lines = []
        for row, label in zip(range(PLOT_ROWS - 1, -1, -1), (f"{top:,}", "chars", ""), strict=True):
            bars = "".join(BARS[min(max(height - row * steps, 0), steps)] for height in heights).rstrip()
            lines.append(self._paint(f"{label:>{MARGIN - 2}} │", DIM) + self._paint(bars, CYAN))
        scale = "0" + duration(timeline.ended_at).rjust(len(columns) - 1) if len(columns) > 8 else ""
        lines.append(self._paint(f"{'└':>{MARGIN}}{''.join(axis)}", DIM))
        return [*lines, self._paint(" " * MARGIN + scale, DIM)] if scale else lines

    def _figures(self, timeline: Timeline) -> list[str]:
        times = [f"{name} {duration(at)}" for name, at in _milestones(timeline).items() if at is not None]
        rows = {"times": times}
        if timeline.format:
            events = count(sum(read.events for read in timeline.reads), f"{timeline.format} event")
            heartbeats = count(sum(read.heartbeats for read in timeline.reads), "heartbeat")
            rows["text"] = [count(timeline.chars, "character"), events, count(len(timeline.reads), "read"), heartbeats]
        if gaps := _spread(rhythm.gaps(timeline)):
            rows["gaps"] = [f"{name} {duration(gap)}" for name, gap in gaps.items()]
        if sizes := _spread([piece.chars for piece in rhythm.pieces(timeline)]):
            rows["sizes"] = [f"{name} {size:,}" for name, size in sizes.items()]
            rows["sizes"][-1] += " chars at once"
        if timeline.status:
            rows["end"] = [f"HTTP {timeline.status}", f"{_ENDINGS[timeline.ending]} at {duration(timeline.ended_at)}"]
        return [line for name, parts in rows.items() for line in self._entry(name, " · ".join(parts), DIM)]

    def _finding(self, finding: Finding) -> list[str]:
        label, style = ("FAULT", RED) if finding.fault else ("advice", YELLOW)
        return self._entry(label, f"{finding.summary} [{finding.id}]", style) + self._entry("mend", finding.mend, DIM)

    def _entry(self, label: str, text: str, style: str) -> list[str]:
        margin = self._paint(f"{label:>{MARGIN - 2}}", style) + "  "
        return [(" " * MARGIN if at else margin) + line for at, line in enumerate(_wrap(text, self.width - MARGIN))]

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.colour else text


def _columns(timeline: Timeline, column_s: float) -> list[float]:
    """Returns the number of characters in each column of the plot.

    A piece that follows a very short wait is spread over that wait. Otherwise some columns would catch one more piece
    than their neighbours, and an even stream would look rough.
    """
    columns = [0.0] * (int(timeline.ended_at / column_s) + 1)
    for piece in rhythm.pieces(timeline):
        end = piece.at / column_s
        span = piece.wait / column_s
        share = min(end % 1 / span, 1) if 0 < piece.wait <= UNNOTICED_S else 1
        columns[int(end)] += piece.chars * share
        columns[max(int(end) - 1, 0)] += piece.chars * (1 - share)
    return columns


def _wrap(text: str, width: int) -> list[str]:
    """Wraps text, but keeps a setting in backquotes on one line, so that it can be copied."""
    glued = re.sub(r"`[^`]{1,36}`", lambda code: code[0].replace(" ", "\xa0"), text)
    lines = textwrap.wrap(glued, width, break_on_hyphens=False, break_long_words=False)
    return [line.replace("\xa0", " ") for line in lines]
