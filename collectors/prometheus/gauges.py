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

from collectors.prometheus.names import Names
from collectors.prometheus.promql import duration, half_open
from collectors.prometheus.reader import (
    USUAL_INTERVAL_SECONDS,
    Ask,
    Buckets,
    Found,
    Key,
    Over,
    Reader,
    Where,
    joined,
)
from models.usage.buckets import Metric, Usage


@dataclass(frozen=True)
class Gauge:
    names: Names
    ceiling: Callable[[Key], float]  # the most that is possible, in our unit
    peak: Metric | None = None
    mean: Metric | None = None
    labels: tuple[str, ...] = ()
    where: Where = ()
    wanted: Mapping[Key, Buckets] | None = None

    def asks(self) -> list[Ask]:
        return [
            Ask(metric, self.names, partial(_plain, function), self.labels, self.where, self.wanted)
            for function, metric in self.reductions
        ]

    @property
    def reductions(self) -> list[tuple[str, Metric]]:
        named = (("max_over_time", self.peak), ("avg_over_time", self.mean))
        return [(function, metric) for function, metric in named if metric]


def read_gauges(reader: Reader, *gauges: Gauge) -> list[Found]:
    answers = iter(reader.read(*(ask for gauge in gauges for ask in gauge.asks())))
    return [_repaired(reader, gauge, joined(*(next(answers) for _ in gauge.reductions))) for gauge in gauges]


def _plain(function: str, over: Over) -> str:
    return f"{function}({over.range})"


def _impossible(gauge: Gauge, key: Key, usage: Usage) -> NDArray[np.bool_]:
    rows = [usage.get(metric) for _, metric in gauge.reductions]
    outside = np.logical_or.reduce([(row < 0) | (row > gauge.ceiling(key)) for row in rows])
    # A NaN sample spoils the mean and leaves the peak.
    return np.asarray(outside | (np.isnan(rows[0]) != np.isnan(rows[-1])))


def _repaired(reader: Reader, gauge: Gauge, found: Found) -> Found:
    by_ceiling: dict[float, dict[Key, Buckets]] = defaultdict(dict)
    for key, usage in found.items():
        if (spoilt := _impossible(gauge, key, usage)).any():
            by_ceiling[gauge.ceiling(key)][key] = np.flatnonzero(spoilt) + usage.first_bucket
            for row in usage.series.values():
                row[spoilt] = np.nan
    for ceiling, wanted in by_ceiling.items():
        key, buckets = next(iter(wanted.items()))
        interval = reader.interval_seconds(gauge.names, key.pod, int(buckets[0])) or USUAL_INTERVAL_SECONDS
        step = max(interval // 2, 1)  # two looks at each sample, so that jitter hides none
        asks = [
            replace(ask, expression=partial(_filtered, function, "{}", ceiling, step), wanted=wanted)
            for ask, (function, _) in zip(gauge.asks(), gauge.reductions, strict=True)
        ]
        count = partial(_filtered, "count_over_time", "{1} unless {0}", ceiling, step)
        *clean, looks = reader.read(
            *asks, replace(asks[0], metric=Metric.DROPPED_SAMPLES, expression=count, counts=True)
        )
        for usage in looks.values():
            row = usage.series[Metric.DROPPED_SAMPLES]
            row[:] = np.maximum(np.rint(row * step / interval), 1)
        found = joined(found, *clean, looks)
    return found


def _filtered(function: str, shape: str, ceiling: float, step: float, over: Over) -> str:
    possible = f"({over.selector} >= 0 <= {ceiling * over.unit:.15g})"
    return (
        f"{function}(({shape.format(possible, over.selector)})[{half_open(over.seconds)}:{duration(step)}])"
    )
