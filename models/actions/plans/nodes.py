"""Takes a node through a change of layout: cordon, drain, label, see the new devices, uncordon.

Each write to the node carries the journal of how far this has got, so any run can finish it or take it back.
The cordon keeps all new pods off: no taint selects GPU pods alone, and stopping the node's device plugin
would put the running work at risk.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

from models.actions.new_pods import LINGER
from models.actions.plans.draining import (
    LATER,
    REBOOT,
    Drain,
    drain_of,
    eviction_of,
    is_replaced,
    moving_off,
    next_to_go,
)
from models.actions.plans.operator import Installation
from models.actions.steps import Announce, Evict, Step, Subject, Write, journalled
from models.actions.view import View, require_names
from models.devices.nvidia import CONFIG_LABEL, STATE_LABEL
from models.kube.nodes import Node, read_node
from models.kube.objects import condition, controller_of, pod_name, time_at, uid_of
from models.outcomes import Action, Phase
from models.plan import WAITING_LABEL
from models.refusals import Code, Refusal
from models.resize.journal import Journal, LayoutRecord, NodeLayout, Repartition, Work, read_journal
from models.values import Json, put
from models.wording import moment

STAYS_CORDONED = "The node stays cordoned until a later run of `apply --plan` or `undo --plan` finishes this."

_CORDON = ("spec", "unschedulable")
_LABELS = ("metadata", "labels")


@dataclass(frozen=True)
class LiveNode:
    view: View
    document: Json

    @classmethod
    def find(cls, view: View, name: str) -> "LiveNode":
        require_names(name)
        if (document := view.find(f"/api/v1/nodes/{name}")) is None:
            raise Refusal(Code.GONE, "It no longer exists.", "Make a new report and plan.")
        return cls(view, document)

    @cached_property
    def node(self) -> Node:
        return read_node(self.document)

    @cached_property
    def journal(self) -> Journal:
        return read_journal(self.document)

    def subject(self, action: Action) -> Subject:
        return Subject(action, None, "Node", self.node.name)

    def save(
        self, journal: Journal, labels: dict[str, str | None] | None = None, cordon: bool | None = None
    ) -> Write:
        """Makes the one write that sets the journal, these labels and, unless it is None, the cordon."""
        after = copy.deepcopy(self.document)
        for key, value in (labels or {}).items():
            put(after, (*_LABELS, key), value)
        if cordon is not None:
            put(after, _CORDON, cordon or None)
        return journalled(f"/api/v1/nodes/{self.node.name}", self.document, journal, after)

    def require_ready(self) -> None:
        if condition(self.document, "Ready").get("status", "True") != "True":
            raise Refusal(Code.CANNOT_REPARTITION, "It is not Ready, so it is skipped.", LATER)
        if (state := self.node.labels.get(STATE_LABEL)) in ("pending", "rebooting"):
            raise Refusal(
                Code.CANNOT_REPARTITION, f"Its MIG manager is at work ({state}), so it is skipped.", LATER
            )

    def begin_drain(self, action: Action, goal: NodeLayout, drain: Drain) -> Step:
        """Cordons the node so that its pods can go, or ends its wait if it is cordoned already."""
        work = self._new_work(action, goal, "draining", self.view.options.patience)
        work = work.model_copy(update={"pods": min(len(drain.to_evict), 1)})
        now = NodeLayout.of(self.node, goal.labels)
        return Step(
            self.subject(action),
            Phase.DRAINING,
            writes=[self.save(self._journal_with(work), {WAITING_LABEL: None}, cordon=True)],
            diff=[
                f"{sign}   {CONFIG_LABEL}: {each.name} ({each.describe()})"
                for sign, each in (("-", now), ("+", goal))
            ],
            notes=[f"{REBOOT} So pods with no GPU leave too."] * drain.may_reboot
            + [f"Pod {pod_name(pod)} must leave it." for pod in drain.to_evict],
            checks=[Evict(pod) for pod in drain.to_evict],
            held_by=drain.held_by,
            starts="node",
            pods=work.pods,
            waits_for="its GPUs to be free",
            poll_until=work.deadline,
            more_writes=True,
        )

    def begin_wait(self, action: Action, goal: NodeLayout, longest: timedelta, waits_for: str) -> Step:
        """Cordons the node, and leaves it so for a later step or a later run."""
        work = self._new_work(action, goal, "waiting", longest)
        labels: dict[str, str | None] = {} if self.node.unschedulable else {WAITING_LABEL: "true"}
        message = (
            f"It is cordoned for layout {goal.name}. A run after {moment(work.deadline)} UTC uncordons it."
        )
        writes = [self.save(self._journal_with(work), labels, cordon=True)]
        return Step(self.subject(action), Phase.WAITING, message, writes, waits_for=waits_for)

    def _new_work(self, action: Action, goal: NodeLayout, phase: Any, longest: timedelta) -> Work:
        earlier, node, now = self.journal.work, self.node, self.view.now
        change = Repartition(
            origin=NodeLayout.of(node, goal.labels),
            goal=goal,
            was_cordoned=earlier.node.was_cordoned if earlier and earlier.node else node.unschedulable,
            old_state=node.labels.get(STATE_LABEL),
        )
        return Work(action=action, phase=phase, since=now, deadline=now + longest, node=change)

    def _journal_with(self, work: Work) -> Journal:
        """A layout that someone else has set since our last change is the one that undo returns to."""
        assert work.node is not None
        record, original = self.journal.layout, work.node.origin
        if record and record.current.labels_match(self.node):
            original = record.original.model_copy(update={"labels": original.labels | record.original.labels})
        layout = LayoutRecord(at=self.view.now, original=original, current=work.node.origin)
        return self.journal.updated(layout=layout, work=work)


@dataclass(frozen=True)
class NodeChange:
    """A change of layout that has begun."""

    live: LiveNode
    work: Work
    change: Repartition

    @classmethod
    def of(cls, live: LiveNode) -> "NodeChange | None":
        work = live.journal.work
        return cls(live, work, work.node) if work and work.node else None

    @property
    def is_overdue(self) -> bool:
        return self.live.view.now >= self.work.deadline

    def advance(self, installation: Installation | None = None, held_by: Refusal | None = None) -> Step:
        """Makes the next step of a node that is past its wait."""
        if self.work.phase == "draining":
            return self._drain(installation, held_by)
        layout = self.change.goal if self.work.phase == "verifying" else self.change.origin
        node = self.live.node
        state, waits_for = node.labels.get(STATE_LABEL), f"the MIG manager to make {layout.name}"
        if node.labels.get(CONFIG_LABEL) != layout.name:
            why = Refusal(Code.REVERTED_BY_OTHERS, f"Something changed the label {CONFIG_LABEL} meanwhile.")
        elif state == "failed":
            why = Refusal(
                Code.MIG_MANAGER_FAILED, f"The MIG manager failed to make the layout {layout.name}."
            )
        elif state == "success" and layout.offered_by(node):
            return self._done() if self.work.phase == "verifying" else self._restored()
        elif not self.is_overdue:
            return self._step(waits_for)
        elif state and state != self.change.seen_state:  # it has moved on, and gets the whole time again
            return self._next(self.work.phase, waits_for, {}, seen_state=state)
        elif state == "rebooting":  # another label would only reboot it once more
            why = Refusal(Code.TIMED_OUT, "It has not come back from its reboot in time.", STAYS_CORDONED)
            return Step(self.live.subject(self.work.action), Phase.FAILED, reason=why)
        else:
            seen = f"reports {state}" if state else "has not answered"
            offers = f", but the node offers {NodeLayout.of(node).describe()}" if state == "success" else ""
            why = Refusal(Code.TIMED_OUT, f"It timed out: the MIG manager {seen}{offers}.")
        return self._relabel_back(why) if self.work.phase == "verifying" else self._restored(why)

    def leave_or_finish(self) -> Step:
        """Makes the next step where the change is another plan's: only what cannot be left is finished."""
        if self.work.phase == "waiting" and self.live.node.unschedulable and not self.is_overdue:
            return Step.unchanged(self.live.subject(self.work.action), "It waits, for another plan.")
        if self.work.phase == "waiting":
            return self.end_wait()
        if self.work.phase == "draining":
            return self.uncordon(Refusal(Code.NOTHING_TO_DO, "An interrupted change was taken back."))
        return self.advance()

    def make_way(self, why_it_stops_waiting: str) -> Step:
        """Makes the next step where the node is wanted for another change, so that a wait ends at once."""
        if self.work.phase == "waiting":
            step = self.uncordon(Refusal(Code.NOTHING_TO_DO, why_it_stops_waiting))
        else:
            step = self.leave_or_finish()
        return step.updated(clears_the_way=True)

    def end_wait(self) -> Step:
        """Gives back a node that has waited in vain, and notes the batch pods that it waited for."""
        try:
            batch = drain_of(self.live.view, self.live.node.name, self.change.goal).batch
        except Refusal:
            batch = []
        why = (
            batch_work_running(batch)
            if batch
            else Refusal(Code.TIMED_OUT, "It could not be drained in time.")
        )
        journal = self.live.journal
        if batch:
            journal = journal.with_failure(
                self.work.action, why, self.live.view.now, outlasted_by=tuple(map(uid_of, batch))
            )
        return self._finish(
            Phase.CANCELLED, "The wait is over, so it is given back.", "WaitGivenUp", why, journal
        )

    def uncordon(self, why: Refusal) -> Step:
        """Uncordons a node whose layout has not been touched."""
        return self._finish(
            Phase.CANCELLED, "It is given back, with its layout as it was.", "LayoutRestored", why
        )

    def _drain(self, installation: Installation | None, held_by: Refusal | None) -> Step:
        """Evicts the next pods, and checks room each time: the scheduler may not choose as we did."""
        view, node, evicting = self.live.view, self.live.node, self.change.evicting
        if not node.unschedulable:
            return self.uncordon(
                Refusal(Code.REVERTED_BY_OTHERS, "Someone uncordoned it while it was drained.")
            )
        try:
            drain = drain_of(view, node.name, self.change.goal)
        except Refusal as refusal:
            return self.uncordon(refusal)
        if drain.batch or (held_by and not held_by.clears_soon):
            return self.uncordon(held_by or batch_work_running(drain.batch))
        retries = evicting is not None and evicting.pod in map(uid_of, drain.to_evict)
        if installation and not installation.is_mounted_on(view, node.name):
            waits_for = f"its MIG manager to restart with the ConfigMap {installation.name}"
            if self.is_overdue and (last := installation.last_restart(view)) and last > self.work.since:
                return self._next("draining", waits_for, {})  # the managers of other nodes are restarting
            return self._wait_or_give_up(waits_for)
        staying = set(map(uid_of, drain.to_evict))
        gone = (each for each in (evicting, *self.change.evicting_too) if each and each.pod not in staying)
        if not all(is_replaced(view, each) for each in gone):
            return self._wait_or_give_up("the successor of the pod that was evicted to be ready")
        if why := held_by or drain.held_by:
            return (
                self._wait_or_give_up(f"this to pass: {why.cause.rstrip('.')}")
                if why.clears_soon
                else self.uncordon(why)
            )
        # A run that was watching gives up at the deadline. Any later, it was killed before it could evict.
        if evicting and retries and view.now < self.work.deadline + LINGER:
            pod = next(pod for pod in drain.to_evict if uid_of(pod) == evicting.pod)
            return self._wait_or_give_up(
                f"a disruption budget to let pod {pod_name(pod)} go", moving_off(view, pod)
            )
        if drain.to_evict:
            pods = next_to_go(view, drain.to_evict)
            first, *others = (eviction_of(view, pod) for pod in pods)
            step = replace(self, work=self.work.model_copy(update={"pods": len(pods)}))._next(
                "draining", f"pod {pod_name(pods[0])} to move", {}, evicting=first, evicting_too=tuple(others)
            )
            return step.updated(writes=[*step.writes, *(moving_off(view, pod) for pod in pods)])
        if drain.leaving:
            return self._wait_or_give_up(f"pod {pod_name(drain.leaving[0])} to stop")
        goal = self.change.goal
        return self._next(
            "verifying",
            f"the MIG manager to make {goal.name}",
            _labels_for(goal, None),
            evicting=None,
            evicting_too=(),
        )

    def _step(self, waits_for: str, *writes: Write) -> Step:
        subject, phase = self.live.subject(self.work.action), Phase(self.work.phase)
        return Step(
            subject,
            phase,
            writes=writes,
            waits_for=waits_for,
            poll_until=self.work.deadline,
            more_writes=True,
        )

    def _wait_or_give_up(self, waits_for: str, *writes: Write) -> Step:
        if not self.is_overdue:
            return self._step(waits_for, *writes)
        why = Refusal(Code.TIMED_OUT, f"It timed out waiting for {waits_for}.")
        return self._finish(
            Phase.REVERTED, "The node was restored.", "LayoutRestored", why, self._failed(why)
        )

    def _next(
        self,
        phase: str,
        waits_for: str,
        labels: dict[str, str | None],
        journal: Journal | None = None,
        **change: Any,
    ) -> Step:
        """Moves the journal on, with a new deadline, in the same write as the labels."""
        now, moved = self.live.view.now, self.change.model_copy(update=change)
        fields = {
            "phase": phase,
            "since": now,
            "deadline": now + self.live.view.options.patience,
            "node": moved,
        }
        work = self.work.model_copy(update=fields | {"pods": self.work.pods if phase == "draining" else 0})
        write = self.live.save((journal or self.live.journal).updated(work=work), labels)
        return NodeChange(self.live, work, moved)._step(waits_for, write)

    def _failed(self, why: Refusal) -> Journal:
        return self.live.journal.with_failure(self.work.action, why, self.live.view.now)

    def _relabel_back(self, why: Refusal) -> Step:
        # A manager that never answered has changed nothing, and will not answer this either.
        state = None if STATE_LABEL in self.live.node.labels else self.change.old_state
        labels = _labels_for(self.change.origin, state)
        step = self._next("reverting", "its old layout", labels, self._failed(why), seen_state=state)
        return step.updated(message=f"Restoring its old layout. {why.cause}", reason=why)

    def _restored(self, doubt: Refusal | None = None) -> Step:
        failure = self.live.journal.failures.get(self.work.action)
        why = failure.reason if failure else Refusal(Code.MIG_MANAGER_FAILED, "The new layout was not made.")
        if doubt and not self.change.origin.offered_by(self.live.node):
            cause = f"{why.cause} With its old layout too: {doubt.cause}"
            failed = replace(why, cause=cause, fix=f"See the MIG manager's log. {STAYS_CORDONED}")
            return Step(self.live.subject(self.work.action), Phase.FAILED, reason=failed)
        message = "The node was restored."
        if doubt:
            message += (
                " It offers its old GPUs, but the MIG manager has not confirmed that layout: see its log."
            )
        return self._finish(Phase.REVERTED, message, "LayoutRestored", why)

    def _done(self) -> Step:
        journal = self.live.journal.without_failure(self.work.action)
        if self.work.action == "undo":  # even after an overwrite, there is nothing more to return to
            return self._finish(Phase.DONE, "Restored.", "LayoutChanged", None, Journal())
        return self._finish(
            Phase.DONE, "Repartitioned. To undo: recommend undo --plan --yes", "LayoutChanged", None, journal
        )

    def _finish(
        self, phase: Phase, message: str, reason: str, why: Refusal | None, journal: Journal | None = None
    ) -> Step:
        """Ends the change: the cordon goes, unless the node had one before."""
        live, journal = self.live, journal or self.live.journal
        layout = self.change.goal if phase == Phase.DONE else self.change.origin
        record = journal.layout
        if record:
            at_origin = layout.labels.items() <= record.original.labels.items()
            record = None if at_origin else record.model_copy(update={"current": layout})
        labels = {} if self.work.phase in ("waiting", "draining") else layout.labels
        write = live.save(
            journal.updated(layout=record, work=None),
            labels | {WAITING_LABEL: None},
            cordon=None if self.change.was_cordoned else False,
        )
        text = why.cause if why else f"MIG layout {layout.name}: {layout.describe()}."
        said = Announce(live.document, reason, text, self.work.since)
        return Step(live.subject(self.work.action), phase, message, [said, write], why)


def _labels_for(layout: NodeLayout, state: str | None) -> dict[str, str | None]:
    """The last `success` lingers after a new label. It goes in the same write, so any later one is fresh."""
    return layout.labels | {CONFIG_LABEL: layout.name, STATE_LABEL: state}


def batch_work_running(pods: Sequence[Json]) -> Refusal:
    cause = f"It runs a training job (pod {pod_name(pods[0])}), which is never evicted."
    return Refusal(Code.BATCH_WORK, cause, LATER)


def describe_batch(pods: Sequence[Json]) -> str:
    """Names the batch pods that a node waits for, each with its owner and its start."""
    texts = []
    for pod in pods:
        owner, started = controller_of(pod), time_at(pod, "status", "startTime")
        text = f"pod {pod_name(pod)}" + (f" of {owner['kind']} {owner['name']}" if owner else "")
        texts.append(text + (f", running since {moment(started)}" if started else ""))
    return "; ".join(texts)
