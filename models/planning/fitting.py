"""Packs the advised sizes. A workload whose new size does not fit keeps its old one, and room for it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from models.devices.catalog import Catalog
from models.errors import UsageError
from models.kube.placement import HOSTNAME, Placement
from models.kube.waits import Waiting
from models.plan import WHOLE
from models.planning.assignment import assign_pods
from models.planning.demand import ClusterDemand
from models.planning.fractions import SharedOut, share_out
from models.planning.hosts import GpuNode
from models.planning.problem import SPARE, WAITING, Packing, PackingProblem, PodDemand
from models.planning.solver import Solution, solve
from models.planning.waiting import WaitingPods, as_demand, waiting_pods

EXACT_NODES = 10
EXACT_NODES_TIMES_SHAPES = 200
WORTHWHILE_GAIN = 0.01
"""Where the answer is not proved best, nodes change only to free more than this share of the cards."""
# Holding one workload back can push out another. After this many tries, all that share its nodes go too.
_SINGLE_TRIES = 6


def pack(hosts: Sequence[GpuNode], pods: Sequence[PodDemand]) -> Packing:
    whole = Packing([None] * len(pods))
    for members, numbers in _independent_parts(hosts, pods):
        part = _pack(
            PackingProblem({host: hosts[host] for host in members}, [pods[number] for number in numbers])
        )
        for number, host in zip(numbers, part.hosts, strict=True):
            whole.hosts[number] = host
        whole.used |= part.used
        whole.repartitioned |= part.repartitioned
        whole.excess += part.excess
    return whole


def _independent_parts(
    hosts: Sequence[GpuNode], pods: Sequence[PodDemand]
) -> list[tuple[list[int], list[int]]]:
    """Splits the problem by model of card, except where some pod ties two models together."""
    host_sets = {
        host_set: {hosts[host].model_name for host in host_set} for host_set in {pod.hosts for pod in pods}
    }
    zoned = [host_sets[pod.hosts] for pod in pods if any(key != HOSTNAME for key, _ in pod.anti_affinity)]
    part = {host.model_name: host.model_name for host in hosts}
    for models in (*host_sets.values(), set().union(*zoned)):
        joined = {part[model] for model in models}
        part = {model: min(joined) if own in joined else own for model, own in part.items()}
    numbers = defaultdict(list)
    for number, pod in enumerate(pods):
        if pod.hosts:
            numbers[part[min(host_sets[pod.hosts])]].append(number)
    return [
        (sorted(set().union(*{pods[number].hosts for number in members})), members)
        for members in numbers.values()
    ]


def _pack(problem: PackingProblem) -> Packing:
    shapes = {(pod.needs, pod.hosts, pod.cores, pod.memory_gib, pod.anti_affinity) for pod in problem.pods}
    small = len(problem.hosts) <= EXACT_NODES and len(problem.hosts) * len(shapes) <= EXACT_NODES_TIMES_SHAPES
    exact = solve(problem, exact=True) if small else None
    if exact and exact.proved:
        return _as_solved(problem, exact)
    pooled = solve(problem, exact=False)
    candidates = [assign_pods(problem, pooled.bins if pooled else ())]
    candidates += [_as_solved(problem, exact)] if exact else []
    best = min(candidates, key=lambda packing: packing.score(problem))
    best = (best.repartitioned and _without_changes(problem, best)) or best
    best.excess = max(best.cards(problem.hosts) - pooled.cards, 0) if pooled else 0
    return best


def _without_changes(problem: PackingProblem, best: Packing) -> Packing | None:
    """Packs onto today's layouts if that is about as good, so a second plan leaves the first alone."""
    frozen = solve(problem, exact=False, frozen=True)
    enough = best.cards(problem.hosts) * (1 + WORTHWHILE_GAIN)
    if frozen is None or frozen.cards > enough:
        return None
    for bins in (frozen.bins, ()):
        kept = assign_pods(problem, bins, frozen=True)
        if kept.unschedulable(problem) <= best.unschedulable(problem) and kept.cards(problem.hosts) <= enough:
            return kept
    return None


def _as_solved(problem: PackingProblem, solution: Solution) -> Packing:
    result = Packing([None] * len(problem.pods))
    for bin_ in solution.bins:
        (host,) = bin_.hosts
        result.used[host] = list(bin_.cards.elements())
        if bin_.geometries is not None:
            result.repartitioned[host] = bin_.geometries[0]
        for number in bin_.pods:
            result.hosts[number] = host
    return result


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
    waiting: list[WaitingPods]
    shared: SharedOut


def fit(
    demand: ClusterDemand, waits: Sequence[Waiting], spares: Sequence[Spare], catalog: Catalog, apart: bool
) -> FittedPlan:
    """Divides cards into fractions, and then packs the rest. `apart` is for sharing within namespaces."""
    shared = share_out(demand, moving=True, apart=apart)
    for owner in shared.declined:
        demand.advised[owner] = demand.present[owner]
    waiting = list(waiting_pods(demand, waits))
    further = as_demand(waiting) + [
        pod for request in spares for pod in _spare_pods(demand, request, catalog)
    ]
    wanted = {
        owner: resized.pod
        for owner, shape in enumerate(demand.advised)
        if shape != demand.present[owner] and (resized := demand.pod_set_demand(owner, shape)[0])
    }
    held_back = {owner: pod for owner, pod in wanted.items() if not pod.hosts}
    tries = 0
    while True:
        tries += 1
        pods = demand.pods(held_back) + further
        packing = pack(shared.hosts, pods)
        assigned = list(zip(pods, packing.hosts, strict=True))
        left = [pod for pod, host in assigned if host is None and pod.priority < WAITING]
        candidates = {owner: pod for owner, pod in wanted.items() if owner not in held_back}
        failed = _to_hold_back(candidates, left, all_sharing_nodes=tries > _SINGLE_TRIES)
        if not failed:
            return FittedPlan(packing, assigned, held_back, waiting, shared)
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
    hosts &= demand.node_filter.admitting(anyone, None, moving=False)
    return [PodDemand(((spare.profile, 1),), hosts, SPARE)] * spare.count
