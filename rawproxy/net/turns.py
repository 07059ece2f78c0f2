"""Makes bulk work, such as large writes, inflating and parsing, take turns with the loop's sockets.

Each job is short, but a hundred connections' worth in one turn of the loop would hold up every stream.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

TURN_S = 0.003
# Waking a coroutine is charged this much time. It is a guess, since we cannot time the work that follows.
UNTIMED_SLICE_S = 0.0005


class Turns:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # The queue needs no bound, since each connection has at most a few jobs.
        self._jobs: deque[Callable[[], object]] = deque()
        self._spent_s = 0.0  # The time that jobs have taken in this turn of the loop.
        self._next_turn: asyncio.Handle | None = None

    def run(self, job: Callable[[], object]) -> None:
        """Runs a job at once if this turn has time left and nothing is waiting, and otherwise later."""
        if self._jobs or self._spent_s > TURN_S:
            self.later(job)
        else:
            self._time(job)

    def later(self, job: Callable[[], object]) -> None:
        """Runs a job in a later turn, after those that are waiting."""
        self._jobs.append(job)
        self._next_turn = self._next_turn or self._loop.call_soon(self._take_turn)

    def wait(self) -> asyncio.Future[None]:
        """Returns a future that a coroutine can await between two slices of its work."""
        turn: asyncio.Future[None] = self._loop.create_future()
        self.later(lambda: self._wake(turn))
        return turn

    def _wake(self, turn: asyncio.Future[None]) -> None:
        self._spent_s += UNTIMED_SLICE_S
        if not turn.done():
            turn.set_result(None)

    def _time(self, job: Callable[[], object]) -> None:
        began = time.perf_counter()
        try:
            job()
        finally:
            self._spent_s += time.perf_counter() - began
            self._next_turn = self._next_turn or self._loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._spent_s = 0.0
        self._next_turn = None
        for _ in range(len(self._jobs)):
            self._time(self._jobs.popleft())
            if self._spent_s > TURN_S:
                return
