"""How much of a card a request holds."""

from models.devices.catalog import GpuModel
from models.sizes import Gpu, Share


def cards_held(gpu: Gpu, card: GpuModel | None) -> float | None:
    """Returns how many whole cards a request amounts to, or None where its share is not known."""
    device = slice_share(gpu.profile, card)
    part = 1.0 if gpu.share is None else _part_of_device(gpu.share, card)
    return None if device is None or part is None else gpu.count * device * part


def slice_share(profile: str | None, card: GpuModel | None) -> float | None:
    """Returns the part of a card that a slice is billed as, which is its share of the compute slices.

    The larger of its compute and memory shares would bill 3g.20gb (4/8) beside 4g.20gb (4/7) as 1.07 cards.
    """
    if profile is None:
        return 1.0
    known = card.profile(profile) if card else None
    return known.compute_slices / card.compute_slices if card and known else None


def _part_of_device(share: Share, card: GpuModel | None) -> float | None:
    memory = share.fraction
    if memory is None and share.memory_mib:
        if card is None:
            return None
        memory = min(share.memory_mib / card.memory_mib, 1.0)
    compute = min(share.compute_percent / 100, 1.0) if share.compute_percent else None
    # Whichever runs out first decides how many such pods fit on a card.
    return max((part for part in (memory, compute) if part is not None), default=None)
