"""Results: their JSON form, how partial ones combine, and the median and spread of repeats."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from bench.tools import BenchError


@dataclass
class Run:
    figures: dict[str, float]
    exchanges: int
    whole: int
    # What was wrong with the sample of streams that was parsed in full.
    faults: list[str] = field(default_factory=list)
    void: str = ""  # Why the run's figures do not count, or "" if they do. Its broken streams are reported either way.

    @property
    def sound(self) -> bool:
        return self.whole == self.exchanges and not self.faults


@dataclass
class Measured:
    """The runs of one scenario. Its peers took turns in one sitting, which makes their figures comparable."""

    conditions: str  # The date, the machine and the versions.
    runs: dict[str, list[Run]] = field(default_factory=dict)  # The key is the peer's name.
    absent: dict[str, str] = field(default_factory=dict)  # By peer: why it has no runs, or too few.

    def values(self, peer: str, figure: str) -> list[float]:
        return [run.figures[figure] for run in self.runs.get(peer, []) if not run.void and figure in run.figures]

    def median(self, peer: str, figure: str) -> float | None:
        values = self.values(peer, figure)
        return statistics.median(values) if values else None

    def spread(self, peer: str, figure: str) -> float | None:
        """Returns half the range of the repeats, as a share of their median."""
        values = self.values(peer, figure)
        median = self.median(peer, figure)
        return (max(values) - min(values)) / 2 / abs(median) if median and len(values) > 1 else None

    def ratio(self, peer: str, figure: str, base: str) -> float | None:
        ours = self.median(peer, figure)
        theirs = self.median(base, figure)
        return ours / theirs if ours is not None and theirs else None

    def ratio_range(self, peer: str, figure: str, base: str) -> tuple[float, float] | None:
        """Returns the lowest and highest ratio of the two peers' runs in a round, or None with only one round."""
        pairs = zip(self.values(peer, figure), self.values(base, figure), strict=False)
        ratios = [ours / theirs for ours, theirs in pairs if theirs]
        return (min(ratios), max(ratios)) if len(ratios) > 1 else None

    def excess(self, peer: str, figure: str, base: str) -> float | None:
        ours = self.median(peer, figure)
        theirs = self.median(base, figure)
        return None if ours is None or theirs is None else ours - theirs

    def whole_share(self, peer: str) -> float | None:
        runs = self.runs.get(peer, [])
        whole = sum(min(run.whole, run.exchanges - len(run.faults)) for run in runs)
        return whole / sum(run.exchanges for run in runs) if runs else None


@dataclass
class Finding:
    """What one check found."""

    summary: str
    faults: list[str] = field(default_factory=list)


@dataclass
class Results:
    scenarios: dict[str, Measured] = field(default_factory=dict)
    checks: dict[str, Finding] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)))


def load(*paths: Path) -> Results:
    """Reads result files. A later file replaces a whole scenario, so that no ratio mixes runs from two files."""
    combined = Results()
    for path in paths:
        try:
            results = msgspec.json.decode(path.read_bytes(), type=Results)
        except (OSError, msgspec.DecodeError) as error:
            raise BenchError(f"{path} holds no results: {error}") from None
        combined.scenarios |= results.scenarios
        combined.checks |= results.checks
    return combined
