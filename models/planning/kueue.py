"""Kueue flavours and a ClusterQueue whose quota is what the nodes offer after the plan."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from models.devices.nvidia import (
    GKE_ACCELERATOR_LABEL,
    GKE_PARTITION_LABEL,
    WHOLE_GPU,
    mig_resource,
    node_selector,
)
from models.plan import NodePlan
from models.planning.hosts import GpuNode
from models.quantities import GIB
from models.values import Json

QUEUE_NAME = "gpu-rightsizer"


def kueue_objects(
    hosts: Sequence[GpuNode], nodes: Sequence[NodePlan], version: str | None
) -> tuple[Json, ...]:
    """One flavour for each set of nodes that a label tells apart, and one queue over them all."""
    quotas: dict[tuple[tuple[str, str], ...], Counter[str]] = defaultdict(Counter)
    for host, node in zip(hosts, nodes, strict=True):
        if not host.shared and node.gpus and (labels := _labels(host, node)):
            quotas[tuple(sorted(labels.items()))].update(_offered(host, node))
    if not quotas:
        return ()
    head = {"apiVersion": f"kueue.x-k8s.io/{version or 'v1beta2'}"}
    names = {labels: _name(labels) for labels in sorted(quotas)}
    covered = sorted({resource for quota in quotas.values() for resource in quota})
    flavours = [
        {**head, "kind": "ResourceFlavor", "metadata": {"name": name}, "spec": {"nodeLabels": dict(labels)}}
        for labels, name in names.items()
    ]
    # Kueue demands every flavour of a group to list every covered resource, in the same order.
    group = {
        "coveredResources": covered,
        "flavors": [
            {"name": name, "resources": [_quota(each, quotas[labels][each]) for each in covered]}
            for labels, name in names.items()
        ],
    }
    spec = {"namespaceSelector": {}, "resourceGroups": [group]}
    return (*flavours, {**head, "kind": "ClusterQueue", "metadata": {"name": QUEUE_NAME}, "spec": spec})


def _labels(host: GpuNode, node: NodePlan) -> dict[str, str]:
    profile = next(iter(node.gpus[0].profiles), None) if host.strategy == "single" else None
    labels = node_selector(host.node.labels, profile)
    if GKE_PARTITION_LABEL in labels and GKE_ACCELERATOR_LABEL in host.node.labels:
        labels[GKE_ACCELERATOR_LABEL] = host.node.labels[GKE_ACCELERATOR_LABEL]
    return labels


def _offered(host: GpuNode, node: NodePlan) -> Counter[str]:
    offered: Counter[str] = Counter()
    for card in node.gpus:
        offered[WHOLE_GPU] += not card.profiles
        for profile, count in card.profiles.items():
            offered[WHOLE_GPU if host.strategy == "single" else mig_resource(profile)] += count
    if host.node.cpu_cores is not None and host.node.memory_bytes is not None:
        offered.update(cpu=math.floor(host.node.cpu_cores), memory=host.node.memory_bytes // GIB)
    return offered


def _name(labels: tuple[tuple[str, str], ...]) -> str:
    return re.sub(r"[^a-z0-9]+", "-", "-".join(value for _, value in labels).lower()).strip("-")


def _quota(resource: str, amount: int) -> Json:
    return {"name": resource, "nominalQuota": f"{amount}Gi" if resource == "memory" else str(amount)}
