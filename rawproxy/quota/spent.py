"""What has been spent, and the periods that it is counted in: days and months of UTC, named as in ISO 8601."""

import functools
import operator
from collections.abc import Collection, Sequence
from datetime import UTC, date, datetime, timedelta

from msgspec import Struct
from msgspec.structs import astuple

DAY_S = 86400
# Old data is deleted by counting back from before this many of the latest days with spending, since a wrong clock may
# have dated those.
UNTRUSTED_DAYS = 3


class Spent(Struct, frozen=True, array_like=True, gc=False):
    """Requests, tokens and money. The order of the fields is part of the stored formats."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    unpriced_requests: int = 0  # The requests whose cost is not known, and so is missing from `cost`.
    estimated_requests: int = 0
    cost: int = 0  # In picodollars.

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def known_cost(self) -> int | None:
        """The cost, or None if all the requests were unpriced, so that they are never shown as free."""
        return None if self.unpriced_requests and not self.cost else self.cost

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.unpriced_requests + other.unpriced_requests,
            self.estimated_requests + other.estimated_requests,
            self.cost + other.cost,
        )

    def __sub__(self, other: "Spent") -> "Spent":
        return Spent(*map(operator.sub, astuple(self), astuple(other)))


def total_of(parts: Sequence[Spent]) -> Spent:
    """Returns the sum of one or more parts. Summing by column is several times quicker than adding one by one."""
    return parts[0] if len(parts) == 1 else Spent(*map(sum, zip(*map(astuple, parts), strict=True)))


NOTHING = Spent()
NO_TARGET = ""  # The target of a request that no vendor billed, and of all that release 0.1 counted.

Charges = dict[tuple[str, str, str], Spent]  # The key is a day, a client and a target.


def day_of(when: float) -> str:
    return _name_of_day(when // DAY_S)


@functools.lru_cache(maxsize=8)
def _name_of_day(number: float) -> str:
    return str(datetime.fromtimestamp(number * DAY_S, UTC).date())


def month_of(day: str) -> str:
    return day[:7]


def days_before(day: str, count: int) -> str:
    return str(date.fromisoformat(day) - timedelta(count))


def trusted_day(days_with_spending: Collection[str], today: str) -> str | None:
    """Returns a day that has surely come, from which to count back when deleting old data.

    Returns None if too few days have any spending. Today's date alone cannot be trusted: if the clock jumped a year
    ahead for a moment, everything would seem old.
    """
    past = sorted(day for day in days_with_spending if day <= today)
    return past[-UNTRUSTED_DAYS - 1] if len(past) > UNTRUSTED_DAYS else None


def periods_to_forget(periods: Collection[str], today: str) -> list[str]:
    """Returns those of these days and months that are surely over, so that no quota depends on them any more."""
    day = trusted_day([period for period in periods if period != month_of(period)], today)
    return [period for period in periods if period < day and period != month_of(day)] if day else []


@functools.lru_cache(maxsize=32)
def end_of(period: str) -> datetime:
    """Returns the moment at which a day or a month ends."""
    if period != month_of(period):
        return datetime.fromisoformat(period).replace(tzinfo=UTC) + timedelta(1)
    return (datetime.fromisoformat(f"{period}-01") + timedelta(31)).replace(day=1, tzinfo=UTC)
