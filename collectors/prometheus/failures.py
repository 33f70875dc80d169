"""Restarts and OOM kills, from kube-state-metrics."""

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus import names
from collectors.prometheus.promql import duration
from collectors.prometheus.reader import Ask, Found, Over, Reader, buckets_where, highest, joined
from models.usage.buckets import Metric, Usage

_OOM = (("reason", True, "OOMKilled"),)


def read_failures(reader: Reader) -> Found:
    """A kill is recorded once, in its own bucket, with the limit that was in force then."""
    restarts, last_reason, end_reason = reader.read(
        Ask(Metric.RESTARTS, names.RESTARTS, _rise, wanted=reader.risen(names.RESTARTS, "uid")),
        Ask(Metric.OOM_LIMIT, names.LAST_REASON, _holds, where=_OOM),
        Ask(Metric.OOM_LIMIT, names.END_REASON, _holds, where=_OOM),
    )
    kills = buckets_where(joined(restarts, last_reason, end_reason), _killed)
    (limits,) = reader.read(
        Ask(Metric.OOM_LIMIT, names.LIMITS, where=(("resource", True, "memory"),), wanted=kills)
    )
    unlimited: Found = {}
    for key, buckets in kills.items():
        row = np.full(buckets[-1] - buckets[0] + 1, np.nan)
        row[buckets - buckets[0]] = 0
        unlimited[key] = Usage(int(buckets[0]), {Metric.OOM_LIMIT: row})
    return joined(restarts, unlimited, limits)


def _rise(over: Over) -> str:
    before = f"{over.selector} offset {duration(over.seconds)} or min_over_time({over.range})"
    return f"{highest(over)} - ({before}) > 0"


def _holds(over: Over) -> str:
    return f"{highest(over)} > 0"


def _killed(usage: Usage) -> NDArray[np.bool_]:
    """The reason stays for as long as the pod does, so it counts when it appears and at each restart."""
    reason = usage.get(Metric.OOM_LIMIT) > 0
    appeared = reason & ~np.concatenate([[False], reason[:-1]])
    return np.asarray(appeared | (reason & (usage.get(Metric.RESTARTS) > 0)))
