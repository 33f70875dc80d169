"""The sums, labels and gauges that the HTML report and the dashboard both draw, from the report alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from models.costs.totals import add_known, totals_of
from models.devices.catalog import Catalog, GpuModel
from models.findings import FindingCode
from models.quantities import MIB, describe_bytes
from models.report import Recommendation, Report, Totals
from models.reporting.coverage import was_just_stopped
from models.reporting.priorities import has_ended, risk_of
from models.sizes import Gpu, ModelName, Size
from recommender.formats import summaries, words
from recommender.formats.entry_rows import changed_gpu


@dataclass(frozen=True)
class GpuHours:
    """Where some workloads' GPU-hours went. None is unknown."""

    held: float | None
    used: float | None
    idle: float
    resizing: float
    money: float | None
    money_recoverable: float | None
    unmeasured: float = 0  # held without credible telemetry
    alternatives: float = 0  # what --accept would free besides; not part of `recoverable`

    @classmethod
    def of(cls, totals: Totals, model: ModelName, unmeasured: float = 0) -> "GpuHours":
        spend, savings = totals.spend, totals.savings.get(model)
        return cls(
            held=spend.gpu_hours_held,
            used=spend.gpu_hours_used,
            idle=spend.gpu_hours_idle or 0,
            resizing=savings.gpu_hours if savings else 0,
            money=spend.money,
            money_recoverable=add_known([spend.money_idle, savings.money if savings else None]),
            unmeasured=unmeasured,
            alternatives=savings.gpu_hours_by_alternatives if savings else 0,
        )

    @property
    def recoverable(self) -> float | None:
        """Adds up idle and oversized hours. The sum is unknown, not zero, where no GPU was measured."""
        total = self.idle + self.resizing
        return total if total or self.used is not None else None

    @property
    def used_share(self) -> float | None:
        measured = (self.held or 0) - self.unmeasured
        return self.used / measured if self.used is not None and measured > 0 else None

    @property
    def parts(self) -> dict[str, float]:
        """Splits the hours that were held into the segments of a bar."""
        left, parts = self.held or 0, {}
        for name, hours in (("unmeasured", self.unmeasured), ("used", self.used), ("free", self.recoverable)):
            parts[name] = min(max(hours or 0, 0), left)
            left -= parts[name]
        return {"used": parts["used"], "kept": left, "free": parts["free"], "unmeasured": parts["unmeasured"]}


class AdviceLabel(NamedTuple):
    action: Literal["stop", "gpu", "fix", "resize", "keep", "none", "ended"]
    label: str
    tone: Literal["good", "warn", "bad", "info", "plain"]


def hours_of(entries: Sequence[Recommendation], model: ModelName) -> GpuHours:
    unmeasured = sum(
        entry.spend.gpu_hours_held or 0 for entry in entries if entry.spend.gpu_hours_used is None
    )
    return GpuHours.of(totals_of(entries), model, unmeasured)


def by_namespace(report: Report, model: ModelName, most: int) -> list[tuple[str | None, GpuHours]]:
    return _grouped(report.recommendations, lambda entry: entry.namespace, model, most)


def by_gpu_type(report: Report, model: ModelName, most: int) -> list[tuple[str | None, GpuHours]]:
    holders = (entry for entry in report.recommendations if entry.current.gpu or entry.spend.gpu_hours_held)
    return _grouped(holders, gpu_type, model, most)


def gpu_type(entry: Recommendation) -> str:
    return entry.gpu_model or (words.UNKNOWN if entry.current.gpu else "none")


def _grouped(
    entries: Iterable[Recommendation], name_of: Callable[[Recommendation], str], model: ModelName, most: int
) -> list[tuple[str | None, GpuHours]]:
    """Sums each group that held GPUs, largest first. Groups beyond `most` are summed under the name None."""
    groups: dict[str | None, list[Recommendation]] = defaultdict(list)
    for entry in entries:
        groups[name_of(entry)].append(entry)
    held = {name: sum(entry.spend.gpu_hours_held or 0 for entry in group) for name, group in groups.items()}
    names = sorted(filter(held.__getitem__, groups), key=lambda name: (-held[name], name))
    if len(names) > most:
        groups[None] = [entry for name in names[most - 1 :] for entry in groups[name]]
        names = [*names[: most - 1], None]
    return [(name, hours_of(groups[name], model)) for name in names]


def advice_label(entry: Recommendation, report: Report, model: ModelName) -> AdviceLabel:
    """Names the one thing to do about an entry."""
    if has_ended(entry, report):
        return AdviceLabel("ended", "Stopped" if was_just_stopped(entry) else "Ended", "plain")
    if entry.has(FindingCode.GPU_IDLE) and not entry.has(FindingCode.REGRESSED):
        return AdviceLabel("stop" if entry.should_stop else "gpu", f"{idle_label(entry)}: idle", "warn")
    if risk := risk_of(entry):
        return AdviceLabel("fix", risk, "bad")
    advised = entry.size(model)
    if advised.gpu != entry.current.gpu:
        return AdviceLabel("gpu", "Change GPU", "info")
    if advised != entry.current:
        return AdviceLabel("resize", "Resize", "good")
    if summaries.withholding(entry):
        return AdviceLabel("none", "No advice", "plain")
    return AdviceLabel("keep", "Keep", "plain")


def idle_label(entry: Recommendation) -> str:
    remedy = words.idle_remedy(entry)
    return remedy[0].upper() + remedy[1:]


@dataclass(frozen=True)
class Level:
    """A size, as a height on the resource's scale."""

    whose: str  # current, cost or performance
    value: float
    text: str


@dataclass(frozen=True)
class UsageGauge:
    """One resource's use beside its current and advised sizes, on one scale."""

    name: str  # gpu, gpu-memory, cpu or memory
    title: str
    format: Callable[[float], str]
    mean: float | None
    peak: float | None
    levels: tuple[Level, ...]
    share_of: str = ""  # the device held now, where it held another earlier

    @property
    def top(self) -> float:
        return max([self.mean or 0, self.peak or 0, *(level.value for level in self.levels)]) or 1


def gauges_of(entry: Recommendation, catalog: Catalog) -> list[UsageGauge]:
    """Returns the entry's gauges: GPU activity as a share of its device, CPU in cores, memories in bytes."""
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
    activity, share_of = (
        (seen.gpu_mean_share, seen.gpu_peak_share),
        words.gpu(held) if changed_gpu(entry) else "",
    )
    return [
        UsageGauge("gpu", "GPU activity", words.percent, *activity, compute, share_of),
        UsageGauge("gpu-memory", "GPU memory", describe_bytes, None, peak, room),
        *host,
    ]


def relative_compute(gpu: Gpu | None, held: Gpu, card: GpuModel | None) -> float | None:
    """Divides a device's compute by that of the one held now. Returns None if the catalogue cannot say."""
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
