"""Files that are merged key by key over something else: a Kustomize patch, or Helm values.

Taking a key out of such a file lets the base's value through, so a removal is written as null.
"""

import copy
import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from models.devices.nvidia import is_gpu_resource
from models.devices.requests import gpu_limits
from models.errors import RightsizerError, UsageError
from models.kube.kinds import ContainerRef
from models.report import Recommendation
from models.resize.advice import ContainerResize
from models.resize.edits import Edit, block_path, container_in
from models.resize.flags import flag_values
from models.values import Json, dig, put

_SECTIONS = ("requests", "limits")


def is_chart_default(path: Path) -> bool:
    """Tells whether the file is a chart's own values, which are merged over nothing."""
    return path.name == "values.yaml" and path.with_name("Chart.yaml").is_file()


def as_merged(container: ContainerRef, entry: Recommendation | None) -> ContainerRef:
    """Returns the container without its removals. If it names no GPU, it gets the entry's from its base."""
    sections = {
        section: {
            key: value
            for key, value in (container.resources.get(section) or {}).items()
            if value is not None and not (is_gpu_resource(key) and str(value) == "0")
        }
        for section in _SECTIONS
    }
    merged = replace(container, spec={**container.spec, "resources": container.resources | sections})
    if entry and entry.current.gpu and merged.size().gpu is None:
        sections["limits"] |= gpu_limits(entry.current.gpu)
    return merged


def write_nulls(document: Json, container: ContainerRef, edits: Sequence[Edit]) -> None:
    """Writes each removal as null, and a GPU's under `requests` too, where the base may name it.

    Kubernetes can drop a null from an Argo CD Application, so in its `valuesObject` a GPU becomes 0.
    """
    for edit in (edit for edit in edits if edit.after is None):
        both = edit.resource == "gpu" and edit.area in _SECTIONS
        for area in ("requests", "limits") if both else (edit.area,):
            block = block_path(container, area)
            put(document, (*block, edit.key), "")
            is_zero = both and is_gpu_resource(edit.key) and "valuesObject" in block
            dig(document, *block)[edit.key] = "0" if is_zero else None


def find_resources_block(
    documents: list[Any], path: str, container: str, file: str
) -> tuple[Json, ContainerRef]:
    """Finds the one document that has a place for `--at`, and the `resources` block there."""
    places = [(values, found) for values in documents if (found := _container_at(values, path, container))]
    if len(places) != 1:
        cause = f"{len(places)} documents of {file} have a place" if places else f"{file} has no place"
        fix = "Give the path of the resources block; the key above it must exist, in one document."
        raise RightsizerError(f"{cause} for {path}.", fix)
    block = places[0][1].resources
    if isinstance(block, dict) and (others := block.keys() - {*_SECTIONS, "claims"}):
        raise RightsizerError(
            f"{path} in {file} is not a resources block: it has {min(map(str, others))}.",
            f"Try --at {path}.resources.",
        )
    _refuse_stray_key(*places[0], path, file)
    return places[0]


def _refuse_stray_key(document: Json, container: ContainerRef, path: str, file: str) -> None:
    """Refuses a block that only a slip would make, since a chart ignores a key that it does not know."""
    *above, key = container.resources_path
    parent, block = dig(document, *above), container.resources
    if not isinstance(block, dict) or block.keys() & set(_SECTIONS):
        return
    if parent.keys() & set(_SECTIONS):
        raise RightsizerError(f"{path} in {file} is inside a resources block.", "Leave out its last key.")
    if not re.fullmatch(r"resources|.+(Resources|[-_]resources)", str(key)):
        near = difflib.get_close_matches(
            str(key), [*(str(name) for name in parent if name != key), "resources"], 1
        )
        fix = (
            f"Did you mean {near[0]}?"
            if near
            else "If the chart does read it, put `requests: {}` there first."
        )
        raise RightsizerError(f"{path} in {file} is not a resources block, nor named like one.", fix)


def values_beside(document: Json, container: ContainerRef) -> Any:
    """Copies the values that a resize may write beside the block, and that not every chart reads."""
    keys = ("nodeSelector", "tolerations", "podAnnotations", "podLabels", "affinity")
    return copy.deepcopy([dig(document, *container.pod_fields_path, key) for key in keys])


def _container_at(document: Any, dotted: str, name: str) -> ContainerRef | None:
    """Finds the `resources` block at a path such as `workers.0.resources`, if its parent exists.

    A dot in a key is written `\\.`. Charts take `nodeSelector`, `tolerations` and `podAnnotations` beside it.
    """
    parts = [
        part.replace("\\.", ".")
        for part in re.split(r"(?<!\\)\.", re.sub(r"\[(\d+)]", r".\1", dotted.removeprefix(".")))
    ]
    if not all(parts):
        raise UsageError(
            f"--at {dotted} is not a path.", "Give keys joined by dots, such as worker.resources."
        )
    path: tuple[str | int, ...] = ()
    for part in parts[:-1]:
        in_list = isinstance(dig(document, *path), list) and part.isdecimal() and len(part) < 9
        path = (*path, int(part) if in_list else part)
    parent = dig(document, *path)
    if not isinstance(parent, dict):
        return None
    pod = {
        "metadata": {"annotations": parent.get("podAnnotations")},
        "spec": {**parent, "resources": None, "containers": [{"name": name}]},
    }
    spec = {**parent, "resources": parent.get(parts[-1])}
    return ContainerRef(None, name, spec, (*path, parts[-1]), pod, (*path, "podAnnotations"), path, None)


def without_unseen_flag(document: Json, container: ContainerRef, advice: ContainerResize) -> ContainerResize:
    """Turns a flag that Helm values or an overlay lack into a note: new `args` would replace the base's."""
    if advice.flag is None or flag_values(container_in(document, container), advice.flag.name):
        return advice
    return replace(advice, flag=None, notes=(*advice.notes, flag_by_hand(advice)))


def flag_by_hand(advice: ContainerResize) -> str:
    assert advice.flag is not None
    return f"In the same change, give the server {advice.flag.name}={advice.flag.value} in its arguments."
