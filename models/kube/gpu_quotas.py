"""The cluster's ResourceQuotas and Kueue objects that bear on GPUs, cut down to what a plan needs."""

from collections.abc import Iterable

from models.devices.nvidia import is_gpu_resource
from models.kube.quotas import hard_limits
from models.values import Json, Value


class GpuQuotas(Value):
    """Null is what the account may not list across the cluster."""

    resource_quotas: tuple[Json, ...] | None = None
    """Those that limit a GPU resource."""
    cluster_queues: tuple[Json, ...] | None = None
    local_queues: tuple[Json, ...] | None = None
    resource_flavors: tuple[Json, ...] | None = None


def limits_gpus(quota: Json) -> bool:
    return any(is_gpu_resource(limit.resource) for limit in hard_limits([quota]))


def as_manifests(documents: Iterable[Json]) -> tuple[Json, ...]:
    """Without status, annotations and what the server adds."""
    return tuple(
        {
            "apiVersion": document["apiVersion"],
            "kind": document["kind"],
            "metadata": {
                key: value
                for key, value in document["metadata"].items()
                if key in ("name", "namespace", "labels")
            },
            "spec": document.get("spec") or {},
        }
        for document in documents
    )
