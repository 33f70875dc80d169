"""Finds out whether an exporter's series have few samples, and reduces those as the server would.

A range query evaluates each series at every step, though a short job is present at only two or three.
Sending its few samples costs the server a fraction of that, and one reply serves several reductions. The
latter also pays in the short window that a run with a store asks for.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, pairwise
from operator import itemgetter

import numpy as np

from collectors.prometheus import names
from collectors.prometheus.client import MAX_RANGE_SECONDS, Prometheus, RangeQuery, SeriesValues
from collectors.prometheus.discovery import MetricSource, SeriesIndex
from collectors.prometheus.names import Labels, canonical
from collectors.prometheus.promql import half_open
from collectors.prometheus.reductions import Reduction, Samples
from models.samples.series import run_starts
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Array, Window

_COUNT_STEP_SECONDS = 2 * HOUR_SECONDS
_MAX_BRIEF_SECONDS = 4 * HOUR_SECONDS
_MAX_SHORT_WINDOW_SECONDS = 2 * HOUR_SECONDS
# In the average series. Sending more was measured to cost as much as the range queries.
_MAX_SAMPLES, _MAX_SAMPLES_IN_SHORT_WINDOW = 64, 200


class Turnover:
    """Measures how quickly an exporter's series come and go, by one metric each, and asks only once."""

    def __init__(self, prometheus: Prometheus, namespace: str, window: Window, index: SeriesIndex) -> None:
        self._prometheus, self._namespace, self._window, self._index = prometheus, namespace, window, index
        self.is_short_window = window.seconds <= _MAX_SHORT_WINDOW_SECONDS
        self._shares = cache(self._shares_of_series)

    def share_at_once(self, source: MetricSource) -> float:
        """Returns the largest share of an exporter's series that exist at once. Short jobs make it tiny."""
        shares = self._shares(_family(source), "count({})", _COUNT_STEP_SECONDS)
        return 1 if shares is None else min(sum(float(np.nanmax(row)) for row in shares), 1)

    def few_samples_in_series(self, source: MetricSource) -> float | None:
        """Counts the samples in the exporter's average series, or gives None if they are too many."""
        if self.is_short_window:
            step, most = int(self._window.seconds) + 3 * BUCKET_SECONDS, _MAX_SAMPLES_IN_SHORT_WINDOW
        else:
            step, most = DAY_SECONDS, _MAX_SAMPLES
            shares = self._shares(_family(source), "count({})", _COUNT_STEP_SECONDS)
            if shares is None or _total(shares) * _COUNT_STEP_SECONDS > _MAX_BRIEF_SECONDS:
                return None  # without counting, which would read them all
        counts = self._shares(_family(source), f"sum(count_over_time({{}}[{half_open(step)}]))", step)
        return each if 0 < (each := _total(counts or [])) <= most else None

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
    """One reply that has samples."""

    labels: list[Labels]
    samples: Samples  # whose series are positions in `labels`

    def reduced(self, reduction: Reduction, step_buckets: int = 1) -> Iterator[SeriesValues]:
        """Yields what a range query of that reduction would give. Only a gauge may have longer steps."""
        samples, step_ms = self.samples, step_buckets * BUCKET_SECONDS * 1000
        if step_buckets > 1:
            samples = samples._replace(times_ms=-(-samples.times_ms // step_ms) * step_ms)
        with np.errstate(all="ignore"):  # junk samples overflow, and a lone one has no rate
            series, buckets, points = reduction.of(samples)
        if not len(points):
            return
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
    prometheus: Prometheus, namespace: str, selector: str, window: Window, look_back: float, samples: float
) -> list[RawSamples]:
    """Returns the samples of a window that starts on the grid. About `samples` are expected.

    They come in parts, each with the `look_back` seconds before it.
    """
    start, end = int(window.start), int(window.end)
    parts = max(math.ceil(samples / prometheus.max_points), 1)
    length = min(math.ceil(window.seconds / parts / BUCKET_SECONDS) * BUCKET_SECONDS, MAX_RANGE_SECONDS)

    def fetch(start: int, end: int) -> RawSamples | None:
        reply = prometheus.instant(f"{selector}[{half_open(end - start + look_back)}]", end, namespace)
        by_series = [series.get("values") or () for series in reply]
        if not (pooled := list(chain.from_iterable(by_series))):
            return None
        times = np.fromiter(map(itemgetter(0), pooled), np.float64, len(pooled))
        found = Samples(
            series=np.repeat(np.arange(len(reply)), list(map(len, by_series))),
            times_ms=np.rint(times * 1000).astype(np.int64),
            values=np.fromiter(map(float, map(itemgetter(1), pooled)), np.float64, len(pooled)),
            start_ms=start * 1000,
            end_ms=end * 1000,
        )
        return RawSamples([canonical(series["metric"]) for series in reply], found)

    spans = pairwise([*range(start, end, length), end])
    return list(filter(None, prometheus.run_all(partial(fetch, *span) for span in spans)))
