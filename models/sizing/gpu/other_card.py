"""`--target-gpu`: what a trial run on one card would need on another, judged on datasheet peaks."""

from models.devices.catalog import GpuModel
from models.findings import FindingCode
from models.report import GpuNeed, Outcome
from models.sizes import Gpu, ModelName
from models.sizing.context import SizingContext
from models.sizing.gpu.load import bandwidth_in_use
from models.sizing.gpu.slices import request_for, shortfall
from models.sizing.statistics import highest
from models.sizing.timeline import card_of
from models.usage.buckets import Metric


def choose_on(
    context: SizingContext, target: GpuModel, measured: GpuModel, needs: dict[ModelName, GpuNeed]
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
        profile = None
        if compute and bandwidth and not context.blocking_finding("gpu"):
            used = bandwidth_in_use(need)
            shares = {"compute_share": need.compute_share * compute, "bandwidth_share": used * bandwidth}
            need = need.model_copy(update=shares)
            for candidate in target.profiles[:-1]:
                if not (reason := shortfall(target, candidate, need)):
                    profile = candidate
                    break
                context.add_step("gpu", f"Not {candidate.name}: {reason}.", model)
        context.add_step(
            "gpu", f"On {target.id} it needs {profile.name if profile else 'the whole card'}.", model
        )
        chosen[model] = request_for(context, target, profile)
        context.outcomes[model] = Outcome(gpu_need=need)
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
