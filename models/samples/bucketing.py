"""Turns samples into the buckets that sizing reads, and a cluster's buckets back into samples."""

from collections.abc import Sequence

import numpy as np

from models.samples.series import SampledWorkload, Samples, Signal, Trace, run_starts, traces_within
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage, Window
from models.usage.workloads import DeviceUsage, PodUsage, Workload

_BUSIEST_SECONDS = 300
_MEANS = {
    Metric.CPU_MEAN: Signal.CPU,
    Metric.CPU_THROTTLED: Signal.THROTTLED,
    Metric.GPU_MEAN: Signal.GPU,
}
_PEAKS = {
    Metric.CPU_PEAK: (Signal.CPU_HIGH, Signal.CPU),
    Metric.MEMORY_PEAK: (Signal.MEMORY,),
    Metric.RSS_PEAK: (Signal.RSS,),
    Metric.GPU_PEAK: (Signal.GPU_HIGH, Signal.GPU),
    Metric.DRAM_PEAK: (Signal.GPU_BANDWIDTH,),
    Metric.GPU_MEMORY_PEAK: (Signal.GPU_MEMORY,),
}
_PARTS = 3  # five minutes each


def pods_of(traces: Sequence[Trace], window: Window) -> tuple[PodUsage, ...]:
    return tuple(_pod(trace, window) for trace in traces_within(traces, window))


def _pod(trace: Trace, window: Window) -> PodUsage:
    devices = tuple(
        DeviceUsage(device, _usage(samples, window, running=False))
        for device, samples in trace.devices.items()
    )
    return PodUsage(trace.pod, _usage(trace.samples, window, running=True), devices, node=trace.node)


def _usage(samples: Samples, window: Window, *, running: bool) -> Usage:
    grid = _Grid(samples, window)
    series = {Metric.RUNNING_SECONDS: grid.running} if running else {}
    for metric, signal in _MEANS.items():
        if signal in samples.values:
            series[metric] = grid.means(samples.values[signal])
    for metric, signals in _PEAKS.items():
        if rows := [_peak_input(samples, signal) for signal in signals if signal in samples.values]:
            series[metric] = grid.peaks(np.fmax.reduce(rows))
    if (throttled := series.get(Metric.CPU_THROTTLED)) is not None:
        series[Metric.CPU_THROTTLED] = np.where(throttled > 0, np.minimum(throttled, 1), np.nan)
    if Signal.DROPPED in samples.values:
        series[Metric.DROPPED_SAMPLES] = grid.sums(samples.values[Signal.DROPPED])
    return Usage(grid.first_bucket, {name: row for name, row in series.items() if not np.isnan(row).all()})


def _peak_input(samples: Samples, signal: Signal) -> Array:
    """Averages CPU that is read more often than every few minutes: its peak is the busiest five minutes."""
    values = samples.values[signal]
    if signal is not Signal.CPU or np.median(samples.seconds) > _BUSIEST_SECONDS / 2:
        return values
    starts = run_starts(np.ceil(samples.times / _BUSIEST_SECONDS))
    return np.repeat(_means(values, samples.seconds, starts), np.diff(starts, append=len(values)))


def _means(values: Array, seconds: Array, starts: np.ndarray) -> Array:
    known = ~np.isnan(values)
    weights = np.add.reduceat(np.where(known, seconds, 0), starts)
    sums = np.add.reduceat(np.where(known, values * seconds, 0), starts)
    means: Array = np.divide(sums, weights, out=np.full(len(starts), np.nan), where=weights > 0)
    # Rounding must not lift the mean of equal values above them.
    return np.minimum(means, np.fmax.reduceat(values, starts))


class _Grid:
    """Which samples fall in which bucket. A bucket with none takes the sample that stands for it, if any."""

    def __init__(self, samples: Samples, window: Window) -> None:
        times, self._seconds = samples.times, samples.seconds
        buckets = np.ceil(times / BUCKET_SECONDS).astype(np.int64)
        began = max(times[0] - self._seconds[0], window.start)
        self.first_bucket = min(int(began // BUCKET_SECONDS) + 1, int(buckets[0]))
        self._starts = run_starts(buckets)
        self._filled = buckets[self._starts] - self.first_bucket
        edges = np.maximum(np.arange(self.first_bucket - 1, buckets[-1] + 1) * BUCKET_SECONDS, began)
        following = np.minimum(np.searchsorted(times, edges, side="right"), len(times) - 1)
        to_come = np.clip(times[following] - edges, 0, self._seconds[following])
        covered = np.diff(np.cumsum(self._seconds)[following] - to_come).round(3)
        self.running: Array = np.where(covered > 0, covered, np.nan)
        empty = covered > 0
        empty[self._filled] = False
        self._held, self._holders = np.flatnonzero(empty), following[:-1][empty]

    def means(self, values: Array) -> Array:
        return self._spread(_means(values, self._seconds, self._starts), values[self._holders])

    def peaks(self, values: Array) -> Array:
        return self._spread(np.fmax.reduceat(values, self._starts), values[self._holders])

    def sums(self, values: Array) -> Array:
        sums = np.add.reduceat(np.nan_to_num(values), self._starts)
        return self._spread(np.where(sums > 0, sums, np.nan), np.nan)

    def _spread(self, filled: Array, held: Array | float) -> Array:
        row = np.full(len(self.running), np.nan)
        row[self._filled], row[self._held] = filled, held
        return row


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
