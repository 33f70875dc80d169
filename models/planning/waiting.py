"""The workloads that wait for a GPU, as demand in a plan."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from models.devices.nvidia import WHOLE_GPU
from models.kube.waits import Waiting
from models.plan import WHOLE
from models.planning.demand import ClusterDemand, placement_key
from models.planning.hosts import GpuNode
from models.planning.inventory import MAX_PODS, OwnerKey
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
        owner, profile = wait.owner, wait.profile or WHOLE
        if not wait.needs_only_a_card or not wait.gpu_models or services.get(owner):
            continue
        key = (wait.resource, profile, wait.devices_per_pod, *map(placement_key, wait.placements))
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


def marked_as_waited_for(
    hosts: Sequence[GpuNode], today: ClusterDemand, stopped: Container[OwnerKey], waits: Sequence[Waiting]
) -> list[GpuNode]:
    """Marks the nodes on which a stop frees a whole card that the scheduler would give to a waiting pod."""
    lacking = [wait for wait in waits if wait.reason in ("no-free-device", "fragmented") and not wait.profile]
    freed: Counter[int] = Counter()
    for pod_set, shape in zip(today.inventory.pod_sets, today.present, strict=True):
        for n in pod_set.hosts_now if lacking and pod_set.lead.key[:3] in stopped else ():
            freed[n] += shape.whole_cards
    shapes = {(wait.devices_per_pod, placement_key(wait.placement)): wait for wait in lacking}.values()
    taken = {
        n
        for wait in shapes
        for n in _admitting(today, wait) & (+freed).keys()
        if freed[n] + today.inventory.hosts[n].free_devices[WHOLE] >= wait.devices_per_pod
    }
    return [replace(host, is_waited_for=True) if n in taken else host for n, host in enumerate(hosts)]


def _admitting(demand: ClusterDemand, wait: Waiting) -> frozenset[int]:
    admitting = (demand.node_filter.admitting(each, wait.profile, False) for each in wait.placements)
    return frozenset[int]().union(*admitting)
