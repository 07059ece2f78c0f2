"""Whether answers that browsers abandon stay within `limits.bodies`, and leave nothing behind once they expire."""

import asyncio
import json
import time
from dataclasses import dataclass

from bench.checks import wire
from bench.checks.wire import Connection
from bench.peers import Site, rawproxy_config
from bench.processes import Meter
from bench.results import Finding
from bench.run import scratch_site

ANSWERS = 5_000
# The first round shows how much memory the allocator keeps. Only a leak could make the second round leave more.
ROUNDS = 2
BROWSERS_AT_ONCE = 32
RECONNECT_S = 10
BODIES_MIB = 256  # This is the default of limits.bodies.
ALLOWED_REST_MIB = 48
ALLOWED_GROWTH_MIB = 16
POOLED_CONNECTIONS = 2 * BROWSERS_AT_ONCE  # The connections of finished answers may wait in the pool.

# Each answer has 64 KB of text, so together they are larger than the limit.
FIRST_WORD = wire.OPENING + wire.chunk(wire.frame({"content": "Hello"}))
REST = wire.chunk(wire.frame({"content": "word " * 400})) * 32


@dataclass
class Round:
    calls: int = 0
    open_calls: int = 0
    filled_in_s: float = 0
    still_kept: int = 0


async def _send(site: Site, request: bytes) -> tuple[Connection, bytes]:
    browser = await wire.connect(site)
    await browser.send(request)
    return browser, await browser.read_head()


async def _abandon(site: Site, urls: list[str], count: int) -> None:
    for _ in range(count):
        browser, head = await _send(site, wire.chat_request("/v1/tickets", "Hello"))
        urls.append(url := json.loads(await browser.read_whole_body(head))["url"])
        await browser.send(wire.request_head("GET", url, 0))
        await browser.reader.readuntil(b'"Hello')
        browser.abort()


async def _is_kept(site: Site, url: str) -> bool:
    browser, head = await _send(site, wire.request_head("GET", url, 0))
    browser.abort()
    return not head.startswith(b"HTTP/1.1 204")


async def _run_round(site: Site) -> Round:
    result = Round()

    async def respond(connection: Connection, head: bytes) -> None:
        """Plays the vendor. It ends every second answer, and leaves the others open until rawproxy closes them."""
        await connection.read_whole_body(head)
        result.calls += 1
        ends = result.calls % 2
        result.open_calls += 1
        try:
            await connection.send(FIRST_WORD)
            await asyncio.sleep(0.02)
            await connection.send(REST + (wire.ENDING if ends else b""))
            if not ends:
                await connection.reader.read()
        finally:
            result.open_calls -= 1

    urls: list[str] = []
    async with wire.upstream(site, respond):
        began = time.monotonic()
        counts = [len(range(browser, ANSWERS, BROWSERS_AT_ONCE)) for browser in range(BROWSERS_AT_ONCE)]
        await asyncio.gather(*(_abandon(site, urls, count) for count in counts))
        result.filled_in_s = time.monotonic() - began
        await asyncio.sleep(2 * RECONNECT_S + 1)
        result.still_kept = sum([await _is_kept(site, url) for url in urls[::50] + urls[-50:]])
        # We return a copy, because leaving the block closes any calls that are still open and so changes the counts.
        return Round(**vars(result))


def _measure(site: Site, proxy: Meter) -> Finding:
    idle_mib = proxy.resident_kib() / 1024
    descriptors = proxy.descriptors()
    faults = []
    left_mib = []
    for _ in range(ROUNDS):
        result = wire.run_load(_run_round(site))
        time.sleep(0.5)
        left_mib.append(proxy.resident_kib() / 1024 - idle_mib)
        if result.calls != ANSWERS or result.open_calls or result.still_kept:
            faults.append(
                f"{result.calls} calls were made, {result.open_calls} stay open, {result.still_kept} are kept"
            )
        if proxy.descriptors() > descriptors + POOLED_CONNECTIONS:
            faults.append(f"{proxy.descriptors() - descriptors} descriptors are left open")
    peak_mib = proxy.peak_kib() / 1024 - idle_mib
    if peak_mib > BODIES_MIB:
        faults.append(f"memory rose by {peak_mib:.0f} MiB, which is over limits.bodies")
    if left_mib[-1] > ALLOWED_REST_MIB:
        faults.append(f"{left_mib[-1]:.0f} MiB is left")
    if left_mib[-1] - left_mib[0] > ALLOWED_GROWTH_MIB:
        faults.append(f"the second round left {left_mib[-1] - left_mib[0]:.0f} MiB more than the first")
    return Finding(
        f"{ANSWERS:,} answers of 64 KB, abandoned within {result.filled_in_s:.0f} s, took at most {peak_mib:.0f} MiB. "
        f"Once they had expired, {left_mib[0]:.0f} MiB was left, and {left_mib[-1]:.0f} MiB after as many again",
        faults,
    )


def check() -> Finding:
    with scratch_site() as site:
        config = rawproxy_config(site)
        config["routes"][0]["reconnect"] = f"{RECONNECT_S}s"
        with wire.rawproxy_at(site, config) as proxy:
            return _measure(site, proxy)
