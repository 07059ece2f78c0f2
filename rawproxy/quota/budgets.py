"""Budgets, which are the quotas that limit what is spent in a day or a month."""

import functools

from msgspec import Struct

from rawproxy.config.schema import Quota
from rawproxy.llm.price import DOLLAR, dollars
from rawproxy.quota.names import COST, TOKENS
from rawproxy.quota.spent import Spent, month_of

_SETTINGS = ("tokens_per_day", "tokens_per_month", "cost_per_day", "cost_per_month")


class Budget(Struct, frozen=True, gc=False):
    setting: str
    most: int  # The limit, in tokens or picodollars.
    unit: str  # It is TOKENS or COST.
    is_monthly: bool

    def period(self, day: str) -> str:
        return month_of(day) if self.is_monthly else day

    def used(self, spent: Spent) -> int:
        return spent.cost if self.unit == COST else spent.input_tokens + spent.output_tokens

    def __str__(self) -> str:
        amount = f"${dollars(self.most):f}" if self.unit == COST else self.most
        return f"{self.setting} of {amount}"


@functools.lru_cache(maxsize=4096)
def budgets_of(quota: Quota) -> tuple[Budget, ...]:
    budgets = []
    for setting in _SETTINGS:
        if (most := getattr(quota, setting)) is not None:
            unit = COST if setting.startswith("cost") else TOKENS
            amount = int(most * DOLLAR) if unit == COST else most
            budgets.append(Budget(setting, amount, unit, is_monthly=setting.endswith("month")))
    return tuple(budgets)
