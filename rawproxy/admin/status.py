"""The document at /status."""

import os
from datetime import UTC, datetime
from typing import Protocol

import msgspec

from rawproxy import pump
from rawproxy.admin.notices import notices
from rawproxy.config.schema import Config
from rawproxy.observe.monitor import Monitor
from rawproxy.observe.overview import Overview
from rawproxy.observe.report import KeyNow, TargetNow
from rawproxy.observe.verdicts import Verdict
from rawproxy.quota.status import Spending


class ReloadState(Protocol):
    """The config in force, and what became of the attempts to replace it."""

    config: Config
    loaded_at: float
    count: int
    error: str | None
    needs_restart: list[str]


_WORKER_FIELDS = ("pid", "config", "connections", "exchanges", "tunnels", "on_the_tick", "body_bytes")


def status(reloads: ReloadState, monitor: Monitor, now: Overview, state: str) -> dict[str, object]:
    """Builds the /status document. Any thread may call this."""
    config = reloads.config
    spent = spending(now)
    document = {
        "pid": os.getpid(),
        "pump": pump.KIND,
        "config": {
            "hash": config.short_digest,
            "loaded_at": datetime.fromtimestamp(reloads.loaded_at, UTC).replace(microsecond=0),
            "reloads": reloads.count,
            "reload_error": reloads.error,
            "needs_restart": reloads.needs_restart,
            "warnings": config.warnings,
        },
        "workers": [
            {name: getattr(snapshot, name) for name in _WORKER_FIELDS}
            | {"state": "stuck" if snapshot.pid in now.stuck else "ready"}
            for snapshot in now.snapshots
        ],
        "targets": {name: _target(target, now.verdicts[name]) for name, target in now.targets.items()},
        "queues": now.queues,
        "hedges": {result: monitor.metrics.hedges[result] for result in ("won", "lost")},
        "resumes": {result: monitor.metrics.resumes[result] for result in ("finished", "failed")},
        "keys": _keys(config, now),
        "clients": {name: spent.of_client(client) for name, client in config.clients.items()} if spent else {},
        "top_targets": spent.top_targets() if spent else [],
        "store_up": now.store_up,
        "log_lines_dropped": monitor.dropped_lines,
        "log": [{"time": line.time, "level": line.level, "message": line.message} for line in now.log],
    }
    return {"state": state, "notices": notices(document, now), **document}


def _target(target: TargetNow, verdict: Verdict) -> dict[str, object]:
    return {
        "state": "resting" if target.rests_s else "ready",
        "verdict": verdict.words[0],
        "remarks": verdict.remarks,
        "rests_s": target.rests_s,
        "failures_in_a_row": target.failures,
        "open_streams": target.open_streams,
        "silence_s": round(target.pace.silence_s, 3),
        "first_token_wait_s": round(target.pace.waiting_s, 3),
        "longest_gap_s": round(target.pace.gap_max, 3),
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
    """Returns the spending of all workers. Any one worker's snapshot will do, since they share their counts."""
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
