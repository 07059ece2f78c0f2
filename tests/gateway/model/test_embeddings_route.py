"""Embeddings never come from another model than the route's first, unless the config says that they may."""

import pytest

from tests.support.vendor import error, whole

VECTORS = {"object": "list", "data": [{"object": "embedding", "index": 0, "embedding": [0.5]}]}


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("to: [down/small, up/other]", 502),
        ("to: [[down/small, up/other]]", 502),
        ("to: [down, up/other]", 502),
        ("to: [keyless/small, up/other]", 502),
        ("to: [down/small, up/other, up/small]", 200),
        ("to: [down, up/small]", 200),
        ("to: [keyless/small, up/other, up]", 200),
        ("to: [down/other, up/small], same_vectors: true", 200),
    ],
)
def test_only_the_first_targets_model_gives_vectors(start_proxy, vendor, backup, route, status):
    proxy = start_proxy(f"""
        providers:
          down: {{dialect: openai, base_url: "{vendor.url}"}}
          keyless: {{vendor: openai, base_url: "{vendor.url}"}}
          up: {{dialect: openai, base_url: "{backup.url}"}}
        routes: [{{model: small, retries: 0, {route}}}]
    """)
    vendor.plays(error(500))
    backup.plays(whole(VECTORS))
    for _ in range(2):
        assert proxy.request("POST", "/v1/embeddings", {"model": "small", "input": "Hi"}).status == status
    assert [request.json["model"] for request in backup.requests] == (["small"] * 2 if status == 200 else [])
