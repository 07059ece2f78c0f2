"""Budgets, which are the quotas that limit what is spent in a day or a month, and the payers that they apply to."""

import functools
from typing import NamedTuple

from msgspec import Struct

from rawproxy.config.schema import Client, Quota
from rawproxy.llm.price import DOLLAR, dollars
from rawproxy.quota.activity import COST, TOKENS, user_name
from rawproxy.quota.spent import Spent, month_of

_SETTINGS = ("tokens_per_day", "tokens_per_month", "cost_per_day", "cost_per_month")
MAX_REMEMBERED = 20_000


class Budget(Struct, frozen=True):
    setting: str
    most: int  # The limit, in tokens or picodollars.
    unit: str  # It is TOKENS or COST.
    is_monthly: bool

    def period(self, day: str) -> str:
        return month_of(day) if self.is_monthly else day

    def used(self, spent: Spent) -> int:
        return spent.cost if self.unit == COST else spent.tokens

    def __str__(self) -> str:
        amount = f"${dollars(self.most):f}" if self.unit == COST else self.most
        return f"{self.setting} of {amount}"


class Limits(NamedTuple):
    """A quota from the config, with its daily and monthly settings turned into Budgets."""

    quota: Quota
    budgets: tuple[Budget, ...]
    units: tuple[str, ...]  # What a request must reserve: TOKENS, COST, both or neither.


class Payer(Struct, frozen=True):
    """Somebody whose quota a request counts against: its client, or one of that client's users."""

    # The payer's key in `Activities`. It also names the line in which requests wait for room in the payer's budgets.
    name: str
    client: str
    user: str | None  # It is None for the client itself, and empty for the requests that name nobody.
    limits: Limits

    def describe(self, setting: object) -> tuple[str, str]:
        """Returns the words for the payer and for one of its settings, for a message to the client."""
        if self.user is None:
            return f"client {self.client!r}", f"quota.{setting}"
        who = f"user {self.user!r}" if self.user else "the unnamed user"
        return f"{who} of client {self.client!r}", f"users.quota.{setting}"


class Paying(Struct, frozen=True):
    """The quotas that apply to one user's requests through one client."""

    client: Client
    payers: tuple[Payer, ...]  # Those of the client and the user that have a quota, with the client first.
    with_budgets: tuple[Payer, ...]
    units: frozenset[str]  # What an attempt must reserve: TOKENS, COST, both or neither.
    per_minute: tuple[tuple[str, int], ...]  # Each payer that has `tokens_per_minute`, by name, with that limit.


class Payers:
    """Remembers who pays for each client's and user's requests, since working that out would slow every request."""

    def __init__(self) -> None:
        self._remembered: dict[tuple[str, str | None], Paying] = {}

    def of(self, client: Client, user: str | None) -> Paying:
        paying = self._remembered.get((client.name, user))
        if paying is None or paying.client is not client:  # A reload makes new clients.
            if len(self._remembered) >= MAX_REMEMBERED:
                self._remembered.clear()
            paying = self._remembered[client.name, user] = _paying(client, user)
        return paying


def _paying(client: Client, user: str | None) -> Paying:
    payers = []
    if limits := limits_of(client.quota):
        payers.append(Payer(client.name, client.name, None, limits))
    if user is not None and client.users is not None and (limits := limits_of(client.users.quota)):
        payers.append(Payer(user_name(client.name, user), client.name, user, limits))
    return Paying(
        client,
        payers=tuple(payers),
        with_budgets=tuple(payer for payer in payers if payer.limits.budgets),
        units=frozenset(unit for payer in payers for unit in payer.limits.units),
        per_minute=tuple((payer.name, most) for payer in payers if (most := payer.limits.quota.tokens_per_minute)),
    )


@functools.lru_cache(maxsize=4096)
def limits_of(quota: Quota) -> Limits | None:
    """Returns the quota with its budgets worked out, or None if the quota limits nothing."""
    if quota == Quota():
        return None
    budgets = []
    for setting in _SETTINGS:
        if (most := getattr(quota, setting)) is not None:
            unit = COST if setting.startswith("cost") else TOKENS
            amount = int(most * DOLLAR) if unit == COST else most
            budgets.append(Budget(setting, amount, unit, is_monthly=setting.endswith("month")))
    return Limits(quota, tuple(budgets), tuple(dict.fromkeys(budget.unit for budget in budgets)))
