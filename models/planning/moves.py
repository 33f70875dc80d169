"""The containers whose GPU request changes with the plan, and the nodes that have room for them."""

from collections import defaultdict
from collections.abc import Sequence

from models.devices.nvidia import WHOLE_GPU, mig_resource, node_selector
from models.plan import Move, NodePlan
from models.planning.demand import Demand, planned_gpu
from models.planning.fitting import Fit
from models.planning.hosts import Host
from models.report import Recommendation
from models.sizes import Gpu

# A pod that takes turns with others could use any of their nodes; naming them all would say nothing.
_MAX_BORROWED_NODES = 8


def list_moves(demand: Demand, after: Fit, nodes: Sequence[NodePlan]) -> list[Move]:
    hosts, now = demand.census.hosts, demand.census.now
    own, shared = defaultdict(set), defaultdict(set)
    for seat, host in after.seated:
        if host is not None:
            own[seat.owner].add(host)
            shared[seat.turn_key].add(host)
    models = defaultdict(set)  # by profile, the models that will offer it
    for node in nodes:
        for profile in {profile for card in node.gpus for profile in card.profiles}:
            models[profile].add(node.gpu_model)
    owners = (
        each for each in range(len(demand.advised)) if demand.moves(each) and each not in after.held_back
    )
    wants = [(owner, want) for owner in owners if (want := demand.want(owner, demand.advised[owner])[0])]
    # The scheduler takes pods as they come, so those with the fewest places to go should come first.
    wants.sort(key=lambda each: (len(each[1].seat.hosts), not each[1].seat.rivals, -each[1].seat.cores))
    moves = []
    for owner, want in wants:
        pod_set = demand.census.pod_sets[owner]
        places = sorted(own[owner])
        if len(places) < len(want.spans) and any(first > 1 or last < now for first, last in want.spans):
            places += sorted(shared[want.seat.turn_key] - own[owner])[:_MAX_BORROWED_NODES]
        for entry in pod_set.entries if places else ():
            gpu = planned_gpu(entry, entry.size(demand.model))
            if gpu and entry.current.gpu and gpu != entry.current.gpu:
                ambiguous = len(models[gpu.profile or ""]) > 1
                moves.append(_move(demand, entry, gpu, [hosts[each] for each in places], ambiguous))
    return moves


def _move(demand: Demand, entry: Recommendation, gpu: Gpu, hosts: Sequence[Host], ambiguous: bool) -> Move:
    """`ambiguous`: another model offers a slice of the same name, which the size does not hold for."""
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
    )
