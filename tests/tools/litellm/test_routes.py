"""Replicas, weights, fallbacks, retries and kinds of call become routes that do the same."""

import pytest

from tests.support.harness import events, text_of
from tests.support.vendor import error
from tests.tools.litellm.parts import deployment, local, models


def test_deployments_of_one_name_become_replicas_weights_or_ranks(imported):
    result = imported(
        models(
            *(local("alike", port) for port in (1, 2)),
            local("weighted", 1, weight=9),
            local("weighted", 2, rpm=500),
            *(local("by-limit", port, rpm=port * 10) for port in (1, 2)),
            *(local("ranked", port, order=3 - port) for port in (1, 2)),
        )
    )
    assert result["providers"]["vllm"]["base_url"] == ["http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"]
    assert [route["to"] for route in result["routes"]] == [
        "vllm/q",
        [[{"target": "vllm-2/q", "weight": 9}, {"target": "vllm-3/q", "weight": 0}]],
        [[{"target": "vllm-4/q", "weight": 10}, {"target": "vllm-5/q", "weight": 20}]],
        ["vllm-6/q", "vllm-2/q"],
    ]
    # Each limit stays with the deployment that has it.
    limits = {name: each["models"]["q"]["rate"] for name, each in result["providers"].items() if "models" in each}
    assert {name: rate["requests_per_minute"] for name, rate in limits.items()} == {
        "vllm-3": 500,
        "vllm-4": 10,
        "vllm-5": 20,
    }


def test_fallbacks_aliases_and_wildcards(imported):
    router = {
        "fallbacks": [{"small": ["openai/gpt-4o", "gone"]}],
        "default_fallbacks": ["small"],
        "context_window_fallbacks": [{"small": ["long"]}],
        "model_group_alias": {"tiny": {"model": "small", "hidden": True}},
    }
    result = imported(
        models(
            deployment("*", "groq/*"),
            deployment("openai/*", "openai/*"),
            deployment("anthropic/claude-*", "anthropic/claude-*"),
            deployment("small", "groq/s"),
            deployment("long", "gemini/l"),
            router_settings=router,
        )
    )
    small = {"to": ["groq/s", "openai/gpt-4o", "groq/gone", "gemini/l"], "failover_on": ["CONTEXT_TOO_LONG"]}
    assert result["routes"] == [
        {"model": "small", **small},
        {"model": "long", "to": ["gemini/l", "groq/s"]},
        {"model": "tiny", **small},
        {"model": "anthropic/*", "to": ["anthropic", "groq/s"], "strip_prefix": True},
        {"model": "openai/*", "to": ["openai", "groq/s"], "strip_prefix": True},
        {"model": "*", "to": ["groq", "groq/s"]},
    ]


def test_retries_come_before_a_fallback(imported, start_proxy, new_vendor):
    first, second = new_vendor().plays(error(500)), new_vendor()
    router = {"num_retries": 1, "fallbacks": [{"chat": ["spare"]}]}
    result = imported(models(local("chat", first.port), local("spare", second.port), router_settings=router))
    assert [route.get("retry_first") for route in result["routes"]] == [1, None]
    assert text_of(events(start_proxy(result.text.replace(":4000", ":0")).stream("chat"))) == "Hello"
    assert [len(each.requests) for each in (first, second)] == [2, 1]


def test_the_result_serves_a_wildcard_and_its_fallback(imported, start_proxy, new_vendor):
    first, second = new_vendor().plays(error(500)), new_vendor()
    result = imported(
        models(
            deployment("openai/*", "openai/*", api_base=first.url, api_key="os.environ/K", num_retries=0),
            local("spare", second.port),
            litellm_settings={"fallbacks": [{"openai/*": ["spare"]}]},
        )
    )
    proxy = start_proxy(result.text.replace(":4000", ":0"), {"K": "key"})
    assert text_of(events(proxy.stream("openai/org/m"))) == "Hello"
    assert [each.requests[0].json["model"] for each in (first, second)] == ["org/m", "q"]


@pytest.mark.parametrize(
    ("model", "mode", "served"),
    [
        ("gemini/gemini-embedding-001", None, True),
        ("bedrock/amazon.titan-embed-text-v2:0", "embedding", True),
        ("bedrock/twelvelabs.marengo-embed-2-7-v1:0", None, False),
        ("whisper-1", None, True),
        ("dall-e-3", "image_generation", True),
        ("openai/gpt-realtime", "realtime", True),
        ("vertex_ai/imagen-4.0-generate-001", None, False),
        ("bedrock/cohere.rerank-v3-5:0", None, False),
        ("openai/sora-2", "video_generation", False),
    ],
)
def test_a_kind_of_call_that_a_provider_cannot_serve_is_named(imported, model, mode, served):
    params = {"api_key": "os.environ/K"} if not model.startswith("vertex") else {}
    result = imported(models(deployment("it", model, **params) | {"model_info": {"mode": mode} if mode else {}}))
    assert [route["model"] for route in result["routes"]] == ["it"]
    assert ("mode (it)" not in result.comments) == served


@pytest.mark.parametrize("base_model", ["azure/text-embedding-3-small", "text-embedding-3-large"])
def test_embeddings_fail_over_only_to_the_same_model(imported, base_model):
    at_azure = deployment("embed", "azure/mine") | {"model_info": {"mode": "embedding", "base_model": base_model}}
    result = imported(models(deployment("embed", "text-embedding-3-small"), at_azure))
    same = base_model.endswith("small")
    assert result["routes"][0].get("same_vectors", False) == same
    assert ("set `same_vectors`" in result.comments) != same


def test_a_call_that_names_no_model_goes_to_the_one_set_for_it(imported):
    general = {"moderation_model": "guard"}
    result = imported(models(deployment("guard", "openai/omni-moderation-2024-09-26"), general_settings=general))
    assert result["routes"][1] == {"model": "omni-moderation-latest", "to": "openai/omni-moderation-2024-09-26"}
