"""A patch to copy by hand, for when there is an entry of a report and no manifest."""

from collections.abc import Mapping
from typing import Any

from models.devices.catalog import Catalog, load_catalog
from models.devices.requests import annotation_changes, resource_changes
from models.kube.kinds import ContainerRef, Kind, Path, Template
from models.kube.nodes import Node
from models.report import Recommendation
from models.sizes import ModelName
from models.values import Json, dig, put
from recommender.formats.terminal import printable
from recommender.patching import spelling
from recommender.patching.changes import changes_for

_ANY_CONTAINER = Kind(kind="Container", templates=(Template(path="", shape="container"),))


def patch_snippet(
    entry: Recommendation,
    model: ModelName,
    kinds: Mapping[str, Kind],
    nodes: tuple[Node, ...] | None = None,
    catalog: Catalog | None = None,
) -> str:
    """YAML with only the fields that change, and null for a key to remove. Empty if nothing changes.

    For a built-in kind it is a strategic merge patch. `nodes` give the selector for a slice under `single`.
    """
    if entry.size(model) == entry.current:
        return ""
    kind, template = _template_for(entry, kinds)
    present = _skeleton(template, entry)
    slot = _slot(kind, present, entry)
    for section, amounts in resource_changes({}, entry.current).items():
        for key, amount in amounts.items():
            put(present, (*slot.resources_path, section, key), amount)
    for key, value in annotation_changes(slot.name, slot.pod, entry.current).items():
        if slot.annotations_path:
            put(present, (*slot.annotations_path, key), value)
    slot = _slot(kind, present, entry)
    for key, value in entry.placement.node_selector.items() if slot.pod_spec_path else ():
        put(present, (*(slot.pod_spec_path or ()), "nodeSelector", key), value)
    changes = changes_for(present, slot, entry, model, nodes, catalog or load_catalog())
    patch = _skeleton(template, entry)
    for path, value in _with_requests(changes.values, slot).items():
        put(patch, path, "")
        dig(patch, *path[:-1])[path[-1]] = value
    comments = [*_advice(entry, kind), *(f"Note: {caution}." for caution in changes.cautions)]
    if kind is not _ANY_CONTAINER:
        version = entry.target.api_version if entry.target else kind.api_version()
        metadata = {"name": entry.name, "namespace": entry.namespace, **patch.pop("metadata", {})}
        patch = {"apiVersion": version, "kind": kind.kind, "metadata": metadata, **patch}
    return "\n".join([*(f"# {printable(comment)}" for comment in comments), *spelling.block(patch)]) + "\n"


def _advice(entry: Recommendation, kind: Kind) -> list[str]:
    if kind is _ANY_CONTAINER:
        return ["Set these on the container. null removes a key."]
    if entry.pool or kind.live_patch == "never":
        return ["Set these in the manifest of the next run. null removes a key."]
    if kind.group not in ("", "apps", "batch"):
        return ["Edit these fields in the manifest: as a merge patch this would replace whole lists."]
    return []


def _template_for(entry: Recommendation, kinds: Mapping[str, Kind]) -> tuple[Kind, Template]:
    kind = kinds.get(entry.kind)
    for template in kind.templates if kind else ():
        role = template.role == entry.role if template.role or "*" not in template.path else entry.role
        whole_pod = template.shape in ("pod", "pod-spec")
        if kind and role and (whole_pod or template.container in (None, entry.container)):
            return kind.model_copy(update={"templates": (template,)}), template
    return _ANY_CONTAINER, _ANY_CONTAINER.templates[0]


def _skeleton(template: Template, entry: Recommendation) -> Json:
    """The least object that has the entry's container."""
    containers = {"initContainers" if entry.init else "containers": [{"name": entry.container}]}
    shapes = {"pod": {"spec": containers}, "pod-spec": containers, "resources": {}}
    node: Any = shapes.get(template.shape, {} if template.container else {"name": entry.container})
    for part in reversed(template.path.split(".") if template.path else []):
        if part != "*":
            node = {part: node}
        else:
            node = [{template.role_field: entry.role, **node}] if template.role_field else {entry.role: node}
    return dict(node)


def _slot(kind: Kind, document: Json, entry: Recommendation) -> ContainerRef:
    return next(slot for slot in kind.containers(document) if slot.name == entry.container)


def _with_requests(values: dict[Path, str | None], slot: ContainerRef) -> dict[Path, str | None]:
    """The object may name its GPU under `requests` too, where a stale value would be refused."""
    limits = (*slot.resources_path, "limits")
    gpus = [path[-1] for path in values if path[:-1] == limits and path[-1] not in ("cpu", "memory")]
    held = dig(slot.resources, "limits") or {}
    return values | {(*slot.resources_path, "requests", key): None for key in gpus if key in held}
