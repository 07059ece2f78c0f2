"""Simulates many sidecars that share nothing in front of one fleet, using the real routing code."""

import heapq
import random
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from bench.results import Finding
from rawproxy.config.loader import load
from rawproxy.config.schema import Config
from rawproxy.routing.failover import Failover
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.lease import Lease
from rawproxy.routing.slots import QueuePosition

STREAM_S = 10.0  # The mean length of a stream, and of the pause between turns.
TURNS = 5
RUN_S = 100
WARM_UP_S = 50
# Each case has the number of sidecars, the number of replicas, and the mean of open streams on a replica.
CASES = ((1, 200, 20), (10, 200, 20), (100, 200, 2), (100, 200, 20), (100, 200, 80))
CHOICES = 2000


@dataclass(frozen=True)
class Outcome:
    busiest: float  # The busiest replica's open streams divided by the mean, at a typical moment.
    stayed: float  # The share of later turns that went to the same replica as the turn before.


def config_of(replicas: int) -> Config:
    urls = ", ".join(f"http://gpu{number}/v1" for number in range(replicas))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(f"providers: {{gpus: {{base_url: [{urls}]}}}}\nroutes: [{{model: chat, to: gpus}}]")
        return load(path, {})


def _lease(fleet: Fleet, config: Config, conversation: int | None, now: float) -> Lease:
    lease = Failover(fleet, config.model_routes[0], "chat", QueuePosition.of(0, now), conversation=conversation).next(
        now
    )
    assert isinstance(lease, Lease)
    lease.answered(now)
    return lease


def simulate(sidecars: int, replicas: int, streams: int, affinity: bool) -> Outcome:
    """Simulates a fleet. Each turn may go through any sidecar, which makes it hardest for them to agree."""
    rng = random.Random(1)
    config = config_of(replicas)
    fleets = [Fleet(config) for _ in range(sidecars)]
    # Each user has one conversation after another, and is waiting for an answer half of the time.
    users = range(2 * streams * replicas)
    events = sorted((rng.uniform(0, 2 * STREAM_S), user) for user in users)
    conversations = {user: rng.getrandbits(64) for user in users}
    leases: dict[int, Lease] = {}
    last: dict[int, str] = {}
    loads: Counter[str] = Counter()
    busiest: list[float] = []
    stays = []
    while (now := events[0][0]) < RUN_S:
        user = events[0][1]
        heapq.heapreplace(events, (now + rng.uniform(0, 2 * STREAM_S), user))
        if lease := leases.pop(user, None):
            lease.succeeded()
            loads[lease.selection.replica] -= 1
            if rng.random() < 1 / TURNS:
                del last[conversations[user]]
                conversations[user] = rng.getrandbits(64)
            continue
        conversation = conversations[user]
        lease = leases[user] = _lease(rng.choice(fleets), config, conversation if affinity else None, now)
        loads[lease.selection.replica] += 1
        if conversation in last:
            stays.append(last[conversation] == lease.selection.replica)
        last[conversation] = lease.selection.replica
        if now > WARM_UP_S + len(busiest):
            busiest.append(max(loads.values()) * replicas / len(leases))
    return Outcome(statistics.median(busiest), statistics.mean(stays))


def choice_us(replicas: int, affinity: bool) -> float:
    """Returns the microseconds that routing one request takes.

    Under affinity, each request is a new conversation, which costs the most.
    """
    config = config_of(replicas)
    fleet = Fleet(config)
    times = []
    for _ in range(CHOICES):
        conversation = random.getrandbits(64) if affinity else None
        started = time.perf_counter()
        _lease(fleet, config, conversation, 1)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e6


def check() -> Finding:
    lines = []
    for sidecars, replicas, streams in CASES:
        plain, sticky = (simulate(sidecars, replicas, streams, affinity) for affinity in (False, True))
        lines.append(
            f"{sidecars} over {replicas} replicas of {streams} streams: {plain.busiest:.2f} by least_streams, "
            f"{sticky.busiest:.2f} by affinity ({sticky.stayed:.1%} of turns stayed)"
        )
    costs = f"{choice_us(1000, False):.0f} µs by least_streams, {choice_us(1000, True):.0f} µs by affinity"
    return Finding(f"The busiest replica over the mean. Sidecars: {'; '.join(lines)}. One of 1,000 takes {costs}", [])
