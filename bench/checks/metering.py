"""Measures what prices, quotas, a store and tracing add to the CPU of a token and of a request."""

import contextlib
import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

from bench.peers import TOKEN, rawproxy_command, rawproxy_config
from bench.processes import serving
from bench.results import Finding
from bench.run import drive, scratch_site
from bench.scenarios import Scenario
from bench.tools import compiled

REPEATS = 5
ALLOWED = 1.05  # The most that metering may multiply a token's cost by.
TOKENS = Scenario("tokens", "", streams=200, seconds=5), "cpu_us_per_token"
REQUESTS = Scenario("requests", "", streams=16, rate=0, answer_tokens=20, seconds=5), "cpu_us_per_request"
# These limits are counted against, and never reached.
RATE = {"requests_per_minute": 10**7, "tokens_per_minute": 10**14}
QUOTA = RATE | {"tokens_per_month": 10**14, "cost_per_day": 10**8}


class _Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.end_headers()


@contextlib.contextmanager
def _collector() -> Iterator[str]:
    with HTTPServer(("127.0.0.1", 0), _Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _measure(scenario: Scenario, figure: str, money: bool, collector: str | None) -> float:
    with scratch_site(False) as site:
        config = rawproxy_config(site) | {"clients": {"rig": {"token": TOKEN, "quota": QUOTA if money else {}}}}
        if money:
            config["store"] = "usage.db"
            config["providers"]["rig"]["models"] = {"rig": {"price": {"input": 1.25, "output": 10}, "rate": RATE}}
            config["clients"]["rig"]["users"] = {"quota": {"cost_per_day": 10**8}}
        if collector:
            config["tracing"] = {"endpoint": collector}
        with serving(rawproxy_command(config, site), site.port, site.folder / "log") as proxy:
            return drive(scenario, site, proxy).figures[figure]


def _medians(scenario: Scenario, figure: str, collector: str) -> list[float]:
    """Returns the median figure with no metering, with metering, and with tracing too.

    The three setups run at once on one core, since figures from runs at different times vary too much.
    """
    money = (False, True, True)
    collectors = (None, None, collector)
    with ThreadPoolExecutor(len(money)) as pool:
        rounds = [list(pool.map(partial(_measure, scenario, figure), money, collectors)) for _ in range(REPEATS)]
    return [statistics.median(runs) for runs in zip(*rounds, strict=True)]


def check() -> Finding:
    compiled("streamrig")  # We build the load generator first, or the runs that start together would each build it.
    with _collector() as collector:
        token = _medians(*TOKENS, collector)
        request = _medians(*REQUESTS, collector)
    summary = (
        "CPU in µs with none; with prices, quotas, users, a rate and a store; and with tracing too: "
        "a token {:.2f}, {:.2f} and {:.2f}; a request {:.0f}, {:.0f} and {:.0f}".format(*token, *request)
    )
    return Finding(summary, ["together they add over 5% to a token"] if token[-1] > token[0] * ALLOWED else [])
