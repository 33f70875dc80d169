"""A packing problem and an answer to it, in the terms that `solver` and `assignment` share.

Its pods are those at the peak: what must fit at once, so that whatever ran together fits. Pods that need
the same profile on the same nodes at different times share one `PodDemand`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.capacity.layouts import WHOLE_CARD, Layout, fullest_layouts
from models.kube.placement import HOSTNAME
from models.plan import WHOLE
from models.planning.hosts import LONG_BATCH_WORK, OWNERS, GpuNode

# Who gives way when not everything fits: the higher number.
PINNED, KEPT, RESIZED, WAITING, SPARE = range(5)
AntiAffinity = frozenset[tuple[str, int]]
"""Topology keys, each with a pod set that must not share a value of it."""

Geometries = tuple[Layout, ...]
"""The layouts that a node's cards may take once it is repartitioned. Unused cards take the first."""


class PodDemand(NamedTuple):
    """Room for one pod: its devices, CPU and memory, on one of `hosts`."""

    needs: Layout
    hosts: frozenset[int]
    priority: int
    owner: int | None = None  # a pod set of the inventory
    cores: float = 0
    memory_gib: float = 0
    anti_affinity: AntiAffinity = frozenset()
    current_host: int | None = None  # where its pod runs now, if it could stay there

    @property
    def size(self) -> int:
        """How many slices or cards."""
        return self.needs[0][1] if len(self.needs) == 1 else sum(count for _, count in self.needs)

    @property
    def one_per_node(self) -> bool:
        return (HOSTNAME, self.owner) in self.anti_affinity

    @property
    def sharing_key(self) -> tuple[object, ...]:
        """Is equal for pods that can use the same devices at different times."""
        shape = self.needs[0][0] if len(self.needs) == 1 else self.needs
        return shape, self.hosts, self.owner if self.anti_affinity else None


class PodSetDemand(NamedTuple):
    """The pods of one set: what each needs, and when."""

    pod: PodDemand
    spans: Sequence[tuple[int, int]]
    current_hosts: Sequence[int]
    rolls: bool  # a service, whose pods overlap for a moment when they are replaced


def peak_pods(demands: Iterable[PodSetDemand], now: int) -> list[PodDemand]:
    pods: list[PodDemand] = []
    sharing: dict[object, list[tuple[PodSetDemand, int]]] = defaultdict(list)
    for demand in demands:
        always = len(demand.spans)
        if not _is_constant(demand, now):
            always = int(_running(demand, now)[1:].min())
            sharing[demand.pod.sharing_key].append((demand, always))
        pods += _copies(demand.pod, always, demand.current_hosts)
    for group in sharing.values():
        pods += _shared_capacity(group, now)
    return pods


def most_running(demand: PodSetDemand, now: int) -> int:
    """Counts the pods of the set that run at its own peak."""
    return len(demand.spans) if _is_constant(demand, now) else int(_running(demand, now).max())


def _is_constant(demand: PodSetDemand, now: int) -> bool:
    return all(first <= 1 and last >= now for first, last in demand.spans)


def _running(demand: PodSetDemand, now: int) -> NDArray[np.int32]:
    pods = np.zeros(now + 1, dtype=np.int32)
    for first, last in demand.spans:
        pods[first : last + 1] += 1
    if demand.rolls and len(demand.spans) > 1:
        before, after = pods[:-2], pods[2:]
        blip = (before > 0) & (after > 0)
        pods[1:-1] = np.where(blip, np.minimum(pods[1:-1], np.maximum(before, after)), pods[1:-1])
    return pods


def _copies(pod: PodDemand, count: int, current_hosts: Sequence[int]) -> list[PodDemand]:
    placed = [pod._replace(current_host=host) for host in current_hosts[:count]]
    return placed + [pod] * (count - len(placed))


def _shared_capacity(group: list[tuple[PodSetDemand, int]], now: int) -> list[PodDemand]:
    """Returns the pods that cover the group's joint peak. Each, largest first, adds only what is missing."""
    pods: list[PodDemand] = []
    busy = np.zeros(now + 1, dtype=np.int32)
    capacity = 0
    group.sort(key=lambda pair: (-pair[0].pod.size, -pair[0].pod.cores, -pair[0].pod.memory_gib))
    for demand, always in group:
        size = demand.pod.size
        running = np.maximum(_running(demand, now) - always, 0)
        busy += running * size
        added = max(-(-(int(busy.max()) - capacity) // size), 0)
        current_hosts = demand.current_hosts[always:]
        _enlarge_for(pods, demand.pod, (int(running.max()) - added) * size, current_hosts[added:])
        pods += _copies(demand.pod, added, current_hosts)
        capacity += added * size
    return pods


def _enlarge_for(pods: list[PodDemand], sharer: PodDemand, count: int, current_hosts: Sequence[int]) -> None:
    """Grows the smallest demands so that they also cover the CPU and memory of a pod that shares them."""
    waiting = list(current_hosts)
    for index in range(len(pods) - 1, -1, -1):
        if count <= 0:
            return
        pod = pods[index]
        count -= pod.size
        if waiting and pod.current_host is None and pod.size == sharer.size:
            pod = pod._replace(current_host=waiting.pop())
        if pod.cores < sharer.cores or pod.memory_gib < sharer.memory_gib:
            cores, memory = max(pod.cores, sharer.cores), max(pod.memory_gib, sharer.memory_gib)
            pod = pod._replace(cores=cores, memory_gib=memory)
        pods[index] = pod._replace(priority=sharer.priority) if sharer.priority < pod.priority else pod


@dataclass(frozen=True)
class PackingProblem:
    hosts: Mapping[int, GpuNode]
    pods: Sequence[PodDemand]

    @cached_property
    def profiles(self) -> list[str]:
        return sorted({profile for pod in self.pods for profile, _ in pod.needs})

    def ways_to_repartition(self, number: int) -> tuple[Geometries, ...]:
        """Lists one way under `mixed`, one for each profile under `single`, and none for a fixed node."""
        host = self.hosts[number]
        if host.fixed or host.model is None:
            return ()
        if host.strategy == "mixed":
            return ((WHOLE_CARD, *fullest_layouts(host.model, self.profiles)),)
        ways = (
            (WHOLE_CARD,) if profile == WHOLE else fullest_layouts(host.model, [profile])
            for profile in sorted({WHOLE, *self.profiles})
        )
        return tuple(filter(None, ways))


@dataclass
class Packing:
    hosts: list[int | None]  # for each pod; None if it is unschedulable
    used: dict[int, list[Layout]] = field(default_factory=dict)  # by host, the cards in use
    repartitioned: dict[int, Layout] = field(default_factory=dict)  # by host, the layout of its unused cards
    excess: int = 0  # the cards beyond what the solver hoped for, if this is not a proved optimum

    def cards(self, hosts: Mapping[int, GpuNode]) -> int:
        return sum(
            host.cards_taken(self.used.get(n, ()), self.repartitioned.get(n)) for n, host in hosts.items()
        )

    def unschedulable(self, problem: PackingProblem) -> tuple[int, ...]:
        """Counts the pods of each priority that have no node."""
        left = [pod.priority for pod, host in zip(problem.pods, self.hosts, strict=True) if host is None]
        return tuple(map(left.count, range(PINNED, SPARE + 1)))

    def score(self, problem: PackingProblem) -> tuple[int, ...]:
        """Returns the solver's objectives, in their order. Lower is better."""
        drain_cost = sum(problem.hosts[host].drain_cost for host in self.repartitioned)
        changed = [problem.hosts[host] for host in self.repartitioned]
        waits = [host.wait for host in changed]
        nodes = (
            waits.count(OWNERS),
            waits.count(LONG_BATCH_WORK),
            sum(host.wait_cost for host in changed),
            len(waits),
        )
        return *self.unschedulable(problem), self.cards(problem.hosts), *nodes, drain_cost
