"""Reads each container's CPU, memory, restarts and OOM kills, and a vLLM server's own view of its load."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from collectors.prometheus import names
from collectors.prometheus.gauges import Gauge, read_gauges
from collectors.prometheus.promql import duration
from collectors.prometheus.queries import (
    MetricQuery,
    SeriesByContainer,
    SeriesKey,
    buckets_where,
    joined,
    merged,
)
from collectors.prometheus.reader import Reader
from collectors.prometheus.reductions import OverTime, RangeSelector, Rate
from models.kube.harm import OOM_REASON
from models.quantities import GIB
from models.usage.buckets import Metric, Usage, merge

_MAX_BYTES = 64 * 1024 * GIB
_MAX_CORES = 4096
# RSS only tells page cache from memory that is needed, which matters near the limit and in large amounts.
_RSS_FROM_LIMIT_SHARE = 0.75
_RSS_FROM_BYTES = 16 * GIB

_OOM = (("reason", "=", OOM_REASON),)
_CACHE_LABELS = ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")  # older servers lack the first
_COUNT = re.compile(r"[0-9]{1,12}")  # and not "None"


@dataclass(frozen=True)
class ContainerUsage:
    usage: SeriesByContainer
    instances: SeriesByContainer  # the working set alone, by image and by start of the container
    interval_seconds: float  # between samples


def read_containers(reader: Reader, memory_limits: Mapping[SeriesKey, float] | None) -> ContainerUsage:
    """Reads CPU and memory. `memory_limits` is None where kube-state-metrics does not give them."""
    instances, cache, queue = read_gauges(
        reader,
        Gauge(names.WORKING_SET, lambda _: _MAX_BYTES, Metric.MEMORY_PEAK, labels=("image", "id")),
        Gauge(names.KV_CACHE, lambda _: 1.01, Metric.KV_CACHE_PEAK),
        Gauge(names.QUEUE, lambda _: 1e9, Metric.QUEUE_PEAK),
    )
    memory = merged((key.of_container, usage) for key, usage in instances.items())
    interval = reader.usual_interval(names.WORKING_SET, memory)
    large = {}
    for key, usage in memory.items():
        limit = 0 if memory_limits is None else memory_limits.get(key, np.inf)
        near_limit = usage.get(Metric.MEMORY_PEAK) >= min(limit * _RSS_FROM_LIMIT_SHARE, _RSS_FROM_BYTES)
        if near_limit.any():
            large[key] = np.flatnonzero(near_limit) + usage.first_bucket
    (rss,) = read_gauges(reader, Gauge(names.RSS, lambda _: _MAX_BYTES, Metric.RSS_PEAK, wanted=large))
    cpu = {key: _possible(usage, memory.get(key)) for key, usage in _read_cpu(reader, interval).items()}
    return ContainerUsage(
        joined(memory, cpu, rss, cache, queue, _read_cache_sizes(reader)), instances, interval
    )


def _read_cache_sizes(reader: Reader) -> SeriesByContainer:
    """Reads how many tokens each vLLM server's cache holds, which the labels of a constant 1 say."""
    if not reader.index.sources(names.CACHE_CONFIG):
        return {}
    (found,) = reader.read(MetricQuery(Metric.KV_CACHE_TOKENS, names.CACHE_CONFIG, labels=_CACHE_LABELS))
    sizes = []
    for key, usage in found.items():
        stated, blocks, block_size = (int(text) if _COUNT.fullmatch(text) else 0 for text in key.extra)
        if tokens := stated or blocks * block_size:
            row = np.where(usage.get(Metric.KV_CACHE_TOKENS) > 0, float(tokens), np.nan)
            sizes.append((key.of_container, Usage(usage.first_bucket, {Metric.KV_CACHE_TOKENS: row})))
    return merged(sizes)


def _read_cpu(reader: Reader, interval_seconds: float) -> SeriesByContainer:
    if not reader.index.sources(names.CPU_SECONDS):
        return {}
    reach = 0 if reader.prometheus.rate_looks_back(reader.window.end, reader.namespace) else interval_seconds
    positive_rate = Rate("mean", reach, only_positive=True)
    ever_throttled = reader.nonzero_counters(names.THROTTLED_PERIODS, "id")
    mean, peak, throttled = reader.read(
        MetricQuery(Metric.CPU_MEAN, names.CPU_SECONDS, Rate("mean", reach)),
        MetricQuery(Metric.CPU_PEAK, names.CPU_SECONDS, Rate("burst", reach)),
        MetricQuery(Metric.CPU_THROTTLED, names.THROTTLED_PERIODS, positive_rate, wanted=ever_throttled),
    )
    seen = buckets_where(throttled, lambda usage: usage.get(Metric.CPU_THROTTLED) > 0)
    (periods,) = reader.read(MetricQuery(Metric.CPU_THROTTLED, names.PERIODS, positive_rate, wanted=seen))
    return joined(mean, peak, {key: _share(throttled[key], usage) for key, usage in periods.items()})


def _share(throttled: Usage, periods: Usage) -> Usage:
    part = throttled.over(Metric.CPU_THROTTLED, periods.first_bucket, periods.last_bucket)
    share = np.minimum(part / periods.get(Metric.CPU_THROTTLED), 1)
    return Usage(periods.first_bucket, {Metric.CPU_THROTTLED: share})


def _possible(cpu: Usage, memory: Usage | None) -> Usage:
    """Drops impossible rates, and the rates that a server gives just after a container's end."""
    series = dict(cpu.series)
    impossible = np.logical_or.reduce([(row < 0) | (row > _MAX_CORES) for row in series.values()])
    gone = np.zeros(cpu.length, dtype=bool)
    if memory is not None:
        gone = np.isnan(memory.over(Metric.MEMORY_PEAK, cpu.first_bucket, cpu.last_bucket))
    for row in series.values():
        row[impossible | gone] = np.nan
    if impossible.any():
        series[Metric.DROPPED_SAMPLES] = np.where(impossible, 1.0, np.nan)
    return Usage(cpu.first_bucket, series)


def read_failures(reader: Reader) -> SeriesByContainer:
    """Reads restarts and OOM kills. A kill is recorded once, in its bucket, with the limit then in force."""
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
    """Marks a kill where the reason appears and at each restart, since the reason stays with the pod."""
    reason = usage.get(Metric.OOM_LIMIT) > 0
    appeared = reason & ~np.concatenate([[False], reason[:-1]])
    return np.asarray(appeared | (reason & (usage.get(Metric.RESTARTS) > 0)))
