"""Each deployment's vendor, address and key, from the config or from the variables that LiteLLM reads."""

import re

import pytest

from tests.tools.litellm.parts import deployment, local, models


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


def test_an_address_and_a_key_for_all_deployments(imported):
    shared = {"api_base": "https://inside.example/v1", "api_key": "os.environ/K"}
    result = imported(models(deployment("a", "openai/a"), deployment("b", "openai/b"), litellm_settings=shared))
    assert result["providers"] == {"openai": {"base_url": "https://inside.example/v1", "keys": "${K}"}}


def test_a_credential_that_is_not_in_the_file_is_named(imported):
    assert "litellm_credential_name (q)" in imported(models(local("q", 1, litellm_credential_name="stored"))).comments


def test_cohere_reranks_at_its_own_api(imported):
    result = imported(models(deployment("rank", "cohere/rerank-v3.5")))
    assert result["providers"]["cohere"]["base_url"] == "https://api.cohere.com/v2"
