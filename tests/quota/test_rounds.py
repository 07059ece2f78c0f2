"""A round with a SQLite store does next to nothing while nothing changes, and misses no change."""

import pytest

from rawproxy.llm.errors.failure import Refused
from rawproxy.quota.store.sqlite_counts import SqliteCounts
from rawproxy.quota.tally import SYNC_S
from tests.quota.parts import Simulated

CLIENTS = "{web: {token: web-token, quota: {streams: 2}, users: {quota: {tokens_per_day: 30}}}}"


@pytest.fixture
def pair(start, tmp_path):
    return [Simulated(start(store=tmp_path / "usage.db", clients=CLIENTS)) for _ in range(2)]


def run_rounds(proxies, clock, count):
    for _ in range(count):
        clock.now += SYNC_S
        for proxy in proxies:
            proxy.sync()


def test_most_rounds_are_skipped_while_streams_run_and_their_slots_still_count(pair, clock, monkeypatch):
    full_rounds = []
    exchange = SqliteCounts.exchange_presence
    monkeypatch.setattr(SqliteCounts, "exchange_presence", lambda *args: full_rounds.append(1) or exchange(*args))
    for proxy, user in zip(pair, ("ann", "bob"), strict=True):
        proxy.begin(user=user)
    run_rounds(pair, clock, 200)
    assert len(full_rounds) < 200 * len(pair) / 2
    for proxy in pair:
        with pytest.raises(Refused, match="streams of 2"):
            proxy.begin(user="cy")


@pytest.mark.parametrize("quiet_rounds", range(1, 7))
def test_a_charge_after_a_quiet_spell_takes_one_round_to_arrive(pair, clock, quiet_rounds):
    one, two = pair
    run_rounds(pair, clock, quiet_rounds)
    one.end(one.begin(user="ann"))
    run_rounds(pair, clock, 1)
    assert two.proxy.spending("web")["tokens_today"] == 30
    with pytest.raises(Refused, match="user 'ann'"):
        two.begin(user="ann")
