"""For how long each container ran in each bucket. Queued and finished time does not count.

A bucket between two others with samples is taken as full. Only the buckets at a container's start and end
are measured, by counting samples, so steady pods cost the server nothing more. The scrape interval is taken
to be one for the whole namespace.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus import names
from collectors.prometheus.containers import ContainerUsage
from collectors.prometheus.queries import (
    Buckets,
    MetricQuery,
    SeriesByContainer,
    SeriesKey,
    buckets_where,
    merged,
)
from collectors.prometheus.reader import Reader
from collectors.prometheus.reductions import OverTime, Rate
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage, merge

_SECONDS = Metric.RUNNING_SECONDS
_RUNNING = (("phase", "=", "Running"),)


def with_running_time(
    reader: Reader, measured: ContainerUsage, containers: Mapping[str, list[str]]
) -> SeriesByContainer:
    """Adds running time and starts. `containers` names those that ran whenever their pod was Running."""
    found, interval = measured.usage, measured.interval_seconds
    edges = buckets_where(found, _edges)
    starts: dict[SeriesKey, list[int]] = defaultdict(list)
    for key, usage in measured.instances.items():
        starts[key.of_container].append(usage.first_bucket)
    partly_run = {
        key: np.array(sorted({*buckets.tolist(), *starts[key], min(buckets[0] + 1, buckets[-1])}))
        for key, buckets in edges.items()
    }
    sampled = merged((key.pod, _sampled_flags(usage)) for key, usage in found.items())
    in_phase = OverTime("sum", only_positive=True)
    counts, slopes, phases = reader.read(
        MetricQuery(_SECONDS, names.WORKING_SET, OverTime("count"), wanted=edges),
        MetricQuery(Metric.CPU_MEAN, names.CPU_SECONDS, Rate("slope", interval), wanted=partly_run),
        MetricQuery(_SECONDS, names.PHASE, in_phase, filters=_RUNNING, wanted=_unsampled(reader, sampled)),
    )
    running: SeriesByContainer = {}
    for key, usage in found.items():
        counted = counts.get(key, Usage()).over(_SECONDS, usage.first_bucket, usage.last_bucket) * interval
        seconds = np.where(_sampled(usage), np.fmin(counted, BUCKET_SECONDS), np.nan)
        series = {**usage.series, _SECONDS: _capped(reader, usage.last_bucket, seconds)}
        if key in slopes and Metric.CPU_MEAN in series:
            partly = series[_SECONDS] < BUCKET_SECONDS
            partly[[start - usage.first_bucket for start in starts[key]]] = True
            # After a lone first sample, the next bucket's range begins with that sample.
            partly[1:2] |= counted[0] <= interval
            series[Metric.CPU_MEAN] = _cpu_while_running(usage, slopes[key], partly)
        if again := sorted(set(starts[key]))[1:]:
            series[Metric.STARTED_AGAIN] = np.full(usage.length, np.nan)
            series[Metric.STARTED_AGAIN][np.array(again) - usage.first_bucket] = 1
        running[key] = Usage(usage.first_bucket, series)
    phases = {
        key: rest for key, usage in phases.items() if (rest := _outside(usage, sampled.get(key.pod))).length
    }
    phase_interval = reader.usual_interval(names.PHASE, phases)
    for key, usage in phases.items():
        seconds = _capped(reader, usage.last_bucket, usage.get(_SECONDS) * phase_interval)
        for container in containers.get(key.pod, ()):
            held = SeriesKey(key.pod, container)
            running[held] = merge(
                [running.get(held, Usage()), Usage(usage.first_bucket, {_SECONDS: seconds})]
            )
    return running


def _cpu_while_running(usage: Usage, slopes: Usage, partly: NDArray[np.bool_]) -> Array:
    """Takes the counter's slope in partly run buckets, since rate() spreads a short life over all of one."""
    rate = usage.get(Metric.CPU_MEAN)
    slope = slopes.over(Metric.CPU_MEAN, usage.first_bucket, usage.last_bucket)
    return np.where(partly & ~np.isnan(rate) & np.isfinite(slope) & (slope >= 0), slope, rate)


def _sampled(usage: Usage) -> NDArray[np.bool_]:
    return ~(np.isnan(usage.get(Metric.MEMORY_PEAK)) & np.isnan(usage.get(Metric.CPU_MEAN)))


def _edges(usage: Usage) -> NDArray[np.bool_]:
    padded = np.concatenate([[False], _sampled(usage), [False]])
    return np.asarray(padded[1:-1] & ~(padded[:-2] & padded[2:]))


def _sampled_flags(usage: Usage) -> Usage:
    return Usage(usage.first_bucket, {_SECONDS: _sampled(usage).astype(float)})


def _unsampled(reader: Reader, sampled: Mapping[str, Usage]) -> dict[SeriesKey, Buckets | None]:
    """Finds each pod's buckets in which cAdvisor saw none of its containers. None stands for all buckets."""
    wanted: dict[SeriesKey, Buckets | None] = {}
    first, last = reader.first, reader.window.last_bucket
    for key in reader.keys(names.PHASE):
        flags = sampled.get(key.pod, Usage())
        if 2 * flags.length < last - first:  # a list of nearly every bucket would only take up memory
            wanted[key] = None
        elif len(missing := np.flatnonzero(flags.over(_SECONDS, first, last) != 1)):
            wanted[key] = missing + first
    return wanted


def _outside(phase: Usage, flags: Usage | None) -> Usage:
    """Returns a pod's time in phase Running, without the buckets in which cAdvisor saw it."""
    if flags is None:
        return phase
    seen = flags.over(_SECONDS, phase.first_bucket, phase.last_bucket) == 1
    if seen.all():
        return Usage()
    return Usage(phase.first_bucket, {_SECONDS: np.where(seen, np.nan, phase.get(_SECONDS))}).trimmed()


def _capped(reader: Reader, last_bucket: int, seconds: Array) -> Array:
    capped = np.minimum(seconds, BUCKET_SECONDS)
    if reader.tail_seconds and last_bucket == reader.last:
        capped[-1] = np.minimum(capped[-1], reader.tail_seconds)
    return capped
