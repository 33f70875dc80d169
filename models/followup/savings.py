"""The pod-hours that a workload held at a new size, and would have held at its earlier one."""

import math
from collections.abc import Sequence

import numpy as np

from models.followup.measures import Measures, mean_of
from models.size_changes import Baseline, ChangeSaving
from models.sizing.statistics import percentile, ranked
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric, Usage, Window, summed
from models.usage.workloads import PodUsage

_USUAL_REPLICAS = 95  # the percentile, which leaves out a rollout's surge
_SECONDS = Metric.RUNNING_SECONDS


def baseline_of(before: Measures) -> Baseline | None:
    """Sums up the time before a change; None if nothing ran in it."""
    running = before.timeline.running
    if not running.any():
        return None
    pods = math.ceil(percentile(ranked(running[running > 0]), _USUAL_REPLICAS) / BUCKET_SECONDS - 0.05)
    run_hours = mean_of([run.pod_hours for run in before.runs if run.finished]) if before.is_batch else None
    return Baseline(size=before.size, pods=max(pods, 1), run_hours=run_hours)


def saving_of(
    baseline: Baseline, after: Measures, beside: Sequence[PodUsage], span: Window
) -> ChangeSaving | None:
    """Counts the hours within `span`. `beside` are the workload's pods of other sizes."""
    hours = _of_runs(baseline, after, span) if after.is_batch else _of_service(baseline, after, beside, span)
    if hours is None:
        return None
    held, would_hold, unmeasured = (round(amount, 3) for amount in hours)
    return ChangeSaving(
        baseline=baseline.size, held_hours=held, baseline_hours=would_hold, unmeasured_hours=unmeasured
    )


def _of_service(
    baseline: Baseline, after: Measures, beside: Sequence[PodUsage], span: Window
) -> tuple[float, float, float] | None:
    """Counts a service's hours held, at the baseline, and unmeasured.

    A new pod saves only where it stands in for an old one. Beside it, or as an added replica, it is a cost.
    """
    if not after.pod_hours:
        return None
    buckets = span.first_bucket, span.last_bucket
    seen = (
        Usage(pod.usage.first_bucket, {_SECONDS: pod.usage.get(_SECONDS) * after.has_telemetry(pod)})
        for pod in after.timeline.pods
    )
    measured, every, old = (
        np.nan_to_num(summed(usages, _SECONDS).over(_SECONDS, *buckets))
        for usages in (seen, [after.timeline.container], (_held(pod, span) for pod in beside))
    )
    would_hold = np.minimum(measured, np.maximum(baseline.pods * BUCKET_SECONDS - old, 0))
    held, would, ran = (float(row.sum()) / HOUR_SECONDS for row in (measured, would_hold, every))
    return held, would, max(ran - held, 0)


def _held(pod: PodUsage, span: Window) -> Usage:
    """Returns when a pod held its requests. One that is still on its node has done so through any gap."""
    if not (pod.bound and pod.usage.length):
        return pod.usage
    first = pod.usage.first_bucket
    return Usage(first, {_SECONDS: np.full(max(span.last_bucket - first + 1, 0), float(BUCKET_SECONDS))})


def _of_runs(baseline: Baseline, after: Measures, span: Window) -> tuple[float, float, float] | None:
    """Counts the same hours for batch work. Only a finished run can save; a failed one is all cost."""
    ended = [
        run
        for run in after.runs
        if not run.running and span.first_bucket <= run.last_bucket <= span.last_bucket
    ]
    if baseline.run_hours is None or not ended:
        return None
    done = [run.pod_hours for run in ended if run.finished and run.measured]
    failed = sum(run.pod_hours for run in ended if not run.finished)
    would_hold = baseline.run_hours * len(done)
    # Shorter runs on a size that gives no more are smaller jobs, and would have been short before too.
    if not after.gives_more_than(baseline.size):
        would_hold = min(would_hold, sum(done))
    unmeasured = sum(run.pod_hours for run in ended if run.finished and not run.measured)
    return sum(done) + failed, would_hold, unmeasured
