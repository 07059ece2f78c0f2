"""`rawproxy import litellm`: what it prints loads, does the same, and says what it left behind."""

import os
import re
import textwrap
from dataclasses import dataclass

import pytest
import yaml

from rawproxy.cli import main
from rawproxy.config.loader import load
from tests.support.harness import events, text_of
from tests.support.process import run
from tests.support.vendor import error


@dataclass
class Imported:
    text: str
    warnings: str

    def __getitem__(self, section):
        return yaml.safe_load(self.text)[section]

    @property
    def comments(self):
        return "\n".join(line for line in self.text.splitlines() if line.startswith("#"))


@pytest.fixture
def imported(tmp_path, capsys, monkeypatch):
    """Imports YAML text or a document, and has the loader accept the result."""
    for name in list(os.environ):  # The import reads the environment, which may hold the developer's own settings.
        if re.search("_(KEY|TOKEN|BASE|URL|ORGANIZATION)$|^(AWS|VERTEX)", name):
            monkeypatch.delenv(name)

    def run(config):
        text = textwrap.dedent(config) if isinstance(config, str) else yaml.safe_dump(config, sort_keys=False)
        (tmp_path / "theirs.yaml").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
        assert main(["import", "litellm", str(tmp_path / "theirs.yaml")]) == 0
        result = Imported(*capsys.readouterr())
        (tmp_path / "ours.yaml").write_text(result.text, "utf-8")
        needed = re.search("before `rawproxy check`: (.*)", result.text)
        names = needed[1].split(", ") if needed else []
        environ = {name: "http://127.0.0.1:1/" if name.endswith("BASE") else "some-value" for name in names}
        assert load(tmp_path / "ours.yaml", environ).warnings == ()
        return result

    return run


def deployment(name, model, **params):
    return {"model_name": name, "litellm_params": {"model": model, **params}}


def models(*deployments, **sections):
    return {"model_list": list(deployments), **sections}


def local(name, port, **params):
    return deployment(name, "hosted_vllm/q", api_base=f"http://127.0.0.1:{port}/v1", **params)


@pytest.mark.parametrize(
    ("model", "params", "provider", "sent"),
    [
        ("gpt-4o", {}, {"vendor": "openai", "keys": "${OPENAI_API_KEY}"}, "gpt-4o"),
        ("groq/openai/gpt-oss", {"api_key": "os.environ/K"}, {"vendor": "groq", "keys": "${K}"}, "openai/gpt-oss"),
        ("openai/q", {"api_base": "os.environ/MY_BASE"}, {"base_url": "${MY_BASE}"}, "q"),
        ("q", {"custom_llm_provider": "ollama_chat"}, {"vendor": "ollama"}, "q"),
        (
            "azure/mine",
            {"api_base": "https://r.openai.azure.com/openai/deployments/mine", "tenant_id": "t"},
            {"vendor": "azure", "base_url": "https://r.openai.azure.com/openai/v1", "auth": "entra"},
            "mine",
        ),
        (
            "azure/mine",
            {"api_base": "https://openai.example.com/"},
            {"vendor": "azure", "base_url": "https://openai.example.com/openai/v1", "keys": "${AZURE_API_KEY}"},
            "mine",
        ),
        (
            "bedrock/converse/us.amazon.nova-pro-v1:0",
            {"aws_region_name": "os.environ/REGION"},
            {"vendor": "bedrock", "region": "${REGION}"},
            "us.amazon.nova-pro-v1:0",
        ),
        (
            "bedrock/arn:aws:bedrock:eu-west-1:1:inference-profile/x",
            {},
            {"vendor": "bedrock", "region": "eu-west-1"},
            "arn:aws:bedrock:eu-west-1:1:inference-profile/x",
        ),
        ("bedrock/us-gov-west-1/amazon.nova", {}, {"vendor": "bedrock", "region": "us-gov-west-1"}, "amazon.nova"),
        ("openai/responses/q", {"api_base": "http://h/v1"}, {"base_url": "http://h/v1", "dialect": "responses"}, "q"),
        (
            "fireworks_ai/kimi",
            {},
            {"vendor": "fireworks", "keys": "${FIREWORKS_AI_API_KEY}"},
            "accounts/fireworks/models/kimi",
        ),
        (
            "azure_ai/llama",
            {"api_base": "https://r.services.ai.azure.com/models/chat/completions?api-version=2024-05-01"},
            {"vendor": "azure", "base_url": "https://r.services.ai.azure.com/openai/v1", "keys": "${AZURE_AI_API_KEY}"},
            "llama",
        ),
        (
            "azure_ai/llama",
            {"api_base": "https://mine.eastus.models.ai.azure.com/v1"},
            {"base_url": "https://mine.eastus.models.ai.azure.com/v1", "keys": "${AZURE_AI_API_KEY}"},
            "llama",
        ),
        (
            "vertex_ai/claude-opus-4-5@20251101",
            {"vertex_ai_project": 1234, "vertex_location": "global"},
            {"vendor": "vertex", "project": "1234", "region": "global"},
            "claude-opus-4-5@20251101",
        ),
    ],
)
def test_providers(imported, model, params, provider, sent):
    result = imported(models(deployment("chat", model, **params)))
    ((name, found),) = result["providers"].items()
    assert (found, result["routes"]) == (provider, [{"model": "chat", "to": f"{name}/{sent}"}])
    assert "WARNING" not in result.warnings


@pytest.mark.parametrize(
    ("model", "why"),
    [
        ("bedrock/agent/AGENT/ALIAS", "not spoken here"),
        ("bedrock/llama/arn:aws:bedrock:eu-west-1:1:imported-model/x", "not spoken here"),
        ("vertex_ai/gemini/123456", "not spoken here"),
        ("vertex_ai/mistral-large@2411", "not spoken here"),
        ("*", "as in `openai/*`"),
    ],
)
def test_a_deployment_that_could_never_answer_is_left_out_and_named(imported, model, why):
    result = imported(models(local("kept", 1), deployment("odd", model)))
    assert [route["model"] for route in result["routes"]] == ["kept"]
    assert re.search(rf"\(odd\): a deployment is left out: .*{re.escape(why)}", result.comments)


@pytest.fixture(params=["in the config", "in the environment"])
def with_variables(request, imported, monkeypatch):
    """Imports one deployment, with variables set in either of the two places where LiteLLM finds them."""

    def run(model, variables):
        if request.param == "in the config":
            return imported(models(deployment("chat", model), environment_variables=variables))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return imported(models(deployment("chat", model)))

    return run


@pytest.mark.parametrize(
    ("model", "variable", "setting", "value"),
    [
        ("gpt-4o", "OPENAI_API_BASE", "base_url", "https://inside.example/v1"),
        ("openai/q", "OPENAI_BASE_URL", "base_url", "https://inside.example/v1"),
        ("anthropic/c", "ANTHROPIC_API_BASE", "base_url", "https://inside.example"),
        ("anthropic/c", "ANTHROPIC_BASE_URL", "base_url", "https://inside.example"),
        ("ollama_chat/q", "OLLAMA_API_BASE", "base_url", "http://gpu:11434"),
        ("groq/q", "GROQ_API_BASE", "base_url", "https://inside.example/v1"),
        ("cerebras/q", "CEREBRAS_API_BASE", "base_url", "https://inside.example/v1"),
        ("hosted_vllm/q", "HOSTED_VLLM_API_BASE", "base_url", "http://gpu:8000/v1"),
        ("azure/q", "AZURE_API_BASE", "base_url", "https://r.openai.azure.com/openai/v1"),
        ("bedrock/m", "AWS_BEDROCK_RUNTIME_ENDPOINT", "base_url", "https://inside.example"),
        ("bedrock/m", "AWS_REGION", "region", "eu-central-1"),
        ("bedrock/m", "AWS_DEFAULT_REGION", "region", "eu-central-1"),
        ("vertex_ai/gemini-3", "VERTEXAI_LOCATION", "region", "europe-west4"),
    ],
)
def test_an_address_in_a_variable_is_the_one_used(with_variables, model, variable, setting, value):
    (provider,) = with_variables(model, {variable: value})["providers"].values()
    assert provider[setting] == value


@pytest.mark.parametrize(
    ("model", "variable", "others"),
    [
        ("gpt-4o", "OPENAI_API_KEY", {"OPENAI_API_BASE": "https://inside.example/v1"}),
        ("bedrock/m", "AWS_BEARER_TOKEN_BEDROCK", {}),
        ("gemini/g", "GOOGLE_API_KEY", {}),
        ("anthropic/c", "ANTHROPIC_AUTH_TOKEN", {}),
        ("azure/q", "AZURE_AD_TOKEN", {}),
        ("hosted_vllm/q", "HOSTED_VLLM_API_KEY", {"HOSTED_VLLM_API_BASE": "http://gpu/v1"}),
    ],
)
def test_a_key_in_a_variable_is_the_one_sent(request, with_variables, model, variable, others):
    (provider,) = with_variables(model, {variable: "the-key", **others})["providers"].values()
    assert provider["keys"] == ("the-key" if "in the config" in request.node.name else f"${{{variable}}}")
    assert ("auth" in provider) == variable.endswith("_TOKEN")


def test_a_master_key_in_a_variable_keeps_the_gateway_closed(with_variables):
    token = with_variables("xai/g", {"LITELLM_MASTER_KEY": "sk-1234"})["clients"]["master"]["token"]
    assert token in ("sk-1234", "${LITELLM_MASTER_KEY}")


def test_the_variables_that_would_change_the_result_are_named(imported):
    comments = imported(models(deployment("chat", "gpt-4o"), deployment("nova", "bedrock/m"))).comments
    for name in "OPENAI_API_BASE", "AWS_REGION", "LITELLM_MASTER_KEY", "aws_region_name (nova)":
        assert name in comments


def test_an_address_and_a_key_for_all_deployments(imported):
    shared = {"api_base": "https://inside.example/v1", "api_key": "os.environ/K"}
    result = imported(models(deployment("a", "openai/a"), deployment("b", "openai/b"), litellm_settings=shared))
    assert result["providers"] == {"openai": {"base_url": "https://inside.example/v1", "keys": "${K}"}}


def test_it_writes_utf8_under_any_locale(tmp_path):
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(models(deployment("résumé", "xai/g"))))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = run("import", "litellm", tmp_path / "theirs.yaml", environ=ascii_only)
    assert yaml.safe_load(result.stdout)["routes"] == [{"model": "résumé", "to": "xai/g"}]


def test_a_credential_that_is_not_in_the_file_is_named(imported):
    assert "litellm_credential_name (q)" in imported(models(local("q", 1, litellm_credential_name="stored"))).comments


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


def test_timeouts_prices_and_shared_credentials(imported, tmp_path):
    (tmp_path / "more.yaml").write_text("model_list: [{model_name: more, litellm_params: {model: xai/g}}]")
    result = imported("""
        include: [more.yaml]
        credential_list: [{credential_name: c, credential_values: {api_key: os.environ/SHARED}}]
        model_list:
          - model_name: a
            litellm_params: {model: xai/g, litellm_credential_name: c, timeout: 90, stream_timeout: 0.5, max_retries: 0}
            model_info: {input_cost_per_token: 1.1e-7, output_cost_per_token: 3e-06}
        litellm_settings: {request_timeout: 600, num_retries: 3}
    """)
    assert result["providers"]["xai"] == {
        "vendor": "xai",
        "keys": "${SHARED}",
        "timeouts": {"first_byte": "0.5s", "first_token": "0.5s", "response": "90s"},
        "retries": 0,
        "models": {"g": {"price": {"input": 0.11, "output": 3}}},
    }
    assert (result["defaults"]["retries"], result["defaults"]["timeouts"]["response"]) == (3, "600s")
    assert ([route["model"] for route in result["routes"]], result.warnings) == (["a", "more"], "")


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


def mapping(header, role):
    return {"header_name": header, "litellm_user_role": role}


@pytest.mark.parametrize(
    "settings",
    [
        {"user_header_name": "X-Email"},
        {"user_header_mappings": mapping("X-Email", "customer")},
        {"user_header_mappings": [mapping("X-Email", "internal_user")]},
        {"user_header_mappings": [mapping("X-Id", "internal_user"), mapping("X-Email", "customer")]},
    ],
)
def test_the_header_that_names_a_user(imported, settings):
    result = imported(models(local("q", 1), general_settings={"master_key": "os.environ/M", **settings}))
    assert result["clients"]["master"]["users"] == {"header": "X-Email"}
    assert "user_header" in imported(models(local("q", 1), general_settings=settings)).comments


def test_retries_come_before_a_fallback(imported, start_proxy, new_vendor):
    first, second = new_vendor().plays(error(500)), new_vendor()
    router = {"num_retries": 1, "fallbacks": [{"chat": ["spare"]}]}
    result = imported(models(local("chat", first.port), local("spare", second.port), router_settings=router))
    assert [route.get("retry_first") for route in result["routes"]] == [1, None]
    assert text_of(events(start_proxy(result.text.replace(":4000", ":0")).stream("chat"))) == "Hello"
    assert [len(each.requests) for each in (first, second)] == [2, 1]


def test_every_setting_that_is_left_behind_is_named_and_its_value_is_not(imported):
    entry = deployment("chat", "bedrock/m", aws_secret_access_key="hush-1", timeout="hush-2", odd_param="hush-3")
    result = imported(
        models(
            entry | {"odd_entry": "hush-4", "model_info": {"odd_info": 1}},
            deployment("unknown", "sagemaker/m", api_key="hush-5"),
            deployment("bad\nroutes: []", "xai/m"),
            deployment("bad-url", "xai/m", api_base="https://me:hush-6@host"),
            "not a mapping",
            general_settings={"database_url": "postgres://hush-7"},
            router_settings={"odd_router": 1, "fallbacks": [{"chat": ["nowhere"]}]},
            litellm_settings={"odd_shared": 1},
            environment_variables={"UNUSED": "hush-8"},
            odd_section=[1],
        )
    )
    odd = [f"odd_{name}" for name in ("param", "entry", "info", "router", "shared", "section")]
    for name in *odd, "aws_secret_access_key", "timeout", "unknown", "bad-url", "database_url", "nowhere", "UNUSED":
        assert name in result.comments
    assert "hush" not in result.text + result.warnings
    assert len(result["routes"]) == 1


@pytest.mark.parametrize(
    ("params", "sections", "place"),
    [
        ({"api_key": "sk-plain"}, {}, "providers.xai.keys"),
        ({"api_key": "os.environ/K"}, {"environment_variables": {"K": "sk-plain"}}, "providers.xai.keys"),
        ({"api_key": "${K:-sk-plain}"}, {}, "providers.xai.keys"),
        ({"extra_headers": {"X-Odd": "sk-plain"}}, {}, "providers.xai.headers.X-Odd"),
        ({"extra_body": {"user": {"api_token": "sk-plain"}}}, {}, "providers.xai.body.user.api_token"),
        ({"api_base": "https://host/v1?code=sk-plain"}, {}, "providers.xai.base_url"),
        ({}, {"general_settings": {"master_key": "sk-plain"}}, "clients.master.token"),
    ],
)
def test_a_literal_secret_comes_with_a_warning(imported, params, sections, place):
    result = imported(models(deployment("chat", "xai/m", **params), **sections))
    assert f"WARNING: {place} " in result.comments
    assert f"WARNING: {place} " in result.warnings
    assert "sk-plain" not in result.comments + result.warnings


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("model_list:\n  - a: [sk-plain\n", "theirs.yaml:3: this is not valid YAML"),
        ("- 1", "not a LiteLLM config"),
        ("model_list: []", "no deployment"),
        ("model_list: &a [*a]", "an alias that holds itself"),
        ("include: gone.yaml", "gone.yaml: No such file"),
    ],
)
def test_a_file_that_cannot_be_imported_prints_no_config(tmp_path, capsys, text, problem):
    (tmp_path / "theirs.yaml").write_text(text)
    assert main(["import", "litellm", str(tmp_path / "theirs.yaml")]) == 2
    printed, complaint = capsys.readouterr()
    assert (printed, problem in complaint, "sk-plain" in complaint) == ("", True, False)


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


def test_cohere_reranks_at_its_own_api(imported):
    result = imported(models(deployment("rank", "cohere/rerank-v3.5")))
    assert result["providers"]["cohere"]["base_url"] == "https://api.cohere.com/v2"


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
