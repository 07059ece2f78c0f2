"""Writes lines to standard output or error without ever making the caller wait.

A thread does the writing. Setting O_NONBLOCK instead would change the descriptor for whoever shares it, such as
the user's shell, and does nothing for a file on a slow disk. The thread holds the GIL only between two system
calls, once a batch, so it takes no time worth counting from the loop.
"""

import contextlib
import os
import queue
import select
import threading

MAX_QUEUED_BYTES = 4 * 1024 * 1024
TOO_SLOW = "the log could not be written fast enough"


class LogWriter:
    def __init__(self, descriptor: int, capacity: int = MAX_QUEUED_BYTES) -> None:
        self._descriptor = descriptor
        self._capacity = capacity
        self._batches: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._queued = 0
        self.dropped = 0  # The number of lines that were lost.
        self.why_dropped = ""  # Why the latest of them were lost.
        self._ends_mid_line = False
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def write(self, lines: bytes) -> None:
        """Queues whole lines. If the queue is full, all of them are dropped and counted.

        One batch may take the queue past its capacity. The end of a drain brings a line for every stream at once, and
        a reader that is keeping up must get them.
        """
        with self._lock:
            if self._queued >= self._capacity:
                self.dropped += lines.count(b"\n")
                self.why_dropped = TOO_SLOW
                return
            self._queued += len(lines)
        self._batches.put(lines)

    def close(self, patience_s: float) -> None:
        self._batches.put(None)
        self._thread.join(patience_s)

    def _run(self) -> None:
        while (lines := self._batches.get()) is not None:
            lost = self._send(lines)
            with self._lock:
                self._queued -= len(lines)
                self.dropped += lost.count(b"\n")

    def _send(self, lines: bytes) -> bytes:
        """Writes the lines, and returns any that were lost because the reader has gone or the disk is full."""
        if self._ends_mid_line and self._write_all(b"\n") == 0:
            return lines
        self._ends_mid_line = False
        written = self._write_all(lines)
        if half_line := written - (lines.rfind(b"\n", 0, written) + 1):
            self._take_back(half_line)
        return lines[written:]

    def _write_all(self, data: bytes) -> int:
        """Writes the data, and returns the number of bytes that were written before any error."""
        written = 0
        while written < len(data):
            try:
                written += os.write(self._descriptor, data[written:])
            except BlockingIOError:  # Whoever started us has made the descriptor non-blocking.
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.why_dropped = f"the log could not be written ({error.strerror})"
                break
        return written

    def _take_back(self, count: int) -> None:
        """Cuts a half-written line of `count` bytes off the end of the file.

        If the file cannot be cut, the next write starts with a newline instead.
        """
        self._ends_mid_line = True
        with contextlib.suppress(OSError):
            end = os.lseek(self._descriptor, 0, os.SEEK_CUR)
            # If the file goes on past our position, another process has written after us, and we must not cut its
            # lines.
            if end == os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, end - count)
                os.lseek(self._descriptor, end - count, os.SEEK_SET)
                self._ends_mid_line = False
