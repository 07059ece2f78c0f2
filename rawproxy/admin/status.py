"""The document at /status."""

import os
from datetime import UTC, datetime
from typing import Protocol

import msgspec

from rawproxy.config.schema import Config
from rawproxy.observe.monitor import Monitor
from rawproxy.observe.overview import Overview
from rawproxy.observe.report import KeyNow, TargetNow
from rawproxy.quota.status import Spending


class ReloadState(Protocol):
    """The config in force, and what became of the attempts to replace it."""

    config: Config
    loaded_at: float
    count: int
    error: str | None
    needs_restart: list[str]


_OF_A_WORKER = ("pid", "config", "connections", "exchanges", "tunnels", "on_the_tick")


def status(reloads: ReloadState, monitor: Monitor, now: Overview, state: str) -> dict[str, object]:
    """Any thread may call it."""
    config, spent = reloads.config, spending(now)
    return {
        "state": state,
        "pid": os.getpid(),
        "config": {
            "hash": config.short_digest,
            "loaded_at": datetime.fromtimestamp(reloads.loaded_at, UTC).replace(microsecond=0),
            "reloads": reloads.count,
            "reload_error": reloads.error,
            "needs_restart": reloads.needs_restart,
            "warnings": config.warnings,
        },
        "workers": [
            {name: getattr(snapshot, name) for name in _OF_A_WORKER}
            | {"state": "stuck" if snapshot.pid in now.stuck else "ready"}
            for snapshot in now.snapshots
        ],
        "targets": {name: _target(target) for name, target in now.targets.items()},
        "queues": now.queues,
        "hedges": {result: monitor.metrics.hedges[result] for result in ("won", "lost")},
        "resumes": {result: monitor.metrics.resumes[result] for result in ("finished", "failed")},
        "keys": _keys(config, now),
        "clients": {name: spent.of_client(client) for name, client in config.clients.items()} if spent else {},
        "top_targets": spent.top_targets() if spent else [],
        "store_up": now.store_up,
        "log_lines_dropped": monitor.dropped_lines,
    }


def _target(target: TargetNow) -> dict[str, object]:
    return {
        "state": "resting" if target.rests_s else "ready",
        "rests_s": target.rests_s,
        "failures_in_a_row": target.failures,
        "open_streams": target.open_streams,
        "silence_s": target.silence_s,
        **({"keys_code": target.keys_code} if target.keys_code else {}),
        **({"replicas": _replicas(target)} if target.replicas else {}),
    }


def _replicas(target: TargetNow) -> dict[str, dict[str, object]]:
    return {
        name: {
            "state": replica.state,
            "rests_s": replica.rests_s,
            "failures_in_a_row": replica.failures,
            "open_streams": replica.open_streams,
            "requests": replica.requests,
        }
        for name, replica in target.replicas.items()
    }


def spending(now: Overview) -> Spending | None:
    """Each worker knows what all have spent."""
    snapshot = next(iter(now.serving or now.snapshots), None)
    return None if snapshot is None else msgspec.json.decode(snapshot.spending, type=Spending)


def _keys(config: Config, now: Overview) -> dict[str, list[dict[str, object]]]:
    return {
        name: [
            {"position": position, **_key(now.keys.get((name, position)))}
            for position in range(1, len(provider.keys) + 1)
        ]
        for name, provider in config.providers.items()
    }


def _key(key: KeyNow | None) -> dict[str, object]:
    if key is None:
        return {"state": "ready"}
    cooldown = {"state": "resting", "rests_s": key.rests_s, "models": key.models} if key.rests_s else {"state": "ready"}
    return {**cooldown, "code": key.code, "dead": key.dead}
