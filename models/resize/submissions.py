"""What the admission webhook records on an object that it resizes, and how that object's run ended."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Literal

from pydantic import AwareDatetime, Field, ValidationError

from models.findings import FindingCode
from models.kube.harm import harm_in_state
from models.kube.kinds import ContainerRef, Kind
from models.kube.objects import has_failed, is_finished, time_at
from models.kube.opt_outs import annotation_text, annotation_time
from models.resize.edits import Edit, apply_edits, is_applied, overwritten, revert, value_of
from models.values import Json, Value, dig, put

RESIZED_ANNOTATION = "gpu-rightsizer/resized"
HARM = (FindingCode.OOM_KILLED, FindingCode.CRASH_LOOPING)
"""The findings by which a report shows that the present size may be too small."""


class ResizeRecord(Value):
    """What the webhook changed. It is a stored format: add fields with defaults, and change none.

    It is kept apart from the journal, which is void on a copy, because people submit copies of earlier runs.
    """

    version: Literal[1] = 1
    kind: str = Field(max_length=320)
    job: str = Field(max_length=320)
    """With `kind`, the report's entry that the sizes came from."""
    report: AwareDatetime | None = None
    """When that report was made."""
    submitted: str = Field(default="", pattern="^[0-9a-f]{0,12}$")
    """The `sizes_digest` of the object as its owner submitted it."""
    edits: tuple[Edit, ...]
    """Each has the owner's value in `before`."""


def is_sized_at_submission(kind: Kind) -> bool:
    return kind.lifecycle != "service"


def record_of(kind: Kind, document: Json) -> ResizeRecord | None:
    """Reads the object's record, unless it is a copy in which the owner replaced every size that we set."""
    if not (text := annotation_text(document, RESIZED_ANNOTATION)):
        return None
    try:
        record = ResizeRecord.model_validate_json(text)
    except ValidationError:
        return None
    sizes = (edit for edit in record.edits if edit.area in ("requests", "limits") and edit.after is not None)
    return record if any(is_applied(kind, document, edit) for edit in sizes) else None


def write_record(document: Json, record: ResizeRecord | None) -> None:
    """Annotates the object with the record, or removes the annotation for None."""
    text = record and record.model_dump_json(exclude_none=True)
    put(document, ("metadata", "annotations", RESIZED_ANNOTATION), text)


def with_owners_sizes(kind: Kind, document: Json, record: ResizeRecord) -> Json:
    """Returns a copy of a resized run as its owner first wrote it, but for what the owner has since set."""
    replaced = overwritten(kind, document, record.edits)
    return _without(kind, document, [edit for edit in record.edits if edit.group not in replaced])


def with_our_sizes(kind: Kind, applied: Json, record: ResizeRecord) -> Json | None:
    """Makes the recorded edits again after an apply, or returns None if its file has other sizes now."""
    for edit in record.edits:
        value = value_of(kind, applied, edit)
        if not (edit.equivalent(value, edit.before) or edit.equivalent(value, edit.after)):
            return None
    resized = copy.deepcopy(applied)
    apply_edits(kind, resized, record.edits)
    return resized


def without_our_additions(kind: Kind, applied: Json, record: ResizeRecord) -> Json:
    """Removes what we added and an apply leaves in place, such as a slice beside the file's card."""
    adopted = {edit.group for edit in record.edits if edit.before is not None}
    adopted -= overwritten(kind, applied, record.edits)
    added = (edit for edit in record.edits if edit.before is None and edit.group not in adopted)
    return _without(kind, applied, [edit for edit in added if is_applied(kind, applied, edit)])


def _without(kind: Kind, document: Json, edits: Sequence[Edit]) -> Json:
    document = copy.deepcopy(document)
    revert(kind, document, edits)
    write_record(document, None)
    return document


def sizes_digest(containers: Sequence[ContainerRef]) -> str:
    """Digests a submission's sizes, alike for two that ask for the same however they spell it."""
    sizes = (
        f"{container.role}/{container.name}={container.size().model_dump_json()}" for container in containers
    )
    return hashlib.sha256("\n".join(sorted(sizes)).encode()).hexdigest()[:12]


def outcome_of(kind: Kind, document: Json, *, deleted: bool) -> Literal["failed", "succeeded"] | None:
    """Tells how a run ended, or returns None while it runs.

    A job that is retrying a failed pod has failed, since its retries may take hours. So has one that is
    deleted before its end: with `restartPolicy: OnFailure`, its status shows nothing of an OOM kill. A
    notebook never ends, so it has succeeded once its owner stops it.
    """
    if has_failed(document):
        return "failed"
    if kind.lifecycle == "interactive":
        if harm_in_state(dig(document, "status", "containerState")):
            return "failed"
        return "succeeded" if _was_stopped_after_its_creation(kind, document) else None
    if is_finished(document):
        return "succeeded"
    return "failed" if deleted or dig(document, "status", "failed") else None


def _was_stopped_after_its_creation(kind: Kind, document: Json) -> bool:
    """Goes by the stop's time, since Open Data Hub makes each notebook with a lock in that time's place."""
    if kind.stop is None or kind.stop.value is not None:
        return kind.is_stopped(document)
    stopped, created = (
        annotation_time(document, kind.stop.path[-1]),
        time_at(document, "metadata", "creationTimestamp"),
    )
    return bool(stopped and created and stopped >= created)
