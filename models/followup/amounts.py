"""How much of a resource a size gives, so that two sizes can be compared."""

import math

from models.devices.catalog import GpuModel, cards_held
from models.quantities import describe_bytes, format_cores
from models.sizes import RESOURCES, Gpu, Resource, Size


def identity(size: Size, resource: Resource) -> object:
    """Returns a key that is equal for sizes that give the same of the resource, however they are spelt."""
    if resource == "gpu":
        return size.gpu and (size.gpu.count, size.gpu.profile, size.gpu.share)
    if resource == "cpu":
        return tuple(cores and round(cores, 3) for cores in (size.reserved_cores, size.cpu_limit_cores))
    return size.reserved_bytes, size.memory_limit_bytes


def same_gpu(one: Gpu | None, other: Gpu | None) -> bool:
    return one == other or identity(Size(gpu=one), "gpu") == identity(Size(gpu=other), "gpu")


def differing(one: Size, other: Size) -> list[Resource]:
    return (
        [] if one == other else [name for name in RESOURCES if identity(one, name) != identity(other, name)]
    )


def _amounts(size: Size, resource: Resource, card: GpuModel | None) -> tuple[float | None, ...]:
    """Returns the request and the limit of CPU or memory, or a GPU's share, its memory and its cap."""
    if resource == "cpu":
        return size.reserved_cores or 0, size.cpu_limit_cores or math.inf
    if resource == "memory":
        return size.reserved_bytes or 0, size.memory_limit_bytes or math.inf
    if size.gpu is None:
        return 0, 0, None
    if size.gpu.scheduler and (share := size.gpu.share):
        by_share = card.memory_mib * (share.fraction or 1) if card else None
        return cards_held(size.gpu, card), share.memory_mib or by_share, share.compute_percent or 100
    profile = card.profile(size.gpu.profile) if card and size.gpu.profile else None
    memory = profile.usable_mib if profile else card.memory_mib if card and not size.gpu.profile else None
    return cards_held(size.gpu, card), memory, None


def gives_less(size: Size, other: Size, resource: Resource, card: GpuModel | None, factor: float = 1) -> bool:
    """Tells whether it gives less than `factor` times what `other` does, by any measure."""
    pairs = zip(_amounts(size, resource, card), _amounts(other, resource, card), strict=True)
    if any(own is not None and theirs is not None and own < theirs * factor for own, theirs in pairs):
        return True
    # A slice is less than a card, even of a model that the catalogue lacks.
    return bool(resource == "gpu" and size.gpu and other.gpu and size.gpu.profile and not other.gpu.profile)


def cut_resources(before: Size, after: Size, card: GpuModel | None) -> tuple[Resource, ...]:
    return tuple(name for name in differing(before, after) if gives_less(after, before, name, card))


def spelt(size: Size, resource: Resource) -> str:
    """Puts one resource of a size into words: `1 x 1g.5gb`, `CPU 2 (limit 4)`, `memory 8Gi`."""
    if resource == "gpu":
        if size.gpu is None:
            return "no GPU"
        if size.gpu.scheduler and (share := size.gpu.share):
            memory = f"{share.memory_mib:,} MiB" if share.memory_mib else f"{share.fraction or 1:.0%}"
            cap = f" and {share.compute_percent}% of the cores" if share.compute_percent else ""
            return f"{memory}{cap} of a shared GPU"
        return f"{size.gpu.count} x {size.gpu.profile or ('shared GPU' if size.gpu.share else 'whole GPU')}"
    if resource == "cpu":
        amounts = [cores and format_cores(cores) for cores in (size.reserved_cores, size.cpu_limit_cores)]
    else:
        amounts = [
            count and describe_bytes(count) for count in (size.reserved_bytes, size.memory_limit_bytes)
        ]
    limit = f" (limit {amounts[1]})" if amounts[1] else ""
    return f"{'CPU' if resource == 'cpu' else resource} {amounts[0] or 'unset'}{limit}"
