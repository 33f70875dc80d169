"""Work that GPU utilisation does not show: the video engines and graphics. Slices have few or none."""

from models.findings import FindingCode
from models.sizes import Gpu
from models.sizing.context import SizingContext
from models.sizing.gpu.load import ACTIVE
from models.usage.buckets import Metric

_ENGINES = {Metric.GPU_ENCODER_PEAK: "encoder", Metric.GPU_DECODER_PEAK: "decoder"}
_VARIANTS = {"+gfx": "graphics", "+me": "video"}  # of a MIG profile, as in 1g.5gb+me
_EFFECTS = {
    "video": (
        FindingCode.GPU_VIDEO,
        "GPU utilisation does not show the video engines, and a slice has fewer of them or none, so the GPU "
        "is neither sliced nor shared.",
    ),
    "graphics": (FindingCode.GPU_GRAPHICS, "An ordinary MIG slice cannot render, so the GPU is kept."),
}


def find_engines(context: SizingContext, held: Gpu) -> None:
    """Keeps a GPU whose video engines were seen at work, or that is set up for video or graphics."""
    signs: dict[str, tuple[str, str]] = {}  # by need: what shows it, and any remedy. The last is the best
    for detected in context.runtimes:
        if need := detected.runtime.needs:
            signs[need] = f"{detected.runtime.name} asks for {need}", detected.runtime.remedy or ""
    for suffix, variant_need in _VARIANTS.items():
        if suffix in (held.profile or ""):
            signs[variant_need] = f"Its {held.profile} slice was chosen for {variant_need}", ""
    peaks = {name: context.history("gpu").peak(metric) or 0 for metric, name in _ENGINES.items()}
    if used := [f"{name} reached {min(peak, 1):.0%}" for name, peak in peaks.items() if peak >= ACTIVE]:
        signs["video"] = f"Its video {' and its '.join(used)}", ""
    for sort, (sign, remedy) in signs.items():
        code, effect = _EFFECTS[sort]
        context.add_finding(code, f"{sign}. {effect} {remedy}".strip(), "gpu")
