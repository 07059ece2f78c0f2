"""Both versions get the same requests. Whatever the release says in answer, today's code must say too."""

import contextlib
import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import HELLO
from tests.support.release import TODAY
from tests.support.vendor import DONE, Vendor, error, finish, hang, hang_up, stream, text, usage, wait_until, whole

CONFIG = """
    admin: 127.0.0.1:0
    cors: https://app.example.com
    limits: {body: 64KiB}
    defaults: {retries: 0, flush: off}
    providers:
      mock: {dialect: [openai, responses, anthropic], base_url: "URL/v1"}
      plain: {base_url: "URL/v1"}
      keyed: {base_url: "URL/v1", keys: [a-vendor-key]}
    routes:
      - {model: native, to: mock/m}
      - {model: keyed, to: keyed/m}
      - {model: silent, to: plain/silent, timeouts: {first_byte: 50ms}}
      - {model: "*", to: plain}
      - {path: /app/, to: "URL/"}
    clients:
      web: {token: web-token}
      narrow: {token: narrow-token, models: [chat], quota: {requests_per_minute: 1}}
"""
WEB, NARROW = {"Authorization": "Bearer web-token"}, {"x-api-key": "narrow-token"}
ORIGIN = {"Origin": "https://app.example.com"}
ANSWER = stream(text("Hello"), finish(), usage(10, 20), DONE, headers={"X-Request-Id": "theirs"})
COMPLETION = whole(
    {
        "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 20},
    }
)
ANY_JSON = whole({"data": [1], "usage": {"prompt_tokens": 3}})
APIS = {
    "/v1/stream": {"messages": HELLO},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/v1/responses": {"input": "Hello"},
}
UNTRANSLATED = ["embeddings", "completions", "rerank", "messages/count_tokens", "responses/compact"]
FAULTS = {
    "RATE_LIMIT": error(429, headers={"Retry-After": "7"}),
    "QUOTA_EXCEEDED": error(429, code="insufficient_quota"),
    "OVERLOADED": error(503),
    "UPSTREAM_ERROR": error(500),
    "MODEL_NOT_FOUND": error(404, code="model_not_found"),
    "BAD_REQUEST": error(400),
    "CONTEXT_TOO_LONG": error(400, code="context_length_exceeded"),
    "CONTENT_BLOCKED": error(400, code="content_filter"),
    "TRUNCATED": stream(text("Hel"), hang_up),
}
# These differ from one run to the next, or are for a person to read. Of them, only the type is promised.
VARYING = re.compile(
    r"(.*_)?id|created|.*_at|.*_s|time|url|message|reason|pid|hash|config|day|connections|writes_out"
    r"|responseId|createTime"
)
STEADY_HEADERS = {"content-type", "cache-control", "x-accel-buffering", "access-control-allow-origin"}


def post(path, model, script=ANSWER, headers=WEB, **fields):
    return "POST", path, {"model": model, **APIS.get(path, {}), **fields}, headers, script


def cases():
    for path in APIS:
        yield f"{path} streamed", post(path, "chat", stream=True, headers=WEB | ORIGIN)
        if path != "/v1/stream":
            yield f"{path} whole", post(path, "chat", COMPLETION if "chat" in path else ANSWER)
        for code, script in FAULTS.items():  # a model each, so that no failure has cooled its target down
            yield f"{path} {code}", post(path, f"{code}{path}", script, stream=True)
        yield f"{path} UNAUTHORIZED", post(path, "chat", headers={})
        yield f"{path} FORBIDDEN", post(path, "other", headers=NARROW)
        yield f"{path} TOO_LARGE", post(path, "chat", user="x" * 70_000)
    for path in UNTRANSLATED:
        yield f"/v1/{path}", post(f"/v1/{path}", "native", ANY_JSON)
    yield "AUTH_FAILED", post("/v1/stream", "keyed", error(401))
    yield "TIMEOUT", post("/v1/stream", "silent", [hang])
    yield "within a quota", post("/v1/stream", "chat", headers=NARROW)
    yield "CLIENT_LIMIT", post("/v1/stream", "chat", headers=NARROW)
    yield "NOT_FOUND", ("GET", "/nowhere", None, WEB, ANSWER)
    yield "models", ("GET", "/v1/models", None, WEB, ANSWER)
    yield "ticket", post("/v1/tickets", "chat", messages=HELLO)
    yield "used ticket", ("GET", "/v1/stream/unknown", None, {}, ANSWER)
    yield "preflight", ("OPTIONS", "/v1/stream", None, ORIGIN | {"Access-Control-Request-Method": "POST"}, ANSWER)
    gemini = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}
    for method in "generateContent", "streamGenerateContent?alt=sse", "countTokens":
        yield f"Gemini's {method}", ("POST", f"/v1beta/models/chat:{method}", gemini, WEB, ANSWER)
    yield "Gemini's models", ("GET", "/v1beta/models", None, WEB, ANSWER)
    yield "Azure's path", ("POST", "/openai/deployments/chat/chat/completions", {"messages": HELLO}, WEB, COMPLETION)
    yield "no version", post("/chat/completions", "chat", COMPLETION, messages=HELLO)
    yield "counted input", post("/v1/responses/input_tokens", "chat", input="Hello")
    yield "path route", ("GET", "/app/users", None, {}, ANY_JSON)


CASES = dict(cases())


def read_answer(response):
    lines = response.read().decode().splitlines()
    data = [line.removeprefix("data: ") for line in lines if line]
    body = [json.loads(line) if line.startswith("{") else line for line in data]
    for event in body:
        if isinstance(event, dict) and event.get("type") == "error" and "content" in event:
            event["message"] = event.pop("content")
    headers = {name.lower(): value for name, value in response.getheaders()}
    steady = {name: value if name in STEADY_HEADERS else "" for name, value in headers.items()}
    return {"status": response.status, "headers": steady, "body": body}


def observe(version, folder):
    """All that a program outside can see of one run."""
    seen = {}
    with contextlib.closing(Vendor()) as vendor, version.serve(folder, CONFIG.replace("URL", vendor.url)) as proxy:
        for name, (method, path, body, headers, script) in CASES.items():
            vendor.plays(script)
            response = proxy.request(method, path, body, headers)
            seen[name] = {"request_id": response.getheader("X-Request-Id"), "answer": read_answer(response)}
        proxy.reload()
        wait_until(lambda: proxy.metric("rawproxy_exchanges_total", route="/app/"))
        wait_until(lambda: proxy.status()["clients"]["narrow"]["tokens_today"])
        seen["status"], seen["metrics"] = proxy.status(), series(proxy.admin("/metrics")[1])
        seen["admin"] = {path: proxy.admin(path)[0] for path in ("/", "/healthz", "/readyz", "/nowhere")}
        assert proxy.stop() == 0
    records = {record["request_id"]: record for record in map(json.loads, proxy.out)}
    for name in CASES:
        seen[name]["log"] = records.get(seen[name].pop("request_id"), {})
    return seen


def series(exposition):
    """Each metric's type and label names."""
    return {
        family.name: (family.type, {tuple(sorted(sample.labels)) for sample in family.samples})
        for family in text_string_to_metric_families(exposition)
    }


def lost(old, new, where="", exact=True):
    """What `old` has and `new` does not. `new` may have more members."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in old.items():
            if name in new:
                yield from lost(value, new[name], f"{where}.{name}", exact and not VARYING.fullmatch(name))
            else:
                yield f"{where}.{name} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from lost(*pair, f"{where}[{index}]", exact)
    elif old != new and (exact or kind(old) != kind(new)):
        yield f"{where} was {old!r}, and is {new!r}"


def kind(value):
    return float if type(value) is int else type(value)


@pytest.fixture(scope="module")
def runs(releases, tmp_path_factory):
    """The last release answers for the earlier ones, since it passed these tests against them."""
    return [observe(version, tmp_path_factory.mktemp("run")) for version in (releases["0.2"], TODAY)]


def test_answers_and_log_lines(runs):
    old, new = runs
    assert [loss for name in CASES for loss in lost(old[name], new[name], name)] == []


def test_the_cases_reach_the_codes_that_they_name(runs):
    codes = {name: name.split()[-1] for name in CASES if name.split()[-1].isupper()}
    assert {name: runs[0][name]["log"]["code"] for name in codes} == codes


def test_status_fields(runs):
    old, new = (run["status"] for run in runs)
    assert list(lost(old, new, "status", exact=False)) == []


def test_admin_paths_and_metrics(runs):
    old, new = runs
    assert old["admin"] == new["admin"]
    assert len(old["metrics"]) > 15
    assert old["metrics"] == {name: new["metrics"].get(name) for name in old["metrics"]}
