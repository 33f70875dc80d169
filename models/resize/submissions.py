"""What the admission webhook records on an object that it resizes, and how that object's run ended."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from pydantic import AwareDatetime, Field, ValidationError

from models.kube.harm import harm_in_state
from models.kube.kinds import ContainerRef, Kind
from models.kube.objects import has_failed, is_finished
from models.kube.opt_outs import annotation_text
from models.resize.edits import Edit, is_applied
from models.values import Json, Value, dig, put

RESIZED_ANNOTATION = "gpu-rightsizer/resized"


class ResizeRecord(Value):
    """What the webhook changed. It is a stored format: add fields with defaults, and change none."""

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


def write_record(kind: Kind, document: Json, record: ResizeRecord) -> None:
    """Annotates the object, and a CronJob's job template too, so that each run is known to be resized."""
    text = record.model_dump_json(exclude_none=True)
    put(document, ("metadata", "annotations", RESIZED_ANNOTATION), text)
    if kind.runs_as and dig(document, "spec", "jobTemplate"):
        put(document, ("spec", "jobTemplate", "metadata", "annotations", RESIZED_ANNOTATION), text)


def sizes_digest(containers: Sequence[ContainerRef]) -> str:
    """Digests a submission's sizes, alike for two that ask for the same however they spell it."""
    sizes = (
        f"{container.role}/{container.name}={container.size().model_dump_json()}" for container in containers
    )
    return hashlib.sha256("\n".join(sorted(sizes)).encode()).hexdigest()[:12]


def outcome_of(kind: Kind, document: Json) -> Literal["failed", "succeeded"] | None:
    """Tells how a run ended, or returns None while it runs.

    A job that is retrying a failed pod has failed, since its retries may take hours. A notebook never
    ends, so it has succeeded once its owner stops it.
    """
    if has_failed(document):
        return "failed"
    if kind.lifecycle == "interactive":
        if harm_in_state(dig(document, "status", "containerState")):
            return "failed"
        return "succeeded" if kind.is_stopped(document) else None
    if is_finished(document):
        return "succeeded"
    return "failed" if dig(document, "status", "failed") else None
