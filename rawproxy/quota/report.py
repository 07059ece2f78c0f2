"""What was spent on a run of days, grouped as a reader asks."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, timedelta

from rawproxy.quota.history import spent_of
from rawproxy.quota.migration import Migration
from rawproxy.quota.spent import NOTHING, Spent, end_of, month_of
from rawproxy.quota.store.base import NOBODY, Counts

GROUPINGS = ("client", "user", "target", "day", "month")
_PERIOD_CHARS = {"day": len("YYYY-MM-DD"), "month": len("YYYY-MM")}

Report = dict[tuple[str, ...], Spent]
_Line = tuple[tuple[str, ...], Spent]  # A row before grouping: a name for each of the GROUPINGS, and what was spent.


def days_from(first: date, last: date) -> list[str]:
    return [str(first + timedelta(step)) for step in range((last - first).days + 1)]


def read_report(store: Counts, days: Sequence[str], by: Sequence[str], today: str) -> Report:
    """Returns what was spent on these days, with one row for each combination of the groupings in `by`."""
    # The store may still hold release 0.1's counts, if no proxy has opened it since an upgrade.
    Migration(store).run(today)
    return _grouped(_history(store, days, by, today), by)


def _grouped(lines: Iterable[_Line], by: Sequence[str]) -> Report:
    columns = [GROUPINGS.index(name) for name in by]
    result: Report = {}
    for names, spent in lines:
        key = tuple([names[column] for column in columns])
        result[key] = result[key] + spent if key in result else spent
    return {key: spent for key, spent in sorted(result.items(), key=operator.itemgetter(0)) if spent != NOTHING}


def _history(store: Counts, days: Sequence[str], by: Sequence[str], today: str) -> Iterator[_Line]:
    """Yields the rows to be grouped, reading as few of the store's sums as the groupings in `by` need."""
    view = "target"  # Any view gives the totals, and this one has the fewest rows.
    if "client" in by:
        view = "both" if "target" in by else "client"
    needs_days = "day" in by or ("user" in by and "target" in by)
    periods = days if needs_days else _fewest_periods(days, today)
    for when, together in _by_time(periods, by):
        month = month_of(when)
        # All spending starts out under no user, and each user's part is moved from there. So the rows add up to the
        # clients' totals even where users were not counted. Users are read first, because they are written last.
        for client, user, target, *columns in store.users.history(together, "target" in by) if "user" in by else ():
            spent = spent_of(columns)
            yield (client, user, target, when, month), spent
            yield (client, NOBODY, target, when, month), NOTHING - spent
        for client, target, *columns in store.history(view, together):
            yield (client, NOBODY, target, when, month), spent_of(columns)


def _by_time(periods: Iterable[str], by: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields each day or month of the report with the periods in it, so that the store can add those up."""
    width = max(_PERIOD_CHARS.get(name, 0) for name in by)
    for when, together in itertools.groupby(periods, lambda period: period[:width]):
        yield when, list(together)


def _fewest_periods(days: Sequence[str], today: str) -> Iterator[str]:
    """Yields the periods to read: a whole month if all its days are wanted, and otherwise each day."""
    for month, group in itertools.groupby(days, month_of):
        wanted = list(group)
        last = min(str(end_of(month).date() - timedelta(1)), today)
        if wanted[0] == f"{month}-01" and wanted[-1] >= last:
            yield month
        else:
            yield from wanted
