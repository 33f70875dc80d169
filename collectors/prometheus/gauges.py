"""The peak and mean of gauges, with impossible samples left out and counted.

Filtering every sample on the server takes a subquery, which costs several times the plain reduction. An
impossible sample always shows in its bucket's plain peak or mean, so only such buckets are read again.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus.names import MetricNames
from collectors.prometheus.promql import duration, half_open
from collectors.prometheus.queries import (
    Buckets,
    LabelFilters,
    MetricQuery,
    RangeSelector,
    SeriesByContainer,
    SeriesKey,
    joined,
    over_time,
)
from collectors.prometheus.reader import USUAL_INTERVAL_SECONDS, Reader
from models.usage.buckets import Metric, Usage


@dataclass(frozen=True)
class Gauge:
    names: MetricNames
    ceiling: Callable[[SeriesKey], float]  # the most that is possible, in our unit
    peak: Metric | None = None
    mean: Metric | None = None
    labels: tuple[str, ...] = ()
    filters: LabelFilters = ()
    wanted: Mapping[SeriesKey, Buckets] | None = None

    def queries(self) -> list[MetricQuery]:
        return [
            MetricQuery(metric, self.names, over_time(function), self.labels, self.filters, self.wanted)
            for function, metric in self.reductions
        ]

    @property
    def reductions(self) -> list[tuple[str, Metric]]:
        named = (("max", self.peak), ("avg", self.mean))
        return [(function, metric) for function, metric in named if metric]


def read_gauges(reader: Reader, *gauges: Gauge) -> list[SeriesByContainer]:
    answers = iter(reader.read(*(query for gauge in gauges for query in gauge.queries())))
    return [_repaired(reader, gauge, joined(*(next(answers) for _ in gauge.reductions))) for gauge in gauges]


def _impossible(gauge: Gauge, key: SeriesKey, usage: Usage) -> NDArray[np.bool_]:
    rows = [usage.get(metric) for _, metric in gauge.reductions]
    outside = np.logical_or.reduce([(row < 0) | (row > gauge.ceiling(key)) for row in rows])
    # A NaN sample spoils the mean and leaves the peak.
    return np.asarray(outside | (np.isnan(rows[0]) != np.isnan(rows[-1])))


def _repaired(reader: Reader, gauge: Gauge, found: SeriesByContainer) -> SeriesByContainer:
    """Reads again, filtered on the server, the buckets that hold an impossible sample."""
    by_ceiling: dict[float, dict[SeriesKey, Buckets]] = defaultdict(dict)
    for key, usage in found.items():
        if (impossible := _impossible(gauge, key, usage)).any():
            by_ceiling[gauge.ceiling(key)][key] = np.flatnonzero(impossible) + usage.first_bucket
            for row in usage.series.values():
                row[impossible] = np.nan
    for ceiling, wanted in by_ceiling.items():
        key, buckets = next(iter(wanted.items()))
        interval = reader.interval_seconds(gauge.names, key.pod, int(buckets[0])) or USUAL_INTERVAL_SECONDS
        step = max(interval // 2, 1)  # two steps to each sample, so that jitter hides none
        queries = [
            replace(query, expression=partial(_filtered, function, "{}", ceiling, step), wanted=wanted)
            for query, (function, _) in zip(gauge.queries(), gauge.reductions, strict=True)
        ]
        count = partial(_filtered, "count", "{1} unless {0}", ceiling, step)
        *clean, dropped = reader.read(
            *queries, replace(queries[0], metric=Metric.DROPPED_SAMPLES, expression=count, counts=True)
        )
        for usage in dropped.values():
            row = usage.series[Metric.DROPPED_SAMPLES]
            row[:] = np.maximum(np.rint(row * step / interval), 1)
        found = joined(found, *clean, dropped)
    return found


def _filtered(function: str, shape: str, ceiling: float, step: float, selected: RangeSelector) -> str:
    possible = f"({selected.selector} >= 0 <= {ceiling * selected.unit:.15g})"
    samples = shape.format(possible, selected.selector)
    return f"{function}_over_time(({samples})[{half_open(selected.seconds)}:{duration(step)}])"
