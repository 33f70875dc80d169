"""Says what the files hold that the advice does not rest on: older rows, and rows that disagree."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from collectors.files.streams import Stream
from models.findings import Finding, FindingCode
from models.quantities import MIB
from models.samples.series import GPU_SIGNALS, Signal, clashes
from models.sizing.wording import counted, listed
from models.usage.buckets import DAY_SECONDS, Array, Window

_MUCH_HIGHER = 1.1  # an older peak this far above the window's lowers the confidence too
_PEAKS = ((Signal.MEMORY, "memory", MIB), (Signal.GPU_MEMORY, "GPU memory", 1))


def format_time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"


def older_rows(streams: Sequence[Stream], older: Window, window: Window) -> Iterator[Finding]:
    """For the report. `older` runs from just before the first sample to the window's start."""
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
    """For one workload, counting its pods that ended before the window too."""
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
    """The value and its time; zeros if there is none."""
    peak = 0.0, 0.0
    for samples in (stream.samples.within(window) for stream in streams):
        if signal in samples.values and len(row := np.nan_to_num(samples.values[signal])):
            peak = max(peak, (float(row.max()), float(samples.times[row.argmax()])))
    return peak


def disagreements(streams: Sequence[Stream], window: Window) -> Iterator[Finding]:
    """For one workload. The higher value suits the larger of two replicas, but not two GPUs of one pod."""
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
    """Within each file, and between the files that have the same pod and GPU."""
    alike: dict[object, list[Stream]] = defaultdict(list)
    for stream in streams:
        yield from stream.clashes.items()
        alike[stream.pod, stream.device].append(stream)
    for group in (group for group in alike.values() if len(group) > 1):
        times = np.concatenate([stream.samples.times for stream in group])
        for signal in {signal for stream in group for signal in stream.samples.values}:
            yield signal, clashes(times, np.concatenate([stream.samples.get(signal) for stream in group]))
