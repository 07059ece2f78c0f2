"""The last minute's counts, as the workers of one instance share them."""

import random

import pytest

from rawproxy import shared_table
from rawproxy.quota import shared_windows
from rawproxy.quota.activity import Activities
from rawproxy.quota.instance import Instance
from rawproxy.quota.names import COST, TOKENS, rate_name, user_name
from rawproxy.quota.others import sort_presences
from rawproxy.quota.windows import RATE_WINDOW_S
from tests.quota.parts import NOON

SECOND = int(NOON)
WEB = "web", TOKENS
RATE = rate_name("mock", "key", "chat"), TOKENS


def user(number, unit=TOKENS):
    return user_name("web", str(number)), unit


class Workers:
    """Two workers in this one process. `workers[number]` switches to that worker, and gives its activities."""

    def __init__(self):
        self.instance = Instance(2)
        self._activities = [Activities(self.instance) for _ in range(2)]

    def __getitem__(self, number):
        self.instance.table.worker = number
        return self._activities[number]

    def used(self, key, second):
        return [self[number].windows[key].used(second) for number in range(2)]

    def exchange_presences(self, now):
        presences = [self[number].begin_round(now) for number in range(2)]
        name = self.instance.name
        for number in range(2):
            self[number].end_round(sort_presences({f"{name}other": presences[1 - number]}, now, name))


def test_workers_see_each_others_counts_at_once_and_after_one_has_died():
    workers = Workers()
    assert workers.used(WEB, SECOND) == [0, 0]
    workers[0].windows[WEB].add(SECOND, 7)
    workers[1].windows[WEB].add(SECOND, 1)
    assert workers.used(WEB, SECOND) == [8, 8]
    workers.instance.table.release_worker(1)
    replacement = Activities(workers.instance).windows[WEB]
    replacement.add(SECOND, 2)
    assert [replacement.used(SECOND + later) for later in (0, 59, 60)] == [10, 10, 0]


@pytest.mark.parametrize(("key", "span"), [(user(1), 60), (RATE, RATE_WINDOW_S)])
def test_each_worker_has_the_same_total_and_wait_while_rows_are_reused(monkeypatch, key, span):
    def total(at):
        return sum(count for then, count in counted if at - span < then <= at)

    monkeypatch.setattr(shared_windows, "BUCKETS", 1)
    chance, workers, counted, second = random.Random(2), Workers(), [], SECOND
    for _ in range(400):
        step = chance.choice([0, 0, 1, 1, 7, 40, 130])
        second += step
        counted.append((second - chance.choice([0, 30]) * bool(step), chance.randrange(1, 100)))
        workers[chance.randrange(2)].windows[key].add(*counted[-1])
        del counted[:-50]
        assert workers.used(key, second) == [total(second)] * 2
        wait_s = next(later for later in range(span + 1) if total(second + later) < 50)
        assert workers[0].windows[key].wait_until_under(50, second) == wait_s


def test_an_excess_is_carried_once_and_every_worker_sees_it():
    workers = Workers()
    for number in range(2):
        workers[number].windows[WEB].add(SECOND, 70)
    for number in range(2):
        workers[number].windows[WEB].carry_excess(100, 70, SECOND, guessed=0)
    assert [workers.used(WEB, SECOND + later) for later in (59, 60, 119, 120)] == [
        [140] * 2,
        [40] * 2,
        [40] * 2,
        [0] * 2,
    ]


def test_the_rows_that_users_need_do_not_grow_with_their_requests(monkeypatch):
    monkeypatch.setattr(shared_windows, "BUCKETS", 1)
    workers, users = Workers(), [user(number) for number in range(shared_table.USERS_ROWS_PER_BUCKET // 2)]
    for second in range(SECOND, SECOND + 300):
        for key in users:
            workers[second % 2].windows[key].add(second, 1)
    assert [workers.used(key, second) for key in users] == [[60, 60]] * len(users)


def test_users_crowd_out_no_client_or_rate_and_those_with_no_row_are_counted_through_the_store(monkeypatch):
    monkeypatch.setattr(shared_windows, "BUCKETS", 1)
    monkeypatch.setattr(shared_table, "BUCKETS", 1)
    workers, users = Workers(), [user(number) for number in range(200)]
    for key in *users, WEB, RATE:
        for number in range(2):
            workers[number].windows[key].add(SECOND, 5)
        workers[0].reserve((key[0], COST), 3)
    assert workers.used(WEB, SECOND) == workers.used(RATE, SECOND) == [10, 10]
    assert workers[1].reserved(("web", COST), NOON) == 3
    workers.exchange_presences(NOON)
    assert [workers.used(key, SECOND) for key in users] == [[10, 10]] * len(users)


def test_a_count_too_large_for_its_cell_still_fills_the_window():
    workers = Workers()
    workers[0].windows[WEB].add(SECOND, 2**33)
    assert workers[1].windows[WEB].used(SECOND) == 2**31 - 1


def test_a_correction_of_a_second_long_past_takes_no_row_that_is_in_use(monkeypatch):
    """A request that has queued for minutes, and is then refused, is taken off the second in which it was admitted."""
    monkeypatch.setattr(shared_windows, "BUCKETS", 1)
    workers = Workers()
    workers[0].windows[WEB].add(SECOND, 1)
    later = SECOND + 300
    workers[0].windows[RATE].add(later, 7)
    workers[0].windows[WEB].add(SECOND, -1)
    assert workers.used(RATE, later) == [7, 7]
