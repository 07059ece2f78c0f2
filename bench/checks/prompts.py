"""Checks whether a running stream still holds memory for its prompt."""

from dataclasses import replace

from bench.results import Finding
from bench.run import measure
from bench.scenarios import TRANSLATED, Scenario

PROMPT_BYTES = (0, 50_000, 200_000)
ALLOWED_KIB = 10  # A twentieth of the longest prompt. It allows for what the allocator keeps after reading the prompts.
SHORT_PROMPTS = Scenario("prompts", "", streams=500, rate=2, seconds=1, ramp=75)
VARIANTS = {
    "plain": (SHORT_PROMPTS, "rawproxy"),
    "across dialects": (SHORT_PROMPTS, TRANSLATED.through()),
    "TLS": (replace(SHORT_PROMPTS, tls=True), "rawproxy"),
}


def check() -> Finding:
    figures = []
    faults = []
    for name, (scenario, peer) in VARIANTS.items():
        runs = [measure(replace(scenario, prompt_bytes=size), peer) for size in PROMPT_BYTES]
        short, middling, long = (run.figures["kib_per_stream"] for run in runs)
        figures.append(f"{short:.1f}, {middling:.1f} and {long:.1f} ({name})")
        if not all(run.sound for run in runs):
            faults.append(f"{name}: not every stream was whole")
        growth = long - short
        if growth > ALLOWED_KIB:
            faults.append(f"{name}: a long prompt costs its stream {growth:.1f} KiB more")
    return Finding(f"KiB per stream with a prompt of one line, 50 KB and 200 KB: {'; '.join(figures)}", faults)
