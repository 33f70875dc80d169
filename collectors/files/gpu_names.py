"""Gives each GPU of the nvidia-smi logs an entry of its own, across files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from collectors.files.layouts import squashed
from collectors.files.streams import GPU_KIND, Stream
from models.usage.workloads import Device


def name_gpus(streams: Sequence[Stream]) -> list[Stream]:
    """`gpu-0` by its index. GPUs that would share a name add their host, their UUID or their file."""
    gpus = _gpus([stream for stream in streams if stream.key.kind == GPU_KIND and not stream.key.name])
    names = [_name(gpu[0]) for gpu in gpus]
    for more in (_host, _uuid, _file, None):
        shared = {name for name, count in Counter(names).items() if count > 1}
        for place, (name, gpu) in enumerate(zip(names, gpus, strict=True)):
            if name in shared and (suffix := more(gpu[0]) if more else str(place + 1)):
                names[place] = f"{name}-{suffix}"
    named = [
        replace(stream, key=stream.key._replace(name=name), pod=name, device=_as_one(stream, gpu[0]))
        for name, gpu in zip(names, gpus, strict=True)
        for stream in gpu
    ]
    return [stream for stream in streams if stream.key.name] + named


def _gpus(streams: Sequence[Stream]) -> list[list[Stream]]:
    """Without a UUID, logs of the same slot are one GPU's, as after a rotation, unless they ran together."""
    by_slot: dict[object, list[list[Stream]]] = defaultdict(list)
    for stream in streams:
        device = _device(stream)
        gpus = by_slot[
            device.uuid or (device.node, device.index, device.instance, squashed(device.model_name))
        ]
        fitting = (gpu for gpu in gpus if device.uuid or not any(_differ(stream, other) for other in gpu))
        if (gpu := next(fitting, None)) is None:
            gpus.append([stream])
        else:
            gpu.append(stream)
    return [gpu for gpus in by_slot.values() for gpu in gpus]


def _differ(one: Stream, other: Stream) -> bool:
    """Whether two files tell different stories of the same stretch of time."""
    first, second = one.samples, other.samples
    start, end = max(first.times[0], second.times[0]), min(first.times[-1], second.times[-1])
    if one.file == other.file or start > end:
        return False
    parts = [(each.times >= start) & (each.times <= end) for each in (first, second)]
    pairs = [(first.times, second.times), *((row, second.get(name)) for name, row in first.values.items())]
    return not all(np.array_equal(a[parts[0]], b[parts[1]], equal_nan=True) for a, b in pairs)


def _device(stream: Stream) -> Device:
    return stream.device or Device("")


def _as_one(stream: Stream, first: Stream) -> Device:
    return replace(_device(first), instance="", model_name=_device(stream).model_name)


def _name(stream: Stream) -> str:
    device = _device(stream)
    return f"gpu-{device.index or _uuid(stream) or device.instance.lower() or 0}"


def _host(stream: Stream) -> str:
    return stream.node


def _uuid(stream: Stream) -> str:
    return _device(stream).uuid.removeprefix("GPU-")[:8]


def _file(stream: Stream) -> str:
    return Path(stream.file).name.split(".")[0]
