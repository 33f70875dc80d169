"""Containers whose DRA claims have been followed, so that their size says which GPUs they get."""

from collections.abc import Sequence
from dataclasses import dataclass

from models.devices.claims import MAPPED, Claimed, DraObjects, GpuClaim, resolve_claims
from models.kube.kinds import ContainerRef
from models.kube.nodes import Node
from models.sizes import Gpu, Share, Size
from models.usage.workloads import DeviceUsage
from models.values import dig


@dataclass(frozen=True, kw_only=True)
class ClaimingContainer(ContainerRef):
    claimed: Claimed

    def size(self) -> Size:
        size = super().size()
        asks_otherwise = size.gpu and not size.gpu.is_claim
        return size if asks_otherwise else size.model_copy(update={"gpu": self.claimed.gpu})


def with_claims(container: ContainerRef, objects: DraObjects) -> ContainerRef:
    claimed = resolve_claims(container.spec, container.pod, objects)
    return container if claimed is None else ClaimingContainer(**vars(container), claimed=claimed)


def claimed_by(template: ContainerRef | None, running: ContainerRef | None) -> Claimed | None:
    """Returns what a container claims. A pod with the template's claims also knows what was allocated."""
    best = running if running and (template is None or _asks(running) == _asks(template)) else template
    return best.claimed if isinstance(best, ClaimingContainer) else None


def claim_of(claimed: Claimed | None, gpu: Gpu | None, node: Node | None) -> GpuClaim | None:
    """Returns the claim behind the GPU. On a node without a device plugin, only DRA can have served it."""
    if claimed and claimed.claim:
        return claimed.claim
    return GpuClaim(kept_because=MAPPED) if gpu and not gpu.share and node and node.only_dra else None


def claim_as_seen(gpu: Gpu, devices: Sequence[DeviceUsage]) -> Gpu:
    """Fills in from DCGM's devices what a claim got, where the objects do not say."""
    if gpu.share != Share(by="dra") or not devices:
        return gpu
    last = max(used.usage.last_bucket for used in devices)
    profiles = [used.device.profile for used in devices if used.usage.last_bucket == last]
    if len(set(profiles)) > 1:
        return gpu
    return Gpu(
        resource=gpu.resource, count=len(profiles), profile=profiles[0], share=Share(by="dra", fraction=1)
    )


def _asks(container: ContainerRef) -> tuple[object, ...]:
    extended = {
        key: str(amount) for key, amount in (container.resources.get("limits") or {}).items() if "/" in key
    }
    return container.resources.get("claims"), dig(container.pod, "spec", "resourceClaims"), extended
