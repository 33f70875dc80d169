"""A packing problem and an answer to it, in the terms that `solver` and `assignment` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from models.plan import WHOLE
from models.planning.hosts import BATCH_WORK, OWNERS, GpuNode
from models.planning.layouts import WHOLE_CARD, Layout, fullest_layouts
from models.planning.pod_demands import PINNED, SPARE, PodDemand

Geometries = tuple[Layout, ...]
"""The layouts that a node's cards may take once it is repartitioned. Unused cards take the first."""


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
            for profile in self.profiles
        )
        return tuple(filter(None, ways))


@dataclass
class Packing:
    hosts: list[int | None]  # for each pod; None if it is unschedulable
    used: dict[int, list[Layout]] = field(default_factory=dict)  # by host, the cards in use
    repartitioned: dict[int, Layout] = field(default_factory=dict)  # by host, the layout of its unused cards
    target: int | None = None  # the cards that the solver hoped for, if this is not a proved optimum

    @property
    def cards(self) -> int:
        return sum(map(len, self.used.values()))

    def unschedulable(self, problem: PackingProblem) -> tuple[int, ...]:
        """Counts the pods of each priority that have no node."""
        left = [pod.priority for pod, host in zip(problem.pods, self.hosts, strict=True) if host is None]
        return tuple(map(left.count, range(PINNED, SPARE + 1)))

    def score(self, problem: PackingProblem) -> tuple[int, ...]:
        """Returns the solver's objectives, in their order. Lower is better."""
        drain_cost = sum(problem.hosts[host].drain_cost for host in self.repartitioned)
        waits = [problem.hosts[host].wait for host in self.repartitioned]
        nodes = waits.count(OWNERS), waits.count(BATCH_WORK), len(waits)
        return *self.unschedulable(problem), self.cards, *nodes, drain_cost
