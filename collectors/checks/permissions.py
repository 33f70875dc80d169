"""What the API server lets this account read. It makes the report's own calls, so the two cannot differ."""

from collections.abc import Iterator
from functools import partial

from collectors.kube.client import ApiError
from collectors.kube.groups import Groups
from collectors.kube.inventory import DRA_GROUP, DRA_VERSIONS, METRICS, Inventory
from models.kube.admission import Constraints
from models.reporting.diagnosis import Check
from models.values import dig


def check_cluster_rights(api: Groups, cluster_wide: Constraints) -> Iterator[Check]:
    readable = {
        "nodes": _may_list(api, "/api/v1/nodes"),
        "pods of all namespaces": _may_list(api, "/api/v1/pods"),
        "clusterqueues": cluster_wide.cluster_queues is not None,
        "resourceflavors": cluster_wide.resource_flavors is not None,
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


def check_namespace_rights(api: Groups, namespace: str, inventory: Inventory) -> Iterator[Check]:
    """Tells what this account may not read from what an add-on that is down could not serve."""
    check = partial(Check, name="permissions", namespace=namespace)
    down = {
        name: group
        for name in inventory.unreadable
        if (group := api.unavailable.get((namespace, name.partition(".")[0])))
    }
    down.pop("pods", None)  # they share their plural with the readings of metrics.k8s.io
    if inventory.exists is False:
        yield check(status="failed", detail=f"Namespace {namespace} does not exist.", fix="Check the name.")
    elif denied := [name for name in inventory.unreadable if name not in down]:
        yield check(
            status="warning" if "Pod" in inventory.listed_kinds else "failed",
            detail=f"Cannot read {', '.join(denied)}.",
            fix=f"Ask an admin for a Role in {namespace} with `list` on them, and `get` on namespaces. "
            "docs/reference.md has the rules.",
        )
    else:
        yield check(status="ok", detail="Workloads, autoscalers and quota can be read.")
    for name, group in down.items():
        server = "metrics-server" if group == METRICS[0] else "its operator and conversion webhook"
        yield check(
            name=group,
            status="warning",
            detail=f"It is installed but does not answer, so {name} cannot be read.",
            fix=f"Ask an admin to check {server}; `kubectl get apiservices` shows which APIs are available.",
        )


def check_dra_rights(api: Groups, namespace: str, inventory: Inventory) -> Iterator[Check]:
    """Checks the rights to read DRA objects, but only where a pod has a claim."""
    versions, dra = api.versions(DRA_GROUP, DRA_VERSIONS), inventory.constraints.dra
    if not (versions and any(dig(item, "spec", "resourceClaims") for item in inventory.objects.values())):
        return
    root = f"/apis/{DRA_GROUP}/{versions[0]}"
    readable = {
        "resourceclaimtemplates": dra.templates is not None,
        "resourceclaims": dra.claims is not None,
        "deviceclasses": dra.classes is not None,
        "resourceslices": _may_list(api, f"{root}/resourceslices"),
        "resourceclaims of all namespaces": _may_list(api, f"{root}/resourceclaims"),
    }
    check = partial(Check, name="DRA permissions", namespace=namespace)
    if refused := [what for what, allowed in readable.items() if not allowed]:
        yield check(
            status="warning",
            detail=f"Pods here have DRA claims, and this account cannot list {', '.join(refused)}.",
            fix=f"Ask an admin for `list` on them in {DRA_GROUP}.",
        )
    else:
        yield check(status="ok", detail="Claims, their templates, classes and ResourceSlices can be read.")


def _may_list(api: Groups, path: str) -> bool:
    try:
        api.client.get(path, limit=1)
    except ApiError as error:
        if error.status != 403:
            raise
        return False
    return True
