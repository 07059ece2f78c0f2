import contextlib

import pytest

from tests.gateway.endpoints.vendors import KEY, StrictVendor

TOKEN = "client-token-0123456789"


@pytest.fixture
def vendor(cleanup):
    return cleanup.enter_context(contextlib.closing(StrictVendor()))


@pytest.fixture
def down(new_vendor):
    """A scripted vendor, which each `backed-` route tries first."""
    return new_vendor()


@pytest.fixture
def config(vendor, down):
    """Writes a config in which `PROVIDER/MODEL` reaches any model. `client` adds one client, with these settings."""

    def config(client=None, rest="", provider=""):
        prices = """{
            tts-1: {price: {request: 15}},
            gpt-4o-mini-tts: {price: {input: 1, output: 10}},
            whisper-1: {price: {audio_hour: 0.36, request: 0}},
            gpt-4o-transcribe: {price: {input: 2, input_audio: 6, output: 10}},
            dall-e-2: {price: {request: 20}},
            gpt-image-x: {price: {input: 5, input_image: 10, output: 40}},
            codestral: {price: {input: 1, output: 3}},
            rerank-x: {price: {request: 2}},
            "*embed*": {price: {input: 1}},
        }"""
        shared = f"keys: {KEY}, models: {prices}, {provider}"
        names = ("oa", "cohere", "gemini", "vertex", "bedrock", "ollama")
        clients = "" if client is None else f"clients: {{app: {{token: {TOKEN}, {client}}}}}"
        return f"""
providers:
  oa: {{dialect: openai, base_url: "{vendor.url}/v1", {shared}}}
  cohere: {{dialect: openai, base_url: "{vendor.url}/v2", {shared}}}
  gemini: {{vendor: gemini, base_url: "{vendor.url}", {shared}}}
  vertex: {{vendor: vertex, project: p1, region: global, base_url: "{vendor.url}", {shared}}}
  bedrock: {{vendor: bedrock, region: us-east-1, base_url: "{vendor.url}", {shared}}}
  ollama: {{vendor: ollama, base_url: "{vendor.url}", {shared}}}
  down: {{dialect: openai, base_url: "{down.url}/v1", {shared}}}
  official: {{vendor: openai, base_url: "{vendor.url}/v1", keys: {KEY}}}
defaults: {{retries: 0}}
routes:
  - {{model: our-voice, to: oa/tts-1}}
  - {{model: our-ears, to: oa/gpt-4o-transcribe}}
  - {{model: our-painter, to: oa/gpt-image-x}}
  - {{model: backed-voice, to: [down/tts-1, oa/tts-1], heartbeat: 1s}}
  - {{model: backed-ears, to: [down/gpt-4o-transcribe, oa/whisper-1]}}
  - {{model: backed-embed, to: [down/embed, bedrock/cohere.embed-v4:0], same_vectors: true}}
  - {{model: "omni-*", to: official}}
  - {{model: dall-e-2, to: oa}}
  - {{model: vectors, to: [gemini/gemini-embedding-2, oa/other]}}
{"".join(f'  - {{model: "{name}/*", to: {name}, strip_prefix: true}}' + chr(10) for name in names)}{rest}
{clients}
"""

    return config


@pytest.fixture
def start(start_proxy, config):
    return lambda **settings: start_proxy(config(**settings))


@pytest.fixture
def proxy(start):
    return start()


@pytest.fixture
def client(proxy, cleanup):
    return cleanup.enter_context(proxy.openai())
