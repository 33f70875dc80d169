"""One container's history in one pod, with its GPUs cut to the time that it really ran."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from collectors.attribution.claims import claim_as_seen
from models.devices.nvidia import SHARED_SUFFIX, WHOLE_GPU
from models.kube.harm import OOM_REASON
from models.kube.nodes import Node
from models.kube.objects import (
    container_status,
    has_ended,
    is_finished,
    last_termination,
    node_of,
    time_at,
)
from models.sizes import Size
from models.usage.buckets import BUCKET_SECONDS, Array, Metric, Usage, Window, bucket_of, merge, summed
from models.usage.history import PodRecord, Track
from models.usage.workloads import DeviceUsage, PodUsage
from models.values import Json, dig

_SECONDS = Metric.RUNNING_SECONDS
_LINGER_BUCKETS = 3
_SHARED_FROM_BUCKETS = 3  # one pod hands a card to the next within a bucket, and its series may linger


def pod_usage(
    record: PodRecord,
    tracks: Sequence[Track],
    document: Json | None,
    nodes: Mapping[str, Node],
    window: Window,
    metrics_begin: int,
) -> PodUsage:
    """Merges a container's tracks, and adds what its pod's status says.

    `document` is the pod, if the API server still has it. All metrics begin at `metrics_begin`.
    """
    usage = merge(track.usage for track in tracks if track.device is None)
    devices = _devices(tracks)
    running = _running(usage, devices, dig(document, "status", "phase") == "Running", window)
    clipped = (replace(held, usage=_clipped(held.usage, running, window)) for held in devices)
    devices = [held for held in clipped if held.usage.length]
    status = container_status(document, record.container)
    measured = Usage(
        usage.first_bucket, {name: row for name, row in usage.series.items() if name != _SECONDS}
    )
    if (running.first_bucket, running.length) == (usage.first_bucket, usage.length):  # saves a copy
        usage = Usage(usage.first_bucket, {**measured.series, **running.series})
    else:
        usage = merge([measured, running])
    if Metric.OOM_LIMIT not in usage.series:
        usage = merge([usage, _oom_kill(status, record.size, window)])
    elif record.size and record.size.memory_limit_bytes:  # metrics may show a kill but not the limit
        limits = usage.series[Metric.OOM_LIMIT]
        known = np.where(limits == 0, float(record.size.memory_limit_bytes), limits)
        usage = Usage(usage.first_bucket, {**usage.series, Metric.OOM_LIMIT: known})
    node = record.node or next((held.device.node for held in devices if held.device.node in nodes), None)
    product = nodes[node].product if node and node in nodes else ""  # HAMi's and KAI's series name no model
    devices = [
        replace(held, device=replace(held.device, model_name=product))
        if held.device.own and not held.device.model_name
        else held
        for held in devices
    ]
    return PodUsage(
        pod=record.pod,
        usage=usage,
        devices=tuple(devices),
        node=node,
        run=record.run,
        size=record.size and resolve_gpu(record.size, nodes.get(node or ""), devices),
        restarts=max(status.get("restartCount", 0), record.restarts),
        waiting_reason=dig(status, "state", "waiting", "reason") or record.waiting_reason,
        waiting_since=_waiting_since(document, status),
        exit_code=last_termination(status).get("exitCode", record.exit_code),
        failed=record.failed,
        bound=bool(document and node_of(document) and not has_ended(document)),
        start_missed=_start_missed(usage, record, status, metrics_begin),
    )


def _waiting_since(document: Json | None, status: Json) -> float | None:
    """Dates a wait by the pod's `startTime`, from which on the kubelet holds its devices for it."""
    taken = time_at(document or {}, "status", "startTime")
    if not taken or dig(status, "state", "waiting") is None or is_finished(document or {}):
        return None
    return taken.timestamp()


def resolve_gpu(size: Size, node: Node | None, devices: Sequence[DeviceUsage]) -> Size:
    """Tells whether `nvidia.com/gpu` is a slice or a share, by DCGM first, since nodes get relabelled."""
    gpu = size.gpu
    if gpu is None:
        return size
    if gpu.is_claim:
        return size.model_copy(update={"gpu": claim_as_seen(gpu, devices)})
    gpu = node.resolve(gpu) if node else gpu
    if devices and gpu.resource.removesuffix(SHARED_SUFFIX) == WHOLE_GPU:
        newest = max(devices, key=lambda held: held.usage.last_bucket).device
        gpu = gpu.model_copy(update={"profile": newest.profile or gpu.profile})
    return size if gpu == size.gpu else size.model_copy(update={"gpu": gpu})


def mark_shared(pods: Mapping[tuple[str, str], PodUsage]) -> dict[tuple[str, str], PodUsage]:
    """Gives a pod that shares a card its own figures or, if it has none, flags those as the card's."""
    users: dict[tuple[str, str], list[Usage]] = defaultdict(list)
    for pod in pods.values():
        for held in pod.devices:
            has_run = pod.usage.series.keys() & {
                Metric.MEMORY_PEAK,
                Metric.CPU_MEAN,
            }  # else it may only linger
            if has_run and not held.device.own:
                users[held.device.uuid, held.device.instance].append(_held_throughout(pod, held))
    pod_counts = {device: summed(usages, _SECONDS) for device, usages in users.items() if len(usages) > 1}

    def shared(pod: PodUsage, held: DeviceUsage) -> bool:
        share = pod.size.gpu.share if pod.size and pod.size.gpu else None
        together = pod_counts.get((held.device.uuid, held.device.instance), Usage())
        overlap = together.between(held.usage.first_bucket, held.usage.last_bucket).get(_SECONDS) > 1
        return bool(
            held.device.vgpu or (share and share.by != "dra") or overlap.sum() >= _SHARED_FROM_BUCKETS
        )

    def devices(pod: PodUsage) -> Iterator[DeviceUsage]:
        own = {held.device.uuid: held for held in pod.devices if held.device.own}
        for held in (held for held in pod.devices if not held.device.own):
            if (figures := own.pop(held.device.uuid, None)) is None:
                yield replace(held, shared=shared(pod, held))
            elif shared(pod, held):
                yield DeviceUsage(replace(held.device, own=True), figures.usage)
            else:  # the card is its alone, and so are the card's counters
                yield replace(held, usage=merge([held.usage, figures.usage]))
        yield from own.values()

    return {key: replace(pod, devices=tuple(devices(pod))) for key, pod in pods.items()}


def _held_throughout(pod: PodUsage, held: DeviceUsage) -> Usage:
    span = held.usage.first_bucket, held.usage.last_bucket
    full = pod.usage.over(_SECONDS, *span) >= BUCKET_SECONDS
    return Usage(span[0], {_SECONDS: (full & _seen(held.usage)).astype(float)})


def _devices(tracks: Iterable[Track]) -> list[DeviceUsage]:
    """Returns each card or slice once, though a restarted exporter may have labelled it in several ways."""
    parts: dict[tuple[str, str, str, bool], list[DeviceUsage]] = defaultdict(list)
    for track in tracks:
        if device := track.device:
            parts[device.uuid, device.instance, device.profile or "", device.own].append(
                DeviceUsage(device, track.usage)
            )
    return [
        DeviceUsage(
            max(same, key=lambda held: (held.usage.last_bucket, repr(held.device))).device,
            merge(held.usage for held in same),
        )
        for _, same in sorted(parts.items())
    ]


def _seen(usage: Usage) -> NDArray[np.bool_]:
    return ~(np.isnan(usage.get(Metric.GPU_PEAK)) & np.isnan(usage.get(Metric.GPU_MEMORY_PEAK)))


def _running(usage: Usage, devices: list[DeviceUsage], runs_now: bool, window: Window) -> Usage:
    """Returns running seconds. A busy GPU fills a gap, and with no other sign any GPU sample counts."""
    known = _SECONDS in usage.series
    parts = [Usage(usage.first_bucket, {_SECONDS: usage.series[_SECONDS].copy()})] if known else []
    for held in devices:
        fills = _in_use_unsampled(held.usage, usage, runs_now) if known else _seen(held.usage)
        if fills.any():
            seconds = np.where(fills, float(BUCKET_SECONDS), np.nan)
            parts.append(Usage(held.usage.first_bucket, {_SECONDS: seconds}).trimmed())
    running = merge(parts)
    if running.length:
        seconds = running.series[_SECONDS]
        for index, bucket in ((0, running.first_bucket), (-1, running.last_bucket)):
            end = bucket * BUCKET_SECONDS
            seconds[index] = np.minimum(
                seconds[index], min(end, window.end) - max(end - BUCKET_SECONDS, window.start)
            )
    return running


def _in_use_unsampled(device: Usage, container: Usage, runs_now: bool) -> NDArray[np.bool_]:
    """Marks where a device was in use and its container has no samples, unless its series only lingers."""
    unsampled = np.isnan(container.over(_SECONDS, device.first_bucket, device.last_bucket))
    if not unsampled.any():
        return unsampled
    buckets, active = np.arange(device.length) + device.first_bucket, device.get(Metric.GPU_PEAK) > 0
    ran = np.flatnonzero(container.series[_SECONDS] > 0) + container.first_bucket
    if len(ran) and not runs_now and not active[buckets > ran[-1] + _LINGER_BUCKETS].any():
        unsampled &= buckets < ran[-1]
    if len(ran) and not active[buckets < ran[0] - 1].any():
        unsampled &= buckets > ran[0]
    return unsampled & (active | (device.get(Metric.GPU_MEMORY_PEAK) > 0))


def _start_missed(usage: Usage, record: PodRecord, status: Json, metrics_begin: int) -> bool:
    """Says whether the start was not sampled, by the pod's start time or else by where all samples begin."""
    if started := time_at(status, "state", "running", "startedAt"):
        bucket = bucket_of(started.timestamp())
        if bucket <= usage.last_bucket:
            return bucket < usage.first_bucket - 1
    return record.run is None and usage.first_bucket <= metrics_begin + 1


def _clipped(device: Usage, running: Usage, window: Window) -> Usage:
    """Cuts a device's usage to its pod's life. The exporter can name a pod for half an hour longer."""
    seconds = running.over(_SECONDS, device.first_bucket, device.last_bucket + 1)
    ran = seconds[:-1] > 0
    series: dict[Metric, Array] = dict(device.series)
    if not ran.all():
        series = {metric: np.where(ran, row, np.nan) for metric, row in series.items()}
    ended = ran & np.isnan(seconds[1:])
    ended[max(window.last_bucket - device.first_bucket, 0) :] = False
    if ended.any() and Metric.GPU_MEAN in series and Metric.GPU_PEAK in series:
        # Zeros after the end may have thinned the last bucket's mean, so take the most that it can have been.
        mean = series[Metric.GPU_MEAN] = series[Metric.GPU_MEAN].copy()
        most = mean[ended] * BUCKET_SECONDS / seconds[:-1][ended]
        mean[ended] = np.minimum(most, series[Metric.GPU_PEAK][ended])
    clipped = Usage(device.first_bucket, series)
    return clipped if ran.all() else clipped.trimmed()


def _oom_kill(status: Json, size: Size | None, window: Window) -> Usage:
    """Takes the last OOM kill from the API server, which knows it even if the container was not sampled."""
    ended = last_termination(status)
    if ended.get("reason") != OOM_REASON:
        return Usage()
    at = finished.timestamp() if (finished := time_at(ended, "finishedAt")) else window.end
    if at <= window.start:
        if dig(status, "state", "running"):
            return Usage()
        at = window.end
    limit = (size and size.memory_limit_bytes) or 0
    return Usage(min(bucket_of(at), window.last_bucket), {Metric.OOM_LIMIT: np.array([float(limit)])})
