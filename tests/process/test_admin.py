"""The admin listener of a real process, and a real Prometheus scraping it."""

import contextlib
import http.client
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.support import needs
from tests.support.process import serve
from tests.support.prometheus import Prometheus
from tests.support.streams import Streams, ask
from tests.support.vendor import DONE, error, finish, stream, text, usage, wait_until

ANSWER = stream(text("Hello,"), text(" there"), finish(), usage(5, 2), DONE)


def test_it_answers_only_what_it_serves(site):
    proxy = site.serve()
    assert proxy.admin("/healthz") == (200, "ok\n")
    assert proxy.admin("/metrics", "HEAD") == (200, "")
    assert proxy.admin("/status", "POST")[0] == 405
    assert proxy.admin("/v1/models")[0] == 404
    assert proxy.request("GET", "/metrics").status == 404
    assert proxy.metric("rawproxy_exchanges_total") == 1


def test_on_loopback_it_tells_nothing_to_a_page_under_another_name(site):
    proxy = site.serve()

    def status(path, host):
        with contextlib.closing(http.client.HTTPConnection(proxy.admin_url.removeprefix("http://"))) as connection:
            connection.request("GET", path, headers={"Host": host})
            return connection.getresponse().status

    for path in "/status", "/failures", "/history", "/metrics":
        assert (status(path, "elsewhere.example.com:9090"), status(path, "localhost:1234")) == (403, 200)
    assert status("/readyz", "elsewhere.example.com") == 200


def test_readiness_does_not_depend_on_a_vendor(site):
    site.quick.plays(error(500))
    proxy = site.serve()
    assert ask(proxy)["code"] == "UPSTREAM_ERROR"
    assert proxy.status()["targets"]["quick/m"]["state"] == "resting"
    assert proxy.metric("rawproxy_target_resting", target="quick/m") == 1
    assert proxy.metric("rawproxy_attempts_total", target="quick/m", code="UPSTREAM_ERROR") == 3
    assert proxy.admin("/readyz")[0] == 200


def test_failures_are_found_whichever_worker_had_them(site):
    site.quick.plays(error(400, "\ud800", "\ud800"))
    proxy = site.serve("workers: 2\nlog_vendor_errors: true")
    held = Streams(proxy, site.slow, 2)
    with ThreadPoolExecutor(8) as pool:
        pool.map(lambda number: ask(proxy, "typo", headers={"X-Request-Id": f"report-{number}"}), range(24))
    ask(proxy)
    assert held.end() == ["whole"] * 2

    def search(query):
        return json.loads(proxy.admin(f"/failures?{query}")[1])

    wait_until(lambda: search("")["kept"] == 25)
    [found] = search("q=REPORT-17")["failures"]
    assert (found["request_id"], found["code"], found["model"]) == ("report-17", "MODEL_NOT_FOUND", "typo")
    assert found["reason"].startswith("no route matches") and "target" not in found
    assert [row["target"] for row in search("q=bad_request+quick")["failures"]] == ["quick/m"]
    assert (search("q=typo&limit=2")["matching"], len(search("q=typo&limit=2")["failures"])) == (24, 2)
    assert {proxy.admin(f"/failures?{query}")[0] for query in ("limit=-1", "limit=many", "id=report-17")} == {400}


def test_status_shows_a_key_by_its_position(tmp_path, vendor):
    vendor.plays(error(401), ANSWER)
    config = f"""
        admin: 127.0.0.1:0
        providers: {{p: {{dialect: openai, base_url: '{vendor.url}', keys: [sk-refused, sk-accepted]}}}}
        routes: [{{model: quick, to: p}}]
        clients: {{web: {{token: token-of-web}}}}
    """
    with serve(tmp_path, config) as proxy:
        ask(proxy, headers={"x-api-key": "token-of-web"})
        status = proxy.status()
    first, second = status["keys"]["p"]
    assert (first["position"], first["state"], first["code"]) == (1, "resting", "AUTH_FAILED")
    assert second == {"position": 2, "state": "ready"}
    assert status["clients"]["web"]["tokens_today"] == 7


def test_a_clients_words_make_no_new_series(tmp_path, vendor):
    provider = f"providers: {{p: {{dialect: openai, base_url: '{vendor.url}'}}}}"
    with serve(tmp_path, f"admin: 127.0.0.1:0\n{provider}\nroutes: [{{model: 'a*', to: p}}]") as proxy:
        sizes = set()
        for number in range(5):
            ask(proxy, f"a{number}")
            ask(proxy, f"unrouted{number}")
            proxy.request("GET", f"/path{number}").read()
            sizes.add(proxy.admin("/metrics")[1].count("\n"))
    assert len(sizes) == 1


def test_prometheus_accepts_the_metrics_and_adds_them_up(site, cleanup):
    promtool = needs.program("promtool")
    site.quick.plays(error(429), ANSWER)
    proxy = site.serve("workers: 2")
    Streams(proxy, site.slow, 12).end()
    ask(proxy)
    wait_until(lambda: proxy.metric("rawproxy_exchanges_total") == 13)
    checked = subprocess.run(
        [promtool, "check", "metrics"], input=proxy.admin("/metrics")[1], text=True, capture_output=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")

    prometheus = Prometheus(site.folder, proxy, cleanup)
    query = prometheus.query
    assert prometheus.wait_for("sum(rawproxy_exchanges_total)") == ["13"]
    assert query("sum(gen_ai_server_time_per_output_token_seconds_count)") == ["12"]
    assert query('gen_ai_server_request_duration_seconds_count{error_type="RATE_LIMIT"}') == ["1"]
    assert query("rawproxy_workers") == ["2"]
