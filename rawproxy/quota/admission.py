"""What one exchange holds of its client's quotas, and what each of its attempts holds."""

from msgspec import Struct, field

from rawproxy.config.schema import Client, Target
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Usage
from rawproxy.quota.bill import Bill
from rawproxy.quota.budgets import Budget
from rawproxy.quota.payers import Payer, Paying
from rawproxy.quota.rates import RateUse
from rawproxy.quota.token_limit import TokenCount

RETRY_S = 1  # The Retry-After for a request that must wait for a running one to end, which may happen at any time.


class Reservation(Struct, eq=False, gc=False):
    """What one attempt is expected to spend, and holds until it ends."""

    target: Target
    model: str
    expected: Usage  # The estimated input, and the most output that is reserved.
    tokens: int = 0  # The tokens that the attempt holds in budgets of tokens.
    cost: int = 0  # The picodollars that the attempt holds in budgets of cost.
    output_seen: int = 0
    rate: RateUse | None = None


class Admission(Struct, gc=False):
    """What one exchange holds of its quotas, and what it has been billed."""

    client: Client
    paying: Paying
    user: str | None = None  # The user whom the exchange is charged to. It is None if the client has no `users`.
    has_slot: bool = False  # Whether the exchange counts against the client's quota of `streams`.
    # The day and the second in which the request was counted. The day is None if it never was, or was refunded.
    day: str | None = None
    second: int = 0
    counts: tuple[TokenCount, ...] = ()  # What the exchange has counted against each `tokens_per_minute` quota.
    is_under_first_bill: bool = False  # Whether the request is now counted under its first bill's target.
    reservations: list[Reservation] = field(default_factory=list)
    bills: list[Bill] = field(default_factory=list)


class Crowded(Exception):
    """A budget is not spent, but running requests have reserved all that is left of it. The request may wait."""

    def __init__(self, payer: Payer, budget: Budget) -> None:
        super().__init__()
        self.line = payer.name
        self._payer = payer
        self._budget = budget

    @property
    def failure(self) -> Failure:
        """What the client is told if the request can wait no longer."""
        who, setting = self._payer.describe(self._budget)
        message = f"{who} has running requests that may use up its {setting}; retry in a second"
        return Failure(Code.CLIENT_LIMIT, message, retry_after_s=RETRY_S)


class Unsettled(Refused):
    """A payer's `tokens_per_minute` is reached, but only if running requests use all that we guess they will.

    The request may wait to see whether they do. One that cannot wait is refused.
    """

    def __init__(self, payer: Payer, message: str, retry_after_s: float) -> None:
        super().__init__(Code.CLIENT_LIMIT, message, retry_after_s=retry_after_s)
        self.line = line_for_tokens(payer.name)


def line_for_tokens(payer: str) -> str:
    """Returns the name of the line in which requests wait for room in a payer's `tokens_per_minute`."""
    return f"{payer} (tokens a minute)"
