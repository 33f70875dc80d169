"""What a user can choose about sizing and pricing, passed down as one value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from models.devices.catalog import Catalog, GpuModel, load_catalog
from models.kube.kinds import Kind, load_kinds
from models.runtimes.catalog import Runtime, load_runtimes
from models.sizes import ModelName
from models.usage.buckets import HOUR_SECONDS


@dataclass(frozen=True)
class Options:
    catalog: Catalog = field(default_factory=load_catalog)
    kinds: Mapping[str, Kind] = field(default_factory=load_kinds)
    runtimes: Mapping[str, Runtime] = field(default_factory=load_runtimes)
    target_gpu: GpuModel | None = None  # the card to size for, where it is not the one measured
    min_history_seconds: float = HOUR_SECONDS
    policy: Literal["default", "kruize"] = "default"
    max_slowdown: float = 0.10  # of the performance model: 0.10 is a tenth longer
    sharing: Literal["kai", "runai", "hami"] | None = None  # advise fractions for this scheduler
    mig_strategy: Literal["single", "mixed"] | None = None  # for when nodes cannot be read
    tuning: Mapping[ModelName, Mapping[str, float]] = field(default_factory=dict)  # overrides of a Policy
