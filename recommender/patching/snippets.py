"""A patch to copy by hand, for when there is an entry of a report and no manifest."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from models.devices.catalog import Catalog, load_catalog
from models.kube.kinds import ContainerRef, Kind, Path, Template, find_kind
from models.kube.nodes import Node
from models.kube.placement import anti_affinity_terms
from models.report import Recommendation
from models.resize.advice import ContainerResize, from_entry
from models.resize.edits import LISTS, Changes, apply_edits, block_path, edits_for
from models.resize.resizer import FOR_MANIFESTS, Resizer
from models.sizes import ModelName
from models.values import Json, dig, put
from recommender.formats import yaml_text
from recommender.formats.terminal import printable
from recommender.patching.overrides import flag_by_hand
from recommender.patching.trees import manifest_value

_ANY_CONTAINER = Kind(kind="Container", templates=(Template(path="", shape="container"),))


def patch_snippet(
    entry: Recommendation,
    model: ModelName,
    kinds: Mapping[str, Kind],
    nodes: tuple[Node, ...] | None = None,
    catalog: Catalog | None = None,
    accept: Collection[str] = (),
) -> str:
    """Writes YAML with only the fields that change, and null for a key to remove. It may be empty.

    For a built-in kind it is a strategic merge patch. `nodes` give the selector for a slice under `single`.
    `accept` has the types of alternative to take. A report holds no arguments, so a flag is only a comment.
    """
    advice = from_entry(entry, model, accept)
    patches = [_workload_patch(entry, advice, kinds, nodes, catalog)] if advice.advised else []
    if (how := advice.scale_to_zero) and not advice.own_scaling:
        metadata = {"name": how.name, "namespace": entry.namespace}
        scaler: Json = {"apiVersion": how.api_version, "kind": how.kind, "metadata": metadata}
        for field in how.values:
            put(scaler, field.path, field.value)
        patches.append("\n".join(yaml_text.block(scaler)) + "\n")
    return "---\n".join(patches)


def _workload_patch(
    entry: Recommendation,
    advice: ContainerResize,
    kinds: Mapping[str, Kind],
    nodes: tuple[Node, ...] | None,
    catalog: Catalog | None,
) -> str:
    kind, template = _template_for(entry, kinds)
    present = {"kind": entry.kind, **_skeleton(template, entry)}
    selector: Changes = {"nodeSelector": entry.placement.node_selector}
    apply_edits(kind, present, edits_for(present, _container(kind, present, entry), entry.current, selector))
    container = _container(kind, present, entry)
    if entry.claim and entry.claim.template and container.pod:
        present.setdefault("metadata", {}).update(name=entry.name, namespace=entry.namespace)
        put(present, (*container.resources_path, "claims"), [{"name": entry.claim.name}])
        _name_template(present, container, entry.claim.name, entry.claim.template)
        container = _container(kind, present, entry)
    if entry.placement.tolerations and container.pod:
        put(present, block_path(container, "tolerations"), list(entry.placement.tolerations))
        container = _container(kind, present, entry)
    if container.pod and (terms := anti_affinity_terms(entry.placement.affinity)):
        put(present, block_path(container, "podAntiAffinity"), list(terms))
        container = _container(kind, present, entry)
    resizer = Resizer(catalog or load_catalog(), nodes, FOR_MANIFESTS)
    resize = resizer.resize(present, container, replace(advice, flag=None))
    values: dict[Path, Any] = {}
    apply_edits(kind, after := copy.deepcopy(present), resize.edits)
    for edit in resize.edits:
        block = block_path(container, edit.area)
        place: Path = (*block, edit.key)
        # A merge patch replaces a list whole.
        values |= (
            {block: dig(after, *block)} if edit.area in LISTS else {edit.path or place: manifest_value(edit)}
        )
    patch = _skeleton(template, entry)
    for path, value in _with_requests(values, container).items():
        put(patch, path, "")
        dig(patch, *path[:-1])[path[-1]] = value
    comments = [*_advice(entry, kind), *(f"Note: {note}" for note in (*resize.refusals, *resize.warnings))]
    comments += [flag_by_hand(advice)] if advice.flag else []
    created = []
    if change := resize.claim:
        _name_template(patch, container, change.claim, change.after)
        comments.append("First create the ResourceClaimTemplate that follows the patch.")
        created = ["---", *yaml_text.block(change.template)]
    if kind is not _ANY_CONTAINER:
        version = entry.target.api_version if entry.target else kind.api_version()
        metadata = {"name": entry.name, "namespace": entry.namespace, **patch.pop("metadata", {})}
        patch = {"apiVersion": version, "kind": kind.kind, "metadata": metadata, **patch}
    lines = [*(f"# {printable(comment)}" for comment in comments), *yaml_text.block(patch), *created]
    return "\n".join(lines) + "\n"


def _name_template(document: Json, container: ContainerRef, claim: str | None, template: str) -> None:
    entries = [{"name": claim, "resourceClaimTemplateName": template}]
    put(document, (*container.pod_fields_path, "resourceClaims"), entries)


def _advice(entry: Recommendation, kind: Kind) -> list[str]:
    if kind is _ANY_CONTAINER:
        return ["Set these on the container. null removes a key."]
    if entry.pool or kind.live_patch == "never":
        return ["Set these in the manifest of the next run. null removes a key."]
    if kind.group not in ("", "apps", "batch"):
        return ["Edit these fields in the manifest: as a merge patch this would replace whole lists."]
    return []


def _template_for(entry: Recommendation, kinds: Mapping[str, Kind]) -> tuple[Kind, Template]:
    kind = find_kind(kinds, entry.kind, entry.api_group)
    for template in kind.templates if kind else ():
        role = template.role == entry.role if template.role or "*" not in template.path else entry.role
        whole_pod = template.shape in ("pod", "pod-spec")
        if kind and role and (whole_pod or template.container in (None, entry.container)):
            return kind.model_copy(update={"templates": (template,)}), template
    return _ANY_CONTAINER, _ANY_CONTAINER.templates[0]


def _skeleton(template: Template, entry: Recommendation) -> Json:
    """Returns the least object that has the entry's container."""
    containers = {"initContainers" if entry.init else "containers": [{"name": entry.container}]}
    shapes = {"pod": {"spec": containers}, "pod-spec": containers, "resources": {}}
    node: Any = shapes.get(template.shape, {} if template.container else {"name": entry.container})
    for part in reversed(template.path.split(".") if template.path else []):
        if part != "*":
            node = {part: node}
        else:
            node = [{template.role_field: entry.role, **node}] if template.role_field else {entry.role: node}
    return dict(node)


def _container(kind: Kind, document: Json, entry: Recommendation) -> ContainerRef:
    return next(container for container in kind.containers(document) if container.name == entry.container)


def _with_requests(values: dict[Path, str | None], container: ContainerRef) -> dict[Path, str | None]:
    """Also removes each changed GPU key from `requests`, where a stale value would be refused."""
    limits = (*container.resources_path, "limits")
    gpus = [path[-1] for path in values if path[:-1] == limits and path[-1] not in ("cpu", "memory")]
    held = dig(container.resources, "limits") or {}
    return values | {(*container.resources_path, "requests", key): None for key in gpus if key in held}
