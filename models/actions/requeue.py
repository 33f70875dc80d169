"""Queues a job again that we stopped under Kueue.

Its owner may not patch a Workload. They annotate their own job, and an account that may does the rest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from models.actions.steps import Announce, Step, Subject, Write
from models.actions.stopping import switch, with_requeue, with_warning
from models.actions.view import View
from models.actions.workloads import WorkloadObject, owners_of
from models.kube.kueue import KUEUE, KUEUE_VERSIONS
from models.kube.kueue_stops import STOPPED_LABEL, asks_for_requeue, is_active
from models.outcomes import Phase
from models.refusals import Refusal
from models.values import Json

REQUEUED_EVENT = "Requeued"


def requeue(job: WorkloadObject, *, may_be_owner: bool) -> Step:
    """Reactivates the Workload and, once that is seen, clears up. The label goes last, in case of a kill."""
    subject, marked = job.subject("undo"), job.marked_workload
    if marked is None or not is_active(marked):
        asked = with_requeue(job.document, asked=True)
        writes: list[Write] = [] if asks_for_requeue(job.document) else job.save(job.journal, asked)
        writes += [switch(marked, active=True, marked=True, optional=may_be_owner)] if marked else []
        waits_for = "the next run of `reconcile` or `reclaim`, which queues it again"
        return Step(subject, Phase.VERIFYING, writes=writes, waits_for=waits_for, more_writes=True)
    after, journal = with_requeue(with_warning(job.document, None, None), asked=False), job.journal
    message = "It is queued again, and starts from the beginning once Kueue admits it."
    writes = [
        Announce(after, REQUEUED_EVENT, message, journal.stop.at if journal.stop else job.view.now),
        *job.save(journal.updated(stop=None, work=None), after),
        switch(marked, active=True, marked=False, optional=may_be_owner),
    ]
    if not (journal.stop or asks_for_requeue(job.document)):  # only the label is left, as after a rollback
        return Step(subject, Phase.DONE, "Its Workload is active.", writes[-1:])
    return Step(subject, Phase.DONE, message, writes)


@dataclass(frozen=True)
class Requeue:
    """The task of granting an owner's request, or of clearing up after an admin's reactivation."""

    job: WorkloadObject
    required: bool = False

    @property
    def subject(self) -> Subject:
        return self.job.subject("undo")

    def decide(self, view: View) -> Step:
        job = self.job.seen_in(view)
        marked = job.marked_workload if job else None
        if job and marked and _is_due(job, marked):
            return requeue(job, may_be_owner=False)
        return Step.unchanged(self.subject, "It is not waiting to be queued again.")


def requeue_tasks(view: View, namespaces: Sequence[str], *, everywhere: bool) -> Iterator[Requeue]:
    """Finds the jobs by the label on their Workloads, so that no report needs to show them."""
    found = _marked(view, "") if everywhere else None
    if found is None:
        found = [each for name in namespaces for each in _marked(view, f"/namespaces/{name}") or ()]
    for marked in found:
        try:
            job = next(owners_of(view, marked), None)
        except Refusal:  # its kind may not be read, which must not hold up the others
            continue
        if job and _is_due(job, marked):
            yield Requeue(job)


def _is_due(job: WorkloadObject, marked: Json) -> bool:
    return is_active(marked) or asks_for_requeue(job.document)


def _marked(view: View, scope: str) -> Sequence[Json] | None:
    paths = (f"/apis/{KUEUE}/{version}{scope}/workloads" for version in KUEUE_VERSIONS)
    lists = (view.try_list(path, labelSelector=STOPPED_LABEL) for path in paths)
    return next((found for found in lists if found != ()), ())
