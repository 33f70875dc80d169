"""Lets a workload scale to zero through its KEDA ScaledObject, which has a journal of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from models.actions.changes import earlier_revert, overridable
from models.actions.resize import Resize, is_wanted, not_opted_in, read_workload
from models.actions.staleness import changed
from models.actions.steps import Announce, Step, Subject, Task
from models.actions.view import View
from models.actions.workloads import SCALED_OBJECT, WorkloadObject, find_workload, list_workloads
from models.kube.objects import scale_target
from models.kube.waking import keda_waker
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.report import ScaleToZero
from models.resize.accepted_edits import scaling_edits
from models.resize.advice import ContainerResize
from models.resize.edits import diff_lines
from models.resize.journal import UndoStep, still_ours

_PROTECTIONS = (Code.IGNORED, Code.DO_NOT_DISRUPT, Code.DISRUPTION_BUDGET)


@dataclass(frozen=True)
class LetSleep:
    """This task follows the workload's own resize, whose rollout could not be watched with no pods."""

    resize: Resize
    advice: ContainerResize
    how: ScaleToZero

    @property
    def subject(self) -> Subject:
        return Subject("resize", self.resize.request.workload.namespace, SCALED_OBJECT.kind, self.how.name)

    @property
    def required(self) -> bool:
        return self.resize.required

    def decide(self, view: View) -> Step:
        request = self.resize.request
        workload = read_workload(view, request)
        if workload is None or not is_wanted(request, workload):
            raise not_opted_in()
        scaler = find_workload(view, SCALED_OBJECT, workload.namespace, self.how.name)
        if scaler is None or not _scales(scaler, workload):
            raise changed(f"ScaledObject {self.how.name} no longer scales it")
        if not (edits := scaling_edits(scaler.document, self.how, self.advice.role, self.advice.container)):
            return Step.unchanged(self.subject, "It can scale to zero already.")
        if keda_waker([scaler.document]) is None:
            raise Refusal(
                Code.CANNOT_RESIZE, "It is paused, or has no trigger left that is known to wake it."
            )
        objections = (*scaler.situation().objections("edit"), *workload.situation().objections("stop"))
        view.refuse(*(why for why in objections if why.code in _PROTECTIONS), *earlier_revert(scaler))
        view.refuse(*overridable(scaler, [self.advice], in_place=False))
        resized = self.resize.decide(view).phase == Phase.UNCHANGED
        step = UndoStep(at=view.now, report=request.made_at, edits=tuple(edits), by_plan=request.by_plan)
        steps = (*still_ours(SCALED_OBJECT, scaler.document, scaler.journal.steps), step)
        said = Announce(scaler.document, "Rightsized", f"{request.workload} may now scale to zero.", view.now)
        return Step(
            self.subject,
            Phase.DONE,
            f"Changed. To undo: {workload.undo_command}",
            [*scaler.save(scaler.journal.updated(steps=steps), scaler.edited(edits)), said],
            diff=diff_lines(edits),
            held_by=None
            if resized
            else Refusal(Code.UNDER_WAY, f"{request.workload} is to be resized first."),
            starts="change",
        )


def with_scalers(resize: Resize) -> list[Resize | LetSleep]:
    """Returns the task, and the one for its ScaledObject if its advice changes that too."""
    advice = resize.request.scaled_by_keda
    return (
        [resize, LetSleep(resize, advice, advice.scale_to_zero)]
        if advice and advice.scale_to_zero
        else [resize]
    )


def changed_scalers(workload: WorkloadObject) -> list[WorkloadObject]:
    """Finds the workload's ScaledObjects that have something to undo."""
    scalers = list_workloads(workload.view, SCALED_OBJECT, workload.namespace) or ()
    return [scaler for scaler in scalers if _scales(scaler, workload) and scaler.journal.steps]


def _scales(scaler: WorkloadObject, workload: WorkloadObject) -> bool:
    return scale_target(scaler.document) == (workload.kind.kind, workload.name)


def in_waves(resizes: Sequence[Resize]) -> list[list[Task]]:
    """Lists the tasks of each wave, which is to end before the next begins. There is always a first."""
    waves = sorted({0, *(resize.request.wave for resize in resizes)})
    return [
        [task for each in resizes if each.request.wave == wave for task in with_scalers(each)]
        for wave in waves
    ]
