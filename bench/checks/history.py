"""Measures how long a start and a report take, with a year of 1,000 clients and 50 targets in the store."""

import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.results import Finding
from rawproxy.quota.accounts import EMPTY, Account, with_charges
from rawproxy.quota.history import write_account
from rawproxy.quota.spent import Spent, day_of, days_before
from rawproxy.quota.store import open_store

DAYS, CLIENTS, TARGETS = 365, 1000, 50
# How many targets each client uses in a day. They are drawn afresh each day, so a month covers most targets.
TARGETS_A_DAY = 3
ALLOWED_S = 2
GROUPINGS = ("client", "target", "day", "client,month", "client,target")


def fill(location: str) -> None:
    chance = random.Random(1)
    now = time.time()
    with contextlib.closing(open_store(location)) as store:
        assert store.counts is not None
        for back in range(DAYS)[::-1]:
            day = days_before(day_of(now), back)
            charges = {
                (day, f"client-{client}", f"vendor/model-{target}"): Spent(40, 900_000, 30_000, cost=1_425_000_000_001)
                for client in range(CLIENTS)
                for target in chance.sample(range(TARGETS), TARGETS_A_DAY)
            }
            account = Account(2, with_charges(EMPTY.document, {key[1:]: spent for key, spent in charges.items()}))
            write_account(store.counts, (day, "v2-bench"), EMPTY, account)
        store.counts.prune(day)


def _seconds(config: Path, *words: str) -> float:
    """Returns the seconds that a command takes to end, or to say that it is listening."""
    began = time.monotonic()
    command = [sys.executable, "-m", "rawproxy", *words, "-c", str(config)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        said = process.stderr.readline()
        took = time.monotonic() - began
        process.terminate()
    return took if said.startswith("listening") or not said else float("inf")


def check() -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        location = f"{folder}/usage.db"
        config = Path(folder, "config.yaml")
        fill(location)
        config.write_text(f"{{listen: '127.0.0.1:0', store: '{location}', routes: [{{path: /, to: 'unix:/none'}}]}}")
        since = days_before(day_of(time.time()), DAYS - 1)
        times = {"start": _seconds(config, "serve")}
        times |= {f"by {by}": _seconds(config, "usage", "--since", since, "--by", by) for by in GROUPINGS}
        faults = [f"{name} took over {ALLOWED_S} s" for name, took in times.items() if took > ALLOWED_S]
    return Finding("Seconds: " + "; ".join(f"{name} {took:.2f}" for name, took in times.items()), faults)
