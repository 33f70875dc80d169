"""Every reason to keep a GPU as it is, in order; and only then a slice or a fraction."""

import numpy as np
from numpy.typing import NDArray

from models.devices.catalog import GpuModel
from models.devices.schedulers import CardSharing
from models.findings import FindingCode
from models.quantities import MIB
from models.report import GpuNeed, Outcome
from models.runtimes.parsing import DetectedRuntime, SettingValue, is_turned_off, settings_in_force
from models.sizes import MODEL_NAMES, Gpu, ModelName
from models.sizing.context import SizingContext
from models.sizing.evidence import least_measured_seconds
from models.sizing.gpu import fractions, idleness, ranks, slices, telemetry, vllm
from models.sizing.gpu.load import ACTIVE, LOW_BURST, GpuLoad, card_use, load_of
from models.sizing.gpu.slices import as_on_nodes, choose_on, find_unsized, slices_that_do
from models.sizing.growth import find_growth
from models.sizing.latency import find_miswritten_limit, measure_latency
from models.sizing.runtime_settings import find_gpu_counted_by_name
from models.sizing.statistics import highest, known, percentile, ranked
from models.sizing.timeline import Timeline, card_of
from models.usage.buckets import BUCKET_SECONDS, HOUR_SECONDS, Metric
from models.wording import duration

# With these a GPU may still grow; any other finding that keeps it leaves it exactly as it is.
_MAY_GROW = (
    FindingCode.OOM_KILLED,
    FindingCode.SLICE_PLATEAU,
    FindingCode.MEMORY_GROWING,
    FindingCode.LATENCY_UNCHECKED,
)
_SERVING_SECONDS = 4 * HOUR_SECONDS  # of buckets with a burst, where no mean reaches 1%
_RESERVING = 0.7  # of the device; the least that either takes by default is JAX's 75%
_DEFAULT_SHARES = ((0.73, 0.78), (0.85, 1.0))  # JAX; the model servers and TensorFlow
_FLAT = 0.98
_BUSY = 0.7  # a training job at this activity fills its card for good reason


def size_gpu(context: SizingContext, enough: bool) -> dict[ModelName, Gpu | None]:
    """Sizes each model's GPU request, which is the present one unless there is reason to change it."""
    find_miswritten_limit(context)
    held = context.workload.current.gpu
    advised = _advise(context, held, enough) if held else None
    if held and not advised:
        find_unsized(context)
    return dict(advised) if advised else dict.fromkeys(MODEL_NAMES, held)


def _advise(context: SizingContext, held: Gpu, enough: bool) -> dict[ModelName, Gpu] | None:
    name, card = card_of(context.timeline, context.options.catalog)
    if not _is_credible(context, held, card, enough):
        ranks.find_ranks(context, held, measured=False)
        return None
    telemetry.find_engines(context, held)
    idleness.find_idleness(context)
    telemetry.find_hang(context, card)
    ranks.find_ranks(context, held, measured=True)
    if held.profile and card and not card.profile(held.profile):
        name, card = f"The profile {held.profile} of {name}", None
    if card is None:
        advice = "Use is reported, but no profile is guessed. Describe it under [[gpus]] in the settings file"
        context.add_finding(
            FindingCode.UNKNOWN_GPU, f"{name or 'Its card'} is not in the catalogue. {advice}.", "gpu"
        )
    load = _measure_load(context, card) if card and not context.has(FindingCode.GPU_METRICS_MISSING) else None
    needs = load.needs(context.policies) if load else {}
    if load:
        measure_latency(context)
    find_reservation(context, card and as_on_nodes(context, card), held, load)
    if card:
        telemetry.find_mixed_cards(context, card)
        telemetry.find_plateau(context, context.history("gpu"), card, held)
    if load and not _reasons_to_keep(context):
        find_growth(context, "gpu", needs["cost"].memory_mib * MIB)
        if not held.profile and not held.share:
            find_gpu_counted_by_name(context)
    reasons = _reasons_to_keep(context)
    if reasons or not card or not load:
        context.add_step("gpu", f"It stays as it is, because of {', '.join(reasons)}.")
        return None
    if not context.sizes_only:
        _explain(context, load, needs)
    if (target := context.options.target_gpu) and target.id != card.id:
        return choose_on(context, target, card, load, needs)
    return _fit(context, as_on_nodes(context, card), held, load, needs)


def _reasons_to_keep(context: SizingContext) -> list[str]:
    return [code for code in context.blocking_findings("gpu") if code not in _MAY_GROW]


def _is_credible(context: SizingContext, held: Gpu, card: GpuModel | None, enough: bool) -> bool:
    """Tells whether there are figures that are this workload's own, and that show it at its real work."""
    if telemetry.find_sharing(context, held) or _find_unmeasured_claim(context, held):
        return False
    timeline = context.timeline
    if context.has(FindingCode.CRASH_LOOPING) or context.has_bad_samples("gpu"):
        return False
    if enough or (not timeline.devices and (timeline.running_seconds or context.workload.reading)):
        telemetry.find_gaps(context, held)
    return enough and bool(timeline.gpu_coverage) and not telemetry.find_conflict(context, card)


def _measure_load(context: SizingContext, card: GpuModel) -> GpuLoad | None:
    timeline = context.history("gpu")
    use = card_use(timeline, context.options.catalog, card)
    active = use.own >= ACTIVE
    if timeline.running[active].sum() < least_measured_seconds(context):
        active |= (timeline.bursts >= LOW_BURST) & (use.peak > 0)
        if timeline.running[active].sum() < _SERVING_SECONDS:
            if not _reasons_to_keep(context):
                _find_little_work(context, timeline, active)
            return None
        context.add_step(
            "gpu", "It works in bursts too short to lift a 15-minute mean to 1%, and is sized on those."
        )
        use = use._replace(own=np.where(active, ACTIVE, 0))
    return load_of(timeline, use, context.history("gpu memory").gpu.get(Metric.GPU_MEMORY_PEAK))


def _find_little_work(context: SizingContext, timeline: Timeline, active: NDArray[np.bool_]) -> None:
    """Keeps a GPU that worked too little to be sized. Only one that never worked is called unneeded."""
    if not active.any():
        seen = f"Its GPU was never 1% active in {duration(timeline.running_seconds)} of running."
        advice = "It is kept, not sliced. If the workload has no use for a GPU, remove the request."
        context.add_finding(FindingCode.GPU_UNUSED, f"{seen} {advice}", "gpu")
        return
    seen = (
        f"Its GPU reached {highest(timeline.bursts[active]):.0%} but worked for at most "
        f"{duration(timeline.running[active].sum())}, too little to show what it needs."
    )
    if timeline.running_pods and active[-HOUR_SECONDS // BUCKET_SECONDS :].any():
        advice = "It worked within the last hour, so it is kept. Run again when it has done more."
        context.add_finding(FindingCode.TOO_LITTLE_DATA, f"{seen} {advice}", "gpu")
    else:
        context.add_finding(FindingCode.GPU_UNUSED, f"{seen} It is kept, not sliced.", "gpu")


def _explain(context: SizingContext, load: GpuLoad, needs: dict[ModelName, GpuNeed]) -> None:
    metric = "SM activity" if load.by_sms else "time busy, since there is no SM activity metric"
    unmeasured = "" if load.bandwidth else " Memory bandwidth was not measured."
    context.add_step("gpu", f"The worst device counts. Compute is {metric}, in shares of a card.{unmeasured}")
    for model, policy in context.policies.items():
        context.add_step("gpu", f"Memory: {load.memory_need(policy)}.", model)
        context.add_step("gpu", f"SMs, while active: {load.compute.need(policy)}.", model)
        if load.bandwidth:
            context.add_step("gpu", f"Bandwidth, while active: {load.bandwidth.need(policy)}.", model)
        if model == "performance" and needs[model] != load.need(policy):
            context.add_step("gpu", "Where the cost model needs more, its figure stands.", model)


def _fit(
    context: SizingContext, card: GpuModel, held: Gpu, load: GpuLoad, needs: dict[ModelName, GpuNeed]
) -> dict[ModelName, Gpu] | None:
    needs = fractions.beyond_the_caps(context, needs)
    need = needs["performance"]
    if _find_fixed_claim(context, card, held, load, need):
        return None
    if held.share and held.share.by == "time-slicing":
        fractions.keep_turn(context, card, held, needs)
        return None
    sharing = context.sharing = None if held.is_claim else fractions.sharing_of(context, card, held)
    shares = fractions.Fractions(
        context, card, held, load, sharing or CardSharing(by="kai", enforces_memory=False)
    )
    if sharing and fractions.takes_fractions(context, held, sharing):
        return shares.choose(needs)
    if not (held.profile or held.is_claim or context.blocking_finding("gpu")):
        if sharing:
            shares.offer(needs)
        elif not card.profiles:
            shares.offer_without_scheduler(need)
    if card.profiles:
        return slices.choose_slices(context, card, held, load, needs)
    context.outcomes.update({model: Outcome(gpu_need=needs[model]) for model in needs})
    context.add_step("gpu", f"{card.id} has no slices in the catalogue, so the card is kept.")
    if card.unlisted_mig:
        message = f"{card.id} has MIG, but the catalogue lacks its slices' usable sizes, and none is guessed."
        advice = "Add them under [[gpus]] in the settings file, from `nvidia-smi mig -lgip`."
        context.add_finding(FindingCode.SLICES_UNKNOWN, f"{message} {advice}", "gpu")
    elif context.alternatives:
        message = f"{card.id} has no MIG slices, but this load leaves room to share it."
        context.add_finding(FindingCode.NO_MIG, f"{message} See the fraction among its alternatives.", "gpu")
    return None


def _find_unmeasured_claim(context: SizingContext, held: Gpu) -> bool:
    if not held.is_claim or context.timeline.devices:
        return False
    message = "It gets its devices through a DRA claim, and no GPU metrics name its pods."
    if held.share and held.share.fraction is None and (reason := _reason_to_keep_claim(context, held)):
        message += f" The devices are unknown, since {reason}. If they are GPUs, turn"
    else:
        message += " Turn"
    context.add_finding(FindingCode.GPU_CLAIM, f"{message} on KUBERNETES_ENABLE_DRA in dcgm-exporter.", "gpu")
    return True


def _find_fixed_claim(
    context: SizingContext, card: GpuModel, held: Gpu, load: GpuLoad, need: GpuNeed
) -> bool:
    """Keeps a claim for which no new template can be written, and names the profile that would do."""
    reason = _reason_to_keep_claim(context, held)
    if reason:
        fits = slices_that_do(context, card, load, need)
        hint = f"A claim for {fits[0].name} would do" if fits else "No slice would do"
        message = f"Its GPU comes from DRA and is kept, since {reason}. {hint}."
        context.add_finding(FindingCode.GPU_CLAIM, message, "gpu")
    return bool(reason)


def _reason_to_keep_claim(context: SizingContext, held: Gpu) -> str | None:
    claim = context.workload.claim
    if claim and claim.kept_because:
        return claim.kept_because
    return "its claim was not resolved" if held.is_claim and not (claim and held.is_exclusive) else None


def find_reservation(context: SizingContext, card: GpuModel | None, held: Gpu, load: GpuLoad | None) -> None:
    """Keeps a GPU whose memory is reserved."""
    peak = context.history("gpu memory").peak(Metric.GPU_MEMORY_PEAK)
    if peak is None:
        return
    share = peak / card.usable_mib(card.profile(held.profile)) if card else None
    taken = f"{peak:,.0f} MiB" + (f" ({share:.0%} of the GPU)" if share else "")
    if detected := _reserving_runtime(context, share if held.is_exclusive else None):
        runtime, flag = detected.runtime, _setting_in_force(detected)
        cause = f"{runtime.name} reserves GPU memory at start, so its {taken} is a setting, not a need."
        name = flag.name if flag else next((setting.name for setting in runtime.settings), "the reservation")
        remedy = runtime.remedy or f"To find the real need, lower {name} under a load test."
        if runtime.name == vllm.RUNTIME:
            remedy = vllm.advise_on_cache(context, card, load, flag)
    elif share and _looks_reserved(context, held, share):
        cause = f"GPU memory stays at {taken} whatever the load, as when a framework reserves it at start."
        remedy = "If it runs vLLM, TensorFlow or JAX, lower or turn off the reservation and measure again."
    else:
        return
    context.add_finding(FindingCode.GPU_MEMORY_PREALLOCATED, f"{cause} {remedy}", "gpu")


def _reserving_runtime(context: SizingContext, share: float | None) -> DetectedRuntime | None:
    if context.timeline.peak(Metric.KV_CACHE_PEAK) is not None:  # its metrics give it away
        runtime = context.options.runtimes[vllm.RUNTIME]
        return settings_in_force(runtime, context.workload.program)
    for detected in context.runtimes:
        reserves, shown = detected.runtime.reserves_gpu_memory, share is None or share >= _RESERVING
        if reserves == "always" or (reserves and (shown or _setting_in_force(detected))):
            return detected
    return None


def _setting_in_force(detected: DetectedRuntime) -> SettingValue | None:
    """Returns the last value of a setting that sizes the reservation, or that overrides one which does."""
    own = [setting for setting in detected.runtime.settings if setting.sets.startswith("gpu-memory")]
    names = {name for setting in own for name in (setting.name, *setting.overridden_by)}
    return next((found for found in reversed(detected.values) if found.setting.name in names), None)


def _looks_reserved(context: SizingContext, held: Gpu, share: float) -> bool:
    """Tells whether a whole card's memory is flat at a default share. A slice is meant to be nearly full."""
    is_default = any(low <= share <= high for low, high in _DEFAULT_SHARES)
    if held.profile or not held.is_exclusive or not is_default:
        return False
    if any(is_turned_off(runtime, context.workload.program) for runtime in context.options.runtimes.values()):
        return False
    busy = known(context.history("gpu").busy)
    memory = ranked(context.history("gpu memory").gpu.get(Metric.GPU_MEMORY_PEAK))
    return bool(len(busy) and busy.mean() < _BUSY and percentile(memory, 10) >= memory[-1] * _FLAT)
