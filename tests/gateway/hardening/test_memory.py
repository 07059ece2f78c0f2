"""limits.bodies counts requests and answers in every form, and large ones are worked on away from the loop."""

import json
import os
import signal

import pytest

from rawproxy.gateway import work
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.jsonio import outline
from rawproxy.llm.sizes import check_large_event
from rawproxy.net.connection import BULK_BYTES
from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, Gate, finish, frame, hang, stream, text, wait_until

KIB, MIB = 1024, 1024 * 1024
MANY = [{"role": ("user", "assistant")[at % 2], "content": f"turn {at}"} for at in range(2001)]


def message(messages, **more):
    return {"model": "chat", "max_tokens": 9, "messages": messages, **more}


def document(body):
    return [b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)]


def ask_for_embeddings(dial, proxy):
    body = '{"model":"chat","input":"Hi"}'
    return dial(proxy, small=True).ask("POST", "/v1/embeddings", f"Content-Length: {len(body)}").send(body)


def child_of(proxy):
    return proxy.child_process


def test_a_lone_body_fits_with_its_translation(start):
    proxy = start("body: 100KiB, bodies: 100KiB")
    response = proxy.request("POST", "/v1/messages", message([{"role": "user", "content": "a" * 90 * KIB}]))
    assert json.load(response)["content"][0]["text"] == "Hello"
    wait_until(lambda: proxy.memory_used == 0)


def test_a_translation_counts_beside_its_body(start, vendor):
    proxy, body = start("bodies: 250KiB"), message([{"role": "user", "content": "a" * 100 * KIB}])
    vendor.plays([hang])
    with_the_vendor = proxy.send("POST", "/v1/messages", body)
    vendor.wait_for_request()
    response = proxy.request("POST", "/v1/messages", body)
    assert (response.status, b"limits.bodies" in response.read(), len(vendor.requests)) == (503, True, 1)
    with_the_vendor.close()
    wait_until(lambda: proxy.memory_used == 0)


def test_whole_answers_wait_for_room_and_none_is_lost(start, vendor, dial):
    proxy, body = start("body: 13MiB, bodies: 13MiB"), b'{"data":"%b"}' % (b"a" * 12 * MIB)
    vendor.plays(document(body))
    clients = [ask_for_embeddings(dial, proxy) for _ in range(3)]
    memory = proxy.memory
    wait_until(lambda: memory.ready.paused and not all(client.is_quiet() for client in clients))
    assert memory.used < 13 * MIB + len(body) + len(clients) * BULK_BYTES  # Each is paused only after a read.
    proxy.skip(30)
    while clients:
        ready = wait_until(lambda: [client for client in clients if not client.is_quiet()])[0]
        assert ready.message()[1] == body
        clients.remove(ready)
    wait_until(lambda: memory.used == 0)


def test_unread_copies_of_a_stored_response_do_not_pile_up(start_proxy, vendor, dial):
    proxy = start_proxy(f"""
        providers: {{one: {{base_url: '{vendor.url}/v1'}}}}
        routes: [{{model: chat, to: one}}]
        limits: {{bodies: 48MiB}}
    """)
    long_answer = stream(*[text("word " * 2000)] * 600, finish(), DONE)
    vendor.plays(long_answer, stream(text("Hi"), finish(), DONE))
    stored = json.load(proxy.request("POST", "/v1/responses", {"model": "chat", "input": "Hi"}))
    path, clients = f"/v1/responses/{stored['id']}", []
    # The kernel takes some of each answer, so the number of clients that it takes to fill the limit varies.
    while proxy.record(len(clients) + 1).status == 200:
        assert len(clients) < 60
        clients.append(dial(proxy, small=True).ask("GET", path))
    assert b"limits.bodies" in clients.pop().message()[1]
    assert proxy.memory_used < 54 * MIB
    assert text_of(events(proxy.stream())) == "Hi"
    assert all(json.loads(client.message()[1]) == stored for client in clients)
    wait_until(lambda: proxy.memory_used == 0)
    assert json.load(proxy.request("GET", path)) == stored


def test_a_large_event_counts_until_its_client_has_taken_it(proxy, vendor, dial):
    vendor.plays(stream(text("Hi"), frame({"images": ["a" * 12 * MIB]}), finish(), DONE))
    body = json.dumps(message(HELLO, stream=True))
    client = dial(proxy, small=True).ask("POST", "/v1/chat/completions", f"Content-Length: {len(body)}").send(body)
    wait_until(lambda: proxy.memory_in_send_buffers > MIB)
    assert client.message()[1].count(b"a") > 12 * MIB
    wait_until(lambda: proxy.memory_used == 0)


@pytest.mark.parametrize(
    ("event", "words"),
    [
        (b'data: {"x":[%b[]]}\n\n' % (b"[]," * 200_000), "JSON values"),
        (text("word " * MIB), "bytes of text"),
        (text("a" * 3 * MIB), "bytes of text"),
    ],
    ids=["values", "words", "text that looks like media"],
)
def test_an_event_that_would_hold_the_loop_is_refused(proxy, vendor, event, words):
    vendor.plays(stream(text("Hi"), event, finish(), DONE))
    last = list(events(proxy.stream()))[-1]
    assert (last["code"], words in last["content"], "limits.event" in last["content"]) == ("UPSTREAM_ERROR", True, True)


@pytest.mark.parametrize("wide", ["😀", r"\ud83d\ude00", r"\uD83D\uDE00"])
@pytest.mark.parametrize("at", [0, MIB, 3 * MIB])
def test_a_wide_string_is_refused_unparsed_though_the_rest_of_it_looks_like_media(wide, at):
    letters = "a" * 3 * MIB
    with pytest.raises(Refused, match="bytes of text"):
        check_large_event(f'{{"caption":"{wide}","x":"{letters[:at]}{wide}{letters[at:]}"}}'.encode(), 16 * MIB)
    check_large_event(f'{{"caption":"{wide}","x":"{letters}","more":"{wide}"}}'.encode(), 16 * MIB)


@pytest.mark.parametrize("role", [{}, {"role": "assistant"}], ids=["as it came", "repaired"])
def test_an_image_is_relayed_whole_between_its_neighbours(proxy, vendor, dial, role):
    image = {"images": ["a" * 3 * MIB]}
    chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": image | role}]}
    vendor.plays(stream(text("Hi"), b"data: %b\n\n" % json.dumps(chunk).encode(), text("!"), finish(), DONE))
    body = json.dumps(message(HELLO, stream=True))
    client = dial(proxy).ask("POST", "/v1/chat/completions", f"Content-Length: {len(body)}").send(body)
    *frames, done, _ = client.message()[1].split(b"\n\n")
    deltas = [json.loads(frame.removeprefix(b"data: "))["choices"][0]["delta"] for frame in frames]
    assert (deltas[0]["content"], deltas[1], deltas[2]["content"], done) == ("Hi", image, "!", b"data: [DONE]")


@pytest.mark.parametrize("lead", [b"", b"event: a\0b\n", b"data: \n"], ids=["plain", "odd name", "two lines"])
def test_an_image_is_not_joined_to_the_end_that_comes_with_it(proxy, vendor, dial, lead):
    chunk = {"id": "c1", "created": 1, "model": "m"}
    chunk |= {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"images": ["a" * 3 * MIB]}}]}
    event = b"%bdata: %b\n\n" % (lead, json.dumps(chunk).encode())
    vendor.plays(stream(text("Hi"), event + finish() + DONE))
    body = json.dumps(message(HELLO, stream=True))
    client = dial(proxy).ask("POST", "/v1/chat/completions", f"Content-Length: {len(body)}").send(body)
    assert client.message()[1].count(event.removeprefix(b"data: \n")) == 1  # An empty first line is not sent on.
    assert proxy.record().writes_out >= 3


def test_an_answer_of_very_many_values_is_read_in_outline():
    data = b'{"data":[%b0],"usage":{"total_tokens":7},"x":"\\ud83d"}' % (b"[]," * MIB)
    assert outline(data, 1000).keys() == {"usage", "x"}
    with pytest.raises(ValueError):
        outline(data[:-1], 1000)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/stream", "/v1/chat/completions"])
def test_the_child_process_writes_what_the_loop_would(proxy, vendor, monkeypatch, path):
    body = message([*MANY[:9], {"role": "user", "content": "\ud83d" + "😀" * 9 * KIB}], stream=True)
    here = proxy.request("POST", path, body, {"X-Request-Id": "same"})
    assert (here.status, b"Hello" in here.read(), child_of(proxy)) == (200, True, None)
    monkeypatch.setattr(work, "MAX_INLINE_BYTES", 0)
    there = proxy.request("POST", path, body, {"X-Request-Id": "same"})
    assert (there.status, b"Hello" in there.read(), child_of(proxy) is not None) == (200, True, True)
    assert vendor.requests[0].body == vendor.requests[1].body


def test_only_a_translation_of_many_messages_needs_the_child(proxy, vendor):
    assert text_of(events(proxy.stream(messages=MANY))) == "Hello"
    assert child_of(proxy) is None
    assert proxy.request("POST", "/v1/messages", message(MANY)).status == 200
    assert child_of(proxy) is not None
    assert json.loads(vendor.requests[1].body)["messages"] == MANY
    refused = proxy.request("POST", "/v1/messages", message([*MANY, {"role": "nobody", "content": "Hi"}]))
    assert (refused.status, b"messages[2001].role" in refused.read()) == (400, True)


def test_a_child_that_dies_is_replaced_and_an_idle_one_ends(proxy, caplog):
    assert proxy.request("POST", "/v1/messages", message(MANY)).status == 200
    os.kill(child_of(proxy).pid, signal.SIGKILL)
    assert [proxy.request("POST", "/v1/messages", message(MANY)).status for _ in range(2)] == [200, 200]
    assert caplog.text.count("child process") == 1
    child = child_of(proxy)
    proxy.skip(61)
    wait_until(lambda: child.returncode is not None)


def test_our_own_stall_is_not_blamed_on_the_vendor(start, vendor):
    proxy, gate = start(rest="defaults: {retries: 0}"), Gate()
    vendor.plays([gate, *stream(text("Hi"), finish(), DONE)])
    client = proxy.send("POST", "/v1/stream", message(HELLO))
    vendor.wait_for_request()
    proxy.call(lambda: setattr(proxy.timers, "stalled_s", 30))
    proxy.skip(11)
    gate.set()
    assert text_of(events(client.getresponse())) == "Hi"


@pytest.mark.parametrize("where", ["path", "method"])
def test_a_token_is_redacted_before_the_log_shortens_it(start, dial, where):
    token = "tok-" + "s3cr3t" * 8
    proxy = start(rest=f"clients: {{web: {{token: {token}}}}}")
    dial(proxy).ask(*(("GET", f"/../{'a' * 227}/{token}") if where == "path" else (token, "/v1/models")))
    logged = getattr(proxy.record(), where)
    assert ("s3cr3t" in logged, "[redacted]" in logged) == (False, True)
