"""Embeddings from each vendor, through OpenAI's SDK and Google's."""

import contextlib
import json
import time

import openai
import pytest
from google.genai import errors, types

from rawproxy.gateway.memory import Share
from tests.gateway.endpoints.conftest import TOKEN
from tests.gateway.endpoints.vendors import KEY, vector
from tests.support.clouds import botocore_authorization, loopback_only  # noqa: F401
from tests.support.harness import Proxy
from tests.support.vendor import Gate, error, hang, wait_until, whole

TITAN = "bedrock/amazon.titan-embed-text-v2:0"
COHERE = "bedrock/us.cohere.embed-v4:0"
GEMINI = "gemini/gemini-embedding-2"
# Each has a number of inputs, and the number of requests that its vendor needs for them.
TARGETS = [
    ("oa/embed", 2100, 2),
    (GEMINI, 250, 3),
    ("vertex/gemini-embedding-2", 101, 2),
    ("vertex/text-embedding-005", 300, 2),
    (TITAN, 20, 20),
    (COHERE, 200, 3),
    ("bedrock/cohere.embed-english-v3", 97, 2),
    ("ollama/nomic-embed-text", 30, 1),
]
MODELS = [model for model, _, _ in TARGETS]


def texts(count):
    return [f"文 {number}" for number in range(count)]


def embed(proxy, model, inputs, **fields):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    response = proxy.request("POST", "/v1/embeddings", {"model": model, "input": inputs, **fields}, headers)
    return response.status, json.load(response)


def test_vectors_come_back_in_order_and_unchanged_from_every_vendor(proxy, client, vendor):
    for number, (model, count, requests) in enumerate(TARGETS, 1):
        vendor.requests.clear()
        inputs = texts(count)
        answer = client.embeddings.create(model=model, input=inputs, encoding_format="float")
        assert [(item.index, item.embedding) for item in answer.data] == list(enumerate(map(vector, inputs))), model
        assert (len(vendor.requests), answer.usage.prompt_tokens) == (requests, 2 * count), model
        record = proxy.record(number)
        assert (record.input_tokens, record.cost, record.cost_estimated) == (2 * count, 2 * count / 1e6, False)
        assert [(attempt.parts or 1, attempt.cost) for attempt in record.attempts] == [(requests, record.cost)]
    assert (proxy.memory_used, set(proxy.open_streams.values())) == (0, {0})


def test_the_sdks_default_of_base64_and_dimensions_hold(client):
    for model in MODELS:
        size = None if "v3" in model else 256
        answer = client.embeddings.create(model=model, input=["One", "Two"], dimensions=size or openai.omit)
        assert [item.embedding for item in answer.data] == [
            pytest.approx(vector(each, size)) for each in ("One", "Two")
        ]
        packed = client.embeddings.create(model=model, input="One", encoding_format="base64").data[0].embedding
        assert isinstance(packed, str)


def test_googles_sdk_embeds_with_every_vendor(proxy):
    sdk = proxy.gemini()
    for model, count, _ in TARGETS:
        inputs = texts(min(count, 120))
        contents = [types.Content(parts=[types.Part(text=each)]) for each in inputs]
        answer = sdk.models.embed_content(model=model, contents=contents, config={"task_type": "RETRIEVAL_QUERY"})
        assert [each.values for each in answer.embeddings] == list(map(vector, inputs)), model


@pytest.mark.parametrize("model", [GEMINI, TITAN, "oa/embed"])
def test_geminis_call_for_one_input(proxy, model):
    body = {"content": {"parts": [{"text": "One"}]}, "outputDimensionality": 256}
    answer = json.load(proxy.request("POST", f"/v1beta/models/{model}:embedContent", body))
    assert answer["embedding"] == {"values": vector("One", 256)}


def test_a_task_type_crosses_in_each_vendors_words(proxy, vendor):
    for model in GEMINI, COHERE:
        assert embed(proxy, model, "One", input_type="search_query")[0] == 200
    assert vendor.requests[0].json["requests"][0]["taskType"] == "RETRIEVAL_QUERY"
    assert vendor.requests[1].json["input_type"] == "search_query"


def test_inputs_with_different_options_go_in_different_requests(proxy, vendor):
    tasks = ["RETRIEVAL_QUERY", "RETRIEVAL_DOCUMENT", "RETRIEVAL_DOCUMENT"]
    requests = [{"content": {"parts": [{"text": task}]}, "task_type": task} for task in tasks]
    answer = json.load(proxy.request("POST", f"/v1beta/models/{COHERE}:batchEmbedContents", {"requests": requests}))
    assert [each["values"] for each in answer["embeddings"]] == list(map(vector, tasks))
    assert [each.json["input_type"] for each in vendor.requests] == ["search_query", "search_document"]


def test_what_a_target_cannot_do_is_refused_by_name_before_anything_is_sent(proxy, vendor):
    for model, fields, name in [
        (GEMINI, {"input": [1, 2]}, "input"),
        ("ollama/nomic-embed-text", {"input": [[1, 2], [3]]}, "input"),
        (TITAN, {"input": ["One"] * 50 + [""]}, "input"),
        (TITAN, {"input": []}, "input"),
        (TITAN, {"dimensions": 300}, "dimensions"),
        ("bedrock/amazon.titan-embed-text-v1", {"dimensions": 256}, "dimensions"),
        ("bedrock/cohere.embed-english-v3", {"dimensions": 256}, "dimensions"),
        (GEMINI, {"dimensions": 0}, "dimensions"),
        (GEMINI, {"encoding_format": "int8"}, "encoding_format"),
        (GEMINI, {"late_chunking": True}, "late_chunking"),
        ("bedrock/anthropic.claude-sonnet-4-5", {}, "model"),
    ]:
        status, answer = embed(proxy, model, fields.pop("input", "One"), **fields)
        assert (status, answer["error"]["param"]) == (400, name), (model, fields)
    sdk = proxy.gemini()
    with pytest.raises(errors.ClientError, match="takes no title"):
        sdk.models.embed_content(model=TITAN, contents="One", config={"title": "A title"})
    with pytest.raises(errors.ClientError, match="takes text only"):
        sdk.models.embed_content(model=TITAN, contents=types.Part.from_bytes(data=b"PNG", mime_type="image/png"))
    assert vendor.requests == []


def test_a_server_that_ignores_dimensions_is_found_out(client):
    for encoding in "float", "base64":
        with pytest.raises(openai.BadRequestError, match=r"dimensions: .* ignores it, and gave vectors of 8"):
            client.embeddings.create(model="oa/embed-fixed", input="One", dimensions=4, encoding_format=encoding)


@pytest.mark.parametrize(("fields", "status"), [({}, 400), ({"truncate": True}, 200)])
def test_gemini_is_told_not_to_cut_a_long_text(proxy, fields, status):
    assert embed(proxy, GEMINI, "long " * 1000, **fields)[0] == status


def test_openai_gets_tokens_as_they_are_and_ollama_cuts_nothing(proxy):
    assert embed(proxy, "oa/embed", [[1, 2], [3]])[1]["data"][1]["embedding"] == vector([3])
    assert embed(proxy, "ollama/nomic-embed-text", "long " * 1000)[0] == 400


def test_a_relayed_list_is_put_in_order_and_is_never_partial(proxy, vendor):
    items = [{"index": index, "embedding": [index], "own": 1} for index in range(3)]
    vendor.override = lambda request: whole({"data": items[::-1], "id": "e1"})
    assert embed(proxy, "oa/embed", texts(3)) == (200, {"data": items, "id": "e1"})
    assert embed(proxy, "oa/embed", texts(4))[0] == 502


def test_tokens_that_a_vendor_does_not_count_are_estimated(proxy):
    response = proxy.request("POST", "/v1/embeddings", {"model": "gemini/gemini-embedding-001", "input": "word " * 80})
    assert (json.load(response)["usage"]["prompt_tokens"], response.getheader("X-Rawproxy-Estimated")) == (100, "true")
    assert (proxy.record().cost, proxy.record().cost_estimated) == (0.0001, True)


@pytest.mark.parametrize(
    ("script", "status", "tokens"),
    [(error(500), 502, 200), (error(400), 400, 200), (whole({"embeddings": [{"values": [1]}]}), 502, 200 + 135)],
)
def test_if_one_part_fails_there_is_no_list_and_the_others_are_charged(proxy, vendor, script, status, tokens):
    vendor.override = lambda request: script if len(request.json["requests"]) == 50 else None
    answer = embed(proxy, GEMINI, [f"words {number:03}" for number in range(150)])
    assert (answer[0], list(answer[1])) == (status, ["error"])
    record = proxy.record()
    assert (record.input_tokens, record.attempts[0].code) == (pytest.approx(tokens, abs=5), "CANCELLED")
    assert record.attempts[-1].code == record.code


def rate_limit(vendor, times, wait_ms):
    """Has the vendor refuse the last of ten inputs so many times. Returns the refusals that are left."""
    scripts = [error(429, headers={"Retry-After-Ms": wait_ms})] * times
    vendor.override = lambda request: scripts.pop() if scripts and request.json["inputText"] == "文 9" else None
    return scripts


def test_a_later_part_waits_out_a_rate_limit(proxy, vendor):
    rate_limit(vendor, 3, wait_ms=20)
    _, answer = embed(proxy, TITAN, texts(10))
    assert [item["embedding"] for item in answer["data"]] == list(map(vector, texts(10)))
    assert (len(vendor.requests), proxy.record().input_tokens, proxy.record().attempts[-1].code) == (13, 20, None)


@pytest.mark.parametrize(("wait_ms", "most_tries"), [(20, 15), (60_000, 1)])
def test_it_does_not_wait_for_ever(proxy, vendor, wait_ms, most_tries):
    left = rate_limit(vendor, 100, wait_ms)
    assert embed(proxy, TITAN, texts(10))[0] == 429
    assert 100 - len(left) <= most_tries


def test_a_failure_stops_the_parts_that_are_open_and_sends_no_more(proxy, vendor):
    def open_parts(peer):
        wait_until(lambda: len(vendor.requests) == 9)

    scripts = {"文 0": None, "文 1": [open_parts, *error(400)]}
    vendor.override = lambda request: scripts.get(request.json["inputText"], [hang])
    assert embed(proxy, TITAN, texts(100))[0] == 400
    wait_until(lambda: sum(peer.closed.is_set() for peer in vendor.peers) >= 7)
    assert (len(vendor.requests), proxy.record().usage_estimated) == (9, True)
    assert (proxy.memory_used, set(proxy.open_streams.values())) == (0, {0})


def test_a_part_fails_over_and_is_split_again_for_a_smaller_target(proxy, down, vendor):
    inputs = texts(2300)
    data = [{"index": index, "embedding": vector(each)} for index, each in enumerate(inputs[:2048])]
    down.plays(whole({"data": data[::-1]}), error(500))
    _, answer = embed(proxy, "backed-embed", inputs)
    assert [(item["index"], item["embedding"]) for item in answer["data"]] == list(enumerate(map(vector, inputs)))
    assert sorted(len(request.json["texts"]) for request in vendor.requests) == [60, 96, 96]


@pytest.mark.parametrize(
    ("status", "message", "is_remembered"),
    [
        (400, "<400> InvalidParameter: Value error, batch size is invalid, it should not be larger than 10.", True),
        (413, "batch size 500 > maximum allowed batch size 10", True),
        (422, "Value should have at most 10 items after validation, not 500", True),
        (400, "* BatchEmbedContentsRequest.requests: at most 10 requests can be in one batch", True),
        (400, "input数组最大不得超过10条", True),
        (400, "Too many inputs in request, split into more batches.", False),
        (400, "Too many tokens overall, split into more batches.", False),
        (400, "Requested 375703 tokens, max 300000 tokens per request", False),
        (413, "Request Entity Too Large", False),
    ],
)
def test_a_batch_that_the_server_refuses_as_too_large_is_split(proxy, vendor, status, message, is_remembered):
    vendor.override = lambda request: error(status, message) if len(request.json["input"]) > 10 else None
    for inputs in texts(500), texts(20):
        vendor.requests.clear()
        assert [item["embedding"] for item in embed(proxy, "oa/embed", inputs)[1]["data"]] == list(map(vector, inputs))
    assert len(vendor.requests[0].json["input"]) == (10 if is_remembered else 20)
    assert proxy.record().input_tokens == 1000


@pytest.mark.parametrize("message", ["maximum context length is 8192 tokens", "increase the physical batch size"])
def test_one_input_that_is_too_long_is_not_sent_again(proxy, vendor, message):
    vendor.override = lambda request: error(400, message)
    assert (embed(proxy, "oa/embed", texts(50))[0], len(vendor.requests)) == (400, 1)


def test_a_presets_own_limit_is_known_beforehand(start_proxy, vendor):
    provider = f'{{vendor: dashscope, base_url: "{vendor.url}/v1", keys: {KEY}}}'
    proxy = start_proxy(f"providers: {{p: {provider}}}\nroutes: {{model: '*', to: p}}")
    assert embed(proxy, "text-embedding-v4", texts(25))[0] == 200
    assert sorted(len(request.json["input"]) for request in vendor.requests) == [5, 10, 10]


def test_bedrock_with_no_region_and_an_api_key(start_proxy, vendor):
    provider = f'{{vendor: bedrock, base_url: "{vendor.url}/openai/v1", keys: {KEY}}}'
    proxy = start_proxy(f"providers: {{p: {provider}}}\nroutes: {{model: '*', to: p}}")
    assert embed(proxy, "amazon.titan-embed-text-v2:0", "One")[1]["data"][0]["embedding"] == vector("One")
    assert vendor.requests[0].headers["authorization"] == f"Bearer {KEY}"


def test_each_part_is_signed_as_botocore_would(start_proxy, vendor, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEY)
    provider = f'{{vendor: bedrock, region: us-east-1, base_url: "{vendor.url}"}}'
    proxy = start_proxy(f"providers: {{p: {provider}}}\nroutes: {{model: '*', to: p}}")
    assert embed(proxy, "amazon.titan-embed-text-v2:0", texts(3))[0] == 200
    expected = [botocore_authorization(request, KEY, "us-east-1") for request in vendor.requests]
    assert [request.headers["authorization"] for request in vendor.requests] == expected
    assert len(set(expected)) == 3


def test_a_client_that_leaves_stops_its_batch_and_frees_its_budget(start, vendor):
    proxy = start(client="quota: {cost_per_day: 0.001}")
    vendor.override = lambda request: None if request.json["inputText"] in ("文 0", "One") else [hang]
    body = {"model": TITAN, "input": texts(2000)}
    connection = proxy.send("POST", "/v1/embeddings", body, {"x-api-key": TOKEN})
    vendor.wait_for_request(9)
    connection.close()
    assert (proxy.record().code, [attempt.parts for attempt in proxy.record().attempts]) == ("CANCELLED", [9])
    assert (embed(proxy, TITAN, "One")[0], len(vendor.requests), proxy.record(2).queued_s) == (200, 10, None)
    assert (proxy.memory_used, set(proxy.open_streams.values())) == (0, {0})


def test_a_batch_that_was_admitted_is_finished_though_it_spends_the_budget(start):
    proxy = start(client="quota: {tokens_per_day: 10, requests_per_minute: 1, streams: 1}", provider="max_streams: 2")
    status, answer = embed(proxy, TITAN, texts(30))
    assert (status, len(answer["data"]), proxy.record().input_tokens, proxy.record().queued_s) == (200, 30, 60, None)


def test_vectors_that_cannot_fit_in_memory_are_refused_after_one_part(start, vendor):
    proxy = start(rest="limits: {body: 1MiB, bodies: 2MiB}")
    status, answer = embed(proxy, TITAN, texts(2000), dimensions=512)
    assert (status, len(vendor.requests)) == (413, 1)
    assert "limits.bodies" in answer["error"]["message"]


def test_two_thousand_inputs_leave_room_for_another_call(proxy, vendor):
    gate = Gate()
    vendor.override = lambda request: gate(None) if request.json.get("inputText") == "文 1000" else None
    batch = proxy.send("POST", "/v1/embeddings", {"model": TITAN, "input": texts(2000)})
    gate.reached.wait()
    assert embed(proxy, GEMINI, "One")[0] == 200
    gate.set()
    assert [item["embedding"] for item in json.load(batch.getresponse())["data"]] == list(map(vector, texts(2000)))
    assert [attempt.parts for attempt in proxy.record(2).attempts] == [2000]


def test_a_large_request_with_a_lone_surrogate_goes_through_the_child_process(proxy):
    inputs = ["\ud83d"] + [f"{number} " + "word " * 4000 for number in range(110)]
    status, answer = embed(proxy, COHERE, inputs)
    assert (status, answer["data"][110]["embedding"]) == (200, vector(inputs[110]))
    assert proxy.child_process is not None


def test_vectors_may_be_larger_than_a_request_may(start):
    status, answer = embed(start(rest="limits: {body: 64KiB}"), "oa/embed", texts(20), dimensions=512)
    assert (status, len(answer["data"])) == (200, 20)


class RatedBatch:
    """A batch of eight parts, of which the vendor's `rate` lets three go in each minute."""

    def __init__(self, tmp_path, cleanup, vendor):
        self._now = time.time()
        limited = "models: {'*': {rate: {requests_per_minute: 3}}}"
        config = f"""
            providers: {{p: {{vendor: bedrock, region: us-east-1, base_url: "{vendor.url}", keys: {KEY}, {limited}}}}}
            routes: {{model: '*', to: p}}
        """
        self.proxy = cleanup.enter_context(contextlib.closing(Proxy(tmp_path, config, wall_clock=lambda: self._now)))
        request = {"model": "amazon.titan-embed-text-v2:0", "input": texts(8)}
        self._client = self.proxy.send("POST", "/v1/embeddings", request)
        self._wait_for_queue_of(5)

    def _wait_for_queue_of(self, parts):
        proxy = self.proxy
        wait_until(lambda: proxy.queued() == parts or proxy.records)
        wait_until(lambda: not any(proxy.open_streams.values()))

    def next_minute(self, parts_left):
        self._now += 63
        self._wait_for_queue_of(parts_left)

    def vectors(self):
        answer = json.load(self._client.getresponse())
        assert "error" not in answer
        return [item["embedding"] for item in answer["data"]]


@pytest.fixture
def rated(tmp_path, cleanup, vendor):
    return RatedBatch(tmp_path, cleanup, vendor)


def test_the_parts_of_a_batch_wait_for_room_under_a_rate(rated, vendor):
    assert len(vendor.requests) == 3
    for parts_left in 2, 0:
        rated.proxy.skip(5)
        rated.next_minute(parts_left)
    assert rated.vectors() == list(map(vector, texts(8)))
    # The batch was queued for as long as any part was, and waits that overlap count once.
    assert 10 <= rated.proxy.record().queued_s <= rated.proxy.record().duration_s


@pytest.mark.parametrize("has_newcomer", [False, True])
def test_a_batch_that_is_partly_paid_for_is_finished_though_memory_runs_out(rated, has_newcomer):
    proxy = rated.proxy
    answers_of_others = proxy.call(lambda: Share(proxy.memory).outlasting(proxy.memory.limit))
    if has_newcomer:
        proxy.call(lambda: proxy.memory.make_room(1, proxy.memory.anonymous))
    for parts_left in 2, 0:
        rated.next_minute(parts_left)
    assert rated.vectors() == list(map(vector, texts(8)))
    proxy.call(answers_of_others.close)
    assert (proxy.memory_used, proxy.memory.droppable) == (0, 0)
