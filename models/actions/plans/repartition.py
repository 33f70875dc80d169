"""Decides whether a node begins to change: to a plan's layout, or back to the one that it had."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta

from models.actions.effects import under_way
from models.actions.plans.draining import Drain, drain_of
from models.actions.plans.nodes import LiveNode, NodeChange, batch_work_running, describe_batch
from models.actions.plans.operator import Installation
from models.actions.steps import Announce, Step, Subject, Task
from models.actions.undo import OnConflict, keeps_theirs
from models.actions.view import View
from models.devices.nvidia import CONFIG_LABEL, STATE_LABEL, WHOLE_GPU
from models.kube.objects import time_at, uid_of
from models.outcomes import Phase
from models.plan import WHOLE, NodePlan, devices_of
from models.refusals import Code, Refusal
from models.resize.journal import Journal, NodeLayout, journal_if_sound
from models.wording import listed

_FAILED_NODES = 2


def goal_of(node: NodePlan) -> NodeLayout:
    return NodeLayout(labels=dict(node.labels), offers=devices_of(node.gpus))


@dataclass(frozen=True)
class RepartitionNode:
    """The task of giving one node the layout that a plan has for it."""

    planned: NodePlan
    installation: Installation
    open_quotas: Callable[[View], Refusal | None]
    drain_deadline: timedelta
    """How long it may stay cordoned for its batch work to end. With zero it is skipped."""
    in_unknown_use: Collection[str] = ()
    """The nodes on which the report saw a busy GPU that no pod was named for."""
    required: bool = True

    @property
    def subject(self) -> Subject:
        return Subject("repartition", None, "Node", self.planned.name)

    def decide(self, view: View) -> Step:
        live, missing = LiveNode.find(view, self.planned.name), self.installation.missing(view)
        change = NodeChange.of(live)
        if change and change.change.goal != goal_of(self.planned):
            return change.make_way("It waited for another plan.")
        if change and change.work.phase != "waiting":
            return change.advance(self.installation, self.open_quotas(view) or missing)
        try:
            step = self.first_step(view)
            if step.phase == Phase.DRAINING:
                self.installation.require_restart_to_come(view, self.planned.name)
        except Refusal as refusal:
            if change:
                return change.uncordon(refusal)
            # A move may yet take the pod in question off the node.
            return Step.refusing(self.subject, refusal).held(refusal)
        if step.phase == Phase.DRAINING:
            step = step.updated(held_by=step.held_by or missing)
        cannot_go_on = step.held_by or step.phase == Phase.WAITING
        # Someone who uncordons a waiting node wants it back now. Work that ended late still frees the node.
        if change and (not live.node.unschedulable or (change.is_overdue and cannot_go_on)):
            return change.end_wait()
        return step

    def first_step(self, view: View, without: Collection[str] = ()) -> Step:
        """Makes the step that begins a drain or a wait, as if the operator had the layouts."""
        live, goal = LiveNode.find(view, self.planned.name), goal_of(self.planned)
        self._require_as_planned(live, goal)
        drain, failure = (
            drain_of(view, live.node.name, goal, without),
            live.journal.failures.get("repartition"),
        )
        if failure and not failure.outlasted_by:
            view.refuse(*failure.back_off(view.now))
        if drain.to_evict:
            view.refuse(_repeated_failure(view))
        held_by = _others_under_way(view) or drain.held_by or self.open_quotas(view)
        if not drain.batch:
            return live.begin_drain("repartition", goal, drain).updated(held_by=held_by)
        waits_for = describe_batch(drain.batch)
        if live.journal.work:
            return Step(self.subject, Phase.WAITING, waits_for=waits_for, starts="node")
        running = batch_work_running(drain.batch)
        if failure and set(failure.outlasted_by) & set(map(uid_of, drain.batch)):
            fix = "It outlasted an earlier wait, so the node stays in service. Run this again after it."
            raise Refusal(running.code, running.cause, fix)
        if not self.drain_deadline:
            raise running
        began = min(time_at(pod, "status", "startTime") or view.now for pod in drain.batch)
        if min(view.now - began, timedelta(hours=self.planned.wait_hours)) > self.drain_deadline:
            fix = "It is unlikely to end within --drain-deadline, so the node stays in service."
            raise Refusal(running.code, running.cause, fix)
        step = live.begin_wait("repartition", goal, self.drain_deadline, waits_for)
        said = Announce(live.document, "WaitingForBatchWork", step.message, view.now)
        return step.updated(writes=[*step.writes, said], held_by=held_by, starts="node")

    def why_stuck(self, view: View, moving: Collection[str], layouts: Task) -> Refusal | None:
        """Says what would keep it from its layout even with the quotas changed and these pods moved."""
        try:
            change = NodeChange.of(LiveNode.find(view, self.planned.name))
            if change and change.work.phase != "waiting":
                return None
            held_by = self.first_step(view, moving).held_by
            layouts.decide(view)  # this raises where the operator cannot be given them
        except Refusal as refusal:
            return None if refusal.code == Code.NOTHING_TO_DO else refusal
        lacks_room = held_by and held_by.code == Code.NO_ROOM and not (held_by.clears_soon or moving)
        return held_by if lacks_room else None

    def _require_as_planned(self, live: LiveNode, goal: NodeLayout) -> None:
        node, planned, layouts = live.node, self.planned, self.installation.layouts
        now = NodeLayout.of(node, goal.labels)
        if goal.labels.get(CONFIG_LABEL) not in layouts:
            cause = "The plan gives it no layout for NVIDIA's MIG manager."
            raise Refusal(Code.CANNOT_REPARTITION, cause, "Follow the plan's steps.")
        if goal.labels_match(node) and goal.offered_by(node):
            raise Refusal(Code.NOTHING_TO_DO, f"It has the layout {goal.name}.")
        live.require_ready()
        before = NodeLayout(offers=devices_of(planned.gpus_before))
        if goal.name == now.name or (planned.gpus_before and not before.offered_by(node)):
            cause = f"It changed since the plan: it is labelled {now.name} and offers {now.describe()}."
            raise Refusal(Code.CHANGED_SINCE_REPORT, cause, "Make a new report and plan.")
        if now.name not in layouts or (now.offers.keys() - {WHOLE} and CONFIG_LABEL not in node.labels):
            raise Refusal(
                Code.CANNOT_REPARTITION,
                f"No ConfigMap defines its present layout ({now.describe()}), so it could not be restored.",
                f"Define that layout in the operator's ConfigMap, and name it in the label {CONFIG_LABEL}.",
            )
        if node.name in self.in_unknown_use:
            cause = "The report saw one of its GPUs busy with no pod named, so it is skipped."
            raise Refusal(Code.UNREQUESTED_GPU, cause, "Find out what uses it, and make a new report.")


@dataclass(frozen=True)
class RestoreNode:
    """The task of giving one node back the layout that it had before our first change."""

    name: str
    on_conflict: OnConflict
    patient: bool
    """Other steps of this run may yet make room for its pods."""
    required: bool = True

    @property
    def subject(self) -> Subject:
        return Subject("undo", None, "Node", self.name)

    def decide(self, view: View) -> Step:
        live = LiveNode.find(view, self.name)
        change, record = NodeChange.of(live), live.journal.layout
        if change and change.work.action != "undo":
            return change.make_way("It no longer waits.")
        if change and change.work.phase != "waiting":
            return change.advance()
        if record is None or (change is None and record.current == record.original):
            if live.journal == Journal():
                return Step.unchanged(self.subject, "Nothing to undo.")
            return Step(self.subject, Phase.DONE, "Its failed change is forgotten.", [live.save(Journal())])
        label = live.node.labels.get(CONFIG_LABEL)
        if not record.current.labels_match(live.node) and keeps_theirs(
            self.on_conflict, f"set {CONFIG_LABEL} to {label}"
        ):
            return Step(self.subject, Phase.DONE, f"It keeps the layout {label}.", [live.save(Journal())])
        goal = change.change.goal if change else record.original
        try:
            live.require_ready()
            drain = self._drain(view, goal)
        except Refusal as refusal:
            if change:
                return change.uncordon(refusal)
            raise
        step = live.begin_drain("undo", goal, drain)
        return step.updated(held_by=_others_under_way(view) or step.held_by)

    def _drain(self, view: View, goal: NodeLayout) -> Drain:
        drain = drain_of(view, self.name, goal)
        if drain.batch:
            raise batch_work_running(drain.batch)
        if drain.held_by and not self.patient:
            raise drain.held_by
        return drain


@dataclass(frozen=True)
class _UndoOnNode:
    name: str
    required: bool = True

    @property
    def subject(self) -> Subject:
        return Subject("undo", None, "Node", self.name)


class FenceNode(_UndoOnNode):
    """The task of cordoning a node that is to be restored, so that no workload moves back onto it.

    A pod that took one of its whole cards would be evicted again. Under the `single` strategy, one that asks
    for a whole card would take any free slice for one.
    """

    def decide(self, view: View) -> Step:
        live = LiveNode.find(view, self.name)
        record, change = live.journal.layout, NodeChange.of(live)
        if change and change.work.phase != "waiting":  # what an interrupted run left cordoned holds GPUs back
            step = change.advance() if change.work.action == "undo" else change.leave_or_finish()
            return step.updated(clears_the_way=change.work.action != "undo")
        if change or not (
            record and live.node.gpus.get(WHOLE_GPU) and record.current.labels_match(live.node)
        ):
            return Step.unchanged(self.subject, "Nothing to undo.")
        step = live.begin_wait("undo", record.original, view.options.patience, "its workloads to move back")
        return step.updated(clears_the_way=True)


class UnfenceNode(_UndoOnNode):
    """The task of opening a fenced node's whole cards again, where the way back has no other room."""

    def decide(self, view: View) -> Step:
        change = NodeChange.of(LiveNode.find(view, self.name))
        if change is None or change.work.phase != "waiting" or change.live.node.single_profile:
            return Step.unchanged(self.subject, "Nothing to undo.")
        return change.make_way("It cannot be restored yet, and its whole cards may be needed meanwhile.")


@dataclass(frozen=True)
class TidyNode:
    """The task of seeing that no cordon of another plan, or of a stale one, outlives its deadline."""

    name: str
    required: bool = False

    @property
    def subject(self) -> Subject:
        return Subject("repartition", None, "Node", self.name)

    def decide(self, view: View) -> Step:
        change = NodeChange.of(LiveNode.find(view, self.name))
        return change.leave_or_finish() if change else Step.unchanged(self.subject, "Nothing is under way.")


def _repeated_failure(view: View) -> Refusal | None:
    """Keeps a broken MIG manager or layout from having every node drained in turn. One may be bad luck."""
    failures = (
        (node["metadata"]["name"], journal_if_sound(node).failures.get("repartition"))
        for node in view.core("nodes") or ()
    )
    failed = [name for name, last in failures if last and not last.outlasted_by and view.now < last.retry_at]
    if len(failed) < _FAILED_NODES:
        return None
    cause = f"No more pods are evicted, since the last change failed on each of {listed(failed)}."
    return Refusal(Code.BACKING_OFF, cause, "See the MIG manager's log there.")


def _others_under_way(view: View) -> Refusal | None:
    """Holds a node back while another reboots, or a move may yet empty it or be rolled back onto it."""
    for node in view.nodes or ():
        if node.labels.get(STATE_LABEL) == "rebooting":
            cause = f"It waits for node {node.name} to come back from its reboot."
            return Refusal(Code.UNDER_WAY, cause, "Run the command again.", clears_soon=True)
    for workload, work in under_way(view):
        if work.rollout and work.rollout.by_plan:
            cause = f"It waits for {workload.subject(work.action).title} to finish its move."
            return Refusal(Code.UNDER_WAY, cause, "Run the command again.", clears_soon=True)
    return None
