"""Keeps a node cordoned from run to run until its batch work has ended, and no longer than a deadline.

Kubernetes cannot keep GPU pods alone off a node, so the cordon keeps all new pods off. Nothing runs between
two runs of the command: the first one after the deadline is what gives the node back.
"""

import logging
from datetime import UTC, datetime, timedelta

from models.errors import RightsizerError
from models.kube.nodes import read_node
from models.kube.objects import controller_of, pod_name
from models.resize.guards import Refusal
from models.resize.records import read_record
from models.values import Json, dig
from recommender.applying.events import record_event
from recommender.applying.mig.draining import BatchWorkRunning, batch_pods, require_cluster_state
from recommender.applying.mig.repartition_node import cordon, give_back, node_path, repartition_in_progress
from recommender.applying.mig.states import NodeLayout, NodeRecord
from recommender.applying.session import Session, say
from recommender.formats import words

_LOG = logging.getLogger(__name__)


def deadline_of(node: Json) -> datetime | None:
    """None unless the node waits for batch work."""
    work = repartition_in_progress(node)
    return work.deadline if work and work.is_waiting else None


def wait_for_batch_work(
    session: Session, name: str, goal: NodeLayout, running: BatchWorkRunning, seconds: float
) -> datetime:
    """Begins a wait of `seconds`, or goes on with one, and gives its deadline. Raises Refusal if neither."""
    for pod in running.pods:
        say(f"Waits for {_describe(pod)}.")
    raw = session.client.get(node_path(name))
    if deadline := deadline_of(raw):
        if _is_over(raw):
            raise Refusal(running.cause, "The wait for it is over, so the node is given back.")
        return deadline
    if not seconds:
        raise running
    record = read_record(raw, NodeRecord)
    if record and any(pod["metadata"]["uid"] in record.outlasted_by for pod in running.pods):
        fix = "It outlasted an earlier wait, so the node stays in service. Run this again once it has ended."
        raise Refusal(running.cause, fix)
    deadline = (datetime.now(UTC) + timedelta(seconds=seconds)).replace(microsecond=0)
    node = cordon(session.client, name, goal, deadline)
    message = f"Cordoned until its batch work ends or {words.moment(deadline)} UTC, for layout {goal.name}."
    record_event(session.client, node, "WaitingForBatchWork", message, session.now)
    return deadline


def give_back_overdue(session: Session) -> None:
    """Ends each wait that is over, of any plan. A failure is a warning, so it hides no other."""
    try:
        _give_back_overdue(session)
    except RightsizerError as error:
        _LOG.warning("Any node that waits for batch work stays cordoned. %s", error.cause)


def _give_back_overdue(session: Session) -> None:
    for raw in session.client.try_list("/api/v1/nodes") or ():
        if _is_over(raw):
            name = raw["metadata"]["name"]
            pods = batch_pods(session, require_cluster_state(session).pods_on(name))
            give_back(session.client, name, [pod["metadata"]["uid"] for pod in pods])
            record_event(session.client, raw, "WaitGivenUp", "It keeps its layout.", session.now)
            say(f"Node {name}", 0)
            say(f"The wait is over, so it {'would be' if session.client.dry_run else 'is'} given back.")


def _is_over(node: Json) -> bool:
    """Someone who uncordons a waiting node wants it back now."""
    deadline = deadline_of(node)
    return deadline is not None and (deadline <= datetime.now(UTC) or not read_node(node).unschedulable)


def _describe(pod: Json) -> str:
    owner, started = controller_of(pod), dig(pod, "status", "startTime")
    text = f"pod {pod_name(pod)}" + (f" of {owner['kind']} {owner['name']}" if owner else "")
    return text + (f", running since {words.moment(datetime.fromisoformat(started))}" if started else "")
