"""One connection from a browser to an answer that it may take up again."""

import math
from collections.abc import Callable

from rawproxy.gateway.memory import Memory
from rawproxy.http.downstream import Downstream, Handler
from rawproxy.llm.errors.failure import Code
from rawproxy.llm.formats.unified.encode import UnifiedEncoder
from rawproxy.llm.formats.unified.end_user import neutral_error
from rawproxy.net.timers import Timed, Timers
from rawproxy.observe.record import CANCELLED, OK
from rawproxy.wire.body import Fields

# An error that is about one reader, and no part of the answer, has this id. Asking for what follows it gives a 204,
# which stops an EventSource from coming back for ever.
FINAL_ID = "end"
# This line has the browser reconnect after 500 ms. By default it would wait three seconds or more.
RETRY = b"retry: 500\n\n"
PING = b'event: ping\ndata: {"type":"ping","content":"","code":null}\n\n'

_FIELDS = [("Content-Type", UnifiedEncoder.content_type), ("Cache-Control", "no-store"), ("X-Accel-Buffering", "no")]


def final_error(code: str, request_id: str) -> bytes:
    return b"id: %b\n%b" % (FINAL_ID.encode(), neutral_error(code, request_id))


def _do_nothing(*_: object) -> None:
    pass


def _never() -> float:
    return -math.inf


class BrowserReader(Handler, Timed):
    """A browser's connection, taken over from the exchange. Making one sends the response's head at once."""

    __slots__ = (
        "_heartbeat_s",
        "_memory",
        "_sent_at",
        "_timers",
        "downstream",
        "is_closed",
        "on_blocked",
        "on_closed",
        "on_gone",
        "pumped_at",
    )

    def __init__(
        self, downstream: Downstream, fields: Fields, heartbeat_s: float, timers: Timers, memory: Memory
    ) -> None:
        self.downstream = downstream
        self.is_closed = False
        self.on_closed: Callable[[str], None] = _do_nothing  # Called at the close, with the code for the log.
        # An answer in this process sets the next three callbacks. `pumped_at` returns when the pump last wrote, which
        # heartbeats need to know because the pump writes straight to the connection.
        self.pumped_at: Callable[[], float] = _never
        self.on_blocked: Callable[[bool], None] = _do_nothing
        self.on_gone: Callable[[], None] = _do_nothing
        self._timers = timers
        self._memory = memory
        self._heartbeat_s = heartbeat_s
        self._sent_at = timers.now()
        timers.set_alarm(self, self._sent_at + heartbeat_s)
        downstream.handler = self
        downstream.send(RETRY, downstream.head(200, fields + _FIELDS))

    def send(self, events: bytes) -> None:
        if events and not self.is_closed:
            self._sent_at = self._timers.now()
            self.downstream.send(events)

    def end(self, events: bytes, code: str = OK) -> None:
        if not self.is_closed:
            self.downstream.end(events)
            self._memory.count_send_buffer(self.downstream.connection)
            self._close(code)

    def give_way(self) -> None:
        """Ends the response without an event. If bytes are still unsent, the connection is reset to free them."""
        if not self.is_closed and self.downstream.connection.unsent_bytes:
            self._close(CANCELLED)
            self.downstream.connection.abort(reset=True)
            self.downstream.close()
        self.end(b"", CANCELLED)

    def _close(self, code: str) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._timers.clear_alarm(self)
        on_gone = self.on_gone
        on_closed = self.on_closed
        # The callbacks are dropped, since they point back here, and that cycle would last until the next garbage
        # collection.
        self.pumped_at = _never
        self.on_blocked = self.on_gone = self.on_closed = _do_nothing
        on_gone()
        on_closed(code)

    def on_alarm(self, now: float) -> None:
        due = max(self._sent_at, self.pumped_at()) + self._heartbeat_s
        self._timers.set_alarm(self, due if due > now else now + self._heartbeat_s)
        if due <= now and not self.downstream.connection.blocked:
            self.send(PING)

    def on_client_blocked(self, blocked: bool) -> None:
        if blocked:
            self._memory.count_send_buffer(self.downstream.connection)
        self.on_blocked(blocked)

    def on_client_gone(self) -> None:
        self._close(CANCELLED)

    def crash(self, error: Exception) -> None:
        Handler.crash(self, error)
        self.downstream.cut()
        self._close(Code.INTERNAL)
