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
    requests, limits = (
        {name: math.ceil(round(amount, 6)) for name, amount in pairs if amount is not None}
        for pairs in (
            (("cpu", _millicores(size.reserved_cores)), ("memory", size.reserved_bytes)),
            (("cpu", _millicores(size.cpu_limit_cores)), ("memory", size.memory_limit_bytes)),
        )
    )
    if size.gpu and is_gpu_resource(size.gpu.resource):
        requests[size.gpu.resource] = limits[size.gpu.resource] = size.gpu.count
    return Resources(requests, limits)


def _millicores(cores: float | None) -> float | None:
    return None if cores is None else cores * 1000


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
    sized = (name for name in quantities or {} if kind_of(name))
    read = {name: read_amount(name, str((quantities or {})[name])) for name in sized}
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
