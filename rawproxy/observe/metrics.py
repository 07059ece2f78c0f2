"""Prometheus metrics. They are fed whole exchanges, never tokens, and no label comes from a client."""

from collections import Counter as Tally
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.registry import Collector

from rawproxy.config.schema import Config
from rawproxy.observe.genai import VendorServer, operation_of, server_of
from rawproxy.observe.record import AttemptRecord, Record

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_SERIES = 2000  # This bounds each metric, since every reload can bring new names.
OVERFLOW = "(other)"

# These are the buckets that OpenTelemetry advises, extended upward for models that think for minutes.
_DURATIONS = tuple(0.01 * 2**power for power in range(17))
_PER_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 180, 600)
_TOKENS = tuple(4**power for power in range(12))
_GAPS = (0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60)
_LAGS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

# `gen_ai_provider_name` holds the provider's name in the config. The convention's name for it is in `gen_ai_system`.
_GEN_AI = (
    "gen_ai_operation_name",
    "gen_ai_provider_name",
    "gen_ai_request_model",
    "gen_ai_response_model",
    "gen_ai_system",
    "server_address",
    "server_port",
)
_UNKNOWN_SERVER = VendorServer()  # This stands in for a provider that a reload has removed.

Kind = TypeVar("Kind", Counter, Histogram)


class _Series(Generic[Kind]):
    """One metric's series, by their label values. This is bounded, and several times quicker than `labels()`."""

    def __init__(self, metric: Kind) -> None:
        self._metric: Kind = metric
        self._children: dict[tuple[str, ...], Kind] = {}

    def of(self, *labels: str) -> Kind:
        child = self._children.get(labels)
        if child is None:
            if len(self._children) >= MAX_SERIES:
                labels = (OVERFLOW,) * len(labels)
            child = self._children[labels] = self._metric.labels(*labels)
        return child


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> _Series[Counter]:
            return _Series(Counter(f"rawproxy_{name}", meaning, labels, registry=registry))

        def histogram(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> _Series[Histogram]:
            return _Series(Histogram(name, meaning, labels, buckets=buckets, registry=registry))

        self._first_token = histogram(
            "gen_ai_server_time_to_first_token_seconds",
            "From dialling to a stream's first output",
            _FIRST_TOKEN,
            *_GEN_AI,
        )
        self._duration = histogram(
            "gen_ai_server_request_duration_seconds", "From request to end", _DURATIONS, *_GEN_AI, "error_type"
        )
        self._per_token = histogram(
            "gen_ai_server_time_per_output_token_seconds", "Mean of a stream, after its first", _PER_TOKEN, *_GEN_AI
        )
        self._usage = histogram(
            "gen_ai_client_token_usage", "Tokens of an exchange", _TOKENS, *_GEN_AI, "gen_ai_token_type"
        )
        self._gap = histogram(
            "rawproxy_longest_gap_seconds", "A stream's longest wait for the vendor, before flushing", _GAPS, "target"
        )
        self._exchanges = counter("exchanges", "Exchanges that have ended", "client", "route", "code")
        self._attempts = counter("attempts", "Tries at a target", "target", "code")
        self._lumps = counter("lumps", "Streams whose whole answer came at once", "target")
        self._tokens = counter("tokens", "Tokens spent", "client", "type")
        self._cost = counter("cost", "US dollars spent on models that have a price", "client", "target")
        self._unpriced = counter("unpriced_exchanges", "Exchanges whose cost is not known", "client", "target")
        self._events = counter("events_in", "Events read from vendors", "route")
        self._writes = counter("writes_out", "Writes to clients", "route")
        self._replica_attempts = counter("replica_attempts", "Tries at a replica", "target", "replica", "code")
        self._adaptations = counter("adaptations", "Changes that fitted a request to its model", "target", "adaptation")
        self._hedges = counter("hedges", "Second attempts beside a slow one", "route", "result")
        self._resumes = counter("resumes", "Attempts to go on with an answer that was cut", "route", "result")
        self._queue_wait = histogram("rawproxy_queue_wait_seconds", "Of requests that queued", _FIRST_TOKEN, "route")
        self.hedges: Tally[str] = Tally()  # These two are by result, for /status.
        self.resumes: Tally[str] = Tally()
        self._reloads = counter("reloads", "Reloads of the config", "result")
        self.loop_lag = Histogram("rawproxy_loop_lag_seconds", "How late timers run", buckets=_LAGS, registry=registry)
        self.dropped_lines = Counter("rawproxy_log_lines_dropped", "Log lines that were lost", registry=registry)
        self.store_restores = Counter(
            "rawproxy_store_restores", "Times that counts were written back", registry=registry
        )
        self.worker_exits = Counter("rawproxy_worker_exits", "Workers that ended unasked", registry=registry)

        self._config_ok = Gauge("rawproxy_config_ok", "0 while the last reload was refused", registry=registry)
        self._config_ok.set(1)
        self._servers: dict[str, VendorServer] = {}  # The key is the provider's name.
        for result in ("applied", "refused"):
            self._reloads.of(result)

    def configure(self, config: Config) -> None:
        self._servers = {name: server_of(provider) for name, provider in config.providers.items()}

    def add(self, record: Record) -> None:
        client = record.client or ""
        route = record.route or ""
        self._exchanges.of(client, route, record.code).inc()
        if record.events_in:
            self._events.of(route).inc(record.events_in)
        if record.writes_out:
            self._writes.of(route).inc(record.writes_out)
        if record.queued_s is not None:
            self._queue_wait.of(route).observe(record.queued_s)
        if record.attempts:
            self._add_attempts(record)

    def _add_attempts(self, record: Record) -> None:
        for adaptation in record.adapted:
            self._adaptations.of(record.attempts[-1].target, adaptation).inc()
        operation = operation_of(record.path)
        for attempt in record.attempts:
            provider, _, model = attempt.target.partition("/")
            # Behind a wildcard, a vendor may repeat whatever name the client sent.
            answered_by = "" if model.endswith("*") else attempt.response_model or ""
            labels = operation, provider, model, answered_by, *self._servers.get(provider, _UNKNOWN_SERVER)
            self._add_attempt(attempt, record)
            if attempt.first_token_s is not None and attempt.streamed:
                self._first_token.of(*labels).observe(attempt.first_token_s)
        # The exchange as a whole is counted under its last attempt's labels.
        self._duration.of(*labels, "" if record.code == "OK" else record.code).observe(record.duration_s)
        for kind, count in (("input", record.input_tokens), ("output", record.output_tokens)):
            if count is not None and count >= 0:
                self._usage.of(*labels, kind).observe(count)
                self._tokens.of(record.client or "", kind).inc(count)
        if record.input_tokens is not None and record.cost is None:
            self._unpriced.of(record.client or "", attempt.target).inc()
        later_tokens = (record.output_tokens or 0) - 1
        if record.code == "OK" and later_tokens > 0 and record.first_token_s is not None and attempt.streamed:
            self._per_token.of(*labels).observe(max(record.duration_s - record.first_token_s, 0) / later_tokens)

    def _add_attempt(self, attempt: AttemptRecord, record: Record) -> None:
        code = attempt.code or record.code  # An attempt with no code of its own ended as the exchange did.
        self._attempts.of(attempt.target, code).inc()
        if attempt.replica:
            self._replica_attempts.of(attempt.target, attempt.replica, code).inc()
        if attempt.hedge:
            result = "lost" if attempt.first_token_s is None else "won"
            self._hedges.of(record.route or "", result).inc()
            self.hedges[result] += 1
        if attempt.resume:
            result = "finished" if code == "OK" else "failed"
            self._resumes.of(record.route or "", result).inc()
            self.resumes[result] += 1
        if attempt.cost is not None:
            self._cost.of(record.client or "", attempt.target).inc(attempt.cost)
        if attempt.longest_gap_s is not None:
            self._gap.of(attempt.target).observe(attempt.longest_gap_s)
        if attempt.lump:
            self._lumps.of(attempt.target).inc()

    def note_reload(self, applied: bool) -> None:
        self._reloads.of("applied" if applied else "refused").inc()
        self._config_ok.set(applied)

    def render(self, gauges: Iterable[Metric] = ()) -> bytes:
        """Returns the text for /metrics. Any thread may call it."""
        return prometheus_client.generate_latest(_Families([*self._registry.collect(), *gauges]))
