"""The `probe` command: its options, and the run from hops to an exit status."""

import argparse
import io
import json
import os
import shutil
import sys
from pathlib import Path

import uvloop

from rawproxy.config import values
from rawproxy.config.source import ConfigError
from rawproxy.tools.probe.findings import examine
from rawproxy.tools.probe.hops import PROMPT, Hop, Planner
from rawproxy.tools.probe.recorder import record
from rawproxy.tools.probe.report import Terminal, as_json
from rawproxy.tools.probe.verdict import Result, judge

MIN_WIDTH = 50
MAX_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 if nothing makes the stream stutter, 1 if something does or it fails, 2 for misuse."
    add = parser.add_argument
    add("urls", nargs="*", metavar="URL", help="the same service at each hop: the vendor's end first, the user's last")
    add("--model", metavar="M", help="the model to ask")
    add("--json", action="store_true", help="print the report as JSON")
    add("-H", "--header", action="append", default=[], metavar="'NAME: VALUE'", help="sent to every URL; repeatable")
    add("--prompt", default=PROMPT, metavar="TEXT", help="what to ask (default: about 200 words on rain)")
    add("-d", "--body", metavar="JSON|@FILE", help="the whole request body, in place of --model and --prompt")
    add("-X", "--method", help="default: POST if there is a model, a body or a known API's path, else GET")
    add("--ca-file", metavar="FILE", help="an authority to trust beside the system's")
    add("--timeout", default="60s", metavar="TIME", help="how long to listen to each hop (default: %(default)s)")
    add("--route", metavar="MODEL", help="first probe the targets of this model's route directly, with their keys")
    add("-c", "--config", type=Path, metavar="FILE", help="the file that has the route (default: config.yaml)")


def run(arguments: argparse.Namespace) -> int:
    try:
        hops, limit_s, secrets = _plan(arguments)
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 2
    return _probe(hops, limit_s, secrets, arguments.json)


def _probe(hops: list[Hop], limit_s: float, secrets: set[str], in_json: bool) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every locale has the plot's characters.
    width = min(max(shutil.get_terminal_size().columns, MIN_WIDTH), MAX_WIDTH)
    terminal = Terminal(width, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    results = []
    # The hops are probed one at a time, so that they do not compete for the vendor, a rate limit or this process.
    for number, hop in enumerate(hops, 1):
        if not in_json:
            print(terminal.heading(number if hops[1:] else None, hop.label), flush=True)
        timeline = uvloop.run(record(hop, limit_s, secrets))
        results.append(Result(hop.label, timeline, examine(timeline), direct=hop.profile is not None))
        if not in_json:
            print(terminal.hop(results[-1]))
    verdict = judge(results)
    print(json.dumps(as_json(results, verdict)) if in_json else terminal.verdict(verdict))
    return 0 if verdict.clean else 1


def _plan(arguments: argparse.Namespace) -> tuple[list[Hop], float, set[str]]:
    """Returns the hops, the time limit, and the secrets to keep out of the report. Raises ConfigError."""
    route = arguments.route or (arguments.model if arguments.config else None)
    planner = Planner(os.environ, arguments.model or route, arguments.prompt)
    if not route and (arguments.config or not arguments.urls):
        raise planner.option("", "").error("give a URL, or choose a route of a config file with `--route MODEL`")
    for header in arguments.header:
        planner.add_header(header)
    if arguments.body is not None:
        planner.set_body(arguments.body)
    hops = planner.route(arguments.config or Path("config.yaml"), route) if route else []
    hops += [planner.url(url, arguments.method, arguments.ca_file) for url in arguments.urls]
    return hops, values.duration(planner.option("--timeout", arguments.timeout)), planner.secrets
