"""Fetches the raw samples of short-lived series, and reduces them to buckets as the server would.

A range query evaluates each series at every step, though a short job is present at only two or three.
Sending its few samples costs the server a fraction of that, and one reply serves several reductions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus.client import MAX_RANGE_SECONDS, Prometheus, SeriesValues
from collectors.prometheus.labels import Labels, canonical
from collectors.prometheus.promql import half_open
from collectors.prometheus.queries import OverTime
from models.samples.series import run_starts
from models.usage.buckets import BUCKET_SECONDS, Array


@dataclass(frozen=True)
class RawSamples:
    """One reply. The arrays have an item for each sample, in order of series and then of time."""

    labels: list[Labels]
    series: NDArray[np.intp]  # positions in `labels`
    buckets: NDArray[np.intp]
    values: Array

    def reduced(self, reduction: OverTime) -> Iterator[SeriesValues]:
        """What a range query of that reduction would give, with a step for each bucket."""
        if not len(self.values):
            return
        starts = run_starts(self.series << 32 | self.buckets)
        points = _reduce(reduction.function, self.values, starts)
        if reduction.only_positive:
            starts, points = starts[points > 0], points[points > 0]
            if not len(points):
                return
        series, buckets = self.series[starts], self.buckets[starts]
        firsts = run_starts(series)
        counts = np.diff(firsts, append=len(series))
        first_buckets = buckets[firsts]
        lengths = buckets[firsts + counts - 1] - first_buckets + 1
        ends = np.cumsum(lengths)
        rows = np.full(ends[-1], np.nan)  # every series' row, end to end
        rows[buckets + np.repeat(ends - lengths - first_buckets, counts)] = points
        columns = (series[firsts], first_buckets, ends - lengths, ends)
        for position, first_bucket, start, end in np.column_stack(columns).tolist():
            yield SeriesValues(self.labels[position], first_bucket, rows[start:end])


def fetch_raw(
    prometheus: Prometheus, namespace: str, selector: str, start: int, end: int, samples: float
) -> list[RawSamples]:
    """The samples after `start`, which is on the grid, up to `end`. About `samples` are expected."""
    parts = max(math.ceil(samples / prometheus.max_points), 1)
    length = min(math.ceil((end - start) / parts / BUCKET_SECONDS) * BUCKET_SECONDS, MAX_RANGE_SECONDS)
    spans = pairwise([*range(start, end, length), end])
    return prometheus.run_all(partial(_fetch, prometheus, namespace, selector, *span) for span in spans)


def _fetch(prometheus: Prometheus, namespace: str, selector: str, start: int, end: int) -> RawSamples:
    reply = prometheus.instant(f"{selector}[{half_open(end - start)}]", end, namespace)
    samples = [series.get("values") or () for series in reply]
    pooled = list(chain.from_iterable(samples))
    times = np.fromiter(map(itemgetter(0), pooled), np.float64, len(pooled))
    return RawSamples(
        labels=[canonical(series["metric"]) for series in reply],
        series=np.repeat(np.arange(len(samples)), np.fromiter(map(len, samples), np.intp, len(samples))),
        buckets=np.ceil(times / BUCKET_SECONDS).astype(np.intp),
        values=np.fromiter(map(float, map(itemgetter(1), pooled)), np.float64, len(pooled)),
    )


def _reduce(function: str, values: Array, starts: NDArray[np.intp]) -> Array:
    """As in PromQL, a NaN sample is counted, spoils a sum or a mean, and leaves a peak as it is."""
    if function == "max":
        return np.fmax.reduceat(values, starts)
    counts = np.diff(starts, append=len(values)).astype(np.float64)
    if function == "count":
        return counts
    with np.errstate(over="ignore", invalid="ignore"):
        sums: Array = np.add.reduceat(values, starts)
    return {"sum": sums, "avg": sums / counts}[function]
