"""The undo record: an annotation on the object, written in the same request as the change.

It is a stored format. Add fields with defaults; never rename, remove or redefine one.

A workload's record is written once for each change and never updated as the rollout goes on: KServe
copies annotations to its pods, so a second write would restart them a second time.
"""

import copy
from collections.abc import Sequence
from typing import Literal, TypeVar

import orjson
from pydantic import AwareDatetime, ValidationError

from models.errors import RightsizerError
from models.kube.kinds import Kind
from models.resize.edits import Edit, holds, prune, revert
from models.values import Json, Value, dig, put

ANNOTATION = "gpu-rightsizer/undo"
_PATH = ("metadata", "annotations", ANNOTATION)

# Annotations may total 256 KiB. Older steps are merged, which loses nothing that undo needs.
MAX_STEPS = 8


class Record(Value):
    version: Literal[1] = 1
    of: str = ""
    """`Kind/name`. Controllers copy annotations to their children, where the record means nothing."""


class UndoStep(Value):
    """One `apply`."""

    at: AwareDatetime
    report: AwareDatetime | None = None
    """When the report behind it was made."""
    edits: tuple[Edit, ...]
    generation: int | None = None
    """The object's, before the change."""
    in_place: bool = False
    """The edits were made to the running pods, not to the template."""
    by_plan: bool = False
    watched: bool = False
    """Its rollout was to be watched, so a rerun after an interruption takes up the watch."""


class StopRecord(Value):
    """The one value that `reclaim` set."""

    at: AwareDatetime
    path: tuple[str, ...]
    before: bool | int | str | None = None
    after: bool | int | str


class WorkloadRecord(Record):
    steps: tuple[UndoStep, ...] = ()
    stop: StopRecord | None = None


Shape = TypeVar("Shape", bound=Record)


def _identity(document: Json) -> str:
    return f"{document.get('kind')}/{document['metadata']['name']}"


def read_record(document: Json, shape: type[Shape]) -> Shape | None:
    if (text := dig(document, *_PATH)) is None:
        return None
    what = f"The annotation {ANNOTATION} on {_identity(document)}"
    try:
        content = orjson.loads(text)
        if isinstance(version := dig(content, "version"), int) and version > 1:
            raise RightsizerError(f"{what} was written by a newer release.", "Upgrade gpu-rightsizer.")
        if dig(content, "of") not in (None, _identity(document)):
            return None
        return shape.model_validate(content)
    except (orjson.JSONDecodeError, ValidationError) as error:
        fix = "Repair it, or remove it and so give up undoing earlier changes."
        raise RightsizerError(f"{what} is damaged.", fix) from error


def write_record(document: Json, record: Record | None) -> None:
    """None removes it."""
    if record is None:
        put(document, _PATH, None)
        prune(document, _PATH[:-1], 1)
    else:
        content = record.model_dump(mode="json", exclude_defaults=True, exclude={"of"})
        put(document, _PATH, orjson.dumps({"version": 1, "of": _identity(document), **content}).decode())


def read_steps(document: Json) -> tuple[UndoStep, ...]:
    record = read_record(document, WorkloadRecord)
    return record.steps if record else ()


def write_steps(document: Json, steps: Sequence[UndoStep]) -> None:
    kept = [step for step in steps if step.edits]
    while len(kept) > MAX_STEPS:
        first = kept.pop(0)
        alike = (index for index, step in enumerate(kept) if step.in_place == first.in_place)
        if (index := next(alike, None)) is None:  # the only one of its sort: merge the next two instead
            kept[:2] = [first, _merged(kept[0], kept[1])]
        else:
            kept[index] = _merged(first, kept[index])
    _write_workload_record(document, tuple(kept), read_stop(document))


def read_stop(document: Json) -> StopRecord | None:
    record = read_record(document, WorkloadRecord)
    return record.stop if record else None


def stop_in_force(document: Json) -> StopRecord | None:
    """None once someone has started it, even though the record is still there."""
    record = read_stop(document)
    return record if record and dig(document, *record.path) == record.after else None


def write_stop(document: Json, stop: StopRecord | None) -> None:
    _write_workload_record(document, read_steps(document), stop)


def _write_workload_record(document: Json, steps: tuple[UndoStep, ...], stop: StopRecord | None) -> None:
    write_record(document, WorkloadRecord(steps=steps, stop=stop) if steps or stop else None)


def _merged(first: UndoStep, second: UndoStep) -> UndoStep:
    edits = net_edits([first, second])
    return second.model_copy(update={"edits": tuple(edits), "generation": first.generation})


def net_edits(steps: Sequence[UndoStep]) -> list[Edit]:
    """One edit for each value: from what it was before the first step to what the last one made it."""
    net: dict[tuple[object, ...], Edit] = {}
    for edit in (edit for step in steps for edit in step.edits):
        where = (edit.role, edit.container, edit.area, edit.key)
        net[where] = net.get(where, edit).model_copy(update={"after": edit.after})
    return list(net.values())


def template_edits(steps: Sequence[UndoStep]) -> list[Edit]:
    return net_edits([step for step in steps if not step.in_place])


def still_ours(kind: Kind, document: Json, steps: Sequence[UndoStep]) -> list[UndoStep]:
    """The steps without the values that someone has set since. Theirs is what a later undo returns to."""
    taken = {edit.group for edit in template_edits(steps) if not holds(kind, document, edit)}
    return [
        step.model_copy(
            update={"edits": tuple(edit for edit in step.edits if step.in_place or edit.group not in taken)}
        )
        for step in steps
    ]


def without(kind: Kind, document: Json, step: UndoStep) -> Json:
    """The object as it would be had the step not been taken."""
    earlier = copy.deepcopy(document)
    revert(kind, earlier, template_edits([step]))
    return earlier
