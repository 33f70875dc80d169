"""Finds a GPU that is held and does nothing. The remedy is to free it, never a smaller slice."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from models.findings import FindingCode
from models.kube.kinds import Kind, find_kind
from models.kube.opt_outs import snooze_words
from models.sizing.context import SizingContext
from models.sizing.gpu.load import ACTIVE, LOW_BURST
from models.sizing.gpu.signs_of_use import (
    IDLE_SECONDS,
    gpu_work,
    last_start,
    running_beside,
    shows_work,
    use_beside_idle_gpu,
)
from models.sizing.gpu.sleeping import is_model_server, sleep_or_share
from models.sizing.job_runs import gpu_of_pod
from models.sizing.statistics import highest
from models.sizing.timeline import Timeline
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric
from models.usage.workloads import Workload

_LAG_SECONDS = 300  # the newest samples are not in yet
_RECENT_BUCKETS = IDLE_SECONDS // BUCKET_SECONDS + 1  # buckets, of which the last is unfinished
_LEAST_QUIET_SHARE = 0.85  # of the last six hours on the clock
_OFTEN = 0.25  # of those buckets
_LEAST_COVERAGE = 0.75


def find_idleness(context: SizingContext) -> None:
    timeline = context.timeline
    seconds = idle_seconds(timeline)
    if not seconds or context.has(FindingCode.GPU_METRICS_MISSING) or not _is_held_and_watched(context):
        return
    context.idle_hours = round(max(seconds, IDLE_SECONDS) / HOUR_SECONDS, 2)
    hours = f"{'about ' if seconds < IDLE_SECONDS else ''}{round(context.idle_hours, 1):g} hours"
    memory = highest(timeline.gpu.get(Metric.GPU_MEMORY_PEAK)[-2:])
    holding = f", with {memory:,.0f} MiB still loaded" if memory and memory >= 100 else ""
    use = use_beside_idle_gpu(context, context.idle_hours * HOUR_SECONDS)
    context.unused_hours, context.sign_of_use = round(use.unused_seconds / HOUR_SECONDS, 2), use.sign
    if is_model_server(context):
        advice = sleep_or_share(context, "It is a model server, and those are usually wanted again.")
    elif use.sign in ("cpu", "activity"):
        advice = f"{use.seen}, so restart it without the GPU."
    elif use.sign:
        advice = sleep_or_share(context, f"{use.seen}, so it is likely to be wanted again.")
    else:
        advice = _stop_advice(context)
    context.add_finding(
        FindingCode.GPU_IDLE,
        f"The GPU has been held but under 1% active for {hours}{holding}. {advice}",
        "gpu",
    )


def _stop_advice(context: SizingContext) -> str:
    workload = context.workload
    lost = " Unsaved state is lost." if workload.lifecycle != "service" else ""
    if workload.stop_at:
        due = f"{workload.stop_at:%Y-%m-%d %H:%M} UTC"
        overdue = workload.stop_at.timestamp() < context.timeline.window.end
        when = f"was due to stop it at {due} and may on its next run" if overdue else f"stops it after {due}"
        return (
            f"`recommend reclaim` {when}, unless it works "
            f"again or is annotated {snooze_words(workload.max_snooze)}.{lost}"
        )
    command = stop_command(workload, context.timeline, context.options.kinds)
    return (
        f"If its owner agrees, stop it: `{command}`." if command else "Stop it, or release the GPU."
    ) + lost


def stop_command(workload: Workload, timeline: Timeline, kinds: Mapping[str, Kind]) -> str | None:
    """Returns the gentlest command that frees the GPU; None where the kind has none that is known."""
    kind, names = find_kind(kinds, workload.key.kind, workload.api_group), [workload.key.name]
    if kind and (workload.pool or kind.runs_as):  # the entry's name is not that of what runs
        names = sorted({pod.run or (pod.pod if kind.kind == "Pod" else "") for pod in timeline.running_pods})
        kind = kinds.get(kind.runs_as) if kind.runs_as else kind
    if kind and kind.unmet({}, "stop"):  # then only an object that was read can show that it would stop
        names = [name for name in names if name in workload.members and workload.members[name].would_stop]
    if kind is None or not (names and all(names)) or any(name.startswith("-") for name in names):
        return None
    if kind.stop_command:
        line = shlex.join(kind.stop_command).replace("'{namespace}'", shlex.quote(workload.key.namespace))
        return "; ".join(line.replace("'{name}'", shlex.quote(name)) for name in names)
    objects = [f"{kind.resource}.{kind.group}" if kind.ambiguous_name else kind.kind.lower(), *names]
    words = kind.stop.kubectl(objects, datetime.fromtimestamp(timeline.window.end, UTC)) if kind.stop else []
    if kind.kind == "Pod" or (words[:1] == ["patch"] and workload.placement.queue):  # Kueue would resume it
        words = ["delete", *objects]
    return shlex.join(["kubectl", "-n", workload.key.namespace, *words]) if words else None


def idle_seconds(timeline: Timeline) -> float:
    """Measures the time since a GPU last worked or a pod started. It is 0 if that is not idleness."""
    busy = timeline.busy
    if busy[-1] >= ACTIVE:
        return 0.0
    worked = np.flatnonzero(gpu_work(timeline))
    since = max(worked[-1] + 1 if len(worked) else 0, last_start(timeline) - timeline.container.first_bucket)
    quiet = np.where(busy[since:] < ACTIVE, np.minimum(timeline.running[since:], BUCKET_SECONDS), 0)
    # The last work may have been at the very start of its bucket.
    unseen = _LAG_SECONDS + (BUCKET_SECONDS if len(worked) and since == worked[-1] + 1 else 0)
    if (
        quiet.sum() + unseen < IDLE_SECONDS
        or quiet[-_RECENT_BUCKETS:].sum() < _LEAST_QUIET_SHARE * IDLE_SECONDS
    ):
        return 0.0
    serving = np.count_nonzero(timeline.bursts[-_RECENT_BUCKETS:] >= LOW_BURST) >= _OFTEN * _RECENT_BUCKETS
    return 0.0 if serving else float(quiet.sum())


def is_gpu_silent(workload: Workload, timeline: Timeline) -> bool:
    """Tells whether its GPU's metrics stopped though it should run. Batch work may be between runs."""
    if workload.current.gpu is None or workload.init or not timeline.devices:
        return False
    if timeline.running_pods:
        return not _is_reporting(workload, timeline)
    return bool(workload.placement.replicas) and workload.lifecycle != "batch"


def _is_reporting(workload: Workload, timeline: Timeline) -> bool:
    last = timeline.window.last_bucket
    return all(
        sum(bool(gpu.usage.between(last - 2, last).trimmed().series) for gpu in pod.devices) >= held.count
        for pod in timeline.running_pods
        if (held := gpu_of_pod(workload, pod))
    )


def _is_held_and_watched(context: SizingContext) -> bool:
    """Tells whether every GPU that it holds is reporting, and no other role of the job is at work."""
    timeline, workload = context.timeline, context.workload
    recent = timeline.since(timeline.window.end - IDLE_SECONDS)
    if not timeline.running_pods or workload.init or (recent.gpu_coverage or 0) < _LEAST_COVERAGE:
        return False
    if not _is_reporting(workload, timeline):
        return False
    # Not the first bucket, which may hold the whole job's last work.
    first, last = recent.window.first_bucket + 1, timeline.window.last_bucket
    peers = (
        replace(gpu, usage=gpu.usage.between(first, last))
        for _, pod in running_beside(context)
        for gpu in pod.devices
    )
    return not any(shows_work(gpu).any() for gpu in peers)
