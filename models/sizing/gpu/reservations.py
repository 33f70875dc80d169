"""Frameworks that reserve a share of whatever GPU they get, so that its memory use says nothing of need."""

from models.devices.catalog import GpuModel
from models.findings import FindingCode
from models.report import GpuNeed
from models.runtimes.parsing import DetectedRuntime, SettingValue, is_turned_off, settings_in_force
from models.sizes import Gpu
from models.sizing.context import SizingContext
from models.sizing.gpu import vllm
from models.sizing.statistics import known, percentile, ranked
from models.usage.buckets import Metric

_RESERVING = 0.7  # of the device; the least that either takes by default is JAX's 75%
_DEFAULT_SHARES = ((0.73, 0.78), (0.85, 1.0))  # JAX; the model servers and TensorFlow
_FLAT = 0.98
_BUSY = 0.7  # a training job at this activity fills its card for good reason


def find_reservation(context: SizingContext, card: GpuModel | None, held: Gpu, need: GpuNeed | None) -> None:
    """Keeps a GPU whose memory is reserved. `need` is the performance model's, where there is one."""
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
            remedy = vllm.advise_on_cache(context, card, need, flag)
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
