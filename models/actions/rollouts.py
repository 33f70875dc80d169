"""Decides the next step of a change of size that is under way: to wait, to finish or to roll back."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta

from models.actions import in_place
from models.actions.new_pods import LINGER, RolloutState, begin_rollout, is_unschedulable
from models.actions.steps import Announce, Evict, Step, Write
from models.actions.workloads import WorkloadObject
from models.kube.disruption import USE_PATCH
from models.kube.gitops import managed_by
from models.kube.harm import harm_to_pod
from models.kube.objects import is_ready
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.resize.edits import Edit, is_applied, overwritten, revert, summary
from models.resize.journal import UndoStep, Work, template_edits

_SETTLE_WITHOUT_PROBE = timedelta(minutes=1)


def was_reverted(workload: WorkloadObject, edits: Iterable[Edit]) -> bool:
    """Tells whether any value that the edits replaced is back in the template."""
    replaced = [edit.reversed() for edit in edits if not edit.equivalent(edit.before, edit.after)]
    back = [edit for edit in replaced if is_applied(workload.kind, workload.document, edit)]
    return any(edit.after is not None for edit in back) or (bool(back) and back == replaced)


class RolloutWatch(RolloutState):
    def next_step(self) -> Step:
        workload, now = self.workload, self.workload.view.now
        if not self.rollout.in_place and was_reverted(workload, self.rollout.edits):
            tool = managed_by(workload.document) or "Something"
            why = Refusal(Code.REVERTED_BY_OTHERS, f"{tool} reverted the change as it rolled out.", USE_PATCH)
            return self._end(Phase.FAILED, "", why, self._event("Reverted", why.cause))
        if step := self._without_others_edits():
            return step
        complete, problem = self.is_complete(), self.problem()
        settled_at = self.last_progress + self._settling_time()
        if not problem and complete and (now >= min(settled_at, self.deadline) or not self.pods):
            return self._success()
        if not problem and now >= self.deadline and self.stuck_pods():
            return self._still_stuck()
        if not problem and now >= self.deadline and not self._writes():
            seconds = (self.work.deadline - self.work.since).total_seconds()
            cause = f"It timed out after {seconds:g} s without progress, waiting for {self.awaited()}."
            problem = Refusal(Code.TIMED_OUT, cause)
        if problem:
            return self._failure(problem) if self.goes_back else self._roll_back(problem)
        return self._waiting("its new pods to stay healthy" if complete else self.awaited())

    def _settling_time(self) -> timedelta:
        """Tells how long ready pods are watched. A container with no probe is ready before it has loaded."""
        settle = timedelta() if self.goes_back else self.workload.view.options.settle
        edited, kind = {edit.container for edit in self.rollout.edits}, self.workload.view.kinds["Pod"]
        specs = (each.spec for pod in self.new_pods for each in kind.containers(pod) if each.name in edited)
        unprobed = not all("readinessProbe" in spec or "startupProbe" in spec for spec in specs)
        return max(settle, _SETTLE_WITHOUT_PROBE) if settle and unprobed else settle

    def _without_others_edits(self) -> Step | None:
        """Watches only the values that are still ours, where someone has set others in the meantime."""
        workload, edits = self.workload, self.rollout.edits
        if self.rollout.in_place or not (theirs := overwritten(workload.kind, workload.document, edits)):
            return None
        changed = ", ".join(dict.fromkeys(edit.resource for edit in edits if edit.group in theirs))
        cause = f"Someone has set its {changed} in the meantime, and that stays."
        if not (ours := tuple(edit for edit in edits if edit.group not in theirs)):
            return self._end(Phase.CANCELLED, "", Refusal(Code.CONFLICT, cause))
        step = replace(self, rollout=self.rollout.model_copy(update={"edits": ours})).next_step()
        return step.updated(notes=(*step.notes, cause))

    def _writes(self) -> list[Write]:
        """Returns what the pods need from us now: the next resize in place, or the end of a stuck pod."""
        if not self.rollout.in_place:
            return [Evict(pod, optional=True, or_delete=bool(harm_to_pod(pod))) for pod in self.stuck_pods()]
        left = self.left_to_resize()
        if restarting := [
            (pod, edits) for pod, edits in left if in_place.restarts(pod, edits) and is_ready(pod)
        ]:
            # One container restarts at a time, once the last is back and the disruption budgets allow it.
            pending = [pod for pod, _ in left]
            waits = not all(self.runs_resized(pod) for pod in self.pods if pod not in pending)
            if self.work.phase != "reverting":
                objections = self.workload.situation([restarting[0][0]]).objections("restart", 1)
                waits = waits or any(why.code == Code.DISRUPTION_BUDGET for why in objections)
            left = [each for each in left if each not in restarting] + ([] if waits else restarting[:1])
        return [in_place.resize(self.workload.view.kinds["Pod"], pod, edits) for pod, edits in left]

    def _waiting(self, waits_for: str) -> Step:
        work, writes, poll_until = self.work, self._writes(), self.deadline
        # A pod whose readiness flaps must not keep a command waiting for ever.
        poll_until = min(poll_until, work.since + (work.deadline - work.since) * (len(self.pods) + 2))
        if work.action == "undo" and any(map(is_unschedulable, self.new_pods)):
            poll_until = min(poll_until, self.last_progress + LINGER)
        if self.rollout.in_place and writes:  # each pod gets the whole time, however late its turn comes
            work = self._renewed()
            writes = [*writes, *self.workload.save(self.workload.journal.updated(work=work))]
        elif not self.goes_back:  # a run that was killed may not have said so
            writes = [*writes, *announcement(self.workload, self.workload.journal.steps)]
        return Step(
            self.workload.subject(work.action),
            Phase(work.phase),
            writes=writes,
            waits_for=waits_for,
            poll_until=max(poll_until, work.deadline) if work is not self.work else poll_until,
            more_writes=self.rollout.in_place and bool(self.left_to_resize()),
            may_need_a_person=bool(self.stuck_pods()),
        )

    def _renewed(self) -> Work:
        now = self.workload.view.now
        return self.work.model_copy(
            update={"since": now, "deadline": now + (self.work.deadline - self.work.since)}
        )

    def _still_stuck(self) -> Step:
        """Fails without closing the journal, so that a later run tries again to replace the pods."""
        workload, subject = self.workload, self.workload.subject(self.work.action)
        # Only a command that has watched until now knows that it has tried.
        if workload.view.options.policy.actions or workload.view.now >= self.deadline + LINGER:
            return Step(
                subject,
                Phase(self.work.phase),
                writes=workload.save(workload.journal.updated(work=self._renewed())),
            )
        why = Refusal(
            Code.TIMED_OUT,
            f"Its old sizes are back in its template, but it timed out waiting for {self.awaited()}.",
            "A disruption budget, or this account's rights, kept that pod in place.",
        )
        return Step(subject, Phase.FAILED, reason=why)

    def _event(self, reason: str, message: str) -> Announce:
        return Announce(self.workload.document, reason, message, self.work.since)

    def _end(self, phase: Phase, message: str, why: Refusal | None = None, *events: Write) -> Step:
        journal = self.workload.journal.updated(work=None)
        if phase == Phase.DONE and self.work.action == "resize":
            journal = journal.without_failure("resize")
        writes, subject = [*events, *self.workload.save(journal)], self.workload.subject(self.work.action)
        return Step(subject, phase, message, writes, why)

    def _success(self) -> Step:
        if self.work.phase == "reverting":
            why = self._why_rolled_back()
            message = "Rolled back: it runs with its old sizes again."
            return self._end(Phase.REVERTED, message, why, self._event("RolledBack", why.cause))
        if self.work.action == "undo":
            return self._end(Phase.DONE, "Undone: its pods are ready." if self.pods else "Undone.")
        ready = "Its pods have the new sizes." if self.rollout.in_place else "Its new pods are ready."
        message = ready if self.pods else "It has no pod now."
        return self._end(Phase.DONE, message, None, *announcement(self.workload, self.workload.journal.steps))

    def _why_rolled_back(self) -> Refusal:
        failure = self.workload.journal.failures.get("resize")
        return failure.reason if failure else Refusal(Code.ERROR, "It did not hold.")

    def _failure(self, problem: Refusal) -> Step:
        """Ends a rollback or an undo whose pods do not come up either. Nothing is left to go back to."""
        fix = "See `kubectl describe` for its pods."
        if self.work.action == "undo":
            return self._end(Phase.FAILED, "Its old values are back.", replace(problem, fix=fix))
        why = self._why_rolled_back()
        message = f"Rolled back, but it is not healthy with its old sizes either. {problem.cause}"
        return self._end(Phase.REVERTED, message, replace(why, fix=fix), self._event("RolledBack", why.cause))

    def _roll_back(self, why: Refusal) -> Step:
        """Takes back the last step, and remembers why in the same request."""
        workload, journal = self.workload, self.workload.journal
        after = copy.deepcopy(workload.document)
        made = template_edits(journal.steps[-1:])
        theirs = overwritten(workload.kind, after, made)
        ours = [edit for edit in made if edit.group not in theirs]
        revert(workload.kind, after, ours)
        back = [edit.reversed() for edit in (self.rollout.edits if self.rollout.in_place else ours)]
        work = begin_rollout(
            workload, "resize", back, in_place=self.rollout.in_place, by_plan=self.rollout.by_plan
        ).model_copy(update={"phase": "reverting"})
        journal = journal.with_failure("resize", why, work.since, edits=self.rollout.edits)
        return Step(
            workload.subject("resize"),
            Phase.REVERTING,
            f"Rolling back. {why.cause}",
            [
                *announcement(workload, journal.steps),
                *workload.save(journal.updated(steps=journal.steps[:-1], work=work), after, insist=True),
            ],
            why,
            waits_for="its old pods",
            poll_until=work.deadline,
            more_writes=True,
        )


def announcement(workload: WorkloadObject, steps: Sequence[UndoStep]) -> list[Write]:
    """Makes the Event of the last change of size. It goes by the step's time, so every run makes the same."""
    return [
        Announce(
            workload.document,
            "Rightsized",
            f"{summary(step.edits)}. To undo: {workload.undo_command}",
            step.at,
        )
        for step in steps[-1:]
    ]
