"""Users, rates, and the warnings about quotas that cannot be kept."""

import pytest

from rawproxy.config.describe import describe
from rawproxy.config.loader import ConfigError
from rawproxy.config.schema import Quota, Rate, Users


def config(client="", models="{}", more_routes="", more=""):
    return f"""
        providers: {{p: {{base_url: "http://p.internal/v1", models: {models}}}}}
        routes: [{{model: "*", to: p}}{more_routes}]
        clients: {{web: {{token: web-token, {client}}}, app: {{token: app-token}}}}
        {more}
    """


@pytest.mark.parametrize(
    ("written", "users"),
    [
        ("true", Users()),
        ("off", None),
        ("{Header: X-User}", Users("x-user")),
        ("{quota: {tokens_per_day: 5}}", Users(None, Quota(tokens_per_day=5))),
    ],
)
def test_users(load, written, users):
    assert load(config(f"users: {written}")).clients["web"].users == users


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ("{header: Authorization}", "carries a secret"),
        ("{header: X User}", "a header's name"),
        ("{quota: {streams: 1}}", "unknown setting `streams`"),
        ("{quota: {cost_per_month: 1}}", "add `store"),
    ],
)
def test_mistakes_in_users(load, written, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(config(f"users: {written}"))


def test_the_most_exact_pattern_has_the_rate(load):
    models = '{"gpt-5* | o3": {rate: {tokens_per_minute: 9}}, "*": {rate: {requests_per_minute: 5}}}'
    loaded = load(config("priority: -1", models))
    provider = loaded.providers["p"]
    assert provider.rate_for("GPT-5.6") == provider.rate_for("o3") == Rate("gpt-5* | o3", None, 9)
    assert provider.rate_for("other") == Rate("*", 5)
    assert "rate of *, for each key: requests_per_minute 5" in describe(loaded)
    assert loaded.warnings == ()


@pytest.mark.parametrize(
    ("client", "allowed", "warns"),
    [
        ("quota: {tokens_per_day: 5}", "", True),
        ("users: {quota: {tokens_per_minute: 5}}", ", clients: [web]", True),
        ("quota: {tokens_per_day: 5}", ", clients: [app]", False),
        ("quota: {requests_per_minute: 5}", "", False),
    ],
)
def test_a_path_route_is_said_to_be_unmetered(load, client, allowed, warns):
    loaded = load(config(client, more_routes=f", {{path: /raw/, to: 'http://p.internal'{allowed}}}"))
    assert any("/raw/, which is not metered" in warning for warning in loaded.warnings) == warns


def test_a_budget_gives_the_queues_timeout_an_effect(load):
    more = "defaults: {timeouts: {queue: 5s}}"
    assert load(config(more=more)).warnings
    assert not load(config("quota: {tokens_per_day: 5}", more=more)).warnings
