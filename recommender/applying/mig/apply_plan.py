"""`apply --plan`: one node at a time, with moves in between that empty the next."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from models.devices.nvidia import CONFIG_LABEL, STATE_LABEL
from models.errors import RightsizerError
from models.kube.nodes import read_node
from models.kube.objects import condition, pod_name
from models.plan import WHOLE, NodePlan, Plan, devices_of
from models.resize.advice import WorkloadResize
from models.resize.guards import Refusal
from models.values import Json
from recommender.applying import workloads
from recommender.applying.capacity import refuse_without_room
from recommender.applying.mig.draining import (
    BatchWorkRunning,
    NoRoom,
    PodToEvict,
    pods_to_evict,
    require_cluster_state,
)
from recommender.applying.mig.operator import Installation, find_operator, parse_layouts
from recommender.applying.mig.quotas import secure_quotas
from recommender.applying.mig.repartition_node import cordon, node_path, repartition, repartition_in_progress
from recommender.applying.mig.states import NodeLayout, layout_of, offers_of
from recommender.applying.mig.trimmed import completed
from recommender.applying.mig.waiting import deadline_of, give_back_overdue, wait_for_batch_work
from recommender.applying.runs import ApplyRun
from recommender.applying.session import Session, StopRun, say
from recommender.formats import words

_LOG = logging.getLogger(__name__)


class PlanOptions(NamedTuple):
    operator_namespace: str | None
    max_nodes: int | None
    drain_deadline_seconds: float  # 0: never wait for batch work
    patch_quotas: bool


def apply_plan(run: ApplyRun, plan: Plan, moves: Sequence[WorkloadResize], options: PlanOptions) -> None:
    """Changes quotas, then nodes and workloads as far as they can be changed now."""
    _require_same_cluster(run.session, plan, moves)
    try:
        _apply_plan(run, plan, moves, options)
    finally:
        # Last, since a node whose work ended late can still be repartitioned; and whatever else went wrong.
        give_back_overdue(run.session)


def _apply_plan(run: ApplyRun, plan: Plan, moves: Sequence[WorkloadResize], options: PlanOptions) -> None:
    session = run.session
    state = require_cluster_state(session)
    nodes, plan = list(state.nodes.values()), completed(plan, state)
    rank = {name: index for index, name in enumerate(plan.order)}
    changed = sorted((node for node in plan.nodes if node.changed), key=lambda n: rank.get(n.name, len(rank)))
    if not changed:
        say("The plan changes no node.", 0)
        secure_quotas(session, run.summary, plan, state, options.patch_quotas)
        run.apply_all(moves)
        return
    operator = find_operator(session.client, options.operator_namespace)
    planned = parse_layouts(plan.mig_parted_config, "The plan's mig_parted_config")
    in_use = {node.labels[CONFIG_LABEL] for node in nodes if CONFIG_LABEL in node.labels}
    installation = Installation.of(operator, operator.layouts(session.client, nodes), planned, in_use)
    if undefined := sorted(in_use - installation.layouts.keys()):
        _LOG.warning("Nodes are labelled with layouts that no ConfigMap defines: %s.", ", ".join(undefined))
    _warn_of_stranding(session, plan, moves)
    rollout = _PlanRollout(run, installation, changed, list(moves), options)
    rollout.show_policy()
    secure_quotas(session, run.summary, plan, state, options.patch_quotas)
    if session.client.dry_run:
        rollout.dry_run()
    else:
        rollout.carry_out()


def _require_same_cluster(session: Session, plan: Plan, moves: Sequence[WorkloadResize]) -> None:
    """One cluster has many addresses, and two can have the same node names. A uid settles it."""
    if plan.cluster in (None, session.client.server):
        return
    known = [(move, target.uid) for move in moves if (target := move.target) and target.uid]
    for move, uid in known:
        if (owner := workloads.read_owner(session, move)) and owner.document["metadata"]["uid"] == uid:
            return
    cause = (
        f"The plan was made for {plan.cluster}, and nothing shows that {session.client.server} is the same."
    )
    session.refuse_unless("other-address", cause, "Check --context.")


def _warn_of_stranding(session: Session, plan: Plan, moves: Sequence[WorkloadResize]) -> None:
    """Running pods keep their node from changing. A CronJob between runs has no pod to speak for it."""
    offered = devices_of(card for node in plan.nodes for card in node.gpus)
    for move in moves:
        held = (advice.current.gpu for advice in move.containers)
        lost = next((gpu for gpu in held if gpu and (gpu.profile or WHOLE) not in offered), None)
        if lost and not workloads.is_wanted(move, workloads.read_owner(session, move)):
            _LOG.warning(
                "%s asks for %s, which no node offers after this plan. Opt it in, or use `recommend patch`.",
                move.workload,
                words.gpu(lost),
            )


def goal_of(node: NodePlan) -> NodeLayout:
    return NodeLayout(labels=dict(node.labels), offers=devices_of(node.gpus))


def dry_run_repartition(session: Session, name: str, goal: NodeLayout, leaving: Sequence[PodToEvict]) -> None:
    """Shows what a node's change involves, and has the server check its writes."""
    node = read_node(session.client.get(node_path(name)))
    now = layout_of(node, goal.labels)
    say(f"-   {CONFIG_LABEL}: {now.name} ({now.describe()})")
    say(f"+   {CONFIG_LABEL}: {goal.name} ({goal.describe()})")
    cordon(session.client.server_dry_run, name, goal)
    for evicted in leaving:
        budget = (
            "" if session.client.server_dry_run.evict(evicted.pod) else ", once its disruption budget allows"
        )
        say(f"Evicts pod {pod_name(evicted.pod)}{budget}.")


def require_node_ready(raw: Json) -> None:
    if condition(raw, "Ready").get("status", "True") != "True":
        raise Refusal("It is not Ready, so it is skipped.", "Run the command again once it is.")
    if (state := read_node(raw).labels.get(STATE_LABEL)) in ("pending", "rebooting"):
        raise Refusal(f"Its MIG manager is at work ({state}), so it is skipped.", "Run the command later.")


@dataclass
class _PlanRollout:
    run: ApplyRun
    installation: Installation
    pending: list[NodePlan]
    moves: list[WorkloadResize]
    options: PlanOptions
    waiting: dict[str, NoRoom | BatchWorkRunning] = field(default_factory=dict)
    repartitioned: int = 0
    cordoned: int = 0  # the nodes that wait for batch work

    @property
    def session(self) -> Session:
        return self.run.session

    @property
    def at_limit(self) -> bool:
        return self.options.max_nodes is not None and self.repartitioned >= self.options.max_nodes

    def show_policy(self) -> None:
        installation, operator = self.installation, self.installation.operator
        say(operator.title, 0)
        if operator.named == installation.name:
            say(f"No change: it names the ConfigMap {installation.name}.")
            return
        say(f"+   ConfigMap {operator.namespace}/{installation.name} ({len(installation.layouts)} layouts)")
        say(f"-   spec.migManager.config.name: {operator.named or '(unset)'}")
        say(f"+   spec.migManager.config.name: {installation.name}")
        try:
            installation.refuse_policy(self.session)
            installation.write(self.session.client.server_dry_run, self.session.now)
        except RightsizerError as error:
            raise StopRun(f"{operator.title}: {error.cause}", error.fix) from error
        say("The server-side dry run passed.")

    def dry_run(self) -> None:
        for node in list(self.pending):
            self._attempt(node)
            if problem := self.waiting.get(node.name):
                say(f"Node {node.name}", 0)
                if isinstance(problem, NoRoom):
                    say(f"Waits for the steps before it to make room. As things are now: {problem.cause}")
                else:
                    self.run.summary.attempt(
                        f"Node {node.name}", partial(self._wait, node, problem), required=False
                    )
        for move in self.moves:
            self.run.apply(move, check_room=False)

    def carry_out(self) -> None:
        # A node that an interrupted run left cordoned comes first.
        self.pending.sort(key=lambda node: not self._was_interrupted(node))
        if not self._was_interrupted(self.pending[0]):
            self._move()
        while not self.at_limit and any(self._attempt(node) for node in list(self.pending)):
            self._move()
        self.pending.sort(key=lambda node: not isinstance(self.waiting.get(node.name), BatchWorkRunning))
        for node in self.pending:
            say(f"Node {node.name}", 0)
            if isinstance(problem := self.waiting.get(node.name), BatchWorkRunning):
                self.run.summary.attempt(
                    f"Node {node.name}", partial(self._wait, node, problem), required=True
                )
            elif self.at_limit:
                say(f"Left for the next run: --max-nodes is {self.options.max_nodes}.")
            elif self.cordoned and problem:
                say(f"Left for the next run, since a node that waits may make room. For now: {problem.cause}")
                self.run.summary.counts["left for the next run"] += 1
            else:
                self.run.summary.note(f"Node {node.name}", self.waiting[node.name], required=True)
        if not self.pending or not self.at_limit:
            self.run.cluster.closed = set()
            self.run.apply_all(self.moves)

    def _wait(self, node: NodePlan, running: BatchWorkRunning) -> None:
        """Keeps new pods off the node until a later run. A node that waits counts towards --max-nodes."""
        options, summary = self.options, self.run.summary
        spare = options.max_nodes is None or self.repartitioned + self.cordoned < options.max_nodes
        seconds = options.drain_deadline_seconds if spare else 0
        deadline = wait_for_batch_work(self.session, node.name, goal_of(node), running, seconds)
        until = f"{words.moment(deadline)} UTC"
        self.cordoned += 1
        self.run.cluster.forget()
        if self.session.client.dry_run:
            say(f"It would be cordoned until that has ended, or until {until}.")
            summary.counts["would wait for batch work"] += 1
        else:
            say(f"It is cordoned until that has ended. A run after {until} gives it back.")
            say("The plan is not finished: run this command again once that work has ended.")
            summary.counts["waiting for batch work"] += 1

    def _was_interrupted(self, node: NodePlan) -> bool:
        raw = self.session.client.find(node_path(node.name))
        return raw is not None and repartition_in_progress(raw) is not None and not deadline_of(raw)

    def _attempt(self, node: NodePlan) -> bool:
        """Whether the node is dealt with, one way or another: not while it waits for room or batch work."""
        self.waiting.pop(node.name, None)
        required = not self.session.client.dry_run
        self.run.summary.attempt(f"Node {node.name}", lambda: self._repartition(node), required=required)
        if node.name not in self.waiting:
            self.pending.remove(node)
        return node.name not in self.waiting

    def _repartition(self, node: NodePlan) -> None:
        session, goal, counts = self.session, goal_of(node), self.run.summary.counts
        try:
            leaving = self._leaving(node, goal)
        except (NoRoom, BatchWorkRunning) as error:
            self.waiting[node.name] = error
            return
        except RightsizerError:
            say(f"Node {node.name}", 0)
            raise
        say(f"Node {node.name}", 0)
        if leaving is None:
            say(f"No change: it has the layout {goal.name}.")
            counts["with no change"] += 1
            return
        dry_run_repartition(session, node.name, goal, leaving)
        if session.client.dry_run:
            say("The server-side dry run passed.")
            counts["would be repartitioned"] += 1
            return
        if not self.repartitioned:
            self.installation.write(session.client, session.now)
        self.installation.await_manager(session, node.name)
        try:
            repartition(session, node.name, goal)
        finally:
            self.run.cluster.forget()
        self.repartitioned += 1
        counts["repartitioned"] += 1
        say("Repartitioned. To undo: recommend undo --plan --yes")

    def _leaving(self, planned: NodePlan, goal: NodeLayout) -> list[PodToEvict] | None:
        """The pods that the node's change evicts; None if it needs no change."""
        raw = self.session.client.find(node_path(planned.name))
        if raw is None:
            raise Refusal("It no longer exists.", "Make a new report and plan.")
        if repartition_in_progress(raw) and not deadline_of(raw):
            return []  # the drain checks again, and gives the node back if it must
        node = read_node(raw)
        now = layout_of(node, goal.labels)
        if goal.labels.get(CONFIG_LABEL) not in self.installation.layouts:
            raise Refusal("The plan gives it no layout for NVIDIA's MIG manager.", "Follow the plan's steps.")
        if goal.labels_match(node) and goal.offered_by(node):
            return None
        require_node_ready(raw)
        before = NodeLayout(labels={}, offers=devices_of(planned.gpus_before))
        if goal.name == now.name or (planned.gpus_before and not before.offered_by(node)):
            cause = f"It changed since the plan: it is labelled {now.name} and offers {now.describe()}."
            raise Refusal(cause, "Make a new report and plan.")
        sliced = offers_of(node).keys() - {WHOLE}
        if now.name not in self.installation.layouts or (sliced and CONFIG_LABEL not in node.labels):
            raise Refusal(
                f"No ConfigMap defines its present layout ({now.describe()}), so it could not be restored.",
                f"Define that layout in the operator's ConfigMap, and name it in the label {CONFIG_LABEL}.",
            )
        return pods_to_evict(self.session, planned.name)

    def _move(self) -> None:
        """Moves each opted-in workload that has room on the nodes that are finished."""
        run = self.run
        run.cluster.closed = {node.name for node in self.pending}
        moved = []
        for move in list(self.moves):
            if self._can_move(move):
                self.moves.remove(move)
                moved.append(run.apply(move, settle=False))
        if watched := [applied for applied in moved if applied]:
            # One wait for all of them, before the next node is taken from under their old sizes.
            time.sleep(self.session.settle_seconds)
            for applied in watched:
                watch = partial(workloads.wait_for_rollout, self.session, applied, 0)
                run.summary.attempt(applied.owner.title, watch, required=True)

    def _can_move(self, move: WorkloadResize) -> bool:
        """Quietly: whatever still stands in a move's way is said at the end."""
        cluster, session = self.run.cluster, replace(self.session, allowed=self.session.allowed - {"no-room"})
        nodes = [node for node in cluster.nodes or () if node.name not in cluster.closed]
        gpus = [
            advice.wanted.gpu
            for advice in move.containers
            if advice.wanted.gpu and advice.wanted.gpu != advice.current.gpu
        ]
        if not all(any((gpu.profile or WHOLE) in offers_of(node) for node in nodes) for gpu in gpus):
            return False
        try:
            owner = workloads.read_owner(session, move)
            if not workloads.is_wanted(move, owner):
                return False
            change, pods = workloads.prepare(session, cluster, move, owner)
            if change.edits:
                refuse_without_room(session, cluster, change, pods)
        except RightsizerError:
            return False
        return True
