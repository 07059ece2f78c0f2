"""What only looks like silence: an upload, text that waits for the tick, a tool call that is being gathered."""

import contextlib
import socket

import pytest

from rawproxy.net.timers import SPARE_STEPS, Timed
from tests.support.harness import HELLO, events
from tests.support.vendor import DONE, chunk, error, finish, frame, hang, head, sse, stream, text, usage, wait_until


def attempt_of(proxy):
    return wait_until(proxy.open_attempts)[0]


def arguments(piece, **start):
    return frame({"tool_calls": [{"index": 0, "function": {"arguments": piece, **start}}]})


@pytest.mark.parametrize("flush", ["{mode: 'off'}", "{tick: always}"])
def test_heartbeats_go_on_while_a_tool_call_is_gathered(start, vendor, flush):
    proxy = start(f"{{flush: {flush}}}")
    vendor.plays([head(), chunk(text("a") + arguments('{"x":"', name="f") + arguments("y") * 3), hang])
    response = proxy.stream()
    attempt, peer = attempt_of(proxy), vendor.requests[0].peer
    for _ in range(4):
        frames = proxy.call(lambda: attempt.reading.frames)
        peer.send(chunk(arguments("y")))
        wait_until(lambda frames=frames: attempt.reading.frames > frames)
        proxy.skip(5)
    peer.send(chunk(arguments('"}') + finish("tool_calls") + DONE))
    assert b"\n: keep-alive\n" in response.read()


@pytest.mark.parametrize(
    ("sequel", "field", "value"),
    [(usage(3, 4), "usage", {"input": 3, "output": 4}), (sse({"error": "no"}), "code", "UPSTREAM_ERROR")],
    ids=["usage", "error"],
)
def test_what_waits_for_the_tick_after_a_finish_is_read(start, vendor, sequel, field, value):
    proxy = start("{flush: {tick: always, max_wait: 10s}}")
    vendor.plays([head(), chunk(text("a")), hang])
    received = events(proxy.stream())
    attempt, peer = attempt_of(proxy), vendor.requests[0].peer

    def arrive(data):
        peer.send(chunk(data))
        wait_until(lambda: not attempt.upstream.connection.is_quiet())

    def finish_and_fall_silent():
        arrive(finish())
        attempt.upstream.catch_up()
        arrive(sequel + DONE)
        attempt._deadlines.on_alarm(proxy.timers.now() + 1.1)

    proxy.call(finish_and_fall_silent)
    assert list(received)[-1][field] == value


def test_first_byte_does_not_run_while_the_vendor_takes_a_large_request(start_proxy):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        proxy = start_proxy(f"""
            providers: {{p: {{dialect: openai, base_url: "http://127.0.0.1:{listener.getsockname()[1]}"}}}}
            routes: [{{model: chat, to: p, heartbeat: "off"}}]
        """)
        body = {"model": "chat", "messages": [{"role": "user", "content": "x" * 24_000_000}]}
        with contextlib.closing(proxy.send("POST", "/v1/stream", body)) as client, listener.accept()[0] as peer:
            upstream = attempt_of(proxy).upstream
            wait_until(lambda: upstream.connection and upstream.connection.blocked)
            for _ in range(2):
                unsent = proxy.call(lambda: upstream.unsent_bytes)
                while proxy.call(lambda: upstream.unsent_bytes) == unsent:
                    assert peer.recv(1 << 16)
                proxy.skip(10.1)
                assert not proxy.records
            wait_until(lambda: proxy.skip(10.1) and proxy.records, "a vendor that stops reading to time out")
            assert "timeouts.first_byte" in next(events(client.getresponse()))["content"]


def test_a_repeat_waits_as_long_as_the_vendor_asked(proxy, vendor):
    asked_at = []

    def note(peer):
        asked_at.append(proxy.timers.now())

    vendor.plays([note, *error(503, headers={"Retry-After": "2"})], [note, *stream(text("Hi"), DONE)])
    client = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO})
    vendor.wait_for_request()
    wait_until(lambda: len(asked_at) == 2 or not proxy.skip(0.1))
    assert list(events(client.getresponse()))[-1]["type"] == "done"
    assert asked_at[1] - asked_at[0] >= 2


def test_cleared_deadlines_do_not_pile_up(proxy):
    timers, kept, passing = proxy.timers, Timed(), Timed()

    def churn():
        timers.set_alarm(kept, timers.now() + 60)
        for second in range(5 * SPARE_STEPS):
            timers.set_alarm(passing, timers.now() + 3600 + second)
        return len(timers._steps)

    assert proxy.call(churn) < 2 * SPARE_STEPS
    proxy.skip(61)
    assert (kept in timers.alarmed, passing in timers.alarmed) == (False, True)
