"""`limits.bodies`: the bytes that requests and answers hold, in every form, and who gives way when they are short.

Room is made in this order:

1. What is only nice to have is dropped, such as a prompt that is kept in case its stream must be resumed.
2. Requests that wait in a queue are refused, the lowest priority first.
3. A new request that still does not fit is refused, since nothing has been spent on it. An answer has been paid for,
   so it is paused until there is room.
"""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct

from rawproxy.config.schema import Client
from rawproxy.gateway.heap import Trimmer
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timed, Timers

SMALL_BYTES = 64 * 1024  # An answer smaller than this is a cost of its connection. It is not counted and never waits.
LARGE_SEND_BUFFER_BYTES = 256 * 1024  # A client's unread bytes are counted only above this size.
DRAIN_CHECK_S = 0.1
# When memory is full, this many large answers of each kind get an *overdraft*: they go on while the others are paused.
MAX_OVERDRAWN = 16

# The fractions below are of the limit.
ANSWERS_PAUSE_AT = 3 / 4  # Answers pause early, so that they cannot keep out every new request.
SMALL_PART = 1 / 8  # Requests, and each kind of answer, can always have this much, whatever the others hold.

NO_ROOM = Failure(Code.OVERLOADED, "too many large requests at once (limits.bodies)", retry_after_s=1)
UNREAD = Failure(Code.OVERLOADED, "too many large answers wait to be read (limits.bodies)", retry_after_s=1)


class _Holder:
    """All that one client holds."""

    __slots__ = ("priority", "size", "waiters")

    def __init__(self, priority: int = 0) -> None:
        self.priority = priority
        self.size = 0
        self.waiters: dict[Share, None] = {}  # The client's queued requests, the oldest first.


class _Answers:
    """The large answers of one kind. A few of them may go over the limit, or they could all wait for ever."""

    __slots__ = ("overdrawn", "paused", "size")

    def __init__(self) -> None:
        self.size = 0
        # Each paused answer, the oldest first, with the function that resumes it.
        self.paused: dict[AnswerShare, Callable[[], None]] = {}
        self.overdrawn: list[AnswerShare] = []

    def overdraft_covers(self, answer: "AnswerShare", most: float) -> bool:
        """Returns whether an answer has an overdraft that lets it grow.

        The first overdrawn answer may grow to any size. The others may grow while all together are within `most`.
        """
        if answer not in self.overdrawn:
            return False
        return answer is self.overdrawn[0] or sum(each.size for each in self.overdrawn) <= most


class Memory(Timed):
    def __init__(self, timers: Timers, limit: int) -> None:
        self.limit = limit
        self.used = 0
        # The part of `used` that can be dropped: bytes that are only nice to have, and those of queued requests.
        self.droppable = 0
        self.spare: set[Share] = set()
        self.unsent = 0  # The part of `used` that waits in large send buffers.
        self.anonymous = _Holder()
        # Large answers are of two kinds: those that the vendor has finished writing, and those that the model is still
        # generating. Each has its own overdrafts, so that a finished answer never waits for a slow model.
        self.ready = _Answers()
        self.generating = _Answers()
        self._holders: dict[str, _Holder] = {}
        self._timers = timers
        self._send_buffers: dict[Connection, int] = {}
        self.trimmer = Trimmer(timers, lambda: self.used)

    def configure(self, limit: int, clients: Mapping[str, Client]) -> None:
        self.limit = limit
        self._holders = {name: holder for name, holder in self._holders.items() if name in clients or holder.size}
        for name, client in clients.items():
            self._holders.setdefault(name, _Holder()).priority = client.priority

    def holder_of(self, client: Client) -> _Holder:
        return self._holders.get(client.name, self.anonymous)

    # Requests.

    def fits(self, size: int, holder: _Holder) -> bool:
        limit = self.limit
        if holder.size > limit / 2 and len(self._holders) > 1:
            limit -= int(limit * SMALL_PART)  # A client that has most of the memory leaves some for the others.
        if self.used + size <= limit:
            return True
        in_requests = self.used - self.ready.size - self.generating.size
        return in_requests + size <= self.limit * SMALL_PART

    def make_room(self, size: int, holder: _Holder) -> bool:
        """Drops what may be dropped until `size` more bytes fit. Returns whether they do."""
        shares = self._next_to_drop(holder)
        while not self.fits(size, holder):
            if (share := next(shares, None)) is None:
                return False
            share.drop()
        return True

    def _next_to_drop(self, asker: _Holder) -> Iterator["Share"]:
        """Yields the shares that may be dropped for `asker`: spare ones, and then queued requests.

        A queued request gives way to a higher priority, or to the same one if its own client holds at least as much.
        """
        yield from sorted(self.spare, key=lambda share: share.size, reverse=True)
        while queued := [holder for holder in (self.anonymous, *self._holders.values()) if holder.waiters]:
            lowest = min(queued, key=_standing)
            if _standing(lowest) > _standing(asker):
                return
            yield next(reversed(lowest.waiters))

    # Answers.

    def may_grow(self, answer: "AnswerShare", kind: _Answers) -> bool:
        """Returns whether more of an answer may be read. If there is no room, it may get its kind's overdraft."""
        small_part = self.limit * SMALL_PART
        if kind.size <= small_part:
            return True
        if self.used <= self.limit and (
            self.used - self.droppable <= self.limit * ANSWERS_PAUSE_AT or answer.holder.size <= small_part
        ):
            return True
        # An overdrawn answer ends in a send buffer. If clients do not empty those, each overdraft in turn would add
        # its whole size.
        if self._waits_for_clients(self.used - answer.size):
            return False
        if len(kind.overdrawn) < MAX_OVERDRAWN and answer not in kind.overdrawn:
            kind.overdrawn.append(answer)
        return kind.overdraft_covers(answer, small_part)

    def check_room_for_answer(self, size: int) -> None:
        """Raises Refused if a large answer would only join others that clients have not read.

        This is for an answer that cannot be paused.
        """
        if size > LARGE_SEND_BUFFER_BYTES and self._waits_for_clients(self.used):
            raise Refused.of(UNREAD)

    def _waits_for_clients(self, used: int) -> bool:
        """Returns whether `used` is over the limit, and unread answers are a real part of the cause."""
        return used > self.limit and self.unsent > self.limit * SMALL_PART

    def free(self, size: int) -> None:
        if self.used > self.trimmer.peak:
            self.trimmer.note_peak(self.used)
        self.used -= size
        if self.ready.paused or self.generating.paused:
            self._resume(self.ready)
            self._resume(self.generating)

    def _resume(self, kind: _Answers) -> None:
        for answer in list(kind.overdrawn):
            if answer in kind.paused and self.may_grow(answer, kind):
                kind.paused.pop(answer)()
        while oldest := next((each for each in kind.paused if each not in kind.overdrawn), None):
            if not self.may_grow(oldest, kind):
                return
            kind.paused.pop(oldest)()

    # Send buffers.

    def count_send_buffer(self, connection: Connection) -> None:
        """Counts the bytes that wait to be sent to a slow client.

        They stay counted until the client has read them all, which may be after its exchange has ended.
        """
        size = connection.unsent_bytes
        if size <= LARGE_SEND_BUFFER_BYTES:
            return
        if not self._send_buffers:
            self._timers.set_alarm(self, self._timers.now() + DRAIN_CHECK_S)
        added = size - self._send_buffers.get(connection, 0)
        self._send_buffers[connection] = size
        self.unsent += added
        self.ready.size += added
        self.used += added

    def on_alarm(self, now: float) -> None:
        for connection in [each for each in self._send_buffers if not each.unsent_bytes]:
            size = self._send_buffers.pop(connection)
            self.unsent -= size
            self.ready.size -= size
            self.free(size)
        if self._send_buffers:
            self._timers.set_alarm(self, now + DRAIN_CHECK_S)


def _standing(holder: _Holder) -> tuple[int, int]:
    return holder.priority, -holder.size


class Share:
    """One request's part of the memory: its body, and each other form of it."""

    __slots__ = ("_memory", "_on_drop", "holder", "is_paid_for", "size")

    def __init__(self, memory: Memory) -> None:
        self.size = 0
        self.holder = memory.anonymous
        # Set once a vendor has billed for part of the request, as for a batch. It is then never refused or dropped.
        self.is_paid_for = False
        self._memory = memory
        # The callback that lets go of the bytes. It is set only while the share is spare or its request is queued.
        self._on_drop: Callable[[], None] | None = None

    def belongs_to(self, client: Client | None) -> None:
        if client is not None:
            self.holder.size -= self.size
            self.holder = self._memory.holder_of(client)
            self.holder.size += self.size

    def take(self, size: int) -> None:
        """Counts more bytes for the request. Raises Refused if there is no room, unless nothing else holds any."""
        memory = self._memory
        if 2 * (memory.used + size) > memory.limit and not memory.fits(size, self.holder):
            made_room = self._on_drop is None and memory.make_room(size, self.holder)
            if not made_room and memory.used > self.size and not self.is_paid_for:
                raise Refused.of(NO_ROOM)
        self.size += size
        self.holder.size += size
        memory.used += size
        if self._on_drop is not None:
            memory.droppable += size

    def take_if_free(self, size: int) -> None:
        """Takes bytes that are only nice to have, and so makes no room for them. Raises Refused."""
        if not self._memory.fits(size, self.holder):
            raise Refused.of(NO_ROOM)
        self.take(size)

    def hold_unfinished(self, size: int) -> None:
        """Makes the share count `size` bytes of unfinished messages, unless they are small. Raises Refused.

        This is for a stream that passes on whole messages and cannot be paused. Each ends up in a send buffer, so it is
        refused while those are not being emptied.
        """
        counted = max(size - SMALL_BYTES, 0)
        if counted > self.size:
            self._memory.check_room_for_answer(size)
            self.take(counted - self.size)
        elif counted < self.size:
            self.give_back(self.size - counted)

    def give_back(self, size: int) -> None:
        if size > self.size:
            size = self.size
        self.size -= size
        self.holder.size -= size
        if self._on_drop is not None:
            self._memory.droppable -= size
        self._memory.free(size)

    def mark_spare(self, on_drop: Callable[[], None]) -> None:
        """Says that these bytes are only nice to have. If they are needed, `on_drop` must let go of them."""
        self._mark_droppable(on_drop)
        self._memory.spare.add(self)

    def mark_waiting(self, on_drop: Callable[[], None]) -> None:
        """Says that the request is in a queue. If its bytes are needed, `on_drop` must refuse it."""
        if not self.is_paid_for:
            self._mark_droppable(on_drop)
            self.holder.waiters[self] = None

    def _mark_droppable(self, on_drop: Callable[[], None]) -> None:
        self.mark_needed()
        self._on_drop = on_drop
        self._memory.droppable += self.size

    def mark_needed(self) -> None:
        if self._on_drop is not None:
            self._on_drop = None
            self._memory.droppable -= self.size
            self._memory.spare.discard(self)
            self.holder.waiters.pop(self, None)

    def drop(self) -> None:
        if (on_drop := self._on_drop) is not None:
            self.close()
            on_drop()

    def close(self) -> None:
        if self._on_drop is not None:
            self.mark_needed()
        if self.size:
            self.give_back(self.size)

    def outlasting(self, size: int) -> "Share":
        """Returns a new share for bytes that are held after the request's end. They are in memory already, so fit."""
        share = Share(self._memory)
        share.holder = self.holder
        share.size = size
        self.holder.size += size
        self._memory.used += size
        return share

    def for_answer(self) -> "AnswerShare":
        return AnswerShare(self._memory, self.holder, self._memory.ready)


class AnswerShare(Struct, eq=False, gc=False):
    """One answer's part of the memory."""

    _memory: Memory
    holder: _Holder
    _kind: _Answers
    size: int = 0

    def add(self, size: int) -> None:
        """Counts bytes without checking for room, because they are in memory already."""
        self.size += size
        self._kind.size += size
        self.holder.size += size
        self._memory.used += size

    def hold(self, size: int, is_ready: bool, resume: Callable[[], None]) -> bool:
        """Notes how much of the answer is held now, and returns whether more may be read. If not, `resume` says when.

        `is_ready` means that the vendor has written all that we are waiting for, and need only send it.
        """
        memory = self._memory
        kind = memory.ready if is_ready else memory.generating
        if size < max(SMALL_BYTES, self.size) or kind is not self._kind:
            self.close()
        if size < SMALL_BYTES:
            return True
        self._kind = kind
        self.add(size - self.size)
        if memory.droppable:
            memory.make_room(0, self.holder)
        if memory.may_grow(self, kind):
            kind.paused.pop(self, None)
            return True
        kind.paused[self] = resume
        return False

    def close(self) -> None:
        size = self.size
        if not size:
            return
        kind = self._kind
        kind.paused.pop(self, None)
        if self in kind.overdrawn:
            kind.overdrawn.remove(self)
        kind.size -= size
        self.holder.size -= size
        self.size = 0
        self._memory.free(size)
