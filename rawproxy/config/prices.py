"""Reads the prices that the operator wrote."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from rawproxy.config.costs import OwnPrice, Prices, is_regional
from rawproxy.config.node import Node
from rawproxy.config.price_list import find_listing, find_seller
from rawproxy.llm.price import FREE, QUOTED_PER
from rawproxy.net.address import Origin

MAX_DOLLARS = 10**9

_NUMBER = r"(?=\.?[0-9])(?:[0-9]{0,9}|[0-9]{1,3}(?:_[0-9]{3}){1,2})(?:\.[0-9]{0,24})?(?:e[-+]?[0-9]{1,2})?"
_AMOUNT = re.compile(rf"\$? *({_NUMBER})(?: *usd)?", re.I)

_FREE = OwnPrice(FREE)
# These built-in prices, keyed by vendor preset, apply even without the `prices` extra.
_SHIPPED = {"openai": [("omni-moderation-*", _FREE), ("text-moderation-*", _FREE)]}


def read_prices(written: Iterable[tuple[str, Node]], vendor: str, origin: Origin, path: str) -> Prices:
    """Reads a provider's prices from each pattern under its `models` that has a `price`."""
    seller = find_seller(vendor, origin, path)
    own = [*_SHIPPED.get(vendor, ()), *((pattern, _price(node, seller)) for pattern, node in written)]
    own = [(pattern, price) for pattern, price in own if price.like or price.quotes[0]]
    own.reverse()  # The sort is stable, so reversing first lets the later of two equally specific patterns win.
    own.sort(key=lambda entry: ("*" in entry[0], -len(entry[0].replace("*", ""))))
    return Prices(tuple(own), seller, is_regional(origin.authority + path))


def amount(node: Node) -> Decimal:
    """Reads an amount in US dollars.

    A comma is refused, since some people mean it as a decimal point, and inside braces YAML ends the value at it.
    """
    match = _AMOUNT.fullmatch(node.text())
    if not match or Decimal(match[1]) >= MAX_DOLLARS:
        raise node.must_be("an amount in US dollars, such as 20 or 0.125")
    return Decimal(match[1])


def _price(node: Node, seller: str | None) -> OwnPrice:
    if not node.is_mapping:
        if amount(node):
            raise node.must_be("0, or dollars a million tokens, as in {input: 1.25, output: 10}")
        return _FREE
    fields = node.fields([*QUOTED_PER, "above", "like"])
    if "like" not in fields and not (fields and fields.keys() <= {"request", "audio_hour"}):
        node.fields([*QUOTED_PER, "above", "like"], required=["input"])
    like = _listing(fields.pop("like"), seller) if "like" in fields else None
    longer = fields.pop("above").entries() if "above" in fields else {}
    quotes = {0: _quotes(fields)}
    for tokens, rates in longer.items():
        if not re.fullmatch(r"[1-9](?:_?[0-9]){0,11}", tokens):
            raise rates.error("under `above` go numbers of input tokens, as in {200000: {input: 2.5, output: 15}}")
        quotes[int(tokens)] = _quotes(rates.fields(QUOTED_PER))
    return OwnPrice(quotes, like)


def _listing(node: Node, seller: str | None) -> tuple[str, str] | None:
    listing = find_listing(node.text().strip().lower(), seller)
    if listing is None:
        node.warn(
            f"`like` names {node.text()!r}, which has no list price, so only the rates written beside it apply;"
            " check the name, or install or upgrade the `prices` extra"
        )
    return listing


def _quotes(fields: Mapping[str, Node]) -> dict[str, Decimal]:
    return {part: amount(node) for part, node in fields.items()}
