"""The edits that accepted alternatives need besides a size: a flag's value, and a scale to zero."""

from dataclasses import replace

from models.kube.kinds import ContainerRef
from models.refusals import Code, Refusal
from models.report import FlagValue, ScaleToZero
from models.resize import flags
from models.resize.edits import Edit, container_in, flag_key
from models.runtimes.parsing import setting_for_more_gpus
from models.sizes import Gpu
from models.values import Json, dig

_SCALING_KEYS = (
    "minReplicas",
    "autoscaling.knative.dev/scale-to-zero-pod-retention-period",
    "minReplicaCount",
    "cooldownPeriod",
)


def flag_edits(document: Json, container: ContainerRef, flag: FlagValue) -> list[Edit]:
    """Returns an edit for each place that gives the flag another value. Raises Refusal if that is unsafe."""
    spec = container_in(document, container)
    values = flags.flag_values(spec, flag.name)
    by_hand = f"Give it {flag.name}={flag.value} by hand, and run this again."
    if flags.UNREADABLE in values:
        raise Refusal(
            Code.CANNOT_RESIZE, f"The value of {flag.name} is neither a number nor a variable.", by_hand
        )
    by_kserve = container.pod_spec_path is None and container.name == "kserve-container"
    if not values and not flags.can_add_flag(spec, adds_to_runtime=by_kserve):
        raise Refusal(Code.CANNOT_RESIZE, f"Its command does not show where {flag.name} would go.", by_hand)
    return [
        Edit(
            role=container.role,
            container=container.name,
            area="flag",
            key=flag_key(flag.name, index),
            before=before,
            after=flag.value,
            new_blocks=int(before is None and spec.get("args") is None),
        )
        for index, before in enumerate(values or [None])
        if not _same_number(before, flag.value)
    ]


def _same_number(text: str | None, other: str) -> bool:
    try:
        return text is not None and float(text) == float(other)
    except ValueError:
        return False


def refuse_needed_gpus(document: Json, container: ContainerRef, held: Gpu | None, wanted: Gpu | None) -> None:
    """Refuses fewer GPUs to a program that counts on the old number, since it would not start."""
    if not (held and wanted and wanted.count < held.count):
        return
    fields = {"nprocPerNode": str(dig(document, "spec", "nprocPerNode"))}
    command = replace(flags.command_in(container_in(document, container)), owner_fields=fields)
    if name := setting_for_more_gpus(command, wanted.count):
        raise Refusal(
            Code.CANNOT_RESIZE,
            f"Its {name} counts on more GPUs than the {wanted.count} that it would have.",
            "Change that in its manifest first, and use `recommend patch`.",
        )


def scaling_edits(document: Json, how: ScaleToZero, role: str | None, container: str) -> list[Edit]:
    """Returns the edits that let the object in `how` scale to zero, for the entry's role and container."""
    if document.get("kind") != how.kind:
        raise Refusal(
            Code.CANNOT_RESIZE,
            f"It scales to zero through {how.kind} {how.name}.",
            "Patch that object's manifest.",
        )
    edits = []
    for field in how.values:
        path, key = field.path, ".".join(field.path)
        if path[:1] != ("spec",) or path[-1] not in _SCALING_KEYS or len(path) > 4:
            raise Refusal(
                Code.CANNOT_RESIZE, f"{key[:100]} is not a field that scales to zero.", "Make a new report."
            )
        before, blocks = dig(document, *path), [dig(document, *path[:depth]) for depth in range(1, len(path))]
        if isinstance(before, dict | list) or not all(isinstance(block, dict | None) for block in blocks):
            raise Refusal(
                Code.CANNOT_RESIZE, f"It has no place for a value at {key}.", "Correct its manifest."
            )
        edit = Edit(
            role=role,
            container=container,
            area="field",
            key=key,
            path=path,
            before=before,
            after=field.value,
            new_blocks=blocks.count(None),
        )
        edits += [] if edit.equivalent(before, field.value) else [edit]
    return edits
