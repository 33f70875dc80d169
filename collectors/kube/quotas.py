"""Reads the quotas and queues that a new MIG layout bears on."""

from collections.abc import Collection, Sequence

from collectors.kube.groups import Groups
from models.kube.gpu_quotas import GpuQuotas, as_manifests, limits_gpus
from models.kube.kueue import KUEUE, KUEUE_VERSIONS
from models.values import Json


def read_gpu_quotas(
    groups: Groups, namespaces: Collection[str] | None = None, named: bool = False
) -> GpuQuotas:
    """Reads the quotas in `namespaces`, or else all. Those `named` are read singly, as a Role allows."""

    def manifests(
        group: str, versions: tuple[str, ...], plural: str, singly: bool = False
    ) -> tuple[Json, ...] | None:
        places: Sequence[str | None] = sorted(namespaces) if singly and namespaces else [None]
        lists = [groups.items(group, versions, plural, place) for place in places]
        found = (document for listed in lists for document in listed or () if in_scope(document))
        return None if None in lists else as_manifests(found)

    def in_scope(document: Json) -> bool:
        namespace = document["metadata"].get("namespace")
        return namespaces is None or namespace is None or namespace in namespaces

    quotas = manifests("", ("v1",), "resourcequotas", named)
    return GpuQuotas(
        resource_quotas=quotas and tuple(filter(limits_gpus, quotas)),
        cluster_queues=manifests(KUEUE, KUEUE_VERSIONS, "clusterqueues"),
        local_queues=manifests(KUEUE, KUEUE_VERSIONS, "localqueues", named),
        resource_flavors=manifests(KUEUE, KUEUE_VERSIONS, "resourceflavors"),
    )
