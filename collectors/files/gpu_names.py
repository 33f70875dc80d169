"""Gives each GPU of the nvidia-smi logs an entry of its own, across files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from collectors.files.formats import normalized
from collectors.files.streams import GPU_KIND, Stream
from models.usage.workloads import Device


def name_gpus(streams: Sequence[Stream]) -> list[Stream]:
    """`gpu-0` by its index. GPUs that would share a name add their host, their UUID or their file."""
    gpus = _gpus([stream for stream in streams if stream.key.kind == GPU_KIND and not stream.key.name])
    parts = [_name_parts(gpu[0], number) for number, gpu in enumerate(gpus, start=1)]
    names = [""] * len(gpus)
    for suffixes in zip(*parts, strict=True):
        counts = Counter(names)
        for place, suffix in enumerate(suffixes):
            if suffix and (not names[place] or counts[names[place]] > 1):
                names[place] += f"-{suffix}"
    named = [stream for stream in streams if stream.key.name]
    for name, gpu in zip((f"gpu{suffix}" for suffix in names), gpus, strict=True):
        for stream in gpu:
            device = replace(_device(gpu[0]), instance="", model_name=_device(stream).model_name)
            named.append(replace(stream, key=stream.key._replace(name=name), pod=name, device=device))
    return named


def _name_parts(stream: Stream, number: int) -> tuple[str, ...]:
    device = _device(stream)
    uuid, file = device.uuid.removeprefix("GPU-")[:8], Path(stream.file).name.split(".")[0]
    return device.index or uuid or device.instance.lower() or "0", stream.node, uuid, file, str(number)


def _gpus(streams: Sequence[Stream]) -> list[list[Stream]]:
    """Without a UUID, logs of one host and index are one GPU's, as after a rotation, unless they differ."""
    by_position: dict[object, list[list[Stream]]] = defaultdict(list)
    for stream in streams:
        device = _device(stream)
        position = device.node, device.index, device.instance, normalized(device.model_name)
        gpus = by_position[device.uuid or position]
        fitting = (gpu for gpu in gpus if device.uuid or not any(_differ(stream, other) for other in gpu))
        if (gpu := next(fitting, None)) is None:
            gpus.append([stream])
        else:
            gpu.append(stream)
    return [gpu for gpus in by_position.values() for gpu in gpus]


def _differ(one: Stream, other: Stream) -> bool:
    """Whether two files give different values for the same stretch of time."""
    first, second = one.samples, other.samples
    start, end = max(first.times[0], second.times[0]), min(first.times[-1], second.times[-1])
    if one.file == other.file or start > end:
        return False
    parts = [(samples.times >= start) & (samples.times <= end) for samples in (first, second)]
    pairs = [(first.times, second.times), *((row, second.get(name)) for name, row in first.values.items())]
    return not all(np.array_equal(a[parts[0]], b[parts[1]], equal_nan=True) for a, b in pairs)


def _device(stream: Stream) -> Device:
    return stream.device or Device("")
