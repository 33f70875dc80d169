"""Host memory: the worst replica's peak working set plus headroom, as both request and limit.

They are equal because a pod that uses more than it requested is the first to be evicted.
"""

from typing import NamedTuple

import numpy as np

from models.findings import FindingCode
from models.quantities import GIB, MIB, describe_bytes
from models.sizes import MODEL_NAMES, ModelName
from models.sizing.case import Case
from models.sizing.entries import start_seen
from models.sizing.evidence import is_measured
from models.sizing.failures import OomKill
from models.sizing.policy import Policy
from models.sizing.rounding import round_bytes
from models.sizing.statistics import percentile, ranked
from models.usage.buckets import Metric

_LEAST_CUSHION = 32 * MIB  # a shell, a probe or a log rotation
_SWINGS = 2  # the cushion is so many times the distance from typical use to the peak
_SMALL_SHARE, _SMALL_BYTES = 0.1, 64 * MIB  # a saving within either is not worth a restart
_LEAST_INCREASE, _MOST_INCREASE = 128 * MIB, 32 * GIB  # for one OOM kill
_ANSWERED = 1.05  # a limit this far above the one that failed has been raised since
_MOSTLY_CACHE = 0.5  # RSS below this share of the working set


class Memory(NamedTuple):
    request: int | None
    limit: int | None


def size_memory(case: Case, enough: bool, kill: OomKill | None) -> dict[ModelName, Memory]:
    current = Memory(case.workload.current.memory_request_bytes, case.workload.current.memory_limit_bytes)
    sizes = dict.fromkeys(MODEL_NAMES, current)
    used = case.history("memory").container.get(Metric.MEMORY_PEAK)
    if enough and is_measured(case, "memory", used):
        ordered = ranked(used)
        typical, peak = percentile(ordered, 50), float(ordered[-1])
        seen = f"peaked at {describe_bytes(peak)}, and is typically {describe_bytes(typical)}"
        case.step("memory", f"The working set of the worst replica {seen}.")
        wanted = {model: _wanted(case, model, each, typical, peak) for model, each in case.policies.items()}
        wanted["performance"] = max(wanted.values())
        if not _is_cache_bound(case, peak, wanted["performance"], killed=kill is not None):
            sizes = {model: _settle(case, model, current, wanted[model], peak) for model in sizes}
    if kill and kill.failed_bytes:
        sizes = {model: _above_kill(case, model, size, kill) for model, size in sizes.items()}
    if (sizes["performance"].request or 0) < (sizes["cost"].request or 0):
        sizes["performance"] = sizes["cost"]
    if not case.sizes_only:
        _warn_of_lower_limit(case, current.limit, sizes["cost"].limit)
    return sizes


def _wanted(case: Case, model: ModelName, policy: Policy, typical: float, peak: float) -> int:
    cushion = min(max(_SWINGS * (peak - typical), _LEAST_CUSHION), policy.memory_cushion_mib * MIB)
    level = peak * (1 + policy.memory_headroom) + cushion
    text = f"The peak, {policy.memory_headroom:.0%} more and a cushion of {describe_bytes(cushion)}"
    case.step("memory", f"{text} make {describe_bytes(level)}.", model)
    if (steady := typical * (1 + policy.steady_headroom)) > level:
        level = steady
        case.step(
            "memory", f"Use is steady, so it gets {policy.steady_headroom:.0%} over typical use.", model
        )
    rounded = round_bytes(level)
    case.step("memory", f"Rounded up: {describe_bytes(rounded)}.", model)
    return rounded


def _is_cache_bound(case: Case, peak: float, wanted: int, killed: bool) -> bool:
    """File cache grows to fill any limit, so following the working set up would never end."""
    timeline, limit = case.history("memory"), case.workload.current.memory_limit_bytes
    rss = timeline.peak(Metric.RSS_PEAK)
    if rss is None or rss >= peak * _MOSTLY_CACHE or killed:
        return False
    usage = timeline.container
    if np.isnan(usage.get(Metric.RSS_PEAK)[np.nanargmax(usage.get(Metric.MEMORY_PEAK))]):
        return False
    bound = limit is not None and wanted > limit
    case.find(
        FindingCode.MEMORY_CACHE,
        f"The working set peaked at {describe_bytes(peak)} but RSS at only {describe_bytes(rss)}; the rest "
        "is file cache or shared memory. It is neither raised for that nor cut to RSS: lower it in steps.",
        ("memory",) if bound else (),
    )
    if bound:
        case.step("memory", "It stays as it is: most of the working set is cache.")
    return bound


def _settle(case: Case, model: ModelName, current: Memory, wanted: int, peak: float) -> Memory:
    now, held_by = case.workload.current.reserved_bytes, case.held_by("memory")
    safe = (peak + wanted) / 2  # half of the headroom is left
    if "memory" in case.workload.autoscalers:
        reason = "an autoscaler works from it"
    elif now is not None and safe <= now <= wanted + max(wanted * _SMALL_SHARE, _SMALL_BYTES):
        reason = "it is safe, and the change is too small to be worth a restart"
    elif not held_by:
        return Memory(wanted, wanted)
    elif (now is None and case.has(FindingCode.CRASH_LOOPING)) or (now is not None and now >= wanted):
        reason = f"nothing shrinks with {held_by}"
    else:
        case.step("memory", f"With {held_by} the request may rise, but no limit is added or lowered.", model)
        return Memory(wanted, current.limit and max(current.limit, wanted))
    case.step("memory", f"It stays as it is: {reason}.", model)
    return current


def _above_kill(case: Case, model: ModelName, size: Memory, kill: OomKill) -> Memory:
    failed, current = kill.failed_bytes or 0, case.workload.current
    if kill.limited and (current.memory_limit_bytes or 0) >= failed * _ANSWERED:
        case.step("memory", f"The limit has been raised since {describe_bytes(failed)} failed.", model)
        return size
    increase = min(max(failed * case.policies[model].failure_increase, _LEAST_INCREASE), _MOST_INCREASE)
    floor = round_bytes(failed + increase)
    text = f"It was killed at {describe_bytes(failed)}, so it gets at least {describe_bytes(floor)}."
    case.step("memory", text, model)
    request = max((size.limit if size.request is None else size.request) or 0, floor)
    # An owner who has since removed the limit has answered the kill; a size that is simply unknown has not.
    unlimited = size.limit is None and (not kill.limited or current.memory_request_bytes is not None)
    limit = None if unlimited else max(size.limit or 0, request)
    if "memory" in case.workload.autoscalers and current.reserved_bytes is not None:
        return Memory(current.reserved_bytes, limit)
    return Memory(request, limit)


def _warn_of_lower_limit(case: Case, before: int | None, after: int | None) -> None:
    if after is None or (before is not None and after >= before) or case.has(FindingCode.OOM_KILLED):
        return
    workload, timeline = case.workload, case.history("memory")
    deployed = workload.target is not None or workload.current.reserved_bytes is not None
    if deployed and not start_seen(case.timeline):
        case.find(
            FindingCode.NO_START_OBSERVED,
            "No container started in the window, so a peak at start-up, such as loading a model, may be "
            "missing. Use a window that holds a start, or watch the first restart.",
        )
    shared = workload.program.shared_memory_bytes
    own = timeline.peak(Metric.RSS_PEAK) or timeline.peak(Metric.MEMORY_PEAK) or 0
    if shared is not None and (shared == 0 or own + shared > after):
        room = f"may hold {describe_bytes(shared)}" if shared else "has no size limit"
        case.find(
            FindingCode.SHARED_MEMORY,
            f"Its memory-backed volume, such as /dev/shm, {room} and counts against the memory limit. What "
            f"it held so far is covered; filling it could pass {describe_bytes(after)}.",
        )
