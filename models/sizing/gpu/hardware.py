"""What the cluster's nodes say about a card's slices: their real memory, and how they are asked for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from models.devices.catalog import Catalog, GpuModel, MigProfile
from models.devices.nvidia import GKE_ACCELERATOR_LABEL, WHOLE_GPU, mig_resource, profile_of
from models.kube.nodes import Node
from models.sizes import Gpu
from models.sizing.case import Case


@dataclass(frozen=True)
class Fleet:
    """The nodes that have one model of card."""

    card: GpuModel
    strategies: Mapping[str, str]  # by node, where it states one
    stated_mib: Mapping[str, int]  # by profile: the least that any node's driver reports

    def usable_mib(self, profile: MigProfile | None) -> int:
        if profile is None:
            return self.card.memory_mib
        return self.stated_mib.get(profile.name, profile.usable_mib)


@dataclass(frozen=True, eq=False)
class _Cluster:
    """Compared by identity, since thousands of workloads ask about the same nodes."""

    nodes: tuple[Node, ...]
    catalog: Catalog

    def __hash__(self) -> int:
        return id(self.nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Cluster) and self.nodes is other.nodes and self.catalog is other.catalog


def fleet_of(case: Case, card: GpuModel) -> Fleet:
    fleets = _fleets(_Cluster(case.snapshot.nodes, case.options.catalog)) if case.snapshot.nodes else {}
    return fleets.get(card.id) or Fleet(card, {}, {})


def request_for(case: Case, fleet: Fleet, profile: MigProfile | None) -> Gpu:
    if profile is None:
        return Gpu(resource=WHOLE_GPU, count=1)
    resource = WHOLE_GPU if _strategy(case, fleet) == "single" else mig_resource(profile.name)
    return Gpu(resource=resource, count=1, profile=profile.name)


def _strategy(case: Case, fleet: Fleet) -> str:
    """The nearest evidence decides: its own request, its nodes, the user's word, then nodes like its own."""
    held = case.workload.current.gpu
    if held and held.profile:
        return "mixed" if profile_of(held.resource) else "single"
    for pod in sorted(case.timeline.pods, key=lambda pod: -pod.usage.last_bucket):
        for node in (pod.node, *(each.device.node for each in pod.devices)):
            if node and node in fleet.strategies:
                return fleet.strategies[node]
    stated = set(fleet.strategies.values())
    return case.options.mig_strategy or (stated.pop() if len(stated) == 1 else "mixed")


@lru_cache(maxsize=1)
def _fleets(cluster: _Cluster) -> dict[str, Fleet]:
    grouped: dict[str, tuple[GpuModel, list[Node]]] = {}
    for node in cluster.nodes:
        if card := node.model(cluster.catalog):
            grouped.setdefault(card.id, (card, []))[1].append(node)
    return {name: _fleet(card, nodes) for name, (card, nodes) in grouped.items()}


def _fleet(card: GpuModel, nodes: Iterable[Node]) -> Fleet:
    strategies: dict[str, str] = {}
    stated: dict[str, int] = {}
    for node in nodes:
        strategy = node.strategy or ("single" if GKE_ACCELERATOR_LABEL in node.labels else None)
        if strategy and strategy != "none":
            strategies[node.name] = strategy
        for profile in card.profiles:
            if mib := node.usable_mib(profile.name):
                stated[profile.name] = min(mib, stated.get(profile.name, mib))
    return Fleet(card, strategies, stated)
