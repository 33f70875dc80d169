"""Takes a workload's change under way one step on: it is done only when its effect is seen."""

from collections.abc import Iterator
from dataclasses import dataclass

from models.actions.new_pods import LINGER, awaited_of, is_unschedulable
from models.actions.rollouts import RolloutWatch
from models.actions.steps import Step, Subject
from models.actions.stopping import verify_stop
from models.actions.view import View
from models.actions.workloads import WorkloadObject, work_of
from models.errors import RightsizerError
from models.kube.harm import harm_to_pod
from models.kube.objects import is_ready
from models.outcomes import Phase
from models.resize.journal import Work


@dataclass(frozen=True)
class SeeThrough:
    """The task of finishing what an earlier run began on a workload that this run has nothing new for."""

    subject: Subject
    workload: WorkloadObject
    required: bool = False

    def decide(self, view: View) -> Step:
        workload = self.workload.seen_in(view)
        if workload is None or workload.journal.work is None:
            return Step.unchanged(self.subject, "Nothing is under way.")
        return advance(workload, workload.journal.work)


def advance(workload: WorkloadObject, work: Work) -> Step:
    if work.rollout:
        return RolloutWatch(workload, work, work.rollout).next_step()
    return verify_stop(workload, work) if work.action == "stop-idle" else _verify_start(workload, work)


def open_work(view: View) -> Iterator[tuple[WorkloadObject, Work]]:
    """Yields each tracked workload whose journal has a change that no run has closed."""
    for path, kind in view.tracked.items():
        document = view.find_if_allowed(path)
        if document and (work := work_of(workload := WorkloadObject(view, kind, document))):
            yield workload, work


def under_way(view: View) -> list[tuple[WorkloadObject, Work]]:
    """Lists the changes that still disrupt pods: not those that have taken effect or are overdue."""

    def disrupts(workload: WorkloadObject, work: Work) -> bool:
        try:
            step = advance(workload, work)
        except RightsizerError:  # as where this account may not list its pods
            return view.now < work.deadline
        watched = step.phase == Phase.VERIFYING and step.poll_until and view.now <= step.poll_until
        return bool(watched) or (step.is_under_way and view.now < work.deadline)

    return view.once(under_way, lambda: [each for each in open_work(view) if disrupts(*each)])


def _verify_start(workload: WorkloadObject, work: Work) -> Step:
    subject, pods = workload.subject("undo"), workload.pods
    closing = workload.save(workload.journal.updated(work=None))
    if not workload.kind.is_running(workload.document):
        return Step(
            subject, Phase.DONE, "It was started again, and has ended or been stopped since.", closing
        )
    if harm := next(filter(None, (harm_to_pod(pod, work.since) for pod in pods)), None):
        return Step(subject, Phase.FAILED, "It is no longer stopped, but does not run.", closing, harm)
    rules = workload.kind.rollout
    if pods and all(map(is_ready, pods)) and (not rules.updated or rules.is_complete(workload.document)):
        return Step(subject, Phase.DONE, "Started again: its pods are ready.", closing)
    starting = bool(pods) and not any(map(is_unschedulable, pods))
    return Step(
        subject,
        Phase.VERIFYING,
        waits_for=awaited_of(workload, pods) or "its controller to make its pods",
        poll_until=work.deadline if starting else min(work.since + LINGER, work.deadline),
    )
