"""Mends a change that `apply` made and that a report found to have regressed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from models.actions.changes import Change
from models.actions.effects import advance
from models.actions.resize import may_be_resized, template_change
from models.actions.room import Succession
from models.actions.steps import Step, Subject
from models.actions.undo import find_changed, take_back
from models.actions.view import View
from models.actions.workloads import WorkloadObject
from models.devices.nvidia import WHOLE_GPU, mig_resource
from models.followup.amounts import gives_less, spelt
from models.kube.objects import uid_of
from models.kube.opt_outs import APPLY_ANNOTATION
from models.refusals import Code, Refusal
from models.report import Recommendation, Report
from models.resize.advice import WorkloadRef, WorkloadResize, from_entry
from models.resize.edits import is_applied
from models.resize.journal import UndoStep, template_edits
from models.resize.resizer import ResizeOptions
from models.size_changes import SizeChange
from models.sizes import Size


@dataclass(frozen=True)
class Restore:
    """The task of undoing what regressed or, where the old GPU is taken, of taking the next free size."""

    entries: Sequence[Recommendation]
    judged_at: datetime | None
    required: bool = False

    @property
    def subject(self) -> Subject:
        return Subject("undo", *self.entries[0].key[:3])

    def decide(self, view: View) -> Step:
        namespace, kind, name = self.entries[0].key[:3]
        workload = find_changed(view, namespace, f"{kind}/{name}")
        journal = workload.journal
        mended = not all(map(self._was_judged, journal.steps[-1:]))
        if (work := journal.work) and (mended or work.action == "undo" or work.phase == "reverting"):
            return advance(workload, work)
        if not may_be_resized(workload):
            raise Refusal(
                Code.NOT_OPTED_IN,
                f"It is not annotated {APPLY_ANNOTATION}.",
                f"Run `{workload.undo_command}`.",
            )
        workload.require_not_ignored()
        first = min(self._harmful_step(workload, entry) for entry in self.entries)
        back = [edit.reversed() for edit in template_edits(journal.steps[first:])]
        shortage = next(view.standing(Succession(workload, back).shortages()), None)
        if shortage is None or shortage.clears_soon:
            return take_back(workload, first, "stop", room_checked=True).updated(held_by=shortage)
        if step := next(self._to_larger_slices(workload), None):
            return step
        raise shortage

    def _was_judged(self, step: UndoStep) -> bool:
        """Tells whether the step came before the report. One made from it can fall in the same second."""
        made_at = self.judged_at
        return made_at is not None and step.at.replace(microsecond=0) <= made_at and step.report != made_at

    def _harmful_step(self, workload: WorkloadObject, entry: Recommendation) -> int:
        """Finds the last step that set what was blamed, if nothing has changed since the report."""
        steps = workload.journal.steps
        blamed = {name for change in _regressed(entry) for name in change.blamed}
        same = entry.target is not None and entry.target.uid == uid_of(workload.document)
        if same and all(map(self._was_judged, steps)):
            for index, step in reversed(list(enumerate(steps))):
                edits = (
                    e for e in step.edits if (e.role, e.container) == entry.key[3:] and e.resource in blamed
                )
                if any(step.in_place or is_applied(workload.kind, workload.document, edit) for edit in edits):
                    return index
        raise Refusal(Code.NOTHING_TO_DO, "It has been undone or changed since the report.")

    def _to_larger_slices(self, workload: WorkloadObject) -> Iterator[Step]:
        """Yields a change to each larger slice that has room now, the next size up first."""
        view = workload.view
        for entry in self.entries:
            for size in _larger_sizes(entry, view):
                advice = replace(from_entry(entry, "performance"), wanted=size, obstacles=())
                request = WorkloadResize(WorkloadRef(*entry.key[:3]), (advice,), self.judged_at)
                try:
                    change = Change(workload, request, template_change(workload, request, ResizeOptions())[0])
                    view.refuse(*change.objections(), *change.shortages(), *change.back_off())
                except Refusal:
                    continue
                step = change.begin()
                note = f"Its old GPU is not free, so it gets the next size that is: {spelt(size, 'gpu')}."
                yield step.updated(notes=(note, *step.notes))


def _regressed(entry: Recommendation) -> list[SizeChange]:
    return [change for change in entry.changes if change.needs_restoring and change.by == "apply"]


def _larger_sizes(entry: Recommendation, view: View) -> Iterator[Size]:
    """Yields its size on each slice with more compute, smallest first, with what was blamed put back."""
    card, held, change = view.catalog.find(entry.gpu_model), entry.current.gpu, _regressed(entry)[-1]
    if (
        card is None
        or held is None
        or (now := card.profile(held.profile)) is None
        or "gpu" not in change.blamed
    ):
        return
    restored = entry.current
    for resource in change.blamed:
        restored = restored.with_part(resource, change.before)
    for profile in card.profiles:
        name = WHOLE_GPU if held.resource == WHOLE_GPU else mig_resource(profile.name)
        size = restored.model_copy(
            update={"gpu": held.model_copy(update={"resource": name, "profile": profile.name})}
        )
        if profile.sms > now.sms and not gives_less(size, entry.current, "gpu", card):
            yield size


def restore_tasks(report: Report, namespaces: Collection[str]) -> list[Restore]:
    workloads: dict[tuple[str, str, str], list[Recommendation]] = defaultdict(list)
    for entry in report.recommendations:
        if _regressed(entry) and (not namespaces or entry.namespace in namespaces):
            workloads[entry.key[:3]].append(entry)
    return [Restore(entries, report.generated_at) for entries in workloads.values()]
