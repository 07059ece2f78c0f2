"""`max_streams` and the queue across workers, and what the admin listener says of them."""

import os
import signal

import pytest

from tests.support.harness import HELLO
from tests.support.process import serve
from tests.support.vendor import DONE, Gate, finish, hang, stream, text, wait_until


@pytest.fixture
def proxy(tmp_path, vendor):
    config = f"""
        workers: 2
        admin: 127.0.0.1:0
        providers:
          gpus: {{base_url: [{vendor.url}/a, {vendor.url}/b], max_streams: 2, timeouts: {{first_byte: 9m}}}}
        routes: [{{model: chat, to: gpus}}]
        clients: {{chat: {{token: chat-token}}, batch: {{token: batch-token, priority: -1}}}}
    """
    with serve(tmp_path, config) as proxy:
        yield proxy


def ask(proxy, client):
    body = {"model": "chat", "messages": HELLO, "user": client}
    return proxy.send("POST", "/v1/stream", body, {"Authorization": f"Bearer {client}-token"})


def wait_for_queue(proxy, depth):
    wait_until(lambda: proxy.status()["queues"]["gpus"]["waiting"] == depth, f"a queue of {depth}")


def test_the_limit_and_priorities_hold_across_workers(proxy, vendor):
    gates = [Gate() for _ in range(6)]
    vendor.plays(*[[gate, *stream(text("Hi"), finish(), DONE)] for gate in gates])
    clients = [ask(proxy, "batch") for _ in range(12)]
    wait_for_queue(proxy, 8)
    vendor.wait_for_request(4)
    assert sorted(request.target[:2] for request in vendor.requests) == ["/a", "/a", "/b", "/b"]
    (replica, _) = proxy.status()["targets"]["gpus/*"]["replicas"].items()
    assert replica[1] == {"state": "ready", "rests_s": 0, "failures_in_a_row": 0, "open_streams": 2, "requests": 2}
    assert proxy.metric("rawproxy_replica_open_streams", replica=replica[0]) == 2
    assert proxy.metric("rawproxy_queue_depth", provider="gpus") == 8

    clients += [ask(proxy, "chat") for _ in range(2)]
    wait_for_queue(proxy, 10)
    for count in 5, 6:
        gates[count - 5].set()
        assert vendor.wait_for_request(count).json["user"] == "chat"
    for gate in gates:
        gate.set()
    assert [client.getresponse().status for client in clients] == [200] * 14
    wait_until(lambda: proxy.metric("rawproxy_queue_wait_seconds_count") == 10)


def test_a_killed_worker_leaks_no_slot_and_no_place_in_the_queue(proxy, vendor):
    vendor.plays([hang])
    clients = [ask(proxy, "chat") for _ in range(8)]
    wait_for_queue(proxy, 4)
    killed = proxy.workers()
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(set(proxy.workers()) - set(killed)) == 2, "new workers")
    before = len(vendor.requests)
    clients += [ask(proxy, "batch") for _ in range(5)]
    wait_for_queue(proxy, 1)
    vendor.wait_for_request(before + 4)
