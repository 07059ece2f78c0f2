"""Compares the hops of one service, and names the first that makes things worse."""

from dataclasses import dataclass

from rawproxy.tools.probe import rhythm
from rawproxy.tools.probe.findings import Finding
from rawproxy.tools.probe.timeline import Timeline
from rawproxy.tools.probe.wording import count

# Each hop gets its own request, so the same lumps never measure quite the same at two hops. A hop counts as worse only
# if its lumps are this many times further apart.
WORSE_WAIT_RATIO = 2


@dataclass(frozen=True, slots=True)
class Result:
    label: str
    timeline: Timeline
    findings: list[Finding]
    # Whether the hop is a route's target. Such hops are side by side: each feeds the first URL, and none feeds another.
    direct: bool = False

    @property
    def faults(self) -> list[str]:
        return [finding.id for finding in self.findings if finding.fault]


@dataclass(frozen=True, slots=True)
class Verdict:
    clean: bool
    first_worse: int | None  # The number, from 1, of the first hop that is worse than the one behind it.
    summary: str


def judge(results: list[Result]) -> Verdict:
    """Returns the verdict on `results`, which are in order from the vendor to the user."""
    if not any(result.faults for result in results):
        return Verdict(True, None, "Nothing makes this stream stutter.")
    if len(results) == 1:
        return Verdict(False, None, f"{count(len(results[0].faults), 'fault')}: {', '.join(results[0].faults)}.")
    sentences = []
    for number, result in enumerate(results, 1):
        behind = _behind(results, number - 1)
        name = f"Hop {number} ({result.label})"
        if behind is None or (behind.faults and not behind.timeline.chars):  # There is nothing to compare it with.
            if result.faults:
                sentences.append(f"{name} is at fault: {', '.join(result.faults)}.")
        elif added := _added(behind, result):
            sentences.append(f"{name} is the first to make things worse: {', '.join(added)}.")
            return Verdict(False, number, " ".join(sentences))
    last = results[-1]
    if not last.direct and not last.faults:
        sentences.append("The last hop is clean.")
    elif not last.direct and all(result.timeline.chars for result in results):
        sentences.append("No later hop makes it worse.")
    return Verdict(False, None, " ".join(sentences))


def _behind(results: list[Result], index: int) -> Result | None:
    """Returns the hop that feeds the one at `index`, or None if no hop does.

    The first URL after a route's targets is fed by whichever target answered it.
    """
    if index == 0 or results[index].direct:
        return None
    if not results[index - 1].direct:
        return results[index - 1]
    answered_by = results[index].timeline.headers.get("x-rawproxy-target")
    return next((target for target in results[:index] if target.label == answered_by), results[0])


def _added(behind: Result, result: Result) -> list[str]:
    """Returns the faults of `result` that it did not simply inherit from the hop behind it."""
    known = set(behind.faults)
    if "all-at-end" in known:
        known.add("lumps")  # Lumps are no worse than having it all at the end.
    if "lumps" in behind.faults and _lump_wait(result) >= WORSE_WAIT_RATIO * _lump_wait(behind):
        known.discard("lumps")
    if behind.timeline.coding:
        known.add("compression")
    return [fault for fault in result.faults if fault not in known]


def _lump_wait(result: Result) -> float:
    waits = [lump.wait for lump in rhythm.lumps(result.timeline)]
    return sum(waits) / max(len(waits), 1)
