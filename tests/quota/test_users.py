"""Spending by user: how users are named, charged and limited, and that their names do no harm."""

import csv
import io
import json

import pytest

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.events import Usage
from rawproxy.quota.admission import Reservation
from rawproxy.quota.spent import DAY_S, NOTHING
from rawproxy.quota.store import open_store
from rawproxy.quota.store.base import MAX_USERS, UserBatch
from tests.quota.parts import ANSWER, ENDLESS, NOON, WEB, Simulated, ask, config, stored, ticket_url
from tests.support.harness import events
from tests.support.process import run, serve
from tests.support.vendor import wait_until

DAY = "2030-01-01"
shared_stores = pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)


def clients(users):
    return f"{{web: {{token: web-token, users: {users}}}}}"


def by_header(quota="{}"):
    return clients(f"{{header: X-User, quota: {quota}}}")


def as_user(name):
    return {**WEB, "X-User": name}


def tokens_by_user(store, day=DAY):
    return {user: spent.tokens for (user,), spent in stored(store, day, ["user"]).items()}


@pytest.mark.parametrize(
    ("users", "headers", "fields", "user"),
    [
        ("{header: X-User}", as_user(" ann@example.com"), {"user": "bob"}, "ann@example.com"),
        ("{header: X-User}", as_user("Zoë 李".encode()), {}, "Zoë 李"),
        ("{header: X-User}", WEB, {"user": "bob"}, None),
        ("true", as_user("ann"), {"user": "bob"}, "bob"),
        ("true", WEB, {"user": "", "safety_identifier": "cy"}, "cy"),
        ("true", WEB, {"metadata": {"user_id": 42}}, "42"),
        ("true", WEB, {"user": ["bob"], "metadata": "x"}, None),
        ("off", as_user("ann"), {"user": "bob"}, None),
    ],
)
def test_where_the_name_comes_from(start, users, headers, fields, user):
    proxy = start(clients=clients(users))
    ask(proxy, headers, **fields)
    assert proxy.record().user == user


@pytest.mark.parametrize("quota", ["{tokens_per_day: 60}", "{tokens_per_minute: 60}", "{cost_per_day: 0.06}"])
def test_a_user_past_their_quota_is_refused_and_nobody_else_is(start, clock, quota):
    proxy = start(clients=by_header(quota), models="{chat: {price: {input: 1000, output: 1000}}}")
    for headers, named in (as_user("ann"), "user 'ann'"), (WEB, "the unnamed user"):
        answers = [ask(proxy, headers) for _ in range(3)]
        assert [status for status, _, _ in answers] == [200, 200, 429]
        assert f"{named} of client 'web' has reached its users.quota." in answers[-1][2]["content"]
    assert ask(proxy, as_user("bob"))[0] == 200
    clock.now += 43200
    assert ask(proxy, as_user("ann"))[0] == 200


def test_one_users_reservations_keep_only_that_user_waiting(start, vendor):
    vendor.plays(ENDLESS, ANSWER)
    proxy = start(clients=by_header("{tokens_per_day: 1000}"), more="defaults: {timeouts: {queue: 0}}")
    with proxy.stream(headers=as_user("ann")):
        assert [ask(proxy, as_user(name))[0] for name in ("ann", "bob")] == [429, 200]


@pytest.mark.parametrize("users", ["true", "{header: X-User}"])
def test_a_ticket_carries_its_posts_user(start, tmp_path, users):
    proxy = start(store=tmp_path / "usage.db", clients=clients(users))
    url = ticket_url(proxy, as_user("ann"), user="ann")
    assert list(events(proxy.request("GET", url, headers={"X-User": "bob"})))[-1]["type"] == "done"
    assert proxy.record(2).user == "ann"
    proxy.close()
    report = stored(tmp_path / "usage.db", DAY, ["user", "target"])
    assert {names: (spent.requests, spent.tokens) for names, spent in report.items()} == {("ann", "mock/chat"): (1, 30)}


@pytest.mark.parametrize("seconds_to_first_bill", [0, DAY_S])
def test_a_request_with_two_bills_counts_once_on_its_day_and_under_its_last_target(
    start, tmp_path, clock, seconds_to_first_bill
):
    price = "{chat: {price: {input: 1, output: 1}}}"
    proxy = Simulated(start(store=tmp_path / "usage.db", clients=by_header(), models=price))
    admission, first = proxy.begin(user="ann")
    clock.now += seconds_to_first_bill
    proxy.ledger.charge(admission, first, Usage(1, 2), estimated=False)
    proxy.sync()
    proxy.end((admission, Reservation(proxy.target, "unpriced", Usage(10, 0))))
    proxy.sync()
    for who in "user", "client":
        report = stored(tmp_path / "usage.db", DAY, [who, "target"])
        counted = {target: (each.requests, each.unpriced_requests) for (_, target), each in report.items()}
        assert {target: counts for target, counts in counted.items() if any(counts)} == {"mock/unpriced": (1, 1)}


@shared_stores
def test_ten_thousand_users_on_two_instances_sum_to_the_clients_total(start, store):
    """Each instance meets names that the other has not told it of yet, so the store must keep the bound."""
    quota = by_header("{tokens_per_day: 60}")
    one, two = (Simulated(start(store=store, clients=quota)) for _ in range(2))
    for number in range(MAX_USERS + 2):
        instance = two if number % 2 else one
        instance.end(instance.begin(user=f"user-{number}"))
    for instance in one, two, one:
        instance.sync()
    two.end(two.begin(user="user-0"))
    for instance in one, two:
        with pytest.raises(Refused, match=r"user '\(others\)'"):
            instance.begin(user="one more")
        instance.proxy.close()

    restarted = Simulated(start(store=store, clients=quota))
    with pytest.raises(Refused, match="user 'user-0'"):
        restarted.begin(user="user-0")
    restarted.begin(user="user-1")
    by_user = stored(store, DAY, ["user"])
    assert (len(by_user), by_user["(others)",].requests) == (MAX_USERS + 1, 2)
    assert sum(by_user.values(), NOTHING) == stored(store, DAY, ["client"])["web",]
    top = restarted.proxy.spending("web")["top_users"]
    assert (len(top), top[0]["user"], top[0]["quotas"]["tokens_per_day"]["share"]) == (10, "user-0", 1)


@shared_stores
def test_a_batch_that_is_sent_twice_counts_once(store):
    opened = open_store(store)
    for number in 1, 1, 2, 1:
        opened.counts.users.add(UserBatch("p", number, NOON, [(DAY, "web", 'a",\\', "t", 1, 2, 3, 0, 0, 4, 5)]))
    assert opened.counts.users.history([DAY], by_target=True) == [("web", 'a",\\', "t", 2, 4, 6, 0, 0, 8, 10)]
    opened.close()


@shared_stores
def test_a_store_that_loses_its_data_reopens_no_users_quota(start, store, empty_store):
    proxy = Simulated(start(store=store, clients=by_header("{tokens_per_month: 60}")))
    proxy.end(proxy.begin(user="ann"))
    proxy.sync()
    empty_store()
    proxy.end(proxy.begin(user="ann"))
    for _ in range(3):
        proxy.sync()
        with pytest.raises(Refused):
            proxy.begin(user="ann")
    assert tokens_by_user(store) == {"ann": 60}


@shared_stores
def test_a_clock_that_jumps_ahead_and_back_loses_no_users_spending(start, store, clock):
    one, two = (Simulated(start(store=store, clients=by_header("{tokens_per_day: 60}"))) for _ in range(2))
    for clock.now in NOON, NOON + 500 * 86400, NOON + 2:
        one.end(one.begin(user="ann"))
        one.sync()
        two.sync()
    for instance in one, two:
        with pytest.raises(Refused):
            instance.begin(user="ann")
    assert tokens_by_user(store) == {"ann": 60}


@shared_stores
def test_what_was_spent_before_users_were_named_shows_with_no_user(start, store, vendor, clock):
    proxy = start(store=store)
    ask(proxy)
    proxy.reload(config(vendor, store=store, clients=by_header()))
    ask(proxy, as_user("ann"))
    ask(proxy)
    proxy.close()
    assert tokens_by_user(store) == {"": 60, "ann": 30}


def test_names_stay_text_in_the_log_the_status_the_csv_and_the_store(cleanup, tmp_path, vendor):
    names = ["=SUM(A1)", "<b>x</b>", "two\nlines\u202e", "rp_" + "a" * 40, "x" * 10_000, "x" * 10_001]
    names.append(" " * 1015 + "my web-token")  # The token lies across the point at which a name is cut.
    text = config(vendor, store="usage.db", more="admin: 127.0.0.1:0\n        workers: 2", clients=clients("true"))
    proxy = cleanup.enter_context(serve(tmp_path, text))
    for name in names:
        ask(proxy, user=name)
    logged = sorted(proxy.record(number + 1)["user"] for number in range(len(names)))
    assert logged[:5] == ["<b>x</b>", "=SUM(A1)", "[redacted]", "my [redacted]", "two\\nlines\\u202e"]
    assert [len(name) for name in set(logged[5:])] == [128, 128]
    wait_until(lambda: sorted(each["user"] for each in proxy.status()["clients"]["web"]["top_users"]) == logged)
    assert "SUM" not in proxy.admin("/metrics")[1]
    assert proxy.stop() == 0
    assert [row["user"] for row in json.loads(run("usage", "--json", "--by", "user", cwd=tmp_path).stdout)] == logged
    rows = list(csv.reader(io.StringIO(run("usage", "--csv", "--by", "user", cwd=tmp_path).stdout)))
    assert (len(rows), rows[2][0]) == (1 + len(names), "'=SUM(A1)")
    assert b"web-token" not in (tmp_path / "usage.db").read_bytes()
