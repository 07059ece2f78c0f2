"""A real model behind a real server, through every endpoint. Not collected by default: run `make real-model`."""

import contextlib
import json
import os
import socket
import subprocess
import time
import types

import openai
import pytest

from bench.ports import free_port
from tests.gateway.dialects.clients import CLIENTS
from tests.support import needs
from tests.support.vendor import chunk, hang_up, head, text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Name three colours of the rainbow."
MESSAGES = [{"role": "user", "content": PROMPT}]
LIMIT = 16
STARTUP_S = 600
FIELDS = {
    "unified": {"messages": MESSAGES, "max_tokens": LIMIT, "temperature": 0},
    "chat": {"messages": MESSAGES, "max_tokens": LIMIT, "temperature": 0},
    "messages": {"messages": MESSAGES, "max_tokens": LIMIT, "extra_body": {"temperature": 0}},
    "responses": {"input": PROMPT, "max_output_tokens": LIMIT, "temperature": 0},
}
# The server has no switch for continuing a turn, but it takes a template, and this one leaves an assistant's turn open.
OPEN_ENDED_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}"
    "{% if not loop.last or each.role != 'assistant' %}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if messages[-1].role != 'assistant' %}<|im_start|>assistant\n{% endif %}"
)

# This is taken before a fixture replaces the system's authorities, which the model's download needs. It has one thread,
# since on a busy machine threads that wait for each other make it many times slower.
SERVER_ENVIRON = {"OMP_NUM_THREADS": "1", **os.environ}

pytestmark = pytest.mark.timeout(2 * STARTUP_S)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = os.environ.get("RAWPROXY_TRANSFORMERS") or needs.missing("set RAWPROXY_TRANSFORMERS to the program")
    port = free_port()
    log = tmp_path_factory.mktemp("model") / "server.log"
    with log.open("wb") as output:
        command = [program, "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=SERVER_ENVIRON)
    try:
        deadline = time.monotonic() + STARTUP_S
        while not is_listening(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        url = f"http://127.0.0.1:{port}/v1"
        yield types.SimpleNamespace(url=url, direct=direct_answers(url))
    finally:
        process.kill()
        process.wait()


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def direct_answers(url):
    with openai.OpenAI(base_url=url, api_key="unused") as client:
        chunks = client.chat.completions.create(model=MODEL, stream=True, **FIELDS["chat"])
        by_chat = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        events = client.responses.create(model=MODEL, stream=True, **FIELDS["responses"])
        by_responses = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    return {"openai": by_chat, "responses": by_responses}


@pytest.mark.parametrize(
    ("client", "stream"),
    [(name, stream) for name in CLIENTS for stream in (True, False) if stream or name != "unified"],
)
@pytest.mark.parametrize("dialect", ["openai", "responses"])
def test_a_greedy_answer_equals_the_direct_one(server, start_proxy, dialect, client, stream):
    proxy = start_proxy(f"""
        providers: {{local: {{dialect: {dialect}, base_url: "{server.url}"}}}}
        routes: [{{model: small, to: local/{MODEL}}}]
        defaults: {{timeouts: {{first_byte: 5m, idle: 5m}}}}
    """)

    seen = CLIENTS[client](proxy, "small", stream=stream, **FIELDS[client])

    assert seen.code is None, seen.message
    assert len(seen.text) > 10
    assert seen.text == server.direct[dialect]
    assert seen.usage[0] > 0 < seen.usage[1] <= LIMIT


@pytest.mark.parametrize("client", CLIENTS)
def test_a_greedy_answer_that_is_cut_goes_on_as_the_server_itself_continues_it(server, start_proxy, vendor, client):
    body = {"chat_template_kwargs": {"chat_template": OPEN_ENDED_TEMPLATE}}
    local = {"base_url": server.url, "body": body, "models": {"*": {"continuation": "prefill"}}}
    proxy = start_proxy(f"""
        providers: {{local: {json.dumps(local)}, breaks: {{base_url: "{vendor.url}"}}}}
        routes: [{{model: whole, to: local/{MODEL}}}, {{model: cut, to: [breaks, local/{MODEL}], resume: true}}]
        defaults: {{timeouts: {{first_byte: 5m, idle: 5m}}}}
    """)
    whole = CLIENTS[client](proxy, "whole", **FIELDS[client]).text
    start = " ".join(whole.split(" ")[:3]) + " "
    vendor.plays([head(), chunk(text(start)), hang_up])

    seen = CLIENTS[client](proxy, "cut", **FIELDS[client])

    assert seen.code is None, seen.message
    # The uncut answer is no guide: a prompt is computed in one batch, which rounds differently from token by token.
    messages = [*MESSAGES, {"role": "assistant", "content": start.rstrip()}]
    with openai.OpenAI(base_url=server.url, api_key="unused") as direct:
        fields = FIELDS["chat"] | {"messages": messages}
        chunks = direct.chat.completions.create(model=MODEL, stream=True, extra_body=body, **fields)
        rest = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    expected = start + rest.removeprefix(" ")
    shorter, longer = sorted([seen.text, expected], key=len)  # The tokens before the cut are only estimated.
    assert longer.startswith(shorter)
    assert len(shorter) > len(start) + 10
