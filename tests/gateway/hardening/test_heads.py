"""Requests that h11 lets through or refuses, on a path route and a model route alike."""

import json

import pytest

from tests.support.harness import HELLO
from tests.support.raw import only_exchange, settle
from tests.support.vendor import DONE, Gate, finish, stream, text, wait_until

BODY = json.dumps({"model": "chat", "messages": HELLO})
LENGTH = f"Content-Length: {len(BODY)}"
CHUNKED = "Transfer-Encoding: chunked"
SECRET = "sk-not-for-logs"
SECOND_REQUEST = "GET /second HTTP/1.1\r\nHost: localhost\r\n\r\n"

on_both_routes = pytest.mark.parametrize("path", ["/app", "/v1/stream"])


def post(*fields, line="POST PATH HTTP/1.1", host="Host: localhost", body=""):
    return "\r\n".join([line, *filter(None, [host]), f"X-Key: {SECRET}", *fields, "", body])


REFUSED = {
    "both lengths": (400, post("Content-Length: 5", CHUNKED, body="0\r\n\r\n")),
    "lengths that differ": (400, post("Content-Length: 1", "Content-Length: 2")),
    "a list of lengths that differ": (400, post("Content-Length: 1, 2")),
    "a signed length": (400, post("Content-Length: +1")),
    "a length of 20 digits": (413, post("Content-Length: " + "9" * 20)),
    "a length of 5000 digits": (400, post("Content-Length: " + "9" * 5000)),
    "another coding": (501, post("Transfer-Encoding: gzip, chunked")),
    "chunked twice": (501, post(CHUNKED, CHUNKED)),
    "chunks in HTTP/1.0": (400, post(CHUNKED, line="POST PATH HTTP/1.0", body="0\r\n\r\n")),
    "a size with 0x": (400, post(CHUNKED, body="0x1\r\na\r\n0\r\n\r\n")),
    "a size with an underscore": (400, post(CHUNKED, body="0_1\r\na\r\n0\r\n\r\n")),
    "a negative size": (400, post(CHUNKED, body="-1\r\na\r\n0\r\n\r\n")),
    "a size that overflows": (400, post(CHUNKED, body="1" + "0" * 16 + "\r\n\r\n")),
    "a bare LF after a size": (400, post(CHUNKED, body="1\na\r\n0\r\n\r\n")),
    "a chunk longer than its size": (400, post(CHUNKED, body="1\r\nab\r\n0\r\n\r\n")),
    "a space before a colon": (400, post(f"Authorization : {SECRET}")),
    "a bare CR": (400, post(f"A: {SECRET}\rB: c")),
    "a bare CR after a run of spaces": (400, post("A:" + " " * 60_000 + "\rb")),
    "a bare CR before the request": (400, "\r" + post()),
    "a NUL": (400, post(f"A: {SECRET}\0")),
    "an escape byte": (400, post("A: \x1b[2J")),
    "no Host": (400, post(host="")),
    "two Hosts": (400, post("Host: other")),
    "an odd Host": (400, post(host="Host: a/b@c")),
    "a target that is no path": (400, post(line="POST app HTTP/1.1")),
    "a fragment": (400, post(line="POST PATH#a HTTP/1.1")),
    "a dot segment": (400, post("Connection: close", line="POST /a/..PATH HTTP/1.1")),
    "two empty lines first": (400, "\r\n\r\n" + post()),
    "100 KB of head in one read": (431, post("A: " + "a" * 100_000)),
    "101 fields": (431, post(*["A: b"] * 99)),
    "HTTP/2.0": (505, post(line="POST PATH HTTP/2.0", host="")),
    "the HTTP/2 preface": (505, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    "CONNECT": (501, post(line="CONNECT localhost:1 HTTP/1.1")),
    "a TLS handshake": (400, "\x16\x03\x01\x02\x00"),
}


@on_both_routes
@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_and_closed_and_nothing_is_passed_on(proxy, backend, vendor, dial, caplog, path, name):
    status, request = REFUSED[name]
    client = dial(proxy).send(request.replace("PATH", path) + SECOND_REQUEST)
    head, body = client.message()
    assert (head.status, head.get("connection"), client.rest()) == (status, "close", b"")
    assert SECRET not in f"{body}{proxy.record()}{caplog.text}"
    settle(proxy)
    assert (len(proxy.records), backend.was_called(), vendor.peers) == (1, False, [])


def test_a_bad_chunk_in_mid_upload_leaves_the_upstream_with_a_cut_request(proxy, backend, dial):
    client = dial(proxy).ask("POST", "/", CHUNKED).send("1\r\na\r\n")
    upstream, _ = backend.request()
    assert upstream.chunk() == b"a"
    client.send("0x0\r\n\r\n" + SECOND_REQUEST)
    assert (client.message()[0].status, client.rest()) == (400, b"")
    assert upstream.is_dropped()


ACCEPTED = {
    "equal lengths": post(LENGTH, LENGTH, "A: b c", body=BODY),
    "a list of equal lengths": post(f"{LENGTH}, {len(BODY)}", "A: b c", body=BODY),
    "a folded field": post(LENGTH, "A: b\r\n\tc", body=BODY),
    "bare LFs": post(LENGTH, "A: b c", body=BODY).replace("\r\n", "\n"),
    "one empty line first": "\r\n" + post(LENGTH, "A: b c", body=BODY),
    "an absolute target": post(LENGTH, "A: b c", line="POST http://localhostPATH HTTP/1.1", host="Host: a", body=BODY),
    "an upgrade to h2c": post(LENGTH, "A: b c", "Connection: Upgrade", "Upgrade: h2c", body=BODY),
    "HTTP/1.0": post(LENGTH, "A: b c", line="POST PATH HTTP/1.0", body=BODY),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_it_is_accepted_and_its_head_rebuilt(proxy, backend, dial, name):
    dial(proxy).send(ACCEPTED[name].replace("PATH", "/app"))
    head, body = backend.accept().message()
    assert (head.line, body.decode()) == ("POST /app HTTP/1.1", BODY)
    found = [head.get(each) for each in ("content-length", "a", "x-forwarded-host", "upgrade")]
    assert found == [str(len(BODY)), "b c", "localhost", None]
    client = dial(proxy).send(ACCEPTED[name].replace("PATH", "/v1/stream"))
    assert client.head().status == 200
    assert client.read_until(b'"done"').count(b"Hello") == 1


def test_a_model_route_sends_the_100_itself(proxy, dial):
    client = dial(proxy).ask("POST", "/v1/stream", LENGTH, "Expect: 100-continue")
    assert client.head().status == 100
    assert b"Hello" in client.send(BODY).message()[1]


def test_a_vendors_interim_responses_are_skipped(proxy, vendor):
    vendor.plays([b"HTTP/1.1 103 Early Hints\r\n\r\n", *stream(text("Hi"), finish(), DONE)])
    assert b'"Hi"' in proxy.stream().read()


def test_a_pipelined_model_request_is_served_unprompted(proxy, vendor, dial):
    vendor.plays(stream(text("one"), finish(), DONE), stream(text("two"), finish(), DONE))
    client = dial(proxy).send(post(LENGTH, body=BODY).replace("PATH", "/v1/stream") * 2)
    assert [b'"one"' in client.message()[1], b'"two"' in client.message()[1]] == [True, True]


def test_pipelining_behind_a_running_request_is_bounded(proxy, vendor, dial):
    vendor.plays(stream(text("one"), Gate()))
    client = dial(proxy).send(post(LENGTH, body=BODY).replace("PATH", "/v1/stream"))
    client.head()
    downstream = only_exchange(proxy).downstream
    client.fill(SECOND_REQUEST.encode() * 1000, lambda: not downstream.connection.is_reading())
    assert len(downstream._pipelined) < 512 * 1024


def test_pipelining_is_bounded_even_when_each_request_is_answered_at_once(proxy, dial):
    client = dial(proxy, small=True)
    wait_until(lambda: proxy.connections)
    (downstream,) = proxy.connections
    settle(proxy)
    client.fill(b"GET /.. HTTP/1.1\r\nHost: a\r\n\r\n" * 1000, lambda: downstream.connection.blocked)
    assert len(downstream._pipelined) < 512 * 1024
