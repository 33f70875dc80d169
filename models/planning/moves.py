"""The containers whose GPU request changes with a plan, and the order in which to carry it out by hand."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from models.capacity.layouts import Layout, total
from models.devices.nvidia import CONFIG_LABEL, WHOLE_GPU, mig_resource, node_selector
from models.plan import WHOLE, Move, Plan
from models.planning.demand import ClusterDemand, planned_gpu
from models.planning.fitting import FittedPlan
from models.planning.fractions import SharedOut
from models.planning.hosts import GpuNode
from models.planning.problem import most_running
from models.report import Recommendation
from models.sizes import Gpu
from models.wording import counted, some

# A pod that shares devices over time could use any of the others' nodes; naming them all would say nothing.
_MAX_SHARED_NODES = 8


def list_moves(demand: ClusterDemand, after: FittedPlan, layouts: Sequence[Sequence[Layout]]) -> list[Move]:
    hosts, now = demand.inventory.hosts, demand.inventory.now
    own, shared = defaultdict(set), defaultdict(set)
    for pod, number in after.assigned:
        if number is not None:
            own[pod.owner].add(number)
            shared[pod.sharing_key].add(number)
    models = defaultdict(set)  # by profile, the models that will offer it
    for host, cards in zip(hosts, layouts, strict=True):
        for profile in total(cards).keys() - {WHOLE}:
            models[profile].add(host.model_name)
    owners = (n for n in range(len(demand.advised)) if demand.moves(n) and n not in after.held_back)
    demands = [
        (owner, needed)
        for owner in owners
        if (needed := demand.pod_set_demand(owner, demand.advised[owner])[0])
    ]
    # The scheduler takes pods as they come, so those with the fewest places to go should come first.
    demands.sort(key=lambda pair: (len(pair[1].pod.hosts), not pair[1].pod.anti_affinity, -pair[1].pod.cores))
    moves = list(_to_fractions(demand, after.shared))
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


def _to_fractions(demand: ClusterDemand, shared: SharedOut) -> Iterator[Move]:
    for owner, places in shared.moves.items():
        if places and (gpu := demand.advised[owner].fraction):
            hosts = [demand.inventory.hosts[number] for number in sorted(set(places))]
            move = _move(demand, demand.inventory.pod_sets[owner].lead, gpu, hosts, True, len(places))
            yield move.model_copy(update={"wave": shared.waves[owner]})


def _move(
    demand: ClusterDemand,
    entry: Recommendation,
    gpu: Gpu,
    hosts: Sequence[GpuNode],
    ambiguous: bool,
    pods: int,
) -> Move:
    """Describes one move. `ambiguous` means that the same request is another size on another card."""
    assert entry.current.gpu is not None
    single = hosts[0].strategy == "single" and not gpu.scheduler
    resource = mig_resource(gpu.profile) if gpu.profile and not single else WHOLE_GPU
    resource = gpu.resource if gpu.scheduler else resource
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
        request_slowdown=entry.outcome(demand.model).request_slowdown,
    )


def list_steps(plan: Plan, hosts: Sequence[GpuNode]) -> Iterator[str]:
    if plan.stranded_queues:
        yield f"Do not begin: this would strand jobs of {some(plan.stranded_queues)}. See the first finding."
    if plan.idle:
        names = some(f"{workload.namespace}/{workload.name}" for workload in plan.idle)
        yield f"Stop the idle workloads, with `recommend reclaim` or through their owners: {names}."
    if plan.quota_changes:
        yield f"Change the quota of {some(change.title for change in plan.quota_changes)} (--only quotas)."
    yield from _repartition_and_resize(plan, hosts)


def _repartition_and_resize(plan: Plan, hosts: Sequence[GpuNode]) -> Iterator[str]:
    by_name = {node.name: node for node in plan.nodes}
    changed = [by_name[name] for name in plan.order]
    position = {node.name: number for number, node in enumerate(changed)}
    ready = defaultdict(list)  # a workload moves once the last of its nodes is repartitioned
    for move in plan.moves:
        ready[max((position.get(name, -1) for name in move.nodes), default=-1)].append(move)
    if changed:
        in_use = {host.node.labels.get(CONFIG_LABEL) for host in hosts} - {"all-disabled"}
        keep = f", beside the layouts in use ({some(sorted(filter(None, in_use)))})" if any(in_use) else ""
        yield (
            f"Put the mig-parted file in a ConfigMap of the GPU operator's namespace, as config.yaml{keep}. "
            "Name it in spec.migManager.config.name of the ClusterPolicy."
        )
    for wave in sorted({move.wave for move in ready[-1]}):
        names = _names([move for move in ready[-1] if move.wave == wave])
        yield (
            f"Once those are ready, resize {names}."
            if wave
            else f"Resize {names}: what they need is on offer already."
        )
    host_of = {host.node.name: host for host in hosts}
    for number, node in enumerate(changed):
        host = host_of[node.name]
        drain = f"have the owners stop {some(host.lasting_work)}, " if host.lasting_work else ""
        drain += f"wait for {some(host.batch_work)} to end, " if host.batch_work else ""
        if host.pods or drain:
            drain += "evict any other GPU pod, " if drain else f"evict its {counted(host.pods, 'GPU pod')}, "
        label = shlex.join(
            ["kubectl", "label", "node", node.name, "--overwrite", *map("=".join, node.labels.items())]
        )
        yield (
            f"Cordon {node.name}, {drain}run `{label}`, wait for {CONFIG_LABEL}.state to go from pending to "
            "success, and uncordon it."
        )
        if ready[number]:
            yield f"Resize {_names(ready[number])}."


def _names(moves: Sequence[Move]) -> str:
    return some(f"{move.namespace}/{move.name}" for move in moves)
