"""`rawproxy import litellm` reads a file, refuses a bad one, and says what it left behind."""

import pytest
import yaml

from rawproxy.cli import main
from tests.support.process import run
from tests.tools.litellm.parts import deployment, models


def test_the_variables_that_would_change_the_result_are_named(imported):
    comments = imported(models(deployment("chat", "gpt-4o"), deployment("nova", "bedrock/m"))).comments
    for name in "OPENAI_API_BASE", "AWS_REGION", "LITELLM_MASTER_KEY", "aws_region_name (nova)":
        assert name in comments


def test_it_writes_utf8_under_any_locale(tmp_path):
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(models(deployment("résumé", "xai/g"))))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = run("import", "litellm", tmp_path / "theirs.yaml", environ=ascii_only)
    assert yaml.safe_load(result.stdout)["routes"] == [{"model": "résumé", "to": "xai/g"}]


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
