"""Packs the advised sizes. A workload whose new size does not fit keeps its old one, and room for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from models.devices.catalog import Catalog
from models.errors import UsageError
from models.kube.placement import Placement
from models.plan import WHOLE
from models.planning.constraints import NodeFilter
from models.planning.demand import ClusterDemand
from models.planning.packing import pack
from models.planning.problem import SPARE, Packing, PodDemand

# Holding one workload back can push out another. After this many tries, all that share its nodes go too.
_SINGLE_TRIES = 6


@dataclass(frozen=True)
class Spare:
    """Slices to keep empty, or whole cards for the profile `whole`; on one model of card, or on any."""

    profile: str
    count: int
    gpu_model: str | None = None


@dataclass(frozen=True)
class FittedPlan:
    packing: Packing
    assigned: list[tuple[PodDemand, int | None]]  # each pod with its host
    held_back: dict[int, PodDemand]  # the pod sets that keep their size, each with a pod that did not fit


def fit(demand: ClusterDemand, spares: Sequence[Spare], catalog: Catalog) -> FittedPlan:
    spare = [pod for request in spares for pod in _spare_pods(demand, request, catalog)]
    wanted = {
        owner: resized.pod
        for owner, shape in enumerate(demand.advised)
        if shape != demand.present[owner] and (resized := demand.pod_set_demand(owner, shape)[0])
    }
    held_back = {owner: pod for owner, pod in wanted.items() if not pod.hosts}
    tries = 0
    while True:
        tries += 1
        pods = demand.pods(held_back) + spare
        packing = pack(demand.inventory.hosts, pods)
        assigned = list(zip(pods, packing.hosts, strict=True))
        left = [pod for pod, host in assigned if host is None and pod.priority != SPARE]
        candidates = {owner: pod for owner, pod in wanted.items() if owner not in held_back}
        failed = _to_hold_back(candidates, left, all_sharing_nodes=tries > _SINGLE_TRIES)
        if not failed:
            return FittedPlan(packing, assigned, held_back)
        held_back |= failed


def _to_hold_back(
    candidates: dict[int, PodDemand], left: list[PodDemand], all_sharing_nodes: bool
) -> dict[int, PodDemand]:
    if all_sharing_nodes:
        host_set = frozenset[int]().union(*{pod.hosts for pod in left})
        return {owner: pod for owner, pod in candidates.items() if not host_set.isdisjoint(pod.hosts)}
    if owners := [pod.owner for pod in left if pod.owner in candidates]:
        return {owner: candidates[owner] for owner in owners if owner is not None}
    # A demand that pods share over time can be missed by one that is being resized, not only by its owner.
    missed = {pod.sharing_key for pod in left}
    return {owner: pod for owner, pod in candidates.items() if pod.sharing_key in missed}


def _spare_pods(demand: ClusterDemand, spare: Spare, catalog: Catalog) -> list[PodDemand]:
    card = catalog.find(spare.gpu_model)
    if spare.gpu_model and card is None:
        raise UsageError(f"--spare names the unknown card {spare.gpu_model}.", "Use an id such as A100-40GB.")
    models = [card] if card else [host.model for host in demand.inventory.hosts if host.model]
    known = dict.fromkeys([WHOLE, *(profile.name for model in models for profile in model.profiles)])
    if spare.profile not in known:
        raise UsageError(
            f"--spare names {spare.profile}, which no card here has.", f"Use {', '.join(known)}."
        )
    anyone = Placement(tolerations=({"operator": "Exists"},))
    hosts = demand.capable(card.id if card else None, [spare.profile])
    hosts &= NodeFilter(demand.inventory.hosts).admitting(anyone, None, moving=False)
    return [PodDemand(((spare.profile, 1),), hosts, SPARE)] * spare.count
