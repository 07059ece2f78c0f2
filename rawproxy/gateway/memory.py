"""`limits.bodies`: the bytes that requests and answers hold, in every form, and who must give way.

A request that does not fit is refused, since nothing has been spent on it. An answer has been paid for, so it is
paused; and one paused answer at a time may go over the limit, so that they cannot all wait for each other.
"""

from collections.abc import Callable

from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timed, Timers

SMALL_BYTES = 64 * 1024  # an answer or a send buffer below this is a cost of the connection, and never waits
ANSWERS_PART = 0.75  # they pause early, so that clients who do not read cannot keep out every new request
DRAIN_CHECK_S = 0.1


class Memory(Timed):
    def __init__(self, timers: Timers, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._timers = timers
        self._paused: dict[object, Callable[[], None]] = {}  # answers, oldest first, and how each is resumed
        self._overdrawn: object = None
        self._send_buffers: dict[Connection, int] = {}

    def may_grow(self, answer: object, resume: Callable[[], None]) -> bool:
        if self.used <= self.limit * ANSWERS_PART or self._overdrawn is answer:
            return True
        if self._overdrawn is None and not self._is_waiting_for_clients():
            self._overdrawn = answer
            return True
        self._paused[answer] = resume
        return False

    def forget(self, answer: object) -> None:
        self._paused.pop(answer, None)
        if self._overdrawn is answer:
            self._overdrawn = None

    def free(self, size: int) -> None:
        self.used -= size
        while self._paused:
            answer, resume = next(iter(self._paused.items()))
            if not self.may_grow(answer, resume):
                return
            del self._paused[answer]
            resume()

    def count_send_buffer(self, connection: Connection) -> None:
        """For a client that is behind. Its bytes are counted until they have gone, which may be after its exchange."""
        if connection.unsent_bytes > 4 * SMALL_BYTES and connection not in self._send_buffers:
            if not self._send_buffers:
                self._timers.set_alarm(self, self._timers.now() + DRAIN_CHECK_S)
            self._send_buffers[connection] = connection.unsent_bytes
            self.used += connection.unsent_bytes

    def _is_waiting_for_clients(self) -> bool:
        """Each overdraft could end as one more send buffer, without bound."""
        return bool(self._send_buffers) and self.used > self.limit

    def on_alarm(self, now: float) -> None:
        for connection in [each for each in self._send_buffers if not each.unsent_bytes]:
            self.free(self._send_buffers.pop(connection))
        if self._send_buffers:
            self._timers.set_alarm(self, now + DRAIN_CHECK_S)


class Share:
    """One request's part of the memory, or one answer's."""

    __slots__ = ("_memory", "size")

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.size = 0

    def take(self, size: int) -> None:
        """For a request. One that is alone always fits. Raises Refused."""
        memory = self._memory
        if memory.used + size > memory.limit and memory.used > self.size:
            raise Refused(Code.OVERLOADED, "too many large requests at once (limits.bodies)", retry_after_s=1)
        self.size += size
        memory.used += size

    def give_back(self, size: int) -> None:
        size = min(size, self.size)
        self.size -= size
        self._memory.free(size)

    def hold_answer(self, size: int, resume: Callable[[], None]) -> bool:
        """Notes how much of an answer is held now. Returns whether more may be read; if not, `resume` is called."""
        if size < SMALL_BYTES:
            self.close()
            return True
        self._memory.used += size - self.size
        self.size = size
        return self._memory.may_grow(self, resume)

    def close(self) -> None:
        if self.size:
            self._memory.forget(self)
            self.give_back(self.size)
