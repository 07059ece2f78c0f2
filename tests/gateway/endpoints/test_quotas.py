"""Every kind of call obeys a client's `models` and quotas, and is seen in the log, the metrics and the trace."""

import pytest

from tests.gateway.endpoints.conftest import TOKEN
from tests.support.process import serve
from tests.support.vendor import Gate, wait_until, whole

BEARER = {"Authorization": f"Bearer {TOKEN}"}
TEXT = "Some words to work on. " * 4
GEMINI_INPUT = {"content": {"parts": [{"text": TEXT}]}}
# By its operation's name: the path, the model, and the rest of the request. Bytes are a file in a form.
CALLS = {
    "speech": ("/v1/audio/speech", "oa/tts-1", {"input": TEXT, "voice": "alloy"}),
    "transcription": ("/v1/audio/transcriptions", "oa/whisper-1", {"file": b"ID3"}),
    "translation": ("/v1/audio/translations", "oa/tts-1", {"file": b"ID3"}),
    "image_generation": ("/v1/images/generations", "oa/dall-e-2", {"prompt": TEXT}),
    "image_edit": ("/v1/images/edits", "oa/gpt-image-x", {"prompt": TEXT, "image": b"PNG"}),
    "moderation": ("/v1/moderations", "oa/tts-1", {"input": TEXT}),
    "text_completion": ("/v1/fim/completions", "oa/codestral", {"prompt": TEXT}),
    "rerank": ("/v2/rerank", "cohere/rerank-x", {"query": TEXT, "documents": [TEXT]}),
    "embeddings": ("/v1/embeddings", "bedrock/amazon.titan-embed-text-v2:0", {"input": [TEXT] * 3}),
    "embeddings ": ("/v1beta/models/MODEL:batchEmbedContents", "oa/embed", {"requests": [GEMINI_INPUT]}),
}


def send(proxy, operation, model=None, headers=BEARER, **more):
    path, usual_model, fields = CALLS[operation]
    model = model or usual_model
    fields = fields | more | ({} if "MODEL" in path else {"model": model})
    if not any(isinstance(value, bytes) for value in fields.values()):
        return proxy.send("POST", path.replace("MODEL", model), fields, headers)
    body = b""
    for name, value in fields.items():
        file_name, data = ('; filename="a"', value) if isinstance(value, bytes) else ("", value.encode())
        body += f'--b\r\nContent-Disposition: form-data; name="{name}"{file_name}\r\n\r\n'.encode() + data + b"\r\n"
    return proxy.send("POST", path, body + b"--b--\r\n", {**headers, "Content-Type": "multipart/form-data; boundary=b"})


def status(*args, **options):
    response = send(*args, **options).getresponse()
    response.read()
    return response.status


@pytest.fixture
def start_for_each(start):
    """Starts a gateway with a client for each call, all with the same settings. Returns it, and each one's headers."""

    def start_for_each(settings):
        clients = "".join(f"  c{place}: {{token: {TOKEN}{place}, {settings}}}\n" for place in range(len(CALLS)))
        headers = {operation: {"x-api-key": f"{TOKEN}{place}"} for place, operation in enumerate(CALLS)}
        return start(rest=f"store: usage.db\nclients:\n{clients}"), headers

    return start_for_each


def test_a_token_and_its_models_are_checked(start, vendor):
    proxy = start(client="models: [chat]")
    for operation in CALLS:
        assert (status(proxy, operation, headers={}), status(proxy, operation)) == (401, 403), operation
    assert vendor.requests == []


@pytest.mark.parametrize(
    "quota",
    [
        *("requests_per_minute: 1", "tokens_per_minute: 1", "tokens_per_day: 1", "tokens_per_month: 1"),
        *("cost_per_day: 0.000001", "cost_per_month: 0.000001"),
    ],
)
def test_one_call_uses_up_a_small_quota(start_for_each, quota):
    proxy, headers = start_for_each(f"quota: {{{quota}}}")
    for operation in CALLS:
        assert [status(proxy, operation, headers=headers[operation]) for _ in range(2)] == [200, 429], operation


@pytest.mark.parametrize("operation", ["image_generation", "image_edit", "embeddings"])
def test_the_user_that_a_body_or_a_form_names_has_a_quota(start, operation):
    proxy = start(client="users: {quota: {tokens_per_day: 1}}")
    assert [status(proxy, operation, user=user) for user in ("ann", "ann", "bo")] == [200, 429, 200]
    assert proxy.record().user == "ann"


def test_an_answer_that_is_read_whole_has_its_cost_in_a_header(start):
    proxy = start(client="")
    assert send(proxy, "image_generation").getresponse().getheader("X-Rawproxy-Cost") == "0.02"
    assert send(proxy, "embeddings").getresponse().getheader("X-Rawproxy-Cost") == "0.000006"  # It has three parts.


def test_each_call_holds_a_stream(start, vendor):
    proxy = start(client="quota: {streams: 1}")
    for operation in CALLS:
        gate = Gate()
        vendor.override = lambda request, gate=gate: gate(None)
        first = send(proxy, operation)
        gate.reached.wait()
        assert status(proxy, operation) == 429, operation
        gate.set()
        assert first.getresponse().read()
        wait_until(lambda: proxy.running == 0)


def test_a_model_with_no_price_is_refused_to_a_client_with_a_quota_of_cost(start, vendor):
    proxy = start(client="quota: {cost_per_day: 1}")
    for operation in CALLS:
        assert status(proxy, operation, "oa/unpriced") == 403, operation
    # These calls report no usage, so a price for tokens cannot price them.
    assert status(proxy, "speech", "oa/gpt-4o-mini-tts") == 403
    assert status(proxy, "transcription", "oa/gpt-4o-transcribe", response_format="srt") == 403
    assert vendor.requests == []


def test_a_cent_a_day_buys_one_image_however_many_are_asked_for_at_once(start, vendor):
    proxy = start(client="quota: {cost_per_day: 0.01}")
    gate = Gate()
    vendor.override = lambda request: gate(None)
    connections = [send(proxy, "image_generation") for _ in range(20)]
    wait_until(lambda: proxy.running + len(proxy.records) == 20)
    gate.set()
    assert sorted(connection.getresponse().status for connection in connections) == [200] + [429] * 19
    assert len(vendor.requests) == 1


@pytest.mark.parametrize(
    ("operation", "fields", "answer"),
    [
        ("embeddings", {"input": "1234567," * 500}, {"embedding": [1], "inputTextTokenCount": 3500}),
        ("transcription", {"file": b"a" * 180_000}, {"text": "", "duration": "59.5"}),
    ],
)
def test_a_rush_of_dense_input_overruns_a_budget_by_one_call_at_most(start, vendor, operation, fields, answer):
    proxy = start(client="quota: {cost_per_day: 0.01}")
    gate = Gate()
    vendor.override = lambda request: [gate, *whole(answer)]
    connections = [send(proxy, operation, **fields) for _ in range(10)]
    wait_until(lambda: len(vendor.requests) + proxy.waiting_for_budget == 10)
    gate.set()
    assert {connection.getresponse().status for connection in connections} == {200, 429}
    proxy.record(10)
    costs = [record.cost for record in proxy.records if record.cost]
    assert 0.01 <= sum(costs) < 0.01 + costs[0]


def test_a_price_for_tokens_still_charges_a_vendor_that_counts_only_searches(start):
    proxy = start(client="quota: {cost_per_day: 1}")
    assert status(proxy, "rerank", "cohere/embed") == 200
    assert (proxy.record().cost > 0, proxy.record().cost_estimated) == (True, True)


def test_each_call_is_logged_counted_and_traced(tmp_path, config, new_vendor):
    protobufs = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    collector = new_vendor().plays(whole(b"", content_type="application/x-protobuf"))
    rest = f"admin: 127.0.0.1:0\ntracing: {{endpoint: '{collector.url}'}}"
    cost = 0
    with serve(tmp_path, config(client="", rest=rest)) as proxy:
        for number, (operation, (_, model, _)) in enumerate(CALLS.items(), 1):
            assert status(proxy, operation) == 200
            line = proxy.record(number)
            assert (line["client"], line["model"], line["status"], line["code"]) == ("app", model, 200, "OK")
            assert line["cost"] == line["attempts"][0]["cost"] > 0, operation
            assert proxy.metric("gen_ai_server_request_duration_seconds_count", gen_ai_operation_name=operation.strip())
            cost += line["cost"]
        assert proxy.metric("rawproxy_cost_total", client="app") == pytest.approx(cost)
        assert proxy.stop() == 0
    exports = [protobufs.ExportTraceServiceRequest.FromString(each.body) for each in collector.requests]
    spans = [span for each in exports for batch in each.resource_spans for span in batch.scope_spans[0].spans]
    attempts = sorted(span.name.split()[0] for span in spans if span.kind == span.SPAN_KIND_CLIENT)
    assert attempts == sorted(operation.strip() for operation in CALLS)
