"""The operator's log, on standard error. It tells of reloads, workers and crashes, and holds no secret or prompt."""

import asyncio
import itertools
import logging
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

MAX_CHAINED = 5  # A traceback shows at most this many exceptions of a chain in which each caused the next.
MAX_FRAMES = 6
MAX_SHOWN_CHARS = 1000

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")

log = logging.getLogger("rawproxy")


class LogLine(NamedTuple):
    """One message of this log, read back for the admin page. It leaves out any traceback."""

    time: str
    level: str
    message: str
    logged_at: float  # When the line was logged, on the monotonic clock.

    @classmethod
    def parse(cls, written: bytes) -> "LogLine":
        when, level, message = written.decode().partition("\n")[0].split(" ", 2)
        return cls(when, level.removesuffix(":"), message[:MAX_SHOWN_CHARS], time.monotonic())


class _Handler(logging.Handler):
    def __init__(self, write: Callable[[bytes], None], hide: Callable[[str], str]) -> None:
        super().__init__()
        self._write = write
        self._hide = hide

    def emit(self, record: logging.LogRecord) -> None:
        lines = [self._hide(record.getMessage())]
        if record.exc_info and record.exc_info[1]:
            lines += _traceback(record.exc_info[1])
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        # Control characters are escaped, so that no message can forge a further line.
        text = "\n".join(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], line) for line in lines)
        self._write(f"{when} {record.levelname.lower()}: {text}\n".encode(errors="backslashreplace"))


def _traceback(error: BaseException | None) -> Iterator[str]:
    """Yields a traceback's lines, without the exceptions' messages, since those may quote a prompt."""
    for depth in range(MAX_CHAINED):
        if error is None:
            return
        number = error.errno if isinstance(error, OSError) and type(error).__module__ == "builtins" else None
        reason = f" ({os.strerror(number)})" if isinstance(number, int) else ""
        prefix = "after " if depth else ""
        yield f"  {prefix}{type(error).__qualname__}{reason}"
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            yield f"    at {_source_line(frame, line)}"
        error = error.__cause__ or error.__context__


def stack_lines(frame: FrameType) -> list[str]:
    """Returns the source lines on a thread's stack, the innermost first."""
    return [_source_line(*each) for each in itertools.islice(traceback.walk_stack(frame), MAX_FRAMES)]


def _source_line(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_qualname}"


def send_logs_to(write: Callable[[bytes], None], hide: Callable[[str], str]) -> None:
    """Sends all logging to `write`, after `hide` has removed secrets.

    It also replaces each of Python's hooks for uncaught exceptions. They would print an exception's text, which may
    quote a prompt, and their writes could block the loop.
    """
    logging.basicConfig(handlers=[_Handler(write, hide)], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
    asyncio.get_running_loop().set_exception_handler(_on_loop_error)
    threading.excepthook = lambda details: log.error("a thread failed", exc_info=details.exc_value)
    sys.unraisablehook = lambda details: log.error("a clean-up failed", exc_info=details.exc_value)


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # The loop's own message about an exception can show the callback's arguments, which may hold a prompt. So we use
    # that message only when there is no exception.
    error = context.get("exception")
    log.error("%s", "a callback failed" if error else context["message"], exc_info=error)
