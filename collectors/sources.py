"""What every source of usage returns, be it a cluster, files or the demo."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from models.findings import Finding
from models.kube.gpu_quotas import GpuQuotas
from models.kube.nodes import Node
from models.usage.buckets import Usage, Window
from models.usage.workloads import Snapshot


@dataclass(frozen=True)
class Collection:
    source: Literal["cluster", "files", "demo"]
    window: Window
    # Read once, lazily, so that only one namespace is in memory at a time. One that could not be read has
    # no workloads, and the finding `namespace-failed`.
    snapshots: Iterable[Snapshot]
    nodes: tuple[Node, ...] | None = None
    cluster: str | None = None
    kueue_version: str | None = None
    gpu_quotas: GpuQuotas | None = None
    queued: Usage | None = None  # the WAITING_CARDS of all of Kueue's queues
    findings: tuple[Finding, ...] = ()
