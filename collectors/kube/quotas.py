"""Reads the quotas and queues that a new MIG layout bears on."""

from collections.abc import Container

from collectors.kube.groups import Groups
from collectors.kube.inventory import KUEUE, KUEUE_VERSIONS
from models.kube.gpu_quotas import GpuQuotas, as_manifests, limits_gpus
from models.values import Json


def read_gpu_quotas(groups: Groups, namespaces: Container[str] | None = None) -> GpuQuotas:
    """Across the cluster. Of namespaced objects it keeps those in `namespaces`, or else all."""

    def manifests(group: str, versions: tuple[str, ...], plural: str) -> tuple[Json, ...] | None:
        listed = groups.items(group, versions, plural)
        return None if listed is None else as_manifests(filter(in_scope, listed))

    def in_scope(document: Json) -> bool:
        namespace = document["metadata"].get("namespace")
        return namespaces is None or namespace is None or namespace in namespaces

    quotas = manifests("", ("v1",), "resourcequotas")
    return GpuQuotas(
        resource_quotas=quotas and tuple(filter(limits_gpus, quotas)),
        cluster_queues=manifests(KUEUE, KUEUE_VERSIONS, "clusterqueues"),
        local_queues=manifests(KUEUE, KUEUE_VERSIONS, "localqueues"),
        resource_flavors=manifests(KUEUE, KUEUE_VERSIONS, "resourceflavors"),
    )
