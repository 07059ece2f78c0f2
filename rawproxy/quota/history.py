"""The store's history, which is what all processes together have spent in each day and month.

The sums are updated whenever an account is written, so that no reader has to add up accounts. Each charge is in six
sums: for its day and for its month, each in three *views*, which are by client, by target, and by both.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rawproxy.quota.accounts import Account, AccountKey, difference
from rawproxy.quota.spent import Charges, Spent, month_of
from rawproxy.quota.store.base import Counts, Sums, Write

# Redis's Lua uses floats, which count picodollars exactly only up to $9,007. So a cost is stored as two numbers:
# microdollars, and the picodollars that remain.
PICO_PER_MICRO = 10**6


def write_account(store: Counts, key: AccountKey, stored: Account, account: Account) -> bool:
    """Replaces the `stored` account, and adds what has changed to the history.

    Returns False, and changes nothing, if another process has replaced it meanwhile.
    """
    day, process = key
    sums = _sums_of(difference(day, stored, account))
    return store.write(Write(day, process, stored.revision, account, sums))


def _sums_of(charges: Charges) -> Sums:
    """Returns the rows that these charges add to the history."""
    by_day: defaultdict[tuple[str, str], dict[tuple[str, str], Spent]] = defaultdict(dict)
    for (day, client, target), spent in charges.items():
        for view, names in (("client", (client, "")), ("target", ("", target)), ("both", (client, target))):
            rows = by_day[view, day]
            rows[names] = rows[names] + spent if names in rows else spent
    sums: Sums = {}
    for (view, day), rows in by_day.items():
        sums[view, day] = [(*names, *columns_of(spent)) for names, spent in rows.items()]
        sums.setdefault((view, month_of(day)), []).extend(sums[view, day])
    return sums


def columns_of(spent: Spent) -> tuple[int, ...]:
    """Returns the numbers that a row of the store holds. `spent_of` reads them back."""
    return (
        spent.requests,
        spent.input_tokens,
        spent.output_tokens,
        spent.unpriced_requests,
        spent.estimated_requests,
        *divmod(spent.cost, PICO_PER_MICRO),
    )


def spent_of(columns: Sequence[Any]) -> Spent:
    requests, input_tokens, output_tokens, unpriced, estimated, micro, pico = columns
    return Spent(requests, input_tokens, output_tokens, unpriced, estimated, micro * PICO_PER_MICRO + pico)


def totals(store: Counts, view: str, period: str) -> dict[str, Spent]:
    """Returns what was spent in a day or a month, by name. `view` is "client" or "target"."""
    return {client or target: spent_of(columns) for client, target, *columns in store.history(view, [period])}
