"""Says in sentences what needs the operator's attention now, for the top of the admin page and for /status."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from rawproxy.observe.history import CLIENTS_FAULTS, CUT_IN_A_ROW, STEP_S, STEPS, STEPS_PER_MINUTE, Recent
from rawproxy.observe.overview import Overview
from rawproxy.observe.record import CANCELLED
from rawproxy.observe.verdicts import FAILING_SHARE, KEY_TROUBLES, STUTTER_S, Word, duration, plural, shortened

# The most notices of one kind. One fault can affect a thousand replicas or clients, and would bury the other notices.
MAX_OF_A_KIND = 5
MAX_WARNINGS = 10
MIN_CLIENTS_FAULTS = 3  # Fewer bad requests than this, on one route with one code, are not worth a notice.
SHORT_OF_CPU_LAG_S = 0.025

Level = Literal["error", "warning"]

_TARGET_TROUBLES: dict[Word, tuple[Level, str]] = {
    Word.RESTING: ("error", "is resting, so requests avoid it"),
    Word.FAILING: ("error", "is failing"),
    Word.SILENT: ("error", "is silent"),
    Word.EMPTY: ("error", "gives empty answers"),
    Word.STUTTERING: ("warning", "is stuttering"),
    Word.LUMPY: ("warning", "answers in one lump, so it or something in front of it buffers"),
    Word.SLOW: ("warning", "is slower than usual"),
}


class Notice(Struct):
    level: Level
    text: str


def notices(status: Mapping[str, Any], now: Overview) -> list[Notice]:
    """Returns all notices, with errors before warnings. `status` is the rest of the /status document."""
    found = [
        *_about_the_process(status, now),
        *_at_most(_about_failures(now.recent), "route or code"),
        *_at_most(_about_cuts(now.recent), "route whose streams are cut"),
        *_at_most(_about_targets(now), "target"),
        *_at_most(_about_replicas(now), "target with a replica in trouble"),
        *_at_most(_about_keys(now), "key"),
        *_at_most(_about_queues(now), "queue"),
        *_at_most(_about_budgets(status["clients"]), "spent budget"),
        *_about_the_config(status["config"]),
    ]
    # Some troubles, such as a tunnel's dead upstream, show only in the log. But if there is already an error notice,
    # the log probably just repeats it.
    if not any(notice.level == "error" for notice in found):
        found += _about_the_log(now, status["config"]["warnings"])
    return sorted(found, key=lambda notice: notice.level != "error")


def _at_most(found: Iterable[Notice], noun: str) -> list[Notice]:
    ranked = sorted(found, key=lambda notice: notice.level != "error")
    if left_out := ranked[MAX_OF_A_KIND:]:
        ranked[MAX_OF_A_KIND:] = [Notice(left_out[0].level, f"And {len(left_out):,} more, one for each {noun}.")]
    return ranked


def _about_the_process(status: Mapping[str, Any], now: Overview) -> Iterator[Notice]:
    for pid in sorted(now.stuck):
        yield Notice("error", f"Worker {pid} is stuck, and will soon be replaced.")
    if deaths := [step["worker_exit"] for step in now.recent.events if "worker_exit" in step]:
        count = plural(sum(each.count for each in deaths), "worker")
        yield Notice("error", f"{count} died in the last 5 minutes, losing open streams. The last: {deaths[-1].last}.")
    if not now.store_up:
        effect = "Traffic goes on, but counts are not saved or shared, and tickets fail."
        yield Notice("error", f"The store is down, and the log says why. {effect}")
    for snapshot in now.serving:
        lags = [step[snapshot.pid] for step in now.recent.loop_lags[-5:] if snapshot.pid in step]
        mean_lag_s = sum(lag.sum for lag in lags) / max(sum(lag.count for lag in lags), 1)
        if mean_lag_s >= SHORT_OF_CPU_LAG_S:
            late = duration(mean_lag_s)
            yield Notice("warning", f"Worker {snapshot.pid} is short of CPU, and delays its streams by about {late}.")
        elif (held_s := _longest_lag_s(now.recent, snapshot.pid)) >= STUTTER_S:
            held = f"Worker {snapshot.pid} was held up for {duration(held_s)} in the last minute"
            yield Notice("warning", f"{held}, which can make any target seem to stutter. Is the machine overloaded?")
    if dropped := status["log_lines_dropped"]:
        yield Notice("warning", f"{plural(dropped, 'log line')} dropped: {now.why_dropped}.")


def _longest_lag_s(recent: Recent, pid: int) -> float:
    return max((step[pid].max for step in recent.loop_lags if pid in step), default=0)


def _about_failures(recent: Recent) -> Iterable[Notice]:
    """Returns notices of the last minute's failures, and of other kinds of failure in the last five minutes.

    Failures that have stopped are included because the operator seldom looks while they are still happening.
    """
    lately = _failure_notices(recent, STEPS_PER_MINUTE, "minute")
    earlier = _failure_notices(recent, STEPS, "5 minutes")
    return [*lately.values(), *(notice for kind, notice in earlier.items() if kind not in lately)]


def _failure_notices(recent: Recent, steps: int, period: str) -> dict[tuple[str, str], Notice]:
    """Returns a notice for each route and code that failed a tenth of that route's requests in the last `steps`."""
    requests = Counter[str]()
    for step in recent.requests[-steps:]:
        for route, each in step.items():
            requests[route] += each.count
    failures = Counter[tuple[str, str]]()
    latest: dict[tuple[str, str], tuple[int, str]] = {}  # How many steps ago the latest failure was, and its reason.
    for age, failed in enumerate(reversed(recent.failures[-steps:])):
        for kind, each in failed.items():
            failures[kind] += each.count
            latest.setdefault(kind, (age, each.last))

    found = {}
    for (route, code), count in failures.most_common():
        is_clients_fault = code in CLIENTS_FAULTS or code == "UNAUTHORIZED"
        if code == CANCELLED:
            continue  # The client left. If a slow target made it leave, that target has a notice of its own.
        if is_clients_fault and count < MIN_CLIENTS_FAULTS:
            continue
        if route and count < FAILING_SHARE * requests[route]:
            continue
        age, reason = latest[route, code]
        what = f"{count:,} of {plural(requests[route], 'request')} to {route}" if route else plural(count, "request")
        is_over = age >= STEPS_PER_MINUTE
        when = f", {duration(age * STEP_S)} ago" if is_over else ""
        is_mild = is_over or (is_clients_fault and 2 * count < requests.total())
        text = f"{what} failed with {code} in the last {period}. The latest{when}: {shortened(reason)}"
        found[route, code] = Notice("warning" if is_mild else "error", text)
    return found


def _about_cuts(recent: Recent) -> Iterator[Notice]:
    for route, run in recent.cuts.items():
        if run.count >= CUT_IN_A_ROW and recent.now - run.latest_at < STEPS * STEP_S:
            what = f"Clients of {route} keep leaving in mid-answer, each after {duration(run.after_s)}"
            yield Notice("warning", f"{what}. Look for a timeout in the client, or in a proxy in front of rawproxy.")


def _about_targets(now: Overview) -> Iterator[Notice]:
    for label, verdict in now.verdicts.items():
        if verdict.words[0] in _TARGET_TROUBLES:
            level, trouble = _TARGET_TROUBLES[verdict.words[0]]
            yield Notice(level, f"{label} {trouble}: {'; '.join(verdict.remarks) or 'its streams have long gaps'}.")


def _about_replicas(now: Overview) -> Iterator[Notice]:
    for label, target in now.targets.items():
        # A replica is on trial from the end of its cooldown until it answers, so it has not recovered yet.
        down = [name for name, replica in target.replicas.items() if replica.state in ("resting", "silent", "trial")]
        if down:
            share = f"{len(down):,} of {plural(len(target.replicas), 'replica')}"
            yield Notice("error", f"{label} has {share} failing or silent: {_listed(down)}.")


def _listed(names: Sequence[str]) -> str:
    more = len(names) - MAX_OF_A_KIND
    return ", ".join(names[:MAX_OF_A_KIND]) + (f" and {more:,} more" if more > 0 else "")


def _about_keys(now: Overview) -> Iterator[Notice]:
    for key in now.keys.values():
        level: Level = "error" if key.dead else "warning"
        yield Notice(level, f"Key #{key.position} of {key.provider} is {KEY_TROUBLES[key.code]}.")


def _about_queues(now: Overview) -> Iterator[Notice]:
    for provider, queue in now.queues.items():
        if queue.waiting:
            waiting = f"{plural(queue.waiting, 'request')} waiting, the longest for {duration(queue.longest_wait_s)}"
            yield Notice("warning", f"{provider} is at its limit, and its queue has {waiting}.")
    budget_waits = Counter[str]()
    for snapshot in now.snapshots:
        budget_waits.update(snapshot.budget_waits)
    for budget, count in budget_waits.most_common():
        why = "running requests have reserved what is left"
        yield Notice("warning", f"The {budget} has {plural(count, 'request')} waiting, since {why}.")


def _about_budgets(clients: Mapping[str, Mapping[str, Any]]) -> Iterator[Notice]:
    for name, client in clients.items():
        for setting, quota in client["quotas"].items():
            if "resets_at" in quota and (quota["share"] or 0) >= 1:
                until = f"{quota['resets_at']:%Y-%m-%d %H:%M} UTC"
                yield Notice("warning", f"Client {name} has spent its {setting}, and is refused until {until}.")


def _about_the_log(now: Overview, config_warnings: Sequence[str]) -> Iterator[Notice]:
    for line in reversed(now.log):
        is_recent = now.recent.now - line.logged_at < STEPS_PER_MINUTE * STEP_S
        if is_recent and line.level != "info" and line.message not in config_warnings:
            yield Notice("warning", f"In the last minute, the log said: {line.message}")
            return


def _about_the_config(config: Mapping[str, Any]) -> Iterator[Notice]:
    if config["reload_error"]:
        yield Notice("error", f"The last reload was refused: {config['reload_error']}")
    if config["needs_restart"]:
        yield Notice("warning", f"A restart is needed to change {', '.join(config['needs_restart'])}.")
    for warning in config["warnings"][:MAX_WARNINGS]:
        yield Notice("warning", warning)
    if (more := len(config["warnings"]) - MAX_WARNINGS) > 0:
        yield Notice("warning", f"And {plural(more, 'more warning')}, which `rawproxy check` lists.")
