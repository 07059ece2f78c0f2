"""A provider comes to the right addresses, auth, keys, error table and egress proxy."""

import pytest

from rawproxy.config.schema import Auth
from rawproxy.llm.errors.failure import Code
from rawproxy.llm.profile import StreamSpec
from rawproxy.net.address import Address, EgressProxy


@pytest.mark.parametrize(
    ("dialect", "path", "expected"),
    [
        ("openai", "", {"openai": ""}),
        ("openai", "/v1/", {"openai": "/v1"}),
        ("openai", "/v1/chat/completions/", {"openai": "/v1"}),
        ("[openai, responses]", "/v1/responses", {"openai": "/v1", "responses": "/v1"}),
        ("anthropic", "/x/v1/messages", {"anthropic": "/x"}),
        ("[openai, anthropic, ollama]", "/v1", {"openai": "/v1", "anthropic": "", "ollama": ""}),
        ("[anthropic, responses]", "", {"anthropic": "", "responses": "/v1"}),
        ("[gemini, openai]", "/v1", {"gemini": "/v1beta", "openai": "/v1"}),
        ("gemini", "/v1", {"gemini": "/v1"}),
        ("gemini", "/v1beta/models/gemini-pro:streamGenerateContent", {"gemini": "/v1beta"}),
        ("ollama", "/api/chat", {"ollama": ""}),
        ("dashscope", "", {"dashscope": "/api/v1"}),
        ("dashscope", "/api/v1/services/aigc/text-generation/generation", {"dashscope": "/api/v1"}),
        ("[openai, dashscope]", "/compatible-mode/v1", {"openai": "/compatible-mode/v1", "dashscope": "/api/v1"}),
        ("[dashscope, openai]", "/api/v1", {"dashscope": "/api/v1", "openai": "/compatible-mode/v1"}),
    ],
)
def test_each_dialect_gets_the_base_that_it_appends_to(provider, dialect, path, expected):
    dialects = provider(f"dialect: {dialect}, base_url: 'http://host{path}'").dialects
    assert [(name, spoken.path) for name, spoken in dialects.items()] == list(expected.items())


def test_base_url_by_dialect_names_the_dialects_and_each_has_its_own_auth(provider):
    dialects = provider("base_url: {anthropic: 'http://a', gemini: 'http://g', openai: 'http://o/v1?v=2'}").dialects
    assert [(spoken.origin.address.host, spoken.query, spoken.auth) for spoken in dialects.values()] == [
        ("a", "", Auth("x-api-key", "")),
        ("g", "", Auth("x-goog-api-key", "")),
        ("o", "v=2", Auth("Authorization", "Bearer ")),
    ]


def test_the_users_address_replaces_every_one_of_the_presets(provider):
    dialects = provider("vendor: deepseek, dialect: [openai, anthropic], base_url: 'http://relay/v1', keys: k").dialects
    assert {spoken.origin.address.host for spoken in dialects.values()} == {"relay"}


def test_a_bare_host_is_kept_but_warned_of_where_the_vendor_has_a_path(load):
    config = load("providers: {p: {vendor: vllm, base_url: 'http://gpu:8000'}}\nroutes: {model: m, to: p}")
    assert config.providers["p"].dialects["openai"].path == ""
    assert "usually ends in /v1" in config.warnings[0]


@pytest.mark.parametrize(
    ("settings", "dialect"),
    [
        ("vendor: deepseek, base_url: 'http://host/anthropic'", "anthropic"),
        ("vendor: gemini, base_url: 'http://host/v1beta/openai/'", "openai"),
        ("base_url: 'http://host/api/chat'", "ollama"),
        ("dialect: [openai, responses], base_url: 'http://host/v1/responses'", None),
        ("dialect: custom, stream: {text: a}, base_url: 'http://host/api/chat'", None),
    ],
)
def test_an_address_for_another_dialect_is_warned_of(load, settings, dialect):
    config = load(f"providers: {{p: {{{settings}}}}}\nroutes: {{model: m, to: p}}")
    assert [f"set `dialect: {dialect}`" in warning for warning in config.warnings] == [True] * bool(dialect)


@pytest.mark.parametrize(
    ("written", "auth"),
    [
        ("{header: X-Api-Key}", Auth("X-Api-Key", "")),
        ("{header: authorization}", Auth()),
        ("{header: Authorization, prefix: Token}", Auth("Authorization", "Token ")),
        ("{header: Authorization, prefix: ''}", Auth("Authorization", "")),
        ("{query: access_token}", Auth(query="access_token")),
    ],
)
def test_auth(provider, written, auth):
    assert provider(f"vendor: anthropic, keys: k, auth: {written}").dialects["anthropic"].auth == auth


def test_empty_and_repeated_keys_are_dropped(provider, tmp_path):
    (tmp_path / "key").write_text("b\n")
    keys = "['${UNSET}', 'x-${UNSET}', '${A}', {file: key}, {file: '${UNSET}'}, a, '${UNSET:-c}', 0012]"
    assert provider(f"vendor: groq, keys: {keys}", A=" a\r\n").keys == ("a", "b", "c", "0012")


def test_a_provider_with_only_empty_keys_is_left_out(load, tmp_path):
    (tmp_path / "key").write_text("\n")
    config = load("providers: {p: {vendor: groq, keys: ['${A}', {file: key}]}}\nroutes: {model: m, to: p}", A="")
    (route,) = config.model_routes
    assert (config.providers, route.targets) == ({}, ())
    assert route.missing_keys == config.left_out["p"] == ("A", "the key in key")
    assert "provider p is left out" in config.warnings[0]


def test_body_values_have_jsons_types_and_not_yamls(provider):
    body = "{a: 20, b: 1e-3, c: True, d: null, e: off, f: '1', g: 007, h: 1:30, i: [{j: 2024-06-01}], K: .nan}"
    assert provider(f"vendor: vllm, body: {body}").dialects["openai"].profile.body == {
        **{"a": 20, "b": 0.001, "c": True, "d": None, "e": "off", "f": "1", "g": "007", "h": "1:30"},
        **{"i": [{"j": "2024-06-01"}], "K": ".nan"},
    }


def test_an_empty_header_is_left_out_of_a_provider_and_kept_on_a_path_route_to_remove_the_clients(load, provider):
    headers = "headers: {X-Team: support, X-Org: '${ORG:-}', Cookie: null}"
    assert provider(f"vendor: vllm, {headers}").headers == {"X-Team": "support"}
    (route,) = load(f"routes: {{path: /, to: 'http://a', {headers}}}").path_routes
    assert route.headers == {"X-Team": "support", "X-Org": "", "Cookie": ""}


def test_a_custom_vendor(load):
    config = load("""
        providers:
          p:
            dialect: custom
            base_url: http://host/chat/completions/
            stream:
              text: $.output[0].text
              done: {data: "[DONE]", field: is_end}
              usage: {input: usage.in, output: usage.out}
              cumulative: true
            errors: {code: status.code, message: msg, ok: [200, False], map: {1002: rate_limit}}
        routes: {model: m, to: p}
    """)
    spoken = config.providers["p"].dialects["custom"]
    assert spoken.path == "/chat/completions/"
    usage = ("usage", "in"), ("usage", "out")
    assert spoken.profile.stream == StreamSpec(("output", 0, "text"), None, "[DONE]", ("is_end",), *usage, True)
    errors = spoken.profile.errors
    assert [errors.find({"status": {"code": fine}}) for fine in (200, "200", False)] == [None] * 3
    failure = errors.find({"status": {"code": 1002}, "msg": "slow down"})
    assert (failure.code, failure.message) == (Code.RATE_LIMIT, "slow down")


def test_adding_or_changing_a_code_keeps_the_presets_others(provider):
    settings = "vendor: minimax, keys: k, errors: {map: {7: OVERLOADED, 1039: CONTEXT_TOO_LONG}}"
    errors = provider(settings).dialects["openai"].profile.errors
    codes = [errors.find({"base_resp": {"status_code": code}}).code for code in (7, 1039, 1008)]
    assert codes == [Code.OVERLOADED, Code.CONTEXT_TOO_LONG, Code.QUOTA_EXCEEDED]


@pytest.mark.parametrize(
    ("url", "environ", "via"),
    [
        ("https://api.test", {"HTTPS_PROXY": "http://p:1"}, "p:1"),
        ("https://api.test", {"HTTPS_PROXY": "http://p:1", "https_proxy": "q:2"}, "q:2"),
        ("https://api.test", {"HTTP_PROXY": "http://p:1"}, None),
        ("http://api.test", {"http_proxy": "http://p/"}, "p:80"),
        ("http://127.0.0.2", {"HTTP_PROXY": "socks5://p:1"}, None),
        ("http://localhost", {"HTTP_PROXY": "http://p:1"}, None),
        ("unix:/run/a.sock", {"HTTP_PROXY": "http://p:1"}, None),
    ],
)
def test_the_environments_proxy(provider, url, environ, via):
    proxy = provider(f"base_url: '{url}'", **environ).dialects["openai"].origin.proxy
    assert (proxy and str(proxy.address)) == via


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("*", "a.test", True),
        ("x, TEST", "a.test", True),
        (".a.test", "a.test", True),
        ("*.a.test", "b.a.test", True),
        ("a.test", "nota.test", False),
        ("a.test:80", "a.test", True),
        ("a.test:81", "a.test", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("fd00::/8", "[fd00::1]", True),
        ("[fd00::1]:80", "[fd00::1]", True),
        (",", "a.test", False),
    ],
)
def test_no_proxy(provider, no_proxy, host, direct):
    spoken = provider(f"base_url: 'http://{host}'", HTTP_PROXY="p:1", NO_PROXY=no_proxy).dialects["openai"]
    assert (spoken.origin.proxy is None) == direct


def test_an_explicit_proxy_always_applies_and_off_never_does(provider):
    explicit = provider("vendor: vllm, proxy: 'http://me:p%40ss@p:3128'", NO_PROXY="*").dialects["openai"]
    assert explicit.origin.proxy == EgressProxy(Address("p", 3128), "Basic bWU6cEBzcw==")
    assert provider("base_url: 'http://a.test', proxy: off", HTTP_PROXY="p:1").dialects["openai"].origin.proxy is None
