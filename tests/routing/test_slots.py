"""Slots and the queue's order."""

from collections import Counter

import pytest

from rawproxy.routing import slots
from rawproxy.routing.failover import Full


def test_a_full_replica_gives_way_to_its_equals_and_then_to_the_next_target(router_of):
    router = router_of(2, "to: [p, q]", "max_streams: 1")
    assert sorted(router.open(conversation=7).selection.replica for _ in range(2)) == ["r0:80", "r1:80"]
    assert router.open(conversation=7).selection.target.label == "q/*"


def test_slots_are_the_replicas_whichever_model_takes_them(router_of):
    router = router_of(1, "to: [p/a, p/b], timeouts: {queue: 7s}", "max_streams: 1")
    held = router.open()
    assert router.open() == Full(frozenset("p"), 7)
    held.close()
    held.close()
    assert router.open().selection.model == "a"
    assert isinstance(router.open(), Full)


def test_a_request_that_waits_for_one_replica_holds_up_nobody_at_the_others(router_of):
    router, woken = router_of(2, provider="max_streams: 1"), []
    held, pinned = router.open(pinned=True), router.request(pinned=True)
    router.fleet.slots.join(pinned.position, pinned.next(router.now).lines, lambda: woken.append(pinned))
    router.now += 1
    assert router.open().replica is not held.replica
    held.close()
    assert woken == [pinned]
    assert isinstance(router.open(), Full)
    assert pinned.next(router.now).replica is held.replica


@pytest.fixture
def line(router_of):
    """A router whose only slot is held, and a way to queue behind that."""
    router, woken = router_of(1, provider="max_streams: 1"), []

    def join(priority):
        router.now += 1
        request = router.request(priority)
        router.fleet.slots.join(request.position, request.next(router.now).lines, lambda: woken.append(request))
        return request

    return router, router.open(), join, woken


def test_the_queue_goes_by_priority_and_then_age_and_nobody_jumps_it(line):
    router, held, join, woken = line
    batch, early, late, urgent = join(-1), join(0), join(0), join(5)
    for request in urgent, early, late, batch:
        held.close()
        assert woken[-1] is request
        router.now += 1
        assert isinstance(router.open(priority=-1), Full)
        held = request.next(router.now)
        router.fleet.slots.leave(request.position)
    assert not router.fleet.slots.lines


def test_a_waiter_that_leaves_as_its_turn_comes_passes_the_turn_on(line):
    router, held, join, woken = line
    first, second = join(0), join(0)
    held.close()
    router.fleet.slots.leave(first.position)
    assert woken == [first, second]
    assert second.next(router.now).selection


def test_a_full_queue_puts_out_whoever_stands_last(line, monkeypatch):
    monkeypatch.setattr(slots, "MAX_QUEUED", 2)
    router, _, join, woken = line
    old, new, urgent, newest = join(-1), join(-1), join(0), join(-1)
    assert woken == [new, newest]
    assert router.fleet.slots.lines == {"p": [urgent.position, old.position]}


@pytest.mark.parametrize(("before", "after"), [([0], [0, 1]), ([0], [1, 0]), ([0, 1], [0]), ([0, 1], [2, 1, 0])])
@pytest.mark.parametrize("limited_before", [True, False])
def test_a_server_keeps_its_count_when_a_reload_changes_the_replicas(
    router_of, config_of, before, after, limited_before
):
    router = router_of(before, provider="max_streams: 8" if limited_before else "")
    leases = [router.open() for _ in range(8 * len(before))]
    router.reload(config_of(after, provider="max_streams: 8"))

    def fill():
        while hasattr(lease := router.open(), "selection"):
            leases.append(lease)
        return Counter(lease.selection.dialect("openai").origin.address.host for lease in leases)

    assert fill() == {f"r{number}": 8 for number in {*before, *after}}
    while leases:
        leases.pop().close()
    assert fill() == {f"r{number}": 8 for number in after}
