"""What one entry of a report changes in one container of an object, as data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from models.devices.catalog import Catalog
from models.devices.requests import annotation_changes, resource_changes
from models.findings import FindingCode
from models.kube.kinds import ContainerRef, Path
from models.kube.nodes import GKE_PARTITION_LABEL, PRODUCT_LABEL, Node
from models.planning.selectors import product_for, slice_selector
from models.quantities import format_bytes, format_cores
from models.report import Recommendation
from models.sizes import Gpu, ModelName, Size
from models.values import Json, dig
from recommender.patching.trees import Plain

_FIELDS = (("cpu_request_cores", "cpu_limit_cores"), ("memory_request_bytes", "memory_limit_bytes"), ("gpu",))


@dataclass
class Changes:
    values: dict[Path, str | None] = field(default_factory=dict)  # None removes the key
    cautions: list[str] = field(default_factory=list)


def changes_for(
    document: Json,
    slot: ContainerRef,
    entry: Recommendation,
    model: ModelName,
    nodes: tuple[Node, ...] | None,
    catalog: Catalog,
) -> Changes:
    """Raises ValueError on a bad quantity in the manifest."""
    changes = Changes()
    held = slot.size()
    asked, measured = held.gpu.count if held.gpu else 0, entry.current.gpu.count if entry.current.gpu else 0
    if asked > max(measured, 1):
        changes.cautions.append(
            f"left as it is: it asks for {asked} GPUs, and the report measured {measured}; make a new report"
        )
        return changes
    wanted = _wanted(held, entry, model)
    changes.cautions += _drift(held, wanted, entry)
    if (gpu := wanted.gpu) is not None and gpu is not held.gpu:
        beside = _beside_the_resources(
            document, slot, wanted, slice_selector(gpu, entry.gpu_model, nodes, catalog)
        )
        if isinstance(beside, str):
            changes.cautions.append(f"the GPU is left as it is: {beside}")
            wanted = wanted.model_copy(update={"gpu": held.gpu})
        else:
            changes.values |= beside
            changes.cautions += _cautions(slot, entry, model, gpu)
    for section, keys in resource_changes(slot.resources, wanted).items():
        for key, amount in keys.items():
            if wanted.gpu is not held.gpu or key in ("cpu", "memory"):
                changes.values[(*slot.resources_path, section, key)] = (
                    None if amount is None else Plain(amount)
                )
    return changes


def _wanted(held: Size, entry: Recommendation, model: ModelName) -> Size:
    """A resource that the report keeps is left alone, since the manifest may be newer than the report.

    The exception is a value that the other model put there, so that patching again switches models.
    """
    update: dict[str, Any] = {}
    advised, other = entry.size(model), entry.size("cost" if model == "performance" else "performance")
    for names in _FIELDS:
        new, current, others, own = (
            [getattr(size, name) for name in names] for size in (advised, entry.current, other, held)
        )
        if new != current or (others != current and list(map(_request, others)) == list(map(_request, own))):
            update |= dict(zip(names, new, strict=True))
    if update.get("cpu_request_cores") and held.cpu_limit_cores and advised.cpu_limit_cores is None:
        # The report knew of no limit, so it has not advised removing this one.
        update["cpu_limit_cores"] = max(held.cpu_limit_cores, update["cpu_request_cores"])
    return held.model_copy(update=update)


def _drift(held: Size, wanted: Size, entry: Recommendation) -> Iterator[str]:
    """Someone may have raised a size since the report, for a reason that it cannot know."""
    for name, amount, spell in (
        ("CPU", attrgetter("reserved_cores"), format_cores),
        ("memory", attrgetter("reserved_bytes"), format_bytes),
    ):
        own, seen, new = amount(held), amount(entry.current), amount(wanted)
        if own and seen and new and own > max(seen, new, amount(entry.performance) or 0):
            yield f"its {name} is {spell(own)} here but was {spell(seen)} in the report; check why it rose"


def _request(value: object) -> object:
    """A manifest does not show which slice `nvidia.com/gpu` stands for."""
    return value.model_copy(update={"profile": None}) if isinstance(value, Gpu) else value


def _beside_the_resources(
    document: Json, slot: ContainerRef, wanted: Size, selector: dict[str, str] | None
) -> dict[Path, str | None] | str:
    """The annotations and node selector that the GPU needs, or why it cannot have them."""
    values: dict[Path, str | None] = {}
    if annotations := annotation_changes(slot.name, slot.pod, wanted):
        if slot.annotations_path is None:
            return "a fraction is asked for in the pod's annotations, and this kind has no place for them"
        values |= {(*slot.annotations_path, key): value for key, value in annotations.items()}
    # A container that stands by itself, as in KServe and Argo, has its pod's fields beside it.
    spec_path = slot.pod_spec_path or (slot.resources_path[:-2] if slot.pod else None)
    if selector is None:
        return "its slice is chosen by a node selector, and the report has no node to take the label from"
    if selector and spec_path is None:
        return "its slice is chosen by a node selector, and this kind has no place for one"
    if spec_path is not None and wanted.gpu is not None:
        held = dig(document, *spec_path, "nodeSelector") or {}
        wanted_selector = selector or _without_slice(held)
        values |= {
            (*spec_path, "nodeSelector", key): value
            for key, value in wanted_selector.items()
            if held.get(key) != value
        }
    return values


def _without_slice(selector: Json) -> dict[str, str | None]:
    """A selector for the old slice would keep the pod from its new GPU."""
    changes: dict[str, str | None] = {GKE_PARTITION_LABEL: None}
    if "-MIG-" in str(selector.get(PRODUCT_LABEL)):
        changes[PRODUCT_LABEL] = product_for(selector[PRODUCT_LABEL], None)
    return changes


def _cautions(slot: ContainerRef, entry: Recommendation, model: ModelName, gpu: Gpu) -> list[str]:
    cautions = []
    if entry.outcome(model).availability == "repartition":
        cautions.append(f"no node offers {gpu.profile or 'that GPU'} yet; see `recommend plan`")
    elif entry.outcome(model).availability == "blocked":
        cautions += [
            each.message.rstrip(".") for each in entry.findings if each.code == FindingCode.NOT_SCHEDULABLE
        ]
    if gpu.share and gpu.share.by in ("kai", "runai") and not dig(slot.pod, "spec", "schedulerName"):
        cautions.append(f"a fraction also needs `schedulerName: {gpu.share.by}-scheduler` and a queue label")
    return cautions
