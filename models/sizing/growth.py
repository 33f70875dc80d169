"""Memory that is still climbing. Its peak so far is only where the window happened to end.

The thresholds were chosen on synthetic shapes, not fitted.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from models.findings import FindingCode
from models.quantities import MIB, describe_bytes
from models.sizing.context import SizingContext
from models.sizing.statistics import highest, percentile, ranked
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Array, Metric
from models.wording import duration

_PARTS = 4
_RECENT_BUCKETS = 2 * DAY_SECONDS // BUCKET_SECONDS  # in four parts, a daily cycle does not rise throughout
_HORIZON_SECONDS = 14 * DAY_SECONDS  # arbitrary: time for a later report to be read
_LEAST_RISE, _LEAST_RISE_BYTES = 0.05, 32 * MIB  # less is noise
_STILL_RISING = 1 / 3  # of the mean rise from part to part; less is levelling off
_AT_PEAK = 0.98  # below a peak that was seen before, growth is only a new pod warming up
# A GPU allocator's cache grows for hours as it meets new shapes, and then stops.
_LEAST_SECONDS = {"memory": HOUR_SECONDS, "gpu": DAY_SECONDS}


class _Climb(NamedTuple):
    start: float
    end: float
    seconds: float
    per_second: float


def find_growth(context: SizingContext, resource: Literal["memory", "gpu"], need_bytes: float) -> None:
    """Keeps memory or the GPU if a running pod, at its present rate, would soon pass what it is to get."""
    timeline = context.history("memory" if resource == "memory" else "gpu memory")
    metric, scale = (Metric.MEMORY_PEAK, 1) if resource == "memory" else (Metric.GPU_MEMORY_PEAK, MIB)
    peak = timeline.peak(metric) or 0
    for pod in timeline.running_pods:
        for usage in [pod.usage] if resource == "memory" else [gpu.usage for gpu in pod.devices]:
            values = usage.get(metric)
            if (highest(values[-_PARTS:]) or 0) < peak * _AT_PEAK:
                continue
            climb = _steepest((values * scale, values[-_RECENT_BUCKETS:] * scale), _LEAST_SECONDS[resource])
            if climb and (left := (need_bytes - climb.end) / climb.per_second) < _HORIZON_SECONDS:
                what = f"{'Memory' if resource == 'memory' else 'GPU memory'} in pod {pod.pod}"
                context.add_finding(FindingCode.MEMORY_GROWING, _describe(what, climb, left), resource)
                return


def _describe(what: str, climb: _Climb, seconds_left: float) -> str:
    start, end, daily = map(describe_bytes, (climb.start, climb.end, climb.per_second * DAY_SECONDS))
    return (
        f"{what} rose from {start} to {end} in {duration(climb.seconds)}, and is still rising by {daily} a "
        f"day. A size from its peak would last {duration(max(seconds_left, 0))}, so it does not shrink. "
        "Look for a leak, or run again when it has levelled off."
    )


def _steepest(spans: Iterable[Array], least_seconds: float) -> _Climb | None:
    climbs = (_climb(values) for values in spans if len(values) * BUCKET_SECONDS >= least_seconds)
    return max(filter(None, climbs), key=lambda climb: climb.per_second, default=None)


def _climb(values: Array) -> _Climb | None:
    """Finds a climb: the median of each quarter of the values is above the last. One step is no climb."""
    length = len(values) // _PARTS
    parts = [ranked(part) for part in values[-length * _PARTS :].reshape(_PARTS, length)]
    if not all(len(part) for part in parts):
        return None
    rises = np.diff([percentile(part, 50) for part in parts])
    rise, end = float(rises.sum()), float(parts[-1][-1])
    if rise < max(end * _LEAST_RISE, _LEAST_RISE_BYTES) or rises.min() <= 0:
        return None
    if rises[-1] < rise / len(rises) * _STILL_RISING:
        return None
    per_second = float(rises[-1]) / (length * BUCKET_SECONDS)
    return _Climb(float(parts[0][0]), end, len(values) * BUCKET_SECONDS, per_second)
