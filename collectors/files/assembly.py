"""Joins the series of every file into workloads, and names the older or conflicting rows among them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np

from collectors.files.streams import Stream
from models.devices.nvidia import WHOLE_GPU, mig_resource
from models.findings import Finding, FindingCode
from models.kube.kinds import Kind
from models.kube.owners import Pool
from models.quantities import MIB
from models.samples.bucketing import pods_of
from models.samples.series import (
    GPU_SIGNALS,
    SampledWorkload,
    Samples,
    Signal,
    Trace,
    clashes,
    containers,
    joined,
    pooled,
    traces_within,
)
from models.sizes import Gpu, Size
from models.usage.buckets import DAY_SECONDS, Array, Metric, Window, bucket_of
from models.usage.workloads import Change, Device, PodUsage
from models.wording import counted, listed

_CONTAINER_SIGNALS = tuple(signal for signal in Signal if signal not in GPU_SIGNALS)
_MIG_ENABLED = Finding(
    code=FindingCode.GPU_METRICS_MISSING,
    message="MIG is enabled on this card, so nvidia-smi reports no activity, and all slices' memory "
    "as one. Use DCGM's profiling metrics through Prometheus to size a slice.",
    keeps=("gpu",),
)

_MUCH_HIGHER = 1.1  # an older peak this far above the window's lowers the confidence too
_PEAKS = ((Signal.MEMORY, "memory", MIB), (Signal.GPU_MEMORY, "GPU memory", 1))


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
    """Returns what the newest rows ask for. Only the cost operator's have requests and limits."""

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
    """Counts a pod's GPUs. A move shows two cards for a bucket or two, so a count must last for three."""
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
    """Finds when the card changed, since shares of one card say little about another."""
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


def format_time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"


def older_rows(streams: Sequence[Stream], older: Window, window: Window) -> Iterator[Finding]:
    """Tells the report of the rows in `older`, which runs from the first sample to the window's start."""
    counts = [(stream.key, len(stream.samples.within(older).times)) for stream in streams]
    if not (total := sum(count for _, count in counts)):
        return
    kept = {stream.key for stream in streams if stream.has_samples(window)}
    lost = sorted({f"{key.namespace}/{key.name}" for key, count in counts if count and key not in kept})
    whole = f", among them all of {listed(lost, 5)}" if lost else ""
    yield Finding(
        code=FindingCode.NOT_CHECKED,
        message=f"The default window starts at {format_time(window.start)}, and leaves out "
        f"{counted(total, 'older sample')}{whole}. {_cover_all(older, window)}",
    )


def older_peaks(streams: Sequence[Stream], older: Window, window: Window) -> Iterator[Finding]:
    """Names a workload's higher peaks before the window, even in pods that had ended by then."""
    for signal, name, per_mib in _PEAKS:
        before, moment = _peak(streams, signal, older)
        if before > 0 and before > (since := _peak(streams, signal, window)[0]):
            yield Finding(
                code=FindingCode.PARTIAL_DATA if before > since * _MUCH_HIGHER else FindingCode.NOT_CHECKED,
                message=f"A higher {name} peak, {before / per_mib:,.0f} MiB at {format_time(moment)}, is "
                f"older than the window and was left out. {_cover_all(older, window)}",
            )


def _cover_all(older: Window, window: Window) -> str:
    return f"--window {math.ceil((window.end - older.start) / DAY_SECONDS)}d covers all."


def _peak(streams: Sequence[Stream], signal: Signal, window: Window) -> tuple[float, float]:
    """Returns the highest value and its time, or zeros if there is none."""
    peak = 0.0, 0.0
    for samples in (stream.samples.within(window) for stream in streams):
        if signal in samples.values and len(row := np.nan_to_num(samples.values[signal])):
            peak = max(peak, (float(row.max()), float(samples.times[row.argmax()])))
    return peak


def disagreements(streams: Sequence[Stream], window: Window) -> Iterator[Finding]:
    """Names a workload's conflicting rows. The higher value suits two replicas, but not two GPUs of a pod."""
    first: dict[bool, float] = {}
    for signal, times in _clashes(streams):
        if len(inside := times[(times > window.start) & (times <= window.end)]):
            on_gpu = signal in GPU_SIGNALS
            first[on_gpu] = min(first.get(on_gpu, math.inf), float(inside.min()))
    if True in first:
        yield Finding(
            code=FindingCode.PARTIAL_DATA,
            message=f"Several rows give its GPU use at one time, first at {format_time(first[True])}, so it "
            "may hold several GPUs. Tell them apart with a gpu or pod column; for nvidia-smi, log uuid.",
            keeps=("gpu",),
        )
    elif first:
        yield Finding(
            code=FindingCode.NOT_CHECKED,
            message=f"Rows for one time disagree, first at {format_time(first[False])}; the higher value "
            "was used. If they are replicas, add a pod column.",
        )


def _clashes(streams: Sequence[Stream]) -> Iterator[tuple[Signal, Array]]:
    """Yields the times of conflicting rows, within each file and between files of the same pod and GPU."""
    alike: dict[object, list[Stream]] = defaultdict(list)
    for stream in streams:
        yield from stream.clashes.items()
        alike[stream.pod, stream.device].append(stream)
    for group in (group for group in alike.values() if len(group) > 1):
        times = np.concatenate([stream.samples.times for stream in group])
        for signal in {signal for stream in group for signal in stream.samples.values}:
            yield signal, clashes(times, np.concatenate([stream.samples.get(signal) for stream in group]))
