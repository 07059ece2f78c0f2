"""A client's `tokens_per_minute`, and a vendor's `rate`."""

import contextlib
import itertools
import random

import pytest
from msgspec import Raw

from rawproxy.llm.errors.failure import Refused
from rawproxy.quota.activity import Activities
from rawproxy.quota.admission import Unsettled
from rawproxy.quota.instance import Instance
from rawproxy.quota.names import TOKENS, user_name
from rawproxy.quota.others import Peer, counts_at
from rawproxy.quota.store.base import Presence
from rawproxy.quota.token_limit import AVERAGED_CALLS
from rawproxy.quota.window import Window
from rawproxy.quota.windows import IDLE_WINDOWS_PER_ROUND
from tests.quota.parts import ANSWER, APP, ENDLESS, NOON, WEB, Simulated, ask, config, post_ticket
from tests.support.harness import HELLO, events
from tests.support.vendor import DONE, Gate, error, finish, hang, stream, text, usage, wait_until

PRIORITIES = "{web: {token: web-token}, app: {token: app-token, priority: -1}}"
STEP_S = 0.2


def test_input_counts_at_admission_and_output_as_it_comes_but_none_is_reserved(start, vendor):
    vendor.plays(*[ENDLESS] * 12, stream(text("word" * 1000), hang))
    proxy = start("{tokens_per_minute: 1000}")
    running = [proxy.stream(headers=WEB, max_tokens=30_000) for _ in range(13)]
    assert [each.status for each in running] == [200] * 13
    next(events(running[-1]))
    proxy.skip(1)
    status, retry_after, event = ask(proxy)
    assert (status, retry_after, "quota.tokens_per_minute of 1000" in event["content"]) == (429, "60", True)


def test_the_vendors_count_replaces_the_estimate_and_a_failure_counts_nothing(start, vendor):
    vendor.plays(ANSWER, error(500))
    proxy = start("{tokens_per_minute: 1000}")
    long_prompt = [{"role": "user", "content": "word " * 2000}]
    assert [ask(proxy, messages=long_prompt)[0] for _ in range(3)] == [200, 502, 502]
    assert proxy.spending("web")["quotas"]["tokens_per_minute"]["used"] == 30


@pytest.mark.parametrize(("callers", "output"), [(1, 100), (20, 400), (40, 500)])
def test_a_steady_flood_gets_its_limit_and_a_true_retry_after(start, clock, callers, output):
    limit, minutes, steps_to_answer = 30_000, 6, 10 if callers > 1 else 1
    proxy = Simulated(start(f"{{tokens_per_minute: {limit}}}"))
    running, served, opens_at = [], 0, None
    for step in range(round(minutes * 60 / STEP_S)):
        clock.now = NOON + step * STEP_S
        for began, each in list(running):
            proxy.write(each, output * (step - began) // steps_to_answer)
            if step - began == steps_to_answer:
                proxy.end(each, 100, output)
                running.remove((began, each))
                served += 100 + output
                opens_at = None
        try:
            while len(running) < callers:
                running.append((step, proxy.begin(input_tokens=100)))
                assert opens_at is None or clock.now >= opens_at - 1e-3
                opens_at = None
        except Refused as refusal:
            assert opens_at is None or clock.now < opens_at
            assert refusal.failure.retry_after_s <= 60
            opens_at = None if running else clock.now + refusal.failure.retry_after_s
    assert served == pytest.approx(limit * minutes, rel=0.1)


@pytest.mark.parametrize(
    ("instances", "callers", "output", "answer_s", "limit"),
    [(1, 20, 400, 2, 30_000), (1, 50, 1000, 10, 100_000), (1, 30, 1000, 20, 60_000), (2, 30, 1000, 20, 60_000)],
)
def test_a_flood_is_held_to_the_limit_from_its_first_minute(
    start, clock, tmp_path, instances, callers, output, answer_s, limit
):
    chance, by_minute = random.Random(1), [0, 0, 0]
    store = tmp_path / "usage.db" if instances > 1 else "off"
    proxies = {Simulated(start(f"{{tokens_per_minute: {limit}}}", store)): [] for _ in range(instances)}
    for step in range(round(len(by_minute) * 60 / STEP_S)):
        now_s = step * STEP_S
        clock.now = NOON + now_s
        for proxy, running in proxies.items():
            for call in list(running):
                began_s, tokens, each = call
                written = round(output * (now_s - began_s) / answer_s)
                proxy.write(each, min(written, tokens))
                if written >= tokens:
                    proxy.end(each, 100, tokens)
                    running.remove(call)
            with contextlib.suppress(Refused):
                while len(running) < callers // instances:
                    tokens = round(output * chance.uniform(0.5, 1.5))
                    running.append((now_s, tokens, proxy.begin(input_tokens=100)))
                    by_minute[int(now_s // 60)] += 100 + tokens
            if step % 2 == 0:
                proxy.sync()
    assert by_minute[0] == pytest.approx(limit, rel=0.05)
    assert by_minute == pytest.approx([limit] * len(by_minute), rel=0.1)
    assert sum(by_minute) == pytest.approx(limit * len(by_minute), rel=0.03)


@pytest.mark.parametrize("earlier_output", [None, 20])
def test_a_rush_is_held_to_the_limit_though_no_recent_call_says_what_is_typical(start, clock, earlier_output):
    proxy = Simulated(start("{tokens_per_minute: 200000}"))
    if earlier_output:
        proxy.end(proxy.begin(), output=earlier_output)
        clock.now += 600
    running = []
    with pytest.raises(Unsettled):
        for _ in range(1000):
            running.append(proxy.begin(input_tokens=100))
    assert len(running) * 1100 == pytest.approx(200_000, rel=0.01)


@pytest.mark.parametrize(("output", "answer"), [(20, (200, None)), (2500, (429, "60"))])
def test_a_request_that_only_guesses_keep_out_waits_to_see_what_is_really_used(start, vendor, clock, output, answer):
    gate = Gate()
    slow = stream(text("Hi"), gate, finish(), usage(10, output), DONE)
    vendor.plays(stream(text("Hi"), finish(), usage(10, 4000), DONE), *[slow] * 4, ANSWER)
    proxy = start("{tokens_per_minute: 10000}")
    ask(proxy)
    proxy.record()  # The request must be counted before the clock moves.
    clock.now += 600
    running = [proxy.stream(headers=WEB) for _ in range(4)]
    assert post_ticket(proxy).status == 201
    waiting = proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO}, WEB)
    wait_until(lambda: proxy.waiting_for_budget)
    gate.set()
    response = waiting.getresponse()
    assert [each.status for each in running] == [200] * 4
    assert (response.status, response.getheader("Retry-After")) == answer


def test_that_wait_ends_in_429_and_costs_nothing(start, vendor):
    vendor.plays(stream(text("Hi"), finish(), usage(10, 2500), DONE), ENDLESS)
    proxy = start("{tokens_per_minute: 10000}")
    ask(proxy)
    running = [proxy.stream(headers=WEB) for _ in range(3)]
    waiting = proxy.send("POST", "/v1/embeddings", {"model": "chat", "input": "Hi"}, WEB)
    wait_until(lambda: proxy.waiting_for_budget)
    proxy.skip(30)
    response = waiting.getresponse()
    assert (response.status, response.getheader("Retry-After")) == (429, "60")
    assert proxy.spending("web")["requests_today"] == 1 + len(running)


def test_one_huge_answer_does_not_make_the_next_request_shut_out_others(start, clock):
    proxy = Simulated(start("{tokens_per_minute: 10000}"))
    proxy.end(proxy.begin(), output=50_000)
    clock.now += 120
    running = [proxy.begin() for _ in range(4)]
    with pytest.raises(Refused):
        proxy.begin()
    proxy.end(running[0])
    proxy.begin()


def test_one_huge_answer_does_not_raise_the_count_of_streams_that_are_running(start, vendor):
    gate = Gate()
    short = stream(text("Hello"), gate, text(", and a few more words"), hang)
    huge = stream(text("Hello"), finish(), usage(10, 2500), DONE)
    vendor.plays(*[ANSWER] * AVERAGED_CALLS, *[short] * 20, huge, ANSWER)
    proxy = start("{tokens_per_minute: 10000}")
    assert [ask(proxy)[0] for _ in range(AVERAGED_CALLS)] == [200] * AVERAGED_CALLS
    running = [events(proxy.stream(headers=WEB)) for _ in range(20)]
    assert ask(proxy)[0] == 200
    gate.set()
    for each in running:
        next(event for event in each if "words" in event["content"])
    proxy.skip(5)
    assert ask(proxy)[0] == 200
    assert proxy.spending("web")["quotas"]["tokens_per_minute"]["used"] < 4000


def test_what_is_typical_is_learned_for_each_user_and_outlasts_a_reload(start, vendor, clock):
    clients = "{web: {token: web-token, users: {quota: {tokens_per_minute: 10000}}}}"
    proxy = Simulated(start(clients=clients))
    proxy.end(proxy.begin(user="ann"), output=2000)
    proxy.proxy.reload(config(vendor, clients=clients.replace("10000", "12000")))
    assert [proxy.begin(user=user)[0].counts[0].total for user in ("ann", "bob")] == [2010, 10 + 12000 // 32]


def test_a_damaged_entry_in_another_process_s_presence_counts_as_nothing():
    peer = Peer(Presence(NOON, {"web": Raw(b'{"tokens": 7}'), "app": Raw(b'{"tokens": {"5": 7}}')}))
    assert [counts_at([peer], (name, TOKENS)) for name in ("web", "app")] == [{}, {5: 7}]


def with_rate(vendor, rate, keys="[]", **options):
    text = config(vendor, models=f"{{'chat*': {{rate: {rate}}}}}", **options)
    return text.replace("dialect:", f"keys: {keys}, dialect:")


@pytest.mark.parametrize("rate", ["{requests_per_minute: 2}", "{tokens_per_minute: 60}"])
def test_a_request_that_does_not_fit_takes_another_key_and_then_another_target(start, vendor, rate):
    proxy = start()
    proxy.reload(with_rate(vendor, rate, "[key-one, key-two]", routes="[{model: chat, to: [mock/chat, mock/other]}]"))
    for _ in range(5):
        ask(proxy)
    sent = [(each.headers["authorization"][-3:], each.json["model"]) for each in vendor.requests]
    assert sent == [("one", "chat")] * 2 + [("two", "chat")] * 2 + [("one", "other")]


def test_else_it_queues_by_priority_and_holds_up_no_other_model(start, vendor, clock):
    proxy = start()
    proxy.reload(with_rate(vendor, "{requests_per_minute: 1}", clients=PRIORITIES))
    ask(proxy)
    waiting = []
    for headers in APP, WEB:
        waiting.append(proxy.send("POST", "/v1/stream", {"model": "chat", "messages": HELLO}, headers))
        wait_until(lambda: proxy.queued() == len(waiting))
    assert ask(proxy, APP, model="other")[0] == 200
    clock.now += 62
    assert waiting[1].getresponse().status == 200
    proxy.skip(30)
    response = waiting[0].getresponse()
    assert (response.status, "(rate)" in next(events(response))["content"], len(vendor.requests)) == (503, True, 3)


def test_a_request_that_is_never_sent_uses_none_of_the_rate(start, vendor):
    vendor.plays(stream(text("Hi"), finish(), usage(1, 1), DONE))
    proxy = start()
    proxy.reload(with_rate(vendor, "{requests_per_minute: 1}", more="defaults: {timeouts: {queue: 0}}"))
    assert proxy.request("POST", "/v1/messages", {"model": "chat", "messages": [7], "max_tokens": 9}, WEB).status == 400
    assert [ask(proxy)[0] for _ in range(2)] == [200, 503]


def test_a_prompt_that_seems_larger_than_the_whole_rate_holds_up_nobody(start, vendor):
    proxy = start()
    proxy.reload(with_rate(vendor, "{tokens_per_minute: 1000}", more="defaults: {timeouts: {queue: 0}}"))
    long_prompt = [{"role": "user", "content": "word " * 2000}]
    assert [ask(proxy, messages=messages)[0] for messages in (HELLO, long_prompt, HELLO)] == [200] * 3


def test_a_round_tidies_some_idle_users_and_encodes_only_changed_ones_but_publishes_them_all(monkeypatch):
    activities = Activities(Instance())
    names = [user_name("web", str(number)) for number in range(4 * IDLE_WINDOWS_PER_ROUND)]
    for name in names:
        activities.windows[name, TOKENS].add(int(NOON), 30)
    first = activities.begin_round(NOON)
    tidied = []
    forget_old = Window.forget_old
    monkeypatch.setattr(Window, "forget_old", lambda window, now: tidied.append(window) or forget_old(window, now))
    activities.windows[names[-1], TOKENS].add(int(NOON), 5)
    second = activities.begin_round(NOON + 1)
    assert len(tidied) == IDLE_WINDOWS_PER_ROUND + 1
    for presence, total in (first, 30_000), (second, 30_005):
        assert sum(counts_at([Peer(presence)], (name, TOKENS))[NOON] for name in names) == total
    assert [name for name in names if second.clients[name] is not first.clients[name]] == names[-1:]
    assert [len(activities.begin_round(NOON + 61).clients) for _ in range(4)] == [750, 500, 250, 0]


def test_under_a_low_rate_a_flood_leaves_no_gap_longer_than_a_request_may_queue(start, clock):
    proxy = Simulated(start(clients=PRIORITIES, models="{chat: {rate: {requests_per_minute: 20}}}"))
    rate = proxy.target.provider.rate_for("chat")
    sent_at = []
    for second in range(240):
        clock.now = NOON + second
        while proxy.ledger.fits_rate(proxy.proxy.config.clients["app"], "mock", "", rate, 10):
            proxy.end(proxy.begin("app"))
            sent_at.append(second)
    assert len(sent_at) >= 0.85 * 20 * 4
    assert max(later - earlier for earlier, later in itertools.pairwise(sent_at)) < 30


class StrictLimit:
    """A vendor that counts a call's whole usage as it arrives, in a window that slides."""

    def __init__(self, limit):
        self.limit = limit
        self.calls = []
        self.refused = 0

    def takes(self, amount, now):
        fits = sum(each for at, each in self.calls if at > now - 60) + amount <= self.limit
        if fits:
            self.calls.append((now, amount))
        self.refused += not fits
        return fits


@pytest.mark.parametrize("instances", [1, 2])
@pytest.mark.parametrize(("unit", "limit"), [("requests", 120), ("tokens", 60_000)])
def test_a_flood_uses_the_vendors_limit_and_a_trickle_goes_first(
    start, vendor, clock, tmp_path, instances, unit, limit
):
    chance, minutes = random.Random(1), 4
    rate = f"{{chat: {{rate: {{{unit}_per_minute: {limit}}}}}}}"
    store = tmp_path / "usage.db" if instances > 1 else "off"
    proxies = [Simulated(start(store=store, clients=PRIORITIES, models=rate)) for _ in range(instances)]
    strict, running, trickle, longest_wait_s = StrictLimit(limit), [], [], 0

    def send(proxy, client):
        rate = proxy.target.provider.rate_for("chat")
        if not proxy.ledger.fits_rate(proxy.proxy.config.clients[client], "mock", "", rate, 100):
            return False
        output = chance.randrange(200, 600)
        taken = strict.takes(1 if unit == "requests" else 100 + output, clock.now)
        running.append((clock.now + 2 * taken, proxy, proxy.begin(client, input_tokens=100), output * taken))
        return True

    for step in range(round(minutes * 60 / STEP_S)):
        clock.now = NOON + step * STEP_S
        for call in [call for call in running if call[0] <= clock.now]:
            running.remove(call)
            call[1].end(call[2], 100, call[3])
        if step % 20 == 0:
            trickle.append(clock.now)
        while trickle and send(proxies[0], "web"):
            longest_wait_s = max(longest_wait_s, clock.now - trickle.pop(0))
        for proxy in proxies:
            while sum(call[1] is proxy for call in running) < 8 and send(proxy, "app"):
                pass
        if step % 4 == 0:
            for proxy in proxies:
                proxy.sync()
    assert strict.refused < 0.01 * len(strict.calls)
    assert sum(amount for _, amount in strict.calls) >= 0.85 * limit * minutes
    assert longest_wait_s < 10
