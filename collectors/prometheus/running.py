"""For how long each container ran in each bucket. Queued and finished time does not count.

A bucket between two others with samples is taken as full. Only the buckets at a container's start and end
are measured, by counting samples, so steady pods cost the server nothing more.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus import names
from collectors.prometheus.containers import Containers, counter_range
from collectors.prometheus.reader import Ask, Buckets, Found, Key, Reader, buckets_where, joined, key_of
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage

_SECONDS = Metric.RUNNING_SECONDS


def with_running_time(reader: Reader, measured: Containers, containers: Mapping[str, list[str]]) -> Found:
    """`containers` names each pod's long-running ones, which ran whenever an unsampled pod was Running."""
    found, interval = measured.usage, measured.interval_seconds
    edges = buckets_where(found, _edges)
    starts: dict[Key, list[int]] = defaultdict(list)
    for key, usage in measured.instances.items():
        starts[Key(key.pod, key.container)].append(usage.first_bucket)
    uneven = {
        key: np.union1d(buckets, [*starts[key], min(buckets[0] + 1, buckets[-1])]).astype(np.intp)
        for key, buckets in edges.items()
    }
    counts, slopes, phases = reader.read(
        Ask(_SECONDS, names.WORKING_SET, lambda over: f"count_over_time({over.range})", wanted=edges),
        # rate() spreads a short life over the whole bucket; the slope does not.
        Ask(
            Metric.CPU_MEAN,
            names.CPU_SECONDS,
            lambda over: f"deriv({counter_range(over, interval)})",
            wanted=uneven,
        ),
        Ask(
            _SECONDS,
            names.PHASE,
            lambda over: f"sum_over_time({over.range}) > 0",
            where=(("phase", True, "Running"),),
            wanted=_unsampled(reader, found),
        ),
    )
    running: Found = {}
    for key, usage in found.items():
        span = usage.first_bucket, usage.last_bucket
        counted = counts.get(key, Usage()).over(_SECONDS, *span) * interval
        seconds = np.where(_sampled(usage), np.fmin(counted, BUCKET_SECONDS), np.nan)
        series = {**usage.series, _SECONDS: _capped(reader, span[1], seconds)}
        if key in slopes and Metric.CPU_MEAN in series:
            slope, rate = slopes[key].over(Metric.CPU_MEAN, *span), series[Metric.CPU_MEAN]
            partial = np.isin(np.arange(span[0], span[1] + 1), starts[key]) | (
                series[_SECONDS] < BUCKET_SECONDS
            )
            partial[1:2] |= (
                counted[0] <= interval
            )  # then the next bucket's range begins with the first sample
            better = partial & ~np.isnan(rate) & np.isfinite(slope) & (slope >= 0)
            series[Metric.CPU_MEAN] = np.where(better, slope, rate)
        running[key] = Usage(usage.first_bucket, series)
    interval = reader.usual_interval(names.PHASE, phases)
    unsampled = {
        Key(key.pod, container): Usage(
            usage.first_bucket, {_SECONDS: _capped(reader, usage.last_bucket, usage.get(_SECONDS) * interval)}
        )
        for key, usage in phases.items()
        for container in containers.get(key.pod, ())
    }
    return joined(running, unsampled)


def _sampled(usage: Usage) -> NDArray[np.bool_]:
    return ~(np.isnan(usage.get(Metric.MEMORY_PEAK)) & np.isnan(usage.get(Metric.CPU_MEAN)))


def _edges(usage: Usage) -> NDArray[np.bool_]:
    padded = np.concatenate([[False], _sampled(usage), [False]])
    return np.asarray(padded[1:-1] & ~(padded[:-2] & padded[2:]))


def _unsampled(reader: Reader, found: Found) -> dict[Key, Buckets]:
    """For each pod with a phase, the buckets in which cAdvisor saw none of its containers."""
    by_pod: dict[str, list[Usage]] = defaultdict(list)
    for key, usage in found.items():
        by_pod[key.pod].append(usage)
    wanted = {}
    for key in set(map(key_of, reader.index.series(names.PHASE))):
        missing = np.ones(reader.window.last_bucket - reader.first + 1, dtype=bool)
        for usage in by_pod[key.pod]:
            seen = np.flatnonzero(_sampled(usage)) + usage.first_bucket - reader.first
            missing[seen[seen < len(missing)]] = False
        wanted[key] = (np.flatnonzero(missing) + reader.first).astype(np.int32)
    return wanted  # type: ignore[return-value]


def _capped(reader: Reader, last_bucket: int, seconds: Array) -> Array:
    capped = np.minimum(seconds, BUCKET_SECONDS)
    if reader.tail_seconds and last_bucket == reader.last:
        capped[-1] = np.minimum(capped[-1], reader.tail_seconds)
    return capped
