"""Streams are whole and in order whether or not reads are batched, and across every change."""

import select
import socket
import ssl
import zlib

import pytest
import trustme

from rawproxy.http import batching
from rawproxy.http.batching import ReadMode
from rawproxy.process.workers.stream_sample import StreamSample
from rawproxy.wire.body import LAST_CHUNK
from tests.support.harness import events, text_of
from tests.support.vendor import DONE, chunk, cut_up, finish, frame, hang, head, sse, stream, text, wait_until

ALWAYS = "{flush: {tick: always}}"


def open_stream(proxy, vendor):
    """The client's events after the first, and the vendor's end of the connection."""
    vendor.plays([head(), chunk(text("<")), hang])
    received = events(proxy.stream())
    assert next(received)["content"] == "<"
    return received, vendor.requests[-1].peer


def on_the_tick(proxy):
    return proxy.batcher.on_the_tick


def test_the_tick_sends_all_that_came_as_one_event(start, vendor):
    proxy = start(ALWAYS)
    received, peer = open_stream(proxy, vendor)
    for _ in range(3):
        peer.send(b"".join(chunk(text(word)) for word in ["one, ", "two. ", "三", "四"]))
        assert next(received)["content"] == "one, two. 三四"
    peer.send(chunk(text(">") + finish() + DONE))
    assert [event["type"] for event in received] == ["delta", "done"]
    assert (proxy.record().events_in, on_the_tick(proxy)) == (16, 0)


def test_a_quiet_stream_leaves_the_tick_and_comes_back(start, vendor):
    proxy = start("{flush: {tick: always, max_wait: 200ms}}")
    received, peer = open_stream(proxy, vendor)
    for word in ["a", "b"]:
        wait_until(lambda: on_the_tick(proxy) == 1)
        wait_until(lambda: on_the_tick(proxy) == 0)
        peer.send(chunk(text(word)))
        assert next(received)["content"] == word


def start_pair(start_proxy, new_vendor, tmp_path, flush, secure):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    vendor = new_vendor(tls=context if secure else None)
    proxy = start_proxy(f"""
        providers: {{p: {{dialect: openai, base_url: "{vendor.url}", {"ca_file: ca.pem" if secure else ""}}}}}
        routes: [{{model: chat, to: p, flush: {flush}}}]
    """)
    return proxy, vendor


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("tick", ["always", "never"])
def test_order_holds_through_full_reads_cuts_and_other_events(start_proxy, new_vendor, tmp_path, tick, secure):
    proxy, vendor = start_pair(start_proxy, new_vendor, tmp_path, f"{{tick: {tick}, max_wait: 5ms}}", secure)
    sent = [("reasoning" if n % 97 == 0 else "content", f"{n}字") for n in range(1, 3000)]
    body = b"".join(chunk(frame({field: word})) for field, word in sent) + chunk(DONE)
    vendor.plays([head(), *cut_up(body, seed=1, pieces=40)])
    got = [(field, e[field]) for e in events(proxy.stream()) for field in ("content", "reasoning") if e.get(field)]
    assert [(field, char) for field, word in got for char in word] == [(f, c) for f, word in sent for c in word]


@pytest.mark.parametrize(
    ("ending", "code"),
    [(None, "TRUNCATED"), (chunk(sse({"error": "no"})), "UPSTREAM_ERROR"), (b"zz\r\n", "UPSTREAM_ERROR")],
)
def test_a_failure_on_the_tick_follows_its_text(start, vendor, ending, code):
    received, peer = open_stream(start(ALWAYS), vendor)
    peer.send(chunk(text("a")) + chunk(text("b")) + (ending or b""))
    if ending is None:
        vendor.close()
    rest = list(received)
    assert (text_of(rest), rest[-1]["code"]) == ("ab", code)


def test_off_never_ticks_and_merges_nothing(start, vendor):
    proxy = start("{flush: {mode: 'off', tick: always}}")
    received, peer = open_stream(proxy, vendor)
    for _ in range(3):
        peer.send(b"".join(chunk(text(word)) for word in "abcd"))
        assert [next(received)["content"] for _ in range(4)] == list("abcd")
        assert on_the_tick(proxy) == 0


def test_auto_ticks_only_when_many_streams_flow_fast(start, vendor, monkeypatch):
    monkeypatch.setattr(batching, "BUSY_STREAMS", 3)
    monkeypatch.setattr(batching, "CALM_STREAMS", 2)
    proxy = start("{flush: {max_wait: 5s}}")
    streams = [open_stream(proxy, vendor) for _ in range(4)]

    def burst(some):
        proxy.skip(16)
        for received, peer in some:
            peer.send(chunk(text("x") * 50))
            assert next(received)["content"] == "x" * 50
        return proxy.call(lambda: on_the_tick(proxy))

    assert burst(streams[:2]) == 0
    assert burst(streams[:3]) == 1  # the third makes it busy, and the others join when next judged


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("mode", ["coalesce", "smooth"])
def test_order_holds_when_the_client_falls_behind(start, vendor, mode, compressed):
    proxy = start(f"{{flush: {{mode: {mode}, tick: always, max_wait: 2ms, max_lag: 20ms}}}}")
    words = [f"{n}字" * 300 for n in range(4000)]
    pieces = [*map(text, words), DONE]
    if compressed:
        packer = zlib.compressobj(1)
        pieces = [packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH) for piece in pieces]
    vendor.plays(stream(*pieces, headers={"Content-Encoding": "deflate"} if compressed else {}))
    response = proxy.stream()
    wait_until(lambda: any(client.connection.blocked for client in proxy.connections), "backpressure")
    received = list(events(response))
    assert (text_of(received) == "".join(words), received[-1]["type"]) == (True, "done")
    assert (proxy.record().code, on_the_tick(proxy), proxy.batcher.fast_streams) == ("OK", 0, 0)


def modes(proxy):
    return proxy.call(lambda: [exchange.delivery.answer._flow.mode for exchange in proxy.exchanges])


def each_says(streams, word):
    for _, peer in streams:
        peer.send(chunk(text(word)))
    assert [next(received)["content"] for received, _ in streams] == [word] * len(streams)


@pytest.mark.parametrize("epoll", [True, False])
def test_slow_streams_are_polled_while_there_are_many(start, vendor, monkeypatch, epoll):
    if not epoll:
        monkeypatch.delattr(select, "epoll", raising=False)
    proxy = start()
    streams = [open_stream(proxy, vendor) for _ in range(batching.MANY_STREAMS)]
    for word in "abcde":
        proxy.skip(1)
        each_says(streams, word)
    assert set(modes(proxy)) == {ReadMode.POLLED}
    (polls,) = proxy.batcher.schedules.values()

    for received, peer in streams[1:]:
        peer.send(chunk(text("f")) + chunk(finish() + DONE) + LAST_CHUNK)
        assert [event["type"] for event in received] == ["delta", "done"]
    proxy.skip(2)
    each_says(streams[:1], "f")
    assert modes(proxy) == [ReadMode.ON_ARRIVAL]
    assert (proxy.record().events_in, proxy.record().writes_out) == (9, 8)
    wait_until(lambda: not proxy.batcher.schedules)
    with pytest.raises(ValueError, match="closed"):
        proxy.call(polls._poller.fileno)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("pieces", [1, 4000], ids=["a hang-up", "more than a read"])
def test_a_polled_stream_leaves_nothing_behind_a_read(start_proxy, new_vendor, tmp_path, secure, pieces):
    proxy, vendor = start_pair(start_proxy, new_vendor, tmp_path, "{}", secure)
    streams = [open_stream(proxy, vendor) for _ in range(batching.MANY_STREAMS)]
    proxy.skip(1)
    each_says(streams, "a")
    wait_until(lambda: set(modes(proxy)) == {ReadMode.POLLED})
    received, peer = streams[0]
    last = chunk(text("b" * pieces * 2))

    def all_between_two_polls():
        for at in range(pieces):  # over TLS, each is a record that is mostly overhead
            peer.send(last[at * len(last) // pieces : (at + 1) * len(last) // pieces])
        if pieces == 1:
            peer.socket.shutdown(socket.SHUT_RDWR)

    proxy.call(all_between_two_polls)
    assert next(received)["content"] == "b" * pieces * 2
    assert pieces > 1 or next(received)["code"] == "TRUNCATED"


@pytest.mark.parametrize("flush", ["{tick: never}", "off"])
def test_some_streams_are_always_read_on_arrival(start, vendor, flush):
    proxy = start(f"{{flush: {flush}}}")
    streams = [open_stream(proxy, vendor) for _ in range(batching.MANY_STREAMS)]
    for word in "abc":
        proxy.skip(1)
        each_says(streams, word)
    assert set(modes(proxy)) == {ReadMode.ON_ARRIVAL}


def test_a_pumped_stream_gets_no_heartbeat_and_no_timeout_until_it_is_silent(start, vendor):
    proxy = start("{flush: off, heartbeat: 150s, timeouts: {idle: 200s}}")
    vendor.plays([head(), chunk(text("<")), hang])
    response, lines = proxy.stream(), []
    for word in "abcdefgh":
        lines += [response.readline(), response.readline()]
        proxy.skip(100)
        vendor.requests[-1].peer.send(chunk(text(word)))
    assert all(b'"delta"' in line for line in lines[::2])
    assert (b'"h"' in response.readline(), response.readline()) == (True, b"\n")
    proxy.skip(151)
    assert b"keep-alive" in response.readline()
    proxy.skip(50)
    assert proxy.record().code == "TIMEOUT"
    assert proxy.record().longest_gap_s < 250


def test_a_report_tells_a_pumped_streams_silence_and_leaves_it_with_the_pump(start, vendor):
    proxy = start("{flush: off, heartbeat: 1h, timeouts: {idle: 1h}}")
    streams = [open_stream(proxy, vendor)]
    (exchange,) = proxy.exchanges

    def silence_s():
        paces = proxy.call(lambda: StreamSample(proxy.gateway).paces(proxy.timers.now()))
        assert exchange.delivery.answer._flow.lane is not None
        return max(pace.silence_s for pace in paces.values())

    for word in "abcdefgh":
        proxy.skip(100)
        each_says(streams, word)
    assert silence_s() < 50
    proxy.skip(100)
    assert 100 <= silence_s() < 150
