"""What a workload asks of a GPU, in shares of one whole card, so that cards and slices compare."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.devices.catalog import Catalog, GpuModel
from models.report import GpuNeed
from models.sizes import Gpu, ModelName
from models.sizing.policy import Policies, Policy
from models.sizing.statistics import highest, known, percentile, ranked
from models.sizing.sums import Sum, larger
from models.sizing.timeline import Timeline, activity, mean_activity, on_grid
from models.usage.buckets import Array, Metric, Usage, merge

ACTIVE = 0.01
BURST = 0.05  # one such reading is work, however low the mean
LOW_BURST = 0.02  # such readings are work if they keep coming; an idle card can read 1%
SATURATED = 0.9  # of a slice: what it would have used beyond that is hidden

_LEAST_BUSY = 1e-6  # a mean can be rounded to zero beside a burst
_BURST_HEADROOM = 0.12  # a new slice starts just below saturation
CONTEXT_MIB = 256  # CUDA's own memory differs between a card and a slice, and between drivers
_NOTHING = GpuNeed(memory_mib=0, compute_share=0)


@dataclass(frozen=True)
class Utilisation:
    """Compute or memory bandwidth over the active buckets."""

    means: Array  # ranked
    burst: float  # the peak that half of the buckets reach

    def level(self, policy: Policy) -> float:
        return max(percentile(self.means, policy.gpu_percentile), self.burst)

    def need(self, policy: Policy) -> Sum:
        """Returns the sustained level or the usual burst, whichever is more with its headroom."""
        rank, headroom, burst = policy.gpu_percentile, policy.gpu_headroom, self.burst
        level = percentile(self.means, rank)
        return larger(
            Sum("%", (level, f"at p{rank:g}"), (level * headroom, f"({headroom:.0%} of that)")),
            Sum("%", (burst, "usual burst"), (burst * _BURST_HEADROOM, f"({_BURST_HEADROOM:.0%} of that)")),
        )


class TimeAtWork(NamedTuple):
    """For each active bucket, the share of its time on a whole card for which a kernel runs.

    Then the most that SM and DRAM activity can have been on average, which is that share where unmeasured.
    """

    busy: Array
    sms: Array
    bandwidth: Array


@dataclass(frozen=True)
class GpuLoad:
    compute: Utilisation
    bandwidth: Utilisation | None
    bursts: Array  # each active bucket's peak; a whole card where a slice was saturated
    time: TimeAtWork
    spans: NDArray[np.intp]  # two rows: where each pod's active buckets start and stop
    by_sms: bool  # compute is SM activity, not time busy
    memory_peak_mib: float
    memory_spread_mib: float  # from the median to percentile 95, so that one spike is not counted twice

    def in_worst_run(self, values: Array) -> float:
        """Averages the active buckets' values over each pod's life, and returns the highest average."""
        sums, (starts, stops) = np.concatenate([[0], np.cumsum(values)]), self.spans
        return float(((sums[stops] - sums[starts]) / np.maximum(stops - starts, 1)).max())

    def memory_need(self, policy: Policy) -> Sum:
        peak, headroom, spread = self.memory_peak_mib, policy.gpu_memory_headroom, policy.gpu_memory_spread
        varying = self.memory_spread_mib * spread, f"({spread:.0%} of p95 less median)"
        return Sum(
            "MiB", (peak, "peak"), (peak * headroom, f"({headroom:.0%})"), (CONTEXT_MIB, "for CUDA"), varying
        )

    def need(self, policy: Policy, least: GpuNeed = _NOTHING) -> GpuNeed:
        def share(used: Utilisation, floor: float | None) -> float:
            return max(round(min(used.need(policy).total, 1.0), 4), floor or 0)

        return GpuNeed(
            memory_mib=max(round(self.memory_need(policy).total), least.memory_mib),
            compute_share=share(self.compute, least.compute_share),
            bandwidth_share=share(self.bandwidth, least.bandwidth_share) if self.bandwidth else None,
        )

    def needs(self, policies: Policies) -> dict[ModelName, GpuNeed]:
        """Returns each model's need. However it is tuned, performance never needs less than cost."""
        cost = self.need(policies["cost"])
        return {"cost": cost, "performance": self.need(policies["performance"], cost)}


class CardUse(NamedTuple):
    """The worst device in each of a timeline's container buckets. Shares are of a whole card."""

    own: Array  # time busy as a share of the device held, which says whether it was active
    busy: Array
    peak: Array
    burst: Array  # the peak, or a whole card where a saturated slice hides it
    sms: Array
    bandwidth: Array


def card_use(timeline: Timeline, catalog: Catalog, card: GpuModel | None = None) -> CardUse:
    """Measures use in shares of a whole card. With `card`, only devices of that model count."""
    models = {name: catalog.find(name) for name in {gpu.device.model_name for gpu in timeline.devices}}
    parts: dict[tuple[str, str | None], list[Usage]] = {}
    for gpu in timeline.devices:
        if card is None or has_same_profiles(models[gpu.device.model_name], card):
            parts.setdefault((gpu.device.model_name, gpu.device.profile), []).append(gpu.usage)
    uses = []
    for (name, profile), usages in parts.items():
        worst = timeline.gpu if len(usages) == len(timeline.devices) else merge(usages)
        uses.append(_in_whole_cards(worst, timeline.container, models[name], profile))
    return uses[0] if len(uses) == 1 else CardUse(*np.fmax.reduce(np.array(uses)))


def has_same_profiles(model: GpuModel | None, card: GpuModel) -> bool:
    """Tells whether it is the same model, or its twin in another housing with the very same slices."""
    return model is card or bool(model and card.profiles and model.profiles == card.profiles)


def load_of(timeline: Timeline, use: CardUse, memory_mib: Array) -> GpuLoad:
    """Summarises the active buckets. `use` must have one, and `memory_mib` a known value."""
    active = use.own >= ACTIVE
    own, busy, peaks, bursts, sms, bandwidth = use if active.all() else (row[active] for row in use)
    # SM and bandwidth activity come as peaks alone; they are taken to rise and fall with time busy.
    duty = busy / peaks
    memory, by_sms = ranked(memory_mib), highest(sms) is not None
    at_work = np.maximum(busy, _LEAST_BUSY)
    on_card = 1 - own + busy  # a slice's bucket would take only this long on a whole card
    buckets = np.flatnonzero(active) + timeline.container.first_bucket
    lives = [(pod.usage.first_bucket, pod.usage.last_bucket + 1) for pod in timeline.pods]
    return GpuLoad(
        compute=_load(np.where(np.isnan(sms), peaks, sms) if by_sms else peaks, duty),
        bandwidth=_load(bandwidth, duty) if 2 * len(known(bandwidth)) >= len(bandwidth) else None,
        bursts=bursts,
        time=TimeAtWork(*(np.fmin(row, at_work) / on_card for row in (at_work, sms, bandwidth))),
        spans=buckets.searchsorted(lives).T,
        by_sms=by_sms,
        memory_peak_mib=float(memory[-1]),
        memory_spread_mib=percentile(memory, 95) - percentile(memory, 50),
    )


def _load(peaks: Array, duty: Array) -> Utilisation:
    return Utilisation(ranked(peaks * duty), percentile(ranked(peaks), 50))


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
    share, bandwidth = card.sm_share(profile), card.bandwidth_share(profile)
    bursts = np.where(peak >= SATURATED, 1.0, peak * share)
    return CardUse(mean, mean * share, peak * share, bursts, sms * share, dram * bandwidth)


def bandwidth_in_use(need: GpuNeed) -> float:
    """Returns the share of bandwidth needed. Unmeasured, it is taken to be used whenever the card is busy."""
    return need.compute_share if need.bandwidth_share is None else need.bandwidth_share


def compute_cap(gpu: Gpu | None) -> float:
    """Returns the most that its activity can read. Only HAMi holds a pod below its device's 100%."""
    return min((gpu and gpu.share and gpu.share.compute_percent) or 100, 100) / 100
