"""The metrics that say how things stand now. Each scrape makes them anew, so a removed target leaves no series."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily

from rawproxy.config.schema import Config
from rawproxy.observe.overview import Overview
from rawproxy.observe.verdicts import Word

Rows = Iterable[tuple[Sequence[str], float]]  # Each row has the values of the labels, and then that of the gauge.


def gauges(now: Overview, config: Config, quotas: Mapping[tuple[str, str], float]) -> Iterator[GaugeMetricFamily]:
    """Yields every gauge. `quotas` has the share of each quota that is used, by client and setting."""
    yield from _of_the_process(now, config)
    yield from _of_targets(now)
    yield from _of_replicas(now)
    yield from _of_keys(now, config)
    queues = (((provider,), queue.waiting) for provider, queue in now.queues.items())
    yield _gauge("queue_depth", "Requests that wait for a slot", ["provider"], queues)
    yield _gauge("quota_used_ratio", "The share of a quota that is used", ["client", "quota"], quotas.items())


def _of_the_process(now: Overview, config: Config) -> Iterator[GaugeMetricFamily]:
    each = now.snapshots
    for name, meaning, value in (
        ("connections", "Clients that are connected", sum(one.connections for one in each)),
        ("running", "Exchanges and tunnels that a drain waits for", sum(one.exchanges + one.tunnels for one in each)),
        ("streams_on_the_tick", "Streams that are read once per max_wait", sum(one.on_the_tick for one in each)),
        (
            "body_bytes",
            "What the fullest worker holds of limits.bodies",
            max((one.body_bytes for one in each), default=0),
        ),
        ("workers", "Workers that are serving", len(now.serving)),
        ("workers_stuck", "Workers that have stopped reporting", len(now.stuck)),
        ("store_up", "0 while a worker cannot reach the store", now.store_up),
        ("config_warnings", "Warnings about the config in force", len(config.warnings)),
    ):
        yield GaugeMetricFamily(f"rawproxy_{name}", meaning, value)


def _of_targets(now: Overview) -> Iterator[GaugeMetricFamily]:
    targets = [((label,), target) for label, target in now.targets.items()]
    labels = ["target"]
    rows: Rows = ((values, target.open_streams) for values, target in targets)
    yield _gauge("open_streams", "Requests that a target is working on", labels, rows)
    rows = ((values, target.pace.silence_s) for values, target in targets)
    yield _gauge("silence_seconds", "The longest that an open stream has now gone without output", labels, rows)
    rows = ((values, target.pace.waiting_s) for values, target in targets)
    yield _gauge("first_token_wait_seconds", "The longest that an open stream has waited to begin", labels, rows)
    for word, meaning in (
        (Word.RESTING, "1 while a worker avoids the target"),
        (Word.FAILING, "1 while a tenth of the last minute's attempts have failed"),
        (Word.SILENT, "1 while the target's streams hang, or are given up on before any output"),
        (Word.STUTTERING, "1 while the target's streams, ended or running, have long gaps"),
    ):
        rows = [((label,), word in verdict.words) for label, verdict in now.verdicts.items()]
        yield _gauge(f"target_{word}", meaning, labels, rows)


def _of_replicas(now: Overview) -> Iterator[GaugeMetricFamily]:
    replicas = [((label, name), one) for label, target in now.targets.items() for name, one in target.replicas.items()]
    labels = ["target", "replica"]
    rows: Rows = ((values, replica.open_streams) for values, replica in replicas)
    yield _gauge("replica_open_streams", "Requests that a replica is working on", labels, rows)
    rows = ((values, replica.state in ("resting", "silent")) for values, replica in replicas)
    yield _gauge("replica_resting", "1 while a worker avoids the replica", labels, rows)


def _of_keys(now: Overview, config: Config) -> Iterator[GaugeMetricFamily]:
    keys = [
        ((name, str(position)), now.keys.get((name, position)))
        for name, provider in config.providers.items()
        for position in range(1, len(provider.keys) + 1)
    ]
    labels = ["provider", "position"]
    rows: Rows = ((values, key is not None and key.rests_s > 0) for values, key in keys)
    yield _gauge("key_resting", "1 while a worker avoids the key", labels, rows)
    rows = ((values, key is not None and key.dead) for values, key in keys)
    yield _gauge("key_dead", "1 from when the key is refused or out of credit until it works again", labels, rows)


def _gauge(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"rawproxy_{name}", meaning, labels=labels)
    for values, value in rows:
        family.add_metric(values, float(value))
    return family
