"""Why a GPU that DRA hands out is kept. Any other claimed GPU is sized like the rest."""

from models.devices.catalog import GpuModel
from models.findings import FindingCode
from models.report import GpuNeed
from models.sizes import Gpu
from models.sizing.context import SizingContext
from models.sizing.gpu.slices import shortfall


def find_unmeasured_claim(context: SizingContext, held: Gpu) -> bool:
    if not held.is_claim or context.timeline.devices:
        return False
    message = "It gets its devices through a DRA claim, and no GPU metrics name its pods."
    if held.share and held.share.fraction is None and (reason := _reason_to_keep(context, held)):
        message += f" The devices are unknown, since {reason}. If they are GPUs, turn"
    else:
        message += " Turn"
    context.add_finding(FindingCode.GPU_CLAIM, f"{message} on KUBERNETES_ENABLE_DRA in dcgm-exporter.", "gpu")
    return True


def find_fixed_claim(context: SizingContext, card: GpuModel, held: Gpu, need: GpuNeed) -> bool:
    """Keeps a claim for which no new template can be written, and names the profile that would do."""
    reason = _reason_to_keep(context, held)
    if reason:
        fits = [profile.name for profile in card.profiles[:-1] if not shortfall(card, profile, need)]
        hint = f"A claim for {fits[0]} would do" if fits else "No slice would do"
        message = f"Its GPU comes from DRA and is kept, since {reason}. {hint}."
        context.add_finding(FindingCode.GPU_CLAIM, message, "gpu")
    return bool(reason)


def _reason_to_keep(context: SizingContext, held: Gpu) -> str | None:
    claim = context.workload.claim
    if claim and claim.kept_because:
        return claim.kept_because
    return "its claim was not resolved" if held.is_claim and not (claim and held.is_exclusive) else None
