"""The delivery to a client that streams. The first output is the point of no return: its attempt has won."""

import time

from msgspec.structs import replace

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.exchange import CANCELLED, Exchange
from rawproxy.gateway.model.answer import Answer
from rawproxy.gateway.model.attempt import Attempt, Pause
from rawproxy.gateway.model.delivery import Delivery
from rawproxy.gateway.model.resume import Resume
from rawproxy.gateway.model.usage import Meter
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import End, Event


class StreamDelivery(Delivery):
    __slots__ = ("answer", "resume")

    def __init__(self, exchange: Exchange, call: Call, route: ModelRoute, meter: Meter) -> None:
        super().__init__(exchange, route, meter)
        self.answer = Answer(exchange, call.encoder(exchange.record.request_id, int(time.time())))
        self.resume: Resume | None = None

    def hold_head(self) -> None:
        if self.exchange.downstream.status is None:
            self.answer.set_heartbeat(None)

    def add(self, attempt: Attempt) -> None:
        super().add(attempt)
        attempt.record.resume = self.resume is not None and self.resume.was_cut
        self.answer.set_heartbeat(attempt.pick.target.settings.heartbeat)

    def close(self) -> None:
        self.resume = None  # it points back here
        self.answer.close()
        self.exchange.record.writes_out = self.answer.writes
        super().close()

    def on_output(self, attempt: Attempt, events: list[Event], now: float) -> None:
        if attempt.record.first_token_s is None:
            self._begin_answer(attempt, now)
        self.answer.add(events, now)

    def on_end(self, attempt: Attempt, preamble: list[Event], now: float) -> None:
        attempt.lease.succeeded()
        self.on_output(attempt, [*preamble, End()], now)

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        if attempt.record.first_token_s is None:
            self._decide(attempt, failure)
            return
        now = self.exchange.gateway.timers.now()
        attempt.lease.failed(failure, now)
        resumed = self.resume is not None and self.resume.takes(attempt, failure)
        if not resumed and not self.exchange.finished:
            self.answer.add([replace(failure, unadvised=self.exchange.unadvised)], now)

    def _begin_answer(self, attempt: Attempt, now: float) -> None:
        self._note_first_output(attempt, now)
        self.answering = attempt
        if len(self.exchange.record.attempts) > 1:
            self._cancel_others(attempt)
        if self.resume is not None and attempt.record.resume:
            self.resume.join(attempt.pick)
        else:
            self._commit(attempt)
        if self.exchange.downstream.connection.blocked:
            attempt.pause(Pause.CLIENT, True)
        self.answer.begin(attempt.pick.name, attempt.same_dialect, attempt.pick.target.settings.flush)
        attempt.stream_to(self.answer)
        self._decide(attempt, None, at_once=False)  # the first token should not wait for the prompt to be freed

    def _cancel_others(self, winner: Attempt) -> None:
        for loser in [attempt for attempt in self._attempts if attempt is not winner]:
            loser.record.code = loser.record.code or CANCELLED
            self._decide(loser, None, at_once=False)
            self.settle(loser)
        # The log's last attempt is the one that answered.
        self.exchange.record.attempts.sort(key=lambda record: record is winner.record)
