"""The changes of size that `apply` and the webhook have recorded on an owner."""

from collections.abc import Iterator

from models.devices.requests import read_size
from models.errors import RightsizerError
from models.kube.kinds import ContainerRef
from models.resize.records import read_steps
from models.usage.workloads import RecordedChange
from models.values import Json, put


def recorded_changes(document: Json | None, container: ContainerRef | None) -> tuple[RecordedChange, ...]:
    """Oldest first. Anyone may edit an annotation, and a damaged one only costs the name of who did it."""
    if document is None or container is None:
        return ()
    try:
        return tuple(_applied(document, container))[::-1]
    except (RightsizerError, ValueError):
        return ()


def _applied(document: Json, container: ContainerRef) -> Iterator[RecordedChange]:
    """Newest first, going back from the present resources."""
    resources = {side: dict(container.resources.get(side) or {}) for side in ("requests", "limits")}
    for step in reversed(read_steps(document)):
        edits = [
            edit
            for edit in step.edits
            if (edit.role, edit.container) == (container.role, container.name) and edit.area in resources
        ]
        if edits:
            for edit in edits:
                put(resources, (edit.area, edit.key), edit.after)
            after = read_size(resources)
            for edit in edits:
                put(resources, (edit.area, edit.key), edit.before)
            yield RecordedChange("apply", step.at, read_size(resources), after)
