"""Counts what the workloads of each ClusterQueue need while a plan is carried out, and afterwards."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from models.devices.nvidia import SLICE_LABELS, WHOLE_GPU, single_profile
from models.kube.kinds import Kind, find_kind
from models.kube.kueue_flavors import node_labels
from models.kube.kueue_quotas import Holder, flavor_names
from models.kube.owners import WorkloadKey
from models.plan import WHOLE, Move, QueueNeed
from models.planning.demand import ClusterDemand
from models.planning.fitting import FittedPlan
from models.planning.inventory import OwnerKey, PodSet
from models.planning.offers import resource_of
from models.planning.problem import KEPT, WAITING, PodDemand, PodSetDemand, most_running, peak_pods
from models.sizes import Gpu


class _Group(NamedTuple):
    """Workloads that draw on the same quotas."""

    queue: str
    flavors: tuple[str, ...]
    resource: str


def queue_needs(
    demand: ClusterDemand, after: FittedPlan, moves: Sequence[Move], kinds: Mapping[str, Kind]
) -> list[QueueNeed]:
    """Lists the needs of the queues, and then the slices that other pods take in their flavors."""
    inventory, planned = demand.inventory, {move.key: move.planned for move in moves}
    hosts_of = {
        name: frozenset(
            n
            for n, host in enumerate(inventory.hosts)
            if node_labels(spec).items() <= host.node.labels.items()
        )
        for name, spec in demand.flavors.specs.items()
    }
    demands: dict[_Group, list[PodSetDemand]] = defaultdict(list)
    jobs: dict[_Group, Counter[tuple[OwnerKey, bool]]] = defaultdict(Counter)
    # A job keeps its present size until someone changes it, so both sizes must fit. The peak is the plan's.
    for (owner, pod_set), is_after in itertools.product(enumerate(inventory.pod_sets), (True, False)):
        moved = pod_set.lead.key in planned
        for queue in _queues_of(pod_set, demand, moved):
            gpu = _gpu_of(pod_set, planned if is_after else {})
            if flavors := _flavors_for(demand, owner, queue, gpu, moved and is_after, hosts_of):
                group = _Group(queue.name, flavors, gpu.resource)
                pod = PodDemand(((gpu.resource, gpu.count),), frozenset(), KEPT)
                spans = [span[:2] for span in pod_set.spans]
                own = PodSetDemand(pod, spans, (), rolls=pod_set.lead.lifecycle == "service")
                demands[group] += [own] if is_after else []
                pods = _admitted_together(pod_set, most_running(own, inventory.now), kinds)
                jobs[group][pod_set.lead.key[:3], is_after] += gpu.count * pods
    needs = [
        QueueNeed(
            **group._asdict(),
            peak=sum(pod.size for pod in peak_pods(demands[group], inventory.now)),
            largest=largest,
            workload=f"{kind} {namespace}/{name}",
        )
        for group in sorted(jobs)
        for ((namespace, kind, name), _), largest in jobs[group].most_common(1)
    ]
    return [*needs, *_outside_queues(demand, after, hosts_of)]


def _gpu_of(pod_set: PodSet, planned: Mapping[WorkloadKey, Gpu]) -> Gpu:
    """Returns the GPU of one pod after these moves, with the devices of all its containers."""
    gpus = {entry.key: gpu for entry in pod_set.entries if (gpu := planned.get(entry.key, entry.current.gpu))}
    lead = gpus[pod_set.lead.key]
    return lead.model_copy(
        update={"count": sum(gpu.count for gpu in gpus.values() if gpu.resource == lead.resource)}
    )


def _flavors_for(
    demand: ClusterDemand,
    owner: int,
    queue: Holder,
    gpu: Gpu,
    moved: bool,
    hosts_of: Mapping[str, frozenset[int]],
) -> tuple[str, ...]:
    """Lists the flavors that can serve the pod set. Under `single`, one for its slice may be yet to come."""
    shape = (demand.advised if moved else demand.present)[owner]
    hosts = demand.allowed(owner, shape.needs) if shape.needs else frozenset()
    usable = demand.usable_flavors(owner, queue, moved)
    if gpu.resource == WHOLE_GPU:
        labels = {name: node_labels(demand.flavors.specs[name]) for name in usable}
        usable = [
            n
            for n in usable
            if labels[n].keys().isdisjoint(SLICE_LABELS) or single_profile(labels[n]) == gpu.profile
        ]
    if not usable and not moved:  # it did run, so any of them may be the one that it needs
        usable = flavor_names(demand.flavors.group_for(queue, gpu.resource))
    return tuple([name for name in usable if hosts & hosts_of[name]] or usable)


def _queues_of(pod_set: PodSet, demand: ClusterDemand, moved: bool) -> set[Holder]:
    """Finds the pod set's ClusterQueue. A job that is known only from metrics may have been in any."""
    lead, queues = pod_set.lead, demand.flavors.queues
    if queue := queues.get((lead.namespace, lead.placement.queue)):
        return {queue}
    deleted = lead.lifecycle == "batch" and not (lead.target or lead.placement.labels or lead.placement.queue)
    return {queues[key] for key in queues if key[0] == lead.namespace} if deleted and not moved else set()


def _admitted_together(pod_set: PodSet, at_peak: int, kinds: Mapping[str, Kind]) -> int:
    """Counts the pods that Kueue admits all at once or not at all."""
    lead = pod_set.lead
    kind = find_kind(kinds, lead.kind, lead.api_group)
    if kind and kind.queued_by_pod:
        return 1
    if lead.pool and lead.pool.members:  # its runs may overlap, and each is a job of its own
        at_peak = min(at_peak, math.ceil(len(lead.runs) / len(lead.pool.members)))
    return lead.placement.pods_per_job or max(at_peak, 1)


def _outside_queues(
    demand: ClusterDemand, after: FittedPlan, hosts_of: Mapping[str, frozenset[int]]
) -> Iterator[QueueNeed]:
    taken: Counter[tuple[tuple[str, ...], str]] = Counter()
    for pod, host in after.assigned if hosts_of else ():
        if pod.priority < WAITING and (pod.owner is None or demand.queue_of(pod.owner) is None):
            flavors = tuple(name for name, hosts in hosts_of.items() if host in hosts)
            taken.update({(flavors, resource_of(name)): count for name, count in pod.needs if name != WHOLE})
    for (flavors, resource), count in sorted(taken.items()):
        if flavors:
            yield QueueNeed(queue=None, flavors=flavors, resource=resource, peak=count)
