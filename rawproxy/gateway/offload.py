"""A child process for work on large bodies. It runs one job at a time, which bounds the memory that jobs take.

It starts with the first job, and ends when it has been idle for a while, or when we do. Pickles go through its pipes,
from a thread that only waits on them: large bytes pass without a copy, and without the GIL.
"""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.net.timers import Timed, Timers

IDLE_S = 60.0
NICENESS = 10  # The child runs at a low priority, so that streams come first on a shared core.
TRIES = 2  # A job is tried in at most this many children. If it kills them all, it is taken to be the cause.

_LOST = Failure(Code.OVERLOADED, "there was not enough memory for this request", retry_after_s=1)

log = logging.getLogger("rawproxy")


class _Job(NamedTuple):
    size: int
    function: Callable[..., Any]
    args: tuple[Any, ...]


class Offload(Timed):
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "rawproxy-offload")
        self._child: subprocess.Popen[bytes] | None = None  # Only `_thread` starts, uses and ends the child.
        self._jobs: dict[asyncio.Future[Any], _Job] = {}
        self._busy = False
        self._overtaking_bytes = 0  # The size of the jobs that have gone ahead of the oldest waiting one.

    async def run(self, size: int, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Returns `function(*args)`. Raises Refused if the function does, or if the child runs out of memory."""
        done = self._loop.create_future()
        self._jobs[done] = _Job(size, function, args)
        try:
            self._start_next()
            result, failure = await done
        finally:
            self._jobs.pop(done, None)
        if failure is not None:
            raise Refused.of(failure)
        return result

    def close(self) -> None:
        self._timers.clear_alarm(self)
        if self._child is not None:
            self._thread.submit(self._end_child)

    def on_alarm(self, now: float) -> None:
        self.close()

    def _start_next(self) -> None:
        if self._busy:
            return
        if not self._jobs:
            self._timers.set_alarm(self, self._timers.now() + IDLE_S)
            return
        self._busy = True
        self._timers.clear_alarm(self)
        done = self._choose_job()
        running = self._loop.run_in_executor(self._thread, self._ask_child, self._jobs.pop(done))
        running.add_done_callback(lambda running: self._on_done(done, running))

    def _choose_job(self) -> asyncio.Future[Any]:
        """Chooses the smallest job, so that an ordinary request does not wait behind a flood of huge ones.

        The oldest job lets only its own size of others go ahead, or a steady flow of small ones would starve it.
        """
        jobs = self._jobs
        oldest = next(iter(jobs))
        smallest = min(jobs, key=lambda each: jobs[each].size)
        if smallest is oldest or self._overtaking_bytes >= jobs[oldest].size:
            self._overtaking_bytes = 0
            return oldest
        self._overtaking_bytes += jobs[smallest].size
        return smallest

    def _on_done(self, done: asyncio.Future[Any], running: asyncio.Future[Any]) -> None:
        error = running.exception()
        if done.cancelled():
            pass
        elif error is not None:
            done.set_exception(error)
        else:
            done.set_result(running.result())
        self._busy = False
        self._start_next()

    def _ask_child(self, job: _Job) -> tuple[Any, Failure | None]:
        """Has the child run a job, and returns the result and any failure. This method runs in the thread.

        If the child has died, before the job or during it, a new one gets the job.
        """
        for _ in range(TRIES):
            try:
                return self._send_job(job)
            except (OSError, EOFError, pickle.UnpicklingError):
                self._end_child()
                message = "the child process for large bodies was killed or could not start; a new one is started"
                self._loop.call_soon_threadsafe(log.warning, message)
            except Exception:
                self._end_child()  # The child is ended, since half a pickle may be left in its pipe.
                raise
        return None, _LOST

    def _send_job(self, job: _Job) -> tuple[Any, Failure | None]:
        child = self._child = self._child or _start_child()
        assert child.stdin is not None and child.stdout is not None
        pickle.dump((job.function, job.args), child.stdin, pickle.HIGHEST_PROTOCOL)
        child.stdin.flush()
        result, failure, crash = pickle.load(child.stdout)
        if crash:
            raise RuntimeError(f"in the child process: {crash}")
        return result, failure

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(OSError), child:
                child.kill()


def _start_child() -> subprocess.Popen[bytes]:
    """Starts the child in its own process group, so that it keeps working when a signal starts our drain."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)


def _outcome(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Failure | None, str]:
    try:
        return function(*args), None, ""
    except Refused as refusal:
        return None, refusal.failure, ""
    except MemoryError:
        return None, _LOST, ""
    except Exception:
        return None, None, traceback.format_exc()


def _serve() -> None:
    os.nice(NICENESS)
    # Automatic collection is off, since it would walk a job's objects over and over, and they all go at the job's end.
    gc.disable()
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(_outcome(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()
            gc.collect(0)
    os._exit(0)  # We skip the normal exit, which would try to flush a pipe that nobody reads.


if __name__ == "__main__":
    _serve()
