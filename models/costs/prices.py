"""A price list, and what an hour of one pod costs under it."""

import datetime
import math
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from models.devices.catalog import Catalog, GpuModel, cards_held, slice_share
from models.report import Prices
from models.sizes import Gpu
from models.values import Value


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _day(value: object) -> object:
    if isinstance(value, datetime.datetime):
        return value.date()
    if isinstance(value, datetime.date):
        return value
    try:
        return datetime.date.fromisoformat(str(value).strip())
    except ValueError:
        raise ValueError("give a day such as 2026-11-09") from None


Rate = Annotated[float, BeforeValidator(_number), Field(ge=0, le=1e12)]
Amount = Annotated[float, BeforeValidator(_number), Field(ge=1e-6, le=1e12)]


class Unit(Value):
    """Something billed by the hour. Under bundle billing it includes some CPU and memory."""

    model_config = ConfigDict(extra="forbid")

    hour: Rate
    cpu_cores: Amount | None = None
    memory_gib: Amount | None = None


class CardPrice(Unit):
    slices: dict[Annotated[str, Field(pattern=r"^[0-9]+g\.[0-9]+gb")], Rate] = Field(default_factory=dict)
    """By the hour, for MIG profiles that are not billed as their share of the card."""


class PriceList(Value):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    currency: str = Field(min_length=1, max_length=12)
    date: Annotated[datetime.date, BeforeValidator(_day)]
    source: str = Field(min_length=1, max_length=200)
    billing: Literal["all-in", "additive", "bundle"]
    cpu_core_hour: Rate | None = None
    memory_gib_hour: Rate | None = None
    cpu_unit: Unit | None = None
    """Bundle billing: the unit of pods without a GPU."""
    gpus: dict[str, CardPrice] = Field(default_factory=dict)
    """By the catalogue's id, or any name of the card."""

    @model_validator(mode="after")
    def _fits_its_billing(self) -> Self:
        """Refuses a key that the billing rule would ignore, since its author expects it to count."""
        units: dict[str, Unit] = {f"gpus.{name}": price for name, price in self.gpus.items()}
        if self.billing == "bundle":
            if self.cpu_core_hour is not None or self.memory_gib_hour is not None:
                raise ValueError("bundle billing takes [cpu_unit], not cpu_core_hour or memory_gib_hour")
            for name, unit in (units | ({"cpu_unit": self.cpu_unit} if self.cpu_unit else {})).items():
                if unit.cpu_cores is None or unit.memory_gib is None:
                    raise ValueError(f"{name} needs the cpu_cores and memory_gib that one unit includes")
            return self
        if self.cpu_unit or any(unit.cpu_cores or unit.memory_gib for unit in units.values()):
            raise ValueError('cpu_unit, cpu_cores and memory_gib need billing = "bundle"')
        rates = (self.cpu_core_hour, self.memory_gib_hour)
        if None in rates and (self.billing == "additive" or rates != (None, None)):
            raise ValueError("give both cpu_core_hour and memory_gib_hour; 0 means free")
        return self

    @property
    def about(self) -> Prices:
        return Prices(currency=self.currency, date=self.date.isoformat(), source=self.source)

    def by_card(self, catalog: Catalog) -> dict[str, CardPrice]:
        """Returns the prices by an entry's `gpu_model`: the catalogue's id, or else the name as written."""
        return {card.id if (card := catalog.find(name)) else name: price for name, price in self.gpus.items()}


def built_in_prices() -> PriceList:
    text = resources.files("models.costs").joinpath("prices.toml").read_text("utf-8")
    return PriceList.model_validate(tomllib.loads(text))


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
