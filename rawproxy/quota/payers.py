"""Whose quotas a request counts against: its client's, and its user's.

That is worked out once for each user, since doing so would slow every request. There may be thousands of users, and
what is kept for them is hidden from the garbage collector, whose every full pass over it would hold up the loop.
"""

from collections import OrderedDict

from msgspec import Struct

from rawproxy.config.schema import Client, Config, Quota
from rawproxy.quota.budgets import Budget, budgets_of
from rawproxy.quota.names import COST, REQUESTS, TOKENS, Key, user_name
from rawproxy.quota.token_limit import TokenLimit
from rawproxy.quota.windows import Windows

MAX_REMEMBERED = 20_000
# A running request is expected to use at most this share of `tokens_per_minute` beyond its input. So one huge answer
# does not make the next request shut out all others.
MOST_EXPECTED = 1 / 4

_NO_QUOTA = Quota()


class Payer(Struct, frozen=True, gc=False):
    """Somebody whose quota a request counts against: its client, or one of that client's users."""

    # The payer's name in `Activities`. It also names the line in which requests wait for room in the payer's budgets.
    name: str
    client: str
    user: str | None  # It is None for the client itself, and empty for the requests that name nobody.
    streams: int | None
    budgets: tuple[tuple[Budget, Key], ...]  # Each budget, with the key of what is reserved in it.
    per_minute: tuple[tuple[Key, int], ...]  # Each window that has a limit, with that limit.
    token_limit: TokenLimit | None

    def describe(self, setting: object) -> tuple[str, str]:
        """Returns the words for the payer and for one of its settings, for a message to the client."""
        if self.user is None:
            return f"client {self.client!r}", f"quota.{setting}"
        who = f"user {self.user!r}" if self.user else "the unnamed user"
        return f"{who} of client {self.client!r}", f"users.quota.{setting}"


class Paying(Struct, frozen=True, gc=False):
    """The quotas that apply to one user's requests through one client."""

    client: Client
    payers: tuple[Payer, ...] = ()  # Those of the client and the user that have a quota, with the client first.
    with_budgets: tuple[Payer, ...] = ()
    token_keys: tuple[Key, ...] = ()  # Where an attempt must reserve its tokens.
    cost_keys: tuple[Key, ...] = ()  # Where an attempt must reserve its cost.
    token_limits: tuple[TokenLimit, ...] = ()


class Payers:
    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._of_clients: dict[str, Paying] = {}
        self._of_users: OrderedDict[tuple[str, str], Paying] = OrderedDict()  # The oldest is first.

    def configure(self, config: Config) -> None:
        self._of_clients = {name: paying for name, paying in self._of_clients.items() if name in config.clients}

    def of(self, client: Client, user: str | None) -> Paying:
        known = self._of_clients.get(client.name) if user is None else self._of_users.get((client.name, user))
        if known is not None and known.client is client:  # A reload makes new clients.
            return known
        paying = self._work_out(client, user, known)
        if user is None:
            self._of_clients[client.name] = paying
        else:
            self._of_users[client.name, user] = paying
            if len(self._of_users) > MAX_REMEMBERED:
                self._of_users.popitem(last=False)
        return paying

    def _work_out(self, client: Client, user: str | None, earlier: Paying | None) -> Paying:
        if user is None or client.users is None:
            return _paying(client, self._payer(client.name, None, client.quota, earlier))
        of_client = self.of(client, None)
        if of_user := self._payer(client.name, user, client.users.quota, earlier):
            return _paying(client, of_client.payers + of_user)
        return of_client

    def _payer(self, client: str, user: str | None, quota: Quota, earlier: Paying | None) -> tuple[Payer, ...]:
        """Returns the payer of a quota, or none if that limits nothing."""
        if quota == _NO_QUOTA:
            return ()
        name = client if user is None else user_name(client, user)
        budgets = tuple((budget, (name, budget.unit)) for budget in budgets_of(quota))
        limits = (REQUESTS, quota.requests_per_minute), (TOKENS, quota.tokens_per_minute)
        per_minute = tuple(((name, unit), most) for unit, most in limits if most)
        token_limit = None
        if most := quota.tokens_per_minute:
            token_limit = TokenLimit(self._windows, (name, TOKENS), most, most_extra=int(most * MOST_EXPECTED))
            for each in earlier.token_limits if earlier else ():
                if each.key == token_limit.key:
                    token_limit.learn_from(each)
        return (Payer(name, client, user, quota.streams, budgets, per_minute, token_limit),)


def _paying(client: Client, payers: tuple[Payer, ...]) -> Paying:
    units = {key: budget.unit for payer in payers for budget, key in payer.budgets}
    return Paying(
        client,
        payers,
        with_budgets=tuple(payer for payer in payers if payer.budgets),
        token_keys=tuple(key for key, unit in units.items() if unit == TOKENS),
        cost_keys=tuple(key for key, unit in units.items() if unit == COST),
        token_limits=tuple(payer.token_limit for payer in payers if payer.token_limit),
    )
