"""Where hedging, repair, resuming, budgets and the queue meet."""

import pytest

from rawproxy.gateway.work import MAX_INLINE_BYTES
from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, Gate, chunk, error, finish, hang, hang_up, head, stream, text, wait_until

GOOD = stream(text("Hi"), finish(), DONE)
NO_SEED = error(400, "Unsupported parameter: 'seed' is not supported with this model.")
CUT = [head(), chunk(text("One")), hang_up]
REST = stream(text(" two"), finish(), DONE)
CONTINUES = "models: {'*': {continuation: continue_final_message}}"
PATIENT = "heartbeat: off, retries: 0, timeouts: {first_byte: 9m, idle: 9m}"


@pytest.fixture
def start(start_proxy, vendor, backup):
    """The provider `both` has the two vendors as its replicas."""

    def start(route, client="", second=""):
        return start_proxy(
            f"""
providers:
  a: {{base_url: '{vendor.url}', {CONTINUES}}}
  b: {{base_url: '{backup.url}', {CONTINUES}, {second}}}
  both: {{base_url: ['{vendor.url}', '{backup.url}']}}
routes: [{{model: chat, {route}, {PATIENT}}}, {{model: b, to: b}}]
store: usage.db
clients: {{web: {{token: web-token, {client}}}}}
"""
        )

    return start


def ask(proxy, **fields):
    body = {"model": "chat", "messages": HELLO, "stream": True, **fields}
    return proxy.send("POST", "/v1/stream", body, {"Authorization": "Bearer web-token"})


def test_a_request_is_repaired_when_both_sides_of_a_hedge_are_refused(start, vendor, backup):
    gates = [Gate(), Gate()]
    for each, gate in zip([vendor, backup], gates, strict=True):
        each.plays([gate, *NO_SEED], GOOD)
    proxy = start("to: both, hedge: 1m")
    client = ask(proxy, seed=1)
    wait_until(lambda: vendor.requests or backup.requests)
    proxy.skip(61)
    wait_until(lambda: vendor.requests and backup.requests)
    for gate in gates:
        gate.set()
    assert text_of(events(client.getresponse())) == "Hi"


def test_a_target_with_no_budget_for_a_hedge_is_still_there_to_fail_over_to(start, vendor, backup):
    vendor.plays([gate := Gate(), *error(500)])
    proxy = start("to: [a, b], hedge: 1m", client="quota: {tokens_per_month: 1500}")
    client = ask(proxy, max_tokens=1000)
    vendor.wait_for_request()
    proxy.skip(61)
    gate.set()
    assert text_of(events(client.getresponse())) == "Hello"
    assert [each.hedge for each in proxy.record().attempts] == [False, False]


@pytest.mark.parametrize("size", [1, MAX_INLINE_BYTES])
def test_the_loser_of_a_hedge_can_resume_the_winner(start, vendor, backup, size):
    vendor.plays([hang], REST)
    backup.plays(CUT)
    proxy = start("to: [a, b], hedge: 1m, resume: true")
    client = ask(proxy, messages=[{"role": "user", "content": "?" * size}])
    vendor.wait_for_request()
    proxy.skip(61)
    assert text_of(events(client.getresponse())) == "One two"
    proxy.record()
    assert proxy.call(lambda: proxy.memory_used) == 0


def test_a_resume_that_queues_in_vain_tells_the_client_of_the_cut(start, vendor, backup):
    vendor.plays(CUT)
    backup.plays([hang])
    proxy = start("to: [a, b], resume: true", second="max_streams: 1, timeouts: {first_byte: 9m}")
    holder = ask(proxy, model="b")
    backup.wait_for_request()
    client = ask(proxy)
    wait_until(proxy.queued)
    proxy.skip(31)
    *said, last = events(client.getresponse())
    assert (text_of(said), last["code"]) == ("One", "TRUNCATED")
    holder.close()
