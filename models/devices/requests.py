"""A Size, read from and written to a container's `resources` and its pod's annotations.

The one place that knows how each scheduler spells a GPU, so that reports, `patch` and `apply` agree.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from models.devices.nvidia import (
    HAMI_CORES,
    HAMI_MEMORY,
    HAMI_PERCENT,
    HAMI_RESOURCES,
    SHARED_SUFFIX,
    WHOLE_GPU,
    is_gpu_resource,
    profile_of,
)
from models.quantities import MIB, format_bytes, format_cores, parse_bytes, parse_cores
from models.sizes import CLAIM_RESOURCE, Gpu, Share, Size
from models.values import Json, dig

FRACTION_RESOURCE = "gpu-fraction"

_FRACTION, _MEMORY, _DEVICES = "gpu-fraction", "gpu-memory", "gpu-fraction-num-devices"
_FRACTION_CONTAINER = "gpu-fraction-container-name"

T = TypeVar("T")


def read_size(resources: Mapping[str, Any] | None, container: str = "", pod: Json | None = None) -> Size:
    """Reads a container's Size. `pod` is the pod or template around it. A bad quantity is a ValueError."""
    resources = resources or {}
    requests, limits = resources.get("requests") or {}, resources.get("limits") or {}
    gpu = _read_gpu({**requests, **limits}) or _read_fraction(container, pod or {})
    if gpu is None and resources.get("claims"):
        gpu = Gpu(resource=CLAIM_RESOURCE, count=len(resources["claims"]), share=Share(by="dra"))
    return Size(
        cpu_request_cores=_optional(parse_cores, requests.get("cpu")),
        cpu_limit_cores=_optional(parse_cores, limits.get("cpu")),
        memory_request_bytes=_optional(parse_bytes, requests.get("memory")),
        memory_limit_bytes=_optional(parse_bytes, limits.get("memory")),
        gpu=gpu,
    )


def _optional(convert: Callable[[Any], T], value: object) -> T | None:
    return None if value is None else convert(value)


def _read_gpu(amounts: Mapping[str, Any]) -> Gpu | None:
    for resource, amount in amounts.items():
        if is_gpu_resource(resource) and (count := _optional(parse_bytes, amount)):
            share = Share(by="time-slicing") if resource.endswith(SHARED_SUFFIX) else _read_hami(amounts)
            return Gpu(resource=resource, count=count, profile=profile_of(resource), share=share)
    # HAMi adds the count itself to a container that asks only for memory or cores.
    share = None if WHOLE_GPU in amounts else _read_hami(amounts)
    return Gpu(resource=WHOLE_GPU, count=1, share=share) if share else None


def _read_hami(amounts: Mapping[str, Any]) -> Share | None:
    memory_mib, percent, cores = (_optional(parse_bytes, amounts.get(key)) for key in HAMI_RESOURCES)
    if memory_mib is None and percent in (None, 100) and cores == 100:
        return None  # HAMi 2.7 writes this on a container that has the card to itself
    if memory_mib is None and percent is None and cores is None:
        return None
    fraction = min(percent / 100, 1) if percent else None
    return Share(by="hami", fraction=fraction, memory_mib=memory_mib or None, compute_percent=cores)


def _runai_memory(container: str, bound: str) -> str:
    return f"nvidia.com/container.{container}.gpu-memory.{bound}"


def _read_fraction(container: str, pod: Json) -> Gpu | None:
    annotations = dig(pod, "metadata", "annotations") or {}
    if (amount := annotations.get(_runai_memory(container, "request"))) is not None:
        share = Share(by="runai", memory_mib=max(parse_bytes(amount) // MIB, 1))
        return Gpu(resource=FRACTION_RESOURCE, count=1, share=share)
    holder = annotations.get(_FRACTION_CONTAINER) or dig(pod, "spec", "containers", 0, "name")
    if holder != container or not (_FRACTION in annotations or _MEMORY in annotations):
        return None
    share = Share(
        by="runai" if dig(pod, "spec", "schedulerName") == "runai-scheduler" else "kai",
        fraction=_optional(parse_cores, annotations.get(_FRACTION)),
        memory_mib=_optional(parse_bytes, annotations.get(_MEMORY)),
    )
    return Gpu(resource=FRACTION_RESOURCE, count=parse_bytes(annotations.get(_DEVICES, 1)), share=share)


def resource_changes(resources: Mapping[str, Any] | None, wanted: Size) -> dict[str, dict[str, str | None]]:
    """Returns the keys to set under `requests` and `limits`; None removes a key.

    Values that already mean the same are left as they are spelt, so nothing to do is an empty result.
    """
    resources = resources or {}
    now = read_size(resources)
    changes: dict[str, dict[str, str | None]] = {"requests": {}, "limits": {}}
    fields: list[tuple[str, str, str, Callable[[Any], str]]] = [
        ("requests", "cpu", "cpu_request_cores", format_cores),
        ("limits", "cpu", "cpu_limit_cores", format_cores),
        ("requests", "memory", "memory_request_bytes", format_bytes),
        ("limits", "memory", "memory_limit_bytes", format_bytes),
    ]
    for section, key, field, spell in fields:
        if getattr(now, field) != getattr(wanted, field):
            changes[section][key] = _optional(spell, getattr(wanted, field))
    if wanted.gpu is not None and not wanted.gpu.is_claim:
        for section, keys in changes.items():
            keys.update(_gpu_changes(section, resources, wanted.gpu))
    return {section: keys for section, keys in changes.items() if keys}


def _gpu_changes(section: str, resources: Mapping[str, Any], gpu: Gpu) -> dict[str, str | None]:
    held = {
        key: parse_bytes(amount)
        for key, amount in (resources.get(section) or {}).items()
        if is_gpu_resource(key) or key in HAMI_RESOURCES
    }
    # A GPU must be a limit; it is a request too only where the manifest already says it twice.
    wanted = gpu_limits(gpu) if section == "limits" or any(held.values()) else {}
    changes: dict[str, str | None] = {key: None for key in held if held[key] and key not in wanted}
    return changes | {key: str(amount) for key, amount in wanted.items() if held.get(key) != amount}


def gpu_limits(gpu: Gpu) -> dict[str, int]:
    """Returns the entries under `limits` that ask for this GPU."""
    if gpu.resource == FRACTION_RESOURCE:
        return {}
    if gpu.share is None or gpu.share.by != "hami":
        return {gpu.resource: gpu.count}
    amounts = {
        WHOLE_GPU: gpu.count,
        HAMI_MEMORY: gpu.share.memory_mib,
        HAMI_PERCENT: round(gpu.share.fraction * 100) if gpu.share.fraction else None,
        HAMI_CORES: gpu.share.compute_percent,
    }
    return {key: amount for key, amount in amounts.items() if amount is not None}


def annotation_changes(container: str, pod: Json, wanted: Size) -> dict[str, str | None]:
    """Returns the pod annotations to set for a Run:ai or KAI fraction; None removes one."""
    now, gpu = _read_fraction(container, pod), wanted.gpu
    if gpu is None or now == gpu or (now is None and gpu.resource != FRACTION_RESOURCE):
        return {}
    held = dig(pod, "metadata", "annotations") or {}
    request, limit = _runai_memory(container, "request"), _runai_memory(container, "limit")
    values: dict[str, str | None] = dict.fromkeys((_FRACTION, _MEMORY, request, limit))
    if gpu.resource != FRACTION_RESOURCE or gpu.share is None:
        values |= {_DEVICES: None, _FRACTION_CONTAINER: None}
    elif request in held and gpu.share.memory_mib:
        values[request] = f"{gpu.share.memory_mib}Mi"
        if limit in held:
            roomy = parse_bytes(held[limit]) >= gpu.share.memory_mib * MIB
            values[limit] = held[limit] if roomy else values[request]
    else:
        if gpu.share.fraction:
            values[_FRACTION] = f"{gpu.share.fraction:g}"
        else:
            values[_MEMORY] = str(gpu.share.memory_mib)
        if container != dig(pod, "spec", "containers", 0, "name"):
            values[_FRACTION_CONTAINER] = container
    return {key: value for key, value in values.items() if held.get(key) != value}
