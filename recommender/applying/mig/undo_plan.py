"""`undo --plan`: moved workloads, nodes, the ClusterPolicy and quotas go back, each as soon as it can."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from models.devices.nvidia import CONFIG_LABEL
from models.errors import RightsizerError
from models.kube.nodes import read_node
from models.plan import Plan
from models.resize.guards import Refusal
from models.resize.records import read_record, read_steps, template_edits, write_record
from models.values import Json
from recommender.applying.capacity import Rollout
from recommender.applying.cluster import Cluster
from recommender.applying.mig.apply_plan import dry_run_repartition, require_node_ready
from recommender.applying.mig.draining import NoRoom, pods_to_evict, require_cluster_state
from recommender.applying.mig.operator import find_operator, uninstall
from recommender.applying.mig.quotas import restore_quotas
from recommender.applying.mig.repartition_node import abandon, cordon, node_path, repartition
from recommender.applying.mig.states import NodeRecord
from recommender.applying.objects import Owner
from recommender.applying.refusals import refuse_ignored
from recommender.applying.rollouts import await_rollout
from recommender.applying.runs import WOULD, RunSummary
from recommender.applying.scaled_objects import SCALED_OBJECT
from recommender.applying.session import Session, say
from recommender.applying.undoing import OnConflict, undo

_LOG = logging.getLogger(__name__)


def undo_plan(
    session: Session,
    summary: RunSummary,
    plan: Plan | None,
    operator_namespace: str | None,
    on_conflict: OnConflict,
) -> None:
    """With a plan, only its nodes and moves. All that is needed is in the cluster."""
    require_cluster_state(session)
    operator = find_operator(session.client, operator_namespace)
    records = {raw["metadata"]["name"]: read_record(raw, NodeRecord) for raw in _nodes(session)}
    changed = sorted(((record.at, name) for name, record in records.items() if record), reverse=True)
    nodes = [name for _, name in changed if plan is None or any(node.name == name for node in plan.nodes)]
    moves = plan and _objects_of(plan)
    moved = [o for o in _moved(session) if moves is None or (o.namespace, o.kind.kind, o.name) in moves]
    _PlanUndo(session, Cluster(session.client), summary, on_conflict, list(nodes), moved).carry_out()

    def restore_policy() -> None:
        # A dry run has restored no node, and shows what would follow if it had.
        left = [] if session.client.dry_run else [read_node(raw) for raw in _nodes(session)]
        for line in uninstall(session.client, operator, left) or ["Nothing to undo."]:
            say(line)

    say(operator.title, 0)
    if len(nodes) < len(changed):
        say("It stays as it is, for the nodes of other plans.")
    else:
        summary.attempt(operator.title, restore_policy, required=True)
    sliced = (
        [] if session.client.dry_run else [raw for raw in _nodes(session) if read_record(raw, NodeRecord)]
    )
    if len(nodes) < len(changed) or sliced:
        say("Any quotas that were changed stay so, until every node is restored.", 0)
    else:
        restore_quotas(session, summary, on_conflict)


def _objects_of(plan: Plan) -> set[tuple[str, str, str]]:
    """The workloads that it changes, and their ScaledObjects."""
    moves = (*plan.moves, *plan.other_changes)
    named = ((move.namespace, what) for move in moves for what in (move, move.scale_to_zero))
    return {(namespace, what.kind, what.name) for namespace, what in named if what}


def _nodes(session: Session) -> list[Json]:
    return list(session.client.list("/api/v1/nodes"))


def _moved(session: Session) -> Iterator[Owner]:
    for kind in (*session.kinds.values(), SCALED_OBJECT):
        for version in kind.versions if kind.live_patch != "never" else ():
            path = kind.path("", api_version=kind.api_version(version)).replace("/namespaces//", "/")
            if (documents := session.client.try_list(path)) is None:
                _LOG.warning("Any %s that was moved stays so: this summary may not list them.", kind.kind)
            for document in documents or ():
                try:
                    if any(step.by_plan for step in read_steps(document)):
                        yield Owner(kind, document)
                except RightsizerError as error:  # one tenant's annotation must not stop an admin's undo
                    _LOG.warning("%s: %s", Owner(kind, document).title, error.cause)
            if documents != ():
                break


def _first_moved(owner: Owner) -> int:
    steps = read_steps(owner.document)
    return next((index for index, step in enumerate(steps) if step.by_plan), len(steps))


@dataclass
class _PlanUndo:
    session: Session
    cluster: Cluster
    summary: RunSummary
    on_conflict: OnConflict
    nodes: list[str]
    moved: list[Owner]
    awaited: set[str] = field(default_factory=set)  # paths; a stuck rollout is waited for only once

    def carry_out(self) -> None:
        if not self.session.client.dry_run:
            for name in list(self.nodes):  # what an interrupted run left cordoned holds GPUs back
                if self._was_interrupted(name):
                    self._do_node(name)
            self._cordon_single_strategy_nodes()
            while self._next():
                pass
        for owner in list(self.moved):
            self._do_workload(owner)
        for name in list(self.nodes):
            self._do_node(name)

    def _next(self) -> bool:
        """Takes one step that has room now. Workloads go first, since they empty the nodes."""
        if owner := next(filter(self._has_room, self.moved), None):
            self._do_workload(owner)
        elif name := next(filter(self._can_drain, self.nodes), None):
            self._do_node(name)
        else:
            return False
        return True

    def _record(self, name: str) -> NodeRecord | None:
        raw = self.session.client.find(node_path(name))
        return read_record(raw, NodeRecord) if raw else None

    def _was_interrupted(self, name: str) -> bool:
        """Whether there is more to an interrupted change than this command's own cordon."""
        record = self._record(name)
        if record is None or record.work is None:
            return False
        return record.work.phase != "draining" or record.work.goal != record.original

    def _cordon_single_strategy_nodes(self) -> None:
        """Under `single`, a pod that asks for a whole card again would take any free slice for one."""
        for name in self.nodes if self.moved else ():
            raw = self.session.client.get(node_path(name))
            record, node = read_record(raw, NodeRecord), read_node(raw)
            if (
                record
                and record.current != record.original
                and node.single_profile
                and record.current.labels_match(node)
            ):
                cordon(self.session.client, name, record.original)
                _LOG.info("%s is cordoned until it is restored, by this run or the next.", name)
        self.cluster.forget()

    def _shortage(self, owner: Owner) -> str | None:
        """A move that is still rolling out holds the GPU that it is about to free, so it may finish first."""
        shortage = self._shortage_now(owner)
        if not shortage or self.session.client.dry_run or owner.path in self.awaited:
            return shortage
        self.awaited.add(owner.path)
        if (live := owner.reread(self.session.client)).rolling:
            await_rollout(self.session, live)
        self.cluster.forget()
        return self._shortage_now(owner)

    def _shortage_now(self, owner: Owner) -> str | None:
        steps = read_steps(owner.document)[_first_moved(owner) :]
        edits = [edit.reversed() for edit in template_edits(steps)]
        rollout = Rollout.of(self.session, owner, edits, owner.pods(self.session.client))
        return rollout.shortage(self.session, self.cluster)

    def _has_room(self, owner: Owner) -> bool:
        return self._shortage(owner) is None

    def _can_drain(self, name: str) -> bool:
        try:
            pods_to_evict(self.session, name)
        except Refusal:
            return False
        return True

    def _do_workload(self, listed: Owner) -> None:
        def action() -> None:
            session, owner = self.session, listed.reread(self.session.client)
            refuse_ignored(session.client, owner)
            if shortage := self._shortage(owner):
                if session.client.dry_run:
                    say(f"Waits for the steps before it to make room. As things are now: {shortage}")
                    return
                session.refuse_unless("no-room", shortage, "Make room first.")
            undo(session, self.cluster, owner, self.on_conflict, _first_moved(owner))
            self.summary.counts[WOULD if session.client.dry_run else "moved back"] += 1

        self.moved.remove(listed)
        say(listed.title, 0)
        self.summary.attempt(listed.title, action, required=True)

    def _do_node(self, name: str) -> None:
        self.nodes.remove(name)
        say(f"Node {name}", 0)
        self.summary.attempt(
            f"Node {name}", partial(self._restore, name), required=not self.session.client.dry_run
        )
        self.cluster.forget()

    def _restore(self, name: str) -> None:
        session, record = self.session, self._record(name)
        if record and record.work and record.work.goal != record.original and not session.client.dry_run:
            abandon(session, name)
            say("It no longer waits." if record.work.is_waiting else "An interrupted change was taken back.")
            self.summary.counts["given back"] += 1
            if self._record(name):
                self.nodes.append(name)
            return
        if record is None or (record.work is None and record.current == record.original):
            session.client.update(node_path(name), lambda live: write_record(live, None))
            say("Nothing to undo.")
            return
        raw = session.client.get(node_path(name))
        if not (record.work or record.current.labels_match(read_node(raw)) or self._overwrites(raw)):
            return
        leaving = []
        if not record.work:
            require_node_ready(raw)
            try:
                leaving = pods_to_evict(session, name)
            except NoRoom as error:
                if not session.client.dry_run:
                    raise Refusal(error.cause, "Undo its workload, or make room on another node.") from error
                say(f"Waits for the steps before it to make room. As things are now: {error.cause}")
        dry_run_repartition(session, name, record.original, leaving)
        if not session.client.dry_run:
            repartition(session, name, record.original)
            # After an overwrite the layout that was overwritten would otherwise be the next to return to.
            session.client.update(node_path(name), lambda live: write_record(live, None))
            say("Restored.")
        self.summary.counts["would be restored" if session.client.dry_run else "restored"] += 1

    def _overwrites(self, raw: Json) -> bool:
        """For a node that someone has given another layout since."""
        label = read_node(raw).labels.get(CONFIG_LABEL)
        if self.on_conflict == "stop":
            raise Refusal(
                f"Someone has since set {CONFIG_LABEL} to {label}.",
                "Add --on-conflict keep to leave it so, or --on-conflict overwrite.",
            )
        if self.on_conflict == "keep":
            self.session.client.update(
                node_path(raw["metadata"]["name"]), lambda live: write_record(live, None)
            )
            say(f"It keeps the layout {label}.")
        return self.on_conflict == "overwrite"
