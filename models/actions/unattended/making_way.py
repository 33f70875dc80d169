"""Frees a node that only our moved services keep cut, for a job that needs more whole cards than it has.

The node is cordoned first, or the services would take its whole cards. Once they have gone back to their
old GPUs elsewhere, a pass's plan finds its slices empty and makes it whole.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from models.actions.outages import outage_by_rollout
from models.actions.plans.draining import require_cluster
from models.actions.plans.nodes import LiveNode
from models.actions.room import Succession
from models.actions.steps import Step, Subject
from models.actions.unattended.layouts import LASTING_WAIT, REST, Planner, left_by_policy
from models.actions.unattended.tasks import DRAIN_DEADLINE
from models.actions.view import View
from models.actions.workloads import WorkloadObject
from models.capacity.cards import cards_of
from models.capacity.layouts import WHOLE_CARD
from models.devices.nvidia import CONFIG_LABEL
from models.kube.objects import is_alive, node_of, uid_of
from models.kube.pod_resources import gpus_of
from models.plan import WHOLE
from models.resize.journal import UNPARTITIONED, NodeLayout, template_edits

_AWAITED = "its services to go back to whole cards"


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
        if live.journal.work:
            return Step.unchanged(self.subject, f"It waits for {_AWAITED}.")
        live.require_ready()
        return live.begin_wait("repartition", self.goal, DRAIN_DEADLINE, _AWAITED).updated(starts="node")


def node_to_free(
    planner: Planner,
    moved: Collection[WorkloadObject],
    waiting: Collection[str],
    last_changed: Mapping[str, datetime],
) -> MakeWay | None:
    """Picks the node with the fewest such services, among those that are `waiting` if any is."""
    found = [way for name in waiting or planner.nodes if (way := _way_to_free(planner, name, moved))]
    now = planner.view.now
    rested = (
        way for way in found if waiting or now >= last_changed.get(way.subject.title, now - REST) + REST
    )
    return min(rested, key=lambda way: len(way.services), default=None)


def _way_to_free(planner: Planner, name: str, moved: Collection[WorkloadObject]) -> MakeWay | None:
    view, node = planner.view, planner.nodes[name]
    waits = [wait for wait in planner.waits_for_cards if view.now - wait.since >= LASTING_WAIT]
    if not (waits and node.repartitioned) or left_by_policy(view, name):
        return None
    cards, cluster = cards_of(node, view.catalog), require_cluster(view)
    if not any(
        cards.layouts.count(WHOLE_CARD) < wait.devices_per_pod <= len(cards.layouts)
        and any(map(node.admits, wait.placements))
        for wait in waits
    ):
        return None
    here = (each for each in moved if each.kind.lifecycle == "service" and name in map(node_of, each.pods))
    services = [each for each in here if not (_lacks_room(each, name) or outage_by_rollout(each))]
    ours = {uid_of(pod) for service in services for pod in service.pods}
    if not services or any(
        gpus_of(pod) and is_alive(pod) and uid_of(pod) not in ours for pod in cluster.pods_on(name)
    ):
        return None
    model = next(each for each in planner.report.capacity or () if each.model == cards.model_name)
    free_elsewhere = model.installed - (model.in_use or 0) - cards.layouts.count(WHOLE_CARD)
    goal = NodeLayout(labels={CONFIG_LABEL: UNPARTITIONED}, offers={WHOLE: len(cards.layouts)})
    return MakeWay(name, goal, services) if free_elsewhere >= len(ours) else None


def _lacks_room(service: WorkloadObject, node: str) -> bool:
    back = [edit.reversed() for edit in template_edits(service.journal.steps)]
    return any(not why.clears_soon for why in Succession(service, back, [node]).shortages())
