"""Synthetic usage. Each value depends only on a seed and on its age, the buckets left until the end.

So the clock changes no answer, and a longer window only adds to the start of a shorter one.
"""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from models.quantities import GIB
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Array, Metric

BUCKETS_PER_HOUR = HOUR_SECONDS // BUCKET_SECONDS
BUCKETS_PER_DAY = DAY_SECONDS // BUCKET_SECONDS

Ages = NDArray[np.int64]


@dataclass(frozen=True)
class TypicalUsage:
    """What one pod typically uses when it is busy."""

    cpu_cores: float
    memory_gib: float
    gpu_share: float | None = None  # None: no GPU telemetry
    gpu_memory_mib: float = 0
    daily_swing: float = 0  # how far the load falls at night, as a share
    idle_hours: float = 0  # nothing has used the GPU for this long
    throttled_share: float | None = None
    kv_cache_share: float | None = None  # a vLLM server, whose GPU memory is a flat reservation
    spike: tuple[float, float] | None = None  # hours ago, and the GPU memory in MiB reached then
    oom_hours_ago: float | None = None
    restarts_per_hour: float = 0
    unscraped: tuple[float, float] | None = None  # a gap: from so many hours ago, for so many hours
    faulty_exporter: bool = False  # its profiling metric sticks at 0, and some samples are impossible


def container_series(
    load: TypicalUsage, seed: str, ages: Ages, running_seconds: float, limit_bytes: int | None
) -> dict[Metric, Array]:
    busy = np.maximum(_activity(load, ages), 0.02)
    steadiness = 0.02 if load.throttled_share else 0.25
    cpu = load.cpu_cores * busy * _noise(seed + "cpu", ages, steadiness)
    series = {
        Metric.RUNNING_SECONDS: np.full(len(ages), float(running_seconds)),
        Metric.CPU_MEAN: cpu,
        Metric.CPU_PEAK: cpu if load.throttled_share else cpu * 1.2,
        Metric.MEMORY_PEAK: np.round(
            load.memory_gib * GIB * (0.85 + 0.15 * busy) * _noise(seed + "memory", ages, 0.04)
        ),
        Metric.RESTARTS: np.full(len(ages), load.restarts_per_hour / BUCKETS_PER_HOUR),
    }
    if load.throttled_share:
        series[Metric.CPU_THROTTLED] = load.throttled_share * _noise(seed + "throttled", ages, 0.2)
    if load.kv_cache_share:
        series[Metric.KV_CACHE_PEAK] = load.kv_cache_share * busy * _noise(seed + "kv", ages, 0.3)
        series[Metric.QUEUE_PEAK] = np.zeros(len(ages))
    if load.oom_hours_ago is not None and limit_bytes:
        killed = ages == round(load.oom_hours_ago * BUCKETS_PER_HOUR)
        series[Metric.OOM_LIMIT] = np.where(killed, float(limit_bytes), np.nan)
        series[Metric.MEMORY_PEAK][killed] = limit_bytes
        series[Metric.RESTARTS][killed] = 1
    return _with_gap(series, load, ages)


def device_series(load: TypicalUsage, seed: str, ages: Ages) -> dict[Metric, Array]:
    busy = _activity(load, ages)
    share = load.gpu_share or 0
    mean = share * busy * _noise(seed + "gpu", ages, 0.04 if share > 0.8 else 0.25)
    peak = np.minimum(mean * 1.25 * _noise(seed + "peak", ages, 0.1), 1)
    memory = np.full(len(ages), float(load.gpu_memory_mib))
    if load.kv_cache_share is None:
        memory = np.round(memory * (0.8 + 0.2 * busy * _noise(seed + "framebuffer", ages, 0.15)))
    if load.spike:
        memory[ages == round(load.spike[0] * BUCKETS_PER_HOUR)] = load.spike[1]
    series = {
        Metric.GPU_MEAN: mean,
        Metric.GPU_PEAK: peak,
        Metric.DRAM_PEAK: peak * 0.5,
        Metric.GPU_MEMORY_PEAK: memory,
    }
    if load.faulty_exporter:
        series[Metric.ENGINE_PEAK] = np.zeros(len(ages))
        series[Metric.DROPPED_SAMPLES] = (ages % BUCKETS_PER_DAY == 7).astype(np.float64)
    return _with_gap(series, load, ages)


def _with_gap(series: dict[Metric, Array], load: TypicalUsage, ages: Ages) -> dict[Metric, Array]:
    if load.unscraped:
        start, length = (hours * BUCKETS_PER_HOUR for hours in load.unscraped)
        for values in series.values():
            values[(ages <= start) & (ages > start - length)] = np.nan
    return series


def _activity(load: TypicalUsage, ages: Ages) -> Array:
    """Returns the load from 0 to 1, which follows the daily cycle and is 0 while idle."""
    night = (1 - np.cos(2 * np.pi * ages / BUCKETS_PER_DAY)) / 2
    return np.where(ages < load.idle_hours * BUCKETS_PER_HOUR, 0.0, 1 - load.daily_swing * night)


def _noise(seed: str, ages: Ages, depth: float) -> Array:
    """Hashes each age (SplitMix64) to between `1 - depth` and 1. A generator would depend on the length."""
    mixed = (ages.astype(np.uint64) + np.uint64(zlib.crc32(seed.encode()))) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform: Array = (mixed >> np.uint64(11)).astype(np.float64) / 2.0**53
    return 1 - depth * uniform
