"""Finds a GPU that is held and does nothing. The remedy is to free it, never a smaller slice.

A quiet model server is usually waiting for a request, so it should sleep or share, and never be stopped.
"""

import shlex
from collections.abc import Mapping
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from models.devices.catalog import cards_held
from models.findings import FindingCode
from models.kube.kinds import Kind, find_kind
from models.kube.opt_outs import IGNORE_UNTIL_ANNOTATION
from models.kube.owners import Lifecycle
from models.kube.waking import AWAKE_SECONDS
from models.report import Alternative, FieldValue, ScaleToZero
from models.sizes import Gpu
from models.sizing.context import SizingContext
from models.sizing.gpu.load import ACTIVE, BURST, LOW_BURST
from models.sizing.gpu.ranks import is_used, other_roles
from models.sizing.statistics import highest
from models.sizing.timeline import Timeline, activity, card_of, on_grid, video_activity
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric, Window
from models.usage.workloads import Workload
from models.wording import counted, duration

_AWAKE_BUCKETS = AWAKE_SECONDS // BUCKET_SECONDS
_LEAST_SECONDS_ASLEEP = 4 * HOUR_SECONDS
_LEAST_SHARE_ASLEEP = 0.1  # of its running time; less is not worth the cold starts
_NOT_CREDIBLE = (
    FindingCode.IGNORED,
    FindingCode.GPU_METRICS_MISSING,
    FindingCode.SIGNALS_DISAGREE,
    FindingCode.GPU_SHARED,
    FindingCode.CRASH_LOOPING,
)
_WAKERS = {"knative": "Knative", "keda": "KEDA"}
IDLE_SECONDS = 6 * HOUR_SECONDS

_LAG_SECONDS = 300  # the newest samples are not in yet
_RECENT_BUCKETS = IDLE_SECONDS // BUCKET_SECONDS + 1  # buckets, of which the last is unfinished
_LEAST_QUIET_SHARE = 0.85  # of the last six hours on the clock
_OFTEN = 0.25  # of those buckets
_LEAST_COVERAGE = 0.75
# Over five minutes. A notebook at rest uses next to nothing, a job may work in one thread, and a service
# may keep one thread spinning while it waits.
_WORKING_CORES: dict[Lifecycle, float] = {"interactive": 0.25, "batch": 0.9, "service": 1.5}


def is_model_server(context: SizingContext) -> bool:
    """Recognises a model server by its kind, program or metrics. Others read the entry's `model_server`."""
    return (
        context.workload.key.kind == "LeaderWorkerSet"
        or any(detected.runtime.serves_models for detected in context.runtimes)
        or context.timeline.peak(Metric.KV_CACHE_PEAK) is not None
    )


def idle_server_advice(context: SizingContext) -> str:
    waker = context.workload.waker
    wanted = "It is a model server, and those are usually wanted again."
    if waker is None:
        return (
            f"{wanted} Nothing here wakes it on a request, as KServe on Knative or KEDA can, so let it "
            "share a card: a MIG slice, or time-slicing."
        )
    if waker.allows_zero:
        return (
            f"{wanted} {waker.kind} {waker.name} already lets it scale to zero, so look for what keeps it "
            "awake, such as a health check through its route."
        )
    return f"{wanted} Let it scale to zero: {_WAKERS[waker.by]} wakes it on a request."


def offer_scale_to_zero(context: SizingContext) -> None:
    """Offers scaling to zero, where a request would wake the server and its pauses are long enough."""
    workload, timeline = context.workload, context.timeline
    waker, held = workload.waker, workload.current.gpu
    if not waker or waker.allows_zero or not held or workload.init or not timeline.running_pods:
        return
    if context.has(*_NOT_CREDIBLE) or context.has_bad_samples("gpu") or not is_model_server(context):
        return
    seconds, cold_starts = sleep_in(timeline)
    least = 0 if context.idle_hours else _LEAST_SHARE_ASLEEP * timeline.running_seconds
    cards = cards_held(held, card_of(timeline, context.options.catalog)[1])
    if cards is None or seconds < max(least, _LEAST_SECONDS_ASLEEP):
        return
    how = ScaleToZero(
        by=waker.by,
        api_version=waker.api_version,
        kind=waker.kind,
        name=waker.name,
        values=tuple(FieldValue(path=path, value=value) for path, value in waker.values.items()),
        after_seconds=AWAKE_SECONDS,
        gpu_hours_saved=round(cards * seconds / HOUR_SECONDS, 2),
        cold_starts=cold_starts,
    )
    settings = " and ".join(f"{'.'.join(field.path)}: {field.value}" for field in how.values)
    message = (
        f"Asleep after {duration(AWAKE_SECONDS)} without work, it would have saved "
        f"{round(how.gpu_hours_saved, 1):,g} GPU-hours in this window, "
        f"with {counted(cold_starts, 'cold start')}. "
        f"Each waits for a free GPU and for the model to load. On {how.kind} {how.name}, set {settings}."
    )
    context.alternatives.append(Alternative(type="scale-to-zero", message=message, scale_to_zero=how))


def sleep_in(timeline: Timeline) -> tuple[float, int]:
    """Returns the pod-seconds that it would have slept, and how often work would have woken it.

    A gap in telemetry saves nothing, and does not hide the cold start that follows it.
    """
    video = on_grid(video_activity(timeline.gpu), timeline.gpu, timeline.container)
    worked = (timeline.busy >= ACTIVE) | (timeline.bursts >= LOW_BURST) | (video >= ACTIVE)
    worked |= timeline.container.get(Metric.QUEUE_PEAK) > 0
    cache = timeline.container.get(Metric.KV_CACHE_PEAK)
    worked |= cache > np.fmin.reduce(cache, initial=np.inf)  # an empty cache need not read as zero
    resting = (timeline.running > 0) & ~worked
    quiet = resting & ~np.isnan(timeline.busy)
    asleep = quiet & _throughout_the_wait(quiet)
    return float(timeline.running[asleep].sum()), int((worked & _throughout_the_wait(resting)).sum())


def _throughout_the_wait(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Tells, for each bucket, whether the flag was set in all of the buckets just before it."""
    padded = np.concatenate([np.zeros(_AWAKE_BUCKETS, dtype=bool), flags])
    return np.asarray(np.all([padded[at : at + len(flags)] for at in range(_AWAKE_BUCKETS)], axis=0))


def find_idleness(context: SizingContext, held: Gpu) -> None:
    timeline = context.timeline
    seconds = _idle_seconds(timeline)
    if not seconds or context.has(FindingCode.GPU_METRICS_MISSING) or not _is_held_and_watched(context, held):
        return
    context.idle_hours = round(max(seconds, IDLE_SECONDS) / HOUR_SECONDS, 2)
    hours = f"{'about ' if seconds < IDLE_SECONDS else ''}{round(context.idle_hours, 1):g} hours"
    memory = highest(timeline.gpu.get(Metric.GPU_MEMORY_PEAK)[-2:])
    holding = f", with {memory:,.0f} MiB still loaded" if memory and memory >= 100 else ""
    cores = working_cores(timeline, context.workload.lifecycle, timeline.window.end - IDLE_SECONDS)
    if is_model_server(context):
        advice = idle_server_advice(context)
    elif cores:
        context.works_on_cpu = True
        advice = f"Its CPU is at work, with up to {cores:.2g} cores, so restart it without the GPU."
    else:
        advice = _stop_advice(context)
    context.add_finding(
        FindingCode.GPU_IDLE,
        f"The GPU has been held but under 1% active for {hours}{holding}. {advice}",
        "gpu",
    )


def working_cores(timeline: Timeline, lifecycle: Lifecycle, start: float) -> float | None:
    """Returns its peak CPU use from an epoch second on, if that is enough to show work."""
    usage = timeline.container.within(Window(start, timeline.window.end))
    cores = highest(np.fmax(usage.get(Metric.CPU_PEAK), usage.get(Metric.CPU_MEAN)))
    return cores if cores and cores >= _WORKING_CORES[lifecycle] else None


def _stop_advice(context: SizingContext) -> str:
    workload = context.workload
    lost = " Unsaved state is lost." if workload.lifecycle != "service" else ""
    if workload.stop_at:
        return (
            f"`recommend reclaim` stops it after {workload.stop_at:%Y-%m-%d %H:%M} UTC, unless it works "
            f"again or is annotated {IGNORE_UNTIL_ANNOTATION}: YYYY-MM-DD.{lost}"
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
    if kind is None or not all(names) or any(name.startswith("-") for name in names):
        return None
    if kind.stop_command:
        line = shlex.join(kind.stop_command).replace("'{namespace}'", shlex.quote(workload.key.namespace))
        return "; ".join(line.replace("'{name}'", shlex.quote(name)) for name in names)
    objects = [f"{kind.resource}.{kind.group}" if kind.ambiguous_name else kind.kind.lower(), *names]
    words = kind.stop.kubectl(objects, datetime.fromtimestamp(timeline.window.end, UTC)) if kind.stop else []
    if kind.kind == "Pod" or (words[:1] == ["patch"] and workload.placement.queue):  # Kueue would resume it
        words = ["delete", *objects]
    return shlex.join(["kubectl", "-n", workload.key.namespace, *words]) if words else None


def _idle_seconds(timeline: Timeline) -> float:
    """Measures the time since any of its GPUs last worked, without gaps. It is 0 if that is not idleness."""
    busy = timeline.busy
    if busy[-1] >= ACTIVE:
        return 0.0
    video = on_grid(video_activity(timeline.gpu), timeline.gpu, timeline.container)
    worked = np.flatnonzero((busy >= ACTIVE) | (timeline.bursts >= BURST) | (video >= ACTIVE))
    since = worked[-1] + 1 if len(worked) else 0
    quiet = np.where(busy[since:] < ACTIVE, np.minimum(timeline.running[since:], BUCKET_SECONDS), 0)
    # The last work may have been at the very start of its bucket.
    unseen = _LAG_SECONDS + (BUCKET_SECONDS if len(worked) else 0)
    if (
        quiet.sum() + unseen < IDLE_SECONDS
        or quiet[-_RECENT_BUCKETS:].sum() < _LEAST_QUIET_SHARE * IDLE_SECONDS
    ):
        return 0.0
    serving = np.count_nonzero(timeline.bursts[-_RECENT_BUCKETS:] >= LOW_BURST) >= _OFTEN * _RECENT_BUCKETS
    return 0.0 if serving else float(quiet.sum())


def is_gpu_silent(workload: Workload, timeline: Timeline) -> bool:
    """Tells whether its GPU's metrics stopped though it should run. Batch work may be between runs."""
    held = workload.current.gpu
    if held is None or workload.init or not timeline.devices:
        return False
    if timeline.running_pods:
        return not _is_reporting(timeline, held)
    return bool(workload.placement.replicas) and workload.lifecycle != "batch"


def _is_reporting(timeline: Timeline, held: Gpu) -> bool:
    last = timeline.window.last_bucket
    return all(
        sum(bool(gpu.usage.between(last - 2, last).trimmed().series) for gpu in pod.devices) >= held.count
        for pod in timeline.running_pods
    )


def _is_held_and_watched(context: SizingContext, held: Gpu) -> bool:
    """Tells whether every GPU that it holds is reporting, and no other role of the job is at work."""
    timeline, workload = context.timeline, context.workload
    recent = timeline.since(timeline.window.end - IDLE_SECONDS)
    if not timeline.running_pods or workload.init or (recent.gpu_coverage or 0) < _LEAST_COVERAGE:
        return False
    if not _is_reporting(timeline, held):
        return False
    # Not the first bucket, which may hold the whole job's last work.
    first, last = recent.window.first_bucket + 1, timeline.window.last_bucket
    peers = (gpu.usage.between(first, last) for pod in other_roles(context) for gpu in pod.devices)
    return not any(is_used(usage) or (highest(activity(usage)) or 0) >= BURST for usage in peers)
