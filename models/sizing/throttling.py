"""A CPU limit that holds a container back. It hides CPU demand, and makes a starved GPU look oversized."""

import numpy as np
from numpy.typing import NDArray

from models.findings import FindingCode
from models.quantities import format_cores
from models.sizing.context import SizingContext
from models.sizing.statistics import highest, known
from models.usage.buckets import Metric, Usage

_THROTTLED = 0.25  # of CFS periods, where the usual Kubernetes alert fires
_AT_LIMIT = 0.95
_OFTEN = 0.25  # of running time; less is a start-up or a nightly task
_BUSY_GPU = 0.7  # a GPU as active as this is being fed


def throttled_buckets(usage: Usage, limit: float | None) -> NDArray[np.bool_]:
    held = usage.get(Metric.CPU_THROTTLED) >= _THROTTLED
    if limit:  # use well above the limit is from before that limit was set
        cores = usage.get(Metric.CPU_MEAN)
        held |= (cores >= limit * _AT_LIMIT) & (cores <= limit / _AT_LIMIT)
    return held


def find_throttling(context: SizingContext) -> float | None:
    """Returns the CPU limit that was hit. It is the one then in force, so raising it settles the matter."""
    timeline = context.history("cpu")
    usage = timeline.container
    hit, hit_limit = np.zeros(usage.length, dtype=bool), 0.0
    for pod in timeline.pods:
        limit = (pod.size or context.workload.current).cpu_limit_cores
        if not limit and Metric.CPU_THROTTLED not in pod.usage.series:
            continue
        cores = pod.usage.get(Metric.CPU_MEAN)
        held = throttled_buckets(pod.usage, limit)
        if held.any():
            offset = pod.usage.first_bucket - usage.first_bucket
            hit[offset : offset + len(held)] |= held
            hit_limit = max(hit_limit, limit or highest(cores[held]) or 0)
    if not hit_limit:
        return None
    share = int(hit.sum()) / max(int((timeline.running > 0).sum()), 1)
    if share < _OFTEN:
        return None
    seen = (
        f"A CPU limit of {format_cores(hit_limit)} held it back for {min(share, 1):.0%} of its running time"
    )
    gpu = known(timeline.busy[hit])
    if context.workload.current.gpu and len(gpu) and gpu.mean() < _BUSY_GPU:
        advice = "Give it more CPU first, then measure the GPU again."
        message = f"{seen}, while the GPU was {gpu.mean():.0%} active. {advice}"
        context.add_finding(FindingCode.CPU_STARVED, message, "gpu", "cpu")
    else:
        context.add_finding(FindingCode.CPU_THROTTLED, f"{seen}, so it wants more than was measured.", "cpu")
    return hit_limit
