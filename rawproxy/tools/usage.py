"""`rawproxy usage`: who spent what, read from the store, whether or not the proxy is running."""

import argparse
import csv
import functools
import gc
import io
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import date, timedelta
from typing import Any

import msgspec

from rawproxy.llm.price import DOLLAR, dollars
from rawproxy.quota.report import GROUPINGS, Report, days_from, read_report
from rawproxy.quota.spent import NOTHING, Spent, day_of
from rawproxy.quota.store import StoreError, open_store
from rawproxy.quota.store.base import KEEP_DAYS

_FIGURES = ("requests", "input_tokens", "output_tokens", "cost", "unpriced_requests")
_CENT = DOLLAR // 100
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", type=_day, metavar="DAY", help="YYYY-MM-DD in UTC; default: the first of the month")
    parser.add_argument("--until", type=_day, metavar="DAY", help="the last day to count; default: today")
    groupings = ",".join(GROUPINGS)
    parser.add_argument("--by", type=_groupings, default="client", metavar=groupings, help="default: client")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="for a spreadsheet")
    form.add_argument("--json", action="store_true", help="for a program")


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise argparse.ArgumentTypeError("must be a day, written YYYY-MM-DD") from None


def _groupings(text: str) -> list[str]:
    names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not names or not set(names) <= set(GROUPINGS):
        raise argparse.ArgumentTypeError(f"must be some of {', '.join(GROUPINGS)}, with commas between")
    return names


def run(arguments: argparse.Namespace, location: str | None) -> int:
    today = date.fromisoformat(day_of(time.time()))
    until = arguments.until or today
    since = arguments.since or until.replace(day=1)
    if location is None:
        return _fail(2, "the config has no `store`, so no usage is kept; add `store: usage.db`")
    if since > until:
        return _fail(2, f"--since is after {until}, the last day to count")
    oldest = today - timedelta(KEEP_DAYS)
    if since < oldest:
        print(f"rawproxy: days before {oldest} are no longer kept, so they are not counted", file=sys.stderr)
    days = days_from(max(since, oldest), min(until, today))
    try:
        report = _read(location, days, arguments.by, str(today))
    except StoreError as error:
        return _fail(1, f"cannot read the store: {error}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A client can choose a name that the locale cannot write.
    if arguments.json:
        _write_json(report, arguments.by)
    elif arguments.csv:
        _write_csv(report, arguments.by)
    else:
        print("\n".join([f"From {since} to {until}, in UTC and US dollars.\n", *_table(report, arguments.by)]))
    return 0


def _fail(status: int, problem: str) -> int:
    print(f"rawproxy: {problem}", file=sys.stderr)
    return status


def _read(location: str, days: Sequence[str], by: Sequence[str], today: str) -> Report:
    # We refuse a missing file, since opening would create it, perhaps with an owner that the proxy does not run as.
    if os.path.isabs(location) and not os.path.exists(location):
        raise StoreError(f"{location} does not exist; `rawproxy serve` makes it")
    gc.disable()  # The garbage collector is paused, since it would double the time taken to read a year's rows.
    with closing(open_store(location)) as store, ExitStack() as after:
        after.callback(gc.enable)
        assert store.counts is not None
        return read_report(store.counts, days, by, today)


def _rows(report: Report) -> Iterator[tuple[Sequence[str], tuple[Any, ...]]]:
    """Yields each row's names, and its values for the _FIGURES."""
    for names, spent in report.items():
        cost = None if spent.known_cost is None else dollars(spent.cost)
        yield names, (spent.requests, spent.input_tokens, spent.output_tokens, cost, spent.unpriced_requests)


def _write_json(report: Report, by: Sequence[str]) -> None:
    fields = *by, *_FIGURES
    rows = [
        dict(zip(fields, [*(name or None for name in names), *figures], strict=True))
        for names, figures in _rows(report)
    ]
    print(msgspec.json.Encoder(decimal_format="number").encode(rows).decode())


def _write_csv(report: Report, by: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout)
    cell = functools.cache(_never_a_formula)
    writer.writerow([*by, *_FIGURES])
    for names, (*counts, cost, unpriced) in _rows(report):
        writer.writerow([*map(cell, names), *counts, "" if cost is None else f"{cost:f}", unpriced])


def _never_a_formula(name: str) -> str:
    """Returns a name for a CSV cell, with a quote before anything that a spreadsheet would run as a formula.

    Some spreadsheets start a new cell at a semicolon, even within a name, so each part after one is treated alike.
    """
    parts = _printable(name).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)


def _printable(name: str) -> str:
    return name if name.isprintable() else name.encode("unicode_escape").decode()


def _table(report: Report, by: Sequence[str]) -> Iterator[str]:
    if not report:
        yield "Nothing was spent."
        return
    total = sum(report.values(), NOTHING)
    rows = [[*by, "requests", "input tokens", "output tokens", "cost", "unpriced requests"]]
    rows += ([*(_printable(name) or "(none)" for name in names), *_figures(spent)] for names, spent in report.items())
    rows.append(["total", *[""] * (len(by) - 1), *_figures(total)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = ["<"] * len(by) + [">"] * len(_FIGURES)
    line = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in zip(alignments, widths, strict=True))
    yield from (line.format(*row).rstrip() for row in rows)
    if total.estimated_requests:
        yield f"\n~ The cost of {total.estimated_requests:,} of these requests is an estimate."
    if total.unpriced_requests:
        yield "\nUnpriced requests are not in the cost: the model had no price, or release 0.1 counted them."


def _figures(spent: Spent) -> list[str]:
    counts = [f"{count:,}" for count in (spent.requests, spent.input_tokens, spent.output_tokens)]
    return [*counts, _shown_cost(spent), f"{spent.unpriced_requests:,}" if spent.unpriced_requests else ""]


def _shown_cost(spent: Spent) -> str:
    if spent.known_cost is None:
        return "unpriced"
    cents = (spent.cost + _CENT // 2) // _CENT
    shown = "<0.01" if 0 < spent.cost < _CENT else f"{cents // 100:,}.{cents % 100:02}"
    return f"~{shown}" if spent.estimated_requests else shown
