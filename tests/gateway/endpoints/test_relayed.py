"""Audio, images, moderation, fill-in-the-middle and reranking, through the official SDKs."""

import http.client
import json
import random

import openai
import pytest

from tests.gateway.endpoints.conftest import TOKEN
from tests.gateway.endpoints.vendors import AUDIO, KEY, PICTURE, form_parts
from tests.support.harness import events
from tests.support.vendor import Gate, chunk, error, hang, hang_up, head, sse, stream, wait_until, whole

RECORDING = ("talk.mp3", random.Random(1).randbytes(5000) + b"\r\n--\r\n\x00\n", "audio/mpeg")
SPEECH = {"input": "Hello there", "voice": "alloy"}


def speak(proxy, model="backed-voice"):
    return proxy.request("POST", "/v1/audio/speech", {"model": model, **SPEECH})


def test_speech_is_passed_on_and_priced_by_the_request(proxy, client, vendor):
    with client.audio.speech.with_streaming_response.create(model="our-voice", **SPEECH) as response:
        assert response.read() == b"".join(AUDIO)
        assert (response.headers["content-type"], response.headers["x-rawproxy-target"]) == ("audio/mpeg", "oa/tts-1")
    assert vendor.requests[0].json == {"model": "tts-1", **SPEECH}
    record = proxy.record()
    assert (record.code, record.status, record.cost, record.cost_estimated) == ("OK", 200, 0.015, False)


def test_speech_as_events_is_priced_by_its_usage(proxy, client):
    create = client.audio.speech.with_streaming_response.create
    with create(model="oa/gpt-4o-mini-tts", stream_format="sse", **SPEECH) as response:
        assert response.text().count("speech.audio.delta") == len(AUDIO)
    record = proxy.record()
    assert (record.output_tokens, record.cost, record.usage_estimated) == (200, 0.00201, False)


def test_each_piece_of_audio_arrives_before_the_next_is_made_and_gets_no_heartbeat(proxy, down):
    gates = [Gate() for _ in AUDIO]
    down.plays(stream(*[step for pair in zip(gates, AUDIO, strict=True) for step in pair], content_type="audio/pcm"))
    connection = proxy.send("POST", "/v1/audio/speech", {"model": "backed-voice", **SPEECH})
    response = None
    for gate, piece in zip(gates, AUDIO, strict=True):
        gate.reached.wait()
        proxy.skip(30)
        gate.set()
        response = response or connection.getresponse()
        assert response.read(len(piece)) == piece
    assert response.read() == b""


@pytest.mark.parametrize("framing", ["Transfer-Encoding: chunked", "Content-Length: 99"])
def test_audio_that_is_cut_looks_cut_and_is_not_repeated(proxy, down, vendor, framing):
    piece = chunk(b"RIFF") if "chunked" in framing else b"RIFF"
    down.plays([head(content_type="audio/wav", framing=framing), piece, hang_up])
    with pytest.raises(http.client.IncompleteRead) as raised:
        speak(proxy).read()
    assert (raised.value.partial, proxy.record().code, vendor.requests) == (b"RIFF", "TRUNCATED", [])
    assert proxy.record().cost == 0.015


def test_audio_that_stalls_is_cut(proxy, down):
    down.plays([head(content_type="audio/wav"), chunk(b"RIFF"), hang])
    response = speak(proxy)
    proxy.skip(61)
    with pytest.raises(http.client.IncompleteRead):
        response.read()
    assert proxy.record().attempts[0].timeout == "idle"


@pytest.mark.parametrize(
    "script",
    [
        error(500),
        whole(b"", content_type="audio/mpeg"),
        [head(content_type="audio/mpeg"), hang_up],
        whole({"error": {"message": "overloaded"}}),
        whole(b"<html>Sign in</html>", content_type="text/html"),
        stream(sse({"error": {"message": "overloaded"}})),
    ],
)
def test_speech_fails_over_until_there_is_audio(proxy, down, script):
    down.plays(script)
    assert speak(proxy).read() == b"".join(AUDIO)
    assert [attempt.cost for attempt in proxy.record().attempts] == [None, 0.015]


def test_a_client_that_does_not_read_holds_the_vendor_back(proxy, down):
    piece, pieces, sent = chunk(bytes(1 << 20)), 64, []
    down.plays([head(content_type="audio/pcm"), *[piece, sent.append] * pieces, b"0\r\n\r\n"])
    response = speak(proxy)
    wait_until(lambda: proxy.exchanges[0].downstream.connection.blocked)
    proxy.skip(10)
    assert len(sent) < pieces / 2
    assert proxy.exchanges[0].downstream.connection.unsent_bytes < 4 << 20
    assert len(response.read()) == pieces << 20


def test_a_client_that_leaves_closes_the_vendors_connection(proxy, down):
    down.plays([head(content_type="audio/pcm"), chunk(b"RIFF"), hang])
    connection = proxy.send("POST", "/v1/audio/speech", {"model": "backed-voice", **SPEECH})
    connection.getresponse().close()
    connection.close()
    assert down.requests[0].peer.closed.wait(10)
    assert (proxy.record().code, proxy.record().cost) == ("CANCELLED", 0.015)


def test_a_transcription_passes_unchanged_but_for_its_model(proxy, client, vendor):
    answer = client.audio.transcriptions.with_raw_response.create(model="our-ears", file=RECORDING, prompt="our-ears")
    sent = answer.http_request.read()
    assert answer.parse().text == "你好 there"
    assert vendor.requests[0].body == sent.replace(b'"model"\r\n\r\nour-ears', b'"model"\r\n\r\ngpt-4o-transcribe')
    assert (proxy.record().cost, proxy.record().cost_estimated) == (0.00076, False)


def test_a_streamed_transcription(proxy, client):
    answer = list(client.audio.transcriptions.create(model="our-ears", file=RECORDING, stream=True))
    assert "".join(event.delta for event in answer[:-1]) == answer[-1].text == "你好 there"
    assert (proxy.record().input_tokens, proxy.record().cost) == (100, 0.00076)


@pytest.mark.parametrize(
    ("ending", "code"),
    [([], "TRUNCATED"), ([hang_up], "TRUNCATED"), ([sse({"error": {"message": f"bad {KEY}"}})], "UPSTREAM_ERROR")],
)
def test_a_streamed_transcription_that_breaks_raises_in_the_sdk(client, down, ending, code):
    down.plays(stream(sse({"type": "transcript.text.delta", "delta": f"Hi {KEY}"}), *ending))
    answer = client.audio.transcriptions.create(model="backed-ears", file=RECORDING, stream=True)
    assert KEY not in next(answer).delta
    with pytest.raises(openai.APIError) as raised:
        next(answer)
    assert raised.value.body["gateway_code"] == code
    assert KEY not in raised.value.message


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_plain_transcripts_translations_and_seconds(proxy, client):
    transcribe = client.audio.transcriptions.create
    assert transcribe(model="oa/whisper-1", file=RECORDING, response_format="srt") == "[music] 你好\n"
    assert client.audio.translations.create(model="oa/whisper-1", file=RECORDING).text == "Hello there"
    assert transcribe(model="oa/whisper-1", file=RECORDING).usage.seconds == 90
    assert (proxy.record(3).cost, proxy.record(3).cost_estimated) == (0.009, False)


def test_a_large_upload_is_counted_and_fails_over(proxy, client, down, vendor):
    recording = random.Random(2).randbytes(25_000_000)
    counted = []
    down.plays([lambda peer: counted.append(proxy.memory_used), *error(503)])
    vendor.override = lambda request: whole({"text": "Done"})
    assert client.audio.transcriptions.create(model="backed-ears", file=("a.wav", recording)).text == "Done"
    assert recording in vendor.requests[0].body
    assert vendor.requests[0].body == down.requests[0].body.replace(b"gpt-4o-transcribe", b"whisper-1")
    assert counted[0] > len(recording)
    proxy.record()
    assert (proxy.memory_used, proxy.child_process) == (0, None)


FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nour-ears\r\n'


@pytest.mark.parametrize(
    ("content_type", "body", "words"),
    [
        ("multipart/form-data", FORM + b"--b--", "boundary"),
        ("multipart/form-data; boundary=b", FORM, "closing boundary"),
        ("multipart/form-data; boundary=b", FORM * 2 + b"--b--", "more than once"),
        ("multipart/form-data; boundary=b", FORM.replace(b"model", b"file") + b"--b--", "model: is required"),
        ("application/json", FORM + b"--b--", "multipart/form-data"),
    ],
)
def test_a_malformed_form_gets_a_400(proxy, vendor, content_type, body, words):
    response = proxy.request("POST", "/v1/audio/transcriptions", body, {"Content-Type": content_type})
    assert (response.status, vendor.requests) == (400, [])
    assert words in json.load(response)["error"]["message"]


def test_an_image_edit_with_two_files(proxy, client, vendor):
    files = [("一.png", b"\x89PNG\r\n1", "image/png"), ('a "b".png', b"\x89PNG\r\n\r\n2\r\n", "image/png")]
    assert client.images.edit(model="our-painter", image=files, prompt="Join").data[0].b64_json == PICTURE
    parts = form_parts(vendor.requests[0].body, vendor.requests[0].headers["content-type"])
    assert [data for name, _, data in parts if name == "image[]"] == [data for _, data, _ in files]
    assert proxy.record().cost == 0.04045


def test_a_streamed_image(proxy, client):
    answer = client.images.generate(model="our-painter", prompt="A cat", stream=True, partial_images=1)
    assert [event.type.partition(".")[2] for event in answer] == ["partial_image", "completed"]
    assert (proxy.record().output_tokens, proxy.record().cost) == (1000, 0.04045)


def test_a_call_with_no_model_is_routed_by_the_default_and_a_price_counts_n_times(proxy, client):
    assert len(client.images.generate(prompt="A cat", n=3).data) == 3
    assert len(client.images.edit(image=("a.png", b"PNG"), prompt="A hat", n=2).data) == 2
    assert client.moderations.create(input="Hello").model == "omni-moderation-latest"
    assert [proxy.record(count).cost for count in (1, 2, 3)] == [0.06, 0.04, 0]


@pytest.mark.parametrize("n", [0, -1, "many", True, 1.5, [2]])
def test_an_n_that_cannot_be_priced_is_refused(client, n):
    with pytest.raises(openai.BadRequestError, match="n: must be"):
        client.images.generate(prompt="A cat", n=n)


def test_fill_in_the_middle_is_a_completion(proxy):
    body = {"model": "oa/codestral", "prompt": "def add(a, b):", "suffix": "\n"}
    assert b"return a + b" in proxy.request("POST", "/v1/fim/completions", body).read()
    chunks = list(events(proxy.request("POST", "/v1/fim/completions", body | {"stream": True})))
    deltas = [choice["delta"].get("content", "") for each in chunks for choice in each["choices"]]
    assert "".join(deltas) == "return a + b"
    assert [proxy.record(count).cost for count in (1, 2)] == [0.000016] * 2


def test_coheres_sdk_reranks_and_is_charged_for_each_search(start):
    import cohere

    proxy = start(client="")
    sdk = cohere.ClientV2(api_key=TOKEN, base_url=proxy.url)
    answer = sdk.rerank(model="cohere/rerank-x", query="Which?", documents=["This"] * 250, top_n=2)
    assert [result.index for result in answer.results] == [0, 1]
    assert (proxy.record().cost, proxy.record().cost_estimated) == (0.006, False)
    with pytest.raises(cohere.NotFoundError):
        sdk.rerank(model="missing", query="Which?", documents=["This"])


def test_azures_sdk_names_the_model_in_the_path(proxy):
    with openai.AzureOpenAI(azure_endpoint=proxy.url, api_version="2025-04-01-preview", api_key="unused") as azure:
        assert azure.audio.transcriptions.create(model="our-ears", file=RECORDING).text == "你好 there"
        assert azure.audio.speech.create(model="our-voice", **SPEECH).content == b"".join(AUDIO)
        assert azure.images.generate(model="our-painter", prompt="A cat").data[0].b64_json == PICTURE


def test_a_target_of_another_dialect_is_refused_by_name(client):
    with pytest.raises(openai.BadRequestError, match="needs a target that speaks openai or responses"):
        client.audio.speech.create(model="gemini/tts", **SPEECH)


def test_a_path_route_keeps_the_paths_that_it_matches(start, down, vendor):
    proxy = start(rest=f'  - {{path: /v1/audio, to: "{down.url}"}}\n  - {{path: /v1/files, to: "{down.url}"}}')
    down.plays(whole(b"theirs"))
    assert speak(proxy, "our-voice").read() == proxy.request("GET", "/v1/files").read() == b"theirs"
    assert proxy.request("POST", "/v1/moderations", {"input": "Hello"}).status == 200
    assert (len(down.requests), len(vendor.requests)) == (2, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_well_known_path_that_is_not_served_says_so(proxy, client):
    for call, what in [
        (client.files.list, "files"),
        (lambda: client.batches.retrieve("batch_1"), "batches"),
        (lambda: client.images.create_variation(image=b"PNG"), "image variations"),
    ]:
        with pytest.raises(openai.NotFoundError, match=f"does not serve {what}.*path route"):
            call()
    assert b"Ollama's own API" in proxy.request("GET", "/api/tags").read()
    assert b"no endpoint or route" in proxy.request("GET", "/v1/filesystem").read()


@pytest.mark.parametrize("status", [404, 405, 501])
def test_an_endpoint_that_a_target_lacks_is_not_held_against_it(proxy, down, status):
    down.plays(error(status, "Invalid URL (POST /v1/audio/speech)"))
    for _ in range(8):
        assert speak(proxy).read() == b"".join(AUDIO)
    assert len(down.requests) == 8


def test_an_image_edit_may_be_json(proxy, vendor):
    vendor.override = lambda request: whole({"data": []})
    body = {"model": "our-painter", "prompt": "A hat", "images": [{"image_url": f"data:image/png;base64,{PICTURE}"}]}
    assert proxy.request("POST", "/v1/images/edits", body).status == 200
    assert vendor.requests[0].json == body | {"model": "gpt-image-x"}
