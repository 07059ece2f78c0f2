"""Judges whether a payer's quota allows a request now, over all processes. Nothing here changes a count."""

from collections.abc import Iterable, Mapping

from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.quota.activity import REQUESTS, TOKENS
from rawproxy.quota.admission import RETRY_S, Crowded
from rawproxy.quota.budgets import Budget, Payer
from rawproxy.quota.spent import day_of, end_of, month_of
from rawproxy.quota.tally import Tally

# A limit that has been reached: the seconds until it lifts, its payer, and its description for the client.
_Reached = tuple[float, Payer, str]


class Quotas:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._activities = tally.activities

    def check(self, payers: Iterable[Payer], now: float, counts_request: bool) -> None:
        """Raises Refused if any quota has been reached. Of several, it names the one that lifts last."""
        reached: list[_Reached] = []
        for payer in payers:
            quota = payer.limits.quota
            if quota.streams and self._activities.streams(payer.name, now) >= quota.streams:
                reached.append((RETRY_S, payer, f"streams of {quota.streams}"))
            for budget in payer.limits.budgets:
                if self._left(payer, budget, now) <= 0:
                    reached.append(_spent(payer, budget, now))
            requests = quota.requests_per_minute if counts_request else None
            for unit, most in (REQUESTS, requests), (TOKENS, quota.tokens_per_minute):
                if most and (window := self._activities.window(payer.name, unit)).used(now) >= most:
                    reached.append((window.wait_until_under(most, now), payer, f"{unit}_per_minute of {most}"))
        if reached:
            raise _refusal(*max(reached, key=lambda each: each[0]))

    def check_room(self, payers: Iterable[Payer], now: float, must_fit: Mapping[str, int] | None = None) -> None:
        """Raises Refused if a budget is spent, or else Crowded if running requests have reserved the rest of one.

        The request's own size is normally ignored, so a budget can be spent to its end, and is overrun by one request
        at most. A request that must not overrun a budget gives its size in `must_fit`, in TOKENS and COST.
        """
        crowded = None
        for payer in payers:
            for budget in payer.limits.budgets:
                left = self._left(payer, budget, now)
                if left <= 0:
                    raise _refusal(*_spent(payer, budget, now))
                room = left - self._activities.reserved(payer.name, budget.unit, now)
                if room <= 0 or (must_fit is not None and room < must_fit[budget.unit]):
                    # The last crowded payer wins, and a user comes after its client. So a request waits in its user's
                    # line if both are crowded.
                    crowded = payer, budget
        if crowded is not None:
            raise Crowded(*crowded)

    def _left(self, payer: Payer, budget: Budget, now: float) -> int:
        today = day_of(now)
        period = month_of(today) if budget.is_monthly else today
        if payer.user is None:
            spent = self._tally.used(payer.client, period, today)
        else:
            spent = self._tally.users.spent(period, payer.client, payer.user)
        return budget.most - budget.used(spent)


def _spent(payer: Payer, budget: Budget, now: float) -> _Reached:
    end = end_of(budget.period(day_of(now)))
    return end.timestamp() - now, payer, f"{budget}, which resets at {end:%Y-%m-%d %H:%M} UTC"


def _refusal(wait_s: float, payer: Payer, limit: str) -> Refused:
    who, setting = payer.describe(limit)
    return Refused(Code.CLIENT_LIMIT, f"{who} has reached its {setting}", retry_after_s=wait_s)
