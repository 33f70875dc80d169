"""Nodes, and the pods that hold a part of each."""

from collections import defaultdict
from collections.abc import Container

from collectors.kube.client import ApiError, KubeClient
from models.kube.nodes import UNFINISHED_PODS, BoundPod, Node, bound_pod_of, read_node
from models.values import dig


def read_nodes(client: KubeClient, named: Container[str]) -> tuple[Node, ...] | None:
    """Reads every node, or None if this account may not list them. Pods keep their names only in `named`."""
    listed = client.try_list("/api/v1/nodes")
    if listed is None:
        return None
    nodes = [read_node(raw) for raw in listed]
    held: dict[str, list[BoundPod]] = defaultdict(list)
    try:
        for pod in client.list("/api/v1/pods", fieldSelector=UNFINISHED_PODS) if nodes else ():
            held[dig(pod, "spec", "nodeName")].append(bound_pod_of(pod, named))
    except ApiError as error:
        if error.status != 403:
            raise
        return tuple(nodes)
    return tuple(node.model_copy(update={"occupants": tuple(held[node.name])}) for node in nodes)
