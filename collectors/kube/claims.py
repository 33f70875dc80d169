"""Reads the objects of Dynamic Resource Allocation. Each kind is optional: a tenant may be refused any."""

from collections.abc import Iterable
from dataclasses import replace

from collectors.kube.groups import Groups
from models.devices.claims import DraObjects
from models.devices.resource_slices import gpus_by_node, published_gpus
from models.kube.nodes import Node
from models.values import Json

DRA_GROUP, DRA_VERSIONS = "resource.k8s.io", ("v1", "v1beta2", "v1beta1")


def read_devices(groups: Groups) -> DraObjects:
    """DeviceClasses and ResourceSlices, which are the same for every namespace."""
    return DraObjects(
        classes=_by_name(_items(groups, "deviceclasses")),
        published=published_gpus(_items(groups, "resourceslices") or ()),
    )


def read_claims(groups: Groups, namespace: str, devices: DraObjects) -> DraObjects:
    """`devices` with the ResourceClaims and the templates of one namespace."""
    return replace(
        devices,
        claims=_by_name(_items(groups, "resourceclaims", namespace)),
        templates=_by_name(_items(groups, "resourceclaimtemplates", namespace)),
    )


def with_dra_gpus(groups: Groups, nodes: tuple[Node, ...], devices: DraObjects) -> tuple[Node, ...]:
    """The nodes, each with the cards that ResourceSlices publish for it."""
    if not devices.published.devices:
        return nodes
    cards = gpus_by_node(devices.published, _items(groups, "resourceclaims"))
    return tuple(node.model_copy(update={"dra_gpus": cards.get(node.name, ())}) for node in nodes)


def _items(groups: Groups, plural: str, namespace: str | None = None) -> tuple[Json, ...] | None:
    return groups.items(DRA_GROUP, DRA_VERSIONS, plural, namespace)


def _by_name(items: Iterable[Json] | None) -> dict[str, Json] | None:
    return None if items is None else {item["metadata"]["name"]: item for item in items}
