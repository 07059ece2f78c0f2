"""Results as Markdown tables, padded so that they also read well in a terminal."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from bench.peers import peer_named
from bench.results import Measured, Results
from bench.scenarios import ROUTERS, SCENARIOS, TRANSLATED
from bench.targets import COST_TARGETS, TARGETS, Target

NOTHING = "–"

Cell = Callable[[Measured, str], str]
Columns = dict[str, Cell]


def number(value: float | None) -> str:
    """Formats a value to three significant digits, but never more than three decimals."""
    if value is None:
        return NOTHING
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 3)}f}"


def percent(share: float | None) -> str:
    """Formats a share, rounded down so that 100% means all."""
    return NOTHING if share is None else f"{math.floor(share * 10_000) / 100:g}%"


def _medians(*figures: str) -> Cell:
    def cell(measured: Measured, peer: str) -> str:
        medians = [measured.median(peer, figure) for figure in figures]
        return NOTHING if None in medians else " / ".join(map(number, medians))

    return cell


def _with_spread(figure: str) -> Cell:
    def cell(measured: Measured, peer: str) -> str:
        if all(run.void for run in measured.runs[peer]):
            return "void"
        spread = measured.spread(peer, figure)
        return number(measured.median(peer, figure)) + ("" if spread is None else f" ±{spread:.0%}")

    return cell


def _ratio(figure: str) -> Cell:
    """Returns a cell for a figure's ratio to nginx's, or, if nginx did not run, to rawproxy's for chat text."""

    def cell(measured: Measured, peer: str) -> str:
        base, words = ("nginx", "nginx") if "nginx" in measured.runs else ("rawproxy", "chat")
        ratio = measured.ratio(peer, figure, base)
        return NOTHING if ratio is None or peer == base else f"{ratio:.2f} × {words}"

    return cell


def _whole(measured: Measured, peer: str) -> str:
    return percent(measured.whole_share(peer))


COST: Columns = {
    "CPU µs/token": _with_spread("cpu_us_per_token"),
    "ratio": _ratio("cpu_us_per_token"),
    "calls/token": _medians("system_calls_per_token"),
    "packets/token": _medians("packets_per_token"),
    "delay p50 / p99, ms": _medians("delay_p50_ms", "delay_p99_ms"),
    "gap p50 / p99, ms": _medians("gap_p50_ms", "gap_p99_ms"),
    "KiB/stream": _medians("kib_per_stream"),
    "socket KiB": _medians("socket_kib_per_stream"),
    "whole": _whole,
}
FIRST_TOKEN: Columns = {
    "first token p50 / p99, ms": _medians("first_token_p50_ms", "first_token_p99_ms"),
    "added at p50, ms": lambda measured, peer: number(measured.excess(peer, "first_token_p50_ms", "direct")),
    "while the load connects, p50 / p99": _medians("joining_p50_ms", "joining_p99_ms"),
    "idle MiB": _medians("idle_mib"),
}
REQUESTS: Columns = {
    "requests/s": _with_spread("requests_per_second"),
    "CPU µs/request": _with_spread("cpu_us_per_request"),
    "ratio": _ratio("cpu_us_per_request"),
    "core used": _medians("cores"),
    "rig's core used": _medians("rig_cores"),
    "whole": _whole,
}


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table without its empty columns, or "" if there are no rows."""
    if not rows:
        return ""
    columns = [column for column in zip(head, *rows, strict=True) if set(column[1:]) != {NOTHING}]
    padded = []
    for title, *cells in columns:
        width = max(3, *map(len, (title, *cells)))
        padded.append([cell.ljust(width) for cell in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def by_peer(results: Results, names: Iterable[str], columns: Columns, only: Collection[str] = ()) -> str:
    rows = []
    for name in names:
        measured = results.scenarios.get(name, Measured(""))
        title = SCENARIOS[name].title
        for peer in measured.runs:
            if (peer != "direct" or columns is FIRST_TOKEN) and (not only or peer in only):
                rows.append([title, peer_named(peer).title, *(cell(measured, peer) for cell in columns.values())])
                title = ""
    return table(["scenario", "peer", *columns], rows)


def costs(results: Results) -> str:
    """Returns a table of each peer's CPU as a multiple of nginx's, in every scenario that nginx ran."""
    peers = ("rawproxy", "release", *ROUTERS, "haproxy", "litellm", "floor", "polling-floor")
    rows = []
    for name, scenario in sorted(SCENARIOS.items(), key=lambda item: bool(item[1].answer_tokens)):
        measured = results.scenarios.get(name, Measured(""))
        unit = "request" if scenario.answer_tokens else "token"
        figure = f"cpu_us_per_{unit}"
        for title, names in (scenario.title, peers), ("... translated", tuple(map(TRANSLATED.through, peers))):
            ratios = [measured.ratio(peer, figure, "nginx") for peer in names]
            if any(ratios):
                base = f"{number(measured.median('nginx', figure))} a {unit}"
                target = _cost_target(results, name, names[0])
                rows.append([title, base, target, *(_ratio_with_range(measured, peer, figure) for peer in names)])
    return table(["scenario", "nginx, µs", "target", *(peer_named(peer).title for peer in peers)], rows)


def _ratio_with_range(measured: Measured, peer: str, figure: str) -> str:
    ratio = measured.ratio(peer, figure, "nginx")
    if not ratio:
        return NOTHING
    ends = measured.ratio_range(peer, figure, "nginx")
    return f"{ratio:.2f}" + (" ({:.2f}–{:.2f})".format(*ends) if ends else "")


def _cost_target(results: Results, scenario: str, peer: str) -> str:
    fitting = (each for each in COST_TARGETS if (each.scenario, each.peer) == (scenario, peer))
    return next((f"{each.limit:g}, {each.verdict(results)}" for each in fitting), NOTHING)


def first_tokens(results: Results) -> str:
    return by_peer(results, [name for name, scenario in SCENARIOS.items() if scenario.probes] + ["tls"], FIRST_TOKEN)


def requests(results: Results) -> str:
    return by_peer(results, [name for name, scenario in SCENARIOS.items() if scenario.answer_tokens], REQUESTS)


def targets(results: Results, chosen: Iterable[Target] = TARGETS) -> str:
    """Returns the table of targets, for the scenarios that were run."""
    rows = []
    previous = ""
    for target in chosen:
        if {"rawproxy", target.peer} & results.scenarios.get(target.scenario, Measured("")).runs.keys():
            title = SCENARIOS[target.scenario].title if target.scenario != previous else ""
            show = percent if target.kind == "whole" else number
            limit = "all" if target.kind == "whole" else f"{'≥' if target.at_least else '≤'} {target.limit:,g}"
            before = target.value(results, target.peer.replace("rawproxy", "release"))
            rows.append(
                [title, target.words, limit, show(before), show(target.value(results)), target.verdict(results)]
            )
            previous = target.scenario
    return table(["scenario", "measure", "target", "last release", "measured", "verdict"], rows)


def checks(results: Results) -> str:
    rows = [
        [f"`{name}`", finding.summary, f"FAULTS: {len(finding.faults)}" if finding.faults else "passed"]
        for name, finding in results.checks.items()
    ]
    return table(["check", "found", "verdict"], rows)


def notes(results: Results) -> str:
    """Lists the conditions of the runs, and all that did not go to plan."""
    sittings: dict[str, list[str]] = {}
    lines = []
    voids = []
    for name, measured in results.scenarios.items():
        sittings.setdefault(measured.conditions, []).append(name)
        lines += [f"{peer_named(peer).title}: {reason}" for peer, reason in measured.absent.items()]
        for peer, runs in measured.runs.items():
            where = f"{peer_named(peer).title} in `{name}`"
            if not all(run.whole == run.exchanges for run in runs):
                lines.append(f"{where}: only {percent(measured.whole_share(peer))} of the streams were whole")
            lines += [f"{where}: {fault}" for run in runs for fault in run.faults[:1]][:1]
            voids += [f"{where} ({count} of {len(runs)})"] if (count := sum(bool(run.void) for run in runs)) else []
    heads = [
        conditions + ("." if len(sittings) == 1 else f" ({', '.join(names)}).")
        for conditions, names in sittings.items()
    ]
    lines += [f"Void runs: {', '.join(voids) or 'none'}."] if sittings else []
    return "\n".join(f"- {line}" for line in dict.fromkeys(heads + lines))


def report(results: Results) -> str:
    paced = [name for name, scenario in SCENARIOS.items() if not scenario.answer_tokens]
    parts = [
        by_peer(results, paced, COST),
        *(part(results) for part in (first_tokens, requests, costs, targets, checks, notes)),
    ]
    return "\n\n".join(filter(None, parts))
