"""Checks whether a stream that comes as fast as it can delays paced streams in the same process."""

import asyncio
import math
import time

from bench.checks import wire
from bench.checks.wire import Connection
from bench.peers import Site, rawproxy_config
from bench.processes import Meter
from bench.results import Finding, Run
from bench.run import drive, scratch_site
from bench.scenarios import Scenario

# These streams are too few and too slow to be batched, so any delay is due to the flood.
PACED = Scenario("paced", "", streams=6, rate=15, seconds=3)
ALLOWED_MS = 50  # The flood may add this much delay, which is one flush window.
REGULAR = [wire.frame({"content": "字"})] * 1000
IRREGULAR = [wire.frame({"content": "字"}, None, **{f"member{index % 7}": index}) for index in range(1000)]
FLOODS = {
    "regular frames": ("/v1/chat/completions", REGULAR),
    "irregular frames": ("/v1/chat/completions", IRREGULAR),
    "a path route": ("/flood/chat", REGULAR),
}


async def _beside_flood(site: Site, source: Site, proxy: Meter, path: str, frames: list[bytes]) -> tuple[Run, float]:
    """Runs the paced streams beside a flood.

    Returns their run, and the flood's rate into the proxy in MB a second. The rate is 0 if the flood stopped early.
    """
    block = b"".join(map(wire.chunk, frames))
    poured = 0

    async def pour(connection: Connection, head: bytes) -> None:
        nonlocal poured
        await connection.read_whole_body(head)
        await connection.send(wire.OPENING)
        while True:
            await connection.send(block)
            await asyncio.sleep(0)
            poured += len(block)

    async def swallow() -> None:
        while await client.reader.read(wire.READ_BYTES):
            pass

    async with wire.upstream(source, pour) as pouring:
        client = await wire.connect(site)
        began = time.monotonic()
        await client.send(wire.chat_request(path, "flood", model="flood"))
        swallowing = asyncio.create_task(swallow())
        run = await asyncio.to_thread(drive, PACED, site, proxy)
        rate = poured / 1e6 / (time.monotonic() - began) if pouring else 0
        swallowing.cancel()
        client.abort()
    return run, rate


def check() -> Finding:
    with scratch_site() as site, scratch_site() as source:
        config = rawproxy_config(site)
        config["providers"]["flood"] = rawproxy_config(source)["providers"]["rig"]
        config["routes"] += [{"model": "flood", "to": "flood"}, {"path": "/flood/", "to": source.upstream}]
        with wire.rawproxy_at(site, config) as proxy:
            alone = drive(PACED, site, proxy).figures.get("delay_p99_ms", math.inf)
            beside = {name: wire.run_load(_beside_flood(site, source, proxy, *flood)) for name, flood in FLOODS.items()}
    figures = [f"{alone:.1f} ms alone"]
    faults = []
    for name, (run, rate) in beside.items():
        delay = run.figures.get("delay_p99_ms", math.inf)
        figures.append(f"{delay:.1f} beside {name} ({rate:.0f} MB/s)")
        if not run.sound or not rate:
            faults.append(f"{name}: the flood or a paced stream was cut")
        if delay - alone > ALLOWED_MS:
            faults.append(f"{name}: the flood delayed paced streams by {delay - alone:.0f} ms at p99")
    return Finding(f"Delay p99 of paced streams: {', '.join(figures)}", faults)
