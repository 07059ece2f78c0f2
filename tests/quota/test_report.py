"""A report over counts that release 0.1 wrote, and that no proxy has migrated yet."""

import contextlib

import pytest

from rawproxy.quota.migration import Migration
from rawproxy.quota.report import read_report
from rawproxy.quota.spent import Spent
from rawproxy.quota.store import open_store
from tests.quota.parts import VERSION_1, run_sql

DAYS = ["2029-12-31", "2030-01-01"]


@pytest.mark.parametrize("migrated_meanwhile", [False, True])
def test_old_counts_are_in_it_once(tmp_path, cleanup, monkeypatch, migrated_meanwhile):
    path = tmp_path / "usage.db"
    run_sql(path, VERSION_1)
    ours, theirs = (cleanup.enter_context(contextlib.closing(open_store(str(path)))).counts for _ in range(2))
    Migration(ours).run(DAYS[-1], seconds=0)
    run_sql(path, "UPDATE spending SET requests = 5 WHERE day = '2030-01-01'")
    write = ours.write

    def write_after_the_other_process(change):
        Migration(theirs).run(DAYS[-1])
        return write(change)

    if migrated_meanwhile:
        monkeypatch.setattr(ours, "write", write_after_the_other_process)
    assert read_report(ours, DAYS, ["month", "client", "target"], DAYS[-1]) == {
        ("2029-12", "web", ""): Spent(9, 9, 9, unpriced_requests=9),
        ("2030-01", "web", ""): Spent(5, 20, 50, unpriced_requests=5),
    }
