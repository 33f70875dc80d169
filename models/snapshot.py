"""All that sizing needs to know about one namespace. Every source returns these, one at a time."""

from dataclasses import dataclass, field

from models.findings import Finding
from models.nodes import Node
from models.usage import Window
from models.values import Json
from models.workloads import Workload


@dataclass(frozen=True)
class Constraints:
    """The objects that may refuse a size, as the API server sent them. None means not readable."""

    resource_quotas: tuple[Json, ...] | None = None
    limit_ranges: tuple[Json, ...] | None = None
    local_queues: tuple[Json, ...] | None = None
    cluster_queues: tuple[Json, ...] | None = None
    resource_flavors: tuple[Json, ...] | None = None


@dataclass(frozen=True)
class Snapshot:
    namespace: str
    window: Window
    workloads: tuple[Workload, ...]
    nodes: tuple[Node, ...] | None = None  # None where nodes cannot be read
    constraints: Constraints = field(default_factory=Constraints)
    findings: tuple[Finding, ...] = ()
    queries: tuple[str, ...] = ()  # the PromQL behind the usage
