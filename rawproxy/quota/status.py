"""Spending as /status, /v1/usage and the metrics show it.

A worker hands over its raw totals, which are turned into documents only when somebody asks.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, field

from rawproxy.config.schema import Client, Quota
from rawproxy.llm.price import DOLLAR
from rawproxy.quota.budgets import budgets_of
from rawproxy.quota.names import COST, REQUESTS, TOKENS, user_name
from rawproxy.quota.spent import NO_TARGET, NOTHING, Spent, day_of, end_of, month_of
from rawproxy.quota.tally import Tally

TOP_TARGETS = 10

Document = dict[str, Any]


class Busy(Struct, frozen=True, array_like=True):
    """The present use of the quotas that are not daily or monthly budgets. Each field is named for its quota."""

    requests_per_minute: int = 0
    streams: int = 0
    tokens_per_minute: int = 0


class UserSpending(Struct, array_like=True):
    user: str
    today: Spent
    this_month: Spent
    busy: Busy


class Spending(Struct):
    """What all processes have spent."""

    day: str
    known: bool = True  # It is False until the store has been read, since the totals lack earlier spending until then.
    busy: dict[str, Busy] = field(default_factory=dict)
    clients_today: dict[str, Spent] = field(default_factory=dict)
    clients_this_month: dict[str, Spent] = field(default_factory=dict)
    targets_today: dict[str, Spent] = field(default_factory=dict)
    targets_this_month: dict[str, Spent] = field(default_factory=dict)
    top_users: dict[str, list[UserSpending]] = field(default_factory=dict)  # By client.

    def of_client(self, client: Client) -> Document:
        busy = self.busy.get(client.name, Busy())
        today = self.clients_today.get(client.name, NOTHING)
        this_month = self.clients_this_month.get(client.name, NOTHING)
        document = {
            "day": self.day,
            "known": self.known,
            **self._fields(today, this_month),
            "requests_last_minute": busy.requests_per_minute,
            "streams": busy.streams,
            "quotas": dict(self._quotas(client.quota, today, this_month, busy)),
        }
        if client.users is not None:
            quota = client.users.quota
            document["top_users"] = [self._of_user(each, quota) for each in self.top_users.get(client.name, ())]
        return document

    def _of_user(self, spending: UserSpending, quota: Quota) -> Document:
        return {
            "user": spending.user or None,
            **self._fields(spending.today, spending.this_month),
            "quotas": dict(self._quotas(quota, spending.today, spending.this_month, spending.busy)),
        }

    def _quotas(self, quota: Quota, today: Spent, this_month: Spent, busy: Busy) -> Iterator[tuple[str, Document]]:
        for setting in Busy.__struct_fields__:
            if most := getattr(quota, setting):
                used = getattr(busy, setting)
                yield setting, {"limit": most, "used": used, "share": used / most}
        for budget in budgets_of(quota):
            used = budget.used(this_month if budget.is_monthly else today)
            shown: Document = {"limit": _shown(budget.most, budget.unit), "used": None, "share": None}
            if self.known:
                shown["used"] = _shown(used, budget.unit)
                shown["share"] = used / budget.most
            yield budget.setting, shown | {"resets_at": end_of(budget.period(self.day))}

    def shares(self, clients: Iterable[Client]) -> dict[tuple[str, str], float]:
        """Returns how much of each quota is used, by client and setting. Those that are not known are left out."""
        shares = {}
        for client in clients:
            today = self.clients_today.get(client.name, NOTHING)
            this_month = self.clients_this_month.get(client.name, NOTHING)
            for setting, shown in self._quotas(client.quota, today, this_month, self.busy.get(client.name, Busy())):
                if shown["share"] is not None:
                    shares[client.name, setting] = shown["share"]
        return shares

    def top_targets(self) -> list[Document]:
        """Returns the targets that have cost most this month."""
        month = self.targets_this_month if self.known else {}
        ranked = sorted(month.keys() - {NO_TARGET}, key=lambda name: (-month[name].cost, -month[name].tokens, name))
        return [
            {"target": name, **self._fields(self.targets_today.get(name, NOTHING), month[name])}
            for name in ranked[:TOP_TARGETS]
        ]

    def _fields(self, today: Spent, this_month: Spent) -> Document:
        fields: Document = {}
        for when, spent in ("today", today), ("this_month", this_month):
            fields |= {
                f"requests_{when}": spent.requests,
                f"tokens_{when}": spent.tokens,
                f"input_tokens_{when}": spent.input_tokens,
                f"output_tokens_{when}": spent.output_tokens,
                f"cost_{when}": None if spent.known_cost is None else spent.cost / DOLLAR,
                f"unpriced_requests_{when}": spent.unpriced_requests,
            }
        return fields if self.known else dict.fromkeys(fields)


def _shown(amount: int, unit: str) -> float:
    return amount / DOLLAR if unit == COST else amount


def take_spending(tally: Tally, now: float, only_client: str | None) -> Spending:
    day = day_of(now)
    month = month_of(day)
    activities = tally.activities

    def busy(name: str) -> Busy:
        requests = activities.last_minute(name, REQUESTS, now)
        return Busy(requests, activities.streams(name, now), activities.last_minute(name, TOKENS, now))

    def of_user(client: str, user: str) -> UserSpending:
        today = tally.users.spent(day, client, user)
        return UserSpending(user, today, tally.users.spent(month, client, user), busy(user_name(client, user)))

    clients = activities.active_clients() | tally.users.clients(month) if only_client is None else {only_client}
    top_users = {client: tally.users.top(month, client) for client in clients} if tally.knows_users else {}
    return Spending(
        day,
        known=tally.knows_clients,
        busy={client: busy(client) for client in clients},
        clients_today=tally.totals("client", day),
        clients_this_month=tally.totals("client", month),
        targets_today=tally.totals("target", day),
        targets_this_month=tally.totals("target", month),
        top_users={client: [of_user(client, user) for user in users] for client, users in top_users.items() if users},
    )
