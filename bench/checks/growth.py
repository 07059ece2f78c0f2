"""Checks that cost grows linearly with the size of a prompt, an event or a header, sent whole or byte by byte."""

import asyncio
import sys
import time
from dataclasses import dataclass

from bench.answers import APIS, BadAnswer, check_answer
from bench.checks import wire
from bench.checks.wire import Connection
from bench.peers import Site
from bench.processes import Meter
from bench.results import Finding
from bench.run import scratch_site

FACTOR = 10
ALLOWED = 2 * FACTOR  # The most that FACTOR times the size may multiply the cost by. Quadratic growth would give 100.
# Less growth than this is rounded up, since it may come out of the allocator's spare memory and not show.
LEAST_KIB = 256
BYTE_SECONDS = 0.00005  # The pause between single bytes, so that the proxy mostly reads them one by one.
# This prompt is sent first, to start the child process that parses large JSON. That process's own size must not count
# as growth.
WARM_UP = "," * 30_000
ROUTES = {"model route": "/v1/chat/completions", "across dialects": "/v1/messages", "path route": "/app/chat"}


@dataclass(frozen=True)
class Case:
    part: str  # What is made large: "prompt", "event" or "header".
    size: int  # The smaller of the two sizes that are compared, in bytes.
    by_byte: bool


CASES = [
    # A large prompt is parsed in a child process, which takes more copies. So the two sizes of each case are either
    # both small enough to be parsed in place, or both too large.
    Case("prompt", 50_000, False),
    Case("prompt", 2_200_000, False),
    Case("event", 100_000, False),
    Case("header", 6_000, False),
    Case("prompt", 4_000, True),
    Case("event", 4_000, True),
    Case("header", 4_000, True),
]


async def _send(connection: Connection, data: bytes, by_byte: bool) -> None:
    if not by_byte:
        return await connection.send(data)
    for index in range(len(data)):
        await connection.send(data[index : index + 1])
        due = time.perf_counter() + BYTE_SECONDS  # We spin, since the pause is too short for a timer.
        while time.perf_counter() < due:
            await asyncio.sleep(0)


async def _cost(site: Site, proxy: Meter, path: str, case: Case, filler: str) -> tuple[float, int]:
    """Returns the least CPU time that an exchange took, and the most memory that one added, in KiB."""
    parts = {"prompt": "hello", "event": "hello", "header": "hello"} | {case.part: filler.strip()}
    request = wire.chat_request(path, parts["prompt"], f"X-Filler: {parts['header']}\r\n")
    event = wire.chunk(wire.frame({"content": parts["event"]}))

    async def answer(connection: Connection, head: bytes) -> None:
        await connection.read_whole_body(head)
        await connection.send(wire.OPENING)
        await _send(connection, event, case.by_byte and case.part == "event")
        await connection.send(wire.ENDING)

    proxy.reset_peak()
    resident = proxy.resident_kib()
    times = []
    async with wire.upstream(site, answer), asyncio.timeout(120):
        client = await wire.connect(site)
        for _ in range(1 if case.by_byte else 5):
            before = proxy.cpu_seconds()
            await _send(client, request, case.by_byte and case.part != "event")
            body = await client.read_whole_body(await client.read_head())
            await asyncio.sleep(0.01)  # The kernel counts CPU time when the process goes to sleep.
            times.append(proxy.cpu_seconds() - before)
            check_answer(body, APIS["messages" if path.endswith("messages") else "chat"], parts["event"])
        client.abort()
    return min(times), proxy.peak_kib() - resident


def _compare(path: str, case: Case) -> tuple[float, int, int]:
    """Returns the larger input's CPU time as a multiple of the smaller's, and the KiB that each adds."""
    with scratch_site() as site, wire.rawproxy_at(site) as proxy:
        wire.run_load(_cost(site, proxy, path, Case("prompt", 0, False), WARM_UP))
        fillers = [("Some words, and then a stop. " * size)[:size] for size in (case.size, case.size * FACTOR)]
        (small, small_kib), (large, large_kib) = [
            wire.run_load(_cost(site, proxy, path, case, filler)) for filler in fillers
        ]
    return large / small, small_kib, large_kib


def check() -> Finding:
    worst: dict[str, float] = {}
    faults = []
    for case in CASES:
        name = f"{case.part} by the byte" if case.by_byte else case.part
        for route, path in ROUTES.items():
            try:
                growth, small_kib, large_kib = _compare(path, case)
            except (BadAnswer, *wire.GONE) as fault:
                faults.append(f"{name}, {route}: {fault!r}")
                continue
            print(f"{name}, {route}: {growth:.1f} × the CPU, {small_kib:,} then {large_kib:,} KiB", file=sys.stderr)
            worst[name] = max(worst.get(name, 0), growth)
            if growth > ALLOWED:
                faults.append(f"{name}, {route}: {FACTOR} × the size took {growth:.0f} × the CPU")
            if large_kib > ALLOWED * max(small_kib, LEAST_KIB):
                faults.append(f"{name}, {route}: {FACTOR} × the size took {large_kib:,} KiB against {small_kib:,}")
    figures = ", ".join(f"{growth:.1f} × ({name})" for name, growth in worst.items())
    return Finding(f"CPU at {FACTOR} × the size, on the worst route: {figures}", faults)
