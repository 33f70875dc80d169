"""What an hour of one pod costs under a price list, and each container's part of that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from models.costs.prices import CardPrice, PriceList, Unit
from models.devices.catalog import GpuModel
from models.devices.shares import cards_held, slice_share
from models.sizes import Gpu


class Charge(NamedTuple):
    """What one container is billed for. None is unknown."""

    cores: float | None
    gib: float | None
    cards: float | None = 0.0
    gpu_hour: float | None = 0.0  # for all of its cards or shares
    price: CardPrice | None = None

    @property
    def has_gpu(self) -> bool:
        return self.cards != 0


def gpu_hour(gpu: Gpu, card: GpuModel | None, price: CardPrice | None) -> float | None:
    cards = cards_held(gpu, card)
    if cards is None or price is None:
        return None
    if gpu.profile in price.slices and (share := slice_share(gpu.profile, card)):
        return price.slices[gpu.profile] * cards / share
    return price.hour * cards


def hourly(pod: Sequence[Charge], prices: PriceList) -> list[float | None]:
    """Splits a pod's hourly price among its containers. A GPU price that covers the pod leaves others 0."""
    if prices.billing == "additive":
        parts = ((charge.gpu_hour, _host_hour(charge, prices)) for charge in pod)
        return [None if gpu is None or host is None else gpu + host for gpu, host in parts]
    if not any(charge.has_gpu for charge in pod):
        if prices.billing == "bundle":
            return _cpu_units(pod, prices.cpu_unit)
        return [_host_hour(charge, prices) for charge in pod]
    if prices.billing == "all-in":
        return [charge.gpu_hour for charge in pod]
    units = _gpu_units(pod)
    return [None if charge.gpu_hour is None else charge.gpu_hour * units for charge in pod]


def _host_hour(charge: Charge, prices: PriceList) -> float | None:
    if prices.cpu_core_hour is None or prices.memory_gib_hour is None:
        return None
    if charge.cores is None and charge.gib is None:
        return 0.0 if charge.has_gpu else None  # a GPU log says nothing of CPU, yet the card has its price
    return (charge.cores or 0) * prices.cpu_core_hour + (charge.gib or 0) * prices.memory_gib_hour


def _cpu_units(pod: Sequence[Charge], unit: Unit | None) -> list[float | None]:
    """Bills a pod without a GPU in unrounded units, by whichever of CPU and memory makes more."""
    if unit is None or unit.cpu_cores is None or unit.memory_gib is None:
        return [None] * len(pod)
    if all(charge.cores is None and charge.gib is None for charge in pod):
        return [None] * len(pod)
    by_cpu = [(charge.cores or 0) / unit.cpu_cores for charge in pod]
    by_memory = [(charge.gib or 0) / unit.memory_gib for charge in pod]
    return [units * unit.hour for units in max(by_cpu, by_memory, key=sum)]


def _gpu_units(pod: Sequence[Charge]) -> float:
    """Returns the units billed for each GPU held: 80 GiB with one card that includes 74 makes 2.

    A slice or a fraction is taken as a unit of its own, with that share of the CPU and memory.
    """
    cards = sum(charge.cards or 0 for charge in pod)
    price = next((charge.price for charge in pod if charge.has_gpu and charge.price), None)
    if not cards or price is None or price.cpu_cores is None or price.memory_gib is None:
        return 1.0
    cores, gib = sum(charge.cores or 0 for charge in pod), sum(charge.gib or 0 for charge in pod)
    wanted = max(cores / price.cpu_cores, gib / price.memory_gib)
    unit = min(cards, 1.0)
    return 1.0 if wanted <= cards else math.ceil(round(wanted / unit, 9)) * unit / cards
