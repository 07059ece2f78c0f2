"""What an exchange costs, and the quotas that limit it. Every figure is worked out from the prices, not by our code."""

import openai
import pytest

from tests.quota.parts import ANSWER, APP, WEB, ask, config
from tests.support.harness import HELLO, events
from tests.support.process import serve
from tests.support.vendor import DONE, error, finish, frame, hang, head, sse, stream, text, usage, wait_until

# ANSWER has 10 tokens in and 20 out, so it costs 0.01 + 0.04 dollars.
PRICED = '{chat: {price: {input: 1000, output: 2000}}, "free*": {price: 0}}'


@pytest.fixture
def start_priced(start):
    return lambda quota="{}", store="off", **options: start(quota, store, **{"models": PRICED, **options})


def test_the_record_has_the_cost_and_its_parts(start, vendor):
    counts = {
        "prompt_tokens": 1000,
        "completion_tokens": 500,
        "prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 100},
        "completion_tokens_details": {"reasoning_tokens": 300},
    }
    vendor.plays(stream(text("Hi"), finish(), frame(None, usage=counts), DONE))
    proxy = start(models="{chat: {price: {input: 1.25, output: 10, cache_read: 0.125}}}")
    ask(proxy)
    record = proxy.record()
    assert (record.cost, record.cost_estimated) == (0.005575, False)  # 400 x 1.25 + 600 x 0.125 + 500 x 10
    assert (record.cache_read_tokens, record.cache_write_tokens, record.reasoning_tokens) == (600, 100, 300)


@pytest.mark.parametrize("written", ["0.125", "1.25e-1", "125E-3", "$.125", "0.12500000000000000001"])
def test_a_price_as_people_and_programs_write_it(start, vendor, written):
    counts = {"prompt_tokens": 1000, "completion_tokens": 0, "prompt_cache_hit_tokens": 600}
    vendor.plays(stream(text("Hi"), finish(), frame(None, usage=counts), DONE))
    proxy = start(models=f"{{chat: {{price: {{input: 1, output: 0, cache_read: {written}}}}}}}")
    ask(proxy)
    assert proxy.record().cost == 0.000475


def test_thinking_that_only_the_total_shows_is_charged(start_priced, vendor):
    counts = {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 130}  # as Gemini's chat endpoint has it
    vendor.plays(stream(text("Hi"), finish(), frame(None, usage=counts), DONE))
    proxy = start_priced()
    ask(proxy)
    assert (proxy.record().cost, proxy.record().reasoning_tokens, proxy.spending("web")["tokens_today"]) == (
        0.25,
        100,
        130,
    )


@pytest.mark.parametrize(("model", "cost"), [("gemini-2.5-flash", 0.01), ("gemini-3-flash", 0.03)])
def test_google_bills_searches_by_the_request_or_by_the_query(start, vendor, model, cost):
    candidate = {"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": ["a", "b", "c"]}}
    vendor.plays(stream(sse({"candidates": [candidate], "usageMetadata": {"promptTokenCount": 9}})))
    proxy = start()
    proxy.reload(config(vendor, models='{"*": {price: {input: 0, search: 10}}}').replace("openai", "gemini"))
    ask(proxy, APP, model=model)
    assert proxy.record().cost == cost


def test_sums_are_exact(start):
    """As floats, ten times 0.1 falls short of 1."""
    proxy = start("{cost_per_day: 1}", models="{chat: {price: {input: 10000, output: 0}}}")
    assert [ask(proxy)[0] for _ in range(11)] == [200] * 10 + [429]


def test_an_unpriced_model_is_never_shown_as_free(start_priced):
    proxy = start_priced()
    ask(proxy, APP, model="other")
    assert (proxy.record().cost, proxy.spending("app")["cost_today"]) == (None, None)
    ask(proxy, APP, model="free")
    assert (proxy.record(2).cost, proxy.spending("app")["unpriced_requests_today"]) == (0, 1)


def test_a_quota_of_cost_skips_unpriced_targets(start_priced, vendor):
    routes = "[{model: chat, to: [mock/other, mock/free]}, {model: '*', to: mock}]"
    proxy = start_priced(routes=routes, clients="{web: {token: web-token, quota: {cost_per_day: 1}}}")
    assert ask(proxy)[2]["target"] == "mock/free"
    status, _, event = ask(proxy, model="other")
    assert (status, "no price" in event["content"], len(vendor.requests)) == (403, True, 1)
    assert proxy.spending("web")["requests_today"] == 1


@pytest.mark.parametrize(
    ("quota", "named", "resets", "wait_s"),
    [
        ("{cost_per_day: 0.1}", "quota.cost_per_day of $0.1", "2030-01-02 00:00 UTC", 43200),
        ("{cost_per_month: 0.1}", "quota.cost_per_month of $0.1", "2030-02-01 00:00 UTC", 30 * 86400 + 43200),
        ("{tokens_per_month: 60}", "quota.tokens_per_month of 60", "2030-02-01 00:00 UTC", 30 * 86400 + 43200),
    ],
)
def test_a_spent_budget_says_when_it_resets_and_is_not_retried(
    start_priced, tmp_path, clock, quota, named, resets, wait_s
):
    proxy = start_priced(quota, tmp_path / "usage.db")
    assert [ask(proxy)[0] for _ in range(2)] == [200, 200]
    with pytest.raises(openai.RateLimitError) as caught:
        proxy.openai("web-token", max_retries=2).chat.completions.create(model="chat", messages=HELLO)
    assert named in caught.value.message and resets in caught.value.message
    assert caught.value.response.request.headers["x-stainless-retry-count"] == "0"
    assert caught.value.response.headers["Retry-After"] == str(wait_s)
    clock.now += wait_s - 1
    assert ask(proxy)[0] == 429
    clock.now += 1
    assert ask(proxy)[0] == 200


def test_a_failed_attempt_frees_its_reservation_and_costs_nothing(start_priced, vendor):
    vendor.plays(error(500), ANSWER)
    proxy = start_priced("{cost_per_day: 10}", routes="[{model: chat, to: [mock/chat, mock/free]}]")
    assert ask(proxy)[2]["target"] == "mock/free"
    assert (proxy.record().input_tokens, proxy.record().cost) == (10, 0)


def test_a_cut_stream_keeps_what_was_counted_and_is_marked(start_priced, vendor):
    vendor.plays(stream(usage(7, 1), text("word " * 400)))
    proxy = start_priced()
    ask(proxy)
    assert (proxy.record().cost, proxy.record().cost_estimated) == (1.007, True)  # 7 tokens in, and 2,000 / 4 out


def test_both_sides_of_a_hedge_are_charged(start_priced, vendor):
    vendor.plays([head(), hang], ANSWER)
    proxy = start_priced(routes="[{model: chat, to: [mock/chat, mock/free], hedge: 5s}]")
    client = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO}, WEB)
    wait_until(lambda: any(attempt.record.status for attempt in proxy.open_attempts()))
    proxy.skip(5.1)
    assert list(events(client.getresponse()))[-1]["target"] == "mock/free"
    record = proxy.record()
    loser, winner = record.attempts
    unseen_output = record.output_tokens - 20  # The loser is taken to have been writing while it was silent.
    assert (loser.cost, winner.cost) == ((record.input_tokens - 10 + 2 * unseen_output) / 1000, 0)
    assert record.cost_estimated and record.cost == proxy.spending("web")["cost_today"] > 0


def test_each_part_of_a_resumed_answer_is_charged_once(start, vendor):
    vendor.plays(stream(usage(7, 1), text("word " * 400)), ANSWER)
    models = "{chat: {price: {input: 1000, output: 2000}, continuation: continue_final_message}}"
    proxy = start(models=models, routes="[{model: chat, to: mock/chat, resume: true}]")
    assert ask(proxy)[2]["type"] == "done"
    record = proxy.record()
    assert [attempt.cost for attempt in record.attempts] == [1.007, 0.05]
    assert (record.cost, record.cost_estimated, proxy.spending("web")["requests_today"]) == (1.057, True, 1)


def test_status_and_metrics(cleanup, tmp_path, vendor):
    text = config(vendor, "{cost_per_month: 0.2, streams: 4}", "usage.db", "admin: 127.0.0.1:0", models=PRICED)
    proxy = cleanup.enter_context(serve(tmp_path, text))
    for headers, model in ((WEB, "chat"), (APP, "other")):
        ask(proxy, headers, model=model)
    assert proxy.record(2) and proxy.record()["cost"] == 0.05
    status = proxy.status()
    month = status["clients"]["web"]["quotas"]["cost_per_month"]
    assert (month["limit"], month["used"], month["share"], month["resets_at"][7:]) == (0.2, 0.05, 0.25, "-01T00:00:00Z")
    top = [(each["target"], each["cost_today"], each["cost_this_month"]) for each in status["top_targets"]]
    assert top == [("mock/chat", 0.05, 0.05), ("mock/other", None, None)]
    assert proxy.metric("rawproxy_cost_total", client="web", target="mock/*") == 0.05
    assert proxy.metric("rawproxy_unpriced_exchanges_total", client="app") == 1
    assert proxy.metric("rawproxy_quota_used_ratio", client="web", quota="cost_per_month") == 0.25
