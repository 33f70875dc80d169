"""The smallest MIG profile that covers the need. None stands for the whole card throughout."""

from models.devices.catalog import GpuModel, MigProfile
from models.findings import FindingCode
from models.report import GpuNeed, Outcome, Slowdown
from models.sizes import Gpu, ModelName
from models.sizing.case import Case
from models.sizing.gpu.demand import SATURATED, Demand
from models.sizing.gpu.hardware import Fleet, request_for
from models.sizing.gpu.slowdown import LEAST_ACTIVITY, UNCHANGED, slowdown_of, too_slow
from models.sizing.statistics import average


def choose_slices(
    case: Case, fleet: Fleet, held: Gpu, demand: Demand, needs: dict[ModelName, GpuNeed]
) -> dict[ModelName, Gpu]:
    card = fleet.card
    now = card.profile(held.profile)
    chosen: dict[ModelName, Gpu] = {}
    least = 0  # performance may not go below the choice of cost
    for model, need in needs.items():
        least = _choose(case, model, fleet, least, now, demand, need)
        profile = card.profiles[least] if least < len(card.profiles) - 1 else None
        same = profile is now
        chosen[model] = held if same else request_for(case, fleet, profile)
        if case.sizes_only:
            continue
        slowdown = UNCHANGED if same else _slowdown(demand, card, now, profile)
        case.outcomes[model] = Outcome(gpu_need=need, slowdown=slowdown)
    if case.sizes_only:
        return chosen
    smallest = card.profile(chosen["cost"].profile)
    if card.sm_share(smallest) < card.sm_share(now) and case.outcomes["cost"].slowdown is None:
        case.find(
            FindingCode.SLICE_LATENCY,
            f"The load fits a slice, but no slowdown has been measured below {LEAST_ACTIVITY:.0%} activity. "
            f"A kernel that fills the GPU now takes up to {card.sm_share(now) / card.sm_share(smallest):.1f} "
            f"times as long on {_name(smallest)}. If latency matters, try one replica first.",
        )
    return chosen


def shortfall(fleet: Fleet, profile: MigProfile | None, need: GpuNeed) -> str | None:
    """Why a profile does not cover a need."""
    if profile is None:
        return None
    if (usable := fleet.usable_mib(profile)) < need.memory_mib:
        return f"its {usable:,} MiB of usable memory is less than {need.memory_mib:,.0f}"
    if (share := fleet.card.sm_share(profile)) < need.compute_share:
        return f"its {share:.1%} of the SMs is less than {need.compute_share:.1%}"
    if (share := profile.memory_slices / fleet.card.memory_slices) < (need.bandwidth_share or 0):
        return f"its {share:.1%} of the memory bandwidth is less than {need.bandwidth_share:.1%}"
    return None


def _choose(
    case: Case,
    model: ModelName,
    fleet: Fleet,
    least: int,
    now: MigProfile | None,
    demand: Demand,
    need: GpuNeed,
) -> int:
    """The profile's place in the card's list."""
    card, held_by = fleet.card, case.held_by("gpu")
    present = next((place for place, each in enumerate(card.profiles) if each is now), len(card.profiles))
    # The last profile is the whole card as one instance, which costs as much as the card and offers less.
    for place, profile in enumerate(card.profiles[:-1]):
        if profile is now:
            reason = _outgrown(case, model, fleet, profile, demand, need)
        elif place < present:
            reason = shortfall(fleet, profile, need) or _too_slow(case, model, card, profile, demand)
            reason = reason or (f"nothing shrinks with {held_by}" if held_by else None)
        else:
            reason = shortfall(fleet, profile, need)
            if (
                not reason
                and now
                and profile.sms <= now.sms
                and _is_saturated(case, model, card, now, demand)
            ):
                reason = "it has no more SMs than the slice that is saturated"
        if reason is None and place < least:
            reason = "the cost model already needs more"
        if reason is None:
            verdict = "still has room" if profile is now else "is the smallest profile that covers it"
            case.step("gpu", f"{profile.name} {verdict}.", model)
            return place
        case.step("gpu", f"Not {profile.name}: {reason}.", model)
    case.step("gpu", "No slice will do, so it needs the whole card.", model)
    return len(card.profiles) - 1


def _outgrown(
    case: Case, model: ModelName, fleet: Fleet, now: MigProfile, demand: Demand, need: GpuNeed
) -> str | None:
    """The slice in use has a lower bar than a new one, so that advice does not flip between two."""
    if _is_saturated(case, model, fleet.card, now, demand):
        return f"it is saturated, at {SATURATED:.0%} or more"
    if (usable := fleet.usable_mib(now)) < (demand.memory_peak_mib + need.memory_mib) / 2:
        return f"its {usable:,} MiB of usable memory leaves less than half of the headroom"
    return None


def _is_saturated(case: Case, model: ModelName, card: GpuModel, now: MigProfile, demand: Demand) -> bool:
    policy = case.policies[model]
    shares = (
        (demand.compute, card.sm_share(now)),
        (demand.bandwidth, now.memory_slices / card.memory_slices),
    )
    # Tuned headroom can be so small that a slice is chosen above the mark; that one is not outgrown.
    return any(
        load and load.level(policy) >= SATURATED * share - 1e-9 and load.need(policy) >= share * 0.999
        for load, share in shares
    )


def _too_slow(
    case: Case, model: ModelName, card: GpuModel, profile: MigProfile, demand: Demand
) -> str | None:
    """Judged against the whole card, or a workload could step down a little on each run."""
    if model == "cost" and case.workload.lifecycle != "batch":
        return None
    fitted = _slowdown(demand, card, None, profile)
    return too_slow(case, model, demand, fitted, card.sm_share(profile), card.card_share(profile))


def _slowdown(
    demand: Demand, card: GpuModel, now: MigProfile | None, then: MigProfile | None
) -> Slowdown | None:
    bandwidth = average(demand.bandwidth.means) if demand.bandwidth else None
    return slowdown_of(round(demand.busy, 6), bandwidth, card, now, then)


def _name(profile: MigProfile | None) -> str:
    return profile.name if profile else "a whole card"
