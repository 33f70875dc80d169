"""Requests and limits as Kubernetes counts them: integers by resource name, CPU in millicores."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from models.devices.nvidia import is_gpu_resource
from models.quantities import describe_bytes, format_cores, parse_quantity
from models.sizes import Resource, Size
from models.values import Json, dig

Amounts = dict[str, int]


class Resources(NamedTuple):
    requests: Amounts
    limits: Amounts


def resources_of(size: Size) -> Resources:
    """Converts a size to amounts. A limit stands in for a missing request, as the API server has it."""
    requests = _amounts(size.reserved_cores, size.reserved_bytes)
    limits = _amounts(size.cpu_limit_cores, size.memory_limit_bytes)
    if size.gpu and is_gpu_resource(size.gpu.resource):
        requests[size.gpu.resource] = limits[size.gpu.resource] = size.gpu.count
    return Resources(requests, limits)


def _amounts(cores: float | None, size_bytes: int | None) -> Amounts:
    amounts = {} if cores is None else {"cpu": math.ceil(round(cores * 1000, 6))}
    return amounts if size_bytes is None else {**amounts, "memory": size_bytes}


def container_resources(container: Json) -> Resources:
    """Reads a container's amounts. A limit stands in for a missing request, before any default does."""
    limits = read_amounts(dig(container, "resources", "limits"))
    return Resources(limits | read_amounts(dig(container, "resources", "requests")), limits)


def runs_to_completion(init_container: Json) -> bool:
    """Tells an init container that ends from a sidecar, which starts among them and stays."""
    return init_container.get("restartPolicy") != "Always"


def pod_total(
    containers: Iterable[tuple[Resources, bool]],
    overhead: Amounts | None = None,
    budget: Resources | None = None,
) -> Resources:
    """Adds up a pod from its containers, given in order of start, each with whether it runs to its end.

    A pod needs the larger of all that stays running, and of any init container with the sidecars before it.
    """
    staying, starting = Resources({}, {}), Resources({}, {})
    for resources, completes in containers:
        for amounts, stays, starts in zip(resources, staying, starting, strict=True):
            for name, amount in amounts.items():
                if completes:
                    starts[name] = max(starts.get(name, 0), stays.get(name, 0) + amount)
                else:
                    stays[name] = stays.get(name, 0) + amount
    for stays, starts in zip(staying, starting, strict=True):
        stays |= {name: max(amount, stays.get(name, 0)) for name, amount in starts.items()}
    if budget:
        # A pod's limit stands in for its request only where no container states one.
        staying = Resources(
            budget.limits | staying.requests | budget.requests, staying.limits | budget.limits
        )
    for name, amount in (overhead or {}).items():
        staying.requests[name] = staying.requests.get(name, 0) + amount
        if name in staying.limits:
            staying.limits[name] += amount
    return staying


def pod_resources(pod: Json) -> Resources:
    """Adds up the requests and limits of a pod or a pod template."""
    spec = pod.get("spec") or {}
    inits = [
        (container_resources(container), runs_to_completion(container))
        for container in spec.get("initContainers") or ()
    ]
    others = [(container_resources(container), False) for container in spec.get("containers") or ()]
    return pod_total([*inits, *others], read_amounts(spec.get("overhead")), pod_budget(pod))


def pod_budget(pod: Json) -> Resources:
    """Reads `spec.resources`, which sets CPU and memory for all of a pod's containers together."""
    requests, limits = (read_amounts(dig(pod, "spec", "resources", part)) for part in ("requests", "limits"))
    return Resources(requests, limits)


def pod_requests(pod: Json) -> Amounts:
    return pod_resources(pod).requests


def only_gpus(amounts: Amounts) -> Amounts:
    return {name: amount for name, amount in amounts.items() if amount and is_gpu_resource(name)}


def gpus_of(pod: Json) -> Amounts:
    return only_gpus(pod_requests(pod))


def scaled_sum(parts: Iterable[tuple[Amounts, int]]) -> Amounts:
    total: Amounts = {}
    for amounts, count in parts:
        for name, amount in amounts.items():
            total[name] = total.get(name, 0) + amount * count
    return total


def read_amounts(quantities: Mapping[str, object] | None) -> Amounts:
    """Reads the entries of a resource list that are quantities."""
    read = {name: read_amount(name, str(text)) for name, text in (quantities or {}).items()}
    return {name: amount for name, amount in read.items() if amount is not None}


@lru_cache(maxsize=4096)
def read_amount(name: str, quantity: str) -> int | None:
    try:
        return math.ceil(parse_quantity(quantity) * (1000 if name == "cpu" else 1))
    except ValueError:
        return None


def kind_of(name: str) -> Resource | None:
    if name == "cpu":
        return "cpu"
    return "memory" if name == "memory" else "gpu" if is_gpu_resource(name) else None


def spell(name: str, amount: float) -> str:
    if name == "cpu":
        return format_cores(amount / 1000)
    return describe_bytes(amount) if name == "memory" else f"{amount:.0f}"
