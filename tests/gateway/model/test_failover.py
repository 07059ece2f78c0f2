"""Which target and key get a try, and which cool down."""

import email.utils
import json
import time

import openai
import pytest

from rawproxy.gateway.model.vendor_http import retry_after_s
from tests.support.harness import HELLO, events
from tests.support.vendor import DONE, error, finish, hang, stream, text, whole

GOOD = stream(text("Hi"), finish(), DONE)
KEYS = "keys: [key-one, key-two]"


def last_event(proxy, model="chat"):
    return list(events(proxy.stream(model)))[-1]


def keys_seen(vendor):
    return [request.headers["authorization"].removeprefix("Bearer key-") for request in vendor.requests]


@pytest.mark.parametrize(
    ("status", "code", "our_status", "to_first", "to_second"),
    [
        (429, "RATE_LIMIT", 429, 2, 1),
        (402, "QUOTA_EXCEEDED", 429, 2, 1),
        (401, "AUTH_FAILED", 502, 2, 1),
        (503, "OVERLOADED", 503, 2, 2),
        (500, "UPSTREAM_ERROR", 502, 2, 2),
        (404, "MODEL_NOT_FOUND", 404, 1, 1),
        (400, "BAD_REQUEST", 400, 1, 0),
    ],
)
def test_each_code_gets_its_own_tries(start, vendor, backup, status, code, our_status, to_first, to_second):
    vendor.plays(error(status, "the vendor's words"))
    backup.plays(error(status, "the vendor's words"))
    response = start(first=KEYS).stream("pair")
    (event,) = events(response)
    assert (response.status, event["code"]) == (our_status, code)
    assert "the vendor's words" in event["content"]
    assert (len(vendor.requests), len(backup.requests)) == (to_first, to_second)


def test_a_whole_answer_is_retried_when_cut_or_an_error_in_a_200(proxy, vendor):
    document = {"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}
    vendor.plays(whole(b'{"choices": ['), whole(b'\n\n{"error": {"message": "oops"}}'), whole(document))
    assert proxy.openai().chat.completions.create(model="chat", messages=HELLO).choices[0].message.content == "Hi"
    assert [attempt.code for attempt in proxy.record().attempts] == ["TRUNCATED", "UPSTREAM_ERROR", None]
    assert proxy.record().output_tokens == 4


def test_a_refused_key_cools_down_for_that_model_until_retry_after(start, vendor):
    proxy = start(first=KEYS)
    vendor.plays(error(429, headers={"Retry-After": "100"}), GOOD)
    for model in ["any-a", "any-a", "any-b"]:
        assert last_event(proxy, model)["type"] == "done"
    proxy.skip(101)
    last_event(proxy, "any-a")
    assert keys_seen(vendor) == ["one", "two", "two", "one", "one"]


def test_a_cooldown_is_capped(start, vendor):
    proxy = start(first=KEYS)
    vendor.plays(error(429, headers={"Retry-After": "80000"}), GOOD)
    last_event(proxy)
    proxy.skip(301)
    last_event(proxy)
    assert keys_seen(vendor) == ["one", "two", "one"]


def test_when_all_keys_are_cooling_one_is_tried_anyway(start, vendor):
    proxy = start(first=KEYS)
    vendor.plays(error(401))
    assert [last_event(proxy)["code"] for _ in range(3)] == ["AUTH_FAILED"] * 3
    assert keys_seen(vendor) == ["one", "two", "one", "two"]


def test_no_key_is_tried_while_its_retry_after_runs(proxy, vendor):
    vendor.plays(error(429, headers={"Retry-After": "100"}))
    assert proxy.stream().headers["Retry-After"] == "100"
    proxy.skip(40)
    response = proxy.stream()
    assert (response.status, len(vendor.requests)) == (429, 1)
    assert 30 < int(response.headers["Retry-After"]) <= 60


def test_a_failing_target_cools_down_and_comes_back(proxy, vendor):
    vendor.plays(error(500), error(500), error(500), GOOD)
    assert [last_event(proxy, "pair")["target"] for _ in range(5)] == ["second/two"] * 5
    assert len(vendor.requests) == 3
    proxy.skip(15.1)
    assert last_event(proxy, "pair")["target"] == "first/one"


def test_equals_share_by_open_streams(proxy, vendor, backup):
    vendor.plays([hang])
    stuck = proxy.send("POST", "/v1/stream", {"model": "equals", "messages": HELLO})
    vendor.wait_for_request()
    assert [last_event(proxy, "equals")["target"] for _ in range(3)] == ["second/two"] * 3
    vendor.plays(GOOD)
    stuck.close()
    proxy.record(4)
    assert [last_event(proxy, "equals")["target"] for _ in range(4)] == ["first/one", "second/two"] * 2


def test_a_request_that_names_stored_state_never_moves_on(start_proxy, vendor, backup):
    proxy = start_proxy(f"""
        providers:
          first: {{dialect: responses, base_url: "{vendor.url}/v1", {KEYS}}}
          second: {{dialect: responses, base_url: "{backup.url}/v1"}}
        routes: [{{model: pair, to: [first/one, second/two]}}]
    """)
    vendor.plays(whole({"id": "resp_1", "object": "response", "status": "completed", "output": []}), error(429))
    first = proxy.openai().responses.create(model="pair", input="Hi")
    with pytest.raises(openai.RateLimitError):
        proxy.openai().responses.create(model="pair", input="Hi", previous_response_id=first.id)
    assert (len(vendor.requests), len(backup.requests)) == (2, 0)


@pytest.mark.parametrize("in_a_200", [True, False])
def test_a_key_that_the_vendor_echoes_goes_no_further(start, vendor, in_a_200):
    proxy = start("{retries: 0}", first="keys: [sk-secret-value]")
    body = {"error": {"message": "bad key sk-secret-value", "code": "sk-secret-value"}}
    vendor.plays(whole(body, 200 if in_a_200 else 401, headers={"X-Request-Id": "sk-secret-value"}))
    event = last_event(proxy)
    assert "bad key" in event["content"]
    assert "secret" not in json.dumps(event) + repr(proxy.record())


def test_a_route_with_no_keys_names_what_to_set(start_proxy, vendor):
    proxy = start_proxy(f"""
        providers: {{p: {{dialect: openai, base_url: "{vendor.url}", keys: ["${{P_KEY}}"]}}}}
        routes: [{{model: chat, to: p}}]
    """)
    event = last_event(proxy)
    assert event["code"] == "AUTH_FAILED"
    assert "P_KEY" in event["content"]


def test_a_key_can_go_in_the_query(start, vendor):
    last_event(start(first="keys: ['a&b=c'], auth: {query: access_token}"))
    assert vendor.requests[0].target == "/v1/chat/completions?access_token=a%26b%3Dc"
    assert "authorization" not in vendor.requests[0].headers


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "7"}, 7),
        ({"retry-after": "-7"}, 0),
        ({"retry-after": "inf"}, 86_400),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "soon"}, None),
        ({}, None),
    ],
)
def test_retry_after_is_read_as_the_sdks_read_it(headers, seconds):
    assert retry_after_s(headers) == seconds


def test_retry_after_may_be_a_date():
    assert 500 < retry_after_s({"retry-after": email.utils.formatdate(time.time() + 600, usegmt=True)}) <= 600
