"""The output that `tokens_per_minute` counts before it is written, through reloads, long streams and waits."""

import pytest

from rawproxy.gateway.model import queue
from rawproxy.llm.errors.failure import Refused
from rawproxy.quota.admission import Unsettled
from tests.quota.parts import ENDLESS, WEB, Simulated, ask, config
from tests.support.harness import HELLO
from tests.support.vendor import DONE, Gate, finish, stream, text, usage, wait_until

LIMIT = "{tokens_per_minute: 10000}"


def fill_with_guesses(proxy, user=None):
    with pytest.raises(Unsettled):
        for _ in range(100):
            proxy.begin(user=user)


@pytest.mark.parametrize("quota", [f"quota: {LIMIT}, users: true", f"users: {{quota: {LIMIT}}}"])
def test_guesses_are_still_guesses_after_a_reload(start, vendor, quota):
    clients = f"{{web: {{token: web-token, {quota}}}}}"
    proxy = Simulated(start(clients=clients))
    fill_with_guesses(proxy, "ann")
    proxy.proxy.reload(config(vendor, clients=clients))
    with pytest.raises(Unsettled):
        proxy.begin(user="ann")


def test_guesses_that_have_left_the_window_hide_no_real_use(start, clock):
    proxy = Simulated(start(LIMIT))
    fill_with_guesses(proxy)
    clock.now += 61
    proxy.end(proxy.begin(), output=15_000)
    with pytest.raises(Refused) as refusal:
        proxy.begin()
    assert not isinstance(refusal.value, Unsettled)
    clock.now += 60
    assert proxy.proxy.spending("web")["quotas"]["tokens_per_minute"]["used"] == 5010


def test_room_that_a_request_leaves_goes_to_one_that_waits_and_not_to_a_newcomer(start, vendor, monkeypatch):
    monkeypatch.setattr(queue, "POLL_S", 1000)  # A client's next request may well come before the next poll.
    gate = Gate()
    long_answer = stream(text("Hi"), finish(), usage(10, 2500), DONE)
    vendor.plays(long_answer, stream(text("Hi"), gate, finish(), usage(10, 20), DONE), ENDLESS)
    proxy = start(LIMIT)
    ask(proxy)
    running = [proxy.stream(headers=WEB) for _ in range(3)]
    waiting = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO}, WEB)
    wait_until(lambda: proxy.waiting_for_budget)
    gate.set()
    running[0].read()
    assert waiting.getresponse().status == 200
