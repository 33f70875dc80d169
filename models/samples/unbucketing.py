"""Samples for any workload: a file's own, or the nearest that a cluster's buckets allow."""

import numpy as np

from models.samples.series import SampledWorkload, Samples, Signal, Trace
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage
from models.usage.workloads import DeviceUsage, PodUsage, Workload

_PARTS = 3  # five minutes each


def traces_of(workload: Workload) -> tuple[Trace, ...]:
    if isinstance(workload, SampledWorkload):
        return workload.traces
    return tuple(
        Trace(pod.pod, _container(pod.usage), {held.device: _device(held, pod) for held in pod.devices})
        for pod in workload.pods
    )


def _container(usage: Usage) -> Samples:
    """Turns each bucket into its busiest five minutes, and two more samples that keep its mean."""
    running = np.nan_to_num(usage.get(Metric.RUNNING_SECONDS))
    peak = np.fmax(usage.get(Metric.CPU_PEAK), usage.get(Metric.CPU_MEAN))
    mean = np.fmin(usage.get(Metric.CPU_MEAN), peak)
    rest = np.maximum((_PARTS * mean - peak) / (_PARTS - 1), 0)
    unknown = np.full(usage.length, np.nan)
    times = _ends(usage)[:, None] - np.arange(_PARTS)[::-1] * BUCKET_SECONDS / _PARTS

    def parts(early: Array, last: Array) -> Array:
        return np.column_stack([early] * (_PARTS - 1) + [last])[running > 0].ravel()

    values = {
        Signal.CPU: parts(rest, peak),
        Signal.MEMORY: parts(unknown, usage.get(Metric.MEMORY_PEAK)),
    }
    return Samples(times[running > 0].ravel(), parts(running, running) / _PARTS, values)


def _device(held: DeviceUsage, pod: PodUsage) -> Samples:
    usage = held.usage
    running = pod.usage.over(Metric.RUNNING_SECONDS, usage.first_bucket, usage.last_bucket)
    values = {
        Signal.GPU: usage.get(Metric.GPU_MEAN),
        Signal.GPU_HIGH: usage.get(Metric.GPU_PEAK),
        Signal.GPU_BANDWIDTH: usage.get(Metric.DRAM_PEAK),
        Signal.GPU_MEMORY: usage.get(Metric.GPU_MEMORY_PEAK),
    }
    return Samples(_ends(usage), np.nan_to_num(running), values)


def _ends(usage: Usage) -> Array:
    return np.arange(usage.first_bucket, usage.last_bucket + 1, dtype=np.float64) * BUCKET_SECONDS
