"""Finds what changed on an owner: its image, arguments or card, and what our own commands recorded."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from models.devices.requests import read_size
from models.errors import RightsizerError
from models.kube.kinds import ContainerRef, Kind
from models.kube.objects import set_by_another
from models.resize import submissions
from models.resize.edits import Edit
from models.resize.journal import journal_if_sound, read_journal
from models.size_changes import ChangedBy
from models.sizes import Size
from models.usage.buckets import Metric, Usage, bucket_of
from models.usage.workloads import Change, PodUsage, RecordedChange, RecordedStop
from models.values import Json, dig, put

_ROLLOUT_BUCKETS = 8  # old and new may run side by side for two hours; for longer, they are variants


def recorded_changes(
    kind: Kind | None, document: Json | None, container: ContainerRef | None
) -> tuple[RecordedChange, ...]:
    """Lists the changes that `apply` and the webhook recorded, oldest first. A damaged record gives none."""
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


def recorded_stop(
    document: Json, container: ContainerRef, pods: Sequence[PodUsage], kueue_workloads: Sequence[Json] = ()
) -> RecordedStop | None:
    """Returns our stop of the object, if nobody has started it since, or our leave for it to sleep."""
    journal = journal_if_sound(document)
    if (stop := journal.stop) and stop.is_in_force(document, kueue_workloads):
        # Whoever starts it and stops it again leaves the same value, but pods and the API server remember.
        ran_again = any(began_after(pod, stop.at) for pod in pods)
        if ran_again or (not stop.by_kueue and set_by_another(document, stop.path)):
            return None
        replicas = stop.before if stop.path[-1] == "replicas" else container.replicas
        return RecordedStop(
            stop.at, min(replicas if isinstance(replicas, int) else 1, stop.pods), gpu_model=stop.gpu_model
        )
    for step in journal.steps:
        for edit in step.edits:
            lets_sleep = edit.path[-1:] == ("minReplicas",) and edit.after == dig(document, *edit.path) == 0
            if lets_sleep and edit.role == container.role:
                return RecordedStop(step.at, edit.before if isinstance(edit.before, int) else 1, sleeps=True)
    return None


def began_after(pod: PodUsage, time: datetime) -> bool:
    """Tells whether the pod ran in a bucket after that time, and not in the one before that bucket."""
    first = bucket_of(time.timestamp())
    ran = pod.usage.over(Metric.RUNNING_SECONDS, first, max(pod.usage.last_bucket, first)) > 0
    return bool((ran[1:] & ~ran[:-1]).any())


def _newest_first(
    steps: Sequence[tuple[ChangedBy, datetime, Sequence[Edit]]], container: ContainerRef
) -> Iterator[RecordedChange]:
    """Goes back from the present size, one step at a time."""
    areas = {side: dict(container.resources.get(side) or {}) for side in ("requests", "limits")}
    areas["annotations"] = dict(dig(container.pod, "metadata", "annotations") or {})  # KAI's fraction

    def size_with(values: Iterable[tuple[Edit, object]]) -> Size:
        for edit, value in values:
            put(areas, (edit.area, edit.key), value)
        return read_size(areas, container.name, {**container.pod, "metadata": areas})

    for by, at, all_edits in reversed(steps):
        edits = [
            edit
            for edit in all_edits
            if (edit.role, edit.container) == (container.role, container.name) and edit.area in areas
        ]
        if edits:
            after = size_with((edit, edit.after) for edit in edits)
            yield RecordedChange(by, at, size_with((edit, edit.before) for edit in edits), after)


def changes_of(
    images: Iterable[tuple[str, Usage]],
    arguments: Iterable[tuple[str, Usage]],
    cards: Iterable[tuple[str, Usage]],
) -> tuple[Change, ...]:
    """Finds the changes, oldest first, in pairs of a value ("" if unknown) and the usage seen under it."""
    found = [
        *(Change(last, f"the image changed from {old} to {new}") for last, old, new in _successions(images)),
        *(Change(last, "the arguments changed") for last, _, _ in _successions(arguments)),
        *(Change(last, f"the card changed from {old} to {new}") for last, old, new in _successions(cards)),
    ]
    return tuple(sorted(found, key=lambda change: change.last_old_bucket))


def _successions(seen: Iterable[tuple[str, Usage]]) -> Iterator[tuple[int, str, str]]:
    spans: dict[str, tuple[int, int]] = {}
    for value, usage in seen:
        if value and usage.length:
            first, last = spans.get(value, (usage.first_bucket, usage.last_bucket))
            spans[value] = min(first, usage.first_bucket), max(last, usage.last_bucket)
    ordered = sorted(spans, key=lambda value: (spans[value][1], spans[value][0], value))
    for index in range(1, len(ordered)):
        old, new = ordered[index - 1], ordered[index]
        ended, began = spans[old][1], min(spans[value][0] for value in ordered[index:])
        if spans[old][0] < began and ended - _ROLLOUT_BUCKETS <= began and ended < spans[new][1]:
            yield ended, old, new
