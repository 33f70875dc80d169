"""Requests and limits as admission counts them: integers by resource name, CPU in millicores."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from models.quantities import describe_bytes, format_cores, parse_quantity
from models.sizes import Resource, Size, is_gpu_resource

Amounts = dict[str, int]


class Resources(NamedTuple):
    requests: Amounts
    limits: Amounts


class Obstacle(NamedTuple):
    """Why a size is not admitted today, or, as `unknown`, why that could not be checked."""

    availability: Literal["repartition", "blocked", "unknown"]
    resource: Resource
    text: str = ""
    container: str | None = None


def resources_of(size: Size) -> Resources:
    """With a limit standing in for a missing request, as the API server has it."""
    requests = _amounts(size.reserved_cores, size.reserved_bytes)
    limits = _amounts(size.cpu_limit_cores, size.memory_limit_bytes)
    if size.gpu and is_gpu_resource(size.gpu.resource):
        requests[size.gpu.resource] = limits[size.gpu.resource] = size.gpu.count
    return Resources(requests, limits)


def _amounts(cores: float | None, size_bytes: int | None) -> Amounts:
    amounts = {} if cores is None else {"cpu": math.ceil(round(cores * 1000, 6))}
    return amounts if size_bytes is None else {**amounts, "memory": size_bytes}


def pod_total(containers: Iterable[tuple[Amounts, bool]]) -> Amounts:
    """The sum of the containers, or the largest init container (True) where that is more."""
    total: Amounts = {}
    largest: Amounts = {}
    for amounts, init in containers:
        for name, amount in amounts.items():
            if init:
                largest[name] = max(largest.get(name, 0), amount)
            else:
                total[name] = total.get(name, 0) + amount
    return total | {name: max(amount, total.get(name, 0)) for name, amount in largest.items()}


def scaled_sum(parts: Iterable[tuple[Amounts, int]]) -> Amounts:
    total: Amounts = {}
    for amounts, count in parts:
        for name, amount in amounts.items():
            total[name] = total.get(name, 0) + amount * count
    return total


def read_amounts(quantities: Mapping[str, object] | None) -> Amounts:
    """The CPU, memory and GPU entries of a resource list."""
    read = {name: read_amount(name, str(text)) for name, text in (quantities or {}).items() if kind_of(name)}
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
