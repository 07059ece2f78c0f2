"""Judges whether a payer's quota allows a request now, over all processes. Nothing here changes a count."""

from collections.abc import Iterable, Mapping

from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.quota.admission import RETRY_S, Crowded, Unsettled
from rawproxy.quota.budgets import Budget
from rawproxy.quota.names import REQUESTS, Key
from rawproxy.quota.payers import Payer
from rawproxy.quota.spent import end_of, month_of
from rawproxy.quota.tally import Tally

# A limit that has been reached: the seconds until it lifts, its payer, and its description for the client.
_Reached = tuple[float, Payer, str]


class Quotas:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._users = tally.users
        self._activities = tally.activities
        self._windows = tally.activities.windows

    def check(self, payers: Iterable[Payer], now: float, today: str, counts_request: bool) -> Unsettled | None:
        """Raises Refused if any quota has been reached. Of several, it names the one that lifts last.

        If only our guesses at running requests' output reach them, the refusal is returned and not raised.
        """
        reached: list[_Reached] = []
        unsettled = 0  # How many of those only guesses have reached.
        for payer in payers:
            if payer.streams and self._activities.streams(payer.name, now) >= payer.streams:
                reached.append((RETRY_S, payer, f"streams of {payer.streams}"))
            for budget, _ in payer.budgets:
                if self._left(payer, budget, today) <= 0:
                    reached.append(_spent(payer, budget, now, today))
            for key, most in payer.per_minute:
                used = self._windows[key].used(int(now))
                if used >= most and (counts_request or key[1] != REQUESTS):
                    reached.append(self._full(payer, key, most, now))
                    unsettled += used - self._guessed(payer, key, int(now)) < most
        if not reached:
            return None
        wait_s, payer, limit = max(reached, key=lambda each: each[0])
        if unsettled < len(reached):
            raise _refusal(wait_s, payer, limit)
        # A user comes after its client, so a request waits in its user's line if both limits are in its way.
        return Unsettled(reached[-1][1], _message(payer, limit), wait_s)

    def _guessed(self, payer: Payer, key: Key, second: int) -> int:
        """Returns about how much of a window's total is guesses. Each other process is taken to have as many as ours.

        Sharing the true figure would slow every request, and an error only changes whether a request that does
        not fit now may wait.
        """
        limit = payer.token_limit
        return limit.guessed(second) * self._activities.processes if limit is not None and limit.key == key else 0

    def check_room(
        self, payers: Iterable[Payer], now: float, today: str, must_fit: Mapping[str, int] | None = None
    ) -> None:
        """Raises Refused if a budget is spent, or else Crowded if running requests have reserved the rest of one.

        The request's own size is normally ignored, so a budget can be spent to its end, and is overrun by one request
        at most. A request that must not overrun a budget gives its size in `must_fit`, in TOKENS and COST.
        """
        crowded = None
        for payer in payers:
            for budget, key in payer.budgets:
                left = self._left(payer, budget, today)
                if left <= 0:
                    raise _refusal(*_spent(payer, budget, now, today))
                room = left - self._activities.reserved(key, now)
                if room <= 0 or (must_fit is not None and room < must_fit[budget.unit]):
                    # The last crowded payer wins, and a user comes after its client. So a request waits in its user's
                    # line if both are crowded.
                    crowded = payer, budget
        if crowded is not None:
            raise Crowded(*crowded)

    def _left(self, payer: Payer, budget: Budget, today: str) -> int:
        period = month_of(today) if budget.is_monthly else today
        if payer.user is None:
            return budget.most - budget.used(self._tally.used(payer.client, period, today))
        return budget.most - budget.used(self._users.spent(period, payer.client, payer.user))

    def _full(self, payer: Payer, key: Key, most: int, now: float) -> _Reached:
        _, unit = key
        return self._windows[key].wait_until_under(most, now), payer, f"{unit}_per_minute of {most}"


def _spent(payer: Payer, budget: Budget, now: float, today: str) -> _Reached:
    end = end_of(budget.period(today))
    return end.timestamp() - now, payer, f"{budget}, which resets at {end:%Y-%m-%d %H:%M} UTC"


def _refusal(wait_s: float, payer: Payer, limit: str) -> Refused:
    return Refused(Code.CLIENT_LIMIT, _message(payer, limit), retry_after_s=wait_s)


def _message(payer: Payer, limit: str) -> str:
    who, setting = payer.describe(limit)
    return f"{who} has reached its {setting}"
