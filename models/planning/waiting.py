"""The workloads that wait for a GPU, as demand in a plan."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from models.devices.nvidia import WHOLE_GPU
from models.kube.kueue_flavors import in_flavor
from models.kube.waits import Waiting
from models.plan import WHOLE
from models.planning.demand import ClusterDemand
from models.planning.inventory import MAX_PODS
from models.planning.problem import WAITING, PodDemand
from models.quantities import GIB

_MOST_ON_A_NODE = 56  # eight cards of seven slices


class WaitingPods(NamedTuple):
    wait: Waiting
    pod: PodDemand
    is_planned: bool  # as a further replica of its service, at that service's advised size


def waiting_pods(demand: ClusterDemand, waits: Sequence[Waiting]) -> Iterator[WaitingPods]:
    """Yields each wait that a card could end, with the nodes where no pod would have to make way."""
    hosts, staying = demand.inventory.hosts, demand.whole_cards_staying()
    services = {
        pod_set.lead.key[:3]: demand.moves(owner)
        for owner, pod_set in enumerate(demand.inventory.pod_sets)
        if pod_set.counts_its_waiting_pods
    }
    allowed: dict[object, frozenset[int]] = {}
    for wait in waits:
        owner, profile = (wait.namespace, wait.kind, wait.name), wait.profile or WHOLE
        if wait.beyond_quota or not wait.gpu_models or services.get(owner):
            continue
        placement = wait.placement.model_copy(update={"labels": {}})
        key = (wait.namespace, wait.resource, profile, wait.devices_per_pod, repr(placement))
        if key not in allowed:
            cards = wait.devices_per_pod if profile == WHOLE else 1
            allowed[key] = frozenset(
                n
                for n in demand.capable(None, [profile]) & _admitting(demand, wait)
                if len(hosts[n].cards) - staying[n] >= cards
                if profile == WHOLE or (hosts[n].strategy == "single") == (wait.resource == WHOLE_GPU)
            )
        needs = ((profile, wait.devices_per_pod),)
        pod = PodDemand(
            needs, allowed[key], WAITING, cores=wait.cpu_cores, memory_gib=wait.memory_bytes / GIB
        )
        yield WaitingPods(wait, pod, owner in services)


def as_demand(waiting: Sequence[WaitingPods]) -> list[PodDemand]:
    """Lists the pods to make room for, the longest wait first, and no more than could ever run."""
    pods, taken = [], Counter[object]()
    for wait, pod, is_planned in waiting:
        room = (
            0 if is_planned else min(len(pod.hosts) * _MOST_ON_A_NODE, MAX_PODS) - taken[pod.needs, pod.hosts]
        )
        pods += [pod] * min(wait.pods, room)
        taken[pod.needs, pod.hosts] += min(wait.pods, room)
    return pods


def _admitting(demand: ClusterDemand, wait: Waiting) -> frozenset[int]:
    placements, flavors = [wait.placement], demand.flavors
    if wait.held_by == "Kueue" and (queue := flavors.queues.get((wait.namespace, wait.placement.queue))):
        usable = flavors.usable(queue, wait.placement, wait.resource, wait.devices_per_pod)
        placements = [in_flavor(wait.placement, flavors.specs[name]) for name in usable] or placements
    return frozenset[int]().union(
        *(demand.node_filter.admitting(each, wait.profile, False) for each in placements)
    )
