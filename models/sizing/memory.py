"""Host memory: the worst replica's peak working set plus headroom, as both request and limit.

They are equal because a pod that uses more than it requested is the first to be evicted.
"""

import math
from typing import NamedTuple

import numpy as np

from models.findings import FindingCode
from models.quantities import GIB, MIB, describe_bytes, format_bytes
from models.sizes import MODEL_NAMES, ModelName, Resource
from models.sizing.context import SizingContext
from models.sizing.entries import start_seen
from models.sizing.evidence import is_measured
from models.sizing.failures import OomKill
from models.sizing.growth import find_growth
from models.sizing.job_runs import NEXT_RUN_CUSHION_MIB, NEXT_RUN_HEADROOM
from models.sizing.policy import Policy
from models.sizing.runtime_settings import memory_floor
from models.sizing.statistics import percentile, ranked
from models.sizing.sums import Sum, larger, round_bytes
from models.usage.buckets import Metric

_LEAST_CUSHION_MIB = 32  # a shell, a probe or a log rotation
_CUSHION_FACTOR = 2  # the cushion is so many times the distance from typical use to the peak
_SMALL_SHARE, _SMALL_BYTES = 0.1, 64 * MIB  # a saving within either is not worth a restart
_NEXT_RUN_STEP_MIB = 16  # the usual steps would give back several percent of every run
_LEAST_INCREASE, _MOST_INCREASE = 128 * MIB, 32 * GIB  # for one OOM kill
_ALREADY_RAISED = 1.05  # a limit this far above the one that failed has been raised since
_MOSTLY_CACHE = 0.5  # RSS below this share of the working set


class Memory(NamedTuple):
    request: int | None
    limit: int | None


def size_memory(context: SizingContext, enough: bool, kill: OomKill | None) -> dict[ModelName, Memory]:
    current = Memory(
        context.workload.current.memory_request_bytes, context.workload.current.memory_limit_bytes
    )
    sizes = dict.fromkeys(MODEL_NAMES, current)
    used = context.history("memory").container.get(Metric.MEMORY_PEAK)
    if enough and is_measured(context, "memory", used):
        ordered = ranked(used)
        typical, peak = percentile(ordered, 50), float(ordered[-1])
        seen = f"peaked at {describe_bytes(peak)}, and is typically {describe_bytes(typical)}"
        context.add_step("memory", f"The working set of the worst replica {seen}.")
        wanted = {model: _target(context, model, context.policies[model], typical, peak) for model in sizes}
        wanted["performance"] = max(wanted.values())
        if not _is_cache_bound(context, peak, wanted["performance"], killed=kill is not None):
            find_growth(context, "memory", wanted["cost"])
            floor = memory_floor(context, peak, wanted["cost"], wanted["performance"])
            for model in sizes:
                size = _keep_or_change(context, model, current, wanted[model], peak)
                sizes[model] = size if size == current else _above_floor(current, size, floor)
    if kill and kill.failed_bytes:
        sizes = {model: _above_kill(context, model, size, kill) for model, size in sizes.items()}
    if (sizes["performance"].request or 0) < (sizes["cost"].request or 0):
        sizes["performance"] = sizes["cost"]
    if not context.sizes_only:
        _warn_of_lower_limit(context, current.limit, sizes["cost"].limit)
    return sizes


def _target(context: SizingContext, model: ModelName, policy: Policy, median: float, peak: float) -> int:
    """Returns the bytes that the policy asks for, rounded."""
    headroom, steady, median, peak = policy.memory_headroom, policy.steady_headroom, median / MIB, peak / MIB
    cushion = min(max(_CUSHION_FACTOR * (peak - median), _LEAST_CUSHION_MIB), policy.memory_cushion_mib)
    need = larger(
        Sum("MiB", (peak, "peak"), (peak * headroom, f"({headroom:.0%})"), (cushion, "cushion")),
        Sum("MiB", (median, "median"), (median * steady, f"({steady:.0%} for steady use)")),
    )
    rounded = round_bytes(need.total * MIB)
    if _is_for_next_run(context, model):
        share = max(headroom, NEXT_RUN_HEADROOM)
        extra = (peak * share, f"({share:.0%} for a run still to come)")
        need = Sum("MiB", (peak, "peak"), extra, (NEXT_RUN_CUSHION_MIB, "cushion"))
        rounded = math.ceil(need.total / _NEXT_RUN_STEP_MIB) * _NEXT_RUN_STEP_MIB * MIB
    if not context.sizes_only:
        context.add_step("memory", f"{need}, rounded up to {format_bytes(rounded)}.", model)
    return rounded


def _is_for_next_run(context: SizingContext, model: ModelName) -> bool:
    """Tells whether the size must cover a run still to come, which may be larger than any so far."""
    workload = context.workload
    repeats = workload.pool is not None or (
        workload.lifecycle == "batch" and context.timeline.runs > 1 and all(pod.run for pod in workload.pods)
    )
    return model == "performance" and repeats


def _is_cache_bound(context: SizingContext, peak: float, wanted: int, killed: bool) -> bool:
    """Tells whether memory is kept for being mostly file cache, which grows to fill any limit."""
    timeline, limit = context.history("memory"), context.workload.current.memory_limit_bytes
    rss = timeline.peak(Metric.RSS_PEAK)
    if rss is None or rss >= peak * _MOSTLY_CACHE or killed:
        return False
    usage = timeline.container
    if np.isnan(usage.get(Metric.RSS_PEAK)[np.nanargmax(usage.get(Metric.MEMORY_PEAK))]):
        return False
    bound = limit is not None and wanted > limit
    keeps: list[Resource] = ["memory"] if bound else []
    context.add_finding(
        FindingCode.MEMORY_CACHE,
        f"The working set peaked at {describe_bytes(peak)} but RSS at only {describe_bytes(rss)}; the rest "
        "is file cache or shared memory. It is neither raised for that nor cut to RSS: lower it in steps.",
        *keeps,
    )
    if bound:
        context.add_step("memory", "It stays as it is: most of the working set is cache.")
    return bound


def _keep_or_change(
    context: SizingContext, model: ModelName, current: Memory, wanted: int, peak: float
) -> Memory:
    now, blocker = context.workload.current.reserved_bytes, context.blocking_finding("memory")
    safe = wanted if _is_for_next_run(context, model) else (peak + wanted) / 2  # half of the headroom is left
    if "memory" in context.workload.autoscalers:
        reason = "an autoscaler works from it"
    elif now is not None and safe <= now <= wanted + max(wanted * _SMALL_SHARE, _SMALL_BYTES):
        reason = "it is safe, and the change is too small to be worth a restart"
    elif not blocker:
        return Memory(wanted, wanted)
    elif context.has(FindingCode.CRASH_LOOPING) if now is None else now >= wanted:
        reason = f"nothing shrinks with {blocker}"
    else:
        context.add_step(
            "memory", f"With {blocker} the request may rise, but no limit is added or lowered.", model
        )
        return Memory(wanted, current.limit and max(current.limit, wanted))
    context.add_step("memory", f"It stays as it is: {reason}.", model)
    return current


def _above_floor(current: Memory, size: Memory, floor: int) -> Memory:
    """Stops the request and limit from shrinking below the runtime's minimum, but never raises to it."""

    def kept(now: int | None, advised: int | None) -> int:
        near = now is not None and now <= floor * (1 + _SMALL_SHARE)
        return max(advised or 0, (now or 0) if near else floor)

    if floor <= (size.request or 0):
        return size
    reserved = current.limit if current.request is None else current.request
    request = size.request if reserved is None else kept(reserved, size.request)
    if size.limit is None or (current.limit is None and (request or 0) < floor):
        return Memory(request, None)
    return Memory(request, max(kept(current.limit, size.limit), request or 0))


def _above_kill(context: SizingContext, model: ModelName, size: Memory, kill: OomKill) -> Memory:
    failed, current = kill.failed_bytes or 0, context.workload.current
    if kill.limited and (current.memory_limit_bytes or 0) >= failed * _ALREADY_RAISED:
        context.add_step("memory", f"The limit has been raised since {describe_bytes(failed)} failed.", model)
        return size
    increase = min(max(failed * context.policies[model].failure_increase, _LEAST_INCREASE), _MOST_INCREASE)
    need = Sum("MiB", (failed / MIB, "when it was killed"), (increase / MIB, "increase"))
    floor = round_bytes(failed + increase)
    context.add_step("memory", f"At least {need}, rounded up to {format_bytes(floor)}.", model)
    request = max((size.limit if size.request is None else size.request) or 0, floor)
    # An owner who has since removed the limit has dealt with the kill; a size that is simply unknown has not.
    unlimited = size.limit is None and (not kill.limited or current.memory_request_bytes is not None)
    limit = None if unlimited else max(size.limit or 0, request)
    if "memory" in context.workload.autoscalers and current.reserved_bytes is not None:
        return Memory(current.reserved_bytes, limit)
    return Memory(request, limit)


def _warn_of_lower_limit(context: SizingContext, before: int | None, after: int | None) -> None:
    if after is None or (before is not None and after >= before) or context.has(FindingCode.OOM_KILLED):
        return
    workload, timeline = context.workload, context.history("memory")
    deployed = workload.target is not None or workload.current.reserved_bytes is not None
    if deployed and not start_seen(context.timeline):
        context.add_finding(
            FindingCode.NO_START_OBSERVED,
            "No container started in the window, so a peak at start-up, such as loading a model, may be "
            "missing. Use a window that holds a start, or watch the first restart.",
        )
    shared = workload.program.shared_memory_bytes
    own = timeline.peak(Metric.RSS_PEAK) or timeline.peak(Metric.MEMORY_PEAK) or 0
    if shared is not None and (shared == 0 or own + shared > after):
        room = f"may hold {describe_bytes(shared)}" if shared else "has no size limit"
        context.add_finding(
            FindingCode.SHARED_MEMORY,
            f"Its memory-backed volume, such as /dev/shm, {room} and counts against the memory limit. What "
            f"it held so far is covered; filling it could pass {describe_bytes(after)}.",
        )
