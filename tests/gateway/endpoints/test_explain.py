"""`rawproxy explain` shows what the gateway would send for each of these calls."""

import json

import pytest

from rawproxy.cli import main
from tests.gateway.endpoints.vendors import KEY
from tests.support.process import write_config


@pytest.fixture
def explain(tmp_path, config, vendor, capfd):
    def explain(path, body, *options):
        file = tmp_path / "body"
        file.write_bytes(body if isinstance(body, bytes) else json.dumps(body).encode())
        assert main(["explain", "-c", str(write_config(tmp_path, config())), *options, path, str(file)]) == 0
        shown = capfd.readouterr().out
        assert KEY not in shown and not vendor.requests
        return json.loads(shown) if options else shown

    return explain


def test_a_split_batch_and_a_target_with_another_model(explain):
    body = {"model": "vectors", "input": ["One"] * 250}
    gemini, other = explain("/v1/embeddings", body, "--json")
    assert gemini["url"].endswith(":batchEmbedContents")
    assert (gemini["parts"], len(gemini["body"]["requests"])) == (3, 100)
    assert "same_vectors" in other["skipped"]
    assert "split into 3 requests" in explain("embeddings", body)


def test_a_form(explain):
    head = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n'
    body = head % b"model" + b"our-ears\r\n" + head % b"file" + b"ID3\xff\r\n--b--\r\n"
    (plan,) = explain("/v1/audio/transcriptions", body, "--json")
    assert plan["body"] == [{"model": "gpt-4o-transcribe"}, {"file": "(4 bytes)"}]


def test_a_default_model_and_a_websocket(explain, vendor):
    assert explain("/v1/moderations", {"input": "Hi"}, "--json")[0]["body"]["model"] == "omni-moderation-latest"
    assert f"GET {vendor.url}/v1/realtime?model=tts-1\n" in explain("/v1/realtime", {"model": "our-voice"})
