"""What was measured of a workload over one period at one size."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from models.devices.catalog import Catalog, GpuModel
from models.followup.amounts import cut_resources
from models.sizes import Resource, Size
from models.sizing.failures import ended_in_error, oom_kills, probably_oom_killed
from models.sizing.job_runs import finished_runs, pods_by_run
from models.sizing.statistics import known, total
from models.sizing.timeline import Timeline, card_of, mean_activity, on_grid, timeline_of
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Array, Metric, Window
from models.usage.workloads import PodUsage, Workload

BUCKET_HOURS = BUCKET_SECONDS / HOUR_SECONDS
_MEASURED = 0.8  # of a run's buckets


class JobRun(NamedTuple):
    hours: float  # of its longest pod
    pod_hours: float  # of all its pods, with those that failed
    finished: bool  # it ended without failing
    running: bool
    measured: bool
    last_bucket: int


@dataclass(frozen=True)
class Measures:
    workload: Workload
    size: Size
    pods: tuple[PodUsage, ...]
    window: Window
    catalog: Catalog

    def until(self, end: float) -> "Measures":
        """Returns the measures up to an epoch second, without how any pod ended after that."""
        window = Window(self.window.start, end)
        pods = (
            pod
            if pod.usage.last_bucket <= window.last_bucket
            else replace(pod, restarts=0, waiting_reason=None, exit_code=None, failed=False, ended=False)
            for pod in self.pods
            if pod.usage.length
        )
        return replace(self, pods=tuple(pods), window=window)

    @cached_property
    def timeline(self) -> Timeline:
        return timeline_of(replace(self.workload, pods=self.pods), self.window)

    @cached_property
    def card(self) -> GpuModel | None:
        return card_of(self.timeline, self.catalog)[1]

    @property
    def is_batch(self) -> bool:
        return self.workload.lifecycle == "batch"

    @property
    def pod_hours(self) -> float:
        return self.timeline.running_seconds / HOUR_SECONDS

    def gives_more_than(self, other: Size) -> bool:
        """Tells whether it has more GPU or CPU, and so may be faster."""
        return bool({"gpu", "cpu"}.intersection(cut_resources(self.size, other, self.card)))

    def series(self, metric: Metric) -> Array:
        """Returns the worst replica's value in each bucket where there is one."""
        return known(self.timeline.container.get(metric))

    @property
    def gpu_activity(self) -> Array:
        """The busiest replica's activity where it is known. A shared card's says nothing of one pod."""
        return np.empty(0) if any(gpu.shared for gpu in self.timeline.devices) else known(self.timeline.busy)

    def hours_measured(self, resource: Resource) -> float:
        """Counts the hours with samples of the resource, on the clock and not summed over replicas."""
        if resource == "gpu" and self.size.gpu:
            share, seen = self.size.gpu.scheduler and self.size.gpu.share, self.gpu_activity
            if share and not share.compute_percent and not any(gpu.shared for gpu in self.timeline.devices):
                seen = known(self.timeline.gpu.get(Metric.GPU_MEMORY_PEAK))  # all that such a fraction limits
            return len(seen) * BUCKET_HOURS
        return (
            len(self.series(Metric.MEMORY_PEAK if resource == "memory" else Metric.CPU_MEAN)) * BUCKET_HOURS
        )

    def has_telemetry(self, pod: PodUsage) -> Array:
        """Returns 1 for each bucket in which the pod's GPU was seen or, if it has none, its container."""
        rows = [on_grid(mean_activity(held.usage), held.usage, pod.usage) for held in pod.devices]
        if self.size.gpu is None:
            rows = [pod.usage.get(Metric.MEMORY_PEAK), pod.usage.get(Metric.CPU_MEAN)]
        seen = np.zeros(pod.usage.length)
        for row in rows:
            seen[~np.isnan(row)] = 1
        return seen

    @cached_property
    def all_pods(self) -> tuple[PodUsage, ...]:
        """Lists the period's pods, including those that never ran for long enough to be sampled."""
        return (*self.timeline.pods, *(pod for pod in self.pods if not pod.usage.length))

    @property
    def oom_kills(self) -> int:
        return sum(
            oom_kills(pod) or probably_oom_killed(pod, self.size.memory_limit_bytes, self.is_batch)
            for pod in self.all_pods
        )

    @property
    def restarts(self) -> int:
        counts = (
            total(pod.usage, Metric.RESTARTS) if pod.usage.length else pod.restarts for pod in self.all_pods
        )
        return round(sum(counts))

    @property
    def failed_pods(self) -> int:
        return sum(pod.failed or (ended_in_error(pod) and not pod.restarts) for pod in self.all_pods)

    @cached_property
    def runs(self) -> list[JobRun]:
        """Lists the runs whose start was seen, since the length of any other is unknown."""
        timeline = self.timeline
        finished = {pods[0].pod for pods in finished_runs(timeline)}
        lately = {pod.pod for pod in timeline.running_pods}
        return [
            JobRun(
                hours=max(map(_life_hours, [pod for pod in pods if not pod.failed] or pods)),
                pod_hours=sum(map(_life_hours, pods)),
                finished=pods[0].pod in finished,
                running=any(pod.pod in lately if pod.ended is None else not pod.ended for pod in pods),
                measured=np.concatenate([self.has_telemetry(pod) for pod in pods]).mean() >= _MEASURED,
                last_bucket=max(pod.usage.last_bucket for pod in pods),
            )
            for pods in pods_by_run(pod for pod in timeline.pods if pod.usage.length).values()
            if not any(pod.start_missed or pod.usage.first_bucket <= self.window.first_bucket for pod in pods)
        ]

    @property
    def cards(self) -> tuple[str, ...] | None:
        """The physical cards that it was on at one time: the most in its last day. None if any is unseen."""
        if self.size.gpu is None:
            return () if self.pod_hours else None
        last = self.timeline.container.last_bucket
        first = last - round(24 / BUCKET_HOURS)
        pods = [pod for pod in self.timeline.pods if pod.usage.last_bucket > first]
        if not pods or not all(pod.devices for pod in pods if pod.usage.length > 1):
            return None
        if max((held.usage.last_bucket for pod in pods for held in pod.devices), default=0) < last - 4:
            return None
        return _most_at_once(pods, first)


def _most_at_once(pods: Iterable[PodUsage], first: int) -> tuple[str, ...] | None:
    """Finds the most cards held in one bucket. A pod's first is skipped, as its predecessor shares it."""
    held_in: dict[int, set[str]] = defaultdict(set)
    for pod in pods:
        for held in pod.devices:
            device, usage = held.device, held.usage
            node = pod.node or device.node
            name = f"{node}/{device.index}" if node and device.index else device.uuid
            for bucket in range(max(usage.first_bucket + (usage.length > 1), first), usage.last_bucket + 1):
                held_in[bucket].add(name)
    busiest = max(held_in, key=lambda bucket: (len(held_in[bucket]), bucket), default=None)
    return None if busiest is None else tuple(sorted(held_in[busiest]))


def _life_hours(pod: PodUsage) -> float:
    """Measures a pod from its first sample to its last, so that a gap does not make a run look short."""
    seconds = np.fmax(pod.usage.get(Metric.RUNNING_SECONDS), 0)
    seconds[1:-1] = BUCKET_SECONDS
    return float(seconds.sum()) / HOUR_SECONDS


def mean_of(values: Sequence[float] | Array) -> float | None:
    return float(np.mean(values)) if len(values) else None
