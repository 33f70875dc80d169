"""The changes of size and of layout in one pass: mend first, then move, and then take a node."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from models.actions.plans.draining import require_cluster
from models.actions.plans.quotas import PlanQuotas, RestoreQuota, has_our_layouts, quota_objects
from models.actions.plans.repartition import goal_of
from models.actions.plans.stages import applying_plan
from models.actions.regressions import restore_tasks
from models.actions.resize import Resize
from models.actions.room import has_room_to_start
from models.actions.scale_to_zero import in_waves
from models.actions.steps import Step, Subject, Task
from models.actions.unattended.layouts import NodeChoice, Planner
from models.actions.unattended.making_way import WayChoice, going_back
from models.actions.unattended.sizes import choose_sizes
from models.actions.unattended.tasks import (
    DRAIN_DEADLINE,
    FinishNode,
    holds_no_gpu,
    nodes_under_way,
    our_moves,
)
from models.actions.workloads import WorkloadObject
from models.automation import SIZING_ACTIONS, Disruptive
from models.findings import FindingCode
from models.kube.harm import harm_to_pod
from models.outcomes import Phase
from models.plan import KeptWhole, Plan
from models.refusals import Code, Refusal
from models.report import Report
from models.resize.advice import WorkloadRef, from_plan
from models.resize.journal import journal_if_sound
from models.sizes import ModelName
from recommender.formats.render import solver_silenced
from recommender.reconciling.actor import Actor

_LONGER_THAN_A_ROLLOUT = timedelta(minutes=5)  # a pod that waits less may only be waiting for its predecessor
_NO_PLAN = Plan(gpus_before=0, gpus_after=0, nodes=(), mig_parted_config="")


def resizing_action(actor: Actor) -> Disruptive | None:
    """Names the action under which sizes change. `repartition` alone still moves what fits its slices."""
    actions = [action for action in SIZING_ACTIONS if action in actor.policy.actions]
    return next(filter(actor.acts_on, actions), next(iter(actions), None))


class SizesAndNodes:
    def __init__(
        self,
        actor: Actor,
        action: Disruptive,
        report: Report,
        model: ModelName,
        last_changed: Mapping[str, datetime],
    ) -> None:
        self._actor, self._action, self._report, self._last_changed = actor, action, report, last_changed
        view = actor.view
        self._choices = choose_sizes(view, report, model, last_changed)
        self._moved = our_moves(view)
        self._resting = {ref for ref, workload in self._moved.items() if holds_no_gpu(workload)}
        self._planner = Planner(view, report, model, self._resting)
        self._not_shared: dict[tuple[str, ...], KeptWhole] = {}
        self._can_plan = report.cards_in_use is not None
        self._repartitions = "repartition" in actor.policy.actions and view.cluster is not None

    def run(self) -> None:
        actor, choices = self._actor, self._choices
        if actor.policy.undo_regressed:
            actor.advance(self._action, restore_tasks(self._report, ()), at_once=True)
            actor.advance(self._action, map(going_back, self._failing_later()), at_once=True)
        actor.advance(self._action, map(going_back, self._without_a_slice()), at_once=True)
        with solver_silenced():
            new_layouts = self._change_nodes() if self._repartitions else None
            is_only_shown = actor.acts_on(self._action) and not actor.acts_on("repartition")
            plan = new_layouts if new_layouts and not is_only_shown else self._moves_to_spare_slices()
        if self._repartitions and not new_layouts:
            self._keep_quotas(plan)
        moves = self._moves(plan)
        moving = {move.request.workload for move in moves}
        rest = [Resize(each) for ref, each in choices.in_any_case.items() if ref not in moving]
        self._resize(moves, rest if "resize" in actor.policy.actions else ())
        actor.decline([*choices.left.values(), *self._not_moved(plan)])
        if "repartition" in actor.policy.actions:
            require_cluster(actor.view)  # only now, so that the sizes change all the same

    def _failing_later(self) -> Iterator[WorkloadObject]:
        """Yields what we moved, and crash-loops after a good start. No metric shows CUDA out of memory."""
        for entry in self._report.recommendations:
            workload = self._moved.get(WorkloadRef(*entry.key[:3]))
            is_unexplained = entry.has(FindingCode.CRASH_LOOPING) and not entry.has(FindingCode.OOM_KILLED)
            is_restored_anyway = any(change.verdict == "regressed" for change in entry.changes[-1:])
            if workload and entry.current.gpu and is_unexplained and not is_restored_anyway:
                harm = filter(None, map(harm_to_pod, workload.pods))
                yield from [workload] if any(why.code == Code.CRASH_LOOPING for why in harm) else ()

    def _without_a_slice(self) -> Iterator[WorkloadObject]:
        """Yields what we moved and now lacks a slice: for its next start, or for a replica that waits."""
        now = self._actor.view.now
        waiting = {wait.owner for wait in self._report.waiting if now - wait.since >= _LONGER_THAN_A_ROLLOUT}
        for ref, workload in self._moved.items():
            if not has_room_to_start(workload) if ref in self._resting else ref in waiting:
                yield workload

    def _moves(self, plan: Plan) -> list[Resize]:
        """Picks the moves to slices that exist. With no nodes to plan on, the engine alone decides."""
        if not self._can_plan:
            return [Resize(each) for each in (self._choices.running | self._choices.stopped).values()]
        closed = {node.name for node in plan.nodes if node.changed}
        early = {move.key[:3] for move in plan.moves if not closed.issuperset(move.nodes)}
        requests = (each for each in from_plan(plan, self._report) if each.workload in early)
        return [Resize(each, closed_nodes=lambda _: closed) for each in requests]

    def _resize(self, moves: Sequence[Resize], rest: Sequence[Resize]) -> None:
        """Begins the changes that need no plan, and the first wave of moves of which any can begin."""
        actor, (others,) = self._actor, in_waves(rest)
        for wave in in_waves(moves):
            if self._action == "resize":
                actor.advance("resize", [*others, *wave])
                others = []
            else:
                actor.advance("repartition", wave)
            if any(task.subject in actor.went_on for task in wave):
                break
        actor.advance("resize", others)

    def _moves_to_spare_slices(self) -> Plan:
        """Plans for today's layouts. What is stopped gets only the slices that nothing running is to take."""
        for moving in (self._choices.running, self._choices.stopped) if self._can_plan else ():
            wanted = (advice.wanted.gpu for request in moving.values() for advice in request.containers)
            has_a_chance = any(gpu and (self._planner.has_slices or not gpu.profile) for gpu in wanted)
            plan = self._planner.with_todays_layouts(moving) if has_a_chance else _NO_PLAN
            self._not_shared |= {each.key[:3]: each for each in plan.not_shared}
            if plan.moves:
                return plan
        return _NO_PLAN

    def _change_nodes(self) -> Plan | None:
        """Begins the nodes of a plan with a lasting gain, or goes on with those that wait."""
        actor, under_way = self._actor, nodes_under_way(self._actor.view)
        if any(
            work.phase != "waiting" or _title(name) not in self._last_changed
            for name, work in under_way.items()
        ):
            return None
        choice = NodeChoice(self._planner, self._choices.running, self._last_changed)
        plan = choice.best_among(under_way or self._planner.nodes) if self._can_plan else None
        goals = {node.name: goal_of(node) for node in plan.nodes if node.changed} if plan else {}
        ways = WayChoice(self._planner, self._moved.values(), self._last_changed)
        if not plan and (way := ways.best(under_way)):
            actor.advance("repartition", [way], nodes=1)
            would_wait = not actor.acts_on("repartition") and actor.steps[way.subject].phase == Phase.WAITING
            if would_wait or way.name in nodes_under_way(actor.view):
                actor.advance("repartition", map(going_back, way.services))
            return None
        choice.left |= ways.left
        if unwanted := [
            name for name, work in under_way.items() if not work.node or work.node.goal != goals.get(name)
        ]:
            why = Refusal(Code.NO_GAIN, "The layout that it waited for is no longer the one to have.")
            actor.advance("repartition", [FinishNode(name, choice.left.get(name, why)) for name in unwanted])
            return None
        if plan and (closed := actor.closed.get("repartition")):
            plan, choice.left = None, choice.left | dict.fromkeys(goals, closed)
        if plan:
            stages = applying_plan(
                actor.view,
                plan,
                [],
                patch_quotas=True,
                drain_deadline=DRAIN_DEADLINE,
                operator_namespace=actor.policy.operator_namespace,
            )
            # Two drains at once could each count on the same free card.
            nodes = actor.policy.max_nodes if sum(choice.evicting[name] for name in goals) < 2 else 1
            for tasks in stages.tasks:
                actor.advance("repartition", tasks, nodes=nodes)
        else:
            actor.decline(Step.refusing(_subject(name), why) for name, why in choice.left.items())
        return plan

    def _keep_quotas(self, plan: Plan) -> None:
        """Closes the holes of new quotas while any node has our slices, and afterwards puts all back."""
        view = self._actor.view
        tasks: list[Task] = []
        if has_our_layouts(view):
            tasks += PlanQuotas(plan, patch=True).tasks(view, lambda _: None)
            if nodes_under_way(view):  # the queues were fitted to what that node will offer
                tasks = [task for task in tasks if task.subject.kind == "ResourceQuota"]
        elif "repartition" not in self._actor.closed:
            documents = (each for listed in quota_objects(view).values() for each in listed or ())
            tasks += (RestoreQuota(each, "keep") for each in documents if journal_if_sound(each).quota)
        self._actor.advance("repartition", tasks)

    def _not_moved(self, plan: Plan) -> Iterator[Step]:
        planned, is_coming = {move.key[:3] for move in plan.moves}, nodes_under_way(self._actor.view)
        for ref in self._choices.running | self._choices.stopped:
            if kept := self._not_shared.get(ref):
                why = Refusal(kept.code, kept.cause, kept.fix)
            elif any(move.wave and move.key[:3] == ref for move in plan.moves):
                why = Refusal(Code.UNDER_WAY, "It gets its fraction once the moves before it have ended.")
            elif ref in planned or is_coming:
                why = Refusal(Code.UNDER_WAY, "It has no slice yet, and a node is getting a new layout.")
            elif self._repartitions:
                why = Refusal(
                    Code.NOT_OFFERED,
                    "No slice of its size is free, and no node can get one for a lasting gain.",
                )
            else:
                fix = "An admin can add repartition to the policy's actions."
                why = Refusal(Code.NOT_OFFERED, "No slice of its size is free.", fix)
            yield Step.refusing(Subject("resize", *ref), why)


def _subject(node: str) -> Subject:
    return Subject("repartition", None, "Node", node)


def _title(node: str) -> str:
    return _subject(node).title
