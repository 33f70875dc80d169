"""CPU: a percentile for the request. A limit is never added, removed or lowered, only raised.

The request is what costs money. A limit costs nothing, and a lower one throttles bursts that are far
shorter than any scrape; yet a quota or a LimitRange may demand one, so it cannot be dropped either.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from models.findings import FindingCode
from models.quantities import format_cores
from models.sizes import MODEL_NAMES, ModelName
from models.sizing.case import Case
from models.sizing.evidence import is_measured
from models.sizing.gpu.demand import ACTIVE
from models.sizing.policy import Policy
from models.sizing.rounding import round_cores
from models.sizing.statistics import average, percentile, ranked
from models.sizing.timeline import Timeline
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, Array, Metric

_MILLICORE = 0.001  # below this a service is idle
_WAITING = 0.05  # of its busiest 15 minutes: a notebook or a job below this is waiting, not working
_FORGIVEN = 0.01  # with no headroom asked for, the last percent is not worth a step of rounding
_RECENT_BUCKETS = 3 * DAY_SECONDS // BUCKET_SECONDS  # reaches back over a weekend
_SMALL_SHARE, _SMALL_CORES = 0.1, 0.025  # a change within either is not worth a restart
_ANSWERED = 1.1  # a limit this far above the one that was hit has been raised since


class Cpu(NamedTuple):
    request: float | None
    limit: float | None


@dataclass(frozen=True)
class _Load:
    active: Array  # ranked, as are the next two
    recent: Array
    with_gpu: Array
    mean: float
    peak: float


def size_cpu(case: Case, enough: bool, ceiling: float | None) -> dict[ModelName, Cpu]:
    """`ceiling` is the limit that throttled it, if one did."""
    current = Cpu(case.workload.current.cpu_request_cores, case.workload.current.cpu_limit_cores)
    timeline = case.history("cpu")
    cores = timeline.container.series.get(Metric.CPU_MEAN)
    cores = timeline.container.get(Metric.CPU_PEAK) if cores is None else cores
    if not enough or not is_measured(case, "cpu", cores):
        return dict.fromkeys(MODEL_NAMES, current)
    load = _load(timeline, cores, waits=case.workload.lifecycle != "service")
    case.step(
        "cpu", f"The busiest replica used {load.mean:.3f} cores on average and {load.peak:.3f} at most."
    )
    sizes: dict[ModelName, Cpu] = {}
    wanted = 0.0
    for model, policy in case.policies.items():  # cost comes first, and is the floor of performance
        wanted = max(wanted, _wanted(case, model, policy, load))
        size = _settle(case, model, current, wanted)
        sizes[model] = _above_ceiling(case, model, size, ceiling) if ceiling else size
    if (sizes["performance"].request or 0) < (sizes["cost"].request or 0):
        sizes["performance"] = sizes["cost"]
    return sizes


def _load(timeline: Timeline, cores: Array, waits: bool) -> _Load:
    measured = ranked(cores)
    idle = max(_MILLICORE, measured[-1] * _WAITING if waits else 0)
    active = measured[np.searchsorted(measured, idle) :]
    with_gpu = active[:0]
    if timeline.devices:
        working = timeline.busy >= ACTIVE
        with_gpu = measured if working.all() else ranked(cores[working])
    peak = max(timeline.peak(Metric.CPU_PEAK) or 0, float(measured[-1]))
    # Less than an hour of activity is a start-up, not a way of working.
    return _Load(
        active if len(active) >= 4 else measured,
        ranked(cores[-_RECENT_BUCKETS:]) if len(cores) > _RECENT_BUCKETS else active[:0],
        with_gpu if len(with_gpu) >= 4 else active[:0],
        average(measured),
        peak,
    )


def _wanted(case: Case, model: ModelName, policy: Policy, load: _Load) -> float:
    rank = policy.cpu_percentile
    level = percentile(load.active, rank)
    case.step("cpu", f"Percentile {rank:g} of its active time is {level:.3f} cores.", model)
    for values, its_rank, when in (
        (load.recent, policy.cpu_recent_percentile, "Over its last three days"),
        (load.with_gpu, rank, "While its GPU was active"),
    ):
        if len(values) and (higher := percentile(values, its_rank)) > level + _MILLICORE:
            level = higher
            case.step("cpu", f"{when}, percentile {its_rank:g} is higher: {level:.3f}.", model)
    if not policy.cpu_headroom:
        level *= 1 - _FORGIVEN
    elif level < load.peak:
        level = min(level * (1 + policy.cpu_headroom), load.peak)
        case.step("cpu", f"Adding {policy.cpu_headroom:.0%}, up to the peak, gives {level:.3f}.", model)
    if (steady := load.mean * (1 + policy.steady_headroom)) > level:
        level = steady
        case.step("cpu", f"The load is steady, so it gets {policy.steady_headroom:.0%} over its mean.", model)
    rounded = round_cores(level, case.workload.whole_cores)
    unit = " to whole cores, which this kind counts in" if case.workload.whole_cores else ""
    case.step("cpu", f"Rounded{unit}: {format_cores(rounded)}.", model)
    return rounded


def _settle(case: Case, model: ModelName, current: Cpu, wanted: float) -> Cpu:
    now = case.workload.current.reserved_cores
    held_by = case.held_by("cpu")
    if "cpu" in case.workload.autoscalers:
        reason = "an autoscaler works from it"
    elif now is not None and abs(now - wanted) <= max(wanted * _SMALL_SHARE, _SMALL_CORES) + 1e-9:
        reason = "the change is too small to be worth a restart"
    elif (held_by and now is not None and wanted < now) or (
        now is None and case.has(FindingCode.CRASH_LOOPING)
    ):
        reason = f"nothing shrinks with {held_by}"
    else:
        if current.limit is None or current.limit >= wanted:
            return Cpu(wanted, current.limit)
        case.step("cpu", "The limit rises with the request, which may not be above it.", model)
        return Cpu(wanted, wanted)
    case.step("cpu", f"The request stays as it is: {reason}.", model)
    return current


def _above_ceiling(case: Case, model: ModelName, size: Cpu, ceiling: float) -> Cpu:
    current, whole = case.workload.current, case.workload.whole_cores
    if current.cpu_limit_cores is not None and current.cpu_limit_cores >= ceiling * _ANSWERED:
        case.step("cpu", f"The limit has been raised since {format_cores(ceiling)} held it back.", model)
        return size
    increase = case.policies[model].failure_increase
    request = size.limit if size.request is None else size.request
    if "cpu" not in case.workload.autoscalers:
        # A request that was far below the limit may be so on purpose, unless a GPU is waiting for it.
        base = (
            ceiling
            if case.has(FindingCode.CPU_STARVED)
            else min(ceiling, case.timeline.peak(Metric.CPU_MEAN) or 0)
        )
        request = max(request or 0, round_cores(base * (1 + increase), whole))
    limit = size.limit and max(round_cores(ceiling * (1 + 2 * increase), whole), request or 0)
    limited = f" and the limit to {format_cores(limit)}" if limit else ""
    case.step(
        "cpu",
        f"Demand is hidden behind the limit of {format_cores(ceiling)}, so the request goes to "
        f"{format_cores(request or 0)}{limited}.",
        model,
    )
    return Cpu(request, limit)
