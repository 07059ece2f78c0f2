"""Verdicts, notices and the table of failures, from made-up records and a made-up clock."""

import pytest

from rawproxy.admin.notices import notices
from rawproxy.observe import failures
from rawproxy.observe.history import History
from rawproxy.observe.logger import LogLine
from rawproxy.observe.overview import Overview
from rawproxy.observe.record import AttemptRecord, Record
from rawproxy.observe.report import Pace, QueueNow, ReplicaNow, Snapshot, TargetNow
from rawproxy.observe.verdicts import verdicts

QUIET = {"clients": {}, "log_lines_dropped": 0, "config": {"reload_error": None, "needs_restart": [], "warnings": []}}


def request(*attempts, code="OK", **fields):
    return Record("id", "POST", "/", code=code, attempts=list(attempts), **fields)


def answered(target="p/m", wait_s=0.2):
    return AttemptRecord(target, first_token_s=wait_s, longest_gap_s=0.05)


def given_up(after_s):
    return request(AttemptRecord("p/m", duration_s=after_s), code="CANCELLED")


ANSWERED = request(answered())
LOST_HEDGE = request(AttemptRecord("p/m", "CANCELLED", duration_s=0.1), answered("other/m"))
NEEDLESS_HEDGE = request(AttemptRecord("p/m", "CANCELLED", duration_s=0.1, hedge=True), answered("other/m"))
FAILED = request(AttemptRecord("p/m", "TIMEOUT"), code="TIMEOUT")
EMPTY = request(AttemptRecord("p/m", first_token_s=0.2, longest_gap_s=0, empty="CONTENT_BLOCKED"))
LATE = request(answered(wait_s=2.5))


def written_in(seconds):
    return request(AttemptRecord("p/m", first_token_s=0.2, longest_gap_s=0.3, duration_s=seconds), output_tokens=100)


def history_of(records, now=0):
    history = History(0)
    for record in records:
        history.add(record, now)
        if reason := failures.why_it_failed(record):
            history.note_failure(record, reason, now)
    return history


@pytest.mark.parametrize(
    ("records", "pace", "word"),
    [
        ([], Pace(), "idle"),
        ([given_up(2)], Pace(), "silent"),
        ([given_up(0.3)] * 2, Pace(), "silent"),
        ([given_up(0.1)] * 5, Pace(), "idle"),
        ([ANSWERED] * 100 + [given_up(2)] * 3, Pace(), "silent"),
        ([ANSWERED, given_up(2), *[ANSWERED] * 8] * 5, Pace(), "steady"),
        ([request(answered(wait_s=20))] + [given_up(5)] * 5, Pace(), "steady"),
        ([LOST_HEDGE] * 5, Pace(), "silent"),
        ([*[ANSWERED] * 19, LOST_HEDGE] * 3, Pace(), "steady"),
        ([NEEDLESS_HEDGE] * 5, Pace(), "idle"),
        ([ANSWERED] * 9 + [FAILED], Pace(), "failing"),
        ([ANSWERED] * 100, Pace(streams=10, silent=8), "silent"),
        ([ANSWERED] * 100, Pace(streams=10, silent=1), "steady"),
        ([], Pace(streams=1, gaps=1, gap_sum=0.8, gap_max=0.8), "stuttering"),
        ([ANSWERED, EMPTY] * 3, Pace(), "gives empty answers"),
        ([ANSWERED] * 20 + [EMPTY] * 3, Pace(), "steady"),
        ([ANSWERED] * 10 + [LATE] * 10, Pace(), "slower than usual"),
        ([ANSWERED] * 10 + [LATE] * 10 + [ANSWERED], Pace(), "steady"),
        ([ANSWERED] * 10 + [request(answered(wait_s=0.9))] * 10, Pace(), "steady"),
        ([ANSWERED] * 10 + [ANSWERED, *[LATE] * 5] * 10 + [LATE] * 10, Pace(), "steady"),
        ([LATE] * 30, Pace(), "steady"),
        ([written_in(2)] * 10 + [written_in(20)] * 10, Pace(), "slower than usual"),
    ],
)
def test_a_targets_verdict(records, pace, word):
    assert verdicts({"p/m": TargetNow(pace=pace)}, history_of(records).recent(1))["p/m"].words[0] == word


def test_a_target_that_failed_does_not_turn_idle_by_waiting():
    history = history_of([FAILED])
    verdict = verdicts({"p/m": TargetNow()}, history.recent(600))["p/m"]
    assert (verdict.words[0], verdict.remarks) == ("failed when last tried", ["TIMEOUT, 10 min ago"])
    history.add(ANSWERED, 600)
    assert verdicts({"p/m": TargetNow()}, history.recent(700))["p/m"].words == ["idle"]


def notices_of(history, now=1, targets=None, queues=None):
    snapshot = Snapshot(1, "", 0, 0, 0, 0, 0, True, targets or {}, [], b"", queues or {})
    found = notices(QUIET, Overview({1: snapshot}, frozenset(), history.recent(now)))
    return [f"{notice.level}: {notice.text}" for notice in found]


def test_failures_that_matter_get_a_notice_which_fades():
    fine = request(route="chat")
    overloaded = request(code="OVERLOADED", route="chat", reason="no slot")
    history = history_of([fine, overloaded] * 12)
    said = "12 of 24 requests to chat failed with OVERLOADED in the last"
    assert notices_of(history) == [f"error: {said} minute. The latest: no slot"]
    assert notices_of(history, 180) == [f"warning: {said} 5 minutes. The latest, 3 min ago: no slot"]
    assert notices_of(history, 400) == []
    assert notices_of(history_of([fine] * 100 + [overloaded])) == []
    assert notices_of(history_of([request(code="NOT_FOUND")] * 2)) == []


def test_a_slowdown_is_named_with_its_figures_until_it_has_become_usual():
    history = history_of([ANSWERED] * 10 + [LATE] * 10)
    assert notices_of(history, targets={"p/m": TargetNow()}) == [
        "warning: p/m is slower than usual: its first token takes 2.5 s, and usually 200 ms."
    ]
    history.add(LATE, 4000)
    assert notices_of(history, 4001, targets={"p/m": TargetNow()}) == []


def test_a_worker_that_was_held_up_says_so_for_as_long_as_its_gaps_count_against_targets():
    history = History(0)
    history.loop_lags.of(1, 0).add(0.8)
    [notice] = notices_of(history, 40)
    assert notice.startswith("warning: Worker 1 was held up for 800 ms in the last minute")
    assert notices_of(history, 70) == []


def test_empty_answers_get_one_notice():
    assert notices_of(history_of([EMPTY] * 3), targets={"p/m": TargetNow()}) == [
        "error: p/m gives empty answers: 3 of 3 attempts ended with no output, 3 of them because of a content filter."
    ]


@pytest.mark.parametrize(
    ("durations", "apart_s", "is_timeout"),
    [([15.0, 15.1, 14.9, 15.0, 15.2], 5, True), ([15, 4, 9, 15, 30], 5, False), ([15] * 20, 0, False)],
)
def test_clients_that_all_leave_after_the_same_time_have_a_timeout(durations, apart_s, is_timeout):
    history = History(0)
    for number, duration_s in enumerate(durations):
        left = request(answered(), code="CANCELLED", route="chat", first_token_s=0.2, duration_s=duration_s)
        history.add(left, number * apart_s)
    found = notices_of(history, 30)
    assert ["Clients of chat keep leaving in mid-answer, each after 15 s" in text for text in found] == [
        True
    ] * is_timeout
    assert notices_of(history, 400) == []


def test_a_trouble_that_only_the_log_knows_gets_a_notice():
    lines = [b"2026-01-05T03:12:09Z warning: a tunnel is down\n", b"2026-01-05T03:12:10Z info: reloaded\n"]
    log = [LogLine.parse(line)._replace(logged_at=0) for line in lines]
    for now, expected in (1, ["In the last minute, the log said: a tunnel is down"]), (100, []):
        found = notices(QUIET, Overview({}, frozenset(), History(0).recent(now), log))
        assert [notice.text for notice in found] == expected


def test_a_failure_that_failover_hides_is_still_explained():
    hidden = request(AttemptRecord("p/m", "UPSTREAM_ERROR", "connection refused"), answered("other/m"))
    assert notices_of(history_of([hidden]), targets={"p/m": TargetNow()}) == [
        "error: p/m is failing: 1 of 1 attempt failed, the last with UPSTREAM_ERROR: connection refused."
    ]


def test_a_remark_names_the_replica_that_failed_and_does_not_blame_clients_for_a_refusal():
    failed = AttemptRecord("p/m", "MODEL_NOT_FOUND", "no such model", replica="gpu2:8000")
    refused = AttemptRecord("p/m", "BAD_REQUEST", "not permitted")
    history = history_of([request(failed, answered()), request(refused, code="BAD_REQUEST")])
    assert verdicts({"p/m": TargetNow()}, history.recent(1))["p/m"].remarks == [
        "1 of 2 attempts failed, the last at gpu2:8000 with MODEL_NOT_FOUND: no such model",
        "it refused 1 attempt, the last with BAD_REQUEST: not permitted",
    ]


def test_answers_that_ran_out_of_tokens_say_so():
    spent = request(AttemptRecord("p/m", first_token_s=0.2, longest_gap_s=0, empty="OUTPUT_LIMIT"))
    [notice] = notices_of(history_of([spent] * 3), targets={"p/m": TargetNow()})
    assert notice.endswith("ended with no output, 3 of them because `max_tokens` ran out.")


def test_one_kind_of_notice_cannot_bury_the_others():
    history = history_of(request(code="TIMEOUT", route=f"route{number}") for number in range(500))
    replicas = {f"r{number}": ReplicaNow(state="resting") for number in range(500)} | {"good": ReplicaNow()}
    found = notices_of(history, targets={"p/m": TargetNow(replicas=replicas)}, queues={"p": QueueNow(3, 2.5)})
    assert found[5:] == [
        "error: And 495 more, one for each route or code.",
        "error: p/m has 500 of 501 replicas failing or silent: r0, r1, r2, r3, r4 and 495 more.",
        "warning: p is at its limit, and its queue has 3 requests waiting, the longest for 2.5 s.",
    ]


def test_a_flood_of_one_failure_does_not_push_out_another():
    table = failures.RecentFailures()
    table.add(Record("the-rare-one", "POST", "/", "web", code="TIMEOUT"), "Too slow", 0)
    for number in range(3 * failures.MAX_FAILURES):
        table.add(Record(f"flood-{number}", "POST", "/", code="UNAUTHORIZED"), "no token", 0)
    assert len(table) == failures.MAX_FAILURES
    assert [row.request_id for row in table.search("WEB slow")] == ["the-rare-one"]
    assert table.search("")[0].request_id == f"flood-{number}"


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (request(answered(), code="CANCELLED", status=200, first_token_s=0.2), None),
        (request(answered(), code="CANCELLED", status=200, first_token_s=0.2, longest_gap_s=9), "paused for up to 9.0"),
        (given_up(2), "before any output from p/m"),
        (request(code="CANCELLED", queued_s=3), "while it waited in the queue"),
        (request(answered(), code="CANCELLED", status=200, reason="it stopped reading"), "it stopped reading"),
        (request(status=404), None),
        (request(status=503), "the upstream answered 503"),
    ],
)
def test_what_counts_as_a_failure(record, reason):
    found = failures.why_it_failed(record)
    assert reason in found if reason else found is None
