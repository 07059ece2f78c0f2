"""Helps to answer a request to count tokens: with a vendor's count if any target has one, or else with an estimate."""

from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.usage import estimate_input
from rawproxy.llm.endpoints.counting import NO_COUNT, count_body
from rawproxy.llm.endpoints.table import Endpoint
from rawproxy.llm.errors.failure import Code, Failure

NOT_COUNTED = Failure(NO_COUNT, "gave no count")

NO_SUCH_ENDPOINT = (404, 405, 501)


def cannot_count(attempt: Attempt, failure: Failure) -> bool:
    """Returns whether a failure only means that the target has no endpoint for counting.

    Many vendors copy an API without that endpoint. It says nothing of their health, or of the client's request.
    """
    if not attempt.same_dialect:
        # A 403 from Bedrock counts too. Bedrock has a permission just for counting, so that refusal must not take the
        # credential away from other calls.
        lacks_permission = attempt.record.status == 403 and "bedrock" in attempt.selection.target.provider.dialects
        return lacks_permission or attempt.record.status in (200, 400, 422, *NO_SUCH_ENDPOINT)
    vendors_words = failure.message.removeprefix(attempt.selection.name)
    lacks_model = failure.code is Code.MODEL_NOT_FOUND and attempt.selection.model in vendors_words
    return attempt.record.status in NO_SUCH_ENDPOINT and not lacks_model


def needs_estimate(endpoint: Endpoint, failure: Failure) -> bool:
    return endpoint.counts and failure.code is NO_COUNT


def send_estimate(exchange: Exchange, body: bytes) -> None:
    fields = [("Content-Type", "application/json"), ("X-Rawproxy-Estimated", "true")]
    exchange.respond(200, fields, count_body(max(estimate_input(body), 1), exchange.endpoint.api.form))
