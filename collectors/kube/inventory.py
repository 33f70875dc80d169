"""Reads a namespace's objects, the nodes and the quotas. Each is optional: a tenant may be refused any."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from collectors.kube.client import ApiError, KubeClient
from collectors.kube.groups import Groups
from models.devices.claims import DraObjects
from models.devices.resource_slices import gpus_by_node, published_gpus
from models.devices.schedulers import KAI_GROUP, kai_as_set
from models.kube.admission import Constraints
from models.kube.autoscalers import AUTOSCALERS
from models.kube.gpu_quotas import GpuQuotas, as_manifests, limits_gpus
from models.kube.kinds import Kind, Ref, kind_id_of
from models.kube.kueue import COHORT_VERSIONS, KUEUE, KUEUE_VERSIONS
from models.kube.nodes import UNFINISHED_PODS, BoundPod, Node, Repartitioned, bound_pod_of, read_node
from models.kube.objects import annotations_of, labels_of, owner_reference
from models.plan import WHOLE
from models.quantities import parse_bytes, parse_cores
from models.resize.journal import journal_if_sound
from models.usage.buckets import Reading
from models.values import Json, dig

METRICS = ("metrics.k8s.io", ("v1beta1", "v1"), "pods")
_MAX_OWNER_DEPTH = 4

DRA_GROUP, DRA_VERSIONS = "resource.k8s.io", ("v1", "v1beta2", "v1beta1")


@dataclass
class Inventory:
    objects: dict[Ref, Json] = field(default_factory=dict)  # pods and their owners
    listed_kinds: set[str] = field(default_factory=set)  # of these, an object that is missing is gone
    unreadable: list[str] = field(default_factory=list)  # plurals
    exists: bool | None = None  # of the namespace; None if that cannot be told
    annotations: Mapping[str, str] = field(default_factory=dict)  # the namespace's
    labels: Json | None = None  # the same; None if it cannot be read
    runtimes: dict[Ref, Json] = field(default_factory=dict)  # by the kind that uses them, and their name
    autoscalers: list[Json] = field(default_factory=list)
    disruption_budgets: tuple[Json, ...] | None = ()  # None if they may not be listed
    services: tuple[Json, ...] | None = ()  # the same
    readings: dict[tuple[str, str], Reading] = field(default_factory=dict)  # by pod and container
    constraints: Constraints = field(default_factory=Constraints)
    kueue_workloads: tuple[Json, ...] = ()

    @cached_property
    def kueue_workloads_of(self) -> Mapping[str, list[Json]]:
        """Kueue's Workloads, by the uid of their job or pod."""
        found = defaultdict(list)
        for workload in self.kueue_workloads:
            for owner in workload["metadata"].get("ownerReferences") or ():
                found[owner["uid"]].append(workload)
        return found


def read_cluster_wide(groups: Groups) -> Constraints:
    """Reads Kueue's and DRA's cluster-wide objects, which are the same for every namespace."""
    return Constraints(
        cluster_queues=groups.items(KUEUE, KUEUE_VERSIONS, "clusterqueues"),
        resource_flavors=groups.items(KUEUE, KUEUE_VERSIONS, "resourceflavors"),
        cohorts=groups.items(KUEUE, COHORT_VERSIONS, "cohorts"),
        dra=DraObjects(
            classes=_by_name(_dra_items(groups, "deviceclasses")),
            published=published_gpus(_dra_items(groups, "resourceslices") or ()),
        ),
    )


def read_inventory(
    groups: Groups, namespace: str, kinds: Mapping[str, Kind], cluster_wide: Constraints
) -> Inventory:
    inventory = Inventory()

    def items(group: str, versions: tuple[str, ...], plural: str) -> tuple[Json, ...] | None:
        found = groups.items(group, versions, plural, namespace)
        if found is None:
            ambiguous = "." in group and plural in ("pods", "jobs")
            inventory.unreadable.append(f"{plural}.{group}" if ambiguous else plural)
        return found

    _read_namespace(groups, namespace, inventory)
    for identifier, kind in kinds.items():
        _add(inventory, identifier, items(kind.group, kind.versions, kind.resource))
        if runtimes := kind.runtimes:
            shared = groups.cluster_items(kind.group, runtimes.versions, f"cluster{runtimes.plural}")
            found = (*(shared or ()), *(items(kind.group, runtimes.versions, runtimes.plural) or ()))
            inventory.runtimes |= {(identifier, runtime["metadata"]["name"]): runtime for runtime in found}
    _read_unknown_owners(groups, namespace, inventory, kinds)
    inventory.autoscalers = [scaler for resource in AUTOSCALERS for scaler in items(*resource) or ()]
    inventory.disruption_budgets = groups.items("policy", ("v1",), "poddisruptionbudgets", namespace)
    inventory.services = groups.items("", ("v1",), "services", namespace)
    inventory.readings = _readings(items(*METRICS) or ())
    inventory.constraints = replace(
        cluster_wide,
        resource_quotas=items("", ("v1",), "resourcequotas"),
        limit_ranges=items("", ("v1",), "limitranges"),
        local_queues=items(KUEUE, KUEUE_VERSIONS, "localqueues"),
        namespace_labels=inventory.labels,
        dra=replace(
            cluster_wide.dra,
            claims=_by_name(_dra_items(groups, "resourceclaims", namespace)),
            templates=_by_name(_dra_items(groups, "resourceclaimtemplates", namespace)),
        ),
    )
    queued = groups.items(KUEUE, KUEUE_VERSIONS, "workloads", namespace)
    if queued is None and inventory.constraints.local_queues:
        inventory.unreadable.append("workloads")
    inventory.kueue_workloads = queued or ()
    return inventory


def _read_namespace(groups: Groups, namespace: str, inventory: Inventory) -> None:
    try:
        found = groups.client.find(f"/api/v1/namespaces/{namespace}")
    except ApiError as error:
        if error.status != 403:
            raise
        inventory.unreadable.append("the namespace's annotations")
        return
    inventory.exists = found is not None
    inventory.annotations = annotations_of(found or {})
    inventory.labels = found and dict(labels_of(found))


def _add(inventory: Inventory, kind: str, found: tuple[Json, ...] | None) -> None:
    if found is not None:
        inventory.listed_kinds.add(kind)
        for document in found:
            if owner_reference(document):  # often half of an object; a top owner's tell what admission added
                for entry in document["metadata"].get("managedFields") or ():
                    entry.pop("fieldsV1", None)
            inventory.objects[kind, document["metadata"]["name"]] = document


def _read_unknown_owners(
    groups: Groups, namespace: str, inventory: Inventory, kinds: Mapping[str, Kind]
) -> None:
    """Reads owners of kinds with no description, which can still have owners and opt-out annotations."""
    tried = set(kinds)
    for _ in range(_MAX_OWNER_DEPTH):
        owners = filter(None, map(owner_reference, inventory.objects.values()))
        for identifier, owner in {kind_id_of(kinds, owner): owner for owner in owners}.items():
            group, _, version = owner["apiVersion"].rpartition("/")
            if identifier not in tried and "." in group and owner["kind"].isalnum():
                found = groups.items(group, (version,), f"{owner['kind'].lower()}s", namespace)
                _add(inventory, identifier, found or None)
            tried.add(identifier)


def _readings(pods: tuple[Json, ...]) -> dict[tuple[str, str], Reading]:
    readings = {}
    for pod in pods:
        for container in pod.get("containers") or ():
            with suppress(ValueError):  # a reading that is missing or garbled is no reading
                readings[pod["metadata"]["name"], container["name"]] = Reading(
                    cpu_cores=parse_cores(dig(container, "usage", "cpu")),
                    memory_bytes=parse_bytes(dig(container, "usage", "memory")),
                )
    return readings


def with_dra_gpus(groups: Groups, nodes: tuple[Node, ...], devices: DraObjects) -> tuple[Node, ...]:
    """Returns the nodes, each with the cards that ResourceSlices publish for it."""
    if not devices.published.devices:
        return nodes
    cards = gpus_by_node(devices.published, _dra_items(groups, "resourceclaims"))
    return tuple(node.model_copy(update={"dra_gpus": cards.get(node.name, ())}) for node in nodes)


def with_kai(groups: Groups, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Returns the nodes, with KAI's settings on those that have GPUs, if its Config can be read."""
    if not (configs := groups.items(KAI_GROUP, ("v1",), "configs")):
        return nodes
    served = {node.name: node for node in nodes if any(node.gpus.values()) and not node.sharing}
    is_isolated = all(any(pod.isolates for pod in node.occupants or ()) for node in served.values())
    kai = kai_as_set(configs[0], groups.items(KAI_GROUP, ("v1",), "schedulingshards") or (), is_isolated)
    return tuple(node.model_copy(update={"sharing": kai}) if node.name in served else node for node in nodes)


def _dra_items(groups: Groups, plural: str, namespace: str | None = None) -> tuple[Json, ...] | None:
    return groups.items(DRA_GROUP, DRA_VERSIONS, plural, namespace)


def _by_name(items: Iterable[Json] | None) -> dict[str, Json] | None:
    return None if items is None else {item["metadata"]["name"]: item for item in items}


def read_nodes(client: KubeClient, named: Container[str]) -> tuple[Node, ...] | None:
    """Reads every node, or None if this account may not list them. Pods keep their names only in `named`."""
    listed = client.try_list("/api/v1/nodes")
    if listed is None:
        return None
    nodes = [_with_our_layout(read_node(raw), raw) for raw in listed]
    held: dict[str, list[BoundPod]] = defaultdict(list)
    try:
        for pod in client.list("/api/v1/pods", fieldSelector=UNFINISHED_PODS) if nodes else ():
            held[dig(pod, "spec", "nodeName")].append(bound_pod_of(pod, named))
    except ApiError as error:
        if error.status != 403:
            raise
        return tuple(nodes)
    return tuple(node.model_copy(update={"occupants": tuple(held[node.name])}) for node in nodes)


def _with_our_layout(node: Node, raw: Json) -> Node:
    record = journal_if_sound(raw).layout
    if record is None or not record.current.labels_match(node):
        return node
    change = Repartitioned(at=record.at, whole_before=record.original.offers.get(WHOLE, 0))
    return node.model_copy(update={"repartitioned": change})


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
    queues = manifests(KUEUE, KUEUE_VERSIONS, "clusterqueues")
    everywhere = groups.items(KUEUE, KUEUE_VERSIONS, "localqueues") if queues else ()
    outside = {dig(local, "spec", "clusterQueue") for local in everywhere or () if not in_scope(local)}
    names = (queue["metadata"]["name"] for queue in queues or ())
    return GpuQuotas(
        resource_quotas=quotas and tuple(filter(limits_gpus, quotas)),
        cluster_queues=queues,
        local_queues=manifests(KUEUE, KUEUE_VERSIONS, "localqueues", named),
        resource_flavors=manifests(KUEUE, KUEUE_VERSIONS, "resourceflavors"),
        cohorts=manifests(KUEUE, COHORT_VERSIONS, "cohorts"),
        queues_used_elsewhere=tuple(name for name in names if everywhere is None or name in outside),
    )
