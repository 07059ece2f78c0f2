"""What goes wrong in one exchange, or in the process's supplies, costs the other exchanges nothing."""

import json
import os
import resource
import socket
import sys

import pytest

from rawproxy.gateway.model.answer import Answer
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.relay.exchange import PathExchange, PathRelay
from rawproxy.gateway.relay.response import ResponseWriter
from rawproxy.net import connection, reactor
from rawproxy.net.address import Address
from rawproxy.wire.body import ChunkedBody
from tests.support.harness import HELLO, events, text_of
from tests.support.process import serve
from tests.support.raw import settle
from tests.support.vendor import DONE, LAST_CHUNK, Gate, chunk, finish, hang, head, stream, text, wait_until


def explode(*_, **__):
    raise ZeroDivisionError("a planted fault")


def open_stream(proxy, vendor):
    """Starts a stream, and returns a function that lets it finish and checks that it is whole."""
    gate = Gate()
    vendor.plays(stream(text("one"), gate, text("two"), finish(), DONE), stream(text("Hi"), finish(), DONE))
    running = events(proxy.stream())
    first = next(running)

    def assert_it_goes_on():
        gate.set()
        rest = list(running)
        assert (text_of([first, *rest]), rest[-1]["type"]) == ("onetwo", "done")

    return assert_it_goes_on


@pytest.mark.parametrize(
    ("path", "owner", "method"),
    [
        ("/v1/stream", ModelExchange, "on_body"),
        ("/v1/stream", Attempt, "on_connected"),
        ("/v1/stream", Attempt, "on_response"),
        ("/app", PathExchange, "start"),
        ("/app", PathExchange, "on_body"),
        ("/app", PathRelay, "on_connected"),
        ("/app", PathRelay, "on_response"),
    ],
)
def test_an_exception_before_the_head_is_a_500(proxy, vendor, backend, monkeypatch, caplog, path, owner, method):
    assert_it_goes_on = open_stream(proxy, vendor)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, explode)
        client = proxy.send("POST", path, {"model": "chat", "messages": HELLO})
        if (owner, method) == (PathRelay, "on_response"):
            backend.request()[0].answer()
        response = client.getresponse()
        assert (response.status, b"planted" in response.read(), proxy.record().code) == (500, False, "INTERNAL")
    assert "a planted fault" in caplog.text
    assert proxy.record().request_id in caplog.text
    assert_it_goes_on()
    wait_until(lambda: not proxy.running and not proxy.memory_used)


@pytest.mark.parametrize(("tick", "method"), [("never", "add_text"), ("always", "write")])
def test_an_exception_in_mid_relay_cuts_it(start, vendor, backend, dial, monkeypatch, tick, method):
    proxy = start(rest=f"defaults: {{flush: {{tick: {tick}, max_wait: 500ms}}}}")
    assert_it_goes_on = open_stream(proxy, vendor)
    client = dial(proxy).ask()
    upstream = backend.request()[0].send(head() + chunk(b"a"))
    client.head()
    client.chunk()
    settle(proxy)
    monkeypatch.setattr(ResponseWriter, method, explode)
    upstream.send(chunk(b"b") + b"1")  # The pump declines a read that ends inside a chunk's size.
    assert (client.rest(), proxy.record().code) == (b"", "INTERNAL")
    assert upstream.is_dropped()
    assert_it_goes_on()


def test_an_exception_in_an_alarm_ends_a_model_stream_with_an_error_event(proxy, vendor, monkeypatch):
    vendor.plays(stream(text("one"), hang))
    running = events(proxy.stream())
    next(running)
    monkeypatch.setattr(Answer, "on_alarm", explode)
    proxy.skip(16)
    assert [event["code"] for event in running] == ["INTERNAL"]
    wait_until(vendor.peers[0].closed.is_set)


@pytest.mark.parametrize("path", ["/app", "/v1/stream"])
def test_a_flood_gives_way_to_a_paced_stream_after_each_slice(proxy, vendor, backend, dial, monkeypatch, path):
    """Counted in bytes parsed ahead of the paced stream's own, since time would depend on the machine."""
    paced = dial(proxy).ask()
    paced_upstream = backend.request()[0].send(head(content_type="image/png"))
    paced.head()
    body = json.dumps({"model": "chat", "messages": HELLO})
    vendor.plays([head(), chunk(text("Hi")), Gate()])
    flooded = dial(proxy).ask("POST", path, f"Content-Length: {len(body)}").send(body)
    flooder = backend.request()[0].send(head()) if path == "/app" else vendor.wait_for_request().peer
    flooded.head()
    fed, feed = [], ChunkedBody.feed
    monkeypatch.setattr(ChunkedBody, "feed", lambda body, data: fed.append(data) or feed(body, data))
    monkeypatch.setattr(reactor, "TURN_S", 0)
    flood = b"".join(chunk(bytes([byte])) for byte in text("a")) * 1000

    def queue_both():
        flooder.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, len(flood))
        assert flooder.socket.send(flood, socket.MSG_DONTWAIT) > 4 * connection.READ_BYTES
        paced_upstream.send(chunk(b"paced"))

    proxy.call(queue_both)
    assert paced.chunk() == b"paced"
    assert sum(map(len, fed[: fed.index(chunk(b"paced"))])) <= connection.READ_BYTES
    paced_upstream.send(LAST_CHUNK)
    assert paced.chunks() == []


def test_a_low_descriptor_limit_gives_503s_and_then_service_again(tmp_path, config, vendor, dial):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    with serve(tmp_path, config, preexec_fn=lower_limit) as proxy:
        assert_it_goes_on = open_stream(proxy, vendor)
        crowd = [dial(Address("127.0.0.1", proxy.port)).send("GET /") for _ in range(200)]
        assert proxy.stream().status == 503
        assert_it_goes_on()
        for client in crowd:
            client.close()
        wait_until(lambda: proxy.stream().status == 200, "service to return")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lower the limit of a running process")
def test_with_no_descriptor_left_at_all_clients_still_get_a_503(tmp_path, config, vendor, dial):
    with serve(tmp_path, config) as proxy:
        assert_it_goes_on = open_stream(proxy, vendor)
        address = Address("127.0.0.1", proxy.port)
        admitted = dial(address).ask("GET", "/v1/models")
        admitted.message()
        before = resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE)
        taken = {int(name) for name in os.listdir(f"/proc/{proxy.pid}/fd")}
        lowest_free = min(set(range(len(taken) + 1)) - taken)
        resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE, (lowest_free, before[1]))
        assert [dial(address).head().status for _ in range(5)] == [503] * 5
        assert admitted.ask("GET", "/app").message()[0].status == 503
        assert_it_goes_on()
        resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE, before)
        wait_until(lambda: proxy.stream().status == 200, "service to return")
