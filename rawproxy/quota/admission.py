"""What one exchange holds of its client's quotas, and what each of its attempts holds."""

from msgspec import Struct, field

from rawproxy.config.schema import Client, Target
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Usage
from rawproxy.quota.activity import TOKENS, Activities
from rawproxy.quota.bill import Bill
from rawproxy.quota.budgets import Budget, Payer

RETRY_S = 1  # The Retry-After for a request that must wait for a running one to end, which may happen at any time.


class TokenCount:
    """The tokens that one request has put in a window. They start as an estimate, and are corrected as it runs."""

    __slots__ = ("_activities", "_by_second", "_span", "name", "total")

    def __init__(self, activities: Activities, name: str, span: int) -> None:
        self.name = name
        self.total = 0
        self._activities = activities
        self._span = span
        self._by_second: dict[int, int] = {}

    def set(self, total: int, now: float) -> None:
        """Changes the request's total. An increase is counted in the present second.

        A decrease is taken off the earliest seconds, since that is where the estimate of the input was counted.
        """
        change = total - self.total
        if not change:
            return
        self.total = total
        window = self._activities.window(self.name, TOKENS, self._span)
        if change > 0:
            second = int(now)
            self._by_second[second] = self._by_second.get(second, 0) + change
            window.add(second, change)
            return
        for second, count in self._by_second.items():
            taken = min(count, -change)
            self._by_second[second] -= taken
            if taken and abs(now - second) < self._span:
                window.add(second, -taken)
            change += taken


class RateUse(Struct):
    """What one attempt has counted against a vendor's `rate`."""

    name: str
    second: int | None  # When its request was counted. It is None if the rate does not limit requests.
    tokens: TokenCount | None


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
    user: str | None = None  # The user whom the exchange is charged to. It is None if the client has no `users`.
    # The second in which the request was counted. It is None if the request was never counted, or was refunded.
    second: int | None = None
    has_slot: bool = False  # Whether the exchange counts against the client's quota of `streams`.
    payers: tuple[Payer, ...] = ()  # Those of the client and its user that have a budget.
    units: frozenset[str] = frozenset()  # What the exchange's attempts must reserve: TOKENS, COST, both or neither.
    # For each `tokens_per_minute` quota that applies: the tokens that this exchange has counted, and the limit.
    counts: tuple[tuple[TokenCount, int], ...] = ()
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
