"""Divides one workload's history, and hides the later part from whatever sizes the earlier one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from models.samples.bucketing import pods_of
from models.samples.series import SampledWorkload, Trace, traces_within
from models.sizing.timeline import pod_within
from models.usage.buckets import BUCKET_SECONDS, DAY_SECONDS, HOUR_SECONDS, Window
from models.usage.workloads import Workload

# Two weeks show a weekly cycle twice, and one week tests every day of it.
_SIZED_SECONDS, _SCORED_SECONDS = 14 * DAY_SECONDS, 7 * DAY_SECONDS


@dataclass(frozen=True)
class Split:
    """Durations in seconds, counted from each workload's own first sample."""

    sized_seconds: float | None = None
    scored_seconds: float | None = None
    least_coverage: float = 0  # the share of each part in which the workload must have run

    @property
    def seconds(self) -> float:
        """How much history to ask a cluster for."""
        return (self.sized_seconds or _SIZED_SECONDS) + (self.scored_seconds or _SCORED_SECONDS)

    def describe(self) -> str:
        sized, scored = self.sized_seconds, self.scored_seconds
        if sized:
            later = f"the next {_length(scored)}" if scored else "the rest"
            return f"Each workload is sized on its first {_length(sized)} and scored on {later}."
        if scored:
            return f"Each workload is scored on its last {_length(scored)} and sized on all before that."
        return (
            "Each workload is sized on its first 14 days and scored on the next 7, "
            "or on its two halves if it has no more than 20 days."
        )


def _length(seconds: float) -> str:
    unit, name = (DAY_SECONDS, "day") if seconds % DAY_SECONDS == 0 else (HOUR_SECONDS, "hour")
    return name if seconds == unit else f"{seconds / unit:g} {name}s"


def parts_of(traces: Sequence[Trace], split: Split, *, on_grid: bool) -> tuple[Window, Window]:
    """Splits a history into its earlier and later part; with `on_grid`, only between two buckets."""
    # A window leaves out its start, so it begins just before the first sample.
    start = min(float(trace.samples.times[0]) for trace in traces) - 1
    end = max(float(trace.samples.times[-1]) for trace in traces)
    if on_grid:
        start = _grid_before(start)
    sized, scored = split.sized_seconds, split.scored_seconds
    if not sized and not scored and end - start > split.seconds - DAY_SECONDS:
        sized, scored = _SIZED_SECONDS, _SCORED_SECONDS
    cut = start + sized if sized else end - scored if scored else (start + end) / 2
    cut = min(max(_grid_before(cut) if on_grid else math.floor(cut), start), end)
    return Window(start, cut), Window(cut, min(cut + scored, end) if sized and scored else end)


def _grid_before(moment: float) -> float:
    return moment // BUCKET_SECONDS * BUCKET_SECONDS


def as_of(workload: Workload, earlier: Window) -> Workload:
    """Returns the workload without the use, changes, restarts and state that became known later."""
    changes = tuple(change for change in workload.changes if change.last_old_bucket < earlier.last_bucket)
    past = replace(workload, changes=changes, reading=None)
    if isinstance(past, SampledWorkload):
        return replace(past, pods=pods_of(past.traces, earlier), traces=traces_within(past.traces, earlier))
    cut = (pod_within(pod, earlier) for pod in workload.pods)
    pods = (replace(pod, restarts=0, waiting_reason=None, waiting_since=None, exit_code=None) for pod in cut)
    return replace(past, pods=tuple(pod for pod in pods if pod.usage.length))
