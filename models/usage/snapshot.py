"""All that sizing needs to know about one namespace. Every source returns these, one at a time."""

from dataclasses import dataclass, field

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
