"""The table of numbers that workers share, with real forked processes where that matters."""

import contextlib
import os
import signal

import pytest

from rawproxy import shared_table
from rawproxy.shared_table import SharedTable
from tests.support.vendor import wait_until

SLOT = ("slots", "gpus")
RESERVED = ("app", "tokens")


@contextlib.contextmanager
def as_worker(table, number):
    before, table.worker = table.worker, number
    yield
    table.worker = before


def fork(table, number, work):
    if pid := os.fork():
        return pid
    try:
        table.worker = number
        work()
    finally:
        os._exit(0)


def test_a_limit_holds_across_workers_and_a_dead_one_gives_back_what_it_held():
    table = SharedTable(2)
    assert table.take(SLOT, 2)
    with as_worker(table, 1):
        assert [table.take(SLOT, 2), table.take(SLOT, 2)] == [True, False]
    table.release_worker(1)
    assert table.total(SLOT) == 1


def test_only_workers_that_are_alive_are_waited_for():
    now = [100.0]
    table = SharedTable(3, lambda: now[0])
    for number, value in enumerate((5, 6, 0)):
        with as_worker(table, number):
            table.put(SLOT, 99)
            table.put(SLOT, value)
            table.show_life()
    assert table.others(SLOT) == [6, 0]
    now[0] += 1
    assert table.others(SLOT) == []
    assert table.total(SLOT) == 11


def test_rows_are_reused_and_a_flood_of_users_blocks_no_slot(monkeypatch):
    monkeypatch.setattr(shared_table, "BUCKETS", 1)
    table = SharedTable(2)
    accepted = [table.put(("user", str(number)), 1, of_user=True) for number in range(1000)]
    assert sum(accepted) == shared_table.USERS_ROWS_PER_BUCKET
    assert table.total(("user", "999")) == 0
    for number in range(1000):
        assert table.take(("slots", str(number)), 1)
        table.add(("slots", str(number)), -1)
    table.put(("user", "0"), 0)
    assert table.put(("user", "999"), 3, of_user=True)
    assert (table.total(("user", "999")), table.total(("user", "0"))) == (3, 0)


def test_a_number_too_large_for_its_cell_stays_at_the_largest():
    table = SharedTable()
    table.add(RESERVED, 10**30)
    assert table.total(RESERVED) == 2**63 - 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_check_and_a_change_are_one_step_across_processes():
    table = SharedTable(3)

    def spend():
        for _ in range(2000):
            with table.locked():
                if table.total(RESERVED) < 3000:
                    os.sched_yield()
                    table.add(RESERVED, 1)

    for pid in [fork(table, number, spend) for number in range(3)]:
        os.waitpid(pid, 0)
    assert table.total(RESERVED) == 3000


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_that_is_killed_with_the_lock_blocks_nobody():
    table = SharedTable(2)

    def hang():
        with table.locked():
            table.take(SLOT, 1)
            signal.pause()

    pid = fork(table, 1, hang)
    try:
        wait_until(lambda: table.total(SLOT))
        assert table.holds_lock(1)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    table.release_worker(1)
    assert not table.holds_lock(1)
    assert table.take(SLOT, 1)
