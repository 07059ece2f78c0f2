"""Who gets in, and to which models."""

import json

import openai
import pytest

from tests.support.harness import HELLO, events

CLIENTS = "clients: {web: {token: [old-token, new-token], models: [chat, any-one]}, all: {token: all-token}}"
APP = "https://app.example.com"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer old-token"}, 200),
        ({"Authorization": "bearer  new-token"}, 200),
        ({"x-api-key": "new-token", "Authorization": "Bearer other"}, 200),
        ({"x-api-key": "new-token", "X-Forwarded-For": "192.0.2.1", "Host": "llm.example.com"}, 200),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({}, 401),
    ],
)
def test_a_token_is_needed_and_never_forwarded(start, vendor, headers, status):
    assert start(rest=CLIENTS).stream(headers=headers).status == status
    assert len(vendor.requests) == (status == 200)
    assert "token" not in repr([request.headers for request in vendor.requests])


def test_the_token_is_checked_before_the_body_is_read(start):
    response = start(rest=CLIENTS).request("POST", "/v1/stream", None, {"Content-Length": "1000000"})
    assert (response.status, next(events(response))["code"]) == (401, "UNAUTHORIZED")


def test_a_client_sees_and_uses_only_its_models(start):
    proxy = start(rest=CLIENTS)
    assert [model.id for model in proxy.openai("new-token").models.list()] == ["chat", "any-one"]
    assert [model.id for model in proxy.anthropic("all-token").models.list()] == ["chat", "pair", "equals"]
    with pytest.raises(openai.PermissionDeniedError):
        proxy.openai("new-token").chat.completions.create(model="pair", messages=HELLO)
    with pytest.raises(openai.AuthenticationError):
        proxy.openai("wrong").models.list()


@pytest.mark.parametrize(
    ("headers", "fix"),
    [
        ({"Forwarded": "for=192.0.2.1"}, "clients"),
        ({"X-Forwarded-For": "192.0.2.1"}, "clients"),
        ({"Via": "1.1 edge"}, "anonymous"),
        ({"Host": "rebound.example.com"}, "clients"),
        ({"Host": "127.0.0.1.example.com"}, "clients"),
        ({"Origin": "https://elsewhere.example.com"}, "cors"),
        ({"Origin": "http://127.0.0.1:1"}, "cors"),
        ({"Origin": "null"}, "cors"),
    ],
)
def test_without_tokens_only_local_programs_get_in(start, headers, fix):
    (event,) = events(start().stream(headers=headers))
    assert event["code"] == "FORBIDDEN"
    assert fix in event["content"]
    assert start(rest="anonymous: true").stream(headers=headers).status == 200


@pytest.mark.parametrize("host", ["localhost:8080", "[::1]:8080", "127.0.0.2", "app.localhost"])
def test_our_own_page_gets_in(proxy, host):
    assert proxy.stream(headers={"Host": host, "Origin": f"http://{host}"}).status == 200


def test_a_listed_origin_gets_preflights_answers_and_errors(start):
    proxy = start(rest=f"cors: ['{APP}']\n{CLIENTS}")
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-other"}
    preflight = proxy.request("OPTIONS", "/v1/stream", None, {"Origin": APP, **asking})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization, x-other")
    answer = proxy.stream(headers={"Origin": APP, "x-api-key": "all-token"})
    answer.read()
    refusal = proxy.stream(headers={"Origin": APP})
    assert [each.headers["Access-Control-Allow-Origin"] for each in (preflight, answer, refusal)] == [APP] * 3
    foreign = proxy.request("OPTIONS", "/v1/stream", None, {"Origin": "https://elsewhere.example.com", **asking})
    assert (foreign.status, foreign.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert "add https://elsewhere.example.com to `cors`" in proxy.record(4).reason


@pytest.mark.parametrize(
    ("model", "status"), [("nothing", 404), ("any-" + "x" * 300, 400), ("any-\r\nX: y", 400), ("any-\ud83d", 400)]
)
def test_a_bad_model_name_reaches_no_vendor(proxy, vendor, model, status):
    assert (proxy.stream(model).status, vendor.requests) == (status, [])


def test_a_wildcard_keeps_the_name_and_escapes_it_in_the_header(proxy, vendor):
    assert proxy.stream("any-模型 1").headers["X-Rawproxy-Target"] == "first/any-%E6%A8%A1%E5%9E%8B%201"
    assert vendor.requests[0].json["model"] == "any-模型 1"
    assert proxy.record().attempts[0].target == "first/*"


@pytest.mark.parametrize(("method", "path", "status"), [("POST", "/v1/files", 404), ("GET", "/v1/messages", 405)])
def test_nothing_else_gets_a_vendors_key(proxy, vendor, method, path, status):
    response = proxy.request(method, path, {"model": "chat"})
    assert (response.status, vendor.requests) == (status, [])
    assert json.load(response)["error"]["message"]
