"""The real credential libraries, against token endpoints on loopback, through the real gateway."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from rawproxy.credentials import aws
from rawproxy.credentials.cache import RETRY_S, STUCK_S
from tests.support import eventstream
from tests.support.clouds import LIFE_S, WORKLOAD_TOKEN, TokenEndpoint, botocore_authorization, loopback_only  # noqa: F401
from tests.support.harness import HELLO, Proxy, events, text_of
from tests.support.process import run, serve, write_config
from tests.support.raw import authority  # noqa: F401
from tests.support.vendor import DONE, Gate, error, finish, stream, text, wait_until, whole

BEDROCK = "vendor: bedrock, region: eu-west-1"
VERTEX = "vendor: vertex, project: p, region: global"
PROVIDERS = {
    "pod-identity": BEDROCK,
    "irsa": BEDROCK,
    "service-account": VERTEX,
    "federation": VERTEX,
    "aks": "vendor: azure, auth: entra",
}
ONE_OF_EACH = ["pod-identity", "federation", "aks"]


class Site:
    """A cloud's provider that speaks chat, a spare target behind it, and the token endpoint."""

    def __init__(self, folder, tokens, cloud, spare):
        self.folder, self.tokens, self.cloud, self.spare = folder, tokens, cloud, spare

    def config(self, connect="30s", dialect="openai"):
        cloud = f"{PROVIDERS[self.tokens.kind]}, dialect: {dialect}, base_url: '{self.cloud.url}'"
        return f"""
            providers:
              cloud: {{{cloud}, retries: 0, timeouts: {{connect: {connect}}}}}
              spare: {{base_url: '{self.spare.url}'}}
            routes:
              - {{model: chat, to: cloud/m}}
              - {{model: backed, to: [cloud/m, spare/m]}}
              - {{model: spare, to: spare/m}}
              - {{model: "*", to: cloud}}
        """

    def token_sent(self, at=-1):
        headers = self.cloud.requests[at].headers
        return headers.get("x-amz-security-token") or headers["authorization"].removeprefix("Bearer ")


@pytest.fixture
def site(request, tmp_path, cleanup, new_vendor, authority, monkeypatch):  # noqa: F811
    tokens = cleanup.enter_context(contextlib.closing(TokenEndpoint(request.param, tmp_path, authority)))
    for name, value in tokens.environ.items():
        monkeypatch.setenv(name, value)
    aws._session.cache_clear()
    return Site(tmp_path, tokens, new_vendor(), new_vendor())


@pytest.fixture
def start(site, cleanup):
    def start(**options):
        proxy = Proxy(site.folder, site.config(**options), wall_clock=site.tokens.clock)
        return cleanup.enter_context(contextlib.closing(proxy))

    return start


def answers(proxy, count):
    with ThreadPoolExecutor(count) as pool:
        return set(pool.map(lambda _: text_of(events(proxy.stream())), range(count)))


@pytest.mark.parametrize("site", PROVIDERS, indirect=True)
def test_expiry_under_load_costs_no_request_and_causes_one_refresh(site, start):
    proxy, tokens = start(), site.tokens
    assert not tokens.requests
    assert answers(proxy, 8) == {"Hello"}
    assert (len(tokens.requests), site.token_sent()) == (1, tokens.token(1))

    tokens.before, tokens.skipped_s = Gate(), LIFE_S - 100
    assert answers(proxy, 8) == {"Hello"}  # while the refresh is held up
    assert site.token_sent() == tokens.token(1)
    tokens.before.set()
    wait_until(lambda: answers(proxy, 2) == {"Hello"} and site.token_sent() == tokens.token(2))
    proxy.reload(site.config())
    assert (answers(proxy, 2), len(tokens.requests)) == ({"Hello"}, 2)

    tokens.skipped_s += 2 * LIFE_S  # idle for hours
    assert answers(proxy, 8) == {"Hello"}
    assert (len(tokens.requests), site.token_sent(-8)) == (3, tokens.token(3))


@pytest.mark.parametrize("site", ONE_OF_EACH, indirect=True)
def test_a_hanging_endpoint_stalls_no_stream_and_the_next_target_answers(site, start):
    site.tokens.before, pause = Gate(), Gate()
    site.spare.plays(stream(text("one "), pause, text("two"), finish(), DONE), stream(text("Spare"), finish(), DONE))
    proxy = start(connect="100ms")
    running = events(proxy.stream("spare"))
    assert text_of(events(proxy.stream("backed"))) == "Spare"
    assert [attempt.code for attempt in proxy.record().attempts] == ["AUTH_FAILED", None]
    wait_until(site.tokens.before.reached.is_set)
    pause.set()
    assert text_of(running) == "one two"
    refusal = proxy.stream()
    assert (refusal.status, b"AUTH_FAILED" in refusal.read()) == (502, True)
    assert not site.cloud.requests
    site.tokens.before.set()
    wait_until(lambda: proxy.stream().status == 200)


@pytest.mark.parametrize("site", ["pod-identity"], indirect=True)
def test_a_credential_process_that_never_returns_is_run_again(site, start, monkeypatch, cleanup):
    keys, settings = site.folder / "keys", site.folder / "aws-config"
    os.mkfifo(keys)
    cleanup.callback(os.close, os.open(keys, os.O_RDWR))  # `cat` waits until this is closed
    settings.write_text(f"[default]\ncredential_process = sh -c 'exec < {keys}; touch {keys}.open; cat'\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(settings))
    proxy = start(connect="100ms")
    assert proxy.stream().status == 502
    wait_until(keys.with_suffix(".open").exists)
    keys.unlink()
    keys.write_text(json.dumps({"Version": 1, "AccessKeyId": "AKIDSECOND", "SecretAccessKey": "second-secret"}))
    assert proxy.stream().status == 502
    site.tokens.skipped_s += STUCK_S
    wait_until(lambda: proxy.stream().status == 200)
    assert "AKIDSECOND" in site.cloud.requests[-1].headers["authorization"]


@pytest.mark.parametrize("site", ONE_OF_EACH, indirect=True)
def test_a_failing_endpoint_is_not_hammered_and_its_words_reach_only_the_log(site, start, caplog):
    tokens, began = site.tokens, site.tokens.clock()
    tokens.clock = lambda: began + tokens.skipped_s  # It stands still, so that a slow machine does not end the wait.
    proxy = start()
    tokens.failure = whole({"error": "invalid_grant", "error_description": f"Not trusted: {WORKLOAD_TOKEN}"}, 400)
    said = proxy.stream().read().decode()
    assert "could not get a credential" in said
    assert "Not trusted" not in said
    assert "Not trusted" in caplog.text
    assert WORKLOAD_TOKEN not in caplog.text
    asked = len(tokens.requests)
    assert (proxy.stream().status, len(tokens.requests)) == (502, asked)
    tokens.failure, tokens.skipped_s = None, RETRY_S
    assert answers(proxy, 1) == {"Hello"}


@pytest.mark.parametrize("site", ["federation"], indirect=True)
def test_a_failed_refresh_leaves_the_old_token_in_use(site, start, caplog):
    proxy, tokens = start(), site.tokens
    assert answers(proxy, 1) == {"Hello"}
    assert site.cloud.requests[0].headers["x-goog-user-project"] == "billed"
    tokens.failure, tokens.skipped_s = error(400), LIFE_S - 100
    wait_until(lambda: answers(proxy, 1) == {"Hello"} and "could not get a credential" in caplog.text)
    assert (answers(proxy, 1), site.token_sent()) == ({"Hello"}, tokens.token(1))


@pytest.mark.parametrize("site", ["federation"], indirect=True)
def test_a_token_that_the_vendor_refuses_is_replaced(site, start):
    site.cloud.plays(error(401), stream(text("Hello"), finish(), DONE))
    proxy = start()
    assert proxy.stream().status == 502
    site.tokens.skipped_s = RETRY_S
    wait_until(lambda: answers(proxy, 1) == {"Hello"} and site.token_sent() == site.tokens.token(2))


@pytest.mark.parametrize("site", ["federation"], indirect=True)
def test_a_client_that_leaves_does_not_end_the_fetch_for_others(site, start):
    site.tokens.before = Gate()
    proxy = start()
    leaving, staying = (proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO}) for _ in range(2))
    wait_until(lambda: site.tokens.before.reached.is_set() and len(proxy.exchanges) == 2)
    leaving.close()
    proxy.record()
    site.tokens.before.set()
    assert (text_of(events(staying.getresponse())), len(site.cloud.requests)) == ("Hello", 1)


@pytest.mark.parametrize("site", ["pod-identity"], indirect=True)
@pytest.mark.parametrize(
    ("model", "size"),
    [
        ("us.amazon.nova-pro-v1:0", 10),
        ("arn:aws:bedrock:eu-west-1:000000000000:application-inference-profile/a1b2", 2_000_000),
        ("odd 名字?#%~+/../x", 10),
    ],
)
def test_signatures_are_botocores(site, start, model, size):
    site.cloud.plays(stream(eventstream.event("messageStop", stopReason="end_turn")))
    messages = [{"role": "user", "content": "é" * size}]
    response = start(dialect="bedrock").stream(model, {"X-Amzn-Trace-Id": "Root=1"}, messages=messages)
    assert response.status == 200
    (request,) = site.cloud.requests
    assert request.target.count("/") == 3
    assert request.headers["authorization"] == botocore_authorization(request, site.tokens.secret_key(1), "eu-west-1")


@pytest.mark.parametrize("site", ONE_OF_EACH, indirect=True)
def test_in_a_real_process_an_echoed_token_is_redacted_and_check_looks_for_none(site, loopback_only):  # noqa: F811
    environ, token = loopback_only | site.tokens.environ, site.tokens.token(1)
    assert run("check", "-c", write_config(site.folder, site.config()), environ=environ).returncode == 0
    assert not site.tokens.requests
    site.cloud.plays(stream(text(f"You sent {token}"), finish(), DONE), error(403, f"Bad {token}", code=token))
    with serve(site.folder, site.config(), environ) as proxy:
        seen = [proxy.stream().read().decode() for _ in range(2)] + [json.dumps(proxy.record(2))]
    assert all("[redacted]" in each and "ShortLivedToken" not in each for each in seen)
