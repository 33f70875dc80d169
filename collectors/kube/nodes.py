"""Nodes, and the pods that hold a part of each."""

from collections import Counter, defaultdict
from collections.abc import Container

from collectors.kube.client import ApiError, KubeClient
from models.devices.requests import read_size
from models.kube.nodes import BoundPod, Node
from models.quantities import parse_bytes, parse_cores
from models.sizes import Size, is_gpu_resource
from models.values import Json, dig

UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"


def read_nodes(client: KubeClient, named: Container[str]) -> tuple[Node, ...] | None:
    """Every node, or None if this account may not list them. Pods keep their names only in `named`."""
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


def read_node(raw: Json) -> Node:
    """Without its occupants."""
    name, offered = raw["metadata"]["name"], dig(raw, "status", "allocatable") or {}
    return Node(
        name=name,
        labels=raw["metadata"].get("labels") or {},
        taints=tuple(dig(raw, "spec", "taints") or ()),
        unschedulable=bool(dig(raw, "spec", "unschedulable")),
        cpu_cores=parse_cores(offered["cpu"]) if "cpu" in offered else None,
        memory_bytes=parse_bytes(offered["memory"]) if "memory" in offered else None,
        gpus={key: parse_bytes(amount) for key, amount in offered.items() if is_gpu_resource(key)},
    )


def bound_pod_of(pod: Json, named: Container[str] = ()) -> BoundPod:
    """What the scheduler sets aside: the containers and sidecars together, or the largest init container."""
    together: list[Size] = []
    groups = [together]
    for section in ("containers", "initContainers"):
        for container in dig(pod, "spec", section) or ():
            size = read_size(container.get("resources"))
            if section == "containers" or container.get("restartPolicy") == "Always":
                together.append(size)
            else:
                groups.append([size])
    gpus: Counter[str] = Counter()
    for group in groups:
        gpus |= sum((Counter({size.gpu.resource: size.gpu.count}) for size in group if size.gpu), Counter())
    namespace = dig(pod, "metadata", "namespace")
    return BoundPod(
        namespace=namespace if namespace in named else None,
        pod=dig(pod, "metadata", "name") if namespace in named else None,
        cpu_cores=round(max(sum(size.reserved_cores or 0 for size in group) for group in groups), 6),
        memory_bytes=max(sum(size.reserved_bytes or 0 for size in group) for group in groups),
        gpus={resource: count for resource, count in gpus.items() if is_gpu_resource(resource)},
    )
