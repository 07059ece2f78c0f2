"""What the record, the metrics and the history say of an attempt."""

import socket
import time

import pytest

from rawproxy.observe.genai import operation_of
from rawproxy.observe.history import History
from rawproxy.observe.metrics import Metrics
from rawproxy.observe.reason import opening_words
from rawproxy.observe.record import AttemptRecord, Record
from tests.support.harness import HELLO
from tests.support.process import sum_of
from tests.support.streams import ask
from tests.support.vendor import DONE, error, finish, hang, hang_up, sse, stream, text

LONG = "This answer is long enough to have been streamed."
PROMPT = "Zebulon's password is swordfish"


@pytest.fixture
def proxy(start_proxy, vendor):
    return start_proxy(f"""
        defaults: {{retries: 0}}
        providers: {{p: {{vendor: xai, base_url: '{vendor.url}', keys: [sk-the-key]}}}}
        routes:
          - {{model: quick, to: p/m}}
          - {{model: impatient, to: p/m, timeouts: {{idle: 300ms}}}}
          - {{model: "*", to: p}}
    """)


def test_the_silence_that_ends_a_stream_is_its_longest_gap(proxy, vendor):
    vendor.plays(stream(text("One,"), text(" two"), hang))
    ask(proxy, "impatient")
    [attempt] = proxy.record().attempts
    assert (attempt.timeout, attempt.reason) == ("idle", "no further byte within 0.3 s (timeouts.idle)")
    assert attempt.duration_s >= attempt.longest_gap_s == proxy.record().longest_gap_s >= 0.29


def test_so_is_a_silence_before_the_finish_but_not_our_wait_after_it(proxy, vendor):
    vendor.plays(
        stream(text("One"), lambda peer: time.sleep(0.6), finish(), DONE), stream(text("One") + finish(), hang)
    )
    ask(proxy), ask(proxy)
    assert proxy.record(1).longest_gap_s >= 0.2
    assert proxy.record(2).longest_gap_s == 0


@pytest.mark.parametrize("reason", [None, "stop"])
def test_a_lump_in_a_frame_that_passes_whole_is_named_and_charged(proxy, vendor, reason):
    choice = {"index": 0, "delta": {"content": LONG * 10}, "finish_reason": reason}
    vendor.plays(stream(sse({"choices": [choice]}) + finish() + DONE))
    proxy.request("POST", "/v1/chat/completions", {"model": "quick", "stream": True, "messages": HELLO}).read()
    assert (proxy.record().attempts[0].lump, proxy.record().output_tokens) == (True, len(LONG) * 10 // 4)


def test_a_lump_is_named_and_an_unstreamed_request_is_not_timed(proxy, vendor):
    lump = stream(text(LONG) + finish() + DONE)
    vendor.plays(lump, stream(text(LONG), lambda peer: time.sleep(0.5), text(LONG), finish(), DONE), lump)
    ask(proxy), ask(proxy)
    proxy.request("POST", "/v1/messages", {"model": "quick", "max_tokens": 9, "messages": HELLO}).read()
    history, metrics = History(0), Metrics()
    for record in map(proxy.record, (1, 2, 3)):
        history.add(record, 0), metrics.add(record)
    step, counted = history.targets.of("p/m", 0), metrics.render().decode()
    assert (step.attempts, step.first_tokens, step.lumps, step.gaps) == (3, 2, 1, 1)
    assert sum_of(counted, "gen_ai_server_time_to_first_token_seconds_count") == 2
    assert sum_of(counted, "rawproxy_lumps_total") == 1


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (error(503, "The server is overloaded."), "The server is overloaded"),
        (error(400, f"Invalid message content: {PROMPT}"), "Invalid message content …"),
        (error(500, PROMPT), "answered 500 with an error"),
        (error(401, "Incorrect API key provided: sk-the-key"), "Incorrect API key provided …"),
        (stream(text("A"), sse({"error": {"message": f"Failed to parse {PROMPT}"}})), "Failed to parse …"),
        (stream(text("A"), hang_up), "the response was cut short"),
        (stream(text("A")), "the stream stopped before the answer's end"),
    ],
)
def test_a_failure_has_a_reason_and_no_prompt(proxy, vendor, script, reason):
    vendor.plays(script)
    ask(proxy)
    [attempt] = proxy.record().attempts
    assert attempt.reason.startswith(reason) and attempt.duration_s is not None
    assert "Zebulon" not in repr(proxy.record())


def test_a_refused_connection_is_the_reason_on_a_path_route_too(start_proxy):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        routes = f"routes: [{{model: quick, to: p/m, retries: 0}}, {{path: /app/, to: '{url}'}}]"
        proxy = start_proxy(f"providers: {{p: {{base_url: '{url}'}}}}\n{routes}")
        ask(proxy)
        proxy.request("GET", "/app/").read()
    assert proxy.record(1).attempts[0].reason == proxy.record(2).reason
    assert "refused" in proxy.record(2).reason


def test_nothing_in_quotes_is_kept_even_if_its_words_are_common():
    assert opening_words("This model's input 'is too long' for it") == "This model's input …"
    assert opening_words("bad value 4111 1111") == "bad value …"


def test_a_clients_faults_are_its_own():
    history = History(0)
    tries = [("p/m", "BAD_REQUEST"), ("p/*", "MODEL_NOT_FOUND"), ("p/m", "MODEL_NOT_FOUND"), ("p/m", "CANCELLED")]
    for target, code in tries:
        history.add(Record("id", "POST", "/", "web", code=code, attempts=[AttemptRecord(target, code)]), 0)
    fixed, wildcard = (history.targets.of(target, 0) for target in ("p/m", "p/*"))
    assert (fixed.attempts, fixed.errors, fixed.refused, wildcard.errors) == (1, 1, 1, 0)
    assert history.client_faults.of("web", 0).count == 2


@pytest.mark.parametrize(
    ("code", "then", "counted"),
    [
        ("AUTH_FAILED", AttemptRecord("p/m"), (1, 0, 0)),
        ("RATE_LIMIT", AttemptRecord("p/m", "CANCELLED", longest_gap_s=0), (0, 0, 0)),
        ("BAD_REQUEST", AttemptRecord("p/m"), (1, 0, 0)),
        ("AUTH_FAILED", AttemptRecord("p/m", "AUTH_FAILED"), (2, 2, 0)),
        ("AUTH_FAILED", AttemptRecord("other/m"), (1, 1, 0)),
        ("OVERLOADED", AttemptRecord("p/m"), (2, 1, 0)),
    ],
)
def test_a_target_that_answers_with_another_key_or_after_a_repair_is_not_failing(code, then, counted):
    history = History(0)
    history.add(Record("id", "POST", "/", attempts=[AttemptRecord("p/m", code), then]), 0)
    step = history.targets.of("p/m", 0)
    assert (step.attempts, step.errors, step.refused) == counted


def test_metrics_have_the_conventions_labels_and_none_from_a_client(proxy, vendor):
    counts = sse({"model": "m-2026", "choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}})
    vendor.plays(stream(text("A"), finish(), counts, DONE))
    ask(proxy), ask(proxy, "their-own")
    metrics = Metrics()
    metrics.configure(proxy.config)
    metrics.add(proxy.record(1)), metrics.add(proxy.record(2))
    name, counted = "gen_ai_server_request_duration_seconds_count", metrics.render().decode()
    server = {"server_address": "127.0.0.1", "server_port": vendor.url.rpartition(":")[2]}
    assert sum_of(counted, name, gen_ai_provider_name="p", gen_ai_system="x_ai", **server) == 2
    assert sum_of(counted, name, gen_ai_response_model="m-2026") == 1


def test_an_operation_is_the_same_on_every_way_in():
    assert {operation_of(path) for path in ("/v1/embeddings/", "/embeddings", "/openai/deployments/m/embeddings")} == {
        "embeddings"
    }
    assert [
        operation_of(path) for path in ("/chat/completions", "/v1/completions", "/v1beta/models/m:countTokens")
    ] == [
        "chat",
        "text_completion",
        "count_tokens",
    ]
