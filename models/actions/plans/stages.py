"""Turns a plan, or the undoing of plans, into lists of tasks that are settled one after another."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta

from models.actions.plans.draining import require_cluster
from models.actions.plans.layouts import parse_layouts
from models.actions.plans.nodes import LiveNode
from models.actions.plans.operator import Installation, InstallLayouts, RemoveLayouts, find_operator
from models.actions.plans.quotas import PlanQuotas, RestoreQuota, quota_objects
from models.actions.plans.repartition import (
    FenceNode,
    RepartitionNode,
    RestoreNode,
    TidyNode,
    UnfenceNode,
    goal_of,
)
from models.actions.resize import Resize, is_wanted, read_workload
from models.actions.scale_to_zero import in_waves, with_scalers
from models.actions.steps import Step, Task
from models.actions.undo import OnConflict, Undo
from models.actions.view import View
from models.actions.workloads import SCALED_OBJECT, WorkloadObject, list_workloads
from models.devices.nvidia import CLUSTER_POLICIES_PATH, CONFIG_LABEL
from models.errors import RightsizerError
from models.followup.amounts import spelt
from models.kube.objects import uid_of
from models.kube.pod_resources import gpus_of
from models.kube.scheduling import ClusterState
from models.outcomes import Phase
from models.plan import WHOLE, Card, NodePlan, Plan, devices_of
from models.refusals import Code, Refusal
from models.resize.journal import Journal, NodeLayout, journal_if_sound, read_journal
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


@dataclass
class Stages:
    tasks: list[list[Task]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def journal_of(self, document: Json) -> Journal:
        """Reads a journal, and only warns of a damaged one, which must not stop an admin's whole run."""
        try:
            return read_journal(document)
        except RightsizerError as error:
            self.warnings.append(error.cause)
            return Journal()


def require_same_cluster(view: View, plan: Plan, moves: Sequence[Resize], server: str) -> None:
    """Checks that the plan is for this cluster. One can have many addresses, and two the same node names."""
    if plan.cluster in (None, server):
        return
    for request in (move.request for move in moves):
        if (
            request.target
            and (found := read_workload(view, request))
            and uid_of(found.document) == request.target.uid
        ):
            return
    cause = f"The plan was made for {plan.cluster}, and nothing shows that {server} is the same."
    view.refuse(Refusal(Code.OTHER_ADDRESS, cause, "Check --context."))


def tidy_tasks(view: View, but: Sequence[str] = ()) -> list[Task]:
    """Makes a task for each other node that an earlier run has left cordoned."""
    nodes = (node for node in view.core("nodes") or () if node["metadata"]["name"] not in but)
    return [TidyNode(node["metadata"]["name"]) for node in nodes if journal_if_sound(node).work]


def installation_for(view: View, plan: Plan, operator_namespace: str | None) -> Installation:
    operator = find_operator(view, operator_namespace)
    planned = parse_layouts(plan.mig_parted_config, "The plan's mig_parted_config")
    return Installation.of(operator, operator.layouts(view), planned, _layouts_in_use(view))


def _layouts_in_use(view: View) -> set[str]:
    return {node.labels[CONFIG_LABEL] for node in view.nodes or () if CONFIG_LABEL in node.labels}


def applying_plan(
    view: View,
    plan: Plan,
    moves: Sequence[Resize],
    *,
    patch_quotas: bool,
    drain_deadline: timedelta,
    operator_namespace: str | None,
) -> Stages:
    """Orders quotas, the operator's layouts, moves and nodes. A move that empties a node goes before it."""
    plan = completed(plan, require_cluster(view))
    rank = {name: index for index, name in enumerate(plan.order)}
    changed = sorted(
        (node for node in plan.nodes if node.changed), key=lambda node: rank.get(node.name, len(rank))
    )
    quotas, stages = PlanQuotas(plan, patch_quotas), Stages()
    nodes: list[RepartitionNode] = []

    def standstill(view: View) -> Refusal | None:
        return (
            view.once(_standstill, lambda: _standstill(view, plan, moves, nodes, layouts)) if nodes else None
        )

    def open_quotas(view: View) -> Refusal | None:
        """Lets a move to slices that exist go on where the quotas stay as they are, and so do the nodes."""
        why = quotas.open_quotas(view)
        return None if why and patch_quotas and standstill(view) else why

    moves = [replace(move, precondition=open_quotas) for move in moves]
    first: list[Task] = [*tidy_tasks(view, [node.name for node in changed]), *quotas.tasks(view, standstill)]
    if not changed:
        return Stages([first, *in_waves(moves)])
    installation = installation_for(view, plan, operator_namespace)
    if undefined := sorted(_layouts_in_use(view) - installation.layouts.keys()):
        stages.warnings.append(
            f"Nodes are labelled with layouts that no ConfigMap defines: {', '.join(undefined)}."
        )
    stages.warnings += _stranded(view, plan, moves)
    in_unknown_use = [node.name for node in view.reported_nodes or () if node.unattributed_gpus]
    nodes = [
        RepartitionNode(node, installation, quotas.open_quotas, drain_deadline, in_unknown_use)
        for node in changed
    ]
    # A node that only waits for batch work comes last, so that it takes no other's room or turn.
    nodes.sort(key=lambda task: (step := _first_step(task, view)) is not None and step.phase == Phase.WAITING)

    def first_drain(view: View) -> Step | None:
        drains = [
            step for task in nodes if (step := _first_step(task, view)) and step.phase == Phase.DRAINING
        ]
        return min(drains, key=lambda step: step.held_by is not None, default=None)

    def unfinished(view: View) -> list[str]:
        live = {node.name: node for node in view.nodes or ()}
        goals = ((live[node.name], goal_of(node)) for node in changed if node.name in live)
        return [node.name for node, goal in goals if not (goal.labels_match(node) and goal.offered_by(node))]

    early = [task for move in moves for task in with_scalers(replace(move, closed_nodes=unfinished))]
    layouts = InstallLayouts(installation, first_drain)
    stages.tasks = [first, [layouts, *early, *nodes], *in_waves(moves)]
    return stages


def _standstill(
    view: View, plan: Plan, moves: Sequence[Resize], nodes: Sequence[RepartitionNode], layouts: Task
) -> Refusal | None:
    """Says why no node can go on, not even once this run's moves to the other nodes are made."""
    changed, moving, reasons = {task.planned.name for task in nodes}, set[str](), []
    early = {move.key[:3] for move in plan.moves if not changed.issuperset(move.nodes)}
    for request in (move.request for move in moves if move.request.workload in early):
        with suppress(Refusal):
            workload = read_workload(view, request)
            if (
                workload
                and is_wanted(request, workload)
                and not any(workload.situation().objections("restart", 0))
            ):
                moving.update(map(uid_of, workload.pods))
    for task in nodes:
        if (why := task.why_stuck(view, moving, layouts)) is None:
            return None
        reasons.append(why)
    cause = f"No quota is changed while no node of the plan can go on. Node {nodes[0].planned.name}: "
    return Refusal(reasons[0].code, cause + reasons[0].cause, reasons[0].fix)


def _first_step(task: RepartitionNode, view: View) -> Step | None:
    try:
        return task.first_step(view)
    except Refusal:
        return None


def _stranded(view: View, plan: Plan, moves: Sequence[Resize]) -> Iterator[str]:
    """Warns of workloads whose GPU would vanish. A CronJob between runs has no pod to protect its node."""
    offered = devices_of(card for node in plan.nodes for card in node.gpus)
    for request in (move.request for move in moves):
        sizes = (advice.current for advice in request.containers)
        lost = next((size for size in sizes if size.gpu and (size.gpu.profile or WHOLE) not in offered), None)
        if lost and not is_wanted(request, read_workload(view, request)):
            yield (
                f"{request.workload} asks for {spelt(lost, 'gpu')}, which no node offers after this plan. "
                "Opt it in, or use `recommend patch`."
            )


def undoing_plan(
    view: View, plan: Plan | None, operator_namespace: str | None, on_conflict: OnConflict
) -> Stages:
    """Orders the way back: workloads and nodes as room allows, then the operator's layouts, then quotas.

    With a plan, only its nodes and moves go back. All that is needed is in the cluster.
    """
    require_cluster(view)
    stages = Stages()
    journals = {node["metadata"]["name"]: stages.journal_of(node) for node in view.core("nodes") or ()}
    changed = [name for name, journal in journals.items() if journal != Journal()]
    changed.sort(key=lambda name: record.at if (record := journals[name].layout) else view.now, reverse=True)
    # Fractions change no node, and need no GPU operator.
    needs_operator = changed or view.try_list(CLUSTER_POLICIES_PATH) != ()
    last: list[Task] = [RemoveLayouts(find_operator(view, operator_namespace))] if needs_operator else []
    nodes = [name for name in changed if plan is None or any(node.name == name for node in plan.nodes)]
    moved = [
        each
        for each in moved_by_plans(view, stages)
        if plan is None or each.subject("undo")[1:] in _objects_of(plan)
    ]

    def going_back(patient: bool) -> list[Task]:
        workloads = (Undo(each, on_conflict, by_plan=True, patient=patient) for each in moved)
        return [*workloads, *(RestoreNode(name, on_conflict, patient) for name in nodes)]

    fences = [FenceNode(name) for name in nodes if moved or LiveNode.find(view, name).journal.work]
    stages.tasks = [
        [*tidy_tasks(view, nodes), *fences],
        going_back(patient=True),
        [UnfenceNode(fence.name) for fence in fences],
        going_back(patient=True),
        going_back(patient=False),
    ]
    if len(nodes) < len(changed):
        stages.warnings.append(
            "The operator's layouts and the quotas stay as they are, for the nodes of other plans."
        )
        return stages
    for plural, documents in quota_objects(view).items():
        if documents is None:
            stages.warnings.append(f"Cannot list {plural} (403), so any changes to them were not undone.")
        last += (RestoreQuota(each, on_conflict) for each in documents or () if stages.journal_of(each).quota)
    stages.tasks.append(last)
    return stages


def _objects_of(plan: Plan) -> set[tuple[str, str, str]]:
    """Lists the workloads that the plan changes, and their ScaledObjects."""
    named = (
        (move.namespace, what)
        for move in (*plan.moves, *plan.other_changes)
        for what in (move, move.scale_to_zero)
    )
    return {(namespace, what.kind, what.name) for namespace, what in named if what}


def moved_by_plans(view: View, stages: Stages) -> Iterator[WorkloadObject]:
    """Finds the workloads that a plan has moved, or whose move is being taken back."""
    for kind in (kind for kind in (*view.kinds.values(), SCALED_OBJECT) if kind.live_patch != "never"):
        if (workloads := list_workloads(view, kind)) is None:
            stages.warnings.append(f"Cannot list {kind.kind} objects (403), so their moves were not undone.")
        for workload in workloads or ():
            journal = stages.journal_of(workload.document)
            moving = journal.work and journal.work.rollout and journal.work.rollout.by_plan
            if moving or any(step.by_plan for step in journal.steps):
                yield workload
