"""Whether the first node that a plan changes could be emptied onto the others, as they are today."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence

from models.capacity.layouts import Layout, layout_of, total
from models.plan import Move
from models.planning.demand import ClusterDemand
from models.planning.hosts import GpuNode
from models.planning.problem import KEPT, PodDemand
from models.planning.waiting import WaitingPods


def undrainable(
    demand: ClusterDemand, order: Sequence[str], moves: Sequence[Move], waiting: Sequence[WaitingPods]
) -> list[tuple[GpuNode, Layout]]:
    """Lists the first node of each model whose pods lack room elsewhere, with the devices that they lack.

    Later nodes empty into the slices of earlier ones. The first has only what is free once the early moves
    are made, and once waiting pods have taken what they can.
    """
    hosts = demand.inventory.hosts
    number = {host.node.name: n for n, host in enumerate(hosts)}
    first = {hosts[number[name]].model_name: number[name] for name in reversed(order)}
    changed = set(order)
    early = {move.key[:4] for move in moves if move.rolls and changed.isdisjoint(move.nodes)}
    room, leaving = _Room(hosts), {n: list[PodDemand]() for n in first.values() if not hosts[n].batch_work}
    for owner, (pod_set, shape) in enumerate(
        zip(demand.inventory.pod_sets, demand.present, strict=True) if leaving else ()
    ):
        for n in pod_set.hosts_now if shape.needs else ():
            if pod_set.lead.key[:4] in early:
                room.devices[n].update(dict(shape.needs))
                continue
            room.cores[n] -= shape.cores
            room.memory_gib[n] -= shape.memory_gib
            if n in leaving:
                allowed = demand.allowed(owner, shape.needs)
                leaving[n].append(PodDemand(shape.needs, allowed, KEPT, owner, shape.cores, shape.memory_gib))
    for each in waiting if leaving else ():
        pods = each.wait.pods if each.wait.reason == "no-free-device" else 0
        while pods and room.take(each.pod, but=leaving):
            pods -= 1
    stranded = ((hosts[n], layout_of(total(_homeless(demand, room, n, pods)))) for n, pods in leaving.items())
    return [pair for pair in stranded if pair[1]]


def _homeless(
    demand: ClusterDemand, room: "_Room", number: int, pods: Sequence[PodDemand]
) -> Iterator[Layout]:
    hosts = demand.inventory.hosts
    alike = frozenset(n for n, host in enumerate(hosts) if host.model_name == hosts[number].model_name)
    unknown = demand.inventory.unmanaged_devices.get(number, Counter()).elements()
    others = (PodDemand(((profile, 1),), alike, KEPT) for profile in unknown)
    for pod in sorted((*pods, *others), key=lambda pod: (-pod.size, -pod.cores)):
        if not room.take(pod, but=[number]):
            yield pod.needs


class _Room:
    """What each node has free."""

    def __init__(self, hosts: Sequence[GpuNode]) -> None:
        self.devices = [Counter() if host.node.unschedulable else host.free_devices.copy() for host in hosts]
        self.cores, self.memory_gib = [host.cores for host in hosts], [host.memory_gib for host in hosts]
        self._refused: set[PodDemand] = set()

    def take(self, pod: PodDemand, but: Container[int]) -> bool:
        """Gives the pod the first node that has room for it, and tells whether there was one."""
        for n in () if pod in self._refused else sorted(pod.hosts):
            has_devices = n not in but and all(self.devices[n][name] >= count for name, count in pod.needs)
            if has_devices and self.cores[n] >= pod.cores and self.memory_gib[n] >= pod.memory_gib:
                self.devices[n].subtract(dict(pod.needs))
                self.cores[n] -= pod.cores
                self.memory_gib[n] -= pod.memory_gib
                return True
        self._refused.add(pod)
        return False
