"""A good file comes to the right values: the process, routes, settings, clients, tunnels and watched files."""

import ssl

import pytest
import trustme

from rawproxy.config import loader
from rawproxy.config.describe import describe
from rawproxy.config.schema import Client, Config, Flush, Limits, Quota, Settings, Timeouts
from rawproxy.net.address import Address

PATH_ROUTE = "routes: [{path: /, to: 'http://127.0.0.1:3000'}]\n"
LOCAL = "providers: {local: {base_url: 'http://127.0.0.1:8000/v1'}}\n"
MODEL_ROUTE = LOCAL + "routes: [{model: chat, to: local}]\n"


def test_a_route_alone_gets_the_built_in_values(load):
    config = load(MODEL_ROUTE)
    assert config.listeners == Config().listeners
    assert (config.admin, config.workers, config.drain, config.store, config.limits) == (None, 1, 25, None, Limits())
    assert config.model_routes[0].targets[0][0].settings == Settings()
    assert config.warnings == ()


def test_process_settings(load, tmp_path):
    config = load(
        PATH_ROUTE
        + "listen: [127.0.0.1:0, '[::1]:81', unix:proxy.sock]\nadmin: LOCALHOST:0\nworkers: 010\ndrain: 0\n"
        + "store: usage.db\ncors: ['HTTPS://App.Example.com:443/', 'http://[::1]:5173', 'https://bücher.example', '*']"
    )
    addresses = [Address("127.0.0.1", 0), Address("::1", 81), Address(unix=str(tmp_path / "proxy.sock"))]
    assert [listener.address for listener in config.listeners] == addresses
    assert config.admin.address == Address("localhost", 0)
    assert (config.workers, config.drain, config.store) == (10, 0, str(tmp_path / "usage.db"))
    assert config.cors == {"https://app.example.com", "http://[::1]:5173", "https://xn--bcher-kva.example", "*"}


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("50ms", 0.05), ("50 MS", 0.05), ("1.5", 1.5), ("'2'", 2), ("1m30s", 90), ("2 minutes", 120), ("1h", 3600)],
)
def test_times(load, written, seconds):
    assert load(f"{PATH_ROUTE}drain: {written}").drain == seconds


@pytest.mark.parametrize("written", ["64KiB", "64kb", "64 K", "65536", "65536 bytes", "0.0625MiB"])
def test_sizes(load, written):
    assert load(f"{PATH_ROUTE}limits: {{body: {written}}}").limits.body == 65536


def test_one_body_always_fits_among_all_bodies(load):
    assert load(PATH_ROUTE + "limits: {body: 1GiB}").limits.bodies == 2**30
    assert load(PATH_ROUTE + "limits: {bodies: 1MiB}").limits.body == 2**20


def test_settings_come_from_route_provider_defaults_preset_and_built_in_key_by_key(load):
    config = load("""
        providers:
          p: {vendor: vllm, timeouts: {connect: 2, stall: 2}, flush: smooth, retries: 0}
        routes:
          - {model: m, to: p, timeouts: {connect: 1}, heartbeat: off}
        defaults:
          timeouts: {connect: 3, stall: 3, idle: 3}
          flush: {mode: off, max_chars: 9}
          retries: 5
    """)
    timeouts = Timeouts(connect=1, stall=2, idle=3, first_byte=600)
    assert config.model_routes[0].targets[0][0].settings == Settings(timeouts, Flush("smooth", 9), 0, None)


def test_targets_keep_their_order_groups_and_slashes(load):
    config = load(LOCAL + "routes: [{model: [a, b*], to: [[local/x, local/Qwen/Qwen3:8B], local], drop: web_search}]")
    first, second = config.model_routes
    assert [[target.model for target in group] for group in first.targets] == [["x", "Qwen/Qwen3:8B"], [None]]
    assert (first.model, second.model, first.drop) == ("a", "b*", {"web_search"})
    assert second.targets == first.targets


@pytest.mark.parametrize(
    ("prefix", "to", "expected"),
    [
        ("/app/", "http://backend:3000", ("/app", "backend:3000", None)),
        ("/app", "http://backend/", ("/app", "backend:80", "")),
        ("/app/*", "https://backend/v2/", ("/app", "backend:443", "/v2")),
        ("/", "unix:/run/app.sock", ("", "unix:/run/app.sock", None)),
        ("/é", "http://unix:/run/app.sock:/in/", ("/%C3%A9", "unix:/run/app.sock", "/in")),
    ],
)
def test_path_routes(load, prefix, to, expected):
    (route,) = load(f"routes: [{{path: '{prefix}', to: '{to}'}}]").path_routes
    assert (route.prefix, str(route.origin.address), route.path) == expected
    assert (route.origin.tls is not None) == to.startswith("https")


def test_what_can_never_match_is_warned_of(load):
    config = load("""
        providers: {p: {vendor: vllm}}
        routes:
          - {model: "a*", to: p}
          - {model: "ab*", to: p}
          - {path: /app, to: "http://x"}
          - {path: /apple, to: "http://x"}
          - {path: /app/v1, to: "http://x"}
        clients:
          web: {token: t, models: [abc, chat]}
    """)
    assert [warning.split(":")[1] for warning in config.warnings] == ["4", "7", "9"]


def test_clients(load, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfnew-token\r\n")
    config = load(
        """
        routes: [{path: /, to: "http://x", clients: Web}]
        clients:
          Web:
            token: ["${OLD}", {file: token}]
            models: []
            quota:
              tokens_per_day: 2,000,000
              streams: 3
        """,
        OLD="old-token\n",
    )
    assert config.clients == {"Web": Client("Web", ("old-token", "new-token"), (), Quota(None, 2_000_000, 3))}
    assert config.path_routes[0].clients == {"Web"}
    assert set(config.secrets) == {"old-token", "new-token"}


@pytest.mark.parametrize("rest", [MODEL_ROUTE + "anonymous: yes", MODEL_ROUTE + "clients: {a: {token: t}}", PATH_ROUTE])
def test_a_public_listener_is_allowed_when_no_key_is_exposed_by_accident(load, rest):
    assert load("listen: 0.0.0.0:8080\n" + rest).listeners[0].address.host == "0.0.0.0"


def test_tunnels(load):
    first, second = load("""
        defaults: {timeouts: {connect: 2s}}
        tunnels:
          - {listen: 127.0.0.1:6380, to: redis:6379}
          - {listen: 127.0.0.1:6381, to: "unix:/run/redis.sock", timeouts: {connect: 1s}}
    """).tunnels
    assert (first.to, first.connect_timeout) == (Address("redis", 6379), 2)
    assert (second.to, second.connect_timeout) == (Address(unix="/run/redis.sock"), 1)


def test_variables_defaults_and_the_escape(load):
    config = load(
        "routes: [{path: /, to: 'http://${HOST}:${PORT:-81}', headers: {X: '$${HOST} ${ODD}'}}]",
        HOST="backend",
        PORT="",
        ODD="${HOST}, a: b",
    )
    assert config.path_routes[0].origin.address == Address("backend", 81)
    assert config.path_routes[0].headers == {"X": "${HOST} ${HOST}, a: b"}


def test_anchors_and_merges(load):
    config = load("""
        providers:
          a: &gpu {base_url: "http://a/v1", ask_usage: false}
          b: {<<: *gpu, base_url: "http://b/v1"}
        routes: {model: m, to: [[a, b]]}
    """)
    spoken = config.providers["b"].dialects["openai"]
    assert (spoken.origin.address.host, spoken.profile.ask_usage) == ("b", False)


def test_a_file_as_people_save_it_means_the_same(load):
    clean = "providers:\n  p:\n    vendor: vllm\nroutes:\n  - model: m\n    to: p/x\n    flush: {mode: smooth}\n"
    typed = "\ufeff---\nProviders:\n  p:\n    VENDOR: vLLM \nroutes:\n- Model: m\n  To: p / x\n  Flush: {Mode: Smooth}"
    assert describe(load(typed.replace("\n", "\r\n").encode())) == describe(load(clean))


def test_first_goes_before_the_file_which_may_be_absent(tmp_path):
    path = tmp_path / "config.yaml"
    first = "providers: {demo: {vendor: vllm}}\nroutes: [{model: demo, to: demo}]"
    alone = loader.load(path, {}, first=first, optional=True)
    assert ([route.model for route in alone.model_routes], alone.files) == (["demo"], (path,))
    path.write_text(MODEL_ROUTE)
    assert [route.model for route in loader.load(path, {}, first=first).model_routes] == ["demo", "chat"]


def test_every_named_file_is_watched_and_counts_in_the_digest(load, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in "ab":
        authority.issue_cert(f"{name}.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    (tmp_path / "key.1").write_text("one")
    (tmp_path / "key").symlink_to("key.1")
    text = """
        listen: {address: "127.0.0.1:0", tls: [{cert: a.pem, key: a.pem}, {cert: b.pem, key: b.pem}]}
        providers: {p: {base_url: "https://x/v1", ca_file: ca.pem, keys: {file: key}}}
        routes: [{model: m, to: p}, {path: /, to: "https://y", ca_file: ca.pem}]
    """
    config = load(text)
    assert {file.name for file in config.files} == {"config.yaml", "ca.pem", "a.pem", "b.pem", "key"}
    assert config.listeners[0].tls.sni_callback is not None
    context = config.path_routes[0].origin.tls
    assert context is config.providers["p"].dialects["openai"].origin.tls
    assert context.verify_mode is ssl.CERT_REQUIRED
    assert load(text).digest == config.digest
    (tmp_path / "key.1").write_text("two")
    assert load(text).digest != config.digest


def test_an_error_names_the_files_whose_change_may_cure_it(load, tmp_path):
    with pytest.raises(loader.ConfigError) as raised:
        load("providers: {p: {vendor: vllm, keys: {file: later}}}")
    assert raised.value.files == (tmp_path / "config.yaml", tmp_path / "later")


def test_every_secret_is_listed_and_none_is_described(load):
    config = load("""
        store: redis://:SECRET-store@cache:6379/1
        providers:
          p:
            base_url: https://x/v1?api-version=1&key=SECRET-query
            keys: SECRET-key
            proxy: http://me:SECRET%40proxy@proxy:3128
            headers: {Authorization: Token SECRET-header, X-Team: support}
        routes: [{model: m, to: p}]
        clients: {web: {token: SECRET-token}}
    """)
    named = {f"SECRET{rest}" for rest in ("-store", "-query", "-key", "@proxy", "-header", "-token")}
    assert named <= set(config.secrets)
    assert "support" not in config.secrets
    assert "SECRET" not in describe(config)


def test_describe_gives_each_targets_own_settings(load):
    text = describe(
        load("""
            providers:
              a: {vendor: vllm}
              b: {vendor: groq, keys: "${GROQ_KEY}"}
            routes:
              - {model: chat, to: [b/x, a/y], flush: {max_wait: 20 ms}}
              - {path: /app, to: "http://backend/"}
            tunnels: {listen: "127.0.0.1:1", to: "redis:6379"}
        """)
    )
    assert text.split("\n\n")[2:] == [
        "model chat\n"
        "  1. a/y\n"
        "     timeouts: connect 5s, first_byte 10m, first_token 10m, idle 5m, stall 10m, response 10m\n"
        "     flush: mode coalesce, max_chars 4, max_wait 20ms, max_lag 1s, tick auto\n"
        "     retries 2, heartbeat 15s\n"
        "  more targets: set GROQ_KEY",
        "path /app/ -> http://backend/\n"
        "  timeouts: connect 5s, response 10m, idle 60s\n"
        "  flush: mode coalesce, max_chars 4, max_wait 50ms, max_lag 1s, tick auto\n"
        "  open to everyone",
        "tunnel 127.0.0.1:1 -> redis:6379, connect 5s",
    ]
