"""Decides how a workload's changes are taken back, from nothing but the journal on it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from models.actions import in_place
from models.actions.admission import why_edits_are_forbidden
from models.actions.changes import disruption_objections
from models.actions.effects import advance
from models.actions.new_pods import begin_rollout
from models.actions.requeue import requeue
from models.actions.room import Succession
from models.actions.steps import Announce, Step, Subject
from models.actions.stopping import started_again
from models.actions.view import View
from models.actions.workloads import WorkloadObject, find_workload
from models.errors import RightsizerError, UsageError
from models.kube.objects import is_ready, node_of
from models.kube.opt_outs import STOP_AT_ANNOTATION, annotation_time
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.resize.edits import Edit, applies, diff_lines, is_applied, revert, shown, summary, value_of
from models.resize.journal import StopRecord, UndoStep, Work, net_edits, template_edits
from models.wording import moment

OnConflict = Literal["stop", "keep", "overwrite"]


def keeps_theirs(on_conflict: OnConflict, what: str) -> bool:
    """Tells whether a value that someone has set since our change stays. By default that stops the undo."""
    if on_conflict == "stop":
        fix = "Add --on-conflict keep to leave that so and undo the rest, or --on-conflict overwrite."
        raise Refusal(Code.CONFLICT, f"Someone has since {what}.", fix)
    return on_conflict == "keep"


@dataclass(frozen=True)
class Undo:
    """The task of starting what `reclaim` stopped or, if it is not stopped, of taking back every new size.

    An owner who only wants a workload back must not lose the sizes that it had run with.
    """

    workload: WorkloadObject
    on_conflict: OnConflict = "stop"
    by_plan: bool = False
    """Take back only a plan's move and what came after it, and only once the old size has room."""
    patient: bool = False
    """Other steps of this run may yet make that room."""
    required: bool = True

    @property
    def subject(self) -> Subject:
        return self.workload.subject("undo")

    def decide(self, view: View) -> Step:
        if (workload := self.workload.seen_in(view)) is None:
            raise Refusal(Code.GONE, "It no longer exists.")
        journal = workload.journal
        if journal.work and (journal.work.action == "undo" or journal.work.phase == "reverting"):
            return advance(workload, journal.work).updated(clears_the_way=journal.work.action != "undo")
        if self.by_plan:
            first = next((n for n, step in enumerate(journal.steps) if step.by_plan), len(journal.steps))
            return self._move_back(workload, first)
        if workload.marked_workload or ((stop := workload.stop_in_force) and stop.by_kueue):
            return requeue(workload, may_be_owner=True)
        if journal.stop:
            return self._start(workload, journal.stop)
        return take_back(workload, 0, self.on_conflict)

    def _move_back(self, workload: WorkloadObject, first: int) -> Step:
        view = workload.view
        workload.require_not_ignored()
        back = [edit.reversed() for edit in template_edits(workload.journal.steps[first:])]
        shortages = Succession(workload, back).shortages()
        held_by = next(shortages if self.patient else view.standing(shortages), None)
        if held_by and not (self.patient or held_by.clears_soon):
            raise held_by
        return take_back(workload, first, self.on_conflict, room_checked=True).updated(held_by=held_by)

    def _start(self, workload: WorkloadObject, stop: StopRecord) -> Step:
        view, journal = workload.view, workload.journal.updated(stop=None, work=None, failures={})
        stopped = workload.stop_in_force is not None
        kept = [step for step in journal.steps if step.at < stop.at or not stopped]
        notes = (
            ["Its sizes stay as `apply` set them. To put those back too, run undo once more."] if kept else []
        )
        if not stopped:
            writes = workload.save(journal)
            return Step(
                self.subject, Phase.DONE, "Someone has already started it again.", writes, notes=notes
            )
        after = started_again(workload, stop)
        since = _to_revert(workload, journal.steps[len(kept) :], self.on_conflict)
        revert(workload.kind, after, since)
        deadline = view.now + view.options.patience
        work = Work(action="undo", phase="verifying", since=view.now, deadline=deadline)
        # Unless it is known to have run, nothing may ever come of a wait, so none is left on the object.
        writes = workload.save(
            journal.updated(steps=tuple(kept), work=work),
            after,
            store_work=view.options.wait and stop.pods > 0,
        )
        return Step(
            self.subject,
            Phase.VERIFYING,
            "It is no longer stopped.",
            [*writes, Announce(after, "Undone", "It is no longer stopped.", stop.at)],
            diff=diff_lines(edit.reversed() for edit in since),
            notes=notes,
            waits_for="its pods to be ready",
            poll_until=deadline,
        )


def take_back(
    workload: WorkloadObject, first: int, on_conflict: OnConflict, *, room_checked: bool = False
) -> Step:
    """Makes the step that takes back the changes of size from `first` on, or raises a Refusal."""
    view, journal, subject = workload.view, workload.journal, workload.subject("undo")
    if not (steps := journal.steps[first:]):
        if journal.failures and not workload.kind.copies_annotations:
            writes = workload.save(journal.updated(failures={}))
            return Step(
                subject, Phase.DONE, "Nothing is left to undo. Its failed change is forgotten.", writes
            )
        return Step.unchanged(subject, "Nothing to undo.")
    reverted = _to_revert(workload, steps, on_conflict)
    edits = [edit.reversed() for edit in reverted]
    in_pods = [edit.reversed() for edit in net_edits(step for step in steps if step.in_place)]
    resizes = in_place.left_to_resize(view.kinds["Pod"], workload.pods, in_pods, only_ours=True)
    rolls = bool(edits) and workload.rolls and workload.kind.is_running(workload.document)
    resizes, succession = [] if rolls else resizes, Succession(workload, edits)
    if resizes or (edits and (workload.kind.live_patch != "new-pods" or workload.spec("upgradeStrategy"))):
        objections = disruption_objections(workload, succession, in_pods if resizes else ())
        # A notebook loses no kernels if its pod has no node, or its operator could not pass the change on.
        has_no_node = workload.pods and not any(map(node_of, workload.pods))
        cannot_start = has_no_node or (workload.kind.unmet(workload.document, "update") and not workload.pods)
        lifted = (Code.IGNORED, Code.NOTEBOOK) if cannot_start else (Code.IGNORED,)
        view.refuse(*(why for why in objections if why.code not in lifted))
    notes = list(_risks(workload, succession, room_checked))
    if edits and not rolls and workload.pods:
        notes.append("Only pods that start later are affected.")
    if stop_at := annotation_time(workload.document, STOP_AT_ANNOTATION):
        notes.append(f"`reclaim` still stops it after {moment(stop_at)} UTC, unless its GPU works again.")
    after = copy.deepcopy(workload.document)
    # A value that we added and have since removed may have left its blocks behind.
    removed = [edit for edit in template_edits(steps) if reverted and edit.before is edit.after is None]
    revert(workload.kind, after, [*(e for e in removed if is_applied(workload.kind, after, e)), *reverted])
    by_plan = any(step.by_plan for step in steps)
    work = begin_rollout(workload, "undo", edits if rolls else in_pods, in_place=not rolls, by_plan=by_plan)
    watched = rolls or bool(resizes)
    # A run that does not wait leaves nothing on the object, unless a later one has more to write.
    stuck = workload.kind.rollout.waits_for_broken_pods and not all(map(is_ready, workload.pods))
    store_work = bool(resizes) or (any(map(node_of, workload.pods)) and (view.options.wait or stuck))
    journal = journal.updated(steps=journal.steps[:first], work=work if watched else None, failures={})
    said = Announce(after, "Undone", summary([*edits, *in_pods]), steps[0].at)
    return Step(
        subject,
        Phase.VERIFYING if watched else Phase.DONE,
        "Its old values are back." if watched else "Undone.",
        [*workload.save(journal, after, store_work=store_work), said],
        diff=diff_lines([*edits, *in_pods]),
        notes=notes,
        checks=[in_place.resize(view.kinds["Pod"], *each) for each in resizes],
        starts="change",
        pods=work.pods if watched else 0,
        waits_for="its pods to be ready" if watched else None,
        poll_until=work.deadline if watched else None,
        more_writes=bool(resizes),
    )


def _to_revert(workload: WorkloadObject, steps: Sequence[UndoStep], on_conflict: OnConflict) -> list[Edit]:
    """Picks the template's edits that are not back already, each with the value that is there now."""
    kind, document = workload.kind, workload.document
    edits = [edit for edit in template_edits(steps) if applies(kind, document, edit)]
    now = [
        (edit, edit.model_copy(update={"after": value_of(kind, document, edit)}))
        for edit in edits
        if not is_applied(kind, document, edit.reversed())
    ]
    kept = {
        ours.group
        for ours, live in now
        if not is_applied(kind, document, ours)
        and keeps_theirs(
            on_conflict,
            f"set {ours.label} of {ours.container} to {shown(live.after)}; "
            f"before apply it was {shown(ours.before)}",
        )
    }
    return [live for ours, live in now if ours.group not in kept]


def _risks(workload: WorkloadObject, succession: Succession, room_checked: bool) -> Iterator[str]:
    """Yields notes on what may keep the old sizes from running, and raises where that would stop a pod.

    Pods that are down have nothing to lose, and those that wait for their successors lose nothing.
    """
    view, edits = workload.view, succession.edits
    at_risk = succession.down_at_once and any(is_ready(old) for old, _ in succession.replacements)
    unpinned = any(edit.area == "nodeSelector" and edit.after is None for edit in edits)
    if unpinned and any(node.single_profile and not node.unschedulable for node in view.nodes or ()):
        yield "Without its selector, a pod can land on any MIG slice called nvidia.com/gpu."
    obstacles = [] if room_checked else list(succession.shortages())
    if why := why_edits_are_forbidden(workload, edits):
        cause = f"Pods with its old sizes would be forbidden: {why}."
        obstacles.insert(0, Refusal(Code.NOT_ADMITTED, cause, "Ask an admin to change that rule first."))
    view.refuse(*(obstacles if at_risk else ()))
    yield from (obstacle.cause for obstacle in obstacles)


def find_changed(view: View, namespace: str, text: str) -> WorkloadObject:
    """Finds the workload called `name` or `Kind/name`. Of several, it takes the one with a journal."""
    kind_name, _, name = text.rpartition("/")
    kinds = [
        kind
        for kind in view.kinds.values()
        if not kind_name or kind.is_called(kind_name)
        if kind.live_patch != "never" or kind.kind == "Pod" or (kind.stop and not kind.stop.final)
    ]
    if not kinds:
        raise UsageError(
            f"{text} is not a workload that apply or reclaim changes.", "Give NAME or KIND/NAME, with -n."
        )
    found: list[WorkloadObject] = []
    unread = ""
    for kind in kinds:
        try:
            found += filter(None, [find_workload(view, kind, namespace, name)])
        except Refusal as forbidden:
            unread = unread or f" Not every kind was read. {forbidden.cause}"
    changed = [workload for workload in found if workload.journal.model_dump(exclude_defaults=True)]
    if len(changed) > 1:
        options = " or ".join(f"{workload.kind.kind}/{name}" for workload in changed)
        raise RightsizerError(f"More than one workload called {name} has been changed.", f"Name {options}.")
    if not found:
        cause = f"There is no workload called {text} in the namespace {namespace}."
        tools = view.kinds["Pod"].bare_pods
        on_hub = any(tool.lifecycle == "interactive" and tool.name.fullmatch(name) for tool in tools)
        hint = " A JupyterHub's server is started again with Start, on its hub." if on_hub else ""
        raise RightsizerError(cause, f"Check the name, and -n.{unread}{hint}")
    return (changed or found)[0]
