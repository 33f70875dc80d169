"""Sizes as Kruize 0.10 does (kruize/autotune, GenericRecommendationModel), with its terms and minimums.

A cluster's history has neither throttled seconds nor memory lows. Throttling is then left out, and the
largest step between two 15-minute peaks stands in for the spike.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from models.devices.nvidia import WHOLE_GPU, mig_resource
from models.findings import Finding, FindingCode
from models.quantities import MIB
from models.report import TERM_DAYS, Recommendation, Step, TermSizes
from models.samples.bucketing import traces_of
from models.samples.series import (
    SampledWorkload,
    Samples,
    Signal,
    Trace,
    containers,
    devices,
    pooled,
    traces_within,
)
from models.sizes import MODEL_NAMES, RESOURCES, Gpu, ModelName, Resource, Size
from models.sizing.entries import describe
from models.sizing.policy import Options
from models.sizing.statistics import known
from models.sizing.timeline import timeline_of
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Array, Window
from models.usage.workloads import Device, Snapshot, Workload

PERCENTILES: dict[ModelName, int] = {"cost": 60, "performance": 98}

_IDLE_CORES = 0.001
_LEAST_GPU_MEMORY_MIB = 100
# The compute slices, of seven, and the share of memory of each profile. The last is the whole card.
_PROFILES = ((1, 1 / 8), (1, 1 / 4), (2, 1 / 4), (3, 1 / 2), (4, 1 / 2))
# By a card's nominal GB: the GB in the names of its eighth, quarter and half.
_NAMED_GB = {40: (5, 10, 20), 80: (10, 20, 40), 94: (12, 24, 47), 96: (12, 24, 48), 141: (18, 35, 71)}
# By a term's days, the intervals that Kruize asks for: 30 minutes, 2 days and 8 days.
_LEAST_INTERVALS = {1: 2, 7: 192, 15: 768}
_IGNORED = Finding(
    code=FindingCode.IGNORED, message="Annotated to be ignored, so it is not sized.", keeps=RESOURCES
)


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


def size_of(intervals: Intervals, model: ModelName, current: Size) -> Size:
    """Returns Kruize's size, with requests equal to limits. What it has no answer for stays as it is."""
    changes: dict[str, object] = {}
    if (cores := cpu_cores(intervals, model)) is not None:
        changes |= {"cpu_request_cores": cores, "cpu_limit_cores": cores}
    if (mib := memory_mib(intervals)) is not None:
        changes |= {"memory_request_bytes": round(mib * MIB), "memory_limit_bytes": round(mib * MIB)}
    if (advised := gpu(intervals, model)) is not None:
        changes["gpu"] = advised
    return current.model_copy(update=changes)


def cpu_cores(intervals: Intervals, model: ModelName) -> float | None:
    """Returns the highest interval while all are under one core, and the model's percentile otherwise."""
    if not len(intervals.cpu_cores):
        return None
    highest = float(intervals.cpu_cores.max())
    cores = highest if highest < 1 else _percentile(intervals.cpu_cores, model)
    return cores if cores > _IDLE_CORES else None


def memory_mib(intervals: Intervals) -> float | None:
    """Returns the peak plus the lesser of 20% and 1.05 times the largest spike, for both models."""
    peak = float(intervals.memory_mib.max(initial=0))
    spike = math.ceil(intervals.spike_mib.max(initial=0))
    return min(1.2 * peak, peak + 1.05 * spike) or None


def gpu_need(intervals: Intervals, model: ModelName) -> tuple[float, float] | None:
    """Returns the shares of compute and memory. Bandwidth and framebuffer use are ranked as one list."""
    nominal_gb = _nominal_gb(intervals)
    if nominal_gb is None:
        return None
    framebuffer = intervals.gpu_memory_mib[intervals.gpu_memory_mib > _LEAST_GPU_MEMORY_MIB]
    memory = np.concatenate((intervals.bandwidth_share, framebuffer / (nominal_gb * 1024)))
    compute, memory = intervals.gpu_share[intervals.gpu_share > 0], memory[memory > 0]
    if not len(compute) and not len(memory):
        return None
    return min(_percentile(compute, model), 1), min(_percentile(memory, model), 1)


def gpu(intervals: Intervals, model: ModelName) -> Gpu | None:
    """Returns one device of the first profile that covers the need, with no headroom."""
    need, nominal_gb = gpu_need(intervals, model), _nominal_gb(intervals)
    if need is None or nominal_gb is None:
        return None
    named_gb = dict(zip((1 / 8, 1 / 4, 1 / 2), _NAMED_GB[nominal_gb], strict=True))
    for slices, memory_share in _PROFILES:
        if slices / 7 >= need[0] and memory_share >= need[1]:
            profile = f"{slices}g.{named_gb[memory_share]}gb"
            return Gpu(resource=mig_resource(profile), count=1, profile=profile)
    return Gpu(resource=WHOLE_GPU, count=1)


def _nominal_gb(intervals: Intervals) -> int | None:
    """Returns the card's GB if Kruize knows it: an H200, or an A100 or H100 named with its size."""
    name = intervals.device.model_name.upper() if intervals.device else ""
    if re.search(r"(?<![A-Z])H200", name):
        return 141
    found = re.search(r"[AH]100.*?(40|80|94|96)GB", name)
    return int(found[1]) if found else None


def _percentile(values: Array, model: ModelName) -> float:
    """Returns the element at the rounded rank, with halves rounded up, or 0 if there is none."""
    if not len(values):
        return 0.0
    return float(np.sort(values)[math.floor(PERCENTILES[model] / 100 * (len(values) - 1) + 0.5)])


def size_like_kruize(workload: Workload, snapshot: Snapshot, options: Options) -> Recommendation:
    window = snapshot.window
    entry = describe(workload, timeline_of(workload, window), snapshot, options)
    if workload.ignored:
        return entry.model_copy(update={"findings": (*entry.findings, _IGNORED)})
    traces, sampled = traces_of(workload), isinstance(workload, SampledWorkload)
    end = window.end if sampled else window.last_bucket * BUCKET_SECONDS

    def last(seconds: float) -> Intervals:
        # Kruize's window includes both of its ends, so that a day is 97 intervals.
        closed = Window(window.end - seconds - 0.001, end)
        return intervals_of(traces_within(traces, closed), slice_activity=sampled)

    intervals, least = last(window.seconds), _least(window.seconds)
    sizes, enough = _sizes(intervals, window.seconds, workload.current), intervals.count >= least
    terms = {
        term: sizes if seconds == window.seconds else _sizes(last(seconds), seconds, workload.current)
        for term, days in TERM_DAYS.items()
        if (seconds := days * DAY_SECONDS) <= window.seconds
    }
    findings = _unanswered(intervals, workload.current) if enough else [_too_little(intervals.count, least)]
    return entry.model_copy(
        update={
            "cost": sizes.cost,
            "performance": sizes.performance,
            "terms": terms,
            "findings": (*entry.findings, *findings),
            "steps": tuple(_steps(intervals)) if enough else (),
        }
    )


def _least(seconds: float) -> int:
    """Returns the intervals that a window needs, which are those of the longest term inside it."""
    fitting = (count for days, count in _LEAST_INTERVALS.items() if days * DAY_SECONDS <= seconds)
    return max(fitting, default=_LEAST_INTERVALS[1])


def _sizes(intervals: Intervals, seconds: float, current: Size) -> TermSizes:
    if intervals.count < _least(seconds):
        return TermSizes(cost=current, performance=current)
    return TermSizes(**{model: size_of(intervals, model, current) for model in MODEL_NAMES})


def _too_little(count: int, least: int) -> Finding:
    return Finding(
        code=FindingCode.TOO_LITTLE_DATA,
        message=f"Has {count} intervals of 15 minutes, and Kruize needs {least} for this window. "
        "It needs 2 with --term short and 192 with --term medium.",
        keeps=RESOURCES,
    )


def _unanswered(intervals: Intervals, current: Size) -> Iterator[Finding]:
    def finding(resource: Resource, why: str) -> Finding:
        return Finding(
            code=FindingCode.KRUIZE_NO_ANSWER, message=f"Kruize gives no {why}.", keeps=(resource,)
        )

    idle = [model for model in MODEL_NAMES if cpu_cores(intervals, model) is None]
    if idle and (len(intervals.cpu_cores) or current.reserved_cores is not None):
        why = "use is a millicore or less" if len(intervals.cpu_cores) else "no use was measured"
        yield finding("cpu", f"CPU size under {' or '.join(idle)}: {why}")
    if memory_mib(intervals) is None and current.reserved_bytes is not None:
        yield finding("memory", "memory size: no use was measured")
    if current.gpu and gpu(intervals, "cost") is None:
        yield finding(
            "gpu", "GPU size: it needs some use of an H200, or of an A100 or H100 named with its GB"
        )


def _steps(intervals: Intervals) -> Iterator[Step]:
    for model, percentile in PERCENTILES.items():
        if (cores := cpu_cores(intervals, model)) is not None:
            small = intervals.cpu_cores.max() < 1
            pick = "all are under one core, so the highest" if small else f"p{percentile}"
            text = f"Kruize adds use and throttling in {len(intervals.cpu_cores)} intervals; {pick}"
            yield Step(resource="cpu", model=model, text=f"{text} is {cores:.6g} cores.")
        if need := gpu_need(intervals, model):
            text = f"Kruize's p{percentile} is {need[0]:.1%} of compute and {need[1]:.1%} of memory"
            yield Step(resource="gpu", model=model, text=f"{text}; it takes the first profile with both.")
    if (mib := memory_mib(intervals)) is not None:
        peak, spike = intervals.memory_mib.max(), intervals.spike_mib.max(initial=0)
        yield Step(
            resource="memory",
            text=f"Kruize adds to the peak of {peak:,.1f} MiB the lesser of 20% and 1.05 times "
            f"the largest spike ({spike:,.1f} MiB, rounded up): {mib:,.1f} MiB.",
        )
