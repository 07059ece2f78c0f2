"""Timed waits for a request's task. They use our timers rather than the loop's, as every other deadline does."""

import asyncio
from typing import Any

from rawproxy.net.timers import Timed, Timers


class _Wakeup(Timed):
    """Completes its future when its alarm rings, or when `wake` is called."""

    __slots__ = ("woken",)

    def __init__(self) -> None:
        self.woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(self, _: object = None) -> None:
        if not self.woken.done():
            self.woken.set_result(None)

    def on_alarm(self, now: float) -> None:
        self.wake()


async def wait_for(timers: Timers, seconds: float, future: asyncio.Future[Any]) -> bool:
    """Waits for `future` for at most `seconds`, and returns whether it is done. The future is never cancelled."""
    if future.done():
        return True
    wakeup = _Wakeup()
    future.add_done_callback(wakeup.wake)
    timers.set_alarm(wakeup, timers.now() + seconds)
    try:
        await wakeup.woken
    finally:
        timers.clear_alarm(wakeup)
        future.remove_done_callback(wakeup.wake)
    return future.done()


async def sleep(timers: Timers, seconds: float) -> None:
    await wait_for(timers, seconds, asyncio.get_running_loop().create_future())
