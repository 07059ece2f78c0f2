"""The other paths, the other places for a token, compressed requests, and the model list."""

import gzip
import json
import tracemalloc
from email.utils import parsedate_to_datetime

import pytest

from rawproxy.config.describe import describe
from rawproxy.gateway.endpoints.provider_models import KEEP_S, TIMEOUT_S
from rawproxy.wire.compressed import load_zstd
from tests.support.harness import HELLO
from tests.support.vendor import Gate, error, hang, whole

TOKEN = "web+token/0123456789abcdef"
ESCAPED = "web%2Btoken%2F0123456789abcdef"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
CHAT = {"model": "chat", "messages": HELLO}
GEMINI = {"contents": [{"parts": [{"text": "Hello"}]}]}
COMPRESS = {"gzip": gzip.compress, "zstd": load_zstd().compress}


@pytest.fixture
def serve(start_proxy, vendor):
    def serve(*routes, more="", dialect="openai", client=""):
        routes = routes or ("{model: chat, to: v/real}",)
        return start_proxy(
            f'providers: {{v: {{dialect: {dialect}, base_url: "{vendor.url}", keys: vendor-key-0123456789}}}}\n'
            f'routes: [{", ".join(routes)}]\nclients: {{web: {{token: "{TOKEN}", {client}}}}}\n{more}'
        )

    return serve


def body_of(response):
    return json.loads(response.read())


@pytest.mark.parametrize(
    ("path", "model", "at_vendor"),
    [
        ("/chat/completions", "chat", "/chat/completions"),
        ("/embeddings/", "chat", "/embeddings"),
        ("/openai/v1/chat/completions?api-version=preview", "chat", "/chat/completions"),
        ("/openai/deployments/chat/chat/completions?api-version=2024-10-21", "ignored", "/chat/completions"),
        ("/openai/deployments/ch%61t/embeddings", None, "/embeddings"),
    ],
)
def test_other_paths_reach_the_same_endpoints(serve, vendor, path, model, at_vendor):
    vendor.plays(whole({"id": "answer"}))
    response = serve().request("POST", path, {"model": model, "messages": HELLO}, {"api-key": TOKEN})
    assert body_of(response) == {"id": "answer"}
    assert vendor.requests[0].target.endswith(at_vendor)
    assert vendor.requests[0].json["model"] == "real"


def test_a_gemini_model_may_have_a_slash_and_a_tag(serve, vendor):
    proxy = serve('{model: "*", to: v}')
    assert proxy.request("POST", "/v1beta/models/Qwen/qwen3:8b:generateContent", GEMINI, BEARER).status == 200
    assert vendor.requests[0].json["model"] == "Qwen/qwen3:8b"
    assert proxy.request("POST", "/v1beta/models/m:generateAnswer", GEMINI, BEARER).status == 404


@pytest.mark.parametrize(
    ("query", "headers"),
    [(f"?key={ESCAPED}", {}), (f"?alt=sse&key={TOKEN}", {}), ("", {"x-goog-api-key": TOKEN}), ("", {"api-key": TOKEN})],
)
def test_a_token_in_a_new_place_lets_its_client_in_and_goes_no_further(serve, vendor, query, headers):
    proxy = serve("{model: chat, to: v}", f'{{path: /site/, to: "{vendor.url}", clients: [web]}}')
    for count, path in enumerate(["/v1beta/models/chat:streamGenerateContent", "/site/page"], 1):
        response = proxy.request("POST", path + query, GEMINI, headers)
        assert (response.status, bool(response.read()), proxy.record(count).client) == (200, True, "web")
    assert "0123456789abcdef" not in repr([proxy.records, [(each.target, each.headers) for each in vendor.requests]])


def test_a_wrong_key_is_refused_in_googles_shape(serve):
    response = serve().request("POST", "/v1beta/models/chat:generateContent?key=wrong", GEMINI)
    assert (response.status, body_of(response)["error"]["status"]) == (401, "UNAUTHENTICATED")


def test_a_path_route_passes_on_keys_that_are_not_ours(serve, vendor):
    proxy = serve("{model: chat, to: v}", f'{{path: /site/, to: "{vendor.url}"}}')
    proxy.request("GET", f"/site/?a=%20&key=theirs&%6Bey={ESCAPED}&b", headers={"api-key": "theirs"}).read()
    assert vendor.requests[0].target == "/site/?a=%20&key=theirs&b"
    assert vendor.requests[0].headers["api-key"] == "theirs"


def test_new_paths_yield_to_path_routes_and_check_says_which(serve, vendor):
    routes = [f'{{path: {path}, to: "{vendor.url}"}}' for path in ("/v1beta/", "/v1/", "/openai/deployments/old/")]
    proxy = serve("{model: chat, to: v}", *routes)
    hidden = ["/v1beta/models/chat:generateContent", "/v1/models/chat", "/v1/responses/input_tokens"]
    for path in [*hidden, "/openai/deployments/old/embeddings"]:
        proxy.request("POST", path, CHAT).read()
        assert vendor.requests[-1].target == path
    for path in "/v1/chat/completions", "/openai/deployments/chat/embeddings":
        assert proxy.request("POST", path, CHAT).status == 401
    said = " ".join(line for line in describe(proxy.config).splitlines() if "hides" in line)
    assert all(path in said for path in (":countTokens", "/v1/models/MODEL", "/openai/deployments/MODEL/..."))
    assert "/chat/completions" not in said


@pytest.mark.parametrize("path", ["/v1/responses", "/responses"])
def test_a_websocket_gets_426(serve, path):
    assert serve().request("GET", path, headers={"Connection": "Upgrade", "Upgrade": "WebSocket"}).status == 426


def test_our_own_responses_have_a_date_and_the_list_takes_head(serve):
    proxy = serve()
    got, head = (proxy.request(method, "/v1/models", headers=BEARER) for method in ("GET", "HEAD"))
    assert (head.status, head.read(), int(head.headers["Content-Length"])) == (200, b"", len(got.read()))
    for response in head, proxy.stream(headers=BEARER), proxy.request("GET", "/nowhere"):
        assert parsedate_to_datetime(response.headers["Date"]).year >= 2025


def test_max_forwards_counts_down_and_stops_here(serve, vendor):
    proxy = serve(f'{{path: /, to: "{vendor.url}"}}')
    for method, hops in ("OPTIONS", "3"), ("TRACE", "1"), ("GET", "0"):
        proxy.request(method, "/", headers={"Max-Forwards": hops}).read()
    last = [proxy.request(method, "/", headers={"Max-Forwards": "0"}).status for method in ("OPTIONS", "TRACE")]
    assert ([each.headers["max-forwards"] for each in vendor.requests], last) == (["2", "0", "0"], [200, 405])


def test_codexs_headers_reach_a_responses_target(serve, vendor):
    theirs = {"session-id": "s", "x-openai-internal-codex-responses-lite": "true", "x-codex-turn-state": "t"}
    vendor.plays(whole({"id": "answer"}))
    headers = BEARER | theirs | {"chatgpt-account-id": "someone"}
    serve(dialect="responses").request("POST", "/v1/responses", {"model": "chat", "input": "Hi"}, headers).read()
    assert theirs.items() <= vendor.requests[0].headers.items()
    assert "chatgpt-account-id" not in vendor.requests[0].headers


@pytest.mark.parametrize("coding", COMPRESS)
def test_a_compressed_request_reaches_the_vendor_plain(serve, vendor, coding):
    proxy, messages = serve(), [{"role": "user", "content": "你好 " * 200_000}]
    body = COMPRESS[coding](json.dumps(CHAT | {"messages": messages}).encode())
    assert proxy.request("POST", "/v1/stream", body, BEARER | {"Content-Encoding": coding.upper()}).read()
    assert vendor.requests[0].json["messages"] == messages
    assert "content-encoding" not in vendor.requests[0].headers
    assert (proxy.record().code, proxy.call(lambda: proxy.memory_used)) == ("OK", 0)


@pytest.mark.parametrize("coding", COMPRESS)
def test_a_body_that_inflates_past_the_limit_gets_413_in_bounded_memory(serve, vendor, coding):
    proxy, gigabyte = serve(more="limits: {body: 2MiB}"), COMPRESS[coding](b" " * (8 << 20)) * 128
    tracemalloc.start()
    try:
        response = proxy.request("POST", "/v1/chat/completions", gigabyte, BEARER | {"Content-Encoding": coding})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (response.status, body_of(response)["error"]["gateway_code"], vendor.requests) == (413, "TOO_LARGE", [])
    assert peak < 12 << 20


@pytest.mark.parametrize(
    ("coding", "body", "words"),
    [
        ("gzip", b"{}", "corrupt"),
        ("zstd", load_zstd().compress(b"{}")[:-1], "cut short"),
        ("br", b"{}", "gzip or zstd"),
    ],
)
def test_a_bad_compressed_body_gets_400(serve, coding, body, words):
    response = serve().request("POST", "/v1/chat/completions", body, BEARER | {"Content-Encoding": coding})
    assert response.status == 400
    assert words in body_of(response)["error"]["message"]


def listed(proxy):
    return [model.id for model in proxy.openai(TOKEN).models.list()]


def test_both_sdks_retrieve_a_model(serve):
    proxy = serve("{model: org/chat, to: v}", "{model: private, to: v}", client="models: [org/*]")
    assert proxy.openai(TOKEN).models.retrieve("org/chat").id == "org/chat"
    assert proxy.anthropic(TOKEN).models.retrieve("org/chat").type == "model"
    names = "org/other", "private", "x" * 300
    assert [proxy.request("GET", f"/models/{name}", headers=BEARER).status for name in names] == [404, 403, 404]


@pytest.mark.parametrize(
    ("dialect", "path", "answer"),
    [
        ("openai", "/models", {"data": [{"id": "m-1"}, {"id": "other"}]}),
        ("responses", "/models", [{"id": "m-1"}]),
        ("anthropic", "/v1/models?limit=1000", {"data": [{"id": "m-1", "type": "model"}]}),
        ("gemini", "/v1beta/models?pageSize=1000", {"models": [{"name": "models/m-1"}]}),
        ("ollama", "/api/tags", {"models": [{"name": "m-1"}]}),
    ],
)
def test_behind_a_wildcard_is_the_providers_own_list(serve, vendor, dialect, path, answer):
    vendor.plays(whole(answer))
    assert listed(serve("{model: chat, to: v}", "{model: m-*, to: v}", dialect=dialect)) == ["chat", "m-1"]
    [request] = vendor.requests
    assert (request.method, request.target.endswith(path)) == ("GET", True)
    assert "vendor-key" in repr(request.headers)
    assert ("anthropic-version" in request.headers) == (dialect == "anthropic")


def test_the_list_keeps_to_the_routes_prefix_and_the_clients_models(serve, vendor):
    vendor.plays(whole({"data": [{"id": "a"}, {"id": "b"}]}))
    routes = "{model: v/*, to: v, strip_prefix: true}", '{model: "*", to: v/fixed}'
    assert listed(serve(*routes, client='models: ["*a"]')) == ["v/a"]


def test_a_provider_is_asked_once_and_its_last_list_outlives_a_failure(serve, vendor):
    gate, proxy = Gate(), serve('{model: "*", to: v}')
    vendor.plays([gate, *whole({"data": [{"id": "a"}]})], error(500), [hang])
    leaver, stayer = (proxy.send("GET", "/v1/models", headers=BEARER) for _ in range(2))
    vendor.wait_for_request()
    leaver.close()
    assert proxy.record().code == "CANCELLED"
    gate.set()
    assert [model["id"] for model in body_of(stayer.getresponse())["data"]] == listed(proxy) == ["a"]
    assert len(vendor.requests) == 1

    proxy.skip(KEEP_S)
    assert (listed(proxy), listed(proxy), len(vendor.requests)) == (["a"], ["a"], 2)

    proxy.skip(KEEP_S)
    waiting = proxy.send("GET", "/v1beta/models", headers=BEARER)
    vendor.wait_for_request(3)
    proxy.skip(TIMEOUT_S)
    assert body_of(waiting.getresponse())["models"][0]["name"] == "models/a"
