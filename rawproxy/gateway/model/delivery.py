"""Listens to an exchange's attempts, and settles each. `streaming.py` and `whole.py` bring the answer to the client."""

from urllib.parse import quote

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.attempt import Attempt, Listener
from rawproxy.gateway.model.retry_advice import has_one_account, with_rate_limits
from rawproxy.gateway.model.usage import Meter
from rawproxy.llm.errors.failure import Failure
from rawproxy.routing.repairs import subject_of
from rawproxy.wire.heads import Response

ADAPTED_HEADER = "X-Rawproxy-Adapted"


class Delivery(Listener):
    __slots__ = ("_attempts", "_one_account", "answering", "exchange", "meter")

    def __init__(self, exchange: Exchange, route: ModelRoute, meter: Meter) -> None:
        self.exchange = exchange
        self.meter = meter
        self.answering: Attempt | None = None  # the one whose output streams to the client
        self._attempts: list[Attempt] = []  # not yet settled: one, or two during a hedge
        self._one_account = has_one_account(route)

    # For the pipeline.

    def hold_head(self) -> None:
        """Until the next attempt, so that a wait in the queue can still end in a 503."""

    def add(self, attempt: Attempt) -> None:
        self._attempts.append(attempt)
        self.exchange.record.attempts.append(attempt.record)
        self._note_adapted(attempt)  # already, since a heartbeat may send the head before any output

    async def outcome(self, attempt: Attempt) -> Failure | None:
        """None once the client has its answer, or the start of it."""
        return await attempt.outcome

    def settle(self, attempt: Attempt) -> None:
        """Every attempt ends here, once."""
        if attempt not in self._attempts:
            return
        self._attempts.remove(attempt)
        if streamed := attempt is self.answering:
            self.answering = None
        record = self.exchange.record
        attempt.close()
        attempt.complete_record(streamed=streamed)
        if attempt.record.streamed:
            record.longest_gap_s = max(record.longest_gap_s or 0.0, attempt.record.longest_gap_s or 0.0)
        record.events_in += attempt.reading.frames
        attempt.share.close()
        attempt.lease.abandoned(self.exchange.gateway.timers.now())  # unless it has succeeded or failed
        self.meter.settle(attempt)

    def close(self) -> None:
        for attempt in list(self._attempts):
            self.settle(attempt)

    # What an attempt reports.

    def on_request_dropped(self, size: int) -> None:
        self.exchange.share.give_back(size)

    def on_head(self, attempt: Attempt, response: Response) -> None:
        if self._one_account:
            fields = self.exchange.fields
            fields[:] = with_rate_limits(fields, response.headers, self.exchange.gateway.redactor.hide)

    def crash(self, error: Exception) -> None:
        self.exchange.crash(error)

    def _decide(self, attempt: Attempt, outcome: Failure | None, *, at_once: bool = True) -> None:
        if attempt.outcome.done():
            return
        if at_once:
            self.exchange.pipeline.settle(attempt.outcome, outcome)
        else:
            attempt.outcome.set_result(outcome)

    def _note_first_output(self, attempt: Attempt, now: float) -> None:
        attempt.record.first_token_s = round(now - attempt.started_at, 4)
        attempt.lease.answered(now)
        if attempt.repairs:
            subject = subject_of(self.exchange.record.client, attempt.pick)
            self.exchange.gateway.learned_repairs.remember(subject, attempt.repairs, now)

    def _commit(self, attempt: Attempt) -> None:
        """This attempt's answer is the one."""
        exchange, waited_s = self.exchange, attempt.record.first_token_s
        self._note_adapted(attempt)
        exchange.fields.append(("X-Rawproxy-Target", quote(attempt.pick.name, safe="/:@")))
        if waited_s is not None:
            exchange.record.first_token_s = round(attempt.started_at - exchange.started_at + waited_s, 4)

    def _note_adapted(self, attempt: Attempt) -> None:
        record, fields = self.exchange.record, self.exchange.fields
        if record.adapted:
            fields[:] = [field for field in fields if field[0] != ADAPTED_HEADER]
        record.adapted = attempt.adapted
        if attempt.adapted:
            fields.append((ADAPTED_HEADER, ", ".join(attempt.adapted)))
