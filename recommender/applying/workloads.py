"""Applies advice to one workload: check, show, dry-run, change, watch, and roll back if need be."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from collectors.kube.client import ApiError
from models.errors import RightsizerError
from models.kube.gitops import managed_by
from models.kube.opt_outs import is_opted_in, is_opted_out
from models.resize.advice import WorkloadResize
from models.resize.edits import make
from models.resize.guards import Refusal
from models.resize.records import UndoStep, net_edits, read_steps, still_ours, write_steps
from models.values import Json
from recommender.applying import refusals
from recommender.applying.admission import refuse_inadmissible
from recommender.applying.changes import (
    Changed,
    WorkloadChange,
    require_same_object,
    require_same_sizes,
    require_unchanged,
    template_change,
)
from recommender.applying.cluster import Cluster
from recommender.applying.events import record_event
from recommender.applying.in_place import in_place_change, resize
from recommender.applying.objects import Owner, require_names
from recommender.applying.rollouts import Reverted, RolloutWatch
from recommender.applying.scalers import Scalers
from recommender.applying.session import Session, StopRun
from recommender.applying.undoing import roll_back, summary
from recommender.applying.writer import Writer

_EVENT_LIFETIME = timedelta(hours=1)


@dataclass(frozen=True)
class Applied:
    """A change that has been written. `owner` and `pods` are as they were before it."""

    owner: Owner
    step: UndoStep
    pods: Sequence[Json]


def read_owner(session: Session, request: WorkloadResize) -> Owner | None:
    """None if it is gone, or is of a kind that is never changed and cannot be read."""
    kind, target = request.kind_in(session.kinds), request.target
    if kind is None:
        return None
    require_names(request.workload.namespace, request.workload.name)
    if target and not re.fullmatch(rf"{re.escape(kind.api_version('v'))}\w+", target.api_version):
        raise Refusal(f"It is of {target.api_version}, not the {kind.kind} that is known.")
    path = kind.path(
        request.workload.namespace, request.workload.name, target.api_version if target else None
    )
    try:
        document = session.client.find(path)
    except ApiError as error:
        if error.status == 403 and kind.live_patch == "never":
            return None
        raise
    return None if document is None else Owner(kind, document)


def is_wanted(request: WorkloadResize, owner: Owner | None) -> bool:
    return request.named or (owner is not None and is_opted_in(owner.document))


def prepare(
    session: Session, cluster: Cluster, request: WorkloadResize, owner: Owner | None
) -> tuple[WorkloadChange, list[Json]]:
    """The change and the pods that it concerns, or the reason against it. Room is checked apart."""
    refusals.refuse_kind(request.kind_in(session.kinds), request.workload.kind, session.in_place)
    if owner is None:
        raise Changed("it no longer exists") if request.named else Refusal("It no longer exists.")
    refusals.refuse_ignored(session.client, owner)
    if request.target is None and not all(advice.trimmed for advice in request.containers):
        raise Refusal(
            "The report did not read it from the API server, so cannot tell whether it has changed.",
            "Make a new report, without --prometheus-only.",
        )
    require_same_object(owner, request)
    pods = owner.pods(session.client)
    try:
        change = _change_for(session, cluster, request, owner, pods)
    except ValueError as error:  # the server does not check a custom kind's quantities
        raise Refusal(f"Its sizes cannot be read: {str(error)[:200]}.", "Correct its manifest.") from error
    return (_checked(session, change, pods) if change.edits else change), pods


def _checked(session: Session, change: WorkloadChange, pods: Sequence[Json]) -> WorkloadChange:
    """The change, with a note on each check that this account could not make."""
    refusals.refuse_reverted(change.owner)
    scalers = Scalers(session, change.owner, pods)
    if change.request.target:
        require_unchanged(change, autoscaled=scalers.set_replicas)
    else:
        require_same_sizes(
            change, [container for pod in pods for container in session.kinds["Pod"].containers(pod)]
        )
    refusals.refuse_change(session, change, pods)
    scalers.refuse_steered(change)
    # A resize is a write to the pod, so there the server's own dry run applies the namespace's rules.
    unread = [] if session.in_place else refuse_inadmissible(session, change, pods)
    refusals.refuse_unless_allowed(session, change)
    return replace(change, notes=(*change.notes, *scalers.notes, *unread))


def _change_for(
    session: Session, cluster: Cluster, request: WorkloadResize, owner: Owner, pods: Sequence[Json]
) -> WorkloadChange:
    if session.in_place:
        return in_place_change(session, owner, request, pods)
    new_gpu = any(advice.wanted.gpu != advice.current.gpu for advice in request.containers)
    return template_change(owner, request, cluster.nodes if new_gpu else None, session.catalog)


def write(session: Session, client: Writer, change: WorkloadChange, pods: Sequence[Json]) -> Applied:
    """The change and its undo record go in one request. In place, the record goes first."""
    owner, earlier = change.owner, read_steps(change.owner.document)
    step = UndoStep(
        at=datetime.now(UTC),
        report=change.request.made_at,
        edits=change.edits,
        generation=owner.document["metadata"].get("generation"),
        in_place=session.in_place,
        by_plan=change.request.by_plan,
        watched=session.wait and (session.in_place or owner.rolls),
    )
    if session.in_place and earlier and _continues(step, earlier[-1]):
        earlier, step = earlier[:-1], earlier[-1]

    def edit(live: Json) -> None:
        if _judged(live) != _judged(owner.document):
            raise Changed("it was edited a moment ago")
        write_steps(live, [*still_ours(owner.kind, live, earlier), step])
        if not session.in_place:
            make(owner.kind, live, change.edits)

    client.update(owner.path, edit)
    if session.in_place:
        resize(client, session.kinds["Pod"], pods, change.edits)
    return Applied(owner, step, pods)


def _continues(step: UndoStep, last: UndoStep) -> bool:
    """Whether an interrupted resize had already recorded these edits."""
    recorded = {edit.model_copy(update={"before": None}) for edit in net_edits([last])}
    return last.in_place and all(edit.model_copy(update={"before": None}) in recorded for edit in step.edits)


def _judged(document: Json) -> tuple[object, ...]:
    """All that the decision rested on. Status, and what controllers annotate, may change freely."""
    marks = is_opted_in(document), is_opted_out([document])
    metadata = document["metadata"]
    ownership = (metadata["uid"], metadata.get("ownerReferences"), managed_by(document))
    return (*ownership, document.get("spec"), read_steps(document), *marks)


def interrupted(change: WorkloadChange, pods: Sequence[Json]) -> Applied | None:
    """The change that an earlier run made from this same report, and may not have seen through."""
    steps = read_steps(change.owner.document)
    if steps and steps[-1].report == change.request.made_at:
        return Applied(change.owner, steps[-1], pods)
    return None


def announce(session: Session, applied: Applied) -> None:
    if session.now - applied.step.at < _EVENT_LIFETIME:
        step = applied.step
        message = f"{summary(step.edits)}. To undo: {applied.owner.undo_command}"
        record_event(session.client, applied.owner.document, "Rightsized", message, step.at)


def watch_of(session: Session, applied: Applied) -> RolloutWatch:
    return RolloutWatch(session, applied.owner, applied.step.edits, applied.pods, applied.step.in_place)


def wait_for_rollout(session: Session, applied: Applied, settle_seconds: float) -> None:
    """Returns once the new pods are well. Otherwise rolls back and raises StopRun."""
    owner = applied.owner
    try:
        if failure := watch_of(session, applied).failure(settle_seconds):
            raise roll_back(session, owner, applied.step, failure)
    except Reverted as error:
        tool = managed_by(owner.reread(session.client).document) or "Something"
        cause = f"{tool} reverted the change while it rolled out."
        record_event(session.client, owner.document, "Reverted", cause, applied.step.at)
        raise StopRun(cause, refusals.USE_PATCH) from error
    except StopRun:
        raise
    except RightsizerError as error:
        fix = f"Run the command again to take up the watch, or: {owner.undo_command}"
        raise StopRun(f"It was changed, but its rollout was not seen through. {error.cause}", fix) from error
