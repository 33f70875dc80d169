"""Takes a workload's change under way one step on: it is done only when its effect is seen."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from models.actions.new_pods import LINGER, awaited_of, is_unschedulable
from models.actions.rollouts import RolloutWatch
from models.actions.steps import Announce, Step, Subject, Write
from models.actions.view import View
from models.actions.workloads import WorkloadObject, work_of
from models.errors import RightsizerError
from models.kube.harm import harm_to_pod
from models.kube.objects import has_ended, is_ready, is_terminating, pod_name, time_at
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.resize.edits import prune
from models.resize.journal import StopRecord, Work
from models.values import Json, put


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
    return _verify_stop(workload, work) if work.action == "stop-idle" else _verify_start(workload, work)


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


def started_again(workload: WorkloadObject, stop: StopRecord) -> Json:
    """Returns the object with the value that it had before the stop."""
    if workload.kind.stop is None or stop.path != workload.kind.stop.path:
        cause = f"Its record names a field that does not stop a {workload.kind.kind}."
        raise Refusal(Code.BAD_ANNOTATION, cause, "Start it by hand.")
    after = copy.deepcopy(workload.document)
    put(after, stop.path, stop.before)
    prune(after, stop.path[:-1], len(stop.path) - 2)
    return after


def stop_announcement(workload: WorkloadObject, at: datetime) -> Announce:
    message = f"Its GPU stayed idle after the warning. To start it again: {workload.undo_command}"
    return Announce(workload.document, "StoppedIdle", message, at)


def _verify_stop(workload: WorkloadObject, work: Work) -> Step:
    subject = workload.subject("stop-idle")
    journal = workload.journal.updated(work=None)
    now = workload.view.now
    if journal.stop is None or not journal.stop.is_in_force(workload.document):
        why = Refusal(Code.REVERTED_BY_OTHERS, "Someone has started it again.")
        return Step(subject, Phase.CANCELLED, writes=workload.save(journal), reason=why)
    said = stop_announcement(workload, journal.stop.at)
    if not (left := [pod for pod in workload.all_pods if not has_ended(pod)]):
        writes: list[Write] = [said, *workload.save(journal.without_failure("stop-idle"))]
        return Step(subject, Phase.DONE, f"Stopped: {said.message}", writes)
    if now >= work.deadline and not any(map(is_terminating, left)):
        why = Refusal(
            Code.TIMED_OUT,
            f"Pod {pod_name(left[0])} went on running after {'.'.join(journal.stop.path)} was set.",
            "See whether its operator is running, and what it says of the object.",
        )
        after = started_again(workload, journal.stop)
        journal = journal.updated(stop=None).with_failure("stop-idle", why, now)
        writes = [
            *workload.save(journal, after, insist=True),
            Announce(after, "RolledBack", why.cause, work.since),
        ]
        why.retry_at = journal.failures["stop-idle"].retry_at
        return Step(subject, Phase.REVERTED, "The stop was taken back.", writes, why)
    grace_ends = filter(None, (time_at(pod, "metadata", "deletionTimestamp") for pod in left))
    poll_until = min(max([work.since, *grace_ends]) + LINGER, work.deadline)
    waits_for = f"pod {pod_name(left[0])} to go"
    return Step(subject, Phase.VERIFYING, writes=[said], waits_for=waits_for, poll_until=poll_until)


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
