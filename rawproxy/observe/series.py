"""Counters and histograms as plain numbers, which become Prometheus's objects only when they are scraped.

The Prometheus library's own metrics take a lock and several calls for each update, and one exchange makes a dozen
updates. Here the loop is the only writer, so no lock is needed. The thread that renders a scrape copies each table in
one step, which Python's GIL makes safe.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

# The most series that one metric may have. A bound is needed because every reload can bring new label values.
MAX_SERIES = 2000
OVERFLOW = "(other)"

Labels = tuple[str, ...]


class Counter:
    def __init__(self, name: str, meaning: str, *label_names: str) -> None:
        self._name = name
        self._meaning = meaning
        self._label_names = label_names
        self._values: dict[Labels, float] = {} if label_names else {(): 0}

    def add(self, labels: Labels = (), amount: float = 1) -> None:
        try:
            self._values[labels] += amount
        except KeyError:
            if len(self._values) >= MAX_SERIES:
                labels = (OVERFLOW,) * len(labels)
            self._values[labels] = self._values.get(labels, 0) + amount

    def family(self) -> CounterMetricFamily:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._label_names)
        for labels, value in self._values.copy().items():
            family.add_metric(labels, value)
        return family


class Histogram:
    def __init__(self, name: str, meaning: str, bounds: Sequence[float], *label_names: str) -> None:
        self._name = name
        self._meaning = meaning
        self._label_names = label_names
        self._bounds = [*map(float, bounds), float("inf")]
        # Each row has a count for each bucket, and then the sum of all the values.
        self._rows: dict[Labels, list[float]] = {}
        if not label_names:
            self._new_row(())

    def observe(self, labels: Labels, value: float) -> None:
        row = self._rows.get(labels) or self._new_row(labels)
        row[bisect_left(self._bounds, value)] += 1
        row[-1] += value

    def _new_row(self, labels: Labels) -> list[float]:
        if len(self._rows) >= MAX_SERIES:
            labels = (OVERFLOW,) * len(labels)
        return self._rows.setdefault(labels, [0] * (len(self._bounds) + 1))

    def family(self) -> HistogramMetricFamily:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._label_names)
        bounds = [floatToGoString(bound) for bound in self._bounds]  # type: ignore[no-untyped-call]
        for labels, row in self._rows.copy().items():
            *counts, total = row
            family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        return family
