"""The command line."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from bench import deployment, page, plots, results, tables
from bench.checks import (
    abandoned,
    bounds,
    fastpath,
    fleet,
    flood,
    growth,
    history,
    metering,
    people,
    prompts,
    rates,
    sidecars,
    smooth,
    soak,
    transfer,
)
from bench.peers import PEERS, TOKEN
from bench.processes import raise_descriptor_limit
from bench.results import Finding, Measured, Results
from bench.scenarios import DEFAULT, SCENARIOS, Scenario
from bench.script import DIALECTS
from bench.suite import UNCOUNTED, conditions, run_suite
from bench.tools import OUT, PACKAGES, ROOT, BenchError, compiled, install

CHECKS: dict[str, tuple[str, Callable[[argparse.Namespace], Finding]]] = {
    "soak": ("many exchanges, a third of them aborted", lambda args: soak.check(args.exchanges, args.seed)),
    "transfer": ("a large download and upload through a slow peer", lambda args: transfer.check(args.mib)),
    "growth": ("cost at ten times the size, whole and a byte at a time", lambda _: growth.check()),
    "prompts": ("a stream's memory against the size of its prompt", lambda _: prompts.check()),
    "bounds": ("memory and delay beside the largest legal inputs", lambda args: bounds.check(args.cases)),
    "abandoned": ("memory beside 5,000 answers that browsers have left", lambda _: abandoned.check()),
    "flood": ("paced streams beside a flooding one", lambda _: flood.check()),
    "smooth": ("what a reader sees of a vendor's lumps", lambda _: smooth.check()),
    "fleet": ("conversations over simulated replicas, beside other balancers", lambda _: fleet.check()),
    "sidecars": ("how even the load stays when many processes share nothing", lambda _: sidecars.check()),
    "history": ("a start and a report, with a year in the store", lambda _: history.check()),
    "metering": ("what prices, quotas and tracing add", lambda _: metering.check()),
    "people": ("10,000 users, a flood of names, and their cost", lambda args: people.check(args.names, args.parts)),
    "rates": ("limits a minute under a flood, in real time", lambda args: rates.check(args.minutes)),
    "fast-path": ("the share of recorded deltas on the fast path", lambda args: fastpath.check(args.recordings)),
}


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(known)}")
        return text.split(",")

    return names


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    into_help = "add to this results file, replacing what is measured again (default: a new file in bench/out)"
    parser = argparse.ArgumentParser(prog="python -m bench", description="Measures rawproxy beside its peers.")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--full", action="store_true", help=f"every scenario, not only {', '.join(DEFAULT)}")
    choice.add_argument("--only", type=_names(SCENARIOS), metavar="A,B", help=f"of {', '.join(SCENARIOS)}")
    parser.add_argument("--peers", type=_names(PEERS), metavar="A,B", help=f"of {', '.join(PEERS)}")
    parser.add_argument(
        "--repeats", type=_count, default=5, metavar="N", help="the most, for nginx and rawproxy (default: 5)"
    )
    parser.add_argument("--tries", type=_count, default=2, metavar="N", help="at a run that is void (default: 2)")
    parser.add_argument("--into", type=Path, metavar="FILE", help=into_help)
    own = parser.add_argument_group("to measure a running gateway that sends its requests to `upstream`")
    own.add_argument("--url", help="its base URL, such as http://127.0.0.1:8080")
    own.add_argument("--model", default="rig", help="the model to ask for (default: rig)")
    own.add_argument("--token", help="the bearer token to send (default: $BENCH_TOKEN)")
    own.add_argument("--pids", type=_counts, default=[], metavar="A,B", help="its processes, for CPU and memory")

    commands = parser.add_subparsers(dest="command", metavar="[COMMAND]")
    upstream = commands.add_parser("upstream", help="run the mock vendor alone, for --url")
    upstream.add_argument("--port", type=_count, required=True)
    upstream.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    upstream.add_argument("--dialect", choices=DIALECTS, default="openai")
    upstream.add_argument("--pem", type=Path, metavar="FILE", help="a certificate and its key, to serve TLS")
    checks = {name: commands.add_parser(name, help=words) for name, (words, _) in CHECKS.items()}
    for check in checks.values():
        check.add_argument("--into", type=Path, metavar="FILE", default=argparse.SUPPRESS, help=into_help)
    checks["soak"].add_argument("--exchanges", type=_count, default=100_000)
    checks["soak"].add_argument("--seed", type=int, default=1)
    checks["bounds"].add_argument("cases", nargs="*", help="only those whose name holds one of these")
    checks["people"].add_argument("parts", nargs="*", help="only these, of sums, names, active and cost")
    checks["people"].add_argument("--names", type=_count, default=1_000_000)
    checks["rates"].add_argument("--minutes", type=_count, default=4)
    checks["transfer"].add_argument("--mib", type=_count, default=1024)
    checks["fast-path"].add_argument("recordings", type=Path, help="a folder of NAME.body files, each with NAME.json")
    for name, words in (("report", "print saved results"), ("docs", "refresh docs/performance.md from saved results")):
        files = commands.add_parser(name, help=words)
        files.add_argument("files", nargs="+", type=Path, help="a later file's scenarios replace an earlier one's")
    commands.add_parser("install", help="install peers, each in .venv-NAME").add_argument(
        "names", nargs="+", choices=PACKAGES
    )
    return parser


def _for_peers(scenario: Scenario, peers: list[str] | None) -> Scenario:
    """Returns the scenario with only the named peers. The name rawproxy covers all the ways of running it."""
    if peers is None:
        return scenario
    variants = [peer for peer in scenario.peers if peer.partition("/")[0] in peers]
    return replace(scenario, peers=tuple(dict.fromkeys([*peers, *variants])))


def _keep(new: Results, path: Path) -> None:
    kept = results.load(path) if path.exists() else Results()
    Results(kept.scenarios | new.scenarios, kept.checks | new.checks).save(path)


def _suite(args: argparse.Namespace, path: Path) -> bool:
    compiled("streamrig")
    scenarios = [_for_peers(SCENARIOS[name], args.peers) for name in args.only or (SCENARIOS if args.full else DEFAULT)]
    new = Results()
    for name, measured in run_suite(scenarios, args.repeats, args.tries):
        new.scenarios[name] = measured
        _keep(new, path)  # The results are saved after each scenario, so that an interrupted run loses only one.
    drawn = plots.write_plots(results.load(path), path.parent, path.stem)
    print(f"\n{tables.report(new)}\n\nWrote {', '.join(map(str, [path, *drawn.values()]))}")
    ours = [
        (new.scenarios[each.name], peer) for each in scenarios for peer in each.peers if peer.startswith("rawproxy")
    ]
    return all(
        measured.whole_share(peer) == 1 and (peer not in measured.absent or measured.absent[peer].startswith(UNCOUNTED))
        for measured, peer in ours
    )


def _own_deployment(args: argparse.Namespace, path: Path) -> bool:
    token = args.token or os.environ.get("BENCH_TOKEN", TOKEN)
    gateway = deployment.Deployment(args.url, args.model, token, args.pids)
    new = Results()
    for name in args.only or deployment.DEFAULT:
        print(f"Running {name}", file=sys.stderr)
        runs = [deployment.measure(gateway, SCENARIOS[name]) for _ in range(args.repeats)]
        new.scenarios[name] = Measured(conditions(), {"gateway": runs})
        _keep(new, path)
    print(f"\n{tables.report(new)}\n\nWrote {path}")
    return all(measured.whole_share("gateway") == 1 for measured in new.scenarios.values())


def _check(args: argparse.Namespace, path: Path) -> bool:
    finding = CHECKS[args.command][1](args)
    _keep(Results(checks={args.command: finding}), path)
    print(finding.summary, *(f"FAULT: {fault}" for fault in finding.faults), f"Wrote {path}", sep="\n")
    return not finding.faults


def main() -> int:
    """Returns 0 if all is well, 1 if rawproxy showed a fault, and 2 if nothing could be measured.

    A missed speed target does not count as a fault.
    """
    args = _parser().parse_args()
    raise_descriptor_limit()
    # SIGINT and SIGTERM both raise KeyboardInterrupt. Event loops handle that cleanly, and it stops the servers as it
    # unwinds.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    path = args.into or OUT / time.strftime("%Y%m%d-%H%M%S.json")
    try:
        if args.command == "install":
            for name in args.names:
                install(name)
        elif args.command == "upstream":
            return deployment.serve_upstream(args.host, args.port, args.dialect, args.pem)
        elif args.command == "report":
            print(tables.report(results.load(*args.files)))
        elif args.command == "docs":
            page.refresh(ROOT / "docs" / "performance.md", results.load(*args.files))
        else:
            _keep(Results(), path)  # Find out now if the file cannot be written, not after the first scenario.
            measure = _check if args.command else _own_deployment if args.url else _suite
            return 0 if measure(args, path) else 1
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
