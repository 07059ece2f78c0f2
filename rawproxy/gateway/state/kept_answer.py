"""An answer that outlives its connection, in the process that calls the vendor. That process is the answer's owner.

The ticket's exchange writes to a KeptAnswer as it would to a client. What it writes goes to the answer's reader, if
there is one, and is in the answer's log in any case. A reader in this process is written to directly, by the pump too.
A reader in another process asks for what follows the last id that it has.
"""

import asyncio
from typing import NamedTuple, Protocol

from msgspec import Struct

from rawproxy.gateway.memory import SMALL_BYTES, Share
from rawproxy.gateway.state.reader import BrowserReader
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.formats.unified.answer_log import AnswerLog
from rawproxy.llm.formats.unified.end_user import neutral_error
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timed, Timers
from rawproxy.observe.record import CANCELLED
from rawproxy.wire.body import Fields

POLL_S = 1.0  # A question from another process waits this long for news, and is then asked again.
REMOTE_READER_LAPSE_S = 3.0  # A reader whose process has not asked for this long is taken to have left.

NO_ROOM = Failure(Code.OVERLOADED, "there is no room to keep this answer for its browser (limits.bodies)")


class TicketNote(Struct, frozen=True, array_like=True):
    """What any process may learn of a ticket. The fields are stored by position, so add new ones only at the end."""

    client: str  # The name is empty where the gateway has no clients.
    request_id: str
    reconnect_s: float
    heartbeat_s: float  # The interval is infinite where heartbeats are off.
    owner: str = ""  # The address of the process that has the answer. It is empty until the ticket is redeemed.


class VendorCall(Protocol):
    """The exchange that writes the answer. However it ends, it then calls `KeptAnswer.finish`."""

    def written_at(self) -> float: ...
    def on_reader_gone(self) -> None: ...
    def on_client_blocked(self, blocked: bool) -> None: ...
    def fail(self, failure: Failure) -> None: ...
    def finish(self, code: str) -> None: ...


class Table(Protocol):
    """What holds all of a process's answers."""

    def on_growth(self, answer: "KeptAnswer", size: int) -> None: ...
    def on_log_forgotten(self, answer: "KeptAnswer") -> None: ...
    def on_ended(self, answer: "KeptAnswer") -> None: ...
    def on_expired(self, answer: "KeptAnswer") -> None: ...


class Portion(NamedTuple):
    """The reply to a reader in another process."""

    events: bytes
    last_id: int
    # Whether the reader should stop, because it has had the whole answer or another reader has replaced it.
    is_last: bool


class KeptAnswer(Timed):
    __slots__ = (
        "_call",
        "_counted_to",
        "_end_waiters",
        "_last_events",
        "_reader",
        "_remote_id",
        "_remote_position",
        "_table",
        "_timers",
        "_waiters",
        "digest",
        "is_awaited",
        "log",
        "note",
        "share",
    )

    def __init__(
        self, table: Table, digest: str, note: TicketNote, call: VendorCall, share: Share, timers: Timers
    ) -> None:
        self.digest = digest
        self.note = note
        self.log = AnswerLog()
        self.share = share
        # Whether the answer ended while its browser was away. If so, a drain waits for the browser to fetch it.
        self.is_awaited = False
        self._table = table
        self._call: VendorCall | None = call  # None once the answer has ended.
        self._timers = timers
        self._reader: BrowserReader | None = None
        self._remote_id: str | None = None  # The reader's id, if the reader is in another process.
        self._remote_position = 0
        # Remote reads that wait for more events, the end, or a change of reader.
        self._waiters: list[asyncio.Future[None]] = []
        self._end_waiters: list[asyncio.Future[None]] = []
        self._last_events: bytes | None = None
        self._counted_to = 0  # The log has been counted against limits.bodies up to this id.
        self._set_deadline()
        share.mark_spare(self.give_up_memory)

    @property
    def has_ended(self) -> bool:
        return self._call is None

    # What the exchange writes to, in place of a client's connection.

    status = 200  # Each reader gets a head of its own, so the exchange must think that its head is sent.

    @property
    def connection(self) -> Connection | None:
        return self._reader.downstream.connection if self._reader else None

    @property
    def chunked(self) -> bool:
        return self._reader is not None and self._reader.downstream.chunked

    def head(self, status: int, fields: Fields) -> bytes:
        return b""

    def send(self, payload: bytes, head: bytes = b"") -> None:
        if self._reader is not None:
            self._reader.send(payload)
        if payload:
            _wake(self._waiters)
            self.count_memory()

    def end(self, payload: bytes = b"", head: bytes = b"") -> None:
        self._last_events = payload

    def finish(self, code: str) -> None:
        """Notes that the exchange is over. If it wrote no last event, as when it was cancelled, this writes one."""
        last_events = self._last_events or self.log.add_event(neutral_error(code, self.note.request_id))
        reader = self._reader
        self._call = self._reader = self._last_events = None
        self.is_awaited = reader is None and code != CANCELLED
        self._set_deadline()
        self._table.on_ended(self)
        _wake(self._end_waiters)
        _wake(self._waiters)
        self.count_memory()
        if reader is not None:
            reader.end(last_events)

    def stop(self) -> None:
        if self._call is not None:
            self._call.finish(CANCELLED)
        self.is_awaited = False

    # Readers.

    def is_acknowledged_by(self, after: int) -> bool:
        return self.has_ended and after == self.log.end

    def attach(self, reader: BrowserReader, after: int) -> None:
        """Sends a reader in this process the events after the id `after`, and then all that come.

        The caller must have checked `after` with `log.check_id`.
        """
        missed = self.log.events_after(after)
        if self._call is None:
            self.is_awaited = False
            reader.end(missed)
            return
        self._replace_reader()
        self._reader = reader
        self._timers.clear_alarm(self)
        reader.pumped_at = self._call.written_at
        reader.on_blocked = self._call.on_client_blocked
        reader.on_gone = self._on_reader_gone
        reader.send(missed)

    def begin_remote(self, reader_id: str, after: int) -> Portion:
        """Makes a connection at another process the reader, and returns what it has missed. Raises Refused."""
        self.log.check_id(after)
        self._replace_reader()
        self._remote_id = reader_id
        self._note_remote(after)
        return self._portion_after(after)

    async def read_remote(self, reader_id: str, after: int) -> Portion:
        """Waits a moment for what follows `after`, and returns it. Raises Refused."""
        if self.stay_remote(reader_id, after) and after == self.log.end:
            await _wait_among(self._waiters)
        if reader_id != self._remote_id and not self.has_ended:
            return Portion(b"", after, is_last=True)
        self.log.check_id(after)
        return self._portion_after(after)

    def stay_remote(self, reader_id: str, after: int) -> bool:
        """Notes that a remote reader is still connected. Returns whether it is still the reader."""
        if reader_id == self._remote_id:
            self._note_remote(after)
        return reader_id == self._remote_id

    def leave_remote(self, reader_id: str) -> None:
        if reader_id == self._remote_id:
            self._remote_id = None
            _wake(self._waiters)
            if not self.has_ended:
                self._set_deadline()

    async def transcript(self) -> bytes | None:
        """Returns the whole answer, or None if it has not ended within POLL_S. Raises Refused."""
        if not self.has_ended:
            await _wait_among(self._end_waiters)
        return self.log.transcript() if self.has_ended else None

    def _portion_after(self, after: int) -> Portion:
        if self.has_ended:
            self.is_awaited = False
            self._remote_id = None
        return Portion(self.log.events_after(after), self.log.end, self.has_ended)

    def _note_remote(self, after: int) -> None:
        self._remote_position = after
        if not self.has_ended:
            self._set_deadline(after_s=REMOTE_READER_LAPSE_S)

    def _replace_reader(self) -> None:
        self._remote_id = None
        _wake(self._waiters)
        if self._reader is not None:
            self._reader.give_way()

    def _on_reader_gone(self) -> None:
        """Notes that the reader has left, or is being replaced.

        It must not count memory, which could drop the log after the next reader's id has been checked against it.
        """
        if self._call is not None:
            self._reader = None
            self._call.on_reader_gone()
            self._set_deadline()

    # Expiry.

    def _set_deadline(self, after_s: float = 0) -> None:
        """Sets the alarm for when `reconnect` runs out.

        A running answer is then cancelled, and an ended one forgotten.
        """
        self._timers.set_alarm(self, self._timers.now() + after_s + self.note.reconnect_s)

    def on_alarm(self, now: float) -> None:
        if self._call is not None:
            self._call.finish(CANCELLED)
        else:
            self._table.on_expired(self)

    # Memory.

    def count_memory(self) -> None:
        """Counts the log's growth. What the pump adds is counted at our own next write, at most 16 KiB later."""
        growth = self.log.end - self._counted_to
        self._counted_to = self.log.end
        if growth:
            self._table.on_growth(self, growth)

    def give_up_memory(self) -> None:
        """Forgets the log, whose share has just been closed.

        A reader that is keeping up loses nothing, but can no longer start again from the beginning. Without such a
        reader nobody can ever get the answer, so the vendor's call is closed too.
        """
        # A remote reader is not keeping up if it is far behind, or needs what has been forgotten already.
        earliest_kept = max(self.log.start, self.log.end - SMALL_BYTES)
        has_remote_reader = self._remote_id is not None and self._remote_position >= earliest_kept
        self.log.forget_until(self._remote_position if has_remote_reader else self.log.end)
        self._counted_to = self.log.end
        self._table.on_log_forgotten(self)
        self.is_awaited = False
        self.share.mark_spare(self.give_up_memory)
        if self._call is not None and self._reader is None and not has_remote_reader:
            # The call is failed on the loop's next turn, since we may be in the middle of this very answer's write.
            asyncio.get_running_loop().call_soon(self._fail_for_memory)

    def _fail_for_memory(self) -> None:
        if self._call is not None:
            self._call.fail(NO_ROOM)


async def _wait_among(waiters: list[asyncio.Future[None]]) -> None:
    waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    waiters.append(waiter)
    try:
        await asyncio.wait([waiter], timeout=POLL_S)
    finally:
        if not waiter.done():
            waiters.remove(waiter)


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    while waiters:
        waiters.pop().set_result(None)
