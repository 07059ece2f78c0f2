"""Starts and stops tracing as the config changes. Without `tracing`, OpenTelemetry is never imported."""

from typing import Protocol

from rawproxy.config.schema import Tracing
from rawproxy.observe.record import Record
from rawproxy.observe.trace import Parent, Trace

LAST_SPANS_S = 2.0  # An exit waits this long for the collector to take the last spans.


class Backend(Protocol):
    def begin(self, parent: Parent | None) -> Trace: ...
    def end(self, trace: Trace, record: Record, started_at: float) -> None: ...
    def close(self, timeout_s: float) -> None: ...


class Tracer:
    def __init__(self) -> None:
        self._settings: Tracing | None = None
        self._backend: Backend | None = None

    def configure(self, settings: Tracing | None) -> None:
        if settings == self._settings:
            return
        self.close(timeout_s=0)
        self._settings = settings
        if settings is not None:
            from rawproxy.observe.otel import OtelTracer

            self._backend = OtelTracer(settings)

    def begin(self, parent: Parent | None) -> Trace | None:
        return self._backend.begin(parent) if self._backend else None

    def end(self, trace: Trace, record: Record, started_at: float) -> None:
        if self._backend is not None:
            self._backend.end(trace, record, started_at)

    def close(self, timeout_s: float = LAST_SPANS_S) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close(timeout_s)
