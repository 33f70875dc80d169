"""What a workload asks of a GPU, in shares of one whole card, so that cards and slices compare."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from models.devices.catalog import Catalog, GpuModel
from models.report import GpuNeed
from models.sizing.policy import Policy
from models.sizing.statistics import average, highest, known, percentile, ranked
from models.sizing.timeline import Timeline, activity, mean_activity, on_grid
from models.usage.buckets import Array, Metric, Usage, merge

ACTIVE = 0.01
BURST = 0.05  # one such reading is work, however low the mean
FLICKER = 0.02  # such readings are work if they keep coming; an idle card can read 1%
SATURATED = 0.9  # of a slice: what it would have used beyond that is hidden

_BURST_HEADROOM = 0.12  # a new slice starts just below saturation
CONTEXT_MIB = 256  # CUDA's own memory differs between a card and a slice, and between drivers


@dataclass(frozen=True)
class Load:
    """Compute or memory bandwidth over the active buckets."""

    means: Array  # ranked
    burst: float  # the peak that half of the buckets reach

    def level(self, policy: Policy) -> float:
        return max(percentile(self.means, policy.gpu_percentile), self.burst)

    def need(self, policy: Policy) -> float:
        sustained = percentile(self.means, policy.gpu_percentile) * (1 + policy.gpu_headroom)
        return min(max(sustained, self.burst * (1 + _BURST_HEADROOM)), 1.0)


@dataclass(frozen=True)
class Demand:
    compute: Load
    bandwidth: Load | None
    bursts: Array  # each active bucket's peak; a whole card where a slice was saturated
    busy: float  # the mean share of active time in which a kernel ran
    by_sms: bool  # compute is SM activity, not time busy
    memory_peak_mib: float
    memory_swing_mib: float  # from the median to percentile 95, so that one spike is not counted twice

    def need(self, policy: Policy) -> GpuNeed:
        memory = self.memory_peak_mib * (1 + policy.gpu_memory_headroom) + CONTEXT_MIB
        return GpuNeed(
            memory_mib=round(memory + self.memory_swing_mib * policy.gpu_memory_spread),
            compute_share=round(self.compute.need(policy), 4),
            bandwidth_share=round(self.bandwidth.need(policy), 4) if self.bandwidth else None,
        )


class CardUse(NamedTuple):
    """The worst device in each of a timeline's container buckets. Shares are of a whole card."""

    own: Array  # time busy as a share of the device held, which says whether it was active
    busy: Array
    peak: Array
    burst: Array  # the peak, or a whole card where a saturated slice hides it
    sms: Array
    bandwidth: Array


def card_use(timeline: Timeline, catalog: Catalog, card: GpuModel | None = None) -> CardUse:
    """With `card`, on that model alone: a share of one model is no guide to another."""
    models = {name: catalog.find(name) for name in {each.device.model_name for each in timeline.devices}}
    parts: dict[tuple[str, str | None], list[Usage]] = {}
    for each in timeline.devices:
        if card is None or is_like(models[each.device.model_name], card):
            parts.setdefault((each.device.model_name, each.device.profile), []).append(each.usage)
    uses = []
    for (name, profile), usages in parts.items():
        worst = timeline.gpu if len(usages) == len(timeline.devices) else merge(usages)
        uses.append(_in_whole_cards(worst, timeline.container, models[name], profile))
    return uses[0] if len(uses) == 1 else CardUse(*np.fmax.reduce(np.array(uses)))


def is_like(model: GpuModel | None, card: GpuModel) -> bool:
    """The same model, or its twin in another housing, with the very same slices."""
    return model is card or bool(model and card.profiles and model.profiles == card.profiles)


def demand_of(use: CardUse, memory_mib: Array) -> Demand:
    """`use` must have an active bucket, and `memory_mib` a known one."""
    active = use.own >= ACTIVE
    _, busy, peaks, bursts, sms, bandwidth = use if active.all() else (row[active] for row in use)
    # SM and bandwidth activity come as peaks alone; they are taken to rise and fall with time busy.
    duty = busy / peaks
    memory, by_sms = ranked(memory_mib), highest(sms) is not None
    return Demand(
        compute=_load(np.where(np.isnan(sms), peaks, sms) if by_sms else peaks, duty),
        bandwidth=_load(bandwidth, duty) if 2 * len(known(bandwidth)) >= len(bandwidth) else None,
        bursts=bursts,
        busy=average(busy),
        by_sms=by_sms,
        memory_peak_mib=float(memory[-1]),
        memory_swing_mib=percentile(memory, 95) - percentile(memory, 50),
    )


def _load(peaks: Array, duty: Array) -> Load:
    return Load(ranked(peaks * duty), percentile(ranked(peaks), 50))


def _in_whole_cards(usage: Usage, grid: Usage, card: GpuModel | None, profile_name: str | None) -> CardUse:
    def placed(values: Array) -> Array:
        return on_grid(np.minimum(values, 1.0), usage, grid)

    peak = activity(usage)
    if Metric.ENGINE_PEAK in usage.series:
        peak = np.fmax(peak, usage.series[Metric.ENGINE_PEAK])
    mean, peak = placed(mean_activity(usage)), placed(peak)
    sms, dram = placed(usage.get(Metric.SM_PEAK)), placed(usage.get(Metric.DRAM_PEAK))
    profile = card.profile(profile_name) if card and profile_name else None
    if not card or not profile:
        return CardUse(mean, mean, peak, peak, sms, dram)
    share, bandwidth = card.sm_share(profile), profile.memory_slices / card.memory_slices
    bursts = np.where(peak >= SATURATED, 1.0, peak * share)
    return CardUse(mean, mean * share, peak * share, bursts, sms * share, dram * bandwidth)
