"""Changes to single values of an object, addressed by container name, that can be taken back exactly."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from models.devices.requests import annotation_changes, resource_changes
from models.kube.kinds import ContainerRef, Kind, Path
from models.kube.placement import REQUIRED, keeping_apart, kept_apart_for
from models.quantities import parse_quantity
from models.resize import flags
from models.sizes import Resource, Size
from models.values import Json, Value, dig, put

Area = Literal[
    "requests",
    "limits",
    "annotations",
    "nodeSelector",
    "tolerations",
    "flag",
    "field",
    "gpuCount",
    "labels",
    "podAntiAffinity",
]
LISTS: tuple[Area, ...] = ("tolerations", "podAntiAffinity")
"""The areas in which an edit adds one item to a list."""
Changes = Mapping[Area, Mapping[str, str | None]]
Scalar = bool | str | int | float


class Edit(Value):
    """A change of one value, where null is absent. It is a part of the journal, which is a stored format."""

    role: str | None = None
    container: str
    """With `role`, the container as the report names it."""
    area: Area
    key: str
    """Its name within the area: a resource, a label, an annotation, a taint, a flag or a dotted path."""
    before: Scalar | None = None
    after: Scalar | None = None
    new_blocks: int = 0
    """How many of the blocks around the value did not exist, counted from the inside."""
    path: tuple[str, ...] = ()
    """Where a `field` is, from the object's root. A `flag` has no fixed place: it is found by its name."""

    @property
    def label(self) -> str:
        return self.key if self.area in ("flag", "field", "gpuCount") else f"{self.area}.{self.key}"

    @property
    def resource(self) -> Resource:
        if self.area in ("requests", "limits") and self.key in ("cpu", "memory"):
            return "cpu" if self.key == "cpu" else "memory"
        return "gpu"

    @property
    def target(self) -> tuple[str | None, str | None, str, str]:
        """The value that it sets. A pod's selector and tolerations serve all its containers."""
        of_pod = self.area in ("nodeSelector", "field", "labels", *LISTS)
        return self.role, None if of_pod else self.container, self.area, self.key

    @property
    def group(self) -> tuple[str | None, str, str]:
        """Edits that only make sense together: a request and its limit, or a slice and its flag."""
        return self.role, self.container, "scaling" if self.area == "field" else self.resource

    def reversed(self) -> "Edit":
        return self.model_copy(update={"before": self.after, "after": self.before})

    def equivalent(self, value: Any, other: Any) -> bool:
        """Tells whether two spellings are one value. The server respells `1024Mi` as `1Gi`."""
        if self.area == "field" and None not in (value, other):
            return str(value) == str(other)  # a manifest's numbers are read as text
        if value is None or other is None or self.area not in ("requests", "limits"):
            return bool(value == other)
        try:
            return parse_quantity(value) == parse_quantity(other)
        except ValueError:
            return False


def find_container(kind: Kind, document: Json, role: str | None, name: str) -> ContainerRef | None:
    """Finds a container by role and name. A bare pod has no roles, so there any role matches."""
    named = (container for container in kind.containers(document) if container.name == name)
    return next((container for container in named if container.role == role or kind.kind == "Pod"), None)


def container_in(document: Json, container: ContainerRef) -> Json:
    """Returns the container's own block in the object, with its `command`, `args` and `env`."""
    return dig(document, *container.resources_path[:-1]) or {}


def flag_key(flag: str, index: int) -> str:
    """Returns the key of an edit to a flag. One that is given several times is numbered from the last."""
    return f"{flag} #{index + 1}" if index else flag


def _flag_of(edit: Edit) -> tuple[str, int]:
    flag, _, number = edit.key.partition(" #")
    return flag, max(int(number) - 1, 0) if number.isdecimal() else 0


def edits_for(document: Json, container: ContainerRef, wanted: Size, placing: Changes) -> list[Edit]:
    """Returns the edits for a size and for `placing` its pod, leaving values that already mean the same."""
    resources = resource_changes(container.resources, wanted)
    changes: dict[Area, Mapping[str, str | None]] = {
        "requests": resources.get("requests", {}),
        "limits": resources.get("limits", {}),
        "annotations": annotation_changes(container.name, container.pod, wanted),
    }
    changes |= {area: {**changes.get(area, {}), **values} for area, values in placing.items()}
    edits = []
    for area, values in changes.items():
        for key, after in values.items():
            block = block_path(container, area)
            before = dig(container.resources, area, key) if area in resources else _get(document, block, key)
            if before != after:
                absent = sum(dig(document, *block[: depth + 1]) is None for depth in range(len(block)))
                where = {"role": container.role, "container": container.name, "area": area, "key": key}
                edits.append(Edit(**where, before=before, after=after, new_blocks=absent))
    return edits


def _toleration(taint_key: str) -> Json:
    return {"key": taint_key, "operator": "Exists", "effect": "NoSchedule"}


def _get(document: Json, block: Path, key: str) -> Any:
    if block[-1] == "tolerations":
        return "Exists" if _toleration(key) in (dig(document, *block) or ()) else None
    if block[-1] == REQUIRED:
        return next(filter(None, map(kept_apart_for, dig(document, *block) or ())), None)
    return dig(document, *block, key)


def _set(document: Json, block: Path, key: str, value: Any) -> None:
    """Sets a value, or removes it for None. In the list of tolerations, `key` is the taint to tolerate."""
    if block[-1] not in ("tolerations", REQUIRED):
        put(document, (*block, key), value)
    elif (held := _get(document, block, key)) != value:
        old, new = map(keeping_apart, (held, value)) if block[-1] == REQUIRED else [_toleration(key)] * 2
        others = [item for item in dig(document, *block) or () if item != old]
        put(document, block, others if value is None else [*others, new])


def block_path(container: ContainerRef, area: Area) -> Path:
    if area in ("requests", "limits"):
        return (*container.resources_path, area)
    if area == "flag":
        return (*container.resources_path[:-1], "args")
    if area == "gpuCount" and container.gpu_count_path:
        return container.gpu_count_path[:-1]
    if area == "podAntiAffinity":
        return (*container.pod_fields_path, "affinity", area, REQUIRED)
    if area == "labels" and (path := container.annotations_path):
        return (*path[:-1], "podLabels" if path[-1] == "podAnnotations" else area)
    return (area == "annotations" and container.annotations_path) or (*container.pod_fields_path, area)


def set_value(document: Json, container: ContainerRef | None, edit: Edit, value: Any) -> None:
    """Puts a value in the edit's place; None removes it. Only a `field` needs no container."""
    if edit.area == "field":
        put(document, edit.path, value)
    elif container and edit.area == "flag":
        text = None if value is None else str(value)
        flags.set_flag(container_in(document, container), *_flag_of(edit), text)
    elif container:
        _set(document, block_path(container, edit.area), edit.key, value)


def _container_of(kind: Kind, document: Json, edit: Edit) -> ContainerRef | None:
    return find_container(kind, document, edit.role, edit.container)


def applies(kind: Kind, document: Json, edit: Edit) -> bool:
    """Tells whether the edit has a place in the object. An owner's own fields do not reach its pods."""
    if edit.area == "field":
        return bool(edit.path) and kind.kind != "Pod"
    container = _container_of(kind, document, edit)
    return container is not None and (edit.area != "gpuCount" or container.gpu_count_path is not None)


def value_of(kind: Kind, document: Json, edit: Edit) -> Any:
    if edit.area == "field":
        return dig(document, *edit.path) if edit.path else None
    if (container := _container_of(kind, document, edit)) is None:
        return None
    if edit.area == "flag":
        flag, index = _flag_of(edit)
        return dig(flags.flag_values(container_in(document, container), flag), index)
    return _get(document, block_path(container, edit.area), edit.key)


def is_applied(kind: Kind, document: Json, edit: Edit) -> bool:
    """Tells whether the object has the value that the edit sets."""
    return edit.equivalent(value_of(kind, document, edit), edit.after)


def overwritten(kind: Kind, document: Json, edits: Iterable[Edit]) -> set[tuple[str | None, str, str]]:
    """Returns the groups of these edits in which someone has since set any value."""
    return {edit.group for edit in edits if not is_applied(kind, document, edit)}


def apply_edits(kind: Kind, document: Json, edits: Iterable[Edit]) -> None:
    for edit in edits:
        if applies(kind, document, edit):
            set_value(document, _container_of(kind, document, edit), edit, edit.after)


def revert(kind: Kind, document: Json, edits: Iterable[Edit]) -> None:
    """Puts back each value as it was spelt, and removes the blocks made for it once they are empty."""
    located = [(edit, _container_of(kind, document, edit)) for edit in edits if applies(kind, document, edit)]
    for edit, container in reversed(located):
        set_value(document, container, edit, edit.before)
    for edit, container in reversed(located):
        in_container = container and edit.area != "field" and block_path(container, edit.area)
        prune(document, in_container or edit.path[:-1], edit.new_blocks)


def prune(document: Json, block: Path, depth: int) -> None:
    """Removes up to `depth` empty blocks, from the inside."""
    for length in range(len(block), max(len(block) - depth, 0), -1):
        if dig(document, *block[:length]) in ({}, []):
            put(document, block[:length], None)


def summary(edits: Iterable[Edit]) -> str:
    """Puts the edits in one line, as for an Event."""
    return "; ".join(
        f"{edit.container} {edit.label}: {shown(edit.before)} -> {shown(edit.after)}" for edit in edits
    )


def shown(value: object) -> str:
    return "unset" if value is None else str(value)


def diff_lines(edits: Iterable[Edit]) -> list[str]:
    lines: dict[str, list[str]] = {}
    for edit in edits:
        title = f"container {edit.container}" + (f" of {edit.role}" if edit.role else "")
        title = "scaling" if edit.area == "field" else title
        for sign, value in (("-", edit.before), ("+", edit.after)):
            if value is not None:
                lines.setdefault(title, []).append(f"{sign}   {edit.label}: {value}")
    return [line for title, changes in lines.items() for line in (f"  {title}", *changes)]
