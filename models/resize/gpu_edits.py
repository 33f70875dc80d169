"""The edits that give a container another GPU, where its kind and its operator allow them."""

from collections.abc import Iterator, Sequence

from models.devices.catalog import Catalog
from models.devices.nvidia import WHOLE_GPU
from models.devices.requests import FRACTION_RESOURCE, annotation_changes
from models.devices.schedulers import HAMI_PACKING
from models.kube.kinds import ContainerRef
from models.kube.nodes import Node
from models.kube.placement import APART_LABEL, placement_of
from models.kube.preconditions import Write
from models.refusals import Code, Refusal
from models.resize.advice import ContainerResize
from models.resize.edits import Changes, Edit, edits_for
from models.resize.selectors import selector_changes, taints_to_tolerate
from models.resize.sharing import spread_on_purpose
from models.sizes import Gpu
from models.values import Json, dig


def gpu_edits(
    document: Json,
    container: ContainerRef,
    advice: ContainerResize,
    nodes: Sequence[Node] | None,
    catalog: Catalog,
    *,
    allow_unavailable: bool,
) -> tuple[list[Edit], list[str]]:
    """Returns the edits for the new GPU and for reaching it, with any warning, or raises a Refusal."""
    placement, wanted = placement_of(container.pod), advice.wanted
    if container.annotations_path is None and annotation_changes(container.name, container.pod, wanted):
        raise Refusal(
            Code.CANNOT_RESIZE,
            "A fraction is asked for in the pod's annotations, and this kind has no place for them.",
        )
    selector = selector_changes(placement, advice, nodes, catalog, allow_unavailable=allow_unavailable)
    taints = taints_to_tolerate(placement, advice, nodes)
    if (selector or taints) and not container.pod:
        needed = "a node selector" if selector else f"a toleration for the taint {taints[0]}"
        raise Refusal(Code.CANNOT_RESIZE, f"Its slice needs {needed}, and this kind has no place for one.")
    placing: Changes = {
        "nodeSelector": selector,
        "tolerations": dict.fromkeys(taints, "Exists"),
        **_sharing_changes(document, container, advice),
    }
    edits = [edit for edit in edits_for(document, container, wanted, placing) if edit.resource == "gpu"]
    if not edits or wanted.gpu is None:
        return edits, []
    held, warnings = container.size().gpu, []
    writes = set(_writes(held, wanted.gpu, edits))
    for unmet in (each for each in container.unmet if writes.intersection(each.of)):
        refusal = unmet.refusal(wanted.gpu.profile or wanted.gpu.resource)
        if not unmet.only_warn:
            raise refusal
        warnings.append(str(refusal))
    return [*edits, *_count_edits(document, container, held, wanted.gpu)], warnings


def _sharing_changes(document: Json, container: ContainerRef, advice: ContainerResize) -> Changes:
    """Has a new fraction packed, and kept from other namespaces' fractions. A whole card needs neither."""
    scheduler = advice.wanted.gpu.scheduler if advice.wanted.gpu else None
    if scheduler is None and container.annotations_path:
        return {"labels": {APART_LABEL: None}, "podAntiAffinity": {APART_LABEL: None}}
    if not advice.packs:
        return {}
    if container.annotations_path is None:
        cause = "Its pods need annotations and a label to share a card, and this kind has no place for them."
        raise Refusal(Code.CANNOT_RESIZE, cause)
    if setting := placement_of(container.pod, replicas=container.replicas).spread_by:
        raise spread_on_purpose(setting)
    namespace = advice.shares_within and (dig(document, "metadata", "namespace") or advice.shares_within)
    apart = {APART_LABEL: namespace} if namespace else {}
    return {
        "annotations": HAMI_PACKING if scheduler == "hami" else {},
        "labels": apart,
        "podAntiAffinity": apart,
    }


def _writes(held: Gpu | None, wanted: Gpu, edits: Sequence[Edit]) -> Iterator[Write]:
    """Names what the edits do, in the words of a precondition."""
    if held is None or held.model_copy(update={"count": wanted.count}) != wanted:
        yield "gpu"
    if held is None or held.resource != wanted.resource:
        if wanted.resource == FRACTION_RESOURCE:
            yield "fraction"
        elif wanted.resource != WHOLE_GPU:
            yield "slice"
    for edit in edits:
        if edit.after is not None and edit.area in ("nodeSelector", "tolerations", "podAntiAffinity"):
            yield edit.area


def _count_edits(document: Json, container: ContainerRef, held: Gpu | None, wanted: Gpu) -> Iterator[Edit]:
    """Tells the program its number of GPUs, where its operator would count none or the old number."""
    path = container.gpu_count_path
    if path is None or held is None or not isinstance(block := dig(document, *path[:-1]), dict | None):
        return
    stated = dig(document, *path)
    uncounted = stated is None and wanted.resource not in (WHOLE_GPU, held.resource)
    if uncounted or (stated == str(held.count) and wanted.count != held.count):
        yield Edit(
            role=container.role,
            container=container.name,
            area="gpuCount",
            key=str(path[-1]),
            before=stated,
            after=str(wanted.count),
            new_blocks=int(block is None),
        )
