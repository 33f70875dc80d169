"""The tasks that only `reconcile` has."""

from collections.abc import Iterator
from dataclasses import dataclass

from models.actions.plans.nodes import LiveNode, NodeChange
from models.actions.plans.operator import Installation, find_operator
from models.actions.plans.stages import Stages, moved_by_plans
from models.actions.steps import Step, Subject
from models.actions.view import View
from models.actions.workloads import WorkloadObject
from models.kube.objects import node_of
from models.refusals import Refusal
from models.resize.journal import Work, journal_if_sound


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
        operator = find_operator(view, view.options.policy.operator_namespace)
        installed = Installation(operator, operator.layouts(view), ())
        return change.advance(installed, installed.missing(view))


def nodes_under_way(view: View) -> dict[str, Work]:
    journals = ((node["metadata"]["name"], journal_if_sound(node)) for node in view.core("nodes") or ())
    return {name: journal.work for name, journal in journals if journal.work}


def moved_and_not_running(view: View) -> Iterator[WorkloadObject]:
    """Yields the workbenches and services to which a plan gave another GPU, and which hold none now."""
    for workload in moved_by_plans(view, Stages()):
        kind, document = workload.kind, workload.document
        if kind.lifecycle == "interactive":  # its owner may have started it, and be waiting for a slice
            holds_none = not any(map(node_of, workload.pods))
        else:
            holds_none = kind.lifecycle == "service" and not kind.is_running(document)
        if holds_none and workload.containers and not workload.journal.work:
            yield workload
