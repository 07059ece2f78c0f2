"""When limits.bodies is short, one client's load costs no other client its answer."""

import json

import pytest

from tests.support.harness import events, text_of
from tests.support.vendor import DONE, Gate, finish, hang, hang_up, stream, text, wait_until, whole

KIB = 1024


@pytest.fixture
def idle(new_vendor):
    return new_vendor()


@pytest.fixture
def start(start_proxy, vendor, idle):
    def start(priority=0, provider="", route="", tick="never"):
        return start_proxy(f"""
            providers:
              busy: {{base_url: '{vendor.url}/v1', {provider}}}
              idle: {{base_url: '{idle.url}/v1'}}
            routes: [{{model: busy, to: busy, {route}}}, {{model: idle, to: idle}}]
            clients: {{flood: {{token: flood-token, priority: {priority}}}, other: {{token: other-token}}}}
            limits: {{bodies: 2MiB}}
            defaults: {{flush: {{tick: {tick}}}}}
        """)

    return start


def send(proxy, client, model, size=0, path="/v1/stream", **fields):
    prompt = "a " * (size // 2) or "Hi"
    fields |= {"input": prompt} if path.endswith(("responses", "embeddings")) else {"messages": [user(prompt)]}
    return proxy.send("POST", path, {"model": model, **fields}, {"Authorization": f"Bearer {client}-token"})


def user(content):
    return {"role": "user", "content": content}


def flood(proxy, count, size, has_arrived):
    """Sends requests one after another, until each is either held or refused."""
    connections = []
    for sent in range(1, count + 1):
        connections.append(send(proxy, "flood", "busy", size))
        wait_until(lambda: has_arrived() + len(proxy.records) >= sent)  # noqa: B023
    return connections


@pytest.mark.parametrize(("priority", "size"), [(-1, 400 * KIB), (0, 400 * KIB), (1, 100 * KIB)])
def test_a_queue_full_of_prompts_keeps_no_other_client_out(start, vendor, priority, size):
    vendor.plays([hang])
    proxy = start(priority, "max_streams: 1")
    connections = flood(proxy, 24, 100 * KIB, lambda: proxy.queued() + len(vendor.requests))
    assert {record.status for record in proxy.records} == {503}
    assert text_of(events(send(proxy, "other", "idle", size).getresponse())) == "Hello"
    for connection in connections:
        connection.close()
    wait_until(lambda: proxy.memory_used == 0)
    assert proxy.memory.droppable == 0


def test_a_flood_does_not_push_another_clients_request_out_of_the_queue(start, vendor):
    gate = Gate()
    vendor.plays([gate, *stream(text("Hi"), finish(), DONE)])
    proxy = start(provider="max_streams: 1")
    running = send(proxy, "other", "busy")
    vendor.wait_for_request()
    waiting = send(proxy, "other", "busy", 100 * KIB)
    wait_until(proxy.queued)
    connections = flood(proxy, 24, 100 * KIB, lambda: proxy.queued() - 1)
    for connection in connections:
        connection.close()
    gate.set()
    assert [text_of(events(each.getresponse())) for each in (running, waiting)] == ["Hi", "Hi"]


def test_running_requests_leave_room_for_another_client(start, vendor):
    vendor.plays([hang])
    proxy = start()
    connections = flood(proxy, 44, 50 * KIB, lambda: len(vendor.requests))
    assert proxy.records
    assert text_of(events(send(proxy, "other", "idle", 100 * KIB).getresponse())) == "Hello"
    assert len(connections) == 44


def test_prompts_kept_for_resume_are_given_up_and_their_streams_go_on(start, vendor):
    gate = Gate()
    vendor.plays(stream(text("One"), gate, hang_up), stream(text("One"), gate, text(" two"), finish(), DONE))
    proxy = start(provider="models: {'*': {continuation: prefill}}", route="resume: true")
    responses = [send(proxy, "flood", "busy", size * KIB).getresponse() for size in (500, *[300] * 8)]
    assert proxy.memory_used <= 2048 * KIB
    gate.set()
    *said, last = events(responses.pop(0))
    assert (text_of(said), last["code"]) == ("One", "TRUNCATED")  # The largest prompt went first.
    assert [text_of(events(response)) for response in responses] == ["One two"] * 8
    wait_until(lambda: proxy.memory_used == 0)


def test_a_ready_answer_does_not_wait_for_one_that_is_being_generated(start, vendor, idle):
    vendor.plays(stream(*[text("word " * 2000)] * 220, hang))
    vectors = {"data": [{"embedding": [0.123456789] * 60_000}]}
    idle.plays(whole(vectors))
    proxy = start()
    slow = send(proxy, "flood", "busy", path="/v1/messages", max_tokens=9)
    wait_until(lambda: proxy.memory.generating.overdrawn and proxy.memory_used > 2048 * KIB)
    assert json.load(send(proxy, "flood", "idle", path="/v1/embeddings").getresponse()) == vectors
    slow.close()
    wait_until(lambda: proxy.memory_used == 0)


@pytest.mark.parametrize("tick", ["never", "always"])
def test_the_text_that_a_responses_stream_keeps_is_counted(start, vendor, tick):
    gate = Gate()
    vendor.plays(stream(*[text("word " * 200)] * 300, gate, finish(), DONE))
    proxy = start(tick=tick)
    frames = events(send(proxy, "other", "busy", path="/v1/responses", stream=True, store=False).getresponse())
    said = 0
    while said < 300_000:
        said += len(next(frames).get("delta", ""))
    wait_until(lambda: proxy.memory_used > 250_000)
    gate.set()
    assert list(frames)[-1]["type"] == "response.completed"
    wait_until(lambda: proxy.memory_used == 0)


@pytest.mark.parametrize("query", ["?alt=sse", ""])
def test_the_arguments_that_a_gemini_stream_holds_back_are_counted(start, vendor, query):
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "save", "arguments": '{"text": "'}}
    more = {"index": 0, "function": {"arguments": "word " * 200}}
    frames = [{"choices": [{"index": 0, "delta": {"tool_calls": [each]}}]} for each in [call, *[more] * 400]]
    vendor.plays(stream(text("Hi"), *(f"data: {json.dumps(frame)}\n\n".encode() for frame in frames), hang))
    proxy = start()
    body = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
    path = f"/v1beta/models/busy:streamGenerateContent{query}"
    client = proxy.send("POST", path, body, {"x-goog-api-key": "other-token"})
    wait_until(lambda: proxy.memory_used > 250_000)
    client.close()
    wait_until(lambda: proxy.memory_used == 0)
