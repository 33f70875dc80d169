"""Works out what a plan leaves unsaid when it has only each node's cards and the mig-parted file."""

from collections.abc import Sequence

from models.actions.plans.operator import parse_layouts
from models.devices.nvidia import CONFIG_LABEL
from models.kube.pod_resources import gpus_of
from models.kube.scheduling import ClusterState
from models.plan import Card, NodePlan, Plan, devices_of
from models.resize.journal import NodeLayout
from models.values import Json


def completed(plan: Plan, state: ClusterState) -> Plan:
    """Marks each node that offers other devices now as changed, with the layout of its planned cards."""
    if all("changed" in node.model_fields_set for node in plan.nodes):
        return plan
    layouts = parse_layouts(plan.mig_parted_config, "The plan's mig_parted_config")

    def complete(node: NodePlan) -> NodePlan:
        live, goal = state.nodes.get(node.name), NodeLayout(offers=devices_of(node.gpus))
        if "changed" in node.model_fields_set or (live and goal.offered_by(live)):
            return node
        names = [name for name, entries in layouts.items() if _describes(entries, node.gpus)]
        labels = node.labels or ({CONFIG_LABEL: names[0]} if names else {})
        return node.model_copy(update={"changed": True, "labels": labels})

    nodes = tuple(map(complete, plan.nodes))
    changed = [node.name for node in nodes if node.changed]
    changed.sort(key=lambda name: sum(bool(gpus_of(pod)) for pod in state.pods_on(name)))
    return plan.model_copy(update={"nodes": nodes, "order": plan.order or tuple(changed)})


def _describes(entries: Sequence[Json], cards: Sequence[Card]) -> bool:
    """Whether a layout describes exactly these cards."""
    described = {}
    for entry in entries:
        devices = [card.index for card in cards] if entry.get("devices") == "all" else entry.get("devices")
        if not isinstance(devices, list):
            return False
        for index in devices:
            described[str(index)] = entry.get("mig-devices") if entry.get("mig-enabled") else {}
    return described == {str(card.index): card.profiles for card in cards}
