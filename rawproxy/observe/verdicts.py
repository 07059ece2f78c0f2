"""Says in one word how each target is doing. The admin page, /status and the metrics all show this same verdict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from rawproxy.observe.history import STEPS_PER_MINUTE, Recent, TargetStep, TargetTrend
from rawproxy.observe.record import AttemptRecord
from rawproxy.observe.report import TargetNow

FAILING_SHARE = 0.1  # A target is failing if this share of the last minute's attempts failed.
STUTTER_S = 0.5  # A target stutters if its streams' longest gaps average this much.
# A healthy target loses a few hedges, and users press "stop". So unanswered attempts count only when they are many.
UNANSWERED_SHARE = 0.25
UNANSWERED_IN_A_ROW = 3
LONE_UNANSWERED_S = 1.0  # A single unanswered attempt counts only if it had waited this long.
# A model may rightly have nothing to add, so empty answers too count only when they are many.
EMPTY_SHARE = 0.25
MIN_EMPTY = 3

MAX_QUOTED_CHARS = 400

KEY_TROUBLES = {"RATE_LIMIT": "rate-limited", "AUTH_FAILED": "refused", "QUOTA_EXCEEDED": "out of credit"}


class Word(StrEnum):
    """The possible verdicts, worst first. A target's verdict is the first that applies to it."""

    RESTING = "resting"
    FAILING = "failing"
    SILENT = "silent"
    EMPTY = "gives empty answers"
    STUTTERING = "stuttering"
    LUMPY = "answers in one lump"
    SLOW = "slower than usual"
    SHORT_OF_KEYS = "short of keys"
    STEADY = "steady"
    IN_USE = "in use"
    FAILED_WHEN_LAST_TRIED = "failed when last tried"
    IDLE = "idle"


class Verdict(NamedTuple):
    words: list[Word]  # Every word that applies to the target, worst first. There is always at least one.
    remarks: list[str]  # The evidence, in phrases for a person.


def verdicts(targets: Mapping[str, TargetNow], recent: Recent) -> dict[str, Verdict]:
    minutes: defaultdict[str, TargetStep] = defaultdict(TargetStep)
    for step in recent.targets[-STEPS_PER_MINUTE:]:
        for label, part in step.items():
            _add(minutes[label], part)
    found = {}
    for label, target in targets.items():
        trend = recent.trends.get(label) or TargetTrend()
        words = _words(target, minutes[label], trend)
        remarks = list(_remarks(target, minutes[label], trend))
        if words[0] is Word.FAILED_WHEN_LAST_TRIED:
            remarks.append(f"{trend.trouble}, {duration(recent.now - trend.tried_at)} ago")
        found[label] = Verdict(words, remarks)
    return found


def _add(total: TargetStep, part: TargetStep) -> None:
    total.attempts += part.attempts
    total.errors += part.errors
    total.refused += part.refused
    total.unanswered += part.unanswered
    total.unanswered_max = max(total.unanswered_max, part.unanswered_max)
    total.gaps += part.gaps
    total.gap_sum += part.gap_sum
    total.lumps += part.lumps
    total.empty += part.empty
    total.filtered += part.filtered
    total.out_of_tokens += part.out_of_tokens


def _words(target: TargetNow, minute: TargetStep, trend: TargetTrend) -> list[Word]:
    gaps = minute.gaps + target.pace.gaps
    gap_sum = minute.gap_sum + target.pace.gap_sum
    applies = {
        Word.RESTING: target.rests_s > 0,
        Word.FAILING: minute.errors > 0 and minute.errors >= FAILING_SHARE * minute.attempts,
        Word.SILENT: _is_silent(target, minute, trend),
        Word.EMPTY: minute.empty >= max(MIN_EMPTY, EMPTY_SHARE * minute.attempts),
        Word.STUTTERING: gaps > 0 and gap_sum >= STUTTER_S * gaps,
        Word.LUMPY: minute.lumps > gaps,
        Word.SLOW: minute.gaps > 0 and (trend.first_token.is_slow or trend.each_token.is_slow),
        Word.SHORT_OF_KEYS: target.keys_code is not None,
        Word.STEADY: gaps > 0,
        Word.IN_USE: bool(target.open_streams or minute.attempts or minute.refused or minute.unanswered),
        Word.FAILED_WHEN_LAST_TRIED: trend.trouble is not None,
        Word.IDLE: True,
    }
    return [word for word, does_apply in applies.items() if does_apply]


def _is_silent(target: TargetNow, minute: TargetStep, trend: TargetTrend) -> bool:
    """Whether the target seems to hang: half its open streams are silent, or many attempts were given up on."""
    if target.pace.silent and 2 * target.pace.silent >= target.pace.streams:
        return True
    if minute.unanswered < 2 and minute.unanswered_max < LONE_UNANSWERED_S:
        return False
    share = minute.unanswered / (minute.unanswered + minute.attempts)
    return share >= UNANSWERED_SHARE or trend.unanswered_in_a_row >= UNANSWERED_IN_A_ROW


def _remarks(target: TargetNow, minute: TargetStep, trend: TargetTrend) -> Iterator[str]:
    pace = target.pace
    if target.keys_code:
        scope = "" if target.rests_s else " for some model"
        yield f"all its keys are {KEY_TROUBLES[target.keys_code]}{scope}"
    elif target.rests_s:
        yield f"after {plural(target.failures, 'failure')} in a row"
    if minute.errors:
        yield f"{minute.errors:,} of {plural(minute.attempts, 'attempt')} failed{_the_last(trend.last_failed)}"
    if minute.unanswered:
        tried = plural(minute.unanswered + minute.attempts, "attempt")
        yield f"{minute.unanswered:,} of {tried} gave no output before the client left or a hedge won"
    if pace.overdue_s:
        yield f"a stream has waited {duration(pace.overdue_s)} for its first output"
    if pace.gap_max >= STUTTER_S:
        yield f"running request {pace.worst_request} has paused for up to {duration(pace.gap_max)}"
    if minute.gaps and minute.gap_sum >= STUTTER_S * minute.gaps:
        yield f"its streams' longest gaps average {duration(minute.gap_sum / minute.gaps)}"
    if minute.lumps:
        yield f"{minute.lumps:,} of {plural(minute.lumps + minute.gaps, 'stream')} came whole"
    if minute.empty:
        causes = {"of a content filter": minute.filtered, "`max_tokens` ran out": minute.out_of_tokens}
        why = "".join(f", {count:,} of them because {cause}" for cause, count in causes.items() if count)
        yield f"{minute.empty:,} of {plural(minute.attempts, 'attempt')} ended with no output{why}"
    for what, slowdown in ("its first token", trend.first_token), ("each token", trend.each_token):
        if minute.gaps and slowdown.is_slow:
            yield f"{what} takes {duration(slowdown.slow_s)}, and usually {duration(slowdown.usual_s)}"
    if minute.refused:
        # The client is not blamed, since a wrong `base_url` or an account's restriction is refused in the same way.
        yield f"it refused {plural(minute.refused, 'attempt')}{_the_last(trend.last_refused)}"


def _the_last(attempt: AttemptRecord | None) -> str:
    """Returns the end of a remark on failed attempts, which says where and why the last of them failed."""
    if attempt is None:
        return ""
    where = f" at {attempt.replica}" if attempt.replica else ""
    why = f": {shortened(attempt.reason)}" if attempt.reason else ""
    return f", the last{where} with {attempt.code}{why}"


def shortened(text: str) -> str:
    return text if len(text) <= MAX_QUOTED_CHARS else f"{text[:MAX_QUOTED_CHARS]}…"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
