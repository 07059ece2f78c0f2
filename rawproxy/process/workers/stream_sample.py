"""Looks at running streams, so that one which stutters or hangs is named before it ends.

Looking at thousands at once would itself make them stutter. So each snapshot looks at the next few hundred in turn, and
again at the worst that it found last time. The streams pay nothing for this, since it only reads their timestamps.
"""

from collections import defaultdict

from rawproxy.gateway.gateway import Gateway, Running
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.delivery import StreamDelivery
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.observe.report import Pace
from rawproxy.observe.verdicts import STUTTER_S

SAMPLE_SIZE = 200
# A stream counts as silent after this long without output, or after twice its longest earlier gap if that is more.
MIN_SILENT_S = 1.0
# A first output is overdue after this long, or after four times the target's usual wait if that is more.
MIN_OVERDUE_S = 3.0


class StreamSample:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._unvisited: list[Running] = []
        self._worst: set[Running] = set()

    def paces(self, now: float) -> dict[str, Pace]:
        """Returns the pace of each target that has a stream in the next sample."""
        paces: defaultdict[str, Pace] = defaultdict(Pace)
        worst: dict[tuple[str, str], Running] = {}  # The worst exchange for each target and measure.
        for exchange in self._next_sample():
            if not isinstance(exchange, ModelExchange) or not isinstance(exchange.delivery, StreamDelivery):
                continue
            for attempt in exchange.delivery.open_attempts:
                label = attempt.record.target
                pace = self._pace_of(attempt, exchange.record.request_id, now)
                if pace.gap_max > STUTTER_S or pace.overdue_s:  # A stream's longest gap includes its present silence.
                    for measure in ("silence_s", "overdue_s", "gap_max"):
                        if getattr(pace, measure) > max(getattr(paces[label], measure), STUTTER_S):
                            worst[label, measure] = exchange
                paces[label].add(pace)
        self._worst = set(worst.values())
        return paces

    def _next_sample(self) -> set[Running]:
        exchanges = self._gateway.exchanges
        if len(exchanges) <= SAMPLE_SIZE or not self._unvisited:
            self._unvisited = list(exchanges)
        sample = self._worst.union(self._unvisited[-SAMPLE_SIZE:])
        del self._unvisited[-SAMPLE_SIZE:]
        return sample

    def _pace_of(self, attempt: Attempt, request_id: str, now: float) -> Pace:
        if attempt.record.first_token_s is None:
            waiting_s = now - attempt.started_at
            usual_wait_s = self._gateway.fleet.health(attempt.record.target).usual_wait_s
            if waiting_s < max(MIN_OVERDUE_S, 4 * usual_wait_s):
                return Pace(streams=1, waiting_s=waiting_s)
            return Pace(streams=1, silent=1, waiting_s=waiting_s, overdue_s=waiting_s)
        silence_s = attempt.silence(now)
        longest_gap_s = attempt.longest_gap
        is_silent = silence_s >= MIN_SILENT_S and silence_s >= 2 * longest_gap_s
        gap_s = max(longest_gap_s, silence_s)
        return Pace(
            streams=1,
            silent=int(is_silent),
            silence_s=silence_s,
            gaps=1,
            gap_sum=gap_s,
            gap_max=gap_s,
            worst_request=request_id,
        )
