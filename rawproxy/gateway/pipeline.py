"""Runs a request's steps, which are a coroutine.

An asyncio task would start a turn of the loop late, and cost as much as the steps themselves. This runs at once, up to
the first step that really has to wait. Steps may await any future, but `asyncio.timeout` needs a task: use `within`.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rawproxy.net.timers import Timed, Timers

Steps = Coroutine[Any, Any, None]

T = TypeVar("T")


class Pipeline(Timed):
    __slots__ = ("_awaited", "_on_error", "_steps", "_timers")

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._steps: Steps | None = None
        self._on_error: Callable[[Exception], None] | None = None
        self._awaited: asyncio.Future[Any] | None = None  # None while a step runs

    def start(self, steps: Steps, on_error: Callable[[Exception], None]) -> None:
        self._steps, self._on_error = steps, on_error
        self._advance(None)

    def settle(self, future: asyncio.Future[T], result: T) -> None:
        """Sets a result, and goes on at once if that is awaited. The loop would do so on its next turn."""
        future.remove_done_callback(self._resume)
        future.set_result(result)
        self._resume()

    def _resume(self, _: object = None) -> None:
        if self._awaited is not None and self._awaited.done():
            self._advance(None)

    def cancel(self) -> None:
        """Runs the steps' `finally` blocks, and cancels what they await: shield a future that others share."""
        steps, awaited = self._steps, self._awaited
        self._steps = self._awaited = self._on_error = None
        if steps is not None and awaited is not None:  # a step that is running is closed when it next waits
            awaited.cancel()
            steps.close()

    async def within(self, seconds: float, future: asyncio.Future[T]) -> T:
        """Raises TimeoutError, and leaves the future as it is."""
        self._timers.set_alarm(self, self._timers.now() + seconds)
        try:
            return await future
        finally:
            self._timers.clear_alarm(self)

    async def sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await self.within(seconds, asyncio.get_running_loop().create_future())

    def on_alarm(self, now: float) -> None:
        self._advance(None if self._awaited is not None and self._awaited.done() else TimeoutError())

    def _advance(self, error: Exception | None) -> None:
        steps, on_error = self._steps, self._on_error
        assert steps is not None and on_error is not None
        if self._awaited is not None:
            self._awaited.remove_done_callback(self._resume)
            self._awaited = None
        try:
            awaited = steps.send(None) if error is None else steps.throw(error)
        except StopIteration:
            self.cancel()
        except Exception as raised:
            self.cancel()
            on_error(raised)
        else:
            if self._steps is None:
                awaited.cancel()
                steps.close()
            else:
                self._awaited = awaited
                awaited._asyncio_future_blocking = False  # as a task does, or it could not be awaited again
                awaited.add_done_callback(self._resume)
        finally:
            del error  # its traceback holds this frame, and a cycle would keep the prompt until the collector came
