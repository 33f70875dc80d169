"""Each container's CPU and memory from cAdvisor, and a vLLM server's own view of its load."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from collectors.prometheus import names
from collectors.prometheus.gauges import Gauge, read_gauges
from collectors.prometheus.promql import duration, half_open
from collectors.prometheus.reader import Ask, Found, Key, Over, Reader, buckets_where, joined, merged
from models.quantities import GIB
from models.usage import Metric, Usage

_MAX_BYTES = 64 * 1024 * GIB
_MAX_CORES = 4096
_BURST_SECONDS = 300
# RSS only tells page cache from memory that is needed, which matters near the limit and in large amounts.
_RSS_FROM_LIMIT_SHARE = 0.75
_RSS_FROM_BYTES = 16 * GIB


def read_containers(reader: Reader, memory_limits: Mapping[Key, float] | None) -> tuple[Found, Found]:
    """The usage of each container, and its working set alone by image and start.

    `memory_limits` is None where kube-state-metrics does not give them.
    """
    instances, cache, queue, mean, peak, throttled = read_gauges(
        reader,
        Gauge(names.WORKING_SET, lambda _: _MAX_BYTES, Metric.MEMORY_PEAK, labels=("image", "id")),
        Gauge(names.KV_CACHE, lambda _: 1.01, Metric.KV_CACHE_PEAK),
        Gauge(names.QUEUE, lambda _: 1e9, Metric.QUEUE_PEAK),
        beside=(
            Ask(Metric.CPU_MEAN, names.CPU_SECONDS, _rate),
            Ask(Metric.CPU_PEAK, names.CPU_SECONDS, _burst),
            Ask(
                Metric.CPU_THROTTLED,
                names.THROTTLED_PERIODS,
                lambda over: f"{_rate(over)} > 0",
                wanted=reader.risen(names.THROTTLED_PERIODS, "id"),
            ),
        ),
    )
    memory = merged((Key(key.pod, key.container), usage) for key, usage in instances.items())
    large = {
        key: buckets
        for key, usage in memory.items()
        for buckets in buckets_where({key: usage}, partial(_is_large, memory_limits, key)).values()
    }
    seen = buckets_where(throttled, lambda usage: usage.get(Metric.CPU_THROTTLED) > 0)
    rss, periods = read_gauges(
        reader,
        Gauge(names.RSS, lambda _: _MAX_BYTES, Metric.RSS_PEAK, wanted=large),
        beside=(Ask(Metric.CPU_THROTTLED, names.PERIODS, lambda over: f"{_rate(over)} > 0", wanted=seen),),
    )
    shares = {key: _share(throttled[key], usage) for key, usage in periods.items()}
    cpu = {key: _possible(usage, memory.get(key)) for key, usage in joined(mean, peak, shares).items()}
    return joined(memory, cpu, rss, cache, queue), instances


def counter_range(over: Over) -> str:
    """With its left end, and long enough to hold two samples even in a bucket that has just begun."""
    return f"{over.selector}[{duration(max(over.seconds, _BURST_SECONDS))}]"


def _rate(over: Over) -> str:
    return f"rate({counter_range(over)})"


def _burst(over: Over) -> str:
    rate = f"rate({over.selector}[{duration(_BURST_SECONDS)}])"
    if over.seconds <= _BURST_SECONDS:
        return rate
    return f"max_over_time({rate}[{half_open(over.seconds)}:{duration(_BURST_SECONDS)}])"


def _is_large(limits: Mapping[Key, float] | None, key: Key, usage: Usage) -> "np.typing.NDArray[np.bool_]":
    least = 0 if limits is None else min(limits.get(key, np.inf) * _RSS_FROM_LIMIT_SHARE, _RSS_FROM_BYTES)
    return usage.get(Metric.MEMORY_PEAK) >= least


def _share(throttled: Usage, periods: Usage) -> Usage:
    part = throttled.over(Metric.CPU_THROTTLED, periods.first_bucket, periods.last_bucket)
    share = np.minimum(part / periods.get(Metric.CPU_THROTTLED), 1)
    return Usage(periods.first_bucket, {Metric.CPU_THROTTLED: share})


def _possible(cpu: Usage, memory: Usage | None) -> Usage:
    """Without impossible rates, and without the rates that a server gives just after a container's end."""
    series = dict(cpu.series)
    spoilt = np.logical_or.reduce([(row < 0) | (row > _MAX_CORES) for row in series.values()])
    gone = np.zeros(cpu.length, dtype=bool)
    if memory is not None:
        gone = np.isnan(memory.over(Metric.MEMORY_PEAK, cpu.first_bucket, cpu.last_bucket))
    for row in series.values():
        row[spoilt | gone] = np.nan
    if spoilt.any():
        series[Metric.DROPPED_SAMPLES] = np.where(spoilt, 1.0, np.nan)
    return Usage(cpu.first_bucket, series)
