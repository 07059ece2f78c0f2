"""Each simulated vendor's raw behaviour, on its socket, with a clock that runs fast."""

import asyncio
import http.client
import json
import threading
import time

import pytest
import uvloop

from rawproxy.http.server import Server
from rawproxy.net.address import Address
from rawproxy.net.listener import bind, bound_address
from rawproxy.net.timers import Timers
from rawproxy.tools.demo.answers import CHINESE, ENGLISH, tokens_of
from rawproxy.tools.demo.habits import DONE, VENDORS, Question
from rawproxy.tools.demo.vendors import HEARTBEAT, LIMITS, SimulatedVendor, _Playback
from tests.support.vendor import PATIENCE_S, wait_until

each_vendor = pytest.mark.parametrize("name", VENDORS)


class Stage:
    """The four vendors in a thread. Time stands still until `skip` moves it."""

    def __init__(self):
        self.now, self.ports, self.servers = time.monotonic(), {}, {}
        self.loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.call(self._start)

    def _start(self):
        self.timers = Timers(lambda: self.now)
        for name, habits in VENDORS.items():
            sock = bind(Address("127.0.0.1", 0))
            self.ports[name], self.servers[name] = bound_address(sock).port, Server(self.timers, LIMITS)
            self.servers[name].listen(sock, SimulatedVendor(self.timers, habits))

    def call(self, function):
        async def run():
            return function()

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result(PATIENCE_S)

    def skip(self, seconds):
        self.now += seconds
        self.call(self.timers.ring)

    def post(self, name, body):
        """Returns 10 s after the request came, by when all of the answer is written."""
        connection = http.client.HTTPConnection("127.0.0.1", self.ports[name], timeout=PATIENCE_S)
        connection.request("POST", "/v1/chat/completions", body)
        wait_until(lambda: self.call(lambda: any(isinstance(each, _Playback) for each in self.timers.alarmed)))
        self.skip(10)
        return connection.getresponse()

    def ask(self, name, fault="", question="Hello", **fields):
        messages = [{"role": "user", "content": question}]
        return self.post(name, json.dumps({"model": name + fault, "messages": messages, "stream": True, **fields}))

    def close(self):
        for server in self.servers.values():
            self.call(server.close)
            for connection in list(server.connections):
                self.call(connection.drop)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join(PATIENCE_S)
        self.loop.close()


@pytest.fixture
def stage(cleanup):
    stage = Stage()
    cleanup.callback(stage.close)
    return stage


def documents(body):
    return [json.loads(line[5:]) for line in body.split(b"\n") if line.startswith(b"data: {")]


def contents(body):
    deltas = [choice["delta"] for document in documents(body) for choice in document["choices"]]
    return [delta["content"] for delta in deltas if delta.keys() == {"content"}]


def finishes(body):
    return [each["finish_reason"] for frame in documents(body) for each in frame["choices"] if each["finish_reason"]]


def read_until(response, mark):
    body = b""
    while mark not in body:
        body += (data := response.read1())
        assert data
    return body


def test_a_sends_a_token_at_a_time_and_ends_with_done(stage):
    body = stage.ask("demo-a", stream_options={"include_usage": True}).read()
    assert contents(body) == tokens_of(ENGLISH)
    assert finishes(body) == ["stop"] and body.endswith(DONE) and HEARTBEAT not in body
    assert documents(body)[-1]["usage"]["completion_tokens"] == len(tokens_of(ENGLISH))


def test_b_sends_2_to_4_tokens_then_a_finish_reason_and_stays_open_with_a_comment_every_15_s(stage):
    response = stage.ask("demo-b")
    body = read_until(response, b"total_tokens")
    assert {len(tokens_of(content)) for content in contents(body)} == {2, 3, 4}
    assert "".join(contents(body)) == ENGLISH and finishes(body) == ["stop"]
    assert DONE not in body and HEARTBEAT not in body
    for seconds in (5.1, 15.1):
        stage.skip(seconds)
        assert response.read1() == HEARTBEAT


@pytest.mark.parametrize(("question", "answer"), [("Hello", ENGLISH), ("你好", CHINESE)], ids=["en", "zh"])
def test_c_cuts_characters_sends_empty_tokens_and_has_no_finish_reason(stage, question, answer):
    chunks = list(iter(stage.ask("demo-c", question=question).read1, b""))
    body = b"".join(chunks)
    assert any("\ufffd" in chunk.decode(errors="replace") for chunk in chunks)
    assert "" in contents(body) and list(filter(None, contents(body))) == tokens_of(answer)
    assert not finishes(body) and body.endswith(DONE) and HEARTBEAT not in body


@pytest.mark.parametrize(("question", "answer"), [("Hello", ENGLISH), ("你好", CHINESE)], ids=["en", "zh"])
def test_d_sends_irregular_lumps_in_its_own_shape_and_ends_with_an_event(stage, question, answer):
    body = stage.ask("demo-d", question=question).read()
    lumps = [document["output"]["text"] for document in documents(body)[:-1]]
    assert "".join(lumps) == answer and max(map(len, lumps)) >= 200 and min(map(len, lumps)) < 100
    assert body.split(b"\n\n")[-2].startswith(b"event: done\n") and DONE not in body and HEARTBEAT not in body


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("name", "status", "mark"),
    [
        ("demo-a", 429, b'{"error":{"message"'),
        ("demo-b", 200, b'{"error":{"code":"rate_limit_exceeded"'),
        ("demo-c", 429, b'{"error":{"message"'),
        ("demo-d", 200, b'{"code":1002'),
    ],
)
def test_each_refuses_in_its_own_way(stage, name, status, mark, stream):
    response = stage.ask(name, ":limit", stream=stream)
    assert response.status == status and mark in response.read()


@each_vendor
@pytest.mark.parametrize("stream", [True, False])
def test_each_can_be_cut(stage, name, stream):
    with pytest.raises(http.client.IncompleteRead) as cut:
        stage.ask(name, ":cut", stream=stream).read()
    assert b"Hello" in cut.value.partial


@each_vendor
def test_each_answers_without_streaming(stage, name):
    document = json.load(stage.ask(name, question=[{"type": "text", "text": "你好"}], stream=False))
    assert CHINESE in (document["output"] if name == "demo-d" else document["choices"][0]["message"]).values()


@pytest.mark.parametrize("body", ["", "[]", '{"model":1,"messages":[]}', '{"model":"m","messages":[7]}', "\xff"])
def test_a_bad_request_is_refused(stage, body):
    assert stage.post("demo-a", body).status == 400


@each_vendor
def test_a_question_asked_twice_gets_the_same_rhythm(name):
    first, second = (VENDORS[name](Question(name, "Hello")).reply() for _ in range(2))
    assert first == second
