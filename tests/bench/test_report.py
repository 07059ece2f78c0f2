"""Which runs count, and the arithmetic from runs to tables, verdicts, plots and the page."""

from xml.etree import ElementTree

import pytest

from bench import page, results, tables
from bench.results import Measured, Results, Run
from bench.run import why_void
from bench.scenarios import SCENARIOS
from bench.suite import until_valid
from bench.targets import TARGETS
from bench.tools import ROOT

CPU = "cpu_us_per_token"


def runs(*costs, void="", **figures):
    return [Run({CPU: cost, **figures}, 100, 100, void=void) for cost in costs]


def headline(**by_peer):
    return Results({"500x80": Measured("today", by_peer)})


def verdicts(measured):
    return {target.words: target.verdict(measured) for target in TARGETS if target.scenario == "500x80"}


@pytest.mark.parametrize(
    ("name", "peer", "figures", "reason"),
    [
        ("500x80", "rawproxy", {"paced": 38_000, "packets_per_token": 0.25, "cores": 0.2}, None),
        ("500x80", "rawproxy", {"paced": 37_900, "packets_per_token": 0.25, "cores": 0.2}, "fell behind"),
        ("500x80", "nginx", {"paced": 40_000, "packets_per_token": 0.9, "cores": 0.7}, "batched"),
        ("500x80", "nginx", {"paced": 40_000, "packets_per_token": 0.9, "cores": 0.99}, None),
        ("2000x80", "nginx", {"paced": 160_000, "packets_per_token": 0.25, "cores": 0.7}, None),
        ("short", "litellm", {"cores": 0.99, "rig_cores": 0.05}, None),
        ("short", "litellm", {"cores": 0.5, "rig_cores": 0.05}, "neither"),
    ],
)
def test_what_is_void(name, peer, figures, reason):
    said = why_void(SCENARIOS[name], peer, figures)
    assert reason in said if reason else said == ""


def test_a_void_run_is_tried_again_but_not_for_ever():
    script = iter(runs(1, void="noise") + runs(2, 3))
    assert [run.figures[CPU] for run in until_valid(lambda: next(script), 3)] == [1, 2]
    assert len(list(until_valid(lambda: runs(1, void="noise")[0], 3))) == 3


def test_median_spread_and_ratio_leave_void_runs_out():
    measured = Measured("", {"nginx": runs(18, 20, 26), "rawproxy": runs(5, 7) + runs(90, void="noise")})
    assert measured.median("nginx", CPU) == 20
    assert measured.spread("nginx", CPU) == pytest.approx(0.2)
    assert measured.ratio("rawproxy", CPU, "nginx") == pytest.approx(0.3)
    assert measured.excess("rawproxy", CPU, "nginx") == -14


def test_targets_are_met_or_missed_by_the_figures():
    found = verdicts(headline(nginx=runs(20, delay_p99_ms=2), rawproxy=runs(4.3, delay_p99_ms=67.5)))
    assert found["CPU per token, × nginx"] == found["streams whole"] == "met"
    assert found["delay p99, ms above nginx"] == "MISSED"
    assert found["system calls per token"] == "not measured"


def test_void_runs_meet_no_target_and_are_reported():
    measured = headline(nginx=runs(90, 90, void="noise"), rawproxy=runs(5))
    assert verdicts(measured)["CPU per token, × nginx"] == "not measured"
    assert "| void " in tables.report(measured)
    assert "Void runs: nginx in `500x80` (2 of 2)" in tables.report(measured)


@pytest.mark.parametrize(
    "broken", [Run({}, 10**5, 10**5 - 1, void="noise"), Run({}, 10**5, 10**5, faults=["bad JSON"])]
)
def test_one_broken_stream_is_neither_voided_nor_rounded_away(broken):
    measured = headline(rawproxy=[*runs(5), broken])
    assert verdicts(measured)["streams whole"] == "MISSED"
    assert "99.99%" in tables.report(measured)


def test_a_scenario_that_is_redone_replaces_the_old_one_whole(tmp_path):
    first = headline(nginx=runs(20), rawproxy=runs(9))
    first.scenarios["tls"] = Measured("today", {"nginx": runs(30)})
    first.save(tmp_path / "first.json")
    headline(rawproxy=runs(5)).save(tmp_path / "second.json")
    combined = results.load(tmp_path / "first.json", tmp_path / "second.json")
    assert combined.scenarios["500x80"].runs == {"rawproxy": runs(5)}
    assert combined.scenarios["tls"] == first.scenarios["tls"]


def test_the_page_is_refreshed_between_its_markers_only(tmp_path):
    original = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    copy = tmp_path / "performance.md"
    copy.write_text(original, encoding="utf-8")
    measured = headline(nginx=runs(20), rawproxy=runs(5))
    measured.scenarios["10x20"] = Measured("today", {"nginx": runs(40), "rawproxy": runs(123)})
    page.refresh(copy, measured)

    text = copy.read_text(encoding="utf-8")
    parts = {found[2]: found[0] for found in page.MARKED.finditer(text)}
    assert page.MARKED.sub("", text) == page.MARKED.sub("", original)
    assert "0.25 × nginx" in parts["headline"]
    assert "123" in parts["losses"] and "500 × 80" not in parts["losses"]
    assert "Not measured." in parts["checks"]
    assert "5.00" in ElementTree.parse(tmp_path / "performance-headline.svg").getroot().itertext()
