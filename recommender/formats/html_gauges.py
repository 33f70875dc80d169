"""One entry's use beside its current and advised sizes, on one scale for each resource."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from models.devices.catalog import Catalog, GpuModel
from models.quantities import MIB, describe_bytes
from models.report import Recommendation
from models.sizes import Gpu, Size
from recommender.formats import words


@dataclass(frozen=True)
class Level:
    """A size, as a height on the resource's scale."""

    whose: str  # current, cost or performance
    value: float
    text: str


@dataclass(frozen=True)
class UsageGauge:
    name: str  # gpu, gpu-memory, cpu or memory
    title: str
    format: Callable[[float], str]
    mean: float | None
    peak: float | None
    levels: tuple[Level, ...]

    @property
    def top(self) -> float:
        return max([self.mean or 0, self.peak or 0, *(level.value for level in self.levels)]) or 1


def gauges_of(entry: Recommendation, catalog: Catalog) -> list[UsageGauge]:
    """GPU activity is a share of the device held now, CPU is in cores, and both memories are in bytes."""
    seen, card = entry.observed, catalog.find(entry.gpu_model)
    cpu = _levels(entry, lambda size: size.reserved_cores, lambda size: words.cores(size.reserved_cores))
    memory = _levels(entry, _memory_ceiling, lambda size: words.memory(_memory_ceiling(size)))
    host = [
        UsageGauge("cpu", "CPU", _cores, seen.cpu_mean_cores, seen.cpu_peak_cores, cpu),
        UsageGauge("memory", "Memory", describe_bytes, None, seen.memory_peak_bytes, memory),
    ]
    held = entry.current.gpu
    if held is None:
        return host

    def name(size: Size) -> str:
        return words.gpu(size.gpu)

    compute = _levels(entry, lambda size: relative_compute(size.gpu, held, card), name)
    room = _levels(entry, lambda size: _gpu_memory_bytes(size.gpu, card), name)
    room = tuple(replace(level, text=describe_bytes(level.value)) for level in room)
    peak = None if seen.gpu_memory_peak_mib is None else seen.gpu_memory_peak_mib * MIB
    return [
        UsageGauge("gpu", "GPU activity", words.percent, seen.gpu_mean_share, seen.gpu_peak_share, compute),
        UsageGauge("gpu-memory", "GPU memory", describe_bytes, None, peak, room),
        *host,
    ]


def relative_compute(gpu: Gpu | None, held: Gpu, card: GpuModel | None) -> float | None:
    """One device's compute over that of the one held now; None where the catalogue cannot say."""
    if gpu is None or (not gpu.is_exclusive and gpu != held):
        return None
    if gpu.profile == held.profile:
        return 1.0
    if card is None or any(device.profile and not card.profile(device.profile) for device in (gpu, held)):
        return None
    return card.sm_share(card.profile(gpu.profile)) / card.sm_share(card.profile(held.profile))


def _levels(
    entry: Recommendation, value_of: Callable[[Size], float | None], text_of: Callable[[Size], str]
) -> tuple[Level, ...]:
    sizes = {"current": entry.current, "performance": entry.performance, "cost": entry.cost}
    values = {whose: value_of(size) for whose, size in sizes.items()}
    return tuple(Level(whose, value, text_of(sizes[whose])) for whose, value in values.items() if value)


def _cores(amount: float) -> str:
    return f"{amount:.3g} cores" if 0.01 <= amount < 1000 else words.cores(amount)


def _memory_ceiling(size: Size) -> int | None:
    return size.memory_limit_bytes or size.memory_request_bytes


def _gpu_memory_bytes(gpu: Gpu | None, card: GpuModel | None) -> float | None:
    if gpu and gpu.share and gpu.share.memory_mib:
        return gpu.share.memory_mib * MIB
    if gpu is None or card is None:
        return None
    profile = card.profile(gpu.profile)
    if gpu.profile and not profile:
        return None
    # Time-slicing and MPS divide time; the figures are the whole device's.
    fraction = (
        gpu.share.fraction if gpu.share and gpu.share.by not in ("time-slicing", "mps", "dra") else None
    )
    return (profile.usable_mib if profile else card.memory_mib) * MIB * (fraction or 1)
