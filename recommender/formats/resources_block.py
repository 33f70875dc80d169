"""An entry's size as the `resources:` block to paste into a manifest."""

from collections.abc import Iterable

from models.devices.nvidia import WHOLE_GPU
from models.devices.requests import annotation_changes, resource_changes
from models.findings import FindingCode
from models.report import Recommendation
from models.sizes import Size
from recommender.formats import words, yaml_text
from recommender.formats.terminal import printable


def resources_block(entry: Recommendation) -> list[str]:
    """Writes the performance model's size, with a comment for what must be set outside the block."""
    size = entry.performance
    if entry.has(FindingCode.CARD_TOO_SMALL) or not (resources := resource_changes({}, size)):
        return []
    notes = (f"# {printable(note)}" for note in _outside_the_block(entry, size))
    return [*notes, *yaml_text.block({"resources": resources})]


def titled_blocks(entries: Iterable[Recommendation]) -> list[str]:
    """Writes a block for each entry, after a blank line and a comment that names it."""
    lines = []
    for entry in entries:
        if block := resources_block(entry):
            title = f"# {words.workload(entry)}: performance model, {entry.confidence} confidence"
            lines += ["", printable(title), *block]
    return lines


def _outside_the_block(entry: Recommendation, size: Size) -> list[str]:
    if size.gpu is None:
        return []
    if size.gpu.is_claim:
        return ["Keep its `claims`. `recommend patch` writes the ResourceClaimTemplate for a new GPU size."]
    if size.gpu.resource == WHOLE_GPU and size.gpu.profile:
        return [f"The pod also needs a node selector for {size.gpu.profile}, which `recommend patch` writes."]
    pod = {"spec": {"containers": [{"name": entry.container}]}}
    annotations = annotation_changes(entry.container, pod, size)
    return [f'The pod also needs the annotation {key}: "{value}".' for key, value in annotations.items()]
