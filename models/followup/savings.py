"""The pod-hours held at a new size, and those that the same work took at the first. `costs` prices them."""

import math

import numpy as np

from models.followup.measures import Measures, mean_of
from models.size_changes import ChangeSaving
from models.sizing.statistics import percentile, ranked
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric, Usage, summed

_USUAL_REPLICAS = 95  # the percentile, which leaves out a rollout's surge


def saving_of(baseline: Measures, after: Measures) -> ChangeSaving | None:
    hours = _of_runs(baseline, after) if after.is_batch else _of_service(baseline, after)
    if hours is None:
        return None
    held, would_hold, unmeasured = (round(amount, 3) for amount in hours)
    return ChangeSaving(
        baseline=baseline.size, held_hours=held, baseline_hours=would_hold, unmeasured_hours=unmeasured
    )


def _of_service(baseline: Measures, after: Measures) -> tuple[float, float, float] | None:
    """Replicas beyond the earlier number are a cost of the change. Fewer are not its doing."""
    running = baseline.timeline.running
    if not (after.pod_hours and running.any()):
        return None
    replicas = math.ceil(percentile(ranked(running[running > 0]), _USUAL_REPLICAS) / BUCKET_SECONDS - 0.05)
    seen = (
        Usage(
            pod.usage.first_bucket,
            {Metric.RUNNING_SECONDS: pod.usage.get(Metric.RUNNING_SECONDS) * after.has_telemetry(pod)},
        )
        for pod in after.timeline.pods
    )
    seconds = summed(seen, Metric.RUNNING_SECONDS).get(Metric.RUNNING_SECONDS)
    held = float(seconds.sum()) / HOUR_SECONDS
    would_hold = float(np.minimum(seconds, max(replicas, 1) * BUCKET_SECONDS).sum()) / HOUR_SECONDS
    return held, would_hold, max(after.pod_hours - held, 0)


def _of_runs(baseline: Measures, after: Measures) -> tuple[float, float, float] | None:
    """Only a finished run stands for an earlier one, and a failed one is all cost."""
    usual = mean_of([run.pod_hours for run in baseline.runs if run.finished])
    ended = [run for run in after.runs if not run.running]
    if usual is None or not ended:
        return None
    done = [run.pod_hours for run in ended if run.finished and run.measured]
    failed = sum(run.pod_hours for run in ended if not run.finished)
    would_hold = usual * len(done)
    # Shorter runs on a size that gives no more are smaller jobs, and would have been short before too.
    if not after.gives_more_than(baseline):
        would_hold = min(would_hold, sum(done))
    return (
        sum(done) + failed,
        would_hold,
        sum(run.pod_hours for run in ended if run.finished and not run.measured),
    )
