"""A stream's promises hold when something of ours goes wrong at an awkward moment."""

import asyncio
import errno
import os

import pytest
import uvloop

from rawproxy.gateway.model import response_keeper
from rawproxy.gateway.state.responses import StoredResponses
from rawproxy.net import dialler
from rawproxy.routing.health import FAILURES_TO_COOL
from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, finish, stream, text, wait_until


@pytest.mark.parametrize(("code", "next_target"), [(errno.EMFILE, "first/one"), (errno.ECONNREFUSED, "second/two")])
def test_a_target_cools_down_for_its_own_faults_and_not_for_our_shortage(start, monkeypatch, code, next_target):
    async def fail(destination):
        raise OSError(code, os.strerror(code))

    proxy = start("{retries: 0}")
    with monkeypatch.context() as patch:
        patch.setattr(dialler, "_connect_to", fail)
        for _ in range(FAILURES_TO_COOL):
            assert proxy.stream("chat").status >= 500
    assert list(events(proxy.stream("pair")))[-1]["target"] == next_target


def test_a_whole_answer_that_waits_for_the_store_ends_properly_at_a_shutdown(proxy, vendor, monkeypatch):
    is_ready = asyncio.Event()

    async def slow_put(responses, entries):
        await is_ready.wait()

    monkeypatch.setattr(StoredResponses, "put", slow_put)
    monkeypatch.setattr(response_keeper, "MAX_WAIT_S", None)
    vendor.plays(stream(text("Hello"), text(" there") + finish() + DONE))
    response = proxy.request("POST", "/v1/responses", {"model": "chat", "input": "Hi", "stream": True})
    wait_until(lambda: not any(proxy.open_streams.values()))
    proxy.shut_down()
    proxy.call(is_ready.set)
    received = list(events(response))
    assert "".join(event.get("delta", "") for event in received) == "Hello there"
    assert (received[-1]["type"], proxy.record().code) == ("response.completed", "OK")


def test_a_first_lookup_that_hangs_does_not_hold_a_route_for_ever(start_proxy, vendor, monkeypatch):
    has_ended = asyncio.Event()

    async def hang(*_, **__):
        await has_ended.wait()
        raise OSError(errno.ETIMEDOUT, "no name server answered")

    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", hang)
    proxy = start_proxy(f"""
        providers:
          healthy: {{dialect: openai, base_url: "{vendor.url}/v1"}}
          gpus: {{dialect: openai, base_url: "http://gpus.test/v1", discover: dns}}
        routes: [{{model: chat, to: [healthy/one, gpus/two]}}]
    """)
    client = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO})
    wait_until(lambda: proxy.records or any(exchange.delivery for exchange in proxy.exchanges))
    proxy.skip(5.1)
    assert text_of(events(client.getresponse())) == "Hello"
    proxy.call(has_ended.set)
