"""Finds out whether an exporter's series are short-lived, and reduces their raw samples as the server would.

A range query evaluates each series at every step, though a short job is present at only two or three.
Sending its few samples costs the server a fraction of that, and one reply serves several reductions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, pairwise
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus import names
from collectors.prometheus.client import MAX_RANGE_SECONDS, Prometheus, RangeQuery, SeriesValues
from collectors.prometheus.discovery import MetricSource, SeriesIndex
from collectors.prometheus.names import Labels, canonical
from collectors.prometheus.promql import half_open
from collectors.prometheus.queries import OverTime
from models.samples.series import run_starts
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Array, Window

_COUNT_STEP_SECONDS = 2 * HOUR_SECONDS
_MAX_BRIEF_SECONDS = 4 * HOUR_SECONDS


class Turnover:
    """Measures how quickly an exporter's series come and go, by one metric each, and asks only once."""

    def __init__(self, prometheus: Prometheus, namespace: str, window: Window, index: SeriesIndex) -> None:
        self._prometheus, self._namespace, self._window, self._index = prometheus, namespace, window, index
        self._shares = cache(self._shares_of_series)

    def share_at_once(self, source: MetricSource) -> float:
        """Returns the largest share of an exporter's series that exist at once. Short jobs make it tiny."""
        shares = self._shares(_family(source), "count({})", _COUNT_STEP_SECONDS)
        return 1 if shares is None else min(sum(float(np.nanmax(row)) for row in shares), 1)

    def samples_in_series(self, source: MetricSource) -> float:
        """Counts the samples in the exporter's average series, or gives infinity if that would cost much."""
        shares = self._shares(_family(source), "count({})", _COUNT_STEP_SECONDS)
        if shares is None or _total(shares) * _COUNT_STEP_SECONDS > _MAX_BRIEF_SECONDS:
            return math.inf
        daily = f"sum(count_over_time({{}}[{half_open(DAY_SECONDS)}]))"
        return _total(self._shares(_family(source), daily, DAY_SECONDS) or []) or math.inf

    def _shares_of_series(self, family: tuple[str, ...], template: str, step: int) -> list[Array] | None:
        """Divides an expression's values over the window by the number of series, if there are any."""
        sources = self._index.sources(family)
        if not (total := sum(len(source.series) for source in sources)):
            return None
        end = int(self._window.end)
        start = end - int(self._window.seconds) // step * step
        selectors = (
            self._prometheus.selector(source.written_name, *source.matchers(self._namespace))
            for source in sources
        )
        queries = [RangeQuery(template.format(selector), start, end, 1, step) for selector in selectors]
        replies = chain(*self._prometheus.query_ranges(queries, self._namespace))
        return [reply.values / total for reply in replies]


def _family(source: MetricSource) -> tuple[str, ...]:
    if source.name in chain(*names.DCGM):
        return tuple(names.FRAMEBUFFER)
    if source.name in chain(*names.KUBE_STATE):  # which lists a pod from its creation to its deletion
        return (names.POD_INFO,)
    return tuple(names.WORKING_SET)


def _total(rows: list[Array]) -> float:
    return sum(float(np.nansum(row)) for row in rows)


@dataclass(frozen=True)
class RawSamples:
    """One reply. The arrays have an item for each sample, in order of series and then of time."""

    labels: list[Labels]
    series: NDArray[np.intp]  # positions in `labels`
    buckets: NDArray[np.intp]
    values: Array

    def reduced(self, reduction: OverTime) -> Iterator[SeriesValues]:
        """Yields what a range query of that reduction would give, with a step for each bucket."""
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
    """Returns the samples after `start`, which is on the grid, up to `end`. About `samples` are expected."""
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
    """Reduces as PromQL does: a NaN sample is counted, spoils a sum or a mean, and leaves a peak alone."""
    if function == "max":
        return np.fmax.reduceat(values, starts)
    counts = np.diff(starts, append=len(values)).astype(np.float64)
    if function == "count":
        return counts
    with np.errstate(over="ignore", invalid="ignore"):
        sums: Array = np.add.reduceat(values, starts)
    return {"sum": sums, "avg": sums / counts}[function]
