"""What a vendor bills is what a call costs. Figures are worked out from list prices, or are the vendor's own."""

import json
import re
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.support import captures, recorded
from tests.support.harness import HELLO, Proxy
from tests.support.vendor import sse, stream, whole

WHEN = datetime(2026, 12, 28, 12, tzinfo=UTC).timestamp()
PATHS = {"anthropic": "/v1/messages", "openai": "/v1/chat/completions", "responses": "/v1/responses"}
FABLE, OPUS, HAIKU = "claude-fable-5-2", "claude-opus-5-5", "claude-haiku-5-5"


@pytest.fixture
def billed(tmp_path, cleanup, vendor):
    """Sends one request, which the vendor answers with a script. Returns its cost, and whether that is an estimate."""

    def ask(provider, dialect, model, script, streamed=False):
        vendor.plays(script)
        proxy = Proxy(
            tmp_path,
            f"providers: {{p: {{{provider}, dialect: {dialect}, base_url: '{vendor.url}', keys: vendor-key}}}}\n"
            "routes: [{model: '*', to: p}]",
            wall_clock=lambda: WHEN,
        )
        cleanup.callback(proxy.close)
        body = {"model": model, "stream": streamed}
        body |= {"input": "Hi"} if dialect == "responses" else {"messages": HELLO, "max_tokens": 5000}
        if dialect == "gemini":
            proxy.request("POST", f"/v1beta/models/{model}:generateContent", {"contents": [{"parts": []}]}).read()
        else:
            proxy.request("POST", PATHS[dialect], body).read()
        return proxy.record().cost, proxy.record().cost_estimated

    return ask


def counts(tokens_in, tokens_out, **more):
    return {"input_tokens": tokens_in, "output_tokens": tokens_out, **more}


def step(kind, model, tokens_in, tokens_out):
    return counts(tokens_in, tokens_out, type=kind, model=model)


def fallback(category):
    trigger = {"type": "refusal", "category": category}
    return {"type": "fallback", "from": {"model": FABLE}, "to": {"model": OPUS}, "trigger": trigger}


def claude(streamed, model, usage, blocks=(), first_model=None, first_usage=None, **ending):
    """Claude's answer. A stream starts under the name of the model that was tried first."""
    ending = {"stop_reason": "end_turn", **ending}
    message = {"id": "m", "type": "message", "role": "assistant", "model": model, "content": list(blocks)}
    if not streamed:
        return whole(message | ending | {"usage": usage})
    first = {"model": first_model or model, "content": [], "usage": first_usage or counts(usage["input_tokens"], 1)}
    events = [{"type": "message_start", "message": message | first}]
    for index, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
    return stream(*(b"event: %b\n%b" % (event["type"].encode(), sse(event)) for event in events))


def chat(model, tokens_in=100_000, tokens_out=1000, usage=(), **more):
    usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out, **dict(usage)}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi"}}
    return whole({"model": model, "choices": [choice], "usage": usage, **more})


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
@pytest.mark.parametrize(
    ("provider", "adviser", "expected"),
    [
        ("", FABLE, (0.2445, False)),
        (f", models: {{{HAIKU}: {{price: {{input: 1, output: 1}}}}}}", FABLE, (0.281, False)),
        ("", "not-yet-listed", (0.0075, True)),
    ],
)
def test_an_advisers_step_is_priced_by_its_own_model(billed, streamed, provider, adviser, expected):
    steps = [step("message", HAIKU, 40_000, 1000), step("advisor_message", adviser, 20_000, 2000)]
    answer = claude(streamed, HAIKU, counts(40_000, 1000, iterations=steps))
    assert billed(f"vendor: anthropic{provider}", "anthropic", HAIKU, answer, streamed) == expected


def test_each_turn_of_a_tool_loop_is_priced_by_its_own_length(billed):
    """Haiku costs five times as much above 100,000 tokens, which neither turn reaches."""
    steps = [step("message", None, 60_000, 1000)] * 2
    answer = claude(False, HAIKU, counts(120_000, 2000, iterations=steps))
    assert billed("vendor: anthropic", "anthropic", HAIKU, answer) == (0.013, False)


@both_ways
@pytest.mark.parametrize(
    ("declined_output", "blocks", "expected"),
    [
        (3000, [fallback("cyber")], (1.34, False)),
        (0, [fallback("bio")], (1.22, False)),
        (0, [fallback("cyber")], (0.42, False)),
        (0, [], (1.22, True)),
    ],
)
def test_a_model_that_declined_is_billed_beside_its_fallback(billed, streamed, declined_output, blocks, expected):
    steps = [step("message", FABLE, 100_000, declined_output), step("fallback_message", OPUS, 100_000, 1000)]
    answer = claude(streamed, OPUS, counts(100_000, 1000, iterations=steps), blocks, first_model=FABLE)
    assert billed("vendor: anthropic", "anthropic", FABLE, answer, streamed) == expected


def test_the_operators_price_for_a_model_is_not_its_fallbacks(billed):
    answer = claude(False, OPUS, counts(100_000, 1000, iterations=[step("fallback_message", OPUS, 100_000, 1000)]))
    provider = f"vendor: anthropic, models: {{{FABLE}: {{price: {{input: 1, output: 1}}}}}}"
    assert billed(provider, "anthropic", FABLE, answer) == (0.42, False)


@both_ways
@pytest.mark.parametrize(
    ("category", "output", "cost"), [("cyber", 0, 0), (None, 0, 0), ("bio", 0, 0.8), ("cyber", 100, 0.804)]
)
def test_a_refusal_is_billed_by_its_category_and_its_output(billed, streamed, category, output, cost):
    details = {"type": "refusal", "category": category}
    answer = claude(streamed, FABLE, counts(100_000, output), stop_reason="refusal", stop_details=details)
    assert (billed("vendor: anthropic", "anthropic", FABLE, answer, streamed)[0] or 0) == cost


@pytest.mark.parametrize(
    ("first", "last", "cost"),
    [
        (1200, {"input_tokens": 0}, 0.00024),
        (1200, {}, 0.00024),
        (1500, {}, 0.00144),
        (10, {}, 0.00028),
    ],
)
def test_cached_tokens_that_are_only_named_at_the_end_count_once(billed, first, last, cost):
    usage = {"cache_read_input_tokens": 1200, "output_tokens": 0, **last}
    answer = claude(True, OPUS, usage, first_usage=counts(first, 0))
    assert billed("vendor: anthropic", "anthropic", OPUS, answer, True) == (cost, False)


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"cost": 0.0133, "server_tool_use_details": {"web_search_requests": 1}}, (0.0133, False)),
        ({"cost_in_usd_ticks": 133_000_000}, (0.0133, False)),
        ({"cost": 0.0005, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.01}}, (0.0105, False)),
        ({"cost": 0.0005, "is_byok": True}, (0.26, True)),
        ({"cost": -1}, (0.26, False)),
        ({"cost": "free"}, (0.26, False)),
    ],
)
def test_the_vendors_own_figure_comes_before_its_list_price(billed, usage, expected):
    assert billed("vendor: openrouter", "openai", "openai/gpt-4o", chat("openai/gpt-4o", usage=usage)) == expected


def test_the_operators_price_comes_before_the_vendors_figure(billed):
    provider = "vendor: openrouter, models: {'*': {price: {input: 1, output: 1, search: 10}}}"
    usage = {"cost": 5, "server_tool_use_details": {"web_search_requests": 2}}
    assert billed(provider, "openai", "m", chat("m", usage=usage)) == (0.121, False)


VERTEX = "vendor: vertex, project: p, region: "
CACHED_FOR_12_HOURS = {"cache_write_tokens": 100_000, "cache_write_tokens_details": {"ttl_12h_tokens": 100_000}}


@pytest.mark.parametrize(
    ("provider", "model", "answer", "expected"),
    [
        ("vendor: azure", "gpt-4", chat("gpt-4o-2024-11-20"), (0.26, False)),
        ("vendor: azure", "gpt-4o", chat("a-private-name"), (0.26, False)),
        ("vendor: openai", "gpt-4o", chat("gpt-4o", service_tier="default"), (0.26, False)),
        ("vendor: openai", "gpt-4o", chat("gpt-4o", service_tier="priority"), (0.442, False)),
        ("vendor: azure", "gpt-4o", chat("gpt-4o", service_tier="priority"), (0.442, True)),
        ("vendor: openai", "gpt-4o", chat("gpt-4o", service_tier="scale"), (0.26, True)),
        ("vendor: openai", "gpt-4o-search-preview", chat("gpt-4o-search-preview"), (0.26, True)),
        ("vendor: openai", "gpt-6-sol", chat("", usage={"prompt_tokens_details": CACHED_FOR_12_HOURS}), (0.26, True)),
        (VERTEX + "global", "google/gemini-2.5-flash", chat("google/gemini-2.5-flash"), (0.0325, False)),
    ],
)
def test_the_list_price_is_that_of_the_model_and_tier_that_answered(billed, provider, model, answer, expected):
    assert billed(provider, "openai", model, answer) == expected


@pytest.mark.parametrize(
    ("provider", "usage", "expected"),
    [
        ("vendor: anthropic", {"inference_geo": "global"}, (0.42, False)),
        ("vendor: anthropic", {"inference_geo": "us"}, (0.462, True)),
        ("vendor: anthropic", {"service_tier": "priority"}, (0.42, True)),
        (VERTEX + "global", {}, (0.42, False)),
        (VERTEX + "europe-west1", {}, (0.462, True)),
    ],
)
def test_a_call_kept_within_a_region_costs_more(billed, provider, usage, expected):
    assert billed(provider, "anthropic", OPUS, claude(False, OPUS, counts(100_000, 1000, **usage))) == expected


@pytest.mark.parametrize(
    ("traffic", "estimated"), [("ON_DEMAND", False), (1, False), ("ON_DEMAND_PRIORITY", True), (2, True)]
)
def test_vertexs_traffic_type_is_a_tier(billed, traffic, estimated):
    usage = {"promptTokenCount": 100_000, "candidatesTokenCount": 1000, "trafficType": traffic}
    answer = whole({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})
    assert billed(VERTEX + "global", "gemini", "gemini-2.5-flash", answer) == (0.0325, estimated)


@pytest.mark.parametrize("tool", ["image_generation_call", "code_interpreter_call"])
def test_a_tools_fee_that_has_no_rate_makes_the_cost_an_estimate(billed, tool):
    usage = counts(100_000, 1000, total_tokens=101_000)
    answer = whole({"object": "response", "status": "completed", "output": [{"type": tool}], "usage": usage})
    assert billed("vendor: openai", "responses", "gpt-4o", answer) == (0.26, True)


def vendors_own_cost(body):
    """The last figure in a recording, found without our readers."""
    figures = re.findall(rb'"(cost|total_cost|cost_in_usd_ticks)": ?([0-9.e-]+)', body)
    if not figures:
        return None
    name, figure = figures[-1]
    return float(Decimal(json.loads(figure, parse_float=Decimal)) / (10**10 if name.endswith(b"ticks") else 1))


def test_wherever_a_recording_has_the_vendors_own_cost_ours_equals_it(billed):
    ours, theirs = {}, {}
    for capture in map(captures.load, captures.names()):
        if (cost := vendors_own_cost(capture.body)) is not None:
            answer = whole(capture.body, capture.status, capture.content_type)
            theirs[capture.name] = cost
            ours[capture.name] = billed("vendor: openrouter", capture.dialect, "m", answer, capture.stream)[0] or 0
    assert ours == theirs
    assert len(ours) >= 8
    # No cloud reports a cost. If a recording ever does, it belongs in this comparison.
    assert [call.name for call in recorded.cloud() if vendors_own_cost(call.body or b"")] == []
