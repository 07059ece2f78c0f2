"""Works out what a call to a provider costs.

The operator's own price comes first, then the cost that the vendor itself reports, and then the list price of the model
that answered. Where several models took part in a call, each step is priced by its own model.
"""

import functools
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace

from rawproxy.config.price_list import list_quotes
from rawproxy.llm.events import Usage
from rawproxy.llm.patterns import matches
from rawproxy.llm.price import DOLLAR, TOKEN_PARTS, Cost, Price, Quotes

# Vendors charge about a tenth more for the tokens of a call that is kept within one region. The price list has no
# regional rates, so its rates are multiplied by this factor.
_REGIONAL_FACTOR = Decimal("1.1")
_REGIONAL_ADDRESS = re.compile(r"/locations/(?!global\b)|^[a-z]+\.api\.openai\.com|^[a-z]+-api\.together\.")
_PREDATES_REGIONAL_RATES = re.compile(r"gemini-[12]|embedding|claude-3|claude-[a-z]+-4(?:-1)?(?:@|-20|$)")
# These models search the web on every call, and bill for that, but do not count it in their usage.
_ALWAYS_SEARCHES = re.compile(r"-search(?:-preview|-api|$)|[-:]online$|(?:^|/)compound")
MAX_REMEMBERED = 256


@dataclass(frozen=True, slots=True, eq=False)
class OwnPrice:
    """A `price` in the config."""

    quotes: Quotes
    # The seller and model in the price list that supply the rates which `quotes` lacks.
    like: tuple[str, str] | None = None


class _Found(NamedTuple):
    price: Price
    exact: bool  # False if the call's service tier or region may be billed at another price.


class _Terms(NamedTuple):
    """All that a price depends on, besides the model."""

    tier: str
    geography: str
    minute: int  # Some list prices change with the date, or with the time of day.


@dataclass(frozen=True, slots=True)
class Prices:
    """One provider's prices."""

    # The prices in the config, each with its pattern of model names. The most specific pattern comes first.
    own: tuple[tuple[str, OwnPrice], ...] = ()
    seller: str | None = None  # The vendor in the price list whose prices apply.
    regional: bool = False  # The provider's address keeps its calls within one region.
    # Caches the price of calls that use only text tokens. The key is the model asked for, the model that answered, and
    # the minute.
    _remembered: dict[tuple[str, str, float], _Found | None] = field(default_factory=dict, compare=False, repr=False)

    def cost(self, model: str, usage: Usage, now: float) -> Cost | None:
        """Returns the cost of a call that asked for `model`, or None if it is unpriced."""
        if not self.own and self.seller is None and usage.reported_cost is None and not usage.waived:
            return None
        ordinary = Usage(usage.input, usage.output, usage.cached, usage.reasoning, usage.cache_write, model=usage.model)
        if usage == ordinary and usage.cached + usage.cache_write <= usage.input and usage.reasoning <= usage.output:
            key = model, usage.model, now // 60
            found = self._remembered[key] if key in self._remembered else self._remember(key, usage)
            if found is not None:
                return Cost(found.price.text_cost(usage), found.exact)
        return self._cost_in_full(model.lower(), usage, now)

    def _remember(self, key: tuple[str, str, float], usage: Usage) -> _Found | None:
        """Finds and caches the price of calls that use only text tokens.

        Returns None if the model has no price, or if it also charges a fee for each request or search.
        """
        model, _, minute = key
        names = self._names(model.lower(), usage)
        found = self._find(names, _Terms("", "", int(minute)))
        if found is not None and (not found.price.is_by_the_token() or any(map(_ALWAYS_SEARCHES.search, names))):
            found = None
        if len(self._remembered) >= MAX_REMEMBERED:
            self._remembered.clear()
        self._remembered[key] = found
        return found

    def _cost_in_full(self, model: str, usage: Usage, now: float) -> Cost | None:
        if usage.reported_cost is not None and self._own_price(self._names(model, usage)) is None:
            return Cost(round(usage.reported_cost * DOLLAR), exact=True)
        terms = _Terms(usage.tier, usage.geography, int(now // 60))
        total = self._step_cost(model, _without_steps(usage), terms)
        for step in usage.steps:
            cost = self._step_cost(model, step, terms)
            if total is None or cost is None:
                return None
            total = Cost(total.amount + cost.amount, total.exact and cost.exact)
        return total

    def covers(self, model: str, now: float) -> bool:
        """Returns whether the config or the price list has a price for the model."""
        return self._find([model.lower()], _Terms("", "", int(now // 60))) is not None

    def _step_cost(self, model: str, usage: Usage, terms: _Terms) -> Cost | None:
        if usage.waived:
            return Cost(0, exact=True)
        names = self._names(model, usage)
        found = self._find(names, terms)
        if found is None and usage.other_model and (asked := self._find([model], terms)):
            found = _Found(asked.price, exact=False)
        if found is None:
            return None
        if not usage.searches and not found.price.has_rate("request") and any(map(_ALWAYS_SEARCHES.search, names)):
            usage = replace(usage, searches=1)
        cost = found.price.cost(usage)
        return cost and Cost(cost.amount, found.price.is_free or (cost.exact and found.exact and not usage.uncertain))

    def _names(self, model: str, usage: Usage) -> list[str]:
        """Returns the names under which a price is sought: the one asked for, then the one that the answer gives."""
        answered = usage.model.lower()
        if not answered or answered == model:
            return [model]
        return [answered] if usage.other_model else [model, answered]

    def _own_price(self, names: list[str]) -> OwnPrice | None:
        return next((price for name in names for pattern, price in self.own if matches(pattern, name)), None)

    def _find(self, names: list[str], terms: _Terms) -> _Found | None:
        if own := self._own_price(names):
            return _from_config(own, self.regional, terms)
        if self.seller is None:
            return None
        # The name asked for may be an alias, or an Azure deployment, so the list is asked for the answer's name first.
        # But Bedrock's inference profiles and variants such as `:free` change the price, and answers leave them out.
        if self.seller != "aws" and not names[0].startswith(f"{names[-1]}:"):
            names = names[::-1]
        return next(filter(None, (_from_list(self.seller, name, self.regional, terms) for name in names)), None)


def is_regional(address: str) -> bool:
    """Returns whether a provider's host and path are those of a vendor's endpoint for one region."""
    return _REGIONAL_ADDRESS.search(address) is not None


def _without_steps(usage: Usage) -> Usage:
    """Returns a call's usage without the tokens of its `steps`, since each step is priced separately."""
    if not usage.steps:
        return usage
    counts = ("input", "output", "cached", "cache_write", "cache_write_1h")
    rest = {name: getattr(usage, name) - sum(getattr(step, name) for step in usage.steps) for name in counts}
    return replace(usage, **rest)


@functools.lru_cache(maxsize=1024)
def _from_config(own: OwnPrice, regional: bool, terms: _Terms) -> _Found:
    listed = own.like and _listed(*own.like, regional, terms)
    quotes, exact = listed or ({}, True)
    # A rate in the config replaces the list's rate, including the list's higher rates for long prompts.
    merged = {
        above: {part: quote for part, quote in rates.items() if part not in own.quotes[0]}
        for above, rates in quotes.items()
    }
    for above, rates in own.quotes.items():
        merged.setdefault(above, {}).update(rates)
    if own.quotes[0] and (terms.tier or terms.geography):
        # The config gives only standard rates, but this call was billed at the rate of a service tier or a region.
        exact = False
    return _Found(Price.quoted(merged), exact)


@functools.lru_cache(maxsize=1024)
def _from_list(seller: str, name: str, regional: bool, terms: _Terms) -> _Found | None:
    listed = _listed(seller, name, regional, terms)
    return listed and _Found(Price.quoted(listed[0]), listed[1])


def _listed(seller: str, name: str, regional: bool, terms: _Terms) -> tuple[Quotes, bool] | None:
    """Returns a model's list rates with any regional surcharge, and whether they are exact. None if it is unlisted."""
    listed = list_quotes(seller, name, terms.tier, terms.minute * 60)
    if listed is None:
        return None
    quotes = listed.quotes
    if (regional or terms.geography) and not _PREDATES_REGIONAL_RATES.search(name):
        quotes = {
            above: {part: quote * _REGIONAL_FACTOR if part in TOKEN_PARTS else quote for part, quote in rates.items()}
            for above, rates in quotes.items()
        }
    return quotes, listed.has_tier and not regional and not terms.geography
