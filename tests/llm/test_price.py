"""Our cost of real answers, against what genai-prices makes of the same bodies with its own reader and arithmetic."""

import base64
import json
import random
import re
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import unquote

import genai_prices
import pytest
from botocore.eventstream import ChecksumMismatch, EventStreamBuffer
from msgspec.structs import replace

from rawproxy.config.costs import Prices
from rawproxy.llm.endpoints.answers import usage_of
from rawproxy.llm.events import Usage
from rawproxy.llm.formats.bedrock import decode as bedrock_decoder
from rawproxy.llm.price import Price, dollars
from tests.llm.drive import CHAT, MESSAGES, RESPONSES, UNIFIED, answer, call_to, decoded, documents, named, outbound
from tests.support import captures, recorded
from tests.support.vendor import sse

WHEN = datetime(2026, 12, 1, 12, tzinfo=UTC)
SELLERS = {"vertex": "google", "xai": "x-ai", "zhipu": "zhipuai"}
FLAVOURS = {"openai": "chat", "responses": "responses", "anthropic": "anthropic"}
PROVIDERS = {provider.id: provider for provider in genai_prices.data_snapshot.get_snapshot().providers}


def vendors_documents(body):
    if body[:1] == b"\0":
        frames = EventStreamBuffer()
        frames.add_data(body)
        found = [json.loads(frame.payload) for frame in frames]
        return [json.loads(base64.b64decode(each["bytes"])) if "bytes" in each else each for each in found]
    if body.lstrip()[:1] in b"[{":
        whole = json.loads(re.sub(rb'"modality": 1\b', b'"modality": "TEXT"', body))  # it cannot read the number
        return whole if isinstance(whole, list) else [whole]
    return [json.loads(line[5:]) for line in body.splitlines() if re.match(rb"data: ?\{", line)]


def as_one_body(dialect, found):
    """genai-prices reads whole answers. This is the one that a stream stands for, as far as usage goes."""
    body = {}
    for document in found:
        document = document.get("response") or document.get("message") or document
        counts = document.get("usage") or document.get("x_groq", {}).get("usage") or document.get("usageMetadata")
        if counts:
            key = "usageMetadata" if dialect == "gemini" else "usage"
            body = document | {"model": document.get("model") or body.get("model"), key: body.get(key, {}) | counts}
    return body


def their_cost(seller, dialect, model, body):
    """None if it cannot tell. Its reader passes over the tier and OpenAI's searches, so it is told of those."""
    if not body:
        return None
    readers = [(seller, FLAVOURS.get(dialect, "default")), ("openai", FLAVOURS.get(dialect)), (seller, "default")]
    reader = next(
        each for name, flavour in readers for each in PROVIDERS[name].extractors or () if each.api_flavor == flavour
    )
    usage = reader.extract(body)[1]
    if dialect == "responses":
        usage.web_searches = [item["type"] for item in body["output"]].count("web_search_call")
    context = {"service_tier": body["service_tier"]} if body.get("service_tier") else None
    try:
        priced = genai_prices.calc_price(
            usage, model, provider_id=seller, genai_request_timestamp=WHEN, price_context=context
        )
    except LookupError:
        return None
    return priced.total_price


def our_cost(seller, dialect, model, body, found):
    if body.lstrip()[:1] not in b"[{":
        events = decoded(outbound(call_to(UNIFIED), dialect), body)
        usage = [event for event in events if isinstance(event, Usage)][-1]
    else:
        usage = bedrock_decoder.read_usage(found[-1]["usage"]) if dialect == "bedrock" else usage_of(found[-1])
    usage.reported_cost = None  # This compares list prices.
    return dollars(Prices(seller=seller).cost(model, usage, WHEN.timestamp()).amount)


def test_every_capture_that_it_can_price():
    ours, theirs = {}, {}
    for capture in map(captures.load, captures.names()):
        seller = SELLERS.get(capture.vendor, capture.vendor)
        if capture.status == 200 and seller in PROVIDERS and not capture.expect["error"]:
            found = vendors_documents(capture.body)
            body = as_one_body(capture.dialect, found)
            model = body.get("model") or body.get("modelVersion") or ""
            if (cost := their_cost(seller, capture.dialect, model, body)) is not None:
                theirs[capture.name] = cost
                ours[capture.name] = our_cost(seller, capture.dialect, model, capture.body, found)
    assert ours == theirs
    assert len(ours) >= 50


def test_every_cloud_recording_that_it_can_price():
    ours, theirs = {}, {}
    for call in (call for call in recorded.cloud() if call.status == 200 and call.body):
        seller = "aws" if call.vendor == "bedrock" else "google"
        form = "anthropic" if call.dialect in ("invoke", "vertex-anthropic") else call.dialect
        dialect = "bedrock-anthropic" if call.dialect == "invoke" else call.dialect
        model = unquote(re.search(r"/models?/(.+)[/:]\w[\w-]*(\?.*)?$", call.url)[1])
        try:
            found = vendors_documents(call.body)
        except ChecksumMismatch:
            continue  # its recorder saved the bytes as text
        if (cost := their_cost(seller, form, model, as_one_body(form, found))) is not None:
            theirs[call.name], ours[call.name] = cost, our_cost(seller, dialect, model, call.body, found)
    assert ours == theirs
    assert len(ours) >= 70


def by_modality(**tokens):
    return [{"modality": modality, "tokenCount": count} for modality, count in tokens.items()]


CLAUDE = {
    "input_tokens": 150_000,
    "cache_read_input_tokens": 40_000,
    "cache_creation_input_tokens": 30_000,
    "cache_creation": {"ephemeral_5m_input_tokens": 10_000, "ephemeral_1h_input_tokens": 20_000},
    "output_tokens": 900,
    "server_tool_use": {"web_search_requests": 3},
}
GEMINI = {
    "promptTokenCount": 9000,
    "cachedContentTokenCount": 3000,
    "candidatesTokenCount": 1500,
    "thoughtsTokenCount": 700,
    "toolUsePromptTokenCount": 400,
    "promptTokensDetails": by_modality(TEXT=2000, AUDIO=4000, IMAGE=2000, VIDEO=1000),
    "cacheTokensDetails": by_modality(TEXT=1000, AUDIO=1500, IMAGE=500),
    "candidatesTokensDetails": by_modality(TEXT=210, IMAGE=1290),
}


@pytest.mark.parametrize(
    ("seller", "dialect", "body"),
    [("anthropic", "anthropic", {"usage": CLAUDE}), ("google", "gemini", {"usageMetadata": GEMINI})],
)
def test_long_prompts_caches_searches_and_media_on_every_model(seller, dialect, body):
    """The recordings have few of these."""
    prices = Prices(seller=seller)
    models = [each.id for each in PROVIDERS[seller].models if prices.cost(each.id, Usage(1, 1), WHEN.timestamp())]
    assert len(models) > 20
    ours = {model: our_cost(seller, dialect, model, b"{", [body]) for model in models}
    assert ours == {model: their_cost(seller, dialect, model, body) for model in models}


CLAUDES_STREAM = b"".join(
    [
        named("message_start", message={"usage": CLAUDE | {"output_tokens": 1, "server_tool_use": None}}),
        named(
            "message_delta",
            delta={"stop_reason": "end_turn"},
            usage={"output_tokens": 900, "server_tool_use": CLAUDE["server_tool_use"]},
        ),
        named("message_stop"),
    ]
)


def test_a_streams_last_counts_keep_what_its_first_gave():
    events = decoded(outbound(call_to(MESSAGES), "anthropic"), CLAUDES_STREAM)
    assert [event for event in events if isinstance(event, Usage)][-1] == usage_of({"usage": CLAUDE})
    grounded = {"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]}
    last = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": GEMINI}
    events = decoded(outbound(call_to(CHAT), "gemini"), sse(grounded) + sse(last))
    assert [event.searches for event in events if isinstance(event, Usage)] == [2]


@pytest.mark.parametrize("kind", ["compaction", "advisor_message"])
def test_steps_that_claudes_totals_leave_out_are_counted(kind):
    answering = {"input_tokens": 2000, "output_tokens": 100}
    step = {"type": kind, "input_tokens": 500, "cache_read_input_tokens": 180_000, "output_tokens": 3500}
    usage = usage_of({"usage": answering | {"iterations": [step, {"type": "message", **answering}]}})
    assert (usage.input, usage.output, usage.cached) == (182_500, 3600, 180_000)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_cache_counts_reach_the_client(path):
    last = documents(answer(path, "anthropic", CLAUDES_STREAM, {"stream_options": {"include_usage": True}}))[-1]
    usage = usage_of(last.get("response", last))
    assert (usage.input, usage.cached, usage.cache_write) == (220_000, 40_000, 30_000)


@pytest.mark.parametrize("seller", ["openai", "anthropic", "google", "perplexity"])
def test_an_ordinary_calls_quick_price_equals_the_full_reckoning(seller):
    chance, prices = random.Random(1), Prices(seller=seller)
    for model in PROVIDERS[seller].models:
        for tokens in 0, chance.randrange(1000), chance.randrange(10**6):
            usage = Usage(tokens, chance.randrange(900), chance.randrange(tokens + 2), chance.choice([0, 300]))
            in_full = replace(usage, other_model=True)  # With no `model` this changes nothing, but it is not ordinary.
            assert prices.cost(model.id, usage, WHEN.timestamp()) == prices.cost(model.id, in_full, WHEN.timestamp())


def test_the_short_way_to_price_text_gives_the_same_as_the_long_way():
    chance = random.Random(1)
    parts = ("cache_read", "cache_write", "reasoning")
    for _ in range(300):
        stated = ("input", "output", *chance.sample(parts, chance.randrange(4)))
        quotes = {part: Decimal(chance.randrange(1, 999)).scaleb(-chance.choice([2, 8])) for part in stated}
        price = Price.quoted({0: quotes, 3000: {"input": Decimal(7)}})
        cached, reasoning, cache_write = (chance.choice([0, chance.randrange(1000)]) for _ in parts)
        usage = Usage(chance.randrange(2000, 4000), 1000, cached, reasoning, cache_write)
        assert price.text_cost(usage) == price.cost(usage).amount
