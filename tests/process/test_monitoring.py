"""The alert rules and the dashboard of deploy/, under promtool and a real Prometheus."""

import json
import re
import subprocess

import yaml

from tests.support import needs
from tests.support.process import ROOT, Process, write_config
from tests.support.prometheus import Prometheus
from tests.support.streams import ask
from tests.support.vendor import DONE, error, finish, hang, hang_up, stream, text, usage

ALERTS = ROOT / "deploy/alerts.yaml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}
PANELS = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]


def histogram(name, labels, fine, too_much, bad_in_ten):
    within = {fine: 10 - bad_in_ten, too_much: 10, "+Inf": 10}
    return {f'{name}_bucket{{{labels},le="{bound}"}}': f"0+{count}x30" for bound, count in within.items()}


def exchanges(code):
    return {f'rawproxy_exchanges_total{{route="r",code="{each}"}}': "0+10x30" for each in ("OK", code)}


def bad_and_good(series, bad, good):
    return {series: bad}, {series: good}


# For each alert, series that must fire it, and series that must not.
CASES = {
    "RawproxyErrors": (exchanges("TIMEOUT"), exchanges("BAD_REQUEST")),
    "RawproxySlowFirstToken": [
        histogram("gen_ai_server_time_to_first_token_seconds", 'gen_ai_provider_name="p"', 1, 30, n) for n in (5, 0)
    ],
    "RawproxyStutter": [histogram("rawproxy_longest_gap_seconds", 'target="t"', 0.1, 10, n) for n in (5, 0)],
    "RawproxyLoopLag": [histogram("rawproxy_loop_lag_seconds", 'instance="i"', 0.002, 0.25, n) for n in (1, 0)],
    "RawproxyTokensRefused": (exchanges("UNAUTHORIZED"), exchanges("FORBIDDEN")),
    "RawproxyTargetFailing": bad_and_good('rawproxy_target_failing{target="t"}', "0x12 1x17", "0x18 1 0x10"),
    "RawproxyTargetSilent": bad_and_good('rawproxy_target_silent{target="t"}', "0x12 1x17", "0x18 1 0x10"),
    "RawproxyTargetStuttering": bad_and_good('rawproxy_target_stuttering{target="t"}', "1x30", "0 1 " * 15),
    "RawproxyDeadKey": bad_and_good('rawproxy_key_dead{provider="p",position="1"}', "1x30", "1x10 0x20"),
    "RawproxyTargetCooling": bad_and_good('rawproxy_target_resting{target="t"}', "1 1 1 0 " * 8, "0x18 1 0x10"),
    "RawproxyBudgetNearlySpent": (
        {'rawproxy_quota_used_ratio{client="c",quota="cost_per_month"}': "0.95x30"},
        {'rawproxy_quota_used_ratio{client="c",quota="streams"}': "1x30"},
    ),
    "RawproxyWorkersFailing": bad_and_good("rawproxy_worker_exits_total", "0x15 1x15", "1x30"),
    "RawproxyStoreDown": bad_and_good("rawproxy_store_up", "0x30", "1x30"),
    "RawproxyReloadRefused": bad_and_good("rawproxy_config_ok", "0x30", "1x30"),
}


def test_each_alert_fires_when_it_should_and_no_other_does(tmp_path):
    def case(series, firing):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values.strip()} for name, values in series.items()],
            "promql_expr_test": [{"expr": expression, "eval_time": "20m", "exp_samples": samples}],
        }

    assert CASES.keys() == RULES.keys()
    tests = [each for name, (bad, good) in CASES.items() for each in (case(bad, [name]), case(good, []))]
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    for command in (["check", "rules", "--lint-fatal", ALERTS], ["test", "rules", tmp_path / "tests.yaml"]):
        done = subprocess.run([needs.program("promtool"), *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def queries():
    """An alert's without its threshold, so that it has a value while all is well."""
    for rule in RULES.values():
        yield from (re.sub(r"\s(>=?|==) [\d.]+\s*$", "", part) for part in rule["expr"].split(" or "))
    for target in (target for panel in PANELS for target in panel.get("targets", ())):
        yield target["expr"].replace("$job", ".*").replace("$__rate_interval", "1m")


def test_every_query_has_data_from_the_demo(tmp_path, cleanup, new_vendor):
    """The demo's own vendors have no keys, prices, replicas or queue, so a few more stand beside them."""
    needs.program("prometheus")
    answer = stream(text("A whole answer, which comes in a single lump.") + finish() + usage(5, 9) + DONE)
    slow, fast, cut = new_vendor().plays([hang]), new_vendor().plays(answer), new_vendor()
    cut.plays(stream(text("Once"), hang_up), answer)
    refusing = new_vendor().plays(error(401))
    config = f"""
        admin: 127.0.0.1:0
        clients: {{web: {{token: token-of-web, quota: {{tokens_per_day: 100000}}}}}}
        providers:
          slow: {{base_url: ['{slow.url}/a', '{slow.url}/b'], max_streams: 1}}
          one: {{base_url: '{slow.url}', max_streams: 1}}
          fast: {{base_url: '{fast.url}', models: {{m: {{price: {{input: 1, output: 2}}}}}}}}
          cut: {{vendor: vllm, base_url: '{cut.url}'}}
          keyed: {{base_url: '{refusing.url}', keys: [sk-refused]}}
        routes:
          - {{model: hedged, to: [one/h, fast/m], hedge: 20ms}}
          - {{model: replicated, to: slow/m}}
          - {{model: queued, to: one/m, timeouts: {{queue: 20ms}}}}
          - {{model: resumed, to: cut/m, resume: true}}
          - {{model: keyed, to: keyed/m}}
    """
    proxy = cleanup.enter_context(Process("demo", "-c", write_config(tmp_path, config), cwd=tmp_path)).ready()
    prometheus, web = Prometheus(tmp_path, proxy, cleanup), {"x-api-key": "token-of-web"}
    for model in ("demo-failover", "hedged", "resumed", "keyed"):
        ask(proxy, model, headers=web)
    ask(proxy, "keyed")
    held = len(slow.requests)
    body = {"model": "queued", "messages": [{"role": "user", "content": "Hello"}]}
    cleanup.callback(proxy.send("POST", "/v1/stream", body, web).close)
    slow.wait_for_request(held + 1)
    assert ask(proxy, "queued", headers=web)["code"] == "OVERLOADED"

    prometheus.wait_for("rate(rawproxy_queue_wait_seconds_count[1m])")
    assert [query for query in queries() if not prometheus.query(query)] == []
    assert prometheus.query(RULES["RawproxyDeadKey"]["expr"]) == ["1"]
