"""The six timeouts and the heartbeat, on a clock that the tests move."""

import json
import socket

import pytest

from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, Gate, chunk, finish, hang, head, role, sse, stream, text, wait_until

PING = b": ping\n\n"


def ask(proxy, model="chat", path="/v1/stream"):
    return proxy.send("POST", path, {"model": model, "messages": HELLO})


def attempt_of(proxy):
    return wait_until(proxy.open_attempts)[0]


def feed(proxy, peer, data):
    """Sends a chunk, and waits until the gateway has read it."""
    attempt = attempt_of(proxy)
    before = attempt.reading.byte_at
    peer.send(chunk(data))
    wait_until(lambda: attempt.reading.byte_at != before)


@pytest.mark.parametrize("script", [[hang], [head(), hang]], ids=["nothing", "only-a-head"])
def test_the_next_target_answers_after_first_byte(proxy, vendor, backup, script):
    vendor.plays(script)
    client = ask(proxy, "pair")
    vendor.wait_for_request()
    proxy.skip(10.1)
    assert text_of(events(client.getresponse())) == "Hello"
    assert [attempt.code for attempt in proxy.record().attempts] == ["TIMEOUT", None]


def test_a_healthy_stream_may_pause_and_run_for_an_hour(proxy, vendor):
    vendor.plays([head(), chunk(text("0")), hang])
    response = ask(proxy).getresponse()
    peer = vendor.peers[0]
    for _ in range(130):
        proxy.skip(30)
        feed(proxy, peer, text("."))
    peer.send(chunk(finish() + DONE))
    received = list(events(response))
    assert (text_of(received), received[-1]["type"]) == ("0" + "." * 130, "done")
    assert proxy.record().duration_s > 3600
    assert 30 <= proxy.record().longest_gap_s < 60


@pytest.mark.parametrize(
    ("first", "then", "setting", "seconds"),
    [
        (None, None, "first_byte", 10),
        (role(), None, "idle", 60),
        (text("a"), None, "idle", 60),
        (role(), PING, "first_token", 600),
        (text("a"), PING, "stall", 600),
        (text("a"), text(""), "stall", 600),
    ],
)
def test_each_timeout_names_its_setting(start, vendor, first, then, setting, seconds):
    proxy = start("{heartbeat: off}")
    vendor.plays([head(), hang])
    client = ask(proxy)
    peer = vendor.wait_for_request().peer
    wait_until(lambda: attempt_of(proxy).upstream.body)
    if first:
        feed(proxy, peer, first)
    for _ in range(14):
        proxy.skip(seconds / 25)
        if then:
            feed(proxy, peer, then)
    assert not proxy.records
    while not proxy.records:
        proxy.skip(seconds / 25)
        if then and not proxy.records:
            feed(proxy, peer, then)
    last = list(events(client.getresponse()))[-1]
    assert last["code"] == "TIMEOUT"
    assert f"timeouts.{setting}" in last["content"]
    assert seconds <= proxy.record().duration_s < seconds * 1.5


def test_connect_covers_the_tls_handshake(start_proxy):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"https://127.0.0.1:{mute.getsockname()[1]}"
        proxy = start_proxy(
            f"providers: {{p: {{dialect: openai, base_url: '{url}'}}}}\nroutes: [{{model: chat, to: p}}]"
        )
        client = ask(proxy)
        with mute.accept()[0] as dialled:
            assert dialled.recv(1 << 16)
            proxy.skip(5.1)
            response = client.getresponse()
            assert (response.status, dialled.recv(1)) == (504, b"")
    assert "timeouts.connect" in next(events(response))["content"]


def test_response_replaces_the_stream_timeouts_for_a_whole_answer(proxy, vendor):
    vendor.plays([hang])
    client = ask(proxy, path="/v1/chat/completions")
    vendor.wait_for_request()
    proxy.skip(500)
    assert not proxy.records
    proxy.skip(101)
    response = client.getresponse()
    assert response.status == 504
    assert "timeouts.response" in json.load(response)["error"]["message"]


def test_the_next_target_can_take_over_after_a_heartbeat_has_sent_the_head(proxy, vendor):
    vendor.plays([head(), hang])
    client = ask(proxy, "pair")
    peer = vendor.wait_for_request().peer
    wait_until(lambda: attempt_of(proxy).upstream.body)
    feed(proxy, peer, role())
    proxy.skip(15.1)
    response = client.getresponse()
    assert (response.status, response.readline()[:1]) == (200, b":")
    peer.send(chunk(sse({"error": {"message": "no luck"}})))
    received = list(events(response))
    assert (text_of(received), received[-1]["target"]) == ("Hello", "second/two")


def test_heartbeats_fill_silences_between_events(proxy, vendor):
    gate = Gate()
    vendor.plays(stream(text("a") + text("b")[:20], gate, text("b")[20:], finish(), DONE))
    received = iter(proxy.openai().chat.completions.create(model="chat", messages=HELLO, stream=True))
    assert next(received).choices[0].delta.content == "a"
    proxy.skip(15.1)
    proxy.skip(15.1)
    gate.set()
    assert [piece.choices[0].delta.content for piece in received] == ["b", None]
    assert proxy.record().writes_out >= 4


def test_a_slow_client_is_not_held_against_the_vendor(start, vendor):
    proxy = start(rest="limits: {send_timeout: 1h}")
    piece = "x" * 60_000
    vendor.plays(stream(*[text(piece)] * 300, finish(), DONE))
    response = ask(proxy).getresponse()
    wait_until(
        lambda: proxy.skip(1800, only_if=lambda: attempt_of(proxy)._listener.exchange.downstream.connection.blocked),
        "backpressure",
    )
    received = list(events(response))
    assert (len(text_of(received)), received[-1]["type"]) == (300 * len(piece), "done")
