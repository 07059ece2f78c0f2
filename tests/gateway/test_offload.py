"""The order in which the child process takes its jobs."""

import asyncio

import uvloop

from rawproxy.gateway.offload import Offload
from rawproxy.net.timers import Timers

SMALL, LARGE = 1, 10


def test_small_jobs_go_first_but_cannot_keep_a_large_one_waiting_for_ever():
    async def run():
        offload = Offload(Timers())
        ended = []

        async def submit(size, count):
            for _ in range(count):
                ended.append(await offload.run(size, abs, (size,)))

        # With three senders of small jobs, one of those is waiting whenever the child comes free.
        await asyncio.gather(*[submit(SMALL, 20) for _ in range(3)], *[submit(LARGE, 1) for _ in range(3)])
        offload.close()
        return ended

    ended = uvloop.run(run())
    # Each large job lets about its own size of small ones pass.
    small_runs = "".join("s" if size == SMALL else " " for size in ended).split(" ")[:3]
    assert all(LARGE <= len(run) <= LARGE + 3 for run in small_runs), small_runs
