"""Sends spans through OpenTelemetry's SDK, which reads the OTEL_* variables. Imported only if `tracing` is set."""

import logging
import threading
import time
from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    TraceState,
    set_span_in_context,
)

from rawproxy.config.schema import Tracing
from rawproxy.observe.logger import log
from rawproxy.observe.record import Record
from rawproxy.observe.spans import SpanFacts, spans_of
from rawproxy.observe.trace import Parent, Trace, new_id

NS = 1_000_000_000


class _ChosenIds(IdGenerator):
    """Makes the SDK use our own ids, which the vendor was sent in `traceparent` long before the spans are made."""

    trace_id = span_id = ""

    def generate_trace_id(self) -> int:
        return int(self.trace_id, 16)

    def generate_span_id(self) -> int:
        return int(self.span_id, 16)


class _Exporter(OTLPSpanExporter):
    """Logs once when the collector is lost and once when it is back. The SDK would log every failed batch."""

    _lost = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        was_lost = self._lost
        self._lost = result is not SpanExportResult.SUCCESS
        if self._lost and not was_lost:
            log.warning("the collector is not taking spans, so they are dropped; check `tracing` and the collector")
        elif was_lost and not self._lost:
            log.info("the collector takes spans again")
        return result


class OtelTracer:
    def __init__(self, settings: Tracing) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "rawproxy"}))
        # We ask the configured sampler ourselves when a request begins, since the vendor is told the decision. So the
        # provider that makes the spans at the end must not sample again.
        self._sampler = TracerProvider(resource=resource, shutdown_on_exit=False).sampler
        self._ids = _ChosenIds()
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(_Exporter(settings.endpoint)))
        self._tracer = self._provider.get_tracer("rawproxy")
        # The SDK is silenced only now, so that it could first warn of bad OTEL_* variables.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)

    def begin(self, parent: Parent | None) -> Trace:
        trace_id = parent.trace_id if parent else new_id(16)
        decision = self._sampler.should_sample(_context(parent), int(trace_id, 16), "").decision
        return Trace(trace_id, parent, decision is Decision.RECORD_AND_SAMPLE)

    def end(self, trace: Trace, record: Record, started_at: float) -> None:
        """Makes an exchange's spans. It never waits, since a thread of the SDK sends them from a bounded queue."""
        if not trace.sampled:
            return
        self._ids.trace_id = trace.trace_id
        began_ns = time.time_ns() - int(record.duration_s * NS)
        exchange, *children = spans_of(trace, record, started_at)
        context = set_span_in_context(self._emit(exchange, _context(trace.parent), began_ns), Context())
        for child in children:
            self._emit(child, context, began_ns)

    def _emit(self, facts: SpanFacts, context: Context, began_ns: int) -> Span:
        self._ids.span_id = facts.span_id
        span = self._tracer.start_span(
            facts.name, context, SpanKind[facts.kind], facts.attributes, start_time=began_ns + int(facts.start_s * NS)
        )
        if facts.first_token_s is not None:
            span.add_event("first_token", timestamp=began_ns + int(facts.first_token_s * NS))
        if facts.error is not None:
            span.set_status(StatusCode.ERROR, facts.error)
        span.end(began_ns + int(max(facts.start_s, facts.end_s) * NS))
        return span

    def close(self, timeout_s: float) -> None:
        """Sends the queued spans, and waits up to `timeout_s`. The SDK itself would wait 30 s for a dead collector."""
        sending = threading.Thread(target=self._provider.shutdown, name="spans", daemon=True)
        sending.start()
        sending.join(timeout_s)


def _context(parent: Parent | None) -> Context:
    if parent is None:
        return Context()
    state = TraceState.from_header([parent.state]) if parent.state else None
    theirs = SpanContext(int(parent.trace_id, 16), int(parent.span_id, 16), True, TraceFlags(parent.sampled), state)
    return set_span_in_context(NonRecordingSpan(theirs), Context())
