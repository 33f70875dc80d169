"""Decides whether a workload gets the sizes that a report advises, and begins that change."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from models.actions import in_place
from models.actions.changes import Change
from models.actions.effects import advance
from models.actions.staleness import changed, reported_version, require_same_object
from models.actions.steps import Step, Subject
from models.actions.view import View, require_names
from models.actions.workloads import WorkloadObject
from models.kube.disruption import USE_PATCH
from models.kube.opt_outs import APPLY_ANNOTATION, is_opted_in
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.resize.advice import ContainerResize, WorkloadResize
from models.resize.edits import Edit, find_container
from models.resize.resizer import ResizeOptions, Resizer


def not_opted_in() -> Refusal:
    fix = f'Name it, or annotate it {APPLY_ANNOTATION}: "true".'
    return Refusal(Code.NOT_OPTED_IN, "It is neither named nor opted in.", fix)


@dataclass(frozen=True)
class Resize:
    """The task of applying a report's advice, or a plan's move, to one workload."""

    request: WorkloadResize
    in_place: bool = False
    show_unasked: bool = False
    """Work out the change also where it is neither named nor opted in, as a dry run does."""
    closed_nodes: Callable[[View], Collection[str]] | None = None
    """Set while a plan has nodes to change: the move is then held until it fits on the others."""
    precondition: Callable[[View], Refusal | None] = lambda _: None

    @property
    def subject(self) -> Subject:
        return Subject("resize", *self.request.workload)

    @property
    def required(self) -> bool:
        return self.request.named and self.closed_nodes is None

    def decide(self, view: View) -> Step:
        workload = read_workload(view, self.request)
        if workload and (work := workload.journal.work) and (work.rollout or work.action == "stop-idle"):
            step, last = advance(workload, work), workload.journal.steps[-1:]
            same_report = any(earlier.report == self.request.made_at for earlier in last)
            ours = work.action == "resize" and (same_report or step.phase != Phase.DONE)
            # Where a journal cannot be closed, a change that an earlier run saw through still looks open.
            seen_through = workload.kind.copies_annotations and workload.path not in view.remembered
            if not (seen_through and step.phase == Phase.DONE):
                return step.updated(clears_the_way=not ours)
        if is_wanted(self.request, workload):
            return self.first_step(view, workload)
        if not self.show_unasked:
            raise not_opted_in()
        try:
            step = self.first_step(view, workload)
        except Refusal as refusal:
            return Step.refusing(self.subject, not_opted_in(), notes=[f"It would be refused: {refusal}"])
        checks = (*step.writes, *step.checks)
        return Step.refusing(self.subject, not_opted_in(), diff=step.diff, notes=step.notes, checks=checks)

    def first_step(self, view: View, workload: WorkloadObject | None) -> Step:
        """Returns the step that begins the change, whether or not it is asked for, or raises a Refusal."""
        request = self.request
        self._require_changeable_kind(view)
        if workload is None:
            raise (
                changed("it no longer exists")
                if request.named
                else Refusal(Code.GONE, "It no longer exists.")
            )
        workload.require_not_ignored()
        require_same_object(workload, request)
        options = ResizeOptions(lower_memory_without_start=request.named)
        try:
            edits, notes = (in_place.edits_in_place if self.in_place else template_change)(
                workload, request, options
            )
        except ValueError as error:  # the server does not check a custom kind's quantities
            cause = f"Its sizes cannot be read: {str(error)[:200]}."
            raise Refusal(Code.CANNOT_RESIZE, cause, "Correct its manifest.") from error
        except Refusal as refusal:
            if not (self.closed_nodes and refusal.code == Code.NOT_OFFERED):
                raise
            return Step.refusing(self.subject, refusal).held(refusal)
        if not edits:
            advised = any(advice.advised for advice in request.containers)
            why = "There is nothing left to set." if advised else "The report keeps its sizes."
            return Step.unchanged(self.subject, why, notes=notes)
        change = Change(
            workload, request, edits, self.in_place, self.closed_nodes(view) if self.closed_nodes else ()
        )
        view.refuse(*change.objections())
        shortages = list(change.shortages())
        # In a plan, other steps may yet make room, so not even --allow-no-room lets it go first.
        held_by = next(iter(shortages) if self.closed_nodes else view.standing(shortages), None)
        if held_by and not (held_by.clears_soon or self.closed_nodes):
            raise held_by
        view.refuse(*change.doubts())
        step = change.begin()
        return step.updated(notes=(*notes, *step.notes), held_by=held_by or self.precondition(view))

    def _require_changeable_kind(self, view: View) -> None:
        kind, name = self.request.kind_in(view.kinds), self.request.workload.kind
        if kind is None:
            fix = "Describe it under [[kinds]] in the settings."
            raise Refusal(Code.CANNOT_RESIZE, f"{name} is not a kind that is known.", fix)
        if self.in_place and kind.group not in ("", "apps"):
            cause = f"Its kind, {name}, is not resized in place: only plain services are."
            raise Refusal(Code.CANNOT_RESIZE, cause, in_place.WITHOUT_IT)
        if not self.in_place and kind.live_patch == "never":
            hint = " CPU and memory can also change with --in-place." if name == "Pod" else ""
            cause = f"`apply` does not change this kind, {name}, and never deletes and recreates anything."
            raise Refusal(Code.CANNOT_RESIZE, cause, USE_PATCH + hint)


def read_workload(view: View, request: WorkloadResize) -> WorkloadObject | None:
    """Returns None if it is gone, or is of a kind that is never changed and cannot be read."""
    kind, target, (namespace, _, name) = request.kind_in(view.kinds), request.target, request.workload
    if kind is None:
        return None
    require_names(namespace, name)
    if target and not re.fullmatch(rf"{re.escape(kind.api_version('v'))}\w+", target.api_version):
        raise Refusal(
            Code.CANNOT_RESIZE, f"It is of {target.api_version}, not the {kind.kind} that is known."
        )
    find = view.find_if_allowed if kind.live_patch == "never" else view.find
    document = find(kind.path(namespace, name, target.api_version if target else None))
    return WorkloadObject(view, kind, document) if document else None


def is_wanted(request: WorkloadResize, workload: WorkloadObject | None) -> bool:
    return request.named or (workload is not None and may_be_resized(workload))


def may_be_resized(workload: WorkloadObject) -> bool:
    """Tells whether its own annotation, or the policy, has opted it in."""
    return is_opted_in(workload.document) or workload.view.options.policy.covers(workload.namespace)


def template_change(
    workload: WorkloadObject, request: WorkloadResize, options: ResizeOptions
) -> tuple[list[Edit], list[str]]:
    """Returns the edits that the template still needs, with notes. With the advised sizes it needs none."""
    kind, document, view = workload.kind, workload.document, workload.view
    new_gpu = any(advice.wanted.gpu != advice.current.gpu for advice in request.containers)
    resizer = Resizer(view.catalog, view.nodes if new_gpu else None, options)
    basis = reported_version(workload, request) or document
    edits: dict[tuple[object, ...], Edit] = {}
    notes = [note for advice in request.containers for note in advice.notes]
    for advice in (advice for advice in request.containers if advice.advised):
        if (container := find_container(kind, document, advice.role, advice.container)) is None:
            notes.append(f"Container {advice.container} is not in the template, so it stays as it is.")
            continue
        _refuse_shared_template(workload, advice, request)
        reported = find_container(kind, basis, advice.role, advice.container) or container
        resize = resizer.resize(document, container, advice, reported.size(), request.containers)
        if resize.refusals:
            raise resize.refusals[0]
        notes += resize.warnings if resize.edits or not request.named else ()
        notes += resize.notes
        for edit in resize.edits:
            edits.setdefault(edit.target, edit)
    return list(edits.values()), notes


def _refuse_shared_template(
    workload: WorkloadObject, advice: ContainerResize, request: WorkloadResize
) -> None:
    """Refuses a template that two roles with different advice are made from, as in a LeaderWorkerSet."""
    for other in request.containers:
        shares = workload.kind.template_role(workload.document, other.role) == advice.role
        if shares and other.container == advice.container and other.wanted != advice.wanted:
            cause = (
                f"Its {other.role} is made from the template of its {advice.role}, and needs another size."
            )
            raise Refusal(Code.CANNOT_RESIZE, cause, "Give each a template of its own.")
