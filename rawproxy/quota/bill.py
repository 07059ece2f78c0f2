"""What a vendor bills for one attempt, and how an exchange's bills show in its record."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from rawproxy.config.schema import Target
from rawproxy.llm.events import Usage
from rawproxy.llm.price import DOLLAR
from rawproxy.observe.record import Record
from rawproxy.quota.spent import Spent

# The most tokens and cost that one attempt is charged. A vendor may claim any number, and the totals must fit in a
# store's integers.
MAX_TOKENS = 2**32
MAX_COST = 10**6 * DOLLAR
MAX_MODELS = 500  # How many of the model names that clients chose are told apart in the history.


class Bill(Struct, frozen=True, gc=False):
    target: str  # The target's name in the history, from `TargetNames`.
    usage: Usage
    estimated: bool  # Whether the usage is our estimate, and not the vendor's count.
    cost: int | None  # In picodollars. It is None if the model is unpriced.
    exact: bool  # Whether the cost is exactly what the vendor will bill, as far as we can tell.
    spent: Spent  # What the bill adds to the client's totals.


class Provisional(Struct, frozen=True, array_like=True):
    """A charge that stands in for a background response's usage, which is not known yet.

    The charge is stored with the response, so that it can be corrected once the real usage is seen.
    """

    day: str
    client: str
    user: str | None
    provider: str
    model: str
    target: str  # The target's name in the history, from `TargetNames`.
    spent: Spent  # Besides tokens and cost, this says whether the request was counted as unpriced or as an estimate.


def spent_on(usage: Usage, cost: int | None) -> Spent:
    cost = cost or 0
    if usage.input + usage.output <= MAX_TOKENS and cost <= MAX_COST:
        return Spent(0, usage.input, usage.output, 0, 0, cost)
    return Spent(0, min(usage.input, MAX_TOKENS), min(usage.output, MAX_TOKENS), 0, 0, min(cost, MAX_COST))


def request_billed(bills: Sequence[Bill]) -> Spent:
    """Returns the counts of one request that had these bills, without its tokens and cost."""
    priced = [bill for bill in bills if bill.cost is not None]
    is_estimated = bool(priced) and not all(bill.exact for bill in bills)
    return Spent(1, unpriced_requests=int(len(priced) < len(bills)), estimated_requests=int(is_estimated))


def with_request(bill: Bill) -> Spent:
    """Returns the same as `bill.spent + request_billed([bill])`, but more quickly."""
    spent = bill.spent
    if bill.cost is None:
        return Spent(1, spent.input_tokens, spent.output_tokens, 1, 0, spent.cost)
    return Spent(1, spent.input_tokens, spent.output_tokens, 0, 0 if bill.exact else 1, spent.cost)


def note_bills(record: Record, bills: Sequence[Bill]) -> None:
    input_tokens = output_tokens = 0
    cost = None
    exact = True
    for bill in bills:
        usage = bill.usage
        input_tokens += usage.input
        output_tokens += usage.output
        record.cache_read_tokens += usage.cached
        record.cache_write_tokens += usage.cache_write
        record.reasoning_tokens += usage.reasoning
        record.usage_estimated |= bill.estimated
        exact &= bill.exact
        if bill.cost is not None:
            cost = (cost or 0) + bill.cost
    record.input_tokens = input_tokens
    record.output_tokens = output_tokens
    if cost is not None:
        record.cost = cost / DOLLAR
        record.cost_estimated = not exact


class TargetNames:
    """Chooses the name under which a target's spending is kept in the store's history.

    Behind a wildcard, the model's name is whatever the client sent. Such a name is used only once a vendor has counted
    tokens for it, and at most MAX_MODELS are used, so that a client cannot fill the store with made-up names.
    """

    def __init__(self, hide: Callable[[str], str]) -> None:
        self._hide = hide
        self._models: set[str] = set()

    def of(self, target: Target, model: str, confirmed: bool) -> str:
        """Returns the target's name in the history. `confirmed` says that the vendor has counted this call's tokens."""
        if target.model is not None:
            return target.label
        if model not in self._models:
            if not confirmed or len(self._models) >= MAX_MODELS or self._hide(model) != model:
                return target.label
            self._models.add(model)
        return f"{target.provider.name}/{model}"
