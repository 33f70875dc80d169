"""The tasks that only `reconcile` has."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from models.actions.plans.draining import drain_of
from models.actions.plans.nodes import LiveNode, NodeChange
from models.actions.plans.operator import Installation, find_operator
from models.actions.plans.stages import Stages, moved_by_plans
from models.actions.resize import may_be_resized
from models.actions.steps import Step, Subject
from models.actions.view import View
from models.actions.workloads import WorkloadObject, find_workload
from models.kube.objects import is_ready, node_of
from models.outcomes import Outcome, Phase
from models.plan import DRAIN_HOURS
from models.refusals import Code, Refusal
from models.resize.advice import WorkloadRef
from models.resize.journal import Work, journal_if_sound

DRAIN_DEADLINE = timedelta(hours=DRAIN_HOURS)


@dataclass(frozen=True)
class FinishNode:
    """The task of taking a node on towards the layout in its journal, or of giving it back for a reason."""

    name: str
    give_back: Refusal | None = None
    required: bool = False

    @property
    def subject(self) -> Subject:
        return Subject("repartition", None, "Node", self.name)

    def decide(self, view: View) -> Step:
        if (change := NodeChange.of(LiveNode.find(view, self.name))) is None:
            return Step.unchanged(self.subject, "Nothing is under way.")
        if self.give_back and change.work.phase in ("waiting", "draining"):
            return change.uncordon(self.give_back)
        if (change.work.action, change.work.phase) != ("repartition", "draining"):
            return change.leave_or_finish()
        record = change.live.journal.layout
        if record and view.now >= record.at + DRAIN_DEADLINE and _has_pods_to_evict(change):
            cause = f"It could not be drained in {DRAIN_HOURS} hours. A later try goes on from here."
            return change.uncordon(Refusal(Code.TIMED_OUT, cause))
        operator = find_operator(view, view.options.policy.operator_namespace)
        installed = Installation(operator, operator.layouts(view), ())
        return change.advance(installed, installed.missing(view))


def _has_pods_to_evict(change: NodeChange) -> bool:
    with suppress(Refusal):  # the next step then gives it back for that reason
        return bool(drain_of(change.live.view, change.live.node.name, change.change.goal).to_evict)
    return False


def nodes_under_way(view: View) -> dict[str, Work]:
    journals = ((node["metadata"]["name"], journal_if_sound(node)) for node in view.core("nodes") or ())
    return {name: journal.work for name, journal in journals if journal.work}


def still_failed(view: View, earlier: Iterable[Outcome]) -> Iterator[Step]:
    """Repeats each failed undo until its pods run. Nothing is left to go back to, so it needs a person."""
    for each in earlier:
        if (each.action, each.phase) != ("undo", Phase.FAILED) or each.kind not in view.kinds:
            continue
        workload = find_workload(view, view.kinds[each.kind], each.namespace or "", each.name)
        if workload and each.code and not workload.journal.steps and not all(map(is_ready, workload.pods)):
            yield Step(Subject(*each.key), Phase.FAILED, reason=Refusal(each.code, each.message, each.fix))


def our_moves(view: View) -> dict[WorkloadRef, WorkloadObject]:
    """Finds the opted-in workbenches and services to which a plan gave another GPU, and which are at rest."""
    return {
        WorkloadRef(workload.namespace, workload.kind.kind, workload.name): workload
        for workload in moved_by_plans(view, Stages())
        if workload.containers and workload.kind.lifecycle != "batch" and not workload.journal.work
        if may_be_resized(workload)
    }


def holds_no_gpu(workload: WorkloadObject) -> bool:
    """Tells whether it is stopped, or is a workbench whose owner has started it and waits for a slice."""
    if workload.kind.lifecycle == "interactive":
        return not any(map(node_of, workload.pods))
    return not workload.kind.is_running(workload.document)
