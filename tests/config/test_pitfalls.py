"""What loads but is hardly meant gets a warning with its line and the fix, and what is meant gets none."""

import pytest

from rawproxy.config.describe import describe
from tests.support.process import run, write_config

# Three lines, so that what follows starts on line 4.
START = "providers: {a: {base_url: 'http://a/v1'}, openrouter: {vendor: openrouter, keys: k}}\nroutes:\n"
START += "- {model: chat, to: a}\n"


@pytest.mark.parametrize(
    ("mistake", "line", "words"),
    [
        ("clients:\n  c: {token: /run/secrets/X1}", 5, "{file: PATH}"),
        ("clients:\n  c: {token: secrets/ann}", 5, "{file: PATH}"),
        ("clients:\n  c: {token: /opt/App/Ann}", 5, "{file: PATH}"),
        ("- {path: /b/, to: 'http://b', headers: {Ocp-Apim-Subscription-Key: k}}", 4, "`clients: [NAME]`"),
        ("- {path: /b/, to: 'http://b', headers: {X-Org: {file: short}}}", 4, "`clients: [NAME]`"),
        ("clients:\n  c: {token: ./web}", 5, "{file: PATH}"),
        ("clients:\n  c: {token: config.yaml}", 5, "{file: PATH}"),
        ("clients:\n  c: {token: 'file:///web'}", 5, "{file: PATH}"),
        ("clients:\n  c: {token: WEB_TOKEN}", 5, '"${NAME}"'),
        ("clients:\n  c: {token: '<token>'}", 5, "placeholder"),
        ("clients:\n  c: {token: '\"abc\"'}", 5, "quotes"),
        ("clients:\n  c: {token: WEB_TOKEN=abc}", 5, "NAME="),
        ("clients: {c: {token: t}}\nanonymous: true", 5, "remove one"),
        ("- model: m\n  to:\n  - a/m\n  - a/m", 7, "same target twice"),
        ("- {model: m, to: [[a/m, {target: a/m}]]}", 4, "same target twice"),
        ("- {model: m, to: [a, a/m]}", 4, "same target twice"),
        ("- {model: [m, n], to: 'a/m weight=9'}", 4, "{target: provider/model, weight: 9}"),
        ("- {model: m, to: a/m a/n}", 4, "[a/m, b/m]"),
        ("- {model: 'openai/*', to: a}", 4, "`strip_prefix: true`"),
        ("- {model: 'openrouter/*', to: openrouter}", 4, "`strip_prefix: true`"),
        ("- {model: 'openrouter:*', to: openrouter}", 4, "openrouter: still in front"),
        ("- {path: /b/, to: 'http://b', headers: {X-Auth-Key: k}}", 4, "`clients: [NAME]`"),
        ("- {model: a/m, to: a}", 4, "`to: a/MODEL`"),
        ("- {model: 'gpt-.*', to: a}", 4, "regular expression"),
        ("- {path: /v1/messages, to: 'http://b'}", 4, "never gets /v1/messages"),
        ("- {path: /v1/, to: 'http://b'}", 4, "/v1/models"),
        ("- {path: /b/, to: 'http://b', headers: {Authorization: Bearer k}}", 4, "`clients: [NAME]`"),
        ("- {path: /b/, to: 'http://b', headers: {Cookie: session=12345}}", 4, "`clients: [NAME]`"),
        ("- path: /b/\n  to: http://b\n  timeouts: {first_byte: 1m}", 6, "`response`"),
        ("- {path: /b/, to: 'http://b', ca_file: ca.pem}", 4, "https://"),
    ],
)
def test_a_likely_mistake_loads_with_one_warning(load, tmp_path, mistake, line, words):
    (tmp_path / "short").write_text("k1")
    (warning,) = load(START + mistake).warnings
    assert f"config.yaml:{line}: " in warning and words in warning


@pytest.mark.parametrize(
    "meant",
    [
        "clients: {c: {token: /Zm9v+Ym/FyQQ==}}",
        "- {model: m, to: [a/m, a/n, openrouter/m]}",
        "- {model: 'openai/*', to: openrouter}",
        "- {model: 'openai/*', to: a, strip_prefix: true}",
        "- {model: 'Qwen/*', to: a, strip_prefix: false}",
        "- {model: ['*/*', 'gpt-4.*', 'qwen3:*'], to: a}",
        "- {path: /v1/files/, to: 'http://b', headers: {X-Team: support, Authorization: null}}",
        "- {path: /, to: 'http://b'}",
        "- {path: /b/, to: 'http://b', headers: {X-Api-Key: k}, clients: c}\nclients: {c: {token: t}}",
    ],
)
def test_what_is_meant_gets_no_warning(load, meant):
    assert load(START + meant).warnings == ()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("vendor: openai, keys: /run/secrets/SECRET", "{file: PATH}"),
        ("vendor: vllm, headers: {Authorization: Bearer /run/secrets/SECRET}", "{file: PATH}"),
        ("vendor: openai, keys: [SECRET, SECRET]", "same key twice"),
    ],
)
def test_a_providers_mistakes_are_named_without_the_secret(load, settings, words):
    (warning,) = load(f"providers: {{p: {{{settings}}}}}\nroutes: {{model: m, to: p}}").warnings
    assert words in warning and "SECRET" not in warning


def test_a_provider_at_our_own_address(load, refusal):
    own = "providers: {p: {base_url: 'http://localhost:8080/v1'}}"
    for looping in (
        "providers: {p: {vendor: llamacpp}}\nroutes: {model: m, to: p/x}",
        own + "\nroutes: {model: m, to: p}",
    ):
        assert "rawproxy itself listens" in refusal(looping)
        assert load(f"{looping}\nlisten: 127.0.0.1:8081").warnings == ()
    (warning,) = load(own + "\nroutes: {model: m, to: p/another}").warnings
    assert "rawproxy itself listens" in warning


def test_clients_that_guard_nothing(load):
    (warning,) = load("routes: {path: /, to: 'http://b'}\nclients: {c: {token: t}}").warnings
    assert ":2: no route asks for these tokens" in warning


def test_a_header_comes_from_a_file_which_is_watched_and_kept_secret(load, provider, refusal, tmp_path):
    (tmp_path / "value").write_bytes(b"\xef\xbb\xbfopen-sesame\r\n")
    assert provider("vendor: vllm, headers: {X-Org: {file: value}}").headers == {"X-Org": "open-sesame"}
    text = "routes: {path: /, to: 'http://b', headers: {Authorization: {file: value, prefix: Bearer}}}"
    config = load(text)
    assert config.path_routes[0].headers == {"Authorization": "Bearer open-sesame"}
    assert "open-sesame" in config.secrets and tmp_path / "value" in config.files
    (tmp_path / "value").write_text("one\nX-Other: two")
    assert "one line" in refusal(text)


@pytest.mark.parametrize("emptied", [False, True])
def test_a_token_whose_file_is_gone_is_revoked_and_its_client_stays(load, tmp_path, emptied):
    if emptied:
        (tmp_path / "SECRET").write_text("\n")
    config = load(START + "clients:\n  gone: {token: {file: SECRET}}\n  rotating: {token: [{file: SECRET}, new]}")
    assert [client.tokens for client in config.clients.values()] == [(), ("new",)]
    assert ":5: a token of client gone is revoked" in config.warnings[0] and "SECRET" not in config.warnings[0]
    assert tmp_path / "SECRET" in config.files and "client gone: all models (revoked)" in describe(config)


def test_strict_fails_on_a_warning_alone(tmp_path):
    write_config(tmp_path, START)
    assert run("check", "--strict", cwd=tmp_path).returncode == 0
    write_config(tmp_path, START + "- {model: m, to: [a/m, a/m]}")
    lenient, strict = run("check", cwd=tmp_path), run("check", "--strict", cwd=tmp_path)
    assert (lenient.returncode, strict.returncode) == (0, 2) and "same target twice" in strict.stderr
