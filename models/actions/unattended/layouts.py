"""Chooses the plan of one pass: moves onto the slices that exist and, for a lasting gain, other layouts.

The plan counts only on what the engine will do by itself, and is made anew in each pass. A node that has
begun to change goes on by its own journal, and no other is chosen until it has finished.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import cached_property

from models.actions.plans.draining import drain_of, require_cluster
from models.actions.plans.nodes import LiveNode
from models.actions.plans.repartition import RepartitionNode, goal_of
from models.actions.plans.stages import installation_for
from models.actions.steps import Subject
from models.actions.unattended.evictions import Evictions
from models.actions.unattended.tasks import DRAIN_DEADLINE
from models.actions.view import View
from models.capacity.cards import cards_of
from models.capacity.layouts import WHOLE_CARD
from models.errors import RightsizerError
from models.kube.nodes import Node
from models.kube.waits import Waiting
from models.plan import DRAIN_HOURS, WHOLE, NodePlan, Plan, devices_of
from models.planning.fitting import Spare
from models.planning.planner import make_plan
from models.refusals import Code, Refusal
from models.report import Recommendation, Report
from models.resize.advice import WorkloadRef
from models.resize.journal import NodeLayout
from models.sizes import ModelName
from models.wording import moment

REST = timedelta(days=1)
"""From one change of a node to the next, so that the rhythm of day and night cannot make it flap."""
LASTING_WAIT = timedelta(hours=1)
"""A shorter wait is worth no eviction and no cordon, and neither is any wait this soon after the last."""
_MOST_PLANS = 4


@dataclass
class Planner:
    """Makes plans from one report, in which only the workloads named get their advice."""

    view: View
    report: Report
    model: ModelName
    can_move_back: Collection[WorkloadRef]
    """Those with no pod that we gave a slice. They get their old GPU again rather than keep a card cut."""
    _unchanged: dict[frozenset[WorkloadRef], Plan] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.report.nodes or ()}

    @cached_property
    def waits_for_cards(self) -> list[Waiting]:
        """The waits that more whole cards could help."""
        return [
            wait
            for wait in self.report.waiting
            if wait.needs_only_a_card and wait.gpu_models and not wait.profile
            if wait.reason in ("no-free-device", "fragmented", "no-such-device", "quota")
        ]

    @cached_property
    def _wanted_whole(self) -> list[Spare]:
        """Asks for every card that no slice needs, of the models that are waited for and partly cut."""
        catalog, waited_for = (
            self.view.catalog,
            {name for wait in self.waits_for_cards for name in wait.gpu_models},
        )
        cards = [cards_of(node, catalog) for node in self.nodes.values()]
        cut = {
            each.model_name
            for each in cards
            if each.model and each.layouts.count(WHOLE_CARD) + each.shared_out < len(each.layouts)
        }
        return [
            Spare(WHOLE, model.installed, model.model)
            for model in self.report.capacity or ()
            if model.model in waited_for & cut
        ]

    @cached_property
    def has_slices(self) -> bool:
        return any(NodeLayout.of(node).offers.keys() - {WHOLE} for node in self.nodes.values())

    def with_todays_layouts(self, moving: Collection[WorkloadRef]) -> Plan:
        if (key := frozenset(moving)) not in self._unchanged:
            self._unchanged[key] = self.plan(moving)
        return self._unchanged[key]

    def plan(self, moving: Collection[WorkloadRef], may_change: Collection[str] = ()) -> Plan:
        entries = tuple(
            entry if WorkloadRef(*entry.key[:3]) in moving else _as_it_is(entry)
            for entry in self.report.recommendations
            if not self._gives_way(entry)
        )
        return make_plan(
            self.report.model_copy(update={"recommendations": entries}),
            self.model,
            self.view.catalog,
            spares=self._wanted_whole,
            leave=[name for name in self.nodes if name not in may_change] if may_change else ["*"],
            accept=[each for each in self.view.options.policy.accept if each != "scale-to-zero"],
            kinds=self.view.kinds,
        )

    def _gives_way(self, entry: Recommendation) -> bool:
        deleted = entry.target is None and entry.placement.replicas == 0 and entry.lifecycle != "batch"
        return bool(self.waits_for_cards) and (deleted or WorkloadRef(*entry.key[:3]) in self.can_move_back)


def left_by_policy(view: View, node: str) -> Refusal | None:
    is_named = any(fnmatchcase(node, pattern) for pattern in view.options.policy.leave_nodes)
    return Refusal(Code.IGNORED, "The policy names it in leave_nodes.") if is_named else None


def resting(view: View, until: datetime) -> Refusal | None:
    cause = f"The node rests until {moment(until)} UTC, so that a passing demand cannot make it flap."
    return Refusal(Code.RESTING, cause, retry_at=until) if view.now < until else None


def _as_it_is(entry: Recommendation) -> Recommendation:
    return entry.model_copy(update={"cost": entry.current, "performance": entry.current, "alternatives": ()})


@dataclass
class NodeChoice:
    """Looks for the nodes to change. `left` then says why each of the others could not be had."""

    planner: Planner
    moving: Collection[WorkloadRef]
    last_changed: Mapping[str, datetime]
    left: dict[str, Refusal] = field(default_factory=dict)
    evicting: dict[str, bool] = field(default_factory=dict)
    """By node of the plan, whether it has pods to evict."""

    def best_among(self, among: Collection[str]) -> Plan | None:
        """Returns a plan with a lasting gain, each of whose nodes could begin, if there is one."""
        if not (self.moving or (self.planner.has_slices and self.planner.waits_for_cards)):
            return None  # which spares most passes the solver
        evictions = Evictions(self.planner.view, self.planner.report)
        for name in among:
            if why := left_by_policy(self.planner.view, name) or evictions.objection_on(name):
                self.left[name] = why
        for attempt in range(_MOST_PLANS):
            if not (free := [name for name in among if name not in self.left]):
                return None
            plan = self.planner.plan(self.moving, free)
            changed = [node for node in plan.nodes if node.changed]
            if not (changed and self._gains(plan)):
                return None
            refused = {node.name: why for node in changed if (why := self._objection(node, plan, evictions))}
            if not refused:
                return plan
            # Others may be in the same case, and to try them one by one would take a plan for each.
            self.left |= {name: why for name in free if not attempt and (why := self._undrainable(name))}
            self.left |= refused
        return None

    def _gains(self, plan: Plan) -> bool:
        """Tells whether it frees a card now without costing one at the peak, or ends a wait."""
        if plan.stranded_queues:
            cause = "Another layout would strand the jobs of a queue."
            why = Refusal(Code.OPEN_QUOTAS, cause, "See the findings of `recommend plan`.")
            self.left |= dict.fromkeys(plan.order, why)
            return False
        unchanged = self.planner.with_todays_layouts(self.moving)
        if not (plan.gain and unchanged.gain):
            return False
        taken, taken_now = plan.gain.for_waiting, unchanged.gain.for_waiting
        frees = plan.gpus_after - taken < unchanged.gpus_after - taken_now
        peak_holds = (plan.gpus_at_peak or 0) <= (unchanged.gpus_at_peak or 0) or self.planner.waits_for_cards
        return bool(frees and peak_holds) or taken > taken_now

    def _objection(self, node: NodePlan, plan: Plan, evictions: Evictions) -> Refusal | None:
        view = self.planner.view
        if node.wait_hours > DRAIN_HOURS:
            return Refusal(Code.BATCH_WORK, f"Its batch work is unlikely to end within {DRAIN_HOURS} hours.")
        try:
            installation = installation_for(view, plan, view.options.policy.operator_namespace)
            RepartitionNode(node, installation, lambda _: None, DRAIN_DEADLINE).first_step(view)
            drain = drain_of(view, node.name, goal_of(node))
        except Refusal as refusal:
            return refusal
        except RightsizerError as error:  # as where there is no GPU operator
            return Refusal(Code.CANNOT_REPARTITION, error.cause, error.fix)
        self.evicting[node.name] = bool(drain.to_evict)
        lasting = drain.held_by if drain.held_by and not drain.held_by.clears_soon else None
        has_begun = LiveNode.find(view, node.name).journal.work is not None
        disturbs = bool(drain.to_evict or drain.batch)
        return (
            lasting
            or evictions.objection_to(drain.to_evict)
            or (None if has_begun else self._rest(node, disturbs))
        )

    def _rest(self, node: NodePlan, disturbs: bool) -> Refusal | None:
        """Refuses a change too soon after the last. Empty cards are made whole at once for those who wait."""
        view, record = self.planner.view, self.planner.nodes[node.name].repartitioned
        times = (
            self.last_changed.get(Subject("repartition", None, "Node", node.name).title),
            record.at if record else None,
        )
        last = max(filter(None, times), default=None)
        until = last + REST if last else view.now
        gives_back = devices_of(node.gpus)[WHOLE] > devices_of(node.gpus_before)[WHOLE]
        if gives_back and (waits := self.planner.waits_for_cards):
            since = min(wait.since for wait in waits)
            until = max(since, last or since) + LASTING_WAIT if disturbs else view.now
        return resting(view, until)

    def _undrainable(self, name: str) -> Refusal | None:
        view = self.planner.view
        if (node := require_cluster(view).nodes.get(name)) is None:
            return Refusal(Code.GONE, "It no longer exists.")
        try:
            why = drain_of(view, name, NodeLayout.of(node)).held_by
        except Refusal as refusal:
            return refusal
        return why if why and not why.clears_soon else None
