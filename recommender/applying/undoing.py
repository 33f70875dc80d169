"""Takes changes back, from the record on the object. A rollback is an undo of the last step."""

from collections.abc import Sequence
from typing import Literal

from collectors.kube.client import ApiError
from models.errors import RightsizerError, UsageError
from models.kube.objects import is_ready
from models.resize.edits import Edit, applies, diff_lines, holds, revert, value_of
from models.resize.guards import Refusal
from models.resize.records import (
    UndoStep,
    net_edits,
    read_steps,
    read_stop,
    stop_in_force,
    template_edits,
    write_steps,
)
from models.values import Json
from recommender.applying.admission import NamespaceRules
from recommender.applying.capacity import Rollout
from recommender.applying.cluster import Cluster
from recommender.applying.events import record_event
from recommender.applying.in_place import resize_back
from recommender.applying.objects import Owner, find_named
from recommender.applying.refusals import refuse_interruption
from recommender.applying.rollouts import RolloutWatch, release_stuck_pods
from recommender.applying.session import Session, StopRun, say
from recommender.applying.stops import take_back_stop
from recommender.applying.writer import Writer

OnConflict = Literal["stop", "keep", "overwrite"]


def find_owner(session: Session, namespace: str, text: str) -> Owner:
    """The workload called `name` or `Kind/name`; of several with one name, the one with a record."""
    kind_name, _, name = text.rpartition("/")
    kinds = [
        kind
        for kind in session.kinds.values()
        if not kind_name or kind.is_called(kind_name)
        if kind.live_patch != "never" or kind.kind == "Pod" or (kind.stop and not kind.stop.final)
    ]
    if not kinds:
        raise UsageError(
            f"{text} is not a workload that apply or reclaim changes.", "Give NAME or KIND/NAME, with -n."
        )
    found, forbidden = [], None
    for kind in kinds:
        try:
            if owner := find_named(session.client, kind, namespace, name):
                found.append(owner)
        except ApiError as error:
            if error.status != 403:
                raise
            forbidden = forbidden or error
    recorded = [owner for owner in found if read_steps(owner.document) or read_stop(owner.document)]
    if len(recorded) > 1:
        options = " or ".join(f"{owner.kind.kind}/{name}" for owner in recorded)
        raise RightsizerError(f"More than one workload called {name} has been changed.", f"Name {options}.")
    if not found:
        fix = "Check the name, and -n." + (
            f" Not every kind was read. {forbidden.cause}" if forbidden else ""
        )
        raise RightsizerError(f"There is no workload called {text} in the namespace {namespace}.", fix)
    return (recorded or found)[0]


def start_or_undo(session: Session, cluster: Cluster, owner: Owner, on_conflict: OnConflict) -> bool:
    """Starts what `reclaim` stopped, as it was then; otherwise takes back every change of size.

    An owner who only wants a workload back must not lose the sizes that it had run with.
    """
    stop = read_stop(owner.document)
    if stop is None:
        return undo(session, cluster, owner, on_conflict)
    stopped, steps = stop_in_force(owner.document) is not None, read_steps(owner.document)
    earlier = sum(step.at < stop.at for step in steps)
    if stopped and steps[earlier:]:
        undo(session, cluster, owner, on_conflict, earlier)

    def start(live: Json) -> None:
        if live["metadata"]["uid"] != owner.document["metadata"]["uid"] or read_stop(live) != stop:
            raise RightsizerError("It changed while it was being undone.", "Run the command again.")
        take_back_stop(owner.kind, live)

    session.client.update(owner.path, start)
    if not stopped:
        say("Someone has already started it again.")
    elif session.client.dry_run:
        say("It would be started again. The server-side dry run passed.")
    else:
        record_event(session.client, owner.document, "Undone", "Started again.", stop.at)
        say("Started again.")
    if earlier if stopped else steps:
        say("Its sizes stay as `apply` set them. To put those back too, run undo once more.")
    return True


def undo(session: Session, cluster: Cluster, owner: Owner, on_conflict: OnConflict, first: int = 0) -> bool:
    """Takes back the steps from `first` on, and says what it does. False if there are none."""
    steps = read_steps(owner.document)[first:]
    if not steps:
        say("Nothing to undo.")
        for note in () if session.client.dry_run else release_stuck_pods(session, owner, only_failing=True):
            say(note)
        return False
    pods = owner.pods(session.client)
    edits = [edit.reversed() for edit in _to_revert(owner, steps, on_conflict)]
    in_place = [edit.reversed() for edit in net_edits([step for step in steps if step.in_place])]
    for line in diff_lines([*edits, *in_place]):
        say(line)
    if edits:
        _refuse_harm(session, cluster, owner, edits, pods)
    _put_back(session, session.client.server_dry_run, owner, first, on_conflict)
    if session.client.dry_run:
        say("The server-side dry run passed.")
        return True
    _put_back(session, session.client, owner, first, on_conflict)
    cluster.forget()
    record_event(session.client, owner.document, "Undone", summary([*edits, *in_place]), steps[0].at)
    watched = edits if owner.rolls and edits else in_place
    notes = release_stuck_pods(session, owner, template_edits(steps))
    failure = None
    if session.wait and watched:
        failure = RolloutWatch(session, owner, watched, pods, in_place=watched is in_place).failure(0)
    for note in ("Undone.", *notes):
        say(note)
    if failure:
        raise StopRun(f"It has its old sizes again, but {failure}.", "See `kubectl describe` for its pods.")
    return True


def roll_back(session: Session, owner: Owner, step: UndoStep, why: str) -> StopRun:
    """Takes back the last step, waits for the old pods, and gives the error to end the run with."""
    owner = owner.reread(session.client)
    steps, pods = read_steps(owner.document), owner.pods(session.client)
    if not steps or steps[-1].at != step.at:
        return StopRun(
            f"The change failed: {why}.", "It has been changed again since, so it was not rolled back."
        )
    _put_back(session, session.client, owner, len(steps) - 1, "keep")
    record_event(session.client, owner.document, "RolledBack", f"Old sizes restored: {why}.", step.at)
    notes = release_stuck_pods(session, owner, step.edits)
    edits = [
        edit.reversed() for edit in step.edits if step.in_place or holds(owner.kind, owner.document, edit)
    ]
    if failure := RolloutWatch(session, owner, edits, pods, step.in_place).failure(0):
        notes.append(f"It is not healthy with its old sizes either: {failure}.")
    return StopRun(f"Rolled back: {why}.", " ".join(notes) or "It runs with its old sizes again.")


def summary(edits: Sequence[Edit]) -> str:
    return "; ".join(
        f"{edit.container} {edit.label}: {_shown(edit.before)} -> {_shown(edit.after)}" for edit in edits
    )


def _shown(value: object, absent: str = "unset") -> object:
    return absent if value is None else value


def _to_revert(owner: Owner, steps: Sequence[UndoStep], on_conflict: OnConflict) -> list[Edit]:
    """The template's edits that are not back already, each with the value that is there now."""
    kind, document = owner.kind, owner.document
    edits = [edit for edit in template_edits(steps) if applies(kind, document, edit)]
    pending = [edit for edit in edits if not holds(kind, document, edit.reversed())]
    theirs = [edit for edit in pending if not holds(kind, document, edit)]
    if theirs and on_conflict == "stop":
        edit = theirs[0]
        raise Refusal(
            f"Someone has since set {edit.label} of {edit.container} to "
            f"{_shown(value_of(kind, document, edit), 'nothing')}; "
            f"before apply it was {_shown(edit.before)}.",
            "Add --on-conflict keep to undo the rest, or --on-conflict overwrite.",
        )
    kept = {edit.group for edit in theirs} if on_conflict == "keep" else set()
    return [
        edit.model_copy(update={"after": value_of(kind, document, edit)})
        for edit in pending
        if edit.group not in kept
    ]


def _refuse_harm(
    session: Session, cluster: Cluster, owner: Owner, edits: Sequence[Edit], pods: Sequence[Json]
) -> None:
    if owner.kind.live_patch != "new-pods" or owner.spec("upgradeStrategy"):
        refuse_interruption(session.client, owner, pods)
    unpinned = any(edit.area == "nodeSelector" and edit.after is None for edit in edits)
    if unpinned and any(node.single_profile and not node.unschedulable for node in cluster.nodes or ()):
        say("Note: Without its selector, a pod can land on any MIG slice called nvidia.com/gpu.")
    # Pods that are down have nothing to lose, and those that wait for their successors lose nothing.
    rollout = Rollout.of(session, owner, edits, [pod for pod in pods if is_ready(pod)])
    if why := NamespaceRules(session.client, owner.namespace).against_edits(session, owner, edits, pods):
        cause = f"Pods with its old sizes would be forbidden: {why}."
        if rollout.replacements and not rollout.surges:
            raise Refusal(cause, "Ask an admin to change that rule first.")
        say(f"Note: {cause}")
    if shortage := rollout.shortage(session, cluster) or rollout.over_quota(session.client):
        if rollout.surges:
            say(f"Note: {shortage}")
        else:
            session.refuse_unless("no-room", shortage, "Make room first.")


def _put_back(session: Session, client: Writer, owner: Owner, first: int, on_conflict: OnConflict) -> None:
    """Pods first and the record last, so that an interrupted undo can be repeated."""
    recorded = read_steps(owner.document)
    for step in reversed(recorded[first:]):
        if step.in_place:
            resize_back(client, session.kinds["Pod"], owner.pods(client), step.edits)

    def restore(live: Json) -> None:
        if live["metadata"]["uid"] != owner.document["metadata"]["uid"] or read_steps(live) != recorded:
            raise RightsizerError("It changed while it was being undone.", "Run the command again.")
        revert(owner.kind, live, _to_revert(Owner(owner.kind, live), recorded[first:], on_conflict))
        write_steps(live, recorded[:first])

    client.update(owner.path, restore)
