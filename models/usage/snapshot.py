"""All that sizing needs to know about one namespace. Every source returns these, one at a time."""

from dataclasses import dataclass, field
from functools import cached_property

from models.devices.nvidia import GKE_ACCELERATOR_LABEL
from models.findings import Finding
from models.kube.admission import Constraints
from models.kube.nodes import Node
from models.usage.buckets import Window
from models.usage.workloads import Workload


@dataclass(frozen=True)
class Snapshot:
    namespace: str
    window: Window
    workloads: tuple[Workload, ...]
    nodes: tuple[Node, ...] | None = None  # None where nodes cannot be read
    constraints: Constraints = field(default_factory=Constraints)
    findings: tuple[Finding, ...] = ()
    queries: tuple[str, ...] = ()  # the PromQL behind the usage

    @cached_property
    def nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes or ()}

    @cached_property
    def node_types(self) -> tuple[Node, ...]:
        """Returns one node for each combination of card, MIG strategy and slice sizes."""
        types = {}
        for node in self.nodes or ():
            sizes = [(label, mib) for label, mib in node.labels.items() if label.endswith(".memory")]
            types[node.product, node.strategy, GKE_ACCELERATOR_LABEL in node.labels, *sizes] = node
        return tuple(types.values())
