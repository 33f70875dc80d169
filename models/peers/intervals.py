"""Kruize's input: one record for each 15 minutes, with the extremes over all of a workload's pods."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.quantities import MIB
from models.samples.series import Samples, Signal, Trace, containers, devices, pooled
from models.sizing.statistics import known
from models.usage.buckets import BUCKET_SECONDS, Array
from models.usage.workloads import Device


@dataclass(frozen=True)
class Intervals:
    """Each array holds one value for each interval that has one."""

    count: int
    cpu_cores: Array  # highest use plus highest throttling
    memory_mib: Array
    spike_mib: Array  # highest less lowest, of the working set or of RSS
    gpu_share: Array
    bandwidth_share: Array
    gpu_memory_mib: Array
    device: Device | None  # the one used last


def intervals_of(traces: Sequence[Trace], *, slice_activity: bool) -> Intervals:
    """Builds Kruize's input. Without `slice_activity` a slice reports only memory, as it does to Kruize."""
    pods = containers(traces)
    grid = np.unique(np.concatenate([_interval(pod.times) for pod in pods] or [np.empty(0)]))
    held = [(device, samples) for trace in traces for device, samples in trace.devices.items()]
    counted = [samples for device, samples in held if slice_activity or device.profile is None]

    def highest(parts: Sequence[Samples], *signals: Signal) -> Array:
        return _extreme(np.fmax, grid, parts, signals)

    throttled = np.nan_to_num(highest(pods, Signal.THROTTLED_HIGH, Signal.THROTTLED))
    memory = highest(pods, Signal.MEMORY)
    spike = np.fmax(
        memory - _extreme(np.fmin, grid, pods, (Signal.MEMORY_LOW, Signal.MEMORY)),
        highest(pods, Signal.RSS) - _extreme(np.fmin, grid, pods, (Signal.RSS_LOW, Signal.RSS)),
    )
    if not any(map(_has_lows, pods)):
        spike = np.fmax(spike, np.abs(np.diff(memory, prepend=np.nan)))
    return Intervals(
        count=len(grid),
        cpu_cores=known(highest(pods, Signal.CPU_HIGH, Signal.CPU) + throttled),
        memory_mib=known(memory) / MIB,
        spike_mib=known(spike) / MIB,
        gpu_share=known(highest(counted, Signal.GPU_HIGH, Signal.GPU)),
        bandwidth_share=known(highest(counted, Signal.GPU_BANDWIDTH)),
        gpu_memory_mib=known(highest(devices(traces), Signal.GPU_MEMORY)),
        device=max(held, key=lambda pair: pair[1].times[-1])[0] if held else None,
    )


def _interval(times: Array) -> Array:
    return np.ceil(times / BUCKET_SECONDS)


def _extreme(pick: np.ufunc, grid: Array, parts: Sequence[Samples], signals: Sequence[Signal]) -> Array:
    row = np.full(len(grid), np.nan)
    for signal in signals:
        times, _, values = pooled(parts, signal)
        places = np.searchsorted(grid, _interval(times))
        inside = places < len(grid)
        pick.at(row, places[inside], values[inside])
    return row


def _has_lows(pod: Samples) -> bool:
    """Tells whether intervals have a lowest value. With one reading in each, they have none."""
    intervals = _interval(pooled([pod], Signal.MEMORY)[0])
    return Signal.MEMORY_LOW in pod.values or bool((intervals[1:] == intervals[:-1]).any())
