"""Usage over time, reduced to 15-minute buckets.

Bucket `n` covers the epoch seconds `((n - 1) * 900, n * 900]`. The grid is fixed to the epoch so that
buckets read on different days, from a server or a file, line up. A gap is NaN, never zero.
"""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import cast

import numpy as np
from numpy.typing import NDArray

from models.values import Value

BUCKET_SECONDS = 900
HOUR_SECONDS = 3600
DAY_SECONDS = 86400

Array = NDArray[np.float64]


class Metric(StrEnum):
    """The values are column names in stored history: add to them, never rename."""

    # Of a container.
    RUNNING_SECONDS = "running_seconds"  # 0 to 900; queued and finished time is NaN or 0
    CPU_MEAN = "cpu_mean_cores"  # over the time that it ran, not over the whole bucket
    CPU_PEAK = "cpu_peak_cores"  # the busiest five minutes
    CPU_THROTTLED = "cpu_throttled_share"  # of CFS periods; NaN where none was throttled or none is known
    MEMORY_PEAK = "memory_peak_bytes"  # working set
    RSS_PEAK = "rss_peak_bytes"  # read only where the working set is near the limit
    RESTARTS = "restarts"  # those that happened in the bucket
    STARTED_AGAIN = "started_again"  # 1 where another container took the place of one of the same name
    OOM_LIMIT = "oom_limit_bytes"  # set in the bucket of an OOM kill: the limit then in force, 0 if none
    KV_CACHE_PEAK = "kv_cache_peak_share"  # vLLM
    KV_CACHE_TOKENS = "kv_cache_size_tokens"  # vLLM: how many the whole cache holds
    QUEUE_PEAK = "queue_peak_requests"  # vLLM
    LATENCY = "latency_seconds"  # of its pod's requests: percentile 95, or the mean if that is higher
    # Of a GPU or a MIG slice. Shares are 0 to 1 of that device, so of the slice on a slice.
    GPU_MEAN = "gpu_mean_share"  # GPU_UTIL on a whole card, else GR_ENGINE_ACTIVE, else SM_ACTIVE
    GPU_PEAK = "gpu_peak_share"
    ENGINE_PEAK = "engine_peak_share"  # GR_ENGINE_ACTIVE, where it is a second opinion on GPU_UTIL
    SM_PEAK = "sm_peak_share"  # SM_ACTIVE, which exporters leave off by default
    DRAM_PEAK = "dram_peak_share"  # memory-bandwidth activity
    GPU_ENCODER_PEAK = "gpu_encoder_peak_share"  # NVENC; NaN where it was unused or is unknown
    GPU_DECODER_PEAK = "gpu_decoder_peak_share"  # NVDEC; the same
    GPU_MEMORY_PEAK = "gpu_memory_peak_mib"  # framebuffer in use
    POWER_MEAN = "power_mean_watts"  # whole cards only, and only where activity is pinned at 0 or 1
    # Of a namespace or of Kueue's queues, in a track with no pod.
    WAITING_CARDS = "waiting_cards"  # the mean of what Pending pods or queued jobs asked for

    # Of either a container or a device.
    DROPPED_SAMPLES = "dropped_samples"  # impossible values left out of the other metrics


_BY_NAME = {metric.value: metric for metric in Metric}


def latency_by(query: str) -> Metric:
    """Names what an operator's query measures, so that the figures of two queries are never mixed."""
    return cast("Metric", f"{Metric.LATENCY}:{zlib.crc32(query.encode()):08x}")


def stored_metric(name: str) -> Metric | None:
    """Returns the metric of a stored column, or None for one that a later release added."""
    return cast("Metric", name) if name.startswith(f"{Metric.LATENCY}:") else _BY_NAME.get(name)


def bucket_of(epoch_seconds: float) -> int:
    return math.ceil(epoch_seconds / BUCKET_SECONDS)


@dataclass(frozen=True)
class Window:
    """Epoch seconds after `start`, up to and including `end`."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def first_bucket(self) -> int:
        return math.floor(self.start / BUCKET_SECONDS) + 1

    @property
    def last_bucket(self) -> int:
        """Returns the bucket that holds `end`; it is unfinished unless `end` is on the grid."""
        return bucket_of(self.end)

    def last(self, seconds: float) -> "Window":
        return Window(max(self.start, self.end - seconds), self.end)


@dataclass(frozen=True, slots=True)
class Usage:
    """Arrays of equal length that start at the same bucket. A metric never seen is absent."""

    first_bucket: int = 0
    series: Mapping[Metric, Array] = field(default_factory=dict)

    @property
    def length(self) -> int:
        for row in self.series.values():
            return len(row)
        return 0

    @property
    def last_bucket(self) -> int:
        return self.first_bucket + self.length - 1

    def get(self, metric: Metric) -> Array:
        """Returns the metric's values, all NaN if it was never seen. Do not write to the result."""
        values = self.series.get(metric)
        return _gaps(self.length) if values is None else values

    def over(self, metric: Metric, first_bucket: int, last_bucket: int) -> Array:
        """Returns a copy of the metric on another range of buckets, padded with NaN."""
        row, length = self.series.get(metric), max(last_bucket - first_bucket + 1, 0)
        offset = self.first_bucket - first_bucket
        if row is not None and offset <= 0 and length <= offset + len(row):
            return row[-offset : length - offset].astype(np.float64)
        result = _gaps(length)
        if row is not None and (start := max(offset, 0)) < (stop := min(offset + len(row), length)):
            result[start:stop] = row[start - offset : stop - offset]
        return result

    def between(self, first_bucket: int, last_bucket: int) -> "Usage":
        """Returns a view of the buckets in that range, both ends included."""
        start = max(first_bucket - self.first_bucket, 0)
        length = self.length
        stop = min(last_bucket - self.first_bucket + 1, length)
        if stop <= start:
            return Usage()
        if stop - start == length:
            return Usage(self.first_bucket, dict(self.series))
        return Usage(self.first_bucket + start, {name: row[start:stop] for name, row in self.series.items()})

    def within(self, window: Window) -> "Usage":
        return self.between(window.first_bucket, window.last_bucket)

    def trimmed(self) -> "Usage":
        """Drops the metrics that hold nothing, and the empty buckets at either end."""
        kept, start, stop = {}, self.length, 0
        for name, row in self.series.items():
            if len(row) and not (math.isnan(row[0]) or math.isnan(row[-1])):  # the usual case, and quick
                kept[name], start, stop = row, 0, len(row)
            elif len(known := (~np.isnan(row)).nonzero()[0]):
                kept[name], start, stop = row, min(start, int(known[0])), max(stop, int(known[-1]) + 1)
        if not kept:
            return Usage()
        return Usage(self.first_bucket + start, {name: row[start:stop] for name, row in kept.items()})


def _gaps(length: int) -> Array:
    """Returns a row of NaN. On a short job's few buckets, np.full takes three times as long."""
    row = np.empty(length)
    row.fill(np.nan)
    return row


def merge(parts: Iterable[Usage]) -> Usage:
    """Merges several into one. Where they overlap the higher value stands, so a copy changes nothing."""
    filled = [(part, part_length) for part in parts if (part_length := part.length)]
    if len(filled) < 2:
        return filled[0][0] if filled else Usage()
    first = min([part.first_bucket for part, _ in filled])
    length = max([part.first_bucket + part_length for part, part_length in filled]) - first
    series: dict[Metric, Array] = {}
    for part, part_length in filled:
        place = slice(part.first_bucket - first, part.first_bucket - first + part_length)
        for name, row in part.series.items():
            if name in series:
                target = series[name][place]
                np.fmax(target, row, out=target)
            elif part_length == length:
                series[name] = row.astype(np.float64)
            else:
                series[name] = _gaps(length)
                series[name][place] = row
    return Usage(first, series)


def summed(parts: Iterable[Usage], metric: Metric) -> Usage:
    """Adds up one metric in each bucket. A gap adds nothing."""
    filled = [part for part in parts if part.length]
    first = min((part.first_bucket for part in filled), default=0)
    total = np.zeros(max((part.last_bucket - first + 1 for part in filled), default=0))
    for part in filled:
        total[part.first_bucket - first :][: part.length] += np.fmax(part.get(metric), 0)
    return Usage(first, {metric: total})


class Reading(Value):
    """The current reading from metrics.k8s.io, for the busiest replica."""

    cpu_cores: float
    memory_bytes: int
