"""The prices and rates of each deployment."""

import pytest

from tests.tools.litellm.parts import deployment, local, models


def test_odd_prices_pass_check_and_a_missing_one_is_not_made_free(imported):
    result = imported("""
        model_list:
          - model_name: 4.1
            litellm_params:
              {model: xai/g, input_cost_per_token: 3.3333333333333335e-07, cache_read_input_token_cost: 1e-11}
    """)
    assert result["providers"]["xai"]["models"]["g"]["price"] == {"input": 0.333333333333, "cache_read": 0.00001}
    assert result["routes"][0]["model"] == "4.1"


def price_in(result):
    (provider,) = result["providers"].values()
    (model,) = provider["models"].values()
    return model["price"]


@pytest.mark.parametrize(
    ("model", "info", "price"),
    [
        ("azure/mine", {"base_model": "azure/gpt-4o"}, {"like": "azure/gpt-4o"}),
        ("azure/mine", {"base_model": "azure/eu/gpt-4o-2024-11-20"}, {"like": "azure/gpt-4o-2024-11-20"}),
        ("hosted_vllm/mine", {"base_model": "gpt-4o"}, {"like": "gpt-4o"}),
        ("azure/mine", {"base_model": "gpt-4o", "input_cost_per_token": 1e-6}, {"like": "azure/gpt-4o", "input": 1}),
        ("gpt-4o", {"input_cost_per_token": 2e-6}, {"like": "openai/gpt-4o", "input": 2}),
        ("gpt-4o", {"input_cost_per_token": 0, "output_cost_per_token": 0}, {"input": 0, "output": 0}),
        ("hosted_vllm/gpt-4o", {"input_cost_per_token": 2e-6}, {"input": 2}),
        ("openai/dall-e-3", {"output_cost_per_image": 0.04}, {"request": 40}),
        ("openai/whisper-1", {"input_cost_per_second": 0.0001}, {"audio_hour": 0.36}),
    ],
)
def test_a_price_keeps_the_listed_rates_that_it_does_not_replace(imported, model, info, price):
    address = {"api_base": "http://127.0.0.1:1/v1"} if model.startswith("hosted_vllm") else {}
    result = imported(models(deployment("chat", model, **address) | {"model_info": info}))
    assert price_in(result) == price
    assert ("prices" in result.comments) == ("like" in price)


def test_a_base_model_with_no_list_price_is_named(imported):
    result = imported(models(deployment("chat", "azure/mine") | {"model_info": {"base_model": "unheard-of"}}))
    assert "base_model (chat)" in result.comments


def test_each_deployment_keeps_its_own_rate(imported):
    result = imported(models(local("q", 1, rpm=60, tpm=9000), local("q", 2, tpm=9000) | {"rpm": 60}))
    rates = [provider["models"]["q"]["rate"] for provider in result["providers"].values()]
    assert rates == [{"requests_per_minute": 60, "tokens_per_minute": 9000}] * 2
    assert result.warnings == ""
