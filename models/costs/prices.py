"""A price list: the shape of a price file, and the built-in one."""

import datetime
import tomllib
from importlib import resources
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from models.devices.catalog import Catalog
from models.report import Prices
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
