"""Reloads and drains, when they come at an awkward moment."""

import asyncio
import gc
from types import SimpleNamespace

from rawproxy.gateway import work
from rawproxy.llm.jsonio import LIGHT_BYTES
from rawproxy.net.listener import socket_pair
from rawproxy.net.timers import Timers
from rawproxy.process.workers.channel import MAX_UNSENT_BYTES, Channel, Order
from rawproxy.process.workers.supervisor import Supervisor
from rawproxy.quota.instance import Instance
from tests.support.vendor import PATIENCE_S


def test_a_worker_that_is_far_behind_still_gets_every_order():
    large = SimpleNamespace(contents={"config": bytes(2 * MAX_UNSENT_BYTES)}, revoked_files=frozenset())

    async def run():
        ours, theirs = [await Channel.open(end) for end in socket_pair()]
        supervisor = Supervisor(SimpleNamespace(setup=SimpleNamespace(instance=Instance())), None, None, None)
        supervisor._channels[1] = ours
        supervisor.configure(large)
        supervisor.drain(600)
        supervisor._channels.clear()
        closing = asyncio.create_task(ours.close(PATIENCE_S))
        orders = [order async for order in theirs.messages(Order)]
        await asyncio.gather(closing, theirs.close(PATIENCE_S))
        return orders

    assert [order.drain_s for order in asyncio.run(run())] == [None, 600]


def test_a_load_that_ends_as_a_job_begins_leaves_the_garbage_collector_on(monkeypatch, cleanup):
    def look_just_before_the_load_ends():
        was_on = gc.isenabled()
        gc.enable()
        return was_on

    async def run():
        await work.Work(Timers()).run(LIGHT_BYTES + 1, int)

    racing = SimpleNamespace(isenabled=look_just_before_the_load_ends, disable=gc.disable, enable=gc.enable)
    monkeypatch.setattr(work, "gc", racing)
    cleanup.callback(gc.enable)
    gc.disable()  # A load does this, on its own thread.
    asyncio.run(run())
    assert gc.isenabled()
