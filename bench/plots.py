"""Results as small SVG plots. Each has a white ground, so that it reads on a dark page too."""

import math
from dataclasses import dataclass
from html import escape
from pathlib import Path

from bench.peers import peer_named
from bench.results import Measured, Results
from bench.scenarios import SCENARIOS, SWEEP, Scenario
from bench.tables import number

WIDTH = 840
COLOURS = {"rawproxy": "#0b62d6", "nginx": "#c8501e", "haproxy": "#8a63b8"}
GREY = "#777"


def _svg(height: float, title: str, shapes: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
        f'font-family="sans-serif" font-size="12"><title>{escape(title)}</title>\n'
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222", bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}"{weight}>{escape(words)}</text>'


def _line(points: list[tuple[float, float]], colour: str, width: float = 1) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _bars(measured: Measured, peers: list[str], figure: str, left: float) -> list[str]:
    shapes = []
    scale = 150 / (max((value for peer in peers for value in measured.values(peer, figure)), default=0) or 1)
    for row, peer in enumerate(peers):
        if (median := measured.median(peer, figure)) is None:
            continue
        y = 66 + 26 * row
        values = measured.values(peer, figure)
        colour = COLOURS.get(peer, GREY)
        shapes += [
            f'<rect x="{left}" y="{y - 9}" width="{max(median * scale, 1):.1f}" height="18" fill="{colour}"/>',
            _line([(left + min(values) * scale, y), (left + max(values) * scale, y)], "#111", 2),
            _text(left + max(values) * scale + 6, y + 4, number(median)),
        ]
    return shapes


def headline(results: Results) -> str:
    """Returns the headline plot as SVG: each peer's CPU, memory and delay. It is empty if they were not measured."""
    measured = results.scenarios.get("500x80", Measured(""))
    peers = [peer for peer in measured.runs if measured.values(peer, "cpu_us_per_token")]
    if not peers:
        return ""
    title = f"{SCENARIOS['500x80'].title} tokens/s on one core. Shorter is better; black lines span the repeats."
    shapes = [_text(12, 20, title, bold=True)]
    shapes += [_text(82, 70 + 26 * row, peer_named(peer).title, "end") for row, peer in enumerate(peers)]
    panels = {
        "cpu_us_per_token": "CPU per token, µs",
        "kib_per_stream": "KiB per stream",
        "delay_p99_ms": "Delay p99, ms",
    }
    for index, (figure, words) in enumerate(panels.items()):
        left = 92 + 250 * index
        shapes += [_text(left, 46, words), *_bars(measured, peers, figure, left)]
    return _svg(62 + 26 * len(peers), title, shapes)


@dataclass(frozen=True)
class Panel:
    """One chart, with streams on the x axis and a figure on the y axis, both on log scales."""

    left: float
    top: float
    ticks: list[float]
    width = 320
    height = 130

    def at(self, streams: int, value: float) -> tuple[float, float]:
        fewest = SWEEP[0].streams
        most_streams = SWEEP[-1].streams
        across = math.log(streams / fewest) / math.log(most_streams / fewest)
        up = math.log(value / self.ticks[0]) / math.log(self.ticks[-1] / self.ticks[0])
        return self.left + across * self.width, self.top + self.height * (1 - up)

    def draw(self, results: Results, scenarios: list[Scenario], figure: str) -> list[str]:
        shapes = []
        for value in self.ticks:
            x, y = self.at(scenarios[0].streams, value)
            shapes += [_line([(x, y), (x + self.width, y)], "#ddd"), _text(x - 8, y + 4, f"{value:,g}", "end", GREY)]
        for scenario in scenarios:
            x, y = self.at(scenario.streams, self.ticks[0])
            shapes.append(_text(x, y + 17, f"{scenario.streams:,}", "middle", GREY))
        for peer in ("nginx", "rawproxy"):
            points = []
            for scenario in scenarios:
                measured = results.scenarios.get(scenario.name, Measured(""))
                if (median := measured.median(peer, figure)) is not None:
                    x, y = self.at(scenario.streams, median)
                    span = [self.at(scenario.streams, end(measured.values(peer, figure))) for end in (min, max)]
                    shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{COLOURS[peer]}"/>')
                    shapes.append(_line(span, COLOURS[peer]))
                    points.append((x, y))
            shapes.append(_line(points, COLOURS[peer], 2))
        return shapes


def _decades(values: list[float]) -> list[float]:
    """Returns the powers of ten that enclose the values. There are at least two."""
    powers = [math.floor(math.log10(value)) for value in values or [1]]
    return [10.0**power for power in range(min(powers), max(powers) + 2)]


def sweep(results: Results) -> str:
    measured = [results.scenarios[scenario.name] for scenario in SWEEP if scenario.name in results.scenarios]
    if len(measured) < 2:
        return ""
    title = "By number of streams, on log scales. Lower is better; upright lines span the repeats."
    shapes = [_text(12, 20, title, bold=True)]
    shapes += [_text(x, 20, f"● {peer}", colour=COLOURS[peer]) for x, peer in ((680, "nginx"), (745, "rawproxy"))]
    for row, (figure, words) in enumerate(
        {"cpu_us_per_token": "CPU per token, µs", "delay_p99_ms": "Delay p99, ms"}.items()
    ):
        values = [value for each in measured for peer in ("nginx", "rawproxy") for value in each.values(peer, figure)]
        for column, rate in enumerate(sorted({scenario.rate for scenario in SWEEP})):
            panel = Panel(60 + 400 * column, 62 + 190 * row, _decades(values))
            shapes.append(_text(panel.left, panel.top - 14, f"{words}, at {rate} tokens/s"))
            shapes += panel.draw(results, [scenario for scenario in SWEEP if scenario.rate == rate], figure)
    return _svg(414, title, shapes)


def write_plots(results: Results, folder: Path, prefix: str) -> dict[str, Path]:
    """Writes each plot that the results allow, and returns them by name."""
    written = {}
    for plot in (headline, sweep):
        if drawing := plot(results):
            written[plot.__name__] = path = folder / f"{prefix}-{plot.__name__}.svg"
            path.write_text(drawing, encoding="utf-8")
    return written
