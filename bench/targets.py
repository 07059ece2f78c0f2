"""The project's speed targets, each judged from the measured figures."""

from dataclasses import dataclass
from typing import Literal

from bench.results import Results
from bench.scenarios import BY_TICKET, ON_A_PATH, TRANSLATED, WAYS, WITH_RECONNECT, Way


@dataclass(frozen=True)
class Target:
    scenario: str
    words: str
    figure: str
    limit: float
    kind: Literal["value", "ratio", "excess", "whole"] = "value"  # A ratio or an excess is against `base`.
    base: str = "nginx"
    peer: str = "rawproxy"
    at_least: bool = False

    def value(self, results: Results, peer: str = "") -> float | None:
        measured, peer = results.scenarios.get(self.scenario), peer or self.peer
        if measured is None:
            return None
        return {
            "value": measured.median(peer, self.figure),
            "ratio": measured.ratio(peer, self.figure, self.base),
            "excess": measured.excess(peer, self.figure, self.base),
            "whole": measured.whole_share(peer),
        }[self.kind]

    def verdict(self, results: Results) -> str:
        value = self.value(results)
        if value is None:
            return "not measured"
        return "met" if (value >= self.limit if self.at_least else value <= self.limit) else "MISSED"


def _cpu(scenario: str, limit: float) -> Target:
    return Target(scenario, "CPU per token, × nginx", "cpu_us_per_token", limit, "ratio")


def _delay(scenario: str, limit: float) -> Target:
    return Target(scenario, "delay p99, ms above nginx", "delay_p99_ms", limit, "excess")


def _memory(scenario: str) -> Target:
    return Target(scenario, "memory per stream, × nginx", "kib_per_stream", 1, "ratio")


def _whole(scenario: str) -> Target:
    return Target(scenario, "streams whole", "", 1, "whole", at_least=True)


def _request(scenario: str, limit: float, peer: str = "rawproxy") -> Target:
    return Target(scenario, "CPU per request, × nginx", "cpu_us_per_request", limit, "ratio", peer=peer)


def _reconnect(scenario: str) -> Target:
    words = "CPU per token with `reconnect`, × without"
    return Target(scenario, words, "cpu_us_per_token", 1.25, "ratio", base=BY_TICKET, peer=WITH_RECONNECT)


def _across(way: Way) -> Target:
    words = "CPU per token, {} from {}, {}, × chat's text".format(*way)
    return Target("dialects", words, "cpu_us_per_token", 1.15, "ratio", base="rawproxy", peer=way.through())


TARGETS = [
    _cpu("500x80", 0.22),
    Target("500x80", "system calls per token", "system_calls_per_token", 0.6),
    Target("500x80", "packets per token", "packets_per_token", 0.3),
    _delay("500x80", 65),
    _memory("500x80"),
    _whole("500x80"),
    *(_cpu(scenario, 0.85) for scenario in ("100x20", "500x20", "sidecar-20")),
    _cpu("sidecar-40", 0.6),
    *(_cpu(scenario, 1) for scenario in ("2000x20", "9000x2", "10x80", "10x20")),
    Target("10x20", "first token p50, ms after nginx", "first_token_p50_ms", 0.5, "excess"),
    _cpu("2000x80", 0.8),
    _delay("2000x80", 100),
    Target("2000x80", "a new stream's first token p99, ms after nginx", "first_token_p99_ms", 100, "excess"),
    Target("9000x2", "KiB per stream", "kib_per_stream", 12),
    _cpu("tls", 0.33),
    _memory("tls"),
    Target("tls", "first token p99 as 100 connect a second, ms after nginx", "joining_p99_ms", 100, "excess"),
    _cpu("flush-off", 1),
    *map(_across, WAYS),
    Target(
        "dialects",
        "CPU per token, a path route, × chat's text",
        "cpu_us_per_token",
        1.15,
        "ratio",
        "rawproxy",
        ON_A_PATH,
    ),
    *map(_reconnect, ("browsers-80", "browsers-20")),
    _cpu("operated", 0.6),
    _request("call", 8),
    _request("routed", 4),
    _request("routed", 18, TRANSLATED.through()),
]
COST_TARGETS = [each for each in TARGETS if each.figure.startswith("cpu_us") and each.base == "nginx"]
