"""Runs each scenario's peers in turn, repeats runs, tries a void run again, and prints progress."""

import datetime
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bench.peers import PEERS, peer_named
from bench.processes import CORES
from bench.results import Measured, Run
from bench.run import measure
from bench.scenarios import MOST_REPEATS, Scenario
from bench.tools import BenchError

UNCOUNTED = "system calls were not counted"
PROGRESS = {
    "requests_per_second": "{:,.0f} requests/s",
    "cpu_us_per_request": "{:,.0f} µs/request",
    "cpu_us_per_token": "{:.2f} µs/token",
    "system_calls_per_token": "{:.2f} calls/token",
    "delay_p99_ms": "delay p99 {:.1f} ms",
    "kib_per_stream": "{:.1f} KiB/stream",
}


def until_valid(attempt: Callable[[], Run], tries: int) -> Iterator[Run]:
    """Yields runs until one counts, up to `tries`. The void ones are yielded too, since they are reported."""
    for _ in range(tries):
        yield (run := attempt())
        if not run.void:
            return


def run_suite(scenarios: Sequence[Scenario], repeats: int, tries: int) -> Iterator[tuple[str, Measured]]:
    began = time.monotonic()
    sitting = conditions()
    for number, scenario in enumerate(scenarios, 1):
        measured = Measured(sitting, absent=_missing(scenario.peers))
        for peer, counting in _turns(scenario, repeats):
            if peer not in measured.absent:
                for outcome in _take_turn(measured, scenario, peer, counting, tries):
                    minutes, seconds = divmod(int(time.monotonic() - began), 60)
                    place = f"{minutes:2}:{seconds:02} [{number}/{len(scenarios)}]"
                    print(f"{place} {scenario.name:10} {peer:17} {outcome}", file=sys.stderr)
        yield scenario.name, measured


def _turns(scenario: Scenario, repeats: int) -> list[tuple[str, bool]]:
    """Returns each run's peer, and whether to count its system calls. Peers alternate, so drift affects all."""
    repeats = min(repeats, MOST_REPEATS.get(scenario.name, repeats))
    repeated = [peer for peer in scenario.peers if peer_named(peer).repeated]
    turns = [(peer, False) for peer in [*scenario.peers, *repeated * (repeats - 1)]]
    return turns + [(peer, True) for peer in repeated if scenario.count_system_calls]


def _take_turn(measured: Measured, scenario: Scenario, peer: str, counting: bool, tries: int) -> Iterator[str]:
    try:
        for run in until_valid(lambda: measure(scenario, peer, counting), tries):
            measured.runs.setdefault(peer, []).append(run)
            yield _describe(run)
    except BenchError as error:
        measured.absent[peer] = f"{UNCOUNTED}: {error}" if counting else str(error)
        yield measured.absent[peer]


def _describe(run: Run) -> str:
    parts = [form.format(run.figures[name]) for name, form in PROGRESS.items() if name in run.figures]
    if not run.sound:
        parts += [f"BROKEN: {run.whole} of {run.exchanges} whole", *run.faults[:1]]
    if run.void:
        parts.append(f"VOID: {run.void}")
    return ", ".join(parts)


def _missing(peers: Sequence[str]) -> dict[str, str]:
    missing = {}
    for peer in peers:
        try:
            peer_named(peer).version()
        except BenchError as error:
            missing[peer] = str(error)
    return missing


def conditions() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    kernel = ".".join(platform.release().split(".")[:2])
    parts = [f"{len(CORES)} cores of {model[1] if model else platform.machine()}", f"Linux {kernel}"]
    parts.append(f"Python {platform.python_version()}")
    for peer in PEERS.values():
        try:
            parts += [f"{peer.title} {version}"] if (version := peer.version()) else []
        except BenchError:
            continue
    return f"{datetime.date.today()}: {', '.join(parts)}"
