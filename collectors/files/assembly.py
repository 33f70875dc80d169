"""Joins the series of every file into workloads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from collectors.files.omissions import disagreements, older_peaks
from collectors.files.streams import Stream
from models.devices.nvidia import WHOLE_GPU, mig_resource
from models.findings import Finding, FindingCode
from models.kube.kinds import Kind
from models.kube.owners import Pool
from models.samples.bucketing import pods_of
from models.samples.series import (
    GPU_SIGNALS,
    SampledWorkload,
    Samples,
    Signal,
    Trace,
    containers,
    joined,
    pooled,
    traces_within,
)
from models.sizes import Gpu, Size
from models.usage.buckets import Metric, Window, bucket_of
from models.usage.workloads import Change, Device, PodUsage

_CONTAINER_SIGNALS = tuple(signal for signal in Signal if signal not in GPU_SIGNALS)
_MIG_ENABLED = Finding(
    code=FindingCode.GPU_METRICS_MISSING,
    message="MIG is enabled on this card, so nvidia-smi reports no activity, and all slices' memory "
    "as one. Use DCGM's profiling metrics through Prometheus to size a slice.",
    keeps=("gpu",),
)


def workload_of(
    streams: Sequence[Stream], window: Window, kinds: Mapping[str, Kind], older: Window | None
) -> SampledWorkload | None:
    """Joins the streams of one key; None with no sample in the window. A peak in `older` is named."""
    peaks = list(older_peaks(streams, older, window)) if older else []
    streams = [stream for stream in streams if stream.has_samples(window)]
    by_pod: dict[str, list[Stream]] = defaultdict(list)
    for stream in streams:
        by_pod[stream.pod].append(stream)
    # The traces keep a sample at the window's very start, which Kruize's rules count.
    closed = Window(window.start - 1, window.end)
    traces = traces_within([_trace(pod, by_pod[pod]) for pod in sorted(by_pod)], closed)
    pods = pods_of(traces, window)
    if not pods:
        return None
    key, kind = streams[0].key, kinds.get(streams[0].key.kind)
    mig = [_MIG_ENABLED] if any(stream.mig_enabled for stream in streams) else []
    runs = tuple(pod.pod for pod in pods) if kind and kind.is_one_run and streams[0].pods_are_runs else ()
    return SampledWorkload(
        key=key,
        current=_current(traces, pods),
        pods=pods,
        lifecycle=kind.lifecycle if kind else "service",
        pool=Pool(members=runs) if len(runs) > 1 else None,
        changes=_card_changes(traces),
        findings=(*mig, *disagreements(streams, window), *peaks),
        traces=traces,
    )


def _trace(pod: str, streams: Sequence[Stream]) -> Trace:
    step = streams[0].step_seconds
    held = [(stream.device, stream.samples) for stream in streams if stream.device]
    # A card's name or index is often written on some rows only.
    models = {device.index: device.model_name for device, _ in held if device.model_name}
    indexes = {device.index for device, _ in held if device.index}
    by_device: dict[Device, list[Samples]] = defaultdict(list)
    for device, samples in held:
        index = device.index or (min(indexes) if len(indexes) == 1 else "")
        model = device.model_name or models.get(index) or next(iter(models.values()), "")
        completed = replace(device, uuid=device.uuid or f"{pod}/{index}", index=index, model_name=model)
        by_device[completed].append(samples)
    in_order = sorted(by_device, key=lambda device: (device.uuid, device.model_name, device.profile or ""))
    return Trace(
        pod=pod,
        samples=joined([stream.samples for stream in streams], _CONTAINER_SIGNALS, step),
        devices={device: joined(by_device[device], GPU_SIGNALS, step) for device in in_order},
        node=max(streams, key=lambda stream: stream.samples.times[-1]).node or None,
    )


def _current(traces: Sequence[Trace], pods: Sequence[PodUsage]) -> Size:
    """What the newest rows ask for. Only the cost operator's have requests and limits."""

    def latest(signal: Signal) -> float | None:
        times, _, values = pooled(containers(traces), signal)
        return float(values[times.argmax()]) or None if len(values) else None

    request, limit = latest(Signal.MEMORY_REQUEST), latest(Signal.MEMORY_LIMIT)
    return Size(
        cpu_request_cores=latest(Signal.CPU_REQUEST),
        cpu_limit_cores=latest(Signal.CPU_LIMIT),
        memory_request_bytes=None if request is None else round(request),
        memory_limit_bytes=None if limit is None else round(limit),
        gpu=_gpu(pods),
    )


def _gpu(pods: Sequence[PodUsage]) -> Gpu | None:
    held = [used for pod in pods for used in pod.devices]
    if not held:
        return None
    profile = max(held, key=lambda used: used.usage.last_bucket).device.profile
    resource = mig_resource(profile) if profile else WHOLE_GPU
    return Gpu(resource=resource, count=max(map(_held_at_once, pods)), profile=profile)


def _held_at_once(pod: PodUsage) -> int:
    """A move from one card to another shows both in a bucket or two, so a count must last for three."""
    reporting: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(pod.usage.length, dtype=bool))
    for used in pod.devices:
        for metric in (Metric.GPU_PEAK, Metric.GPU_MEMORY_PEAK):
            row = used.usage.over(metric, pod.usage.first_bucket, pod.usage.last_bucket)
            reporting[used.device.uuid] |= ~np.isnan(row)
    if len(reporting) < 2:
        return 1
    counts = np.sum(list(reporting.values()), axis=0)
    counts = counts[counts > 0]
    if not len(counts):
        return len(reporting)
    return int(np.lib.stride_tricks.sliding_window_view(counts, min(3, len(counts))).min(axis=1).max())


def _card_changes(traces: Sequence[Trace]) -> tuple[Change, ...]:
    """Shares of one card say little about another, so sizing must know when the card changed."""
    spans: dict[str, tuple[float, float]] = {}
    for trace in traces:
        for device, samples in trace.devices.items():
            card = f"{device.model_name} {device.profile or ''}".strip()
            first, last = spans.get(card, (np.inf, -np.inf))
            spans[card] = min(first, samples.times[0]), max(last, samples.times[-1])
    cards = sorted((card for card in spans if card), key=lambda card: spans[card])
    return tuple(
        Change(bucket_of(spans[old][1]), f"the GPU changed from {old} to {new}")
        for old, new in pairwise(cards)
        if spans[old][1] <= spans[new][0]
    )
