"""What the API server lets this account read. It makes the report's own calls, so the two cannot differ."""

from collections.abc import Iterator
from functools import partial

from collectors.kube.client import ApiError
from collectors.kube.groups import Groups
from collectors.kube.inventory import METRICS, Inventory
from models.kube.admission import Constraints
from models.reporting.diagnosis import Check


def check_cluster_rights(api: Groups, queues: Constraints) -> Iterator[Check]:
    readable = {
        "nodes": _may_list(api, "/api/v1/nodes"),
        "pods of all namespaces": _may_list(api, "/api/v1/pods"),
        "clusterqueues": queues.cluster_queues is not None,
        "resourceflavors": queues.resource_flavors is not None,
    }
    if refused := [what for what, allowed in readable.items() if not allowed]:
        yield Check(
            name="cluster permissions",
            status="warning",
            detail=f"Cannot list {', '.join(refused)}. Reports work, but cannot say which slices exist or "
            "are free, and `plan` needs nodes.",
            fix="Optional: ask an admin for a ClusterRole with `list` on them.",
        )
    else:
        yield Check(name="cluster permissions", status="ok", detail="Nodes and their pods can be listed.")
    if not api.versions(*METRICS[:2]):
        yield Check(
            name="metrics.k8s.io",
            status="warning",
            detail="It is not installed, so there is no current reading beside the history.",
            fix="Optional: install metrics-server.",
        )


def check_namespace_rights(namespace: str, inventory: Inventory) -> Check:
    check = partial(Check, name="permissions", namespace=namespace)
    if inventory.exists is False:
        return check(status="failed", detail=f"Namespace {namespace} does not exist.", fix="Check the name.")
    if not inventory.unreadable:
        return check(status="ok", detail="Workloads, autoscalers and quota can be read.")
    return check(
        status="warning" if "Pod" in inventory.listed_kinds else "failed",
        detail=f"Cannot read {', '.join(inventory.unreadable)}.",
        fix=f"Ask an admin for a Role in {namespace} with `list` on them, and `get` on namespaces. "
        "docs/deploy.md has the rules.",
    )


def _may_list(api: Groups, path: str) -> bool:
    try:
        api.client.get(path, limit=1)
    except ApiError as error:
        if error.status != 403:
            raise
        return False
    return True
