"""However an exchange ends, it ends once and leaves nothing behind: no alarm, count, cycle or prompt."""

import gc
import gzip
import json
import random

import pytest

from rawproxy.gateway.deadlines import Deadlines
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.answer import Answer
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.waiting import _Wakeup
from rawproxy.llm.call import Call
from tests.support.harness import HELLO, events
from tests.support.vendor import (
    DONE,
    chunk,
    cut_up,
    error,
    finish,
    frame,
    hang,
    hang_up,
    head,
    role,
    sse,
    stream,
    text,
    wait_until,
)

PATHS = ["/v1/stream", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
BROKEN_CALL = frame({"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": "["}}]})
ENDINGS = [
    finish() + DONE,
    b"",
    sse({"error": "no"}),
    finish("content_filter") + DONE,
    BROKEN_CALL + DONE,
    b"data: {\n\n",
]


@pytest.fixture
def alive():
    """Which objects of some kinds have been made since, and not freed without the collector's help."""
    gc.collect()
    gc.disable()
    gc.freeze()  # This is not undone, since that would also thaw what the session has frozen.
    yield lambda *kinds: [type(each).__name__ for each in gc.get_objects() if isinstance(each, kinds)]
    gc.enable()


def script(rng):
    if rng.random() < 0.15:
        return rng.choice([error(429), error(400), [hang_up]])
    body = role() + text("word " * rng.choice([1, 30])) * rng.choice([0, 1, 9]) + rng.choice(ENDINGS)
    if rng.random() < 0.3:
        return stream(*cut_up(gzip.compress(body), rng.random(), 3), headers={"Content-Encoding": "gzip"})
    return stream(*cut_up(body, rng.random(), 3))


@pytest.mark.parametrize("mode", ["'off'", "coalesce", "smooth"])
def test_every_ending_is_single_and_clean(start, vendor, backup, alive, mode):
    proxy = start(f"{{retries: 0, flush: {{mode: {mode}, tick: always, max_wait: 4ms, max_lag: 12ms}}}}")
    rng, count = random.Random(mode), 60
    for number in range(1, count + 1):
        vendor.plays(script(rng))
        backup.plays(script(rng))
        path, sent = rng.choice(PATHS), len(vendor.requests) + len(backup.requests)
        body = {"model": "pair", "messages": HELLO, "input": "Hi", "max_tokens": 9, "stream": rng.random() < 0.8}
        del body["messages" if path == "/v1/responses" else "input"]
        client = proxy.send("POST", path, body)
        if rng.random() < 0.2:
            wait_until(lambda sent=sent: len(vendor.requests) + len(backup.requests) > sent)
        else:
            client.getresponse().read()
        client.close()
        assert proxy.record(number).code != "INTERNAL"

    def leftovers():
        alarms = [timed for timed in proxy.timers.alarmed if isinstance(timed, _Wakeup | Deadlines | Answer)]
        streams = sum(proxy.open_streams.values())
        counts = streams, proxy.batcher.fast_streams, proxy.memory_used, proxy.batcher.on_the_tick
        return alarms, counts, len(proxy.records)

    assert proxy.call(leftovers) == ([], (0, 0, 0, 0), count)
    assert proxy.call(lambda: alive(Exchange, Attempt, Answer, Call)) == []


def test_the_prompt_is_dropped_at_the_first_output(proxy, vendor, backup, alive):
    vendor.plays(error(500))
    backup.plays([head(), chunk(text("a")), hang])
    received = events(proxy.stream("pair", user="needle"))
    assert next(received)["content"] == "a"

    def holders():
        ours = [each for each in gc.get_objects() if type(each).__module__.startswith("rawproxy")]
        return [each for each in gc.get_referents(*ours) if isinstance(each, bytes | bytearray) and b"needle" in each]

    assert json.loads(backup.requests[0].body)["user"] == "needle"
    assert proxy.call(lambda: (alive(Call), holders(), proxy.memory_used)) == ([], [], 0)
