"""Frees a node that only our moved services keep cut, for a job that needs more whole cards than it has.

The node is cordoned first, or the services would take its whole cards. Once they have gone back to their
old GPUs elsewhere, a pass's plan finds its slices empty and makes it whole.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from models.actions.outages import outage_by_rollout
from models.actions.plans.draining import require_cluster
from models.actions.plans.nodes import LiveNode, NodeChange
from models.actions.room import Succession
from models.actions.steps import Step, Subject
from models.actions.unattended.layouts import LASTING_WAIT, REST, Planner, left_by_policy, resting
from models.actions.unattended.tasks import DRAIN_DEADLINE
from models.actions.undo import Undo
from models.actions.view import View
from models.actions.workloads import WorkloadObject, owners_of, work_of
from models.capacity.cards import cards_of
from models.capacity.layouts import WHOLE_CARD
from models.devices.nvidia import CONFIG_LABEL
from models.kube.objects import is_alive, node_of, pod_name, uid_of
from models.kube.pod_resources import gpus_of
from models.kube.quotas import exceeded_by_rollout, hard_limits
from models.outcomes import Phase
from models.plan import WHOLE
from models.refusals import Code, Refusal
from models.resize.journal import UNPARTITIONED, NodeLayout, template_edits
from models.values import Json

_AWAITED = "its services to go back to whole cards"


def going_back(workload: WorkloadObject) -> Undo:
    """Makes the task of giving a workload that a plan has moved its old GPU again."""
    return Undo(workload, "keep", by_plan=True)


@dataclass(frozen=True)
class MakeWay:
    """The task of cordoning the node while `services` leave it."""

    name: str
    goal: NodeLayout
    services: Sequence[WorkloadObject]
    required: bool = False

    @property
    def subject(self) -> Subject:
        return Subject("repartition", None, "Node", self.name)

    def decide(self, view: View) -> Step:
        live = LiveNode.find(view, self.name)
        if change := NodeChange.of(live):
            step = change.leave_or_finish()
            return Step(self.subject, Phase.WAITING, waits_for=_AWAITED) if step.was_declined else step
        live.require_ready()
        return live.begin_wait("repartition", self.goal, DRAIN_DEADLINE, _AWAITED).updated(starts="node")


@dataclass
class WayChoice:
    """Looks for the node to free. `left` then says why each other that a job could use stays cut."""

    planner: Planner
    moved: Collection[WorkloadObject]
    last_changed: Mapping[str, datetime]
    left: dict[str, Refusal] = field(default_factory=dict)

    def best(self, waiting: Collection[str]) -> MakeWay | None:
        """Picks the node with the fewest such services, among those that are `waiting` if any is."""
        found: list[MakeWay] = []
        for name in filter(self._is_wanted, waiting or self.planner.nodes):
            try:
                found += filter(None, [self._way_to_free(name, has_begun=bool(waiting))])
            except Refusal as why:
                self.left[name] = why.explaining("A job waits for its cards.")
        return min(found, key=lambda way: len(way.services), default=None)

    def _is_wanted(self, name: str) -> bool:
        """Tells whether a job has long waited for more whole cards than our layout leaves on the node."""
        view, node = self.planner.view, self.planner.nodes[name]
        if not node.repartitioned or left_by_policy(view, name):
            return False
        layouts = cards_of(node, view.catalog).layouts
        return any(
            layouts.count(WHOLE_CARD) < wait.devices_per_pod <= len(layouts)
            and any(map(node.admits, wait.placements))
            for wait in self.planner.waits_for_cards
            if view.now - wait.since >= LASTING_WAIT
        )

    def _way_to_free(self, name: str, *, has_begun: bool) -> MakeWay | None:
        view, cards = self.planner.view, cards_of(self.planner.nodes[name], self.planner.view.catalog)
        goal = NodeLayout(labels={CONFIG_LABEL: UNPARTITIONED}, offers={WHOLE: len(cards.layouts)})
        services = [
            each
            for each in self.moved
            if each.kind.lifecycle == "service" and name in map(node_of, each.pods)
        ]
        pods = [pod for pod in require_cluster(view).pods_on(name) if gpus_of(pod) and is_alive(pod)]
        leaving = [pod for pod in pods if has_begun and _is_being_replaced(view, pod)]
        if not (services or leaving):
            return None
        way, ours = MakeWay(name, goal, services), {uid_of(pod) for each in services for pod in each.pods}
        for pod in pods:
            if uid_of(pod) not in ours and pod not in leaving:
                raise Refusal(Code.IN_USE, f"Pod {pod_name(pod)} would stay, even if our services went back.")
        if leaving:  # their surge hides how much room is left, and that was checked at the start
            return MakeWay(name, goal, [each for each in services if not outage_by_rollout(each)])
        model = next(each for each in self.planner.report.capacity or () if each.model == cards.model_name)
        if model.installed - (model.in_use or 0) - cards.layouts.count(WHOLE_CARD) < len(ours):
            raise Refusal(Code.NO_ROOM, "Too few whole cards are free elsewhere for its services.")
        view.refuse(*_obstacles(view, services, name, has_begun))
        if not has_begun and (last := self.last_changed.get(way.subject.title)):
            view.refuse(resting(view, last + REST))
        return way


def _is_being_replaced(view: View, pod: Json) -> bool:
    """Tells whether a rollout is to take the pod away, even one that is too slow for us to watch."""
    return any(owner.is_rolling or work_of(owner) for owner in owners_of(view, pod))


def _refusal_of_undo(workload: WorkloadObject) -> Refusal | None:
    try:
        going_back(workload).decide(workload.view)
    except Refusal as why:
        return why
    return None


def _obstacles(
    view: View, services: Sequence[WorkloadObject], node: str, has_begun: bool
) -> Iterator[Refusal]:
    """Yields what would keep any of the services from going back, since it takes all to free the node."""
    ways_back = [
        Succession(each, [edit.reversed() for edit in template_edits(each.journal.steps)], [node])
        for each in services
    ]
    for back in ways_back:
        lasting = (why for why in back.shortages() if not why.clears_soon)
        why = outage_by_rollout(back.workload) or next(lasting, None) or _refusal_of_undo(back.workload)
        if why and not (has_begun and why.clears_soon):
            yield why.explaining(f"{back.workload.subject('undo').title} cannot go back.")
    for namespace in sorted({each.namespace for each in services}):
        limits = hard_limits(view.core("resourcequotas", namespace) or ())
        pods = [pod for back in ways_back if back.workload.namespace == namespace for pod in back.resized]
        if limit := exceeded_by_rollout(limits, pods, surges=False, all_at_once=False):
            cause = f"ResourceQuota {namespace}/{limit.quota} has no room for all its services to go back."
            yield Refusal(Code.NOT_ADMITTED, cause, f"Raise its {limit.key}.")
