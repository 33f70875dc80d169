"""Crash loops, OOM kills, and pods that hold their requests while they wait to start.

A container that keeps dying looks small, and a limit hides what it wanted.
"""

from dataclasses import dataclass

import numpy as np

from models.findings import FindingCode
from models.kube.harm import LOOP_REASONS
from models.quantities import GIB, MIB, describe_bytes
from models.sizes import RESOURCES
from models.sizing.context import SizingContext
from models.sizing.statistics import highest, total
from models.sizing.timeline import bucket_end
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Metric, Window
from models.usage.workloads import PodUsage
from models.wording import counted, duration

_DAY_BUCKETS = DAY_SECONDS // BUCKET_SECONDS
_LOOP_RESTARTS = 3
_STOPPED_FROM_OUTSIDE = (0, 130, 137, 143)  # how pods end in a rollout or a preemption
_KILLED = 137
_AT_LIMIT = 0.95  # a scrape seldom catches the very top
_EXIT_MEANINGS = {126: "the command cannot be executed", 127: "the command was not found", 137: "killed"}


@dataclass(frozen=True)
class OomKill:
    failed_bytes: float | None
    """The highest limit that failed or, with no limit, the most that it held. None if neither is known."""
    limited: bool


def is_real_limit(size_bytes: float) -> bool:
    """Tells a real memory limit from the 8 EiB that a cgroup with no limit can report."""
    return MIB <= size_bytes <= 64 * 1024 * GIB


def find_crash_loop(context: SizingContext) -> None:
    # A pod that dies at once may have no sample, and so no place on the timeline.
    pods = (*context.timeline.pods, *(pod for pod in context.workload.pods if not pod.usage.length))
    # A bad release that was replaced more than a day ago is over.
    since = context.timeline.container.last_bucket - _DAY_BUCKETS
    recent = (pod for pod in pods if not pod.usage.length or pod.usage.last_bucket > since)
    looping = [pod for pod in recent if _is_looping(pod, since)]
    if looping:
        worst = max(looping, key=_restarts)
        seen = f"Pod {worst.pod} keeps failing"
        seen += f" ({counted(_restarts(worst), 'restart')})" if _restarts(worst) else ""
    elif failed := _failed_runs(pods):
        worst, seen = failed[-1], f"Its last {counted(len(failed), 'pod')} failed"
    else:
        return
    if worst.exit_code:
        meaning = _EXIT_MEANINGS.get(worst.exit_code)
        seen += f", with exit code {worst.exit_code}" + (f": {meaning}" if meaning else "")
    advice = "Low use here is not low need, so nothing shrinks. Read the container's last log and fix it."
    if (gpu := context.workload.current.gpu) and (gpu.profile or gpu.scheduler):
        advice += (
            f" If CUDA is out of memory there, its {'slice' if gpu.profile else 'fraction'} is too small."
        )
    context.add_finding(FindingCode.CRASH_LOOPING, f"{seen}. {advice}", *RESOURCES)


def find_oom_kill(context: SizingContext) -> OomKill | None:
    """Finds OOM kills, with the limit then in force and not today's, so one kill gives one increase."""
    timeline = context.history("memory")
    limit = timeline.peak(Metric.OOM_LIMIT)
    if limit is None:
        return _find_probable_kill(context)
    limit = limit if is_real_limit(limit) else 0
    kills = sum(map(oom_kills, timeline.pods))
    where = f"at a limit of {describe_bytes(limit)}" if limit else "with no known limit"
    context.add_finding(
        FindingCode.OOM_KILLED,
        f"Killed for lack of memory {'once' if kills == 1 else f'{kills} times'}, {where}. What it needs is "
        "unknown, so memory above that is only a lower bound, and nothing shrinks.",
        *RESOURCES,
    )
    return OomKill(limit or timeline.peak(Metric.MEMORY_PEAK), limited=limit > 0)


def _find_probable_kill(context: SizingContext) -> OomKill | None:
    """Finds an OOM kill reported only as `Error`, as it is for a child process or under some runtimes."""
    limits = []
    for pod in context.history("memory").pods:
        limit = (pod.size or context.workload.current).memory_limit_bytes
        if limit and probably_oom_killed(pod, limit, context.workload.lifecycle == "batch"):
            limits.append(limit)
    if not limits:
        _find_unexplained_kill(context)
        return None
    context.add_finding(
        FindingCode.OOM_KILLED,
        f"Probably killed for lack of memory: it ended with exit code {_KILLED}, and its working set reached "
        f"the limit of {describe_bytes(max(limits))}. Memory above that is a lower bound; nothing shrinks.",
        *RESOURCES,
    )
    return OomKill(max(limits), limited=True)


def probably_oom_killed(pod: PodUsage, limit: int | None, batch: bool) -> bool:
    """Tells whether it ended with 137 at its limit. A service must have restarted, or it was a rollout."""
    if not (limit and pod.exit_code == _KILLED and (_restarts(pod) or batch)):
        return False
    return (highest(pod.usage.series.get(Metric.MEMORY_PEAK)) or 0) >= limit * _AT_LIMIT


def _find_unexplained_kill(context: SizingContext) -> None:
    """Keeps memory after any other exit code 137: a failed probe, or a peak too quick for a scrape."""
    if killed := [
        pod for pod in context.history("memory").pods if pod.exit_code == _KILLED and _restarts(pod)
    ]:
        context.add_finding(
            FindingCode.KILLED,
            f"Pod {killed[-1].pod} restarted after exit code {_KILLED}. That may be a failed probe, or a "
            "peak in memory between two scrapes, so memory does not shrink. Its events say which.",
            "memory",
        )


def oom_kills(pod: PodUsage) -> int:
    """Counts a pod's OOM kills. Marks in two adjacent buckets are one kill, unless both have a restart."""
    if Metric.OOM_LIMIT not in pod.usage.series:
        return 0
    marked = pod.usage.get(Metric.OOM_LIMIT) >= 0
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    restarted = pod.usage.get(Metric.RESTARTS) > 0
    return sum(
        max(int(after - first + 1) // 2, int(restarted[first:after].sum()))
        for first, after in zip(edges[::2], edges[1::2], strict=True)
    )


def ended_in_error(pod: PodUsage) -> bool:
    return pod.failed if pod.exit_code is None else pod.exit_code not in _STOPPED_FROM_OUTSIDE


def _restarts(pod: PodUsage) -> float:
    return max(pod.restarts, total(pod.usage, Metric.RESTARTS))


def _is_looping(pod: PodUsage, since: int) -> bool:
    if pod.waiting_reason in LOOP_REASONS:
        return True
    if _restarts(pod) < _LOOP_RESTARTS:
        return False
    last_day = pod.usage.between(since + 1, pod.usage.last_bucket)
    if total(last_day, Metric.RESTARTS) >= _LOOP_RESTARTS:
        return True
    # A count over the pod's whole life says nothing of a pod that has been healthy for months.
    counts = pod.exit_code not in (None, 0) and not highest(pod.usage.series.get(Metric.RESTARTS))
    restarts = pod.restarts if counts else total(pod.usage, Metric.RESTARTS)
    hours = total(pod.usage, Metric.RUNNING_SECONDS) / HOUR_SECONDS
    return restarts >= _LOOP_RESTARTS and restarts >= hours / 2


def _failed_runs(pods: tuple[PodUsage, ...]) -> list[PodUsage]:
    """Returns the newest pods if they all failed, as a Job replaces a pod instead of restarting it."""
    newest = sorted(pods, key=lambda pod: pod.usage.last_bucket)[-_LOOP_RESTARTS:]
    ended = [pod for pod in newest if ended_in_error(pod) and not pod.restarts]
    never_started = bool(ended) and all(pod.exit_code in (126, 127) for pod in newest)
    return ended if never_started or len(ended) == _LOOP_RESTARTS else []


def waiting_seconds(pod: PodUsage, window: Window) -> float:
    """Returns the time for which a pod waited: in its present wait, and in buckets with a restart.

    A back-off is five minutes at most, so a crash loop has a restart in every bucket.
    """
    if pod.waiting_since is None and Metric.RESTARTS not in pod.usage.series:
        return 0.0
    since = window.end if pod.waiting_since is None else min(max(pod.waiting_since, window.start), window.end)
    usage, seconds = pod.usage.within(window), window.end - since
    if seconds:
        seconds = max(seconds - total(usage.within(Window(since, window.end)), Metric.RUNNING_SECONDS), 0)
    restarted = np.flatnonzero(usage.get(Metric.RESTARTS) > 0)
    ends = bucket_end(usage.first_bucket) + restarted * BUCKET_SECONDS
    lengths = np.minimum(ends, since) - np.maximum(ends - BUCKET_SECONDS, window.start)
    ran = np.fmax(usage.get(Metric.RUNNING_SECONDS)[restarted], 0)
    return seconds + float(np.maximum(lengths - ran, 0).sum())


def find_waiting_gpu(context: SizingContext) -> None:
    """Names a pod that has held a GPU for an hour without running. A crash loop has its own finding."""
    if context.workload.current.gpu is None or context.has(FindingCode.CRASH_LOOPING):
        return
    for pod in context.workload.pods:
        if pod.waiting_since and (seconds := waiting_seconds(pod, context.timeline.window)) >= HOUR_SECONDS:
            context.add_finding(
                FindingCode.NOT_RUNNING,
                f"Pod {pod.pod} has held its GPU for {duration(seconds)} without running, and waits with "
                f"{pod.waiting_reason or 'no reason given'}. Read its events, then fix it or delete it.",
            )
            return
