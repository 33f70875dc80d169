"""Picks the smallest MIG profile that covers the need, on the workload's own card or on `--target-gpu`.

Profiles are sized and named as the cluster's nodes have them. None stands for the whole card throughout.
"""

from models.devices.catalog import GpuModel, MigProfile
from models.devices.nvidia import GKE_ACCELERATOR_LABEL, WHOLE_GPU, mig_resource, profile_of
from models.findings import FindingCode
from models.kube.nodes import Node
from models.report import GpuNeed, Outcome
from models.sizes import Gpu, ModelName
from models.sizing.context import SizingContext
from models.sizing.gpu.load import SATURATED, GpuLoad, bandwidth_in_use
from models.sizing.gpu.slowdown import Part, outcome_of, request_slowdown, too_slow
from models.sizing.latency import did_break
from models.sizing.statistics import highest
from models.sizing.timeline import card_of
from models.usage.buckets import Metric

_PLAUSIBLE_LABEL = (0.5, 1.15)  # times the catalogue's figure; a label outside this is wrong


def choose_slices(
    context: SizingContext, card: GpuModel, held: Gpu, load: GpuLoad, needs: dict[ModelName, GpuNeed]
) -> dict[ModelName, Gpu]:
    """Picks each model's request, and records its slowdown as an outcome."""
    now = card.profile(held.profile)
    chosen: dict[ModelName, Gpu] = {}
    refused: set[str] = set()  # by the cost model, which comes first and is the floor of performance
    for model, need in needs.items():
        # The last profile is the whole card as one instance, which costs as much and offers less.
        profile = None
        for candidate in card.profiles[:-1]:
            reason = _objection(context, model, card, candidate, now, load, need)
            if not reason and candidate.name not in refused:
                profile = candidate
                break
            refused.add(candidate.name)
            context.add_step("gpu", f"Not {candidate.name}: {reason or 'the cost model needs more'}.", model)
        context.add_step("gpu", _describe_choice(profile, now), model)
        chosen[model] = held if profile is now else request_for(context, card, profile)
        if not context.sizes_only:
            parts = Part.of_slice(card, now), Part.of_slice(card, profile)
            context.outcomes[model] = outcome_of(context, load, need, *parts)
    smallest = chosen["cost"].profile
    ratio = Part.of_slice(card, card.profile(smallest)).stretch / Part.of_slice(card, now).stretch
    if ratio > 1 and not context.sizes_only and context.workload.lifecycle != "batch":
        context.add_finding(
            FindingCode.SLICE_LATENCY,
            f"A request or a notebook's cell that fills the GPU runs up to {ratio:.1f} times as long on "
            f"{smallest}. If someone waits for it, try one replica first.",
        )
    return chosen


def shortfall(card: GpuModel, profile: MigProfile | None, need: GpuNeed) -> str | None:
    """Says why a profile does not cover a need, or returns None if it does."""
    if profile is None:
        return None
    if (usable := card.usable_mib(profile)) < need.memory_mib:
        return f"its {usable:,} MiB of usable memory is less than {need.memory_mib:,.0f}"
    if (share := card.sm_share(profile)) < need.compute_share:
        return f"its {share:.1%} of the SMs is less than {need.compute_share:.1%}"
    if (share := card.bandwidth_share(profile)) < (need.bandwidth_share or 0):
        return f"its {share:.1%} of the memory bandwidth is less than {need.bandwidth_share:.1%}"
    return None


def _describe_choice(profile: MigProfile | None, now: MigProfile | None) -> str:
    if profile is None:
        return "No slice will do, so it needs the whole card."
    return f"{profile.name} {'still has room' if profile is now else 'is the smallest that covers it'}."


def _objection(
    context: SizingContext,
    model: ModelName,
    card: GpuModel,
    profile: MigProfile,
    now: MigProfile | None,
    load: GpuLoad,
    need: GpuNeed,
) -> str | None:
    """Says why a model does not take a profile, or returns None if it does."""
    if reason := did_break(context, card, profile):
        return reason
    if profile is now:
        return _outgrown(context, model, card, profile, load, need)
    if reason := shortfall(card, profile, need):
        return reason
    if now is None or card.profiles.index(profile) < card.profiles.index(now):
        blocker = context.blocking_finding("gpu")
        return _too_slow(context, model, card, profile, load) or (
            blocker and f"nothing shrinks with {blocker}"
        )
    if profile.sms <= now.sms and _is_saturated(context, model, card, now, load):
        return "it has no more SMs than the slice that is saturated"
    return None


def _outgrown(
    context: SizingContext, model: ModelName, card: GpuModel, now: MigProfile, load: GpuLoad, need: GpuNeed
) -> str | None:
    """Says why the slice in use no longer does. Its bar is lower than a new one's, so advice is stable."""
    if _is_saturated(context, model, card, now, load):
        return f"it is saturated, at {SATURATED:.0%} or more"
    if (usable := card.usable_mib(now)) < (load.memory_peak_mib + need.memory_mib) / 2:
        return f"its {usable:,} MiB of usable memory leaves less than half of the headroom"
    return None


def _is_saturated(
    context: SizingContext, model: ModelName, card: GpuModel, now: MigProfile, load: GpuLoad
) -> bool:
    policy = context.policies[model]
    shares = ((load.compute, card.sm_share(now)), (load.bandwidth, card.bandwidth_share(now)))
    # Tuned headroom can be so small that a slice is chosen above the mark; that one is not outgrown.
    return any(
        used and used.level(policy) >= SATURATED * share - 1e-9 and used.need(policy).total >= share * 0.999
        for used, share in shares
    )


def _too_slow(
    context: SizingContext, model: ModelName, card: GpuModel, profile: MigProfile, load: GpuLoad
) -> str | None:
    return too_slow(context, model, load, Part.of_slice(card, profile), card.card_share(profile))


def slices_that_do(context: SizingContext, card: GpuModel, load: GpuLoad, need: GpuNeed) -> list[MigProfile]:
    """Lists the slices that cover a need and are fast enough for the performance model, smallest first."""
    return [
        profile
        for profile in card.profiles[:-1]
        if not (shortfall(card, profile, need) or _too_slow(context, "performance", card, profile, load))
    ]


def as_on_nodes(context: SizingContext, card: GpuModel) -> GpuModel:
    """Returns the card with the least usable memory that any node's driver reports for each profile."""
    nodes, profiles = node_types(context, card), []
    if not nodes:
        return card
    for profile in card.profiles:
        low, high = (profile.usable_mib * factor for factor in _PLAUSIBLE_LABEL)
        labels = (node.usable_mib(profile.name) or 0 for node in nodes)
        stated = min((mib for mib in labels if low <= mib <= high), default=None)
        profiles.append(profile.model_copy(update={"usable_mib": stated}) if stated else profile)
    return card.model_copy(update={"profiles": tuple(profiles)})


def request_for(context: SizingContext, card: GpuModel, profile: MigProfile | None) -> Gpu:
    """Returns what a container asks for to get that profile, or the whole card for None."""
    if (held := context.workload.current.gpu) and held.is_claim:
        return held.model_copy(update={"profile": profile and profile.name})
    if profile is None:
        return Gpu(resource=WHOLE_GPU, count=1)
    resource = WHOLE_GPU if _strategy(context, card) == "single" else mig_resource(profile.name)
    return Gpu(resource=resource, count=1, profile=profile.name)


def _strategy(context: SizingContext, card: GpuModel) -> str:
    """Finds the MIG strategy from its own request, its nodes, the user's setting, or else like nodes."""
    held = context.workload.current.gpu
    if held and held.profile:
        return "mixed" if profile_of(held.resource) else "single"
    for pod in sorted(context.timeline.pods, key=lambda pod: -pod.usage.last_bucket):
        for name in (pod.node, *(gpu.device.node for gpu in pod.devices)):
            node = context.snapshot.nodes_by_name.get(name or "")
            if node and _has_card(context, node, card) and (strategy := _strategy_of(node)):
                return strategy
    stated = set(filter(None, map(_strategy_of, node_types(context, card))))
    return context.options.mig_strategy or (stated.pop() if len(stated) == 1 else "mixed")


def _strategy_of(node: Node) -> str | None:
    strategy = node.strategy or ("single" if GKE_ACCELERATOR_LABEL in node.labels else None)
    return None if strategy == "none" else strategy


def node_types(context: SizingContext, card: GpuModel) -> list[Node]:
    return [node for node in context.snapshot.node_types if _has_card(context, node, card)]


def _has_card(context: SizingContext, node: Node, card: GpuModel) -> bool:
    model = node.model(context.options.catalog)
    return model is not None and model.id == card.id


def choose_on(
    context: SizingContext,
    target: GpuModel,
    measured: GpuModel,
    load: GpuLoad,
    needs: dict[ModelName, GpuNeed],
) -> dict[ModelName, Gpu]:
    """Picks each model's smallest slice of the target that covers its need, or else the whole card."""
    compute = _ratio(measured.fp16_tflops, target.fp16_tflops)
    bandwidth = _ratio(measured.bandwidth_gb_s, target.bandwidth_gb_s)
    if compute and bandwidth:
        context.add_step(
            "gpu",
            f"A share of {measured.id} is {compute:.2f} times that share of {target.id} in compute, and "
            f"{bandwidth:.2f} times in memory bandwidth. Memory stays the same.",
        )
    else:
        context.add_step("gpu", f"The catalogue cannot compare the speed of {measured.id} and {target.id}.")
    chosen = {}
    for model, need in needs.items():
        profile, slower = None, None
        if compute and bandwidth and not context.blocking_finding("gpu"):
            used = bandwidth_in_use(need)
            shares = {"compute_share": need.compute_share * compute, "bandwidth_share": used * bandwidth}
            need = need.model_copy(update=shares)
            for candidate in target.profiles[:-1]:
                own = Part.of_slice(target, candidate)
                part = Part(min(own.compute / compute, 1), min(own.bandwidth / bandwidth, 1))  # of `measured`
                reason = shortfall(target, candidate, need) or too_slow(context, model, load, part, 0)
                if not reason:
                    profile, slower = candidate, request_slowdown(context, Part(), part)
                    break
                context.add_step("gpu", f"Not {candidate.name}: {reason}.", model)
        context.add_step(
            "gpu", f"On {target.id} it needs {profile.name if profile else 'the whole card'}.", model
        )
        chosen[model] = request_for(context, target, profile)
        context.outcomes[model] = Outcome(gpu_need=need, request_slowdown=slower)
    if not _find_too_small(context, target, needs["performance"].memory_mib):
        context.add_finding(
            FindingCode.OTHER_CARD,
            f"Measured on {measured.id} and sized for {target.id}, by their datasheets. Time a run there.",
        )
    return chosen


def find_unsized(context: SizingContext) -> None:
    """Says, for a GPU that is kept, whether its measured peak would at least fit the target card."""
    target, (name, card) = context.options.target_gpu, card_of(context.timeline, context.options.catalog)
    if target is None or (card and card.id == target.id):
        return
    if not _find_too_small(context, target, highest(context.timeline.gpu.get(Metric.GPU_MEMORY_PEAK)) or 0):
        message = f"It ran on {name or 'another card'}, and is not sized for {target.id}."
        context.add_finding(FindingCode.OTHER_CARD, message, "gpu")


def _find_too_small(context: SizingContext, target: GpuModel, memory_mib: float) -> bool:
    if too_small := memory_mib > target.memory_mib:
        context.add_finding(
            FindingCode.CARD_TOO_SMALL,
            f"It needs {memory_mib:,.0f} MiB of GPU memory, and {target.id} has {target.memory_mib:,}. "
            "Choose a larger card, or lower the batch size and measure again.",
            "gpu",
        )
    return too_small


def _ratio(measured: float | None, target: float | None) -> float | None:
    return measured / target if measured and target else None
