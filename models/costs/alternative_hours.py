"""The GPU-hours that `--accept` would have freed in the window."""

from models.devices.catalog import GpuModel
from models.devices.shares import cards_held
from models.report import Alternative, Recommendation
from models.resize.alternatives import why_not_taken
from models.sizes import ModelName


def with_hours(entry: Recommendation, card: GpuModel | None) -> Recommendation:
    """Sets the GPU-hours saved on each alternative that can be taken. The entry needs its `spend`."""
    if not entry.alternatives:
        return entry
    options = (
        option.model_copy(update={"gpu_hours_saved": _hours(entry, option, card)})
        for option in entry.alternatives
    )
    return entry.model_copy(update={"alternatives": tuple(options)})


def _hours(entry: Recommendation, option: Alternative, card: GpuModel | None) -> float | None:
    held, gpu = entry.spend.gpu_hours_held, entry.current.gpu
    if held is None or gpu is None or why_not_taken(entry, option):
        return None
    if option.scale_to_zero:
        return min(option.scale_to_zero.gpu_hours_saved, held)
    before, after = cards_held(gpu, card), cards_held(option.gpu or gpu, card)
    if before is None or after is None:
        return None
    return round(min((before - after) * entry.observed.running_hours, held), 4)


def hours_by_alternatives(entry: Recommendation, model: ModelName) -> float:
    """Returns the GPU-hours that its best alternative frees beyond those of idleness and resizing."""
    best = max((option.gpu_hours_saved or 0 for option in entry.alternatives), default=0)
    counted = (entry.spend.gpu_hours_idle or 0) + max(entry.outcome(model).gpu_hours_saved or 0, 0)
    return max(best - counted, 0)
