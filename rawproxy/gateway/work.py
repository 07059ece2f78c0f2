"""Runs jobs that take longer the larger a body is, such as parsing it, so that no stream waits for them.

A small job runs at once. Middling ones take turns with the loop's sockets. A large one, or one that meets JSON with
many values, goes to a child process: a thread would not do, since it holds the GIL for the whole of each C call.
"""

import asyncio
import contextlib
import gc
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rawproxy.gateway.offload import Offload
from rawproxy.llm.jsonio import LIGHT_BYTES, TooHeavy, light_only
from rawproxy.net.timers import Timers

MAX_INLINE_BYTES = 2 * 1024 * 1024

T = TypeVar("T")


class Work:
    def __init__(self, timers: Timers) -> None:
        self.offload = Offload(timers)
        self._turns = timers.turns

    async def run(self, size: int, function: Callable[..., T], *args: Any) -> T:
        """Returns `function(*args)`, which works on `size` bytes.

        The function must have no side effects, since it may be started twice. It must be possible to pickle it, its
        arguments and its result.
        """
        if size <= LIGHT_BYTES:
            return function(*args)
        if size <= MAX_INLINE_BYTES:
            with contextlib.suppress(TooHeavy):
                return await self._in_turn(function, args)
        result: T = await self.offload.run(size, function, args)
        return result

    def _in_turn(self, function: Callable[..., T], args: tuple[Any, ...]) -> asyncio.Future[T]:
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._turns.run(partial(_run_if_light, done, function, args))
        return done


def _run_if_light(done: asyncio.Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
    if done.cancelled():
        return
    token = light_only.set(True)
    # A job makes thousands of objects and frees nearly all of them, so a collection in the middle would find nothing.
    # If the collector is off, a reload's thread may turn it on at any moment, so it is left to that thread.
    if was_collecting := gc.isenabled():
        gc.disable()
    try:
        done.set_result(function(*args))
    except Exception as error:
        done.set_exception(error)
    finally:
        if was_collecting:
            gc.enable()
        light_only.reset(token)
        # The future is dropped, since it may hold an error whose traceback holds this frame. That cycle would keep the
        # prompt in memory until the next garbage collection.
        del done
