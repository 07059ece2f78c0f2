"""A budget is overrun by one request at most, and whatever a vendor may bill is charged."""

import base64
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rawproxy.llm.demand import Demand, read_demand
from rawproxy.llm.jsonio import split_object
from rawproxy.llm.most_usage import most_usage
from tests.quota.parts import ANSWER, APP, ENDLESS, WEB, ask, config
from tests.support.harness import HELLO, events
from tests.support.process import serve, write_config
from tests.support.vendor import DONE, Gate, finish, hang, head, role, sse, stream, text, usage, wait_until, whole

PRICE = "{'*': {price: {input: 2, output: 10}}}"
NO_WAIT = "defaults: {timeouts: {queue: 0}}"
CHAT = "/v1/chat/completions"


def rush(proxy, count, **fields):
    """Sends all the requests before it reads any answer. Returns their statuses."""
    body = {"model": "chat", "messages": HELLO, "stream": True, **fields}
    connections = [proxy.send("POST", CHAT, body, WEB) for _ in range(count)]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(_status, connections))


def _status(connection):
    response = connection.getresponse()
    response.read()
    return response.status


def answer_of(output):
    return stream(text("Hi"), finish(), usage(20, output), DONE)


@pytest.mark.parametrize(
    ("quota", "fields", "output", "admitted"),
    [
        ("{cost_per_day: 1}", {"max_tokens": 32_000}, 32_000, 4),
        ("{cost_per_day: 1}", {"max_tokens": 500, "n": 16}, 8000, 13),
        ("{tokens_per_day: 10000}", {"max_tokens": 4000}, 4000, 3),
    ],
)
def test_a_rush_overruns_a_budget_by_one_request_at_most(start, vendor, quota, fields, output, admitted):
    vendor.plays(answer_of(output))
    statuses = rush(start(quota, models=PRICE), 60, **fields)
    assert (statuses.count(200), statuses.count(429), len(vendor.requests)) == (admitted, 60 - admitted, admitted)


def said(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 10}


def file(size, start=b""):
    return {"type": "file", "file": {"file_data": base64.b64encode(start + random.Random(1).randbytes(size)).decode()}}


@pytest.mark.parametrize(
    ("fields", "billed"),
    [
        (said({"type": "text", "text": "龍" * 20_000}), 24_000),
        (said({"type": "text", "text": "1234567," * 20_000}), 140_000),
        (said({"type": "text", "text": file(30_000)["file"]["file_data"]}), 26_000),
        (said(*[file(20_000)] * 4), 4 * 1600),
        (said(file(150_000, b"%PDF-1.7")), 40_000),
        (said(file(3_000_000)), 4800),
    ],
    ids=["chinese", "digits", "base64", "screenshots", "pdf", "photograph"],
)
def test_dense_input_reserves_no_less_than_vendors_bill(fields, billed):
    body = json.dumps(fields, ensure_ascii=False).encode()
    assert billed <= most_usage(split_object(body), body).input < 8 * billed


@pytest.mark.parametrize(
    ("fields", "fit"),
    [
        ({"max_tokens": 10_000}, 10),
        ({"max_tokens": 10_000, "modalities": ["text", "audio"]}, 2),
        (said({"type": "text", "text": "word" * 50_000, "cache_control": {"type": "ephemeral"}}), 4),
        (said({"type": "text", "text": "word" * 50_000, "cache_control": {"ttl": "1h"}}), 2),
    ],
)
def test_a_request_reserves_at_the_rates_that_it_asks_for(start, vendor, fields, fit):
    vendor.plays(ENDLESS)
    price = "{'*': {price: {input: 2, output: 10, output_audio: 50, cache_write: 5, cache_write_1h: 10}}}"
    proxy = start("{cost_per_day: 1}", more=NO_WAIT, models=price)
    body = {"model": "chat", "messages": HELLO, "stream": True, **fields}
    running = [proxy.request("POST", CHAT, body, WEB) for _ in range(fit + 1)]
    assert [each.status for each in running] == [200] * fit + [429]


def test_a_dearer_tier_or_region_is_reserved_and_a_cheaper_one_is_not_relied_on():
    def terms(**fields):
        usage = most_usage(split_object(json.dumps(fields).encode()), b"")
        return usage.tier, bool(usage.geography)

    assert terms(service_tier="priority") == ("priority", False)
    assert terms(speed="fast", inference_geo="us") == ("fast", True)
    assert terms(service_tier="flex", inference_geo="global") == ("", False)


def test_that_holds_across_workers_though_requests_end_faster_than_the_store_tells(cleanup, tmp_path, vendor):
    vendor.plays(answer_of(4000))
    proxy = cleanup.enter_context(serve(tmp_path, config(vendor, "{tokens_per_day: 40000}", more="workers: 2")))
    statuses = rush(proxy, 100, max_tokens=4000)
    assert (statuses.count(200), statuses.count(429)) == (10, 90)


def test_a_reload_gives_no_client_anothers_reservations(cleanup, tmp_path, vendor):
    def with_clients(*names):
        clients = ", ".join(f"{name}: {{token: {name}-token, quota: {{tokens_per_day: 50000}}}}" for name in names)
        return config(vendor, clients=f"{{{clients}}}", more=f"workers: 2\n        {NO_WAIT}")

    vendor.plays(ENDLESS)
    proxy = cleanup.enter_context(serve(tmp_path, with_clients("old", "web", "app")))
    running = [proxy.stream(headers=WEB) for _ in range(5)]
    assert [each.status for each in running] == [200] * 4 + [429]
    write_config(tmp_path, with_clients("web", "app"))
    proxy.said("reloaded")
    running += [proxy.stream(headers=each) for each in (APP, APP, APP, WEB, WEB)]
    assert [each.status for each in running[5:]] == [200, 200, 200, 429, 429]


def test_requests_that_only_reservations_keep_out_wait_and_are_served(start, vendor):
    gate = Gate()
    vendor.plays(stream(text("Hi"), gate, finish(), usage(10, 20), DONE), ANSWER)
    proxy = start("{tokens_per_day: 1000}")
    first = proxy.stream(headers=WEB)
    waiting = [proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO}, WEB) for _ in range(5)]
    wait_until(lambda: proxy.waiting_for_budget == 5)
    assert len(vendor.requests) == 1
    gate.set()
    assert [first.status, *map(_status, waiting)] == [200] * 6
    assert proxy.record(6).queued_s is not None


def test_a_wait_ends_in_429_holds_no_slot_and_costs_nothing(start, vendor):
    vendor.plays(ENDLESS, ANSWER)
    proxy = start()
    proxy.reload(config(vendor, "{tokens_per_day: 1000}").replace("dialect:", "max_streams: 2, dialect:"))
    with proxy.stream(headers=WEB):
        waiting = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO}, WEB)
        wait_until(lambda: proxy.waiting_for_budget)
        assert ask(proxy, APP)[0] == 200
        proxy.skip(30)
        response = waiting.getresponse()
        assert (response.status, response.getheader("Retry-After")) == (429, "1")
        assert "may use up its quota.tokens_per_day of 1000" in next(events(response))["content"]
        assert (proxy.spending("web")["requests_today"], proxy.waiting_for_budget) == (1, 0)


@pytest.mark.parametrize(
    ("fields", "models", "fit"),
    [
        ({}, "{}", 4),
        ({"max_tokens": 10_000}, "{}", 5),
        ({"max_tokens": 1_000_000}, "{chat: {max_output: 25000}}", 2),
        ({}, "{chat: {max_output: 8000}}", 7),
    ],
)
def test_a_request_reserves_its_limit_or_16384_tokens(start, vendor, fields, models, fit):
    vendor.plays(ENDLESS)
    proxy = start("{tokens_per_day: 50000}", more=NO_WAIT, models=models)
    running = [proxy.stream(headers=WEB, **fields) for _ in range(fit + 1)]
    assert [each.status for each in running] == [200] * fit + [429]


@pytest.mark.parametrize(
    ("form", "body", "demand"),
    [
        ("openai", {"max_tokens": 5, "max_completion_tokens": 9, "n": 3}, Demand(9, 3, False)),
        ("openai", {"max_tokens": "7", "n": "2", "best_of": 4, "prompt": ["a", "b"]}, Demand(7, 8, False)),
        ("openai", {"max_tokens": -1, "max_output_tokens": 1, "n": None, "prompt": [1, 2]}, Demand(None, 1, False)),
        ("anthropic", {"max_tokens": 1e300, "background": True}, Demand(10**9, 1, False)),
        ("openai", {"deferred": True}, Demand(None, 1, True)),
        ("responses", {"max_output_tokens": [], "background": True}, Demand(None, 1, True)),
        ("gemini", {"generation_config": {"max_output_tokens": "64", "candidateCount": 8}}, Demand(64, 8, False)),
    ],
)
def test_limits_and_choices_are_read_as_vendors_read_them(form, body, demand):
    assert read_demand(split_object(json.dumps(body).encode()), form, "prompt" in body) == demand


def test_a_reservation_grows_with_a_stream_that_passes_it(start, vendor):
    vendor.plays(stream(*[text("word" * 1000)] * 20, text("Last"), hang), ANSWER)
    proxy = start("{tokens_per_day: 20000}", more=NO_WAIT)
    running = proxy.stream(headers=WEB)
    next(event for event in events(running) if event["content"].endswith("Last"))
    proxy.skip(1)
    assert ask(proxy)[:2] == (429, "1")


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_instances_share_reservations_through_the_store(start, store, vendor):
    vendor.plays(ENDLESS)
    one, two = (start("{cost_per_month: 0.1}", store, NO_WAIT, models=PRICE) for _ in range(2))
    with one.stream(headers=WEB):
        wait_until(lambda: two.spending("web")["streams"] == 1)
        assert ask(two)[:2] == (429, "1")


def test_a_price_with_no_output_is_refused_to_a_client_with_a_cost_quota(start, vendor):
    status, _, event = ask(start("{cost_per_day: 1}", models="{chat: {price: {input: 2}}}"))
    assert (status, "`output`" in event["content"], vendor.requests) == (403, True, [])


def test_a_background_response_is_charged_its_reservation(start, vendor):
    vendor.plays(whole({"id": "resp_1", "object": "response", "status": "queued", "output": [], "usage": None}))
    proxy = start()
    proxy.reload(config(vendor, "{cost_per_day: 1}", models=PRICE).replace("dialect: openai", "dialect: responses"))
    body = {"model": "chat", "input": "Hi", "background": True, "max_output_tokens": 50_000}
    assert [proxy.request("POST", "/v1/responses", body, WEB).status for _ in range(3)] == [200, 200, 429]
    assert (proxy.record().output_tokens, proxy.record().cost_estimated) == (50_000, True)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("store", ["memory", "sqlite", "redis"], indirect=True)
def test_that_is_corrected_once_when_the_finished_response_is_fetched(start, vendor, store, streamed):
    queued = {"id": "resp_1", "object": "response", "status": "queued", "output": [], "usage": None}
    done = queued | {"status": "completed", "usage": {"input_tokens": 500, "output_tokens": 100, "total_tokens": 600}}
    finished = stream(sse({"type": "response.completed", "response": done})) if streamed else whole(done)
    vendor.plays(whole(queued), whole(queued), finished)
    proxy = start(store=store)
    clients = "{web: {token: web-token, users: true}}"
    proxy.reload(config(vendor, store=store, models=PRICE, clients=clients).replace("t: openai", "t: responses"))
    proxy.request("POST", "/v1/responses", {"model": "chat", "input": "Hi", "background": True, "user": "ann"}, WEB)
    proxy.record()
    outputs = []
    for _ in range(3):
        proxy.request("GET", "/v1/responses/resp_1", headers=WEB).read()
        outputs.append(proxy.spending("web")["output_tokens_today"])
    assert outputs == [16_384, 100, 100]
    assert proxy.spending("web")["cost_today"] == proxy.spending("web")["top_users"][0]["cost_today"] == 0.002


@pytest.mark.parametrize(
    ("script", "fields", "output"),
    [
        ([hang], {}, 500),
        ([hang], {"max_tokens": 120}, 120),
        (stream(role(), hang), {"stream": True}, 500),
        (stream(text("word" * 10), hang), {"stream": True}, 510),
    ],
    ids=["unstreamed", "limited", "silent", "silent after some text"],
)
def test_an_abandoned_attempt_is_charged_for_output_that_could_not_be_seen(start, vendor, script, fields, output):
    vendor.plays(script)
    proxy = start(models=PRICE, more="defaults: {timeouts: {first_byte: 1m}}")
    connection = proxy.send("POST", CHAT, {"model": "chat", "messages": HELLO, **fields}, WEB)
    vendor.wait_for_request()
    if output == 510:
        next(events(response := connection.getresponse()))
        connection = response
    began = time.monotonic()
    proxy.skip(10)
    connection.close()
    record = proxy.record()
    assert output <= record.output_tokens <= output + 50 * (1 + time.monotonic() - began)
    assert record.usage_estimated and record.cost_estimated and record.input_tokens > 0


def test_an_abandoned_call_that_writes_no_text_is_charged_only_its_input(start, vendor):
    vendor.plays([hang])
    proxy = start()
    connection = proxy.send("POST", "/v1/embeddings", {"model": "chat", "input": "Hello, all"}, WEB)
    vendor.wait_for_request()
    proxy.skip(5)
    connection.close()
    assert proxy.record().input_tokens > 0 == proxy.record().output_tokens


@pytest.mark.parametrize(("script", "is_charged"), [([head(), hang], True), ([hang], False)])
def test_an_attempt_that_we_time_out_is_charged_its_input_once_the_vendor_has_said_200(
    start, vendor, script, is_charged
):
    vendor.plays(script)
    proxy = start(models=PRICE)
    connection = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO}, WEB)
    vendor.wait_for_request()
    wait_until(lambda: not is_charged or proxy.open_attempts()[0].record.status)
    proxy.skip(11)
    assert connection.getresponse().status == 504
    record = proxy.record()
    assert (bool(record.input_tokens), record.cost_estimated, record.output_tokens or 0) == (is_charged, is_charged, 0)


def test_a_whole_answer_that_is_cut_on_its_way_is_charged(start, vendor):
    vendor.plays(whole(b'{"choices": [{"message": {"content": "' + b"word" * 100))
    proxy = start()
    assert proxy.request("POST", CHAT, {"model": "chat", "messages": HELLO}, WEB).status == 502
    assert proxy.record().output_tokens >= 100


def test_an_unstreamed_answer_says_what_it_cost(start, vendor):
    vendor.plays(
        whole({"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 3, "completion_tokens": 1}})
    )
    proxy = start(models="{chat: {price: {input: 2, output: 10}}}")
    responses = [proxy.request("POST", CHAT, {"model": model, "messages": HELLO}, APP) for model in ("chat", "other")]
    assert [response.getheader("X-Rawproxy-Cost") for response in responses] == ["0.000016", None]
    vendor.plays(ANSWER)
    translated = proxy.request("POST", "/v1/messages", {"model": "chat", "messages": HELLO, "max_tokens": 99}, APP)
    assert translated.getheader("X-Rawproxy-Cost") == "0.00022"


def test_a_client_is_told_its_own_usage_and_nobody_elses(start):
    proxy = start("{tokens_per_day: 120, tokens_per_minute: 300}")
    ask(proxy)
    proxy.record()
    mine, other = (json.load(proxy.request("GET", "/v1/usage", headers=each)) for each in (WEB, APP))
    assert (mine["tokens_today"], mine["requests_today"], other["tokens_today"]) == (30, 1, 0)
    assert [each["share"] for each in mine["quotas"].values()] == [0.1, 0.25]
    assert proxy.request("GET", "/v1/usage").status == 401


def test_a_budget_is_unknown_until_the_store_has_been_read(start, redis_server):
    before = start("{tokens_per_day: 120}", redis_server.url)
    ask(before)
    before.close()
    redis_server.process.send_signal(signal.SIGSTOP)
    proxy = start("{tokens_per_day: 120}", redis_server.url + "?socket_timeout=0.05")
    shown = proxy.spending("web")
    assert (shown["known"], shown["tokens_today"], shown["quotas"]["tokens_per_day"]["used"]) == (False, None, None)
    redis_server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: proxy.spending("web")["quotas"]["tokens_per_day"]["share"] == 0.25)
