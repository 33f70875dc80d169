"""What the API server lets this account read. It makes the report's own calls, so the two cannot differ."""

from collections.abc import Iterator

from collectors.kube.client import ApiError
from collectors.kube.groups import Groups
from collectors.kube.inventory import METRICS, Inventory
from models.kube.admission import Constraints
from models.reporting.diagnosis import Check


def check_cluster_rights(api: Groups, queues: Constraints) -> Iterator[Check]:
    lost = {
        "nodes": not _may_list(api, "/api/v1/nodes"),
        "pods of all namespaces": not _may_list(api, "/api/v1/pods"),
        "clusterqueues": queues.cluster_queues is None,
        "resourceflavors": queues.resource_flavors is None,
    }
    if refused := [what for what, is_lost in lost.items() if is_lost]:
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
    def check(status: str, detail: str, fix: str | None = None) -> Check:
        fields = {"name": "permissions", "status": status, "detail": detail, "fix": fix}
        return Check.model_validate(fields | {"namespace": namespace})

    if inventory.exists is False:
        return check("failed", f"Namespace {namespace} does not exist.", "Check the name.")
    if not inventory.unreadable:
        return check("ok", "Workloads, autoscalers and quota can be read.")
    return check(
        "warning" if "Pod" in inventory.listed_kinds else "failed",
        f"Cannot read {', '.join(inventory.unreadable)}.",
        f"Ask an admin for a Role in {namespace} with `list` on them, and `get` on namespaces. "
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
