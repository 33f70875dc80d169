"""The part of a report's entry that no policy decides: who it is, what was measured, when it ran."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import numpy as np

from models.report import Observed, Recommendation, Run, StoppedObject
from models.sizing.failures import waiting_seconds
from models.sizing.job_runs import finished_runs, identity_of
from models.sizing.policy import Options
from models.sizing.statistics import highest, weighted_sum
from models.sizing.timeline import Timeline, activity, bucket_end, card_of
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric, Window
from models.usage.workloads import PodUsage, Snapshot, Workload


def describe(workload: Workload, timeline: Timeline, snapshot: Snapshot, options: Options) -> Recommendation:
    """Builds an entry without advice, in which both sizes repeat the current one."""
    finished = finished_runs(timeline) if workload.lifecycle == "batch" or workload.pool else None
    return Recommendation(
        **workload.key._asdict(),
        confidence="low",
        current=workload.current,
        cost=workload.current,
        performance=workload.current,
        observed=_observed(workload, timeline, None if finished is None else len(finished)),
        findings=workload.findings,
        gpu_model=card_of(timeline, options.catalog)[0] or _card_of_nodes(workload, snapshot, options),
        lifecycle=workload.lifecycle,
        init=workload.init,
        target=workload.target,
        owner=workload.owner,
        reclaimed_at=None
        if workload.placement.replicas
        else max((stop.at for stop in workload.stops.values() if not stop.sleeps), default=None),
        stopped_runs=tuple(
            StoppedObject(name=name, owner=workload.members[name].owner, at=stop.at)
            for name, stop in workload.stops.items()
            if workload.pool and name in workload.members
        ),
        changed_by=workload.changed_by,
        stop_at=workload.stop_at,
        protected_from=dict(workload.protected_from),
        api_group=workload.api_group,
        pool=workload.pool,
        job=identity_of(timeline, finished or ()),
        claim=workload.claim,
        placement=workload.placement,
        runs=tuple(run for pod in timeline.pods for run in _runs(pod, timeline.window)),
    )


def start_seen(timeline: Timeline) -> bool:
    """Tells whether a container began inside the window, later than its first bucket."""
    if timeline.peak(Metric.RESTARTS):
        return True
    for pod in timeline.pods:
        if pod.start_missed:
            continue
        running = pod.usage.get(Metric.RUNNING_SECONDS) > 0
        # The window's first bucket is a part of one, and may hold no sample of a pod that was running.
        if running.any() and pod.usage.first_bucket + running.argmax() > timeline.window.first_bucket + 1:
            return True
    return False


def _card_of_nodes(workload: Workload, snapshot: Snapshot, options: Options) -> str | None:
    """Names the card from the labels of the nodes that it ran on, for when there is no telemetry."""
    if workload.current.gpu is None or not snapshot.nodes:
        return None
    used = {pod.node for pod in workload.pods}
    models = (node.model(options.catalog) for node in snapshot.nodes if node.name in used)
    return next((model.id for model in models if model), None)


def _observed(workload: Workload, timeline: Timeline, finished: int | None) -> Observed:
    memory, rss = timeline.peak(Metric.MEMORY_PEAK), timeline.peak(Metric.RSS_PEAK)
    cpu_peaks = (timeline.peak(Metric.CPU_PEAK), timeline.peak(Metric.CPU_MEAN))
    cpu_sums = (
        weighted_sum(pod.usage.get(Metric.CPU_MEAN), pod.usage.get(Metric.RUNNING_SECONDS))
        for pod in timeline.pods
    )
    # An init container's wait is its pod's, and is counted with the main containers.
    waiting = 0 if workload.init else sum(waiting_seconds(pod, timeline.window) for pod in workload.pods)
    return Observed(
        running_hours=round(timeline.running_seconds / HOUR_SECONDS, 3),
        waiting_hours=round(waiting / HOUR_SECONDS, 3),
        pods=len(timeline.pods),
        runs=None if finished is None else timeline.runs,
        finished_runs=finished,
        cpu_mean_cores=_mean(cpu_sums),
        cpu_peak_cores=_rounded(max((peak for peak in cpu_peaks if peak is not None), default=None)),
        memory_peak_bytes=None if memory is None else round(memory),
        rss_peak_bytes=None if rss is None else round(rss),
        gpu_mean_share=_mean(_gpu_sums(timeline)),
        gpu_peak_share=_rounded(highest(activity(timeline.gpu))),
        gpu_memory_peak_mib=_rounded(timeline.peak(Metric.GPU_MEMORY_PEAK)),
        gpu_coverage=_rounded(
            timeline.gpu_coverage and min(timeline.gpu_coverage, timeline.gpu_memory_coverage or 0)
        ),
        start_seen=start_seen(timeline),
        reading=workload.reading,
    )


def _gpu_sums(timeline: Timeline) -> Iterator[tuple[float, float]]:
    for pod in timeline.pods:
        for usage in (gpu.usage for gpu in pod.devices):
            seconds = pod.usage.over(Metric.RUNNING_SECONDS, usage.first_bucket, usage.last_bucket)
            yield weighted_sum(usage.get(Metric.GPU_MEAN), seconds)


def _mean(sums: Iterable[tuple[float, float]]) -> float | None:
    pairs = list(sums)
    weight = sum(weight for _, weight in pairs)
    return _rounded(sum(value for value, _ in pairs) / weight) if weight else None


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)


def _runs(pod: PodUsage, window: Window) -> Iterator[Run]:
    running = np.zeros(pod.usage.length + 2, dtype=bool)
    running[1:-1] = pod.usage.get(Metric.RUNNING_SECONDS) > 0
    edges = (np.flatnonzero(running[1:] != running[:-1]) + pod.usage.first_bucket).tolist()
    gpus = tuple(sorted({gpu.device.index for gpu in pod.devices if gpu.device.index}))
    node = pod.node or next((gpu.device.node for gpu in pod.devices if gpu.device.node), None)
    for first, after in zip(edges[::2], edges[1::2], strict=True):
        start = max(bucket_end(first) - BUCKET_SECONDS, window.start)
        end = min(bucket_end(after - 1), window.end)
        yield Run(
            start=datetime.fromtimestamp(start, UTC),
            end=datetime.fromtimestamp(end, UTC),
            pod=pod.pod,
            node=node,
            gpus=gpus,
        )
