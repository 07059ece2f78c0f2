"""The command line. Each command imports what it needs, so that `check` and `--help` start quickly."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from rawproxy.config.describe import describe
from rawproxy.config.loader import ConfigError, load, load_store

DEFAULT_CONFIG = Path("config.yaml")
BAD_CONFIG = 2
# A shell reports these statuses for a program that was ended by SIGINT or SIGPIPE.
INTERRUPTED = 130
READER_LEFT = 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:
        # Whoever read our output has left, as `| head` does. Python's flush at exit would fail too, so stdout and
        # stderr are pointed at /dev/null.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return READER_LEFT


def _run(words: Sequence[str]) -> int:
    try:
        arguments = _parser(words).parse_args(words)
        return int(arguments.run(arguments))
    except ConfigError as error:
        print(error, file=sys.stderr)
        return BAD_CONFIG
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        if sys.stdout is not None:  # It is None if the shell closed it, with `>&-`.
            sys.stdout.flush()


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rawproxy", description="A streaming proxy for LLM APIs.")
    parser.add_argument("--version", action="version", version=f"rawproxy {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, run, summary in (
        ("serve", _serve, "run the proxy"),
        ("check", _check, "validate a config, and list each route with its settings"),
        ("explain", _explain, "show what each target would be sent for a request, and send nothing"),
        ("demo", _demo, "run the proxy with four simulated vendors and a page to try them on"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("-c", "--config", type=Path, metavar="FILE", help=f"default: {DEFAULT_CONFIG}")
        command.set_defaults(run=run)
    commands.choices["demo"].add_argument("--listen", metavar="ADDRESS", help="such as 127.0.0.1:8081")
    check = commands.choices["check"]
    check.add_argument("--strict", action="store_true", help="fail on a warning too, as in CI")
    check.add_argument("--live", action="store_true", help="send each target and key a tiny request; it may be billed")
    check.add_argument("--model", action="append", default=[], help="with --live: a name to try on a wildcard route")
    explain = commands.choices["explain"]
    explain.add_argument("endpoint", metavar="ENDPOINT", help="such as /v1/messages")
    explain.add_argument("body", metavar="BODY.json", help="the client's request; - for standard input")
    explain.add_argument("--json", action="store_true", help="for a program to read")

    summary = "make a token for a client, and show the config lines with its hash"
    command = commands.add_parser("token", help=summary, description=summary)
    command.add_argument("name", metavar="NAME", help="the client's name in the config")
    command.set_defaults(run=_token)

    summary = "print a config that does what another gateway's does"
    command = commands.add_parser("import", help=summary, description=summary)
    command.add_argument("gateway", choices=["litellm"], type=str.lower)
    command.add_argument("file", type=Path, metavar="FILE", help="its config")
    command.set_defaults(run=_import)

    summary = "report who spent what, from the store"
    command = commands.add_parser("usage", help=summary, description=summary)
    command.add_argument("-c", "--config", type=Path, metavar="FILE", help=f"default: {DEFAULT_CONFIG}")
    if "usage" in words[:1]:
        from rawproxy.tools import usage

        usage.add_arguments(command)
        command.set_defaults(run=lambda given: usage.run(given, load_store(given.config or DEFAULT_CONFIG)))

    summary = "stream one request through each URL, and say what makes it stutter"
    command = commands.add_parser("probe", help=summary, description=summary)
    if "probe" in words[:1]:
        from rawproxy.tools.probe import main as probe

        probe.add_arguments(command)
        command.set_defaults(run=probe.run)
    return parser


def _version() -> str:
    try:
        return metadata.version("rawproxy")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _serve(arguments: argparse.Namespace) -> int:
    from rawproxy.process.serve import serve

    return serve(lambda contents: load(arguments.config or DEFAULT_CONFIG, contents=contents))


def _check(arguments: argparse.Namespace) -> int:
    if arguments.model and not arguments.live:
        print("rawproxy check: --model does nothing without --live; add that, or leave it out", file=sys.stderr)
        return BAD_CONFIG
    config = load(arguments.config or DEFAULT_CONFIG)
    for warning in config.warnings:
        print(warning, file=sys.stderr)
    if arguments.strict and config.warnings:
        print("rawproxy check: with --strict, a warning is a failure", file=sys.stderr)
        return BAD_CONFIG
    if arguments.live:
        from rawproxy.tools.live import run

        return run(config, arguments.model)
    print(describe(config))
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    from rawproxy.tools.explain import run

    return run(load(arguments.config or DEFAULT_CONFIG), arguments.endpoint, arguments.body, arguments.json)


def _token(arguments: argparse.Namespace) -> int:
    from rawproxy.tools.token import run

    return run(arguments.name)


def _import(arguments: argparse.Namespace) -> int:
    from rawproxy.tools.litellm.main import run

    return run(arguments.file)


def _demo(arguments: argparse.Namespace) -> int:
    from rawproxy.tools.demo.main import run

    return run(arguments.config or DEFAULT_CONFIG, arguments.config is not None, arguments.listen)
