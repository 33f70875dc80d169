"""The peak and mean of gauges, with impossible samples left out and counted.

Filtering every sample on the server takes a subquery, which costs several times the plain reduction. An
impossible sample always shows in its bucket's plain peak or mean, so only such buckets are read again.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus.names import MAYBE_PERCENT, MetricNames
from collectors.prometheus.promql import duration, half_open
from collectors.prometheus.queries import (
    Buckets,
    LabelFilters,
    MetricQuery,
    SeriesByContainer,
    SeriesKey,
    joined,
)
from collectors.prometheus.reader import USUAL_INTERVAL_SECONDS, Reader
from collectors.prometheus.reductions import MEAN, PEAK, OverTime, RangeSelector
from models.usage.buckets import Metric, Usage


@dataclass(frozen=True)
class Gauge:
    names: MetricNames
    ceiling: Callable[[SeriesKey], float]  # the most that is possible, in our unit
    peak: Metric | None = None
    mean: Metric | None = None
    labels: tuple[str, ...] = ()
    filters: LabelFilters = ()
    wanted: Mapping[SeriesKey, Buckets | None] | None = None

    def queries(self) -> list[MetricQuery]:
        return [
            MetricQuery(metric, self.names, reduction, self.labels, self.filters, self.wanted)
            for reduction, metric in self.reductions
        ]

    @property
    def reductions(self) -> list[tuple[OverTime, Metric]]:
        named = ((PEAK, self.peak), (MEAN, self.mean))
        return [(reduction, metric) for reduction, metric in named if metric]


def read_gauges(reader: Reader, *gauges: Gauge) -> list[SeriesByContainer]:
    """Reads each gauge. Each of its names is read apart, since the unit goes with the name."""
    by_name = [
        [
            replace(gauge, names={name: unit})
            for name, unit in gauge.names.items()
            if gauge.wanted != {} and reader.index.sources([name])
        ]
        for gauge in gauges
    ]
    replies = iter(reader.read(*(query for gauge in chain(*by_name) for query in gauge.queries())))

    def cleaned(gauge: Gauge) -> SeriesByContainer:
        found, (name,) = joined(*(next(replies) for _ in gauge.reductions)), gauge.names
        in_percent = _take_percentages(gauge, found) if name in MAYBE_PERCENT else {}
        return _repaired(reader, gauge, found) | _repaired(
            reader, replace(gauge, names={name: 100}), in_percent
        )

    return [joined(*map(cleaned, spellings)) for spellings in by_name]


def _take_percentages(gauge: Gauge, found: SeriesByContainer) -> SeriesByContainer:
    """Removes the series of a ratio that are in percent, and gives them as shares.

    Most of a series' active buckets must say so: one junk sample must not make a busy card look idle.
    A series that never passes 1 is read as a ratio, which errs towards busy.
    """
    taken = {}
    for key, usage in list(found.items()):
        peaks = usage.get(gauge.reductions[0][1])
        if 2 * np.sum((peaks > gauge.ceiling(key)) & (peaks <= 100)) > np.sum(peaks > 0):
            # Percentages are whole, so a peak between 0 and 1 shows an exporter that changed its unit.
            changed = ((peaks > 0) & (peaks < 1)).any()
            divisor = np.where(changed & (peaks <= 1), 1, 100)
            taken[key] = Usage(
                usage.first_bucket, {metric: row / divisor for metric, row in found.pop(key).series.items()}
            )
    return taken


def _impossible(gauge: Gauge, key: SeriesKey, usage: Usage) -> NDArray[np.bool_]:
    rows = [usage.get(metric) for _, metric in gauge.reductions]
    outside = np.logical_or.reduce([(row < 0) | (row > gauge.ceiling(key)) for row in rows])
    # A NaN sample spoils the mean and leaves the peak.
    return np.asarray(outside | (np.isnan(rows[0]) != np.isnan(rows[-1])))


def _any_suspect(gauge: Gauge, found: SeriesByContainer) -> bool:
    """Tests all series at once against the lowest ceiling, which is far quicker than one by one."""
    if not found:
        return False
    pooled = {
        metric: np.concatenate([usage.get(metric) for usage in found.values()])
        for _, metric in gauge.reductions
    }
    return bool(_impossible(gauge, min(found, key=gauge.ceiling), Usage(0, pooled)).any())


def _repaired(reader: Reader, gauge: Gauge, found: SeriesByContainer) -> SeriesByContainer:
    """Reads again, filtered on the server, the buckets that hold an impossible sample."""
    by_ceiling: dict[float, dict[SeriesKey, Buckets]] = defaultdict(dict)
    for key, usage in found.items() if _any_suspect(gauge, found) else ():
        if (impossible := _impossible(gauge, key, usage)).any():
            by_ceiling[gauge.ceiling(key)][key] = np.flatnonzero(impossible) + usage.first_bucket
            for row in usage.series.values():
                row[impossible] = np.nan
    for ceiling, wanted in by_ceiling.items():
        key, buckets = next(iter(wanted.items()))
        interval = reader.interval_seconds(gauge.names, key.pod, int(buckets[0])) or USUAL_INTERVAL_SECONDS
        step = max(interval // 2, 1)  # two steps to each sample, so that jitter hides none
        queries = [
            replace(query, expression=partial(_filtered, each.function, "{}", ceiling, step), wanted=wanted)
            for query, (each, _) in zip(gauge.queries(), gauge.reductions, strict=True)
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
