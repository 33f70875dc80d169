"""The containers whose GPU request changes with the plan, and the nodes that have room for them."""

from collections import defaultdict
from collections.abc import Sequence

from models.devices.nvidia import WHOLE_GPU, mig_resource, node_selector
from models.plan import Move, NodePlan
from models.planning.demand import ClusterDemand, planned_gpu
from models.planning.fitting import FittedPlan
from models.planning.hosts import GpuNode
from models.planning.pod_demands import most_running
from models.report import Recommendation
from models.sizes import Gpu

# A pod that shares devices over time could use any of the others' nodes; naming them all would say nothing.
_MAX_SHARED_NODES = 8


def list_moves(demand: ClusterDemand, after: FittedPlan, nodes: Sequence[NodePlan]) -> list[Move]:
    hosts, now = demand.inventory.hosts, demand.inventory.now
    own, shared = defaultdict(set), defaultdict(set)
    for pod, host in after.assigned:
        if host is not None:
            own[pod.owner].add(host)
            shared[pod.sharing_key].add(host)
    models = defaultdict(set)  # by profile, the models that will offer it
    for node in nodes:
        for profile in {profile for card in node.gpus for profile in card.profiles}:
            models[profile].add(node.gpu_model)
    owners = (n for n in range(len(demand.advised)) if demand.moves(n) and n not in after.held_back)
    demands = [
        (owner, needed)
        for owner in owners
        if (needed := demand.pod_set_demand(owner, demand.advised[owner])[0])
    ]
    # The scheduler takes pods as they come, so those with the fewest places to go should come first.
    demands.sort(key=lambda pair: (len(pair[1].pod.hosts), not pair[1].pod.anti_affinity, -pair[1].pod.cores))
    moves = []
    for owner, needed in demands:
        pod_set = demand.inventory.pod_sets[owner]
        places = sorted(own[owner])
        if len(places) < len(needed.spans) and any(first > 1 or last < now for first, last in needed.spans):
            places += sorted(shared[needed.pod.sharing_key] - own[owner])[:_MAX_SHARED_NODES]
        for entry in pod_set.entries if places else ():
            gpu = planned_gpu(entry, entry.size(demand.model))
            if gpu and entry.current.gpu and gpu != entry.current.gpu:
                ambiguous = len(models[gpu.profile or ""]) > 1
                targets = [hosts[number] for number in places]
                moves.append(_move(demand, entry, gpu, targets, ambiguous, most_running(needed, now)))
    return moves


def _move(
    demand: ClusterDemand,
    entry: Recommendation,
    gpu: Gpu,
    hosts: Sequence[GpuNode],
    ambiguous: bool,
    pods: int,
) -> Move:
    """Describes one move. `ambiguous` means that another model of card has a slice of the same name."""
    assert entry.current.gpu is not None
    single = hosts[0].strategy == "single"
    resource = mig_resource(gpu.profile) if gpu.profile and not single else WHOLE_GPU
    planned = gpu if resource == gpu.resource else gpu.model_copy(update={"resource": resource})
    size = entry.size(demand.model)
    selectors = [
        node_selector(host.node.labels, gpu.profile if single else None)
        for host in hosts
        if single or ambiguous
    ]
    agreed = all(selector == selectors[0] for selector in selectors)
    return Move(
        **entry.key._asdict(),
        target=entry.target,
        confidence=entry.confidence,
        start_seen=entry.observed.start_seen,
        current=entry.current.gpu,
        planned=planned,
        size=size if size.gpu is planned else size.model_copy(update={"gpu": planned}),
        node_selector=selectors[0] if single or (ambiguous and agreed) else {},
        nodes=tuple(host.node.name for host in hosts),
        pods=pods,
        rolls=entry.lifecycle == "service",
        queue=entry.placement.queue,
    )
