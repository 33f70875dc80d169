"""Makes the stop of a workload that a field stops, or Kueue does, and sees it take effect."""

import copy
from datetime import datetime

from models.actions.new_pods import LINGER
from models.actions.steps import Announce, Patch, Step, Write
from models.actions.workloads import WorkloadObject
from models.kube.kueue_stops import REQUEUE_ANNOTATION, requeue_command, switched
from models.kube.objects import has_ended, is_terminating, node_of, pod_name, time_at, timestamp
from models.kube.opt_outs import STOP_AT_ANNOTATION
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.resize.edits import prune
from models.resize.journal import StopRecord, Work
from models.values import Json, dig, put

WARNED_AT_ANNOTATION = "gpu-rightsizer/warned-at"
WARNED_EVENT, STOPPED_EVENT = "StopScheduled", "StoppedIdle"


def with_warning(document: Json, stop_at: datetime | None, warned_at: datetime | None) -> Json:
    """Copies the object with this warning on it, or with none."""
    after = copy.deepcopy(document)
    for name, time in ((STOP_AT_ANNOTATION, stop_at), (WARNED_AT_ANNOTATION, warned_at)):
        put(after, ("metadata", "annotations", name), timestamp(time) if time else None)
    return after


def with_requeue(document: Json, *, asked: bool) -> Json:
    after = copy.deepcopy(document)
    put(after, ("metadata", "annotations", REQUEUE_ANNOTATION), "true" if asked else None)
    return after


def switch(queued: Json, *, active: bool, marked: bool, optional: bool = False) -> Patch:
    """Makes the patch of one of Kueue's Workloads."""
    metadata = queued["metadata"]
    path = f"/apis/{queued['apiVersion']}/namespaces/{metadata['namespace']}/workloads/{metadata['name']}"
    return Patch(path, queued, switched(queued, active=active, marked=marked), optional=optional)


def begin_stop(workload: WorkloadObject, gpu_model: str | None) -> Step:
    """Stops a workload that the rule on disruptions lets go.

    Kueue would resume a job that we suspended, so there we deactivate the job's Workload instead. The journal
    is written first and the warning stays, so that a kill between the two writes loses nothing.
    """
    view, how, queued = workload.view, workload.kind.stop, workload.situation().to_deactivate
    assert how is not None
    running, value = sum(bool(node_of(pod)) for pod in workload.pods), how.value_at(view.now)
    stop = StopRecord(
        at=view.now,
        path=how.path,
        before=dig(workload.document, *how.path),
        after=value,
        pods=running,
        gpu_model=gpu_model,
        by_kueue=queued is not None,
    )
    deadline, watched = view.now + view.options.patience, bool(running or queued)
    work = Work(action="stop-idle", phase="verifying", since=view.now, deadline=deadline, pods=running)
    journal, said = (
        workload.journal.updated(stop=stop, work=work if watched else None),
        announcement(workload, stop),
    )
    if queued:
        after = with_requeue(workload.document, asked=False)
        writes = [*workload.save(journal, after), switch(queued, active=False, marked=True)]
    else:
        put(after := with_warning(workload.document, None, None), how.path, value)
        writes = workload.save(journal, after)
    return Step(
        workload.subject("stop-idle"),
        Phase.VERIFYING if watched else Phase.DONE,
        "" if watched else f"Stopped: {said.message}",
        [*writes, said],
        starts="change",
        pods=running,
        waits_for="its pods to go" if watched else None,
        poll_until=deadline if watched else None,
    )


def announcement(workload: WorkloadObject, stop: StopRecord) -> Announce:
    again = f"To start it again: {workload.undo_command}"
    if stop.by_kueue:
        again = f"To queue it again: {requeue_command(workload.namespace, workload.kind, workload.name)}"
    message = f"Its GPU stayed idle after the warning. {again}"
    return Announce(workload.document, STOPPED_EVENT, message, stop.at)


def verify_stop(workload: WorkloadObject, work: Work) -> Step:
    subject, now, stop = workload.subject("stop-idle"), workload.view.now, workload.stop_in_force
    journal, unwarned = workload.journal.updated(work=None), with_warning(workload.document, None, None)
    marked = workload.marked_workload
    if stop is None and journal.stop and journal.stop.by_kueue and marked is None:
        message = "Its Workload is still active, so the stop is judged afresh."
        writes = workload.save(journal.updated(stop=None))
        return Step(subject, Phase.CANCELLED, message, writes, clears_the_way=True)
    if stop is None:
        why = Refusal(Code.REVERTED_BY_OTHERS, "Someone has started it again.")
        return Step(subject, Phase.CANCELLED, writes=workload.save(journal, unwarned), reason=why)
    said = announcement(workload, stop)
    if not (left := [pod for pod in workload.all_pods if not has_ended(pod)]):
        writes = [said, *workload.save(journal.without_failure("stop-idle"), unwarned)]
        return Step(subject, Phase.DONE, f"Stopped: {said.message}", writes)
    if now >= work.deadline and not any(map(is_terminating, left)):
        what = "its Workload was deactivated" if stop.by_kueue else f"{'.'.join(stop.path)} was set"
        why = Refusal(
            Code.TIMED_OUT,
            f"Pod {pod_name(left[0])} went on running after {what}.",
            "See whether its operator is running, and what it says of the object.",
        )
        after = unwarned if stop.by_kueue else started_again(workload, stop)
        journal = journal.updated(stop=None).with_failure("stop-idle", why, now)
        reactivation: list[Write] = [switch(marked, active=True, marked=True)] if marked else []
        writes = [
            *reactivation,
            *workload.save(journal, after, insist=True),
            Announce(after, "RolledBack", why.cause, work.since),
        ]
        why.retry_at = journal.failures["stop-idle"].retry_at
        return Step(subject, Phase.REVERTED, "The stop was taken back.", writes, why)
    grace_ends = filter(None, (time_at(pod, "metadata", "deletionTimestamp") for pod in left))
    poll_until = min(max([work.since, *grace_ends]) + LINGER, work.deadline)
    waits_for = f"pod {pod_name(left[0])} to go"
    return Step(subject, Phase.VERIFYING, writes=[said], waits_for=waits_for, poll_until=poll_until)


def started_again(workload: WorkloadObject, stop: StopRecord) -> Json:
    """Returns the object with the value that it had before the stop."""
    if workload.kind.stop is None or stop.path != workload.kind.stop.path:
        cause = f"Its record names a field that does not stop a {workload.kind.kind}."
        raise Refusal(Code.BAD_ANNOTATION, cause, "Start it by hand.")
    after = copy.deepcopy(workload.document)
    put(after, stop.path, stop.before)
    prune(after, stop.path[:-1], len(stop.path) - 2)
    return after
