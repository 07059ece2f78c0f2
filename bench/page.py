"""Writes results into docs/performance.md, between each `<!-- bench:NAME -->` and `<!-- /bench -->`."""

import re
from pathlib import Path

from bench import plots, tables
from bench.results import Measured, Results
from bench.scenarios import NGINX_AND_US, SCENARIOS, SWEEP
from bench.targets import COST_TARGETS, TARGETS

MARKED = re.compile(r"(<!-- bench:([\w-]+) -->\n).*?(<!-- /bench -->)", re.DOTALL)
VARIANTS = ("500x20", "2000x80", "9000x2", "tls", "flush-off", "path")
BRIEF = ("packets/token", "delay p50 / p99, ms", "KiB/stream", "socket KiB", "whole")

# The figures that `losses` lists if they are worse than nginx's. It also lists any scenario in which a token costs more
# CPU than in nginx.
WEAK_SPOTS = [
    ("500x80", "delay_p50_ms", "delay p50, ms"),
    ("500x80", "gap_p50_ms", "gap p50, ms"),
    ("500x80", "idle_mib", "idle memory, MiB"),
    ("10x20", "first_token_p50_ms", "first token p50, ms"),
    ("2000x80", "first_token_p99_ms", "first token p99, ms"),
    ("short", "cpu_us_per_request", "CPU per short answer, µs"),
    ("history", "cpu_us_per_request", "CPU per short answer, µs"),
    ("handshakes", "cpu_us_per_request", "CPU per short answer, µs"),
]


def losses(results: Results) -> str:
    sweep = [scenario.name for scenario in SWEEP]
    paced = [name for name in dict.fromkeys([*sweep, *SCENARIOS]) if not SCENARIOS[name].answer_tokens]
    rows = []
    for name, figure, words in [*WEAK_SPOTS, *((name, "cpu_us_per_token", "CPU per token, µs") for name in paced)]:
        measured = results.scenarios.get(name, Measured(""))
        if (measured.excess("rawproxy", figure, "nginx") or 0) > 0:
            medians = [tables.number(measured.median(peer, figure)) for peer in ("nginx", "rawproxy")]
            rows.append([SCENARIOS[name].title, words, *medians])
    return tables.table(["scenario", "measure", "nginx", "rawproxy"], rows)


def refresh(page: Path, results: Results) -> None:
    drawn = plots.write_plots(results, page.parent, page.stem)
    captions = {"headline": "CPU, memory and delay of each proxy", "sweep": "CPU and delay by number of streams"}
    parts = {f"{name}-plot": f"![{captions[name]}]({path.name})" for name, path in drawn.items()}
    parts |= {
        "headline": tables.by_peer(results, ["500x80"], tables.COST),
        "costs": tables.costs(results),
        "variants": tables.by_peer(results, VARIANTS, {title: tables.COST[title] for title in BRIEF}, NGINX_AND_US),
        "losses": losses(results),
        "first-tokens": tables.by_peer(results, ["10x20"], tables.FIRST_TOKEN),
        "targets": tables.targets(results, [each for each in TARGETS if each not in COST_TARGETS]),
        "checks": tables.checks(results),
        "notes": tables.notes(results),
    }
    text = page.read_text(encoding="utf-8")
    text = MARKED.sub(lambda found: f"{found[1]}\n{parts.get(found[2]) or 'Not measured.'}\n\n{found[3]}", text)
    page.write_text(text, encoding="utf-8")
