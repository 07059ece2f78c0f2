"""Describes the spans of an exchange that has ended. They are made from its record, and hold no prompt."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from rawproxy.observe.genai import operation_of, server_of
from rawproxy.observe.record import Record
from rawproxy.observe.trace import AttemptSpan, Trace, new_id

Value = str | float | bool | list[str]


class SpanFacts(Struct):
    """What is needed to make one span. Times are in seconds from the exchange's start."""

    name: str
    kind: str  # The name of a member of OpenTelemetry's SpanKind.
    span_id: str
    start_s: float
    end_s: float
    attributes: Mapping[str, Value]
    error: str | None = None
    first_token_s: float | None = None


def spans_of(trace: Trace, record: Record, started_at: float) -> Iterator[SpanFacts]:
    """Yields the exchange's own span, and then its children."""
    yield _exchange(record)
    for since, until in trace.queued:
        yield SpanFacts("queue", "INTERNAL", new_id(8), since - started_at, until - started_at, {})
    for attempt in trace.attempts:
        yield _attempt(attempt, record, attempt.started_at - started_at)


def _exchange(record: Record) -> SpanFacts:
    error = None if record.code in ("OK", "CANCELLED") else record.code
    attributes = _known(
        {
            "http.request.method": record.method,
            "http.response.status_code": record.status,
            "url.path": record.path,
            "error.type": error,
            "gen_ai.operation.name": record.model and operation_of(record.path),
            "gen_ai.request.model": record.model,
            **_usage(record),
            "rawproxy.request_id": record.request_id,
            "rawproxy.client": record.client,
            "rawproxy.user": record.user,
            "rawproxy.route": record.route,
            "rawproxy.code": record.code,
            "rawproxy.adapted": record.adapted or None,
            "rawproxy.cost": record.cost,
        }
    )
    # A span is named for its route, since a client can make up any number of paths and models.
    name = f"{record.method} {record.route or ''}".strip() or "HTTP"
    return SpanFacts(name, "SERVER", new_id(8), 0, record.duration_s, attributes, error, record.first_token_s)


def _attempt(span: AttemptSpan, record: Record, start_s: float) -> SpanFacts:
    attempt = span.record
    operation = operation_of(record.path)
    server = server_of(span.provider, attempt.replica or "")
    failed = attempt.code not in (None, "CANCELLED")
    attributes = _known(
        {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": server.system,
            "gen_ai.request.model": span.model,
            "gen_ai.response.model": attempt.response_model,
            "gen_ai.response.time_to_first_chunk": attempt.first_token_s if attempt.streamed else None,
            **(_usage(record) if attempt is record.attempts[-1] else {}),
            "server.address": server.address,
            "server.port": int(server.port) if server.port else None,
            "http.response.status_code": attempt.status,
            "error.type": attempt.code if failed else None,
            "rawproxy.target": attempt.target,
            "rawproxy.code": attempt.code or record.code,
            "rawproxy.timeout": attempt.timeout,
            "rawproxy.adapted": span.adapted or None,
            "rawproxy.hedge": attempt.hedge or None,
            "rawproxy.resume": attempt.resume or None,
            "rawproxy.longest_gap_s": attempt.longest_gap_s,
            "rawproxy.vendor_code": attempt.vendor_code,
            "rawproxy.vendor_request_id": attempt.vendor_request_id,
            "rawproxy.cost": attempt.cost,
        }
    )
    first_token_s = None if attempt.first_token_s is None else start_s + attempt.first_token_s
    # The attempt's and the exchange's durations were rounded separately, so the attempt could seem to end later. Its
    # end is capped at the exchange's.
    end_s = min(start_s + (attempt.duration_s or 0), record.duration_s)
    # A vendor's whole message may quote a prompt. `log_vendor_errors` lets it into our log, but it is never sent to a
    # collector.
    reason = None if attempt.verbatim else attempt.reason
    error = (reason or attempt.code) if failed else None
    name = f"{operation} {attributes['gen_ai.request.model']}"
    return SpanFacts(name, "CLIENT", span.span_id, start_s, end_s, attributes, error, first_token_s)


def _usage(record: Record) -> dict[str, Value | None]:
    return {
        "gen_ai.usage.input_tokens": record.input_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cache_read_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": record.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": record.reasoning_tokens or None,
    }


def _known(attributes: Mapping[str, Value | None]) -> dict[str, Value]:
    """Drops the attributes that are None, and replaces lone surrogates.

    A client can put a lone surrogate in a model's name, and Protobuf would then refuse the whole batch of spans.
    """
    return {
        name: value.encode(errors="replace").decode() if isinstance(value, str) else value
        for name, value in attributes.items()
        if value is not None
    }
