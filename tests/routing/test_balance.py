"""How requests and conversations are spread."""

import random
from collections import Counter

import pytest

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.routing.rendezvous import Ranking

CANARY = "to: [[{target: p, weight: 9}, {target: q, weight: 1}]]"


def conversations(count, seed=1):
    rng = random.Random(seed)
    return [rng.getrandbits(64) for _ in range(count)]


@pytest.mark.parametrize("count", [2, 8, 300])
def test_a_ranking_is_even_and_losing_a_name_leaves_the_order_of_the_rest(count):
    names = [f"10.0.0.{number}" for number in range(count)]
    whole, rest, keys = Ranking(names), Ranking(names[:-1]), conversations(count * 100)
    firsts = Counter(next(whole.order(key)) for key in keys)
    assert len(firsts) == count
    assert 60 < min(firsts.values()) <= max(firsts.values()) < 140
    for key in keys[:20]:
        assert [at for at in whole.order(key) if at != count - 1] == list(rest.order(key))
        assert sorted(whole.order(key)) == list(range(count))


@pytest.mark.parametrize("count", [8, 100])
def test_least_streams_keeps_replicas_level(router_of, count):
    router = router_of(count)
    loads = Counter(router.open().selection.replica for _ in range(count * 10))
    assert len(loads) == count
    assert max(loads.values()) <= 11


def test_weights_are_shares_of_requests(router_of):
    router = router_of(route=CANARY)
    assert 98 <= sum(router.serve().target.label == "q/*" for _ in range(1000)) <= 102


def test_under_affinity_weights_are_shares_of_conversations(router_of):
    router, keys = router_of(route=CANARY), conversations(2000)
    first, second = ([router.serve(conversation=key).target.label for key in keys] for _ in range(2))
    assert first == second
    assert 160 <= first.count("q/*") <= 240


@pytest.mark.parametrize("conversation", [None, 7])
def test_weight_0_takes_none_while_another_can(router_of, conversation):
    router = router_of(2, "to: [[{target: q, weight: 0}, {target: p, weight: 1}]]", "max_streams: 5")
    labels = [router.open(conversation=conversation).selection.target.label for _ in range(11)]
    assert labels == ["p/*"] * 10 + ["q/*"]


def test_a_cooling_equals_share_goes_to_the_others_in_proportion(router_of):
    router = router_of(route="to: [[{target: q/a, weight: 6}, {target: q/b, weight: 3}, {target: q/c, weight: 1}]]")
    router.fleet.health("q/a").replica("").cools_until = router.now + 10
    assert 245 <= sum(router.serve().model == "c" for _ in range(1000)) <= 255


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_conversations_stay_and_the_load_is_bounded(router_of, processes, seed):
    routers, rng, keys = [router_of() for _ in range(processes)], random.Random(seed), conversations(400, seed)
    homes, loads, stays, running = {}, Counter(), [], []
    for _ in range(5):
        for key in rng.sample(keys, len(keys)):
            running.append(lease := rng.choice(routers).open(conversation=key))
            lease.answered(routers[0].now)
            loads[lease.selection.replica] += 1
            stays += [homes[key] == lease.selection.replica] if key in homes else []
            homes[key] = lease.selection.replica
            if len(running) > 64:
                running.pop(rng.randrange(64)).succeeded()
    assert sum(stays) >= 0.95 * len(stays)
    assert max(loads.values()) <= 1.25 * 2000 / 8


def test_one_long_conversation_stays_on_an_idle_fleet_beside_its_side_requests(router_of):
    router = router_of()
    side = [router.open(conversation=7) for _ in range(2)]
    assert {router.serve(conversation=7).replica for _ in range(200)} == {side[0].selection.replica}


def test_many_requests_under_one_key_spread_within_the_bound(router_of):
    router = router_of()
    assert max(Counter(router.open(conversation=7).selection.replica for _ in range(160)).values()) <= 1.25 * 20


@pytest.mark.parametrize("loss", ["cools", "is removed"])
def test_a_lost_replica_moves_few_conversations_but_its_own(router_of, config_of, loss):
    router, keys = router_of(), conversations(400)
    before = {key: router.serve(conversation=key).replica for key in keys}
    if loss == "cools":
        router.fleet.health("p/*").replica("r7:80").cools_until = router.now + 10
    else:
        router.reload(config_of(7))
    after = {key: router.serve(conversation=key).replica for key in keys}
    stays = [after[key] == before[key] for key in keys if before[key] != "r7:80"]
    assert "r7:80" not in after.values()
    assert sum(stays) >= 0.95 * len(stays)


def test_a_conversation_keeps_its_key_and_moves_only_while_that_cools(router_of):
    router, keys = router_of(1, provider="keys: [key-a, key-b, key-c]"), conversations(90)
    before = [router.serve(conversation=key).key for key in keys]
    assert min(Counter(before)[name] for name in ("key-a", "key-b", "key-c")) > 15
    router.open(conversation=keys[0]).failed(Failure(Code.RATE_LIMIT, ""), router.now)
    after = [router.serve(conversation=key).key for key in keys]
    assert [old != new for old, new in zip(before, after, strict=True)] == [old == before[0] for old in before]


def test_stored_state_is_looked_for_where_its_conversation_lives(router_of):
    router = router_of(route=CANARY, provider="keys: [key-a, key-b]")
    for key in conversations(50):
        assert router.fail(router.request(conversation=key, pinned=True), Failure(Code.MODEL_NOT_FOUND, "")) == [
            router.serve(conversation=key)
        ]
