"""What a vendor bills for one attempt, and how an exchange's bills show in its record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rawproxy.config.schema import Target
from rawproxy.llm.events import Usage
from rawproxy.llm.price import DOLLAR, Cost
from rawproxy.observe.record import Record
from rawproxy.quota.spent import Spent

# In one attempt: whatever a vendor claims, totals must fit a store's integers.
MAX_TOKENS, MAX_COST = 2**32, 10**6 * DOLLAR
MAX_MODELS = 500  # that clients chose, and that are told apart in the history


@dataclass(frozen=True, slots=True)
class Bill:
    target: str
    usage: Usage
    estimated: bool  # the usage is ours, not the vendor's
    cost: int | None  # None if the model is unpriced
    exact: bool  # the usage is the vendor's, and every part of it has a price

    @classmethod
    def priced(cls, target: str, usage: Usage, estimated: bool, priced: Cost | None) -> "Bill":
        cost, complete = priced or (None, False)
        return cls(target, usage, estimated, cost, complete and not estimated)

    @property
    def spent(self) -> Spent:
        tokens = min(self.usage.input, MAX_TOKENS), min(self.usage.output, MAX_TOKENS)
        return Spent(0, *tokens, cost=min(self.cost or 0, MAX_COST))


def note_bills(record: Record, bills: Sequence[Bill]) -> None:
    usages = [bill.usage for bill in bills]
    record.input_tokens = sum(usage.input for usage in usages)
    record.output_tokens = sum(usage.output for usage in usages)
    record.cache_read_tokens = sum(usage.cached for usage in usages)
    record.cache_write_tokens = sum(usage.cache_write for usage in usages)
    record.reasoning_tokens = sum(usage.reasoning for usage in usages)
    record.usage_estimated = any(bill.estimated for bill in bills)
    if costs := [bill.cost for bill in bills if bill.cost is not None]:
        record.cost = sum(costs) / DOLLAR
        record.cost_estimated = not all(bill.exact for bill in bills)


class TargetNames:
    """Names in the history. Behind a wildcard the model is the client's own words, so only some are taken."""

    def __init__(self, hide: Callable[[str], str]) -> None:
        self._hide = hide
        self._models: set[str] = set()

    def of(self, target: Target, model: str, confirmed: bool) -> str:
        """A name is `confirmed` once a vendor has counted tokens for it."""
        if target.model is not None:
            return target.label
        if model not in self._models:
            if not confirmed or len(self._models) >= MAX_MODELS or self._hide(model) != model:
                return target.label
            self._models.add(model)
        return f"{target.provider.name}/{model}"
