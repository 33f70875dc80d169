"""Time in which a pod holds its requests while its container does not run: a back-off, or a stuck start."""

import numpy as np

from models.findings import FindingCode
from models.sizing.context import SizingContext
from models.sizing.statistics import total
from models.sizing.timeline import bucket_end
from models.sizing.wording import duration
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric, Window
from models.usage.workloads import PodUsage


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
