"""Inflates a compressed response, one piece in each turn of the loop, since a read can grow a thousandfold."""

from collections.abc import Callable
from functools import partial

from rawproxy.http.upstream import Fault, Receiver, Upstream
from rawproxy.wire.body import Body
from rawproxy.wire.gzip import Inflater

PIECE_BYTES = 32 * 1024


class Inflating(Receiver):
    """Inflates a response's body on its way from an `Upstream` to that upstream's receiver.

    To pause the response, the receiver must call `pause` on this object, and not on the upstream.
    """

    __slots__ = ("_ending", "_inflater", "_paused", "_receiver", "_scheduled", "_upstream")

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._receiver = upstream.receiver
        upstream.receiver = self
        self._inflater = Inflater(PIECE_BYTES)
        self._paused = False
        self._scheduled = False  # Whether a later turn of the loop has been booked to inflate the next piece.
        # If the response ends before its last piece is inflated, this holds the call that will report the end.
        self._ending: Callable[[], None] | None = None

    def on_payload(self, payload: bytes) -> None:
        if self._inflater.pending:
            self._inflater.queue(payload)
        else:
            self._inflate(payload)

    def _inflate(self, payload: bytes) -> None:
        was_behind = self._inflater.pending
        try:
            piece = self._inflater.feed(payload)
        except ValueError as error:
            self._upstream.close()
            self._receiver.on_broken(Fault.THEIRS, f"sent {error}")
            return
        self._receiver.on_payload(piece)
        if self._upstream.receiver is not self:
            return  # That piece made the receiver close the upstream.
        if was_behind or self._inflater.pending:
            self.pause(self._paused)
        if self._ending is not None and not self._inflater.pending:
            self._ending()

    def pause(self, paused: bool) -> None:
        """Pauses or resumes. The socket stays paused for as long as there are pieces to inflate."""
        self._paused = paused
        self._upstream.pause(paused or self._inflater.pending)
        if self._inflater.pending and not paused and not self._scheduled:
            self._scheduled = True
            self._upstream.network.timers.turns.later(self._take_next_piece)

    def _take_next_piece(self) -> None:
        self._scheduled = False
        try:
            if self._inflater.pending and self._upstream.receiver is self:
                self._inflate(b"")
        except Exception as error:
            self.crash(error)

    def on_complete(self, body: Body) -> None:
        self._after_the_pieces(partial(self._receiver.on_complete, body))

    def on_broken(self, fault: Fault, message: str) -> None:
        self._after_the_pieces(partial(self._receiver.on_broken, fault, message))

    def _after_the_pieces(self, ending: Callable[[], None]) -> None:
        if self._inflater.pending:
            self._ending = self._ending or ending
        else:
            ending()

    def on_batching(self, active: bool, now: float) -> None:
        self._receiver.on_batching(active, now)

    def crash(self, error: Exception) -> None:
        self._receiver.crash(error)
