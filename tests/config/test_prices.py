"""Operators' prices, against figures worked out by hand, and the quotas that depend on them."""

import sys
from decimal import Decimal

import pytest

from rawproxy.config import price_list
from rawproxy.config.loader import ConfigError, load
from rawproxy.llm.events import Usage
from rawproxy.llm.price import dollars

FULL = """{input: 3, output: 15, cache_read: 0.3, cache_write: 3.75, cache_write_1h: 6, search: 10,
    above: {200_000: {input: 6, output: 22.5}}}"""


@pytest.fixture
def loaded(tmp_path):
    def read(models="{}", provider="base_url: 'http://127.0.0.1:1/v1'", quota="{}", more=""):
        (tmp_path / "config.yaml").write_text(
            f"providers: {{p: {{{provider}, keys: k, models: {models}}}}}\nroutes: [{{model: chat, to: p/gpt-4o}}]\n"
            f"clients: {{web: {{token: t, quota: {quota}}}}}\n{more}"
        )
        return load(tmp_path / "config.yaml", {})

    return read


def cost(config, usage, model="gpt-4o"):
    found = config.providers["p"].prices.cost(model, usage, 1.8e9)
    return found and (dollars(found.amount), found.exact)


@pytest.mark.parametrize(
    ("price", "usage", "expected", "complete"),
    [
        (FULL, Usage(10_000, 1000, reasoning=400), "0.045", True),
        (FULL, Usage(10_000, 0, 6000, cache_write=3000, cache_write_1h=1000), "0.0183", True),
        (FULL, Usage(0, 0, searches=3), "0.03", True),
        (FULL, Usage(200_000, 1000), "0.615", True),
        (FULL, Usage(200_001, 1000, 100_000), "0.652506", True),
        ("{input: 2, output: 8}", Usage(1000, 100, 500, cache_write=200, input_audio=50), "0.0028", True),
        ("{input: 2, output: 8}", Usage(1000, 100, searches=1), "0.0028", False),
        ("{Input: $0.02}", Usage(1, 0), "0.00000002", True),
        ("{input: 2, output: 8, cache_write: 3}", Usage(1000, 0, cache_write=1000, cache_write_12h=9), "0.003", False),
        ("{input: 2, cache_write_12h: 4}", Usage(1000, 0, cache_write=1000, cache_write_12h=1000), "0.004", True),
        ("{input: 2, output: 8, server_tool: 40}", Usage(0, 0, server_tools=2), "0.08", True),
        ("{input: 2, output: 8}", Usage(1000, 100, tier="priority"), "0.0028", False),
        ("{input: 2, output: 8}", Usage(1000, 100, reported_cost=Decimal(5)), "0.0028", True),
        ("{input: 2, output: 8, request: 5}", Usage(1000, 100), "0.0078", True),
        ("{request: 40}", Usage(0, 0, requests=3, unreported=True), "0.12", True),
        ("{request: 40}", Usage(50, 4000, output_image=4000, requests=2), "0.08", True),
        ("{input: 5, output: 40}", Usage(50, 4000, output_image=4000, requests=2), "0.16025", True),
        ("{audio_hour: 0.36}", Usage(7, 30, audio_seconds=90, requests=1), "0.009", True),
        ("{like: gpt-4o}", Usage(2000, 100, cached=1000), "0.00475", True),
        ("{like: OpenAI/GPT-4o, input: 2, output: 8}", Usage(2000, 100, cached=1000), "0.00405", True),
        ("{like: gpt-5.6-terra, input: 1}", Usage(10**6, 0), "1", True),
        ("0", Usage(9, 9, tier="priority", server_tools=1), "0", True),
        ("0", Usage(9, 9, searches=1), "0", True),
    ],
)
def test_each_token_is_priced_once(loaded, price, usage, expected, complete):
    assert cost(loaded(f'{{"GPT-4*": {{price: {price}}}}}'), usage) == (Decimal(expected), complete)


@pytest.mark.parametrize(
    ("price", "usage"),
    [
        ("{input: 2}", Usage(1, 5)),
        ("{input: 2}", Usage(1, 5, reasoning=5)),
        ("{request: 2}", Usage(1, 5)),
        ("{input: 2}", Usage(50, 4000, output_image=4000, requests=1)),
        ("{input: 2, output: 8}", Usage(50, 0, requests=1, unreported=True)),
        ("{input: 2, output: 8}", Usage(0, 0, audio_seconds=60, requests=1)),
    ],
)
def test_a_price_without_a_rate_for_the_main_part_of_a_call_leaves_it_unpriced(loaded, price, usage):
    assert cost(loaded(f"{{gpt-4o: {{price: {price}}}}}"), usage) is None


def test_a_like_that_the_list_does_not_know_is_named(loaded):
    config = loaded("{gpt-4o: {price: {like: gpt-four}}}")
    assert "`like` names 'gpt-four', which has no list price" in config.warnings[0]
    assert cost(config, Usage(1, 1)) is None


def test_the_most_exact_pattern_wins_and_then_the_list(loaded):
    config = loaded('{"gpt-4o | x": {price: {input: 1}}, "gpt-4*": {price: {input: 2}}}', "vendor: openai")
    million = Usage(10**6, 0)
    assert [cost(config, million, name)[0] for name in ("gpt-4o", "x", "gpt-4.1", "o3")] == [1, 1, 2, 2]
    assert cost(config, million, "gpt-5-nano")[0] == Decimal("0.05")
    assert cost(config, million, "no-such-model") is None


@pytest.mark.parametrize(
    ("provider", "seller"),
    [("base_url: 'https://api.cerebras.ai/v1'", "cerebras"), ("vendor: xai", "x-ai"), ("vendor: vllm", None)],
)
def test_whose_list_applies(loaded, provider, seller):
    assert loaded(provider=provider).providers["p"].prices.seller == seller


def test_without_the_extra_a_model_is_unpriced_and_check_warns(loaded, monkeypatch, cleanup):
    assert not loaded(provider="vendor: openai", quota="{cost_per_day: 20}").warnings
    monkeypatch.setitem(sys.modules, "genai_prices.data_snapshot", None)
    price_list._sellers.cache_clear()
    cleanup.callback(price_list._sellers.cache_clear)
    (warning,) = loaded(provider="vendor: openai", quota="{cost_per_day: 20}").warnings
    assert "config.yaml:3: p/gpt-4o has no price" in warning
    moderation = Usage(9, 0, requests=1, unreported=True)
    assert cost(loaded(provider="vendor: openai"), moderation, "omni-moderation-latest") == (0, True)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"models": "{m: {price: 3}}"}, "1: `price` must be 0, or dollars a million tokens"),
        ({"models": "{m: {price: {output: 3}}}"}, "1: `input` is missing"),
        ({"models": "{m: {price: {input: -1}}}"}, "1: `input` must be an amount"),
        ({"models": "{m: {price: {input: 1,25}}}"}, "1: .*a value with a comma"),
        ({"models": "{m: {price: {input: 1, ouptut: 2}}}"}, "did you mean `output`"),
        ({"models": "{m: {price: {input: 1, above: {200k: {input: 2}}}}}"}, "numbers of input tokens"),
        ({"quota": "{cost_per_day: 0}"}, "3: `cost_per_day` must be more than 0"),
        ({"quota": "{cost_per_day: 1e-20}"}, "3: `cost_per_day` must be more than 0"),
        ({"quota": "{cost_per_day: nan}"}, "3: `cost_per_day` must be an amount"),
        ({"quota": "{tokens_per_month: 5}"}, "3: client web has a monthly quota.*store"),
    ],
)
def test_mistakes(loaded, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        loaded(**options)
