"""`rawproxy usage`, on each kind of store."""

import contextlib
import csv
import io
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from rawproxy.cli import main
from rawproxy.quota.accounts import Accounts
from rawproxy.quota.spent import Spent
from rawproxy.quota.store import open_store
from rawproxy.quota.store.base import Presence
from rawproxy.quota.sync import Sync
from tests.support.redis_server import RedisServer

TODAY = date(2030, 3, 15)
NOW = datetime(2030, 3, 15, 12, tzinfo=UTC).timestamp()
DIME = Spent(1, 10, 20, cost=10**11)


@pytest.fixture(params=["sqlite", "redis"])
def store(request, cleanup, tmp_path, monkeypatch):
    location = str(tmp_path / "usage.db")
    if request.param == "redis":
        location = cleanup.enter_context(contextlib.closing(RedisServer(tmp_path))).url
    (tmp_path / "config.yaml").write_text(f'store: "{location}"\nclients: {{web: {{token: "${{NOT_SET}}"}}}}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.time", lambda: NOW)
    return location


def fill(location, charges, process="v2-a"):
    accounts = Accounts()
    accounts.charge(process, charges)
    with contextlib.closing(open_store(location)) as store:
        Sync(store.counts, process).run(accounts.copies, Presence(NOW, {}))


@pytest.fixture
def usage(capsys):
    def run(*words):
        assert main(["usage", *words]) == 0
        out = capsys.readouterr().out
        return json.loads(out, parse_float=Decimal) if "--json" in words else out

    return run


def test_any_run_of_days_by_any_grouping(store, usage):
    days = [str(TODAY - timedelta(back)) for back in range(70)]
    for process in ("v2-a", "v2-b"):
        fill(store, {(day, client, "a/m"): DIME for day in days for client in ("web", "app")}, process)

    def costs(by, *words):
        return [(*[row[name] for name in by.split(",")], row["cost"]) for row in usage("--json", "--by", by, *words)]

    assert costs("client") == [("app", 3), ("web", 3)]
    assert costs("month", "--since", "2030-01-27") == [("2030-01", 2), ("2030-02", Decimal("11.2")), ("2030-03", 6)]
    assert costs("target,client", "--since", "0001-01-01") == [("a/m", "app", 14), ("a/m", "web", 14)]
    assert costs("target", "--until", "2030-02-10") == [("a/m", 4)]
    assert usage("--json", "--by", "Day, client", "--since", str(TODAY), "--until", "9999-12-31")[1] == {
        "day": "2030-03-15",
        "client": "web",
        "requests": 2,
        "input_tokens": 20,
        "output_tokens": 40,
        "cost": Decimal("0.2"),
        "unpriced_requests": 0,
    }


def test_large_sums_stay_exact(store, usage):
    for process in ("v2-a", "v2-b", "v2-c"):
        fill(store, {(str(TODAY), "web", "a/m"): Spent(1, cost=4_000_000 * 10**12 + 999_999)}, process)
    assert usage("--json")[0]["cost"] == Decimal("12000000.000002999997")


def test_the_table(store, usage):
    rows = {
        ("web", "a/m"): Spent(1200, 3_400_000, 56_000, 0, 2, 1234_567 * 10**9),
        ("web", "b/local"): Spent(3, 30, 60, 3),
        ("app", "a/m"): Spent(1, 1, 1, cost=1),
    }
    fill(store, {(str(TODAY), *names): spent for names, spent in rows.items()})
    assert usage("--by", "client,target").splitlines()[:7] == [
        "From 2030-03-01 to 2030-03-15, in UTC and US dollars.",
        "",
        "client  target   requests  input tokens  output tokens       cost  unpriced requests",
        "app     a/m             1             1              1      <0.01",
        "web     a/m         1,200     3,400,000         56,000  ~1,234.57",
        "web     b/local         3            30             60   unpriced                  3",
        "total               1,204     3,400,031         56,061  ~1,234.57                  3",
    ]


def test_days_that_are_no_longer_kept_do_not_pass_for_free(store, capsys):
    fill(store, {(str(TODAY), "web", "a/m"): DIME})
    for since, warned in ("2029-02-07", True), ("2029-02-08", False):
        assert main(["usage", "--since", since]) == 0
        assert ("days before 2029-02-08 are no longer kept" in capsys.readouterr().err) == warned


def test_any_name_is_written_whatever_the_locale(store, monkeypatch):
    fill(store, {(str(TODAY), "web", "a/模型"): DIME})
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert main(["usage", "--by", "target", "--json"]) == 0
    assert json.loads(out.buffer.getvalue())[0]["target"] == "a/模型"


def test_no_name_becomes_a_formula(store, usage):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", 'a,"=1', "团队"]
    fill(store, {(str(TODAY), name, "a/m"): DIME for name in names})
    text = usage("--csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["cost"] for row in rows] == ["0.1"] * len(names)
    assert {"'=1+1", "团队", 'a,"=1'} < {row["client"] for row in rows}
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


@pytest.mark.parametrize(
    ("store_line", "words", "status", "complaint"),
    [
        ("workers: 1", [], 2, "no `store`"),
        ("store: absent.db", [], 1, "does not exist"),
        ("store: absent.db", ["--since", "2020-02-02", "--until", "2020-02-01"], 2, "is after"),
        ("store: absent.db", ["--since", "yesterday"], 2, "YYYY-MM-DD"),
        ("store: absent.db", ["--by", "team"], 2, "client, user, target, day, month"),
    ],
)
def test_mistakes(tmp_path, capsys, store_line, words, status, complaint):
    (tmp_path / "config.yaml").write_text(store_line)
    with pytest.raises(SystemExit) as caught:
        raise SystemExit(main(["usage", "-c", str(tmp_path / "config.yaml"), *words]))
    assert (caught.value.code, complaint in capsys.readouterr().err) == (status, True)
    assert not (tmp_path / "absent.db").exists()
