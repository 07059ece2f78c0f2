"""The boundary buffer and the flush timer on a path route, whether or not reads are batched."""

import gzip
import random
import time

import pytest

from rawproxy.http import batching
from tests.support.raw import settle
from tests.support.vendor import LAST_CHUNK, chunk, cut_up, wait_until

EVENTS = "".join(f"data: {word}\n\n" for word in ["你好，", "é😀", "世界"] * 4).encode()
HELD = "flush: {max_wait: 10s, tick: never}"  # so that the timer rings when the test moves the clock, and not before
batched_or_not = pytest.mark.parametrize("tick", ["always", "never"])


@pytest.fixture
def open_stream(backend, dial):
    def open_stream(proxy, kind="text/event-stream", *fields):
        client = dial(proxy).ask()
        upstream, _ = backend.request()
        upstream.send_head("HTTP/1.1 200 OK", f"Content-Type: {kind}", "Transfer-Encoding: chunked", *fields)
        client.response_head = client.head()  # it comes before any of the body
        return client, upstream

    return open_stream


@batched_or_not
def test_a_stream_written_a_byte_at_a_time_arrives_in_a_few_writes_of_whole_characters(start, open_stream, tick):
    proxy = start(f"flush: {{tick: {tick}}}")
    client, upstream = open_stream(proxy)
    began = time.monotonic()
    for byte in EVENTS:
        upstream.send(chunk(bytes([byte])))
        proxy.call(lambda: None)
    upstream.send(LAST_CHUNK)
    writes = client.chunks()
    assert "".join(write.decode() for write in writes) == EVENTS.decode()
    assert len(writes) <= 4 + (time.monotonic() - began) / 0.025
    assert proxy.record().code == "OK"


@pytest.mark.parametrize("flush", ["{tick: always, max_wait: 2ms}", "{tick: never, max_wait: 2ms}", "off", "smooth"])
@pytest.mark.parametrize("seed", range(3))
def test_order_and_characters_hold_through_any_cuts_and_changes_of_mode(start, open_stream, flush, seed):
    rng = random.Random(seed)
    text = "".join(rng.choices("a\né你😀", k=60_000))
    proxy = start(f"flush: {flush}")
    client, upstream = open_stream(proxy)
    head, tail = text.encode()[:3000], text.encode()[3000:]
    for piece in cut_up(head, seed, 60) + cut_up(tail, seed, 6):
        upstream.send(chunk(piece))
        time.sleep(rng.choice([0, 0, 0.001, 0.01]))  # varies the batches; nothing depends on its length
    upstream.send(LAST_CHUNK)
    assert "".join(write.decode() for write in client.chunks()) == text


@batched_or_not
@pytest.mark.parametrize("kind", ["text/event-stream", "application/octet-stream"])
def test_invalid_utf8_and_binary_pass_unchanged(start, open_stream, tick, kind):
    data = random.Random(2).randbytes(5000) + b"\xf0\x9f"
    client, upstream = open_stream(start(f"flush: {{tick: {tick}}}"), kind)
    for piece in cut_up(data, 2, 40):
        upstream.send(chunk(piece))
    upstream.send(LAST_CHUNK)
    assert b"".join(client.chunks()) == data


@pytest.mark.parametrize(
    "kind", ["text/event-stream", "application/x-ndjson", 'Text/Plain; charset="UTF-8"', "application/json"]
)
def test_text_goes_at_once_after_a_pause_and_otherwise_waits_for_the_timer(start, open_stream, kind):
    proxy = start(HELD)
    client, upstream = open_stream(proxy, kind)
    upstream.send(chunk(b"first"))
    assert client.chunk() == b"first"
    for piece in (b"a", b"b\xe4"):
        upstream.send(chunk(piece))
        settle(proxy)
    assert client.is_quiet()
    proxy.skip(10.1)
    assert client.chunk() == b"ab"
    proxy.skip(10.1)
    upstream.send(chunk(b"\xbd\xa0"))
    settle(proxy)
    assert not client.is_quiet()
    assert client.chunk() == "你".encode()


def test_neither_the_end_nor_a_large_piece_waits_for_the_timer(start, open_stream):
    proxy = start(HELD)
    client, upstream = open_stream(proxy)
    for piece in (b"first", b"a" * 17_000):
        upstream.send(chunk(piece))
        settle(proxy)
        assert not client.is_quiet()
        assert client.chunk() == piece
    upstream.send(chunk(b"last") + LAST_CHUNK)
    assert client.chunks() == [b"last"]
    assert proxy.record().duration_s < 10


@pytest.mark.parametrize(
    "header", [["image/png"], ["text/plain; charset=latin-1"], ["text/event-stream", "Content-Encoding: gzip"]]
)
def test_everything_else_passes_at_once(start, open_stream, header):
    proxy = start(HELD)
    client, upstream = open_stream(proxy, *header)
    for piece in (gzip.compress(b"a"), b"\xe4", b"\xf0\x9f"):
        upstream.send(chunk(piece))
        assert client.chunk() == piece


def test_off_keeps_characters_whole_and_holds_nothing_else(start, open_stream):
    proxy = start("flush: {mode: off, max_wait: 10s, tick: always}")
    client, upstream = open_stream(proxy)
    for sent, written in ((b"a\xe4", b"a"), (b"\xbd\xa0", "你".encode()), (b"b", b"b")):
        upstream.send(chunk(sent))
        settle(proxy)
        assert not client.is_quiet()
        assert client.chunk() == written


def test_an_event_stream_gets_the_headers_that_keep_hops_from_buffering(proxy, open_stream):
    client, _ = open_stream(proxy, "text/event-stream", "X-Accel-Buffering: yes", "Cache-Control: no-store")
    head = client.response_head
    assert (head.get("x-accel-buffering"), head.get("cache-control")) == ("no", "no-store, no-cache")
    assert open_stream(proxy, "text/plain")[0].response_head.get("cache-control") is None


def test_auto_ticks_when_many_streams_are_fast_even_if_events_share_a_write(start, open_stream, monkeypatch):
    monkeypatch.setattr(batching, "BUSY_STREAMS", 2)
    monkeypatch.setattr(batching, "CALM_STREAMS", 1)
    proxy = start("flush: {max_wait: 10s}")
    streams = [open_stream(proxy) for _ in range(2)]

    def each_sends(events):
        proxy.skip(31)
        for client, upstream in streams:
            upstream.send(chunk(b"data: a\n\n" * events))
            client.chunk()
        settle(proxy)

    for events in (1, 1, 2):
        each_sends(events)
        assert proxy.batcher.on_the_tick == 0
    each_sends(10)
    wait_until(lambda: proxy.batcher.on_the_tick == 1)
