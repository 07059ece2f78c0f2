"""Cooldowns, trials, hangs, and how far a failure spreads."""

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.routing.health import COOLDOWN_S

BROKEN = Failure(Code.UPSTREAM_ERROR, "broken")
TOO_LONG = Failure(Code.CONTEXT_TOO_LONG, "too long")


def traffic(router, count, to_bad):
    """A request each 0.1 s. Returns the leases that went to r0, which `to_bad` has seen."""
    bad = []
    for _ in range(count):
        router.now += 0.1
        lease = router.open(conversation=int(router.now * 1e3) * 2654435761 % 2**64)
        if lease.selection.replica == "r0:80":
            bad.append(lease)
            to_bad(lease)
        else:
            lease.answered(router.now + 0.05)
            lease.succeeded()
    return bad


def test_a_failing_replica_cools_and_returns_by_a_single_trial(router_of):
    router = router_of(2)
    assert len(traffic(router, 100, lambda lease: lease.failed(BROKEN, router.now))) == 3
    router.now += COOLDOWN_S
    (trial,) = traffic(router, 50, lambda lease: None)
    trial.failed(BROKEN, router.now)
    assert not traffic(router, 50, lambda lease: None)
    router.now += COOLDOWN_S
    assert len(traffic(router, 50, lambda lease: lease.answered(router.now))) > 3


def test_a_hung_replica_gets_no_more_while_its_clients_wait(router_of):
    router = router_of()
    assert 3 <= len(traffic(router, 400, lambda lease: None)) <= 5


def test_a_hung_replica_cools_though_its_clients_give_up_first(router_of):
    router = router_of(2)
    assert len(traffic(router, 100, lambda lease: lease.abandoned(router.now + 0.5))) == 3


def test_clients_that_leave_at_once_say_nothing_of_a_replica(router_of):
    router = router_of(2)
    assert len(traffic(router, 100, lambda lease: lease.abandoned(router.now + 0.1))) > 30


def test_a_fleet_that_is_slow_all_over_is_not_hung(router_of):
    router = router_of(2, "to: [p, q]")
    for _ in range(20):
        router.now += 5
        assert router.open().selection.target.label == "p/*"


def test_a_rate_limit_is_one_replicas_own(router_of):
    router = router_of(2)
    limited = router.open()
    limited.failed(Failure(Code.RATE_LIMIT, "", retry_after_s=60), router.now)
    assert limited.selection.replica not in {router.serve().replica for _ in range(4)}


def test_a_reload_keeps_health_and_a_removed_replica_finishes_its_streams(router_of, config_of):
    router = router_of(3)
    traffic(router, 50, lambda lease: lease.failed(BROKEN, router.now))
    streams = [router.open(), router.open()]
    router.reload(config_of(2))
    assert {router.serve().replica for _ in range(4)} == {"r1:80"}
    assert router.fleet.health("p/*").open_streams == 2
    for lease in streams:
        lease.succeeded()
    router.reload(config_of(2))
    assert set(router.fleet.health("p/*").replicas) == {"r0:80", "r1:80"}


def test_one_request_does_not_visit_a_whole_fleet(router_of):
    router = router_of(100, "to: [p, q], retries: 0")
    assert [selection.target.label for selection in router.fail(router.request(), BROKEN)] == ["p/*"] * 8 + ["q/*"]


def test_an_outage_is_not_multiplied_and_repeats_come_back_after_it(router_of):
    router = router_of(route="to: q")
    calls = [len(router.fail(router.request(), BROKEN)) for _ in range(1000)]
    assert calls[:5] == [3] * 5
    assert sum(calls) <= 1000 * 1.2 + 20
    for _ in range(10):
        router.serve()
    assert len(router.fail(router.request(), BROKEN)) == 3


def test_a_refusal_moves_on_only_if_the_route_or_a_rule_says_so(router_of):
    def targets(route, failure):
        router = router_of(route=route)
        return [selection.target.label for selection in router.fail(router.request(), failure)]

    assert targets("to: [p, q]", TOO_LONG) == ["p/*"]
    assert targets("to: [p, q], failover_on: [BAD_REQUEST]", TOO_LONG) == ["p/*"]
    assert targets("to: [p, q], failover_on: [context_too_long]", TOO_LONG) == ["p/*", "q/*"]
    assert targets("to: [p, q]", Failure(Code.BAD_REQUEST, "no image input", moves_on=True)) == ["p/*", "q/*"]
