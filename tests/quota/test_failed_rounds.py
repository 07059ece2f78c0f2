"""No spending is lost or counted twice, wherever a round with the store fails and whatever the store forgets."""

import random
from collections import Counter

import pytest

from rawproxy.llm.errors.failure import Refused
from rawproxy.quota import tally
from rawproxy.quota.spent import DAY_S, day_of
from rawproxy.quota.store.base import StoreError
from rawproxy.quota.store.sqlite_users import SqliteUsers
from rawproxy.quota.sync import Sync
from tests.quota.parts import NOON, Simulated, stored
from tests.support.vendor import Gate

DAY = day_of(NOON)
WITH_USERS = "{web: {token: web-token, quota: {tokens_per_day: 300}, users: true}}"


def fail(*_):
    raise StoreError("it is down")


def tokens_by_user(store, day=DAY):
    return {user: spent.tokens for (user,), spent in stored(store, day, by=("user",)).items()}


@pytest.mark.parametrize("trouble", ["fails at its last step", "ends too late"])
def test_a_spent_budget_is_known_after_a_first_round_that(start, tmp_path, monkeypatch, trouble):
    options = {"store": tmp_path / "usage.db", "clients": WITH_USERS}
    earlier = Simulated(start(**options))
    earlier.end(earlier.begin(user="ann"), output=290)
    earlier.proxy.close()
    gate = Gate()
    run = Sync.run
    with monkeypatch.context() as patch:
        if trouble == "ends too late":
            patch.setattr(tally, "PATIENCE_S", 0)
            patch.setattr(Sync, "run", lambda *args: (run(*args), gate.wait())[0])
        else:
            patch.setattr(SqliteUsers, "changed", fail)
        restarted = start(**options)
        gate.set()
    proxy = Simulated(restarted)
    proxy.sync()
    with pytest.raises(Refused, match="tokens_per_day"):
        proxy.begin(user="bob")


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
@pytest.mark.parametrize("order", [(0, 1, 0, 1, 0, 1), (0, 0, 0, 1, 1, 1), (0, 1, 1, 1, 0, 0), (0, 0, 1, 0, 1, 1)])
def test_what_a_user_spent_at_each_process_in_an_outage_adds_up_in_an_emptied_store(
    start, store, empty_store, monkeypatch, order
):
    pair = [Simulated(start(store=store, clients=WITH_USERS)) for _ in range(2)]
    for _ in range(3):
        pair[0].end(pair[0].begin(user="ann"))
    for proxy in pair:
        proxy.sync()
    with monkeypatch.context() as patch:
        patch.setattr(Sync, "run", fail)
        for proxy in pair * 2:
            proxy.end(proxy.begin(user="ann"))
            proxy.sync()
    empty_store()
    for number in (*order, 0, 1, 0):
        pair[number].sync()
    assert tokens_by_user(store) == {"ann": 7 * 30}
    assert [proxy.ledger.tally.users.spent(DAY, "web", "ann").tokens for proxy in pair] == [7 * 30] * 2


def test_a_month_is_not_counted_again_when_redis_has_been_idle_for_longer_than_it_keeps_accounts(
    start, redis_server, clock
):
    redis = redis_server.client()
    proxy = Simulated(start(store=redis_server.url))
    proxy.end(proxy.begin())
    for _ in range(10):
        proxy.sync()
        clock.now += 10 * DAY_S
        for key in list(redis.scan_iter()):  # Redis's clock cannot be moved, so its keys are aged.
            redis.expire(key, redis.ttl(key) - 10 * DAY_S)
    assert stored(redis_server.url, DAY)["web", "mock/chat"].tokens == 30


class Unreliable:
    """Stands for a part of a store. Some calls fail, either before they take effect or after."""

    def __init__(self, real, fails):
        self._real = real
        self._fails = fails

    def __getattr__(self, name):
        def call(*args):
            if self._fails():
                fail()
            result = found(*args)
            return fail() if self._fails() else result

        found = getattr(self._real, name)
        return call if callable(found) else Unreliable(found, self._fails)


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
@pytest.mark.parametrize("seed", range(2))
def test_all_agree_in_the_end_when_calls_fail_at_random_and_the_clock_wavers_around_a_new_year(
    start, store, clock, seed
):
    chance, failing_share = random.Random(seed), 0.03
    midnight = clock.now = NOON - DAY_S / 2
    proxies = [Simulated(start(store=store, clients="{web: {token: web-token, users: true}}")) for _ in range(3)]
    for proxy in proxies:
        sync = proxy.ledger.tally._sync
        sync._store = Unreliable(sync._store, lambda: chance.random() < failing_share)
    running, spent = [], Counter()
    for _ in range(200):
        clock.now = midnight + chance.uniform(-3, 3) if chance.random() < 0.1 else clock.now + 0.1
        proxy, user = chance.choice(proxies), chance.choice(["ann", "bob"])
        running.append((proxy, user, proxy.begin(user=user)))
        if chance.random() < 0.9:
            proxy, user, call = running.pop(chance.randrange(len(running)))
            proxy.end(call)
            spent[day_of(clock.now), user] += 30
        if chance.random() < 0.5:
            chance.choice(proxies).sync()
    failing_share = 0
    for clock.now in midnight - 10, midnight + 10:
        for proxy in proxies * 3:
            proxy.sync()
        day = day_of(clock.now)
        by_user = {user: spent[day, user] for user in ("ann", "bob")}
        assert {user: tokens for user, tokens in tokens_by_user(store, day).items() if tokens} == by_user
        for proxy in proxies:
            assert proxy.ledger.tally.used("web", day, day).tokens == sum(by_user.values())
            assert {user: proxy.ledger.tally.users.spent(day, "web", user).tokens for user in by_user} == by_user
