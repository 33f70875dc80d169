"""Restarts and OOM kills, from kube-state-metrics and cAdvisor."""

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus import names
from collectors.prometheus.promql import duration
from collectors.prometheus.queries import (
    MetricQuery,
    OverTime,
    RangeSelector,
    SeriesByContainer,
    buckets_where,
    joined,
)
from collectors.prometheus.reader import Reader
from models.usage.buckets import Metric, Usage, merge

_OOM = (("reason", "=", "OOMKilled"),)


def read_failures(reader: Reader) -> SeriesByContainer:
    """A kill is recorded once, in its own bucket, with the limit that was in force then."""
    restarts, last_reason, end_reason, events = reader.read(
        MetricQuery(
            Metric.RESTARTS, names.RESTARTS, _rise, wanted=reader.nonzero_counters(names.RESTARTS, "uid")
        ),
        MetricQuery(Metric.OOM_LIMIT, names.LAST_REASON, OverTime("max", only_positive=True), filters=_OOM),
        MetricQuery(Metric.OOM_LIMIT, names.END_REASON, OverTime("max", only_positive=True), filters=_OOM),
        # The kernel may kill a child process and leave the container running. Only cAdvisor sees that.
        MetricQuery(
            Metric.OOM_LIMIT, names.OOM_EVENTS, _rise, wanted=reader.nonzero_counters(names.OOM_EVENTS, "id")
        ),
    )
    kills = buckets_where(joined(restarts, last_reason, end_reason), _killed)
    for key, buckets in buckets_where(events, lambda usage: usage.get(Metric.OOM_LIMIT) > 0).items():
        kills[key] = np.union1d(kills.get(key, buckets), buckets)
    (limits,) = reader.read(
        MetricQuery(Metric.OOM_LIMIT, names.LIMITS, filters=(("resource", "=", "memory"),), wanted=kills)
    )
    unlimited = {
        key: merge(Usage(int(bucket), {Metric.OOM_LIMIT: np.zeros(1)}) for bucket in buckets)
        for key, buckets in kills.items()
    }
    return joined(restarts, unlimited, limits)


def _rise(selected: RangeSelector) -> str:
    before = f"{selected.selector} offset {duration(selected.seconds)} or min_over_time({selected.range})"
    return f"max_over_time({selected.range}) - ({before}) > 0"


def _killed(usage: Usage) -> NDArray[np.bool_]:
    """The reason stays for as long as the pod does, so it counts when it appears and at each restart."""
    reason = usage.get(Metric.OOM_LIMIT) > 0
    appeared = reason & ~np.concatenate([[False], reason[:-1]])
    return np.asarray(appeared | (reason & (usage.get(Metric.RESTARTS) > 0)))
