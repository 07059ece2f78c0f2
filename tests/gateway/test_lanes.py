"""Streams that the pump carries in a real gateway: over TLS, to a slow client, and up to each kind of ending."""

import contextlib
import json
import math
import re
import socket
import ssl
import sys

import pytest

from fuzz.pump import PUMPS
from rawproxy.http import batching
from rawproxy.net.options import reset_on_close
from rawproxy.net.tls import Tls
from rawproxy.pump import StreamStats
from rawproxy.pump.rebuild import LIBRARY
from tests.support import needs
from tests.support.harness import HELLO
from tests.support.raw import Backend, authority, dial, only_exchange  # noqa: F401
from tests.support.vendor import DONE, chunk, finish, text, wait_until
from tests.support.vendor import head as response_head

FLUSHES = {"on arrival": "off", "on the tick": "{tick: always, max_wait: 2ms}"}


class Pumped:
    """A stream on a model route or a path route, with TLS on both legs or neither, whose lane has been opened."""

    def __init__(self, start_proxy, cleanup, authority, dial, path, flush, secure):  # noqa: F811
        backend = Backend(cleanup, tls=authority.server() if secure else None)
        listen = f"listen: {{address: '127.0.0.1:0', tls: {authority.pair('127.0.0.1')}}}\n" if secure else ""
        trust = f", ca_file: '{authority.file}'" if secure else ""
        self.proxy = start_proxy(
            f"{listen}providers: {{p: {{dialect: openai, base_url: '{backend.url}'{trust}}}}}\n"
            f"routes: [{{model: m, to: p, flush: {flush}}}, {{path: /app, to: '{backend.url}', flush: {flush}{trust}}}]"
        )
        body = json.dumps({"model": "m", "messages": HELLO, "stream": True, "max_tokens": 9})
        self.client = dial(self.proxy, authority.client() if secure else None, small=True)
        self.client.ask("POST", path, f"Content-Length: {len(body)}").send(body)
        self.vendor = backend.request()[0].send(response_head() + chunk(text("a")))
        self.client.head()
        self.client.chunk()
        self.pass_some()

    def pass_some(self):
        for _ in range(4):
            self.vendor.send(chunk(text("b")))
            assert b'"b"' in self.client.chunk()
        wait_until(lambda: self.proxy.timers.lanes.count == 1, "a lane to open")


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def secure(request):
    return request.param


@pytest.fixture(params=FLUSHES)
def pumped(request, start_proxy, cleanup, authority, dial, secure, monkeypatch):  # noqa: F811
    # A stream would otherwise leave the tick, and lose its lane, whenever the test paused for a few milliseconds.
    monkeypatch.setattr(batching, "MAX_EMPTY_READS", math.inf)
    return lambda path: Pumped(start_proxy, cleanup, authority, dial, path, FLUSHES[request.param], secure)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/app"])
def test_a_client_that_falls_behind_loses_nothing_and_returns_to_the_pump(pumped, path):
    stream = pumped(path)
    connection = only_exchange(stream.proxy).downstream.connection
    connection.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    words = []
    while not connection.blocked:
        words.append(f"<{len(words)}>" + "字" * (4000 if len(words) % 3 else 300))
        stream.vendor.send(chunk(text(words[-1])))
        stream.proxy.call(lambda: None)
    stream.vendor.send(chunk(text("end")))
    received = b""
    while b"end" not in received[-200:]:
        received += stream.client.chunk()
    assert "".join(re.findall(r"<\d+>字+", received.decode())) == "".join(words)
    stream.pass_some()


@pytest.mark.parametrize("ending", ["proper", "close", "close_notify", "reset"])
def test_each_ending_follows_the_last_text_and_closes_the_lane(pumped, ending):
    stream = pumped("/v1/stream")
    sock = stream.vendor.socket

    def end_between_two_reads():
        stream.vendor.send(chunk(text("last")) + (chunk(finish() + DONE) if ending == "proper" else b""))
        if ending == "close_notify" and isinstance(sock, ssl.SSLSocket):
            sock.setblocking(False)
            with contextlib.suppress(ssl.SSLError):
                sock.unwrap()
        if ending == "reset":
            reset_on_close(sock)
        sock.close()

    stream.proxy.call(end_between_two_reads)
    *texts, last = stream.client.chunks()
    assert ending == "reset" or b"last" in b"".join([*texts, last])  # A reset may drop what the kernel still held.
    assert stream.proxy.record().code == ("OK" if ending == "proper" else "TRUNCATED")
    assert stream.proxy.timers.lanes.count == 0


def test_a_client_that_leaves_closes_the_lane_before_its_descriptor_can_be_reused(pumped):
    stream = pumped("/v1/chat/completions")
    stream.client.close()
    assert (stream.proxy.record().code, stream.proxy.timers.lanes.count) == ("CANCELLED", 0)
    assert stream.proxy.record().events_in == 5


def test_a_tls_record_may_be_cut_between_reads_or_be_forged(pumped, secure):
    stream = pumped("/v1/stream")
    if not secure:
        stream.vendor.send(b"zz\r\n")
    else:
        with socket.socket(fileno=socket.dup(stream.vendor.socket.fileno())) as raw:
            raw.sendall(b"\x17\x03\x03\x00\x20" + bytes(7))
            stream.proxy.skip(0)
            assert stream.proxy.records == []
            raw.sendall(bytes(25 + 100))  # What follows the record must not stay in the buffers that streams share.
    assert b'"error"' in stream.client.chunks()[-1]
    assert stream.proxy.timers.lanes.count == 0
    tls = stream.proxy.call(lambda: Tls(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)))
    assert stream.proxy.call(lambda: (tls.incoming.pending, tls.outgoing.pending)) == (0, 0)


@pytest.mark.parametrize("module", PUMPS, ids=["default", "twin"])
def test_the_pump_serves_any_number_of_lanes_and_keeps_no_reference(module):
    with contextlib.ExitStack() as cleanup:
        owner, stats, handed, lanes, vendors = object(), StreamStats(), [], [None] * 4096, []
        client, reader = map(cleanup.enter_context, socket.socketpair())
        client.setblocking(False)
        for _ in range(150):
            source, vendor = map(cleanup.enter_context, socket.socketpair())
            source.setblocking(False)
            lanes[source.fileno()] = module.Lane(owner, (source, None), (client, None), stats, 99, lines_per_event=1)
            vendors.append(vendor)
        descriptors = [at for at, lane in enumerate(lanes) if lane]
        pump = module.Pump(lanes, lambda unsent, leftovers, now: handed.extend(each[1:] for each in unsent + leftovers))
        references = sys.getrefcount(owner), sys.getrefcount(lanes[descriptors[0]])
        for vendor in vendors[2:]:
            vendor.send(chunk(b"a\n"))
        vendors[1].send(b"odd")
        assert pump.run([0, *descriptors, 5000], 1) == [0, 5000]
        assert (reader.recv(1 << 16), stats.frames, stats.writes) == (chunk(b"a\n") * 148, 148, 148)
        assert handed == [(b"", None), (b"odd", None)]
        assert references == (sys.getrefcount(owner), sys.getrefcount(lanes[descriptors[0]]))


def test_the_compiled_pump_refuses_a_lane_of_the_wrong_types():
    if not LIBRARY.exists():
        needs.missing("needs the compiled pump: install rawproxy with a C compiler")
    from rawproxy.pump import compiled

    wrong = [{"lines_per_event": 1, name: "a"} for name in ("kept", "chars", "forbidden", "client_program")]
    for options in {}, {"lines_per_event": -1}, {"template": 1}, *wrong:
        with socket.socket() as sock, pytest.raises((TypeError, ValueError, AttributeError)):
            compiled.Lane(None, (sock, None), (sock, None), compiled.StreamStats(), 1, **options)


@pytest.mark.parametrize("secure", [True])
def test_the_pump_sends_a_waiting_tls_reply_before_its_own_record(pumped):
    stream = pumped("/v1/stream")
    tls = only_exchange(stream.proxy).downstream.connection.socket_and_tls[1]

    def leave_a_reply():
        tls.engine.write(chunk(b": first\n\n"))  # This stands for an alert that OpenSSL writes while it reads.
        tls.empty_buffers()

    stream.proxy.call(leave_a_reply)
    stream.vendor.send(chunk(text("second")))
    assert stream.client.chunk() == b": first\n\n"
    assert b"second" in stream.client.chunk()
