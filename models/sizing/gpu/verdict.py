"""Every reason to keep a GPU as it is, in order; and only then a slice or a fraction."""

import numpy as np
from numpy.typing import NDArray

from models.devices.catalog import GpuModel
from models.devices.nvidia import MIG_DEVICE_CLASS
from models.findings import FindingCode
from models.report import GpuNeed, Outcome
from models.sizes import MODEL_NAMES, Gpu, ModelName
from models.sizing.case import Case
from models.sizing.evidence import ENOUGH_MEASURED_SECONDS
from models.sizing.gpu import fractions, idleness, ranks, reservations, signals, slices
from models.sizing.gpu.demand import ACTIVE, FLICKER, Demand, card_use, demand_of
from models.sizing.gpu.hardware import Fleet, fleet_of
from models.sizing.statistics import highest, percentile
from models.sizing.timeline import Timeline, card_of
from models.sizing.wording import duration
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric

# With these a GPU may still grow; any other finding that keeps it leaves it exactly as it is.
_MAY_GROW = (FindingCode.OOM_KILLED, FindingCode.SLICE_PLATEAU)
_SERVING_SECONDS = 4 * HOUR_SECONDS  # of buckets with a burst, where no mean reaches 1%


def size_gpu(case: Case, enough: bool) -> dict[ModelName, Gpu | None]:
    held = case.workload.current.gpu
    advised = _advise(case, held, enough) if held else None
    return {model: advised[model] if advised else held for model in MODEL_NAMES}


def _advise(case: Case, held: Gpu, enough: bool) -> dict[ModelName, Gpu] | None:
    name, card = card_of(case.timeline, case.options.catalog)
    if not _is_credible(case, held, card, enough):
        ranks.find_ranks(case, held, measured=False)
        return None
    idleness.find_idleness(case, held)
    signals.find_hang(case, card)
    ranks.find_ranks(case, held, measured=True)
    if held.profile and card and not card.profile(held.profile):
        name, card = f"The profile {held.profile} of {name}", None
    fleet = fleet_of(case, card) if card else None
    if fleet is None:
        advice = (
            "Use is reported, but no profile is guessed. Describe it under [[gpus]] in the settings file."
        )
        case.find(
            FindingCode.UNKNOWN_GPU, f"{name or 'Its card'} is not in the catalogue. {advice}", ("gpu",)
        )
    demand = _demand(case, fleet.card) if fleet and not case.has(FindingCode.GPU_METRICS_MISSING) else None
    needs = _needs(case, demand) if demand else {}
    reservations.find_reservation(case, fleet, held, needs.get("performance"))
    if fleet:
        signals.find_mixed_cards(case, fleet.card)
        signals.find_plateau(case, case.history("gpu"), fleet.card, held)
    keeping = _keeping(case)
    if keeping or not fleet or not demand:
        case.step("gpu", f"It stays as it is, because of {', '.join(keeping)}.")
        return None
    if not case.sizes_only:
        _explain(case, demand, needs)
    return _fit(case, fleet, held, demand, needs)


def _keeping(case: Case) -> list[str]:
    codes = (each.code for each in case.findings if "gpu" in each.keeps and each.code not in _MAY_GROW)
    return list(dict.fromkeys(codes))


def _is_credible(case: Case, held: Gpu, card: GpuModel | None, enough: bool) -> bool:
    """Whether there are figures that are this workload's own, and that show it at its real work."""
    if signals.find_sharing(case, held):
        return False
    timeline = case.timeline
    if held.share and held.share.by == "dra" and not timeline.devices:
        message = "It gets its devices through a DRA claim, and no GPU metrics name its pods."
        case.find(
            FindingCode.GPU_CLAIM, f"{message} Turn on KUBERNETES_ENABLE_DRA in dcgm-exporter.", ("gpu",)
        )
        return False
    if case.has(FindingCode.CRASH_LOOPING) or case.distrusts("gpu"):
        return False
    if enough or (not timeline.devices and (timeline.running_seconds or case.workload.reading)):
        signals.find_gaps(case, held)
    return enough and bool(timeline.gpu_coverage) and not signals.find_conflict(case, card)


def _demand(case: Case, card: GpuModel) -> Demand | None:
    timeline = case.history("gpu")
    use = card_use(timeline, case.options.catalog, card)
    active = use.own >= ACTIVE
    if timeline.running[active].sum() < ENOUGH_MEASURED_SECONDS:
        active |= (timeline.bursts >= FLICKER) & (use.peak > 0)
        if timeline.running[active].sum() < _SERVING_SECONDS:
            if not _keeping(case):
                _find_little_work(case, timeline, active)
            return None
        case.step(
            "gpu", "It works in bursts too short to lift a 15-minute mean to 1%, and is sized on those."
        )
        use = use._replace(own=np.where(active, ACTIVE, 0))
    return demand_of(use, case.history("gpu memory").gpu.get(Metric.GPU_MEMORY_PEAK))


def _find_little_work(case: Case, timeline: Timeline, active: NDArray[np.bool_]) -> None:
    """Only a GPU that never did anything may be called unneeded."""
    if not active.any():
        seen = f"Its GPU was never 1% active in {duration(timeline.running_seconds)} of running."
        advice = "It is kept, not sliced. If the workload has no use for a GPU, remove the request."
        case.find(FindingCode.GPU_UNUSED, f"{seen} {advice}", ("gpu",))
        return
    seen = (
        f"Its GPU reached {highest(timeline.bursts[active]):.0%} but worked for at most "
        f"{duration(timeline.running[active].sum())}, too little to show what it needs."
    )
    if timeline.running_pods and active[-HOUR_SECONDS // BUCKET_SECONDS :].any():
        advice = "It worked within the last hour, so it is kept. Run again when it has done more."
        case.find(FindingCode.TOO_LITTLE_DATA, f"{seen} {advice}", ("gpu",))
    else:
        case.find(FindingCode.GPU_UNUSED, f"{seen} It is kept, not sliced.", ("gpu",))


def _needs(case: Case, demand: Demand) -> dict[ModelName, GpuNeed]:
    cost, performance = (demand.need(case.policies[model]) for model in MODEL_NAMES)
    return {
        "cost": cost,
        "performance": GpuNeed(
            memory_mib=max(cost.memory_mib, performance.memory_mib),
            compute_share=max(cost.compute_share, performance.compute_share),
            bandwidth_share=demand.bandwidth
            and max(cost.bandwidth_share or 0, performance.bandwidth_share or 0),
        ),
    }


def _explain(case: Case, demand: Demand, needs: dict[ModelName, GpuNeed]) -> None:
    metric = "SM activity" if demand.by_sms else "time busy, since there is no SM activity metric"
    unmeasured = "" if demand.bandwidth else " Memory bandwidth was not measured."
    case.step("gpu", f"GPU memory peaked at {demand.memory_peak_mib:,.0f} MiB on the worst device.")
    case.step("gpu", f"Compute is judged by {metric}, in shares of a whole card.{unmeasured}")
    for model, need in needs.items():
        policy = case.policies[model]
        case.step(
            "gpu",
            f"With {policy.gpu_memory_headroom:.0%}, room for CUDA and {policy.gpu_memory_spread:.0%} of its "
            f"usual swing of {demand.memory_swing_mib:,.0f} MiB, it needs {need.memory_mib:,.0f} MiB.",
            model,
        )
        sustained = percentile(demand.compute.means, policy.gpu_percentile)
        bandwidth = (
            "" if need.bandwidth_share is None else f" and {need.bandwidth_share:.1%} of the bandwidth"
        )
        case.step(
            "gpu",
            f"While active, percentile {policy.gpu_percentile:g} is {sustained:.1%} and its usual burst is "
            f"{demand.compute.burst:.1%}. "
            f"With headroom it needs {need.compute_share:.1%} of the SMs{bandwidth}.",
            model,
        )


def _fit(
    case: Case, fleet: Fleet, held: Gpu, demand: Demand, needs: dict[ModelName, GpuNeed]
) -> dict[ModelName, Gpu] | None:
    card, need = fleet.card, needs["performance"]
    if held.share and held.share.by == "dra":
        fitting = next(
            (each.name for each in card.profiles[:-1] if not slices.shortfall(fleet, each, need)), None
        )
        hint = (
            f"a new claim for {fitting} from {MIG_DEVICE_CLASS} would do" if fitting else "no slice would do"
        )
        case.find(
            FindingCode.GPU_CLAIM,
            f"Its GPU comes from a DRA claim, which cannot be edited; {hint}.",
            ("gpu",),
        )
        return None
    if fractions.takes_fractions(case, held):
        return fractions.choose_fractions(case, card, held, demand, needs)
    if not held.profile and not case.held_by("gpu") and (not card.profiles or fractions.scheduler_of(case)):
        fractions.offer_sharing(case, card, demand, need)
    if card.profiles:
        return slices.choose_slices(case, fleet, held, demand, needs)
    case.outcomes.update({model: Outcome(gpu_need=each) for model, each in needs.items()})
    case.step("gpu", f"{card.id} has no MIG, so the card is kept.")
    if case.alternatives:
        message = f"{card.id} cannot be cut into slices, but this load leaves room to share it."
        case.find(FindingCode.NO_MIG, f"{message} See the fraction among its alternatives.", ("gpu",))
    return None
