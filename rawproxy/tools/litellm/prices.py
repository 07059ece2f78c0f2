"""Turns a deployment's custom costs and `base_model` into our `price`."""

import importlib.util

from rawproxy.config.price_list import find_listing
from rawproxy.llm.request import Json, present
from rawproxy.tools.litellm.source import Section

# LiteLLM's name for each of our rates, and the number of its units that one of our rates covers.
_RATES = {
    "input": ("input_cost_per_token", 10**6),
    "output": ("output_cost_per_token", 10**6),
    "cache_read": ("cache_read_input_token_cost", 10**6),
    "cache_write": ("cache_creation_input_token_cost", 10**6),
    "cache_write_1h": ("cache_creation_input_token_cost_above_1hr", 10**6),
    "reasoning": ("output_cost_per_reasoning_token", 10**6),
    "input_audio": ("input_cost_per_audio_token", 10**6),
    "output_audio": ("output_cost_per_audio_token", 10**6),
}
# LiteLLM's names and units for our rates on calls that are not billed by the token.
_CALL_RATES = {
    "request": [("output_cost_per_image", 1000), ("input_cost_per_image", 1000), ("input_cost_per_query", 1000)],
    "audio_hour": [("input_cost_per_second", 3600)],
}
_OWN_SERVERS = (None, "vllm", "sglang", "ollama", "llamacpp")  # These are self-hosted, so they have no list prices.


def read_price(params: Section, info: Section, vendor: str | None, model: str) -> Json | None:
    """Returns the deployment's `price`, or None if the list price of its model applies."""
    rates = _token_rates(params) or _token_rates(info) or _call_rates(params) or _call_rates(info)
    if base_model := info.text("base_model") or params.text("base_model"):
        like = _listed_name(vendor, base_model.rpartition("/")[2]) or _listed_name(None, base_model)
        if like is None:
            info.note("base_model", "it has no list price here, so write the model's `price` yourself")
        return present(like=like) | rates or None
    lacks_cache_rates = rates.get("input") and not {"cache_read", "cache_write"} <= rates.keys()
    if lacks_cache_rates and vendor not in _OWN_SERVERS and "*" not in model:
        # LiteLLM lays custom costs over the model's listed ones, so its cache rates still apply.
        return present(like=_listed_name(vendor, model)) | rates
    return rates or None


def _token_rates(section: Section) -> Json:
    if _RATES["input"][0] not in section.left:
        return {}
    rates = present(**{ours: _rate(section, *theirs) for ours, theirs in _RATES.items()})
    return rates if "input" in rates else {}


def _call_rates(section: Section) -> Json:
    for ours, spellings in _CALL_RATES.items():
        for theirs in spellings:
            if (rate := _rate(section, *theirs)) is not None:
                return {ours: rate}
    return {}


def _rate(section: Section, name: str, units: int) -> float | None:
    cost = section.number(name, most=1)
    return None if cost is None else round(cost * units, 12)


def _listed_name(vendor: str | None, model: str) -> str | None:
    """Returns the value of `like` for a model, or None if the list is known to lack it."""
    name = model if vendor in _OWN_SERVERS else f"{vendor}/{model}"
    if importlib.util.find_spec("genai_prices") is None:
        return name  # The price list is not installed here, so we cannot check. The gateway may still have it.
    return name if find_listing(name.lower(), None) else None
