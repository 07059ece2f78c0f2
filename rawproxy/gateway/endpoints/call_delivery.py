"""What the deliveries of embeddings, audio, images and Realtime sessions have in common."""

import dataclasses

from msgspec.structs import replace

from rawproxy.gateway.endpoints.counting import NO_SUCH_ENDPOINT
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.delivery import Delivery
from rawproxy.gateway.model.reading import DocumentReading
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Event


class CallDelivery(Delivery):
    """Reads each attempt's answer as one document, and hands the outcome to the Forwarder."""

    __slots__ = ()

    def add(self, attempt: Attempt) -> None:
        super().add(attempt)
        # The answer may grow to `limits.bodies`, since a full batch of vectors or images is often larger than
        # `limits.body`, and has been paid for by the time it comes.
        limits = self.exchange.config.limits
        attempt.reading = DocumentReading(dataclasses.replace(limits, body=max(limits.body, limits.bodies)))

    def on_output(self, attempt: Attempt, events: list[Event], now: float) -> None:
        """Does nothing, since a document has no events."""

    def on_end(self, attempt: Attempt, preamble: list[Event], now: float) -> None:
        self._set_outcome(attempt, None)

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        if attempt.record.status in NO_SUCH_ENDPOINT:
            # A missing endpoint is recorded as MODEL_NOT_FOUND, which does not count against the target's health.
            # Otherwise a client that asked a chat model for speech could turn other clients' chats away from the
            # target.
            failure = replace(failure, code=Code.MODEL_NOT_FOUND)
            attempt.record.code = failure.code.value
        self._set_outcome(attempt, failure)
