"""The cost and performance models, and what else a user can choose. See docs/sizing.md for each number."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Literal

from models.devices.catalog import Catalog, GpuModel, load_catalog
from models.errors import UsageError
from models.kube.kinds import Kind, load_kinds
from models.runtimes.catalog import Runtime, load_runtimes
from models.sizes import MODEL_NAMES, ModelName, Scheduler
from models.usage.buckets import HOUR_SECONDS
from models.usage.latency import LatencyLimit


@dataclass(frozen=True)
class Policy:
    """Headroom is a share: 0.1 adds a tenth. No percentile applies to memory, since running out kills."""

    cpu_percentile: float
    """Of 15-minute means. Too little CPU only slows a container, so the rarest load may go uncovered."""
    cpu_recent_percentile: float
    """The same over the last three days, so that a grown load is not outvoted by its past."""
    cpu_headroom: float
    """Over the higher of the two, but never past the busiest five minutes: no more was ever wanted."""
    steady_headroom: float
    """Over typical CPU and memory use. A flat load has no peaks above it to stand in for headroom."""
    memory_headroom: float
    """Over the peak."""
    memory_cushion_mib: float
    """The most that is added where use varies. Small containers overrun by amounts, not by shares."""
    gpu_percentile: float
    """Of 15-minute means while the GPU is active."""
    gpu_headroom: float
    """Over that percentile. At 0.15 a new slice starts below the 90% at which it would be told to grow."""
    gpu_memory_headroom: float
    """Over the peak."""
    gpu_memory_spread: float
    """The share of the usual swing in GPU memory that is added: what varies will find a higher peak."""
    failure_increase: float
    """Over a limit that was hit, by an OOM kill or by throttling. The true need is hidden behind it."""


COST = Policy(
    cpu_percentile=93.5,
    cpu_recent_percentile=85,
    cpu_headroom=0,
    steady_headroom=0.10,
    memory_headroom=0.05,
    memory_cushion_mib=256,
    gpu_percentile=95,
    gpu_headroom=0.15,
    gpu_memory_headroom=0.05,
    gpu_memory_spread=0.2,
    failure_increase=0.25,
)
PERFORMANCE = Policy(
    cpu_percentile=98,
    cpu_recent_percentile=98,
    cpu_headroom=0.2,
    steady_headroom=0.20,
    memory_headroom=0.15,
    memory_cushion_mib=512,
    gpu_percentile=99,
    gpu_headroom=0.25,
    gpu_memory_headroom=0.08,
    gpu_memory_spread=0.45,
    failure_increase=0.5,
)

Policies = Mapping[ModelName, Policy]

_DEFAULTS: Policies = {"cost": COST, "performance": PERFORMANCE}
# Wide enough for any real choice, narrow enough to catch 15 written for 0.15, or 0.95 for 95.
_SHARE = (0.0, 3.0, "a share from 0 to 3, such as 0.15 for 15%")
_PERCENTILE = (50.0, 100.0, "a percentile from 50 to 100")
_RANGES = {
    "cpu_percentile": _PERCENTILE,
    "cpu_recent_percentile": _PERCENTILE,
    "gpu_percentile": _PERCENTILE,
    "memory_cushion_mib": (0.0, 65536.0, "MiB from 0 to 65536"),
    "failure_increase": (0.1, 3.0, "a share from 0.1 to 3, such as 0.25 for 25%"),
}


def policies_of(tuning: Mapping[ModelName, Mapping[str, float]]) -> Policies:
    """Returns both models, cost first, with a user's overrides. A senseless one is a UsageError."""
    for name, overrides in tuning.items():
        if name not in MODEL_NAMES:
            raise UsageError(f"There is no model {name!r} to tune.", "Use [cost] or [performance].")
        for key, value in overrides.items():
            _check(name, key, value)
    return {
        name: replace(policy, **tuning[name]) if tuning.get(name) else policy
        for name, policy in _DEFAULTS.items()
    }


def _check(model: str, key: str, value: object) -> None:
    keys = [field.name for field in fields(Policy)]
    if key not in keys:
        raise UsageError(f"[{model}] has no setting {key!r}.", f"Its settings are {', '.join(keys)}.")
    low, high, wanted = _RANGES.get(key, _SHARE)
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if not low <= number <= high:
        raise UsageError(f"[{model}] {key} cannot be {value!r}.", f"Give {wanted}.")


@dataclass(frozen=True)
class Options:
    catalog: Catalog = field(default_factory=load_catalog)
    kinds: Mapping[str, Kind] = field(default_factory=load_kinds)
    runtimes: Mapping[str, Runtime] = field(default_factory=load_runtimes)
    target_gpu: GpuModel | None = None  # the card to size for, where it is not the one measured
    min_history_seconds: float = HOUR_SECONDS
    policy: Literal["default", "kruize"] = "default"
    max_slowdown: float = 0.10  # of the performance model: 0.10 is a tenth longer
    latency_limits: tuple[LatencyLimit, ...] = ()
    sharing: Scheduler | None = None  # advise fractions for this scheduler
    mig_strategy: Literal["single", "mixed"] | None = None  # for when nodes cannot be read
    tuning: Mapping[ModelName, Mapping[str, float]] = field(default_factory=dict)  # overrides of a Policy
