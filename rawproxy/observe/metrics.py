"""Prometheus metrics. They are updated when an exchange ends, and no label holds text that a client chose."""

import functools
from collections import Counter as Tally
from collections.abc import Iterable, Sequence

import prometheus_client
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rawproxy.config.schema import Config
from rawproxy.observe.genai import VendorServer, operation_of, server_of
from rawproxy.observe.record import OK, AttemptRecord, Record
from rawproxy.observe.series import Counter, Histogram, Labels

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# These are the buckets that OpenTelemetry advises, extended upward for models that think for minutes.
_DURATIONS = tuple(0.01 * 2**power for power in range(17))
_PER_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 180, 600)
_TOKENS = tuple(4**power for power in range(12))
_GAPS = (0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60)
_LAGS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

# `gen_ai_provider_name` holds the provider's name in the config, and `gen_ai_system` holds OpenTelemetry's name for the
# vendor.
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


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class Metrics:
    def __init__(self) -> None:
        self._all: list[Counter | Histogram] = []

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            self._all.append(made := Counter(f"rawproxy_{name}", meaning, *labels))
            return made

        def histogram(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
            self._all.append(made := Histogram(name, meaning, buckets, *labels))
            return made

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
        self._reloads = counter("reloads", "Reloads of the config", "result")
        self.loop_lag = histogram("rawproxy_loop_lag_seconds", "How late timers run", _LAGS)
        self.dropped_lines = counter("log_lines_dropped", "Log lines that were lost")
        self.store_restores = counter("store_restores", "Times that counts were written back")
        self.worker_exits = counter("worker_exits", "Workers that ended unasked")
        for result in ("applied", "refused"):
            self._reloads.add((result,), 0)

        self.hedges: Tally[str] = Tally()  # /status shows these totals of hedges and resumes, by result.
        self.resumes: Tally[str] = Tally()
        self._config_ok = True
        self._servers: dict[str, VendorServer] = {}  # The key is the provider's name.
        self._known_labels = functools.lru_cache(maxsize=256)(self._gen_ai_labels)

    def configure(self, config: Config) -> None:
        self._servers = {name: server_of(provider) for name, provider in config.providers.items()}
        self._known_labels.cache_clear()

    def add(self, record: Record) -> None:
        route = record.route or ""
        self._exchanges.add((record.client or "", route, record.code))
        if record.events_in:
            self._events.add((route,), record.events_in)
        if record.writes_out:
            self._writes.add((route,), record.writes_out)
        if record.queued_s is not None:
            self._queue_wait.observe((route,), record.queued_s)
        if record.attempts:
            for attempt in record.attempts:
                labels = self._known_labels(record.path, attempt.target, attempt.response_model)
                self._add_attempt(attempt, record, labels)
            self._add_model_exchange(record, labels)

    def _gen_ai_labels(self, path: str, target: str, response_model: str | None) -> Labels:
        """Returns an attempt's values for the `_GEN_AI` labels."""
        provider, _, model = target.partition("/")
        # Behind a wildcard, the vendor may echo any model name that the client sent, so that name must not become a
        # label.
        answered_by = "" if model.endswith("*") else response_model or ""
        return operation_of(path), provider, model, answered_by, *self._servers.get(provider, _UNKNOWN_SERVER)

    def _add_attempt(self, attempt: AttemptRecord, record: Record, labels: Labels) -> None:
        target = attempt.target
        code = attempt.code or record.code  # An attempt with no code of its own ended as the exchange did.
        self._attempts.add((target, code))
        if attempt.replica:
            self._replica_attempts.add((target, attempt.replica, code))
        if attempt.hedge:
            result = "lost" if attempt.first_token_s is None else "won"
            self._hedges.add((record.route or "", result))
            self.hedges[result] += 1
        if attempt.resume:
            result = "finished" if code == OK else "failed"
            self._resumes.add((record.route or "", result))
            self.resumes[result] += 1
        if attempt.cost is not None:
            self._cost.add((record.client or "", target), attempt.cost)
        if attempt.longest_gap_s is not None:  # Only a streamed attempt has a longest gap.
            self._gap.observe((target,), attempt.longest_gap_s)
            if attempt.first_token_s is not None:
                self._first_token.observe(labels, attempt.first_token_s)
        if attempt.lump:
            self._lumps.add((target,))

    def _add_model_exchange(self, record: Record, labels: Labels) -> None:
        """Counts the exchange as a whole, under the labels of its last attempt."""
        client = record.client or ""
        last = record.attempts[-1]
        self._duration.observe((*labels, "" if record.code == OK else record.code), record.duration_s)
        for adaptation in record.adapted:
            self._adaptations.add((last.target, adaptation))
        for kind, count in (("input", record.input_tokens), ("output", record.output_tokens)):
            if count is not None and count >= 0:
                self._usage.observe((*labels, kind), count)
                self._tokens.add((client, kind), count)
        if record.input_tokens is not None and record.cost is None:
            self._unpriced.add((client, last.target))
        later_tokens = (record.output_tokens or 0) - 1
        if last.streamed and record.code == OK and later_tokens > 0 and record.first_token_s is not None:
            self._per_token.observe(labels, max(record.duration_s - record.first_token_s, 0) / later_tokens)

    def note_reload(self, applied: bool) -> None:
        self._reloads.add(("applied" if applied else "refused",))
        self._config_ok = applied

    def render(self, gauges: Iterable[Metric] = ()) -> bytes:
        """Returns the text for /metrics. Any thread may call it."""
        config_ok = GaugeMetricFamily("rawproxy_config_ok", "0 while the last reload was refused", self._config_ok)
        families = [*(metric.family() for metric in self._all), config_ok, *gauges]
        return prometheus_client.generate_latest(_Families(families))
