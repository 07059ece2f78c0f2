"""Looks up vendors' list prices in genai-prices, which the `prices` extra installs. Nothing is fetched.

We take only its rates and do the sums ourselves, since its own calculation would cost each request a quarter of a
millisecond. A *seller* is a vendor as that list names it.
"""

import functools
import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from rawproxy.llm.price import FREE, Quotes
from rawproxy.net.address import Origin

# Maps each of our vendor presets to its name in the price list.
_SELLERS = {
    **{name: name for name in ("anthropic", "azure", "cohere", "deepseek", "fireworks", "groq", "minimax", "mistral")},
    **{name: name for name in ("openai", "openrouter", "perplexity", "together")},
    "bedrock": "aws",
    "gemini": "google",
    "kimi": "moonshotai",
    "vertex": "google",
    "xai": "x-ai",
    "zhipu": "zhipuai",
}
# These sellers make their own models. A model that is named without a seller is looked up in their lists.
_MAKERS = ("openai", "anthropic", "google", "mistral", "deepseek", "x-ai", "cohere", "moonshotai", "zhipuai")
# The list's name for each part of our prices.
_PARTS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cache_read": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "reasoning": "output_reasoning_mtok",
    "input_audio": "input_audio_mtok",
    "input_image": "input_image_mtok",
    "input_video": "input_video_mtok",
    "cache_read_audio": "cache_audio_read_mtok",
    "cache_read_image": "cache_image_read_mtok",
    "output_audio": "output_audio_mtok",
    "output_image": "output_image_mtok",
    "search": "web_searches_kcount",
    "file_search": "storage_searches_kcount",
    "request": "requests_kcount",
    "audio_hour": "audio_hours",
}


class Listed(NamedTuple):
    quotes: Quotes
    has_tier: bool  # False if the seller lists no rates of its own for the service tier that was asked for.


def find_seller(vendor: str, origin: Origin, path: str) -> str | None:
    """Returns the seller whose list prices apply to a provider, or None.

    An unknown vendor without TLS is taken for a local server, and gets None without the cost of importing the list.
    """
    if vendor not in _SELLERS and not origin.tls:
        return None
    sellers = _sellers()
    url = f"https://{origin.authority}{path}"
    by_address = next((name for name, seller in sellers.items() if re.match(seller.api_pattern, url)), None)
    name = by_address or _SELLERS.get(vendor)
    return name if name in sellers else None


def find_listing(name: str, seller: str | None) -> tuple[str, str] | None:
    """Returns the seller and model that `like: NAME` means, or None. NAME may have a preset, as in `openai/gpt-4o`."""
    preset, _, model = name.partition("/")
    candidates = [(seller, name), (_SELLERS.get(preset), model), *((maker, name) for maker in _MAKERS)]
    return next(((each, model) for each, model in candidates if each in _sellers() and _find_model(each, model)), None)


def list_quotes(seller: str, name: str, tier: str, now: float) -> Listed | None:
    """Returns a model's list price in a service tier at a time, or None if the list has no rate that we can use."""
    model = _find_model(seller, name)
    if model is None:
        return None
    context = {"service_tier": tier, "speed": tier, "processing": tier} if tier else None
    listed = model.get_prices(datetime.fromtimestamp(now, UTC), context)
    quotes: dict[int, dict[str, Decimal]] = {0: {}}
    for part, key in _PARTS.items():
        if (quote := getattr(listed, key)) is not None:
            quotes[0][part] = getattr(quote, "base", quote)
            for step in getattr(quote, "tiers", ()):
                quotes.setdefault(step.start, {})[part] = step.price
    if not quotes[0]:
        if any(vars(listed).values()):
            return None  # The model is priced in a unit that no answer reports, such as characters or pages.
        return Listed(FREE, has_tier=True)
    # The list gives a reseller such as Azure the maker's models too. The maker's rate for a service tier is only a
    # guess at the reseller's, so a tier counts as listed only for the seller's own models.
    is_own_model = any(model is own for own in _sellers()[seller].models)
    lists_tier = any(tier in variant.when.values() for variant in model.price_variants or ())
    return Listed(quotes, has_tier=not tier or (is_own_model and lists_tier))


def _find_model(seller: str, name: str) -> Any:
    sellers = _sellers()
    # Google's APIs put a prefix before the listed name, as in `google/gemini-2.5-pro` and `models/gemini-2.5-pro`.
    names = [name, name.rpartition("/")[2]] if seller == "google" else [name]
    found = (sellers[seller].find_model(each, all_providers=list(sellers.values())) for each in names)
    return next(filter(None, found), None)


@functools.cache
def _sellers() -> dict[str, Any]:
    try:
        from genai_prices.data_snapshot import get_snapshot
    except ImportError:
        return {}
    return {seller.id: seller for seller in get_snapshot().providers}
