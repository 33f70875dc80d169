"""What `apply`, the webhook and `reclaim` have recorded on an owner."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from models.devices.requests import read_size
from models.errors import RightsizerError
from models.kube.kinds import ContainerRef, Kind
from models.resize import submissions
from models.resize.edits import Edit
from models.resize.journal import read_journal
from models.size_changes import ChangedBy
from models.usage.workloads import RecordedChange
from models.values import Json, dig, put


def recorded_changes(
    kind: Kind | None, document: Json | None, container: ContainerRef | None
) -> tuple[RecordedChange, ...]:
    """Oldest first. Anyone may edit an annotation, and a damaged one only costs the name of who did it."""
    if kind is None or container is None or document is None or not dig(document, "metadata", "annotations"):
        return ()
    try:
        steps: list[tuple[ChangedBy, datetime, Sequence[Edit]]] = []
        if record := submissions.record_of(kind, document):
            created = datetime.fromisoformat(dig(document, "metadata", "creationTimestamp") or "")
            steps.append(("webhook", created, record.edits))
        steps += (("apply", step.at, step.edits) for step in read_journal(document).steps)
        return tuple(_newest_first(steps, container))[::-1]
    except (RightsizerError, ValueError):
        return ()


def rolled_back(document: Json, container: ContainerRef) -> tuple[RecordedChange, str] | None:
    """Returns the container's last change that did not hold and was taken back, with the reason."""
    try:
        failure = read_journal(document).failures.get("resize")
        tried = (
            next(_newest_first([("apply", failure.at, failure.edits)], container), None) if failure else None
        )
    except (RightsizerError, ValueError):
        return None
    return (tried, failure.cause) if tried and failure else None


def reclaimed_at(document: Json | None) -> datetime | None:
    """When `reclaim` stopped it, if nobody has started it since."""
    try:
        stop = read_journal(document).stop if document else None
    except RightsizerError:
        return None
    return stop.at if stop and document and stop.is_in_force(document) else None


def _newest_first(
    steps: Sequence[tuple[ChangedBy, datetime, Sequence[Edit]]], container: ContainerRef
) -> Iterator[RecordedChange]:
    """Goes back from the present resources."""
    resources = {side: dict(container.resources.get(side) or {}) for side in ("requests", "limits")}
    for by, at, all_edits in reversed(steps):
        edits = [
            edit
            for edit in all_edits
            if (edit.role, edit.container) == (container.role, container.name) and edit.area in resources
        ]
        if edits:
            for edit in edits:
                put(resources, (edit.area, edit.key), edit.after)
            after = read_size(resources)
            for edit in edits:
                put(resources, (edit.area, edit.key), edit.before)
            yield RecordedChange(by, at, read_size(resources), after)
