"""Sizes CPU by a percentile, and finds a limit that holds a container back. A limit is only ever raised.

The request is what costs money. A limit costs nothing, and a lower one throttles bursts that are far
shorter than any scrape; yet a quota or a LimitRange may demand one, so it cannot be dropped either.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.findings import FindingCode
from models.quantities import format_cores
from models.sizes import MODEL_NAMES, ModelName
from models.sizing import runtime_settings
from models.sizing.context import SizingContext
from models.sizing.evidence import is_measured
from models.sizing.gpu.load import ACTIVE
from models.sizing.policy import Policy
from models.sizing.statistics import average, highest, known, percentile, ranked
from models.sizing.sums import Sum, larger, round_cores
from models.sizing.timeline import Timeline
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Array, Metric, Usage

_MILLICORE = 0.001  # below this a service is idle
_WAITING = 0.05  # of its busiest 15 minutes: a notebook or a job below this is waiting, not working
_ROUNDING_SLACK = 0.01  # with no headroom asked for, the last percent is not worth a step of rounding
_RECENT_BUCKETS = 3 * DAY_SECONDS // BUCKET_SECONDS  # reaches back over a weekend
_SMALL_SHARE, _SMALL_CORES = 0.1, 0.025  # a change within either is not worth a restart
_ALREADY_RAISED = 1.1  # a limit this far above the one that was hit has been raised since
_THROTTLED = 0.25  # of CFS periods, where the usual Kubernetes alert fires
_AT_LIMIT = 0.95
_OFTEN = 0.25  # of running time; less is a start-up or a nightly task
_BUSY_GPU = 0.7  # a GPU as active as this is being fed


class Cpu(NamedTuple):
    request: float | None
    limit: float | None


@dataclass(frozen=True)
class _CpuLoad:
    active: Array  # ranked, as are the next two
    recent: Array
    with_gpu: Array
    mean: float
    peak: float


def size_cpu(context: SizingContext, enough: bool, hit_limit: float | None) -> dict[ModelName, Cpu]:
    """Sizes each model's CPU request and limit. `hit_limit` is the limit that throttled it, if any."""
    current = Cpu(context.workload.current.cpu_request_cores, context.workload.current.cpu_limit_cores)
    timeline = context.history("cpu")
    cores = timeline.container.series.get(Metric.CPU_MEAN)
    cores = timeline.container.get(Metric.CPU_PEAK) if cores is None else cores
    if not enough or not is_measured(context, "cpu", cores):
        return dict.fromkeys(MODEL_NAMES, current)
    load = _load(timeline, cores, waits=context.workload.lifecycle != "service")
    context.add_step("cpu", f"The busiest replica's mean is {load.mean:.3f} cores, its peak {load.peak:.3f}.")
    sizes: dict[ModelName, Cpu] = {}
    wanted = {model: _target(context, model, policy, load) for model, policy in context.policies.items()}
    most = wanted["performance"] = max(wanted.values())
    counted = runtime_settings.counts_from_cpu_request(context, most)
    if counted:
        context.add_step("cpu", "The request stays as it is: the program counts its CPUs from it.")
    floor = 0 if counted else runtime_settings.cpu_floor(context, wanted["cost"], most)
    for model in MODEL_NAMES:
        size = current if counted else _keep_or_change(context, model, current, max(wanted[model], floor))
        sizes[model] = _above_throttling_limit(context, model, size, hit_limit) if hit_limit else size
    if (sizes["performance"].request or 0) < (sizes["cost"].request or 0):
        sizes["performance"] = sizes["cost"]
    return sizes


def _load(timeline: Timeline, cores: Array, waits: bool) -> _CpuLoad:
    measured = ranked(cores)
    idle = max(_MILLICORE, measured[-1] * _WAITING if waits else 0)
    active = measured[np.searchsorted(measured, idle) :]
    with_gpu = active[:0]
    if timeline.devices:
        working = timeline.busy >= ACTIVE
        with_gpu = measured if working.all() else ranked(cores[working])
    peak = max(timeline.peak(Metric.CPU_PEAK) or 0, float(measured[-1]))
    # Less than an hour of activity is a start-up, not a way of working.
    return _CpuLoad(
        active if len(active) >= 4 else measured,
        ranked(cores[-_RECENT_BUCKETS:]) if len(cores) > _RECENT_BUCKETS else active[:0],
        with_gpu if len(with_gpu) >= 4 else active[:0],
        average(measured),
        peak,
    )


def _target(context: SizingContext, model: ModelName, policy: Policy, load: _CpuLoad) -> float:
    """Returns the request that the policy asks for, rounded."""
    rank, headroom, steady = policy.cpu_percentile, policy.cpu_headroom, policy.steady_headroom
    level, label = percentile(load.active, rank), f"at p{rank:g} of its active time"
    for values, its_rank, when in (
        (load.recent, policy.cpu_recent_percentile, "of its last three days"),
        (load.with_gpu, rank, "while its GPU was active"),
    ):
        if len(values) and (higher := percentile(values, its_rank)) > level + _MILLICORE:
            level, label = higher, f"at p{its_rank:g} {when}"
    margin = min(level * headroom, load.peak - level), f"({headroom:.0%}, but not past the peak)"
    slack = -level * _ROUNDING_SLACK, f"({_ROUNDING_SLACK:.0%} not worth rounding up for)"
    need = larger(
        Sum("cores", (level, label), margin if headroom else slack),
        Sum("cores", (load.mean, "mean"), (load.mean * steady, f"({steady:.0%} for a steady load)")),
    )
    rounded = round_cores(need.total, context.workload.whole_cores)
    if not context.sizes_only:
        unit = ", since this kind counts whole cores" if context.workload.whole_cores else ""
        context.add_step("cpu", f"{need}, rounded up to {format_cores(rounded)}{unit}.", model)
    return rounded


def _keep_or_change(context: SizingContext, model: ModelName, current: Cpu, wanted: float) -> Cpu:
    now = context.workload.current.reserved_cores
    blocker = context.blocking_finding("cpu")
    if "cpu" in context.workload.autoscalers:
        reason = "an autoscaler works from it"
    elif now is not None and abs(now - wanted) <= max(wanted * _SMALL_SHARE, _SMALL_CORES) + 1e-9:
        reason = "the change is too small to be worth a restart"
    elif context.has(FindingCode.CRASH_LOOPING) if now is None else blocker and wanted < now:
        reason = f"nothing shrinks with {blocker}"
    else:
        if current.limit is None or current.limit >= wanted:
            return Cpu(wanted, current.limit)
        context.add_step("cpu", "The limit rises with the request, which may not be above it.", model)
        return Cpu(wanted, wanted)
    context.add_step("cpu", f"The request stays as it is: {reason}.", model)
    return current


def _above_throttling_limit(context: SizingContext, model: ModelName, size: Cpu, hit_limit: float) -> Cpu:
    current, whole = context.workload.current, context.workload.whole_cores
    if current.cpu_limit_cores is not None and current.cpu_limit_cores >= hit_limit * _ALREADY_RAISED:
        context.add_step(
            "cpu", f"The limit has been raised since {format_cores(hit_limit)} held it back.", model
        )
        return size
    increase = context.policies[model].failure_increase
    request = size.limit if size.request is None else size.request
    if "cpu" not in context.workload.autoscalers:
        # A request that was far below the limit may be so on purpose, unless a GPU is waiting for it.
        used = min(hit_limit, context.timeline.peak(Metric.CPU_MEAN) or 0)
        base = hit_limit if context.has(FindingCode.CPU_STARVED) else used
        request = max(request or 0, round_cores(base * (1 + increase), whole))
    limit = size.limit and max(round_cores(hit_limit * (1 + 2 * increase), whole), request or 0)
    limited = f" and the limit to {format_cores(limit)}" if limit else ""
    cause = f"Demand is hidden behind the limit of {format_cores(hit_limit)}"
    context.add_step("cpu", f"{cause}, so the request goes to {format_cores(request or 0)}{limited}.", model)
    return Cpu(request, limit)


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
