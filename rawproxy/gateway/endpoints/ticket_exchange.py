"""A request to a ticket's URL. It comes from an end user's browser, and has no credential but the ticket's id."""

import math
import time

from rawproxy.gateway.exchange import Outlet
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.answer import STREAM_FIELDS
from rawproxy.gateway.model.attempt import Pause
from rawproxy.gateway.model.delivery import StreamDelivery
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.state.kept_answer import KeptAnswer
from rawproxy.gateway.state.reader import BrowserReader, final_error
from rawproxy.http.downstream import Downstream
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.formats.unified.answer_log import LoggingEncoder
from rawproxy.llm.formats.unified.end_user import EndUserEncoder, neutral_error
from rawproxy.llm.stream.codec import Encoder
from rawproxy.wire.heads import Request


class TicketExchange(ModelExchange):
    """A request with a ticket. On a route with `reconnect`, there are two kinds.

    The request that redeems the ticket calls the vendor. It writes to `kept`, lasts as long as the vendor's call does
    whatever becomes of its connection, and its line in the log has the outcome. Each later request only has a `reader`.
    """

    __slots__ = ("client_has_left", "has_ids", "is_taking_ticket", "kept", "owner_outlives_us", "reader")

    def __init__(self, gateway: Gateway, downstream: Downstream, request: Request) -> None:
        super().__init__(gateway, downstream, request)
        self.for_event_source = request.method == "GET"
        self.has_ids = False  # Whether the events have ids, as they do if the ticket was issued with `reconnect`.
        # True while the ticket is being taken from the store. The request then goes on even if the client leaves, since
        # the ticket may be gone from the store already.
        self.is_taking_ticket = False
        self.client_has_left = False
        self.kept: KeptAnswer | None = None
        self.reader: BrowserReader | None = None
        self.owner_outlives_us = False  # Whether the answer that is being read is owned by another instance.

    def use_request_id(self, request_id: str) -> None:
        """Takes on the id of the POST that made the ticket."""
        self.record.request_id = request_id
        self.fields[0] = ("X-Request-Id", request_id)

    def open_reader(self, heartbeat_s: float) -> BrowserReader:
        self.record.status = 200
        return BrowserReader(self.downstream, self.fields, heartbeat_s, self.gateway.timers, self.gateway.memory)

    @property
    def outlet(self) -> Outlet:
        return self.downstream if self.kept is None else self.kept

    def make_encoder(self, call: Call) -> Encoder:
        if self.kept is None:
            return EndUserEncoder(call.asked, self.record.request_id, int(time.time()))
        return LoggingEncoder(call.asked, self.record.request_id, int(time.time()), self.kept.log)

    def refuse(self, failure: Failure, status: int | None = None) -> None:
        if not self.for_event_source:
            super().refuse(failure, status)
            return
        self.note_failure(failure)
        # The error is sent as an event in a 200, since an EventSource can read neither the status nor the body of any
        # other.
        event_for = final_error if self.has_ids else neutral_error
        self.respond(200, STREAM_FIELDS, event_for(failure.code, self.record.request_id), failure.code)

    def fail(self, failure: Failure) -> None:
        self.note_failure(failure)
        if self.reader is not None and failure.code is Code.SHUTTING_DOWN and self.owner_outlives_us:
            self.reader.give_way()  # The browser reconnects to another instance, and loses nothing.
        elif self.reader is not None:
            self.reader.end(final_error(failure.code, self.record.request_id), failure.code)
        elif self.kept is not None and self.delivery is None:
            self.finish(failure.code)
        else:
            super().fail(failure)

    def on_client_gone(self) -> None:
        self.client_has_left = True
        if not self.is_taking_ticket:
            super().on_client_gone()

    def written_at(self) -> float:
        """Returns when the answer was last written to, by the pump or otherwise."""
        return self.delivery.answer.stats.written_at if isinstance(self.delivery, StreamDelivery) else -math.inf

    def on_reader_gone(self) -> None:
        """Resumes reading the vendor, in case the reader that left had paused it.

        The answer now goes only to its log.
        """
        if isinstance(self.delivery, StreamDelivery):
            self.delivery.answer.leave_fast_path()
        if attempt := self.answering:
            attempt.pause(Pause.CLIENT, False)

    def on_finish(self) -> None:
        try:
            super().on_finish()
        finally:
            if self.kept is not None:
                self.kept.finish(self.record.code)
