"""`rawproxy check --live`, against vendors on loopback."""

import contextlib

import pytest

from tests.support.clouds import TokenEndpoint, loopback_only  # noqa: F401
from tests.support.process import run, write_config
from tests.support.raw import authority  # noqa: F401
from tests.support.strict import StrictVendor
from tests.support.vendor import error, hang, whole


@pytest.fixture
def check(tmp_path, loopback_only):  # noqa: F811
    def check(config, *arguments, environ=None):
        write_config(tmp_path, config)
        return run("check", "--live", *arguments, cwd=tmp_path, environ=loopback_only | (environ or {}))

    return check


def verdicts(result):
    return [" ".join(line.split(": ")[0].split()) for line in result.stdout.splitlines()[:-1] if line[0] != " "]


def test_each_key_is_tried_at_each_replica_once_and_a_dead_one_is_named(check, cleanup):
    one, two = (cleanup.enter_context(StrictVendor("openai", key="sk-good-key")) for _ in range(2))
    claude = cleanup.enter_context(StrictVendor("anthropic", key="sk-good-key"))
    result = check(f"""
        providers:
          fleet: {{base_url: ['{one.url}/v1', '{two.url}/v1'], keys: [sk-dead-key, sk-good-key]}}
          claude: {{vendor: anthropic, base_url: '{claude.url}', keys: sk-good-key}}
          absent: {{base_url: '{one.url}/v1', keys: '${{UNSET_KEY}}'}}
        routes:
          - {{model: chat, to: [fleet/m, claude/claude-haiku-4-5, absent/m], hedge: 1ms}}
          - {{model: again, to: fleet/m}}
        clients: {{web: {{token: t, quota: {{requests_per_minute: 1}}}}}}
    """)
    at = [f"fleet/m at {vendor.url.removeprefix('http://')}" for vendor in (one, two)]
    expected = [line for each in at for line in (f"FAILED {each}, key 1", f"ok {each}, key 2")]
    assert verdicts(result) == ["skipped absent", *expected, "ok claude/claude-haiku-4-5, key 1"]
    assert result.returncode == 1 and "may bill" in result.stderr and "fix: replace this key" in result.stdout
    assert "sk-dead-key" not in result.stdout + result.stderr
    assert [len(vendor.requests) for vendor in (one, two, claude)] == [2, 2, 1]
    assert claude.requests[0].json["max_tokens"] == 16


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (error(404, "The model does not exist\x1b[2J", "model_not_found"), "the model's name in `to`"),
        (error(401), "add `keys`"),
        (whole(b"<html>", 403, "text/html"), "whether a firewall"),
        (error(429, "You exceeded your current quota", "insufficient_quota"), "add credit"),
        (whole(b"<html>", content_type="text/html"), "`base_url` and `dialect`"),
        ([hang], "raise that timeout"),
    ],
)
def test_a_failure_comes_with_its_fix(check, vendor, script, words):
    vendor.plays(script)
    timeouts = "{first_byte: 50ms}" if script == [hang] else "{}"
    result = check(f"providers: {{v: {{base_url: '{vendor.url}', timeouts: {timeouts}}}}}\nroutes: {{model: m, to: v}}")
    assert result.returncode == 1 and words in result.stdout and "\x1b" not in result.stdout
    assert len(vendor.requests) == 1


def test_a_server_that_is_down_a_discovered_one_and_an_embedding_model(check, new_vendor):
    down, up, vectors = new_vendor(), new_vendor(), new_vendor()
    down.close()
    vectors.plays(whole({"data": []}))
    result = check(f"""
        providers:
          down: {{base_url: '{down.url}'}}
          up: {{base_url: '{up.url.replace("127.0.0.1", "localhost")}', discover: dns}}
          vectors: {{base_url: '{vectors.url}'}}
        routes: [{{model: m, to: [down, up]}}, {{model: e, to: vectors/text-embedding-3-small}}]
    """)
    assert verdicts(result) == ["FAILED down/m", "ok up/m at 127.0.0.1", "ok vectors/text-embedding-3-small"]
    assert "that the server is running" in result.stdout and vectors.requests[0].target == "/embeddings"


def test_moderation_is_tried_and_audio_and_images_are_not(check, vendor):
    vendor.plays(whole({"results": []}))
    models = ["gpt-4o-mini-tts", "whisper-1", "gpt-image-2", "gpt-realtime", "omni-moderation-latest"]
    routes = ", ".join(f"{{model: {model}, to: p}}" for model in models)
    result = check(f"providers: {{p: {{base_url: '{vendor.url}'}}}}\nroutes: [{routes}]")
    assert verdicts(result) == [*(f"skipped p/{model}" for model in models[:-1]), f"ok p/{models[-1]}"]
    assert (result.returncode, [request.target for request in vendor.requests]) == (0, ["/moderations"])


def test_behind_a_wildcard_a_model_is_named_or_listed_or_else_made_up(check, vendor):
    config = f"providers: {{v: {{base_url: '{vendor.url}'}}}}\nroutes: {{model: 'v/*', to: v, strip_prefix: true}}"
    assert verdicts(check(config, "--model", "v/mine")) == ["ok v/mine"]
    vendor.plays(whole({"data": [{"id": "listed"}]}), error(404, "no such model", "model_not_found"))
    assert verdicts(check(config)) == ["unsure v/listed"]
    vendor.plays(error(401))
    assert verdicts(check(config)) == ["FAILED v/rawproxy-check"]


def test_a_model_that_cannot_be_tried_does_not_pass_for_checked(check, vendor, tmp_path):
    result = check(f"providers: {{v: {{base_url: '{vendor.url}'}}}}\nroutes: {{model: m, to: v}}", "--model", "typo")
    assert (result.returncode, verdicts(result)) == (1, ["FAILED typo", "ok v/m"])
    result = run("check", "--model", "m", cwd=tmp_path)
    assert result.returncode == 2 and "--live" in result.stderr


def test_a_cloud_identity_is_fetched_and_used(check, tmp_path, vendor, authority):  # noqa: F811
    cloud = f"vendor: bedrock, region: eu-west-1, dialect: openai, base_url: '{vendor.url}', timeouts: {{connect: 30s}}"
    with contextlib.closing(TokenEndpoint("pod-identity", tmp_path, authority)) as tokens:
        result = check(f"providers: {{aws: {{{cloud}}}}}\nroutes: {{model: m, to: aws}}", environ=tokens.environ)
    assert (result.returncode, verdicts(result)) == (0, ["ok aws/m, its identity at aws"])
    assert vendor.requests[0].headers["x-amz-security-token"] == tokens.token(1)
